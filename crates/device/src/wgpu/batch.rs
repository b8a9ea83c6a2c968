//! The commands of one submission, and the bytes that go up with them.
//!
//! The host writes an *upload* buffer from both ends. Its front holds steps with their remote
//! operands, and is copied in one piece to the *arena*, where shaders can read it. Its back holds
//! bytes that are copied straight to their destinations. The arena has a second half, into which a
//! step *spills* the operands for which it has no slot.

use std::{num::NonZeroU64, ops::Range};

use smallvec::SmallVec;
use wgpu::MapMode;

use super::{
    context::Context,
    errors::{checked, lost},
    pool::{Mapping, STORAGE, UPLOAD},
    region::Place,
    shader::Pipeline,
};
use crate::Result;

/// The part of a buffer that one slot of a dispatch binds.
pub struct Window {
    pub buffer: wgpu::Buffer,
    pub bytes: Range<u64>,
}

pub struct Dispatch {
    pub pipeline: Pipeline,
    /// Where its step starts in the arena.
    pub step: u64,
    pub windows: SmallVec<[Window; 3]>,
    pub workgroups: u32,
}

enum Command {
    Copy { from: (wgpu::Buffer, u64), to: (wgpu::Buffer, u64), len: u64 },
    Dispatch(Dispatch),
}

pub struct Batch {
    upload: wgpu::Buffer,
    mapped: wgpu::BufferViewMut,
    arena: wgpu::Buffer,
    /// The bytes of `upload` between its two ends.
    free: Range<u64>,
    commands: Vec<Command>,
    /// The buffers to map once it has run, and how many of their bytes.
    readbacks: Vec<(wgpu::Buffer, u64, Mapping)>,
}

impl Batch {
    /// A batch that can upload `bytes`, and spill as many.
    pub fn new(context: &Context, bytes: u64) -> Result<Self> {
        let upload = context.borrow_buffer(UPLOAD, bytes.max(context.limits.batch_bytes))?;
        let arena = context.borrow_buffer(STORAGE, 2 * upload.size())?;
        let mapped = upload.get_mapped_range_mut(..).map_err(|_| lost())?;
        Ok(Self {
            free: 0..upload.size(),
            upload,
            mapped,
            arena,
            commands: Vec::new(),
            readbacks: Vec::new(),
        })
    }

    pub fn fits(&self, bytes: u64) -> bool {
        bytes <= self.free.end - self.free.start
    }

    /// Reserves `bytes` of the front at a multiple of `alignment`, and tells where.
    pub fn reserve(&mut self, bytes: u64, alignment: u64) -> u64 {
        let start = self.free.start.next_multiple_of(alignment);
        self.free.start = start + bytes.next_multiple_of(4);
        start
    }

    /// Fills bytes that were reserved.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        self.mapped.slice(offset as usize..offset as usize + bytes.len()).copy_from_slice(bytes);
    }

    /// Copies whole words from the host.
    pub fn upload(&mut self, to: Place<'_>, bytes: &[u8]) {
        let len = bytes.len() as u64;
        self.free.end -= len;
        self.write(self.free.end, bytes);
        let (from, to) = ((self.upload.clone(), self.free.end), (to.buffer.clone(), to.offset));
        self.commands.push(Command::Copy { from, to, len });
    }

    /// Copies whole words between two different buffers.
    pub fn copy(&mut self, to: Place<'_>, from: Place<'_>, len: u64) {
        let (from, to) = ((from.buffer.clone(), from.offset), (to.buffer.clone(), to.offset));
        self.commands.push(Command::Copy { from, to, len });
    }

    /// Where in the arena a step's spills start. Each step overwrites those of the last.
    pub fn spill_start(&self) -> u64 {
        self.upload.size()
    }

    /// Copies whole words to this byte of the arena.
    pub fn spill(&mut self, offset: u64, from: Place<'_>, len: u64) {
        self.copy(Place { buffer: &self.arena.clone(), offset }, from, len);
    }

    pub fn dispatch(&mut self, dispatch: Dispatch) {
        self.commands.push(Command::Dispatch(dispatch));
    }

    /// Copies whole words to the start of `readback`, which is mapped after the batch has run.
    pub fn read_back(&mut self, readback: &wgpu::Buffer, from: Place<'_>, len: u64) -> Mapping {
        let mapping = Mapping::default();
        self.copy(Place { buffer: readback, offset: 0 }, from, len);
        self.readbacks.push((readback.clone(), len, mapping.clone()));
        mapping
    }

    /// Submits the batch. The mapping is done when it, and all work before it, has completed.
    pub fn submit(self, context: &Context) -> Result<Mapping> {
        let Self { upload, mapped, arena, free, commands, readbacks } = self;
        drop(mapped);
        let completion = Mapping::default();
        let submission = checked(&context.device, || {
            upload.unmap();
            let mut encoder = context
                .device
                .create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("allfold") });
            // Never empty, so that mapping the upload buffer again waits for this submission.
            encoder.copy_buffer_to_buffer(&upload, 0, &arena, 0, free.start.max(4));
            encode(context, &mut encoder, &arena, &commands);
            encoder.map_buffer_on_submit(&upload, MapMode::Write, .., completion.callback());
            for (buffer, len, mapping) in &readbacks {
                encoder.map_buffer_on_submit(buffer, MapMode::Read, ..*len, mapping.callback());
            }
            context.queue.submit([encoder.finish()])
        })?;
        submission.ok_or_else(lost)?;
        context.pool.give(upload, Some(completion.clone()));
        context.pool.give(arena, None);
        Ok(completion)
    }
}

fn encode(context: &Context, encoder: &mut wgpu::CommandEncoder, arena: &wgpu::Buffer, commands: &[Command]) {
    // Dispatches in a row share a pass.
    let mut open_pass = None;
    for command in commands {
        match command {
            Command::Copy { from, to, len } => {
                drop(open_pass.take());
                encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *len);
            }
            Command::Dispatch(dispatch) => {
                let pass = open_pass
                    .get_or_insert_with(|| encoder.begin_compute_pass(&Default::default()).forget_lifetime());
                pass.set_pipeline(&dispatch.pipeline.compute);
                pass.set_bind_group(0, &bind(context, arena, dispatch), &[]);
                let rows = dispatch.workgroups.div_ceil(context.limits.workgroups);
                pass.dispatch_workgroups(dispatch.workgroups.div_ceil(rows), rows, 1);
            }
        }
    }
}

fn bind(context: &Context, arena: &wgpu::Buffer, dispatch: &Dispatch) -> wgpu::BindGroup {
    let slots = (0..dispatch.pipeline.slots).map(|slot| match dispatch.windows.get(slot) {
        Some(Window { buffer, bytes }) => (buffer, bytes.start, bytes.end - bytes.start),
        None => (&context.placeholder, slot as u64 * context.limits.alignment, 4),
    });
    let bindings = [(arena, dispatch.step, arena.size() - dispatch.step)].into_iter().chain(slots);
    let entry = |(binding, (buffer, offset, size))| wgpu::BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer,
            offset,
            size: NonZeroU64::new(size),
        }),
    };
    let entries: SmallVec<[_; 4]> = (0..).zip(bindings).map(entry).collect();
    context.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: Some("allfold"),
        layout: &dispatch.pipeline.layout,
        entries: &entries,
    })
}
