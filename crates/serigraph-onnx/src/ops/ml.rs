//! The operators of `ai.onnx.ml` that compute with numbers.

mod features;
mod linear;
mod scores;
mod trees;
mod vectors;

use serigraph_core::DType;
use serigraph_graph::Value;

use super::{Table, one};
use crate::error::{Refusal, refuse};
use crate::file::tables::{HOISTED, numbers};
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("ArrayFeatureExtractor", features::extract),
    ("Binarizer", features::binarize),
    ("CategoryMapper", features::encode),
    ("FeatureVectorizer", features::vectorize),
    ("Imputer", features::impute),
    ("LabelEncoder", features::encode),
    ("LinearClassifier", linear::classify),
    ("LinearRegressor", linear::regress),
    ("Normalizer", features::normalize),
    ("OneHotEncoder", features::one_hot),
    ("SVMClassifier", vectors::classify),
    ("SVMRegressor", vectors::regress),
    ("Scaler", features::scale),
    ("TreeEnsemble", trees::regress),
    ("TreeEnsembleClassifier", trees::classify),
    ("TreeEnsembleRegressor", trees::regress),
    // The model keeps the keys; see `Labels`.
    ("ZipMap", |n| one(n.input(0))),
];

type Built = Result<Value, Refusal>;

/// The numbers of the first of the attributes `names` that has any.
fn optional(n: &mut Node<'_, '_>, names: &[&str]) -> Result<Option<Value>, Refusal> {
    for attribute in Vec::from_iter(names.iter().filter_map(|name| n.attribute(name))) {
        if attribute.s == HOISTED {
            return n.input(attribute.i as usize).map(Some);
        }
        if let Some(numbers) = numbers(attribute)? {
            return Ok(Some(n.constant(numbers)?));
        }
    }
    Ok(None)
}

fn required(n: &mut Node<'_, '_>, names: &[&str]) -> Built {
    optional(n, names)?.map_or_else(|| refuse!("its attribute `{}` is missing", names[0]), Ok)
}

/// The input as a matrix of `dtype`, with an example in each row.
fn examples(n: &mut Node<'_, '_>, dtype: DType) -> Built {
    let x = n.input(0)?;
    let x = if n.rank(x) == 1 { n.insert_axis(x, 0)? } else { x };
    n.dims::<2>(x)?;
    Ok(n.cast(x, dtype)?)
}

/// The attribute `name` as a matrix with a column for each feature of `x`.
fn matrix(n: &mut Node<'_, '_>, name: &str, x: Value) -> Built {
    let (numbers, features) = (required(n, &[name])?, n.len(x, 1));
    let count = n.graph().info(numbers).elements();
    if !count.is_multiple_of(features) || features == 0 {
        refuse!("its {count} `{name}` do not suit an input of {features} features");
    }
    Ok(n.reshape(numbers, &[count / features, features])?)
}

/// `x` times the transpose of `matrix`.
fn project(n: &mut Node<'_, '_>, x: Value, matrix: Value) -> Built {
    let matrix = n.transpose_matrices(matrix)?;
    n.formula([x], |[x]| x.matmul(matrix))
}
