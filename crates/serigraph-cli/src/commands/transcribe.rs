//! `serigraph transcribe`.

use std::io::Write;

use serde_json::json;
use serigraph_tasks::{Audio, Segment};

use super::generate::show;
use crate::args::{Format, TranscribeArgs};
use crate::error::CliError;

pub(crate) fn transcribe(args: &TranscribeArgs, out: &mut dyn Write) -> Result<(), CliError> {
    if args.format != Format::Text && args.audio.len() > 1 {
        return Err(CliError::Subtitles(args.audio.len()));
    }
    // A slip in the last name is told before the work on the first. A pipe can only be read once.
    let mut checked = args.audio.iter().filter(|path| path.is_file() || !path.exists());
    checked.try_for_each(|path| Audio::open(path).map(drop))?;
    let mut transcriber = super::loader(&args.task)?.transcriber(&args.task.folder)?;
    let (streams, mut all) = (args.format == Format::Text && !args.json, Vec::new());
    for path in &args.audio {
        let (mut written, mut is_first) = (Ok(()), true);
        let stream = |segment: &Segment| {
            let text = if std::mem::take(&mut is_first) {
                segment.text.trim_start()
            } else {
                &segment.text
            };
            if streams && written.is_ok() {
                written = show(out, &text.replace('\n', " "));
            }
        };
        let transcript =
            transcriber.transcribe(Audio::open(path)?, args.language.as_deref(), stream)?;
        written?;
        let segment =
            |it: &Segment| json!({"start": it.start, "end": it.end, "text": it.text.trim()});
        match args.format {
            _ if args.json => all.push(json!({
                "file": path.to_string_lossy(),
                "text": transcript.text(),
                "language": transcript.language,
                "duration": transcript.duration,
                "segments": Vec::from_iter(transcript.segments.iter().map(segment)),
            })),
            Format::Text => writeln!(out)?,
            Format::Srt => show(out, &transcript.to_srt())?,
            Format::Vtt => show(out, &transcript.to_vtt())?,
        }
    }
    if args.json {
        writeln!(out, "{:#}", json!(all))?;
    }
    Ok(())
}
