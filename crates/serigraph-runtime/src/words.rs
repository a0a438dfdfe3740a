//! Names and quantities, as plans, reports and drawings write them.

use serigraph_device::WeightSpec;

/// The characters that are shown of a name.
const LONGEST_NAME: usize = 120;

/// `text` on one line, with nothing that steers a terminal or reverses the writing.
pub fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

/// A name from a model, [`printable`] and of bounded length.
pub fn name(text: &str) -> String {
    match text.char_indices().nth(LONGEST_NAME) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

/// The largest initializer that a weight is made of, or else the node that makes it.
pub fn weight_name(spec: &WeightSpec) -> &str {
    let nodes = spec.recipe.nodes();
    let parameters = Vec::from_iter(spec.parameters()).into_iter().rev();
    let largest = parameters.max_by_key(|(_, info)| info.bytes()).map(|(name, _)| name.as_str());
    largest.or(nodes.last().map(|node| &*node.origin().name)).unwrap_or_default()
}

pub fn flops(count: u64) -> String {
    let power = (1..5).take_while(|&power| count >= 1000u64.pow(power)).count();
    let unit = ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"][power];
    format!("{:.*} {unit}", power.min(1), count as f64 / 1000f64.powi(power as i32))
}

/// A time to three digits.
pub fn duration(seconds: f64) -> String {
    let (number, unit) = match seconds {
        0.0 => return "0".into(),
        1.0.. => (seconds, "s"),
        1e-3.. => (seconds * 1e3, "ms"),
        _ => (seconds * 1e6, "µs"),
    };
    format!("{number:.*} {unit}", usize::from(number < 100.0) + usize::from(number < 10.0))
}

pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
