//! Runs a template within bounds.
//!
//! Fuel counts its instructions. But one instruction can compare or print a whole value, and a list that
//! holds another twice over, sixty deep, takes little fuel to make. So each new value is measured too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use minijinja::machinery::{self, Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

/// What any template may spend, and what it may for each message. A unit is about one instruction, one
/// item of a value or so many bytes.
const OWN_UNITS: usize = 20_000;
const UNITS_PER_MESSAGE: usize = 200;
const UNIT_BYTES: usize = 64;

/// How many times those units it may spend on instructions, and on all its values together.
const FUEL: usize = 16;
const MEASURED: usize = 256;

const DEEPEST: usize = 32;

/// Lazy values nest as deeply as fuel allows. Only the pages that are reached take memory.
const STACK_BYTES: usize = 256 << 20;

/// The items of `value`, unless it has more than `most`, is too deep, or holds a namespace, which could
/// later be made to hold itself.
fn measure(value: &Value, depth: usize, most: usize) -> Option<usize> {
    let is_namespace = value.as_object().is_some_and(|it| it.type_name().ends_with("Namespace"));
    let mut items = 1 + value.as_str().map_or(0, str::len) / UNIT_BYTES;
    if depth > DEEPEST || is_namespace && depth > 0 {
        return None;
    }
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        for item in value.try_iter().into_iter().flatten() {
            let held = (value.kind() == ValueKind::Map).then(|| value.get_item(&item).ok());
            for part in [Some(item), held.flatten()].iter().flatten() {
                items += measure(part, depth + 1, most.checked_sub(items)?)?;
            }
        }
    }
    (items <= most).then_some(items)
}

/// A copy of `code` in which each instruction that makes or stores a value leads through a test.
fn tested<'s>(code: &Instructions<'s>) -> Instructions<'s> {
    use Instruction::*;
    let test = |name| [DupTop, PerformTest(name, Some(1), !0), DiscardTop];
    let own = Vec::from_iter((0..).map_while(|at| Some((at, code.get(at)?))));
    let line = |at: u32| code.get_line(at).unwrap_or(0) as u16;
    let (mut copy, mut detours) = (Instructions::new(code.name(), code.source()), Vec::new());
    for &(at, step) in &own {
        let detour = match step {
            SetAttr(_) => [&[Swap][..], &test("held"), &[Swap, step.clone()]].concat(),
            BuildList(_) | BuildTuple(_) | BuildMap(_) | Add | Mul | ApplyFilter(..)
            | CallFunction(..) | CallMethod(..) | CallObject(_) => {
                [&[step.clone()][..], &test("made")].concat()
            }
            _ => Vec::new(),
        };
        let start = (own.len() + 1 + detours.len()) as u32;
        copy.add_with_line(if detour.is_empty() { step.clone() } else { Jump(start) }, line(at));
        let back = (!detour.is_empty()).then_some(Jump(at + 1));
        detours.extend(detour.into_iter().chain(back).map(|step| (step, line(at))));
    }
    copy.add(Jump((own.len() + 1 + detours.len()) as u32));
    for (step, line) in detours {
        copy.add_with_line(step, line);
    }
    copy
}

/// What `source` writes for a `context` that has so many `messages` of so many `bytes`.
pub(super) fn render<'s>(
    mut environment: Environment<'s>,
    source: &'s str,
    context: Value,
    [messages, bytes]: [usize; 2],
) -> Result<String, Error> {
    let units = OWN_UNITS + messages * UNITS_PER_MESSAGE + 4 * bytes / UNIT_BYTES;
    let left = Arc::new(AtomicUsize::new(units.saturating_mul(MEASURED + messages)));
    environment.set_fuel(Some((units * FUEL) as u64));
    for (name, depth) in [("made", 0), ("held", 1)] {
        let left = left.clone();
        environment.add_test(name, move |value: &Value| {
            let items = measure(value, depth, units.min(left.load(Ordering::Relaxed)));
            left.fetch_sub(items.ok_or(Error::from(ErrorKind::OutOfFuel))?, Ordering::Relaxed);
            Ok::<_, Error>(true)
        });
    }
    let run = || {
        let (template, mut text) = (environment.template_from_str(source)?, String::new());
        let code = tested(&machinery::get_compiled_template(&template).instructions);
        let output = &mut machinery::make_string_output(&mut text);
        machinery::eval(&environment, &code, context, &BTreeMap::new(), output, AutoEscape::None)?;
        (text.len() <= units * UNIT_BYTES).then_some(text).ok_or(ErrorKind::OutOfFuel.into())
    };
    std::thread::scope(|scope| {
        let failure = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
        let thread = thread.map_err(|error| failure(format!("it got no thread: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(failure("its engine stopped".into())))
    })
}
