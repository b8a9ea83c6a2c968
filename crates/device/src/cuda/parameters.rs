//! What a launch passes to the kernel in `kernels/cuda/fold.cu`.

pub const INLINE_ADDRESSES: usize = 64;
/// The bytes of a 128-bit access.
pub const PACK_BYTES: usize = 16;

/// A kernel's parameter. Its fields are explained in `fold.cu`.
#[repr(C)]
pub struct Pass {
    pub bytes: u64,
    pub skew: u64,
    pub argument: u64,
    pub table: u64,
    pub sources: u32,
    pub destinations: u32,
    pub operation: Operation,
    pub finish: u32,
    pub addresses: [u64; INLINE_ADDRESSES],
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Operation {
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
}
