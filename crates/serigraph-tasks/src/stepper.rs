//! A decoder with its cache: chooses the program for each step, and keeps the cache in the budget.

use std::sync::Arc;

use serigraph::{Error, ErrorKind, Session, Tensor};
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::decoder::{Cache, Least, Row};
use serigraph_runtime::stepping::{Gives, PastKind, Role, Span};

use crate::encoder::{Encoder, Source};
use crate::folder::{Config, Models};
use crate::text::Tokenizer;
use crate::{Loader, TaskError};

/// The most sequences that advance together.
pub(crate) const SLOTS: usize = 8;

/// The tokens of the programs that read a prompt.
pub(crate) const CHUNKS: [usize; 2] = [64, 16];

/// The plans that a tight budget keeps room for: a prompt's two, a token's and one more.
const PLANS: usize = 4;

/// Where no file says how long a sequence may be, and the most that one may say.
const USUAL_CONTEXT: usize = 2048;
const LONGEST_CONTEXT: usize = 1 << 20;

/// The cache's part of a budget grows by at least this many tokens, since each change takes new plans.
const GROWTH: usize = 128;

const CONTEXT_KEYS: [&str; 7] = [
    "/model/context_length",
    "/max_target_positions",
    "/max_position_embeddings",
    "/text_config/max_position_embeddings",
    "/n_positions",
    "/max_seq_len",
    "/seq_length",
];

type Program = ([usize; 2], Gives);

pub(crate) struct Stepper {
    session: Session,
    pub(crate) encoder: Option<Encoder>,
    pub(crate) cache: Cache,
    /// In order of length. With none, the model is compiled for each step.
    spans: Vec<Arc<Span>>,
    /// The most tokens of a sequence, as the model has it and as the budget does.
    pub(crate) longest: usize,
    pub(crate) context: usize,
    /// What the task holds beside the cache.
    held: u64,
    /// What the cache may take now, and at most.
    reserved: u64,
    room: u64,
    /// Programs that do not fit the budget, or that the model does not allow.
    refused: Vec<Program>,
    pub(crate) cancel: Cancel,
}

impl Stepper {
    /// `encoded` is the most tokens that an encoder gives, if that is not the context.
    pub(crate) fn open(
        loader: &Loader,
        models: &Models,
        config: &Config,
        slots: usize,
        encoded: Option<usize>,
    ) -> Result<Self, TaskError> {
        let (builder, options) = loader.sessions(models.encoder.is_some());
        let mut session = builder.clone().options(options.clone()).open(&models.decoder)?;
        loader.beside.into_iter().for_each(|bytes| session.count_beside(bytes));
        let encoder = models
            .encoder
            .as_ref()
            .map(|paths| Encoder::open(paths, &builder, &options))
            .transpose()?;
        let (decoder, mut spans) = (session.decoder(), Vec::<Arc<Span>>::new());
        let interface = decoder.interface()?.clone();
        let is_crossed = interface.has(Role::EncoderStates)
            || interface.of_kind(PastKind::Cross).next().is_some();
        if is_crossed && encoder.is_none() {
            return Err(Error::NoDecoder(
                "it reads an encoder, and there is no `encoder_model.onnx` beside it".into(),
            )
            .into());
        }
        let stated = config
            .get(&CONTEXT_KEYS)?
            .or(interface.capacity())
            .or(loader.context)
            .unwrap_or(USUAL_CONTEXT);
        let most =
            [interface.capacity(), loader.context].into_iter().flatten().fold(stated, usize::min);
        let (most, mut next) = (most.min(LONGEST_CONTEXT), 1);
        if most < 2 {
            return Err(TaskError::Setting {
                name: "context",
                value: most as f32,
                range: "2 or more",
            });
        }
        while let Some(span) = (next <= most).then(|| decoder.span(next, most).ok()).flatten() {
            next = span.limit + 1;
            spans.push(span);
        }
        let longest = spans.last().map_or(most, |span| span.limit.min(most));
        let encoded = encoder.as_ref().map_or(0, |_| encoded.unwrap_or(longest));
        let cache = Cache::new(interface, !spans.is_empty(), slots, longest, encoded)?;
        let (refused, cancel, context) = (Vec::new(), Cancel::default(), longest);
        Ok(Self {
            session,
            encoder,
            cache,
            spans,
            longest,
            context,
            held: 0,
            reserved: u64::MAX,
            room: u64::MAX,
            refused,
            cancel,
        })
    }

    /// Finds how many tokens fit the budget, where the task has a `tokenizer` and `held` bytes more, needs
    /// the `fewest` tokens, and an encoder gives `encoded` more.
    pub(crate) fn fit(
        &mut self,
        tokenizer: &Tokenizer,
        held: u64,
        [fewest, encoded]: [usize; 2],
    ) -> Result<(), TaskError> {
        let budget = &self.session.decoder().binding.config.budget;
        let Some(limit) = budget.limit else { return Ok(()) };
        // A step's outputs, and an encoder's, are ours until they are in the cache.
        let held = held + tokenizer.bytes[0] + self.cache.bytes(CHUNKS[0], encoded);
        let is_ample = !budget.is_tight()
            && self.cache.bytes(self.longest, encoded).saturating_add(held) < limit / 2;
        let loading = tokenizer.bytes[1] + budget.beside.unwrap_or(0);
        self.held = held;
        self.session.lend(0, Some(PLANS));
        let least = if is_ample { limit / 2 } else { self.least_bytes(encoded)? };
        self.room = limit.saturating_sub(least.saturating_add(held));
        let needed =
            loading.max(least + held + self.cache.bytes(fewest.min(self.longest), encoded));
        if limit < needed {
            return Err(TaskError::Budget { needed, limit });
        }
        let (mut fits, mut beyond) = (0, self.longest + 1);
        while fits + 1 < beyond {
            let tokens = fits.midpoint(beyond);
            *(if self.cache.bytes(tokens, encoded) <= self.room {
                &mut fits
            } else {
                &mut beyond
            }) = tokens;
        }
        self.context = fits;
        self.lend(if is_ample { self.room } else { 0 });
        Ok(())
    }

    /// The least budget for the programs that it cannot do without, and for a prompt's smaller one.
    fn least_bytes(&self, encoded: usize) -> Result<u64, Error> {
        let (decoder, mut least) = (self.session.decoder(), Least::default());
        if self.spans.is_empty() {
            least = decoder.least_for_whole(CHUNKS[0], self.longest, encoded)?;
        }
        for span in &self.spans {
            least = least.or(decoder.least_for_step(span, 1)?);
            if span.takes_tokens && CHUNKS[1] < span.limit {
                least = least.or(decoder.least_for_step(span, CHUNKS[1])?);
            }
        }
        let encoder = self.encoder.as_ref().map(|it| it.least_bytes(encoded)).transpose()?;
        Ok(encoder.into_iter().fold(least, Least::and).bytes())
    }

    fn lend(&mut self, bytes: u64) {
        self.reserved = bytes.min(self.room);
        self.session.lend(self.held + self.reserved, Some(PLANS));
    }

    /// Makes room for a cache of `bytes`, if there is that much. Weights may have to make way.
    pub(crate) fn reserve(&mut self, bytes: u64) -> bool {
        if bytes > self.reserved && bytes <= self.room {
            self.lend(bytes + self.cache.bytes(GROWTH, 0).max(bytes / 2));
        }
        bytes <= self.reserved
    }

    /// Starts a `slot` with what the encoder makes of `source`.
    pub(crate) fn encode(&mut self, slot: usize, source: Source<'_>) -> Result<(), Error> {
        let Some(encoder) = &self.encoder else { return Ok(()) };
        let (states, outputs) = encoder.run(source, &self.cancel)?;
        self.cache.encode(self.session.decoder(), slot, states, outputs)
    }

    /// The span of a sequence of `total` tokens. What one has cached is of no use to another.
    pub(crate) fn span_of(&self, total: usize) -> usize {
        self.spans.iter().position(|span| total <= span.limit).unwrap_or(0)
    }

    /// Runs a program, unless it is not to be had.
    fn attempt(
        &mut self,
        span: usize,
        rows: &[Row<'_>],
        program: Program,
    ) -> Result<Option<Tensor>, Error> {
        let ([count, tokens], Some(span)) = (program.0, self.spans.get(span)) else {
            return Ok(None);
        };
        let suits = |row: &Row<'_>| {
            self.cache.len(row.slot) + tokens <= span.limit
                && (self.cache.can_cut() || row.tokens.len() == tokens)
        };
        let is_allowed = (count == 1 || span.takes_rows)
            && (tokens == 1 || span.takes_tokens && tokens < span.limit);
        if !is_allowed || !rows.iter().all(suits) || self.refused.contains(&program) {
            return Ok(None);
        }
        match self.cache.advance(self.session.decoder(), Some(span), rows, program, &self.cancel) {
            Err(error)
                if error.kind() == ErrorKind::Memory || matches!(error, Error::NoDecoder(_)) =>
            {
                tracing::debug!(%error, count, tokens, "going on without this program");
                self.refused.push(program);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Takes a `slot` through the first of its next `tokens`, or more. Gives the logits after the last that it took.
    pub(crate) fn feed(&mut self, slot: usize, tokens: &[u32]) -> Result<Tensor, Error> {
        let span = self.span_of(self.cache.len(slot) + tokens.len());
        let first = |count: usize| [Row { slot, tokens: &tokens[..count.min(tokens.len())] }];
        // Two or three tokens go faster one by one than padded, and need no further program.
        for (chunk, _) in
            CHUNKS.into_iter().zip([CHUNKS[1] + 1, 4]).filter(|it| tokens.len() >= it.1)
        {
            if let Some(logits) =
                self.attempt(span, &first(chunk), ([1, chunk], Gives::OneToken))?
            {
                return Ok(logits);
            }
        }
        let (span, decoder) = (self.spans.get(span), self.session.decoder());
        let rows = first(if span.is_some() { 1 } else { CHUNKS[0] });
        self.cache.advance(decoder, span, &rows, ([1, 1], Gives::OneToken), &self.cancel)
    }

    /// Takes `rows` of equally many tokens in one `span`, and gives the logits after each token, if the model can.
    pub(crate) fn feed_all(
        &mut self,
        span: usize,
        rows: &[Row<'_>],
    ) -> Result<Option<Tensor>, Error> {
        let sizes = [rows.len(), rows[0].tokens.len()].map(usize::next_power_of_two);
        if self.cache.can_cut() {
            self.attempt(span, rows, (sizes, Gives::EveryToken))
        } else {
            Ok(None)
        }
    }
}
