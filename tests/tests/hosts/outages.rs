//! Paths that fail for a while, or for some packets.

use std::{thread, time::Duration};

use allfold::{Communicator, ErrorKind};
use allfold_tests::processes::{as_rank, checked_sum, retry_if_slow};

use crate::network::Network;

fn survive_seven_seconds_without_a_network(transport: &str) {
    as_rank(|notes| {
        let world = Communicator::from_env().unwrap();
        world.barrier().unwrap();
        notes.post("summing");
        checked_sum(&world, 2 << 20).unwrap();
        assert!(notes.has("cut"), "the sum was over too soon");
        world.barrier().unwrap();
    });
    let network = Network::ipv4(2);
    for host in &network.hosts {
        host.run("tc qdisc add dev eth0 root tbf rate 20mbit burst 32k latency 50ms");
    }
    let job = network.start(&[0, 1], |rank| rank.env("ALLFOLD_TRANSPORT", transport));
    job.notes.wait("summing");
    thread::sleep(Duration::from_secs(1));
    network.switch.run("ip link set port1 nomaster");
    job.notes.post("cut");
    thread::sleep(Duration::from_secs(7));
    network.switch.run("ip link set port1 master br0");
    job.finish().unwrap();
}

#[test]
#[ignore = "needs root"]
fn quic_survives_an_outage_with_a_full_window() {
    survive_seven_seconds_without_a_network("quic");
}

#[test]
#[ignore = "needs root"]
fn tls_survives_an_outage_with_a_full_window() {
    survive_seven_seconds_without_a_network("tls");
}

#[test]
#[ignore = "needs root"]
fn a_path_that_swallows_large_tcp_packets_is_named_within_the_liveness_timeout() {
    const LIVENESS: Duration = Duration::from_secs(3);
    as_rank(|notes| {
        let world = Communicator::builder().liveness(LIVENESS).connect().unwrap();
        checked_sum(&world, 1).unwrap();
        notes.post(&format!("connected {}", world.rank()));
        notes.wait("cut");
        let error = checked_sum(&world, 1 << 20).unwrap_err();
        notes.time("the failure", notes.since("cut"), LIVENESS + Duration::from_secs(1));
        assert!(
            error.kind() == ErrorKind::Lost && error.to_string().ends_with("drops large packets"),
            "{error}"
        );
    });
    for transport in ["auto", "tcp"] {
        retry_if_slow(|| {
            let network = Network::ipv4(2);
            let job = network.start(&[0, 1], |rank| rank.env("ALLFOLD_TRANSPORT", transport));
            (0..2).for_each(|rank| job.notes.wait(&format!("connected {rank}")));
            network.hosts.iter().for_each(|host| host.drop_input("meta l4proto tcp meta length gt 1000"));
            job.notes.post("cut");
            job.finish()
        });
    }
}
