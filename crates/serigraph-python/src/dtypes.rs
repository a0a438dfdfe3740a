//! The maps between the element types of PopART, Paddle and ONNX.

use pyo3::prelude::*;
use serigraph::DType;
use serigraph::core::{OnnxDType, PhiDType, PopartDType, PopartTypeName, PopefDType, VarType};

use crate::error::Failure;

/// The names of a vocabulary, with their numbers if it has any.
#[pyfunction]
pub(crate) fn dtype_members(vocabulary: &str) -> PyResult<Vec<(&'static str, Option<i32>)>> {
    macro_rules! members {
        ($type:ty, $number:expr) => {
            <$type>::ALL.iter().map(|&it| (it.name(), Option::from($number(it)))).collect()
        };
    }
    Ok(match vocabulary {
        "numpy" => members!(DType, |_| None::<i32>),
        "onnx" => members!(OnnxDType, OnnxDType::wire),
        "popart" => members!(PopartDType, PopartDType::wire),
        "var" => members!(VarType, VarType::wire),
        "phi" => members!(PhiDType, PhiDType::wire),
        "popef" => members!(PopefDType, |_| None::<i32>),
        _ => {
            let message = format!(
                "there is no vocabulary `{vocabulary}`; choose numpy, onnx, popart, var, phi or popef"
            );
            return Err(Failure::new("InputError", message).into());
        }
    })
}

#[pyfunction]
pub(crate) fn convert_dtype(
    name: &str,
    source: &str,
    target: &str,
) -> Result<&'static str, Failure> {
    macro_rules! maps {
        ($($source:literal $from:ty => $target:literal $to:ty,)*) => {
            match (source, target) {
                $(($source, $target) => Ok(<$to>::try_from(name.parse::<$from>()?)?.name()),)*
                _ => {
                    let known = [$(concat!($source, " to ", $target)),*].join(", ");
                    Err(Failure::new("InputError", format!("there is no map from {source} to {target}; there are: {known}")))
                }
            }
        };
    }
    maps! {
        "numpy" DType => "onnx" OnnxDType,
        "numpy" DType => "popart" PopartDType,
        "onnx" OnnxDType => "numpy" DType,
        "onnx" OnnxDType => "popart" PopartDType,
        "popart" PopartDType => "numpy" DType,
        "popart" PopartDType => "var" VarType,
        "var" VarType => "onnx" OnnxDType,
        "var" VarType => "popart" PopartDType,
        "var" VarType => "popart-text" PopartTypeName,
        "phi" PhiDType => "popart" PopartDType,
        "popef" PopefDType => "phi" PhiDType,
        "popef" PopefDType => "var" VarType,
    }
}
