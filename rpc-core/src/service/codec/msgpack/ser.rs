//! Writes serde's data model as MessagePack.

use std::mem;

use bytes::{BufMut, Bytes};
use rmp::{Marker, encode};
use serde::ser::{self, Serialize};

use super::{EXT_I128, EXT_OCTETS, EXT_SOME, EXT_U128, Fault, MAX_DEPTH, MAX_WRAPPERS};
use crate::memory::PayloadWriter;
use crate::service::codec::cast;

type Done = Result<(), Fault>;

#[inline]
pub(super) fn message<T: Serialize + ?Sized>(message: &T, writer: &mut PayloadWriter) -> Done {
    let is_alone = writer.is_empty();
    let mut serializer = Serializer::new(writer.take());
    let done = match serializer.value(message) {
        Err(fault) if is_alone => serializer.recount(message, fault),
        done => done,
    };
    *writer = serializer.writer;
    done
}

pub(super) struct Serializer {
    /// It is held by value, for the same reason that it holds its buffer so.
    writer: PayloadWriter,
    depth: usize,
    wrappers: usize,
    /// Whether the lengths that collections announce are passed over.
    counts: bool,
    /// How many `Some`s are directly around the value being written.
    somes: u8,
}

/// Drops the result of an rmp function. A `PayloadWriter` never fails.
#[inline]
fn wrote<T, E>(_: Result<T, E>) -> Done {
    Ok(())
}

#[inline]
fn length(len: usize) -> Result<u32, Fault> {
    u32::try_from(len).map_err(|_| Fault::new("MessagePack lengths end at 4 Gi"))
}

impl Serializer {
    #[inline]
    fn new(writer: PayloadWriter) -> Self {
        Self {
            writer,
            depth: 0,
            wrappers: 0,
            counts: false,
            somes: 0,
        }
    }

    /// Every value passes through here, where a `Bytes` is still more than a slice.
    #[inline(always)]
    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        if let Some(bytes) = cast::as_bytes(value) {
            return self.shared(bytes);
        }
        value.serialize(self)
    }

    #[inline(always)]
    fn shared(&mut self, bytes: &Bytes) -> Done {
        self.bin_header(bytes.len())?;
        self.writer.put_shared(bytes);
        Ok(())
    }

    #[inline(always)]
    fn bin_header(&mut self, len: usize) -> Done {
        match length(len)? {
            len @ ..0x100 => self.marked(Marker::Bin8, &[len as u8]),
            len @ 0x100..0x1_0000 => self.marked(Marker::Bin16, &(len as u16).to_be_bytes()),
            len => self.marked(Marker::Bin32, &len.to_be_bytes()),
        }
    }

    /// Goes one level deeper. Whoever calls it comes back up, unless the message fails.
    #[inline(always)]
    fn descend(&mut self) -> Done {
        if self.depth == MAX_DEPTH {
            return Err(Fault::too_deep());
        }
        self.depth += 1;
        Ok(())
    }

    #[inline(always)]
    fn marked(&mut self, marker: Marker, bytes: &[u8]) -> Done {
        self.writer.put_after(marker.to_u8(), bytes);
        Ok(())
    }

    #[inline]
    fn unsigned(&mut self, value: u64) -> Done {
        match value {
            ..0x80 => self.marked(Marker::FixPos(value as u8), &[]),
            0x80..0x100 => self.marked(Marker::U8, &[value as u8]),
            0x100..0x1_0000 => self.marked(Marker::U16, &(value as u16).to_be_bytes()),
            0x1_0000..0x1_0000_0000 => self.marked(Marker::U32, &(value as u32).to_be_bytes()),
            _ => self.marked(Marker::U64, &value.to_be_bytes()),
        }
    }

    #[inline]
    fn signed(&mut self, value: i64) -> Done {
        match u64::try_from(value) {
            Ok(value) => self.unsigned(value),
            Err(_) => wrote(encode::write_sint(&mut self.writer, value)),
        }
    }

    #[inline(never)]
    fn long_str(&mut self, value: &str) -> Done {
        wrote(encode::write_str_len(
            &mut self.writer,
            length(value.len())?,
        ))?;
        self.writer.put_slice(value.as_bytes());
        Ok(())
    }

    /// A hand-written `Serialize` may announce a wrong length, which JSON never notices. The
    /// message is then written again, with the lengths counted.
    #[cold]
    #[inline(never)]
    fn recount<T: Serialize + ?Sized>(&mut self, message: &T, fault: Fault) -> Done {
        if !self.counts {
            return Err(fault);
        }
        (self.writer, self.depth) = (PayloadWriter::new(), 0);
        self.value(message)
    }

    /// The contents of a `Some` or a newtype, which are no deeper than it is.
    #[inline]
    fn wrapped<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        if self.wrappers == MAX_WRAPPERS {
            return Err(Fault::too_wrapped());
        }
        self.wrappers += 1;
        let done = self.value(value);
        self.wrappers -= 1;
        done
    }

    #[inline]
    fn extension(&mut self, kind: i8, data: &[u8]) -> Done {
        wrote(encode::write_ext_meta(
            &mut self.writer,
            length(data.len())?,
            kind,
        ))?;
        self.writer.put_slice(data);
        Ok(())
    }

    /// Starts the map of one entry that holds a variant's contents.
    #[inline]
    fn variant(&mut self, name: &str) -> Done {
        self.somes = 0;
        self.header(Kind::Map, 1)?;
        ser::Serializer::serialize_str(self, name)
    }

    #[inline(always)]
    fn header(&mut self, kind: Kind, len: usize) -> Done {
        if len >= 16 {
            return self.long_header(kind, len);
        }
        self.writer.put_u8(kind as u8 | len as u8);
        Ok(())
    }

    #[inline(never)]
    fn long_header(&mut self, kind: Kind, len: usize) -> Done {
        match kind {
            Kind::Array => wrote(encode::write_array_len(&mut self.writer, length(len)?)),
            Kind::Map => wrote(encode::write_map_len(&mut self.writer, length(len)?)),
        }
    }

    /// Sends what follows to a fresh writer, until its length is known.
    #[inline(never)]
    fn owe(&mut self) -> Box<PayloadWriter> {
        Box::new(mem::take(&mut self.writer))
    }

    #[inline(never)]
    fn settle(&mut self, outer: PayloadWriter, kind: Kind, len: usize) -> Done {
        let items = mem::replace(&mut self.writer, outer).finish();
        self.header(kind, len)?;
        self.writer.put_payload(&items);
        Ok(())
    }

    #[inline(always)]
    fn open(&mut self, kind: Kind, len: Option<usize>) -> Result<Compound<'_>, Fault> {
        self.descend()?;
        self.somes = 0;
        let length = match len.filter(|_| !self.counts) {
            Some(len) => self.header(kind, len).map(|()| Length::Written(len))?,
            None => Length::Owed(kind, self.owe()),
        };
        Ok(Compound {
            serializer: self,
            length,
            count: 0,
        })
    }
}

macro_rules! scalars {
    ($($method:ident($ty:ty) $write:ident)*) => {$(
        #[inline]
        fn $method(self, value: $ty) -> Done {
            self.$write(value.into())
        }
    )*};
}

impl<'s> ser::Serializer for &'s mut Serializer {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Compound<'s>;
    type SerializeTuple = Compound<'s>;
    type SerializeTupleStruct = Compound<'s>;
    type SerializeTupleVariant = Compound<'s>;
    type SerializeMap = Compound<'s>;
    type SerializeStruct = Compound<'s>;
    type SerializeStructVariant = Compound<'s>;

    scalars! {
        serialize_u8(u8) unsigned
        serialize_u16(u16) unsigned
        serialize_u32(u32) unsigned
        serialize_u64(u64) unsigned
        serialize_i8(i8) signed
        serialize_i16(i16) signed
        serialize_i32(i32) signed
        serialize_i64(i64) signed
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Done {
        self.marked(if value { Marker::True } else { Marker::False }, &[])
    }

    #[inline]
    fn serialize_f32(self, value: f32) -> Done {
        self.marked(Marker::F32, &value.to_be_bytes())
    }

    #[inline]
    fn serialize_f64(self, value: f64) -> Done {
        self.marked(Marker::F64, &value.to_be_bytes())
    }

    fn serialize_u128(self, value: u128) -> Done {
        match u64::try_from(value) {
            Ok(small) => self.serialize_u64(small),
            Err(_) => self.extension(EXT_U128, &value.to_be_bytes()),
        }
    }

    fn serialize_i128(self, value: i128) -> Done {
        match (u128::try_from(value), i64::try_from(value)) {
            (Ok(unsigned), _) => self.serialize_u128(unsigned),
            (_, Ok(small)) => self.serialize_i64(small),
            _ => self.extension(EXT_I128, &value.to_be_bytes()),
        }
    }

    fn serialize_char(self, value: char) -> Done {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    /// Inlined, a field's name comes down to a few constant stores.
    #[inline(always)]
    fn serialize_str(self, value: &str) -> Done {
        match value.len() {
            short @ ..32 => self.marked(Marker::FixStr(short as u8), value.as_bytes()),
            _ => self.long_str(value),
        }
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Done {
        self.bin_header(value.len())?;
        self.writer.put_slice(value);
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Done {
        match self.somes {
            0 => self.marked(Marker::Null, &[]),
            somes => self.extension(EXT_SOME, &[somes]),
        }
    }

    #[inline]
    fn serialize_none(self) -> Done {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        // `wrapped` refuses the one that would not fit in a byte.
        self.somes = self.somes.wrapping_add(1);
        let done = self.wrapped(value);
        self.somes = 0;
        done
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Done {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Done {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Done {
        self.wrapped(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Done {
        self.variant(variant)?;
        self.descend()?;
        self.value(value)?;
        self.depth -= 1;
        Ok(())
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'s>, Fault> {
        self.open(Kind::Array, len)
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Compound<'s>, Fault> {
        self.open(Kind::Array, Some(len))
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, len: usize) -> Result<Compound<'s>, Fault> {
        self.open(Kind::Array, Some(len))
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'s>, Fault> {
        self.variant(variant)?;
        self.open(Kind::Array, Some(len))
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'s>, Fault> {
        self.open(Kind::Map, len)
    }

    #[inline(always)]
    fn serialize_struct(self, _: &'static str, len: usize) -> Result<Compound<'s>, Fault> {
        self.open(Kind::Map, Some(len))
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'s>, Fault> {
        self.variant(variant)?;
        self.open(Kind::Map, Some(len))
    }

    /// serde hands over a `Vec<u8>` or a `&[u8]` here, and would make it an array of integers.
    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Done {
        if let Some(bytes) = cast::as_slice(&items) {
            return self.extension(EXT_OCTETS, bytes);
        }
        let mut items = items.into_iter();
        let (least, most) = items.size_hint();
        let mut array = self.open(Kind::Array, most.filter(|most| *most == least))?;
        items.try_for_each(|item| array.item(&item))?;
        array.close()
    }
}

/// The values are the markers of the short forms.
#[derive(Clone, Copy)]
enum Kind {
    Array = 0x90,
    Map = 0x80,
}

enum Length {
    Written(usize),
    /// It is not known yet. The items go to a fresh writer while this one waits for its header.
    Owed(Kind, Box<PayloadWriter>),
}

/// An array or a map that is being written.
pub(super) struct Compound<'s> {
    serializer: &'s mut Serializer,
    length: Length,
    count: usize,
}

impl Compound<'_> {
    #[inline(always)]
    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.count += 1;
        self.serializer.value(value)
    }

    #[inline(always)]
    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Done {
        ser::Serializer::serialize_str(&mut *self.serializer, name)?;
        self.item(value).map_err(|fault| fault.within(name))
    }

    #[inline(always)]
    fn close(self) -> Done {
        self.serializer.depth -= 1;
        match self.length {
            Length::Written(len) if len == self.count => Ok(()),
            Length::Written(_) => {
                self.serializer.counts = true;
                Err(Fault::new("a collection gave the wrong length"))
            }
            Length::Owed(kind, outer) => self.serializer.settle(*outer, kind, self.count),
        }
    }
}

macro_rules! compounds {
    ($($trait:ident::$method:ident($($name:ident)?) $via:ident)*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = ();
            type Error = Fault;

            // In a debug build each field would keep stack of its own.
            #[cfg_attr(not(debug_assertions), inline(always))]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Done {
                self.$via($($name,)? value)
            }

            #[inline(always)]
            fn end(self) -> Done {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element() item
    SerializeTuple::serialize_element() item
    SerializeTupleStruct::serialize_field() item
    SerializeTupleVariant::serialize_field() item
    SerializeStruct::serialize_field(name) field
    SerializeStructVariant::serialize_field(name) field
}

impl ser::SerializeMap for Compound<'_> {
    type Ok = ();
    type Error = Fault;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.serializer.value(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.item(value)
    }

    #[inline]
    fn end(self) -> Done {
        self.close()
    }
}
