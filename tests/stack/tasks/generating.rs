//! However a sequence is run, it gets the tokens that plain loops give.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serigraph::{ErrorKind, SessionOptions};
use serigraph_tasks::{
    Finish, Generation, GenerationSettings, Generator, Loader, Prompt, TaskError,
};

use super::models::{CONTEXT, Dialect, folder, logprobs};

const DECODERS: [Dialect; 6] = [
    Dialect::Grouped,
    Dialect::Concat,
    Dialect::Standard,
    Dialect::Scatter,
    Dialect::Hybrid,
    Dialect::Odd,
];

fn prompt(len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| rng.u32(..256)).collect()
}

fn settings(generator: &Generator, tokens: usize) -> GenerationSettings {
    let mut settings = generator.settings().clone();
    (settings.max_tokens, settings.ignore_eos, settings.logprobs) = (Some(tokens), true, true);
    settings
}

/// Each token must have its true log-probability, and if `is_greedy` the best.
#[track_caller]
fn check(dialect: Dialect, prompt: &[u32], answer: &Generation, is_greedy: bool) {
    let mut tokens = if dialect == Dialect::Text { vec![257] } else { prompt.to_vec() };
    assert_eq!(answer.logprobs.len(), answer.token_ids.len());
    for (&token, logprob) in answer.token_ids.iter().zip(&answer.logprobs) {
        let expected = logprobs(dialect, &tokens, prompt);
        let wanted =
            if is_greedy { expected.iter().copied().fold(f32::MIN, f32::max) } else { *logprob };
        let errors = [logprob, &wanted].map(|own| (own - expected[token as usize]).abs());
        assert!(
            errors.iter().all(|&error| error < 1e-4),
            "{dialect:?} after {} tokens: {errors:?}",
            tokens.len()
        );
        tokens.push(token);
    }
}

fn finish_all(generator: &mut Generator) -> Vec<Generation> {
    let mut answers = BTreeMap::new();
    while !generator.is_idle() {
        let updates = generator.step().unwrap().into_iter();
        answers.extend(updates.filter_map(|update| Some((update.sequence, update.finished?))));
    }
    answers.into_values().collect()
}

#[test]
fn every_dialect_gives_the_plain_tokens_alone_and_together() {
    for dialect in DECODERS.into_iter().chain([Dialect::Text]) {
        let mut generator = Generator::open(folder(dialect).path()).unwrap();
        let lengths = [1, 3, 17, 83, 5, 64, 2, 30, 9, 11];
        for len in &lengths[..4] {
            let answer =
                generator.generate(Prompt::Tokens(prompt(*len)), &settings(&generator, 6), |_| ());
            check(dialect, &prompt(*len), &answer.unwrap(), true);
        }
        // They are more than there are slots, and leave at different times.
        for (at, len) in lengths.into_iter().enumerate() {
            generator.start(Prompt::Tokens(prompt(len)), &settings(&generator, 16 - at)).unwrap();
        }
        let answers = finish_all(&mut generator);
        assert!(answers.iter().map(|it| it.token_ids.len()).eq((7..=16).rev()));
        lengths
            .iter()
            .zip(&answers)
            .for_each(|(len, answer)| check(dialect, &prompt(*len), answer, true));
    }
}

#[test]
fn a_generation_compiles_a_handful_of_programs() {
    for dialect in DECODERS.into_iter().filter(|&it| it != Dialect::Odd) {
        let (model, cache) = (folder(dialect), tempfile::TempDir::new().unwrap());
        let session = serigraph::Session::open(model.path().join("model.onnx")).unwrap();
        assert_eq!(
            session.decoder().span(1, CONTEXT).map(|span| span.limit).map_err(|it| it.0),
            Ok(CONTEXT),
            "{dialect:?}"
        );
        let mut options = SessionOptions::default();
        options.set_enable_engine_caching(true).set_cache_path(cache.path().to_str().unwrap());
        let mut generator = Loader::default().options(options).generator(model.path()).unwrap();
        generator.generate(Prompt::Tokens(prompt(70)), &settings(&generator, 100), |_| ()).unwrap();
        assert!((1..=6).contains(&files(cache.path())), "{dialect:?}: {}", files(cache.path()));
    }
}

fn files(folder: &std::path::Path) -> usize {
    let each = |path: std::path::PathBuf| if path.is_dir() { files(&path) } else { 1 };
    fs::read_dir(folder).unwrap().map(|entry| each(entry.unwrap().path())).sum()
}

#[test]
fn a_common_prefix_is_read_once() {
    for dialect in [Dialect::Grouped, Dialect::Concat, Dialect::Hybrid] {
        let mut generator = Generator::open(folder(dialect).path()).unwrap();
        let mut ask = |tokens: Vec<u32>| {
            let answer = generator
                .generate(Prompt::Tokens(tokens.clone()), &settings(&generator, 4), |_| ())
                .unwrap();
            check(dialect, &tokens, &answer, true);
            (answer.cached_tokens, [tokens, answer.token_ids].concat())
        };
        let (cached, first) = ask(prompt(40));
        assert_eq!((cached, ask([first, prompt(9)].concat()).0), (0, 43));
        // A state cannot go back.
        let cached = ask([&prompt(40)[..25], &[300, 301]].concat()).0;
        assert_eq!(cached, if dialect == Dialect::Hybrid { 0 } else { 25 });
    }
}

#[test]
fn a_seed_gives_the_same_bits_whatever_the_cache_holds() {
    let mut generator = Generator::open(folder(Dialect::Grouped).path()).unwrap();
    let mut settings = settings(&generator, 20);
    (settings.seed, settings.temperature) = (Some(1), 1.0);
    let [first, second] = [(); 2]
        .map(|()| generator.generate(Prompt::Tokens(prompt(90)), &settings, |_| ()).unwrap());
    assert_eq!((first.cached_tokens, second.cached_tokens), (0, 64));
    assert_eq!(first.logprobs, second.logprobs);
}

#[test]
fn guessing_changes_no_token_whether_it_is_right_or_wrong() {
    let mut generator = Generator::open(folder(Dialect::Grouped).path()).unwrap();
    let mut all = 0;
    for (seed, temperature) in (0..24).zip([0.0, 0.05, 0.2].into_iter().cycle()) {
        let mut settings = settings(&generator, 80);
        (settings.seed, settings.temperature) = ((temperature > 0.0).then_some(seed), temperature);
        let mut answer = |tokens: &[u32], speculation| {
            settings.speculation = speculation;
            generator.generate(Prompt::Tokens(tokens.into()), &settings, |_| ()).unwrap()
        };
        // With a little of its own answer in the prompt, it has something to guess from.
        let mut tokens = prompt(90 + seed as usize);
        for _ in 0..6 {
            let own = answer(&tokens, false).token_ids;
            tokens[..60].copy_from_slice(&own[..60]);
        }
        let (plain, guessed) = (answer(&tokens, false), answer(&tokens, true));
        assert_eq!((&plain.token_ids, plain.guessed_tokens), (&guessed.token_ids, 0));
        check(Dialect::Grouped, &tokens, &guessed, temperature == 0.0);
        all += guessed.guessed_tokens;
    }
    assert!(all > 10, "{all}");
}

#[test]
fn pieces_are_whole_characters_and_end_before_a_stop_string() {
    let mut generator = Generator::open(folder(Dialect::Grouped).path()).unwrap();
    let mut settings = settings(&generator, 150);
    (settings.temperature, settings.top_k, settings.seed) = (5.0, 0, Some(3));
    let mut stream = |settings: &GenerationSettings| {
        let mut text = String::new();
        let answer = generator.generate("a", settings, |piece| text += piece).unwrap();
        assert_eq!(text, answer.text);
        answer
    };
    let whole = stream(&settings);
    let bytes =
        Vec::from_iter(whole.token_ids.iter().filter_map(|&token| u8::try_from(token).ok()));
    assert_eq!((&*whole.text, whole.finish), (&*String::from_utf8_lossy(&bytes), Finish::Length));
    assert!(whole.text.chars().any(|c| c.len_utf8() == 2));
    let stop = String::from_iter(whole.text.chars().skip(30).take(4));
    settings.stop = vec!["never".into(), stop.clone()];
    let stopped = stream(&settings);
    assert_eq!(
        (&*stopped.text, stopped.finish),
        (whole.text.split(&stop).next().unwrap(), Finish::Stop)
    );
}

#[test]
fn a_generation_ends_with_its_end_token_or_its_context() {
    for dialect in DECODERS {
        let model = folder(dialect);
        let mut generator = Generator::open(model.path()).unwrap();
        let settings = settings(&generator, 1000);
        let full = generator.generate(Prompt::Tokens(prompt(190)), &settings, |_| ()).unwrap();
        assert_eq!((full.finish, full.token_ids.len()), (Finish::Context, 10));
        check(dialect, &prompt(190), &full, true);
        let error = generator.start(Prompt::Tokens(prompt(CONTEXT)), &settings).unwrap_err();
        assert!(
            error.to_string().contains("200 tokens, and only 199 fit in the context"),
            "{error}"
        );

        let end = full.token_ids[0];
        fs::write(
            model.path().join("generation_config.json"),
            format!("\u{feff}{{\"eos_token_id\": {end}}}"),
        )
        .unwrap();
        let mut generator = Generator::open(model.path()).unwrap();
        let ended = generator
            .generate(Prompt::Tokens(prompt(190)), &generator.settings().clone(), |_| ())
            .unwrap();
        assert_eq!((ended.finish, ended.token_ids, &*ended.text), (Finish::End, vec![end], ""));
    }
}

#[test]
fn a_budget_limits_the_cache_and_sequences_take_turns_in_it() {
    let model = folder(Dialect::Grouped);
    let open = |bytes: u64| {
        let options = SessionOptions::from_toml(&format!("memory = {bytes}")).unwrap();
        Loader::default().options(options).generator(model.path())
    };
    let Err(TaskError::Budget { needed: bytes, .. }) = open(1 << 20) else { panic!("it fits") };
    assert!(open(bytes - 1).is_err());
    let mut generator = open(bytes).unwrap();
    // A page of each head holds as many.
    let most = generator.context();
    assert!((32..CONTEXT).contains(&most), "{most}");
    let error =
        generator.start(Prompt::Tokens(prompt(most + 1)), &settings(&generator, 1)).unwrap_err();
    assert!(
        matches!(error, TaskError::LongPrompt { by_budget: true, .. })
            && error.kind() == ErrorKind::Memory
    );

    let mut generator = open(bytes + 2 * 256 * most as u64).unwrap();
    for len in [20, 21, 22] {
        generator.start(Prompt::Tokens(prompt(len)), &settings(&generator, most)).unwrap();
    }
    for (len, answer) in (20..23).zip(finish_all(&mut generator)) {
        assert_eq!(answer.token_ids.len(), most);
        check(Dialect::Grouped, &prompt(len), &answer, true);
    }
}

#[test]
fn the_least_budget_takes_every_dialect_to_the_end_of_its_context() {
    for dialect in DECODERS.into_iter().chain([Dialect::Text]) {
        let (model, options) =
            (folder(dialect), |bytes| SessionOptions::from_toml(&format!("memory = {bytes}")));
        let open =
            |bytes: u64| Loader::default().options(options(bytes).unwrap()).generator(model.path());
        let Err(TaskError::Budget { needed, .. }) = open(1 << 20) else { panic!("it fits") };
        let mut generator = open(needed).unwrap();
        let len = if dialect == Dialect::Text { CONTEXT } else { 20 };
        let answer =
            generator.generate(Prompt::Tokens(prompt(len)), &settings(&generator, 999), |_| ());
        assert_eq!(
            answer.map(|it| it.finish).map_err(|it| it.to_string()),
            Ok(Finish::Context),
            "{dialect:?}"
        );
    }
}

#[test]
fn a_cancelled_step_loses_nothing_and_a_cancelled_sequence_is_gone() {
    let mut generator = Generator::open(folder(Dialect::Concat).path()).unwrap();
    let (flag, settings) = (Arc::<AtomicBool>::default(), settings(&generator, 9));
    generator.cancel_on(flag.clone());
    let [first, _] =
        [4, 5].map(|len| generator.start(Prompt::Tokens(prompt(len)), &settings).unwrap());
    (0..3).for_each(|_| drop(generator.step().unwrap()));
    flag.store(true, Ordering::SeqCst);
    assert_eq!(generator.step().unwrap_err().kind(), ErrorKind::Cancelled);
    flag.store(false, Ordering::SeqCst);
    generator.cancel(first);
    let [answer] = &finish_all(&mut generator)[..] else { panic!("one is left") };
    assert_eq!(answer.token_ids.len(), 9);
    check(Dialect::Concat, &prompt(5), answer, true);
}
