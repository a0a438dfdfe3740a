//! Sequences and optional values. They exist only at import, unless a loop or the data decides
//! what a sequence holds.

use serigraph_core::{DType, Scalar};
use serigraph_graph::Value;

use super::control::in_segments;
use super::indexing::cut;
use super::{ImportItems, ItemTable, Items};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::host::{Call, Loop, LoopOperand, SequenceOp};
use crate::limits::MOST_UNROLLED_TRIPS;
use crate::node::item::Item;
use crate::node::{Node, resolve_axis};

pub(super) const TABLE: ItemTable = &[
    ("ConcatFromSequence", |n| held_or(n, None, concatenation(n)?, concat)),
    ("Optional", |n| give(n.item(0))),
    ("OptionalGetElement", element),
    ("OptionalHasElement", has_element),
    ("SequenceAt", |n| held_or(n, Some(1), SequenceOp::At, at)),
    ("SequenceConstruct", |n| give(n.variadic()?)),
    ("SequenceEmpty", |_| give(Vec::new())),
    ("SequenceErase", |n| held_or(n, Some(1), SequenceOp::Erase, erase)),
    ("SequenceInsert", |n| held_or(n, Some(2), SequenceOp::Insert, insert)),
    ("SequenceLength", |n| held_or(n, None, SequenceOp::Length, length)),
    ("SequenceMap", map),
    ("SplitToSequence", split),
];

fn give(item: impl Into<Item>) -> Items {
    Ok(vec![item.into()])
}

/// Leaves `op` to the run if that holds the sequence, or if the input at `position` is data.
fn held_or(
    n: &mut Node<'_, '_>,
    position: Option<usize>,
    op: SequenceOp,
    at_import: ImportItems,
) -> Items {
    let position = position.and_then(|position| n.optional(position));
    if !(n.is_resumed()
        || matches!(n.item(0), Item::Held(_))
        || position.is_some_and(|it| n.is_data(it)))
    {
        return at_import(n);
    }
    n.call(Call::Sequence(op), None, n.items(0), 1)
}

fn concatenation(n: &Node<'_, '_>) -> Result<SequenceOp, Refusal> {
    Ok(SequenceOp::Concat { axis: n.required("axis")?.i, stacks: n.flag("new_axis", false) })
}

fn element(n: &mut Node<'_, '_>) -> Items {
    match n.item(0) {
        Item::Absent => refuse!("its optional value is empty"),
        item => give(item),
    }
}

fn has_element(n: &mut Node<'_, '_>) -> Items {
    let present = !matches!(n.item(0), Item::Absent);
    give(n.scalar(DType::Bool, present.into())?)
}

/// A copy of the sequence in input 0.
fn sequence(n: &mut Node<'_, '_>) -> Result<Vec<Value>, Refusal> {
    let values = n.item(0).sequence()?;
    n.spend(values.len() / 256)?;
    Ok(values.to_vec())
}

/// Input `input` as one of `places` positions in a sequence of `len`. The default is the last.
fn position(
    n: &mut Node<'_, '_>,
    input: usize,
    len: usize,
    places: usize,
) -> Result<usize, Refusal> {
    let given = match n.optional(input) {
        Some(_) => n.known_scalar(input)?.to_i128(),
        None => places as i128 - 1,
    };
    match usize::try_from(if given < 0 { given + len as i128 } else { given }) {
        Ok(position) if position < places => Ok(position),
        _ => refuse!("position {given} is out of range for a sequence of {len}"),
    }
}

fn at(n: &mut Node<'_, '_>) -> Items {
    let values = n.item(0).sequence()?;
    n.input(1)?;
    give(values[position(n, 1, values.len(), values.len())?])
}

fn erase(n: &mut Node<'_, '_>) -> Items {
    let mut values = sequence(n)?;
    values.remove(position(n, 1, values.len(), values.len())?);
    give(values)
}

fn insert(n: &mut Node<'_, '_>) -> Items {
    let mut values = sequence(n)?;
    values.insert(position(n, 2, values.len(), values.len() + 1)?, n.input(1)?);
    give(values)
}

fn length(n: &mut Node<'_, '_>) -> Items {
    let len = n.item(0).sequence()?.len();
    give(n.scalar(DType::I64, Scalar::Int(len as i128))?)
}

fn concat(n: &mut Node<'_, '_>) -> Items {
    let (values, stacks) = (sequence(n)?, n.flag("new_axis", false));
    let Some(&first) = values.first() else { refuse!("its sequence is empty") };
    let axis = resolve_axis(n.required("axis")?.i, n.rank(first) + usize::from(stacks))?;
    give(if stacks { n.stack(&values, axis) } else { n.join(&values, axis) }?)
}

fn split(n: &mut Node<'_, '_>) -> Items {
    let x = n.input(0)?;
    let axis = n.axis(0, x)?;
    let total = n.len(x, axis);
    let each = match n.optional(1) {
        Some(lens) if n.rank(lens) > 0 => {
            let lens = sizes(&n.known_ints(1)?)?;
            return give(cut(n, x, axis, &lens)?);
        }
        Some(_) => n.known_size(1)?,
        None => 1,
    };
    if each == 0 {
        refuse!("its parts cannot have size 0");
    }
    n.spend(total / each)?;
    let lens: Vec<_> = (0..total).step_by(each).map(|start| each.min(total - start)).collect();
    let parts = cut(n, x, axis, &lens)?;
    if n.optional(1).is_some() || n.flag("keepdims", true) {
        return give(parts);
    }
    give(parts.into_iter().map(|part| n.remove_axis(part, axis)).collect::<Result<Vec<_>, _>>()?)
}

fn map(n: &mut Node<'_, '_>) -> Items {
    let inputs = n.items(0);
    let is_long = |item: &Item| match item {
        Item::Sequence(values) => values.len() > MOST_UNROLLED_TRIPS && n.can_wait(),
        other => matches!(other, Item::Held(_)),
    };
    if !inputs.iter().any(is_long)
        && let Some(results) = n.attempt(map_each)?
    {
        return Ok(results);
    }
    let role = |item: &Item| {
        if matches!(item, Item::Sequence(_) | Item::Held(_)) {
            LoopOperand::Scanned
        } else {
            LoopOperand::Whole
        }
    };
    let roles = Vec::from_iter(inputs.iter().map(role));
    if roles.first() != Some(&LoopOperand::Scanned) {
        refuse!("it needs a sequence");
    }
    in_segments(n, Loop { roles, has_condition: false, gives_sequences: true }, inputs)
}

fn map_each(n: &mut Node<'_, '_>) -> Items {
    let (inputs, len) = (n.items(0), n.item(0).sequence()?.len());
    if inputs.iter().any(|item| matches!(item, Item::Sequence(values) if values.len() != len)) {
        refuse!("its sequences differ in length");
    }
    let mut outputs = vec![Vec::new(); n.output_count()];
    for position in 0..len {
        let element = |item: &Item| match item {
            Item::Sequence(values) => values[position].into(),
            other => other.clone(),
        };
        let results = n.subgraph("body", inputs.iter().map(element).collect())?;
        if results.len() != outputs.len() {
            refuse!("its body gives {} outputs, not {}", results.len(), outputs.len());
        }
        for (values, result) in outputs.iter_mut().zip(results) {
            values.push(result.tensor()?);
        }
    }
    Ok(outputs.into_iter().map(Item::from).collect())
}
