//! Networks that let only some packets through.

use std::{
    env,
    time::{Duration, Instant},
};

use allfold::{Communicator, FolderStore, Host};
use allfold_tests::processes::{Notes, as_rank, checked_sum, retry_if_slow};

use crate::{network::Network, traffic::use_every_link};

const PLACEMENT: [usize; 4] = [0, 1, 1, 2];

/// Three hosts that drop what arrives and matches one of these `nft` expressions.
fn hosts_that_drop(expressions: &[&str]) -> Network {
    let network = Network::ipv4(3);
    network.hosts.iter().for_each(|host| expressions.iter().for_each(|matching| host.drop_input(matching)));
    network
}

/// Joins at the address in the environment, or else through a folder, and expects `link` between hosts.
fn join_over(link: &str, notes: &Notes) {
    notes.barrier_among("started", env::var("RANK").unwrap().parse().unwrap(), 0..4);
    let started = Instant::now();
    let world = match env::var_os("MASTER_ADDR") {
        Some(_) => Communicator::from_env(),
        None => Communicator::builder().store(FolderStore::new(notes.folder().join("store"))).connect(),
    }
    .unwrap();
    use_every_link(&world, 1000);
    notes.time("the start", started.elapsed(), Duration::from_secs(1));
    use_every_link(&world, 2 << 20);
    for peer in (0..4).filter(|&peer| PLACEMENT[peer] != PLACEMENT[world.rank()]) {
        assert_eq!(world.link_to(peer), Some(link));
    }
    world.barrier().unwrap();
}

fn run_at_an_address_and_through_a_store(network: &Network) {
    // A secret this long needs no slow derivation, which would count as part of the start.
    let secret = ("ALLFOLD_SECRET", "0123456789abcdef0123456789abcdef");
    retry_if_slow(|| network.start(&PLACEMENT, |rank| rank.envs([secret])).finish());
    retry_if_slow(|| {
        let job = network.start(&PLACEMENT, |rank| {
            rank.envs([secret]).env_remove("MASTER_ADDR").env_remove("MASTER_PORT")
        });
        job.finish()
    });
}

#[test]
#[ignore = "needs root"]
fn only_tcp_is_open() {
    as_rank(|notes| join_over("tls", notes));
    run_at_an_address_and_through_a_store(&hosts_that_drop(&["meta l4proto udp"]));
}

#[test]
#[ignore = "needs root"]
fn only_udp_is_open() {
    as_rank(|notes| join_over("quic", notes));
    run_at_an_address_and_through_a_store(&hosts_that_drop(&["meta l4proto tcp"]));
}

#[test]
#[ignore = "needs root"]
fn one_fixed_tcp_port_serves_all_of_a_ranks_connections() {
    as_rank(|notes| {
        let world = Communicator::from_env().unwrap();
        (0..10).for_each(|_| checked_sum(&world, 2 << 20).unwrap());
        notes.post(&format!("summed {}", world.rank()));
        notes.wait("counted");
        checked_sum(&world, 2 << 20).unwrap();
    });
    let network = hosts_that_drop(&["meta l4proto udp", "tcp flags == syn tcp dport != { 5000, 29500 }"]);
    let job = network.start(&[0, 1, 2], |rank| rank.env("MASTER_PORT", "29500").env("ALLFOLD_PORT", "5000"));
    (0..3).for_each(|rank| job.notes.wait(&format!("summed {rank}")));
    // To each of two peers, one for control and eight for data.
    assert_eq!(network.hosts[1].run("ss --tcp --no-header state established").lines().count(), 2 * 9);
    job.notes.post("counted");
    job.finish().unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_dials_from_one_address_and_listens_at_another_is_reached() {
    as_rank(|notes| {
        // These two are no neighbours, and the lower dials.
        let (world, mut message) = (Communicator::from_env().unwrap(), [0]);
        if world.rank() == 2 {
            world.on(&Host).send(&[7], 5, 0).unwrap();
            notes.post("sent");
        } else if world.rank() == 5 {
            notes.wait("sent");
            world.on(&Host).receive(&mut message, 2, 0).unwrap();
            assert_eq!(message, [7]);
        }
        world.barrier().unwrap();
    });
    // The system dials this address from 127.0.0.1.
    let variables = [("MASTER_ADDR", "127.0.0.2"), ("ALLFOLD_TRANSPORT", "tls")];
    let network = hosts_that_drop(&["meta l4proto udp"]);
    network.start(&[0; 8], |rank| rank.envs(variables)).finish().unwrap();
}
