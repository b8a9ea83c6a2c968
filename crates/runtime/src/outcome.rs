//! What a poll of a collective or of a message comes to.

use allfold_algorithms::Algorithm;
use allfold_device::{DeviceError, Route};
use allfold_transport::TransportError;

use crate::{names::PeerLabel, signature::Signature};

/// What a call did, counted as it happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Rounds in which the first segment sent or received.
    pub steps: u64,
    /// Payload bytes sent.
    pub bytes_sent: u64,
    /// Payload bytes received.
    pub bytes_received: u64,
    /// Reductions and scalings given to the device.
    pub kernel_launches: u64,
    /// The most direct way that any bytes took.
    pub route: Route,
    /// The algorithm, if the ranks agreed on another than the plan's.
    pub algorithm: Option<Algorithm>,
}

impl std::ops::AddAssign for Counters {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.bytes_sent += other.bytes_sent;
        self.bytes_received += other.bytes_received;
        self.kernel_launches += other.kernel_launches;
        self.route = self.route.max(other.route);
    }
}

/// Whether a poll got anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Nothing could be done until a link has a frame or room.
    Stalled,
    /// Nothing could be done until the device completes work, or another thread lets go of a link.
    /// Neither rings the doorbell.
    Busy,
    /// Something was done, and more remains.
    Advanced,
    /// All is done.
    Finished,
}

impl Progress {
    /// Of a poll that did not finish.
    #[inline]
    pub fn unfinished(has_advanced: bool, is_device_busy: bool) -> Self {
        match (has_advanced, is_device_busy) {
            (true, _) => Self::Advanced,
            (false, true) => Self::Busy,
            (false, false) => Self::Stalled,
        }
    }
}

/// Why a call cannot go on. Peers are ranks of the world.
#[derive(Debug)]
pub(crate) enum Fault {
    /// Another thread holds a link. Nothing is wrong, and the poll can be repeated.
    LinkBusy,
    /// A peer has taken back what it lent, so its call has failed or it has died. Word of that will come.
    Withdrawn,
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
