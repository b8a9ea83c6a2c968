//! One connection to the bootstrap address: its handshake, the comparison of versions, its heartbeat.

use std::{fmt::Display, net::SocketAddr, time::Duration};

use super::{
    failed,
    message::{Message, Version},
};
use crate::{
    Result,
    control::{
        heartbeat::{Heartbeat, Verdict},
        host::Process,
    },
    sockets::{Connection, End, Protocol},
};

pub(crate) enum Input {
    /// The peer has proved that it holds the secret, and speaks this version.
    Greeted,
    Message(Message),
    /// The connection has ended.
    Ended(Protocol, End),
}

pub(crate) struct Session {
    pub connection: Connection,
    /// Known once it is authenticated.
    pub address: Option<SocketAddr>,
    pub has_version: bool,
    pub has_ended: bool,
    /// The rank that has introduced itself, by name.
    pub member: Option<(String, Process)>,
    heartbeat: Heartbeat,
}

impl Session {
    pub fn new(connection: Connection) -> Self {
        let (address, has_version, has_ended, member, heartbeat) = Default::default();
        Self { connection, address, has_version, has_ended, member, heartbeat }
    }

    /// The next input, if any has come. Fails for another version, and calls this side `name` then.
    pub fn read(&mut self, name: impl Display) -> Result<Option<Input>> {
        if self.address.is_none() {
            match (self.connection.handshake(), self.connection.remote_address()) {
                (Ok(false), _) => return Ok(None),
                (Ok(true), Some(address)) => self.address = Some(address),
                (ended, _) => return Ok(Some(self.ended(ended.err().unwrap_or(End::HungUp)))),
            }
            self.connection.send(&Version::ours());
        }
        if let Some(address) = self.address.filter(|_| !self.has_version) {
            match self.connection.receive() {
                Ok(Some(theirs)) => check_version(name, address, &theirs)?,
                Ok(None) => return Ok(None),
                Err(end) => return Ok(Some(self.ended(end))),
            }
            self.has_version = true;
            return Ok(Some(Input::Greeted));
        }
        loop {
            match self.connection.receive() {
                Ok(Some(Message::Ping)) => self.connection.send(&Message::Pong),
                Ok(Some(Message::Pong)) => {}
                Ok(next) => return Ok(next.map(Input::Message)),
                Err(end) => return Ok(Some(self.ended(end))),
            }
        }
    }

    pub fn ended(&self, end: End) -> Input {
        Input::Ended(self.connection.protocol(), end)
    }

    /// How the member has ended, if it has.
    pub fn check(&mut self, own: &Process, elapsed: Duration, liveness: Duration) -> Option<End> {
        if own.has_seen_exit_of(&self.member.as_ref()?.1) {
            return Some(End::Exited);
        }
        match self.heartbeat.check(self.connection.heard(), elapsed, liveness) {
            Verdict::Silent => return Some(End::Silent(liveness)),
            Verdict::Quiet => match self.connection.quic() {
                Some(quic) => quic.ping(),
                None => self.connection.send(&Message::Ping),
            },
            Verdict::Alive => {}
        }
        None
    }
}

fn check_version(name: impl Display, address: SocketAddr, theirs: &Version) -> Result<()> {
    let show = |version: &Version| format!("allfold {:.40} (wire version {})", version.release, version.wire);
    if theirs.wire == Version::ours().wire {
        return Ok(());
    }
    let (ours, theirs) = (show(&Version::ours()), show(theirs));
    Err(failed(format!("incompatible versions: {name} runs {ours} but the rank at {address} runs {theirs}")))
}
