//! The one file in memory from which a process takes all its shared buffers.
//!
//! So a peer maps it once, and a buffer costs no descriptor. A freed range becomes a hole, which gives
//! its pages back in every process.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsRawFd, OwnedFd},
    process,
    ptr::{self, NonNull},
    sync::Arc,
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};

use super::{mapping::FileHandle, registry};

pub struct Arena {
    file: Arc<OwnedFd>,
    handle: FileHandle,
    /// The length of each allocation, by its offset.
    lens: BTreeMap<usize, usize>,
    /// The offset of each allocation, by its address.
    offsets: BTreeMap<usize, usize>,
}

impl Arena {
    fn new() -> io::Result<Self> {
        let mut handle =
            FileHandle { id: crate::sharing::random_id(), process: process::id(), file: 0, len: 0 };
        let file = fs::memfd_create(handle.name(), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        handle.file = file.as_raw_fd();
        Ok(Self { file: Arc::new(file), handle, lens: BTreeMap::new(), offsets: BTreeMap::new() })
    }

    /// The first free range of `len` bytes.
    fn find_room(&mut self, len: usize) -> io::Result<usize> {
        let mut start = 0;
        for (&offset, &used) in &self.lens {
            if offset - start >= len {
                break;
            }
            start = offset + used;
        }
        // Peers map the file anew whenever it has grown.
        let size = (start + len).next_power_of_two() as u64;
        if size > self.handle.len {
            // The system would end the process.
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| size > limit) {
                return Err(io::Error::other("the limit on a file's size (`ulimit -f`) is too low"));
            }
            fs::ftruncate(&*self.file, size)?;
            self.handle.len = size;
        }
        Ok(start)
    }
}

/// Zeroed pages of the arena.
pub struct Allocation {
    start: NonNull<u8>,
    len: usize,
    offset: usize,
    file: Arc<OwnedFd>,
    /// The process's forks before it was made.
    forks: u64,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Allocation {}
// SAFETY: it gives out only a pointer.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new(bytes: usize) -> io::Result<Self> {
        // Pages come at their first use, when a lack of them would end the process.
        let system = rustix::system::sysinfo();
        if bytes as u128 > (system.totalram as u128 + system.totalswap as u128) * system.mem_unit as u128 {
            return Err(io::Error::other("the machine has less memory than that"));
        }
        let (len, registry) =
            (bytes.max(1).next_multiple_of(rustix::param::page_size()), &mut *registry::lock());
        let (forks, arena) = match &mut registry.arena {
            Some(arena) => (registry.forks, arena),
            none => (registry.forks, none.insert(Arena::new()?)),
        };
        let offset = arena.find_room(len)?;
        let (access, file) = (ProtFlags::READ | ProtFlags::WRITE, arena.file.clone());
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &*file, offset as u64)? };
        arena.lens.insert(offset, len);
        arena.offsets.insert(start.addr(), offset);
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping"), len, offset, file, forks })
    }

    /// The first byte, which starts a page.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child sees its parent's pages, and must not free them.
        let is_own =
            registry::lock().arena.as_ref().is_some_and(|arena| Arc::ptr_eq(&arena.file, &self.file));
        if is_own {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let is_zeroed = fs::fallocate(&*self.file, hole, self.offset as u64, self.len as u64).is_ok();
            let registry = &mut *registry::lock();
            let arena = registry.arena.as_mut().expect("it is this allocation's");
            arena.offsets.remove(&self.start.addr().get());
            // A child could write into the next buffer that had the range.
            if is_zeroed && registry.forks == self.forks {
                arena.lens.remove(&self.offset);
            }
        }
        // SAFETY: this is the whole mapping, and whatever points into it borrows `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// The arena that holds all of `bytes`, if one does, and their offset in it.
pub fn locate(bytes: &[u8]) -> Option<(FileHandle, u64)> {
    let (registry, address) = (registry::lock(), bytes.as_ptr().addr());
    let arena = registry.arena.as_ref()?;
    let (start, offset) = arena.offsets.range(..=address).next_back()?;
    let within = address - start;
    (within + bytes.len() <= arena.lens[offset]).then(|| (arena.handle, (offset + within) as u64))
}
