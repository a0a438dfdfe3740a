//! Branches and loops. The import chooses the branch and unrolls the loop, so a shape may change
//! from trip to trip, and the rows are followed through each.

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
    ("Scan", |n| if n.opset() < 9 { scan_batch(n) } else { scan(n, n.items(0)) }),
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
    let chosen = if holds(n, &n.item(0))? { "then_branch" } else { "else_branch" };
    n.subgraph(chosen, Vec::new())
}

/// The values that a body carries from trip to trip, and those that it has given out.
struct Trips {
    carried: Vec<Item>,
    /// For each scan output, its part from each trip.
    given: Vec<Vec<Value>>,
    count: usize,
}

impl Trips {
    fn new(carried: Vec<Item>) -> Self {
        Self { carried, given: Vec::new(), count: 0 }
    }

    /// Runs the body on the carried values, between the inputs `before` and `after`.
    fn run(
        &mut self,
        n: &mut Node<'_, '_>,
        before: &[Item],
        after: &[Item],
    ) -> Result<(), Refusal> {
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
    let most = n.optional(0).map(|_| n.known_scalar(0)).transpose()?.map(|most| most.to_i128());
    let first = n.optional(1).map_or_else(|| n.filled(DType::Bool, 1.0, &[]), Ok)?;
    let mut trips = Trips::new([vec![first.into()], n.items(2)].concat());
    while most.is_none_or(|most| (trips.count as i128) < most) {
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

fn scan(n: &mut Node<'_, '_>, mut inputs: Vec<Item>) -> Items {
    let Some(carried) = inputs.len().checked_sub(n.count("num_scan_inputs", None, 1)?) else {
        refuse!("its `num_scan_inputs` is more than its {} inputs", inputs.len());
    };
    let list = |name| n.ints(name).unwrap_or_default();
    let directions = list(if n.opset() < 9 { "directions" } else { "scan_input_directions" });
    let (axes, output_axes) = (list("scan_input_axes"), list("scan_output_axes"));
    let output_directions = list("scan_output_directions");
    let mut sources = Vec::new();
    for (position, item) in inputs.split_off(carried).into_iter().enumerate() {
        let x = item.tensor()?;
        let axis = resolve_axis(setting(axes, position), n.rank(x))?;
        sources.push((x, axis, setting(directions, position) != 0));
    }
    let len = n.len(sources[0].0, sources[0].1);
    if sources.iter().any(|&(x, axis, _)| n.len(x, axis) != len) {
        refuse!("the inputs that it scans differ in length");
    }
    let mut trips = Trips::new(inputs);
    for step in 0..len.max(1) {
        let element = |&(x, axis, backwards): &(Value, usize, bool)| {
            let x = n.fit_axis(x, axis, len.max(1))?;
            n.at(x, axis, if backwards { len.max(1) - 1 - step } else { step }).map(Item::Tensor)
        };
        let elements = sources.iter().map(element).collect::<Items>()?;
        if len == 0 { trips.rehearse(n, &[], &elements) } else { trips.run(n, &[], &elements) }?;
    }
    trips.finish(n, output_axes, output_directions)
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
        let results = scan(n, own)?;
        outputs.resize(results.len(), Vec::new());
        for (parts, result) in outputs.iter_mut().zip(results) {
            parts.push(result.tensor()?);
        }
    }
    outputs.iter().map(|parts| n.stack(parts, 0).map(Item::Tensor)).collect()
}
