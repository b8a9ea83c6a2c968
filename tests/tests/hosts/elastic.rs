//! Elastic jobs whose hosts vanish, or are cut apart.

use std::env;

use allfold::{Communicator, Elastic};
use allfold_tests::processes::{Job, Model, as_rank, train};

use crate::network::{Network, SECRET};

/// A rank trains to the end, or fails with the words in `FAILS`.
fn be_a_rank() {
    as_rank(|notes| {
        let builder = Communicator::builder().liveness(std::time::Duration::from_secs(2));
        let outcome = Elastic::connect(builder, 2)
            .and_then(|mut job| train(&mut job, &mut Model::new(100_000), notes, |_| {}));
        match env::var("FAILS") {
            Ok(words) => assert!(outcome.as_ref().unwrap_err().to_string().contains(&words), "{outcome:?}"),
            Err(_) => outcome.unwrap(),
        }
    });
}

/// Starts a process on `host`, which looks for the job at `master`.
fn start(job: &mut Job, network: &Network, (host, master): (usize, usize), variables: &[(&str, &str)]) {
    let mut command = job.rank(host, 3, &network.hosts[host].entrance());
    job.start(
        command
            .env("MASTER_ADDR", network.ip(master))
            .env("ALLFOLD_SECRET", SECRET)
            .envs(variables.iter().copied()),
    );
}

fn replace_a_host_that_vanishes(closed: Option<&str>) {
    be_a_rank();
    let (network, mut job) = (Network::ipv4(4), Job::default());
    for host in &network.hosts {
        closed.inspect(|protocol| host.drop_input(&format!("meta l4proto {protocol}")));
    }
    start(&mut job, &network, (0, 0), &[("FAILS", "no majority"), ("ALLFOLD_PORT", "4000")]);
    (1..3).for_each(|host| start(&mut job, &network, (host, 0), &[("ALLFOLD_PORT", "4000")]));
    job.notes.wait("group [0, 1, 2]");
    network.switch.run("ip link set port0 nomaster");
    job.notes.wait("group [1, 2]");
    // A new machine gets the job's address, and the members find it there.
    network.hosts[3].run("ip address flush dev eth0");
    network.hosts[3].address("eth0", &format!("{}/24", network.ip(0)));
    network.hosts.iter().for_each(|host| drop(host.run("ip neighbour flush all")));
    start(&mut job, &network, (3, 0), &[]);
    job.notes.wait("group [1, 2, 3]");
    // Any member's host will do as the address.
    start(&mut job, &network, (2, 1), &[]);
    job.notes.wait("group [1, 2, 3, 4]");
    job.notes.post("finish");
    job.finish().unwrap();
}

#[test]
#[ignore = "needs root"]
fn the_host_with_the_address_vanishes_and_is_replaced() {
    [None, Some("udp"), Some("tcp")].into_iter().for_each(replace_a_host_that_vanishes);
}

#[test]
#[ignore = "needs root"]
fn a_minority_of_a_grown_job_does_not_go_on_though_it_has_min_ranks() {
    be_a_rank();
    let (network, mut job) = (Network::ipv4(3), Job::default());
    let minority = [("FAILS", "no majority")];
    start(&mut job, &network, (0, 0), &minority);
    (1..3).for_each(|host| start(&mut job, &network, (host, 0), &[]));
    job.notes.wait("group [0, 1, 2]");
    start(&mut job, &network, (0, 0), &minority);
    start(&mut job, &network, (1, 0), &[]);
    job.notes.wait("group [0, 1, 2, 3, 4]");
    network.switch.run("ip link set port0 nomaster");
    job.notes.wait("group [1, 2, 4]");
    job.notes.post("finish");
    job.finish().unwrap();
}
