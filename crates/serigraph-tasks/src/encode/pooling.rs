//! What sentence-transformers does to a text's token vectors: pooling, dense layers and normalising.

use serde::Deserialize;
use serigraph::core::Scalar;
use serigraph::onnx::internal::Pooling as InGraph;
use serigraph::{Source, Tensor};
use serigraph_io::files::read_named;

use crate::TaskError;
use crate::folder::{Folder, read_text};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Cls,
    Max,
    Mean,
    MeanSqrtLenTokens,
    Weightedmean,
    Lasttoken,
}

/// The flags of older files, in the order in which their results are joined.
const FLAGS: [(&str, Mode); 6] = [
    ("/pooling_mode_cls_token", Mode::Cls),
    ("/pooling_mode_max_tokens", Mode::Max),
    ("/pooling_mode_mean_tokens", Mode::Mean),
    ("/pooling_mode_mean_sqrt_len_tokens", Mode::MeanSqrtLenTokens),
    ("/pooling_mode_weightedmean_tokens", Mode::Weightedmean),
    ("/pooling_mode_lasttoken", Mode::Lasttoken),
];

enum Layer {
    /// Its folder, until it is [loaded](Pooling::load).
    Unread(String),
    Dense {
        weights: Vec<f32>,
        bias: Vec<f32>,
        has_tanh: bool,
    },
    Normalize,
}

pub(crate) struct Pooling {
    modes: Vec<Mode>,
    pub(super) includes_prompt: bool,
    layers: Vec<Layer>,
}

impl Pooling {
    /// That of the folder's `modules.json`, or else the normalised mean.
    pub(crate) fn of(folder: &Folder) -> Result<Self, TaskError> {
        #[derive(Deserialize)]
        struct Module {
            path: String,
            r#type: String,
        }
        let mut own =
            Self { modes: vec![Mode::Mean], includes_prompt: true, layers: vec![Layer::Normalize] };
        let Some(file) = folder.find("modules.json")? else { return Ok(own) };
        let modules: Vec<Module> =
            serde_json::from_str(&read_text(&file)?).map_err(|it| TaskError::damaged(&file, it))?;
        own.layers.clear();
        for Module { path, r#type } in modules {
            if path.contains(['/', '\\']) || path.starts_with('.') {
                return Err(TaskError::damaged(
                    &file,
                    format!("`{path}` is not the name of a subfolder"),
                ));
            }
            match r#type.rsplit('.').next() {
                Some("Transformer" | "Dropout") => {}
                Some("Pooling") => own.read_modes(folder, &format!("{path}/config.json"))?,
                Some("Dense") => own.layers.push(Layer::Unread(path)),
                Some("Normalize") => own.layers.push(Layer::Normalize),
                _ => {
                    return Err(folder.unsuited(
                        "embed",
                        format!("Serigraph lacks its module `{}`", r#type.escape_debug()),
                    ));
                }
            }
        }
        Ok(own)
    }

    /// The same pooling within a graph, if it is one that can train.
    pub(crate) fn in_graph(&self) -> Option<InGraph> {
        let is_plain = self.layers.iter().all(|layer| matches!(layer, Layer::Normalize));
        match self.modes[..] {
            _ if !is_plain => None,
            // Cosines do not depend on the length.
            [Mode::Mean | Mode::MeanSqrtLenTokens] => Some(InGraph::Mean),
            [Mode::Cls] => Some(InGraph::First),
            [Mode::Lasttoken] => Some(InGraph::Last),
            _ => None,
        }
    }

    fn read_modes(&mut self, folder: &Folder, name: &str) -> Result<(), TaskError> {
        let config = folder.require(name).and_then(|_| folder.config(&[name]))?;
        let one = config.get(&["/pooling_mode"]).map(|mode: Option<Mode>| Vec::from_iter(mode));
        let mut modes =
            one.or_else(|_| config.get(&["/pooling_mode"]).map(Option::unwrap_or_default))?;
        for (flag, mode) in if modes.is_empty() { &FLAGS[..] } else { &[] } {
            modes.extend(config.get(&[flag])?.unwrap_or(false).then_some(*mode));
        }
        self.modes = if modes.is_empty() { vec![Mode::Mean] } else { modes };
        self.includes_prompt = config.get(&["/include_prompt"])?.unwrap_or(true);
        Ok(())
    }

    /// Reads its dense layers, for token vectors of this `width`, and gives the width of an embedding.
    pub(super) fn load(&mut self, folder: &Folder, width: usize) -> Result<usize, TaskError> {
        let mut width = width * self.modes.len();
        for layer in &mut self.layers {
            let Layer::Unread(name) = layer else { continue };
            let (path, config) = (
                folder.require(&format!("{name}/model.safetensors"))?,
                folder.config(&[&format!("{name}/config.json")])?,
            );
            let tensors = read_named(&path).map_err(|error| TaskError::damaged(&path, error))?;
            let floats = |name: &str| {
                let Some((_, stored)) = tensors.iter().find(|(own, _)| own == name) else {
                    return Ok(Vec::new());
                };
                let mut tensor = Tensor::zeros(stored.info().clone())?;
                stored.read_at(0, tensor.bytes_mut()).map_err(TaskError::reading(&path))?;
                Ok::<_, TaskError>(tensor.scalars().map(|it: Scalar| it.to_f64() as f32).collect())
            };
            let (weights, mut bias) = (floats("linear.weight")?, floats("linear.bias")?);
            let activation: String =
                config.get(&["/activation_function"])?.unwrap_or("Tanh".into());
            let (has_tanh, outputs) = (activation.ends_with("Tanh"), weights.len() / width.max(1));
            if outputs == 0
                || outputs * width != weights.len()
                || !has_tanh && !activation.ends_with("Identity")
            {
                return Err(folder.unsuited(
                    "embed",
                    format!("its layer `{name}` is not a plain one of {width} inputs"),
                ));
            }
            bias.resize(outputs, 0.0);
            (*layer, width) = (Layer::Dense { weights, bias, has_tanh }, outputs);
        }
        Ok(width)
    }

    /// The embedding of `vectors` of this `width`, of which the first `skipped` are the prompt's. It is
    /// yet to be [finished](Self::finish).
    pub(super) fn apply(&self, vectors: &[f32], width: usize, skipped: usize) -> Vec<f32> {
        let (count, mut all) = (vectors.len() / width, Vec::new());
        let first = skipped.min(count - 1);
        for mode in &self.modes {
            let mut own = vec![if matches!(mode, Mode::Max) { f32::MIN } else { 0.0 }; width];
            let (kept, places) =
                ((count - first) as f32, (first + 1..=count).sum::<usize>() as f32);
            for (at, vector) in vectors.chunks_exact(width).enumerate().skip(first) {
                let weight = match mode {
                    Mode::Cls => f32::from(at == first),
                    Mode::Lasttoken => f32::from(at + 1 == count),
                    Mode::Mean => kept.recip(),
                    Mode::MeanSqrtLenTokens => kept.sqrt().recip(),
                    Mode::Weightedmean => (at + 1) as f32 / places,
                    Mode::Max => {
                        own.iter_mut().zip(vector).for_each(|(own, x)| *own = own.max(*x));
                        continue;
                    }
                };
                own.iter_mut().zip(vector).for_each(|(own, x)| *own += weight * x);
            }
            all.extend(own);
        }
        let last = usize::from(matches!(self.layers.last(), Some(Layer::Normalize)));
        self.layers[..self.layers.len() - last].iter().fold(all, |x, layer| layer.apply(x))
    }

    /// Normalises an embedding, if that is the last thing done to it.
    pub(super) fn finish(&self, embedding: Vec<f32>) -> Vec<f32> {
        let last = self.layers.last().filter(|it| matches!(it, Layer::Normalize));
        last.into_iter().fold(embedding, |x, layer| layer.apply(x))
    }
}

impl Layer {
    fn apply(&self, x: Vec<f32>) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(&x).map(|(a, b)| a * b).sum::<f32>();
        let Self::Dense { weights, bias, has_tanh } = self else {
            let length = dot(&x).sqrt().max(1e-12);
            return x.iter().map(|value| value / length).collect();
        };
        let sums = weights.chunks(x.len()).zip(bias).map(|(row, bias)| dot(row) + bias);
        sums.map(|sum| if *has_tanh { sum.tanh() } else { sum }).collect()
    }
}
