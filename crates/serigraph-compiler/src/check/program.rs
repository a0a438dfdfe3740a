//! Verifies a program by playing its steps over a map of its memory. It knows nothing of lifetimes.

use std::collections::BTreeMap;
use std::ops::Range;

use serigraph_device::{ALIGNMENT, BufferId, Kernel, Place, Program};
use serigraph_graph::Graph;

use crate::error::CompileError;

/// Checks that `program` fits the inputs and outputs of `graph`, that every read finds what an
/// earlier step wrote and none has overwritten, that every output is written once, and that what is
/// off chip comes and goes only as it may.
pub fn check(program: &Program, graph: &Graph) -> Result<(), CompileError> {
    check_places(program, graph)
        .and_then(|()| check_steps(program))
        .and_then(|()| check_loads(program))
        .and_then(|()| check_spills(program))
        .map_err(CompileError::Unsound)
}

fn check_places(program: &Program, graph: &Graph) -> Result<(), String> {
    let mut outputs = vec![0; graph.outputs().len()];
    for (id, buffer) in program.buffers().iter().enumerate() {
        let expected = match &buffer.place {
            Place::Input(position) => {
                graph.inputs().get(*position).map(|input| graph.info(input.1).bytes())
            }
            Place::Output(position) => graph.outputs().get(*position).map(|output| {
                outputs[*position] += 1;
                graph.info(output.value).bytes()
            }),
            Place::InOutput(position) => {
                graph.outputs().get(*position).map(|output| graph.info(output.value).bytes())
            }
            Place::Weight(position) | Place::Remote(position) => {
                program.weights().get(*position).map(|spec| spec.bytes)
            }
            Place::Spilled => program.spill_range(BufferId(id)).map(|at| at.len()),
            Place::Constant(tensor) => Some(tensor.bytes().len()),
            _ => program
                .arena_range(BufferId(id))
                .filter(|at| at.start % ALIGNMENT == 0)
                .map(|at| at.len()),
        };
        if expected != Some(buffer.bytes) {
            return Err(format!("buffer {id} does not fit its place"));
        }
    }
    for step in program.steps() {
        let Kernel::Send(sent) = &step.kernel else { continue };
        for (slot, &position) in sent.iter().enumerate() {
            let buffer = step.reads.get(slot).and_then(|id| program.buffers().get(id.0));
            let output = graph.outputs().get(position).map(|output| graph.info(output.value));
            if output.is_none() || buffer.map(|own| own.bytes) != output.map(|own| own.bytes()) {
                return Err(format!("what is sent does not fit output {position}"));
            }
            outputs[position] += 1;
        }
    }
    match outputs.iter().position(|&buffers| buffers != 1) {
        Some(position) => Err(format!("output {position} has {} buffers", outputs[position])),
        None => Ok(()),
    }
}

/// Memory that steps write.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Space {
    Arena,
    File,
    Output(usize),
}

/// Where a buffer lies, if steps may write it.
fn site(program: &Program, id: BufferId) -> Option<(Space, Range<usize>)> {
    let buffer = program.buffers().get(id.0)?;
    match buffer.place {
        Place::Output(position) | Place::InOutput(position) => {
            Some((Space::Output(position), 0..buffer.bytes))
        }
        Place::Spilled => Some((Space::File, program.spill_range(id)?)),
        _ => Some((Space::Arena, program.arena_range(id)?)),
    }
}

fn check_steps(program: &Program) -> Result<(), String> {
    let buffers = program.buffers();
    let is_given = |id: usize| site(program, BufferId(id)).is_none_or(|(_, at)| at.is_empty());
    let mut intact: Vec<bool> = (0..buffers.len()).map(is_given).collect();
    let mut written = vec![false; buffers.len()];
    // What the memory holds: each intact buffer's start, with its end and its number.
    let mut memory: BTreeMap<(Space, usize), (usize, BufferId)> = BTreeMap::new();
    for (position, step) in program.steps().iter().enumerate() {
        let fault = |what: &str, id: BufferId| {
            format!("step {position}, `{}`, {what} buffer {}", step.origin.name, id.0)
        };
        let mut in_place = None;
        for &id in &step.writes {
            let first_write = |_: &_| !std::mem::replace(&mut written[id.0], true);
            let Some((space, range)) = site(program, id).filter(first_write) else {
                return Err(fault("may not write", id));
            };
            if range.is_empty() {
                continue;
            }
            while let Some((&(_, start), &(end, lost))) = memory
                .range((space, 0)..(space, range.end))
                .next_back()
                .filter(|(_, held)| held.0 > range.start)
            {
                if step.writes.contains(&lost) {
                    return Err(fault("writes twice over", lost));
                }
                if step.writes.len() == 1
                    && step.may_overwrite.contains(&lost)
                    && range == (start..end)
                {
                    in_place = Some(lost);
                }
                intact[lost.0] = false;
                memory.remove(&(space, start));
            }
            memory.insert((space, range.start), (range.end, id));
        }
        // A step reads while it writes, so its other operands must outlast its own writes.
        let is_lost = |id: &&BufferId| intact.get(id.0) != Some(&true) && in_place != Some(**id);
        if let Some(&lost) = step.reads.iter().find(is_lost) {
            return Err(fault("reads the unwritten or overwritten", lost));
        }
        step.writes.iter().for_each(|id| intact[id.0] = true);
    }
    match (0..buffers.len())
        .find(|&id| matches!(buffers[id].place, Place::Output(_)) && !intact[id])
    {
        Some(id) => Err(format!("no step writes the output in buffer {id}, or one overwrites it")),
        None => Ok(()),
    }
}

/// A load may run until its result is read. Its bytes are safe up to that read, like any others,
/// so it is enough that there is one.
fn check_loads(program: &Program) -> Result<(), String> {
    let buffer = |id: &BufferId| &program.buffers()[id.0];
    let is_remote = |id: &BufferId| matches!(buffer(id).place, Place::Remote(_));
    let mut in_flight = BTreeMap::new();
    for (position, step) in program.steps().iter().enumerate() {
        let fault = |what: &str| Err(format!("step {position}, `{}`, {what}", step.origin.name));
        if step.kernel == Kernel::Load {
            let ([from], [to]) = (&step.reads[..], &step.writes[..]) else {
                return fault("does not load one buffer into one");
            };
            let (to, buffer_id) = (buffer(to), to.0);
            if !is_remote(from) || to.place != Place::Arena || to.bytes != buffer(from).bytes {
                return fault("does not load an off-chip weight into arena of its size");
            }
            in_flight.insert(buffer_id, position);
            continue;
        }
        if step.reads.iter().any(|id| is_remote(id) && !step.sparse_reads.contains(id)) {
            return fault("reads all of an off-chip weight");
        }
        step.reads.iter().for_each(|id| _ = in_flight.remove(&id.0));
    }
    match in_flight.into_values().next() {
        Some(position) => Err(format!("no step waits for the load in step {position}")),
        None => Ok(()),
    }
}

/// Only stores and reloads touch the file, and what is stored is reloaded.
fn check_spills(program: &Program) -> Result<(), String> {
    let buffer = |id: &BufferId| &program.buffers()[id.0];
    let mut stored = BTreeMap::new();
    for (position, step) in program.steps().iter().enumerate() {
        let fault = |what: &str| Err(format!("step {position}, `{}`, {what}", step.origin.name));
        let (in_arena, in_file) = match (&step.kernel, &step.reads[..], &step.writes[..]) {
            (Kernel::Store, [from], [to]) => {
                stored.insert(to.0, position);
                (buffer(from), buffer(to))
            }
            (Kernel::Reload, [from], [to]) => {
                stored.remove(&from.0);
                (buffer(to), buffer(from))
            }
            (Kernel::Store | Kernel::Reload, ..) => {
                return fault("does not copy one buffer to one");
            }
            _ if step
                .reads
                .iter()
                .chain(&step.writes)
                .all(|id| buffer(id).place != Place::Spilled) =>
            {
                continue;
            }
            _ => return fault("uses a spilled buffer, and not its copy in the arena"),
        };
        let is_at_hand = matches!(in_arena.place, Place::Arena | Place::InOutput(_));
        if !is_at_hand || in_file.place != Place::Spilled || in_arena.bytes != in_file.bytes {
            return fault("does not copy between the arena and file space of its size");
        }
    }
    match stored.into_values().next() {
        Some(position) => Err(format!("no step reloads what step {position} spills")),
        None => Ok(()),
    }
}
