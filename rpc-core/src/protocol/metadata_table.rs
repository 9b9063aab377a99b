//! Entries of metadata that cross once, and are then named by their index, as in HPACK.
//!
//! Each direction has a table. The sender chooses the places, and the receiver shares its decoded
//! entries, or a whole map that repeats, among calls. So a token that repeats costs one byte and no allocation.

use bytes::Bytes;

use super::Wire;
use super::frame::{Frame, Header, Kind, MAX_INDEXES, MAX_PREFIX, violation};
use crate::types::metadata::Entry;
use crate::types::{MetadataMap, Status};

/// The places in a table.
const PLACES: usize = 32;

/// The most bytes in an entry's key and value. Larger metadata travels as headers.
const MAX_ENTRY: usize = 2048;

/// More than what an entry takes in headers beyond its key and value.
const FRAMING: usize = 9;

#[derive(Default)]
pub(super) struct Encoder {
    places: Vec<Place>,
    /// The next place to look at for one to reuse.
    hand: usize,
    /// The indexes that stand for the last map.
    indexes: [u8; MAX_INDEXES],
}

#[derive(Default)]
struct Place {
    /// As in its frame: the key's length, the key, and the value.
    definition: Vec<u8>,
    /// It has been named again since the hand last passed, and so survives the next pass.
    reused: bool,
}

impl Place {
    #[inline]
    fn holds(&self, key: &[u8], value: &[u8]) -> bool {
        let Some((&key_len, rest)) = self.definition.split_first() else {
            return false;
        };
        rest.len() == key.len() + value.len()
            && usize::from(key_len) == key.len()
            && rest.split_at(key.len()) == (key, value)
    }
}

impl Encoder {
    /// Names each entry, after writing those that the peer lacks. Gives nothing if the map does
    /// not fit the table or `limit`, or if the link is full.
    #[inline]
    pub(super) fn encode(
        &mut self,
        wire: &mut dyn Wire,
        metadata: &MetadataMap,
        mut limit: usize,
    ) -> Option<&[u8]> {
        let mut count = 0;
        for (key, value) in metadata.pairs() {
            limit = limit.checked_sub(key.len() + value.len() + FRAMING)?;
            let known = (self.places.iter()).position(|place| place.holds(key.as_bytes(), value));
            let index = match known {
                Some(index) => index,
                None => self.define(wire, key, value, count)?,
            };
            self.places[index].reused = known.is_some();
            *self.indexes.get_mut(count)? = index as u8;
            count += 1;
        }
        Some(&self.indexes[..count])
    }

    #[inline(never)]
    fn define(
        &mut self,
        wire: &mut dyn Wire,
        key: &str,
        value: &[u8],
        named: usize,
    ) -> Option<usize> {
        let key_len = u8::try_from(key.len()).ok()?;
        let len = 1 + key.len() + value.len();
        if len > MAX_ENTRY.min(wire.max_frame() - MAX_PREFIX) {
            return None;
        }
        let index = self.choose_place(named);
        let definition = &mut self.places[index].definition;
        definition.clear();
        definition.push(key_len);
        definition.extend_from_slice(key.as_bytes());
        definition.extend_from_slice(value);
        let header = Header::new(Kind::Define, 0, index as u32);
        if !header.prefix(len, |prefix| wire.append(prefix, definition)) {
            definition.clear();
            return None;
        }
        Some(index)
    }

    /// It spares the places of the first `named` indexes.
    fn choose_place(&mut self, named: usize) -> usize {
        let in_use = &self.indexes[..named];
        if self.places.len() < PLACES {
            self.places.push(Place::default());
            return self.places.len() - 1;
        }
        loop {
            let index = self.hand;
            self.hand = (index + 1) % PLACES;
            if !std::mem::take(&mut self.places[index].reused) && !in_use.contains(&(index as u8)) {
                return index;
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Decoder {
    /// Each entry, with its size.
    places: Vec<Option<(Entry, usize)>>,
    /// The indexes that came last, and their map once they have come twice.
    last: Vec<u8>,
    repeated: Option<(MetadataMap, usize)>,
}

impl Decoder {
    pub(super) fn define(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let (index, size) = (frame.header.call.get() as usize, frame.body.len());
        let parts = (frame.body.split_first())
            .and_then(|(key_len, rest)| rest.split_at_checked(usize::from(*key_len)))
            .filter(|_| index < PLACES && size <= MAX_ENTRY);
        let (key, value) =
            parts.ok_or_else(|| violation("metadata that does not fit the table"))?;
        let entry = Entry::new(&String::from_utf8_lossy(key), Bytes::copy_from_slice(value));
        let entry = entry.map_err(|error| violation(format_args!("bad metadata: {error}")))?;
        self.places.resize(self.places.len().max(index + 1), None);
        self.places[index] = Some((entry, size));
        self.repeated = None;
        Ok(())
    }

    /// The map that `indexes` stand for, and its size.
    #[inline]
    pub(super) fn decode(&mut self, indexes: &[u8]) -> Result<(MetadataMap, usize), Status> {
        match &self.repeated {
            _ if !self.last.iter().eq(indexes) => {
                indexes.clone_into(&mut self.last);
                self.repeated = None;
                self.collect(indexes)
            }
            Some(repeated) => Ok(repeated.clone()),
            None => Ok(self.repeated.insert(self.collect(indexes)?).clone()),
        }
    }

    #[inline(never)]
    fn collect(&self, indexes: &[u8]) -> Result<(MetadataMap, usize), Status> {
        let (mut metadata, mut total) = (MetadataMap::new(), 0);
        for &index in indexes {
            let Some(Some((entry, size))) = self.places.get(usize::from(index)) else {
                return Err(violation("metadata that it has not defined"));
            };
            metadata.push(entry.clone());
            total += size;
        }
        Ok((metadata, total))
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::protocol::MIN_FRAME;

    /// Hands each frame to a decoder, unless it is full.
    #[derive(Default)]
    struct Peer {
        decoder: Decoder,
        full: bool,
        frames: usize,
    }

    impl Wire for Peer {
        fn max_frame(&self) -> usize {
            4 * MIN_FRAME
        }

        fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
            if !self.full {
                self.frames += 1;
                define(&mut self.decoder, &[header, body].concat()).unwrap();
            }
            !self.full
        }
    }

    fn define(decoder: &mut Decoder, mut packet: &[u8]) -> Result<(), Status> {
        decoder.define(&Frame::parse(&mut packet)?)
    }

    fn map(pairs: impl IntoIterator<Item = (String, String)>) -> MetadataMap {
        let mut map = MetadataMap::new();
        for (key, value) in pairs {
            map.append_pair(&key, value.into()).unwrap();
        }
        map
    }

    #[test]
    fn every_map_that_is_named_arrives_as_it_was() {
        let (mut encoder, mut peer) = (Encoder::default(), Peer::default());
        let (mut rng, mut named) = (Rng::with_seed(1), 0);
        for _ in 0..3000 {
            let count = rng.usize(..=MAX_INDEXES + 2);
            let pair = |_| ("k".repeat(rng.usize(1..4)), "k".repeat(rng.usize(..20)));
            let sent = map((0..count).map(pair));
            peer.full = rng.u8(..8) == 0;
            if let Some(indexes) = encoder.encode(&mut peer, &sent, usize::MAX) {
                let (arrived, _) = peer.decoder.decode(indexes).unwrap();
                assert!(arrived.pairs().eq(sent.pairs()));
                named += 1;
            }
        }
        assert!(named > 2000, "{named}");
    }

    #[test]
    fn a_map_that_repeats_is_untouched_by_changes_to_its_copies_and_follows_the_table() {
        let mut decoder = Decoder::default();
        for value in ["first", "second"] {
            let frame =
                Header::new(Kind::Define, 0, 0).to_payload(format!("\x01k{value}").as_bytes());
            define(&mut decoder, &frame.into_bytes()).unwrap();
            for _ in 0..4 {
                let (mut arrived, _) = decoder.decode(&[0]).unwrap();
                assert_eq!(arrived, map([("k".into(), value.into())]));
                arrived.remove("k");
                arrived.append_pair("other", "changed".into()).unwrap();
            }
        }
    }

    #[test]
    fn a_token_crosses_once_beside_values_that_never_repeat() {
        let (mut encoder, mut peer) = (Encoder::default(), Peer::default());
        for id in 0..500 {
            let pairs = [("token", "secret".into()), ("id", id.to_string())];
            let sent = map(pairs.map(|(key, value)| (key.into(), value)));
            encoder.encode(&mut peer, &sent, usize::MAX).unwrap();
        }
        assert_eq!(peer.frames, 501);
    }

    #[test]
    fn a_large_entry_or_a_map_over_the_limit_is_not_named() {
        let (mut encoder, mut peer) = (Encoder::default(), Peer::default());
        let sent = |len| map([("k".into(), "v".repeat(len))]);
        assert!((encoder.encode(&mut peer, &sent(MAX_ENTRY), usize::MAX)).is_none());
        assert!(encoder.encode(&mut peer, &sent(100), 100).is_none());
        assert_eq!(peer.frames, 0);
    }

    #[test]
    fn a_bad_definition_or_index_is_a_violation() {
        let mut decoder = Decoder::default();
        let frame = |index, body: &[u8]| {
            Header::new(Kind::Define, 0, index)
                .to_payload(body)
                .into_bytes()
        };
        for bad in [
            frame(PLACES as u32, b"\x01kv"),
            frame(0, b""),
            frame(0, b"\x03kv"),
            frame(0, b"\x01 v"),
            frame(0, b"\x01k\n"),
            frame(0, &[b"\x01k", &[b'v'; MAX_ENTRY][..]].concat()),
        ] {
            assert!(define(&mut decoder, &bad).is_err(), "{bad:?}");
        }
        define(&mut decoder, &frame(1, b"\x01kv")).unwrap();
        let known = [0, 1, 2].map(|index| decoder.decode(&[index]).is_ok());
        assert_eq!(known, [false, true, false]);
    }
}
