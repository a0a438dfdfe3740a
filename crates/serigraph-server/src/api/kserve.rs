//! KServe's v2 protocol, with Triton's binary tensors.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serigraph::core::Scalar;
use serigraph::onnx::Declared;
use serigraph::{DType, Dim, Tensor, TensorInfo};

use super::fields::{Fields, items, parse};
use super::{Call, Response, to_json};
use crate::limits::MOST_TEXTS;
use crate::memory::Charge;
use crate::models::Model;
use crate::models::tensors::Job;
use crate::refusal::Refusal;

/// It says how much of a body is JSON. The binary tensors follow that, in their order.
const JSON_LENGTH: &str = "inference-header-content-length";

const MOST_AXES: usize = 32;

/// What an element takes as text, in a buffer that grows.
const TEXT_BYTES: usize = 32;

const TYPES: [(&str, DType); 13] = [
    ("BOOL", DType::Bool),
    ("UINT8", DType::U8),
    ("UINT16", DType::U16),
    ("UINT32", DType::U32),
    ("UINT64", DType::U64),
    ("INT8", DType::I8),
    ("INT16", DType::I16),
    ("INT32", DType::I32),
    ("INT64", DType::I64),
    ("FP16", DType::F16),
    ("BF16", DType::BF16),
    ("FP32", DType::F32),
    ("FP64", DType::F64),
];

pub(super) fn metadata(model: &Model) -> Value {
    let describe = |it: &Declared| {
        let known = TYPES.iter().find(|(_, dtype)| it.dtype == Some(dtype.to_string()));
        let len = |dim: &Dim| if let Dim::Fixed(len) = dim { *len as i64 } else { -1 };
        let shape = it.dims.as_ref().map_or(vec![-1], |dims| dims.iter().map(len).collect());
        // Labels are given as their numbers, and maps of them as rows of scores.
        let other = if it.dtype.is_some() { "INT64" } else { "FP32" };
        json!({"name": it.name, "datatype": known.map_or(other, |it| it.0), "shape": shape})
    };
    let [inputs, outputs] = [&model.contents.inputs, &model.contents.outputs]
        .map(|all| Vec::from_iter(all.iter().map(describe)));
    json!({"name": model.name, "versions": ["1"], "platform": "onnx_onnxv1", "inputs": inputs, "outputs": outputs})
}

/// Writes numbers into a tensor, however their lists are nested.
struct Filler<'a> {
    tensor: &'a mut Tensor,
    count: usize,
}

impl Filler<'_> {
    fn push<E: de::Error>(&mut self, value: Scalar) -> Result<(), E> {
        let (dtype, at) = (self.tensor.dtype(), self.count);
        if at == self.tensor.info().elements() {
            return Err(E::custom("has more values than its shape"));
        }
        value.write(dtype, self.tensor.bytes_mut(), at);
        let kept = Scalar::read(dtype, self.tensor.bytes(), at);
        let is_same = match dtype.is_float() {
            true => kept.to_f64().is_finite(),
            false => kept.to_i128() == value.to_i128() && kept.to_f64() == value.to_f64(),
        };
        self.count += 1;
        is_same
            .then_some(())
            .ok_or_else(|| E::custom(format!("has a value that {dtype} cannot hold")))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Filler<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Filler<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("numbers")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.push(Scalar::Int(value.into()))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push(Scalar::Int(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push(Scalar::Int(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.push(Scalar::Float(value))
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<(), S::Error> {
        while list.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }
}

/// The one parameter that an object may have, under `parameters`.
fn parameter<'a, T: serde::Deserialize<'a>>(
    of: &mut Fields<'a>,
    name: &str,
    wanted: &str,
) -> Result<Option<T>, Refusal> {
    let Some(mut all) = of.take::<Fields<'a>>("parameters", "an object")? else { return Ok(None) };
    let value = all.take(name, wanted)?;
    all.finish(&[]).map(|()| value)
}

/// One input, whose bytes are the next of `binary` unless it has them as JSON.
fn input(
    value: &RawValue,
    binary: &mut &[u8],
    charge: &Charge,
) -> Result<(String, Tensor), Refusal> {
    let mut fields: Fields<'_> = parse("inputs", value, "a list of objects")?;
    let name: String = parse("name", fields.required("name")?, "a string")?;
    let fault = |fault: String| Refusal::parameter(&name, fault);
    let kind: String = parse("datatype", fields.required("datatype")?, "a string")?;
    let dtype = TYPES.iter().find(|own| own.0 == kind).map(|own| own.1);
    let dtype =
        dtype.ok_or_else(|| fault("has a datatype that is not one of numbers or BOOL".into()))?;
    let shape =
        Some(fields.required("shape")?).filter(|it| it.get().matches(',').count() < MOST_AXES);
    let shape = shape.ok_or_else(|| fault(format!("has more than {MOST_AXES} axes")))?;
    let shape: Vec<usize> = parse("shape", shape, "a list of whole numbers")?;
    let info =
        TensorInfo::new(dtype, shape).map_err(|error| fault(format!("cannot be: {error}")))?;
    let size: Option<usize> = parameter(&mut fields, "binary_data_size", "a whole number")?;
    let tensor = match (size, fields.raw("data")) {
        (Some(size), None) => {
            let bytes = binary.split_off(..size).filter(|_| size == info.bytes());
            let bytes = bytes
                .ok_or_else(|| fault(format!("needs {} bytes of binary data", info.bytes())))?;
            Tensor::from_bytes(info, bytes).map_err(|error| fault(format!("cannot be: {error}")))?
        }
        (None, Some(data)) => {
            let few = || fault("has fewer values than its shape".into());
            Some(()).filter(|()| info.elements() <= data.get().len()).ok_or_else(few)?;
            charge.add(info.bytes())?;
            let mut tensor = Tensor::zeros(info).map_err(|_| Refusal::busy())?;
            let mut filler = Filler { tensor: &mut tensor, count: 0 };
            filler.deserialize(data).map_err(|error| fault(error.to_string()))?;
            (filler.count == tensor.info().elements()).then_some(tensor).ok_or_else(few)?
        }
        _ => return Err(fault("needs either `data` or a `binary_data_size`".into())),
    };
    fields.finish(&[]).map(|()| (name, tensor))
}

/// The name of each output that is wanted, and whether in binary.
fn wanted(fields: &mut Fields<'_>, model: &Model) -> Result<Vec<(String, bool)>, Refusal> {
    let is_binary = parameter(fields, "binary_data_output", "true or false")?.unwrap_or(false);
    let known = || model.contents.outputs.iter().map(|it| it.name.clone());
    let Some(listed) = fields.raw("outputs").filter(|it| it.get() != "[]") else {
        return Ok(known().map(|name| (name, is_binary)).collect());
    };
    let mut all = Vec::<(String, bool)>::new();
    for value in items("outputs", listed, MOST_TEXTS)? {
        let mut fields: Fields<'_> = parse("outputs", value, "a list of objects")?;
        let name: String = parse("name", fields.required("name")?, "a string")?;
        if known().all(|own| own != name) || all.iter().any(|own| own.0 == name) {
            let known = Vec::from_iter(known()).join(", ");
            return Err(Refusal::parameter(
                &name,
                format!("is no output, or is asked for twice; the model gives: {known}"),
            ));
        }
        all.push((
            name,
            parameter(&mut fields, "binary_data", "true or false")?.unwrap_or(is_binary),
        ));
        fields.finish(&[])?;
    }
    Ok(all)
}

/// A tensor's values, as one flat list.
struct Flat<'a>(&'a Tensor);

impl Serialize for Flat<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let values = self.0.scalars();
        match self.0.dtype() {
            DType::Bool => to.collect_seq(values.map(Scalar::is_true)),
            DType::F64 => to.collect_seq(values.map(Scalar::to_f64)),
            dtype if dtype.is_float() => to.collect_seq(values.map(|it| it.to_f64() as f32)),
            _ => to.collect_seq(values.map(Scalar::to_i128)),
        }
    }
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'a str,
    shape: &'a [usize],
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Flat<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
}

#[derive(Serialize)]
struct Inference<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    outputs: Vec<Output<'a>>,
}

pub(super) async fn infer(mut call: Call<'_>, name: &str) -> Result<Response, Refusal> {
    let (model, body) = (call.models.named(name)?, std::mem::take(&mut call.body));
    let length = call
        .head
        .headers
        .get(JSON_LENGTH)
        .map_or(Some(body.len()), |it| it.to_str().ok()?.parse().ok());
    let parts = length.and_then(|length| body.split_at_checked(length));
    let (text, mut binary) =
        parts.ok_or_else(|| Refusal::parameter(JSON_LENGTH, "must be a length within the body"))?;
    let mut fields = Fields::new(text)?;
    let inputs = items("inputs", fields.required("inputs")?, MOST_TEXTS)?.into_iter();
    let inputs = inputs.map(|it| input(it, &mut binary, &call.charge)).collect::<Result<_, _>>()?;
    let (id, wanted) = (fields.text("id")?, wanted(&mut fields, model)?);
    fields.finish(&[])?;
    if !binary.is_empty() {
        return Err(Refusal::invalid("the body has more binary data than its inputs take"));
    }
    drop(body);
    let text_bytes = if wanted.iter().all(|it| it.1) { 0 } else { TEXT_BYTES };
    let found = model.tensors.ask(&call.charge, |reply| Job { inputs, text_bytes, reply }).await?;

    let (mut outputs, mut binary) = (Vec::new(), Vec::new());
    for (name, is_binary) in &wanted {
        let (_, tensor) = found.iter().find(|own| own.0 == *name).ok_or_else(Refusal::failed)?;
        let datatype =
            TYPES.iter().find(|own| own.1 == tensor.dtype()).ok_or_else(Refusal::failed)?.0;
        let parameters = is_binary.then(|| json!({"binary_data_size": tensor.bytes().len()}));
        let data = (!is_binary).then_some(Flat(tensor));
        outputs.push(Output { name, datatype, shape: tensor.shape(), data, parameters });
        binary.extend(is_binary.then_some(tensor.bytes()));
    }
    let text = to_json(&Inference { model_name: &model.name, model_version: "1", id, outputs });
    if binary.is_empty() {
        return Ok(call.respond("application/json", text));
    }
    binary.insert(0, &text);
    let mut response = call.respond("application/octet-stream", binary.concat());
    response.headers_mut().insert(JSON_LENGTH, text.len().into());
    Ok(response)
}
