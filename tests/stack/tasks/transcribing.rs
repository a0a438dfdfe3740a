//! The windows, times and refusals of transcribing. `tests/peers` has real speech.

use std::fs;

use serigraph_tasks::{Audio, Generator, Transcriber};

use super::models::{Dialect, folder, wav};

/// Whole multiples of what 16 bits hold.
fn noise(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| f32::from(rng.i16(-4000..4000)) / 32768.0).collect()
}

#[test]
fn segments_follow_each_other_through_every_window_and_silence_has_none() {
    let (model, samples) = (folder(Dialect::Sound), [vec![0.0; 24_000], noise(32_000)].concat());
    let mut transcriber = Transcriber::open(model.path()).unwrap();
    assert_eq!(transcriber.languages(), ["de", "en"]);
    let mut streamed = Vec::new();
    let audio = Audio::from_samples(&samples, 8_000).unwrap();
    let all = transcriber
        .transcribe(audio, Some("DE"), |segment| streamed.push(segment.clone()))
        .unwrap();
    assert_eq!(
        (all.duration, all.language.as_deref(), &all.segments),
        (7.0, Some("de"), &streamed)
    );
    let times =
        Vec::from_iter(all.segments.iter().flat_map(|segment| [segment.start, segment.end]));
    assert!(
        times.is_sorted() && times[0] >= 2.0 && (5.0..=7.0).contains(&times[times.len() - 1]),
        "{times:?}"
    );

    // A file that was written to a pipe does not know its length.
    let (path, mut file) = (model.path().join("sound"), wav(&samples, 8_000));
    for _ in 0..2 {
        fs::write(&path, &file).unwrap();
        assert_eq!(
            transcriber.transcribe(Audio::open(&path).unwrap(), Some("de"), |_| ()).unwrap(),
            all
        );
        [4, 40].into_iter().for_each(|at| file[at..at + 4].fill(255));
    }
    let silence = transcriber
        .transcribe(Audio::from_samples(&[0.0; 48_000], 16_000).unwrap(), None, |_| ())
        .unwrap();
    assert_eq!((silence.text(), silence.language, silence.duration), (String::new(), None, 3.0));
}

#[test]
fn each_refusal_names_its_cause() {
    let (model, whole) = (folder(Dialect::Sound), wav(&noise(16_000), 16_000));
    let (mut transcriber, path) =
        (Transcriber::open(model.path()).unwrap(), model.path().join("a.wav"));
    for (file, language, cause) in [
        (&whole[..32_044], None, "it has 0.5 of its 1.0 seconds"),
        (&whole[..30], None, "cut short"),
        (&b"no sound at all, only some text"[..], None, "cannot decode"),
        (&wav(&[], 16_000), None, "no sound"),
        (&wav(&[0.5; 9], 3), None, "samples a second"),
        (&whole, Some("xx"), "one of: de, en"),
    ] {
        fs::write(&path, file).unwrap();
        let outcome =
            Audio::open(&path).and_then(|audio| transcriber.transcribe(audio, language, |_| ()));
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(cause), "{cause}: {message}");
    }
    let broken = Audio::from_samples(&[f32::NAN], 16_000).unwrap();
    assert!(
        transcriber
            .transcribe(broken, None, |_| ())
            .unwrap_err()
            .to_string()
            .contains("not numbers")
    );
    assert!(Generator::open(model.path()).unwrap_err().to_string().contains("transcribe"));
    assert!(
        Transcriber::open(folder(Dialect::Concat).path())
            .unwrap_err()
            .to_string()
            .contains("no encoder")
    );
}
