//! Embedding, classifying and reranking, with a model whose answers can be worked by hand.

use std::fs;

use serde_json::json;
use serigraph_tasks::{Classifier, Embedder, Loader, Reranker};

use super::models::{Dialect, encoder, folder, logprobs};

#[track_caller]
fn close(actual: &[f32], expected: &[f32]) {
    let is_close = actual.len() == expected.len()
        && actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close, "{actual:?}, not {expected:?}");
}

#[test]
fn each_pooling_gives_its_worked_vector() {
    let model = encoder("last_hidden_state = Identity x");
    let write = |name: &str, value: serde_json::Value| {
        fs::write(model.path().join(name), value.to_string()).unwrap()
    };
    // The vectors of `ca` are [3, 0] and [1, 1], and the tokenizer's own padding does not count.
    let embed = |prompt| {
        Embedder::open(model.path())
            .unwrap()
            .embed(&["ca"], prompt)
            .map(|mut it| it.remove(0).values)
    };
    close(&embed(None).unwrap(), &[4.0, 1.0].map(|it| it / 17f32.sqrt()));
    fs::create_dir(model.path().join("1")).unwrap();
    write(
        "modules.json",
        json!([{"path": "", "type": "a.Transformer"}, {"path": "1", "type": "a.Pooling"}]),
    );
    write(
        "1/config.json",
        json!({"pooling_mode": ["cls", "max", "mean", "weightedmean", "lasttoken"]}),
    );
    close(&embed(None).unwrap(), &[3.0, 0.0, 3.0, 1.0, 2.0, 0.5, 5.0 / 3.0, 2.0 / 3.0, 1.0, 1.0]);
    write("config_sentence_transformers.json", json!({"prompts": {"query": "bb"}}));
    for (includes, expected) in [(true, [4.0, 3.0]), (false, [4.0, 5.0].map(|it| it / 2f32.sqrt()))]
    {
        write(
            "1/config.json",
            json!({"pooling_mode_mean_sqrt_len_tokens": true, "include_prompt": includes}),
        );
        close(&embed(Some("query")).unwrap(), &expected);
    }
    assert!(embed(Some("passage")).unwrap_err().to_string().contains("it has: query"));
}

#[test]
fn a_long_text_is_cut_at_the_graphs_own_limit() {
    let model = encoder("last_hidden_state = Identity x");
    let texts = ["a".repeat(16), "a".repeat(16) + "c", String::new(), "c".repeat(100_000)];
    let answers = Embedder::open(model.path()).unwrap().embed(&texts, None).unwrap();
    assert!(answers.iter().map(|it| (it.tokens, it.is_cut)).eq([
        (16, false),
        (16, true),
        (0, false),
        (16, true)
    ]));
    assert_eq!((&answers[0].values, &answers[2].values), (&answers[1].values, &vec![0.0; 2]));
    assert_eq!(Loader::default().context(5).embedder(model.path()).unwrap().context(), 5);
}

#[test]
fn no_text_depends_on_its_neighbours_even_if_rows_mix() {
    let mut rng = fastrand::Rng::with_seed(0);
    let texts = Vec::from_iter(
        (0..300).map(|_| String::from_iter((0..rng.usize(3..6)).map(|_| rng.char('a'..='z')))),
    );
    for nodes in [
        "last_hidden_state = Identity x",
        "q s z = DynamicQuantizeLinear x\nlast_hidden_state = DequantizeLinear q s z",
    ] {
        let embedder = Embedder::open(encoder(nodes).path()).unwrap();
        for (text, answer) in texts.iter().zip(embedder.embed(&texts, None).unwrap()) {
            close(&answer.values, &embedder.embed(&[text], None).unwrap()[0].values);
        }
    }
}

#[test]
fn a_decoder_embeds_with_an_empty_past() {
    let model = folder(Dialect::Concat);
    assert!(Embedder::open(model.path()).unwrap_err().to_string().contains("gives no vectors"));
    let path = model.path().join("model.onnx");
    let mut bytes = fs::read(&path).unwrap();
    while let Some(at) = bytes.windows(6).position(|name| name == b"logits") {
        bytes[at..at + 6].copy_from_slice(b"states");
    }
    fs::write(path, bytes).unwrap();
    fs::create_dir(model.path().join("1")).unwrap();
    fs::write(model.path().join("modules.json"), r#"[{"path": "1", "type": "Pooling"}]"#).unwrap();
    fs::write(model.path().join("1/config.json"), r#"{"pooling_mode_lasttoken": true}"#).unwrap();
    let own = Embedder::open(model.path()).unwrap().embed(&["abc"], None).unwrap().remove(0).values;
    let relative = |all: &[f32]| Vec::from_iter(all.iter().map(|it| it - all[0]));
    close(&relative(&own), &relative(&logprobs(Dialect::Concat, &[97, 98, 99], &[])));
}

#[test]
fn scores_follow_the_kind_of_problem() {
    let model = encoder("logits = ReduceMax x axes=1, keepdims=0");
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    for (kind, expected) in [
        ("single_label_classification", [sigmoid(2.0), sigmoid(-2.0)]),
        ("multi_label_classification", [sigmoid(3.0), sigmoid(1.0)]),
        ("regression", [3.0, 1.0]),
    ] {
        let config = json!({"problem_type": kind, "id2label": {"1": "long", "0": "late"}});
        fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        let classifier = Classifier::open(model.path()).unwrap();
        assert_eq!(classifier.labels(), ["late", "long"]);
        close(&classifier.classify(&["ca"]).unwrap()[0].values, &expected);
    }
    assert!(Reranker::open(model.path()).unwrap_err().to_string().contains("2 scores"));

    // It counts the tokens of the second text. The longer of the two is cut first.
    let model = encoder(
        "t = Cast token_type_ids to=1\none = Constant value_ints=1,\nlogits = ReduceSum t one",
    );
    let config = json!({"sbert_ce_default_activation_function": "torch.nn.Identity", "max_position_embeddings": 16});
    fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    let answers =
        Reranker::open(model.path()).unwrap().score("abcd", &["abc", &"a".repeat(99)]).unwrap();
    assert!(answers.iter().map(|it| (it.values[0], it.is_cut)).eq([(3.0, false), (12.0, true)]));
}

#[test]
fn a_head_that_ignores_the_mask_still_answers_as_it_does_alone() {
    for head in ["ReduceMean states axis1 keepdims=0", "Gather states minus axis=1"] {
        let (folder, tail) =
            (super::models::embedder(), format!("minus = Constant value_int=-1\nlogits = {head}"));
        std::fs::write(
            folder.path().join("model.onnx"),
            super::models::attending(&tail, &["logits"]),
        )
        .unwrap();
        let classifier = serigraph_tasks::Classifier::open(folder.path()).unwrap();
        assert_eq!(
            classifier.classify(&["abc", "longer"]).unwrap()[0],
            classifier.classify(&["abc"]).unwrap()[0]
        );
    }
}
