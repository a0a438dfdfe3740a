//! Convolutional networks, whose gradients have kernels of their own.

use std::sync::Arc;

use serigraph::device::ReferenceBackend;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Loss, Optimizer};

use super::{Batch, builder, scaled};
use crate::support::ints;

#[test]
fn a_convolutional_network_learns_as_on_the_reference_evaluator() {
    let mut writer = ModelWriter::new(20).input("x", DType::F32, &["rows", "3", "14", "13"]);
    for (name, shape) in [
        ("stem", [8, 3, 3, 3]),
        ("square", [8, 8, 3, 3]),
        ("each", [8, 1, 3, 3]),
        ("skip", [8, 8, 1, 1]),
        ("up", [8, 3, 3, 2]),
        ("halves", [4, 3, 2, 2]),
    ] {
        writer = writer.weight(name, &scaled(&shape, 0.3));
    }
    let nodes = "a = Conv x stem bias pads=1,1,1,1
        b = Relu a
        c = MaxPool b kernel_shape=3,3 strides=2,2 pads=1,1,1,1
        d = Conv c square pads=1,1,1,1
        e = Tanh d
        f = Conv e each group=8 strides=2,2 pads=1,1,1,1
        g = Conv c skip strides=2,2
        h = Add f g
        i = ConvTranspose h up group=2 strides=2,2
        j = AveragePool i kernel_shape=2,2
        k = Conv j halves group=2
        l = GlobalAveragePool k
        logits = Flatten l";
    let bytes = writer.weight("bias", &scaled(&[8], 0.1)).nodes(nodes).finish(&["logits"]);
    let batch = Batch(vec![("x", scaled(&[2, 3, 14, 13], 0.7))], Some(ints(&[2], &[3, 0])));
    let trainer = || builder(Loss::CrossEntropy, Optimizer::sgd(0.1), "");
    let plain = batch.run(trainer().backend(Arc::new(ReferenceBackend::new())), &bytes);
    batch.run(trainer(), &bytes).assert_is(&plain, "on the CPU");
}
