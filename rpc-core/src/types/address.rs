//! Where a server is, and how to reach it.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::types::{Status, Transport};

/// A server's address. Its `Display` form parses back, and connects.
///
/// | Form | Meaning |
/// |---|---|
/// | `host:port` | the fastest that both ends have of shared memory, RDMA and TCP; with the feature `grpc`, also a server that has only gRPC |
/// | `shm://host:port`, `rdma://host:port`, `tcp://host:port`, `ucx://host:port` | that transport, or an error |
/// | `shm:///run/store.sock` | shared memory through a socket file |
/// | `http://host:port`, `https://host:port` | a gRPC server, with the feature `grpc` |
/// | `unix:///run/store.sock`, `unix:store.sock` | gRPC through a socket file, with that feature |
/// | `dns:///host:port` | every address of the name, as in a [balanced](crate::Channel::balanced) channel |
///
/// ```
/// use ringcall::{Address, Transport};
///
/// let address: Address = "store.example:7000".parse()?;
/// assert_eq!(address.over(Transport::Rdma).to_string(), "rdma://store.example:7000");
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) transport: Option<Transport>,
    pub(crate) place: Place,
    pub(crate) grpc: Option<Grpc>,
    /// It is written `dns:///`.
    pub(crate) dns: bool,
    /// The one of the host's IP addresses that an attempt to connect is for.
    resolved: Option<SocketAddr>,
}

/// The schemes of gRPC servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grpc {
    Http,
    Https,
    Unix,
}

impl Grpc {
    const OF_NETWORKS: [Self; 2] = [Self::Http, Self::Https];

    const fn scheme(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::Unix => "unix",
        }
    }

    /// The address with this scheme and `rest` after it.
    fn address(self, rest: &str) -> Result<Address, &'static str> {
        let place = match self {
            _ if !cfg!(feature = "grpc") => Err("a gRPC server needs ringcall's feature `grpc`"),
            Self::Http => host_with_port(rest, 80),
            Self::Https => host_with_port(rest, 443),
            Self::Unix if rest.is_empty() => Err("expected the path of a socket file"),
            Self::Unix => Ok(Place::File(rest.into())),
        };
        Ok(Address {
            grpc: Some(self),
            ..Address::new(None, place?)
        })
    }
}

/// The place in `text`, whose port may be left out.
fn host_with_port(text: &str, port: u16) -> Result<Place, &'static str> {
    let mut place = text.trim_end_matches('/').to_owned();
    if place.contains('/') {
        return Err("a gRPC address has no path");
    } else if !place.contains(':') || place.ends_with(']') {
        place += &format!(":{port}");
    }
    check_host_and_port(&place).map(|()| Place::Network(place))
}

/// What follows `scheme` and a colon in `text`, unless that is a port.
fn after_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (name, rest) = text.split_once(':')?;
    (name.eq_ignore_ascii_case(scheme) && rest.parse::<u16>().is_err()).then_some(rest)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// `host:port`, as the resolver takes it.
    Network(String),
    File(PathBuf),
}

impl Address {
    /// The same server, by this transport only. A socket file serves only shared memory.
    #[must_use]
    pub fn over(&self, transport: Transport) -> Self {
        Self::new(Some(transport), self.place.clone())
    }

    pub(crate) fn new(transport: Option<Transport>, place: Place) -> Self {
        Self {
            transport,
            place,
            grpc: None,
            dns: false,
            resolved: None,
        }
    }

    /// The scheme and the authority of a gRPC call to this address.
    #[cfg(feature = "grpc")]
    pub(crate) fn base_uri(&self, has_tls: bool) -> String {
        let scheme = if has_tls { Grpc::Https } else { Grpc::Http }.scheme();
        match &self.place {
            Place::Network(place) => format!("{scheme}://{place}"),
            Place::File(_) => format!("{scheme}://localhost"),
        }
    }

    /// The same address, still with its name, that leads to `ip` alone.
    pub(crate) fn resolved_to(&self, ip: SocketAddr) -> Self {
        Self {
            resolved: Some(ip),
            ..self.clone()
        }
    }

    /// The address as text, with the IP address that its name has been resolved to.
    pub(crate) fn with_ip(&self) -> String {
        let text = self.to_string();
        match self.resolved.map(|ip| ip.to_string()) {
            Some(ip) if !text.ends_with(&ip) => format!("{text} at {ip}"),
            _ => text,
        }
    }

    /// The IP address and port, unless the address has a host name or a socket file.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        match &self.place {
            Place::Network(place) => self.resolved.or_else(|| place.parse().ok()),
            Place::File(_) => None,
        }
    }
}

impl FromStr for Address {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self, Status> {
        let wrong = |why: &str| Status::invalid_argument(format!("bad address {text:?}: {why}"));
        if let Some(path) = after_scheme(text.trim(), "unix") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return Grpc::Unix.address(path).map_err(wrong);
        } else if let Some(rest) = after_scheme(text.trim(), "dns") {
            let name = rest.strip_prefix("///").unwrap_or(rest);
            if name.starts_with('/') {
                return Err(wrong("write dns:///host:port; it cannot name a DNS server"));
            }
            return Ok(Self {
                dns: true,
                ..Self::new(None, host_with_port(name, 443).map_err(wrong)?)
            });
        }
        let (transport, rest) = match text.trim().split_once("://") {
            None => (None, text.trim()),
            Some((scheme, rest)) => {
                let named = |grpc: &Grpc| grpc.scheme().eq_ignore_ascii_case(scheme);
                if let Some(grpc) = Grpc::OF_NETWORKS.into_iter().find(named) {
                    return grpc.address(rest).map_err(wrong);
                }
                let transport = Transport::from_scheme(scheme).ok_or_else(|| {
                    let known = Transport::ALL.map(Transport::scheme).join(", ");
                    wrong(&format!(
                        "the scheme must be one of {known}, http, https, unix, dns, or absent"
                    ))
                })?;
                (Some(transport), rest)
            }
        };
        let place = if !rest.starts_with('/') {
            let rest = rest.trim_end_matches('/');
            check_host_and_port(rest).map_err(wrong)?;
            Place::Network(rest.into())
        } else if transport == Some(Transport::SharedMemory) {
            Place::File(rest.into())
        } else {
            return Err(wrong("a socket file is written shm:///path"));
        };
        Ok(Self::new(transport, place))
    }
}

fn check_host_and_port(text: &str) -> Result<(), &'static str> {
    if text.parse::<SocketAddr>().is_ok() {
        return Ok(());
    }
    let (host, port) = text.rsplit_once(':').ok_or("expected host:port")?;
    let in_name = |c: char| c.is_alphanumeric() || matches!(c, '.' | '-' | '_');
    if host.parse::<Ipv6Addr>().is_ok() {
        Err("an IPv6 address goes in brackets, as in [::1]:7000")
    } else if host.is_empty() || !host.chars().all(in_name) {
        Err("expected a host name or an IP address before the port")
    } else if port.parse::<u16>().is_err() {
        Err("the port must be a number up to 65535")
    } else {
        Ok(())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = self.transport.map(Transport::scheme);
        if let Some(scheme) = transport.or(self.grpc.map(Grpc::scheme)) {
            let is_relative = matches!(&self.place, Place::File(path) if path.is_relative());
            write!(f, "{scheme}:{}", if is_relative { "" } else { "//" })?;
        } else if self.dns {
            f.write_str("dns:///")?;
        }
        match &self.place {
            Place::Network(place) => f.write_str(place),
            Place::File(path) => path.display().fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_prints_as_it_was_written() {
        for text in [
            "a.example:1",
            "tcp://[::1]:80",
            "shm:///run/a b.sock",
            "dns:///a.example:1",
            "dns:53",
            "unix:7",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[cfg(feature = "grpc")]
    #[test]
    fn a_grpc_address_has_its_schemes_port_by_default_and_no_path() {
        let parse = |text: &str| text.parse::<Address>().map(|address| address.to_string());
        assert_eq!(parse("HTTP://a.example/").unwrap(), "http://a.example:80");
        assert_eq!(parse("https://[::1]").unwrap(), "https://[::1]:443");
        for text in ["unix:///run/a.sock", "unix:a.sock"] {
            assert_eq!(parse(text).unwrap(), text);
        }
        assert_eq!(parse("https://a:7").unwrap(), "https://a:7");
        assert!(
            parse("http://a:7/b")
                .unwrap_err()
                .message()
                .contains("path")
        );
    }

    #[test]
    fn a_wrong_address_says_what_is_wrong() {
        for (text, cause) in [
            ("host", "host:port"),
            ("host:99999", "port"),
            (":80", "host name"),
            ("::1:80", "brackets"),
            ("udp://host:1", "scheme"),
            ("dns://resolver/host:1", "DNS server"),
            ("tcp:///run/a", "shm:///path"),
        ] {
            let error = text.parse::<Address>().unwrap_err();
            assert!(error.message().contains(cause), "{error}");
        }
    }
}
