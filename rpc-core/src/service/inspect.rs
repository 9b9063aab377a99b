//! The methods and messages of `ringcall.Inspect`, which every server has.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::codec::MessagePack;
use super::stub;
use crate::types::{Method, Shape};

pub(crate) static PING: Method = method("ping").written(&[], "Result<(), Status>");
pub(crate) static LIST: Method = method("list").written(&[], "Result<Listing, Status>");

const fn method(name: &'static str) -> Method {
    stub::method::<MessagePack>("ringcall.Inspect", name, false, false)
}

/// What a server serves. Its text is the server's, and may hold any character.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    /// Every method, in the order of their services' names and then their own.
    pub methods: Vec<Listed>,
    /// Encoded `FileDescriptorSet`s that describe the `.proto` services. Sets that were compiled
    /// apart may disagree about a name.
    pub descriptors: Vec<Bytes>,
}

/// One method of a [`Listing`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listed {
    /// The service's name, with its package if it has one.
    pub service: String,
    /// The method's name within its service.
    pub name: String,
    /// Which sides are streams.
    pub shape: Shape,
    /// The name of the codec of its messages.
    pub codec: String,
    /// For a trait's method, each argument's name on the wire and its Rust type as written. A
    /// flattened argument is named `..`.
    pub arguments: Option<Vec<(String, String)>>,
    /// For a trait's method, the `Result` that it returns.
    pub returns: Option<String>,
}

impl Listed {
    fn of(method: &Method) -> Self {
        let (arguments, returns) = method.written.unzip();
        let owned = |&(name, ty): &(&str, &str)| (name.into(), ty.into());
        Self {
            service: method.service().into(),
            name: method.name().into(),
            shape: method.shape(),
            codec: method.codec().into(),
            arguments: arguments.map(|list| list.iter().map(owned).collect()),
            returns: returns.map(Into::into),
        }
    }
}

/// Lists `methods` and this service's own. `described` has each service's descriptors.
pub(crate) fn listing(
    methods: impl Iterator<Item = &'static Method>,
    described: &[(&'static str, &'static [u8])],
) -> Listing {
    let mut methods: Vec<_> = methods.chain([&PING, &LIST]).collect();
    methods.sort_by_key(|method| (method.service(), method.name()));
    let sets: BTreeSet<_> = described.iter().map(|(_, set)| *set).collect();
    Listing {
        methods: methods.into_iter().map(Listed::of).collect(),
        descriptors: sets.into_iter().map(Bytes::from_static).collect(),
    }
}
