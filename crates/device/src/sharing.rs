//! Memory that the ranks of a host read where it lies.

use std::sync::Arc;

use crate::{
    DeviceError, DeviceErrorKind, Operand, Result, Span,
    host::{Mapping, Process},
};

/// A way for bytes to travel between two ranks, from the least direct to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Route {
    /// Copied into a link and out of it.
    #[default]
    Link,
    /// The same, with a copy between the device and the host.
    Staged,
    /// Copied once, by the system, from the sender's buffer.
    SingleCopy,
    /// Read where they lie, in the sender's [`SharedBuffer`](crate::SharedBuffer).
    Shared,
    /// Read by the receiver's GPU from the sender's.
    DeviceToDevice,
}

/// What a [`Queue`](crate::Queue) adds so that frames can describe its memory in place of carrying it.
///
/// Peers only ever read. Among staged devices that have this, long calls also run in large segments,
/// even if one has nothing to export.
pub trait Sharing {
    /// Makes the call's scratch at least this large. No work has been enqueued yet.
    fn grow_scratch(&mut self, bytes: usize) -> Result<()>;

    /// Whether its exports are pools.
    fn has_pools(&self) -> bool {
        false
    }

    /// What peers need to read this call's memory, if they can. Host memory that they cannot map is
    /// offered only if `allows_single_copy`. An error leaves the queue usable.
    fn export(&mut self, allows_single_copy: bool) -> Result<Option<Export>> {
        let _ = allows_single_copy;
        Ok(None)
    }

    /// Where `span` lies in what was exported for `route`, if it does.
    fn locate(&self, span: Span, route: Route) -> Option<u64> {
        let _ = (span, route);
        None
    }

    /// The memory behind a peer's handle, or `None` if it is out of this device's reach. The handle may
    /// be of any length, and from any kind of device.
    fn import(&mut self, handle: &[u8]) -> Option<Import> {
        let _ = handle;
        None
    }

    /// Fills `to` from `address` in a process that this has imported, and tells whether that still runs.
    fn read(&mut self, to: Span, process: &Process, address: u64) -> Result<bool> {
        let _ = (to, process, address);
        Err(not_the_host())
    }

    /// Fills `to` past the cache, from a mapping that this has imported.
    fn stream(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        let _ = (to, from);
        Err(not_the_host())
    }

    /// Names the moment at which all the work on pools that is enqueued so far has completed.
    fn mark(&mut self) -> Result<u64> {
        Ok(0)
    }

    /// Whether the moment that [`Sharing::mark`] named has come.
    fn has_passed(&mut self, mark: u64) -> Result<bool> {
        let _ = mark;
        Ok(true)
    }
}

fn not_the_host() -> DeviceError {
    DeviceError::new(DeviceErrorKind::Unsupported, "the device imports no host memory")
}

/// One call's memory, as peers can reach it.
pub struct Export {
    /// How they read it.
    pub route: Route,
    /// What [`Sharing::import`] takes.
    pub handle: Vec<u8>,
    /// The only memory that peers can read, if bytes must be copied there first. It lies in an output
    /// beyond the call's own.
    pub pool: Option<Span>,
}

/// A peer's memory. To open it again is quick for as long as a clone of its `Arc` lives.
pub enum Import {
    /// Its shared buffers.
    Mapping(Arc<Mapping>),
    /// Its ordinary memory, for [`Sharing::read`].
    Process(Process),
    /// Its pool, in an output beyond the call's own.
    Pool(Span, Arc<dyn Send + Sync>),
}

/// What tells exported memory from all other, on any machine.
#[cfg(any(target_os = "linux", feature = "cuda"))]
pub(crate) fn random_id() -> [u64; 2] {
    use std::hash::{BuildHasher, RandomState};
    // A forked child inherits the hasher's keys.
    [0, 1].map(|half| RandomState::new().hash_one((half, std::process::id())))
}
