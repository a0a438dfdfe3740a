//! Folders, chat templates, and the prompts that are refused.

use std::fs;

use serde_json::json;
use serigraph_tasks::{Generator, Message, Prompt, TaskError};

use super::models::{Dialect, decoder, folder};

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn with_template(template: &str) -> Result<Generator, TaskError> {
    let model = folder(Dialect::Grouped);
    let config = json!({"chat_template": template, "eos_token": {"content": "<|endoftext|>"}});
    fs::write(model.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Generator::open(model.path())
}

#[test]
fn a_users_text_spells_no_special_token_unless_it_is_raw() {
    let text = "a<|endoftext|>\u{fdd0}0\u{fdd1}<|en|>";
    let template = "{% for m in messages %}\n  {% if m.role %}{{ m.role.upper() }}{% endif %}{{ m['content'] + eos_token }}{% endfor %}>";
    let mut chat = with_template(template).unwrap();
    assert_eq!(chat.tokenize("hi").unwrap(), [bytes("USERhi"), vec![256], bytes(">")].concat());
    let expected =
        [bytes("S"), bytes(text), vec![256], bytes("<|DE|>b"), vec![256], bytes(">")].concat();
    let turns = vec![Message::new("s", text), Message::new("<|DE|>", "b")];
    assert_eq!(chat.tokenize(turns).unwrap(), expected);
    assert_eq!(chat.tokenize(Prompt::Raw("a<|en|>".into())).unwrap(), [97, 258]);
    let mut plain = Generator::open(folder(Dialect::Grouped).path()).unwrap();
    assert_eq!(plain.tokenize(text).unwrap(), bytes(text));
}

#[test]
fn a_template_has_what_transformers_gives_it() {
    let template = "{% macro tag(x) %}<{{ x }}>{% endmacro %}{% set n = namespace(all=[]) %}\
        {% for m in messages[::-1] %}{% set n.all = n.all + [tag(m.role.strip())] %}{% endfor %}\
        {% generation %}{{ {'a': n.all, 'b': 'é'}|tojson(ensure_ascii=false) }}{% endgeneration %}\
        {{ [1]|tojson(indent=1) }}{{ strftime_now('%Y')|length }}";
    let turns = vec![Message::new("x ", "a"), Message::new("y", "b")];
    let expected = "{\"a\": [\"<y>\", \"<x>\"], \"b\": \"é\"}[\n 1\n]4";
    assert_eq!(with_template(template).unwrap().tokenize(turns).unwrap(), bytes(expected));
}

#[test]
fn a_unigram_model_makes_no_special_token_of_normalised_text() {
    let model = folder(Dialect::Grouped);
    let special = json!({"id": 1, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let pieces = ["?", "<s>", "<", "s", ">"].map(|piece| json!([piece, -1.0]));
    let unigram = json!({"type": "Unigram", "unk_id": 0, "vocab": pieces});
    let tokenizer =
        json!({"added_tokens": [special], "normalizer": {"type": "NFKC"}, "model": unigram});
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    assert_eq!(
        Generator::open(model.path()).unwrap().tokenize("<s>＜s＞").unwrap(),
        [2, 3, 4, 2, 3, 4]
    );
}

#[test]
fn a_template_reads_no_file_and_its_work_is_bounded() {
    for (template, cause) in [
        ("{% include 'Cargo.toml' %}", "include"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "far more",
        ),
        ("{% for a in range(999) %}{{ 'x' * 9999 }}{% endfor %}", "far more"),
        (
            "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
            "far more",
        ),
        ("{% set n = namespace() %}{% set n.s = n %}{{ n|tojson }}", "far more"),
        (
            "{% set n = namespace(s=1) %}{% for a in range(30) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
            "far more",
        ),
        ("{% macro m(a) %}{{ m(dict(a=a, b=a)) }}{% endmacro %}{{ m(1) }}", "far more"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ] {
        let message = with_template(template).unwrap().tokenize("hi").unwrap_err().to_string();
        assert!(
            message.contains("chat template") && message.contains(cause),
            "{template}: {message}"
        );
    }
}

#[test]
fn a_variant_is_chosen_unless_one_is_named() {
    let model = folder(Dialect::Grouped);
    let path = |name: &str| model.path().join("onnx").join(name);
    fs::create_dir(path("")).unwrap();
    fs::rename(model.path().join("model.onnx"), path("model.onnx")).unwrap();
    fs::write(path("model_q4.onnx"), decoder(Dialect::Concat)).unwrap();
    assert_eq!(Generator::open(model.path()).unwrap().model(), path("model_q4.onnx"));
    assert_eq!(Generator::open(path("model.onnx")).unwrap().model(), path("model.onnx"));
}

#[test]
fn each_refusal_names_its_cause() {
    let digits =
        fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/digits/digits.onnx")).unwrap();
    for (name, content, cause) in [
        ("tokenizer.json", None, "has no `tokenizer.json`"),
        ("tokenizer.json", Some(&b"{\"model\": {}}"[..]), "tokenizer.json` is damaged"),
        ("tokenizer.json", Some(b"version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("config.json", Some(b"{\"eos_token_id\": \"two\"}"), "`eos_token_id`"),
        ("model.onnx", None, "has no `model.onnx`"),
        ("model.onnx", Some(&digits), "which no decoder has"),
    ] {
        let model = folder(Dialect::Grouped);
        let path = model.path().join(name);
        content
            .map_or_else(|| fs::remove_file(&path), |content| fs::write(&path, content))
            .unwrap();
        let message = Generator::open(model.path()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let mut generator = Generator::open(folder(Dialect::Grouped).path()).unwrap();
    let mut settings = generator.settings().clone();
    for (prompt, cause) in [
        (Prompt::from(""), "is empty"),
        (Prompt::Tokens(vec![9999]), "9999 is not among"),
        (vec![Message::new("user", "hi")].into(), "no chat template"),
        ("x ".repeat(50_000).into(), "100000 tokens"),
        ("x".repeat(200_000).into(), "200000 bytes"),
    ] {
        assert!(
            generator.start(prompt, &settings).unwrap_err().to_string().contains(cause),
            "{cause}"
        );
    }
    settings.top_p = f32::NAN;
    assert!(generator.start("hi", &settings).unwrap_err().to_string().contains("`top_p` is NaN"));
    assert!(generator.is_idle());
}
