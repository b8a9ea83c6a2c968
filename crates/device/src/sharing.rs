//! Moving bytes from device to device, between ranks that can reach each other's memory.

use crate::{Result, Span};

/// What a staged [`Queue`](crate::Queue) adds so that its peers read from its device directly.
///
/// A sender copies into its *pool* and, once that has completed, tells the receiver where. The
/// spans of pools lie in outputs beyond the call's own, and work on them is enqueued as usual.
/// Large calls among such devices also run in larger segments, even if one has no pool to show.
pub trait Sharing {
    /// Makes the call's scratch at least this large. No work has been enqueued yet.
    fn grow_scratch(&mut self, bytes: usize);

    /// This call's pool, with the IPC handle that opens it, or `None` if the device has none to show.
    ///
    /// A peer may go on reading a pool after this call has failed, so it must never be freed.
    fn export(&mut self) -> Option<(Span, &[u8])>;

    /// Says whether peers may be reading the pool. If the call ends so, no later call may write it.
    fn set_lent(&mut self, is_lent: bool);

    /// The pool behind a peer's IPC handle, for reading, or `None` if it is out of this device's reach.
    /// The handle may be of any length, and from any kind of device on any machine.
    fn import(&mut self, ipc_handle: &[u8]) -> Option<Span>;

    /// Names the moment at which all the work enqueued so far has completed.
    fn mark(&mut self) -> Result<u64>;

    /// Whether the moment that [`Sharing::mark`] named has come.
    fn has_passed(&mut self, mark: u64) -> Result<bool>;
}
