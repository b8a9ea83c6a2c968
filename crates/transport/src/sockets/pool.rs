//! Buffers for outgoing frames, which a socket may hold until the peer has acknowledged them.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

/// Up to this size a copy is cheaper than sharing, and pins no large buffer.
const MAX_COPIED: usize = 4 << 10;

/// Enough to fill one connection's window.
const MAX_SPARE: usize = 32;

/// The buffers that sockets have finished with. The last one back is the first out, and still in cache.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<Vec<u8>>>);

impl Pool {
    /// The first `len` bytes of `buffer`, which may be swapped for a spare one.
    pub fn share(self: &Arc<Self>, buffer: &mut Vec<u8>, len: usize) -> Bytes {
        if len <= MAX_COPIED {
            return Bytes::copy_from_slice(&buffer[..len]);
        }
        let spare = self.0.lock().pop().unwrap_or_default();
        Bytes::from_owner(Shared { buffer: std::mem::replace(buffer, spare), len, pool: self.clone() })
    }
}

struct Shared {
    /// It keeps its full length, so that reuse does not fill it with zeros again.
    buffer: Vec<u8>,
    len: usize,
    pool: Arc<Pool>,
}

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut spare = self.pool.0.lock();
        if spare.len() < MAX_SPARE {
            spare.push(std::mem::take(&mut self.buffer));
        }
    }
}
