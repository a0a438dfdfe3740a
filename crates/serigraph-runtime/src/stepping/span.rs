//! A range of lengths over which one set of programs serves a decoder.
//!
//! Most have one. A model that takes other rotary tables for long texts has two.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use serigraph_graph::{Graph, Op, Primitive, Value};
use serigraph_onnx::Model;

use super::interface::{Interface, PastKind, Role, fixed};
use super::masks::{ByDistance, Probe};
use super::probe::Sizes;
use super::rebuild::{Earlier, Rebuilt};
use super::{Gives, Step, Unsuited, last, sites, unsuited};
use crate::Error;
use crate::config::Config;

/// The new tokens, and the least past, with which masks are checked.
const TOKENS: usize = 3;
const LEAST_PAST: usize = 2;

#[derive(Debug)]
pub struct Span {
    pub interface: Arc<Interface>,
    /// The least and the greatest total length.
    first: usize,
    pub limit: usize,
    /// For each past of keys.
    pub(super) masks: HashMap<usize, ByDistance>,
    /// Whether a step takes each of the model's inputs.
    pub reads: Vec<bool>,
    /// Whether positions follow from the past's shape, which all rows share.
    pub(super) counts_past: bool,
    pub takes_rows: bool,
    pub takes_tokens: bool,
    /// Whether a row may start with padding, as in a batch of prompts.
    pub takes_padding: bool,
    /// Whether each present is its past and then the new keys, and none slides.
    pub appends: bool,
}

/// What changes when a graph takes another branch.
fn signature(graph: &Graph) -> u64 {
    let data = graph.nodes().iter().filter(|node| match node.op() {
        Op::Constant(tensor) => tensor.dtype().is_float() && tensor.info().elements() > 1,
        op => matches!(op, Op::Parameter { .. }),
    });
    FixedState::default().hash_one(Vec::from_iter(data.map(|node| node.op())))
}

fn optimized(graph: Graph, model: &Model, config: &Config) -> Result<Graph, Error> {
    Ok(config.compiler(0, 0).optimize(&graph, model.weights())?)
}

impl Span {
    /// The span that starts at a total length of `first`, and goes as far towards `most` as it can.
    pub fn find(
        interface: &Arc<Interface>,
        model: &Model,
        config: &Config,
        first: usize,
        most: usize,
    ) -> Result<Self, Unsuited> {
        if !config.backend.supports(Primitive::CachedAttention) {
            return unsuited(format!(
                "the backend `{}` has no attention over a cache",
                config.backend.name()
            ));
        }
        let (first, import) =
            (first.max(LEAST_PAST + TOKENS), |sizes| interface.import(model, sizes));
        let (several, single) = (Sizes::new(TOKENS, first - TOKENS), Sizes::new(1, first - 1));
        let (sizes, low) = import(several)
            .map(|it| (several, it))
            .or_else(|_| import(single).map(|it| (single, it)))?;
        let (mut limit, mut beyond, mut high) = (first, most.max(first) + 1, None);
        let mut total = beyond - 1;
        while limit + 1 < beyond {
            match import(Sizes::new(1, total - 1))
                .ok()
                .filter(|it| signature(it) == signature(&low))
            {
                Some(graph) => (limit, high) = (total, Some(graph)),
                None => beyond = total,
            }
            total = limit.midpoint(beyond);
        }
        let longest = Sizes::new(1, limit - 1);
        let high = optimized(high.map_or_else(|| import(longest), Ok)?, model, config)?;
        let spec =
            |role| Some(&model.inputs()[interface.roles.iter().position(|own| *own == role)?]);
        let sites = sites::find(&high, interface);
        let is_whole = sites.values().all(|site| site.is_whole());
        let mut span = Self {
            interface: interface.clone(),
            first,
            limit,
            masks: HashMap::default(),
            reads: vec![true; interface.roles.len()],
            counts_past: !is_whole
                && !interface.has(Role::Positions)
                && !interface.writes_in_place(),
            takes_rows: interface.of_kind(PastKind::State).next().is_none()
                && spec(Role::Tokens).is_some_and(|spec| fixed(spec, 0).is_none())
                && spec(Role::Positions)
                    .is_none_or(|spec| spec.dims().is_none_or(|it| it.len() == 2)),
            takes_tokens: sizes.tokens > 1,
            takes_padding: false,
            appends: interface
                .of_kind(PastKind::Growing)
                .filter_map(|past| past.output)
                .all(|at| high.shape(high.outputs()[at].value).get(2) == Some(&limit)),
        };
        drop(sites);
        if !is_whole {
            let probe = Probe { model, interface, graph: &high, sizes: longest };
            span.learn_masks(probe)?;
            let low = optimized(low, model, config)?;
            span.check_others(Probe { graph: &low, sizes, ..probe }, config)?;
        }
        let rebuilt = span.rebuild(&high, longest, Gives::EveryToken, model, config)?;
        (span.reads, span.counts_past) = (rebuilt.reads, rebuilt.is_shifted);
        span.takes_rows &= !span.counts_past;
        Ok(span)
    }

    fn learn_masks(&mut self, probe: Probe<'_>) -> Result<(), Unsuited> {
        let mut known = HashMap::<&[Value], ByDistance>::default();
        for site in
            sites::find(probe.graph, probe.interface).into_values().filter(|it| !it.is_whole())
        {
            let masks = &site.node.inputs()[3..];
            if site.cache[0].new.is_none() {
                if !probe.lines(&site, 0)?.is_blank() {
                    return unsuited("its attention to the encoder has a bias");
                }
                continue;
            }
            if !known.contains_key(masks) {
                known.insert(masks, ByDistance::new(&probe.lines(&site, 0)?)?);
            }
            if self.masks.insert(site.cache[0].past, known[masks].clone()).is_some() {
                return unsuited("two attentions share their keys");
            }
        }
        Ok(())
    }

    /// Whether the masks of `probe` are those that were learnt, and whether they hide padding.
    fn check(&self, probe: Probe<'_>) -> Result<bool, Unsuited> {
        let (mut seen, mut count, mut hides) = (Vec::new(), 0, true);
        for site in sites::find(probe.graph, probe.interface).values().filter(|it| !it.is_whole()) {
            let Some(mask) = self.masks.get(&site.cache[0].past) else { continue };
            let key = (&site.node.inputs()[3..], mask.window, mask.bias.as_ref().map(Arc::as_ptr));
            if !seen.contains(&key) {
                mask.check(&probe.lines(site, 0)?)?;
                hides &= probe.lines(site, 1).is_ok_and(|lines| lines.hides_first_key());
                seen.push(key);
            }
            count += 1;
        }
        if count == self.masks.len() {
            Ok(hides)
        } else {
            unsuited("its attention changes with its length")
        }
    }

    /// Checks the masks at other lengths. An export that was traced for one token has no causal mask.
    fn check_others(&mut self, low: Probe<'_>, config: &Config) -> Result<(), Unsuited> {
        let at = |sizes| {
            let graph = optimized(low.interface.import(low.model, sizes)?, low.model, config)?;
            self.check(Probe { graph: &graph, sizes, ..low })
        };
        // Blocks of tokens that see only each other would look like a window.
        if self.masks.values().any(|mask| mask.window.is_some()) {
            at(Sizes::new(1, self.limit - 2))?;
        }
        let (hides, takes_tokens) = match self.check(low) {
            Ok(hides) => (hides, self.takes_tokens),
            Err(_) => (at(Sizes::new(1, self.first - 1))?, false),
        };
        self.takes_tokens = takes_tokens;
        self.takes_padding = hides && self.interface.has(Role::Positions);
        Ok(())
    }

    fn rebuild(
        &self,
        graph: &Graph,
        sizes: Sizes,
        gives: Gives,
        model: &Model,
        config: &Config,
    ) -> Result<Rebuilt, Unsuited> {
        let past = self.first.saturating_sub(sizes.tokens).max(LEAST_PAST);
        let other = Sizes { past: if past == sizes.past { past - 1 } else { past }, ..sizes };
        let earlier = self
            .counts_past
            .then(|| optimized(self.interface.import(model, other)?, model, config));
        let earlier = earlier.transpose()?;
        let earlier = earlier.as_ref().map(|graph| Earlier { graph, past: other.past });
        Rebuilt::new(self, graph, sizes, earlier, gives)
    }
}

impl Step {
    /// Its inputs are the [places](super::Places), and those of the model's that its span reads. Its
    /// outputs are the model's, or else the logits and the next values of the pasts.
    pub fn graph(&self, model: &Model, config: &Config) -> Result<Graph, Error> {
        let Self { ref span, rows, tokens, gives } = *self;
        let sizes = Sizes { rows, ..Sizes::new(tokens, span.limit.saturating_sub(tokens).max(1)) };
        let graph = optimized(span.interface.import(model, sizes)?, model, config)?;
        let build = || {
            let graph = span.rebuild(&graph, sizes, gives, model, config)?.graph;
            Ok(if gives == Gives::OneToken { last::keep_one_token(&graph)? } else { graph })
        };
        build().map_err(|Unsuited(reason)| Error::NoDecoder(reason))
    }
}
