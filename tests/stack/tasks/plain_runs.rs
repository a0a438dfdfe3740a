//! A caller's own loop, which hands each run the past that the one before gave.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serigraph::{Model, Session, Tensor};

use super::models::{Dialect, VOCABULARY, decoder, logprobs};

#[test]
fn a_loop_over_the_past_compiles_nothing_for_each_token() {
    for dialect in [Dialect::Grouped, Dialect::Concat, Dialect::Standard] {
        let compiled = Arc::new(AtomicUsize::new(0));
        let count = compiled.clone();
        let builder = Session::builder().compile_progress(move |done, _| {
            count.fetch_add(usize::from(done == 0), Ordering::SeqCst);
        });
        let session = builder.build(Model::from_bytes(decoder(dialect)).unwrap()).unwrap();
        let (tokens, mut len) = (Vec::from_iter((0..40).map(|at| at * 7 % 256)), 0);
        let mut past = [(); 2].map(|()| Tensor::new([1, 2, 0, 16], Vec::<f32>::new()).unwrap());
        for new in [6, 1, 1, 3].into_iter().chain([1; 29]) {
            let row = |values: Vec<i64>| Tensor::new([1, values.len()], values).unwrap();
            let [key, value] = past;
            let inputs = [
                (
                    "input_ids",
                    row(tokens[len..len + new].iter().map(|&it| i64::from(it)).collect()),
                ),
                ("attention_mask", row(vec![1; len + new])),
                ("position_ids", row((len as i64..).take(new).collect())),
                ("past_key_values.0.key", key),
                ("past_key_values.0.value", value),
            ];
            let is_read =
                |name: &str| session.inputs().iter().any(|spec| spec.name().as_str() == name);
            let outputs =
                session.run(inputs.into_iter().filter(|(name, _)| is_read(name))).unwrap();
            let [logits, key, value] =
                <[_; 3]>::try_from(Vec::from_iter(outputs.into_iter().map(|it| it.1))).unwrap();
            (len, past) = (len + new, [key, value]);
            assert_eq!(
                (logits.shape(), past[0].shape()),
                (&[1, new, VOCABULARY][..], &[1, 2, len, 16][..])
            );
            let last = Vec::from_iter(
                logits.scalars().skip((new - 1) * VOCABULARY).map(|it| it.to_f64() as f32),
            );
            let expected = logprobs(dialect, &tokens[..len], &[]);
            let error = |(a, b): (&f32, &f32)| ((a - last[0]) - (b - expected[0])).abs();
            assert!(
                last.iter().zip(&expected).map(error).all(|it| it < 1e-4),
                "{dialect:?} at {len}"
            );
        }
        assert!((1..=4).contains(&compiled.load(Ordering::SeqCst)), "{dialect:?}: {compiled:?}");
    }
}
