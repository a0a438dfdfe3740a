//! The log-mel spectrogram that Whisper's encoder reads.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};
use serigraph::Tensor;

use crate::TaskError;
use crate::folder::Config;

/// Powers are kept within this many decades of the greatest, and above this one.
const DECADES: f32 = 8.0;
const LEAST_POWER: f32 = 1e-10;

/// Slaney's scale is linear up to this frequency, which is this many mels. Above, 27 mels are a factor of 6.4.
const KNEE: [f64; 2] = [1000.0, 15.0];

pub(super) struct Mel {
    pub(super) rate: u32,
    pub(super) hop: usize,
    /// Those of a window.
    pub(super) frames: usize,
    hann: Vec<f32>,
    /// For each band, its first bin and the weights from there.
    filters: Vec<(usize, Vec<f32>)>,
    transform: Arc<dyn RealToComplex<f32>>,
}

fn to_mels(hertz: f64) -> f64 {
    if hertz < KNEE[0] {
        hertz * KNEE[1] / KNEE[0]
    } else {
        KNEE[1] + 27.0 * (hertz / KNEE[0]).log(6.4)
    }
}

fn to_hertz(mels: f64) -> f64 {
    if mels < KNEE[1] {
        mels * KNEE[0] / KNEE[1]
    } else {
        KNEE[0] * 6.4f64.powf((mels - KNEE[1]) / 27.0)
    }
}

impl Mel {
    /// As `config` has it, unless one of its sizes is out of all reason.
    pub(super) fn of(config: &Config) -> Result<Option<Self>, TaskError> {
        let size = |keys: &[&str], usual: usize, most: usize| {
            config
                .get(keys)
                .map(|own| Some(own.unwrap_or(usual)).filter(|size| (1..=most).contains(size)))
        };
        let sizes = (
            size(&["/sampling_rate"], 16_000, 48_000)?,
            size(&["/chunk_length"], 30, 60)?,
            size(&["/n_fft"], 400, 4096)?,
            size(&["/hop_length"], 160, 4096)?,
            size(&["/feature_size", "/num_mel_bins"], 80, 256)?,
        );
        let (Some(rate), Some(seconds), Some(len), Some(hop), Some(bands)) = sizes else {
            return Ok(None);
        };
        let edge =
            |at: usize| to_hertz(to_mels(rate as f64 / 2.0) * at as f64 / (bands + 1) as f64);
        let filter = |band: usize| {
            let [low, middle, high] = [band, band + 1, band + 2].map(edge);
            let weight = |bin: usize| {
                let hertz = (bin * rate) as f64 / len as f64;
                let height = ((hertz - low) / (middle - low)).min((high - hertz) / (high - middle));
                (height * 2.0 / (high - low)) as f32
            };
            let first = (0..=len / 2).position(|bin| weight(bin) > 0.0).unwrap_or(0);
            (first, (first..=len / 2).map(weight).take_while(|&weight| weight > 0.0).collect())
        };
        let frames = rate * seconds / hop;
        Ok((frames * hop > len && frames <= 12_000).then(|| Self {
            rate: rate as u32,
            hop,
            frames,
            hann: (0..len)
                .map(|at| (0.5 - 0.5 * (TAU * at as f64 / len as f64).cos()) as f32)
                .collect(),
            filters: (0..bands).map(filter).collect(),
            transform: RealFftPlanner::new().plan_fft_forward(len),
        }))
    }

    /// The samples of a window.
    pub(super) fn window(&self) -> usize {
        self.frames * self.hop
    }

    pub(super) fn bands(&self) -> usize {
        self.filters.len()
    }

    /// `[1, bands, frames]`, for `samples` and then silence up to a window.
    pub(super) fn spectrogram(&self, samples: &[f32]) -> Result<Tensor, TaskError> {
        let (half, last) = (self.hann.len() / 2, self.window() - 1);
        let (mut input, mut bins) =
            (self.transform.make_input_vec(), self.transform.make_output_vec());
        let mut scratch = self.transform.make_scratch_vec();
        let mut levels = vec![LEAST_POWER.log10(); self.bands() * self.frames];
        for frame in 0..self.frames.min((samples.len() + half).div_ceil(self.hop)) {
            for (at, (value, weight)) in (frame * self.hop..).zip(input.iter_mut().zip(&self.hann))
            {
                // The sound is mirrored at both ends.
                *value =
                    weight * samples.get(last - at.abs_diff(half).abs_diff(last)).unwrap_or(&0.0);
            }
            self.transform
                .process_with_scratch(&mut input, &mut bins, &mut scratch)
                .expect("it made the buffers");
            for (band, (first, weights)) in self.filters.iter().enumerate() {
                let power: f32 = bins[*first..]
                    .iter()
                    .zip(weights)
                    .map(|(bin, weight)| bin.norm_sqr() * weight)
                    .sum();
                levels[band * self.frames + frame] = power.max(LEAST_POWER).log10();
            }
        }
        let least = crate::logits::max(&levels) - DECADES;
        levels.iter_mut().for_each(|level| *level = (level.max(least) + 4.0) / 4.0);
        Ok(Tensor::new([1, self.bands(), self.frames], levels)?)
    }
}
