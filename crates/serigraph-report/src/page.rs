//! A report as one HTML page, with no script and nothing to fetch.

use std::fmt::{self, Write};

use serigraph_options::ByteSize;
use serigraph_runtime::words::{counted, duration, flops, name};

use super::Report;
use super::charts::{self, COLOURS};
use super::ipus::CAVEAT;
use super::memory::Pool;
use super::tensors::{LARGEST, Listed};

/// The policy would stop a script or a request, should a name ever get past [`escaped`].
const HEAD: &str = "<!doctype html><html lang=en><meta charset=utf-8>\
    <meta name=viewport content='width=device-width,initial-scale=1'>\
    <meta http-equiv=Content-Security-Policy content=\"default-src 'none';style-src 'unsafe-inline'\">";

fn escaped(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(text.into(), |text: String, (sign, entity)| text.replace(*sign, entity))
}

/// Text in which backquotes mark code.
fn prose(text: &str) -> String {
    let part = |(part, is_code)| match is_code {
        true => format!("<code>{}</code>", escaped(part)),
        false => escaped(part),
    };
    text.split('`').zip([false, true].into_iter().cycle()).map(part).collect()
}

/// A table of plain text. Each column has a heading and a class.
fn table<const N: usize>(
    out: &mut String,
    columns: [(&str, &str); N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    write!(out, "<div class=table><table><tr>")?;
    columns.iter().try_for_each(|(heading, class)| write!(out, "<th class='{class}'>{heading}"))?;
    for row in rows {
        write!(out, "\n<tr>")?;
        for (cell, (_, class)) in row.iter().zip(columns) {
            let cell = if class == "name" { escaped(cell) } else { prose(cell) };
            write!(out, "<td class='{class}'>{cell}")?;
        }
    }
    writeln!(out, "</table></div>")
}

/// A bar of shares, each with its colour and its label, and a key to them.
fn bar(out: &mut String, shares: impl Iterator<Item = (usize, f64, String)>) -> fmt::Result {
    let mut key = String::new();
    write!(out, "<div class=bar>")?;
    for (colour, share, label) in shares.filter(|share| share.1 > 0.0) {
        let colour = colour % COLOURS;
        write!(out, "<i class=c{colour} style='width:{:.2}%'></i>", share * 100.0)?;
        write!(key, "<span><i class=c{colour}></i>{}</span>", escaped(&label))?;
    }
    writeln!(out, "</div><p class=key>{key}</p>")
}

impl Report {
    /// The report as a self-contained HTML page, with `title` as its heading.
    pub fn to_html(&self, title: &str) -> String {
        let mut page = String::new();
        let (title, style) = (escaped(&name(title)), include_str!("page.css"));
        let device = escaped(&format!("{}, backend {}", self.plan.device, self.plan.backend));
        page += &format!("{HEAD}<title>Plan for {title}</title><style>\n{style}</style>\n");
        page += &format!("<main><h1>Plan for {title}</h1><p class=note>{device}</p>\n");
        let sections = [Self::summary, Self::advice, Self::memory, Self::time, Self::largest];
        let written = sections.iter().try_for_each(|section| section(self, &mut page));
        written.expect("a string takes any text");
        page + "</main></html>\n"
    }

    fn summary(&self, out: &mut String) -> fmt::Result {
        let plan = &self.plan;
        let figures = [
            (ByteSize::new(plan.peak_bytes).to_string(), format!("peak{}", self.limit_in_words())),
            (duration(self.estimate.total()), "estimated time".into()),
            (plan.micro_batch.to_string(), "rows in a micro-batch".into()),
            (format!("{} × {}", plan.replicas, plan.stages.len()), "replicas × stages".into()),
        ];
        write!(out, "<div class=figures>")?;
        figures.iter().try_for_each(|(figure, label)| write!(out, "<p><b>{figure}</b>{label}"))?;
        writeln!(out, "</div><h2>Choices</h2>")?;
        let choices = self.choices.iter();
        let rows = choices.map(|it| [it.topic.into(), it.made.clone(), it.reason.clone()]);
        table(out, [("", "topic"), ("Choice", ""), ("Reason", "")], rows)?;
        let ranks = serigraph_runtime::plan::ranks_in_words(&plan.ranks);
        if ranks.is_empty() {
            return Ok(());
        }
        table(out, [("Ranks", "")], ranks.into_iter().map(|line| [line]))
    }

    fn advice(&self, out: &mut String) -> fmt::Result {
        let Some(ipus) = &self.ipus else { return Ok(()) };
        write!(out, "<h2>How many IPUs</h2><p class=verdict>{}.<ul>", escaped(&ipus.verdict()))?;
        ipus.cuts_in_words().try_for_each(|cut| write!(out, "<li>{}", prose(&cut)))?;
        write!(out, "</ul>")?;
        ipus.fewest
            .iter()
            .try_for_each(|fit| write!(out, "<pre>{}</pre>", escaped(&fit.options)))?;
        writeln!(out, "<p class=note>{}</p>", prose(CAVEAT))
    }

    fn memory(&self, out: &mut String) -> fmt::Result {
        let size = ByteSize::new;
        writeln!(out, "<h2>Memory by kind</h2>")?;
        let mut kinds = Vec::new();
        for pool @ Pool { name, limit, .. } in &self.pools {
            let of = self.limit_in_words();
            write!(out, "<h3>{name} <small>{}{of}</small></h3>", size(pool.total()))?;
            let whole = limit.unwrap_or(0).max(pool.total()) as f64;
            let shares = pool.kinds.iter().map(|(kind, bytes)| {
                if !kinds.contains(&kind) {
                    kinds.push(kind);
                }
                let colour = kinds.iter().position(|&known| known == kind).unwrap_or(0);
                // The first two colours are for what is inside an arena.
                (colour + 2, *bytes as f64 / whole, format!("{kind} {}", size(*bytes)))
            });
            bar(out, shares)?;
        }

        writeln!(
            out,
            "<h2>Memory over time</h2><p class=note>What is live in an arena during one \
             micro-batch, by estimated time. All else above is held throughout.</p><p class=key>\
             <span><i class=c0></i>activations</span><span><i class=c1></i>streamed</span>\
             <span><i class=limit></i>size of the arena</span></p>"
        )?;
        for (device, usage) in self.usage.iter().enumerate() {
            write!(out, "<h3>device {device} <small>arena {}", size(usage.arena_bytes))?;
            if !usage.fullest.is_empty() {
                write!(out, ", fullest at <code>{}</code>", escaped(&name(&usage.fullest)))?;
            }
            write!(out, "</small></h3>")?;
            if usage.arena_bytes > 0 {
                charts::memory(out, usage, if self.usage.len() > 2 { 96.0 } else { 192.0 })?;
            }
        }
        Ok(())
    }

    fn time(&self, out: &mut String) -> fmt::Result {
        let (plan, estimate) = (&self.plan, &self.estimate);
        write!(out, "<h2>Timeline</h2><p class=note>An estimate from a cost model, for ")?;
        let shown = estimate.intervals.len() / plan.stages.len();
        if shown < estimate.depth {
            write!(out, "the first {shown} of ")?;
        }
        write!(out, "{}", counted(estimate.depth, "micro-batch", "micro-batches"))?;
        write!(out, "{}.", if plan.replicas > 1 { " on one replica" } else { "" })?;
        if plan.workers > plan.replicas * self.usage.len() {
            write!(
                out,
                " Those that share a device are drawn in interval, each at its full speed."
            )?;
        }
        write!(out, "</p>")?;
        charts::timeline(out, estimate, self.usage.len())?;
        write!(out, "<h3>where the time goes <small>{}</small></h3>", duration(estimate.total()))?;
        let shares = estimate.parts().enumerate().map(|(colour, (part, seconds))| {
            (colour, seconds / estimate.total(), format!("{part} {}", duration(seconds)))
        });
        bar(out, shares)?;

        let stages = plan.stages.iter().zip(&estimate.stages).zip(&self.bounds).enumerate();
        let rows = stages.map(|(number, ((stage, time), [first, last]))| {
            let [number, device, steps] =
                [number, stage.device, stage.steps].map(|n| n.to_string());
            let (work, time) = (flops(stage.flops), duration(time.total()));
            [number, device, name(first), name(last), steps, work, time]
        });
        let columns = [
            ("Stage", "number"),
            ("Device", "number"),
            ("From", "name"),
            ("To", "name"),
            ("Steps", "number"),
            ("Arithmetic", "number"),
            ("Micro-batch", "number"),
        ];
        table(out, columns, rows)
    }

    fn largest(&self, out: &mut String) -> fmt::Result {
        let lists = [
            ("Largest weights", &self.tensors.weights),
            ("Largest tensors of a micro-batch", &self.tensors.activations),
        ];
        for (heading, list) in lists.into_iter().filter(|(_, list)| !list.is_empty()) {
            writeln!(out, "<h2>{heading}</h2>")?;
            let row = |tensor: &Listed| {
                let info = tensor.info.as_ref().map(ToString::to_string).unwrap_or_default();
                let size = ByteSize::new(tensor.bytes).to_string();
                [name(&tensor.name), info, tensor.kind.into(), tensor.device.to_string(), size]
            };
            let columns = [
                ("Name", "name"),
                ("Type", "word"),
                ("Kept", "word"),
                ("Device", "number"),
                ("Size", "number"),
            ];
            table(out, columns, list.iter().take(LARGEST).map(row))?;
        }
        Ok(())
    }
}
