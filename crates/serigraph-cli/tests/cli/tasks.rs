//! The commands that open a model's folder.

use std::fs;

use serde_json::Value;

use crate::Folder;
use crate::models::{self, Dialect};

#[test]
fn an_answer_is_the_same_streamed_as_json_and_among_others() {
    let (folder, model) = (Folder::new(), models::folder(Dialect::Grouped));
    let line = format!(
        "generate {} --max-tokens 40 --ignore-eos --temperature 2 --seed 1",
        model.path().display()
    );
    let answer = folder.json(&format!("{line} --prompt hello --json --logprobs"));
    assert_eq!((&answer["prompt_tokens"], &answer["finish_reason"]), (&5.into(), &"length".into()));
    assert_eq!(
        ["token_ids", "logprobs"].map(|key| answer[key].as_array().unwrap().len()),
        [40, 40]
    );
    for key in ["prompt_tokens_per_second", "tokens_per_second", "first_token_ms"] {
        assert!(answer[key].as_f64().unwrap() > 0.0, "{key}");
    }
    let text = format!("{}\n", answer["text"].as_str().unwrap());
    folder.write("prompt.txt", "\u{feff}hello");
    assert_eq!(folder.exits(0, &format!("{line} --prompt-file prompt.txt")).0, text);
    assert!(folder.exits(0, &format!("{line} -p other -p hello")).0.ends_with(&text));
    assert_eq!(folder.json(&format!("plan {} --json", model.path().display()))["context"], 200);
    folder.refuses(&format!("{line} --prompt="), "the prompt is empty");
    folder.refuses(&format!("{line} -p hello --context 5"), "has 5 tokens, and only 4 fit");
    folder.refuses(&format!("{line} -p hello --memory 1MiB"), "raise `memory`");
}

#[test]
fn a_chat_reuses_its_cache_and_forgets_its_oldest_turns() {
    let (folder, model) = (Folder::new(), models::folder(Dialect::Concat));
    fs::write(
        model.path().join("chat_template.jinja"),
        "{% for m in messages %}{{ m.content }}:{% endfor %}",
    )
    .unwrap();
    folder.write("turns", ["abcdefghij", "", "klmnopqrst", "uvwxyz0123"].join("\r\n"));
    let line = format!("generate {} --max-tokens 1 --json --context 34", model.path().display());
    let output = folder
        .command(&line)
        .stdin(fs::File::open(folder.path("turns")).unwrap())
        .output()
        .unwrap();
    let answers = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let cached = Vec::from_iter(answers.map(|answer| answer.unwrap()["cached_tokens"].clone()));
    assert_eq!(cached, [0, 11, 0]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("oldest turn"));
}

#[test]
fn sound_becomes_text_json_or_subtitles() {
    let (folder, model) = (Folder::new(), models::folder(Dialect::Sound));
    folder.write(
        "a.wav",
        models::wav(&Vec::from_iter((0..30_000).map(|at| (at as f32).sin() / 4.0)), 10_000),
    );
    let line = format!("transcribe {} a.wav", model.path().display());
    let all = folder.json(&format!("{line} a.wav --json --language en"));
    assert_eq!(
        (&all[0], &all[0]["duration"], &all[0]["language"]),
        (&all[1], &3.0.into(), &"en".into())
    );
    let subtitles = folder.exits(0, &format!("{line} --language en --format vtt")).0;
    assert_eq!(subtitles.matches(" --> ").count(), all[0]["segments"].as_array().unwrap().len());
    let text = all[0]["text"].as_str().unwrap().replace('\n', " ");
    assert!(!text.is_empty() && folder.exits(0, &format!("{line} --language en")).0.trim() == text);
    folder.refuses(&format!("{line} digits.onnx"), "cannot decode `digits.onnx`");
    folder.refuses(&format!("{line} a.wav --format srt"), "one sound file");
}

#[test]
fn texts_keep_their_order_through_several_windows() {
    let (folder, model) = (Folder::new(), models::encoder("last_hidden_state = Identity x"));
    let texts = Vec::from_iter((0..9000).map(|at| ["a", "", "ca"][at % 3]));
    folder.write("texts.txt", texts.join("\r\n") + "\r\naaaaaaaaaaaaaaaaaaaa");
    let line = format!("embed {} -o out.npy -i", model.path().display());
    let (_, log) = folder.exits(0, &format!("{line} texts.txt"));
    assert!(log.contains("1 text was cut at 16 tokens; the first is number 9001"), "{log}");
    let (shape, values) = crate::array::<f32>(&folder.read("out.npy"));
    assert_eq!((shape, &values[..4]), (vec![9001, 2], &[1.0, 0.0, 0.0, 0.0][..]));
    assert!(values[..18_000].chunks(6).all(|three| three == &values[..6]));

    let before = folder.read("out.npy");
    folder.write("bad.csv", "text\na\nb,c\n");
    folder.refuses(&format!("{line} bad.csv"), "at line 3");
    assert_eq!(folder.read("out.npy"), before);
}

#[test]
fn texts_get_labels_and_ranks() {
    let (folder, model) =
        (Folder::new(), models::encoder("logits = ReduceMax x axes=1, keepdims=0"));
    folder.write("texts.csv", "id,body\n1,aaa\n2,c\n3,bb\n");
    let line = format!("classify {} -i texts.csv --column body", model.path().display());
    assert_eq!(folder.exits(0, &line).0, "LABEL_1\t0.7311\nLABEL_0\t0.9526\nLABEL_0\t0.7311\n");
    assert_eq!(folder.json(&format!("{line} --json"))[1]["label"], "LABEL_0");
    let model =
        models::encoder("all = ReduceMax x axes=1, keepdims=0\nlogits = Slice all zero axis axis");
    let line = format!("rerank {} -i texts.csv --column body --query a", model.path().display());
    assert_eq!(folder.exits(0, &format!("{line} --top 2")).0, "2\t0.9526\n3\t0.8808\n");
    assert_eq!(folder.json(&format!("{line} --json"))[2]["index"], 0);
}

#[test]
fn a_table_trains_a_classifier_with_defaults_that_the_plan_states() {
    let (folder, model) = (Folder::new(), models::embedder());
    let rows = (0..40).map(|at| ["aab;low", "zzzy;high"][at / 20]);
    folder
        .write("data.csv", format!("\u{feff}Body;Label\r\n{}", Vec::from_iter(rows).join("\r\n")));
    let line = format!("{} --data data.csv --column body", model.path().display());
    let plan = folder.json(&format!("plan {line} --json"));
    assert_eq!((&plan["task"], &plan["labels"][0]), (&"classify".into(), &"high".into()));
    let schedule =
        ["decay", "epochs", "held_out_rows"].map(|key| plan["schedule"][key].to_string());
    assert_eq!(schedule, ["\"linear\"", "3", "4"]);
    let given = folder.json(&format!("plan {line} --json --lr 0.5"))["schedule"].clone();
    assert_eq!((&given["decay"], &given["warmup"]), (&"constant".into(), &0.into()));

    let (_, log) = folder.exits(0, &format!("train {line} -o out --warmup 99 --epochs 1"));
    assert!(log.contains("the warm-up has 99 steps and the run only 3"), "{log}");
    let run = folder.json(&format!("train {line} -o out --lr 0.02 --json"));
    assert_eq!(run["validation"][2]["accuracy"], 1.0);
    let scores = folder.json("evaluate out --data data.csv --column body --json");
    assert_eq!((&scores["accuracy"], &scores["classes"][1]["f1"]), (&1.0.into(), &1.0.into()));
    assert!(folder.exits(0, "classify out -i data.csv --column body").0.starts_with("low\t"));
}
