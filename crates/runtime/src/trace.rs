//! A `tracing` span for each call, which lasts as long as the call.
//!
//! It is never entered, since a call is polled millions of times, and on any thread.

use tracing::{Level, Span, level_filters::LevelFilter};

use crate::health::Health;

/// Costs one load while no subscriber wants debug spans.
pub(crate) struct CallSpan(#[expect(dead_code, reason = "dropping it ends the span")] Option<Box<Span>>);

impl CallSpan {
    /// The span of `call`, which has a `number` if it is a collective.
    #[inline]
    pub fn open(health: &Health, number: Option<u64>, call: impl FnOnce() -> String) -> Self {
        Self((Level::DEBUG <= LevelFilter::current()).then(|| open(health, number, call)))
    }
}

#[cold]
#[inline(never)]
fn open(health: &Health, number: Option<u64>, call: impl FnOnce() -> String) -> Box<Span> {
    let (rank, group) = (health.own_rank(), &health.name);
    Box::new(tracing::debug_span!(target: "allfold", "call", rank, group, number, call = %call()))
}
