//! Lanes, rounds and sequence numbers: which step may move next.

use allfold_device::{Export, Queue, Route};
use allfold_transport::mux::{FrameInfo, LinkGuard, PeerLink};
use smallvec::SmallVec;

use super::{
    Program,
    lane::{Cursor, Lane},
    steps::Extent,
};
use crate::{
    frames::{self, Outbox},
    names::{self, Names, PeerLabel},
    outcome::{Counters, Fault, Progress},
    references::{Borrower, Imports, Lender, Offer},
    signature::{INEXACT, PROBE, Signature},
};

/// The links of one step, which are all that a thread holds while it runs that step.
pub(super) type Links<'a> = SmallVec<[LinkGuard<'a>; 8]>;

/// How a walk along a list of moves stopped.
pub(super) enum Walk {
    Ended,
    Waiting,
    /// The lanes have taken over.
    HandedOver,
}

/// One run of a program.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    /// What to do.
    pub program: &'a Program,
    /// What every rank's frames must say.
    pub signature: Signature,
    /// The call's label and type name, if it has either.
    pub names: Option<&'a Names<'a>>,
    /// The factor of scaling steps, or `None` for the one that the device has bound.
    pub factor: Option<f64>,
    /// What a completing reduction divides by.
    pub divisor: Option<f64>,
    /// Where each output buffer ends, in bytes, when several stand in for one. Otherwise empty.
    pub output_ends: &'a [usize],
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn lock(&self, partner: usize) -> Result<LinkGuard<'a>, Fault> {
        frames::lock(&self.program.partners[partner].endpoint)
    }

    /// The info of this rank's frames to `partner`.
    #[inline]
    pub(super) fn info(&self, partner: usize, marks: u8) -> FrameInfo {
        self.signature.info(self.program.partners[partner].pair_counts.map(|(sent, _)| sent), marks)
    }

    /// The marks and the length of this call's next frame from `partner`, if it has come.
    #[inline(always)]
    pub(super) fn peek(&self, link: &mut PeerLink, partner: usize) -> Result<Option<(u8, usize)>, Fault> {
        let pair_counts = self.program.partners[partner].pair_counts;
        let Some((info, len)) = link.poll()? else { return Ok(None) };
        let ours = self.signature.info(pair_counts.map(|(_, received)| received), 0);
        let Some(marks) = Signature::marks_if_equal(info, &ours) else {
            let theirs = *info;
            return self.judge(link, ours, theirs).map(|()| None);
        };
        Ok(Some((marks, len)))
    }

    /// Sends a frame with the call's names in place of data, and tells whether there was room.
    #[inline]
    pub(super) fn send_probe(&self, link: &mut PeerLink, info: FrameInfo) -> Result<bool, Fault> {
        let Some(names) = self.names else { return Ok(link.try_send(info, &[])?) };
        let mut payload = names.encode();
        payload.truncate(link.max_payload());
        Ok(link.try_send(info, &payload)?)
    }

    /// Drops the probe of `len` bytes that has come, after a look at its names.
    #[inline]
    pub(super) fn take_probe(&self, link: &mut PeerLink, len: usize) {
        if let Some(names) = self.names.filter(|_| len > 0) {
            names.compare_types(link.peer(), link.payload());
        }
        link.release(len);
    }

    /// Fails if a peer's frame with another signature than `ours` is of the same call.
    ///
    /// With another number, the peer took another way through some call. A rank's ring check finds
    /// where, and says so. It does for another label too, whose text only a probe carries.
    #[cold]
    fn judge(&self, link: &PeerLink, ours: FrameInfo, theirs: FrameInfo) -> Result<(), Fault> {
        let [ours, theirs]: [Signature; 2] = bytemuck::cast([ours, theirs]);
        let their_label = if theirs.number != ours.number {
            return Ok(());
        } else if theirs.flags & Signature::LABELLED == 0 {
            PeerLabel::default()
        } else if theirs.marks & PROBE != 0 {
            names::decode(link.payload()).0
        } else if let Some(names) = self.names.filter(|_| theirs.digest == ours.digest) {
            names.into()
        } else {
            return Ok(());
        };
        Err(Fault::Mismatch {
            peer: link.peer(),
            ours,
            theirs: Signature { marks: 0, ..theirs },
            their_label,
        })
    }
}

/// The state of a run. It keeps its memory from one run to the next.
#[derive(Default)]
pub(crate) struct Executor {
    pub(super) lanes: Vec<Lane>,
    /// For each lane, its round's sends and then its writes.
    pub(super) cursors: Vec<Cursor>,
    pub(super) partners: Vec<PartnerState>,
    /// By partner, while a run that may lend lasts.
    pub(super) borrowers: Vec<Option<Borrower>>,
    pub(super) export: Option<Export>,
    pub(super) imports: Imports,
    pub(super) counters: Counters,
    /// The partner that is still owed a probe.
    pub(super) probe: Option<usize>,
    /// The last type name that the successor was told.
    element_name: &'static str,
    /// The ring predecessor, until its signature has been seen.
    pub(super) unchecked: Option<usize>,
    /// Whether the device's memory is reached through staging buffers.
    pub(super) staged: bool,
    /// [`INEXACT`] once this rank has such a device or has heard of one.
    pub(super) marks: u8,
    pub(super) advanced: bool,
    pub(super) device_busy: bool,
    /// Whether the run is still on its list of moves, and how far along.
    walking: bool,
    pub(super) moves_made: usize,
    running_lanes: usize,
    /// How many more times a short run may look again for a frame, before it reports that it waits.
    spins: u32,
}

#[derive(Default)]
pub(super) struct PartnerState {
    pub next_send: usize,
    pub next_receive: usize,
    /// The length of the checked frame at the head of the link.
    pub frame_len: Option<usize>,
    /// The bytes of that frame that have been used.
    pub frame_used: usize,
    /// Whether that frame was a reference, which has left the link.
    pub is_reference: bool,
    pub outbox: Outbox,
    pub lender: Option<Lender>,
    /// Whether messages to it wait for this rank's offer to be made and answered.
    pub awaits_answer: bool,
    /// Whether its first frame, which may be an offer, has yet to come.
    pub may_offer: bool,
    /// That offer, until it is opened.
    pub offer: Option<Box<Offer>>,
}

impl Executor {
    pub fn new(imports: Imports) -> Self {
        Self { imports, ..Self::default() }
    }

    /// Forgets the last run and prepares for `run` on `queue`.
    ///
    /// A short run looks for frames that have not come up to `spins` more times in all, which is much
    /// quicker than being polled again.
    #[inline]
    pub fn start(&mut self, run: &Run, queue: &mut dyn Queue, spins: u32) {
        let program = run.program;
        if self.partners.len() < program.partners.len() {
            self.partners.resize_with(program.partners.len(), PartnerState::default);
        }
        for partner in &mut self.partners[..program.partners.len()] {
            (partner.next_send, partner.next_receive, partner.frame_len, partner.frame_used) =
                (0, 0, None, 0);
        }
        self.counters = Counters::default();
        (self.probe, self.unchecked) = (program.probe, program.predecessor);
        if let Some(names) = run.names {
            // If types come to differ, some rank whose type has changed has a successor with another.
            let told = std::mem::replace(&mut self.element_name, names.element);
            if !names.label.is_empty() || told != names.element {
                self.probe = program.successor;
            }
        }
        self.staged = queue.is_staged();
        self.marks = if queue.is_exact() { 0 } else { INEXACT };
        (self.walking, self.moves_made, self.spins) = (true, 0, spins);
        if program.moves.is_none() || self.staged || !run.output_ends.is_empty() {
            self.start_lanes(program, 0);
            self.counters.route = if self.staged { Route::Staged } else { Route::Link };
            if program.may_lend {
                self.start_lending(run, queue);
            }
        }
    }

    /// Puts each lane at `round` of its first segment.
    pub(super) fn start_lanes(&mut self, program: &Program, round: usize) {
        (self.walking, self.spins) = (false, 0);
        self.cursors.resize(program.lanes * program.widest_round, Cursor::default());
        self.running_lanes = if program.rounds.is_empty() { 0 } else { program.lanes };
        self.lanes.clear();
        for index in 0..self.running_lanes {
            self.lanes.push(Lane { index, segment: index, round, ..Lane::default() });
            self.enter_round(program, index);
        }
    }

    /// Does what can be done without waiting, up to about a segment in each lane.
    pub fn poll(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<Progress, Fault> {
        (self.advanced, self.device_busy) = (false, false);
        if let Some(partner) = self.probe {
            if run.send_probe(&mut *run.lock(partner)?, self.info(run, partner, PROBE))? {
                (self.probe, self.advanced) = (None, true);
            } else if self.walking {
                self.start_lanes(run.program, 0);
            }
        }
        let walk = match &run.program.moves {
            Some(moves) if self.walking => self.walk(run, moves, queue)?,
            _ => Walk::HandedOver,
        };
        let ended = match walk {
            Walk::Ended => true,
            Walk::Waiting => false,
            Walk::HandedOver => self.poll_lanes(run, queue)?,
        };
        if let Some(partner) = self.unchecked {
            self.check_predecessor(run, partner)?;
        }
        Ok(if ended && self.probe.is_none() && self.unchecked.is_none() {
            if run.program.may_lend {
                self.end_loans();
            }
            Progress::Finished
        } else {
            Progress::unfinished(self.advanced, self.device_busy)
        })
    }

    #[inline(never)]
    fn check_predecessor(&mut self, run: &Run, partner: usize) -> Result<(), Fault> {
        let link = &mut *run.lock(partner)?;
        while self.next_frame(run, link, partner)?.is_none() && self.unchecked.is_some() && self.spin() {}
        Ok(())
    }

    /// Uses up a spin, if one is left.
    #[inline]
    pub(super) fn spin(&mut self) -> bool {
        let Some(left) = self.spins.checked_sub(1) else { return false };
        self.spins = left;
        std::hint::spin_loop();
        true
    }

    /// Advances every lane, and tells whether all have ended and the device is done.
    #[inline(never)]
    fn poll_lanes(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let may_lend = run.program.may_lend;
        if may_lend {
            self.exchange_offers(run, queue)?;
        }
        // Sends go first, so that peers have work while this rank reduces.
        for lane in 0..self.lanes.len() {
            self.send_all(run, queue, lane)?;
        }
        for lane in 0..self.lanes.len() {
            self.advance_lane(run, queue, lane)?;
        }
        let delivered = !self.staged || self.deliver_outboxes(run, queue)?;
        let is_settled = !may_lend || self.settle_loans(run, queue)?;
        self.device_busy |= self.staged && !queue.is_finished()?;
        Ok(self.running_lanes == 0 && delivered && is_settled && !self.device_busy)
    }

    /// What the run has done.
    #[inline]
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Whether a rank whose data reached this one has a device that rounds in its own way.
    #[inline]
    pub fn met_inexact_device(&self) -> bool {
        self.marks & INEXACT != 0
    }

    /// Moves `lane` through as many rounds as it can, up to the start of its next segment.
    #[inline]
    fn advance_lane(&mut self, run: &Run, queue: &mut dyn Queue, lane: usize) -> Result<(), Fault> {
        let program = run.program;
        while self.lanes[lane].segment < program.segments {
            self.write_all(run, queue, lane)?;
            let state = &mut self.lanes[lane];
            if state.open_sends + state.open_writes > 0 {
                break;
            }
            self.advanced = true;
            self.counters.steps += u64::from(state.segment == 0 && program.rounds[state.round].communicates);
            state.round += 1;
            let segment_ended = state.round == program.rounds.len();
            if segment_ended {
                (state.segment, state.round) = (state.segment + program.lanes, 0);
                if state.segment >= program.segments {
                    self.running_lanes -= 1;
                    break;
                }
            }
            self.enter_round(program, lane);
            self.send_all(run, queue, lane)?;
            if segment_ended {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn enter_round(&mut self, program: &Program, lane: usize) {
        let state = &mut self.lanes[lane];
        let round = &program.rounds[state.round];
        (state.element_bytes, state.segment_bytes) =
            (round.element_bytes, program.segment * round.element_bytes);
        let cursors = &mut self.cursors[lane * program.widest_round..];
        let (sends, writes) = cursors.split_at_mut(round.sends.len());
        let start = |extents: &[Extent]| {
            let bytes_left = extents.iter().map(|extent| state.bytes_of(extent)).sum();
            Cursor { bytes_left, ..Cursor::default() }
        };
        for (cursor, send) in sends.iter_mut().zip(&round.sends) {
            *cursor = start(&send.from);
        }
        for (cursor, write) in writes.iter_mut().zip(&round.writes) {
            *cursor = start(&write.to);
        }
        (state.open_sends, state.open_writes) = (round.sends.len(), round.writes.len());
        if let Some(send) = state.forwarded.take() {
            sends[send].done = true;
            state.open_sends -= 1;
        }
    }

    /// [`Run::info`] with this rank's marks.
    #[inline]
    pub(super) fn info(&self, run: &Run, partner: usize, kind: u8) -> FrameInfo {
        run.info(partner, kind | self.marks)
    }
}
