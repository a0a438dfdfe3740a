//! An initializer that is also an input is a default.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Executable, Session, Tensor};

use crate::support::{Inputs, Spy, builder, ints, named, session};

fn line(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values.to_vec()).unwrap()
}

fn scaled() -> Vec<u8> {
    let writer =
        ModelWriter::new(18).input("scale", DType::F32, &["n"]).weight("scale", &line(&[2.0]));
    let writer = writer.input("x", DType::F32, &["2"]).weight("bias", &line(&[1.0]));
    let writer = writer.input("shape", DType::I64, &["rank"]).weight("shape", &ints(&[1], &[2]));
    writer.nodes("a = Mul x scale\nb = Add a bias\ny = Reshape b shape").finish(&["y"])
}

fn run(session: &Session, more: &Inputs<'_>) -> Result<Tensor, Error> {
    let x = line(&[1.0, 10.0]);
    Ok(session.run(named(more).chain([("x", &x)]))?.get("y")?.clone())
}

#[test]
fn a_fed_value_replaces_the_default_for_that_run() {
    let mut exported = Vec::new();
    session(&scaled(), "").export([("x", line(&[0.0; 2]))], &mut exported).unwrap();
    let loaded = builder("").load(Executable::from_bytes(&exported).unwrap()).unwrap();
    for session in [session(&scaled(), ""), session(&scaled(), "memory = '64MiB'"), loaded] {
        let names = session.optional_inputs().iter().map(|spec| spec.name().as_str());
        assert_eq!((session.inputs().len(), Vec::from_iter(names)), (1, vec!["scale", "shape"]));
        assert_eq!(run(&session, &[]).unwrap(), line(&[3.0, 21.0]));
        assert_eq!(run(&session, &[("scale", line(&[3.0]))]).unwrap(), line(&[4.0, 31.0]));
        assert_eq!(run(&session, &[("scale", line(&[4.0]))]).unwrap(), line(&[5.0, 41.0]));
        assert_eq!(run(&session, &[("scale", line(&[0.0, 1.0]))]).unwrap(), line(&[1.0, 11.0]));
        for shape in [[1, 2], [2, 1]] {
            let y = run(&session, &[("shape", ints(&[2], &shape))]).unwrap();
            assert_eq!(y.shape(), shape.map(|len| len as usize));
        }
        assert_eq!(run(&session, &[]).unwrap(), line(&[3.0, 21.0]));
    }
}

#[test]
fn a_default_that_is_not_fed_is_a_weight() {
    let (session, spy) = Spy::on(&scaled(), "");
    run(&session, &[]).unwrap();
    assert_eq!(spy.lowered.lock().unwrap()[0].inputs().len(), 1);
}

#[test]
fn only_a_declared_input_of_the_declared_type_can_be_fed() {
    let session = session(&scaled(), "");
    assert!(matches!(run(&session, &[("bias", line(&[0.0]))]), Err(Error::UnknownInput { .. })));
    let twice = [("scale", line(&[0.0])), ("scale", line(&[0.0]))];
    assert!(matches!(run(&session, &twice), Err(Error::RepeatedInput { .. })));
    let message = run(&session, &[("scale", ints(&[1], &[3]))]).unwrap_err().to_string();
    assert!(message.contains("`scale` is int64[1]"), "{message}");
}
