//! The instructions of a chain. Each changes one running value, `x`, perhaps by an operand, `y`.

use serde::{Deserialize, Serialize};

/// Where `y` comes from. The kinds that read memory differ in how they convert it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Source {
    Nothing,
    /// The instruction's first number.
    Number,
    /// The register at its index.
    Saved,
    /// Adjacent `float32` of the operand at its index. Operand 0 is what the chain is fed.
    Floats,
    /// One `float32` for each row.
    Repeated,
    /// These two and `Other` take off the first number, and multiply by the second.
    Unsigned,
    Signed,
    Flags,
    Halves,
    /// Any other type or spacing.
    Other,
}

/// Booleans are 0 and 1. `a` to `d` are the instruction's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    /// `y`.
    Set,
    /// Keeps `x` in the instruction's register.
    Save,
    Add,
    Sub,
    /// `y - x`.
    SubFrom,
    Mul,
    Div,
    /// `y / x`.
    DivInto,
    Rem,
    Pow,
    Max,
    Min,
    And,
    Or,
    Xor,
    Equal,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// `x` where the instruction's register is true, and else `y`.
    KeepIf,
    /// `y` where it is true, and else `x`.
    TakeIf,
    /// `x · y` below zero, and else `x`.
    Leak,
    Not,
    Neg,
    Abs,
    Sign,
    Floor,
    Ceil,
    Round,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Erf,
    Gelu,
    GeluTanh,
    GeluSlope,
    IsNonZero,
    /// Rounds to `float16`.
    Halve,
    /// Converts to the 8-bit integers that start at `a`.
    Saturate,
    /// `min(max(x, a), b)`.
    Clamp,
    /// `x · a + b`.
    Affine,
    /// `(x - a) · b`.
    Dequantize,
    /// `round(x / a) + b`, converted to the 8-bit integers that start at `c`. Unless `d` is zero,
    /// `b` is taken off again and the rest is multiplied by `d`.
    Quantize,
    /// `x · sigmoid(x)`.
    Silu,
    /// `x · min(max(x · a + b, c), d)`.
    HardSwish,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Instruction {
    pub(crate) action: Action,
    pub(crate) source: Source,
    pub(crate) index: u16,
    pub(crate) register: u16,
    pub(crate) numbers: [f32; 4],
}

impl Instruction {
    pub(crate) fn new(action: Action) -> Self {
        Self { action, source: Source::Nothing, index: 0, register: 0, numbers: [0.0; 4] }
    }

    pub(crate) fn with_number(action: Action, number: f32) -> Self {
        Self { source: Source::Number, ..Self::with_numbers(action, &[number]) }
    }

    pub(crate) fn with_numbers(action: Action, numbers: &[f32]) -> Self {
        let mut instruction = Self::new(action);
        instruction.numbers[..numbers.len()].copy_from_slice(numbers);
        instruction
    }

    /// Whether it multiplies by the value that `save` kept.
    fn gates(&self, save: &Self) -> bool {
        (save.action, self.action, self.source) == (Action::Save, Action::Mul, Source::Saved)
            && self.index == save.register
    }
}

/// One instruction that gives exactly what the last few of `code` do, and how many those are. Only
/// SiLU rounds differently.
fn merged(code: &[Instruction]) -> Option<(usize, Instruction)> {
    use Action::*;
    let by = |step: &Instruction, action| {
        (step.action == action && step.source == Source::Number).then_some(step.numbers[0])
    };
    let bound = |step, action| by(step, action).filter(|bound| !bound.is_nan());
    let (last, earlier) = code.split_last()?;
    let before = earlier.last();
    let made = |count, action, numbers: &[f32]| (count, Instruction::with_numbers(action, numbers));
    match (last.action, earlier) {
        (Max, _) => Some(made(1, Clamp, &[bound(last, Max)?, f32::INFINITY])),
        (Min, [.., floor]) if floor.action == Clamp && floor.numbers[1] == f32::INFINITY => {
            Some(made(2, Clamp, &[floor.numbers[0], bound(last, Min)?]))
        }
        (Min, _) => Some(made(1, Clamp, &[f32::NEG_INFINITY, bound(last, Min)?])),
        (Add, _) => Some(made(2, Affine, &[by(before?, Mul)?, by(last, Add)?])),
        (Mul, [.., save, gate]) if gate.action == Sigmoid && last.gates(save) => {
            Some(made(2, Silu, &[]))
        }
        (Mul, [.., save, line, gate])
            if (line.action, gate.action) == (Affine, Clamp) && last.gates(save) =>
        {
            Some(made(3, HardSwish, &[&line.numbers[..2], &gate.numbers[..2]].concat()))
        }
        (Dequantize, [.., own]) if own.action == Quantize && own.numbers[1] == last.numbers[0] => {
            let [scale, zero, low, factor] = own.numbers;
            let is_new = factor == 0.0 && last.numbers[1].is_normal() && last.numbers[1] > 0.0;
            is_new.then(|| made(2, Quantize, &[scale, zero, low, last.numbers[1]]))
        }
        (Mul, _) => Some(made(2, Dequantize, &[by(before?, Sub)?, by(last, Mul)?])),
        (Saturate, [.., scale, round, zero]) if round.action == Round => {
            let zero = by(zero, Add).filter(|zero| zero.fract() == 0.0)?;
            Some(made(4, Quantize, &[by(scale, Div)?, zero + 0.0, last.numbers[0]]))
        }
        _ => None,
    }
}

/// The same work in fewer instructions.
pub(super) fn shortened(given: Vec<Instruction>) -> Vec<Instruction> {
    let mut code = Vec::with_capacity(given.len());
    for instruction in given {
        code.push(instruction);
        while let Some((count, one)) = merged(&code) {
            code.truncate(code.len() - count);
            code.push(one);
        }
    }
    let is_read = |register: u16| {
        code.iter().any(|step| {
            step.source == Source::Saved && step.index == register
                || matches!(step.action, Action::KeepIf | Action::TakeIf)
                    && step.register == register
        })
    };
    let is_needed = |step: &&Instruction| step.action != Action::Save || is_read(step.register);
    code.iter().filter(is_needed).copied().collect()
}
