//! From a table of text to a folder that the other tasks open.

use std::fs;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::json;
use serigraph_tasks::{
    Classifier, Columns, Evaluation, Generator, Goal, HeldOut, Loader, Progress, TaskError, Tuned,
    Tuning,
};
use tempfile::TempDir;

use super::models::{self, Dialect, logprobs};

/// A folder with a table.
struct Work(TempDir, PathBuf);

impl Work {
    fn new(name: &str, rows: impl IntoIterator<Item = String>) -> Self {
        let folder = TempDir::new().unwrap();
        let table = folder.path().join(name);
        fs::write(&table, Vec::from_iter(rows).join("\n")).unwrap();
        Self(folder, table)
    }

    fn out(&self) -> PathBuf {
        self.0.path().join("out")
    }

    fn tune(&self, model: &TempDir, change: impl Fn(&mut Tuning)) -> Result<Tuned, TaskError> {
        let mut tuning = Tuning::default();
        change(&mut tuning);
        Loader::default().tune(model, &self.1, self.out(), &tuning, |_| ControlFlow::Continue(()))
    }

    fn evaluate(&self, model: impl AsRef<Path>) -> Evaluation {
        Loader::default().evaluate(model, &self.1, &Columns::default()).unwrap()
    }
}

fn briskly(tuning: &mut Tuning) {
    (tuning.learning_rate, tuning.epochs) = (Some(0.02), Some(10));
}

/// Texts of many lengths, each of the letters of one of three kinds, under a `header`.
fn table(header: &str, row: impl Fn(usize, &str) -> String) -> Work {
    let mut rng = fastrand::Rng::with_seed(0);
    let rows = (0..60).map(|at| {
        let first = ['a', 'k', 'u'][at / 20];
        let text =
            String::from_iter((0..rng.usize(2..20)).map(|_| char::from(first as u8 + rng.u8(..3))));
        row(at / 20, &text)
    });
    Work::new("data.csv", [header.into()].into_iter().chain(rows))
}

#[test]
fn a_sorted_table_of_named_classes_gives_a_classifier() {
    let work =
        table("text,label", |kind, text| format!("{text},{}", ["red", "green", "blue"][kind]));
    let tuned = work.tune(&models::embedder(), briskly).unwrap();
    assert_eq!(tuned.held_out.unwrap().accuracy, Some(1.0));
    let classifier = Classifier::open(work.out()).unwrap();
    assert_eq!(classifier.labels(), ["blue", "green", "red"]);
    let answers = classifier.classify(&["uvw", "klm", "abc"]).unwrap();
    assert_eq!(Vec::from_iter(answers.iter().map(|it| it.best())), [0, 1, 2]);

    let rows = ["text,label", "abc,red", "abc,blue", "uvw,blue", "klm,green"];
    let own = Work::new("test.csv", rows.map(String::from)).evaluate(work.out());
    assert_eq!((own.rows, own.accuracy), (4, Some(0.75)));
    let scores = own.classes.iter().map(|it| [it.precision, it.recall, it.f1]);
    assert_eq!(Vec::from_iter(scores), [[1.0, 0.5, 2.0 / 3.0], [1.0; 3], [0.5, 1.0, 2.0 / 3.0]]);
}

#[test]
fn several_labels_numbers_and_pairs_are_learnt() {
    let model = models::embedder();
    let work = table("text,label", |kind, text| format!("{text},{}", ["x", "x;y", "y"][kind]));
    assert!(work.tune(&model, |_| {}).unwrap_err().to_string().contains("--task"));
    let several = |it: &mut Tuning| (it.goal, _) = (Some(Goal::MultiLabel), briskly(it));
    work.tune(&model, several).unwrap();
    let answer = Classifier::open(work.out()).unwrap().classify(&["klm"]).unwrap().remove(0);
    assert!(answer.values.iter().all(|&it| it > 0.5), "{answer:?}");

    let work = table("text,label", |kind, text| format!("{text},{}.5", 1000 + 100 * kind));
    work.tune(&model, briskly).unwrap();
    let own = work.evaluate(work.out());
    assert!(own.goal == Goal::Regress && own.loss.sqrt() < 25.0, "{own:?}");

    let work = table("text,text_pair,label", |kind, text| format!("same,{text},{kind}"));
    work.tune(&model, briskly).unwrap();
    assert!(work.evaluate(work.out()).accuracy > Some(0.9));
}

#[test]
fn an_embedder_brings_its_pairs_together() {
    let pair = |at: u8| {
        format!("{},{}", char::from(b'a' + at), char::from(b'Z' - at).to_string().repeat(3))
    };
    let work =
        Work::new("pairs.csv", ["anchor,positive".into()].into_iter().chain((0..12).map(pair)));
    let model = models::embedder();
    work.tune(&model, |it| (it.learning_rate, it.epochs) = (Some(0.02), Some(30))).unwrap();
    assert!(work.evaluate(&model).accuracy < Some(0.5));
    assert_eq!(work.evaluate(work.out()).accuracy, Some(1.0));
}

#[test]
fn a_decoder_with_a_cache_is_scored_on_its_answers_alone_and_learns_them() {
    let turn = |role, content| json!({"role": role, "content": content});
    let chat = json!({"messages": [turn("user", "hi"), turn("assistant", "yes"), turn("user", "a"), turn("assistant", "no")]});
    let work = Work::new("chats.jsonl", [chat.to_string()]);
    let template = "{% for m in messages %}{{ m.content }}{{ '.' if m.role == 'assistant' else '?' }}{% endfor %}";
    let tokens = b"hi?yes.a?no.".map(u32::from);
    for dialect in [Dialect::Grouped, Dialect::Concat, Dialect::Standard] {
        let model = models::folder(dialect);
        fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        let own =
            |at: usize| -f64::from(logprobs(dialect, &tokens[..at], &[])[tokens[at] as usize]);
        let expected = [3, 4, 5, 6, 9, 10, 11].map(own).iter().sum::<f64>() / 7.0;
        let before = work.evaluate(&model);
        assert!((before.loss - expected).abs() < 1e-4, "{dialect:?}: {before:?}, {expected}");
        assert_eq!(before.perplexity, Some(before.loss.exp()));

        let adapting = |it: &mut Tuning| {
            (it.lora, it.learning_rate, it.epochs) = (NonZeroUsize::new(4), Some(0.02), Some(60));
            it.held_out = Some(HeldOut::Table(work.1.clone()));
        };
        let trained = work.tune(&model, adapting).unwrap().held_out.unwrap().loss;
        // The merged model has the adapted one's loss, and no adapters.
        assert!(
            (work.evaluate(work.out()).loss - trained).abs() < 1e-3 && trained < 0.1,
            "{trained}"
        );
        let sizes =
            [model.path(), &work.out()].map(|it| it.join("model.onnx").metadata().unwrap().len());
        assert!(
            sizes[0] == sizes[1] && work.out().join("adapter/adapter_model.safetensors").exists()
        );
        let mut generator = Generator::open(work.out()).unwrap();
        let mut settings = generator.settings().clone();
        settings.max_tokens = Some(4);
        assert_eq!(generator.generate("hi", &settings, |_| {}).unwrap().text, "yes.");
    }
}

#[test]
fn the_best_epoch_is_saved_and_patience_ends_the_run() {
    // The held-out rows say the opposite, so each epoch does worse on them.
    let work = table("text,label", |kind, text| format!("{text},{}", kind.min(1)));
    let (other, model) = (
        table("text,label", |kind, text| format!("{text},{}", 1 - kind.min(1))),
        models::embedder(),
    );
    let run = |keep_last, patience| {
        let own = work.tune(&model, |it| {
            (it.learning_rate, it.epochs) = (Some(0.005), Some(5));
            (it.keep_last, it.patience) = (keep_last, NonZeroUsize::new(patience));
            it.held_out = Some(HeldOut::Table(other.1.clone()));
        });
        let own = own.unwrap();
        assert!((other.evaluate(work.out()).loss - own.held_out.unwrap().loss).abs() < 1e-4);
        (own.epochs, own.saved_epoch)
    };
    assert_eq!([run(false, 0), run(true, 0), run(false, 2)], [(5, 1), (5, 5), (3, 1)]);
}

#[test]
fn a_run_that_is_broken_off_ends_with_the_same_bits() {
    let (work, model) =
        (table("text,label", |kind, text| format!("{text},{kind}")), models::embedder());
    for lora in [None, NonZeroUsize::new(2)] {
        work.tune(&model, |it| it.lora = lora).unwrap();
        let (whole, mut tuning) =
            (fs::read(work.out().join("model.onnx")).unwrap(), Tuning::default());
        tuning.checkpoint = Some(work.0.path().join(format!("{}.safetensors", lora.is_some())));
        (tuning.resume, tuning.lora) = (tuning.checkpoint.clone(), lora);
        tuning.checkpoint_every = NonZeroUsize::new(1);
        let until = |last: u64| {
            let report = |it: Progress<'_>| match it {
                Progress::Step(step) if step.number == last => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            };
            Loader::default().tune(&model, &work.1, work.out(), &tuning, report).is_ok()
        };
        assert_eq!([3, 7, 99].map(until), [false, false, true]);
        assert!(fs::read(work.out().join("model.onnx")).unwrap() == whole);
    }
}

#[test]
fn a_faulty_table_is_refused_by_its_line_and_another_model_is_never_replaced() {
    let model = models::embedder();
    for (rows, cause) in [
        ("text,label\na,x\nb,\nc,y", "line 3: it has no label"),
        ("text,label\na,x\nb,x", "the same label"),
        ("text,label\na,\u{e9}\nb,e\u{301}", "the same label"),
        ("text,label\na,Bug\nb,bug.\nc,x", "`Bug` and `bug.` look like one"),
        ("text,label\na,1.5\nb,n/a", "line 3 is not one"),
        ("text,kind\na,x\nb,y", "--label-column"),
        ("text,label", "no rows"),
    ] {
        let work = Work::new("data.csv", [rows.into()]);
        let error = work.tune(&model, |_| {}).unwrap_err().to_string();
        assert!(error.contains(cause) && !work.out().exists(), "{error}");
    }
    let work = table("text,label", |kind, text| format!("{text},{kind}"));
    fs::create_dir(work.out()).unwrap();
    fs::write(work.out().join("model.onnx"), "mine").unwrap();
    assert!(work.tune(&model, |_| {}).unwrap_err().to_string().contains("holds another model"));
    assert_eq!(fs::read(work.out().join("model.onnx")).unwrap(), b"mine");
}

#[test]
fn a_best_epoch_is_forgotten_when_other_rows_are_held_out() {
    let (work, model) =
        (table("text,label", |kind, text| format!("{text},{}", kind.min(1))), models::embedder());
    let resumed = |held_out: &Path, epochs| {
        work.tune(&model, |it| {
            it.checkpoint = Some(work.0.path().join("run.safetensors"));
            (it.resume, it.learning_rate) = (it.checkpoint.clone(), Some(0.02));
            (it.epochs, it.held_out) = (Some(epochs), Some(HeldOut::Table(held_out.into())));
        })
    };
    resumed(&work.1, 1).unwrap();
    let other = |row: &str| Work::new("other.csv", ["text,label".into(), row.into()]);
    let tuned = resumed(&other("abc,1").1, 2).unwrap();
    assert_eq!((tuned.saved_epoch, tuned.held_out.unwrap().accuracy), (2, Some(0.0)));
    assert!(
        resumed(&other("abc,7").1, 3).unwrap_err().to_string().contains("line 2 of the held-out")
    );
}

#[test]
fn a_first_row_without_its_label_makes_no_embedder_and_a_head_is_tied_to_no_adapter() {
    let rows = [
        json!({"text": "a", "text_pair": "b"}),
        json!({"text": "a", "text_pair": "c", "label": 0}),
    ];
    let (work, model) =
        (Work::new("data.jsonl", rows.map(|it| it.to_string())), models::embedder());
    assert!(work.tune(&model, |_| {}).unwrap_err().to_string().contains("the first row lacks"));
    let (work, mut tuning) =
        (table("text,label", |kind, text| format!("{text},{kind}")), Tuning::default());
    tuning.lora = NonZeroUsize::new(3);
    let plan = Loader::default().outline(&model, &work.1, &tuning).unwrap().to_json();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&plan).unwrap()["tied_weights"],
        json!([])
    );
}
