//! Hosts that cannot reach each other.

use std::time::Duration;

use allfold::{Communicator, ErrorKind, Host};
use allfold_tests::processes::as_rank;

use crate::network::Network;

/// Six hosts, of which `host` drops what comes from the `blocked`. Ranks 1 and 4 are no neighbours.
fn six_hosts(host: usize, blocked: &[usize]) -> Network {
    let network = Network::ipv4(6);
    blocked
        .iter()
        .for_each(|&other| network.hosts[host].drop_input(&format!("ip saddr {}", network.ip(other))));
    network
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_cannot_be_reached_is_named_at_its_first_use() {
    as_rank(|notes| {
        let world = Communicator::builder().liveness(Duration::from_secs(2)).connect().unwrap();
        notes.barrier("connected", &world);
        let source = if world.rank() == 1 { 4 } else { 1 };
        if world.rank() != 4 {
            let error = world.on(&Host).receive(&mut [0u8], source, 0).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Lost, &[4][..]), "{error}");
            assert!(error.to_string().contains("by rank 1 within 2 s: tried 192.0.2.5:"), "{error}");
        }
        notes.barrier("failed", &world);
    });
    six_hosts(4, &[1]).start(&[0, 1, 2, 3, 4, 5], |rank| rank).finish().unwrap();
}

#[test]
#[ignore = "needs root"]
fn set_up_finds_a_rank_that_only_rank_0_can_reach() {
    as_rank(|_| {
        let error = Communicator::builder().timeout(Duration::from_secs(4)).connect().unwrap_err();
        let message = error.to_string();
        assert!(error.kind() == ErrorKind::Setup && message.contains("UDP must be open"), "{error}");
        assert!(message.contains("rank 4") || message.contains("did not connect to"), "{error}");
    });
    six_hosts(4, &[1, 2, 3, 5]).start(&[0, 1, 2, 3, 4, 5], |rank| rank).finish().unwrap();
}
