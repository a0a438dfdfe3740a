//! Training, through the library.

mod checkpoints;
mod dropout;
mod edits;
mod images;
mod losses;
mod memory;
mod optimizers;
mod precision;
mod real_sets;
mod splits;
mod statistics;
mod texts;
mod tied;
mod versions;
mod weights;

use serigraph::device::Environment;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{
    DType, Loss, Optimizer, Outcome, SessionOptions, Tensor, Trainer, TrainerBuilder, TrainingPlan,
};

use crate::support::{Inputs, floats, ints, model, named};

pub(crate) fn builder(loss: Loss, optimizer: Optimizer, options: &str) -> TrainerBuilder {
    let options = SessionOptions::from_toml(&options.replace("; ", "\n")).unwrap();
    Trainer::builder(loss, optimizer).environment(Environment::default()).options(options)
}

pub(crate) fn scaled(shape: &[usize], by: f32) -> Tensor {
    Tensor::new(shape, numbers(&floats(shape)).iter().map(|&x| x as f32 * by).collect()).unwrap()
}

pub(crate) fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(|x| x.to_f64()).collect()
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], what: &str) {
    let size = expected.iter().fold(0.0, |most: f64, x| most.max(x.abs()));
    let is_near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-4 * size);
    assert!(actual.len() == expected.len() && is_near, "{what}: {actual:?} is not {expected:?}");
}

/// An embedding, four residual layers of `width` with a normalisation each, and five classes. Each
/// layer's nodes get the attributes that `placed` gives for its number.
pub(crate) fn classifier(width: usize, placed: impl Fn(usize) -> String) -> Vec<u8> {
    let mut writer = ModelWriter::new(20)
        .input("ids", DType::I64, &["rows", "len"])
        .weight("table", &floats(&[50, width]))
        .weight("axis", &ints(&[1], &[1]))
        .weight("head", &scaled(&[width, 5], 0.2))
        .nodes(&format!("h0 = Gather table ids {}", placed(0)));
    for n in 0..4 {
        let nodes = [
            format!("p{n} = MatMul h{n} w{n}"),
            format!("q{n} = Add p{n} b{n}"),
            format!("r{n} = Gelu q{n}"),
            format!("s{n} = Add r{n} h{n}"),
            format!("h{} = LayerNormalization s{n} g{n}", n + 1),
        ];
        writer = writer
            .weight(&format!("w{n}"), &scaled(&[width, width], (n + 1) as f32 / width as f32))
            .weight(&format!("b{n}"), &scaled(&[width], 0.1 * n as f32))
            .weight(&format!("g{n}"), &scaled(&[width], 1.0 + 0.1 * n as f32))
            .nodes(&nodes.map(|node| format!("{node} {}\n", placed(n))).concat());
    }
    let last = placed(3);
    let head = format!("m = ReduceMean h4 axis keepdims=0 {last}\nlogits = MatMul m head {last}");
    writer.nodes(&head).finish(&["logits"])
}

pub(crate) fn unplaced(_: usize) -> String {
    String::new()
}

/// Inputs and a target.
pub(crate) struct Batch<'a>(pub(crate) Vec<(&'a str, Tensor)>, pub(crate) Option<Tensor>);

impl<'a> Batch<'a> {
    /// For the [`classifier`].
    pub(crate) fn of_text(rows: usize, len: usize) -> Self {
        let ids = Vec::from_iter((0..rows * len).map(|at| (at * at % 47) as i64));
        let classes = Vec::from_iter((0..rows).map(|row| (row * 3 % 5) as i64));
        Self(vec![("ids", ints(&[rows, len], &ids))], Some(ints(&[rows], &classes)))
    }

    pub(crate) fn new(inputs: &Inputs<'a>, target: impl Into<Option<Tensor>>) -> Self {
        Self(inputs.to_vec(), target.into())
    }

    pub(crate) fn try_step(&self, trainer: &mut Trainer) -> Result<Outcome, serigraph::Error> {
        trainer.step(named(&self.0), self.1.as_ref().map(Tensor::view))
    }

    #[track_caller]
    pub(crate) fn step(&self, trainer: &mut Trainer) -> Outcome {
        self.try_step(trainer).unwrap()
    }

    #[track_caller]
    pub(crate) fn evaluate(&self, trainer: &mut Trainer) -> Outcome {
        trainer.evaluate(named(&self.0), self.1.as_ref().map(Tensor::view)).unwrap()
    }

    pub(crate) fn try_plan(&self, trainer: &mut Trainer) -> Result<TrainingPlan, serigraph::Error> {
        let inputs = self.0.iter().map(|(name, tensor)| (name, tensor.info().clone()));
        trainer.plan(inputs, self.1.as_ref().map(Tensor::info))
    }

    /// Two steps of plain gradient descent.
    #[track_caller]
    pub(crate) fn descend(&self, bytes: &[u8], loss: Loss, options: &str) -> Descent {
        self.run(builder(loss, Optimizer::sgd(0.1), options), bytes)
    }

    /// Two steps.
    #[track_caller]
    pub(crate) fn run(&self, builder: TrainerBuilder, bytes: &[u8]) -> Descent {
        let mut trainer = builder.build(model(bytes)).unwrap();
        let plan = self.try_plan(&mut trainer).unwrap();
        let losses =
            [self.step(&mut trainer), self.step(&mut trainer), self.evaluate(&mut trainer)];
        Descent { changes: changes(&trainer), losses: losses.map(|own| own.loss()), plan }
    }
}

/// How each element of each weight has changed.
pub(crate) fn changes(trainer: &Trainer) -> Vec<f64> {
    let of = |(name, old): (&serigraph::core::TensorId, &serigraph::graph::Weight)| {
        let [new, old] = [trainer.weight(name.as_str()).unwrap(), old.to_tensor().unwrap()];
        numbers(&new).into_iter().zip(numbers(&old)).map(|(new, old)| new - old)
    };
    trainer.model().weights().iter().flat_map(of).collect()
}

pub(crate) struct Descent {
    pub(crate) changes: Vec<f64>,
    /// Before each step, and after the last.
    pub(crate) losses: [f64; 3],
    pub(crate) plan: TrainingPlan,
}

impl Descent {
    #[track_caller]
    pub(crate) fn assert_is(&self, plain: &Self, what: &str) {
        assert!(plain.changes.iter().any(|&change| change != 0.0));
        assert_close(&self.losses, &plain.losses, what);
        assert_close(&self.changes, &plain.changes, what);
    }
}
