//! What a run of training shows while it lasts, and at its end.

use std::fmt::Arguments;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use serigraph::{Outcome, TrainingPlan};

use super::schedule::Schedule;
use crate::ranks::Peaks;

/// The time between lines of progress, where there is no terminal for a bar.
const PAUSE: Duration = Duration::from_secs(10);

/// What `--json` keeps of each step: two numbers in a list that grows by doubling.
pub(super) const BYTES_PER_STEP: u64 = 48;

/// The mean over batches, each by the targets that it has.
#[derive(Clone, Copy, Default)]
pub(super) struct Mean {
    loss: f64,
    hits: Option<f64>,
    count: f64,
}

impl Mean {
    pub(super) fn add(&mut self, outcome: &Outcome) {
        let count = outcome.count() as f64;
        if count > 0.0 {
            self.loss += outcome.loss() * count;
            self.hits = outcome.accuracy().map(|share| self.hits.unwrap_or(0.0) + share * count);
            self.count += count;
        }
    }

    fn loss(self) -> f64 {
        self.loss / self.count
    }

    fn accuracy(self) -> Option<f64> {
        self.hits.map(|hits| hits / self.count)
    }

    fn text(self) -> String {
        let accuracy = self.accuracy().map(|share| format!(", accuracy {:.2}%", 100.0 * share));
        format!("loss {}{}", digits(self.loss()), accuracy.unwrap_or_default())
    }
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
    epoch: Mean,
    first_step: u64,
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
    pub(super) fn new(out: W, json: bool, first_step: u64) -> Self {
        Self {
            out,
            shown: Ok(()),
            json,
            plan: Value::Null,
            bar: None,
            last_line: None,
            epoch: Mean::default(),
            first_step,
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

    pub(super) fn start(&mut self, plan: &TrainingPlan, schedule: Schedule<'_>) {
        self.line(format_args!("{}", plan.to_string().trim_end()));
        if self.json {
            self.plan = serde_json::from_str(&plan.to_json()).unwrap_or_default();
        }
        let (rows, each, all) = (schedule.rows, schedule.steps_per_epoch(), schedule.steps());
        self.line(format_args!("data     {rows} rows, {each} steps in each epoch, {all} in all"));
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

    pub(super) fn step(&mut self, schedule: Schedule<'_>, step: u64, outcome: &Outcome, ms: f64) {
        self.epoch.add(outcome);
        self.skipped += u64::from(outcome.skipped());
        self.loss_scale = outcome.loss_scale();
        (self.steps, self.total_ms) = (self.steps + 1, self.total_ms + ms);
        if self.json {
            self.losses.push(outcome.loss());
            self.step_ms.push(ms);
        }
        let (epoch, loss) = (schedule.epoch(step) + 1, digits(outcome.loss()));
        if let Some(bar) = &self.bar {
            bar.set_message(format!("epoch {epoch}, loss {loss}"));
            bar.inc(1);
        } else if self.last_line.is_none_or(|last| last.elapsed() >= PAUSE) {
            tracing::info!("step {} of {}, epoch {epoch}: loss {loss}", step + 1, schedule.steps());
            self.last_line = Some(Instant::now());
        }
    }

    /// Ends the epoch whose last step is `step`.
    pub(super) fn epoch(&mut self, schedule: Schedule<'_>, step: u64, held_out: Option<Mean>) {
        let (epoch, own) = (schedule.epoch(step) + 1, std::mem::take(&mut self.epoch).text());
        let other = held_out.map(|mean| format!("; held out: {}", mean.text())).unwrap_or_default();
        self.line(format_args!("epoch    {epoch} of {}: {own}{other}", schedule.flags.epochs));
        if let Some(mean) = held_out.filter(|_| self.json) {
            let (loss, accuracy) = (mean.loss(), mean.accuracy());
            self.validation.push(
                json!({"epoch": epoch, "step": step + 1, "loss": loss, "accuracy": accuracy}),
            );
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
            "measured_peak_bytes": peaks.most(),
            "plan": self.plan,
        });
        writeln!(out, ",{}", &format!("{rest:#}")[1..])?;
        out.flush()
    }
}
