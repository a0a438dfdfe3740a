//! Models that end in a sigmoid.

use serigraph::DType;

use super::{floats, noise, tensor};
use crate::{Folder, array};

const ROWS: usize = 200;

/// Its rows are points, whose class is the quarter that they lie in.
fn with_points(last: &str) -> (Folder, Vec<usize>) {
    let folder = Folder::for_training();
    let weights = [("w", tensor(DType::F32, &[2, 3], noise)), ("b", floats(&[3], &[0.1]))];
    folder.model("gate.onnx", &format!("z = Gemm x w b; {last}"), &weights);
    folder.save("x.npy", &tensor(DType::F32, &[ROWS, 2], |at| 30.0 * noise(at + 1)));
    let side = |at: usize| usize::from(noise(at + 1) > 0.0);
    (folder, (0..ROWS).map(|row| 2 * side(2 * row) + side(2 * row + 1)).collect())
}

fn outputs(folder: &Folder) -> Vec<f32> {
    folder.exits(0, "run out.onnx -i x.npy -o scores");
    array::<f32>(&folder.read("scores/y.npy")).1
}

#[test]
fn a_new_head_for_classes_learns_behind_the_sigmoid_and_ends_in_a_softmax() {
    for last in ["y = Sigmoid z", "s = Sigmoid z; y = Flatten s"] {
        let (folder, classes) = with_points(last);
        folder.save("named.npy", &tensor(DType::I64, &[ROWS], |row| classes[row] as f64));
        folder.save(
            "hot.npy",
            &tensor(DType::U8, &[ROWS, 4], |at| f64::from(classes[at / 4] == at % 4)),
        );
        for target in ["named.npy", "hot.npy"] {
            let flags = "--new-head 4 --lr 0.1 --epochs 30 --checkpoint c --overwrite-checkpoint";
            folder.train(&format!("gate.onnx -i x.npy --target {target} {flags}"));
            let y = outputs(&folder);
            let right = y.chunks(4).zip(&classes).filter(|(row, class)| row[**class] > 0.5).count();
            assert!(right * 100 >= ROWS * 97, "{right} with {target}");
            assert!(y.chunks(4).all(|row| (row.iter().sum::<f32>() - 1.0).abs() < 1e-5));
            let trained = folder.read("out.onnx");
            folder.train("gate.onnx --new-head 4 --epochs 0 --resume c");
            assert!(folder.read("out.onnx") == trained);
        }
    }
}

#[test]
fn labels_in_the_shape_of_the_output_get_a_binary_cross_entropy() {
    let (folder, classes) = with_points("y = Sigmoid z");
    for (labels, shape) in [(2, &[ROWS, 2][..]), (1, &[ROWS])] {
        let label = |at: usize| classes[at / labels] >> (at % labels) & 1 == 1;
        folder.save("t.npy", &tensor(DType::I64, shape, |at| f64::from(label(at))));
        let report = folder.train(&format!(
            "gate.onnx -i x.npy --target t.npy --new-head {labels} --lr 0.1 --epochs 20"
        ));
        assert_eq!(report["plan"]["loss"], "binary-cross-entropy");
        let right =
            outputs(&folder).iter().enumerate().filter(|(at, y)| (**y > 0.5) == label(*at)).count();
        assert!(right * 100 >= ROWS * labels * 97, "{right} of {labels} labels");
    }
    assert_eq!(folder.json("plan gate.onnx --new-head 1 --json")["loss"], "binary-cross-entropy");
    folder.save("t.npy", &floats(&[ROWS, 3], &[2.0]));
    folder.refuses_to_train(
        "gate.onnx -i x.npy --target t.npy -o new.onnx",
        "each label's probability",
    );
}
