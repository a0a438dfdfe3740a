//! Winograd's method is used where its errors are harmless, and only there.

use std::sync::Arc;

use serigraph::graph::Op;
use serigraph::graph::passes::{Sensitivity, sensitivities};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Loss, Model, Optimizer, Tensor};

use crate::support::{Spy, floats, ints, scalar, session};
use crate::training;

const IMAGE: [usize; 4] = [1, 32, 16, 16];
const FILTERS: [usize; 4] = [32, 32, 3, 3];
const DIRECT: &str = "enableWinograd = false\n";

fn mapped(tensor: &Tensor, map: impl Fn(usize, f32) -> f32) -> Tensor {
    let values = tensor.as_slice::<f32>().unwrap().iter().enumerate();
    Tensor::new(tensor.info().shape(), Vec::from_iter(values.map(|(at, &x)| map(at, x)))).unwrap()
}

/// `c` is the convolution of `x` by `filters`, and `nodes` make `y` of it. `mix` is pointwise.
fn model(filters: &Tensor, nodes: &str) -> Vec<u8> {
    ModelWriter::new(23)
        .input("x", DType::F32, &["rows", "32", "16", "16"])
        .weight("w", filters)
        .weight("mix", &floats(&[32, 32, 1, 1]))
        .weight("gain", &mapped(&floats(&[32]), |_, x| x + 2.0))
        .weight("half", &scalar(0.5))
        .nodes(&format!("c = Conv x w pads=1,1,1,1; {nodes}").replace("; ", "\n"))
        .finish(&["y"])
}

fn run(model: &[u8], options: &str, x: &Tensor) -> Vec<f64> {
    let outputs = session(model, options).run([("x", x)]).unwrap();
    outputs.get("y").unwrap().scalars().map(|y| y.to_f64()).collect()
}

fn is_direct(model: &[u8], options: &str, x: &Tensor) -> bool {
    run(model, options, x) == run(model, &format!("{DIRECT}{options}"), x)
}

#[test]
fn the_layers_of_usual_networks_keep_it() {
    for nodes in [
        "n = BatchNormalization c gain gain gain gain; s = Add n x; r = Relu s; \
         p = MaxPool r kernel_shape=2,2; y = GlobalAveragePool p",
        "r = LeakyRelu c; y = Conv r mix",
        "r = HardSwish c; y = Conv r mix",
        "s = Sigmoid c; r = Mul c s; y = Conv r mix",
    ] {
        assert!(!is_direct(&model(&floats(&FILTERS), nodes), "", &floats(&IMAGE)), "{nodes}");
    }
}

#[test]
fn a_result_that_is_shown_or_magnified_does_not() {
    for nodes in [
        "y = Relu c",
        "f = Floor c; m = Conv c mix; y = Add f m",
        "m = Conv c mix; s = Sign m; y = Mul s m",
        "a = Abs c; r = Sqrt a; y = Conv r mix",
        "n = InstanceNormalization c gain gain; y = Conv n mix",
        "t = ThresholdedRelu c; y = Conv t mix",
        "m = Conv c mix; q = QuantizeLinear m half; f = Cast q to=1; y = Add f m",
    ] {
        assert!(is_direct(&model(&floats(&FILTERS), nodes), "", &floats(&IMAGE)), "{nodes}");
    }
}

#[test]
fn a_stage_knows_what_later_ones_do() {
    let options = "deviceCount = 2\nvirtualGraphMode = 'Manual'";
    for (reader, direct) in [("Floor", true), ("Relu", false)] {
        let nodes = format!(
            "m = Conv c mix __ipu_number=0; f = {reader} m __ipu_number=1; y = Add f m __ipu_number=1"
        );
        let model = model(&floats(&FILTERS), &nodes);
        assert_eq!(is_direct(&model, options, &floats(&IMAGE)), direct, "{reader}");
    }
}

#[test]
fn whole_numbers_stay_whole() {
    let [x, w] = [IMAGE, FILTERS].map(|shape| mapped(&floats(&shape), |_, x| (9.0 * x).round()));
    let sums = run(&model(&w, "r = Relu c; y = Conv r w"), "", &x);
    assert!(sums.iter().all(|sum| sum.fract() == 0.0));
}

#[test]
fn a_large_pixel_reaches_only_the_windows_that_hold_it() {
    let model = model(&floats(&FILTERS), "y = Conv c mix");
    let clean = run(&model, DIRECT, &floats(&IMAGE));
    for large in [1e20, -9999.0] {
        for pixel in [0, 5 * 16 + 6, 255] {
            let x = mapped(&floats(&IMAGE), |at, x| if at == pixel { large } else { x });
            for (at, (y, clean)) in run(&model, "", &x).iter().zip(&clean).enumerate() {
                let is_near =
                    (at / 16 % 16).abs_diff(pixel / 16).max((at % 16).abs_diff(pixel % 16)) < 2;
                assert!(is_near || (y - clean).abs() < 1e-3, "{large} at {pixel}: {y} for {clean}");
            }
        }
    }
}

#[test]
fn training_keeps_it() {
    let nodes = "r = Relu c; p = MaxPool r kernel_shape=2,2; d = Conv p w pads=1,1,1,1; \
                 e = Relu d; g = GlobalAveragePool e; y = Flatten g";
    let model = model(&mapped(&floats(&FILTERS), |_, w| w / 16.0), nodes);
    let (x, spy) = (floats(&IMAGE), Arc::new(Spy::default()));
    let builder =
        training::builder(Loss::CrossEntropy, Optimizer::sgd(0.1), "").backend(spy.clone());
    let mut trainer = builder.build(Model::from_bytes(model).unwrap()).unwrap();
    trainer.step([("x", &x)], Some(ints(&[1], &[3]).view())).unwrap();
    let mut found = Vec::new();
    for graph in spy.lowered.lock().unwrap().iter() {
        let all = sensitivities(graph);
        let convolutions = graph
            .nodes()
            .iter()
            .filter(|node| matches!(node.op(), Op::Conv { .. } | Op::FilterGradient { .. }));
        found.extend(convolutions.map(|node| all[node.result().index()]));
    }
    // Two layers, the gradients of their filters, and that of the second's input.
    assert!(found.len() >= 5 && found.iter().all(|&own| own == Sensitivity::Blended), "{found:?}");
}
