//! The streams and memory that one call at a time works with.
#![allow(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice};

use super::{
    driver::{self, Pinned, Region},
    pool::{PeerPool, PoolGuard},
    staging::{Blocks, Uploads},
    timeline::Timeline,
};
use crate::{Download, Result, error::invalid};

/// Two streams, so that both directions of the bus are busy at once: one for downloads, and one for
/// kernels and uploads. They wait for each other only where a download and a write meet.
pub struct Workspace {
    pub work: Timeline,
    /// The call's own pool and its peers', which are kept while work may use them.
    pub pool: Option<PoolGuard>,
    pub peer_pools: Vec<Arc<PeerPool>>,
    download_stream: Timeline,
    /// The last mark of `work` that downloads already wait for.
    downloads_follow: u64,
    /// Oldest first. Each is named by its mark.
    downloads: VecDeque<Transfer>,
    uploads: Uploads,
    blocks: Blocks,
    scratch: Option<(CudaSlice<u8>, Region)>,
}

struct Transfer {
    mark: u64,
    from: Region,
    block: Pinned,
}

impl Workspace {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Ok(Self {
            work: Timeline::new(context)?,
            pool: None,
            peer_pools: Vec::new(),
            download_stream: Timeline::new(context)?,
            downloads_follow: 0,
            downloads: VecDeque::new(),
            uploads: Uploads::default(),
            blocks: Blocks::new(context.clone()),
            scratch: None,
        })
    }

    /// Forgets the last call, unless its work is still in flight, and tells whether it could.
    pub fn reclaim(&mut self) -> Result<bool> {
        if !self.is_idle()? {
            return Ok(false);
        }
        // SAFETY: both streams are idle.
        unsafe {
            self.uploads.clear(&mut self.blocks);
            self.downloads.drain(..).for_each(|transfer| self.blocks.give_back(transfer.block));
        }
        self.pool = None;
        self.peer_pools.clear();
        Ok(true)
    }

    pub fn uses_pools(&self) -> bool {
        self.pool.is_some() || !self.peer_pools.is_empty()
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        Ok(self.work.is_idle()? & self.download_stream.is_idle()?)
    }

    /// Blocks until the work in flight has completed.
    pub fn wait(&mut self) -> Result<()> {
        self.work.wait().and(self.download_stream.wait())
    }

    /// An event after all the work in flight, if there may be any.
    pub fn end(&mut self) -> Result<Option<&CudaEvent>> {
        let downloaded = self.download_stream.mark()?;
        self.work.follow(&self.download_stream, downloaded)?;
        let end = self.work.mark()?;
        Ok(self.work.event(end))
    }

    /// The first `bytes` of the scratch. It is valid for the work that is enqueued before it grows.
    pub fn scratch(&mut self, bytes: usize) -> Result<Region> {
        if let Some(region) = self.scratch.as_ref().and_then(|(_, region)| region.part(0, bytes)) {
            return Ok(region);
        }
        if self.scratch.is_some() {
            // It is freed on `work`, which must follow the downloads that read it.
            self.end()?;
            self.scratch = None;
        }
        let (slice, region) = driver::allocate(self.work.enqueue(), bytes.next_power_of_two())?;
        self.scratch = Some((slice, region));
        Ok(Region { len: bytes, ..region })
    }

    /// Copies `bytes` to where the GPU can read them, for work that writes `destination`.
    pub fn stage(&mut self, bytes: &[u8], destination: Region) -> Result<Region> {
        self.uploads.stage(&mut self.blocks, bytes, destination)
    }

    /// Has `enqueue` put its work, which writes `to`, after the downloads that still read it.
    pub fn write(&mut self, to: Region, enqueue: impl FnOnce(&mut Timeline) -> Result<()>) -> Result<()> {
        if let Some(transfer) = self.downloads.iter().rfind(|transfer| transfer.from.overlaps(to)) {
            self.work.follow(&self.download_stream, transfer.mark)?;
        }
        enqueue(&mut self.work)?;
        self.uploads.seal(&mut self.work)
    }

    pub fn has_room(&mut self) -> Result<bool> {
        self.uploads.has_room(&mut self.blocks, &mut self.work)
    }

    /// # Safety
    ///
    /// `from` must be valid for the download.
    pub unsafe fn start_download(&mut self, from: Region) -> Result<Download> {
        let written = self.work.mark()?;
        if std::mem::replace(&mut self.downloads_follow, written) < written {
            self.download_stream.follow(&self.work, written)?;
        }
        let block = self.blocks.take(from.len)?;
        let to = Region { len: from.len, ..block.region() };
        // SAFETY: the caller's promise. The block is never freed, and is read only after the mark.
        unsafe { driver::copy(self.download_stream.enqueue(), to, from) }?;
        let mark = self.download_stream.mark()?;
        self.downloads.push_back(Transfer { mark, from, block });
        Ok(mark)
    }

    pub fn poll_download(&mut self, download: Download) -> Result<Option<&[u8]>> {
        let index = self.find(download).ok_or_else(|| invalid("there is no such download"))?;
        let transfer = &self.downloads[index];
        // SAFETY: the one copy into the block has completed.
        Ok(self
            .download_stream
            .has_passed(download)?
            .then(|| unsafe { transfer.block.read(transfer.from.len) }))
    }

    /// One that has not arrived keeps its block until the call ends.
    pub fn end_download(&mut self, download: Download) {
        if self.download_stream.event(download).is_none()
            && let Some(transfer) = self.find(download).and_then(|index| self.downloads.remove(index))
        {
            // SAFETY: its mark has passed.
            unsafe { self.blocks.give_back(transfer.block) };
        }
    }

    fn find(&self, download: Download) -> Option<usize> {
        self.downloads.binary_search_by_key(&download, |transfer| transfer.mark).ok()
    }
}
