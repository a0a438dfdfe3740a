//! The operators of opset 6 and before whose inputs differ from today's. Each is brought up to date.

use serigraph_core::DType;

use super::{Import, Operator, Results, apply, as_standard, one};
use crate::error::refuse;
use crate::file::nodes::is_standard;
use crate::file::proto::NodeProto;
use crate::node::Node;

/// How `node` is imported, if `opset` gives it an early form.
pub(crate) fn find_early(node: &NodeProto, opset: i64) -> Option<Operator> {
    if opset >= 7 || !is_standard(&node.domain) {
        return None;
    }
    let import: Import = match (node.op_type.as_str(), opset) {
        (
            "Add" | "And" | "Div" | "Equal" | "Greater" | "Less" | "Mul" | "Or" | "Pow" | "Sub"
            | "Xor",
            _,
        ) => binary,
        ("PRelu", _) => rectify,
        ("Cast", ..6) => cast,
        ("Tile", ..6) => tile,
        ("Reshape", ..5) => |n| with_list(n, "shape"),
        ("Pad", ..2) => |n| with_list(n, "paddings"),
        _ => return None,
    };
    Some(Operator::Tensors(import))
}

/// Imports the node with its second input's axes standing at `axis` of its first's.
fn aligned(n: &mut Node<'_, '_>, axis: usize) -> Results {
    let [a, b] = n.inputs()?;
    let mut shape = n.shape(b);
    shape.resize(shape.len().max(n.rank(a) - axis), 1);
    let b = n.reshape(b, &shape)?;
    n.replace_input(1, b);
    as_standard(n, n.operator())
}

fn binary(n: &mut Node<'_, '_>) -> Results {
    match n.flag("broadcast", false) && n.attribute("axis").is_some() {
        true => aligned(n, n.axis(0, n.input(0)?)?),
        false => as_standard(n, n.operator()),
    }
}

/// A list of slopes has one for each channel.
fn rectify(n: &mut Node<'_, '_>) -> Results {
    let [x, slopes] = n.inputs()?;
    let is_by_channel = n.rank(slopes) == 1 && n.shape(x).get(1) == Some(&n.len(slopes, 0));
    if is_by_channel { aligned(n, 1) } else { as_standard(n, "PRelu") }
}

fn cast(n: &mut Node<'_, '_>) -> Results {
    let name = String::from_utf8_lossy(&n.required("to")?.s).to_lowercase();
    let dtype = match name.as_str() {
        "" => return as_standard(n, "Cast"),
        "float" => DType::F32,
        "double" => DType::F64,
        name => {
            name.parse().or_else(|_| refuse!("it casts to `{name}`, which is no type of number"))?
        }
    };
    apply(n, |[x]| super::elementwise::cast_to(x, dtype))
}

fn tile(n: &mut Node<'_, '_>) -> Results {
    if n.optional(2).is_none() {
        return as_standard(n, "Tile");
    }
    let (x, times) = (n.input(0)?, n.known_size(1)?);
    let axis = crate::node::resolve_axis(n.known_scalar(2)?.to_i128() as i64, n.rank(x))?;
    one(n.tile_axis(x, axis, times))
}

/// The attribute `name` has since become the second input.
fn with_list(n: &mut Node<'_, '_>, name: &str) -> Results {
    if let Some(list) = n.ints(name) {
        let list = n.int64s(&[list.len()], list.to_vec())?;
        n.replace_input(1, list);
    }
    as_standard(n, n.operator())
}
