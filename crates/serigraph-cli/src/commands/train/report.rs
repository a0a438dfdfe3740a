//! What a run of training shows while it lasts, and at its end.

use std::fmt::Arguments;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use serigraph_tasks::{Epoch, Outline, Progress, Score, Step, Tuned};

use crate::ranks::Peaks;

/// The time between lines of progress, where there is no terminal for a bar.
const PAUSE: Duration = Duration::from_secs(10);

/// What `--json` keeps of each step: two numbers in a list that grows by doubling.
pub(super) const BYTES_PER_STEP: u64 = 48;

fn in_words(score: Score) -> String {
    let accuracy = score.accuracy.map(|share| format!(", accuracy {:.2}%", 100.0 * share));
    format!("loss {}{}", digits(score.loss), accuracy.unwrap_or_default())
}

fn digits(loss: f64) -> String {
    if (1e-3..1e6).contains(&loss.abs()) || loss == 0.0 {
        format!("{loss:.4}")
    } else {
        format!("{loss:.3e}")
    }
}

/// A reader that has gone away does not stop the training: its error waits for the end.
pub(super) struct Report<W> {
    out: W,
    shown: io::Result<()>,
    json: bool,
    plan: Value,
    bar: Option<ProgressBar>,
    last_line: Option<Instant>,
    /// The steps and the epochs that are planned.
    planned: [u64; 2],
    pub(super) first_step: u64,
    pub(super) tuned: Option<Tuned>,
    total_ms: f64,
    steps: u64,
    /// The steps that automatic loss scaling left out, and its latest scale.
    skipped: u64,
    loss_scale: f64,
    losses: Vec<f64>,
    step_ms: Vec<f64>,
    validation: Vec<Value>,
}

impl<W: Write> Report<W> {
    pub(super) fn new(out: W, json: bool) -> Self {
        Self {
            out,
            shown: Ok(()),
            json,
            plan: Value::Null,
            bar: None,
            last_line: None,
            planned: [0; 2],
            first_step: 0,
            tuned: None,
            total_ms: 0.0,
            steps: 0,
            skipped: 0,
            loss_scale: 1.0,
            losses: Vec::new(),
            step_ms: Vec::new(),
            validation: Vec::new(),
        }
    }

    fn line(&mut self, text: Arguments<'_>) {
        if !self.json && self.shown.is_ok() {
            let mut write = || writeln!(self.out, "{text}").and_then(|()| self.out.flush());
            self.shown = self.bar.as_ref().map(|bar| bar.suspend(&mut write)).unwrap_or_else(write);
        }
    }

    pub(super) fn show(&mut self, progress: Progress<'_>) -> ControlFlow<()> {
        match progress {
            Progress::Planned(outline) => self.start(outline),
            Progress::Step(step) => self.step(step),
            Progress::Epoch(epoch) => self.epoch(epoch),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn start(&mut self, outline: &Outline) {
        self.line(format_args!("{outline}"));
        if self.json {
            self.plan = serde_json::from_str(&outline.to_json()).unwrap_or_default();
        }
        let all = outline.steps();
        (self.planned, self.first_step) = ([all, outline.epochs().into()], outline.first_step);
        if let first @ 1.. = self.first_step {
            self.line(format_args!("resumed  after step {first}"));
        }
        if io::stderr().is_terminal() {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left");
            let bar = ProgressBar::new(all).with_position(self.first_step);
            bar.reset_eta();
            self.bar = Some(bar.with_style(style.expect("the template is valid")));
        }
    }

    fn step(&mut self, Step { number, epoch, outcome, milliseconds: ms, .. }: Step) {
        self.skipped += u64::from(outcome.skipped());
        self.loss_scale = outcome.loss_scale();
        (self.steps, self.total_ms) = (self.steps + 1, self.total_ms + ms);
        if self.json {
            self.losses.push(outcome.loss());
            self.step_ms.push(ms);
        }
        let loss = digits(outcome.loss());
        if let Some(bar) = &self.bar {
            bar.set_message(format!("epoch {epoch}, loss {loss}"));
            bar.inc(1);
        } else if self.last_line.is_none_or(|last| last.elapsed() >= PAUSE) {
            tracing::info!("step {number} of {}, epoch {epoch}: loss {loss}", self.planned[0]);
            self.last_line = Some(Instant::now());
        }
    }

    fn epoch(&mut self, Epoch { number, step, training, held_out, .. }: Epoch) {
        let other = held_out.map(|it| format!("; held out: {}", in_words(it))).unwrap_or_default();
        let all = self.planned[1];
        self.line(format_args!("epoch    {number} of {all}: {}{other}", in_words(training)));
        if let Some(Score { loss, accuracy, .. }) = held_out.filter(|_| self.json) {
            self.validation
                .push(json!({"epoch": number, "step": step, "loss": loss, "accuracy": accuracy}));
        }
    }

    /// `budgeted` says whether `--memory` is for the process.
    pub(super) fn finish(mut self, saved: &Path, peaks: &Peaks, budgeted: bool) -> io::Result<()> {
        self.bar = None;
        if let steps @ 1.. = self.steps {
            let (seconds, each) = (self.total_ms / 1e3, self.total_ms / steps as f64);
            self.line(format_args!("time     {seconds:.1} s for {steps} steps, {each:.2} ms each"));
        }
        if let skipped @ 1.. = self.skipped {
            let (steps, scale) = (self.steps, self.loss_scale);
            tracing::warn!(
                "gradients overflowed in {skipped} of {steps} steps, which changed nothing; the loss scale is now {scale}"
            );
        }
        for line in peaks.lines("").filter(|_| budgeted) {
            self.line(format_args!("{line}"));
        }
        if let Some(Tuned { epochs, saved_epoch, held_out: Some(score), .. }) = self.tuned {
            let early = if epochs < self.planned[1] { ", and training stopped early" } else { "" };
            self.line(format_args!(
                "kept     epoch {saved_epoch}, with a held-out {}{early}",
                in_words(score)
            ));
        }
        self.line(format_args!("saved    {}", saved.display()));
        if !self.json {
            return self.shown;
        }
        // The long lists are written as they are, since a JSON value is four times their size.
        let mut out = io::BufWriter::new(self.out);
        for (start, list) in
            [("{\n  \"losses\": ", &self.losses), (",\n  \"step_ms\": ", &self.step_ms)]
        {
            out.write_all(start.as_bytes())?;
            serde_json::to_writer(&mut out, list)?;
        }
        let rest = json!({
            "first_step": self.first_step,
            "skipped_steps": self.skipped,
            "loss_scale": self.loss_scale,
            "validation": self.validation,
            "saved_epoch": self.tuned.map(|it| it.saved_epoch),
            "measured_peak_bytes": peaks.most(),
            "plan": self.plan,
        });
        writeln!(out, ",{}", &format!("{rest:#}")[1..])?;
        out.flush()
    }
}
