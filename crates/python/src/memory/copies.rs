//! When a call's copies are filled, and written back.
//!
//! A queued collective must see the results of its group's earlier ones. So it fills its copies when it first
//! touches memory, which is in its turn. The call before it has then ended, but its thread may not yet have
//! written its copies back. Whichever comes first does that.

use std::{
    mem,
    sync::{Arc, Once, Weak},
};

use parking_lot::Mutex;

use super::{Staging, claims::GroupId};

/// What a call uses in place of arrays that are not plain.
#[derive(Default)]
pub struct Copies {
    pub own: Vec<Staging>,
    /// A queued collective's are here instead.
    pub queued: Option<Arc<QueuedCopies>>,
}

impl Copies {
    /// Fills them now, or in the call's turn if it is queued in a group.
    #[inline]
    pub fn fill(&mut self, queued_in: Option<&LastBegun>) {
        self.queued = queued_in.map(|last| {
            let copies = Mutex::new(mem::take(&mut self.own));
            Arc::new(QueuedCopies { copies, begun: Once::new(), last: last.clone() })
        });
        self.own.iter_mut().for_each(Staging::fill);
    }

    /// Called while the arrays are still alive. Nothing touches them after it.
    #[inline]
    pub fn end(&mut self, has_succeeded: bool) {
        if let Some(queued) = self.queued.take() {
            // Locked throughout, so that the next call waits for the result.
            let mut copies = queued.copies.lock();
            if has_succeeded && queued.begun.is_completed() {
                copies.iter_mut().for_each(Staging::write_back);
            }
            copies.clear();
        }
        while let Some(mut copy) = self.own.pop() {
            if has_succeeded {
                copy.write_back();
            }
        }
    }
}

/// The last of a group's queued collectives to have begun.
#[derive(Clone, Default)]
pub struct LastBegun(Arc<Mutex<Weak<QueuedCopies>>>);

impl LastBegun {
    #[inline]
    pub fn id(&self) -> GroupId {
        Arc::as_ptr(&self.0).addr()
    }
}

/// A queued call that has no copies has one of these too, as its arrays may be those that an earlier call copied.
pub struct QueuedCopies {
    copies: Mutex<Vec<Staging>>,
    begun: Once,
    last: LastBegun,
}

impl QueuedCopies {
    /// Called before each use of the call's memory.
    #[inline]
    pub fn begin(self: &Arc<Self>) {
        self.begun.call_once(|| {
            let earlier = mem::replace(&mut *self.last.0.lock(), Arc::downgrade(self));
            // Had it failed, this call would have had no turn.
            if let Some(earlier) = earlier.upgrade() {
                earlier.copies.lock().iter_mut().for_each(Staging::write_back);
            }
            self.copies.lock().iter_mut().for_each(Staging::fill);
        });
    }
}
