//! One poll's use of the links: every frame carries the call's signature, and is checked for it.

use allfold_transport::mux::{Label, Mux};

use crate::executor::{Fault, Run, Signature, signature::INEXACT};

pub(super) struct Wire<'a> {
    pub run: &'a Run<'a>,
    pub mux: &'a mut Mux,
    /// [`INEXACT`] once this rank has such a device or has heard of one.
    pub marks: u8,
    pub advanced: bool,
    pub device_busy: bool,
}

impl Wire<'_> {
    pub fn peer(&self, port: usize) -> usize {
        self.run.program.ports[port].rank
    }

    pub fn label(&self, port: usize, kind: u8) -> Label {
        let count = self.run.program.ports[port].pair_counts.map(|(sent, _)| sent);
        self.run.signature.label(count, kind | self.marks)
    }

    /// Sends a frame, and tells whether there was room.
    pub fn send(&mut self, port: usize, kind: u8, payload: &[u8]) -> Result<bool, Fault> {
        let sent = self.mux.try_send(self.run.channel, self.peer(port), self.label(port, kind), payload)?;
        self.advanced |= sent;
        Ok(sent)
    }

    /// Sends a probe, and tells whether there was room.
    pub fn send_probe(&mut self, port: usize, kind: u8) -> Result<bool, Fault> {
        let label = self.label(port, kind);
        let sent = self.run.send_probe(self.mux, port, label)?;
        self.advanced |= sent;
        Ok(sent)
    }

    /// Drops the probe that [`Wire::peek`] found.
    pub fn take_probe(&mut self, port: usize) {
        let (peer, len) = (self.peer(port), self.payload(port).len());
        self.run.take_probe(self.mux, peer, len);
        self.advanced = true;
    }

    /// The marks of this call's next frame from `port`, if it has come.
    pub fn peek(&mut self, port: usize) -> Result<Option<u8>, Fault> {
        let peer = self.peer(port);
        let Some((&label, _)) = self.mux.poll(self.run.channel, peer)? else { return Ok(None) };
        let count = self.run.program.ports[port].pair_counts.map(|(_, received)| received);
        let ours = self.run.signature.label(count, 0);
        let Some(marks) = Signature::marks_if_equal(&label, &ours) else {
            return crate::executor::receive::judge(self.run, self.mux, peer, ours, label).map(|()| None);
        };
        self.marks |= marks & INEXACT;
        Ok(Some(marks))
    }

    /// The payload of the frame that [`Wire::peek`] found.
    pub fn payload(&self, port: usize) -> &[u8] {
        self.mux.inbox().payload(self.run.channel, self.peer(port))
    }

    /// Drops the frame that [`Wire::peek`] found.
    pub fn release(&mut self, port: usize) {
        self.mux.release(self.run.channel, self.peer(port), self.payload(port).len());
        self.advanced = true;
    }
}
