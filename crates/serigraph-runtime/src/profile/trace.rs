//! A profile's timeline, in Chrome's trace-event format.

use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

use super::{Profile, Span, Subject};
use crate::words::name;

impl Profile {
    /// Writes the timeline as JSON that Perfetto opens, with a track for each lane. It holds the
    /// first 65,536 events.
    pub fn write_trace(&self, writer: impl Write) -> io::Result<()> {
        let label = |what: &str, track: usize, name: String| {
            let name = json!({ "name": name });
            json!({ "ph": "M", "name": what, "pid": 1, "tid": track + 1, "args": name })
        };
        let title = match self.spans_left_out {
            0 => "Serigraph".into(),
            count => format!("Serigraph ({count} later events are left out)"),
        };
        let lanes = (0..self.lanes).map(|lane| format!("lane {lane}"));
        let tracks = ["runs".into()].into_iter().chain(lanes).enumerate();
        let tracks = tracks.map(|(track, name)| label("thread_name", track, name));
        let mut writer = BufWriter::new(writer);
        write!(writer, "{{\"traceEvents\":[\n{}", label("process_name", 0, title))?;
        for event in tracks.chain(self.spans.iter().map(|span| self.event(span))) {
            write!(writer, ",\n{event}")?;
        }
        writeln!(writer, "\n]}}")?;
        writer.flush()
    }

    fn event(&self, Span { what, track, nanoseconds }: &Span) -> Value {
        let (name, category, details) = match *what {
            Subject::Run(number) => ("run".into(), "run", json!({ "run": number })),
            Subject::Visit { micro_batch, stage } => {
                (format!("stage {stage}"), "stage", json!({ "micro_batch": micro_batch }))
            }
            Subject::Step(position) => {
                let step = &self.steps[position as usize];
                let details = json!({ "kind": step.kind, "nodes": step.nodes_in_words() });
                (name(step.nodes.first().unwrap_or(&step.kind)), "step", details)
            }
        };
        json!({
            "ph": "X",
            "name": name,
            "cat": category,
            "pid": 1,
            "tid": track + 1,
            "ts": nanoseconds.start as f64 / 1e3,
            "dur": (nanoseconds.end - nanoseconds.start) as f64 / 1e3,
            "args": details,
        })
    }
}
