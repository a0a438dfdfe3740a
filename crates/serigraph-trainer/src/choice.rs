//! Which of a model's stored tensors train, and why the others do not.

use std::collections::{HashMap, HashSet};

use glob::Pattern;
use serigraph_core::TensorId;
use serigraph_onnx::internal::TrainableWeight;
use serigraph_onnx::{Model, Reason, Tie};
use serigraph_runtime::Error;

use super::state::Checkpoint;

/// A stored float tensor that does not train.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftAlone {
    /// Its name.
    pub name: TensorId,
    /// Why it does not.
    pub reason: Reason,
}

/// The patterns by which a user chooses the weights that train.
#[derive(Clone, Default)]
pub(super) struct Patterns {
    pub(super) frozen: Vec<String>,
    pub(super) only: Vec<String>,
    pub(super) added: Vec<String>,
}

type Names = HashSet<String>;

fn names(weight: &TrainableWeight) -> impl Iterator<Item = &str> {
    weight.users.iter().map(|user| &**user).chain([weight.name.as_str()])
}

/// The `weights` that `patterns` match, each in the first way in which it matches any.
fn matching(weights: &[TrainableWeight], patterns: &[String]) -> Result<Names, Error> {
    let mut all = Names::new();
    for pattern in patterns {
        let glob = Pattern::new(pattern).ok();
        let ways: [&dyn Fn(&str) -> bool; 3] = [
            &|name| name == pattern,
            &|name| glob.as_ref().is_some_and(|glob| glob.matches(name)),
            &|name| name.contains(pattern),
        ];
        let matching = |way: &dyn Fn(&str) -> bool| {
            let matched = weights.iter().filter(|own| names(own).any(way));
            Vec::from_iter(matched.map(|own| own.name.to_string()))
        };
        let matched = ways.into_iter().map(matching).find(|matched| !matched.is_empty());
        all.extend(matched.ok_or_else(|| Error::NothingFrozen { pattern: pattern.clone() })?);
    }
    Ok(all)
}

/// A model's stored float tensors, and what the user has said of them.
pub(super) struct Catalog {
    pub(super) weights: Vec<TrainableWeight>,
    ties: Vec<Tie>,
    frozen: Names,
    /// Those that may train, if not all may.
    wanted: Option<Names>,
    added: Names,
    /// Their gradient would stop at its levels, yet pass its scale and go round it, and so be wrong.
    before_quantizers: Names,
}

/// What a run does with each of them.
#[derive(PartialEq)]
pub(super) struct Choice {
    /// Those that train if the loss depends on them. No tied copy is among them.
    pub(super) weights: Vec<TensorId>,
    /// Their copies.
    pub(super) ties: Vec<Tie>,
    pub(super) left_alone: Vec<LeftAlone>,
}

impl Choice {
    pub(super) fn count(&self, reason: Reason) -> usize {
        self.left_alone.iter().filter(|own| own.reason == reason).count()
    }
}

impl Catalog {
    pub(super) fn new(
        model: &Model,
        patterns: &Patterns,
        output: &TensorId,
    ) -> Result<Self, Error> {
        let weights = model.candidates()?;
        let (frozen, only) =
            (matching(&weights, &patterns.frozen)?, matching(&weights, &patterns.only)?);
        let mut added = matching(&weights, &patterns.added)?;
        // To name a tensor in full as all that trains is to ask for it.
        added.extend(patterns.only.iter().filter(|name| only.contains(*name)).cloned());
        let wanted = (!patterns.only.is_empty()).then(|| &only | &added);
        let before = model.before_quantizers(output.as_str());
        let before_quantizers = weights.iter().map(|own| own.name.to_string());
        let before_quantizers = before_quantizers.filter(|name| before.contains(&**name)).collect();
        Ok(Self { ties: model.ties(&weights)?, weights, frozen, wanted, added, before_quantizers })
    }

    pub(super) fn has_no_parameters(&self) -> bool {
        self.added.is_empty() && self.weights.iter().all(|own| own.left_alone.is_some())
    }

    pub(super) fn is_frozen(&self, name: &str) -> bool {
        self.are_frozen(&[name])
    }

    /// Whether the patterns freeze the weight that has these names.
    fn are_frozen(&self, names: &[&str]) -> bool {
        let has_any = |set: &Names| names.iter().any(|&name| set.contains(name));
        has_any(&self.frozen) || self.wanted.as_ref().is_some_and(|wanted| !has_any(wanted))
    }

    /// A run that is `resumed` goes on with the tensors that it trained, and with its own ties,
    /// whatever the defaults are now. The patterns still apply.
    pub(super) fn choose(&self, model: &Model, resumed: Option<&Checkpoint>) -> Choice {
        let is_held =
            |name: &TensorId| resumed.is_some_and(|own| own.weight(name.as_str()).is_some());
        let basis = resumed.map(|own| own.progress().basis.as_ref());
        let holds = |tie: &&Tie| {
            basis.flatten().is_some_and(|basis| basis.has_tie(tie))
                || !is_held(&tie.original) && !is_held(&tie.copy)
        };
        let mut ties = Vec::from_iter(self.ties.iter().filter(holds).cloned());
        let originals =
            HashMap::<_, _>::from_iter(ties.iter().map(|tie| (&tie.copy, &tie.original)));
        let mut copies = HashMap::<_, Vec<_>>::new();
        ties.iter()
            .for_each(|tie| copies.entry(&tie.original).or_default().push(tie.copy.as_str()));

        let (mut weights, mut left_alone) = (Vec::new(), Vec::new());
        for TrainableWeight { name, left_alone: by_default, .. } in &self.weights {
            let original = originals.get(name).copied().unwrap_or(name);
            let all = [&[original.as_str()][..], copies.get(original).map_or(&[][..], |own| own)]
                .concat();
            let is_asked_for = self.added.contains(name.as_str()) || is_held(name);
            // The first release took some biases of one element for constants.
            let was_passed_over = basis == Some(None)
                && model.weights().get(name.as_str()).is_some_and(|own| own.info().elements() == 1);
            let reason = match by_default.or(was_passed_over.then_some(Reason::Scalar)) {
                Some(reason) if !is_asked_for => Some(reason),
                _ if self.are_frozen(&all) => Some(Reason::Frozen),
                _ => (all.iter().any(|&own| self.before_quantizers.contains(own)))
                    .then_some(Reason::BeforeQuantizer),
            };
            match reason {
                Some(reason) => left_alone.push(LeftAlone { name: name.clone(), reason }),
                None if original == name => weights.push(name.clone()),
                None => {}
            }
        }
        let training = HashSet::<_>::from_iter(&weights);
        ties.retain(|tie| training.contains(&tie.original));
        Choice { weights, ties, left_alone }
    }
}
