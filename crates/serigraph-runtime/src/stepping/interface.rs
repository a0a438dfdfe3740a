//! What a decoder's inputs and outputs are for, which their names tell.

use serigraph_core::{DType, TensorId};
use serigraph_onnx::{Dim, Model, TensorSpec};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Tokens,
    /// Ones for the past and the new tokens.
    Mask,
    /// Those of the new tokens, with or without an axis of rows.
    Positions,
    /// Where the new tokens go in a cache of fixed size, and how many it then holds.
    Length,
    Total,
    /// How many tokens' logits are wanted.
    Kept,
    /// Chooses the branch that has a past.
    HasPast,
    EncoderStates,
    EncoderMask,
    /// The past at this position of [`Interface::pasts`].
    Past(usize),
}

const NAMES: [(&str, Role); 13] = [
    ("input_ids", Role::Tokens),
    ("decoder_input_ids", Role::Tokens),
    ("attention_mask", Role::Mask),
    ("decoder_attention_mask", Role::Mask),
    ("position_ids", Role::Positions),
    ("cache_position", Role::Positions),
    ("write_indices", Role::Length),
    ("nonpad_kv_seqlen", Role::Total),
    ("num_logits_to_keep", Role::Kept),
    ("logits_to_keep", Role::Kept),
    ("use_cache_branch", Role::HasPast),
    ("encoder_hidden_states", Role::EncoderStates),
    ("encoder_attention_mask", Role::EncoderMask),
];

/// How the start of a past's name changes in that of its next value.
const RENAMINGS: [(&str, &str); 4] =
    [("past_key_values", "present"), ("past", "present"), ("", "updated_"), ("", "present_")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PastKind {
    /// Keys or values, `[rows, heads, tokens, width]`, which each step adds to.
    Growing,
    /// Those of the encoder's states.
    Cross,
    /// Each step replaces it.
    State,
}

#[derive(Clone, Debug)]
pub struct Past {
    pub kind: PastKind,
    /// Its position among the inputs, and that of its next value among the outputs.
    pub input: usize,
    pub output: Option<usize>,
    pub dtype: DType,
    /// With 1 for each size that is open.
    pub shape: Vec<usize>,
    /// The size of its axis of tokens, unless that is open.
    pub capacity: Option<usize>,
}

impl Past {
    pub fn heads(&self) -> usize {
        self.shape[1]
    }

    /// The bytes of one token in one head.
    pub fn row_bytes(&self) -> usize {
        self.shape[3] * self.dtype.size()
    }
}

#[derive(Clone, Debug)]
pub struct Interface {
    /// Of each input.
    pub roles: Vec<Role>,
    pub pasts: Vec<Past>,
    pub logits: Option<usize>,
}

pub(super) fn fixed(spec: &TensorSpec, axis: usize) -> Option<usize> {
    if let Dim::Fixed(len) = spec.dims()?.get(axis)? { Some(*len) } else { None }
}

impl Interface {
    /// The position among `outputs` of the next value of the past called `name`.
    pub fn present_of(name: &str, outputs: &[TensorId]) -> Option<usize> {
        RENAMINGS.iter().find_map(|(old, new)| {
            let rest = name.strip_prefix(old)?;
            outputs.iter().position(|output| output.as_str().strip_prefix(new) == Some(rest))
        })
    }

    pub fn of(model: &Model) -> Result<Self, Error> {
        let (mut roles, mut pasts, outputs) = (Vec::new(), Vec::new(), model.outputs());
        for (input, spec) in model.inputs().iter().enumerate() {
            let name = spec.name().as_str();
            if let Some(&(_, role)) = NAMES.iter().find(|(known, _)| *known == name) {
                roles.push(role);
                continue;
            }
            let (output, rank) =
                (Self::present_of(name, outputs), spec.dims().map_or(0, <[Dim]>::len));
            let has = |words: [&str; 2]| words.iter().any(|word| name.contains(word));
            let kind = match rank {
                _ if rank == 0 || output.is_none() && !name.starts_with("past") => {
                    return Err(Error::NoDecoder(format!(
                        "it has the input `{name}`, which no decoder has"
                    )));
                }
                4 if has(["encoder", "cross"]) => PastKind::Cross,
                4 if fixed(spec, 2).is_none()
                    || has(["key_values", "_cache"]) && has(["key", "value"]) =>
                {
                    PastKind::Growing
                }
                _ => PastKind::State,
            };
            let shape = (0..rank).map(|axis| fixed(spec, axis).unwrap_or(1)).collect();
            roles.push(Role::Past(pasts.len()));
            pasts.push(Past {
                kind,
                input,
                output,
                dtype: spec.dtype(),
                shape,
                capacity: fixed(spec, 2),
            });
        }
        let logits = outputs.iter().position(|name| name.as_str() == "logits");
        Ok(Self { roles, pasts, logits })
    }

    /// The same, for a model that has all that generating needs.
    pub fn of_decoder(model: &Model) -> Result<Self, Error> {
        let own = Self::of(model)?;
        let name = |past: &Past| model.inputs()[past.input].name();
        let lost = own.pasts.iter().find(|it| it.kind != PastKind::Cross && it.output.is_none());
        Err(Error::NoDecoder(match lost {
            _ if !own.has(Role::Tokens) => "it has no input `input_ids`".into(),
            _ if own.logits.is_none() => "it has no output `logits`".into(),
            _ if own.pasts.iter().all(|past| past.kind == PastKind::Cross) => {
                "it takes no past".into()
            }
            Some(past) => format!("it gives no next value of `{}`", name(past)),
            None => return own.with_widths(model),
        }))
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub fn of_kind(&self, kind: PastKind) -> impl Iterator<Item = &Past> + Clone {
        self.pasts.iter().filter(move |past| past.kind == kind)
    }

    /// Whether new keys are written into a cache that keeps its size.
    pub fn writes_in_place(&self) -> bool {
        self.has(Role::Length) || self.has(Role::Total) || self.capacity().is_some()
    }

    /// The tokens that its cache holds, if it declares that.
    pub fn capacity(&self) -> Option<usize> {
        self.of_kind(PastKind::Growing).filter_map(|past| past.capacity).min()
    }
}
