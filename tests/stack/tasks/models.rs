//! One small language model, written as each exporter would, and evaluated by plain loops.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use serigraph::DType::{F32, I64};
use serigraph::Tensor;
use serigraph::onnx::writer::ModelWriter;
use tempfile::TempDir;

pub(crate) const CONTEXT: usize = 200;
pub(crate) const SPECIALS: [&str; 7] = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|de|>",
    "<|transcribe|>",
    "<|nospeech|>",
    "<|notimestamps|>",
];
/// Bytes, special tokens, and the times of a window of two seconds.
pub(crate) const VOCABULARY: usize = 256 + SPECIALS.len() + 101;
const WIDTH: usize = 32;
const HEAD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dialect {
    Grouped,
    /// Its mask and its positions come from the shape of the past.
    Concat,
    Standard,
    Scatter,
    /// It also adds the embedding of the token before, which it keeps as a state.
    Hybrid,
    /// It reads its past outside attention, so it cannot be stepped.
    Odd,
    /// It also attends to an encoder of text, or of sound.
    Text,
    Sound,
}

fn numbers(name: &str, len: usize) -> Vec<f32> {
    let mut rng =
        fastrand::Rng::with_seed(name.bytes().fold(0, |all, byte| all * 31 + u64::from(byte)));
    // The last matrix is exact in 16 bits, and so is held in them.
    let steps = if name == "out" { 2048.0 } else { 16_777_216.0 };
    (0..len).map(|_| ((rng.f32() - 0.5) * steps).round() / steps).collect()
}

fn base(opset: i64) -> ModelWriter {
    let tables = [
        ("words", VOCABULARY, WIDTH),
        ("places", CONTEXT, WIDTH),
        ("out", WIDTH, VOCABULARY),
        ("bands", 80, WIDTH),
    ];
    let all = tables.into_iter().chain(["wq", "wk", "wv"].map(|name| (name, WIDTH, WIDTH)));
    let weights = all.fold(ModelWriter::new(opset), |model, (name, rows, columns)| {
        model.weight(name, &Tensor::new([rows, columns], numbers(name, rows * columns)).unwrap())
    });
    weights.nodes(
        "zero = Constant value_int=0
        one = Constant value_int=1
        two = Constant value_int=2
        axis0 = Constant value_ints=0,
        axis1 = Constant value_ints=1,
        axes12 = Constant value_ints=1,2
        last = Constant value_ints=-1,
        end = Constant value_ints=9999,
        split = Constant value_ints=0,0,2,16
        join = Constant value_ints=0,0,32
        quarter = Constant value_float=0.25
        nothing = Constant value_float=0.0
        huge = Constant value_float=1.0e30
        hidden = Constant value_float=-3.0e38",
    )
}

fn by_head(name: &str, of: &str) -> String {
    format!("{name}_4 = Reshape {of} split\n{name} = Transpose {name}_4 perm=0,2,1,3\n")
}

/// `y` is the attention of `qh` to `keys` and `values`, with any `mask`.
fn attention(y: &str, [keys, values]: [&str; 2], mask: Option<&str>) -> String {
    let masked = mask.map_or(format!("Identity {y}_s"), |mask| format!("Add {y}_s {mask}"));
    format!(
        "{y}_t = Transpose {keys} perm=0,1,3,2
        {y}_r = MatMul qh {y}_t
        {y}_s = Mul {y}_r quarter
        {y}_m = {masked}
        {y}_p = Softmax {y}_m axis=-1
        {y}_h = MatMul {y}_p {values}
        {y}_b = Transpose {y}_h perm=0,2,1,3
        {y} = Reshape {y}_b join\n"
    )
}

const POSITIONS: &str = "past_shape = Shape past_key_values.0.key
    held = Gather past_shape two
    ids_shape = Shape input_ids
    new = Gather ids_shape one
    total = Add held new
    position_ids = Range held total one\n";

const CONCAT: &str = "present.0.key = Concat past_key_values.0.key kh axis=2
    present.0.value = Concat past_key_values.0.value vh axis=2
    all = Range zero total one
    own = Unsqueeze position_ids axis1
    earlier = LessOrEqual all own
    flags = Cast attention_mask to=9
    flags_4 = Unsqueeze flags axes12
    seen = And earlier flags_4
    mask = Where seen nothing hidden\n";

const GROUPED: &str = "counts = ReduceSum attention_mask axis1 keepdims=0
    lasts = Sub counts one
    lasts_32 = Cast lasts to=6
    mask_shape = Shape attention_mask
    total = Gather mask_shape one
    total_32 = Cast total to=6
    y present.0.key present.0.value = com.microsoft.GroupQueryAttention q k v past_key_values.0.key past_key_values.0.value lasts_32 total_32 num_heads=2 kv_num_heads=2\n";

const SCATTER: &str = "present.0.key = TensorScatter past_key_values.0.key kh write_indices
    present.0.value = TensorScatter past_key_values.0.value vh write_indices
    all = Constant value_int=200
    columns = Range zero all one
    own = Unsqueeze position_ids last
    earlier = LessOrEqual columns own
    mask = Unsqueeze earlier axis1
    yh = Attention qh present.0.key present.0.value mask _ _ nonpad_kv_seqlen\n";

const HYBRID: &str = "run = Concat past_conv.0 embedded axis=1
    before = Slice run axis0 last axis1
    present_conv.0 = Slice run last end axis1
    extra = Identity before\n";

const ODD: &str = "sum = ReduceSum present.0.key keepdims=0
    is_huge = Greater sum huge
    extra = Where is_huge huge nothing\n";

const CROSS: [&str; 2] = ["past_key_values.0.encoder.key", "past_key_values.0.encoder.value"];

pub(crate) fn decoder(dialect: Dialect) -> Vec<u8> {
    use Dialect::*;
    let mut model = base(24).input("input_ids", I64, &["rows", "tokens"]);
    let mut outputs = vec!["logits", "present.0.key", "present.0.value"];
    for name in ["past_key_values.0.key", "past_key_values.0.value"] {
        model = model.input(
            name,
            F32,
            &["rows", "2", if dialect == Scatter { "200" } else { "past" }, "16"],
        );
    }
    model = match dialect {
        Scatter => {
            model.input("write_indices", I64, &["rows"]).input("nonpad_kv_seqlen", I64, &["rows"])
        }
        Standard => model,
        _ => model.input("attention_mask", I64, &["rows", "total"]),
    };
    model = match dialect {
        Grouped | Standard | Scatter => model.input("position_ids", I64, &["rows", "tokens"]),
        _ => model.nodes(POSITIONS),
    };
    let mut nodes = "embedded = Gather words input_ids
        placed = Gather places position_ids
        x = Add embedded placed
        q = MatMul x wq
        k = MatMul x wk
        v = MatMul x wv\n"
        .to_owned();
    nodes.extend(["q", "k", "v"].map(|name| by_head(&format!("{name}h"), name)));
    let by_token = "yb = Transpose yh perm=0,2,1,3\ny = Reshape yb join\n";
    nodes += &match dialect {
        Grouped => GROUPED.into(),
        Standard => format!(
            "yh present.0.key present.0.value = Attention qh kh vh _ past_key_values.0.key past_key_values.0.value is_causal=1\n{by_token}"
        ),
        Scatter => [SCATTER, by_token].concat(),
        _ => CONCAT.to_owned() + &attention("y", [outputs[1], outputs[2]], Some("mask")),
    };
    nodes += &match dialect {
        Hybrid => {
            model = model.input("past_conv.0", F32, &["rows", "1", "32"]);
            outputs.push("present_conv.0");
            HYBRID.into()
        }
        Text | Sound => {
            model = CROSS
                .iter()
                .fold(model, |model, name| model.input(name, F32, &["rows", "2", "encoded", "16"]));
            attention("extra", CROSS, None)
        }
        Odd => ODD.into(),
        _ => "extra = Identity nothing\n".into(),
    };
    model
        .nodes(&nodes)
        .nodes("xy = Add x y\nsum_up = Add xy extra\nlogits = MatMul sum_up out")
        .finish(&outputs)
}

fn write_encoder(folder: &Path, dialect: Dialect) {
    let encoder = match dialect {
        Dialect::Text => base(18)
            .input("input_ids", I64, &["rows", "tokens"])
            .nodes("states = Gather words input_ids"),
        _ => base(18).input("input_features", F32, &["rows", "80", "200"]).nodes(
            "halved = AveragePool input_features kernel_shape=2, strides=2,
            frames = Transpose halved perm=0,2,1
            states = MatMul frames bands",
        ),
    };
    fs::write(folder.join("encoder_model.onnx"), encoder.finish(&["states"])).unwrap();
    let outputs = ["present.0.encoder.key", "present.0.encoder.value"];
    let first = base(18).input("encoder_hidden_states", F32, &["rows", "encoded", "32"]);
    let first =
        first.nodes("k = MatMul encoder_hidden_states wk\nv = MatMul encoder_hidden_states wv");
    let first = first.nodes(&(by_head(outputs[0], "k") + &by_head(outputs[1], "v")));
    fs::write(folder.join("decoder_model.onnx"), first.finish(&outputs)).unwrap();
}

/// Each byte is its own token.
fn tokenizer() -> Value {
    let mut hidden = 256..;
    let mut letter = |byte: u32| match byte {
        33..=126 | 161..=172 | 174..=255 => char::from_u32(byte),
        _ => char::from_u32(hidden.next()?),
    };
    let vocabulary =
        Map::from_iter((0..256).map(|byte| (letter(byte).unwrap().into(), byte.into())));
    let special = |(id, content)| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({
        "added_tokens": Vec::from_iter((256..).zip(SPECIALS).map(special)),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}

pub(crate) fn folder(dialect: Dialect) -> TempDir {
    let (folder, has_encoder) =
        (TempDir::new().unwrap(), matches!(dialect, Dialect::Text | Dialect::Sound));
    let write = |name: &str, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes).unwrap();
    write(
        if has_encoder { "decoder_with_past_model.onnx" } else { "model.onnx" },
        decoder(dialect),
    );
    if has_encoder {
        write_encoder(folder.path(), dialect);
    }
    let config = json!({
        "max_position_embeddings": CONTEXT, "vocab_size": VOCABULARY, "eos_token_id": [256],
        "is_encoder_decoder": has_encoder, "decoder_start_token_id": 257, "chunk_length": 2,
    });
    write("config.json", config.to_string().into());
    write("tokenizer.json", tokenizer().to_string().into());
    folder
}

/// An encoder of 16 tokens at most, whose `nodes` make its output of `x`. That is a token's place in the
/// alphabet and its place in the text. Its tokenizer has padding and truncation left in it.
pub(crate) fn encoder(nodes: &str) -> TempDir {
    let table = |rows: usize, value: fn(f32) -> [f32; 2]| {
        Tensor::new([rows, 2], (0..rows).flat_map(|at| value(at as f32)).collect()).unwrap()
    };
    let inputs = ["input_ids", "attention_mask", "token_type_ids"].iter();
    let model = inputs
        .fold(ModelWriter::new(13), |model, name| model.input(name, I64, &["rows", "tokens"]));
    let model = model
        .weight("words", &table(VOCABULARY, |at| [at - 96.0, 0.0]))
        .weight("places", &table(16, |at| [0.0, at]));
    let model = model.nodes(
        "zero = Constant value_ints=0,
        axis = Constant value_ints=1,
        shape = Shape input_ids
        len = Gather shape axis
        placed = Slice places zero len
        embedded = Gather words input_ids
        x = Add embedded placed",
    );
    let (folder, mut tokenizer) = (TempDir::new().unwrap(), tokenizer());
    let output = if nodes.contains("logits") { "logits" } else { "last_hidden_state" };
    fs::write(folder.path().join("model.onnx"), model.nodes(nodes).finish(&[output])).unwrap();
    tokenizer["truncation"] =
        json!({"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0});
    tokenizer["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "x"});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

/// An encoder whose tokens attend to each other under a mask. Its `tail` makes the `outputs` of `states`.
pub(crate) fn attending(tail: &str, outputs: &[&str]) -> Vec<u8> {
    let inputs = ["input_ids", "attention_mask"].iter();
    let mut nodes = "shape = Shape input_ids
        len = Gather shape axis1
        placed = Slice places axis0 len
        embedded = Gather words input_ids
        x = Add embedded placed
        q = MatMul x wq
        k = MatMul x wk
        v = MatMul x wv
        flags = Cast attention_mask to=9
        flags_4 = Unsqueeze flags axes12
        mask = Where flags_4 nothing hidden\n"
        .to_owned();
    nodes.extend(["q", "k", "v"].map(|name| by_head(&format!("{name}h"), name)));
    nodes += &attention("y", ["kh", "vh"], Some("mask"));
    let model = inputs.fold(base(18), |model, name| model.input(name, I64, &["rows", "tokens"]));
    model.nodes(&nodes).nodes(&format!("states = Add x y\n{tail}")).finish(outputs)
}

/// The folder of an embedder that is [`attending`].
pub(crate) fn embedder() -> TempDir {
    let folder = folder(Dialect::Grouped);
    let model = attending("last_hidden_state = Tanh states", &["last_hidden_state"]);
    fs::write(folder.path().join("model.onnx"), model).unwrap();
    folder
}

/// The log-probabilities of what follows `tokens`, where an encoder has read `source`.
pub(crate) fn logprobs(dialect: Dialect, tokens: &[u32], source: &[u32]) -> Vec<f32> {
    let [words, places] = [("words", VOCABULARY), ("places", CONTEXT)]
        .map(|(name, rows)| numbers(name, rows * WIDTH));
    let word = |token: &u32| words[*token as usize * WIDTH..][..WIDTH].to_vec();
    let add = |a: &[f32], b: &[f32]| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a + b));
    let times = |rows: &[Vec<f32>], name: &str, columns: usize| {
        let w = numbers(name, WIDTH * columns);
        let row = |x: &Vec<f32>| {
            (0..columns).map(|j| (0..WIDTH).map(|i| x[i] * w[i * columns + j]).sum()).collect()
        };
        Vec::<Vec<f32>>::from_iter(rows.iter().map(row))
    };
    let x = Vec::from_iter(
        tokens.iter().zip(places.chunks(WIDTH)).map(|(token, place)| add(&word(token), place)),
    );
    let last = &x[x.len() - 1..];
    let q = times(last, "wq", WIDTH).remove(0);
    let attend = |rows: &[Vec<f32>]| {
        let [k, v] = ["wk", "wv"].map(|name| times(rows, name, WIDTH));
        let head = |first: usize| {
            let weight = |k: &Vec<f32>| {
                ((first..first + HEAD).map(|i| q[i] * k[i]).sum::<f32>() / 4.0).exp()
            };
            let (weights, v) = (Vec::from_iter(k.iter().map(weight)), &v);
            (first..first + HEAD).map(move |j| {
                weights.iter().zip(v).map(|(w, v)| w * v[j]).sum::<f32>()
                    / weights.iter().sum::<f32>()
            })
        };
        Vec::from_iter(head(0).chain(head(HEAD)))
    };
    let extra = match (dialect, tokens) {
        (Dialect::Hybrid, [.., before, _]) => word(before),
        (Dialect::Text, _) => attend(&Vec::from_iter(source.iter().map(word))),
        _ => vec![0.0; WIDTH],
    };
    let logits = times(&[add(&add(&last[0], &attend(&x)), &extra)], "out", VOCABULARY).remove(0);
    let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    logits.iter().map(|logit| logit - total).collect()
}

/// A file of 16-bit `samples`, each of them on two channels.
pub(crate) fn wav(samples: &[f32], rate: u32) -> Vec<u8> {
    let data = Vec::from_iter(
        samples.iter().flat_map(|sample| ((sample * 32768.0) as i16).to_le_bytes().repeat(2)),
    );
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let (len, format) =
        (data.len() as u32, words(&[16, 1 | 2 << 16, rate, 4 * rate, 4 | 16 << 16]));
    [b"RIFF", &words(&[len + 36])[..], b"WAVEfmt ", &format, b"data", &words(&[len]), &data]
        .concat()
}
