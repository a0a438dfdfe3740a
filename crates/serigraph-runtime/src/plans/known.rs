//! Finds the programs that a session has made or stored before.

use std::cell::{Cell, LazyCell, OnceCell};
use std::sync::Arc;

use serigraph_compiler::{Earlier, RunSchedule};
use serigraph_core::DeviceType;
use serigraph_device::Program;
use serigraph_graph::Graph;

use super::{Compiled, PendingPlan};
use crate::config::Config;
use crate::store::Stores;
use crate::store::container::SectionMap;
use crate::store::executable::{Precompiled, key};

/// What a session need not compile again.
pub(super) struct Known<'a> {
    making: &'a PendingPlan<'a, Compiled>,
    config: &'a Config,
    stores: &'a Stores,
    imported: &'a Graph,
    /// Whether it is the start of the model. What follows a size from data cannot have been foreseen.
    is_first: bool,
    /// The name of its entry in the cache, and what that holds. It is looked for when first needed.
    entry: OnceCell<Option<(String, SectionMap)>>,
    /// Whether some program was not in its executable, and whether it was not in the cache either.
    rebuilt: Cell<bool>,
    missed: Cell<bool>,
}

impl Earlier for Known<'_> {
    fn programs(&self, graph: &Graph) -> Vec<&Arc<Program>> {
        let all = self.making.earlier.iter().flat_map(|known| known.schedule.programs());
        all.filter(|known| known.0 == graph).map(|known| known.1).collect()
    }

    fn code(&self, program: &Program) -> Option<Vec<u8>> {
        let Stores { precompiled, cache } = self.stores;
        let key = LazyCell::new(|| key(program));
        if let Some(code) = precompiled.as_ref().and_then(|precompiled| precompiled.code.get(&*key))
        {
            return Some(code.to_vec());
        }
        self.rebuilt.set(precompiled.is_some() || cache.is_some());
        // Where programs have no machine code, an entry would cost a new shape more than compiling it.
        let is_cheap = self.config.device.target().device_type() == DeviceType::Cpu;
        if !self.rebuilt.get() || is_cheap && !self.making.earlier.is_empty() {
            return None;
        }
        let entry = self.entry.get_or_init(|| {
            let name = cache.as_ref()?.programs_entry(self.imported, self.config)?;
            let contents = cache.as_ref()?.programs(&name).unwrap_or_default();
            Some((name, contents))
        });
        let code = entry.as_ref().and_then(|(_, contents)| contents.get(&*key));
        self.missed.update(|missed| missed || code.is_none());
        code.map(|code| code.to_vec())
    }

    fn make_room(&self) -> bool {
        self.making.raise(u64::MAX).is_ok()
    }
}

impl<'a> Known<'a> {
    pub(super) fn new(
        imported: &'a Graph,
        making: &'a PendingPlan<'a, Compiled>,
        config: &'a Config,
        stores: &'a Stores,
        is_first: bool,
    ) -> Self {
        let (entry, rebuilt, missed) = Default::default();
        Self { making, is_first, config, stores, imported, entry, rebuilt, missed }
    }

    /// Why some program of `schedule` is not the executable's.
    pub(super) fn rebuilt(&self, schedule: &RunSchedule) -> Option<String> {
        let precompiled = self.stores.precompiled.as_ref().filter(|_| self.is_first)?;
        let is_shared = |(_, old): (_, &Arc<Program>)| {
            schedule.programs().any(|(_, new)| Arc::ptr_eq(old, new))
        };
        let shared =
            self.making.earlier.iter().filter(|known| known.schedule.programs().any(is_shared));
        let inherited = || shared.clone().find_map(|known| known.plan.rebuilt.clone());
        self.rebuilt.get().then(|| Precompiled::report_rebuild(precompiled)).or_else(inherited)
    }

    /// Stores the programs that the cache lacked, and tells whether it had everything.
    pub(super) fn update_cache(&self, schedule: &RunSchedule, packed_any: bool) -> Option<bool> {
        let cache = self.stores.cache.as_ref()?;
        if let Some(Some((name, _))) = self.entry.get().filter(|_| self.missed.get()) {
            let programs = Vec::from_iter(schedule.programs().map(|(_, program)| &**program));
            cache.store_programs(name, self.imported, &programs);
        }
        let was_asked = self.stores.precompiled.is_none() || self.rebuilt.get() || packed_any;
        was_asked.then_some(!self.missed.get() && !packed_any)
    }
}
