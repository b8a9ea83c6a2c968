//! Where an array's bytes are.
#![allow(unsafe_code)]

use std::{fmt, ptr, slice};

/// A range of addresses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Region {
    pub address: usize,
    pub bytes: usize,
}

impl Region {
    pub const EMPTY: Self = Self { address: 0, bytes: 0 };

    pub fn end(self) -> usize {
        self.address + self.bytes
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    /// # Safety
    ///
    /// It is host memory that stays alive, and that nothing writes to while the slice is in use.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts(self.start(), self.bytes) }
    }

    /// # Safety
    ///
    /// It is writable host memory that stays alive, and that nothing else uses while the slice is in use.
    #[inline]
    pub unsafe fn as_mut_slice<'a>(self) -> &'a mut [u8] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts_mut(self.start(), self.bytes) }
    }

    /// A slice cannot start at null, as an empty array may.
    #[inline]
    fn start(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address.max(1))
    }
}

/// Where an array is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host,
    /// The stream is the one whose work so far a call must follow.
    Cuda {
        ordinal: usize,
        stream: usize,
    },
}

impl Place {
    pub fn gpu(self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Cuda { ordinal, .. } => Some(ordinal),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("in host memory"),
            Self::Cuda { ordinal, .. } => write!(f, "on CUDA device {ordinal}"),
        }
    }
}
