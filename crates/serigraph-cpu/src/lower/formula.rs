//! Turns elementwise nodes into the instructions of a chain.

use serigraph_core::DType;
use serigraph_device::lowering::View;
use serigraph_graph::{BinaryOp, Graph, Node, Op, UnaryOp};

use super::Reads;
use crate::kernels::{Action, Chain, Instruction, Source};
use crate::matrix::Matrix;

/// The position of a term in its formula.
pub(super) type Id = usize;

#[derive(Clone)]
pub(super) enum Term {
    /// What the kernel before the chain makes.
    Fed,
    Number(f32),
    Load(View, DType),
    /// A load of 8-bit integers, less a zero point and times a scale.
    Dequantized(Id, [f32; 2]),
    Unary(Instruction, Id),
    Binary(Action, [Id; 2]),
    /// A condition and its two branches.
    Select([Id; 3]),
}

impl Term {
    fn operands(&self) -> &[Id] {
        match self {
            Self::Unary(_, x) => std::slice::from_ref(x),
            Self::Binary(_, x) => x,
            Self::Select(x) => x,
            _ => &[],
        }
    }
}

/// Terms, each after those that it reads.
#[derive(Default)]
pub(super) struct Formula(Vec<Term>);

fn unary_action(op: UnaryOp) -> Action {
    macro_rules! same {
        ($($name:ident)*) => {
            match op {
                $(UnaryOp::$name => Action::$name,)*
                _ => unreachable!("every function has an action"),
            }
        };
    }
    same!(Not Neg Abs Sign Floor Ceil Round Sqrt Exp Log Sin Cos Tanh Sigmoid Erf Gelu GeluTanh)
}

fn binary_action(op: BinaryOp) -> Action {
    macro_rules! same {
        ($($name:ident)*) => {
            match op {
                $(BinaryOp::$name => Action::$name,)*
                _ => unreachable!("every function has an action"),
            }
        };
    }
    same!(Add Sub Mul Div Rem Pow Max Min And Or Xor Equal Less LessOrEqual)
}

/// The action that gives the same with its operands swapped, if there is one. The extremes of two
/// zeros keep the sign of the first.
fn swapped(action: Action) -> Option<Action> {
    Some(match action {
        Action::Sub => Action::SubFrom,
        Action::Div => Action::DivInto,
        Action::Less => Action::Greater,
        Action::LessOrEqual => Action::GreaterOrEqual,
        Action::Add | Action::Mul | Action::And | Action::Or | Action::Xor | Action::Equal => {
            action
        }
        _ => return None,
    })
}

impl Formula {
    pub(super) fn push(&mut self, term: Term) -> Id {
        self.0.push(term);
        self.0.len() - 1
    }

    pub(super) fn views(&mut self) -> impl Iterator<Item = &mut View> {
        self.loads().map(|(view, _)| view)
    }

    pub(super) fn loads(&mut self) -> impl Iterator<Item = (&mut View, DType)> {
        self.0.iter_mut().filter_map(|term| match term {
            Term::Load(view, dtype) => Some((view, *dtype)),
            _ => None,
        })
    }

    fn unary(&mut self, action: Action, x: Id) -> Id {
        self.push(Term::Unary(Instruction::new(action), x))
    }

    fn saturated(&mut self, x: Id, dtype: DType) -> Id {
        let lowest = if dtype.is_signed() { -128.0 } else { 0.0 };
        self.push(Term::Unary(Instruction::with_numbers(Action::Saturate, &[lowest]), x))
    }

    /// Adds a node that [a chain can compute](super::roles::Ranges::can_chain), on the terms `x`.
    pub(super) fn apply(&mut self, graph: &Graph, node: &Node, x: &[Id]) -> Id {
        let [from, to] = [node.inputs()[0], node.result()].map(|value| graph.info(value).dtype());
        match *node.op() {
            Op::Unary(op) => self.unary(unary_action(op), x[0]),
            Op::Binary(op) => {
                let dequantized = self.dequantized([x[0], x[1]]).filter(|_| op == BinaryOp::Mul);
                self.push(dequantized.unwrap_or(Term::Binary(binary_action(op), [x[0], x[1]])))
            }
            Op::GeluSlope => self.unary(Action::GeluSlope, x[0]),
            Op::Select => {
                let leak = self.leak([x[0], x[1], x[2]]);
                self.push(leak.unwrap_or(Term::Select([x[0], x[1], x[2]])))
            }
            Op::Quantize => {
                let quotient = self.push(Term::Binary(Action::Div, [x[0], x[1]]));
                let steps = self.unary(Action::Round, quotient);
                let sum = self.push(Term::Binary(Action::Add, [steps, x[2]]));
                self.saturated(sum, to)
            }
            Op::Cast(DType::Bool) => self.unary(Action::IsNonZero, x[0]),
            Op::Cast(DType::F16) => self.unary(Action::Halve, x[0]),
            Op::Cast(DType::U8 | DType::I8) if from == DType::F32 => self.saturated(x[0], to),
            // A chain already holds any value as `float32`.
            _ => x[0],
        }
    }

    /// One term for `(bytes - zero) · scale`, given the two factors.
    fn dequantized(&self, [centered, scale]: [Id; 2]) -> Option<Term> {
        let number =
            |id: Id| if let Term::Number(number) = self.0[id] { Some(number) } else { None };
        let (bytes, zero) = match self.0[centered] {
            Term::Binary(Action::Sub, [bytes, zero]) => (bytes, number(zero)?),
            _ => (centered, 0.0),
        };
        let Term::Load(_, DType::U8 | DType::I8) = self.0[bytes] else { return None };
        Some(Term::Dequantized(bytes, [zero, number(scale)?]))
    }

    /// One term for `x < 0 ? x · slope : x`.
    fn leak(&self, [condition, low, x]: [Id; 3]) -> Option<Term> {
        let (
            &Term::Binary(Action::Less, [tested, zero]),
            &Term::Binary(Action::Mul, [scaled, slope]),
        ) = (&self.0[condition], &self.0[low])
        else {
            return None;
        };
        let matches = [tested, scaled] == [x; 2] && matches!(self.0[zero], Term::Number(0.0));
        matches.then_some(Term::Binary(Action::Leak, [x, slope]))
    }

    /// The chain that stores `result` as `dtype`, for a matrix of these axes of the views.
    pub(super) fn chain(
        &self,
        (result, dtype): (Id, DType),
        reads: &mut Reads,
        [rows, columns]: [&[usize]; 2],
    ) -> Chain {
        let mut uses = vec![0; self.0.len()];
        uses[result] = 1;
        for (id, term) in self.0.iter().enumerate().rev() {
            if uses[id] > 0 {
                term.operands().iter().for_each(|&operand| uses[operand] += 1);
            }
        }
        let mut is_fed = Vec::with_capacity(uses.len());
        for term in &self.0 {
            is_fed.push(matches!(term, Term::Fed) || term.operands().iter().any(|&x| is_fed[x]));
        }
        let mut writer = Writer {
            terms: &self.0,
            matrix: &mut |view| reads.matrix(view, rows, columns),
            saved: vec![None; uses.len()],
            uses,
            is_fed,
            running: None,
            registers: 0,
            code: Vec::new(),
            loads: Vec::new(),
        };
        writer.compute(result);
        Chain::new(writer.code, writer.loads, dtype)
    }
}

/// Writes the instructions that bring one term after another into the running value.
struct Writer<'a> {
    terms: &'a [Term],
    matrix: &'a mut dyn FnMut(&View) -> Matrix,
    uses: Vec<usize>,
    /// Whether each term depends on what the chain is fed.
    is_fed: Vec<bool>,
    saved: Vec<Option<u16>>,
    running: Option<Id>,
    registers: u16,
    code: Vec<Instruction>,
    loads: Vec<(Matrix, DType)>,
}

impl Writer<'_> {
    /// Whether an instruction can take `id` as its operand.
    fn is_ready(&self, id: Id) -> bool {
        self.terms[id].operands().is_empty() || self.saved[id].is_some()
    }

    fn register(&mut self, id: Id) -> u16 {
        if self.saved[id].is_none() {
            self.compute(id);
        }
        // Computing it may have saved it.
        *self.saved[id].get_or_insert_with(|| {
            self.code
                .push(Instruction { register: self.registers, ..Instruction::new(Action::Save) });
            self.registers += 1;
            self.registers - 1
        })
    }

    /// An instruction whose operand is `id`. If that is not ready, it is computed and saved first.
    fn taking(&mut self, action: Action, id: Id) -> Instruction {
        match &self.terms[id] {
            Term::Fed => Instruction::with_fed(action),
            &Term::Dequantized(bytes, [zero, scale]) => {
                Instruction { numbers: [zero, scale, 0.0, 0.0], ..self.taking(action, bytes) }
            }
            &Term::Number(number) => Instruction::with_number(action, number),
            Term::Load(view, dtype) => {
                Instruction::with_load(action, ((self.matrix)(view), *dtype), &mut self.loads)
            }
            _ => Instruction {
                source: Source::Saved,
                index: self.register(id),
                ..Instruction::new(action)
            },
        }
    }

    /// Whether it takes fewer instructions to run on with `b` and take `a`, than the reverse.
    fn runs_on(&self, [a, b]: [Id; 2]) -> bool {
        let is_number = |id: Id| matches!(self.terms[id], Term::Number(_));
        match [a, b].map(|id| self.is_ready(id)) {
            [true, true] => is_number(a) || matches!(self.terms[b], Term::Fed),
            // What is taken comes first, and a chain should start with what it is fed. A term that
            // others read too, as a gate does, is saved anyway.
            [false, false] => !self.is_fed[b] || self.is_fed[a] && self.uses[a] > self.uses[b],
            [ready, _] => ready,
        }
    }

    fn compute(&mut self, id: Id) {
        if self.running == Some(id) {
            return;
        }
        let (instruction, x) = match self.terms[id] {
            Term::Unary(instruction, x) if !self.is_ready(id) => (instruction, Some(x)),
            Term::Binary(action, [a, b]) if !self.is_ready(id) => match swapped(action) {
                Some(action) if self.runs_on([a, b]) => (self.taking(action, a), Some(b)),
                _ => (self.taking(action, b), Some(a)),
            },
            Term::Select([condition, a, b]) if !self.is_ready(id) => {
                let register = self.register(condition);
                match self.runs_on([a, b]) {
                    true => (Instruction { register, ..self.taking(Action::TakeIf, a) }, Some(b)),
                    false => (Instruction { register, ..self.taking(Action::KeepIf, b) }, Some(a)),
                }
            }
            _ => (self.taking(Action::Set, id), None),
        };
        x.into_iter().for_each(|x| self.compute(x));
        self.code.push(instruction);
        self.running = Some(id);
        if self.uses[id] > 1 && !self.is_ready(id) {
            self.register(id);
        }
    }
}
