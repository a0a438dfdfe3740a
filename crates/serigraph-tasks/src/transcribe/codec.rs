//! Turns the packets of a track into one channel of samples.

use ropus::OpusMSDecoder;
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
        decoder: Box<OpusMSDecoder>,
        channels: usize,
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
        // Section 5.1 of RFC 7845.
        let (header, malformed) =
            (parameters.extra_data.as_deref(), "its Opus header is malformed");
        let Some(
            &[channels, skip_low, skip_high, _, _, _, _, gain_low, gain_high, ref layout @ ..],
        ) = header.and_then(|it| it.get(9..))
        else {
            return Err(SoundError::DecodeError(malformed));
        };
        let (streams, coupled, mapping) = match *layout {
            // One stream, whose channels the decoder mixes.
            [0, ..] => (1, 0, &[0][..]),
            [1, streams, coupled, ref rest @ ..] if rest.len() >= channels.into() => {
                (streams, coupled, &rest[..channels.into()])
            }
            _ => return Err(SoundError::Unsupported("a layout of Opus")),
        };
        let channels = mapping.len();
        let decoder = OpusMSDecoder::new(
            OPUS_RATE as i32,
            channels as i32,
            streams.into(),
            coupled.into(),
            mapping,
        );
        let decoder = decoder.map_err(|_| SoundError::DecodeError(malformed))?.into();
        let decibels = f32::from(i16::from_le_bytes([gain_low, gain_high])) / 256.0;
        let skip = u16::from_le_bytes([skip_low, skip_high]).into();
        Ok(Self::Opus { decoder, channels, gain: 10f32.powf(decibels / 20.0), skip })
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
            Self::Opus { decoder, channels, gain, skip } => {
                let (mut own, data) = (vec![0; LONGEST_PACKET * *channels], &packet.data[..]);
                let len = i32::try_from(data.len()).unwrap_or(-1);
                let count = decoder.decode(Some(data), len, &mut own, LONGEST_PACKET as i32, false);
                let count =
                    count.map_err(|_| SoundError::DecodeError("a packet is not Opus"))? as usize;
                let (first, end) =
                    (count.min(*skip), count.saturating_sub(packet.trim_end.get() as usize));
                *skip -= first;
                let share = *gain / 32768.0 / *channels as f32;
                let mixed =
                    |frame: &[i16]| frame.iter().map(|&it| f32::from(it)).sum::<f32>() * share;
                samples.extend(own.chunks(*channels).take(end).skip(first).map(mixed));
                Ok(OPUS_RATE)
            }
        }
    }
}
