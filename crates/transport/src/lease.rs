//! How a rank that reads a peer's memory knows that the peer still means it to.
//!
//! A call that fails gives its buffers back at once, though a slow peer may yet read them. So the
//! owner holds a *lease*, which is a word that both can see, and the reader looks at it after each read.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering, fence},
};

/// How many calls and messages can lend over one direction of a link at once.
const SLOTS: u64 = 16;

/// Each counts up, and is odd while a lease has it.
pub(crate) type Words = [AtomicU64; SLOTS as usize];

/// Memory that both ends of a link can see.
pub(crate) trait Table: Send + Sync {
    fn words(&self) -> &Words;
}

impl Table for Words {
    fn words(&self) -> &Words {
        self
    }
}

/// The leases of one direction of a link.
#[derive(Clone)]
pub struct Leases(pub(crate) Arc<dyn Table>);

impl Leases {
    /// A new lease, unless all are taken.
    pub fn take(&self) -> Option<Lease> {
        self.0.words().iter().zip(0..).find_map(|(word, slot)| {
            let count = word.fetch_or(1, Ordering::Relaxed);
            count.is_multiple_of(2).then(|| Lease { leases: self.clone(), id: Self::id(count + 1, slot) })
        })
    }

    /// Whether lease `id` has lasted through all that this thread has read so far.
    pub fn holds(&self, id: u64) -> bool {
        // Pairs with the fence in `drop`: whoever has read a later write sees the lease's end.
        fence(Ordering::Acquire);
        Self::id(self.word(id).load(Ordering::Relaxed), id % SLOTS) == id
    }

    fn id(count: u64, slot: u64) -> u64 {
        count.wrapping_mul(SLOTS) + slot
    }

    fn word(&self, id: u64) -> &AtomicU64 {
        &self.0.words()[(id % SLOTS) as usize]
    }
}

/// The promise that lent memory stays as it is, until this is dropped.
pub struct Lease {
    leases: Leases,
    id: u64,
}

impl Lease {
    /// What the reader gives to [`Leases::holds`].
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.word(self.id).fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_holds_until_it_is_dropped_and_never_again() {
        let leases = Leases(Arc::new(Words::default()));
        let mut all: Vec<Lease> = std::iter::from_fn(|| leases.take()).collect();
        assert_eq!(all.len(), 16);
        let ended = all.remove(5).id();
        all.extend(leases.take());
        assert!(all.len() == 16 && all.iter().all(|lease| leases.holds(lease.id())));
        assert!(!leases.holds(ended));
    }
}
