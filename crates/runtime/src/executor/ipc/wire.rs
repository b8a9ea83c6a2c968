//! One poll's use of the links: every frame carries the call's signature, and is checked for it.

use allfold_transport::mux::{FrameInfo, Mux};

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
    pub fn peer(&self, partner: usize) -> usize {
        self.run.program.partners[partner].rank
    }

    pub fn info(&self, partner: usize, kind: u8) -> FrameInfo {
        let count = self.run.program.partners[partner].pair_counts.map(|(sent, _)| sent);
        self.run.signature.info(count, kind | self.marks)
    }

    /// Sends a frame, and tells whether there was room.
    pub fn send(&mut self, partner: usize, kind: u8, payload: &[u8]) -> Result<bool, Fault> {
        let sent =
            self.mux.try_send(self.run.stream, self.peer(partner), self.info(partner, kind), payload)?;
        self.advanced |= sent;
        Ok(sent)
    }

    /// Sends a probe, and tells whether there was room.
    pub fn send_probe(&mut self, partner: usize, kind: u8) -> Result<bool, Fault> {
        let info = self.info(partner, kind);
        let sent = self.run.send_probe(self.mux, partner, info)?;
        self.advanced |= sent;
        Ok(sent)
    }

    /// Drops the probe that [`Wire::peek`] found.
    pub fn take_probe(&mut self, partner: usize) {
        let (peer, len) = (self.peer(partner), self.payload(partner).len());
        self.run.take_probe(self.mux, peer, len);
        self.advanced = true;
    }

    /// The marks of this call's next frame from `partner`, if it has come.
    pub fn peek(&mut self, partner: usize) -> Result<Option<u8>, Fault> {
        let peer = self.peer(partner);
        let Some((&info, _)) = self.mux.poll(self.run.stream, peer)? else { return Ok(None) };
        let count = self.run.program.partners[partner].pair_counts.map(|(_, received)| received);
        let ours = self.run.signature.info(count, 0);
        let Some(marks) = Signature::marks_if_equal(&info, &ours) else {
            return crate::executor::receive::judge(self.run, self.mux, peer, ours, info).map(|()| None);
        };
        self.marks |= marks & INEXACT;
        Ok(Some(marks))
    }

    /// The payload of the frame that [`Wire::peek`] found.
    pub fn payload(&self, partner: usize) -> &[u8] {
        self.mux.inbox().payload(self.run.stream, self.peer(partner))
    }

    /// Drops the frame that [`Wire::peek`] found.
    pub fn release(&mut self, partner: usize) {
        self.mux.release(self.run.stream, self.peer(partner), self.payload(partner).len());
        self.advanced = true;
    }
}
