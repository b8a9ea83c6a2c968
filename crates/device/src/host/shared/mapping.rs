//! A peer's shared buffers, mapped for reading only.
#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    path::Path,
    ptr, slice,
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use rustix::{
    fs::{SealFlags, fcntl_get_seals},
    mm::{self, MapFlags, ProtFlags},
};

/// What another process of the same user needs to open an arena.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FileHandle {
    pub id: [u64; 2],
    pub process: u32,
    pub file: i32,
    pub len: u64,
}

impl FileHandle {
    pub fn name(&self) -> String {
        format!("allfold-buffers-{:016x}{:016x}", self.id[0], self.id[1])
    }
}

/// The whole of a peer's arena.
pub struct Mapping {
    base: *const u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: it is only read.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn open(handle: &[u8]) -> Option<Arc<Self>> {
        let handle: FileHandle = bytemuck::try_pod_read_unaligned(handle).ok()?;
        let open = &mut super::registry::lock().mappings;
        open.iter().filter(|(known, _)| *known == handle).find_map(|(_, weak)| weak.upgrade()).or_else(|| {
            let mapping = Arc::new(Self::map(handle)?);
            open.retain(|(_, weak)| weak.strong_count() > 0);
            open.push((handle, Arc::downgrade(&mapping)));
            Some(mapping)
        })
    }

    fn map(handle: FileHandle) -> Option<Self> {
        let path = format!("/proc/{}/fd/{}", handle.process, handle.file);
        // In another container, the number is another process's.
        if fs::read_link(&path).ok()? != Path::new(&format!("/memfd:{} (deleted)", handle.name())) {
            return None;
        }
        let (file, len) = (File::open(path).ok()?, usize::try_from(handle.len).ok()?);
        // A file that shrank would turn reads into bus errors.
        if !fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK)
            || file.metadata().ok()?.len() < handle.len
        {
            return None;
        }
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0) };
        Some(Self { base: base.ok()?.cast(), len })
    }

    /// The `len` bytes at `offset`, if they lie within it.
    ///
    /// Their owner leaves them alone while it lends them. What is read after that must be thrown away.
    pub fn get(&self, offset: u64, len: usize) -> Option<&[u8]> {
        let offset = usize::try_from(offset).ok().filter(|&offset| offset <= self.len)?;
        // SAFETY: they are within the mapping, whose file cannot shrink, and any bytes are valid.
        (len <= self.len - offset).then(|| unsafe { slice::from_raw_parts(self.base.add(offset), len) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whatever points into it borrows `self`.
        let _ = unsafe { mm::munmap(self.base.cast_mut().cast(), self.len) };
    }
}
