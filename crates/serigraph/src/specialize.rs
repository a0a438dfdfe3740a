//! Compiles a model for each set of input shapes, and remembers the recent ones.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use serigraph_core::{Tensor, TensorId, TensorInfo, TensorView};
use serigraph_device::threads::lock;
use serigraph_onnx::{Given, Model, TensorSpec};

use crate::builder::Setup;
use crate::executable::Export;
use crate::input::Inputs;
use crate::loaded::{Loaded, output_infos};
use crate::packed::PackedWeights;
use crate::replaced::Replaced;
use crate::request::Cancel;
use crate::{Error, Input};

/// The model as it runs inputs of given shapes.
pub(crate) struct Specialization {
    input_infos: Vec<TensorInfo>,
    /// See [`Inputs::further`].
    further: Vec<TensorSpec>,
    /// The inputs whose values decided a shape, by position.
    input_values: Vec<(usize, Tensor)>,
    /// The weights whose values did.
    shape_weights: Vec<TensorId>,
    pub(crate) loaded: Loaded,
}

impl Specialization {
    /// The model is imported for the whole batch, whatever was compiled before, and a program is
    /// reused only for a graph that equals its own. So no dependence on the row count, however it
    /// arises, can give a stale program.
    fn new(
        model: &Model,
        setup: &Setup,
        inputs: &Inputs<'_>,
        earlier: &[Arc<Self>],
        packed: &mut PackedWeights,
    ) -> Result<Self, Error> {
        let imported = crate::independent::import(model, setup, inputs)?;
        packed.check_shapes(&imported.shape_weights, model.weights())?;
        let earlier: Vec<_> = earlier.iter().map(|known| &known.loaded).collect();
        let loaded = Loaded::new(&imported.graph, model.weights(), setup, &earlier, packed)
            .map_err(|error| error.in_terms_of(model))?;
        let mut input_values = Vec::new();
        for position in imported.shape_inputs {
            if let Given::Values(view) = inputs.values[position].given() {
                input_values.push((position, view.to_tensor()?));
            }
        }
        let input_infos = inputs.values.iter().map(|input| input.info().clone()).collect();
        Ok(Self {
            input_infos,
            further: inputs.further.clone(),
            input_values,
            shape_weights: imported.shape_weights,
            loaded,
        })
    }

    /// The same, on the weights that `packed` gives now.
    fn reload(
        &self,
        model: &Model,
        setup: &Setup,
        earlier: &[Arc<Self>],
        packed: &mut PackedWeights,
    ) -> Result<Self, Error> {
        packed.check_shapes(&self.shape_weights, model.weights())?;
        let earlier: Vec<_> = earlier.iter().map(|known| &known.loaded).collect();
        Ok(Self {
            input_infos: self.input_infos.clone(),
            further: self.further.clone(),
            input_values: self.input_values.clone(),
            shape_weights: self.shape_weights.clone(),
            loaded: self.loaded.reload(model.weights(), setup, &earlier, packed)?,
        })
    }

    /// Whether the values of the input at `position` decided a shape.
    pub(crate) fn is_shaped_by(&self, position: usize) -> bool {
        self.input_values.iter().any(|(known, _)| *known == position)
    }

    fn serves(&self, inputs: &Inputs<'_>) -> bool {
        let same = |(position, tensor): &(usize, Tensor)| matches!(inputs.values[*position].given(), Given::Values(view) if view.bytes() == tensor.bytes());
        inputs.further == self.further
            && inputs.values.iter().map(Input::info).eq(&self.input_infos)
            && self.input_values.iter().all(same)
    }
}

#[derive(Default)]
pub(crate) struct Specializations {
    /// The most recently used comes first.
    recent: Mutex<VecDeque<Arc<Specialization>>>,
    /// Held while compiling, which delays a caller whose shapes are known only under a budget.
    packed: Mutex<PackedWeights>,
}

impl Specializations {
    pub(crate) fn get(
        &self,
        model: &Model,
        setup: &Setup,
        inputs: &Inputs<'_>,
        cancel: &Cancel,
    ) -> Result<Arc<Specialization>, Error> {
        if let Some(known) = self.find(inputs) {
            return Ok(known);
        }
        let mut packed = cancel.lock(&self.packed)?;
        if let Some(known) = self.find(inputs) {
            return Ok(known);
        }
        let _alone = setup.budget.is_tight().then(|| setup.turns.alone(cancel)).transpose()?;
        let packed = &mut *packed;
        let mut compile = || Specialization::new(model, setup, inputs, &self.all(), packed);
        // An executable may never need its cache, and a tight budget has no room for both at once.
        let cache =
            setup.cache.as_ref().filter(|_| setup.stock.is_none() && !setup.budget.is_tight());
        let compile = move || match cache {
            Some(cache) => cache.hashing_beside(compile),
            None => compile(),
        };
        let new =
            Arc::new(model.reading(|| setup.budget.compile(|| setup.progress.during(compile)))?);
        let mut recent = lock(&self.recent);
        recent.push_front(new.clone());
        if recent.len() > setup.budget.remembered() {
            let forgotten = recent.pop_back();
            drop((recent, forgotten));
            let all = self.all();
            let programs = all.iter().flat_map(|known| known.loaded.programs());
            packed.retain(programs.flat_map(|(_, program)| program.weights()));
        }
        Ok(new)
    }

    /// Gives weights new `values` in all that is remembered, or else changes nothing.
    pub(crate) fn replace(
        &self,
        model: &Model,
        setup: &Setup,
        values: &[(TensorId, TensorView<'_>)],
    ) -> Result<(), Error> {
        let mut packed = lock(&self.packed);
        let alone = || setup.turns.alone(&Cancel::default());
        let _alone = setup.budget.is_tight().then(alone).transpose()?;
        let packed = &mut *packed;
        setup.budget.compile(|| {
            let (mut next, mut all) =
                (packed.with(Replaced::new(values, model.weights(), setup)?), Vec::new());
            for known in self.all() {
                all.push(Arc::new(model.reading(|| known.reload(model, setup, &all, &mut next))?));
            }
            let _old = std::mem::replace(&mut *lock(&self.recent), all.into());
            *packed = next;
            Ok(())
        })
    }

    /// Compiles for `inputs`, unless the options forbid it, and hands all that is remembered to
    /// `write`.
    pub(crate) fn export(
        &self,
        model: &Model,
        setup: &Setup,
        inputs: &Inputs<'_>,
        write: impl FnOnce(&Export<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let output_infos = match setup.options.compile_engine() {
            true => self.get(model, setup, inputs, &Cancel::default())?.loaded.output_infos.clone(),
            false => output_infos(&model.import_further(&inputs.given(), &inputs.further)?.graph),
        };
        let (packed, all) = (lock(&self.packed), self.all());
        if packed.has_replaced() {
            return Err(Error::ExportReplaced);
        }
        let programs = all.iter().flat_map(|known| known.loaded.programs());
        let programs: Vec<_> = programs.map(|(_, program)| &**program).collect();
        let mut seen = HashSet::new();
        let specs =
            programs.iter().flat_map(|program| program.weights()).filter(|&spec| seen.insert(spec));
        let weights = specs.filter_map(|spec| Some((spec, packed.packed(spec)?))).collect();
        drop(packed);
        let random = model.random_inputs();
        let inputs = inputs.iter(model).filter(|(spec, _)| !random.contains(spec));
        let inputs = inputs.map(|(spec, input)| (spec.name(), input.info())).collect();
        let outputs = model.outputs().iter().zip(&output_infos).collect();
        model.reading(|| write(&Export { model, setup, inputs, outputs, programs, weights }))
    }

    fn find(&self, inputs: &Inputs<'_>) -> Option<Arc<Specialization>> {
        let mut recent = lock(&self.recent);
        let position = recent.iter().position(|known| known.serves(inputs))?;
        let found = recent.remove(position)?;
        recent.push_front(found.clone());
        Some(found)
    }

    fn all(&self) -> Vec<Arc<Specialization>> {
        lock(&self.recent).iter().cloned().collect()
    }
}
