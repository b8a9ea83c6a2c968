//! Shared memory on the systems that lack it. No value of these types can exist.

use std::{fmt::Display, io};

use super::TerminalError;
use crate::{
    Doorbell, Link,
    sockets::system::{Acceptor, SystemSocket},
};

pub(crate) enum Segment {}
pub(crate) enum Memory {}
pub(crate) enum PeerMemory {}

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "that needs Linux"))
}

pub(crate) fn listen(_: impl Display) -> io::Result<Acceptor> {
    unsupported()
}

pub(crate) fn accept(_: &Acceptor) -> io::Result<Option<socket2::Socket>> {
    unsupported()
}

pub(crate) fn connect(_: impl Display) -> io::Result<Option<socket2::Socket>> {
    unsupported()
}

impl Memory {
    pub fn new(_: usize, _: Option<usize>) -> io::Result<Self> {
        unsupported()
    }

    pub fn doorbell(&self) -> Doorbell {
        match *self {}
    }

    pub fn link_sizes(&self) -> (usize, usize) {
        match *self {}
    }

    pub fn send(&self, _: &SystemSocket) -> io::Result<Segment> {
        match *self {}
    }

    pub fn receive(&self, _: &SystemSocket, _: &mut Option<Segment>) -> io::Result<Option<PeerMemory>> {
        match *self {}
    }

    pub fn link(&self, _: usize, _: Segment, _: PeerMemory, _: TerminalError) -> Link {
        match *self {}
    }
}
