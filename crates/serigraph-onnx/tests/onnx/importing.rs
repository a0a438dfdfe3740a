//! Signatures, weights, placement and the folding of shapes.

use serigraph_core::DType;
use serigraph_graph::passes::simplify;
use serigraph_graph::{Graph, Op};
use serigraph_onnx::writer::ModelWriter;
use serigraph_onnx::{Dim, Given, Imported, Model};

use crate::table::{each, gives, info, refused, same, tensor};
use crate::{Outcome, import, model, run, writer};

fn import_shapes(model: &Model, inputs: &str) -> Outcome<Imported> {
    let given: Vec<_> = inputs.split_terminator(';').map(|x| Given::Shape(info(x))).collect();
    Ok(model.import(&given)?)
}

fn parameters(graph: &Graph) -> Vec<&str> {
    let nodes = graph.nodes().iter();
    nodes
        .filter_map(|n| {
            if let Op::Parameter { name, .. } = n.op() { Some(name.as_str()) } else { None }
        })
        .collect()
}

#[test]
fn inputs_are_held_to_the_signature() {
    let declared = ModelWriter::new(13).input("x", DType::F32, &["rows", "2", "-1"]);
    let model = model(declared.nodes("y = Neg x")).unwrap();
    let dims = [Dim::Named("rows".into()), Dim::Fixed(2), Dim::Unnamed];
    assert_eq!((model.inputs()[0].dims(), model.outputs()), (Some(&dims[..]), &["y".into()][..]));
    let rows = [
        ("[1,2,1]", "[1,2,1] -1 -2"),
        ("[0,2,5]", "[0,2,5]"),
        ("[1,3,1]", "!input `x` is float32[1, 3, 1], but the model wants float32[rows, 2, ?]"),
        ("[1,2]", "!input `x`"),
        ("f64[1,2,1]", "!input `x`"),
        ("", "!takes 1 inputs, but 0"),
    ];
    each(&rows, |(inputs, want)| gives(run(&model, inputs), want));
}

#[test]
fn a_faulty_model_is_refused_by_name() {
    type Edit = fn(&mut ModelWriter);
    fn foreign(writer: &mut ModelWriter) {
        writer.graph.node[0].domain = "com.example".into();
    }
    let rows: [(i64, &str, Edit, &str); 10] = [
        (30, "y = Neg a", |_| (), "opset 30, but Serigraph reads opsets 1 to 29"),
        (30, "y = Neg a", |_| (), "opset 30"),
        (13, "x = Zig a; z = Zag x; y = Zig z", |_| (), "lacks: Zag, Zig;"),
        (13, "y = Neg a", foreign, "lacks: com.example.Neg"),
        (
            13,
            "y = Neg q",
            |w| w.graph.node[0].name = "flip".into(),
            "node `flip` (Neg): `q` is no input",
        ),
        (13, "x = Neg y; y = Neg x", |_| (), "node `y` (Neg): it is in a cycle: it reads `x`"),
        (13, "y = Neg a; y = Abs a", |_| (), "tensor `y`: it is defined twice"),
        (13, "a = Neg a", |_| (), "tensor `a`: it is defined twice"),
        (
            13,
            "y = Neg a",
            |w| *w = w.clone().weight("y", &tensor("1")),
            "tensor `y`: it is defined twice",
        ),
        (
            13,
            "y = Neg a",
            |w| w.graph.input[0].r#type = None,
            "tensor `a`: Serigraph takes tensors",
        ),
    ];
    each(&rows, |&(opset, nodes, edit, words)| {
        let mut writer = writer(opset, nodes, "1");
        edit(&mut writer);
        refused(model(writer).and_then(|model| run(&model, "1")), words)
    });
    let dangling = Model::from_bytes(writer(13, "", "").finish(&["lost"])).unwrap();
    refused(run(&dangling, ""), "tensor `lost`").unwrap();
}

#[test]
fn weights_stay_parameters_even_when_listed_as_inputs() {
    let nodes = "t = Transpose b; p = MatMul a t; q = MatMul p b; y = Reshape q flat";
    let writer = writer(7, nodes, "[1,2]; [2,2]").weight("b", &tensor("[2,2]"));
    let model =
        model(writer.weight("flat", &tensor("i64 -1")).weight("idle", &tensor("1"))).unwrap();
    assert_eq!((model.inputs().len(), model.weights().iter().count()), (1, 3));
    assert_eq!(parameters(&simplify(&import(&model, "[1,2]").unwrap().graph).unwrap()), ["b"]);
    gives(run(&model, "[1,2]"), "38 54").unwrap();
}

#[test]
fn a_tensor_attribute_is_a_weight_only_when_large() {
    let rows: [(&str, &str, &str, &[&str]); 4] = [
        ("y = Constant value=", "[64]", "[64]", &[]),
        ("y = Constant value=", "[65]", "[65]", &["y"]),
        ("y = ConstantOfShape a value=", "i8 7", "i8 7 7", &[]),
        ("y = ConstantOfShape a value=", "i8 7 8", "!element count", &[]),
    ];
    each(&rows, |&(node, value, want, weights)| {
        let mut writer = writer(13, node, "i64 2").weight("", &tensor(value));
        writer.graph.node[0].attribute[0].t = writer.graph.initializer.pop().map(Box::new);
        let model = model(writer).unwrap();
        gives(run(&model, "i64 2"), want)?;
        import(&model, "i64 2").map_or(Ok(()), |done| same(&parameters(&done.graph)[..], weights))
    });
}

#[test]
fn every_primitive_has_its_source_nodes_name_and_placement() {
    let nodes = "x = Relu a __ipu_number=1 __pipeline_stage=2 __execution_phase=3; \
                 y = Neg x __ipu_number=-1 __pipeline_stage=0";
    let mut writer = writer(13, nodes, "[2]").weight("w", &tensor("1"));
    writer.graph.node[0].name = "first".into();
    let model = Model::from_bytes(writer.finish(&["y", "w"])).unwrap();
    let graph = simplify(&import(&model, "[2]").unwrap().graph).unwrap();
    let origins = graph.nodes().iter().map(|node| (&*node.origin().name, node.origin().placement));
    let mut origins: Vec<_> = origins.map(|(name, p)| (name, p.device, p.stage, p.phase)).collect();
    origins.dedup();
    let first = ("first", Some(1), Some(2), Some(3));
    assert_eq!(
        origins,
        [("a", None, None, None), first, ("y", None, Some(0), None), ("w", None, None, None)]
    );
}

#[test]
fn only_inputs_whose_values_decide_a_shape_are_reported() {
    let rows: [(&str, &[usize], &str); 3] = [
        ("y = Reshape a c", &[2], "[3,2]"),
        ("s = Add b c; t = Sub s c; y = Reshape a t", &[1, 2], "[1,6]"),
        ("s = Shape b; y = Expand b s", &[], "i64 1 6"),
    ];
    let inputs = "[6]; i64 1 6; i64 3 2";
    each(&rows, |&(nodes, deciding, want)| {
        let model = model(writer(13, nodes, inputs)).unwrap();
        same(&import(&model, inputs).unwrap().shape_inputs[..], deciding)?;
        gives(run(&model, inputs), want)?;
        match import_shapes(&model, inputs) {
            unknown if deciding.is_empty() => same(unknown.is_ok(), true),
            unknown => refused(unknown, "; give that input"),
        }
    });
}

#[test]
fn a_shape_that_needs_data_or_much_work_is_refused() {
    let pooled = "e = ConstantOfShape a; \
        p = MaxPool e kernel_shape=99999,99999 pads=0,0,99998,99998; \
        s = Cast p to=7; y = ConstantOfShape s";
    let rows = [
        (
            "s = ReduceMax a; y = ConstantOfShape s",
            "i64[65]",
            "node `y` (ConstantOfShape): its shape depends on the data in input `a`",
        ),
        (
            "r = Range a b a; s = ReduceMin r; y = ConstantOfShape s",
            "i64[] 1; i64[] 1000000000",
            "steps to compute",
        ),
        (pooled, "i64 1 1 1 1", "steps to compute"),
        (
            "s = Div a a; y = ConstantOfShape s",
            "i64 0",
            "node `y` (ConstantOfShape): an integer was divided by zero",
        ),
    ];
    each(&rows, |(nodes, inputs, words)| {
        refused(import(&model(writer(13, nodes, inputs)).unwrap(), inputs), words)
    });
}

#[test]
fn a_billion_rows_stay_lazy() {
    let nodes = "zero = Constant value_int=0; one = Constant value_int=1; s = Shape a; \
        rows = Gather s zero; r = Range zero rows one; u = Unsqueeze r axes=1,; e = Expand u s; \
        f = Cast e to=1; c = ConstantOfShape s; y = Sum a f c";
    let model = model(writer(11, nodes, "[1,4]")).unwrap();
    let imported = import_shapes(&model, "[1000000000,4]").unwrap().graph;
    each(&[simplify(&imported).unwrap(), imported], |graph| {
        same(graph.shape(graph.outputs()[0].value), &[1_000_000_000, 4])?;
        let large = |op: &&Op| matches!(op, Op::Constant(tensor) if tensor.info().elements() > 2);
        same(graph.nodes().iter().map(|node| node.op()).find(large), None)
    });
}
