//! The factor that keeps small gradients within the range of `float16`.

use serigraph_options::SessionOptions;
use serigraph_runtime::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LossScaler {
    pub(super) scale: f64,
    /// What was seen since the scale last changed.
    pub(super) steps: u64,
    pub(super) upper: f64,
    pub(super) watched: f64,
}

/// The normal powers of two of the type that holds the scale.
fn within_range(scale: f64, options: &SessionOptions) -> f64 {
    let highest = if options.ensure_fp32_loss_scale_tensor() { 127 } else { 15 };
    let most = (1u128 << highest) as f64;
    scale.clamp(2.0 / most, most)
}

impl LossScaler {
    fn at(scale: f64) -> Self {
        Self { scale, steps: 0, upper: 0.0, watched: 0.0 }
    }

    /// Starts at `paddleSettings.lossScaling`.
    pub(crate) fn new(options: &SessionOptions) -> Result<Self, Error> {
        let scale = options.paddle_settings().loss_scaling();
        if !scale.is_normal() || scale < 0.0 {
            return Err(Error::LossScale(scale));
        }
        let (scale, automatic) =
            (scale.into(), options.automatic_loss_scaling_settings().enabled());
        Ok(Self::at(if automatic { within_range(scale, options) } else { scale }))
    }

    /// What a checkpoint's scaler becomes under `options`. A constant scale is theirs.
    pub(crate) fn resumed(self, options: &SessionOptions) -> Result<Self, Error> {
        match options.automatic_loss_scaling_settings().enabled() {
            true => Ok(Self { scale: within_range(self.scale, options), ..self }),
            false => Self::new(options),
        }
    }

    pub(crate) fn scale(&self) -> f64 {
        self.scale
    }

    /// Whether a step that overflows would be followed by one with a lower scale.
    pub(crate) fn can_fall(&self, options: &SessionOptions) -> bool {
        options.automatic_loss_scaling_settings().enabled()
            && self.scale > within_range(0.0, options)
    }

    /// Notes a step in which `upper` of `watched` gradients were in the upper bin.
    pub(crate) fn observe(
        &mut self,
        options: &SessionOptions,
        upper: f64,
        watched: f64,
        finite: bool,
    ) {
        let settings = options.automatic_loss_scaling_settings();
        if !settings.enabled() {
            return;
        }
        self.steps = self.steps.saturating_add(1);
        self.upper += upper;
        self.watched += watched;
        if !finite || self.steps >= settings.update_period() as u64 {
            let allowed = f64::from(settings.threshold_upper_count_proportion()) * self.watched;
            let change = if finite && self.upper <= allowed { 2.0 } else { 0.5 };
            *self = Self::at(within_range(self.scale * change, options));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The scale after each step, in which so many of 100 gradients are large. -1 is an overflow.
    fn scales(settings: &str, steps: &[i32]) -> Vec<f64> {
        let settings = settings.replace("auto.", "automaticLossScalingSettings.");
        let options = SessionOptions::from_toml(&settings.replace(", ", "\n")).unwrap();
        let mut scaler = LossScaler::new(&options).unwrap();
        let after = steps.iter().map(|&upper| {
            scaler.observe(&options, upper.max(0).into(), 100.0, upper >= 0);
            scaler.scale()
        });
        after.collect()
    }

    #[test]
    fn the_scale_follows_the_upper_bin_within_its_type() {
        let high = "paddleSettings.lossScaling = 16384";
        let lenient = "auto.enabled = true, auto.thresholdUpperCountProportion = 0.125";
        for (settings, steps, expected) in [
            (high.into(), &[0, -1, 50][..], &[16384.0; 3][..]),
            ("auto.enabled = true".into(), &[0, 0, 1, -1, 0], &[2.0, 4.0, 2.0, 1.0, 2.0]),
            (lenient.into(), &[12, 13], &[2.0, 1.0]),
            (
                format!("{lenient}, auto.updatePeriod = 2"),
                &[20, 0, 0, 30, 0, -1, 0, 0],
                &[1.0, 2.0, 2.0, 1.0, 1.0, 0.5, 0.5, 1.0],
            ),
            (format!("{lenient}, {high}"), &[0, 0], &[32768.0, 32768.0]),
            (
                format!("{lenient}, {high}, ensureFp32LossScaleTensor = true"),
                &[0, 0],
                &[32768.0, 65536.0],
            ),
        ] {
            assert_eq!(scales(&settings, steps), expected, "{settings}");
        }
        assert_eq!(scales(lenient, &[-1; 20])[19], 1.0 / 16384.0);
    }

    #[test]
    fn a_scale_must_be_above_zero() {
        for scale in ["0", "-1"] {
            let mut options = SessionOptions::default();
            options.set("paddleSettings.lossScaling", scale).unwrap();
            assert!(matches!(LossScaler::new(&options), Err(Error::LossScale(_))));
        }
    }
}
