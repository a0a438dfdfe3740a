//! A model with a new head or untied weights is a model like any other.

use serigraph::{Executable, Loss, Model, Optimizer, Session};

use super::{assert_close, builder, classifier, numbers};
use crate::support::{self, ints, model};

#[test]
fn an_edited_model_is_exported_trained_saved_and_run() {
    let (ids, classes) = (ints(&[2, 3], &[1, 2, 3, 7, 8, 9]), ints(&[2], &[2, 0]));
    let logits =
        |session: Session| numbers(session.run([("ids", &ids)]).unwrap().get("logits").unwrap());
    let edited = model(&classifier(32, |_| String::new())).with_new_head(None, 3, 1).unwrap();
    let (session, mut file) =
        (support::builder("").build(edited.untied().unwrap()).unwrap(), Vec::new());
    session.export([("ids", &ids)], &mut file).unwrap();
    let executable = Executable::from_bytes(&file).unwrap();
    let carried = executable.model().unwrap();
    assert_eq!(logits(support::builder("").load(executable).unwrap()), logits(session));

    let mut trainer = builder(Loss::CrossEntropy, Optimizer::sgd(0.01), "").build(carried).unwrap();
    let before = trainer.step([("ids", &ids)], Some(classes.view())).unwrap().loss();
    let after = trainer.evaluate([("ids", &ids)], Some(classes.view())).unwrap().loss();
    assert!(after < before);

    let folder = tempfile::tempdir().unwrap();
    trainer.save(folder.path().join("m.onnx")).unwrap();
    let saved = Model::from_bytes(std::fs::read(folder.path().join("m.onnx")).unwrap()).unwrap();
    let scores = logits(support::builder("").build(saved).unwrap());
    let loss =
        |row: &[f64], class: usize| row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[class];
    assert_close(
        &[(loss(&scores[..3], 2) + loss(&scores[3..], 0)) / 2.0],
        &[after],
        "the saved model",
    );
}
