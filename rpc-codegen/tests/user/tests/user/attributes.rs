//! `#[serde]` and `#[cfg_attr]` on arguments, which work as on fields.

use std::borrow::Cow;
use std::fmt::Display;
use std::net::SocketAddr;
use std::str::FromStr;

use ringcall::serde::de::Error;
use ringcall::serde::{Deserialize, Deserializer, Serializer};
use ringcall::{Bytes, Status};

use crate::{assert_refused, serve};

/// It has none of serde's traits.
struct Celsius(i16);

mod degrees {
    use super::*;

    pub(super) fn serialize<S: Serializer>(value: &Celsius, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_i16(value.0)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Celsius, D::Error> {
        i16::deserialize(from).map(Celsius)
    }
}

fn shown<T: Display, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

fn parsed<'de, T: FromStr, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    (<&str>::deserialize(from)?.parse()).map_err(|_| Error::custom("it does not parse"))
}

fn attic() -> &'static str {
    "attic"
}

#[ringcall::service]
trait Oven<T: Display + FromStr + Send, const SHELVES: usize> {
    async fn heat(
        &self,
        #[serde(with = "degrees")] to: Celsius,
        #[serde(with = "degrees")] from: &Celsius,
        #[serde(serialize_with = "shown", deserialize_with = "parsed")] dish: T,
    ) -> Result<String, Status> {
        Ok(format!("{dish} {}..{} on {SHELVES}", from.0, to.0))
    }

    async fn place(
        &self,
        #[serde(default = "attic", skip_serializing_if = "str::is_empty")] room: &str,
        #[serde(skip)] local: u8,
        #[serde(borrow)] note: Cow<'_, str>,
    ) -> Result<(String, u8, bool), Status> {
        Ok((room.into(), local, matches!(note, Cow::Borrowed(_))))
    }
}

impl Oven<u8, 2> for () {}

#[tokio::test]
async fn serdes_functions_apply_to_arguments() {
    let oven: OvenClient<u8, 2> = serve(OvenServer::new(())).await;
    let heated = oven.heat(Celsius(200), &Celsius(-5), 7).await;
    assert_eq!(heated.unwrap(), "7 -5..200 on 2");
    let placed = oven.place("", 9, "a".into()).await;
    assert_eq!(placed.unwrap(), ("attic".into(), 0, true));
    assert_eq!(oven.place("hall", 9, "a".into()).await.unwrap().0, "hall");
}

#[ringcall::service(name = "Lamp")]
trait Conditional {
    #[cfg_attr(true, rpc(name = "on"), rpc(always_spawn))]
    #[cfg_attr(false, rpc(name = "never"))]
    async fn switch_on(
        &self,
        #[cfg_attr(unix, cfg_attr(not(false), serde(rename = "level")))] brightness: u8,
        #[cfg_attr(true, rpc(ignorable))] hint: u8,
    ) -> Result<u8, Status>;

    async fn off(&self, #[cfg_attr(false, rpc(ignorable))] fade: u8) -> Result<(), Status>;

    #[cfg_attr(true, cfg(false))]
    async fn absent(&self, value: NoSuchType) -> Result<(), Status>;
}

#[ringcall::service]
trait Lamp {
    async fn on(&self, level: u8) -> Result<u8, Status> {
        Ok(level)
    }

    async fn off(&self) -> Result<(), Status> {
        Ok(())
    }
}

impl Lamp for () {}

#[tokio::test]
async fn an_attribute_under_cfg_attr_applies_only_if_its_condition_holds() {
    let lamp: ConditionalClient = serve(LampServer::new(())).await;
    assert_eq!(lamp.switch_on(3, 4).await.unwrap(), 3);
    assert_refused(lamp.off(1).await, "`fade`");
}

#[ringcall::message]
#[derive(Clone, Debug, PartialEq)]
#[serde(untagged)]
enum Body {
    Words(String),
    Raw(Bytes),
}

#[ringcall::message]
#[derive(Clone, Debug, PartialEq)]
#[serde(tag = "event")]
enum Event {
    Sent { to: SocketAddr, body: Body },
}

#[ringcall::message]
struct Total {
    grains: u128,
}

#[ringcall::service]
trait Journal {
    async fn note(&self, #[serde(flatten)] event: Event) -> Result<Event, Status> {
        Ok(event)
    }

    async fn count(&self, #[serde(flatten)] total: Total) -> Result<u128, Status> {
        Ok(total.grains)
    }
}

impl Journal for () {}

#[tokio::test]
async fn what_serde_buffers_comes_back_equal_or_fails_clearly() {
    let journal: JournalClient = serve(JournalServer::new(())).await;
    let event = Event::Sent {
        to: "[::1]:9".parse().unwrap(),
        body: Body::Raw("plain text".into()),
    };
    assert_eq!(journal.note(event.clone()).await.unwrap(), event);
    assert_refused(
        journal.count(Total { grains: 1 }).await,
        "u128 is not supported",
    );
}
