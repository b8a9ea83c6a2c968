//! Sums and averages that are rounded where they cross between hosts.
//!
//! The executor runs such a call like any other, on elements that are *blocks* of 128 encoded values. Its
//! device is a [`CodecQueue`], which stands before the real one, and encodes, decodes and folds on the host.
//! So lanes overlap the codec with transfer, and bound the memory.
//!
//! The executor sees three areas. None is stored whole:
//!
//! | Area | Holds | Sent to |
//! |---|---|---|
//! | [`EXACT_SHARES`] | This rank's values as `f32`, and then its host's sums | Ranks of the host, in the first round |
//! | [`Area::Input`] | The host's sums, encoded | Their owners |
//! | [`RESULTS`] | The results, as their owners encoded them | Everyone, so that all decode the same bytes |

mod buffers;
mod coder;
mod feedback;
mod layout;
mod plan;
mod queue;

use allfold_device::Area;

pub use feedback::ErrorFeedback;
pub(crate) use layout::Layout;
pub(crate) use plan::{Compressed, refusal};
pub(crate) use queue::{CodecQueue, Workspace};

const RESULTS: Area = Area::Output(0);
const EXACT_SHARES: Area = Area::Output(1);
