//! The one way to the terminal. Text may be a server's, so nothing in it may steer the display.

use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};

use serde::Serialize;

use crate::failure::{Exit, Failure, Result};

/// Standard output, as text or as JSON.
#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self { json }
    }

    /// Writes a line for people, unless JSON was asked for.
    pub(crate) fn text(self, text: impl Display) -> Result {
        if self.json { Ok(()) } else { self.line(text) }
    }

    /// Writes a line of JSON, if that was asked for.
    pub(crate) fn data(self, data: &impl Serialize) -> Result {
        if self.json {
            self.line(to_json(data)?)
        } else {
            Ok(())
        }
    }

    /// Writes a line in either case.
    pub(crate) fn line(self, text: impl Display) -> Result {
        let written = io::stdout().write_all(harmless_line(text).as_bytes());
        written.map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Failure::new(Exit::ClosedPipe, ""),
            _ => Failure::local(format!("cannot write to standard output: {error}")),
        })
    }
}

pub(crate) fn to_json(data: &impl Serialize) -> Result<String> {
    serde_json::to_string(data).map_err(|e| Failure::local(format!("cannot write JSON: {e}")))
}

/// Writes a line to standard error. If that fails, there is nowhere to say so.
pub(crate) fn aside(text: impl Display) {
    let _ = io::stderr().write_all(harmless_line(text).as_bytes());
}

/// Escapes controls, line breaks and the marks that reorder text. The escape is JSON's, and compact
/// JSON has such characters only in its strings, so it keeps its meaning.
fn harmless_line(text: impl Display) -> String {
    let mut line = String::new();
    for c in text.to_string().chars() {
        let reorders = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            let _ = write!(line, "\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    line + "\n"
}

/// A time in nanoseconds, to three figures.
pub(crate) fn time(nanoseconds: u64) -> String {
    match nanoseconds {
        ..1000 => format!("{nanoseconds} ns"),
        _ => scaled(nanoseconds as f64, &["ns", "µs", "ms", "s"]),
    }
}

/// A quantity to three figures, in the largest of `units` that fits. Each is 1,000 of the last.
pub(crate) fn scaled(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= 999.5 && !larger.is_empty() => scaled(value / 1e3, larger),
        _ => {
            let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
            format!("{value:.decimals$} {}", units[0]).trim_end().into()
        }
    }
}

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(".0 ", " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_three_figures_even_where_it_rounds_up_to_the_next_unit() {
        let times = [650, 1_000, 9_996, 123_456, 999_700, 5_000_000_000_000].map(time);
        let shown = [
            "650 ns", "1.00 µs", "10.0 µs", "123 µs", "1.00 ms", "5000 s",
        ];
        assert_eq!(times, shown);
    }
}
