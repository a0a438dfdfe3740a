//! OpenAI's transcriptions.

use std::convert::Infallible;

use hyper::header::CONTENT_TYPE;
use multer::{Multipart, parse_boundary};
use serde_json::json;

use super::{Call, Response};
use crate::models::Task;
use crate::models::sound::Job;
use crate::refusal::Refusal;

const FORMATS: [&str; 5] = ["json", "text", "srt", "vtt", "verbose_json"];

/// The most parts of a form.
const MOST_PARTS: usize = 32;

pub(super) async fn transcribe<'a>(mut call: Call<'a>) -> Result<Response, Refusal> {
    let damaged = |_| {
        Refusal::invalid("the body is not a whole multipart form; send the sound as its `file`")
    };
    let kind = call.head.headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let boundary = parse_boundary(kind.unwrap_or_default()).map_err(damaged)?;
    let body = futures_util::stream::iter([Ok::<_, Infallible>(std::mem::take(&mut call.body))]);
    let (mut form, mut format) = (Multipart::new(body, boundary), FORMATS[0]);
    let (mut sound, mut model, mut language) = (None, None, None);
    for _ in 0..MOST_PARTS {
        let Some(part) = form.next_field().await.map_err(damaged)? else { break };
        let (name, bytes) =
            (part.name().unwrap_or_default().to_owned(), part.bytes().await.map_err(damaged)?);
        let text = String::from_utf8_lossy(&bytes[..bytes.len().min(1000)]).into_owned();
        match (&*name, &*text) {
            ("file", _) if sound.is_none() => sound = Some(bytes),
            (_, "") | ("stream", "false") | ("timestamp_granularities[]", "segment") => {}
            ("temperature", text) if text.parse() == Ok(0.0) => {}
            ("model", _) => model = Some(text),
            ("language", _) => language = Some(text),
            ("response_format", text) => {
                let fault =
                    || Refusal::parameter(&name, format!("must be one of: {}", FORMATS.join(", ")));
                format = FORMATS.into_iter().find(|own| *own == text).ok_or_else(fault)?;
            }
            _ => {
                return Err(Refusal::parameter(
                    &name,
                    "is not supported with this value; leave it out",
                ));
            }
        }
    }
    if form.next_field().await.map_err(damaged)?.is_some() {
        return Err(Refusal::invalid(format!("the form has more than {MOST_PARTS} parts")));
    }
    drop(form);
    let pick = |task: &'a Task| if let Task::Transcribe(own) = task { Some(own) } else { None };
    let (_, worker) = call.models.find(model.as_deref(), "transcribe", pick)?;
    let sound = sound.ok_or_else(|| Refusal::parameter("file", "is missing"))?;
    let transcript =
        worker.ask(&call.charge, |reply| Job { sound, language, passed: 0, reply }).await?;
    let usage = json!({"type": "duration", "seconds": transcript.duration.ceil()});
    let plain = "text/plain; charset=utf-8";
    Ok(match format {
        "json" => call.json(&json!({"text": transcript.text(), "usage": usage})),
        "text" => call.respond(plain, (transcript.text() + "\n").into()),
        "srt" => call.respond(plain, transcript.to_srt().into()),
        "vtt" => call.respond(plain, transcript.to_vtt().into()),
        _ => {
            let segments = transcript.segments.iter().zip(0..).map(|(it, id): (_, u64)| {
                json!({"id": id, "start": it.start, "end": it.end, "text": it.text})
            });
            call.json(&json!({
                "task": "transcribe",
                "language": transcript.language.as_deref().unwrap_or_default(),
                "duration": transcript.duration,
                "text": transcript.text(),
                "segments": Vec::from_iter(segments),
                "usage": usage,
            }))
        }
    })
}
