//! Sends and receives between two ranks, matched by tag.
//!
//! A small message is *eager*: it travels at once, and waits at the receiver if it is unexpected. A
//! large one sends a *request to send*, and its bytes follow the receiver's *clear to send*. Eager
//! messages that nobody has received use up credit, without which small ones ask first too. So tags
//! can be taken in any order, at any size, in bounded memory. Within a host, a request to send may offer
//! [references](crate::references).
//!
//! Many requests can wait for the same thing, such as a frame from one peer. Only the oldest of them
//! polls the link. The rest are *parked* until the matcher wakes them, so the work stays linear.

mod header;
mod matcher;
mod transfer;

pub(crate) use header::Contents;
pub(crate) use matcher::TagMatcher;
pub(crate) use transfer::{Transfer, TransferFault};
