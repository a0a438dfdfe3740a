//! OpenAI's embeddings, and the routes of text-embeddings-inference.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::{Value, json};
use serigraph_tasks::Answer;

use super::fields::{Fields, items, parse};
use super::{Call, Response};
use crate::limits::MOST_TEXTS;
use crate::models::texts::{Asked, Job, Reader, Scoring, Text, Texts};
use crate::models::{Task, Worker};
use crate::refusal::Refusal;

/// What a value of an answer takes, with its text in a buffer that grows, and a text beside its values.
const VALUE_BYTES: usize = 24;
const TEXT_BYTES: usize = 256;

const RIGHT: [(&str, &str); 2] =
    [("truncation_direction", "\"Right\""), ("truncation_direction", "\"right\"")];

async fn ask<R: Reader>(
    call: &Call<'_>,
    worker: &Worker<Texts<R>>,
    texts: Vec<Text>,
    asked: Asked,
) -> Result<Vec<Answer>, Refusal> {
    let facts = worker.facts();
    let labels = facts.labels.iter().map(|label| 2 * label.len() + 4 * VALUE_BYTES).sum::<usize>();
    call.charge.add(texts.len() * (TEXT_BYTES + facts.width * VALUE_BYTES + labels))?;
    worker.ask(&call.charge, |reply| Job::new(texts, asked, reply)).await
}

/// `value` as the answer, with a header that counts the texts which were cut.
fn respond(call: &Call<'_>, answers: &[Answer], value: &impl Serialize) -> Response {
    let (mut response, cut) = (call.json(value), answers.iter().filter(|it| it.is_cut).count());
    response.headers_mut().insert("x-texts-cut", cut.into());
    response
}

fn normalise(values: &mut [f32]) {
    let length = values.iter().map(|it| it * it).sum::<f32>().sqrt().max(1e-12);
    values.iter_mut().for_each(|it| *it /= length);
}

/// The model's name and the embeddings of the texts in the parameter `name`. Without word whether to
/// `normalize`, they are the model's own.
async fn vectors<'a>(
    call: &Call<'a>,
    mut fields: Fields<'_>,
    name: &str,
    normalize: Option<bool>,
) -> Result<(&'a str, Vec<Answer>), Refusal> {
    let pick = |task: &'a Task| if let Task::Embed(own) = task { Some(own) } else { None };
    let (model, worker) = call.models.find(fields.text("model")?.as_deref(), "embed", pick)?;
    let texts = fields.texts(name, MOST_TEXTS)?.into_iter().map(|text| (text, None)).collect();
    let (width, most) = (fields.count("dimensions")?, worker.facts().width);
    if width > Some(most) {
        return Err(Refusal::parameter(
            "dimensions",
            format!("can be no more than the model's {most}"),
        ));
    }
    let asked = Asked {
        prompt: fields.text("prompt_name")?,
        is_raw: normalize == Some(false),
        refuses_cuts: fields.flag("truncate")? == Some(false),
        query: None,
    };
    fields.finish(&RIGHT)?;
    let mut answers = ask(call, worker, texts, asked).await?;
    for answer in &mut answers {
        answer.values.truncate(width.unwrap_or(most));
        if normalize.unwrap_or(answer.values.len() < most) {
            normalise(&mut answer.values);
        }
    }
    Ok((model, answers))
}

pub(super) async fn embeddings(call: Call<'_>) -> Result<Response, Refusal> {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Vector<'a> {
        Floats(&'a [f32]),
        Base64(String),
    }
    #[derive(Serialize)]
    struct Item<'a> {
        object: &'a str,
        index: usize,
        embedding: Vector<'a>,
    }
    #[derive(Serialize)]
    struct List<'a> {
        object: &'a str,
        model: &'a str,
        data: Vec<Item<'a>>,
        usage: Value,
    }
    let mut fields = Fields::new(&call.body)?;
    fields.ignore(&["user"]);
    let is_packed = match fields.text("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => {
            return Err(Refusal::parameter("encoding_format", "must be `float` or `base64`"));
        }
    };
    let (model, answers) = vectors(&call, fields, "input", None).await?;
    let data = answers.iter().enumerate().map(|(index, it)| {
        let embedding = match is_packed {
            true => Vector::Base64(STANDARD.encode(bytemuck::cast_slice(&it.values))),
            false => Vector::Floats(&it.values),
        };
        Item { object: "embedding", index, embedding }
    });
    let tokens = answers.iter().map(|it| it.tokens).sum::<usize>();
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(respond(&call, &answers, &List { object: "list", model, data: data.collect(), usage }))
}

pub(super) async fn embed(call: Call<'_>) -> Result<Response, Refusal> {
    let mut fields = Fields::new(&call.body)?;
    let normalize = fields.flag("normalize")?.unwrap_or(true);
    let (_, answers) = vectors(&call, fields, "inputs", Some(normalize)).await?;
    Ok(respond(&call, &answers, &Vec::from_iter(answers.iter().map(|it| &it.values))))
}

/// The model that is to classify, or with a `query` to rerank, and what the `fields` ask of it. They must have no more.
fn scorer<'a>(
    call: &Call<'a>,
    mut fields: Fields<'_>,
    query: Option<String>,
) -> Result<(&'a Worker<Scoring>, Asked), Refusal> {
    let pick = |task: &'a Task| match task {
        Task::Classify(own) if query.is_none() || own.facts().width == 1 => Some(own),
        _ => None,
    };
    let (name, verb) = (fields.text("model")?, if query.is_some() { "rerank" } else { "classify" });
    // A reranker classifies only where no model with labels does.
    let has_labels = |task| pick(task).filter(|own| query.is_some() || own.facts().width > 1);
    let found = call.models.find(name.as_deref(), verb, has_labels);
    let (_, worker) = found.or_else(|_| call.models.find(name.as_deref(), verb, pick))?;
    let is_raw = fields.flag("raw_scores")?.unwrap_or(false);
    let asked = Asked {
        query,
        is_raw,
        refuses_cuts: fields.flag("truncate")? == Some(false),
        prompt: None,
    };
    fields.finish(&RIGHT).map(|()| (worker, asked))
}

pub(super) async fn rerank(call: Call<'_>) -> Result<Response, Refusal> {
    #[derive(Serialize)]
    struct Rank<'a> {
        index: usize,
        score: f32,
        #[serde(skip_serializing_if = "Option::is_none")]
        text: Option<&'a String>,
    }
    let mut fields = Fields::new(&call.body)?;
    let query = parse("query", fields.required("query")?, "a string")?;
    let texts = fields.texts("texts", MOST_TEXTS)?;
    let returns_text = fields.flag("return_text")?.unwrap_or(false);
    call.charge.add(if returns_text { 2 * call.body.len() } else { 0 })?;
    let (shown, (worker, asked)) = (
        if returns_text { texts.clone() } else { Vec::new() },
        scorer(&call, fields, Some(query))?,
    );
    // This API's scores are sigmoids, whatever the model's configuration says.
    let (is_raw, asked) = (asked.is_raw, Asked { is_raw: true, ..asked });
    let score = |logit: f32| if is_raw { logit } else { (1.0 + (-logit).exp()).recip() };
    let answers =
        ask(&call, worker, texts.into_iter().map(|it| (it, None)).collect(), asked).await?;
    let rank = |(index, it): (usize, &Answer)| Rank {
        index,
        score: score(it.values[0]),
        text: shown.get(index),
    };
    let mut ranks = Vec::from_iter(answers.iter().enumerate().map(rank));
    ranks.sort_by(|a, b| b.score.total_cmp(&a.score));
    Ok(respond(&call, &answers, &ranks))
}

pub(super) async fn predict(call: Call<'_>) -> Result<Response, Refusal> {
    #[derive(Serialize)]
    struct Score<'a> {
        label: &'a str,
        score: f32,
    }
    let mut fields = Fields::new(&call.body)?;
    let given = fields.required("inputs")?;
    let all = items("inputs", given, MOST_TEXTS)?;
    let is_batch = all[0].get().starts_with('[');
    let wanted = "a text, a pair of texts, or a list of such lists, as in [[\"a\"], [\"b\"]]";
    let text = |value| {
        let one = parse("inputs", value, wanted)
            .or_else(|_| parse("inputs", value, wanted).map(|[one]: [String; 1]| one));
        let pair = |_| parse("inputs", value, wanted).map(|(first, second)| (first, Some(second)));
        one.map(|text| (text, None)).or_else(pair)
    };
    let texts =
        if is_batch { all } else { vec![given] }.into_iter().map(text).collect::<Result<_, _>>()?;
    let (worker, asked) = scorer(&call, fields, None)?;
    let answers = ask(&call, worker, texts, asked).await?;
    let scores = Vec::from_iter(answers.iter().map(|answer| {
        let own = worker.facts().labels.iter().zip(&answer.values);
        let mut own = Vec::from_iter(own.map(|(label, &score)| Score { label, score }));
        own.sort_by(|a, b| b.score.total_cmp(&a.score));
        own
    }));
    Ok(if is_batch {
        respond(&call, &answers, &scores)
    } else {
        respond(&call, &answers, &scores[0])
    })
}
