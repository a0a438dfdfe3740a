//! Reads sound a piece at a time, as one channel at the rate that a model wants.

use std::fmt;
use std::fs::File;
use std::io::{Cursor, Seek};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Indexing, Resampler, SincInterpolationParameters, WindowFunction};
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::errors::Error as SoundError;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{
    MediaSource, MediaSourceStream, ReadBytes, ReadOnlySource, SeekBuffered,
};

use super::codec::Codec;
use super::ogg::Checked;
use crate::TaskError;

const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// Float files may overshoot 1, but not by this much.
const LOUDEST: f32 = 1e3;

/// The samples that are resampled at once.
const PIECE: usize = 2048;

/// The taps of the filter, where the rate does not fall.
const TAPS: f64 = 64.0;

/// A header that gives this many bytes or more was written before its length was known.
const UNKNOWN_LENGTH: u64 = 0x7fff_0000;

/// Sound to transcribe, which is only read as it is needed.
pub struct Audio<'a> {
    source: Source<'a>,
    rate: u32,
}

enum Source<'a> {
    Samples(&'a [f32]),
    File(SoundFile),
}

struct SoundFile {
    path: PathBuf,
    format: Box<dyn FormatReader>,
    decoder: Codec,
    track: u32,
    rate: u32,
    /// The frames that its header promises, and those that have come.
    promised: u64,
    frames: u64,
}

fn undecodable(path: &Path, cause: impl ToString) -> TaskError {
    TaskError::Sound { path: path.into(), cause: cause.to_string() }
}

fn refusal(path: &Path, error: SoundError) -> TaskError {
    match error {
        SoundError::IoError(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
            undecodable(path, "it is cut short")
        }
        SoundError::IoError(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            undecodable(path, error)
        }
        SoundError::IoError(error) => TaskError::reading(path)(error),
        SoundError::Unsupported(_) => undecodable(path, "its format is not known"),
        error => undecodable(path, format!("it is damaged ({error})")),
    }
}

/// Passes over ID3 tags, whose pictures the library would hold in memory.
fn skip_tags(stream: &mut MediaSourceStream<'_>) -> std::io::Result<()> {
    loop {
        let mut header = [0; 10];
        stream.read_buf_exact(&mut header)?;
        let [b'I', b'D', b'3', _, _, _, size @ ..] = header else {
            stream.seek_buffered_rev(header.len());
            return Ok(());
        };
        stream.ignore_bytes(size.iter().fold(0, |all, byte| all << 7 | u64::from(byte & 0x7f)))?;
    }
}

impl<'a> Audio<'a> {
    /// A WAV, FLAC, MP3 or Ogg file, whatever its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TaskError> {
        let path = path.as_ref();
        Self::decode(path, Box::new(File::open(path).map_err(TaskError::reading(path))?))
    }

    /// The `bytes` of such a file.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, TaskError> {
        Self::decode(Path::new("the sound"), Box::new(Cursor::new(bytes)))
    }

    fn decode(path: &Path, mut source: Box<dyn MediaSource>) -> Result<Self, TaskError> {
        let refuse = |error| refusal(path, error);
        if source.is_seekable() {
            let checked = Checked::new(&mut source).check().and_then(|()| source.rewind());
            checked.map_err(|error| refuse(error.into()))?;
        } else {
            source = Box::new(ReadOnlySource::new(Checked::new(source)));
        }
        let mut stream = MediaSourceStream::new(source, Default::default());
        skip_tags(&mut stream).map_err(|error| refuse(error.into()))?;
        let format = symphonia::default::get_probe().probe(
            &Default::default(),
            stream,
            Default::default(),
            Default::default(),
        );
        let format = format.map_err(refuse)?;
        let (decoder, track, rate, promised) = SoundFile::track(path, &*format)?;
        let file =
            SoundFile { path: path.into(), format, decoder, track, rate, promised, frames: 0 };
        let refusal =
            |_| undecodable(path, format!("it has {rate} samples a second, not 1,000 to 768,000"));
        Self::new(Source::File(file), rate).map_err(refusal)
    }

    /// One channel of `samples` from -1 to 1, with `rate` of them a second.
    pub fn from_samples(samples: &'a [f32], rate: u32) -> Result<Self, TaskError> {
        Self::new(Source::Samples(samples), rate)
    }

    fn new(source: Source<'a>, rate: u32) -> Result<Self, TaskError> {
        let refusal = TaskError::Samples("must have from 1,000 to 768,000 samples a second");
        RATES.contains(&rate).then_some(Self { source, rate }).ok_or(refusal)
    }

    /// Adds the next samples to `samples`, unless it has ended.
    fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool, TaskError> {
        let old = samples.len();
        let goes_on = match &mut self.source {
            Source::File(file) => file.read(samples)?,
            Source::Samples(rest) => {
                samples.extend(rest.split_off(..PIECE.min(rest.len())).unwrap_or_default());
                samples.len() > old
            }
        };
        let is_sound = samples[old..].iter().all(|sample| sample.abs() <= LOUDEST);
        is_sound
            .then_some(goes_on)
            .ok_or(TaskError::Samples("has samples that are not numbers, or far outside -1 to 1"))
    }
}

impl fmt::Debug for Audio<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Audio").field("rate", &self.rate).finish_non_exhaustive()
    }
}

impl SoundFile {
    /// The decoder, the number, the rate and the promised frames of its track.
    fn track(path: &Path, format: &dyn FormatReader) -> Result<(Codec, u32, u32, u64), TaskError> {
        let (track, silent) =
            (format.default_track(TrackType::Audio), || undecodable(path, "it has no sound"));
        let track = track.ok_or_else(silent)?;
        let parameters =
            track.codec_params.as_ref().and_then(|it| it.audio()).ok_or_else(silent)?;
        let decoder = Codec::new(parameters).map_err(|error| match error {
            SoundError::Unsupported(_) => undecodable(
                path,
                "its codec, or its layout of channels, is not one that Serigraph has",
            ),
            error => refusal(path, error),
        })?;
        let channels = parameters.channels.as_ref().map_or(1, |it| it.count()) as u64;
        let frame_bits = channels * u64::from(parameters.bits_per_sample.unwrap_or(0));
        // The length of an MP3 file with no encoder's header is a guess.
        let is_stated = parameters.codec != CODEC_ID_MP3 || track.delay.is_some();
        let is_counted =
            |frames: &u64| is_stated && frames.saturating_mul(frame_bits) / 8 < UNKNOWN_LENGTH;
        let promised = track.num_frames.filter(is_counted).unwrap_or(0);
        Ok((decoder, track.id, parameters.sample_rate.ok_or_else(silent)?, promised))
    }

    fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool, TaskError> {
        let packet = match self.format.next_packet() {
            Ok(Some(packet)) => packet,
            // Another stream is chained to this one.
            Err(SoundError::ResetRequired) => {
                (self.decoder, self.track, ..) = Self::track(&self.path, &*self.format)?;
                return Ok(true);
            }
            Err(SoundError::IoError(error))
                if error.kind() == std::io::ErrorKind::UnexpectedEof =>
            {
                return self.end();
            }
            Err(error) => return Err(refusal(&self.path, error)),
            Ok(None) => return self.end(),
        };
        if packet.track_id != self.track {
            return Ok(true);
        }
        let old = samples.len();
        let rate =
            self.decoder.decode(&packet, samples).map_err(|error| refusal(&self.path, error))?;
        if rate != self.rate {
            return Err(undecodable(&self.path, "its rate changes on the way"));
        }
        self.frames += (samples.len() - old) as u64;
        Ok(true)
    }

    fn end(&self) -> Result<bool, TaskError> {
        let [has, promised] =
            [self.frames, self.promised].map(|frames| frames as f64 / f64::from(self.rate));
        match self.frames {
            _ if has + 0.1 < promised => Err(undecodable(
                &self.path,
                format!("it has {has:.1} of its {promised:.1} seconds"),
            )),
            0 => Err(undecodable(&self.path, "it has no sound")),
            _ => Ok(false),
        }
    }
}

/// [`Audio`] at another rate.
pub(super) struct Resampled<'a> {
    audio: Audio<'a>,
    resampler: Option<Async<f32>>,
    ratio: f64,
    input: Vec<f32>,
    /// The samples that have been read, and those that have come out, the filter's delay included.
    read: u64,
    made: u64,
    has_ended: bool,
}

impl<'a> Resampled<'a> {
    pub(super) fn new(audio: Audio<'a>, rate: u32) -> Result<Self, TaskError> {
        let ratio = f64::from(rate) / f64::from(audio.rate);
        let filter = SincInterpolationParameters::new(
            (TAPS / ratio.min(1.0)) as usize,
            WindowFunction::BlackmanHarris2,
        );
        let resampler = (rate != audio.rate)
            .then(|| Async::new_sinc(ratio, 1.0, &filter, PIECE, 1, FixedAsync::Input));
        let resampler = resampler.transpose().map_err(|_| Self::failure())?;
        Ok(Self { audio, resampler, ratio, input: Vec::new(), read: 0, made: 0, has_ended: false })
    }

    fn failure() -> TaskError {
        TaskError::Samples("cannot be brought to the model's rate")
    }

    /// Adds to `samples` until there are `wanted`, or the sound ends.
    pub(super) fn fill(&mut self, samples: &mut Vec<f32>, wanted: usize) -> Result<(), TaskError> {
        let Some(resampler) = &mut self.resampler else {
            while samples.len() < wanted && !self.has_ended {
                self.has_ended = !self.audio.read(samples)?;
            }
            return Ok(());
        };
        let (delay, mut output) =
            (resampler.output_delay() as u64, vec![0.0; resampler.output_frames_max()]);
        while samples.len() < wanted {
            while self.input.len() < PIECE && !self.has_ended {
                let old = self.input.len();
                self.has_ended = !self.audio.read(&mut self.input)?;
                self.read += (self.input.len() - old) as u64;
            }
            let end = if self.has_ended {
                delay + (self.read as f64 * self.ratio).round() as u64
            } else {
                u64::MAX
            };
            if self.made >= end {
                break;
            }
            let (len, room) = (self.input.len().min(PIECE), output.len());
            let from =
                InterleavedSlice::new(&self.input[..len], 1, len).map_err(|_| Self::failure())?;
            let mut to =
                InterleavedSlice::new_mut(&mut output[..], 1, room).map_err(|_| Self::failure())?;
            let done = resampler.process_into_buffer(
                &from,
                &mut to,
                Some(&Indexing::new().partial_len(len)),
            );
            let (_, count) = done.map_err(|_| Self::failure())?;
            let [first, last] =
                [delay, end].map(|at| at.saturating_sub(self.made).min(count as u64) as usize);
            samples.extend(&output[first..last]);
            self.made += count as u64;
            self.input.drain(..len);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    fn tone(hertz: f64, rate: u32) -> Vec<f32> {
        (0..rate).map(|at| (TAU * hertz * f64::from(at) / f64::from(rate)).sin() as f32).collect()
    }

    fn resampled(samples: &[f32], rate: u32) -> Vec<f32> {
        let mut sound =
            Resampled::new(Audio::from_samples(samples, rate).unwrap(), 16_000).unwrap();
        let mut all = Vec::new();
        [5_000, 20_000, 30_000]
            .into_iter()
            .for_each(|wanted| sound.fill(&mut all, wanted).unwrap());
        all
    }

    /// libsndfile wrote the file: a second of this tone at half its height, in two channels.
    #[test]
    fn opus_keeps_its_length_and_its_phase_and_a_cut_file_is_refused() {
        let file =
            std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tone.opus"))
                .unwrap();
        let read = |bytes: &[u8]| {
            let (mut sound, mut all) = (Audio::from_bytes(bytes.to_vec())?, Vec::new());
            while sound.read(&mut all)? {}
            Ok::<_, TaskError>(all)
        };
        let got = read(&file).unwrap();
        assert_eq!(got.len(), 48_000);
        let errors = got.iter().zip(tone(440.0, 48_000)).map(|(a, b)| (a - b / 2.0).abs());
        assert!(errors.skip(4_000).take(40_000).fold(0.0, f32::max) < 0.05);
        assert!(matches!(read(&file[..file.len() / 2]), Err(TaskError::Sound { .. })));

        let piped = |bytes: &[u8]| {
            let pipe = Box::new(ReadOnlySource::new(Cursor::new(bytes.to_vec())));
            let (mut sound, mut all) = (Audio::decode(Path::new("-"), pipe)?, Vec::new());
            while sound.read(&mut all)? {}
            Ok::<_, TaskError>(all)
        };
        assert_eq!(piped(&file).unwrap()[..48_000], got);
        let mut damaged = file.clone();
        damaged[file.len() - 9] ^= 1;
        assert!(piped(&damaged).unwrap_err().to_string().contains("checksum"));
    }

    #[test]
    fn a_tone_keeps_its_pitch_and_length_and_one_too_high_is_gone() {
        for rate in [8_000, 16_000, 22_050, 44_100, 192_000] {
            let got = resampled(&tone(50.0, rate), rate);
            assert_eq!(got.len(), 16_000);
            // A shift of two samples would be 0.04.
            let errors = got.iter().zip(tone(50.0, 16_000)).map(|(a, b)| (a - b).abs());
            assert!(errors.skip(200).take(15_600).fold(0.0, f32::max) < 0.04, "{rate}");
        }
        assert!(
            resampled(&tone(9_000.0, 48_000), 48_000)[200..15_800].iter().all(|it| it.abs() < 1e-3)
        );
    }
}
