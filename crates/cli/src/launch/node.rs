//! This machine's place among those of a job.

use std::{
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

pub struct Node {
    pub count: usize,
    pub index: usize,
    /// With none, the launcher picks a port on loopback.
    pub master: Option<Master>,
}

impl Node {
    /// That of a job on one machine.
    pub const ALONE: Self = Self { count: 1, index: 0, master: None };
}

/// Where rank 0 waits for the others.
#[derive(Clone, Debug, PartialEq)]
pub struct Master {
    pub host: String,
    pub port: u16,
}

impl Master {
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl FromStr for Master {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected HOST:PORT, such as node0:29500 or [2001:db8::1]:29500";
        let (host, port) = text.trim().rsplit_once(':').ok_or(FORM)?;
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(bare) if bare.parse::<Ipv6Addr>().is_ok() => bare,
            None if !host.is_empty() && !host.contains([':', '/', ' ']) => host,
            _ => return Err(FORM),
        };
        let port = port.parse().ok().filter(|&port| port != 0).ok_or("expected a port from 1 to 65535")?;
        Ok(Self { host: host.into(), port })
    }
}

#[test]
fn a_master_is_a_host_and_a_port() {
    let master = |host: &str| Ok(Master { host: host.into(), port: 7 });
    assert_eq!(" Node0:7\n".parse(), master("Node0"));
    assert_eq!("[2001:db8::1]:7".parse(), master("2001:db8::1"));
    for text in ["node0", ":7", "node0:", "node0:0", "node0:65536", "2001:db8::1", "[x]:7", "tcp://node0:7"] {
        assert!(text.parse::<Master>().is_err(), "{text}");
    }
}
