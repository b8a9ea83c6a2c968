//! The settings, links and limits of this machine.

use std::{
    env,
    net::{Ipv4Addr, UdpSocket},
    thread,
    time::Duration,
};

use allfold::{Communicator, Host, ReduceOp};
use allfold_transport::env_flag;
use anyhow::{Result, ensure};
use socket2::Socket;

use super::Finding;
use crate::launch::REPLACE_GLOO;

const TIMEOUT: Duration = Duration::from_secs(20);
/// What the QUIC link asks for in each direction.
const SOCKET_BYTES: usize = 4 << 20;
/// Set-up takes about a dozen, and each peer one or more.
const FEW_DESCRIPTORS: u64 = 256;
const PREFIX: &str = "ALLFOLD_";

pub fn settings() -> Vec<Finding> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    // Never their values: one is the secret.
    let mut names: Vec<_> = names.filter(|name| name.starts_with(PREFIX)).collect();
    names.sort();
    let set = if names.is_empty() { "no ALLFOLD_ variable is set".to_owned() } else { names.join(", ") };
    // A world of one reads every variable but the PyTorch backend's, and meets nobody.
    let alone = Communicator::builder().rank(0).world_size(1).local_rank(0).connect();
    let environment = match alone.map_err(anyhow::Error::from).and_then(|_| Ok(env_flag(REPLACE_GLOO)?)) {
        Ok(_) => Finding::good("environment", set),
        Err(error) => Finding::good("environment", error).broken("correct the variable, or unset it"),
    };
    let ignored = |fact| Finding::good("unknown", fact).note("correct the name, or unset it");
    [environment].into_iter().chain(allfold::unknown_variables().into_iter().map(ignored)).collect()
}

pub fn links() -> Vec<Finding> {
    let links = [
        ("shm", "allow memfd_create and Unix sockets; until then ranks on one host use tls"),
        ("tls", "bring the loopback interface up, and allow TCP"),
        ("quic", "bring the loopback interface up, and allow UDP"),
        ("tcp", "bring the loopback interface up, and allow TCP"),
    ];
    let links = links.into_iter().filter(|(name, _)| *name != "shm" || cfg!(target_os = "linux"));
    let examine = |(name, fix)| match sum_over(name) {
        Ok(()) => Finding::good(name, "two ranks on this machine got the right sum"),
        Err(error) => Finding::good(name, error).broken(fix),
    };
    links.map(examine).collect()
}

fn sum_over(link: &str) -> Result<()> {
    let ramp = |times: u32| (0..1 << 18).map(move |at| at * times);
    let sum = |world: &Communicator| {
        let mut values: Vec<u32> = ramp(world.rank() as u32 + 1).collect();
        world.on(&Host).all_reduce(&mut values, ReduceOp::Sum)?;
        ensure!(values.into_iter().eq(ramp(3)), "a sum was wrong");
        Ok(())
    };
    Communicator::builder().transport(link.parse()?).timeout(TIMEOUT).run_local(2, sum)?.into_iter().collect()
}

pub fn limits() -> Vec<Finding> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let cores = Finding::good("cores", format!("{cores} for this process; more ranks than that take turns"));
    let buffers = socket_buffer_bytes().map_or_else(
        |error| Finding::good("socket buffers", error).broken("allow UDP sockets on the loopback interface"),
        |(receive, send)| socket_buffers(receive, send),
    );
    #[cfg(unix)]
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    #[cfg(windows)]
    let limit = None;
    vec![cores, buffers, descriptors(limit)]
}

/// What the system grants a UDP socket, to receive and to send.
fn socket_buffer_bytes() -> Result<(usize, usize)> {
    let socket = Socket::from(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?);
    // A refusal shows in the sizes.
    let _ = socket.set_recv_buffer_size(SOCKET_BYTES);
    let _ = socket.set_send_buffer_size(SOCKET_BYTES);
    // Linux doubles what it grants, to make room for its own bookkeeping.
    let scale = if cfg!(target_os = "linux") { 2 } else { 1 };
    Ok((socket.recv_buffer_size()? / scale, socket.send_buffer_size()? / scale))
}

fn socket_buffers(receive: usize, send: usize) -> Finding {
    let fact = format!("{} KiB to receive and {} KiB to send", receive >> 10, send >> 10);
    let finding = Finding::good("socket buffers", fact);
    if receive.min(send) >= SOCKET_BYTES || cfg!(windows) {
        return finding;
    }
    let settings = match cfg!(target_os = "linux") {
        true => format!("net.core.rmem_max={SOCKET_BYTES} net.core.wmem_max={SOCKET_BYTES}"),
        false => format!("kern.ipc.maxsockbuf={}", 2 * SOCKET_BYTES),
    };
    finding.note(format!("for faster quic, on the host: sysctl -w {settings}"))
}

fn descriptors(limit: Option<u64>) -> Finding {
    let finding = Finding::good("open files", limit.map_or("no limit".to_owned(), |limit| limit.to_string()));
    match limit {
        Some(..FEW_DESCRIPTORS) => finding.note("ulimit -n 4096; each peer takes one or more"),
        _ => finding,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_socket_buffer_can_be_too_small() {
        assert_eq!(socket_buffers(4 << 20, 8 << 20).fix, None);
        for finding in [socket_buffers(208 << 10, 4 << 20), socket_buffers(4 << 20, 208 << 10)] {
            assert!(finding.fact.contains("208 KiB") && finding.fix.unwrap().contains("sysctl -w"));
        }
    }
}
