//! Many streams over one link to each peer, with a lock for each link.
//!
//! A frame that is wanted is read where the link put it. One that stands in the way of another
//! stream is set aside, so that one group's unread messages never block another's. Credit bounds
//! what can be set aside: a stream has at most the link's window on the way to a peer.

mod link;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use link::ClosedStreams;
pub use link::{FrameInfo, Inbox, PeerLink};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{Result, Transport};

/// The longest wait for a link. Another call may hold it in a user's kernel, which must not keep
/// this one from its deadline. It also undoes two calls that lock links in opposite orders.
const LOCK_TIMEOUT: Duration = Duration::from_millis(1);

/// A link that one thread holds, for one stream.
pub type LinkGuard<'a> = MappedMutexGuard<'a, PeerLink>;

/// All of one rank's links. Peers are ranks of the world, this one too. An unused peer costs nothing.
pub struct Mux {
    transport: Arc<dyn Transport>,
    slots: Mutex<BTreeMap<usize, Arc<Slot>>>,
    closed: Arc<ClosedStreams>,
}

/// The place of the link to one peer, which is opened when it is first locked.
struct Slot {
    peer: usize,
    link: Mutex<Option<PeerLink>>,
    /// Whether a stream was closed while the link was locked.
    has_missed_close: AtomicBool,
    transport: Arc<dyn Transport>,
    closed: Arc<ClosedStreams>,
}

impl Mux {
    /// Shares out the links of `transport`.
    pub fn new(transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self { transport, slots: Mutex::default(), closed: Arc::default() })
    }

    /// The stream that all ranks know as `id`. Frames that came early are waiting in it.
    pub fn stream(self: &Arc<Self>, id: u64) -> Stream {
        Stream { mux: self.clone(), id }
    }

    /// Lets the links to all but the sorted `peers` close, once no stream uses them.
    pub fn retain(&self, peers: &[usize]) {
        self.slots.lock().retain(|peer, _| peers.binary_search(peer).is_ok());
    }
}

/// An ordered stream of frames to and from every peer.
///
/// Dropping it forgets its unread frames, those still on their way too.
pub struct Stream {
    mux: Arc<Mux>,
    id: u64,
}

impl Stream {
    /// This stream to and from `peer`. It opens no link yet.
    pub fn to(&self, peer: usize) -> Endpoint {
        let Mux { transport, slots, closed } = &*self.mux;
        let new = || {
            let (transport, closed) = (transport.clone(), closed.clone());
            Arc::new(Slot { peer, link: Mutex::new(None), has_missed_close: false.into(), transport, closed })
        };
        Endpoint { slot: slots.lock().entry(peer).or_insert_with(new).clone(), stream: self.id }
    }

    /// Whether a frame from `peer` could have come, so that its link is worth opening.
    pub fn may_hear_from(&self, peer: usize) -> bool {
        peer == self.mux.transport.rank() || self.mux.transport.is_connected(peer)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.mux.closed.add(self.id);
        let slots: Vec<_> = self.mux.slots.lock().values().cloned().collect();
        for slot in slots {
            match slot.link.try_lock() {
                Some(mut link) => link.iter_mut().for_each(|link| link.forget(|stream| stream == self.id)),
                None => slot.has_missed_close.store(true, Ordering::Release),
            }
        }
    }
}

/// One stream to and from one peer.
pub struct Endpoint {
    slot: Arc<Slot>,
    stream: u64,
}

impl Endpoint {
    /// Locks the link, or gives `None` if another thread keeps it.
    #[inline(always)]
    pub fn lock(&self) -> Result<Option<LinkGuard<'_>>> {
        let Some(mut link) = self.slot.link.try_lock_for(LOCK_TIMEOUT) else { return Ok(None) };
        if !link.as_ref().is_some_and(|link| link.is_on(self.stream)) {
            self.select(&mut link)?;
        }
        Ok(MutexGuard::try_map(link, Option::as_mut).ok())
    }

    #[inline(never)]
    fn select(&self, link: &mut Option<PeerLink>) -> Result<()> {
        let Slot { peer, has_missed_close, transport, closed, .. } = &*self.slot;
        let link = match link {
            Some(link) => link,
            None => link.insert(PeerLink::open(&**transport, *peer, closed.clone())?),
        };
        if has_missed_close.load(Ordering::Relaxed) && has_missed_close.swap(false, Ordering::Acquire) {
            link.forget(|stream| closed.contains(stream));
        }
        link.select(self.stream);
        Ok(())
    }
}
