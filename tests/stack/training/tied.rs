//! A weight and its stored copy train as one.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Loss, Model, Optimizer, Tensor};

use super::{Batch, assert_close, builder, numbers, scaled};
use crate::support::{ints, model};

pub(super) fn transposed(matrix: &Tensor) -> Tensor {
    let (&[rows, columns], values) = (matrix.shape(), matrix.as_slice::<f32>().unwrap()) else {
        panic!("it is a matrix");
    };
    let values = (0..rows * columns).map(|at| values[at % rows * columns + at / rows]);
    Tensor::new([columns, rows], values.collect()).unwrap()
}

fn language_model(table: &Tensor, copy: Option<&Tensor>, last: &str) -> Vec<u8> {
    let writer = ModelWriter::new(18).input("ids", DType::I64, &["rows"]).weight("table", table);
    let writer = copy.into_iter().fold(writer, |writer, copy| writer.weight("copy", copy));
    writer.nodes(&format!("e = Gather table ids\nh = Tanh e\n{last}")).finish(&["y", "h"])
}

fn batch() -> Batch<'static> {
    Batch::new(&[("ids", ints(&[4], &[0, 3, 3, 5]))], ints(&[4], &[1, 2, 0, 5]))
}

#[test]
fn a_copy_trains_as_the_weight_itself_would_and_is_saved_equal() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, path) = (folder.path().join("run"), folder.path().join("m.onnx"));
    for (shape, options) in
        [([6, 4], ""), ([6, 6], "deviceCount = 2"), ([300, 260], "memory = '64MiB'")]
    {
        let table = scaled(&shape, 0.1);
        let start = |bytes: &[u8]| {
            builder(Loss::CrossEntropy, Optimizer::sgd(0.5).momentum(0.5), options)
                .build(model(bytes))
                .unwrap()
        };
        let mut shared = start(&language_model(&table, None, "y = Gemm h table transB=1"));
        (0..2).for_each(|_| _ = batch().step(&mut shared));
        for (is_transposed, last) in
            [(true, "y = MatMul h copy"), (false, "y = Gemm h copy transB=1")]
        {
            let copy_of = |own: &Tensor| if is_transposed { transposed(own) } else { own.clone() };
            let bytes = language_model(&table, Some(&copy_of(&table)), last);
            let (mut first, mut second) = (start(&bytes), start(&bytes));
            let plan = batch().try_plan(&mut first).unwrap();
            assert_eq!((plan.trained.len(), plan.tied[0].transposed), (1, is_transposed));
            batch().step(&mut first);
            first.checkpoint(&checkpoint, &Default::default()).unwrap();
            second.resume(&checkpoint).unwrap();
            batch().step(&mut second);
            second.save(&path).unwrap();
            let saved = Model::open(&path).unwrap();
            let [new, copy] =
                ["table", "copy"].map(|own| saved.weights().get(own).unwrap().to_tensor().unwrap());
            assert_close(&numbers(&new), &numbers(&shared.weight("table").unwrap()), last);
            assert!(
                new != table && copy == copy_of(&new) && copy == second.weight("copy").unwrap()
            );
        }
    }
}

#[test]
fn a_pattern_for_either_applies_to_both_and_untying_parts_them() {
    let table = scaled(&[6, 4], 0.5);
    let bytes = language_model(&table, Some(&transposed(&table)), "y = MatMul h copy");
    let plain = builder(Loss::CrossEntropy, Optimizer::sgd(0.5), "");
    let mut frozen = plain.clone().freeze("copy").build(model(&bytes)).unwrap();
    assert!(matches!(batch().try_step(&mut frozen), Err(serigraph::Error::NothingToTrain)));
    let aside = Batch(batch().0, Some(ints(&[4], &[1, 2, 0, 3])));
    for (builder, model, stay_equal) in [
        (plain.clone().train_only("copy"), model(&bytes), true),
        (plain.clone().output("h"), model(&bytes), true),
        (plain, model(&bytes).untied().unwrap(), false),
    ] {
        let mut trainer = builder.build(model).unwrap();
        aside.step(&mut trainer);
        let [new, copy] = ["table", "copy"].map(|name| trainer.weight(name).unwrap());
        assert!(new != table && (copy == transposed(&new)) == stay_equal);
    }
}
