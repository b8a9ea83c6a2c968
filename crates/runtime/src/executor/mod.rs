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
//! The executor never blocks and reads no clock: its owner polls it.

mod fast_path;
mod ipc;
pub(crate) mod names;
mod program;
mod receive;
mod run;
mod send;
mod signature;

use allfold_device::DeviceError;
use allfold_transport::TransportError;

pub use ipc::IpcExecutor;
pub(crate) use ipc::sharing;
pub use names::{Names, PeerLabel, digest};
pub use program::Program;
pub use run::{Counters, Executor, Run};
pub(crate) use send::{Outbox, memory, send_bytes};
pub use signature::Signature;

/// Whether a poll got anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing could be done until a link has a frame or room.
    Stalled,
    /// Nothing could be done until the device completes work, which rings no doorbell.
    DeviceBusy,
    /// Something was done, and more remains.
    Advanced,
    /// All is done.
    Finished,
}

/// Why a call cannot go on. Peers are ranks of the world.
#[derive(Debug)]
pub enum Fault {
    /// A link failed.
    Transport(TransportError),
    /// The device failed.
    Device(DeviceError),
    /// A peer made another call than this rank.
    Mismatch {
        /// The peer.
        peer: usize,
        /// What this rank expected of it.
        ours: Signature,
        /// What it sent.
        theirs: Signature,
        /// Its label.
        their_label: PeerLabel,
    },
    /// A peer sent a frame that no rank of this version would.
    Malformed(usize),
    /// The link to a peer cannot carry even one element.
    ElementTooLarge(usize),
}

impl From<TransportError> for Fault {
    fn from(error: TransportError) -> Self {
        Self::Transport(error)
    }
}

impl From<DeviceError> for Fault {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}
