//! The state machine that runs every schedule, on any device and any link.
//!
//! A call's buffers are cut into *segments*, and the schedule runs once for each. A few *lanes*
//! each run one segment at a time, with their own scratch, so that memory does not grow with the
//! message and transfer overlaps reduction. A *batch* is one segment in every lane.
//!
//! A link is a queue, so both ends must order their messages alike. They go by batch, then by the
//! message's place in the schedule, then by lane; that position is the message's *sequence number*.
//! Since this only repeats each message of the schedule once a lane, a schedule that cannot deadlock with no
//! buffering still cannot.
//!
//! Within a host, a long message may be sent as [references](crate::references) to where it lies. Its
//! bytes are then not overwritten, nor is the run over, until the peer has released them.
//!
//! The executor never blocks: its owner polls it.

mod binder;
mod fast_path;
mod lane;
mod lending;
mod moves;
mod negotiation;
mod program;
mod receive;
mod run;
mod send;
mod steps;

pub(crate) use lane::within_one_buffer;
pub(crate) use negotiation::Negotiation;
pub(crate) use program::{Lending, Program};
pub(crate) use run::{Executor, Run};
