//! How large a rank's rings are. Each lies in its segment as `| progress | cells | bytes | leases |`.

use super::ring::{LINE, Progress, Shape};
use crate::{Link, lease};

/// The most that a rank's rings take together.
const BUDGET: usize = 16 << 20;
const CELLS: u32 = 64;
/// The byte ring of a rank with few peers. A power of two.
const RING_BYTES: u32 = 512 << 10;
const MAX_PAYLOAD: u32 = 128 << 10;
/// Smaller rings keep this many payloads in flight, so that sender and receiver overlap...
const PAYLOADS_PER_RING: u32 = 4;
/// ...until payloads are this small, when the cost of a frame matters more.
const SMALL_PAYLOAD: u32 = 16 << 10;
const WINDOW: u32 = 4 << 20;

const MINIMAL_CELLS: u32 = 2;
const MINIMAL_WINDOW_PAYLOADS: u32 = 4;
const MIN_RING_BYTES: u32 = 2 * Link::MIN_PAYLOAD as u32;

/// The plan of a ring, which is the same for all ranks of a host.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub shape: Shape,
    pub window: u32,
}

impl Layout {
    /// The largest rings that the budget allows for `peers`, or the smallest that carry `max_payload`.
    pub fn new(peers: usize, max_payload: Option<usize>) -> Self {
        let mut layout = Self::with_ring_bytes(RING_BYTES);
        while peers * layout.bytes() > BUDGET && layout.shape.bytes > MIN_RING_BYTES {
            layout = Self::with_ring_bytes(layout.shape.bytes / 2);
        }
        if let Some(wanted) = max_payload {
            let max_payload = wanted.clamp(Link::MIN_PAYLOAD, layout.shape.max_payload as usize) as u32;
            let bytes = (2 * max_payload).next_power_of_two();
            layout.shape = Shape { cells: MINIMAL_CELLS, bytes, max_payload };
            layout.window = MINIMAL_WINDOW_PAYLOADS * max_payload;
        }
        layout
    }

    fn with_ring_bytes(bytes: u32) -> Self {
        let max_payload = (bytes / PAYLOADS_PER_RING).clamp(SMALL_PAYLOAD, MAX_PAYLOAD).min(bytes / 2);
        let cells = CELLS.min(bytes / LINE as u32);
        Self { shape: Shape { cells, bytes, max_payload }, window: WINDOW }
    }

    /// Whether the ring's arithmetic and the segment's alignments hold.
    pub fn is_valid(&self) -> bool {
        let Shape { cells, bytes, max_payload } = self.shape;
        cells.is_power_of_two()
            && (MINIMAL_CELLS as usize..=BUDGET / LINE).contains(&(cells as usize))
            && bytes.is_power_of_two()
            && bytes as usize <= BUDGET
            && (Link::MIN_PAYLOAD as u32..=bytes / 2).contains(&max_payload)
            && self.window >= max_payload
    }

    /// The size of the segment.
    pub fn bytes(&self) -> usize {
        let ring = size_of::<Progress>() + self.shape.cells as usize * LINE + self.shape.bytes as usize;
        ring + size_of::<lease::Words>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_shrink_to_keep_the_budget() {
        for peers in 0..20_000 {
            let layout = Layout::new(peers, None);
            assert!(layout.is_valid() && peers * layout.bytes() <= 16 << 20, "{layout:?}");
            assert!(peers > 255 || layout.shape.max_payload >= 16 << 10, "{layout:?}");
        }
        assert_eq!(Layout::new(1, None).shape.max_payload, MAX_PAYLOAD);
    }

    #[test]
    fn a_requested_payload_is_kept_within_the_limits() {
        for (wanted, given) in [(0, 64), (64, 64), (100, 100), (usize::MAX, MAX_PAYLOAD)] {
            let layout = Layout::new(3, Some(wanted));
            assert!(layout.is_valid(), "{layout:?}");
            assert_eq!(layout.shape.max_payload, given);
        }
    }

    #[test]
    fn impossible_layouts_are_refused() {
        let faults: [fn(&mut Layout); 7] = [
            |layout| layout.window = 0,
            |layout| layout.shape.cells = 1,
            |layout| layout.shape.cells = 3,
            |layout| layout.shape.bytes += 64,
            |layout| layout.shape.bytes = 1 << 31,
            |layout| layout.shape.max_payload = 0,
            |layout| layout.shape.max_payload = layout.shape.bytes,
        ];
        for fault in faults {
            let mut layout = Layout::new(1, None);
            fault(&mut layout);
            assert!(!layout.is_valid(), "{layout:?}");
        }
    }
}
