//! What was said and when, and the subtitles of that.

/// A stretch of speech.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// In seconds.
    pub start: f64,
    /// In seconds.
    pub end: f64,
    /// With any space that parts it from the one before.
    pub text: String,
}

/// All that was said.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// In order.
    pub segments: Vec<Segment>,
    /// Its code, as it was given or found. Silence has none.
    pub language: Option<String>,
    /// The seconds of sound.
    pub duration: f64,
}

impl Transcript {
    /// The text of all its segments.
    pub fn text(&self) -> String {
        String::from_iter(self.segments.iter().map(|segment| &*segment.text)).trim().into()
    }

    /// As SubRip subtitles.
    pub fn to_srt(&self) -> String {
        // SubRip has no escapes, so what would start a tag or a line of times is broken by a word joiner.
        let escapes = [("<", "<\u{2060}"), ("{", "{\u{2060}"), ("-->", "--\u{2060}>")];
        let cue = |(number, segment): (usize, &Segment)| {
            format!("{number}\n{}", segment.cue(',', escapes))
        };
        (1..).zip(&self.segments).map(cue).collect()
    }

    /// As WebVTT subtitles.
    pub fn to_vtt(&self) -> String {
        let escapes = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")];
        self.segments
            .iter()
            .fold("WEBVTT\n\n".into(), |all, segment| all + &segment.cue('.', escapes))
    }
}

impl Segment {
    fn cue(&self, point: char, escapes: [(&str, &str); 3]) -> String {
        let [start, end] = [self.start, self.end].map(|seconds| {
            let ms = (seconds * 1e3).round() as u64;
            format!(
                "{:02}:{:02}:{:02}{point}{:03}",
                ms / 3_600_000,
                ms / 60_000 % 60,
                ms / 1000 % 60,
                ms % 1000
            )
        });
        let line = Vec::from_iter(self.text.split_whitespace()).join(" ");
        let text = escapes.iter().fold(line, |line, (from, to)| line.replace(from, to));
        format!("{start} --> {end}\n{text}\n\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_subtitles() {
        let segment = Segment { start: 0.5, end: 3723.456, text: " a <b>\n\n1 --> R&D".into() };
        let transcript = Transcript { segments: vec![segment], ..Transcript::default() };
        assert_eq!(
            transcript.to_vtt(),
            "WEBVTT\n\n00:00:00.500 --> 01:02:03.456\na &lt;b&gt; 1 --&gt; R&amp;D\n\n"
        );
        assert_eq!(
            transcript.to_srt(),
            "1\n00:00:00,500 --> 01:02:03,456\na <\u{2060}b> 1 --\u{2060}> R&D\n\n"
        );
    }
}
