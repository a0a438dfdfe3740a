//! Gives a model's products low-rank adapters.

use std::collections::HashMap;

use serigraph_core::{DType, Scalar, Tensor, TensorId, TensorInfo};

use super::head::fraction;
use super::{Edit, wire_type};
use crate::error::Refusal;
use crate::file::nodes::is_standard;
use crate::file::order::reads;
use crate::file::proto::NodeProto;
use crate::parameters::wiring::LONGEST_DETOUR;
use crate::{Model, OnnxError};

/// What adapters are to be like.
#[derive(Clone, Copy, Debug)]
pub struct Lora {
    /// The width between an adapter's two matrices.
    pub rank: usize,
    /// What its result is multiplied by.
    pub scale: f64,
    /// The seed of its first matrix. Its second starts as zeros.
    pub seed: u64,
}

/// One product's adapter.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The layer, as PyTorch would name it if the model has kept such names.
    pub layer: String,
    /// Its `float32` matrices: `[rank, inputs]`, and `[outputs, rank]`.
    pub down: TensorId,
    /// See [`down`](Self::down).
    pub up: TensorId,
    /// The float weight that it can be added to, and whether that is `[outputs, inputs]`.
    pub weight: Option<(TensorId, bool)>,
}

/// A product with a stored matrix.
struct Product<'m> {
    node: &'m NodeProto,
    sizes: [usize; 2],
    dtype: DType,
    stored: &'m str,
    /// Whether that is transposed, if it is of floats and this product's alone.
    merges: Option<bool>,
}

fn int(node: &NodeProto, name: &str) -> Option<i64> {
    node.attribute.iter().find(|it| it.name == name).map(|it| it.i)
}

struct Finder<'m> {
    model: &'m Model,
    makers: HashMap<&'m str, &'m NodeProto>,
    readers: HashMap<&'m str, usize>,
}

impl<'m> Finder<'m> {
    fn new(model: &'m Model) -> Self {
        let made =
            model.nodes.iter().filter_map(|node| Some((node.output.first()?.as_str(), node)));
        let mut readers = HashMap::new();
        for name in model.nodes.iter().flat_map(reads) {
            *readers.entry(name.as_str()).or_default() += 1;
        }
        Self { model, makers: made.collect(), readers }
    }

    fn info(&self, name: &str) -> Option<&'m TensorInfo> {
        self.model.weights().get(name).map(|weight| weight.info())
    }

    fn product(&self, node: &'m NodeProto) -> Option<Product<'m>> {
        let (mut stored, is_standard) = (node.input.get(1)?.as_str(), is_standard(&node.domain));
        let is_plain = |name: &str| node.attribute.iter().all(|it| it.name != name || it.f == 1.0);
        let mut is_transposed = match node.op_type.as_str() {
            "MatMulNBits" => {
                let [k, n] = ["K", "N"].map(|name| usize::try_from(int(node, name)?).ok());
                let dtype = self.info(node.input.get(2)?)?.dtype();
                return Some(Product { node, sizes: [k?, n?], dtype, stored, merges: None });
            }
            "MatMul" if is_standard => false,
            "Gemm" if is_standard && int(node, "transA").unwrap_or(0) == 0 && is_plain("alpha") => {
                int(node, "transB").unwrap_or(0) != 0
            }
            _ => return None,
        };
        let (mut dtype, mut merges) = (None, true);
        for _ in 0..LONGEST_DETOUR {
            merges &= self.readers.get(stored) == Some(&1);
            if let Some(info) = self.info(stored) {
                let narrow = self.model.narrow.get(stored).map(|it| &it.shape[..]);
                let &[a, b] = narrow.unwrap_or(info.shape()) else { return None };
                let sizes = if is_transposed { [b, a] } else { [a, b] };
                let merges = (merges && info.dtype().is_float()).then_some(is_transposed);
                let dtype = Some(dtype.unwrap_or(info.dtype())).filter(|it| it.is_float())?;
                return Some(Product { node, sizes, dtype, stored, merges });
            }
            let passer = self.makers.get(stored)?;
            match passer.op_type.as_str() {
                "Identity" => {}
                "Transpose" => is_transposed ^= passer.attribute.iter().all(|it| it.ints != [0, 1]),
                "Cast" => dtype = dtype.or(crate::file::tensor::dtype(int(passer, "to")?).ok()),
                "DequantizeLinear" => {
                    dtype = dtype.or(Some(self.info(passer.input.get(1)?)?.dtype()))
                }
                _ => return None,
            }
            stored = passer.input.first()?;
        }
        None
    }

    /// The product that gives the logits. It is as large as a vocabulary, or else a head that trains itself.
    fn head(&self) -> Option<&'m str> {
        let next = |node: &&'m NodeProto| {
            node.input.iter().find_map(|it| self.makers.get(it.as_str()).copied())
        };
        let way = std::iter::successors(self.makers.get("logits").copied(), next);
        let head = way
            .take(LONGEST_DETOUR)
            .find(|node| node.op_type.contains("MatMul") || node.op_type == "Gemm")?;
        Some(&head.output[0])
    }
}

impl Product<'_> {
    fn layer(&self) -> String {
        let by_weight = self
            .stored
            .split_once(".MatMul.")
            .map(|it| it.0)
            .or(self.stored.strip_suffix(".weight"));
        let by_node =
            || Some(self.node.name.strip_prefix('/')?.rsplit_once('/')?.0.replace('/', "."));
        by_weight.map(String::from).or_else(by_node).unwrap_or_else(|| self.stored.into())
    }

    fn adapt(&self, edit: &mut Edit<'_>, lora: Lora, seed: u64) -> Result<Adapter, Refusal> {
        let ([inputs, outputs], result) = (self.sizes, &self.node.output[0]);
        let (layer, bound) = (edit.fresh_name(&self.layer()), (inputs as f64).sqrt().recip());
        let draw = |at| Scalar::Float(bound * (2.0 * fraction(seed, at) - 1.0));
        let down = Tensor::from_fn(TensorInfo::new(DType::F32, [lora.rank, inputs])?, draw)?;
        let up = Tensor::zeros(TensorInfo::new(DType::F32, [outputs, lora.rank])?)?;
        let tensors = [
            ("lora_A.weight", down),
            ("lora_B.weight", up),
            ("lora_scale", Tensor::new([], vec![lora.scale as f32])?),
        ];
        let [down, up, scale] =
            tensors.map(|(name, own)| edit.add_weight(&format!("{layer}.{name}"), &own));
        let (frozen, mut steps) = (edit.fresh_name(&format!("{layer}/frozen")), Vec::new());
        let original = edit.maker(result).cloned().unwrap_or_default();
        let mut node = |operator: &str, inputs: &[&str], to: Option<DType>| {
            let output = edit.fresh_name(&format!("{layer}/lora/{operator}{}", steps.len()));
            let step = original.neighbour(operator, inputs, &output);
            steps.push(to.into_iter().fold(step, |step, to| step.with_int("to", wire_type(to))));
            output
        };
        let converts = self.dtype != DType::F32;
        let x = if converts {
            node("Cast", &[&self.node.input[0]], Some(DType::F32))
        } else {
            self.node.input[0].clone()
        };
        let [first, second] = [&down, &up].map(|matrix| node("Transpose", &[matrix], None));
        let narrow = node("MatMul", &[&x, &first], None);
        let narrow = node("Mul", &[&narrow, &scale], None);
        let change = node("MatMul", &[&narrow, &second], None);
        let change = if converts { node("Cast", &[&change], Some(self.dtype)) } else { change };
        steps.push(original.neighbour("Add", &[&frozen, &change], result));
        edit.maker(result).into_iter().for_each(|own| own.outputs[0].clone_from(&frozen));
        steps.into_iter().for_each(|step| edit.insert_after(result, step));
        let weight = self.merges.map(|is_transposed| (self.stored.into(), is_transposed));
        Ok(Adapter { layer, down: down.into(), up: up.into(), weight })
    }
}

#[doc(hidden)]
impl Model {
    /// The same model, parsed again. It shares the files.
    pub fn reparsed(&self) -> Result<Self, OnnxError> {
        let mut own = Self::parse(self.source.clone(), None, "the model".into())?;
        (own.path, own.privacy) = (self.path.clone(), self.privacy);
        Ok(own)
    }

    /// The same model, with an adapter on each product with a stored matrix but the one that gives `logits`.
    /// Unless `all` are wanted, those that could be merged are left out of the model.
    pub fn with_adapters(&self, lora: Lora, all: bool) -> Result<(Self, Vec<Adapter>), OnnxError> {
        let (finder, mut edit, mut adapters) = (Finder::new(self), Edit::new(self)?, Vec::new());
        let head = finder.head();
        let products = self.nodes.iter().filter_map(|node| finder.product(node));
        let products = products.filter(|it| !it.stored.contains(".lora_"));
        // A new head has the seed itself.
        for (product, seed) in products.filter(|it| head != Some(&it.node.output[0])).zip(1u64..) {
            if all || product.merges.is_none() {
                let adapter = product.adapt(&mut edit, lora, lora.seed.wrapping_add(seed << 40));
                adapters.push(adapter.map_err(|why| why.of_tensor(product.stored))?);
            }
        }
        Ok((edit.finish()?, adapters))
    }
}
