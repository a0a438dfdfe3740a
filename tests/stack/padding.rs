//! Padding that `paddingMask` declares is skipped, and changes nothing else.

use serigraph::{Error, Tensor};

use crate::support::{Spy, ints, named, session};
use crate::tasks::models::attending;
use crate::training::{assert_close, numbers};

pub(crate) const MASK: &str = "paddingMask = 'attention_mask'";

/// Each token's states, and a row's sum of them.
pub(crate) const POOLED: &str = "weights = Cast attention_mask to=1
    weights_3 = Unsqueeze weights last
    weighted = Mul states weights_3
    pooled = ReduceSum weighted axis1 keepdims=0";

/// Rows of any length from 1, with their padding on the right, on the left or in the middle.
pub(crate) fn padded(seed: u64, [rows, len]: [usize; 2]) -> [(&'static str, Tensor); 2] {
    let mut rng = fastrand::Rng::with_seed(seed);
    let ids = Vec::from_iter((0..rows * len).map(|_| rng.i64(0..256)));
    let row = |_| {
        let (own, turn) = (rng.usize(1..=len), [0, 1, rng.usize(..len)][seed as usize % 3]);
        let mut mask = Vec::from_iter((0..len).map(|at| i64::from(at < own)));
        mask.rotate_left(if turn == 1 { own } else { turn });
        mask
    };
    let mask = Vec::from_iter((0..rows).flat_map(row));
    [("input_ids", ints(&[rows, len], &ids)), ("attention_mask", ints(&[rows, len], &mask))]
}

#[test]
fn tokens_get_their_padded_answers_and_padding_gets_zeros() {
    let model = attending(POOLED, &["states", "pooled"]);
    let plain = session(&model, "");
    for options in ["", "threads = 3", "memory = '6MiB'", "microBatchSize = 1"] {
        let own = session(&model, &format!("{MASK}\n{options}"));
        for (seed, sizes) in (0..).zip([[5, 9], [40, 30], [3, 200], [150, 3], [1, 7], [2, 2]]) {
            let inputs = padded(seed, sizes);
            let [ours, theirs] = [&own, &plain].map(|it| it.run(named(&inputs)).unwrap());
            let (mask, mut states) =
                (numbers(&inputs[1].1), numbers(theirs.get("states").unwrap()));
            states.iter_mut().enumerate().for_each(|(at, it)| *it *= mask[at / 32]);
            let what = format!("{options}, {sizes:?}");
            assert_close(&numbers(ours.get("states").unwrap()), &states, &what);
            let [ours, theirs] = [ours, theirs].map(|it| numbers(it.get("pooled").unwrap()));
            assert_close(&ours, &theirs, &what);
        }
    }
}

#[test]
fn no_product_is_made_for_padding() {
    let (model, mut inputs) = (attending("", &["states"]), padded(0, [32, 200]));
    inputs[1].1 = ints(&[32, 200], &Vec::from_iter((0..6400).map(|at| i64::from(at % 200 < 4))));
    let (session, spy) = Spy::on(&model, MASK);
    session.run(named(&inputs)).unwrap();
    for graph in spy.lowered.lock().unwrap().iter() {
        let product = graph.nodes().iter().rfind(|node| &*node.origin().name == "q").unwrap();
        let info = graph.info(product.result());
        assert!(info.elements() <= 128 * 32, "{info}");
    }
}

#[test]
fn a_row_of_padding_alone_is_zeros_and_spoils_no_other() {
    let (model, mut inputs) = (attending("", &["states"]), padded(0, [3, 2]));
    inputs[1].1 = ints(&[3, 2], &[1, 1, 0, 0, 1, 1]);
    let [ours, mut theirs] = [MASK, ""].map(|options| {
        numbers(session(&model, options).run(named(&inputs)).unwrap().get("states").unwrap())
    });
    theirs[64..128].fill(0.0);
    assert_close(&ours, &theirs, "the rows");
}

#[test]
fn a_model_that_mixes_its_rows_is_refused_and_so_is_an_unknown_mask() {
    let refusal = |tail: &str, options: &str| {
        let session = session(&attending(tail, &["result"]), options);
        session.run(named(&padded(0, [4, 6]))).map(drop).unwrap_err()
    };
    assert!(matches!(refusal("result = Softmax states axis=0", MASK), Error::Padding(_)));
    let error = refusal("result = Identity states", "paddingMask = 'mask'").to_string();
    assert!(error.contains("`mask`"), "{error}");
}

#[test]
fn what_the_mask_puts_at_the_padding_still_reaches_a_maximum_and_a_softmax() {
    let by_mask = "own = Unsqueeze flags last\nkept = Where own states hidden\n";
    let by_sum =
        "own = Unsqueeze flags last\nbias = Where own nothing hidden\nkept = Add states bias\n";
    let attended = "shares = Softmax kept axis=1\nparts = Mul shares states\nresult = ReduceSum parts axis1 keepdims=0";
    for hide in [by_mask, by_sum] {
        for head in ["result = ReduceMax kept axis1 keepdims=0", attended] {
            let (model, inputs) =
                (attending(&[hide, head].concat(), &["result"]), padded(0, [9, 12]));
            let [ours, theirs] = [MASK, ""].map(|options| {
                numbers(
                    session(&model, options).run(named(&inputs)).unwrap().get("result").unwrap(),
                )
            });
            assert_close(&ours, &theirs, head);
        }
    }
}
