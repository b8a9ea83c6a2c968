//! The streams that carry one link. Over TCP there can be several, since networks cap each flow.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use mio::Token;

use super::Stream;

/// With this many, two that a network takes for one flow still leave four times the cap.
pub(crate) const MAX_STRIPES: usize = 8;

/// Both ends add the same streams in the same order, and none is ever removed.
pub(crate) struct Stripes {
    streams: [OnceLock<Arc<Stream>>; MAX_STRIPES],
    /// What to signal when more are wanted, if this is the end that dials them.
    dialer: Option<Token>,
    wants_more: AtomicBool,
}

impl Stripes {
    pub fn new(first: Arc<Stream>, dialer: Option<Token>) -> Arc<Self> {
        let stripes = Self { streams: Default::default(), dialer, wants_more: false.into() };
        stripes.push(first);
        Arc::new(stripes)
    }

    #[inline]
    pub fn first(&self) -> &Arc<Stream> {
        self.get(0).expect("it was made with one")
    }

    /// `None` until this end has it.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<Stream>> {
        self.streams.get(index)?.get()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams.iter().map_while(OnceLock::get)
    }

    /// Adds `stream`, and tells whether there was a place for it.
    pub fn push(&self, stream: Arc<Stream>) -> bool {
        self.streams.get(self.iter().count()).is_some_and(|place| place.set(stream).is_ok())
    }

    /// The stream to use after that at `index`: the next in turn that has room, if any has.
    pub fn after(&self, index: usize) -> usize {
        let count = self.iter().count();
        let has_room = |&other: &usize| self.get(other).is_some_and(|stream| !stream.is_full());
        (1..count).map(|step| (index + step) % count).find(has_room).unwrap_or((index + 1) % count)
    }

    /// Takes in that the link carries large frames.
    pub fn ask_for_more(&self) {
        if let Some(token) = self.dialer.filter(|_| !self.wants_more.swap(true, Relaxed)) {
            self.first().reactor.signal(token);
        }
    }

    pub fn wants_more(&self) -> bool {
        self.wants_more.load(Relaxed)
    }
}
