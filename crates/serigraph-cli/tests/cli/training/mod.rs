//! `serigraph train`, mostly on models whose losses can be worked out by hand.

mod budget;
mod checkpoints;
mod data;
mod flags;
mod models;
#[cfg(feature = "mpi")]
mod ranks;
mod sigmoids;

use std::fs;

use serde_json::Value;
use serigraph::core::Scalar;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Model, Tensor, TensorInfo};

use crate::{DIGITS, Folder, npy};

fn tensor(dtype: DType, shape: &[usize], value: impl Fn(usize) -> f64) -> Tensor {
    let info = TensorInfo::new(dtype, shape).unwrap();
    Tensor::from_fn(info, |at| Scalar::Float(value(at))).unwrap()
}

fn floats(shape: &[usize], values: &[f64]) -> Tensor {
    tensor(DType::F32, shape, |at| values[at % values.len()])
}

/// Numbers from -1 to 1 in no order.
fn noise(at: usize) -> f64 {
    ((at as f64 * 12.9898).sin() * 43758.5453).fract()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_near(got: &[f64], want: &[f64]) {
    let near = |(got, want): (&f64, &f64)| (got - want).abs() <= 1e-5 * want.abs().max(1.0);
    assert!(got.len() == want.len() && got.iter().zip(want).all(near), "{got:?}, not {want:?}");
}

/// The digits' training rows.
const ON_DIGITS: &str = "-i training.npz --target training_labels.npy";

impl Folder {
    /// It also has the digits' other files, and `shift.onnx`: `y = x + b`, where `b` is two zeros.
    /// Row `n` of `x.npy`, of which there are five, is `n + 1` twice, and `zeros.npy` has its shape.
    fn for_training() -> Self {
        let folder = Self::new();
        for name in ["training.npz", "training_labels.npy", "held_out_labels.npy"] {
            folder.write(name, fs::read(format!("{DIGITS}/{name}")).unwrap());
        }
        folder.model("shift.onnx", "y = Add x b", &[("b", floats(&[2], &[0.0]))]);
        folder.save("x.npy", &tensor(DType::F32, &[5, 2], |at| (at / 2 + 1) as f64));
        folder.save("zeros.npy", &floats(&[5, 2], &[0.0]));
        folder
    }

    /// A model from `x`, of `[rows, 2]`, to `y`.
    fn model(&self, name: &str, nodes: &str, weights: &[(&str, Tensor)]) {
        let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
        let model = weights.iter().fold(model, |model, (name, weight)| model.weight(name, weight));
        self.write(name, model.nodes(&nodes.replace(';', "\n")).finish(&["y"]));
    }

    fn save(&self, name: &str, tensor: &Tensor) {
        let kind = match tensor.dtype() {
            DType::Bool => 'b',
            dtype if dtype.is_float() => 'f',
            dtype if dtype.is_signed() => 'i',
            _ => 'u',
        };
        let shape = String::from_iter(tensor.shape().iter().map(|len| format!("{len},")));
        let descr = format!("<{kind}{}", tensor.dtype().size());
        self.write(name, npy(1, &descr, "False", &format!("({shape})"), tensor.bytes()));
    }

    /// Trains into `out.onnx`.
    #[track_caller]
    fn train(&self, line: &str) -> Value {
        self.json(&format!("train {line} -o out.onnx --json"))
    }

    #[track_caller]
    fn losses(&self, line: &str) -> Vec<f64> {
        numbers(&self.train(line)["losses"])
    }

    /// A weight of `out.onnx`.
    fn trained(&self, name: &str) -> Vec<f64> {
        let model = Model::open(self.path("out.onnx")).unwrap();
        let weight = model.weights().get(name).unwrap().to_tensor().unwrap();
        weight.scalars().map(Scalar::to_f64).collect()
    }

    /// The command must be refused before any step, and leave no file.
    #[track_caller]
    fn refuses_to_train(&self, line: &str, cause: &str) {
        let before = self.names();
        let (_, log) = self.exits(1, &format!("train {line}"));
        assert!(log.contains(cause) && !log.contains("step 1 of"), "{line}: {log}");
        assert_eq!(self.names(), before, "{line}");
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("")).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}
