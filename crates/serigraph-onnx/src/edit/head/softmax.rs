//! Ends a new head that has learnt to choose one class in a softmax.

use super::NEW_SIGMOID;
use crate::edit::Edit;
use crate::parameters::wiring::LONGEST_DETOUR;
use crate::{Model, OnnxError};

/// Before this opset, a softmax spans all the axes from its own on.
const FIRST_WITH_ONE_AXIS: i64 = 13;

#[doc(hidden)]
impl Model {
    /// Whether a new head was put before a `Sigmoid`.
    pub fn has_new_sigmoid(&self) -> bool {
        self.metadata.custom.contains_key(NEW_SIGMOID)
    }

    /// The same model with a softmax along `axis` of `output`, in place of the `Sigmoid` that a new
    /// head was put before. The sigmoids of several high scores would all round to 1.
    pub fn with_softmax(&self, output: &str, axis: i64) -> Result<Self, OnnxError> {
        let marked = self.metadata.custom.get(NEW_SIGMOID).cloned().unwrap_or_default();
        let mut edit = Edit::new(self)?;
        edit.mark(NEW_SIGMOID, None);
        let maker = |name: &str| self.nodes.iter().find(|node| node.output == [name]);
        let way = std::iter::successors(maker(output), |node| maker(node.input.first()?));
        let sigmoid = way.take(LONGEST_DETOUR).find(|node| node.op_type == "Sigmoid");
        let sigmoid = sigmoid.filter(|node| node.output[0] == marked && node.input.len() == 1);
        let (Some(sigmoid), Some(step)) = (sigmoid, edit.maker(&marked)) else {
            return edit.finish();
        };
        let (scores, has_softmax) =
            (&sigmoid.input[0], axis == -1 || self.opset >= FIRST_WITH_ONE_AXIS);
        if has_softmax && marked == output {
            *step = step.neighbour("Softmax", &[scores], output).with_int("axis", axis);
            return edit.finish();
        }
        *step = step.neighbour("Identity", &[scores], &marked);
        let shaped = edit.fresh_name("head.scores");
        if let Some(last) = edit.maker(output).filter(|_| has_softmax) {
            last.outputs[0] = shaped.clone();
            let softmax = last.neighbour("Softmax", &[&shaped], output).with_int("axis", axis);
            edit.insert_after(output, softmax);
        }
        edit.finish()
    }
}
