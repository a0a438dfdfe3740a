//! Which weights train, and what is saved.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Loss, Model, Optimizer, Reason, Session, Tensor, TrainerBuilder};

use super::{Batch, assert_close, builder, classifier, numbers, scaled, unplaced};
use crate::support::{floats, model, named, scalar};

fn trained(builder: TrainerBuilder, model: Model, batch: &Batch<'_>) -> String {
    let mut trainer = builder.build(model).unwrap();
    let planned = batch.try_plan(&mut trainer).unwrap().trained;
    batch.step(&mut trainer);
    for (name, old) in trainer.model().weights().iter() {
        let is_new = trainer.weight(name.as_str()).unwrap() != old.to_tensor().unwrap();
        assert_eq!(is_new, planned.contains(name), "{name}");
    }
    Vec::from_iter(planned.iter().map(|name| name.as_str())).join(" ")
}

#[test]
fn a_pattern_freezes_weights_by_their_own_names_or_by_their_users() {
    let (bytes, batch) = (classifier(8, unplaced), Batch::of_text(4, 3));
    let with = |patterns: &[&str]| {
        let builder = builder(Loss::CrossEntropy, Optimizer::adamw(0.1), "");
        patterns.iter().fold(builder, |builder, pattern| builder.freeze(*pattern))
    };
    let left = |patterns: &[&str]| trained(with(patterns), model(&bytes), &batch);
    assert_eq!(left(&["[bg]?"]), "table w0 w1 w2 w3 head");
    assert_eq!(left(&["[bg]?", "tab", "p[01]", "logits"]), "w2 w3");
    assert!(matches!(with(&["w4"]).build(model(&bytes)), Err(Error::NothingFrozen { .. })));
    let mut idle = with(&["*"]).build(model(&bytes)).unwrap();
    assert!(matches!(batch.try_step(&mut idle), Err(Error::NothingToTrain)));
}

#[test]
fn only_the_named_weights_train_unless_they_are_frozen() {
    let (bytes, batch) = (classifier(8, unplaced), Batch::of_text(4, 3));
    let head = builder(Loss::CrossEntropy, Optimizer::adamw(0.1), "").train_only("logits");
    assert_eq!(trained(head.clone(), model(&bytes), &batch), "head");
    let more = head.clone().freeze("w1").train_only("w?");
    assert_eq!(trained(more, model(&bytes), &batch), "w0 w2 w3 head");
    assert!(matches!(head.train_only("w4").build(model(&bytes)), Err(Error::NothingFrozen { .. })));
}

#[test]
fn weights_before_a_quantizer_are_left_out_and_counted() {
    let nodes = "h = Add x early\nq s z = DynamicQuantizeLinear h\nm = MatMulInteger q levels z\n\
                 c = Cast m to=1\np = Mul c s\ny = Add p late";
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "2"])
        .weight("early", &floats(&[2]))
        .weight("levels", &Tensor::new([2, 2], vec![1i8, 2, 3, 4]).unwrap())
        .weight("late", &floats(&[2]));
    let bytes = writer.nodes(nodes).finish(&["y"]);
    let batch = Batch::new(&[("x", floats(&[4, 2]))], None);
    let builder = builder(Loss::Model, Optimizer::sgd(0.1), "").also_train("early");
    assert_eq!(trained(builder.clone(), model(&bytes), &batch), "late");
    let plan = |builder: TrainerBuilder| batch.try_plan(&mut builder.build(model(&bytes)).unwrap());
    let text = plan(builder.clone()).unwrap().to_string();
    assert!(text.contains("0 frozen") && text.contains("1 weight before a quantiser"), "{text}");
    assert!(matches!(plan(builder.freeze("late")), Err(Error::Quantized { weights: 1 })));
}

#[test]
fn a_stored_mask_survives_weight_decay_and_is_no_weight() {
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "3"])
        .weight("mask", &Tensor::new([3], vec![0.0, 0.0, f32::NEG_INFINITY]).unwrap());
    let batch = Batch::new(&[("x", floats(&[4, 3]))], floats(&[4, 3]));
    let builder = builder(Loss::MeanSquaredError, Optimizer::lamb(0.1), "");
    let layer = writer.clone().weight("w", &floats(&[3, 3]));
    let bytes = layer.nodes("p = MatMul x w\ns = Add p mask\ny = Softmax s").finish(&["y"]);
    assert_eq!(trained(builder.clone(), model(&bytes), &batch), "w");
    let bytes = writer.nodes("s = Add x mask\ny = Softmax s").finish(&["y"]);
    let mut idle = builder.build(model(&bytes)).unwrap();
    assert!(matches!(batch.try_step(&mut idle), Err(Error::NoWeights)));
}

#[test]
fn weights_in_constant_nodes_train_resume_and_are_saved_as_initializers_are() {
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "30"])
        .weight("v", &scaled(&[30, 3], 0.1))
        .weight("b", &floats(&[3]))
        .weight("w", &floats(&[3, 2]))
        .nodes("p = MatMul x v\nq = Add p b\ny = MatMul q w");
    let batch = Batch::new(&[("x", floats(&[4, 30]))], floats(&[4, 2]));
    let builder = builder(Loss::MeanSquaredError, Optimizer::adamw(0.1), "").freeze("w");
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, path) = (folder.path().join("checkpoint"), folder.path().join("m.onnx"));
    let [plain, constant] = [writer.clone(), writer.weights_as_constants()].map(|writer| {
        let bytes = writer.finish(&["y"]);
        assert_eq!(trained(builder.clone(), model(&bytes), &batch), "v b");
        let [mut first, mut second] =
            [(); 2].map(|()| builder.clone().build(model(&bytes)).unwrap());
        batch.step(&mut first);
        first.checkpoint(&checkpoint, &Default::default()).unwrap();
        second.resume(&checkpoint).unwrap();
        batch.step(&mut second);
        second.save(&path).unwrap();
        numbers(Session::open(&path).unwrap().run(named(&batch.0)).unwrap().get("y").unwrap())
    });
    assert_eq!(plain, constant);
}

#[test]
fn scalars_and_what_the_loss_does_not_reach_stay_and_shared_weights_are_listed() {
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "3"])
        .weight("same", &floats(&[3]))
        .weight("w", &floats(&[3, 1]))
        .weight("b", &floats(&[1]))
        .weight("half", &scalar(0.5))
        .weight("aside", &scaled(&[3], 2.0));
    let nodes = "a = Mul x same\nc = Add a same\nd = Mul c half\ny = Gemm d w b\nz = Mul x aside";
    let bytes = writer.nodes(nodes).finish(&["y", "z"]);
    let batch = Batch::new(&[("x", floats(&[4, 3]))], None);
    let builder = builder(Loss::Model, Optimizer::adamw(0.1), "");
    assert_eq!(trained(builder.clone(), model(&bytes), &batch), "w b");
    let left = batch.try_plan(&mut builder.clone().build(model(&bytes)).unwrap()).unwrap();
    let left = Vec::from_iter(left.left_alone.iter().map(|own| (own.name.as_str(), own.reason)));
    assert_eq!(
        left,
        [("same", Reason::Input), ("half", Reason::Scalar), ("aside", Reason::Unreached)]
    );
    let builder = builder.also_train("[ac]");
    assert_eq!(trained(builder.clone(), model(&bytes), &batch), "same w b");
    assert_eq!(trained(builder.clone().output("z"), model(&bytes), &batch), "aside");
    assert!(matches!(
        builder.clone().output("v").build(model(&bytes)),
        Err(Error::UnknownOutput { .. })
    ));
    let plan = |model| batch.try_plan(&mut builder.clone().build(model).unwrap()).unwrap();
    assert!(plan(model(&bytes)).to_string().contains("same (2 uses)"));
    let untied = plan(model(&bytes).untied().unwrap());
    assert_eq!((untied.shared.len(), untied.trained.len()), (0, 4));
}

#[test]
fn the_saved_model_gives_the_loss_that_the_trainer_reached() {
    let (bytes, batch) = (classifier(8, unplaced), Batch::of_text(4, 3));
    let batch = Batch(batch.0, Some(floats(&[4, 5])));
    let builder = builder(Loss::MeanSquaredError, Optimizer::lamb(0.05), "memory = '64MiB'");
    let mut trainer = builder.build(model(&bytes)).unwrap();
    let losses = Vec::from_iter((0..30).map(|_| batch.step(&mut trainer).loss()));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trained.onnx");
    trainer.save(&path).unwrap();
    let outputs = Session::open(&path).unwrap().run(named(&batch.0)).unwrap();
    let [y, target] = [outputs.get("logits").unwrap(), batch.1.as_ref().unwrap()].map(numbers);
    let loss = y.iter().zip(target).map(|(y, target)| (y - target).powi(2) / 20.0).sum();
    assert_close(&[loss], &[batch.evaluate(&mut trainer).loss()], "the saved model");
    assert!(loss < losses[0] / 4.0, "{losses:?}");
}

#[test]
fn a_float64_model_trains_in_float64() {
    let double = |value: f64| Tensor::new([1, 2], vec![value; 2]).unwrap();
    let writer =
        ModelWriter::new(18).input("x", DType::F64, &["rows", "2"]).weight("w", &double(1.0));
    let bytes = writer.nodes("y = Mul x w").finish(&["y"]);
    let mut trainer = builder(Loss::Model, Optimizer::sgd(1.0), "").build(model(&bytes)).unwrap();
    Batch::new(&[("x", double(2e-12))], None).step(&mut trainer);
    assert_eq!(trainer.weight("w").unwrap(), double(1.0 - 1e-12));
}
