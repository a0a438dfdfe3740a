//! Which weights train.

use std::sync::Arc;

use serigraph_core::TensorId;
use serigraph_graph::Weight;

use crate::error::Refusal;
use crate::file::proto::NodeProto;
use crate::file::tensor;
use crate::parameters::evidence::Form;
use crate::parameters::role::Role;
use crate::parameters::uses::Use;
use crate::parameters::values::Values;
use crate::{Model, OnnxError, Reason};

/// A stored float tensor that can be trained.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainableWeight {
    /// Its name.
    pub name: TensorId,
    /// The nodes that use it, each once, behind those that only convert or rearrange it.
    pub users: Vec<Arc<str>>,
    /// How many of their inputs it is. A weight with more than one is shared.
    pub uses: usize,
    /// Why it does not train unless a user asks for that.
    pub left_alone: Option<Reason>,
    /// The greatest of its roles.
    pub(crate) role: Role,
}

/// A float initializer, or a `Constant` that is a weight.
pub(crate) struct Stored<'a> {
    pub(crate) name: &'a TensorId,
    pub(crate) weight: &'a Weight,
    pub(crate) uses: Vec<Use<'a>>,
}

impl Stored<'_> {
    fn fix(&mut self, reason: Reason, which: impl Fn(Role) -> bool) {
        for used in self.uses.iter_mut().filter(|used| which(used.role)) {
            (used.role, used.doubt) = (Role::Fixed, Some(reason));
        }
    }

    /// Fixes the uses in which its values could not train at all.
    fn fix_by_values(&mut self) -> Result<(), Refusal> {
        let (values, roles) = (Values(self.weight), || self.uses.iter().map(|used| used.role));
        let may_mask = |role| !matches!(role, Role::Matrix | Role::Table | Role::Fixed);
        let may_stand_in = |role| role == Role::MaybeStandIn;
        if roles().any(may_mask) && values.is_out_of_range()? {
            self.fix(Reason::Mask, |_| true);
        } else if roles().any(may_stand_in)
            && (values.all(|x| x == 1.0)? || values.all(|x| x == 0.0)?)
        {
            self.fix(Reason::StandIn, may_stand_in);
        }
        Ok(())
    }

    /// Why it is not shown to be a layer's own parameter.
    fn left_alone(&self) -> Result<Option<Reason>, Refusal> {
        let (info, values) = (self.weight.info(), Values(self.weight));
        if let Some(fixed) = self.uses.iter().find(|used| used.role == Role::Fixed) {
            return Ok(fixed.doubt.or(Some(Reason::Unproven)));
        }
        if !self.uses.iter().all(|used| used.trains(info)) {
            return Ok(Some(Reason::Scalar));
        }
        let forms = Vec::from_iter(self.uses.iter().flat_map(|used| &used.forms).copied());
        let doubt =
            self.uses.iter().filter(|used| used.forms.is_empty()).find_map(|used| used.doubt);
        match doubt {
            Some(doubt) if forms.is_empty() => {
                // Its values may say more.
                let as_scale = values.constant(&[Form::Scale])?;
                Ok(as_scale.or(Some(doubt)))
            }
            // Exporters merge a statistic of all zeros or ones with a parameter that starts so.
            Some(doubt) if values.variety()? == 1 && doubt != Reason::Unproven => Ok(Some(doubt)),
            _ => values.constant(&forms),
        }
    }
}

#[doc(hidden)]
impl Model {
    pub(crate) fn uses(&self) -> Result<Vec<Stored<'_>>, OnnxError> {
        let initializers = self.initializers.iter().map(|name| (name, false));
        let floats = initializers.chain(self.constants.iter().map(|name| (name, true)));
        let floats = Vec::from_iter(floats.filter_map(|(name, is_constant)| {
            let weight = self.weights().get(name.as_str())?;
            weight.info().dtype().is_float().then_some((name, weight, is_constant))
        }));
        let uses = self.uses_of(floats.iter().map(|(name, ..)| *name));
        let mut all = Vec::with_capacity(floats.len());
        for ((name, weight, is_constant), uses) in floats.into_iter().zip(uses) {
            let mut stored = Stored { name, weight, uses };
            stored.fix(Reason::Unproven, |role| is_constant && role == Role::Operand);
            stored.fix_by_values().map_err(|why| why.of_tensor(name.as_str()))?;
            all.push(stored);
        }
        Ok(all)
    }

    /// Every stored float tensor that is used, in the file's order.
    pub fn candidates(&self) -> Result<Vec<TrainableWeight>, OnnxError> {
        let describe = |stored: Stored<'_>| {
            let Stored { name, uses, .. } = &stored;
            let mut users: Vec<_> = uses.iter().map(|used| used.user.clone()).collect();
            users.dedup();
            Ok(TrainableWeight {
                name: (*name).clone(),
                users,
                uses: uses.len(),
                left_alone: stored.left_alone().map_err(|why| why.of_tensor(name.as_str()))?,
                role: uses.iter().map(|used| used.role).max().unwrap_or(Role::Operand),
            })
        };
        let is_used = |own: &Stored<'_>| !own.uses.is_empty() && own.weight.info().elements() > 0;
        self.uses()?.into_iter().filter(is_used).map(describe).collect()
    }

    /// Those of them that train by default: what the graph shows to be a layer's own parameters.
    pub fn trainable(&self) -> Result<Vec<TrainableWeight>, OnnxError> {
        Ok(self.candidates()?.into_iter().filter(|own| own.left_alone.is_none()).collect())
    }

    /// What each node does, without its names or its device, in no order.
    pub fn operations(&self) -> impl Iterator<Item = Vec<u8>> {
        let describe = |node: &NodeProto| {
            let own = node.attribute.iter().filter(|own| !own.name.starts_with("__"));
            let mut settings = Vec::from_iter(own.map(|own| {
                let tensor = own.t.as_deref().and_then(|t| tensor::inline(t).ok());
                let floats = own.floats.iter().chain([&own.f]).flat_map(|x| x.to_le_bytes());
                let ints = own.ints.iter().chain([&own.i]).flat_map(|x| x.to_le_bytes());
                let texts = own.strings.iter().chain([&own.s]).flatten().copied();
                let data = tensor.iter().flat_map(|tensor| tensor.bytes()).copied();
                Vec::from_iter(own.name.bytes().chain(floats).chain(ints).chain(texts).chain(data))
            }));
            settings.sort();
            [node.op_type.as_bytes(), &settings.concat()].concat()
        };
        self.library.reachable(&self.nodes).into_iter().map(describe)
    }
}
