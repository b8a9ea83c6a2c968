//! Seeing inside a running job: logs, traces, stall warnings and `allfold status`.
//!
//! A call that ends in its first poll only adds to two counters. One that has to wait enters its group's
//! *activity*. A *survey* collects a [`Snapshot`] of that from every rank, on the threads that deliver
//! control messages, so ranks answer whatever their own threads do.

mod activity;
mod call;
mod holdup;
mod rank_set;
mod snapshot;
mod stall;
mod survey;

#[cfg(test)]
pub(crate) use self::stall::Stall;
pub(crate) use self::{
    activity::{Activity, Waiting},
    call::Probe,
    survey::{Monitor, SurveyMessage},
};
pub use self::{
    holdup::{Holdup, holdups, seconds},
    rank_set::RankSet,
    snapshot::{GroupState, Links, Part, Roll, Snapshot, Wait},
};
