//! A path to rank 0 that drops packets.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::Duration,
};

use allfold_tests::processes::Job;
use rustix::net::sockopt::set_socket_recv_buffer_size;

/// Runs `body` with the port of a relay between one caller and the rank 0 of `job`. Gives the
/// number of packets that were lost because `drops` said so of their length.
pub fn with_relay(
    job: &Job,
    mut drops: impl FnMut(usize) -> bool + Send,
    body: impl FnOnce(u16) + Send,
) -> usize {
    let socket = UdpSocket::bind((job.master_addr, 0)).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    set_socket_recv_buffer_size(&socket, 4 << 20).unwrap();
    let (port, master) =
        (socket.local_addr().unwrap().port(), SocketAddr::from((job.master_addr, job.master_port)));
    let (mut packet, mut caller, mut dropped) = (vec![0; 1 << 16], None, 0);
    thread::scope(|scope| {
        let body = scope.spawn(move || body(port));
        while !body.is_finished() {
            let Ok((len, from)) = socket.recv_from(&mut packet) else { continue };
            let to = if from == master {
                caller
            } else {
                caller = Some(from);
                Some(master)
            };
            if drops(len) {
                dropped += 1;
            } else if let Some(to) = to {
                socket.send_to(&packet[..len], to).unwrap();
            }
        }
    });
    dropped
}
