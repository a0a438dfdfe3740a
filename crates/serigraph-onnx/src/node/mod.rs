//! The view of one ONNX node that an operator's import works with.

mod axes;
mod calls;
pub(crate) mod context;
pub(crate) mod formula;
pub(crate) mod item;
pub(crate) mod steps;

use std::ops::{Deref, DerefMut};

use serigraph_core::{DType, Scalar, Tensor};
use serigraph_graph::{BinaryOp, Builder, GraphError, Value};

use self::context::{Blocked, Context, Dropout};
use self::item::{Item, Items};
use crate::error::{Refusal, refuse};
use crate::file::narrow::Narrow;
use crate::file::proto::{AttributeProto, GraphProto, NodeProto};
use crate::limits::LARGEST_SETTING;

/// A node's attributes by name. Within a function, references to the caller's are resolved.
#[derive(Default)]
pub(crate) struct Attributes<'a>(Vec<(&'a str, &'a AttributeProto)>);

impl<'a> Attributes<'a> {
    pub(crate) fn of(proto: &'a NodeProto, caller: &Self) -> Result<Self, Refusal> {
        let mut resolved = Vec::with_capacity(proto.attribute.len());
        for own in &proto.attribute {
            let attribute = match own.ref_attr_name.as_str() {
                "" => Some(own),
                name if caller.get(name).is_some_and(|given| given.g.is_some()) => {
                    refuse!(
                        "its graph `{name}` comes from a function's caller; inline the function"
                    )
                }
                name => caller.get(name),
            };
            resolved.extend(attribute.map(|attribute| (own.name.as_str(), attribute)));
        }
        Ok(Self(resolved))
    }

    pub(crate) fn or(mut self, defaults: &'a [AttributeProto]) -> Self {
        self.0.extend(defaults.iter().map(|default| (default.name.as_str(), default)));
        self
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    fn get(&self, name: &str) -> Option<&'a AttributeProto> {
        self.0.iter().find(|attribute| attribute.0 == name).map(|attribute| attribute.1)
    }
}

/// Counts a negative axis from the end.
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize, Refusal> {
    match usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }) {
        Ok(resolved) if resolved < rank => Ok(resolved),
        _ => refuse!("axis {axis} does not exist in a tensor of rank {rank}"),
    }
}

/// Resolves a set of axes, and sorts it.
pub(crate) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>, Refusal> {
    let resolved = axes.iter().map(|&axis| resolve_axis(axis, rank));
    let mut resolved = resolved.collect::<Result<Vec<_>, _>>()?;
    resolved.sort_unstable();
    resolved.dedup();
    Ok(resolved)
}

/// Resolves a list of different axes, and keeps its order.
pub(crate) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>, Refusal> {
    if resolve_axes(axes, rank)?.len() != axes.len() {
        refuse!("its axes {axes:?} repeat");
    }
    axes.iter().map(|&axis| resolve_axis(axis, rank)).collect()
}

/// A node being imported. It dereferences to the builder of the graph.
pub(crate) struct Node<'i, 'a> {
    importer: &'i mut dyn Context<'a>,
    proto: &'a NodeProto,
    attributes: Attributes<'a>,
    inputs: Vec<Item>,
    /// The results of the call that it waited for.
    resumed: Option<Vec<Item>>,
}

impl<'i, 'a> Node<'i, 'a> {
    pub(crate) fn new(
        importer: &'i mut dyn Context<'a>,
        proto: &'a NodeProto,
        attributes: Attributes<'a>,
        inputs: Vec<Item>,
        resumed: Option<Vec<Item>>,
    ) -> Self {
        Self { importer, proto, attributes, inputs, resumed }
    }

    pub(crate) fn opset(&self) -> i64 {
        self.importer.opset()
    }

    pub(crate) fn operator(&self) -> &'a str {
        &self.proto.op_type
    }

    pub(crate) fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Whether the model names output `position`.
    pub(crate) fn wants(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    /// The inputs from `first` on, of any kind.
    pub(crate) fn items(&self, first: usize) -> Vec<Item> {
        self.inputs.get(first..).unwrap_or_default().to_vec()
    }

    /// Gives it other inputs, so that it can be imported as another operator.
    pub(crate) fn replace_inputs(&mut self, inputs: impl IntoIterator<Item = Value>) {
        self.inputs = inputs.into_iter().map(Item::Tensor).collect();
    }

    pub(crate) fn replace_input(&mut self, position: usize, input: Value) {
        self.inputs.resize(self.inputs.len().max(position + 1), Item::Absent);
        self.inputs[position] = input.into();
    }

    pub(crate) fn item(&self, position: usize) -> Item {
        self.inputs.get(position).cloned().unwrap_or(Item::Absent)
    }

    pub(crate) fn optional(&self, position: usize) -> Option<Value> {
        match self.inputs.get(position) {
            Some(&Item::Tensor(value)) => Some(value),
            _ => None,
        }
    }

    pub(crate) fn input(&self, position: usize) -> Result<Value, Refusal> {
        self.optional(position).ok_or_else(|| Refusal(format!("its input {position} is missing")))
    }

    /// The first `N` inputs.
    pub(crate) fn inputs<const N: usize>(&self) -> Result<[Value; N], Refusal> {
        let mut inputs = [self.input(0)?; N];
        for (position, input) in inputs.iter_mut().enumerate() {
            *input = self.input(position)?;
        }
        Ok(inputs)
    }

    /// All the inputs of an operator that takes one or more.
    pub(crate) fn variadic(&self) -> Result<Vec<Value>, Refusal> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    pub(crate) fn shape(&self, value: Value) -> Vec<usize> {
        self.graph().shape(value).to_vec()
    }

    pub(crate) fn rank(&self, value: Value) -> usize {
        self.graph().info(value).rank()
    }

    pub(crate) fn dtype(&self, value: Value) -> DType {
        self.graph().info(value).dtype()
    }

    pub(crate) fn attribute(&self, name: &str) -> Option<&'a AttributeProto> {
        self.attributes.get(name)
    }

    pub(crate) fn required(&self, name: &str) -> Result<&'a AttributeProto, Refusal> {
        self.attribute(name).ok_or_else(|| Refusal(format!("its attribute `{name}` is missing")))
    }

    pub(crate) fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i)
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub(crate) fn float(&self, name: &str, default: f32) -> f64 {
        self.attribute(name).map_or(default, |attribute| attribute.f).into()
    }

    pub(crate) fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    /// A count or a size, from `least` up. Without a `default` it is required.
    pub(crate) fn count(
        &self,
        name: &str,
        default: Option<usize>,
        least: usize,
    ) -> Result<usize, Refusal> {
        let given = match (self.attribute(name), default) {
            (None, Some(default)) => return Ok(default),
            _ => self.required(name)?.i,
        };
        match usize::try_from(given) {
            Ok(count) if (least..=LARGEST_SETTING).contains(&count) => Ok(count),
            _ => refuse!("its `{name}` must be from {least} to {LARGEST_SETTING}, not {given}"),
        }
    }

    /// An attribute that names an element type. Zero names none.
    pub(crate) fn element_type(&self, name: &str, default: DType) -> Result<DType, Refusal> {
        match self.int(name, 0) {
            0 => Ok(default),
            wire => crate::file::tensor::dtype(wire),
        }
    }

    /// Imports the graph in the attribute `name`.
    pub(crate) fn subgraph(&mut self, name: &str, inputs: Vec<Item>) -> Items {
        self.importer.subgraph(self.graph_in(name)?, inputs)
    }

    pub(crate) fn graph_in(&self, name: &str) -> Result<&'a GraphProto, Refusal> {
        let Some(graph) = &self.required(name)?.g else { refuse!("its `{name}` is not a graph") };
        Ok(graph)
    }

    /// Counts `steps` of work, and checks the size of the graph. To be called within, or before,
    /// each loop whose length the model sets.
    pub(crate) fn spend(&mut self, steps: usize) -> Result<(), Refusal> {
        self.importer.spend(steps)
    }

    /// Notes that each element of `positions` lies in `0..bound`.
    pub(crate) fn set_bound(&mut self, positions: Value, bound: usize) {
        self.importer.state_mut().bounds.insert(positions, bound);
    }

    pub(crate) fn bound(&self, positions: Value) -> Option<usize> {
        self.importer.state().bounds.get(&positions).copied()
    }

    pub(crate) fn narrow(&self, value: Value) -> Option<&'a Narrow> {
        self.importer.narrow(value)
    }

    pub(crate) fn set_blocked(&mut self, matrix: Value, blocked: Blocked) {
        self.importer.state_mut().blocked.insert(matrix, blocked);
    }

    pub(crate) fn blocked(&self, matrix: Value) -> Option<&Blocked> {
        self.importer.state().blocked.get(&matrix)
    }

    pub(crate) fn dropout(&self) -> Dropout {
        self.importer.state().dropout
    }

    /// Where its draws start, if an input says so.
    pub(crate) fn offset(&self, is_seeded: bool) -> Option<Value> {
        self.importer.state().offsets[usize::from(is_seeded)]
    }

    /// A seed that no other random tensor of this import has.
    pub(crate) fn seed(&mut self) -> u64 {
        self.importer.state_mut().draws += 1;
        self.importer.state().draws << 32 | u64::from((self.float("seed", 0.0) as f32).to_bits())
    }

    /// A string attribute that must be one of `choices`, of which the first is the default. Some
    /// exporters write a blank for that.
    pub(crate) fn choice(
        &self,
        name: &str,
        choices: &[&'static str],
    ) -> Result<&'static str, Refusal> {
        let Some(given) = self.attribute(name).filter(|given| !given.s.is_empty()) else {
            return Ok(choices[0]);
        };
        match choices.iter().find(|choice| choice.as_bytes() == given.s) {
            Some(choice) => Ok(choice),
            None => refuse!("its `{name}` must be one of {}", choices.join(", ")),
        }
    }

    /// The `axis` attribute, as an axis of `value`.
    pub(crate) fn axis(&self, default: i64, value: Value) -> Result<usize, Refusal> {
        resolve_axis(self.int("axis", default), self.rank(value))
    }

    /// Computes a value that decides a shape.
    pub(crate) fn known(&mut self, value: Value) -> Result<Tensor, Refusal> {
        self.importer.known(value)
    }

    pub(crate) fn fixed(&mut self, value: Value) -> Option<Scalar> {
        self.importer.fixed(value)
    }

    /// The one element of an input that is a size.
    pub(crate) fn known_size(&mut self, position: usize) -> Result<usize, Refusal> {
        Ok(crate::file::tensor::sizes(&[self.known_scalar(position)?.to_i128() as i64])?[0])
    }

    /// The elements of an input that decides a shape.
    pub(crate) fn known_ints(&mut self, position: usize) -> Result<Vec<i64>, Refusal> {
        let tensor = self.known(self.input(position)?)?;
        let narrowed = |number: i128| number.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Ok(tensor.scalars().map(|scalar| narrowed(scalar.to_i128())).collect())
    }

    /// The one element of an input that decides a shape.
    pub(crate) fn known_scalar(&mut self, position: usize) -> Result<Scalar, Refusal> {
        self.known_element(self.input(position)?)
    }

    pub(crate) fn known_element(&mut self, value: Value) -> Result<Scalar, Refusal> {
        let tensor = self.known(value)?;
        match tensor.scalars().next() {
            Some(scalar) if tensor.info().elements() == 1 => Ok(scalar),
            _ => refuse!("it has {} where it needs exactly one element", tensor.info()),
        }
    }

    /// A list that was an attribute in early opsets and is an input in later ones.
    pub(crate) fn list(
        &mut self,
        name: &str,
        position: usize,
    ) -> Result<Option<Vec<i64>>, Refusal> {
        match self.optional(position) {
            Some(_) => self.known_ints(position).map(Some),
            None => Ok(self.ints(name).map(<[i64]>::to_vec)),
        }
    }

    /// A constant of the same element type as `like`.
    pub(crate) fn number(&mut self, like: Value, number: f64) -> Result<Value, Refusal> {
        let dtype = self.dtype(like);
        Ok(self.literal(dtype, Scalar::Float(number))?)
    }

    /// `x` as `dtype`. This and the next two take the place of the builder's, since an operator's
    /// own conversions and numbers need not be rounded to 16 bits.
    pub(crate) fn cast(&mut self, x: Value, dtype: DType) -> Result<Value, GraphError> {
        self.converted(x, dtype)
    }

    pub(crate) fn cast_like(&mut self, x: Value, like: Value) -> Result<Value, GraphError> {
        self.cast(x, self.dtype(like))
    }

    pub(crate) fn with_scalar(
        &mut self,
        op: BinaryOp,
        x: Value,
        number: f64,
    ) -> Result<Value, GraphError> {
        let dtype = self.dtype(x);
        let number = self.literal(dtype, Scalar::Float(number))?;
        self.binary(op, x, number)
    }

    pub(crate) fn int64s(&mut self, shape: &[usize], values: Vec<i64>) -> Result<Value, Refusal> {
        Ok(self.constant(Tensor::new(shape, values)?)?)
    }
}

impl Deref for Node<'_, '_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.importer.state().builder
    }
}

impl DerefMut for Node<'_, '_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.importer.state_mut().builder
    }
}
