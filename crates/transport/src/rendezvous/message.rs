//! What ranks tell each other on their control streams, and leave in a store.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::host::Process;
use crate::{
    quic::{Door, MAX_MESSAGE},
    tcp::Ticket,
};

/// The most addresses that a rank publishes, and that a peer tries.
pub(super) const MAX_ADDRESSES: usize = 16;

/// The first message on a connection, in each direction. Its encoding never changes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Version<'a> {
    pub wire: u32,
    pub release: &'a str,
}

impl Version<'_> {
    pub const OURS: Self = Version { wire: crate::WIRE_VERSION, release: env!("CARGO_PKG_VERSION") };
}

/// What rank 0 leaves in a store. Its encoding never changes, so that any versions get to compare.
#[derive(Serialize, Deserialize)]
pub(super) struct Posting {
    pub contact: Contact,
    /// The secret that rank 0 made up. One that was given never enters a store.
    pub secret: Option<String>,
}

/// How to call a rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Contact {
    pub door: Door,
    /// The likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// How a rank introduces itself to each of the others.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Card {
    pub rank: usize,
    pub world_size: usize,
    pub contact: Contact,
    /// Whether the user chose the addresses, so that none is to be added.
    pub is_advertised: bool,
    pub host: u64,
    pub cores: super::cores::Cores,
    /// A hash of its profile, if it has one.
    pub profile: Option<u64>,
    pub process: Process,
    /// Its offer to share memory, encoded, since only some systems can read one.
    pub offer: Option<Vec<u8>>,
    pub max_payload: Option<usize>,
    pub wants_tcp: bool,
}

/// Every control message after the [`Version`].
#[derive(Serialize, Deserialize)]
pub(super) enum Message<'a> {
    Hello(Card),
    /// From rank 0: the ranks that it still waits for, in words.
    Absent(&'a str),
    /// From rank 0, once all have come: the contacts of the next few ranks, starting with its own.
    Roster(Vec<Contact>),
    /// To rank 0: this rank is connected to all, and shares memory with all of its host or not.
    Ready(bool),
    /// From rank 0: what each rank said in its `Ready`. Set-up is over.
    Go(Vec<bool>),
    /// This rank ended set-up, for this reason.
    Abort(usize, &'a str),
    Notice(&'a [u8]),
    /// To each higher rank, if all want TCP: how to connect.
    Ticket(Ticket),
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types always have an encoding")
}

/// Reads `bytes` from a peer or a store. No list can claim more items than there are bytes.
pub(super) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    (bytes.len() <= MAX_MESSAGE).then(|| postcard::from_bytes(bytes).ok())?
}

/// The control message that carries `notice`.
pub(crate) fn wrap_notice(notice: &[u8]) -> Vec<u8> {
    encode(&Message::Notice(notice))
}

/// The notice in a control message that came after set-up, or else what the peer did instead.
pub(crate) fn unwrap_notice(bytes: &[u8]) -> Result<&[u8], String> {
    match decode(bytes) {
        Some(Message::Notice(notice)) => Ok(notice),
        Some(Message::Abort(_, reason)) => Err(format!("ended its set-up: {reason}")),
        _ => Err("broke the protocol: it sent a malformed notice".into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn the_encodings_that_all_versions_share_stay_the_same() {
        assert_eq!(encode(&Version { wire: 7, release: "1.2" }), b"\x07\x031.2");
        let contact = Contact { door: Door(5), addresses: vec![([127, 0, 0, 1], 9).into()] };
        let posting = Posting { contact, secret: Some("s".into()) };
        assert_eq!(encode(&posting), [5, 1, 0, 127, 0, 0, 1, 9, 1, 1, b's']);
    }

    #[test]
    fn the_longest_notice_fits_a_message() {
        let notice = vec![0xff; 64 << 10];
        assert_eq!(unwrap_notice(&wrap_notice(&notice)), Ok(&notice[..]));
    }

    #[test]
    fn a_list_that_claims_more_than_it_holds_is_refused() {
        let mut roster = encode(&Message::Roster(Vec::new()));
        roster.pop();
        roster.extend(encode(&(1u64 << 50)));
        assert!(decode::<Message>(&roster).is_none());
    }

    proptest! {
        #[test]
        fn whatever_decodes_is_no_longer_than_its_bytes(kind in 0..8u8, rest in vec(0..4u8, 0..64)) {
            let bytes = [&[kind], &rest[..]].concat();
            let size = decode::<Message>(&bytes).map_or(0, |message| encode(&message).len());
            prop_assert!(size <= bytes.len());
        }
    }
}
