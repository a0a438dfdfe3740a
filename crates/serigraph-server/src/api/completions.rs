//! OpenAI's completions, of a chat or of a text, whole or streamed.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::stream::unfold;
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::header::{CACHE_CONTROL, HeaderValue};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serigraph_tasks::{Finish, Generation, GenerationSettings, Message, Prompt};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::fields::{Fields, items, parse};
use super::{Call, Response, now, respond};
use crate::limits::{MOST_CHOICES, MOST_TEXTS};
use crate::memory::Charge;
use crate::models::Task;
use crate::models::generating::{Event, Job, Listener};
use crate::refusal::{Dialect, Refusal};

/// What a token takes until it is sent, and with its log-probability.
const TOKEN_BYTES: usize = 96;
const LOGPROB_BYTES: usize = 1536;

/// What a token of a prompt takes in a sequence, which has a table of its phrases.
const PROMPT_BYTES: usize = 16;

/// The stop strings of a request, and the bytes of each.
const MOST_STOPS: [usize; 2] = [16, 1024];

/// The values at which a parameter asks for nothing.
const IDLE: [(&str, &str); 16] = [
    ("frequency_penalty", "0"),
    ("presence_penalty", "0"),
    ("logit_bias", "{}"),
    ("top_logprobs", "0"),
    ("best_of", "1"),
    ("echo", "false"),
    ("suffix", "\"\""),
    ("store", "false"),
    ("tools", "[]"),
    ("tool_choice", "\"none\""),
    ("tool_choice", "\"auto\""),
    ("modalities", "[\"text\"]"),
    ("response_format", "{\"type\":\"text\"}"),
    ("service_tier", "\"auto\""),
    ("service_tier", "\"default\""),
    ("logprobs", "false"),
];

fn message(value: &RawValue) -> Result<Message, Refusal> {
    let mut fields: Fields<'_> = parse("messages", value, "a list of objects")?;
    let role = match &*parse::<String>("role", fields.required("role")?, "a string")? {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        _ => {
            return Err(Refusal::parameter(
                "role",
                "must be `system`, `developer`, `user` or `assistant`",
            ));
        }
    };
    let part = |value| {
        parse("content", value, "text").or_else(|_| {
            let mut part: Fields<'_> =
                parse("content", value, "a string, or a list of text parts")?;
            let text = part.text("text")?.unwrap_or_default();
            part.finish(&[("type", "\"text\"")]).map(|()| text)
        })
    };
    let parts = items("content", fields.required("content")?, MOST_TEXTS)?.into_iter().map(part);
    let content = parts.collect::<Result<Vec<String>, _>>()?.join("\n");
    fields
        .finish(&[("tool_calls", "[]"), ("annotations", "[]")])
        .map(|()| Message::new(role, content))
}

fn prompts(fields: &mut Fields<'_>, is_chat: bool) -> Result<Vec<Prompt>, Refusal> {
    if is_chat {
        let messages = items("messages", fields.required("messages")?, MOST_TEXTS)?;
        return Ok(vec![Prompt::Chat(
            messages.into_iter().map(message).collect::<Result<_, _>>()?,
        )]);
    }
    let (given, wanted) =
        (fields.required("prompt")?, "a string, a list of tokens, or a list of either");
    let one = |value| {
        let tokens = |_| parse("prompt", value, wanted).map(Prompt::Tokens);
        parse("prompt", value, wanted).map(Prompt::Plain).or_else(tokens)
    };
    let several = |_| items("prompt", given, MOST_CHOICES)?.into_iter().map(one).collect();
    one(given).map(|prompt| vec![prompt]).or_else(several)
}

/// The model's `own` settings, as the `fields` change them.
fn settings(
    fields: &mut Fields<'_>,
    own: &GenerationSettings,
    is_chat: bool,
) -> Result<GenerationSettings, Refusal> {
    let mut own = own.clone();
    let asked = fields.count("max_completion_tokens")?.or(fields.count("max_tokens")?);
    own.max_tokens = asked.or(if is_chat { own.max_tokens } else { Some(16) });
    let numbers = [
        ("temperature", &mut own.temperature),
        ("top_p", &mut own.top_p),
        ("min_p", &mut own.min_p),
        ("repetition_penalty", &mut own.repetition_penalty),
    ];
    for (name, number) in numbers {
        *number = fields.take(name, "a number")?.unwrap_or(*number);
    }
    own.top_k =
        fields.take::<i64>("top_k", "a whole number")?.map_or(own.top_k, |it| it.max(0) as usize);
    own.seed = fields.take::<i64>("seed", "a whole number")?.map(i64::cast_unsigned);
    own.ignore_eos = fields.flag("ignore_eos")?.unwrap_or(false);
    own.logprobs = is_chat && fields.flag("logprobs")?.unwrap_or(false);
    if let Some(stops) = fields.raw("stop").filter(|it| parse::<[u8; 0]>("stop", it, "").is_err()) {
        let stops = items("stop", stops, MOST_STOPS[0])?.into_iter();
        own.stop = stops
            .map(|it| parse("stop", it, "a string or a list of strings"))
            .collect::<Result<_, _>>()?;
    }
    if own.stop.iter().any(|it| it.len() > MOST_STOPS[1]) {
        return Err(Refusal::parameter("stop", "has a string of more than 1,024 bytes"));
    }
    Ok(own)
}

/// An answer in the making.
struct Completion {
    /// What each of its objects has.
    head: Value,
    is_chat: bool,
    events: UnboundedReceiver<Event>,
    /// The choices for each prompt, and those in all that have yet to finish.
    each: usize,
    open: usize,
    /// The tokens of the prompts, the cached ones among those, and the new ones.
    usage: [usize; 3],
    charge: Charge,
}

impl Completion {
    async fn next(&mut self) -> Result<Event, Refusal> {
        match self.events.recv().await.ok_or_else(Refusal::failed)? {
            Event::Refused(refusal) => Err(refusal),
            event => Ok(event),
        }
    }

    /// A choice with some `text`, under `key` if it is of a chat.
    fn choice(&self, index: usize, key: &str, text: &str) -> Value {
        let mut choice = json!({"index": index, "logprobs": null, "finish_reason": null});
        match self.is_chat {
            true => choice[key] = json!({"content": text}),
            false => choice["text"] = text.into(),
        }
        choice
    }

    /// Counts a `generation`, and says in its `choice` how it ended.
    fn close(
        &mut self,
        index: usize,
        mut choice: Value,
        generation: &Generation,
        tokens: &[String],
    ) -> Value {
        let first = usize::from(index.is_multiple_of(self.each));
        let own = [
            first * generation.prompt_tokens,
            first * generation.cached_tokens,
            generation.token_ids.len(),
        ];
        self.usage.iter_mut().zip(own).for_each(|(all, own)| *all += own);
        self.open -= 1;
        let is_whole = matches!(generation.finish, Finish::End | Finish::Stop);
        choice["finish_reason"] = if is_whole { "stop" } else { "length" }.into();
        if !tokens.is_empty() {
            let each = tokens.iter().zip(&generation.logprobs).map(|(token, logprob)| {
                json!({"token": token, "logprob": logprob, "bytes": null, "top_logprobs": []})
            });
            choice["logprobs"] = json!({});
            choice["logprobs"]["content"] = each.collect();
        }
        choice
    }

    fn object(&self, choices: Vec<Value>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into();
        object
    }

    fn with_usage(&self, choices: Vec<Value>) -> Value {
        let ([prompt, cached, new], mut object) = (self.usage, self.object(choices));
        object["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        });
        object
    }

    async fn whole(mut self) -> Result<Value, Refusal> {
        let mut choices = vec![Value::Null; self.open];
        while self.open > 0 {
            if let Event::Finished(index, generation, tokens) = self.next().await? {
                let mut choice = self.choice(index, "message", &generation.text);
                if self.is_chat {
                    choice["message"]["role"] = "assistant".into();
                }
                choices[index] = self.close(index, choice, &generation, &tokens);
            }
        }
        Ok(self.with_usage(choices))
    }

    /// The objects that open a stream.
    fn opening(&self) -> Vec<Value> {
        let role = |index| {
            let mut choice = self.choice(index, "delta", "");
            choice["delta"]["role"] = "assistant".into();
            self.object(vec![choice])
        };
        (0..self.open).filter(|_| self.is_chat).map(role).collect()
    }

    /// The next objects of a stream, whose last may have the usage.
    async fn more(&mut self, tells_usage: bool) -> Vec<Value> {
        let choice = match self.next().await {
            Ok(Event::Text(index, text)) => self.choice(index, "delta", &text),
            Ok(Event::Finished(index, generation, tokens)) => {
                self.close(index, self.choice(index, "delta", ""), &generation, &tokens)
            }
            other => {
                self.open = 0;
                return vec![other.err().unwrap_or_else(Refusal::failed).to_json(Dialect::OpenAi)];
            }
        };
        let usage = (self.open == 0 && tells_usage).then(|| self.with_usage(Vec::new()));
        [self.object(vec![choice])].into_iter().chain(usage).collect()
    }

    fn stream(self, tells_usage: bool) -> Response {
        let frames = unfold((self.opening(), self), move |(mut objects, mut own)| async move {
            if own.open == 0 {
                return None;
            }
            if objects.is_empty() {
                objects = own.more(tells_usage).await;
            }
            let mut text = String::from_iter(objects.iter().map(|it| format!("data: {it}\n\n")));
            text.extend((own.open == 0).then_some("data: [DONE]\n\n"));
            let frame: Frame<Bytes> = Frame::data(own.charge.hold(text.into()));
            Some((Ok::<_, Infallible>(frame), (Vec::new(), own)))
        });
        let mut response = respond("text/event-stream", StreamBody::new(frames));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Or nginx would hold the events back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        response
    }
}

pub(super) async fn complete<'a>(call: Call<'a>, is_chat: bool) -> Result<Response, Refusal> {
    let mut fields = Fields::new(&call.body)?;
    let pick = |task: &'a Task| if let Task::Generate(own) = task { Some(own) } else { None };
    let (model, worker) = call.models.find(fields.text("model")?.as_deref(), "generate", pick)?;
    let (prompts, facts) = (prompts(&mut fields, is_chat)?, worker.facts());
    let settings = settings(&mut fields, &facts.settings, is_chat)?;
    let (each, is_streamed) =
        (fields.count("n")?.unwrap_or(1), fields.flag("stream")?.unwrap_or(false));
    let mut tells_usage = false;
    if let Some(mut options) = fields.take::<Fields<'_>>("stream_options", "an object")? {
        tells_usage = options.flag("include_usage")?.unwrap_or(false);
        options.finish(&[("include_obfuscation", "false"), ("continuous_usage_stats", "false")])?;
    }
    fields.ignore(&[
        "user",
        "metadata",
        "safety_identifier",
        "prompt_cache_key",
        "parallel_tool_calls",
    ]);
    fields.finish(&IDLE)?;
    let open = each.saturating_mul(prompts.len());
    if open > MOST_CHOICES {
        return Err(Refusal::parameter(
            "n",
            format!("asks for more than {MOST_CHOICES} choices in all"),
        ));
    }
    let tokens = settings.max_tokens.unwrap_or(usize::MAX).min(facts.context);
    let bytes = tokens * if settings.logprobs { LOGPROB_BYTES } else { TOKEN_BYTES };
    let prompt_bytes = call.body.len() + call.body.len().min(facts.context) * PROMPT_BYTES;
    call.charge.add(open * bytes + each * prompt_bytes)?;

    let sequence = |at: usize| {
        let mut own = settings.clone();
        own.seed = own.seed.map(|seed| seed.wrapping_add((at % each) as u64));
        (prompts[at / each].clone(), own)
    };
    let ((sender, events), charge) = (unbounded_channel(), call.charge.clone());
    let listener = Listener { events: sender, is_streamed, charge: charge.clone() };
    worker.send(Job { sequences: (0..open).map(sequence).collect(), listener })?;
    drop(prompts);
    let (start, object) = match (is_chat, is_streamed) {
        (true, true) => ("chatcmpl", "chat.completion.chunk"),
        (true, false) => ("chatcmpl", "chat.completion"),
        (false, _) => ("cmpl", "text_completion"),
    };
    let id = format!("{start}-{:032x}", fastrand::u128(..));
    let head = json!({"id": id, "object": object, "created": now(), "model": model});
    let mut completion = Completion { head, is_chat, events, each, open, usage: [0; 3], charge };
    // A prompt that is refused gets a status of its own, even where a stream was asked for.
    completion.next().await?;
    Ok(if is_streamed {
        completion.stream(tells_usage)
    } else {
        call.json(&completion.whole().await?)
    })
}
