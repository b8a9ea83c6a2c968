//! Finding the address that works.

use std::{env, thread, time::Duration};

use allfold::{Communicator, ErrorKind, FolderStore};
use allfold_tests::processes::{Job, Notes, as_rank, checked_sum};

use crate::{
    host::Host,
    network::{Network, SECRET},
};

/// Rank 0 has a neighbour, whom the ranks of the other hosts must call.
const PLACEMENT: [usize; 5] = [0, 0, 1, 1, 2];

/// Joins at the address in the environment, or else through a folder.
fn join_and_sum(notes: &Notes) {
    let world = match env::var_os("MASTER_ADDR") {
        Some(_) => Communicator::from_env(),
        None => Communicator::builder().store(FolderStore::new(notes.folder().join("store"))).connect(),
    };
    checked_sum(&world.unwrap(), 100_000).unwrap();
}

fn meet_by_name_and_through_a_store(network: &Network) {
    for transport in ["auto", "quic", "tcp"] {
        let job = network
            .start(&PLACEMENT, |rank| rank.env("ALLFOLD_TRANSPORT", transport).env("MASTER_ADDR", "host0"));
        job.finish().unwrap();
        let job = network.start(&PLACEMENT, |rank| {
            rank.env("ALLFOLD_TRANSPORT", transport);
            rank.env_remove("MASTER_ADDR").env_remove("MASTER_PORT").env_remove("ALLFOLD_SECRET")
        });
        job.finish().unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn only_ipv6() {
    as_rank(join_and_sum);
    let network = Network::ipv6(3);
    network.start(&PLACEMENT, |rank| rank).finish().unwrap();
    network.give_names(None);
    meet_by_name_and_through_a_store(&network);
}

#[test]
#[ignore = "needs root"]
fn names_that_resolve_to_loopback_and_bridges_that_lead_nowhere() {
    as_rank(join_and_sum);
    let network = Network::ipv4(3);
    network.give_names(Some("127.0.1.1"));
    for (index, host) in network.hosts.iter().enumerate() {
        // The bridge is up, and its address is listed before the one that works.
        host.run("ip link add docker0 up type bridge");
        host.cable("left", host, "right");
        host.run("ip link set left master docker0; ip link delete eth0");
        host.address("docker0", "203.0.113.1/24");
        network.switch.cable(&format!("port{index}"), host, "eth1");
        network.switch.run(&format!("ip link set port{index} master br0"));
        host.address("eth1", &format!("{}/24", network.ip(index)));
    }
    meet_by_name_and_through_a_store(&network);
}

#[test]
#[ignore = "needs root"]
fn a_name_that_resolves_only_later() {
    as_rank(join_and_sum);
    let network = Network::ipv4(3);
    network.hosts.iter().for_each(|host| host.replace("/etc/hosts", "127.0.0.1 localhost"));
    let job = network.start(&PLACEMENT, |rank| rank.env("MASTER_ADDR", "host0"));
    thread::sleep(Duration::from_secs(3));
    for host in &network.hosts {
        // The file that is mounted there has no name left, so nothing can be mounted on it.
        host.run(&format!("echo {} host0 >> /etc/hosts", network.ip(0)));
    }
    job.finish().unwrap();
}

/// As with PyTorch under Kubeflow.
#[test]
#[ignore = "needs root"]
fn a_store_and_localhost_on_rank_0s_host_alone() {
    as_rank(|notes| {
        let store = FolderStore::new(notes.folder().join("store"));
        checked_sum(&Communicator::builder().store(store).connect().unwrap(), 100_000).unwrap();
    });
    let (network, mut job) = (Network::ipv4(3), Job::default());
    for (rank, host) in PLACEMENT.into_iter().enumerate() {
        let master = if host == 0 { "localhost".into() } else { network.ip(0) };
        job.start(job.rank(rank, 5, &network.hosts[host].entrance()).env("MASTER_ADDR", master));
    }
    job.finish().unwrap();
}

/// A container behind `gateway`, which forwards its port `outer` to the container's `inner`.
fn container_behind(gateway: &Host, outer: u16, inner: u16) -> Host {
    let container = Host::new("container");
    gateway.cable("inside", &container, "eth0");
    gateway.address("inside", "203.0.113.1/24");
    container.address("eth0", "203.0.113.2/24");
    container.run("ip route add default via 203.0.113.1");
    // Outgoing packets get random ports, so that the address from which they come is no guide.
    gateway.run(&format!(
        "echo 1 > /proc/sys/net/ipv4/ip_forward
         nft 'add table ip nat
              add chain ip nat in {{ type nat hook prerouting priority -100; }}
              add chain ip nat out {{ type nat hook postrouting priority 100; }}
              add rule ip nat in iif eth0 meta l4proto {{ tcp, udp }} th dport {outer} dnat to 203.0.113.2:{inner}
              add rule ip nat out oif eth0 masquerade fully-random'"
    ));
    container
}

#[test]
#[ignore = "needs root"]
fn containers_behind_nat_need_a_fixed_port_and_an_advertised_address() {
    as_rank(|notes| match env::var("EXPECTED") {
        Ok(expected) => {
            let error = Communicator::from_env().map(drop).unwrap_err();
            assert!(error.kind() == ErrorKind::Setup && error.to_string().contains(&expected), "{error}");
        }
        Err(_) => join_and_sum(notes),
    });
    let network = Network::ipv4(3);
    let ports = [(29500, 29500), (6000, 5000), (6000, 5000)];
    let containers: Vec<_> = network
        .hosts
        .iter()
        .zip(ports)
        .map(|(host, (outer, inner))| container_behind(host, outer, inner))
        .collect();
    for (transport, advertises) in [("auto", true), ("tcp", true), ("auto", false)] {
        let mut job = Job::default();
        for (rank, container) in containers.iter().enumerate() {
            let mut command = job.rank(rank, 3, &container.entrance());
            command.env("MASTER_ADDR", network.ip(0)).env("MASTER_PORT", "29500");
            command.env("ALLFOLD_SECRET", SECRET).env("ALLFOLD_TRANSPORT", transport);
            let (outer, inner) = ports[rank];
            if advertises {
                command.env("ALLFOLD_PORT", inner.to_string());
                command.env("ALLFOLD_ADVERTISE", format!("{}:{outer}", network.ip(rank)));
            } else {
                command.env("EXPECTED", "rank 2 could not reach rank 1 within 5 s");
                command.env("ALLFOLD_TIMEOUT", if rank == 2 { "5s" } else { "60s" });
            }
            job.start(&mut command);
        }
        job.finish().unwrap();
    }
}
