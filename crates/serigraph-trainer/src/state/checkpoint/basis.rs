//! What a checkpoint relies on and does not hold: the model's nodes, and its frozen weights.

use std::collections::HashSet;

use serigraph_device::BackendError;
use serigraph_graph::Weight;
use serigraph_onnx::{Model, Tie};
use serigraph_runtime::store::checksum::for_each_chunk;
use serigraph_runtime::{Error, words};
use twox_hash::XxHash3_128;

use super::progress::{prefixed, under};
use super::{CHECKSUM_DIGITS, Metadata};

const NODES: &str = "nodes";
const FROZEN: &str = "frozen/";
const TIED: &str = "tied/";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Basis {
    /// A hash of the nodes, blind to their names and order.
    nodes: String,
    /// A hash of each weight that does not change.
    frozen: Metadata,
    /// The original of each copy that follows one.
    tied: Metadata,
}

fn digits(hash: u128) -> String {
    format!("{hash:0CHECKSUM_DIGITS$x}")
}

fn hash(weight: &Weight, buffer: &mut Vec<u8>) -> Result<String, Error> {
    let mut hasher = XxHash3_128::new();
    weight.info().shape().iter().for_each(|&len| hasher.write(&(len as u64).to_le_bytes()));
    let read = for_each_chunk(weight.bytes(), buffer, |chunk| {
        hasher.write(chunk);
        Ok(())
    });
    read.map_err(BackendError::Read)?;
    Ok(digits(hasher.finish_128()))
}

impl Basis {
    /// That of a run of `model` in which the weights `changing` do, and with them their `ties`.
    pub(crate) fn new(
        model: &Model,
        changing: &HashSet<&str>,
        ties: &[Tie],
    ) -> Result<Self, Error> {
        let ties = ties.iter().filter(|tie| changing.contains(tie.original.as_str()));
        let tied =
            Metadata::from_iter(ties.map(|tie| (tie.copy.to_string(), tie.original.to_string())));
        let (mut frozen, mut buffer) = (Metadata::new(), Vec::new());
        for (name, weight) in model.weights().iter() {
            if !changing.contains(name.as_str()) && !tied.contains_key(name.as_str()) {
                frozen.insert(name.to_string(), hash(weight, &mut buffer)?);
            }
        }
        let nodes = model.operations().map(|own| XxHash3_128::oneshot(&own));
        Ok(Self { nodes: digits(nodes.fold(0, u128::wrapping_add)), frozen, tied })
    }

    pub(crate) fn has_tie(&self, tie: &Tie) -> bool {
        self.tied.get(tie.copy.as_str()).is_some_and(|own| own == tie.original.as_str())
    }

    /// A tie that it has and `ties` lack, in words.
    pub(crate) fn lost_tie(&self, ties: &[Tie]) -> Option<String> {
        let is_lost = |copy: &str| ties.iter().all(|tie| tie.copy.as_str() != copy);
        let (copy, original) = self.tied.iter().find(|(copy, _)| is_lost(copy))?;
        let [copy, original] = [copy, original].map(|name| words::name(name));
        Some(format!("it trains `{original}` and `{copy}` as one, which this run does not"))
    }

    /// How the model of `now` differs from its own, in words.
    pub(crate) fn difference(&self, now: &Self) -> Option<String> {
        let changed = now.frozen.iter().find_map(|(name, hash)| {
            let name_in_words = || words::name(name);
            match self.frozen.get(name) {
                Some(own) if own == hash => None,
                Some(_) => {
                    Some(format!("`{}` does not train, and has other values here", name_in_words()))
                }
                None => Some(format!("its model had no `{}`", name_in_words())),
            }
        });
        let gone = || self.frozen.keys().find(|name| !now.frozen.contains_key(*name));
        changed
            .or_else(|| gone().map(|name| format!("this model has no `{}`", words::name(name))))
            .or_else(|| (self.nodes != now.nodes).then(|| "its model had other nodes".into()))
    }

    pub(super) fn to_metadata(&self) -> impl Iterator<Item = (String, String)> {
        let lists = prefixed(&self.frozen, FROZEN).chain(prefixed(&self.tied, TIED));
        lists.chain([(NODES.into(), self.nodes.clone())])
    }

    pub(super) fn from_metadata(metadata: &Metadata) -> Option<Self> {
        let nodes = metadata.get(NODES)?.clone();
        Some(Self { nodes, frozen: under(metadata, FROZEN), tied: under(metadata, TIED) })
    }
}
