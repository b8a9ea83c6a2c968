//! The setting that chooses the links.

use std::{fmt, str::FromStr};

use super::invalid;
use crate::{Result, TransportError, links::LinkKind};

/// Which links carry data between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// Shared memory to the peers that it reaches, TLS to the others, and QUIC where TCP is closed.
    #[default]
    Auto,
    /// Only shared memory: set-up fails if it does not reach every peer.
    Shm,
    /// Only QUIC, even on one host.
    Quic,
    /// Only TCP, even on one host: authenticated but not encrypted. Every rank must ask for it.
    Tcp,
    /// Only TLS over TCP, even on one host.
    Tls,
}

impl FromStr for TransportKind {
    type Err = TransportError;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "shm" => Ok(Self::Shm),
            "tls" => Ok(Self::Tls),
            "quic" => Ok(Self::Quic),
            "tcp" => Ok(Self::Tcp),
            _ => Err(invalid("the transports are auto, shm, tls, quic and tcp")),
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Tls => "tls",
            Self::Quic => "quic",
            Self::Tcp => "tcp",
        })
    }
}

/// Links in order of preference, such as `shm,tcp`. Each pair of ranks uses the first that works.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransportList(Vec<TransportKind>);

impl TransportList {
    /// Each link once, with those that [`TransportKind::Auto`] stands for.
    pub(crate) fn links(&self) -> Vec<LinkKind> {
        let named = self.0.iter().flat_map(|kind| match kind {
            TransportKind::Auto => &[LinkKind::Shm, LinkKind::Tls, LinkKind::Quic][..],
            TransportKind::Shm => &[LinkKind::Shm],
            TransportKind::Tls => &[LinkKind::Tls],
            TransportKind::Quic => &[LinkKind::Quic],
            TransportKind::Tcp => &[LinkKind::Tcp],
        });
        let mut links = Vec::new();
        named.for_each(|&link| links.extend((!links.contains(&link)).then_some(link)));
        links
    }
}

impl From<TransportKind> for TransportList {
    fn from(kind: TransportKind) -> Self {
        Self(vec![kind])
    }
}

impl FromStr for TransportList {
    type Err = TransportError;

    fn from_str(names: &str) -> Result<Self> {
        names.trim().trim_end_matches(',').split(',').map(str::parse).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for TransportList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
    }
}

#[test]
fn a_list_is_read_as_people_type_it() {
    let links = |text: &str| text.parse().map(|list: TransportList| list.links());
    assert_eq!(links(" SHM , tcp,").unwrap(), [LinkKind::Shm, LinkKind::Tcp]);
    assert_eq!(links("shm,tcp,auto").unwrap(), [LinkKind::Shm, LinkKind::Tcp, LinkKind::Tls, LinkKind::Quic]);
    assert!(["", ",", "shm,,tcp", "shm,pigeon"].iter().all(|text| links(text).is_err()));
}
