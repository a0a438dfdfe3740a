//! Many callers, and several sessions, on one executor. No test here looks at a clock: each waits
//! for an event that would never come if the executor were unfair.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use serigraph::onnx::writer::ModelWriter;
use serigraph::{
    CompileError, DType, Error, ErrorKind, Executor, Input, Loss, Optimizer, Session, Shortfall,
    Source, Tensor, TensorInfo, Trainer,
};

use crate::support::{Spy, builder, floats, model, run_checked, session};

const MIB: u64 = 1 << 20;

/// Far longer than anything here takes. It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// `layers` products with weights of 256 KiB, on `x: [rows, tokens, 256]`.
fn chain(layers: usize) -> Vec<u8> {
    let mut writer = ModelWriter::new(18).input("h0", DType::F32, &["rows", "tokens", "256"]);
    for n in 0..layers {
        let weight = (0..1 << 16).map(|i| ((i * 7 + n) % 13) as f32 / 800.0 - 0.0075).collect();
        let nodes = format!("p{n} = MatMul h{n} w{n}\nh{} = Tanh p{n}", n + 1);
        writer = writer
            .weight(&format!("w{n}"), &Tensor::new([256, 256], weight).unwrap())
            .nodes(&nodes);
    }
    writer.finish(&[&format!("h{layers}")])
}

fn input(rows: usize, tokens: usize) -> [(&'static str, Tensor); 1] {
    [("h0", floats(&[rows, tokens, 256]))]
}

/// Zeros, which note the threads that read them.
#[derive(Default)]
struct Readers(Mutex<HashSet<thread::ThreadId>>);

impl Source for Readers {
    fn read_at(&self, _: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(thread::current().id());
        bytes.fill(0);
        Ok(())
    }
}

#[test]
fn all_callers_of_all_sessions_share_one_pool() {
    let (executor, readers) = (Executor::new(4, None), Readers::default());
    let build =
        || builder("microBatchSize = 1").executor(&executor).build(model(&chain(1))).unwrap();
    let (sessions, info) = ([build(), build()], floats(&[8, 4, 256]).info().clone());
    let call = |session: &Session| {
        for _ in 0..20 {
            session.run([("h0", Input::from_source(info.clone(), &readers))]).unwrap();
        }
    };
    thread::scope(|scope| {
        sessions.iter().cycle().take(6).for_each(|it| _ = scope.spawn(|| call(it)))
    });
    assert!(readers.0.lock().unwrap().len() <= 6 + 3);
    assert_eq!(sessions[0].prepare([("h0", info)]).unwrap().workers, 4);
}

#[test]
fn nobody_waits_for_anothers_compilation_while_there_is_room() {
    for options in ["", "memory = '64MiB'"] {
        let ((stalled, has_stalled), (go_on, resume)) = (channel(), channel());
        let stall = Mutex::new(Some((stalled, resume)));
        // It stops in its first lowering of rows of 7 tokens, until it is told to go on.
        let backend = Spy::before_lowering(move |graph| {
            let stall = stall.lock().unwrap().take_if(|_| graph.shape(graph.inputs()[0].1)[1] == 7);
            if let Some((stalled, resume)) = stall {
                stalled.send(()).unwrap();
                resume.recv_timeout(PATIENCE).expect("the other callers waited for this one");
            }
        });
        let (bytes, builder) = (chain(2), builder(options).backend(Arc::new(backend)));
        let session = builder.build(model(&bytes)).unwrap();
        session.run(input(1, 2)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| run_checked(&session, &bytes, &input(1, 7)));
            has_stalled.recv().unwrap();
            run_checked(&session, &bytes, &input(1, 2));
            run_checked(&session, &bytes, &input(1, 3));
            go_on.send(()).unwrap();
        });
    }
}

fn shortfall(error: Error) -> Shortfall {
    assert_eq!(error.kind(), ErrorKind::Memory);
    let Error::Compile(CompileError::DeviceMemory(short)) = error else { panic!("{error}") };
    short
}

#[test]
fn a_large_run_that_fills_the_budget_makes_way_for_a_small_one() {
    let (bytes, zeros) = (chain(4), Readers::default());
    let countless = || {
        let info = serigraph::TensorInfo::new(DType::F32, [1 << 24, 256, 256]).unwrap();
        [("h0", Input::from_source(info, &zeros))]
    };
    let least = shortfall(session(&bytes, "memory = 1").prepare(countless()).unwrap_err()).needed;
    let session = session(&bytes, &format!("memory = {least}"));
    let (cancel, (started, has_started)) = (Arc::new(AtomicBool::new(false)), channel());
    thread::scope(|scope| {
        let large = scope.spawn(|| {
            let request = session.request(countless()).output_sink("h4", &Nowhere);
            request.cancel_on(cancel.clone()).progress(move |_, _| _ = started.send(())).run()
        });
        has_started.recv().unwrap();
        run_checked(&session, &bytes, &input(1, 2));
        // It goes on afterwards.
        has_started.try_iter().count();
        has_started.recv().unwrap();
        cancel.store(true, SeqCst);
        assert_eq!(large.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

struct Nowhere;

impl serigraph::Sink for Nowhere {
    fn write_at(&self, _: u64, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_plan_shrinks_when_other_sessions_join_its_budget() {
    let (bytes, executor) = (chain(24), Executor::new(2, Some(15 * MIB)));
    let join = || builder("").executor(&executor).build(model(&bytes)).unwrap();
    let first = join();
    let alone = run_checked(&first, &bytes, &input(2, 4));
    // A model that is held in memory counts whole.
    let second = builder("").executor(&executor).build(model(&chain(8))).unwrap();
    run_checked(&second, &chain(8), &input(2, 4));
    let beside = run_checked(&first, &bytes, &input(2, 4));
    assert!(beside.resident_weight_bytes < alone.resident_weight_bytes, "{alone}\n{beside}");
    assert!(beside.peak_bytes <= 15 * MIB);
    assert!(shortfall(join().run(input(2, 4)).unwrap_err()).needed > 15 * MIB);

    let own = builder("memory = '1GiB'").executor(&executor).build(model(&bytes)).unwrap_err();
    assert_eq!(own.kind(), ErrorKind::Options);
}

#[test]
fn a_trainer_and_a_session_share_an_executor() {
    let (bytes, executor) = (chain(2), Executor::new(2, Some(32 * MIB)));
    let trainer = || Trainer::builder(Loss::MeanSquaredError, Optimizer::sgd(0.1));
    let losses = |mut trainer: Trainer| {
        let [(name, x)] = input(4, 3);
        [(); 3].map(|()| trainer.step([(name, &x)], Some(x.view())).unwrap().loss())
    };
    let expected = losses(trainer().build(model(&bytes)).unwrap());
    let session = builder("").executor(&executor).build(model(&bytes)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            (1..6).for_each(|tokens| drop(run_checked(&session, &bytes, &input(2, tokens))))
        });
        let shared = losses(trainer().executor(&executor).build(model(&bytes)).unwrap());
        assert!(shared.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6 * b), "{shared:?}");
    });
}

#[test]
fn a_refusal_names_a_budget_whose_plan_does_not_crawl() {
    // The least budget has one thread, which loads the weights for each row.
    let (bytes, batch) =
        (chain(8), || [("h0", TensorInfo::new(DType::F32, [64, 512, 256]).unwrap())]);
    let short =
        shortfall(session(&bytes, "memory = 1\nthreads = 32").prepare(batch()).unwrap_err());
    let half = short.half_speed.unwrap();
    assert!(
        half > short.needed && short.to_string().contains(&format!("give {half} bytes")),
        "{short}"
    );
    let plan =
        |memory| session(&bytes, &format!("memory = {memory}\nthreads = 32")).prepare(batch());
    let [least, half] = [short.needed, half].map(|memory| plan(memory).unwrap());
    assert!(
        half.streamed_bytes < least.streamed_bytes && half.spilled_bytes == 0,
        "{least}\n{half}"
    );
}

#[test]
fn a_callback_that_would_wait_for_its_own_run_is_refused() {
    let (session, mut kinds) = (session(&chain(1), "memory = '64MiB'"), Vec::new());
    let again = |_, _| kinds.push(session.run(input(1, 1)).map(drop).map_err(|it| it.kind()));
    session.request(input(1, 1)).progress(again).run().unwrap();
    assert_eq!(kinds, [Err(ErrorKind::Input); 2]);
}

#[test]
fn a_callback_that_would_wait_for_its_own_compilation_is_refused() {
    let (executor, (told, kinds)) = (Executor::new(2, Some(64 * MIB)), channel());
    let join = || builder("").executor(&executor);
    let other = join().build(model(&chain(1))).unwrap();
    let run = move |_, _| _ = told.send(other.run(input(1, 1)).map(drop).map_err(|it| it.kind()));
    join().compile_progress(run).build(model(&chain(1))).unwrap().run(input(1, 1)).unwrap();
    assert_eq!(HashSet::from_iter(kinds.try_iter()), HashSet::from([Err(ErrorKind::Input)]));
}

#[test]
fn callers_of_ever_new_shapes_all_get_through_a_tight_shared_budget() {
    let (bytes, executor) = (chain(4), Executor::new(2, Some(10 * MIB)));
    let sessions = [(); 2].map(|()| builder("").executor(&executor).build(model(&bytes)).unwrap());
    thread::scope(|scope| {
        for (caller, session) in sessions.iter().cycle().take(6).enumerate() {
            let bytes = &bytes;
            let call = move |n| drop(run_checked(session, bytes, &input(1 + caller, n)));
            scope.spawn(move || (1..6).for_each(call));
        }
    });
}
