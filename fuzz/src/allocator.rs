//! Ends the run at any allocation past the limit.

use std::alloc::{GlobalAlloc, Layout, System};

const LIMIT: usize = 2 << 20;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

struct Limited;

// SAFETY: it passes calls on to the system's allocator, or refuses them.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LIMIT {
            // A caller could survive a null pointer, and hide the attempt.
            std::process::abort();
        }
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` took this from the system.
        unsafe { System.dealloc(pointer, layout) }
    }
}
