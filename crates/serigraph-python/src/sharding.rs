//! Sharding plans, which `serigraph.sharding` gives as they are.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use serigraph::TensorInfo;
use serigraph::core::TensorId;
use serigraph::sharding::{self, ShardTensorType, ShardingMethod};

use crate::error::Failure;

type Outcome<T> = Result<T, Failure>;

const METHODS: [(&str, ShardingMethod); 3] = [
    ("DynamicShard", ShardingMethod::DynamicShard),
    ("StaticShard", ShardingMethod::StaticShard),
    ("Loop", ShardingMethod::Loop),
];

fn info(dtype: &str, shape: &[usize]) -> Outcome<TensorInfo> {
    Ok(TensorInfo::of_shape(dtype.parse()?, shape)?)
}

/// How one axis is cut into consecutive shards, which may be uneven.
#[pyclass(frozen, eq, module = "serigraph.sharding")]
#[derive(PartialEq)]
pub(crate) struct AxisSplit(sharding::AxisSplit);

#[pymethods]
impl AxisSplit {
    /// Shards of `size`, and a last one with the rest.
    #[staticmethod]
    fn by_size(length: usize, size: usize) -> Outcome<Self> {
        Ok(Self(sharding::AxisSplit::by_size(length, size)?))
    }

    /// So many shards, as even as they can be.
    #[staticmethod]
    fn into_parts(length: usize, parts: usize) -> Outcome<Self> {
        Ok(Self(sharding::AxisSplit::into_parts(length, parts)?))
    }

    /// Shards of these sizes.
    #[staticmethod]
    fn from_sizes(sizes: Vec<usize>) -> Outcome<Self> {
        Ok(Self(sharding::AxisSplit::from_sizes(sizes)?))
    }

    /// The number of shards.
    #[getter]
    fn count(&self) -> usize {
        self.0.count()
    }

    /// Where a shard starts and ends on the axis, or None past the last.
    fn range(&self, shard: usize) -> Option<(usize, usize)> {
        self.0.range(shard).map(|range| (range.start, range.end))
    }
}

/// How one tensor is cut into shards. A `dtype` is a NumPy name, such as "float32".
#[pyclass(frozen, eq, module = "serigraph.sharding")]
#[derive(PartialEq)]
pub(crate) struct ShardTensorInfo(sharding::ShardTensorInfo);

#[pymethods]
impl ShardTensorInfo {
    /// A tensor that is cut along `axis`.
    #[staticmethod]
    fn split(
        name: &str,
        dtype: &str,
        shape: Vec<usize>,
        axis: usize,
        split: &AxisSplit,
    ) -> Outcome<Self> {
        Ok(Self(sharding::ShardTensorInfo::split(
            name.into(),
            info(dtype, &shape)?,
            axis,
            &split.0,
        )?))
    }

    /// `count` shards that each have the whole shape: copies of it, or partial results.
    #[staticmethod]
    fn uncut(name: &str, dtype: &str, shape: Vec<usize>, count: usize) -> Outcome<Self> {
        Ok(Self(sharding::ShardTensorInfo::uncut(name.into(), info(dtype, &shape)?, count)?))
    }

    /// `count` shards, of which number `b` is this tensor plus `b`.
    #[staticmethod]
    fn offset(name: &str, dtype: &str, shape: Vec<usize>, count: usize) -> Outcome<Self> {
        Ok(Self(sharding::ShardTensorInfo::offset(name.into(), info(dtype, &shape)?, count)?))
    }

    /// The name of the whole tensor.
    #[getter]
    fn name(&self) -> &str {
        self.0.id().as_str()
    }

    /// Its element type.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.whole().dtype().name()
    }

    /// The shape of the whole tensor.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.whole().shape())
    }

    /// The axis that is cut, if one is.
    #[getter]
    fn axis(&self) -> Option<usize> {
        self.0.axis()
    }

    /// The number of shards.
    #[getter]
    fn count(&self) -> usize {
        self.0.count()
    }

    /// Whether it was made by `offset`.
    #[getter]
    fn is_offset(&self) -> bool {
        self.0.shard_type() == ShardTensorType::Offset
    }

    /// The shape of a shard, or None past the last.
    fn shard_shape<'py>(
        &self,
        py: Python<'py>,
        shard: usize,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.0.shard_info(shard).map(|info| PyTuple::new(py, info.shape())).transpose()
    }

    /// Where a shard starts and ends on the axis, or None if there is no such cut.
    fn shard_range(&self, shard: usize) -> Option<(usize, usize)> {
        self.0.shard_range(shard).map(|range| (range.start, range.end))
    }
}

/// Which tensors are cut into shards, and how. `method` is "DynamicShard", "StaticShard" or "Loop".
#[pyclass(module = "serigraph.sharding")]
pub(crate) struct ShardingPlan(sharding::ShardingPlan);

#[pymethods]
impl ShardingPlan {
    #[new]
    #[pyo3(signature = (method = "DynamicShard"))]
    fn new(method: &str) -> Outcome<Self> {
        let Some((_, known)) = METHODS.into_iter().find(|(name, _)| *name == method) else {
            let names = METHODS.map(|it| it.0).join(", ");
            return Err(Failure::new(
                "InputError",
                format!("there is no method `{method}`; choose one of {names}"),
            ));
        };
        Ok(Self(sharding::ShardingPlan::new(known)))
    }

    /// Describes shards that are yet to be made.
    fn insert_info(&mut self, name: &str, info: &ShardTensorInfo) -> Outcome<()> {
        Ok(self.0.insert_info(name.into(), info.0.clone())?)
    }

    /// Names shards that exist. `graph` has the dtype and the shape of each, and of the whole.
    fn insert_ids(
        &mut self,
        name: &str,
        shards: Vec<String>,
        graph: HashMap<String, (String, Vec<usize>)>,
    ) -> Outcome<()> {
        let tensor = |(name, (dtype, shape)): (String, (String, Vec<usize>))| {
            Ok((name.into(), info(&dtype, &shape)?))
        };
        let graph: HashMap<TensorId, _> = graph.into_iter().map(tensor).collect::<Outcome<_>>()?;
        Ok(self.0.insert_ids(name.into(), shards.into_iter().map(Into::into).collect(), &graph)?)
    }

    /// Forgets a tensor, and gives what was known of it.
    fn remove(&mut self, name: &str) -> Option<ShardTensorInfo> {
        self.0.remove(name).map(ShardTensorInfo)
    }

    /// How a tensor is cut, if the plan has it.
    fn info(&self, name: &str) -> Option<ShardTensorInfo> {
        self.0.info(name).cloned().map(ShardTensorInfo)
    }

    /// The names of a tensor's shards, if they were given.
    fn ids(&self, name: &str) -> Option<Vec<&str>> {
        Some(self.0.ids(name)?.iter().map(TensorId::as_str).collect())
    }

    /// The names of the tensors that it has.
    #[getter]
    fn names(&self) -> Vec<&str> {
        self.0.info_map().keys().map(TensorId::as_str).collect()
    }

    /// The method that it was made with.
    #[getter]
    fn method(&self) -> String {
        format!("{:?}", self.0.method())
    }

    /// The number of shards, which all its tensors share.
    #[getter]
    fn total_shards(&self) -> usize {
        self.0.total_shards()
    }

    #[setter]
    fn set_total_shards(&mut self, total: usize) -> Outcome<()> {
        Ok(self.0.set_total_shards(total)?)
    }

    /// Whether the method "DynamicShard" applies: each tensor's shards have one shape.
    fn can_dynamic_shard(&self) -> bool {
        self.0.can_dynamic_shard()
    }

    /// Whether one loop body can take every shard.
    fn can_loop(&self) -> bool {
        self.0.can_loop()
    }
}
