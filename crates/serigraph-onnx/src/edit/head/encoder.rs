//! Adds pooling and a linear layer to an encoder.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};

use super::Head;
use crate::Model;
use crate::edit::{Edit, Step, declaration, wire_type};
use crate::error::{Refusal, refuse};
use crate::file::wire::{changed, number};

const MASK: &str = "attention_mask";

/// Added to the count of a row's tokens, which it changes only if that is zero.
const LEAST_COUNT: f64 = 1e-9;

/// Which of a row's tokens make its vector.
#[derive(Clone, Copy, Debug)]
pub enum Pooling {
    /// All of them, averaged.
    Mean,
    /// The first.
    First,
    /// The last.
    Last,
}

/// Appends nodes beside the one that makes the features.
struct Tail<'e, 'm> {
    edit: &'e mut Edit<'m>,
    last: Step,
    dtype: DType,
}

impl Tail<'_, '_> {
    fn node(
        &mut self,
        operator: &str,
        inputs: &[&str],
        finish: impl FnOnce(Step) -> Step,
    ) -> String {
        let output = self.edit.fresh_name(&format!("head/{operator}"));
        self.edit.append(finish(self.last.neighbour(operator, inputs, &output)));
        output
    }

    fn cast(&mut self, x: &str) -> String {
        let to = wire_type(self.dtype);
        self.node("Cast", &[x], |step| step.with_int("to", to))
    }

    /// An operator whose axes were an attribute until the opset `since`. A reduction drops them.
    fn along(
        &mut self,
        operator: &str,
        since: i64,
        x: &str,
        axes: &[i64],
    ) -> Result<String, Refusal> {
        let dropping = |step: Step| match operator.starts_with("Reduce") {
            true => step.with_int("keepdims", 0),
            false => step,
        };
        if self.edit.model.opset < since {
            return Ok(self.node(operator, &[x], |step| dropping(step.with_ints("axes", axes))));
        }
        let axes = self.edit.add_weight("head.axes", &Tensor::new([axes.len()], axes.to_vec())?);
        Ok(self.node(operator, &[x, &axes], dropping))
    }

    /// The mean of the tokens of `x` that `pooling` takes. Rows are padded at their ends.
    fn masked_mean(&mut self, x: &str, pooling: Pooling) -> Result<String, Refusal> {
        let mut mask = self.cast(MASK);
        if let Pooling::First | Pooling::Last = pooling {
            let axis = self.edit.add_weight("head.axis", &Tensor::new([], vec![1i64])?);
            let is_last = i64::from(matches!(pooling, Pooling::Last));
            let passed = self.node("CumSum", &[&mask, &axis], |it| {
                it.with_int("exclusive", 1).with_int("reverse", is_last)
            });
            let has_passed = self.node("Sign", &[&passed], |step| step);
            let others = self.node("Mul", &[&mask, &has_passed], |step| step);
            mask = self.node("Sub", &[&mask, &others], |step| step);
        }
        let mask = self.along("Unsqueeze", 13, &mask, &[2])?;
        let kept = self.node("Mul", &[x, &mask], |step| step);
        let total = self.along("ReduceSum", 13, &kept, &[1])?;
        let count = self.along("ReduceSum", 13, &mask, &[1])?;
        let least =
            Tensor::from_fn(TensorInfo::scalar(self.dtype), |_| Scalar::Float(LEAST_COUNT))?;
        let least = self.edit.add_weight("head.least_count", &least);
        let count = self.node("Add", &[&count, &least], |step| step);
        Ok(self.node("Div", &[&total, &count], |step| step))
    }
}

/// Adds a head to the output at `position`. Its logits become the first output.
pub(super) fn append(mut edit: Edit<'_>, position: usize, head: Head) -> Result<Model, Refusal> {
    let (model, trials) = (edit.model, edit.model.trials()?);
    let (name, info) = (model.outputs[position].as_str(), &trials[0].1[position]);
    let axis = match info.rank() {
        2..=4 if !info.dtype().is_float() => {
            refuse!("it holds {}; name an output of floats", info.dtype())
        }
        2 | 4 => 1,
        3 => 2,
        rank => refuse!(
            "it has {rank} axes; name an output of [rows, width], [rows, tokens, width] or \
             [rows, channels, height, width]"
        ),
    };
    let width = info.shape()[axis];
    if trials.iter().any(|(_, outputs)| outputs[position].shape().get(axis) != Some(&width)) {
        refuse!(
            "its axis {axis} varies with the inputs; name an output with a fixed number of features"
        );
    }
    let mask =
        model.inputs.iter().find(|input| input.name().as_str() == MASK).filter(|_| axis == 2);
    let unfit = || {
        Refusal(format!(
            "its tokens are not those of `{MASK}`, so they cannot be averaged; name a pooled output"
        ))
    };
    if mask.is_some_and(|mask| mask.dims().is_none_or(|dims| dims.len() != 2)) {
        return Err(unfit());
    }

    // Sums over many tokens would lose too much in 16 bits.
    let dtype = if info.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let last = edit.maker(name).cloned().unwrap_or_default();
    let mut tail = Tail { edit: &mut edit, last, dtype };
    let features = if info.dtype() == dtype { name.into() } else { tail.cast(name) };
    let pooled = match info.rank() {
        2 => features,
        3 if mask.is_some() => tail.masked_mean(&features, Pooling::Mean)?,
        3 => tail.along("ReduceMean", 18, &features, &[1])?,
        _ => tail.along("ReduceMean", 18, &features, &[2, 3])?,
    };
    let last = tail.last;
    let [weight, bias] =
        head.add_weights(&mut edit, dtype, &[head.classes, width], &[head.classes])?;
    let logits = edit.fresh_name("logits");
    edit.append(last.neighbour("Gemm", &[&pooled, &weight, &bias], &logits).with_int("transB", 1));

    let mut rows = None;
    for (_, declared) in edit.outputs.iter().filter(|(output, _)| output == name) {
        changed(declared, &[2, 1, 2, 1], &mut |dim| rows.get_or_insert(dim.to_vec()).clone());
    }
    let dims = [rows.unwrap_or_default(), number(1, head.classes as i64)];
    edit.outputs.insert(0, (logits.clone(), declaration(&logits, dtype, dims.into_iter())));
    let edited = edit.finish()?;
    if mask.is_some() && edited.trial(trials[0].0).is_err() {
        return Err(unfit());
    }
    Ok(edited)
}

/// Makes the first output one vector for each row of the tokens' output `name`.
pub(super) fn pool(mut edit: Edit<'_>, name: &str, pooling: Pooling) -> Result<Model, Refusal> {
    let last = edit.maker(name).cloned().unwrap_or_default();
    let mut tail = Tail { edit: &mut edit, last, dtype: DType::F32 };
    let features = tail.cast(name);
    let pooled = tail.masked_mean(&features, pooling)?;
    let declared = declaration(&pooled, DType::F32, [Vec::new(), Vec::new()].into_iter());
    edit.outputs.insert(0, (pooled, declared));
    Ok(edit.finish()?)
}
