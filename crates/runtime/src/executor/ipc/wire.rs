//! One poll's use of the links: every frame carries the call's signature, and is checked for it.

use allfold_transport::mux::{FrameInfo, PeerLink};

use crate::{
    executor::{Run, run::Links},
    outcome::Fault,
    signature::{INEXACT, Signature},
};

pub(super) struct Wire<'a> {
    pub run: &'a Run<'a>,
    /// The links that the current step has used.
    pub links: Links<'a>,
    /// [`INEXACT`] once this rank has such a device or has heard of one.
    pub marks: u8,
    pub advanced: bool,
    pub device_busy: bool,
}

impl Wire<'_> {
    pub fn peer(&self, partner: usize) -> usize {
        self.run.program.partners[partner].rank
    }

    /// The link to `partner`, which stays locked until `links` is cleared.
    pub fn link(&mut self, partner: usize) -> Result<&mut PeerLink, Fault> {
        let at = self.held(partner).unwrap_or(self.links.len());
        if at == self.links.len() {
            self.links.push(self.run.lock(partner)?);
        }
        Ok(&mut self.links[at])
    }

    fn held(&self, partner: usize) -> Option<usize> {
        self.links.iter().position(|link| link.peer() == self.peer(partner))
    }

    /// The place in `links` of a link on which [`Wire::peek`] found a frame.
    fn peeked(&self, partner: usize) -> usize {
        self.held(partner).expect("a peek locks its link")
    }

    pub fn info(&self, partner: usize, kind: u8) -> FrameInfo {
        let count = self.run.program.partners[partner].pair_counts.map(|(sent, _)| sent);
        self.run.signature.info(count, kind | self.marks)
    }

    /// Sends a frame, and tells whether there was room.
    pub fn send(&mut self, partner: usize, kind: u8, payload: &[u8]) -> Result<bool, Fault> {
        let info = self.info(partner, kind);
        let sent = self.link(partner)?.try_send(info, payload)?;
        self.advanced |= sent;
        Ok(sent)
    }

    /// Sends a probe, and tells whether there was room.
    pub fn send_probe(&mut self, partner: usize, kind: u8) -> Result<bool, Fault> {
        let (run, info) = (self.run, self.info(partner, kind));
        let sent = run.send_probe(self.link(partner)?, info)?;
        self.advanced |= sent;
        Ok(sent)
    }

    /// The marks of this call's next frame from `partner`, if it has come.
    pub fn peek(&mut self, partner: usize) -> Result<Option<u8>, Fault> {
        let (run, link) = (self.run, self.link(partner)?);
        let Some((&info, _)) = link.poll()? else { return Ok(None) };
        let count = run.program.partners[partner].pair_counts.map(|(_, received)| received);
        let ours = run.signature.info(count, 0);
        let Some(marks) = Signature::marks_if_equal(&info, &ours) else {
            return run.judge(link, ours, info).map(|()| None);
        };
        self.marks |= marks & INEXACT;
        Ok(Some(marks))
    }

    /// The payload of the frame that [`Wire::peek`] found.
    pub fn payload(&self, partner: usize) -> &[u8] {
        self.links[self.peeked(partner)].payload()
    }

    /// Drops the frame that [`Wire::peek`] found.
    pub fn release(&mut self, partner: usize) {
        let (at, len) = (self.peeked(partner), self.payload(partner).len());
        self.links[at].release(len);
        self.advanced = true;
    }

    /// Drops the probe that [`Wire::peek`] found.
    pub fn take_probe(&mut self, partner: usize) {
        let (at, len) = (self.peeked(partner), self.payload(partner).len());
        self.run.take_probe(&mut self.links[at], len);
        self.advanced = true;
    }
}
