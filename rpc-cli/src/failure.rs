//! Why the program stops: one line, and an exit code.

use std::fmt::Display;
use std::process::ExitCode;

use base64::prelude::{BASE64_STANDARD, Engine};
use ringcall::{Code, Status};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{output, values};

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exit {
    Local = 1,
    BadInput = 2,
    Unreachable = 3,
    Refused = 4,
    TimedOut = 5,
    /// What a shell reports for a program that `SIGPIPE` ended.
    ClosedPipe = 141,
}

#[derive(Debug)]
pub(crate) struct Failure {
    exit: Exit,
    message: String,
    status: Option<Status>,
    may_have_run: bool,
    /// A method's own error, as JSON.
    value: Option<Box<RawValue>>,
}

impl Failure {
    pub(crate) fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self {
            exit,
            message: message.into(),
            status: None,
            may_have_run: false,
            value: None,
        }
    }

    pub(crate) fn local(message: impl Into<String>) -> Self {
        Self::new(Exit::Local, message)
    }

    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(Exit::BadInput, message)
    }

    /// A failure to connect or to listen, which exits with `exit` unless a setting was wrong.
    pub(crate) fn setup(exit: Exit, status: &Status) -> Self {
        match status.code() {
            Code::InvalidArgument => Self::input(status.message()),
            _ => Self::new(exit, status.message()),
        }
    }

    /// The failure of a call.
    pub(crate) fn call(status: Status) -> Self {
        let exit = match (status.code(), status.may_have_run()) {
            (Code::DeadlineExceeded, _) => Exit::TimedOut,
            (Code::Unavailable, _) => Exit::Unreachable,
            (Code::InvalidArgument | Code::Unimplemented, false) => Exit::BadInput,
            _ => Exit::Refused,
        };
        Self::with_status(exit, status)
    }

    fn with_status(exit: Exit, status: Status) -> Self {
        Self {
            exit,
            message: format!("{}: {}", status.code(), status.message()),
            may_have_run: status.may_have_run(),
            status: Some(status),
            value: None,
        }
    }

    /// Gives bad input that has no status of its own the code `InvalidArgument`.
    pub(crate) fn or_invalid_argument(self, may_have_run: bool) -> Self {
        match (self.exit, &self.status) {
            (Exit::BadInput, None) => Self {
                may_have_run,
                ..Self::with_status(self.exit, Status::invalid_argument(self.message))
            },
            _ => self,
        }
    }

    /// Names the file that it is about.
    pub(crate) fn within(mut self, path: &str) -> Self {
        self.message = format!("{path}: {}", self.message);
        self
    }

    /// Adds the JSON of the error that the handler returned.
    pub(crate) fn with_value(mut self, json: String) -> Self {
        self.message = format!("{}: {json}", self.message);
        self.value = RawValue::from_string(json).ok();
        self
    }

    /// Adds what to do about it.
    pub(crate) fn advise(mut self, advice: impl Display) -> Self {
        self.message = format!("{}; {advice}", self.message);
        self
    }

    pub(crate) fn report(self, json: bool) -> ExitCode {
        if self.exit != Exit::ClosedPipe {
            let json = json.then(|| self.to_json().ok()).flatten();
            output::aside(json.unwrap_or_else(|| format!("ringcall: {}", self.message)));
        }
        ExitCode::from(self.exit as u8)
    }

    fn to_json(&self) -> Result<String> {
        #[derive(Serialize)]
        struct Report<'a> {
            error: &'a str,
            exit_code: u8,
            status: Option<serde_json::Value>,
            value: Option<&'a RawValue>,
        }

        let status = self.status.as_ref().map(|status| {
            serde_json::json!({
                "code": status.code().to_string(),
                "message": status.message(),
                "details": BASE64_STANDARD.encode(status.details()),
                "metadata": values::entries(status.metadata()),
                "may_have_run": self.may_have_run,
            })
        });
        output::to_json(&Report {
            error: &self.message,
            exit_code: self.exit as u8,
            status,
            value: self.value.as_deref(),
        })
    }
}
