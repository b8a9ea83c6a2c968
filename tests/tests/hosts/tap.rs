//! What someone sees who records the packets between two hosts.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use allfold::{Communicator, Host};
use allfold_tests::processes::as_rank;

use crate::network::{Network, SECRET};

const PAYLOAD: &[u8] = b"nobody else may read this";

/// The first `PACKETS` of a job, of which it has many more.
fn record(transport: &str, dropped: Option<&str>) -> Vec<u8> {
    const PACKETS: &str = "2000";
    let (network, file) = (Network::ipv4(2), tempfile::NamedTempFile::new().unwrap());
    for host in &network.hosts {
        host.run("ip link set eth0 gso_max_segs 1");
        dropped.inspect(|matching| host.drop_input(matching));
    }
    let words = network.switch.entrance();
    let mut tap = Command::new(words[0]);
    tap.args(&words[1..])
        .args(["timeout", "60", "tcpdump", "-Z", "root", "-i", "port0", "-c", PACKETS, "-w", "-"]);
    let mut tap = tap.stdout(file.reopen().unwrap()).stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(tap.stderr.take().unwrap()).lines();
    let first = messages.next().unwrap().unwrap();
    network.start(&[0, 1], |rank| rank.env("ALLFOLD_TRANSPORT", transport)).finish().unwrap();
    assert!(tap.wait().unwrap().success(), "{first}");
    fs::read(file).unwrap()
}

#[test]
#[ignore = "needs root and tcpdump"]
fn only_tcp_shows_the_payload_and_nothing_shows_the_secret() {
    as_rank(|_| {
        let world = Communicator::from_env().unwrap();
        for repeats in [1, 100, 20_000, 20_000, 20_000, 400_000] {
            let mut bytes = PAYLOAD.repeat(repeats);
            world.on(&Host).broadcast(&mut bytes, 0).unwrap();
        }
    });
    for (transport, dropped) in
        [("auto", None), ("auto", Some("meta l4proto udp")), ("quic", None), ("tcp", None)]
    {
        let packets = record(transport, dropped);
        let shows = |text: &[u8]| packets.windows(text.len()).any(|window| window == text);
        assert!(packets.len() > 1 << 20 && !shows(SECRET.as_bytes()), "{transport}");
        assert_eq!(shows(PAYLOAD), transport == "tcp", "{transport}");
    }
}
