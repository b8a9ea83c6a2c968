//! A new connection, until both ends have said `Hello` and the higher rank has found a use for it.

use std::io;

use super::{Message, message::DataId, peers::PeerTable};
use crate::{
    error::{explain, is_out_of_files},
    links::shm::{Memory, Segment},
    sockets::{Carrier, Connection, End},
};

pub(super) struct Candidate {
    pub connection: Connection,
    /// Known from the start if this rank dialed, and otherwise from the `Hello`.
    pub peer: Option<usize>,
    /// Set if it is for a link's data, and not for control.
    pub data: Option<DataId>,
    /// On a Unix socket each rank sends its segment, ahead of its `Hello`.
    pub segment: Option<Segment>,
    pub has_sent_hello: bool,
    pub has_hello: bool,
}

impl Candidate {
    pub fn new(connection: Connection, peer: Option<usize>, data: Option<DataId>) -> Self {
        Self { connection, peer, data, segment: None, has_sent_hello: false, has_hello: false }
    }

    /// Says `Hello` if this rank dialed, and gives the next message. The outer error is a want of
    /// descriptors, after which this can be tried again.
    pub fn receive(
        &mut self,
        table: &PeerTable,
        memory: Option<&Memory>,
    ) -> io::Result<Result<Option<Message>, End>> {
        if let Some(peer) = self.peer.filter(|_| !self.has_sent_hello) {
            match self.connection.handshake() {
                Ok(true) => {
                    if let Err(end) = self.greet(table, memory, peer) {
                        return Ok(Err(end));
                    }
                }
                unfinished => return Ok(unfinished.map(|_| None)),
            }
        }
        if let (Carrier::Unix(socket), None, Some(memory)) = (&self.connection.carrier, &self.segment, memory)
        {
            match memory.receive_segment(socket) {
                Ok(Some(segment)) => self.segment = Some(segment),
                Ok(None) => return Ok(Ok(None)),
                Err(error) if is_out_of_files(&error) => return Err(error),
                Err(error) => return Ok(Err(End::Failed(error.to_string()))),
            }
        }
        Ok(self.connection.receive())
    }

    /// Says `Hello`, unless that is done.
    pub fn greet(&mut self, table: &PeerTable, memory: Option<&Memory>, peer: usize) -> Result<(), End> {
        if !self.has_sent_hello {
            self.send_segment(memory).map_err(|error| End::Failed(explain(&error)))?;
            let (rank, data) = (table.rank, self.data);
            self.connection.send(&Message::Hello { rank, token: table.token(rank, peer), data });
            self.has_sent_hello = true;
        }
        Ok(())
    }

    /// Hangs up, with `message` as the reason if this is for control.
    pub fn refuse(self, memory: Option<&Memory>, message: &Message) {
        if self.data.is_none() && self.send_segment(memory).is_ok() {
            self.connection.close_with(message);
        }
    }

    fn send_segment(&self, memory: Option<&Memory>) -> io::Result<()> {
        match (&self.connection.carrier, memory) {
            (Carrier::Unix(socket), Some(memory)) if !self.has_sent_hello => memory.send_segment(socket),
            _ => Ok(()),
        }
    }
}
