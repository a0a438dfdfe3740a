//! The limits of `docs/reference/limits.md`, from both sides.

use prost::encoding::encode_varint;
use serigraph_onnx::{Given, Model};

use crate::table::{each, info, refused, same, tensor};
use crate::{model, writer};

/// A field that holds `body`.
fn field(tag: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![tag << 3 | 2];
    encode_varint(body.len() as u64, &mut bytes);
    [&bytes, body].concat()
}

fn open(graph: &[u8]) -> Result<Model, serigraph_onnx::OnnxError> {
    let opset_13 = field(8, &[2 << 3, 13]);
    Model::from_bytes([field(7, graph), opset_13].concat())
}

fn nested(depth: usize) -> Vec<u8> {
    (0..depth).fold(Vec::new(), |graph, _| field(1, &field(5, &field(6, &graph))))
}

#[test]
fn a_file_past_a_limit_is_refused_before_it_is_decoded() {
    let (nodes, entries) = (1 << 18, 1 << 21);
    let many = |tag, count| field(tag, &[]).repeat(count);
    let graphs = [
        many(1, nodes + 1),
        field(1, &field(5, &field(6, &many(1, nodes)))),
        field(1, &many(1, entries)),
        field(1, &many(5, entries)),
        many(5, entries),
        field(5, &field(1, &vec![1; entries])),
        nested(33),
        nested(2000),
    ];
    let causes = [["262144 nodes"; 2].as_slice(), &["2097152 names"; 4], &["32 subgraphs"; 2]];
    each(&Vec::from_iter(causes.concat().into_iter().enumerate()), |&(row, cause)| {
        refused(open(&graphs[row]), cause)
    });
    each(&[0, 1], |&row| same(open(&[many(1, nodes), nested(32)][row]).is_ok(), true));
}

#[test]
fn work_must_be_in_proportion_to_the_data() {
    // The node, the shape that its input `a` is expanded to, `a` itself, and whether it is refused.
    let rows = [
        ("y = MatMul e e", "i64 20000 20000", "[1,1]", true),
        ("y = MatMul e e", "i64 5000 5000", "[1,1]", false),
        ("y = MatMul e e", "i64 20000 20000", "[20000,20000]", false),
        ("y = ReduceSum e", "i64 1000000 1000000", "[1,1]", true),
        ("y = Conv e e pads=9999999,9999999", "i64 1 1 10000000", "[1]", true),
        ("y = MaxPool e kernel_shape=5000000,", "i64 1 1 10000000", "[1]", true),
        ("y = MaxPool e kernel_shape=5000000, pads=4999999,4999999", "i64 1 1 1", "[1]", false),
    ];
    each(&rows, |&(node, shape, input, too_much)| {
        let expanded = writer(13, &format!("e = Expand a s; {node}"), input);
        let model = model(expanded.weight("s", &tensor(shape))).unwrap();
        let imported = model.import(&[Given::Shape(info(input))]).map(drop);
        if too_much {
            refused(imported, "check the sizes at node `y`")
        } else {
            same(imported.is_ok(), true)
        }
    });
}
