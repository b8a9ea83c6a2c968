//! How a call on the host lends its buffers, and reads its peers'.

use super::{HostQueue, Mapping, Process, cast, scratch::Scratch, shared::locate};
use crate::{DeviceError, DeviceErrorKind, Export, Import, Operand, Result, Route, Sharing, Span};

/// [`Sharing::export`] for a call on these `buffers`.
pub fn export_host_memory<'a>(
    buffers: impl Iterator<Item = &'a [u8]> + Clone,
    allows_single_copy: bool,
) -> Option<Export> {
    let mut buffers = buffers.filter(|buffer| !buffer.is_empty());
    let export = |route, handle: &[u8]| Export { route, handle: handle.to_vec(), pool: None };
    if let Some((handle, _)) = buffers.clone().find_map(locate) {
        return Some(export(Route::Shared, bytemuck::bytes_of(&handle)));
    }
    let process = buffers.next().filter(|_| allows_single_copy).and_then(Process::own)?;
    Some(export(Route::SingleCopy, bytemuck::bytes_of(&process)))
}

/// [`Sharing::locate`] for these `bytes`.
pub fn locate_host_memory(bytes: &[u8], route: Route) -> Option<u64> {
    match route {
        Route::Shared => locate(bytes).map(|(_, offset)| offset),
        _ => Some(bytes.as_ptr().expose_provenance() as u64),
    }
}

impl HostQueue<'_> {
    /// The system can only copy, and would not make a `bool` valid.
    fn moves_plain_bytes(&self) -> bool {
        self.reducer.is_none() && self.element != cast::BOOL
    }
}

impl Sharing for HostQueue<'_> {
    fn grow_scratch(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.areas.scratch.len() {
            self.areas.scratch = Scratch::new(bytes, 1)?;
        }
        Ok(())
    }

    fn export(&mut self, allows_single_copy: bool) -> Result<Option<Export>> {
        let all = [self.areas.input].into_iter().chain(self.areas.outputs.iter().map(|output| &**output));
        Ok(export_host_memory(all, allows_single_copy && self.moves_plain_bytes()))
    }

    fn locate(&self, span: Span, route: Route) -> Option<u64> {
        locate_host_memory(self.areas.get(span)?, route)
    }

    /// The two kinds of handle differ in length.
    fn import(&mut self, handle: &[u8]) -> Option<Import> {
        let process = || self.moves_plain_bytes().then(|| Process::from_handle(handle))?;
        Mapping::open(handle).map(Import::Mapping).or_else(|| process().map(Import::Process))
    }

    fn stream(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        self.copy_with(to, from, true)
    }

    fn read(&mut self, to: Span, process: &Process, address: u64) -> Result<bool> {
        assert!(self.moves_plain_bytes());
        process.read(address, self.areas.split(to)?.0).map_err(|error| {
            DeviceError::new(
                DeviceErrorKind::Failed,
                format!("cannot copy from another rank's memory: {error}"),
            )
        })
    }
}
