//! Calls between hosts, on a good network and a bad one.

use std::{fs, time::Duration};

use allfold::{Algorithm, Communicator, ErrorKind, Host, ReduceOp};
use allfold_tests::processes::{Notes, as_rank, checked_sum, retry_if_slow};

use crate::network::Network;

/// The bytes that this host's `eth0` has received and sent.
fn bytes_on_the_wire() -> usize {
    let table = fs::read_to_string("/proc/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    let columns: Vec<usize> = row.split_whitespace().map(|number| number.parse().unwrap()).collect();
    columns[0] + columns[8]
}

/// What a sum by `algorithm` puts on the wire, as a multiple of its buffer.
fn traffic(world: &Communicator, notes: &Notes, algorithm: Algorithm) -> f64 {
    let mut values: Vec<u32> = (0..1 << 21).map(|at| at << world.rank()).collect();
    let before = bytes_on_the_wire();
    notes.barrier(&format!("before {algorithm}"), world);
    world.on(&Host).algorithm(algorithm).all_reduce(&mut values, ReduceOp::Sum).unwrap();
    notes.barrier(&format!("after {algorithm}"), world);
    let bytes = bytes_on_the_wire() - before;
    assert!(values.iter().zip(0..).all(|(&sum, at)| sum == 31 * at));
    bytes as f64 / size_of_val(&values[..]) as f64
}

#[test]
#[ignore = "needs root"]
fn two_hosts_use_both_links_and_the_hierarchy_saves_traffic() {
    const PLACEMENT: [usize; 5] = [0, 0, 0, 1, 1];
    as_rank(|notes| {
        let world = Communicator::from_env().unwrap();
        assert_eq!(world.local_rank(), [0, 1, 2, 0, 1][world.rank()]);
        for peer in (0..5).filter(|&peer| peer != world.rank()) {
            let is_near = PLACEMENT[peer] == PLACEMENT[world.rank()];
            assert_eq!(world.link_to(peer), Some(if is_near { "shm" } else { "tls" }));
        }
        [0, 1, 1000, 300_001].into_iter().for_each(|count| checked_sum(&world, count).unwrap());
        let [ring, hierarchical] =
            [Algorithm::Ring, Algorithm::Hierarchical].map(|by| traffic(&world, notes, by));
        if world.rank() == 0 {
            println!("buffers on the wire: ring {ring:.2}, hierarchical {hierarchical:.2}");
            // In each direction the ring sends 2 * 4/5 of the buffer, and the hierarchy all of it once.
            assert!(ring >= 3.2 && (2.0..3.2).contains(&hierarchical));
        }
    });
    Network::ipv4(2).start(&PLACEMENT, |rank| rank).finish().unwrap();
}

#[test]
#[ignore = "needs root"]
fn by_default_each_byte_crosses_between_two_hosts_once() {
    as_rank(|notes| {
        let world = Communicator::from_env().unwrap();
        let before = bytes_on_the_wire();
        notes.barrier("before", &world);
        checked_sum(&world, 4 << 20).unwrap();
        notes.barrier("after", &world);
        let buffers = (bytes_on_the_wire() - before) as f64 / f64::from(16 << 20);
        assert!((2.0..2.4).contains(&buffers), "{buffers} buffers in both directions");
    });
    Network::ipv4(2).start(&[0, 0, 1, 1], |rank| rank).finish().unwrap();
}

/// Sums, and a block for every pair of ranks.
pub fn use_every_link(world: &Communicator, count: usize) {
    let (rank, size) = (world.rank(), world.world_size());
    [1, 1000, count].into_iter().for_each(|count| checked_sum(world, count).unwrap());
    let block = |from, to| (0..count / size).map(move |at| ((at * size + from) * size + to) as u32);
    let mut blocks: Vec<u32> = (0..size).flat_map(|to| block(rank, to)).collect();
    world.on(&Host).all_to_all(&mut blocks).unwrap();
    assert!(blocks.into_iter().eq((0..size).flat_map(|from| block(from, rank))));
}

#[test]
#[ignore = "needs root"]
fn thirty_two_hosts() {
    as_rank(|_| use_every_link(&Communicator::from_env().unwrap(), 200_000));
    let placement: Vec<usize> = (0..32).collect();
    // All of them share this machine's cores.
    let timeouts = [("ALLFOLD_LIVENESS", "120s"), ("ALLFOLD_TIMEOUT", "240s")];
    Network::ipv4(32).start(&placement, |rank| rank.envs(timeouts)).finish().unwrap();
}

#[test]
#[ignore = "needs root"]
fn one_packet_in_20_is_lost() {
    as_rank(|_| {
        // Set-up and goodbyes lose packets too.
        for _ in 0..5 {
            let world = Communicator::from_env().unwrap();
            (0..50).for_each(|count| checked_sum(&world, count).unwrap());
            use_every_link(&world, 300_000);
        }
    });
    let network = Network::ipv4(3);
    for host in &network.hosts {
        // Without offload, packets are lost one by one.
        host.run("ip link set eth0 gso_max_segs 1");
        host.drop_input("numgen random mod 20 == 0");
    }
    for transport in ["auto", "shm,quic"] {
        network.start(&[0, 1, 2, 2], |rank| rank.env("ALLFOLD_TRANSPORT", transport)).finish().unwrap();
    }
    assert!(network.hosts.iter().all(|host| !host.run("nft list ruleset").contains("packets 0 ")));
}

#[test]
#[ignore = "needs root"]
fn after_a_partition_every_rank_fails_within_the_liveness_timeout_and_2_seconds() {
    const PLACEMENT: [usize; 5] = [0, 0, 1, 2, 2];
    const LIVENESS: Duration = Duration::from_secs(3);
    as_rank(|notes| {
        let world = Communicator::builder().liveness(LIVENESS).connect().unwrap();
        checked_sum(&world, 100_000).unwrap();
        notes.post(&format!("running {}", world.rank()));
        let error = (0..).find_map(|call| checked_sum(&world, [1, 100_000][call % 2]).err()).unwrap();
        notes.time("the failure", notes.since("cut"), LIVENESS + Duration::from_secs(2));

        let is_beyond = |&rank: &usize| (PLACEMENT[rank] == 2) != (PLACEMENT[world.rank()] == 2);
        assert!(error.kind() == ErrorKind::Lost && error.ranks().iter().any(is_beyond), "{error:?}");
        let message = error.to_string();
        assert!(message.contains("(192.0.2.") && message.ends_with("has been silent for 3 s"), "{error}");
    });
    retry_if_slow(|| {
        let network = Network::ipv4(3);
        let job = network.start(&PLACEMENT, |rank| rank);
        (0..5).for_each(|rank| job.notes.wait(&format!("running {rank}")));
        network.switch.run("ip link set port2 nomaster");
        job.notes.post("cut");
        job.finish()
    });
}
