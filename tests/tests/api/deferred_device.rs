//! A user's own device that, like a GPU, does nothing until it is polled later.

use std::collections::{HashMap, VecDeque};

use allfold::{
    DType, Element, Host, HostKernel, RankDevice, ReduceOp, bytemuck,
    device::{Bindings, Combine, Download, Operand, Operands, Queue, Result, Span},
};

/// The commands that may wait before the device has no room.
const ROOM: usize = 2;

/// Host memory, reached only through commands that take effect one at a time, on every other poll.
#[derive(Clone, Copy)]
pub struct Deferred {
    /// Whether `f32` sums round towards zero, where the host's round to the nearest.
    pub truncates: bool,
}

impl<T: Element> RankDevice<T> for Deferred {
    type Buffer = [T];
    type Owned = Vec<T>;
    type Kernel = HostKernel<T>;
    type Queue<'a> = DeferredQueue<'a>;

    fn len(&self, buffer: &[T]) -> usize {
        buffer.len()
    }

    fn allocate(&self, len: usize) -> Result<Vec<T>> {
        Ok(bytemuck::zeroed_vec(len))
    }

    fn begin<'a>(&'a self, bindings: Bindings<'a, [T], HostKernel<T>>) -> Result<DeferredQueue<'a>> {
        let sums = matches!(bindings.combine, Some(Combine::Op(ReduceOp::Sum | ReduceOp::Avg)));
        Ok(DeferredQueue {
            is_exact: !self.truncates,
            truncates: self.truncates && sums && bindings.element == DType::F32.into(),
            host: Box::new(Host.begin(bindings)?),
            commands: VecDeque::new(),
            staging: HashMap::new(),
            downloads: 0,
            polls: 0,
        })
    }
}

/// Commands that are still waiting when it is dropped never happen.
pub struct DeferredQueue<'a> {
    is_exact: bool,
    truncates: bool,
    host: Box<dyn Queue + 'a>,
    commands: VecDeque<Command>,
    staging: HashMap<Download, Vec<u8>>,
    downloads: Download,
    polls: usize,
}

enum Command {
    Copy(Span, Source),
    Reduce(Span, Vec<Source>, Option<f64>),
    Scale(Span, Span, Option<f64>),
    Download(Download, Span),
}

enum Source {
    Local(Span),
    Uploaded(Vec<u8>),
}

impl Source {
    fn new(operand: Operand<'_>) -> Self {
        match operand {
            Operand::Local(span) => Self::Local(span),
            Operand::Remote(bytes) => Self::Uploaded(bytes.to_vec()),
            _ => panic!("an unknown kind of operand: {operand:?}"),
        }
    }

    fn operand(&self) -> Operand<'_> {
        match self {
            Self::Local(span) => Operand::Local(*span),
            Self::Uploaded(bytes) => Operand::Remote(bytes),
        }
    }
}

impl DeferredQueue<'_> {
    fn enqueue(&mut self, command: Command) -> Result<()> {
        self.commands.push_back(command);
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        self.polls += 1;
        let due = if self.polls.is_multiple_of(2) { self.commands.pop_front() } else { None };
        match due {
            None => Ok(()),
            Some(Command::Copy(to, from)) => self.host.copy(to, from.operand()),
            Some(Command::Scale(to, from, factor)) => self.host.scale(to, from, factor),
            Some(Command::Reduce(to, sources, divisor)) if self.truncates => {
                let sums = self.truncated_sums(to.len, &sources, divisor.unwrap_or(1.0));
                self.host.copy(to, Operand::Remote(bytemuck::cast_slice(&sums)))
            }
            Some(Command::Reduce(to, sources, divisor)) => {
                self.host.reduce(to, Operands::new(sources.len(), &|at| sources[at].operand()), divisor)
            }
            Some(Command::Download(download, from)) => {
                self.staging.insert(download, self.read(from).to_vec());
                Ok(())
            }
        }
    }

    fn read(&self, span: Span) -> &[u8] {
        self.host.memory(span).expect("the host's memory is at hand")
    }

    fn truncated_sums(&self, len: usize, sources: &[Source], divisor: f64) -> Vec<f32> {
        let sum_at = |offset: usize| {
            let terms = sources.iter().map(|source| match source {
                Source::Local(span) => self.read(*span),
                Source::Uploaded(bytes) => bytes,
            });
            let terms = terms.map(|bytes| bytemuck::pod_read_unaligned::<f32>(&bytes[offset..][..4]));
            let exact = terms.map(f64::from).sum::<f64>() / divisor;
            let surplus_bits = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
            f64::from_bits(exact.to_bits() >> surplus_bits << surplus_bits) as f32
        };
        (0..len).step_by(4).map(sum_at).collect()
    }
}

impl Queue for DeferredQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        self.enqueue(Command::Copy(to, Source::new(from)))
    }

    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()> {
        self.enqueue(Command::Reduce(to, operands.iter().map(Source::new).collect(), divisor))
    }

    fn scale(&mut self, to: Span, from: Span, factor: Option<f64>) -> Result<()> {
        self.enqueue(Command::Scale(to, from, factor))
    }

    fn is_staged(&self) -> bool {
        true
    }

    fn is_exact(&self) -> bool {
        self.is_exact
    }

    fn start_download(&mut self, from: Span) -> Result<Download> {
        self.downloads += 1;
        self.enqueue(Command::Download(self.downloads, from))?;
        Ok(self.downloads)
    }

    fn poll_download(&mut self, download: Download) -> Result<Option<&[u8]>> {
        self.advance()?;
        Ok(self.staging.get(&download).map(Vec::as_slice))
    }

    fn end_download(&mut self, download: Download) {
        assert!(self.staging.remove(&download).is_some(), "download {download} ended before it arrived");
    }

    fn has_room(&mut self) -> Result<bool> {
        if self.commands.len() >= ROOM {
            self.advance()?;
        }
        Ok(self.commands.len() < ROOM)
    }

    fn is_finished(&mut self) -> Result<bool> {
        self.advance()?;
        Ok(self.commands.is_empty())
    }
}
