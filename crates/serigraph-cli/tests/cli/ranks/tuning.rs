//! Fine-tuning from a table, on several replicas and ranks.

use serde_json::Value;

use crate::Folder;
use crate::models::{self, Dialect};

#[test]
fn replicas_and_ranks_learn_from_a_table_what_one_process_does() {
    let (folder, encoder, decoder) =
        (Folder::new(), models::embedder(), models::folder(Dialect::Grouped));
    let text = |at: usize| &"the ferry leaves at six, and bread must rest"[at..][..3 + at % 9];
    let table = |header: &str, second: &dyn Fn(usize) -> String| {
        header.to_owned()
            + &String::from_iter((0..22).map(|at| format!("\n{}\t{}", text(at), second(at))))
    };
    folder.write("labels.tsv", table("text\tlabel", &|at| (at % 3).to_string()));
    folder.write("pairs.tsv", table("text\ttext_pair", &|at| text(at).to_uppercase()));
    folder.write("texts.tsv", table("text\tid", &|at| at.to_string()));
    for (model, data) in
        [(&encoder, "labels.tsv"), (&encoder, "pairs.tsv"), (&decoder, "texts.tsv --lora 2")]
    {
        let line = format!(
            "train {} --data {data} --batch 7 --optimizer sgd --lr 0.05 --json -o out",
            model.path().display()
        );
        let losses =
            |report: Value| serde_json::from_value::<Vec<f64>>(report["losses"].clone()).unwrap();
        let alone = losses(folder.json(&line));
        let on_ranks =
            serde_json::from_str(&folder.succeeds(&format!("-n 2 serigraph {line}"))).unwrap();
        for split in [folder.json(&format!("{line} --devices 2")), on_ranks].map(losses) {
            let is_near = split.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-4 * b.max(1.0));
            assert!(is_near && split.len() == 9, "{data}: {split:?} is not {alone:?}");
        }
    }
}
