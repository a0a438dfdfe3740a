//! A report's charts, as SVG. No name from a model is written here.

use std::fmt::{self, Write};

use serigraph_options::ByteSize;
use serigraph_runtime::words::duration;

use super::estimate::Estimate;
use super::memory::{Live, Usage};

const WIDTH: f64 = 1000.0;
/// The edges of the plot, which leave room for labels.
const LEFT: f64 = 76.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 10.0;

/// The colours that the style sheet has, as the classes `c0` and on.
pub(super) const COLOURS: usize = 8;

/// Round numbers from 0 to `most`, about `count` of them. They are powers of `base` times 1, 2 or 5.
fn ticks(most: f64, count: f64, base: f64) -> impl Iterator<Item = f64> {
    let unit = base.powf((most / count).log(base).floor());
    let step = [1.0, 2.0, 5.0, base].map(|times| times * unit);
    let step = step.into_iter().filter(|&step| step >= most / count).fold(f64::MAX, f64::min);
    (0..=count as u32).map(move |n| f64::from(n) * step).take_while(move |&tick| tick <= most)
}

/// A plot with time across it.
struct Plot {
    seconds: f64,
    bottom: f64,
}

impl Plot {
    fn open(out: &mut String, label: &str, seconds: f64, height: f64) -> Result<Self, fmt::Error> {
        let plot = Self { seconds: seconds.max(1e-9), bottom: TOP + height };
        let bottom = plot.bottom;
        write!(out, "<svg role=img aria-label='{label}' viewBox='0 0 {WIDTH} {}'>", bottom + 24.0)?;
        for tick in ticks(plot.seconds, 9.0, 10.0) {
            let (x, y, text) = (plot.x(tick), bottom + 18.0, duration(tick));
            write!(out, "<path class=grid d='M{x:.1} {TOP}V{}'/>", bottom + 4.0)?;
            write!(out, "<text x='{x:.1}' y='{y}' text-anchor=middle>{text}</text>")?;
        }
        Ok(plot)
    }

    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * seconds / self.seconds
    }
}

fn label_row(out: &mut String, y: f64, text: impl fmt::Display) -> fmt::Result {
    write!(out, "<text x='{}' y='{:.1}' text-anchor=end>{text}</text>", LEFT - 8.0, y + 4.0)
}

/// What is live in a device's arena, under a line at the arena's size.
pub(super) fn memory(out: &mut String, usage: &Usage, height: f64) -> fmt::Result {
    let plot = Plot::open(out, "Memory over time", usage.seconds, height)?;
    let most = usage.arena_bytes as f64;
    let y = |bytes: f64| plot.bottom - height * bytes / most;
    for tick in ticks(most, (height / 32.0).round(), 2.0) {
        write!(out, "<path class=grid d='M{LEFT} {:.1}H{RIGHT}'/>", y(tick))?;
        label_row(out, y(tick), ByteSize::new(tick as u64))?;
    }
    let streams = usage.samples.iter().any(|live| live.streamed > 0);
    // The activations are drawn over the total, which leaves the streamed part to be seen.
    for (class, all) in [("c1", true), ("c0", false)].into_iter().skip(usize::from(!streams)) {
        let bytes = |live: Live| if all { live.total() } else { live.activations };
        write!(out, "<path class={class} d='M{LEFT} {}", plot.bottom)?;
        let mut done = 0;
        for run in usage.samples.chunk_by(|&a, &b| bytes(a) == bytes(b)) {
            done += run.len();
            let x = plot.x(plot.seconds * done as f64 / usage.samples.len() as f64);
            write!(out, "V{:.1}H{x:.1}", y(bytes(run[0]) as f64))?;
        }
        write!(out, "V{}Z'/>", plot.bottom)?;
    }
    writeln!(
        out,
        "<path class=limit d='M{LEFT} {:.1}H{RIGHT}'/></svg>",
        y(usage.arena_bytes as f64)
    )
}

/// A row for each device, and a bar for each interval that a micro-batch has on it.
pub(super) fn timeline(out: &mut String, estimate: &Estimate, devices: usize) -> fmt::Result {
    let row = if devices > 16 { 16.0 } else { 32.0 };
    let end = estimate.intervals.iter().map(|interval| interval.seconds.end).fold(0.0, f64::max);
    let plot = Plot::open(out, "Timeline", end, row * devices as f64)?;
    let middle = |device: usize| TOP + row * (device as f64 + 0.5);
    for device in 0..devices {
        label_row(out, middle(device), format_args!("device {device}"))?;
    }
    for interval in &estimate.intervals {
        let (x, number) = (plot.x(interval.seconds.start), interval.micro_batch);
        let width = (plot.x(interval.seconds.end) - x - 1.0).max(0.5);
        write!(
            out,
            "<rect class=c{} x='{x:.1}' y='{}' width='{width:.1}' height='{}' rx='2'>\
             <title>micro-batch {number}, stage {}: {}</title></rect>",
            number % COLOURS,
            middle(interval.device) - row / 2.0 + 2.0,
            row - 4.0,
            interval.stage,
            duration(interval.seconds.end - interval.seconds.start)
        )?;
        if width > 16.0 {
            let (x, y) = (x + width / 2.0, middle(interval.device) + 4.0);
            write!(out, "<text class=on x='{x:.1}' y='{y}'>{number}</text>")?;
        }
    }
    writeln!(out, "</svg>")
}
