//! Splits source text into statements, just far enough to respell them. The parser finds mistakes.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    /// A word, a number, a quoted string, a mark, or the whole of an option's `{ … }`.
    pub(super) text: &'a str,
    pub(super) start: usize,
}

impl Token<'_> {
    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }
}

pub(super) struct Statement<'a> {
    /// Up to and with its `;` or `{`.
    pub(super) tokens: Vec<Token<'a>>,
    /// Whether it is directly in a message or an `extend`, where proto2 wants a label on a field.
    pub(super) among_labels: bool,
}

pub(super) fn statements(source: &str) -> Vec<Statement<'_>> {
    let (mut all, mut blocks) = (Vec::new(), Vec::new());
    let mut tokens: Vec<Token<'_>> = Vec::new();
    let mut lexer = Lexer { source, at: 0 };
    while let Some(mut token) = lexer.next() {
        if token.text == "{" && tokens.last().is_some_and(|last| last.text == "=") {
            lexer.skip_block();
            token.text = &source[token.start..lexer.at];
            tokens.push(token);
            continue;
        }
        tokens.push(token);
        if !matches!(token.text, ";" | "{" | "}") {
            continue;
        }
        let tokens = std::mem::take(&mut tokens);
        let among_labels = blocks.last() == Some(&true);
        if token.text == "}" {
            blocks.pop();
            continue;
        } else if token.text == "{" {
            let keyword = tokens
                .iter()
                .find(|t| !matches!(t.text, "export" | "local"));
            let keyword = keyword.map(|token| token.text);
            blocks.push(!matches!(
                keyword,
                Some("enum" | "oneof" | "service" | "rpc")
            ));
        }
        all.push(Statement {
            tokens,
            among_labels,
        });
    }
    all
}

struct Lexer<'a> {
    source: &'a str,
    at: usize,
}

impl Lexer<'_> {
    /// Passes the `}` that closes the block.
    fn skip_block(&mut self) {
        let mut depth = 1;
        while depth > 0 {
            match self.next().map(|token| token.text) {
                Some("{") => depth += 1,
                Some("}") | None => depth -= 1,
                Some(_) => {}
            }
        }
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            let rest = self.source[self.at..].trim_start();
            let start = self.source.len() - rest.len();
            let in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let is_comment = rest.starts_with("//") || rest.starts_with("/*");
            let len = match rest.chars().next()? {
                _ if rest.starts_with("//") => rest.find('\n'),
                _ if is_comment => rest[2..].find("*/").map(|at| at + 4),
                quote @ ('"' | '\'') => string_len(rest, quote),
                '0'..='9' => rest.find(|c| !in_word(c) && c != '.'),
                first if in_word(first) => rest.find(|c| !in_word(c)),
                first => Some(first.len_utf8()),
            };
            self.at = start + len.unwrap_or(rest.len());
            if !is_comment {
                let text = &self.source[start..self.at];
                return Some(Token { text, start });
            }
        }
    }
}

fn string_len(text: &str, quote: char) -> Option<usize> {
    let mut escaped = false;
    let end = text.char_indices().skip(1).find(|&(_, c)| {
        let ends = c == '\n' || (c == quote && !escaped);
        escaped = c == '\\' && !escaped;
        ends
    });
    end.map(|(at, _)| at + 1)
}
