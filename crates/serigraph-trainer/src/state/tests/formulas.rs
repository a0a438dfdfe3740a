//! The optimizers, against their textbook formulas in `f64`.

use super::*;

#[derive(Clone, Copy)]
struct Textbook {
    name: &'static str,
    rate: f64,
    betas: (f64, f64),
    epsilon: f64,
    /// In the gradient, and of the weight.
    decay: (f64, f64),
    clip: f64,
    corrects: bool,
    max_norm: f64,
}

const ADAMW: Textbook = Textbook {
    name: "adamw",
    rate: 0.1,
    betas: (0.9, 0.999),
    epsilon: 1e-8,
    decay: (0.0, 0.01),
    clip: f64::INFINITY,
    corrects: true,
    max_norm: 65504.0,
};
const SGD: Textbook = Textbook { name: "sgd", betas: (0.0, 0.0), decay: (0.0, 0.0), ..ADAMW };
const LAMB: Textbook = Textbook { name: "lamb", epsilon: 1e-6, ..ADAMW };

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|x| x * x).sum::<f64>().sqrt()
}

fn mean_gradients(step: u64, lengths: &[usize]) -> Vec<Vec<f64>> {
    let means = lengths.iter().enumerate().map(|(index, &len)| {
        let all = Vec::from_iter((0..MICRO_BATCHES).map(|part| gradient(step, part, index, len)));
        (0..len).map(|at| all.iter().map(|g| g[at]).sum::<f64>() / MICRO_BATCHES as f64).collect()
    });
    means.collect()
}

impl Textbook {
    fn trained(self, lengths: &[usize], steps: u64) -> Vec<Vec<f64>> {
        let mut weights =
            Vec::from_iter(lengths.iter().enumerate().map(|(at, &len)| draw(at, len)));
        let mut moments = Vec::from_iter(lengths.iter().map(|&len| vec![(0.0, 0.0); len]));
        let (b1, b2) = self.betas;
        for step in 1..=steps {
            let gradients = mean_gradients(step, lengths);
            let clip = (self.clip / (norm(&gradients.concat()) + 1e-6)).min(1.0);
            let unbiased = |x: f64, beta: f64| {
                if self.corrects { x / (1.0 - beta.powi(step as i32)) } else { x }
            };
            for ((weight, gradient), moments) in weights.iter_mut().zip(gradients).zip(&mut moments)
            {
                let direction = Vec::from_iter(weight.iter().zip(gradient).zip(moments).map(
                    |((w, g), (m, v))| {
                        let g = g * clip + self.decay.0 * w;
                        if self.name == "sgd" {
                            *m = b1 * *m + g;
                            return *m + self.decay.1 * w;
                        }
                        (*m, *v) = (b1 * *m + (1.0 - b1) * g, b2 * *v + (1.0 - b2) * g * g);
                        unbiased(*m, b1) / (unbiased(*v, b2).sqrt() + self.epsilon)
                            + self.decay.1 * w
                    },
                ));
                let norms = (norm(weight).min(self.max_norm), norm(&direction));
                let trusts = self.name == "lamb" && norms.0 > 0.0 && norms.1 > 0.0;
                let rate = self.rate * if trusts { norms.0 / norms.1 } else { 1.0 };
                weight.iter_mut().zip(direction).for_each(|(w, d)| *w -= rate * d);
            }
        }
        weights
    }
}

#[test]
fn each_optimizer_follows_its_formula() {
    let (sgd, adamw, lamb) = (Optimizer::sgd(0.1), Optimizer::adamw(0.1), Optimizer::lamb(0.1));
    let (heavy, tuned) = (sgd.momentum(0.8).weight_decay(0.1), adamw.betas(0.5, 0.7).epsilon(0.01));
    let (moving, soft) = (
        Textbook { betas: (0.8, 0.0), ..SGD },
        Textbook { betas: (0.5, 0.7), epsilon: 0.01, ..ADAMW },
    );
    let l2 = "paddleSettings.weightDecayMode=l2_regularization";
    for (optimizer, settings, textbook) in [
        (sgd, "", SGD),
        (sgd.weight_decay(0.1), "", Textbook { decay: (0.1, 0.0), ..SGD }),
        (sgd.clip_norm(2.0), "paddleSettings.lossScaling=1000", Textbook { clip: 2.0, ..SGD }),
        (sgd.clip_norm(1e3), "", SGD),
        (heavy, "", Textbook { decay: (0.1, 0.0), ..moving }),
        (heavy, "paddleSettings.weightDecayMode=decay", Textbook { decay: (0.0, 0.1), ..moving }),
        (adamw, "", ADAMW),
        (tuned.clip_norm(0.5), "paddleSettings.lossScaling=1e30", Textbook { clip: 0.5, ..soft }),
        (tuned, l2, Textbook { decay: (0.01, 0.0), ..soft }),
        (adamw, "paddleSettings.useNoBiasOptimizer=true", Textbook { corrects: false, ..ADAMW }),
        (lamb, "", LAMB),
        (lamb.epsilon(0.01), l2, Textbook { decay: (0.01, 0.0), epsilon: 0.01, ..LAMB }),
        (
            lamb,
            "paddleSettings.maxWeightNorm=2 mergeVarUpdate=All",
            Textbook { max_norm: 2.0, ..LAMB },
        ),
        (lamb, "paddleSettings.maxWeightNorm=0", Textbook { max_norm: 0.0, ..LAMB }),
    ] {
        for (dtype, lengths, tolerance) in
            [(DType::F32, &LENGTHS[..], 2e-6), (DType::F64, &LENGTHS[..4], 1e-13)]
        {
            let case = Case::new(optimizer).of(dtype, lengths).with(settings);
            let distance = distance(&case.trained(4), &textbook.trained(lengths, 4));
            assert!(distance < tolerance, "{optimizer}, {settings}, {dtype}: {distance}");
        }
    }
}

#[test]
fn the_norm_is_of_the_unscaled_gradient_before_clipping() {
    let case = Case::new(Optimizer::sgd(0.1).clip_norm(1.0)).with("paddleSettings.lossScaling=8");
    let mut replica = case.alone();
    replica.accumulate(1);
    assert_eq!(replica.update(1), norm(&mean_gradients(1, &LENGTHS).concat()));
}

#[test]
fn a_learning_rate_changes_between_updates() {
    let case = Case::new(Optimizer::sgd(0.5));
    let still = Case::new(Optimizer::sgd(0.0));
    let mut replica = case.alone();
    let before = replica.train(1..=1);
    replica.case = &still;
    assert!(replica.train(2..=2) == before);
}

#[test]
fn state_in_float16_stays_close_even_for_small_gradients() {
    let [sgd, adamw, _] = optimizers();
    let (first, second) = ("paddleSettings.accl1Type=FLOAT16", "paddleSettings.accl2Type=FLOAT16");
    for (optimizer, settings, size) in
        [(sgd, first, 1.0), (adamw, first, 1.0), (adamw, second, 1e-2)]
    {
        let case = Case { size, ..Case::new(optimizer) };
        let distance = distance(&case.trained(3), &case.with(settings).trained(3));
        assert!(0.0 < distance && distance < 1e-3, "{optimizer}, {settings}: {distance}");
    }
    // These moments are too small for `float16` until they are scaled.
    let case = Case { size: 1e-7, ..Case::new(adamw.epsilon(1e-12)) };
    let narrow = case.with(&format!("{first} {second} paddleSettings.lossScaling=1e7"));
    let scaled = narrow.with("paddleSettings.scaledOptimizerState=true");
    assert!(distance(&case.trained(3), &narrow.trained(3)) > 1e-2);
    assert!(distance(&case.trained(3), &scaled.trained(3)) < 1e-4);
}

#[test]
fn stochastic_rounding_keeps_the_steps_that_rounding_to_nearest_loses() {
    for dtype in [DType::F16, DType::BF16] {
        let case = Case::new(Optimizer::sgd(1e-5 * MICRO_BATCHES as f64)).of(dtype, &[BLOCK]);
        // How far the weights of at least 1/2 went on average, in units of the exact step.
        let drift = |case: Case| {
            let mut replica = case.alone();
            let before = replica.weights().concat();
            for step in 1..=20 {
                replica.add(0, &[-1.0; BLOCK], 1.0);
                replica.update(step);
            }
            let pairs = before.into_iter().zip(replica.weights().concat());
            let moves = Vec::from_iter(
                pairs.filter(|(old, _)| old.abs() >= 0.5).map(|(old, new)| new - old),
            );
            moves.iter().sum::<f64>() / moves.len() as f64 / 20e-5
        };
        assert_eq!(drift(case.clone().with("enableStochasticRounding=false")), 0.0);
        let drift = drift(case.with("enableStochasticRounding=true"));
        assert!((drift - 1.0).abs() < 0.15, "{dtype}: {drift}");
    }
}

#[test]
fn rows_add_up_as_their_dense_gradient() {
    for (off_chip, dtype) in [(false, DType::F32), (true, DType::F32), (true, DType::F16)] {
        let case = Case::new(Optimizer::sgd(4.0)).of(dtype, &[6]).on(1, |_, variable| {
            variable.info = TensorInfo::new(dtype, [3, 2]).unwrap();
            variable.accumulator.off_chip = off_chip;
        });
        let mut replica = case.alone();
        // What an earlier step left in the accumulator must not show.
        let before = replica.train(1..=1).concat();
        let rows = tensor(&case.variables[0].info, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        replica
            .state
            .add(0, Addend::Rows { indices: &[2, 0, -1], rows: rows.bytes() }, -0.5)
            .unwrap();
        replica.update(2);
        let moves = replica.weights().concat().into_iter().zip(before).map(|(new, old)| new - old);
        assert_eq!(Vec::from_iter(moves), [1.5, 2.0, 0.0, 0.0, 3.0, 4.0]);
    }
}
