//! Proves all ranks' plans for one call right, by running them on symbols.
//!
//! Links have no buffer in this run: a message moves only while both of its steps are active, after
//! all earlier ones on its link, and a reduction takes all of its peers' messages at once. Plans that
//! finish so also finish on links of any capacity.
//!
//! What a call must deliver is worked out from the [`Call`] alone, so a wrong layout is found too.

mod contract;
mod form;
mod links;
mod memory;
mod symbols;
mod timeline;

use crate::{Call, Collective, Plan, Scaling, Step};
use memory::Memory;
use symbols::Symbols;

/// What is wrong with a set of plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// A step or a layout breaks the rules of its type, as by naming its own rank as a peer.
    Malformed,
    /// A write overlaps another access in its round.
    Race,
    /// A write goes to the input, or to a part of the output that is no result.
    ForbiddenWrite,
    /// A link has more sends than receives, or fewer.
    Unmatched,
    /// Chunks that should correspond differ in number or length.
    LengthMismatch,
    /// Ranks wait for each other.
    Deadlock,
    /// A step reads a chunk that holds nothing yet.
    UnwrittenRead,
    /// Elements meet, or end up, where others belong.
    Misplaced,
    /// A reduction counts a rank's share twice.
    DoubledShare,
    /// A result is missing, or lacks a rank's share.
    LostShare,
    /// A reduction's `completes` is not what its result shows.
    WrongCompletes,
    /// A share is scaled twice, too late, against the call, or not at all.
    WrongScaling,
    /// A rank can leave a barrier before another has entered it.
    EarlyExit,
}

/// The first thing found wrong. Its message says where.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    kind: FaultKind,
    message: String,
}

impl Fault {
    /// What is wrong.
    pub fn kind(&self) -> FaultKind {
        self.kind
    }

    fn on(self, rank: usize) -> Self {
        Self { message: format!("rank {rank}: {}", self.message), ..self }
    }

    fn at(self, site: Site) -> Self {
        let Site { rank, round, step } = site;
        Self { message: format!("rank {rank}, round {round}, step {step}: {}", self.message), ..self }
    }
}

/// Returns a [`Fault`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err($crate::checker::fault!($kind, $($message)*));
        }
    };
}

macro_rules! fault {
    ($kind:ident, $($message:tt)*) => {
        $crate::checker::Fault { kind: $crate::checker::FaultKind::$kind, message: format!($($message)*) }
    };
}

use {ensure, fault};

/// One step of one rank.
#[derive(Clone, Copy, Debug)]
struct Site {
    rank: usize,
    round: usize,
    step: usize,
}

impl Site {
    fn in_plans(self, plans: &[Plan]) -> &Step {
        &plans[self.rank].schedule.rounds[self.round][self.step]
    }
}

/// One message of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// When it moves, from 1, if each message takes one unit of time and local steps take none.
    pub round: usize,
    /// The sender's position.
    pub from: usize,
    /// The receiver's position.
    pub to: usize,
    /// The sender's blocks.
    pub blocks: Vec<usize>,
    /// Their elements in all.
    pub elements: usize,
    /// Whether the receiver reduces it, and does not only store it.
    pub reduced: bool,
}

/// What sound plans turned out to do. Empty blocks have no part in the claims about reductions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Whether all ranks' copies of a result come from the same reductions, in the same order.
    pub same_order: bool,
    /// Whether each result is made by one step whose operands are the shares in rank order.
    pub rank_order_fold: bool,
    /// Whether more than one rank computes the same result.
    pub redundant: bool,
    /// Every message, by round.
    pub messages: Vec<Message>,
}

impl Report {
    /// The rounds of messages from the first rank's start to the last one's end.
    pub fn rounds(&self) -> usize {
        self.messages.last().map_or(0, |message| message.round)
    }
}

/// Checks that `plans` carry out `calls`. Both have one entry a member, by position.
///
/// # Errors
///
/// The first fault found.
///
/// # Panics
///
/// If there are not as many calls as plans, or none, or if a call's counts do not fit their number.
pub fn check(calls: &[Call], plans: &[Plan]) -> Result<Report, Fault> {
    assert!(!calls.is_empty() && calls.len() == plans.len(), "each member needs a call and a plan");
    let contracts = contract::of_all(calls);
    for (rank, (plan, contract)) in plans.iter().zip(&contracts).enumerate() {
        form::check(rank, plans.len(), plan, contract)?;
    }
    let scaled = check_scaling(&calls[0], plans)?;
    let timeline = timeline::run(plans, &links::match_messages(plans)?)?;
    if calls[0].collective == Collective::Barrier {
        timeline::check_barrier(plans, &timeline)?;
    }

    let mut symbols = Symbols::new(plans.len());
    let mut memory = Memory::new(plans, &contracts);
    for event in &timeline {
        memory.apply(event, &mut symbols).map_err(|fault| fault.at(event.site))?;
    }
    let mut results = Vec::new();
    for rank in 0..plans.len() {
        results.extend(memory.results(rank, scaled, &symbols).map_err(|fault| fault.on(rank))?);
    }
    let reduces = calls[0].collective.reduces();
    Ok(Report {
        same_order: !reduces || symbols.agree(&results),
        rank_order_fold: !reduces || results.iter().all(|&result| symbols.is_rank_order_fold(result)),
        redundant: symbols.any_result_repeated(),
        messages: timeline::messages(plans, &timeline),
    })
}

/// Tells whether the results must be scaled, having checked that each rank's plan says the same.
fn check_scaling(call: &Call, plans: &[Plan]) -> Result<bool, Fault> {
    fn steps(plan: &Plan) -> impl Iterator<Item = &Step> {
        plan.schedule.rounds.iter().flatten()
    }
    let partial =
        plans.iter().flat_map(steps).any(|step| matches!(step, Step::Reduce { completes: false, .. }));
    let due = match call.scaling {
        Scaling::Never => false,
        Scaling::Always => call.collective.reduces(),
        Scaling::IfPartial => partial && !call.collective.is_scan(),
    };
    for (rank, plan) in plans.iter().enumerate() {
        let scales: Vec<_> = steps(plan).map(|step| matches!(step, Step::Scale { .. })).collect();
        let count = scales.iter().filter(|&&scale| scale).count();
        ensure!(
            count == usize::from(due),
            WrongScaling,
            "rank {rank} has {count} scaling steps, not {}",
            u8::from(due)
        );
        ensure!(!due || scales[0], WrongScaling, "rank {rank} does not scale before all else");
    }
    Ok(due)
}
