//! Chooses among the ways to show a message to a type, so that whatever comes back from serde_json
//! comes back from here too.
//!
//! MessagePack has forms that JSON lacks: bytes, `Some(None)`, and keys that are numbers. Most types
//! take them as they are, in one pass. For the rest the message is read again, in JSON's forms.
//!
//! serde buffers an untagged or internally tagged enum and a flattened struct before it knows what
//! they hold, and lets a `String` take buffered bytes. So there, bytes that could pass for
//! something else are shown as a sequence, as JSON has them.

use std::any::TypeId;
use std::cell::Cell;
use std::mem;

use super::Fault;

/// Bytes up to this length may pass for an id or a hash, whether or not they are UTF-8.
const SHORT: usize = 64;

/// Bytes that no string accepts.
const NOT_TEXT: &[u8] = &[0xff];

thread_local! {
    /// Counts the faults made. An untagged enum drops those of the variants that it tries in vain.
    static FAULTS: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn count_fault() {
    FAULTS.set(FAULTS.get().wrapping_add(1));
}

/// The ways to show a message, in the order that they are tried.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Form {
    #[default]
    Usual,
    /// Short buffered bytes are bytes, for a type that takes no sequence.
    Bytes,
    /// Keys are strings, and bytes are a sequence to any type that does not ask for bytes.
    Json,
    /// As `Json`, and a buffered `Some(None)` is nil.
    JsonNulls,
}

/// How long buffered bytes are shown if they are UTF-8. As a sequence they take 32 times their
/// size, so a first pass finds out with a stand-in whether any enum tries variants on them.
#[derive(Clone, Copy, Default)]
enum LongText {
    #[default]
    StandIn,
    Bytes,
    Sequence,
}

#[derive(Default)]
pub(super) struct Reading {
    form: Form,
    long_text: LongText,
    /// [`FAULTS`] when this pass first showed the stand-in.
    stood_in: Option<usize>,
    /// Made by the first pass that fails.
    failed: Option<Box<Failed>>,
}

#[derive(Default)]
struct Failed {
    /// What is reported if no form suits.
    fault: Option<Fault>,
    /// The visitors of options that cannot hold a nil, and so read `Some(None)` as `None`.
    shallow: Vec<TypeId>,
    /// Whether this pass added to `shallow`.
    learnt: bool,
}

impl Reading {
    /// Whether the value of this pass is the message.
    #[inline]
    pub(super) fn is_final(&self) -> bool {
        self.stood_in.is_none()
    }

    /// Prepares another pass, after one that failed or was not final.
    #[cold]
    pub(super) fn revise(&mut self, fault: Option<Fault>) -> Result<(), Fault> {
        let stood_in = self.stood_in.take();
        let Some(fault) = fault else {
            self.long_text = match stood_in == Some(FAULTS.get()) {
                true => LongText::Bytes,
                false => LongText::Sequence,
            };
            return Ok(());
        };
        let failed = self.failed.get_or_insert_default();
        if mem::take(&mut failed.learnt) {
            return Ok(());
        }
        let first = failed.fault.take().unwrap_or(fault);
        self.form = match self.form {
            Form::Usual => Form::Bytes,
            Form::Bytes => Form::Json,
            Form::Json => Form::JsonNulls,
            Form::JsonNulls if stood_in.is_none() => return Err(first),
            // The stand-in itself may be what was refused.
            Form::JsonNulls => {
                (self.form, self.long_text) = (Form::Usual, LongText::Bytes);
                return Ok(());
            }
        };
        failed.fault = Some(first);
        Ok(())
    }

    /// The bytes to show to a visitor that takes any value, or `None` to show them as a sequence.
    pub(super) fn bytes<'de>(&mut self, bytes: &'de [u8], buffered: bool) -> Option<&'de [u8]> {
        if !buffered {
            return (self.form < Form::Json).then_some(bytes);
        } else if bytes.len() <= SHORT {
            return (self.form == Form::Bytes).then_some(bytes);
        }
        match self.long_text {
            LongText::Bytes => Some(bytes),
            _ if str::from_utf8(bytes).is_err() => Some(bytes),
            LongText::Sequence => None,
            LongText::StandIn => {
                self.stood_in.get_or_insert(FAULTS.get());
                Some(NOT_TEXT)
            }
        }
    }

    #[inline]
    pub(super) fn has_string_keys(&self) -> bool {
        self.form >= Form::Json
    }

    pub(super) fn buffers_plain_nils(&self) -> bool {
        self.form == Form::JsonNulls
    }

    pub(super) fn is_shallow(&self, option: TypeId) -> bool {
        (self.failed.as_ref()).is_some_and(|failed| failed.shallow.contains(&option))
    }

    /// Notes that this option refused a nil inside `Some`, unless one within it already has.
    pub(super) fn note_shallow(&mut self, option: TypeId) {
        let failed = self.failed.get_or_insert_default();
        if !mem::replace(&mut failed.learnt, true) {
            failed.shallow.push(option);
        }
    }
}
