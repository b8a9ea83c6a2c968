//! A run's offers and receipts. Its steps send and read the references.

use allfold_device::Queue;
use allfold_transport::mux::PeerLink;

use super::{Executor, Run, program::Partner};
use crate::{
    outcome::Fault,
    references::{self, Borrower, Lender, Offer},
    signature::OFFER,
};

impl Executor {
    /// Holds back the messages to each partner that is to get an offer.
    pub(super) fn start_lending(&mut self, run: &Run, queue: &mut dyn Queue) {
        let program = run.program;
        let lends = program.readers > 0 && (program.uses_pools || !self.staged);
        self.export = lends.then(|| references::export(queue, program.allows_single_copy)).flatten();
        for (state, partner) in self.partners.iter_mut().zip(&program.partners) {
            state.awaits_answer = partner.reader.is_some() && self.export.is_some();
            state.may_offer = partner.longest_borrowed > 0;
        }
        self.borrowers.resize_with(self.partners.len(), || None);
    }

    /// Makes this rank's offers, and opens its partners'. Waiting for their steps would take a round
    /// trip for each in turn.
    pub(super) fn exchange_offers(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<(), Fault> {
        for partner in 0..run.program.partners.len() {
            let state = &self.partners[partner];
            if state.awaits_answer && state.lender.is_none() && self.probe != Some(partner) {
                self.offer(run, partner)?;
            }
            if self.partners[partner].may_offer {
                self.next_frame(run, &mut *run.lock(partner)?, partner)?;
            }
            if let Some(offer) = self.partners[partner].offer.take() {
                let Partner { rank, longest_borrowed, .. } = run.program.partners[partner];
                self.borrowers[partner] =
                    Some(Borrower::new(rank, longest_borrowed, *offer, queue, &self.imports));
                self.send_receipt(run, queue, partner, None)?;
            }
        }
        Ok(())
    }

    fn offer(&mut self, run: &Run, partner: usize) -> Result<(), Fault> {
        let (info, link) = (self.info(run, partner, OFFER), &mut *run.lock(partner)?);
        if link.reserve(0)?.is_none() {
            return Ok(());
        }
        let (state, program) = (&mut self.partners[partner], run.program);
        let place = self.export.as_ref().zip(program.partners[partner].reader);
        match place.and_then(|(export, reader)| Lender::new(link, export, reader, program.readers)) {
            Some((lender, offer)) => state.lender = link.try_send(info, &offer)?.then_some(lender),
            None => state.awaits_answer = false,
        }
        self.advanced |= state.lender.is_some() || !state.awaits_answer;
        Ok(())
    }

    /// Takes the offer or the reference of `len` bytes that has come, and gives a reference's own length.
    #[inline(never)]
    pub(super) fn take_lent(
        &mut self,
        link: &mut PeerLink,
        partner: usize,
        (marks, len): (u8, usize),
    ) -> Result<Option<usize>, Fault> {
        let state = &mut self.partners[partner];
        match self.borrowers.get_mut(partner) {
            Some(Some(borrower)) if marks & OFFER == 0 => {
                (state.frame_len, state.is_reference) = (Some(borrower.take(link.payload())?), true);
                self.counters.route = self.counters.route.max(borrower.route());
            }
            _ if marks & OFFER != 0 && std::mem::take(&mut state.may_offer) => {
                state.offer =
                    Some(Box::new(Offer { payload: link.payload().to_vec(), leases: link.peer_leases() }));
            }
            _ => return Err(Fault::Malformed(link.peer())),
        }
        link.release(len);
        Ok(state.frame_len)
    }

    /// Tells `partner` what this rank has read, on its `link` if that is held already.
    pub(super) fn send_receipt(
        &mut self,
        run: &Run,
        queue: &mut dyn Queue,
        partner: usize,
        link: Option<&mut PeerLink>,
    ) -> Result<(), Fault> {
        let Some(borrower) = &mut self.borrowers[partner] else { return Ok(()) };
        self.advanced |= borrower.send_receipt(queue, |receipt| match link {
            Some(link) => Ok(link.send_receipt(receipt)?),
            None => Ok(run.lock(partner)?.send_receipt(receipt)?),
        })?;
        self.device_busy |= borrower.is_reading();
        Ok(())
    }

    /// Hears what `partner` has read. A peer that owes nothing may have left, so its link is left alone.
    pub(super) fn take_receipts(&mut self, run: &Run, partner: usize, look_past: bool) -> Result<(), Fault> {
        let state = &mut self.partners[partner];
        while let Some(lender) = &mut state.lender
            && (state.awaits_answer || !lender.has_released_all())
            && let Some(receipt) = run.lock(partner)?.poll_receipt(look_past)?
        {
            if !lender.hear(receipt)? {
                state.lender = None;
            }
            (state.awaits_answer, self.advanced) = (false, true);
        }
        Ok(())
    }

    /// Sends and hears receipts, and tells whether none is outstanding.
    pub(super) fn settle_loans(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let mut is_settled = true;
        for partner in 0..run.program.partners.len() {
            self.send_receipt(run, queue, partner, None)?;
            // A frame that no step can take yet may stand before the receipt that its step waits for.
            self.take_receipts(run, partner, !self.advanced)?;
            is_settled &= self.borrowers[partner].as_ref().is_none_or(Borrower::is_settled)
                && self.partners[partner].lender.as_ref().is_none_or(Lender::has_released_all);
        }
        Ok(is_settled)
    }

    /// Ends the run's leases, after which its buffers can be given back.
    pub fn end_loans(&mut self) {
        self.partners.iter_mut().for_each(|state| state.lender = None);
        self.borrowers.clear();
    }
}

/// Fails unless all that the device has read so far is what the peers lent.
pub(super) fn check_leases(borrowers: &[Option<Borrower>]) -> Result<(), Fault> {
    borrowers.iter().flatten().try_for_each(Borrower::check_lease)
}
