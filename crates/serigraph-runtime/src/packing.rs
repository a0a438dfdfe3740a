//! Runs padded rows without their padding: a window of them at a time, in [bins](crate::bins).

use std::io;
use std::ops::Range;

use serigraph_core::{Tensor, TensorId, TensorInfo};
use serigraph_options::{AnchorReturnType, SyntheticDataMode, VirtualGraphMode};
use serigraph_sharding::internal::InputRole;

use crate::bins::{Binned, Bins, Masked, Sizing, pieces};
use crate::callback::guarded;
use crate::input::{Inputs, ReadInput};
use crate::outputs::{Destination, Spares};
use crate::plans::{Binding, Compilations};
use crate::run::{Run, RunInputs, RunOptions, WholeOutput, whole_outputs};
use crate::{Error, Input, Outputs, Sink, progress};

/// The positions of a window, unless its rows are very long.
const WINDOW_POSITIONS: usize = 1 << 17;
const FEWEST_ROWS: usize = 16;

const SIZING: Sizing = Sizing { multiple: 1, step: 16, longest_rows: 2 };

static ZEROS: [u8; 1 << 14] = [0; _];

/// The inputs of a run whose padding is skipped.
pub struct Padded<'a> {
    binding: Binding<'a>,
    inputs: &'a Inputs<'a>,
    masked: Masked,
}

/// Puts an output of a packed graph where its rows belong.
struct Unbinned<'a, 'w> {
    bins: &'a Bins,
    name: &'a TensorId,
    whole: &'a WholeOutput<'w>,
    packed: &'a TensorInfo,
}

fn has_tokens(packed: &TensorInfo) -> bool {
    packed.shape()[1] == 1
}

impl Unbinned<'_, '_> {
    /// The bytes for a token, or else for a row.
    fn size(&self) -> usize {
        let own = &self.packed.shape()[2 + usize::from(has_tokens(self.packed))..];
        own.iter().product::<usize>() * self.packed.dtype().size()
    }

    fn clear_padding(&self) -> Result<(), Error> {
        let (size, positions) = (self.size(), self.bins.shape.positions);
        for row in self.bins.rows.clone().filter(|_| has_tokens(self.packed)) {
            let mut at = row * positions * size;
            for run in self.bins.tokens_of(row).chunk_by(PartialEq::eq) {
                let zeros = pieces(at, if run[0] { 0 } else { run.len() * size }, ZEROS.len());
                self.whole
                    .write(self.name, zeros.map(|it| (at + it.2.start, &ZEROS[..it.2.len()])))?;
                at += run.len() * size;
            }
        }
        Ok(())
    }
}

impl Sink for Unbinned<'_, '_> {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (bins, shape, size) = (self.bins, self.bins.shape, self.size());
        let mut places = (usize::MAX, Vec::new());
        let mut destination = |unit: usize| {
            if !has_tokens(self.packed) {
                return bins.row(unit);
            }
            let bin = unit / shape.tokens;
            if places.0 != bin {
                places = (bin, bins.places(bin).collect());
            }
            let [slot, position] = *places.1.get(unit % shape.tokens)?;
            let row = bins.row(bin * shape.slots + slot)?;
            bins.tokens_of(row)[position].then_some(row * shape.positions + position)
        };
        let mut runs = Vec::<(usize, Range<usize>)>::new();
        for (unit, start, own) in pieces(offset as usize, bytes.len(), size) {
            let Some(at) = destination(unit).map(|unit| unit * size + start) else { continue };
            match runs.last_mut() {
                Some((first, run)) if (*first + run.len(), run.end) == (at, own.start) => {
                    run.end = own.end
                }
                _ => runs.push((at, own)),
            }
        }
        let runs = runs.into_iter().map(|(at, own)| (at, &bytes[own]));
        self.whole.write(self.name, runs).map_err(io::Error::other)
    }
}

impl<'a> Padded<'a> {
    /// `None` unless `mask` names an input, and their rows could have padding.
    pub fn new(
        mask: &str,
        inputs: &'a Inputs<'a>,
        binding: Binding<'a>,
    ) -> Result<Option<Self>, Error> {
        if mask.is_empty() {
            return Ok(None);
        }
        let options = &binding.config.options;
        let obstacles = [
            ("`batchesPerStep` is set", options.batches_per_step() > 1),
            ("there are several ranks", binding.config.engine.rank().1 > 1),
            ("the data is synthetic", options.synthetic_data_mode() != SyntheticDataMode::Off),
            (
                "`virtualGraphMode` is Manual",
                options.virtual_graph_mode() == VirtualGraphMode::Manual,
            ),
            (
                "an anchor is not of the type All",
                options.anchors().values().any(|it| *it != AnchorReturnType::All),
            ),
        ];
        if let Some((obstacle, _)) = obstacles.into_iter().find(|it| it.1) {
            return Err(Error::Padding(obstacle.into()));
        }
        let infos = inputs.iter(binding.model).map(|(spec, input)| (spec, input.info()));
        Ok(Masked::new(mask, infos, options)?.map(|masked| Self { binding, inputs, masked }))
    }

    fn windows(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        let Masked { rows, positions, .. } = self.masked;
        let count = rows.div_ceil((WINDOW_POSITIONS / positions).max(FEWEST_ROWS));
        (0..count).map(move |at| at * rows / count..(at + 1) * rows / count)
    }

    fn bins(&self, rows: Range<usize>) -> Result<Bins, Error> {
        let (spec, mask) =
            self.inputs.iter(self.binding.model).nth(self.masked.mask).expect("it is one");
        let Ok(values) = mask.values(spec.name()) else {
            return Ok(Bins::new(rows, mask.info(), None, SIZING));
        };
        let size = mask.info().bytes() / self.masked.rows;
        let mut bytes = vec![0; rows.len() * size];
        values.read_at(spec.name(), rows.start * size, &mut bytes)?;
        Ok(Bins::new(rows, mask.info(), Some(&bytes), SIZING))
    }

    /// The inputs of `bins`, of which `binned` makes those that are not the caller's own.
    fn packed<'s>(
        &'s self,
        bins: &Bins,
        binned: impl Fn(usize, TensorInfo) -> Input<'s>,
    ) -> Result<Inputs<'s>, Error> {
        let (given, roles) = (&self.inputs.values, &self.masked.roles);
        let input = |(at, info): (usize, _)| match roles.get(at) {
            Some(InputRole::Common) => given[at].borrowed(),
            _ => binned(at, info),
        };
        let values = bins.infos(given.iter().map(Input::info), roles)?.into_iter().enumerate();
        let (further, packed) = (self.inputs.further.clone(), Some((bins.shape, roles.clone())));
        Ok(Inputs { values: values.map(input).collect(), further, packed })
    }

    /// What its first window is compiled for.
    pub fn outline(&self) -> Result<Inputs<'_>, Error> {
        let bins = self.bins(self.windows().next().unwrap_or_default())?;
        self.packed(&bins, |_, info| info.into())
    }

    /// The types of its outputs, from those of a `packed` graph's.
    pub fn output_infos(&self, packed: &[TensorInfo]) -> Result<Vec<TensorInfo>, Error> {
        let Masked { rows, positions, .. } = self.masked;
        let info = |packed: &TensorInfo| {
            let shape = match has_tokens(packed) {
                true => [&[rows, positions], &packed.shape()[3..]].concat(),
                false => [&[rows], &packed.shape()[2..]].concat(),
            };
            Ok(TensorInfo::new(packed.dtype(), shape)?)
        };
        packed.iter().map(info).collect()
    }

    pub fn run(
        &self,
        compilations: &Compilations,
        spares: &Spares,
        mut options: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        let (Binding { model, config, executor }, names) =
            (self.binding, self.binding.model.outputs());
        let (mut windows, count) = (self.windows(), self.windows().len());
        let mut bins = self.bins(windows.next().unwrap_or_default())?;
        let start =
            |inputs: &Inputs<'_>| compilations.start(inputs, false, self.binding, &options.cancel);
        let infos = start(&self.packed(&bins, |_, info| info.into())?)?.plan.output_infos.clone();
        let (infos, mut destinations) = (self.output_infos(&infos)?, options.destinations);
        if let Some(announce) = options.announce {
            guarded(|| "the callback for the outputs' types".into(), || announce(&infos))?;
        }
        destinations.resize_with(infos.len(), || None);
        let (mut tensors, mut held) = (Vec::new(), 0u64);
        for ((given, info), name) in destinations.iter().zip(infos).zip(names) {
            given.iter().try_for_each(|given| given.check(name, &info))?;
            held = held.saturating_add(given.as_ref().map_or(info.bytes() as u64, |_| 0));
            crate::host::check_fits(held)?;
            tensors.push(given.is_none().then(|| Tensor::zeros(info)).transpose()?);
        }
        let are_given = Vec::from_iter(destinations.iter().map(Option::is_some));
        let wholes = Vec::from_iter(whole_outputs(destinations, &mut tensors));
        let mut tell =
            |done| options.progress.iter_mut().try_for_each(|it| progress::tell(it, done, count));
        tell(0)?;
        for done in 1..=count {
            let source = |(spec, input): (&'a _, &'a Input<'a>)| {
                let (name, size) = (
                    serigraph_onnx::TensorSpec::name(spec),
                    input.info().bytes() / self.masked.rows,
                );
                Ok(Binned::Input { bins: &bins, name, values: input.values(name)?, size })
            };
            let tables = (0..4).map(|table| Ok(Binned::Table(&bins, table)));
            let sources = self.inputs.iter(model).map(source).chain(tables);
            let sources = sources.collect::<Result<Vec<_>, Error>>()?;
            let inputs = self.packed(&bins, |at, info| Input::from_source(info, &sources[at]))?;
            let run = Run::new(start(&inputs)?, config, executor, spares);
            let outputs = names.iter().zip(&wholes).zip(&run.compiled.output_infos);
            let sinks = outputs.map(|((name, whole), packed)| Unbinned {
                bins: &bins,
                name,
                whole,
                packed,
            });
            let sinks = Vec::from_iter(sinks);
            let own = RunOptions {
                destinations: sinks.iter().map(|sink| Some(Destination::Sink(sink))).collect(),
                cancel: options.cancel.clone(),
                profile: options.profile.as_deref_mut(),
                ..RunOptions::default()
            };
            run.execute(RunInputs { whole: &inputs.values, of_batch: &inputs.values }, own)?;
            // A new tensor has its zeros already.
            let mut given = sinks.iter().zip(&are_given).filter(|it| *it.1);
            executor.within(|| given.try_for_each(|(sink, _)| sink.clear_padding()))?;
            drop((sinks, inputs));
            drop(run);
            tell(done)?;
            if let Some(rows) = windows.next() {
                bins = self.bins(rows)?;
            }
        }
        drop(wholes);
        let named = names.iter().zip(tensors).filter_map(|(name, it)| Some((name.clone(), it?)));
        Ok(Outputs::new(named.collect(), None))
    }
}
