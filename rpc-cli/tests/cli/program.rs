//! Runs the built program.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

pub(crate) const PATH: &str = env!("CARGO_BIN_EXE_ringcall");

/// How a run ended.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

pub(crate) fn spawn(program: &str, arguments: &[&str]) -> Child {
    let mut command = Command::new(program);
    let piped = command.args(arguments).stdin(Stdio::piped());
    piped
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

pub(crate) fn finish(child: Child) -> Ran {
    let output = child.wait_with_output().unwrap();
    Ran {
        code: output.status.code().unwrap(),
        out: String::from_utf8(output.stdout).unwrap(),
        err: String::from_utf8(output.stderr).unwrap(),
    }
}

pub(crate) fn run(arguments: &[&str]) -> Ran {
    finish(spawn(PATH, arguments))
}

pub(crate) fn feed(arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
    let mut child = spawn(PATH, arguments);
    // The program may refuse its arguments and end before it reads.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    finish(child)
}

impl Ran {
    /// The output of a run that succeeded and complained of nothing.
    #[track_caller]
    pub(crate) fn text(&self) -> &str {
        assert_eq!((self.code, &*self.err), (0, ""), "{}", self.out);
        self.out.trim_end()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    /// Checks that the run failed with `code`, and with one line that has each of `words`.
    #[track_caller]
    pub(crate) fn fails(&self, code: i32, words: &[&str]) {
        assert_eq!((self.code, self.err.lines().count()), (code, 1), "{self:?}");
        has(&self.err, words);
    }
}

#[track_caller]
pub(crate) fn has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
}

/// `ringcall serve`, until this is dropped.
pub(crate) struct Serving {
    pub(crate) child: Child,
    pub(crate) address: String,
}

impl Serving {
    pub(crate) fn start(arguments: &[&str]) -> Self {
        let mut child = spawn(PATH, &[&["serve", "--json"], arguments].concat());
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let Some(line) = lines.next() else {
            panic!("{:?}", finish(child));
        };
        let announced: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let address = announced["address"].as_str().unwrap().into();
        Self { child, address }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
