//! Turns the packets of a track into one channel of samples.

use ropus::{Channels, DecodeMode, Decoder};
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as SoundError;
use symphonia::core::packet::Packet;

/// The rate at which Opus is decoded, whatever was encoded.
const OPUS_RATE: u32 = 48_000;

/// The samples of 120 ms.
const LONGEST_PACKET: usize = 5760;

pub(super) enum Codec {
    Library(Box<dyn AudioDecoder>, Vec<f32>),
    /// With the gain that its header asks for, and the samples at its start that are still to be dropped.
    Opus {
        decoder: Box<Decoder>,
        gain: f32,
        skip: usize,
    },
}

impl Codec {
    pub(super) fn new(parameters: &AudioCodecParameters) -> Result<Self, SoundError> {
        if parameters.codec != CODEC_ID_OPUS {
            // Otherwise it would drop all that follows the first of several joined MP3 files.
            let options = AudioDecoderOptions::default().gapless(parameters.codec != CODEC_ID_MP3);
            let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &options);
            return Ok(Self::Library(decoder?, Vec::new()));
        }
        // Section 5.1 of RFC 7845. Family 0 is one stream, whose channels the decoder mixes.
        let header = parameters.extra_data.as_deref().and_then(|it| it.get(10..19));
        let Some(&[skip_low, skip_high, _, _, _, _, gain_low, gain_high, 0]) = header else {
            return Err(SoundError::Unsupported("several streams of Opus"));
        };
        let decibels = f32::from(i16::from_le_bytes([gain_low, gain_high])) / 256.0;
        let decoder =
            Decoder::new(OPUS_RATE, Channels::Mono).map_err(|_| SoundError::Unsupported("Opus"))?;
        let skip = u16::from_le_bytes([skip_low, skip_high]).into();
        Ok(Self::Opus { decoder: decoder.into(), gain: 10f32.powf(decibels / 20.0), skip })
    }

    /// Adds the samples of `packet` to `samples`, and gives their rate.
    pub(super) fn decode(
        &mut self,
        packet: &Packet,
        samples: &mut Vec<f32>,
    ) -> Result<u32, SoundError> {
        match self {
            Self::Library(decoder, interleaved) => {
                let sound = decoder.decode(packet)?;
                let channels = sound.spec().channels().count().max(1);
                sound.copy_to_vec_interleaved(interleaved);
                let mixed = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
                samples.extend(interleaved.chunks(channels).map(mixed));
                Ok(sound.spec().rate())
            }
            Self::Opus { decoder, gain, skip } => {
                let mut own = [0.0; LONGEST_PACKET];
                let count = decoder.decode_float(&packet.data, &mut own, DecodeMode::Normal);
                let count = count.map_err(|_| SoundError::DecodeError("a packet is not Opus"))?;
                let (first, end) =
                    (count.min(*skip), count.saturating_sub(packet.trim_end.get() as usize));
                *skip -= first;
                samples.extend(own[first..end.max(first)].iter().map(|sample| sample * *gain));
                Ok(OPUS_RATE)
            }
        }
    }
}
