//! Branches and loops. A branch is chosen at import, and a loop of a few trips is unrolled, so that
//! the rows are followed through it. Any other loop runs its body as segments.

use crate::host::{Call, Loop, LoopOperand};
use crate::limits::{MOST_UNROLLED_NODES, MOST_UNROLLED_TRIPS};
use crate::node::context::Body;
use serigraph_core::DType;
use serigraph_graph::{Op, Value};

use super::{ItemTable, Items};
use crate::error::{Refusal, refuse};
use crate::node::item::Item;
use crate::node::{Node, resolve_axis};

pub(super) const TABLE: ItemTable = &[
    ("Identity", identity),
    ("If", branch),
    ("Loop", repeat),
    ("Scan", |n| if n.opset() < 9 { scan_batch(n) } else { scan(n) }),
];

fn identity(n: &mut Node<'_, '_>) -> Items {
    let Some(item) = n.items(0).pop() else { refuse!("its input 0 is missing") };
    Ok(vec![item])
}

fn holds(n: &mut Node<'_, '_>, condition: &Item) -> Result<bool, Refusal> {
    let known = n.known_element(condition.tensor()?);
    Ok(known
        .map_err(|why| Refusal(format!("its condition must be known at import, but {}", why.0)))?
        .is_true())
}

fn branch(n: &mut Node<'_, '_>) -> Items {
    let chosen =
        if n.is_resumed() || holds(n, &n.item(0))? { "then_branch" } else { "else_branch" };
    match n.attempt(|n| n.subgraph(chosen, Vec::new()))? {
        Some(results) => Ok(results),
        None => n.call(
            Call::Once,
            Some(Body::Attribute(chosen)),
            Vec::new(),
            n.graph_in(chosen)?.output.len(),
        ),
    }
}

/// Runs the node's `body` as a loop of segments.
pub(super) fn in_segments(n: &mut Node<'_, '_>, each: Loop, operands: Vec<Item>) -> Items {
    let carried = each.roles.iter().filter(|&&role| role == LoopOperand::Carried).count();
    let results = n.graph_in("body")?.output.len();
    if results < carried {
        refuse!("its body must give at least {carried} outputs");
    }
    n.call(Call::Loop(each), Some(Body::Attribute("body")), operands, results)
}

/// The values that a body carries from trip to trip, and those that it has given out.
struct Trips {
    carried: Vec<Item>,
    /// For each scan output, its part from each trip.
    given: Vec<Vec<Value>>,
    count: usize,
    /// The size of the graph before the first trip, if the loop need not be unrolled.
    start: Option<usize>,
}

impl Trips {
    fn new(carried: Vec<Item>, start: Option<usize>) -> Self {
        Self { carried, given: Vec::new(), count: 0, start }
    }

    /// Runs the body on the carried values, between the inputs `before` and `after`.
    fn run(
        &mut self,
        n: &mut Node<'_, '_>,
        before: &[Item],
        after: &[Item],
    ) -> Result<(), Refusal> {
        if self.start.is_some_and(|start| n.graph().value_count() - start > MOST_UNROLLED_NODES) {
            return Err(n.give_up());
        }
        let mut results = n.subgraph("body", [before, &self.carried, after].concat())?;
        if results.len() < self.carried.len() {
            refuse!("its body must give at least {} outputs", self.carried.len());
        }
        let given = results.split_off(self.carried.len());
        self.given.resize(given.len(), Vec::new());
        for (parts, part) in self.given.iter_mut().zip(given) {
            parts.push(part.tensor()?);
        }
        (self.carried, self.count) = (results, self.count + 1);
        n.spend(self.given.len())
    }

    /// Runs the body of a `Loop`, which takes the number of the trip first.
    fn run_numbered(&mut self, n: &mut Node<'_, '_>) -> Result<(), Refusal> {
        let number = n.int64s(&[], vec![self.count as i64])?;
        self.run(n, &[number.into()], &[])
    }

    /// Runs a trip that counts only if the carried condition holds when the model runs. Tells
    /// whether it could: the carried values must be tensors that keep their shapes.
    fn run_guarded(&mut self, n: &mut Node<'_, '_>) -> Result<bool, Refusal> {
        let before = self.carried.clone();
        let goes_on = n.reshape(before[0].tensor()?, &[])?;
        self.run_numbered(n)?;
        for (new, old) in self.carried.iter_mut().zip(before) {
            match (new, old) {
                (Item::Tensor(new), Item::Tensor(old)) if n.shape(*new) == n.shape(old) => {
                    *new = n.elementwise(Op::Select, &[goes_on, *new, old])?;
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// With no trips, a body is imported only to learn the shapes of its scan outputs.
    fn rehearse(
        &mut self,
        n: &mut Node<'_, '_>,
        before: &[Item],
        after: &[Item],
    ) -> Result<(), Refusal> {
        let carried = self.carried.clone();
        self.run(n, before, after)?;
        (self.carried, self.count) = (carried, 0);
        Ok(())
    }

    /// The carried values, and then each scan output stacked on its axis, in its direction.
    fn finish(mut self, n: &mut Node<'_, '_>, axes: &[i64], directions: &[i64]) -> Items {
        for (position, mut parts) in self.given.into_iter().enumerate() {
            let mut shape = n.shape(parts[0]);
            let axis = resolve_axis(setting(axes, position), shape.len() + 1)?;
            if setting(directions, position) != 0 {
                parts.reverse();
            }
            shape.insert(axis, 0);
            self.carried.push(Item::Tensor(match self.count {
                0 => n.filled(n.dtype(parts[0]), 0.0, &shape)?,
                _ => n.stack(&parts, axis)?,
            }));
        }
        Ok(self.carried)
    }
}

fn setting(settings: &[i64], position: usize) -> i64 {
    settings.get(position).copied().unwrap_or(0)
}

/// As in ONNX Runtime, the body's condition ends the loop even if the node is given none.
fn repeat(n: &mut Node<'_, '_>) -> Items {
    let first = n.optional(1).map_or_else(|| n.filled(DType::Bool, 1.0, &[]), Ok)?;
    let most = n.optional(0).filter(|&most| !n.can_wait() || n.is_fixed(most));
    let most = most.map(|most| n.known_element(most)).transpose()?.map(|most| most.to_i128());
    let is_short = most.is_some_and(|most| most <= MOST_UNROLLED_TRIPS as i128);
    if (is_short || !n.can_wait())
        && let Some(results) = n.attempt(|n| unroll(n, most, first))?
    {
        return Ok(results);
    }
    let operands = [vec![n.item(0), first.into()], n.items(2)].concat();
    let roles =
        [vec![LoopOperand::Number], vec![LoopOperand::Carried; operands.len() - 1]].concat();
    Ok(in_segments(n, Loop { roles, has_condition: true, gives_sequences: false }, operands)?
        .split_off(1))
}

fn unroll(n: &mut Node<'_, '_>, most: Option<i128>, first: Value) -> Items {
    let start = n.can_wait().then(|| n.graph().value_count());
    let mut trips = Trips::new([vec![first.into()], n.items(2)].concat(), start);
    while most.is_none_or(|most| (trips.count as i128) < most) {
        if n.can_wait() && !n.is_fixed(trips.carried[0].tensor()?) {
            return Err(n.give_up());
        }
        match (holds(n, &trips.carried[0]), most) {
            (Ok(true), _) => trips.run_numbered(n)?,
            (Ok(false), _) => break,
            (Err(why), Some(most)) if n.optional(1).is_none() && trips.given.is_empty() => {
                while (trips.count as i128) < most {
                    if !trips.run_guarded(n)? {
                        return Err(why);
                    }
                }
            }
            (Err(why), _) => return Err(why),
        }
        if most.is_none() && n.optional(1).is_none() && trips.carried[0].tensor()? == first {
            refuse!("it has neither a trip count nor a condition, so it never ends");
        }
    }
    if trips.count == 0 && n.output_count() >= trips.carried.len() {
        let number = n.int64s(&[], vec![0])?;
        trips.rehearse(n, &[number.into()], &[])?;
    }
    Ok(trips.finish(n, &[], &[])?.split_off(1))
}

/// The inputs of a `Scan`.
struct Scanned {
    carried: Vec<Item>,
    /// Each with the axis that it is scanned on, and whether that goes backwards.
    sources: Vec<(Value, usize, bool)>,
    len: usize,
}

fn list<'a>(n: &Node<'_, 'a>, name: &str) -> &'a [i64] {
    n.ints(name).unwrap_or_default()
}

impl Scanned {
    fn new(n: &Node<'_, '_>, mut carried: Vec<Item>) -> Result<Self, Refusal> {
        let Some(first) = carried.len().checked_sub(n.count("num_scan_inputs", None, 1)?) else {
            refuse!("its `num_scan_inputs` is more than its {} inputs", carried.len());
        };
        let directions =
            list(n, if n.opset() < 9 { "directions" } else { "scan_input_directions" });
        let mut sources = Vec::new();
        for (position, item) in carried.split_off(first).into_iter().enumerate() {
            let x = item.tensor()?;
            let axis = resolve_axis(setting(list(n, "scan_input_axes"), position), n.rank(x))?;
            sources.push((x, axis, setting(directions, position) != 0));
        }
        let len = n.len(sources[0].0, sources[0].1);
        if sources.iter().any(|&(x, axis, _)| n.len(x, axis) != len) {
            refuse!("the inputs that it scans differ in length");
        }
        Ok(Self { carried, sources, len })
    }

    fn unroll(&self, n: &mut Node<'_, '_>, start: Option<usize>) -> Items {
        let (mut trips, len) = (Trips::new(self.carried.clone(), start), self.len);
        for step in 0..len.max(1) {
            let element = |&(x, axis, backwards): &(Value, usize, bool)| {
                let x = n.fit_axis(x, axis, len.max(1))?;
                n.at(x, axis, if backwards { len.max(1) - 1 - step } else { step })
                    .map(Item::Tensor)
            };
            let elements = self.sources.iter().map(element).collect::<Items>()?;
            if len == 0 {
                trips.rehearse(n, &[], &elements)
            } else {
                trips.run(n, &[], &elements)
            }?;
        }
        trips.finish(n, list(n, "scan_output_axes"), list(n, "scan_output_directions"))
    }
}

fn scan(n: &mut Node<'_, '_>) -> Items {
    let (scanned, start) =
        (Scanned::new(n, n.items(0))?, n.can_wait().then(|| n.graph().value_count()));
    if (scanned.len <= MOST_UNROLLED_TRIPS || !n.can_wait())
        && let Some(results) = n.attempt(|n| scanned.unroll(n, start))?
    {
        return Ok(results);
    }
    let Scanned { carried: mut operands, sources, .. } = scanned;
    let (carried, mut roles) = (operands.len(), vec![LoopOperand::Carried; operands.len()]);
    for (x, axis, backwards) in sources {
        let x = n.move_axis(x, axis, 0)?;
        operands.push(n.reverse_if(backwards, x, 0)?.into());
        roles.push(LoopOperand::Scanned);
    }
    let mut results =
        in_segments(n, Loop { roles, has_condition: false, gives_sequences: false }, operands)?;
    for (position, result) in results[carried..].iter_mut().enumerate() {
        let y = n.reverse_if(
            setting(list(n, "scan_output_directions"), position) != 0,
            result.tensor()?,
            0,
        )?;
        let axis = resolve_axis(setting(list(n, "scan_output_axes"), position), n.rank(y))?;
        *result = n.move_axis(y, 0, axis)?.into();
    }
    Ok(results)
}

/// In opset 8 every tensor has a batch axis first, and each row is scanned alone.
fn scan_batch(n: &mut Node<'_, '_>) -> Items {
    if n.optional(0).is_some() {
        refuse!("Serigraph scans whole sequences only; export it for opset 9 or later");
    }
    let inputs = n.items(1).iter().map(Item::tensor).collect::<Result<Vec<_>, _>>()?;
    let rows = n.shape(n.input(1)?).first().copied().unwrap_or(0);
    if rows == 0 || inputs.iter().any(|&x| n.shape(x).first() != Some(&rows)) {
        refuse!("its inputs must all have the same number of rows, and at least one");
    }
    let mut outputs: Vec<Vec<Value>> = Vec::new();
    for row in 0..rows {
        let own = inputs.iter().map(|&x| n.at(x, 0, row).map(Item::Tensor)).collect::<Items>()?;
        let results = Scanned::new(n, own)?.unroll(n, None)?;
        outputs.resize(results.len(), Vec::new());
        for (parts, result) in outputs.iter_mut().zip(results) {
            parts.push(result.tensor()?);
        }
    }
    outputs.iter().map(|parts| n.stack(parts, 0).map(Item::Tensor)).collect()
}
