//! The bytes of everything that the transport sends, as `tests/wire` pins them for this wire version.

#[path = "../../../tests/wire/golden.rs"]
mod golden;

use std::time::Duration;

use proptest::{collection::vec, prelude::*};

use crate::{
    Header, Roster, WIRE_VERSION,
    admission::message as admission,
    bootstrap::{
        cores::Cores,
        message::{self as setup, JobInfo, Join, Layout, Posting, Version},
    },
    control::{
        End, LinkKind, Message,
        host::Process,
        peers::{Contact, PeerInfo, PeerTable},
    },
    links::checks::seeded,
    sockets::{MAX_MESSAGE, ProtocolId, decode, encode, record},
    status::{self, Answer, Query},
};

fn contact() -> Contact {
    Contact { id: ProtocolId(5), addresses: vec![([127, 0, 0, 1], 9).into()] }
}

/// Names each value by its variant. The variant after the last must not decode, so none is missed.
fn variants<T: serde::Serialize + serde::de::DeserializeOwned>(
    kind: &str,
    values: impl IntoIterator<Item = (&'static str, T)>,
) -> Vec<(String, Vec<u8>)> {
    let named =
        Vec::from_iter(values.into_iter().map(|(name, value)| (format!("{kind} {name}"), encode(&value))));
    assert!(named.iter().enumerate().all(|(index, (_, bytes))| usize::from(bytes[0]) == index));
    let next = [&[named.len() as u8][..], &[0; 256]].concat();
    assert!(decode::<T>(&next).is_none(), "a new {kind} is not pinned");
    named
}

#[test]
fn the_bytes_are_those_of_this_wire_version() {
    let (process, links) =
        (Process { pid: 411, pid_space: Some(3), started: Some(9) }, vec![LinkKind::Shm, LinkKind::Tcp]);
    let info = PeerInfo { contact: contact(), host: 6, cores: Some(2), process, links, tcp_port: 8 };
    let cores = Cores { allowed: vec![3], quota: (4, 2) };
    let (profile, max_payload) = (Some(7), Some(64));
    let join =
        Join { rank: 1, world_size: 2, info: info.clone(), is_advertised: true, cores, profile, max_payload };
    let round_trip = Duration::new(1, 2);
    let request = admission::Request { join: join.clone(), domain: 3, terms: "terms".into(), round_trip };
    let roster = Roster { group: 1, members: vec![2, 3], newcomers: 1, first_size: 4 };
    let job = admission::JobInfo { key: "key".into(), peers_on_host: 2, max_payload };
    let admission = [
        ("Request", admission::Message::Request(Box::new(request.clone()))),
        ("HasMetJob", admission::Message::HasMetJob),
        ("Member", admission::Message::Member(ProtocolId(5), process)),
        ("Refusal", admission::Message::Refusal("why".into())),
        ("Welcome", admission::Message::Welcome(roster, job)),
        ("Entries", admission::Message::Entries(vec![admission::Entry::new(&request, &[], Some(2))])),
    ];
    let set_up = [
        ("Join", setup::Message::Join(Box::new(join))),
        ("Welcome", setup::Message::Welcome(process)),
        ("Absent", setup::Message::Absent("rank 2".into())),
        ("Peers", setup::Message::Peers(JobInfo { key: "key".into(), max_payload }, vec![info])),
        ("Ready", setup::Message::Ready(3)),
        ("Go", setup::Message::Go(Layout { domains: vec![0, 0, 2], round_trip: Duration::new(1, 2) })),
        ("Abort", setup::Message::Abort(1, "why".into())),
        ("Restart", setup::Message::Restart),
        ("Ping", setup::Message::Ping),
        ("Pong", setup::Message::Pong),
        ("Admission", setup::Message::Admission(admission::Message::HasMetJob)),
    ];
    let control = [
        ("Hello", Message::Hello { rank: 1, token: PeerTable::new(1, b"key").token(1, 0), data: Some(4) }),
        ("Select", Message::Select(LinkKind::Tls, Some(4))),
        ("Stripe", Message::Stripe(5)),
        ("Notice", Message::Notice(vec![1, 2])),
        ("Ping", Message::Ping),
        ("Pong", Message::Pong),
        ("Watch", Message::Watch),
        ("Lost", Message::Lost(2, End::Exited)),
        ("Left", Message::Left(vec![3, 300])),
        ("DialBack", Message::DialBack { from: 1, to: 2 }),
        ("Goodbye", Message::Goodbye),
        ("Gone", Message::Gone),
    ];
    let time = Duration::from_millis(1500);
    let ends = [
        ("HungUp", End::HungUp),
        ("Exited", End::Exited),
        ("Silent", End::Silent(time)),
        ("SilentUntilExit", End::SilentUntilExit(time)),
        ("WrongSecret", End::WrongSecret),
        ("Refused", End::Refused),
        ("Broke", End::Broke("a".into())),
        ("Failed", End::Failed("a".into())),
        ("Severed", End::Severed("a".into())),
        ("Unreachable", End::Unreachable("a".into())),
        ("LeftOut", End::LeftOut),
    ];
    let header = Header::from_bytes(std::array::from_fn(|at| at as u8));
    let messages = [
        vec![("record of a frame of 3 bytes".into(), record::head(&header, 3, Some(2)).to_vec())],
        vec![("ring in shared memory".into(), crate::links::shm::pinned_layout())],
        variants("set-up", set_up),
        variants("admission", admission),
        variants("control", control),
        variants("end", ends),
        vec![("status query".into(), encode(&Query { wire: 2, proof: Some(status::proof("secret")) }))],
        variants("status", [("Refusal", Answer::Refusal("why".into())), ("Part", Answer::Part(vec![1, 2]))]),
        variants(
            "link",
            [
                ("shm", LinkKind::Shm),
                ("quic", LinkKind::Quic),
                ("tcp", LinkKind::Tcp),
                ("tls", LinkKind::Tls),
            ],
        ),
    ];
    golden::assert_pinned(
        include_str!("../../../tests/wire/transport.txt"),
        WIRE_VERSION,
        &messages.concat(),
    );
}

#[test]
fn the_encodings_that_all_versions_share_stay_the_same() {
    assert_eq!(record::prefix(0x102, None), [2, 1, 0, 0, 0, 0, 0, 0]);
    assert_eq!(encode(&Version { wire: 7, release: "1.2".into() }), b"\x07\x031.2");
    let posting = Posting { contact: contact(), secret: Some("s".into()) };
    assert_eq!(encode(&posting), [5, 1, 0, 127, 0, 0, 1, 9, 1, 1, b's']);
}

#[test]
fn the_longest_messages_fit() {
    assert!(encode(&Message::Notice(vec![0xff; 64 << 10])).len() <= MAX_MESSAGE);
    let layout = Layout { domains: (0..crate::MAX_WORLD_SIZE as u64).collect(), round_trip: Duration::MAX };
    assert!(encode(&setup::Message::Go(layout)).len() <= MAX_MESSAGE);
}

#[test]
fn a_list_that_claims_more_than_it_holds_is_refused() {
    let mut left = encode(&Message::Left(Vec::new()));
    left.pop();
    left.extend(encode(&(1u64 << 50)));
    assert!(decode::<Message>(&left).is_none());
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn whatever_decodes_is_no_longer_than_its_bytes(kind in 0..13u8, rest in vec(0..4u8, 0..64)) {
        let bytes = [&[kind], &rest[..]].concat();
        let set_up = decode::<setup::Message>(&bytes).map_or(0, |message| encode(&message).len());
        let control = decode::<Message>(&bytes).map_or(0, |message| encode(&message).len());
        prop_assert!(set_up.max(control) <= bytes.len());
    }
}
