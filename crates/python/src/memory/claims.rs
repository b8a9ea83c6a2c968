//! The host memory that calls in flight use, so that no two hold references to it while one writes.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    mem,
};

use parking_lot::Mutex;

use super::{Footprint, Region};

/// One array of a call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    pub footprint: Footprint,
    pub is_written: bool,
}

/// Names a group. Its collectives run one at a time, so they may share arrays if each binds them late.
pub type GroupId = usize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    /// The bits in the length, which bound how far before an address an overlapping claim can start.
    class: u32,
    access: Access,
    /// Set if it is a collective that binds its arrays only in its turn.
    queued_in: Option<GroupId>,
}

impl Claim {
    #[inline]
    fn new(access: Access, queued_in: Option<GroupId>) -> Self {
        Self { class: usize::BITS - access.footprint.region.bytes.leading_zeros(), access, queued_in }
    }

    /// Sorts before every claim of `class` that starts at `address` or later.
    fn first(class: u32, address: usize) -> Self {
        Self {
            class,
            access: Access { footprint: Region { address, bytes: 0 }.into(), is_written: false },
            queued_in: None,
        }
    }
}

/// The claims of this process. A forked child starts anew, since a progress thread may hold the lock.
#[derive(Default)]
pub struct ClaimTable(Mutex<State>);

#[derive(Default)]
struct State {
    /// With the number of their call. There is one such call a thread, so a list is fastest.
    blocking: Vec<(u64, Claim)>,
    calls: u64,
    /// With how many calls make each.
    non_blocking: BTreeMap<Claim, usize>,
}

/// Held only with the interpreter lock.
static CURRENT: Mutex<Option<&'static ClaimTable>> = Mutex::new(None);

/// What a call uses, until this is dropped.
pub struct Claims {
    table: &'static ClaimTable,
    held: Held,
    /// Whether the call must not bind its arrays before its turn.
    pub is_queued: bool,
}

enum Held {
    Blocking(u64),
    NonBlocking(Vec<Claim>),
}

impl ClaimTable {
    pub fn current() -> &'static Self {
        CURRENT.lock().get_or_insert_with(|| Box::leak(Box::default()))
    }

    pub fn reset_after_fork() {
        *CURRENT.lock() = None;
    }

    /// Claims a call's arrays, or gives the index of one that another call is using.
    ///
    /// `group` is set for a collective. A non-blocking one always binds its arrays late.
    #[inline]
    pub fn claim(
        &'static self,
        accesses: impl Iterator<Item = Access> + Clone,
        group: Option<GroupId>,
        blocks: bool,
    ) -> Result<Claims, usize> {
        let state = &mut *self.0.lock();
        let mut is_queued = !blocks;
        if !state.blocking.is_empty() || !state.non_blocking.is_empty() {
            for (index, access) in accesses.clone().enumerate() {
                is_queued |= state.must_queue(access, group).ok_or(index)?;
            }
        }
        let claims = accesses.map(|access| Claim::new(access, group.filter(|_| is_queued)));
        let held = if blocks {
            state.calls += 1;
            for claim in claims {
                state.blocking.push((state.calls, claim));
            }
            Held::Blocking(state.calls)
        } else {
            Held::NonBlocking(
                claims.inspect(|&claim| *state.non_blocking.entry(claim).or_default() += 1).collect(),
            )
        };
        Ok(Claims { table: self, held, is_queued })
    }
}

impl State {
    /// Whether `access` conflicts with collectives queued in `group`; `None` if it does with other calls.
    fn must_queue(&self, access: Access, group: Option<GroupId>) -> Option<bool> {
        let conflicts = |other: &&Claim| {
            (access.is_written || other.access.is_written)
                && access.footprint.may_overlap(other.access.footprint)
        };
        let others = self.blocking.iter().map(|(_, claim)| claim).chain(self.near(access.footprint.region));
        others
            .filter(conflicts)
            .try_fold(false, |_, other| (group.is_some() && other.queued_in == group).then_some(true))
    }

    /// The non-blocking claims that start near enough to overlap `region`.
    fn near(&self, region: Region) -> impl Iterator<Item = &Claim> {
        let class_from =
            |least| self.non_blocking.range(Claim::first(least, 0)..).next().map(|(claim, _)| claim.class);
        std::iter::successors(class_from(1), move |class| class_from(class + 1)).flat_map(move |class| {
            let start = region.address.saturating_sub(usize::MAX >> (usize::BITS - class));
            self.non_blocking
                .range(Claim::first(class, start)..Claim::first(class, region.end()))
                .map(|(claim, _)| claim)
        })
    }
}

impl Drop for Claims {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.table.0.lock();
        match &mut self.held {
            Held::Blocking(call) => state.blocking.retain(|(other, _)| other != call),
            Held::NonBlocking(claims) => {
                for claim in mem::take(claims) {
                    let Entry::Occupied(mut count) = state.non_blocking.entry(claim) else { continue };
                    *count.get_mut() -= 1;
                    if *count.get() == 0 {
                        count.remove();
                    }
                }
            }
        }
    }
}
