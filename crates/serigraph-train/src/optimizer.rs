//! An optimizer's kind and settings.

use std::fmt;

use serigraph_core::DType;
use serigraph_options::{OptimizerStateType, SessionOptions};

use crate::TrainError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Sgd,
    AdamW,
    Lamb,
}

/// How gradients become new weights. The formulas and defaults of SGD and AdamW are PyTorch's.
///
/// ```
/// use serigraph_train::Optimizer;
///
/// let optimizer = Optimizer::adamw(2e-5).weight_decay(0.1).clip_norm(1.0);
/// assert!(optimizer.check().is_ok());
/// assert!(optimizer.momentum(0.9).check().is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(crate) kind: Kind,
    pub(crate) learning_rate: f64,
    pub(crate) weight_decay: f64,
    pub(crate) clip_norm: Option<f64>,
    momentum: Option<f64>,
    betas: Option<(f64, f64)>,
    epsilon: Option<f64>,
}

impl Optimizer {
    fn new(kind: Kind, learning_rate: f64, weight_decay: f64) -> Self {
        let (clip_norm, momentum, betas, epsilon) = (None, None, None, None);
        Self { kind, learning_rate, weight_decay, clip_norm, momentum, betas, epsilon }
    }

    /// Stochastic gradient descent, with no momentum and no weight decay.
    pub fn sgd(learning_rate: f64) -> Self {
        Self::new(Kind::Sgd, learning_rate, 0.0)
    }

    /// AdamW, with betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of 0.01.
    pub fn adamw(learning_rate: f64) -> Self {
        Self::new(Kind::AdamW, learning_rate, 0.01)
    }

    /// LAMB: AdamW's step with an epsilon of 1e-6, scaled for each weight to that weight's norm.
    pub fn lamb(learning_rate: f64) -> Self {
        Self::new(Kind::Lamb, learning_rate, 0.01)
    }

    /// Sets the share of its last step that SGD keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum: Some(momentum), ..self }
    }

    /// Sets the shares that AdamW and LAMB keep of the gradient's mean, and of its square's.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: Some((first, second)), ..self }
    }

    /// Sets what AdamW and LAMB add to their divisor.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// Sets the weight decay. SGD adds it to the gradient, and the others apply it to the weight,
    /// unless `paddleSettings.weightDecayMode` says otherwise.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Scales the gradients down whenever the norm of them all exceeds `norm`.
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// `sgd`, `adamw` or `lamb`.
    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::Sgd => "sgd",
            Kind::AdamW => "adamw",
            Kind::Lamb => "lamb",
        }
    }

    /// The learning rate.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// Changes the learning rate, unless it is negative or not finite.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<(), TrainError> {
        let changed = Self { learning_rate, ..*self };
        changed.check().map(|()| *self = changed)
    }

    /// Whether it clips the gradients.
    pub fn clips(&self) -> bool {
        self.clip_norm.is_some()
    }

    /// Refuses a setting that is out of range, or that this kind of optimizer does not have.
    pub fn check(&self) -> Result<(), TrainError> {
        let foreign = match self.kind {
            Kind::Sgd => self.betas.map(|_| "betas").or(self.epsilon.map(|_| "epsilon")),
            Kind::AdamW | Kind::Lamb => self.momentum.map(|_| "momentum"),
        };
        if let Some(setting) = foreign {
            return Err(TrainError::ForeignSetting { optimizer: self.name(), setting });
        }
        // The arithmetic may be float32's, and an epsilon of 0 divides a zero gradient by zero.
        let (least, most) = (f64::from(f32::MIN_POSITIVE), f64::from(f32::MAX));
        let amount = (0.0..most, "a finite number that is not negative");
        let positive = (least..most, "a finite number above 0");
        let share = (0.0..1.0, "a number from 0 to below 1");
        let settings = [
            ("learning rate", Some(self.learning_rate), &amount),
            ("weight decay", Some(self.weight_decay), &amount),
            ("clipping norm", self.clip_norm, &positive),
            ("momentum", self.momentum, &share),
            ("first beta", self.betas.map(|betas| betas.0), &share),
            ("second beta", self.betas.map(|betas| betas.1), &share),
            ("epsilon", self.epsilon, &positive),
        ];
        settings.into_iter().try_for_each(|(setting, value, (range, wanted))| match value {
            Some(value) if !range.contains(&value) => {
                Err(TrainError::SettingRange { setting, value, wanted })
            }
            _ => Ok(()),
        })
    }

    /// The names of the tensors that it keeps for each weight.
    #[doc(hidden)]
    pub fn state_names(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::Sgd if self.kept().0 == 0.0 => &[],
            Kind::Sgd => &["momentum"],
            Kind::AdamW | Kind::Lamb => &["first_moment", "second_moment"],
        }
    }

    /// The type in which each of those is stored.
    #[doc(hidden)]
    pub fn state_types(&self, options: &SessionOptions, work: DType) -> Vec<DType> {
        let paddle = options.paddle_settings();
        let asked = [paddle.accl1_type(), paddle.accl2_type()].into_iter();
        let stored = |asked| if asked == OptimizerStateType::Float16 { DType::F16 } else { work };
        asked.take(self.state_names().len()).map(stored).collect()
    }

    /// The share of each state that an update keeps.
    pub(crate) fn kept(&self) -> (f64, f64) {
        match self.kind {
            Kind::Sgd => (self.momentum.unwrap_or(0.0), 0.0),
            Kind::AdamW | Kind::Lamb => self.betas.unwrap_or((0.9, 0.999)),
        }
    }

    pub(crate) fn least_divisor(&self) -> f64 {
        self.epsilon.unwrap_or(if self.kind == Kind::Lamb { 1e-6 } else { 1e-8 })
    }
}

impl fmt::Display for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, learning rate {:?}", self.name(), self.learning_rate)?;
        let (first, second) = self.kept();
        match self.kind {
            Kind::Sgd => write!(f, ", momentum {first}")?,
            _ => write!(f, ", betas {first} and {second}, epsilon {:?}", self.least_divisor())?,
        }
        write!(f, ", weight decay {}", self.weight_decay)?;
        self.clip_norm.map_or(Ok(()), |norm| write!(f, ", clipped to a norm of {norm}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_setting_is_refused_by_name() {
        let (sgd, adamw) = (Optimizer::sgd(0.1), Optimizer::adamw(0.1));
        for (optimizer, words) in [
            (Optimizer::sgd(-1.0), "learning rate is -1"),
            (Optimizer::lamb(f64::NAN), "learning rate is NaN"),
            (sgd.weight_decay(f64::INFINITY), "weight decay is inf"),
            (sgd.clip_norm(0.0), "clipping norm is 0"),
            (sgd.momentum(1.0), "momentum is 1"),
            (adamw.betas(-0.1, 0.9), "first beta is -0.1"),
            (adamw.betas(0.9, 1.0), "second beta is 1"),
            (adamw.epsilon(0.0), "epsilon is 0"),
            (sgd.betas(0.9, 0.9), "`sgd` has no betas"),
            (sgd.epsilon(0.1), "`sgd` has no epsilon"),
            (adamw.momentum(0.9), "`adamw` has no momentum"),
        ] {
            let error = optimizer.check().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        let mut changed = adamw;
        assert!(changed.set_learning_rate(f64::NAN).is_err() && changed == adamw);
        assert!(changed.set_learning_rate(0.0).is_ok() && changed.learning_rate() == 0.0);
    }
}
