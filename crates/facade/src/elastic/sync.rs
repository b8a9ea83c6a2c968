//! How the members of a new group come to the state of whoever got furthest.

use allfold_runtime::digest;

use super::state::{self, Description, State, Task, Transfer, Visitor};
use crate::{Communicator, Error, ErrorKind, Host, Result};

/// What a rank's state is worth, the least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    /// It is a newcomer's own, or half overwritten.
    Nothing,
    /// It is what a first member began with.
    Initial,
    /// It is the job's, after this many steps.
    Steps(u64),
}

/// What the members tell each other.
#[derive(Clone, Copy)]
pub(super) struct Status {
    progress: Progress,
    /// A hash of the names, types and lengths of its state.
    description: u64,
}

/// Every member's status, by rank.
pub(super) fn gather(
    world: &Communicator,
    progress: Progress,
    description: &Description,
) -> Result<Vec<Status>> {
    let code = match progress {
        Progress::Nothing => 0,
        Progress::Initial => 1,
        Progress::Steps(done) => done + 2,
    };
    let own = [code, digest(0, encode(description).into_iter().map(u64::from))];
    let mut all = vec![0; 2 * world.world_size()];
    world.on(&Host).label("progress").all_gather_into(&own, &mut all)?;
    let progress = |code| match code {
        0 => Progress::Nothing,
        1 => Progress::Initial,
        code => Progress::Steps(code - 2),
    };
    Ok(all.chunks(2).map(|it| Status { progress: progress(it[0]), description: it[1] }).collect())
}

/// Brings some or all of the `members` that are behind up to date, and tells whether none were.
pub(super) fn advance(
    world: &Communicator,
    members: &[Status],
    description: &Description,
    progress: &mut Progress,
    state: &mut dyn State,
) -> Result<bool> {
    let (rank, ranks) = (world.rank(), 0..members.len());
    // Of several that got furthest, this gives the lowest.
    let furthest = |ranks: &[usize]| ranks.iter().rev().copied().max_by_key(|&rank| members[rank].progress);
    let first = furthest(&Vec::from_iter(ranks.clone())).expect("a group has a member");
    let best = members[first].progress;
    if best == Progress::Nothing {
        return Err(Error::new(ErrorKind::Setup, "every rank that had the job's state is lost"));
    } else if members.iter().any(|member| member.description != members[first].description) {
        return compare(world, first, description).map(|()| false);
    } else if best == Progress::Initial {
        *progress = if rank == first { Progress::Steps(0) } else { *progress };
        return Ok(false);
    }
    let (senders, mut receivers): (Vec<_>, Vec<_>) = ranks.partition(|&rank| members[rank].progress == best);
    // A lone sender may die half way, so one older state stays whole until another rank has the new one.
    let spare = furthest(&receivers).filter(|&spare| members[spare].progress > Progress::Nothing);
    if senders.len() == 1 && receivers.len() > 1 {
        receivers.retain(|&rank| Some(rank) != spare);
    }
    let transfer = Transfer { world, senders: &senders, receivers: &receivers, turn: 0 };
    if receivers.contains(&rank) {
        *progress = Progress::Nothing;
        state.visit(&mut Visitor(Task::Receive(transfer)))?;
        *progress = best;
    } else if senders.contains(&rank) && !receivers.is_empty() {
        state.visit(&mut Visitor(Task::Send(transfer)))?;
    }
    Ok(receivers.is_empty())
}

/// Fails on the ranks whose state is not like that of `root`. The others find them gone at their next call.
fn compare(world: &Communicator, root: usize, own: &Description) -> Result<()> {
    let bytes = if world.rank() == root { encode(own) } else { Vec::new() };
    let job = world.on(&Host).label("state").all_gather_v_new(&bytes[..])?.buffer;
    let job: Description = postcard::from_bytes(&job).unwrap_or_default();
    if *own == job {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Mismatch,
        format!("this rank's state is not like the job's: {}", state::difference(own, &job)),
    ))
}

fn encode(description: &Description) -> Vec<u8> {
    postcard::to_stdvec(description).expect("text always has an encoding")
}
