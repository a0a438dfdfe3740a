//! A made-up accelerator, which computes on the host and records how it is driven.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

use serigraph::core::{Capabilities, Target};
use serigraph::cpu::CpuBackend;
use serigraph::device::{
    Backend, BackendError, Context, DeviceError, DeviceInfo, Discovery, Footprint, Granularity,
    LoadedProgram, Lowered, Program, WeightSpec, Worker,
};
use serigraph::graph::{Graph, Primitive, SharedBytes, Weights};
use serigraph::{DeviceType, SessionBuilder};

use crate::support::builder;

/// What its driver takes of each device.
pub(crate) const RESERVED: u64 = 1000;

const CODE: &[u8] = b"machine code";

#[derive(Debug, Default)]
pub(crate) struct Record {
    pub(crate) lowered: usize,
    pub(crate) assembled: usize,
    pub(crate) packed: usize,
    /// Each program that was loaded, with its member and its footprint.
    pub(crate) loaded: Vec<(usize, Arc<Program>, Footprint)>,
    /// Each run's member, its thread, and the host threads that it was given.
    pub(crate) runs: Vec<(usize, ThreadId, usize)>,
    /// The most runs that were in progress at once: on each member, and on all.
    pub(crate) most_at_once: (BTreeMap<usize, usize>, usize),
    running: Vec<usize>,
    /// Runs, by member and turn, that do not go on until all of them have begun.
    pub(crate) meeting: Vec<(usize, usize)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Accelerator {
    pub(crate) appetite: Granularity,
    pub(crate) version: &'static str,
    shared: Arc<(Mutex<Record>, Condvar)>,
}

impl Accelerator {
    pub(crate) fn new(runs_in_flight: usize) -> Self {
        let mut appetite = Granularity::default();
        appetite.runs_in_flight = Some(runs_in_flight);
        Self { appetite, version: "1", shared: Arc::default() }
    }

    pub(crate) fn builder(&self, options: &str) -> SessionBuilder {
        let own = Arc::new(self.clone());
        builder(&format!("deviceType = 'cuda'\n{options}")).discovery(own.clone()).backend(own)
    }

    pub(crate) fn record(&self) -> MutexGuard<'_, Record> {
        self.shared.0.lock().unwrap()
    }
}

impl Discovery for Accelerator {
    fn device_type(&self) -> DeviceType {
        DeviceType::Cuda
    }

    fn discover(&self) -> Result<Vec<DeviceInfo>, DeviceError> {
        let card =
            Target::accelerator(DeviceType::Cuda, "made-up", 4, 32, 1 << 30, Capabilities::empty());
        Ok((0..8).map(|id| DeviceInfo::new(id, card.clone())).collect())
    }
}

impl Backend for Accelerator {
    fn name(&self) -> &str {
        "made-up"
    }

    fn version(&self) -> &str {
        self.version
    }

    fn supports(&self, primitive: Primitive) -> bool {
        CpuBackend::new().supports(primitive)
    }

    fn granularity(&self, _: Context<'_>) -> Granularity {
        self.appetite
    }

    fn lower(&self, graph: &Graph, context: Context<'_>) -> Result<Lowered, BackendError> {
        self.record().lowered += 1;
        CpuBackend::new().lower(graph, context)
    }

    fn footprint(&self, program: &Program, _: Context<'_>) -> Footprint {
        let mut footprint = Footprint::plain(program);
        footprint.reserved = RESERVED;
        footprint
    }

    fn assemble(&self, _: &Program, _: Context<'_>) -> Result<Vec<u8>, BackendError> {
        self.record().assembled += 1;
        Ok(CODE.to_vec())
    }

    fn pack(
        &self,
        spec: &WeightSpec,
        weights: &Weights,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        self.record().packed += 1;
        CpuBackend::new().pack(spec, weights, packed)
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        context: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        let (member, footprint) = (context.member, self.footprint(&program, context));
        assert!(member < context.device.target().device_count());
        assert!(footprint.total() <= context.memory_limit.unwrap());
        assert_eq!(program.code(), CODE);
        self.record().loaded.push((member, program.clone(), footprint));
        let host = CpuBackend::new().load(program, weights, context)?;
        Ok(Box::new(OnMember { device: self.clone(), member, host }))
    }
}

struct OnMember {
    device: Accelerator,
    member: usize,
    host: Box<dyn LoadedProgram>,
}

impl OnMember {
    fn begin(&self, threads: usize) {
        let (member, mut record) = (self.member, self.device.record());
        let turn = record.runs.iter().filter(|run| run.0 == member).count();
        record.runs.push((member, thread::current().id(), threads));
        record.running.push(member);
        let here = record.running.iter().filter(|&&other| other == member).count();
        let most = record.most_at_once.0.entry(member).or_default();
        *most = here.max(*most);
        record.most_at_once.1 = record.running.len().max(record.most_at_once.1);
        if record.meeting.extract_if(.., |run| *run == (member, turn)).count() > 0 {
            let begun = &self.device.shared.1;
            begun.notify_all();
            // The limit only turns a hang into a failure.
            let waited = begun
                .wait_timeout_while(record, Duration::from_secs(60), |r| !r.meeting.is_empty());
            assert!(!waited.unwrap().1.timed_out(), "the runs never overlapped");
        }
    }
}

impl LoadedProgram for OnMember {
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), BackendError> {
        self.begin(worker.threads());
        // As on a real one, the host does not see its steps.
        *worker.clock() = Default::default();
        let outcome = self.host.run(worker, inputs, outputs);
        let running = &mut self.device.record().running;
        running.remove(running.iter().position(|&member| member == self.member).unwrap());
        outcome
    }
}
