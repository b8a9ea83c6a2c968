//! The receiving end of references.

use std::{collections::VecDeque, num::NonZeroU32, time::Instant};

use allfold_device::{Import, Operand, Queue, Route, Span};
use allfold_transport::{Cost, Leases};

use super::{ACCEPTED, Imports, REFUSED, Reference, Traffic, sharing};
use crate::outcome::Fault;

/// An offer that has come, with the leases of its link.
pub(crate) struct Offer {
    pub payload: Vec<u8>,
    pub leases: Option<Leases>,
}

/// What one call borrows from one peer.
pub(crate) struct Borrower {
    peer: usize,
    /// `None` if the offer is refused.
    loan: Option<Loan>,
    /// For an offer of host memory, accepted or not.
    timing: Option<Timing>,
    /// Where the reference that is being read starts.
    offset: u64,
    /// How many references have come, and how many of them the device has read.
    taken: u32,
    read: u32,
    /// For each that it is still reading, the mark after which it has.
    reading: VecDeque<u64>,
    /// The last receipt that was sent, or zero.
    told: u32,
}

struct Loan {
    memory: Import,
    leases: Leases,
    lease: u64,
}

struct Timing {
    imports: Imports,
    traffic: Traffic,
    /// Whether it takes single copies, or streams what it copies from a mapping.
    takes_other: bool,
    /// That of the quickest copy.
    cost: Cost,
}

impl Borrower {
    /// Tries to open what `peer` offers, for messages of up to `bytes`. No link should be held, since that
    /// can take milliseconds.
    pub fn new(peer: usize, bytes: usize, offer: Offer, queue: &mut dyn Queue, imports: &Imports) -> Self {
        let mut timing = None;
        let open = || {
            let ((lease, handle), leases) = (offer.payload.split_first_chunk()?, offer.leases?);
            let memory = queue.sharing()?.import(handle)?;
            let mut choose = |route| {
                let traffic = Traffic { peer, route, log_bytes: bytes.max(1).ilog2() };
                let takes_other = imports.with_chooser(traffic, |chooser| chooser.takes_other());
                timing = Some(Timing { imports: imports.clone(), traffic, takes_other, cost: Cost::UNKNOWN });
                takes_other
            };
            match &memory {
                Import::Mapping(mapping) => {
                    imports.keep(mapping.clone());
                    choose(Route::Shared);
                }
                Import::Pool(_, pool) => imports.keep(pool.clone()),
                Import::Process(process) => {
                    (choose(Route::SingleCopy) && process.is_readable()).then_some(())?
                }
            }
            Some(Loan { memory, leases, lease: u64::from_le_bytes(*lease) })
        };
        let loan = { open }();
        Self { peer, loan, timing, offset: 0, taken: 0, read: 0, reading: VecDeque::new(), told: 0 }
    }

    pub fn route(&self) -> Route {
        match self.loan.as_ref().map(|loan| &loan.memory) {
            None => Route::Link,
            Some(Import::Process(_)) => Route::SingleCopy,
            Some(Import::Mapping(_)) => Route::Shared,
            Some(Import::Pool(..)) => Route::DeviceToDevice,
        }
    }

    /// Starts on the reference in `payload`, and gives its length.
    pub fn take(&mut self, payload: &[u8]) -> Result<usize, Fault> {
        let malformed = || Fault::Malformed(self.peer);
        let [offset, len]: Reference = bytemuck::try_pod_read_unaligned(payload).map_err(|_| malformed())?;
        let (end, len) = offset.checked_add(len).zip(usize::try_from(len).ok()).ok_or_else(malformed)?;
        let is_within = self.loan.as_ref().is_some_and(|loan| match &loan.memory {
            Import::Process(_) => true,
            Import::Mapping(mapping) => mapping.get(offset, len).is_some(),
            Import::Pool(pool, _) => end <= pool.len as u64,
        });
        if !is_within || len == 0 {
            return Err(malformed());
        }
        (self.offset, self.taken) = (offset, self.taken + 1);
        Ok(len)
    }

    /// The reference's `len` bytes after the first `skip`.
    ///
    /// A process's memory is no operand: a device imports one only in a call that just copies.
    pub fn operand(&self, skip: usize, len: usize) -> Operand<'_> {
        let offset = self.offset + skip as u64;
        match self.loan.as_ref().map(|loan| &loan.memory) {
            Some(Import::Mapping(mapping)) => {
                Operand::Remote(mapping.get(offset, len).expect("it was checked"))
            }
            Some(&Import::Pool(pool, _)) => Operand::Local(Span { offset: offset as usize, len, ..pool }),
            _ => unreachable!("the reference has no address here"),
        }
    }

    /// Fills `to` with the bytes after the first `skip`: of the peer's `frame` if it carries them, or else of
    /// the reference.
    pub fn copy(
        &mut self,
        queue: &mut dyn Queue,
        to: Span,
        frame: Option<&[u8]>,
        skip: usize,
    ) -> Result<(), Fault> {
        let start = self.timing.as_ref().map(|_| Instant::now());
        match frame {
            Some(frame) => queue.copy(to, Operand::Remote(&frame[skip..][..to.len]))?,
            None => self.copy_reference(queue, to, skip)?,
        }
        if let Some((timing, start)) = self.timing.as_mut().zip(start) {
            timing.cost = timing.cost.min(Cost::new(to.len, start.elapsed()));
        }
        Ok(())
    }

    fn copy_reference(&self, queue: &mut dyn Queue, to: Span, skip: usize) -> Result<(), Fault> {
        let Some(Loan { memory: Import::Process(process), .. }) = &self.loan else {
            let (from, streams) =
                (self.operand(skip, to.len), self.timing.as_ref().is_some_and(|timing| timing.takes_other));
            return Ok(if streams { sharing(queue)?.stream(to, from) } else { queue.copy(to, from) }?);
        };
        let outcome = sharing(queue)?.read(to, process, self.offset + skip as u64);
        // Memory that is no longer lent may have been freed.
        self.check_lease()?;
        if outcome? { Ok(()) } else { Err(Fault::Withdrawn) }
    }

    /// Notes that all the work on the reference has been enqueued.
    pub fn finish(&mut self, queue: &mut dyn Queue) -> Result<(), Fault> {
        self.reading.push_back(sharing(queue)?.mark()?);
        Ok(())
    }

    /// Fails unless all that the device has read so far is what the peer lent.
    pub fn check_lease(&self) -> Result<(), Fault> {
        match &self.loan {
            // After the last receipt the lease may end, and all was checked before that.
            Some(loan) if self.told < ACCEPTED + self.taken && !loan.leases.holds(loan.lease) => {
                Err(Fault::Withdrawn)
            }
            _ => Ok(()),
        }
    }

    /// Has `send` send a receipt if one is due, which tells whether that found room. Tells whether one went.
    pub fn send_receipt(
        &mut self,
        queue: &mut dyn Queue,
        send: impl FnOnce(NonZeroU32) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        while let Some(&mark) = self.reading.front()
            && sharing(queue)?.has_passed(mark)?
        {
            self.reading.pop_front();
            self.read += 1;
        }
        let receipt = if self.loan.is_some() { ACCEPTED + self.read } else { REFUSED };
        let Some(receipt) = NonZeroU32::new(receipt).filter(|receipt| receipt.get() > self.told) else {
            return Ok(false);
        };
        self.check_lease()?;
        let is_sent = send(receipt)?;
        if is_sent {
            self.told = receipt.get();
        }
        Ok(is_sent)
    }

    /// Whether the device has yet to read a reference.
    pub fn is_reading(&self) -> bool {
        !self.reading.is_empty()
    }

    /// Whether the peer has had all its receipts.
    pub fn is_settled(&self) -> bool {
        self.told == if self.loan.is_some() { ACCEPTED + self.taken } else { REFUSED }
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        if let Some(Timing { imports, traffic, takes_other, cost }) = &self.timing {
            imports.with_chooser(*traffic, |chooser| chooser.record(*takes_other, *cost));
        }
    }
}
