//! Hosts on one switch, with no way out. Their addresses are those reserved for documentation.

use std::process::Command;

use allfold_tests::processes::Job;

use crate::host::Host;

pub const SECRET: &str = "the-secret-of-this-job";

pub struct Network {
    /// Host `n` is called `hostN`, and has the address [`Network::ip`] on `eth0`.
    pub hosts: Vec<Host>,
    /// Has the bridge `br0`, whose port `portN` leads to host `n`.
    pub switch: Host,
    is_ipv6: bool,
}

impl Network {
    pub fn ipv4(size: usize) -> Self {
        Self::new(size, false)
    }

    /// Its hosts have no IPv4 address, not even on loopback.
    pub fn ipv6(size: usize) -> Self {
        let network = Self::new(size, true);
        network.hosts.iter().for_each(|host| drop(host.run("ip -4 address flush dev lo")));
        network
    }

    fn new(size: usize, is_ipv6: bool) -> Self {
        let hosts = (0..size).map(|index| Host::new(&format!("host{index}"))).collect();
        let network = Self { hosts, switch: Host::new("switch"), is_ipv6 };
        network.switch.run("ip link add br0 up type bridge mcast_snooping 0");
        for (index, host) in network.hosts.iter().enumerate() {
            network.switch.cable(&format!("port{index}"), host, "eth0");
            network.switch.run(&format!("ip link set port{index} master br0"));
            host.address("eth0", &format!("{}/{}", network.ip(index), if is_ipv6 { 64 } else { 24 }));
        }
        network
    }

    pub fn ip(&self, host: usize) -> String {
        format!("{}{}", if self.is_ipv6 { "2001:db8::" } else { "192.0.2." }, host + 1)
    }

    /// Lets each host look up the others. Its own name leads to `own`, or else to its address too.
    pub fn give_names(&self, own: Option<&str>) {
        for (index, host) in self.hosts.iter().enumerate() {
            let ip = |other| own.filter(|_| other == index).map_or_else(|| self.ip(other), str::to_owned);
            let lines: String =
                (0..self.hosts.len()).map(|other| format!("{} host{other}\n", ip(other))).collect();
            host.replace("/etc/hosts", &format!("{lines}127.0.0.1 localhost"));
        }
    }

    /// Starts a job whose rank `r` is on host `placement[r]`, with rank 0's address and a secret.
    pub fn start(&self, placement: &[usize], change: impl Fn(&mut Command) -> &mut Command) -> Job {
        let mut job = Job::default();
        for (rank, &host) in placement.iter().enumerate() {
            let mut command = job.rank(rank, placement.len(), &self.hosts[host].entrance());
            job.start(change(
                command.env("MASTER_ADDR", self.ip(placement[0])).env("ALLFOLD_SECRET", SECRET),
            ));
        }
        job
    }
}
