//! Trains weights on made-up gradients, in every arrangement.

mod checkpoints;
mod formulas;
mod homes;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_device::{CollectiveError, Collectives, in_process};
use serigraph_graph::{ReduceOp, Weights};
use serigraph_onnx::Model;
use serigraph_onnx::writer::ModelWriter;
use serigraph_options::{RecomputationType, ReplicaGrouping, SessionOptions};
use serigraph_runtime::Error;
use serigraph_runtime::config::{Config, Subject};
use serigraph_train::{BLOCK, Home, Optimizer, Variable};

use super::agenda::Traffic;
use super::{Addend, Checkpoint, Helpers, LossScaler, Progress, State, Update};

/// Empty, shorter than a group of replicas, odd, and longer than a block.
const LENGTHS: [usize; 6] = [5, 0, 1, 301, BLOCK + 7, 64];

/// Counts what passes through it.
struct Counter(Arc<dyn Collectives>, Mutex<Traffic>);

type Outcome = Result<(), CollectiveError>;

impl Counter {
    fn count(&self, bytes: &[u8]) -> &dyn Collectives {
        let mut traffic = self.1.lock().unwrap();
        traffic.collectives += 1;
        traffic.bytes += bytes.len() as u64;
        &*self.0
    }
}

impl Collectives for Counter {
    fn replica(&self) -> usize {
        self.0.replica()
    }

    fn replicas(&self) -> usize {
        self.0.replicas()
    }

    fn all_reduce(
        &self,
        group: ReplicaGrouping,
        op: ReduceOp,
        dtype: DType,
        data: &mut [u8],
    ) -> Outcome {
        self.count(data).all_reduce(group, op, dtype, data)
    }

    fn reduce_scatter(
        &self,
        group: ReplicaGrouping,
        op: ReduceOp,
        dtype: DType,
        data: &[u8],
        part: &mut [u8],
    ) -> Outcome {
        self.count(data).reduce_scatter(group, op, dtype, data, part)
    }

    fn all_gather(&self, group: ReplicaGrouping, part: &[u8], all: &mut [u8]) -> Outcome {
        self.count(part).all_gather(group, part, all)
    }

    fn abandon(&self) {
        self.0.abandon();
    }
}

fn tensor(info: &TensorInfo, values: &[f64]) -> Tensor {
    Tensor::from_fn(info.clone(), |at| Scalar::Float(values[at])).unwrap()
}

fn values(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    (0..bytes.len() / dtype.size()).map(|at| Scalar::read(dtype, bytes, at).to_f64()).collect()
}

/// Multiples of 1/64, which every type holds, and whose sums are the same in any order.
fn draw(seed: usize, len: usize) -> Vec<f64> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| f64::from(rng.i32(-64..=64)) / 64.0).collect()
}

/// The micro-batches of a step, which the replicas take in turn.
const MICRO_BATCHES: usize = 4;

fn gradient(step: u64, micro_batch: usize, index: usize, len: usize) -> Vec<f64> {
    draw(1000 * step as usize + 100 * micro_batch + index, len)
}

#[derive(Clone)]
struct Case {
    optimizer: Optimizer,
    variables: Vec<Variable>,
    options: SessionOptions,
    replicas: usize,
    threads: usize,
    /// What the gradients are multiplied by.
    size: f64,
}

struct Replica<'a> {
    case: &'a Case,
    state: State,
    config: Config,
    counter: Arc<Counter>,
}

impl Case {
    fn new(optimizer: Optimizer) -> Self {
        let options = SessionOptions::default();
        Self { optimizer, variables: Vec::new(), options, replicas: 1, threads: 1, size: 1.0 }
            .of(DType::F32, &LENGTHS)
    }

    fn of(self, dtype: DType, lengths: &[usize]) -> Self {
        let variables = lengths.iter().enumerate().map(|(index, &len)| Variable {
            name: format!("layer/{index}").into(),
            info: TensorInfo::new(dtype, [len]).unwrap(),
            off_chip: false,
            accumulator: Home::default(),
            state: Home::default(),
        });
        Self { variables: variables.collect(), ..self }
    }

    fn with(&self, settings: &str) -> Self {
        let mut case = self.clone();
        for (key, value) in settings.split_whitespace().filter_map(|pair| pair.split_once('=')) {
            case.options.set(key, value).unwrap();
        }
        case
    }

    fn on(&self, replicas: usize, house: impl Fn(usize, &mut Variable)) -> Self {
        let mut case = Self { replicas, ..self.clone() };
        case.variables.iter_mut().enumerate().for_each(|(index, variable)| house(index, variable));
        case
    }

    fn replica(
        &self,
        link: Arc<dyn Collectives>,
        from: Option<&Path>,
    ) -> Result<Replica<'_>, Error> {
        let model = ModelWriter::new(18).input("x", DType::F32, &["1"]).nodes("y = Neg x");
        let model = Model::from_bytes(model.finish(&["y"]))?;
        let mut config =
            Config::new(Default::default(), Subject::Training(&model), Default::default())?;
        config.options = self.options.clone();
        let mut weights = Weights::new();
        for (index, Variable { name, info, .. }) in self.variables.iter().enumerate() {
            let single = TensorInfo::new(DType::F32, info.shape())?;
            weights.insert(name.clone(), tensor(&single, &draw(index, info.elements())));
        }
        let checkpoint = from.map(Checkpoint::open).transpose()?;
        let counter = Arc::new(Counter(link, Mutex::default()));
        let (variables, link) = (self.variables.clone(), counter.clone());
        let state =
            State::new(variables, &self.optimizer, &weights, checkpoint.as_ref(), link, &config)?;
        Ok(Replica { case: self, state, config, counter })
    }

    fn alone(&self) -> Replica<'_> {
        self.replica(in_process(1).remove(0), None).unwrap()
    }

    /// What `work` gives, which must be the same on all replicas.
    fn run<T: PartialEq + Send>(
        &self,
        from: Option<&Path>,
        work: impl Fn(&mut Replica<'_>) -> T + Sync,
    ) -> T {
        let mut results = thread::scope(|scope| {
            let start = |link| scope.spawn(|| work(&mut self.replica(link, from).unwrap()));
            let threads = Vec::from_iter(in_process(self.replicas).into_iter().map(start));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        assert!(results.iter().all(|result| *result == results[0]), "the replicas differ");
        results.remove(0)
    }

    fn trained(&self, steps: u64) -> Vec<Vec<f64>> {
        self.run(None, |replica| replica.train(1..=steps))
    }

    fn traffic(&self) -> Traffic {
        State::traffic(&self.variables, &self.optimizer, &self.options, self.replicas)
    }
}

impl Replica<'_> {
    fn add(&self, index: usize, values: &[f64], factor: f64) {
        let gradient = tensor(&self.case.variables[index].info, values);
        self.state.add(index, Addend::Dense(gradient.bytes()), factor).unwrap();
    }

    /// Gives the gradient's norm, and holds the collectives to what a plan would say.
    fn update(&mut self, number: u64) -> f64 {
        let Case { optimizer, options, threads, .. } = self.case;
        let loss_scale = LossScaler::new(options).unwrap().scale();
        let step = Update { number, factor: 1.0 / MICRO_BATCHES as f64, loss_scale, seed: 7 };
        *self.counter.1.lock().unwrap() = Traffic::default();
        let helpers = Helpers { team: &mut serigraph_cpu::PoolTeam::default(), threads: *threads };
        let norm = self.state.update(optimizer, step, &self.config, helpers).unwrap().gradient_norm;
        if norm.is_finite() {
            assert_eq!(
                *self.counter.1.lock().unwrap(),
                Traffic { updates: 0, ..self.case.traffic() }
            );
        }
        norm
    }

    fn accumulate(&self, step: u64) {
        let factor = self.case.size * LossScaler::new(&self.case.options).unwrap().scale();
        for first in (0..MICRO_BATCHES).step_by(self.case.replicas) {
            let micro_batch = first + self.counter.replica();
            for (index, variable) in self.state.variables().iter().enumerate() {
                match micro_batch < MICRO_BATCHES {
                    true => self.add(
                        index,
                        &gradient(step, micro_batch, index, variable.info.elements()),
                        factor,
                    ),
                    false => self.state.add(index, Addend::Zero, factor).unwrap(),
                }
            }
        }
    }

    fn train(&mut self, steps: std::ops::RangeInclusive<u64>) -> Vec<Vec<f64>> {
        for step in steps {
            self.accumulate(step);
            assert!(self.update(step).is_finite());
        }
        self.weights()
    }

    fn weights(&self) -> Vec<Vec<f64>> {
        let weights = (0..self.case.variables.len()).map(|index| self.state.weight(index).unwrap());
        weights.map(|weight| values(weight.info().dtype(), weight.bytes())).collect()
    }
}

fn progress() -> Progress {
    Progress {
        steps: 3,
        updates: 2,
        seed: u64::MAX,
        scaler: LossScaler { scale: 0.1 + 0.2, steps: 1, upper: 1e-300, watched: 1e22 },
        options: "f00d".into(),
        rows: 32,
        micro_batch: 8,
        recomputation: RecomputationType::NormOnly,
        notes: [("checksum".into(), r#""checksum":"é"#.into())].into(),
        statistics: Default::default(),
        softmax_axis: Some(-1),
        basis: None,
    }
}

fn distance(a: &[Vec<f64>], b: &[Vec<f64>]) -> f64 {
    let gaps = a.concat().into_iter().zip(b.concat()).map(|(a, b)| (a - b).abs());
    gaps.max_by(f64::total_cmp).unwrap()
}

fn optimizers() -> [Optimizer; 3] {
    [
        Optimizer::sgd(0.1).momentum(0.9).weight_decay(0.1),
        Optimizer::adamw(0.01),
        Optimizer::lamb(0.05).clip_norm(1.0),
    ]
}
