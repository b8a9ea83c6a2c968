//! A new connection, until both ends have said `Hello` and the higher rank has found a use for it.

use std::io;

use super::{Message, message::DataId, peers::PeerTable};
use crate::{
    error::{explain, is_out_of_files},
    links::shm::{Memory, PeerMemory, Segment},
    sockets::{Carrier, Connection, End},
};

pub(super) struct Candidate {
    pub connection: Connection,
    /// Known from the start if this rank dialed, and otherwise from the `Hello`.
    pub peer: Option<usize>,
    /// Set if it is for a link's data, and not for control.
    pub data: Option<DataId>,
    /// On a Unix socket each rank sends its inbound ring, ahead of its `Hello`.
    ring: Option<Segment>,
    peer_doorbell: Option<Segment>,
    peer_memory: Option<PeerMemory>,
    pub has_sent_hello: bool,
    pub has_hello: bool,
}

impl Candidate {
    pub fn new(connection: Connection, peer: Option<usize>, data: Option<DataId>) -> Self {
        Self {
            connection,
            peer,
            data,
            ring: None,
            peer_doorbell: None,
            peer_memory: None,
            has_sent_hello: false,
            has_hello: false,
        }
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
                    if let Err(error) = self.send_ring(memory)
                        && is_out_of_files(&error)
                    {
                        return Err(error);
                    }
                    if let Err(end) = self.greet(table, memory, peer) {
                        return Ok(Err(end));
                    }
                }
                unfinished => return Ok(unfinished.map(|_| None)),
            }
        }
        if let (Carrier::Unix(socket), None, Some(memory)) =
            (&self.connection.carrier, &self.peer_memory, memory)
        {
            match memory.receive(socket, &mut self.peer_doorbell) {
                Ok(Some(theirs)) => self.peer_memory = Some(theirs),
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
            self.send_ring(memory).map_err(|error| End::Failed(explain(&error)))?;
            let (rank, data) = (table.rank, self.data);
            self.connection.send(&Message::Hello { rank, token: table.token(rank, peer), data });
            self.has_sent_hello = true;
        }
        Ok(())
    }

    /// Hangs up, with `message` as the reason if this is for control.
    pub fn refuse(mut self, memory: Option<&Memory>, message: &Message) {
        if self.data.is_none() && self.send_ring(memory).is_ok() {
            self.connection.close_with(message);
        }
    }

    /// Both rings, if this is a Unix socket on which both have said `Hello`.
    pub fn take_rings(&mut self) -> Option<(Segment, PeerMemory)> {
        self.ring.take().zip(self.peer_memory.take())
    }

    fn send_ring(&mut self, memory: Option<&Memory>) -> io::Result<()> {
        if let (Carrier::Unix(socket), Some(memory), None) = (&self.connection.carrier, memory, &self.ring) {
            self.ring = Some(memory.send(socket)?);
        }
        Ok(())
    }
}
