//! Random operators draw afresh, unless a seed makes a sequence of runs repeatable.

use std::collections::HashSet;

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Session, Tensor};

use crate::support::{Spy, scalar, session};

const SEED: &str = "paddleSettings.randomSeed = 7";

fn drawing(nodes: &str) -> Vec<u8> {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "64"]);
    let writer =
        writer.weight("half", &scalar(0.5)).weight("yes", &Tensor::new([], vec![true]).unwrap());
    writer.nodes(nodes).finish(&["y"])
}

fn draw(session: &Session, rows: usize) -> Vec<u8> {
    let outputs = session.run([("x", Tensor::new([rows, 64], vec![0.5f32; rows * 64]).unwrap())]);
    outputs.unwrap().get("y").unwrap().bytes().to_vec()
}

fn sequence(bytes: &[u8], options: &str) -> [Vec<u8>; 3] {
    let session = session(bytes, options);
    [6; 3].map(|rows| draw(&session, rows))
}

#[test]
fn every_operator_draws_afresh_and_repeats_only_under_a_seed() {
    for node in [
        "RandomUniformLike x",
        "RandomNormalLike x",
        "RandomUniform shape=8,8",
        "RandomNormal shape=8,8",
        "Bernoulli x",
        "Multinomial x sample_size=9",
        "Dropout x half yes",
    ] {
        let [free, one, two] =
            ["", "seed=1", "seed=2"].map(|seed| drawing(&format!("y = {node} {seed}")));
        let other_seed = "paddleSettings.randomSeed = 8";
        let all =
            [(&free, ""), (&free, ""), (&free, SEED), (&free, other_seed), (&one, ""), (&two, "")];
        let all = all.map(|(bytes, options)| sequence(bytes, options));
        assert_eq!(HashSet::<_>::from_iter(all.as_flattened()).len(), 18, "{node}");
        assert_eq!(sequence(&free, SEED), all[2], "{node}");
        assert_eq!(sequence(&one, other_seed), all[4], "{node}");
    }
}

#[test]
fn splitting_changes_no_draw_and_a_run_compiles_nothing_again() {
    let bytes = drawing("a = RandomNormal shape=64,\nb = RandomUniformLike x\ny = Add a b");
    let whole = sequence(&bytes, SEED);
    for split in
        ["microBatchSize = 4", "deviceCount = 3", "deviceType = 'ipu-model'\nmicroBatchSize = 1"]
    {
        assert_eq!(sequence(&bytes, &format!("{SEED}\n{split}")), whole, "{split}");
    }
    assert_eq!(draw(&session(&bytes, &format!("{SEED}\nbatchesPerStep = 3")), 18), whole.concat());

    let (session, spy) = Spy::on(&bytes, SEED);
    session.prepare([("x", Tensor::new([6, 64], vec![0.0f32; 384]).unwrap())]).unwrap();
    assert_eq!([6; 3].map(|rows| draw(&session, rows)), whole);
    assert_eq!(spy.programs(), 1);
}

#[test]
fn independent_rows_have_draws_of_their_own() {
    let bytes = drawing("a = ReduceMax x\nb = RandomUniformLike x\ny = Add a b");
    assert_eq!(
        sequence(&bytes, &format!("{SEED}\nindependentRows = true")),
        sequence(&bytes, SEED)
    );
}

#[test]
fn a_draw_that_decides_a_shape_is_fresh_too() {
    let bytes = drawing(
        "n = RandomUniform shape=1, low=1.0 high=99.0\ns = Cast n to=7\ny = ConstantOfShape s",
    );
    let sizes = sequence(&bytes, SEED).map(|bytes| bytes.len());
    assert!(HashSet::from(sizes).len() > 1, "{sizes:?}");
}

#[test]
fn the_random_state_can_be_read_and_written_where_the_option_allows() {
    let bytes = drawing("y = RandomUniformLike x");
    let [first, second] = [(); 2].map(|()| session(&bytes, "enableLoadAndOffloadRNGState = true"));
    draw(&first, 1);
    let state = first.random_state().unwrap();
    second.set_random_state(state).unwrap();
    assert_eq!((state.batches, draw(&second, 2)), (1, draw(&first, 2)));

    let closed = session(&bytes, "");
    assert!(matches!(closed.random_state(), Err(Error::RandomStateClosed)));
    assert!(matches!(closed.set_random_state(state), Err(Error::RandomStateClosed)));
}
