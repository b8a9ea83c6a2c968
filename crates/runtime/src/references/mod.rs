//! Frames that describe memory in place of carrying it, for collectives and messages alike.
//!
//! A *lender* first sends an *offer*: the handle of its memory, and a lease. If the *borrower* can open
//! that, the lender's frames may be *references*, each an offset and a length. The borrower answers the
//! offer, and releases each reference that it has read, with *receipts*.
//!
//! A failed call gives up its lease and waits for nobody. So a borrower lets nothing that follows from
//! a read leave its rank, a receipt included, until it has seen the lease hold after that read.

mod borrower;
mod lender;

use std::{collections::HashMap, sync::Arc};

use allfold_device::{DeviceError, DeviceErrorKind, Export, Queue, Route, Sharing};
use allfold_transport::{Chooser, warn_once};
pub(crate) use borrower::{Borrower, Offer};
pub(crate) use lender::Lender;
use parking_lot::Mutex;

/// Below this size, the round trips of an offer and a receipt cost more than a copy.
pub(crate) const LEAST_SHARED_BYTES: usize = 64 << 10;
/// The same for a copy by the system, which has to pin each page.
pub(crate) const LEAST_SINGLE_COPY_BYTES: usize = 1 << 20;
/// Below this many bytes, staging a call takes no longer than agreeing on another way.
pub(crate) const LEAST_DEVICE_BYTES: usize = 128 << 10;

/// An offset and a length.
pub(crate) type Reference = [u64; 2];

/// The receipt of a borrower that cannot open the memory.
const REFUSED: u32 = 1;
/// The receipt of one that can. Each reference that it releases adds one.
const ACCEPTED: u32 = 2;

/// What `queue` can offer its peers.
pub(crate) fn export(queue: &mut dyn Queue, allows_single_copy: bool) -> Option<Export> {
    let warn = |error| warn_once(&format!("calls go through the host, since a GPU's pool failed: {error}"));
    queue.sharing()?.export(allows_single_copy).map_err(warn).ok()?
}

pub(crate) fn sharing(queue: &mut dyn Queue) -> Result<&mut dyn Sharing, DeviceError> {
    let refusal = || DeviceError::new(DeviceErrorKind::Unsupported, "the device does not share its memory");
    queue.sharing().ok_or_else(refusal)
}

/// What a group keeps of its peers' memory between its calls.
#[derive(Clone, Default)]
pub(crate) struct Imports(Arc<Mutex<Kept>>);

#[derive(Default)]
struct Kept {
    /// Opening it is slow.
    open: Vec<Arc<dyn Send + Sync>>,
    choosers: HashMap<Traffic, Chooser>,
}

/// Copies that cost about the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Traffic {
    peer: usize,
    /// The route that the peer offers.
    route: Route,
    log_bytes: u32,
}

impl Imports {
    fn keep(&self, memory: Arc<dyn Send + Sync>) {
        let open = &mut self.0.lock().open;
        if !open.iter().any(|known| Arc::ptr_eq(known, &memory)) {
            open.push(memory);
        }
    }

    fn with_chooser<R>(&self, traffic: Traffic, action: impl FnOnce(&mut Chooser) -> R) -> R {
        let new = if traffic.route == Route::SingleCopy {
            Chooser::for_single_copy
        } else {
            Chooser::for_streaming
        };
        action(self.0.lock().choosers.entry(traffic).or_insert_with(new))
    }

    /// Lets go of it all, so that a dead peer's memory is freed.
    pub fn clear(&self) {
        self.0.lock().open.clear();
    }
}
