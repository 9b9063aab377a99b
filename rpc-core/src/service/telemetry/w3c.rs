//! W3C Trace Context: the metadata `traceparent` and `tracestate`.

use crate::sys::fork::PerProcess;
use crate::types::MetadataMap;
use crate::types::metadata::AsciiMetadataValue;

pub(super) const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

const SAMPLED: u8 = 1;
/// Says that the trace's id is random. Flags other than these two are not passed on.
const RANDOM: u8 = 2;

const MAX_STATE_ENTRIES: usize = 32;
const MAX_STATE_BYTES: usize = 512;
/// Longer entries are the first to go from a state that is too long.
const LONG_ENTRY: usize = 128;

/// A forked child goes on from the state of its parent's generator, so each process adds its own.
fn random_id() -> u64 {
    static SALT: PerProcess<u64> = PerProcess::new(|| std::process::id().into());
    (fastrand::u64(..) ^ *SALT).max(1)
}

/// Names one span of one trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TraceContext {
    pub(super) trace: u128,
    pub(super) span: u64,
    pub(super) flags: u8,
    /// Other tracers' entries, with commas between them.
    pub(super) state: String,
}

impl TraceContext {
    pub(super) fn root() -> Self {
        Self {
            trace: u128::from(random_id()) << 64 | u128::from(random_id()),
            span: random_id(),
            flags: SAMPLED,
            state: String::new(),
        }
    }

    pub(super) fn is_sampled(&self) -> bool {
        self.flags & SAMPLED != 0
    }

    pub(super) fn child(self) -> Self {
        Self {
            span: random_id(),
            ..self
        }
    }

    /// The context in `metadata`. A malformed or repeated parent is ignored, and its state too.
    pub(super) fn read(metadata: &MetadataMap) -> Option<Self> {
        let mut parents = metadata.get_all(PARENT);
        let parent = parents.next().filter(|_| parents.next().is_none())?;
        let mut fields = parent.to_str().ok()?.trim().split('-');
        let mut hex = |digits| {
            let lower_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let field = fields.next()?;
            let well_formed = field.len() == digits && field.bytes().all(lower_hex);
            u128::from_str_radix(field, 16).ok().filter(|_| well_formed)
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        // Later versions may add fields.
        let known = version != 0xff && (version > 0 || fields.next().is_none());
        (known && trace != 0 && span != 0).then(|| Self {
            trace,
            span: span as u64,
            flags: flags as u8 & (SAMPLED | RANDOM),
            state: read_state(metadata),
        })
    }

    /// Replaces the context in `metadata`.
    pub(super) fn write(&self, metadata: &mut MetadataMap) {
        let parent = format!(
            "00-{:032x}-{:016x}-{:02x}",
            self.trace, self.span, self.flags
        );
        for (key, text) in [(PARENT, &parent), (STATE, &self.state)] {
            match text.parse::<AsciiMetadataValue>() {
                Ok(value) if !text.is_empty() => metadata.insert(key, value),
                _ => metadata.remove(key),
            };
        }
    }
}

/// Joins the values of the state, and cuts it down to size by whole entries.
fn read_state(metadata: &MetadataMap) -> String {
    let values = metadata.get_all(STATE).flat_map(|value| value.to_str());
    let entries = values.flat_map(|value| value.split(',')).map(str::trim);
    let entries = entries.filter(|entry| entry.contains('='));
    let mut entries: Vec<_> = entries.take(MAX_STATE_ENTRIES).collect();
    let size = |entries: &[&str]| entries.iter().map(|entry| entry.len() + 1).sum::<usize>();
    while size(&entries) > MAX_STATE_BYTES + 1 {
        let long = entries.iter().rposition(|entry| entry.len() > LONG_ENTRY);
        entries.remove(long.unwrap_or(entries.len() - 1));
    }
    entries.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: &str = "000102030405060708090a0b0c0d0e0f-00000000000000ab";

    fn read(parents: &[&str], states: &[&str]) -> Option<TraceContext> {
        let mut metadata = MetadataMap::new();
        for (key, values) in [(PARENT, parents), (STATE, states)] {
            for value in values {
                metadata.append(key, value.parse().unwrap());
            }
        }
        TraceContext::read(&metadata)
    }

    #[test]
    fn a_later_version_is_passed_on_as_the_first_with_its_known_flags() {
        let context = read(&[&format!("07-{IDS}-f1-more")], &["a=1, ,b=2", "c=3"]).unwrap();
        let mut metadata = MetadataMap::new();
        context.write(&mut metadata);
        assert_eq!(metadata.get(PARENT).unwrap(), &*format!("00-{IDS}-01"));
        assert_eq!(metadata.get(STATE).unwrap(), "a=1,b=2,c=3");
    }

    #[test]
    fn a_malformed_or_repeated_parent_is_ignored() {
        let good = format!("00-{IDS}-01");
        assert!(read(&[&good], &[]).is_some());
        assert_eq!(read(&[&good, &good], &[]), None);
        for bad in [
            String::new(),
            good.to_uppercase(),
            format!("ff-{IDS}-01"),
            format!("00-{IDS}"),
            format!("00-{IDS}-1"),
            format!("00-{IDS}-+1"),
            format!("00-{IDS}-01-"),
            format!("01-{IDS}-01x"),
            format!("00-{:032}-{:016}-01", 0, 1),
            format!("00-{:032}-{:016}-01", 1, 0),
        ] {
            assert_eq!(read(&[&bad], &["a=1"]), None, "{bad}");
        }
    }

    #[test]
    fn a_long_state_loses_its_long_entries_and_then_its_last() {
        let entry = |key: usize, len: usize| format!("k{key}={}", "v".repeat(len - 3));
        let short: Vec<_> = (1..8).map(|key| entry(key, 100)).collect();
        let state = [&*entry(0, 200), &short.join(",")];
        let context = read(&[&format!("00-{IDS}-01")], &state).unwrap();
        assert_eq!(context.state, short[..5].join(","));
    }
}
