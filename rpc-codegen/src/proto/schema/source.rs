//! Parses source text with protox-parse, which has no editions and refuses a few things that protoc
//! accepts. Those are respelt first, on the lines where they stand.

use std::fmt::Display;
use std::ops::Range;

use prost_types::FileDescriptorProto;
use prost_types::field_descriptor_proto::Type;

use super::statements::{Statement, Token, statements};
use super::{File, editions, scopes};
use crate::Error;

/// What stands for `map` where that begins the name of a type.
const NOT_A_MAP: &str = "map__a_name";

pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<File, Error> {
    let (text, is_lossy) = decode(bytes);
    // With lone carriage returns left in, the first comment would swallow the whole file.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut source = Source {
        name,
        text: text.trim_start_matches('\u{feff}'),
        is_lossy,
        edition: None,
        edits: Vec::new(),
    };
    for (index, statement) in statements(source.text).iter().enumerate() {
        source.respell(statement, index == 0)?;
    }
    source
        .edits
        .sort_by_key(|(range, _)| (range.start, range.end));
    let respelt = source.respelt();
    let mut proto = protox_parse::parse(name, &respelt).map_err(|error| {
        let at = error.span().map_or(respelt.len(), |span| span.start);
        source.error(source.original(at), error)
    })?;
    source.restore_columns(&respelt, &mut proto);
    finish(&mut proto);
    if source.edition.is_some() {
        proto.syntax = Some("editions".into());
    }
    Ok(File {
        proto,
        edition: source.edition,
        encoded: None,
    })
}

/// The text of UTF-8, or of UTF-16 with its mark, and whether some of it was neither.
fn decode(bytes: &[u8]) -> (String, bool) {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return (
                String::from_utf8_lossy(bytes).into(),
                str::from_utf8(bytes).is_err(),
            );
        }
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    (String::from_utf16_lossy(&units), false)
}

/// Undoes the disguise of `map`, and settles the defaults and options that protoc would.
fn finish(proto: &mut FileDescriptorProto) {
    scopes::each_message("", &mut proto.message_type, &mut |_, _, message| {
        let floats = message
            .field
            .iter_mut()
            .filter(|field| field.r#type() == Type::Float);
        for default in floats.filter_map(|field| field.default_value.as_mut()) {
            if let Some(infinity) = default
                .parse::<f32>()
                .ok()
                .filter(|value| value.is_infinite())
            {
                *default = infinity.to_string();
            }
        }
    });
    scopes::each_type_name(proto, &mut |_, name| *name = name.replace(NOT_A_MAP, "map"));
    scopes::each_options(proto, &mut |_, options| {
        options.retain(editions::is_kept);
        for option in options {
            // The type of the option decides between the name and the number.
            if let Some(word @ ("inf" | "nan")) = option.identifier_value.as_deref() {
                option.double_value = word.parse().ok();
            }
        }
    });
}

struct Source<'a> {
    name: &'a str,
    text: &'a str,
    is_lossy: bool,
    edition: Option<i32>,
    edits: Vec<(Range<usize>, String)>,
}

impl Source<'_> {
    fn error(&self, at: usize, cause: impl Display) -> Error {
        let before = &self.text.as_bytes()[..at.min(self.text.len())];
        let mut lines = before.split(|byte| *byte == b'\n');
        let (line, column) = (
            lines.clone().count(),
            lines.next_back().map_or(0, <[u8]>::len) + 1,
        );
        Error(format!("{}:{line}:{column}: {cause}", self.name))
    }

    fn replace(&mut self, token: &Token<'_>, with: impl Into<String>) {
        self.edits.push((token.range(), with.into()));
    }

    fn insert(&mut self, at: usize, text: impl Into<String>) {
        self.edits.push((at..at, text.into()));
    }

    fn respell(&mut self, statement: &Statement<'_>, is_first: bool) -> Result<(), Error> {
        let tokens = &statement.tokens[..];
        let words: Vec<_> = tokens.iter().map(|token| token.text).collect();
        let is_edition = self.edition.is_some();
        match words[..] {
            ["edition", "=", year, ";"] if is_first => {
                let edition = editions::named(year.trim_matches(['"', '\'']));
                self.edition = Some(edition.map_err(|cause| self.error(tokens[2].start, cause))?);
                self.replace(&tokens[0], "syntax");
                self.replace(&tokens[2], "'proto2'");
            }
            ["import", .., path, ";"]
                if editions::is_of_a_language(path.trim_matches(['"', '\''])) =>
            {
                tokens.iter().for_each(|token| self.replace(token, ""));
            }
            ["import", "option", ..] | ["export" | "local", "message" | "enum", _, "{"]
                if is_edition =>
            {
                self.replace(&tokens[usize::from(words[0] == "import")], "");
            }
            ["reserved", ..] => self.reserved(&tokens[1..]),
            ["extensions", ..] if statement.among_labels => {
                // A lone number cannot have options.
                let lone = |w: &&[Token<'_>]| w[0].text != "to" && w[2].text == "[";
                if let Some(window) = tokens.windows(3).find(lone) {
                    self.insert(window[2].start, format!(" to {} ", window[1].text));
                }
            }
            ["optional" | "required", ..] | ["group", .., "{"] | ["repeated", "group", .., "{"]
                if is_edition && statement.among_labels =>
            {
                let cause = "an edition has no `optional`, `required` or `group`; use `features.field_presence` or `features.message_encoding`";
                return Err(self.error(tokens[0].start, cause));
            }
            ["option" | "repeated" | ";", ..] | ["map", "<", ..] | [.., "{"] => {}
            _ if is_edition && statement.among_labels => self.insert(tokens[0].start, "optional "),
            _ => {}
        }
        let labelled = usize::from(matches!(words[0], "optional" | "required" | "repeated"));
        if let ["map", next, ..] = words[labelled..]
            && !matches!(next, "<" | "=")
        {
            self.replace(&tokens[labelled], NOT_A_MAP);
        }
        self.values(tokens)
    }

    /// Editions write reserved names bare. Elsewhere protoc only warns of one that is no name.
    fn reserved(&mut self, tokens: &[Token<'_>]) {
        let starts_name =
            |text: &str| text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        let are_bare = self.edition.is_some() && starts_name(tokens[0].text);
        for token in tokens {
            if are_bare && starts_name(token.text) {
                self.replace(token, format!("'{}'", token.text));
            } else if let Some(name) = token
                .text
                .strip_prefix('"')
                .and_then(|t| t.strip_suffix('"'))
            {
                let start = if starts_name(name) { "" } else { "_" };
                let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                self.replace(token, format!("'{start}{name}'"));
            }
        }
    }

    /// Respells the numbers that only a `double` can hold, and refuses text that was damaged.
    fn values(&mut self, tokens: &[Token<'_>]) -> Result<(), Error> {
        for pair in tokens.windows(2) {
            let (before, value) = (&pair[0], &pair[1]);
            let is_decimal =
                !value.text.starts_with('0') && value.text.bytes().all(|b| b.is_ascii_digit());
            match (before.text, value.text) {
                ("-", "inf") => self.replace(value, "1e999"),
                ("-", "nan") => self.replace(before, ""),
                ("=" | "-", digits) if is_decimal && digits.parse::<u64>().is_err() => {
                    self.insert(value.range().end, ".0");
                }
                (_, text) if self.is_lossy && text.contains(char::REPLACEMENT_CHARACTER) => {
                    return Err(
                        self.error(value.start, "this is not UTF-8; save the file as UTF-8")
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn respelt(&self) -> String {
        let (mut text, mut done) = (String::new(), 0);
        for (range, with) in &self.edits {
            // Edits overlap only in a statement that the parser will refuse.
            text.extend([&self.text[done..range.start.max(done)], with]);
            done = range.end.max(done);
        }
        text + &self.text[done..]
    }

    /// The offset in the file of an offset in the respelt text.
    fn original(&self, mut at: usize) -> usize {
        for (range, with) in &self.edits {
            if at < range.start + with.len() {
                return at.min(range.start);
            }
            at = at + range.len() - with.len();
        }
        at
    }

    /// Makes the start of each item's span point into the file as it is written.
    fn restore_columns(&self, respelt: &str, proto: &mut FileDescriptorProto) {
        let starts = |text: &str| {
            let ends = text.match_indices('\n').map(|(at, _)| at + 1);
            [0].into_iter().chain(ends).collect::<Vec<_>>()
        };
        let (old, new) = (starts(self.text), starts(respelt));
        let info = proto.source_code_info.iter_mut();
        for location in info.flat_map(|info| &mut info.location) {
            if let [line, column, ..] = &mut location.span[..]
                && let (Some(old), Some(new)) = (old.get(*line as usize), new.get(*line as usize))
            {
                *column = self.original(new + *column as usize).saturating_sub(*old) as i32;
            }
        }
    }
}
