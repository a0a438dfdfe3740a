//! A model with LoRA adapters, and how it is saved: merged where its weights are floats, and the adapters alone.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use serigraph::core::{Scalar, scratch};
use serigraph::graph::{Weight, Weights};
use serigraph::onnx::internal::{Adapter, AtomicFile, Lora, map_open_file};
use serigraph::{DType, Error, Model, Tensor, TensorInfo};

use super::{Tuning, TuningError};
use crate::TaskError;

/// A larger rank would save nothing.
const MOST_RANK: usize = 1024;

/// A model as it is saved, and what was added to it for training.
pub struct Adapted {
    /// Without any adapters.
    pub base: Model,
    lora: Option<Lora>,
    adapters: Vec<Adapter>,
    /// The adapters' matrices as they start.
    start: Weights,
}

fn widened(weight: &Weight) -> Result<Tensor, Error> {
    let own = weight.to_tensor()?;
    let info = TensorInfo::new(DType::F32, own.shape())?;
    Ok(Tensor::from_fn(info, |at| Scalar::read(own.dtype(), own.bytes(), at))?)
}

impl Adapted {
    /// Keeps `base`, and gives it with any adapters that `tuning` asks for.
    pub fn new(base: Model, tuning: &Tuning, seed: u64) -> Result<(Self, Model), TaskError> {
        let refusal = |cause: &str| Err(TuningError::Setting(cause.into()).into());
        let Some(rank) = tuning.lora.map(usize::from) else {
            let model = base.reparsed()?;
            return Ok((
                Self { base, lora: None, adapters: Vec::new(), start: Weights::new() },
                model,
            ));
        };
        let scale = tuning.lora_alpha.map_or(2.0, |alpha| alpha / rank as f64);
        if rank > MOST_RANK || !(scale as f32).is_normal() || scale < 0.0 {
            return refusal(
                "--lora must be at most 1024, and --lora-alpha a finite number above 0",
            );
        }
        if !tuning.train_only.is_empty() {
            return refusal(
                "--lora already chooses what trains; leave out --train-only, and narrow it with --freeze",
            );
        }
        let lora = Lora { rank, scale, seed };
        let (model, adapters) = base.with_adapters(lora, true)?;
        if adapters.is_empty() {
            return refusal(
                "--lora needs a MatMul, Gemm or MatMulNBits with a stored matrix, and the model has none; train without it",
            );
        }
        let start = model.weights().clone();
        Ok((Self { base, lora: Some(lora), adapters, start }, model))
    }

    /// What it holds beside the model that trains.
    pub fn held_bytes(&self) -> u64 {
        self.base.parse_memory().held as u64
    }

    /// Whether it has adapters.
    pub fn has_adapters(&self) -> bool {
        self.lora.is_some()
    }

    fn matrices(&self, adapter: &Adapter, trained: &Weights) -> Result<[Tensor; 2], Error> {
        let [down, up] = [&adapter.down, &adapter.up].map(|name| {
            let own = trained.get(name.as_str()).or(self.start.get(name.as_str()));
            widened(own.ok_or_else(|| Error::NoSuchWeight { name: name.clone() })?)
        });
        Ok([down?, up?])
    }

    /// Writes the model with its `trained` weights.
    pub fn save(&self, path: &Path, trained: &Weights) -> Result<(), TaskError> {
        let partly = self.lora.map(|lora| self.base.with_adapters(lora, false)).transpose()?;
        let (model, mut weights) = (partly.as_ref().map_or(&self.base, |it| &it.0), Weights::new());
        for (name, weight) in
            trained.iter().filter(|it| model.weights().get(it.0.as_str()).is_some())
        {
            weights.insert(name.clone(), weight.clone());
        }
        let file = tempfile::tempfile_in(scratch::folder()).map_err(TuningError::Scratch)?;
        let (mut merged, mut end) = (Vec::new(), 0);
        for adapter in &self.adapters {
            let Some((name, is_transposed)) = &adapter.weight else { continue };
            let weight = trained.get(name.as_str()).or(self.base.weights().get(name.as_str()));
            let weight = weight.ok_or_else(|| Error::NoSuchWeight { name: name.clone() })?;
            let ([down, up], scale) =
                (self.matrices(adapter, trained)?, self.lora.map_or(0.0, |it| it.scale));
            let change = Change::new(
                [down.as_slice()?, up.as_slice()?],
                down.shape()[0],
                scale,
                *is_transposed,
            );
            change.add_to(weight, &file).map_err(TuningError::Scratch)?;
            merged.push((name, weight.info().clone(), end));
            end += weight.info().bytes();
        }
        let bytes =
            (end > 0).then(|| map_open_file(file)).transpose().map_err(TuningError::Scratch)?;
        for (name, info, start) in merged {
            let own = bytes.as_ref().and_then(|all| all.slice(start..start + info.bytes()));
            weights.insert(name.clone(), Weight::new(info, own.expect("it was written"))?);
        }
        Ok(model.save(path, &weights)?)
    }

    /// The file that gets the adapters of a model that is saved at `path`.
    pub fn beside(path: &Path) -> PathBuf {
        path.with_extension("adapter.safetensors")
    }

    /// Writes the adapters, under the names that PEFT gives them, and any other weight that trained.
    pub fn save_adapters(&self, path: &Path, trained: &Weights) -> Result<(), TaskError> {
        let mut tensors = Vec::new();
        for adapter in &self.adapters {
            let names = ["A", "B"]
                .map(|part| format!("base_model.model.{}.lora_{part}.weight", adapter.layer));
            tensors.extend(names.into_iter().zip(self.matrices(adapter, trained)?));
        }
        for (name, own) in
            trained.iter().filter(|it| self.base.weights().get(it.0.as_str()).is_some())
        {
            tensors.push((name.to_string(), widened(own)?));
        }
        let write = || {
            let views = tensors.iter().map(|(name, it)| {
                Ok((name, TensorView::new(safetensors::Dtype::F32, it.shape().into(), it.bytes())?))
            });
            let views = views.collect::<Result<Vec<_>, safetensors::SafeTensorError>>();
            let notes =
                [("format".into(), "pt".into()), ("lora".into(), self.settings().to_string())];
            let bytes = views.and_then(|it| safetensors::serialize(it, Some(notes.into())));
            let staged = AtomicFile::new(path)?.with_privacy(self.base.privacy());
            staged.file().write_all(&bytes.map_err(io::Error::other)?)?;
            staged.close()?()
        };
        Ok(write().map_err(|error| TuningError::Write { path: path.into(), error })?)
    }

    /// As PEFT's `adapter_config.json` has them.
    pub(super) fn settings(&self) -> Value {
        let (rank, scale) = self.lora.map_or((0, 0.0), |it| (it.rank, it.scale));
        let layers = Vec::from_iter(self.adapters.iter().map(|it| &it.layer));
        json!({"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank as f64, "target_modules": layers})
    }
}

/// What an adapter adds to its weight: `left`, with a row for each of the weight's, times `right`.
struct Change {
    left: Vec<f32>,
    right: Vec<f32>,
    rank: usize,
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}

impl Change {
    fn new([down, up]: [&[f32]; 2], rank: usize, scale: f64, is_transposed: bool) -> Self {
        let (mut left, right) = match is_transposed {
            true => (up.to_vec(), down.to_vec()),
            false => (transposed(down, down.len() / rank), transposed(up, rank)),
        };
        left.iter_mut().for_each(|it| *it *= scale as f32);
        Self { left, right, rank }
    }

    /// Appends the sum to `file`, a row at a time.
    fn add_to(&self, weight: &Weight, file: &File) -> io::Result<()> {
        let (dtype, columns, mut out) =
            (weight.info().dtype(), self.right.len() / self.rank, BufWriter::new(file));
        let (mut bytes, mut sums) = (vec![0; columns * dtype.size()], vec![0.0f32; columns]);
        for (row, factors) in self.left.chunks(self.rank).enumerate() {
            weight.bytes().read_at(row * bytes.len(), &mut bytes)?;
            sums.fill(0.0);
            for (factor, line) in factors.iter().zip(self.right.chunks(columns)) {
                sums.iter_mut().zip(line).for_each(|(sum, x)| *sum += factor * x);
            }
            if dtype == DType::F32 {
                let pairs = bytes.as_chunks_mut().0.iter_mut().zip(&sums);
                pairs.for_each(|(own, sum)| *own = (f32::from_ne_bytes(*own) + sum).to_ne_bytes());
            } else {
                for (at, &sum) in sums.iter().enumerate() {
                    Scalar::Float(Scalar::read(dtype, &bytes, at).to_f64() + f64::from(sum))
                        .write(dtype, &mut bytes, at);
                }
            }
            out.write_all(&bytes)?;
        }
        weight.bytes().check_unchanged().map_err(io::Error::other)?;
        out.flush()
    }
}
