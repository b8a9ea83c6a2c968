//! The arrays of one call: borrowed, checked against each other, and kept alive.

use std::{
    borrow::Borrow,
    fmt, thread,
    time::{Duration, Instant},
};

use allfold::{DType, Host, Message, ReduceOp};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyString};
use smallvec::SmallVec;

use crate::{
    call::{Buffers, Op, Options},
    devices::Device,
    errors::invalid,
    memory::{Access, ClaimTable, Claims, ForeignType, GroupId, Guard, Place, Region, View},
    values::{Factor, PremulSum, dtype_name, dtype_names},
};

/// How long a call waits for another that uses its arrays. A send that its receiver has answered may not
/// quite have ended, but a longer wait could be for a call that needs this one.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(1);

pub type Object<'py> = Bound<'py, PyAny>;

/// An argument, or an item of one, as errors name it.
#[derive(Clone, Copy)]
pub struct Name(pub &'static str, pub Option<usize>);

pub const ARRAY: Name = Name("array", None);
pub const OUT: Name = Name("out", None);

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(name, Some(index)) => write!(f, "`{name}[{index}]`"),
            Self(name, None) => write!(f, "`{name}`"),
        }
    }
}

/// How a call's input and output lie when it works in place.
pub enum Nesting<'a> {
    /// They are the same array.
    Same,
    /// The input is this rank's block of the output, whose blocks are equal or have these counts.
    InputWithin(Option<&'a [usize]>),
    /// The output is this rank's block of the input.
    OutputWithin(Option<&'a [usize]>),
}

struct Borrowed {
    name: Name,
    region: Region,
    is_written: bool,
    guard: Guard,
}

pub struct Borrows {
    call: &'static str,
    pub rank: usize,
    size: usize,
    read_as: Option<DType>,
    stream: usize,
    /// The first array's, which all must share.
    pub dtype: DType,
    pub place: Place,
    /// Whether the call is given a buffer as an output, but only reads it.
    pub has_unwritten_output: bool,
    borrows: SmallVec<[Borrowed; 2]>,
}

impl Borrows {
    #[inline]
    pub fn new(call: &'static str, rank: usize, size: usize, options: &Options) -> Self {
        let (read_as, stream) = (options.dtype, options.stream);
        Self {
            call,
            rank,
            size,
            read_as,
            stream,
            dtype: DType::U8,
            place: Place::Host,
            has_unwritten_output: false,
            borrows: SmallVec::new(),
        }
    }

    #[cold]
    pub fn refuse(&self, reason: impl fmt::Display) -> PyErr {
        invalid(format_args!("{}: {reason}", self.call))
    }

    #[cold]
    fn refuse_type(&self, reason: impl fmt::Display) -> PyErr {
        PyTypeError::new_err(format!("{}: {reason}", self.call))
    }

    #[inline]
    fn view(&self, name: Name, object: &Object<'_>) -> PyResult<View> {
        let view = View::of(object, &format_args!("{}: {name}", self.call), self.stream)?;
        if !view.is_contiguous {
            return Err(self.refuse(format_args!("{name} is not contiguous in C order; pass a copy that is")));
        }
        Ok(view)
    }

    /// Borrows an array, and returns its memory and the lengths of all its axes but the first.
    #[inline]
    pub fn borrow(
        &mut self,
        name: Name,
        object: &Object<'_>,
        is_written: bool,
    ) -> PyResult<(Region, Vec<usize>)> {
        let View { region, dtype, place, is_writable, row_shape, guard, .. } = self.view(name, object)?;
        let dtype = match (dtype, self.read_as) {
            (Ok(_) | Err(ForeignType::Complex), Some(dtype)) | (Ok(dtype), None) => dtype,
            (Err(ForeignType::Complex), None) => {
                let advice = "to add or move them, pass a view of their real type";
                return Err(self.refuse_type(format_args!("{name} holds complex numbers; {advice}")));
            }
            (Err(ForeignType::Other(found)), _) => {
                return Err(
                    self.refuse_type(format_args!("{name} holds {found}; the types are {}", dtype_names()))
                );
            }
        };
        if is_written && !is_writable {
            return Err(self.refuse(format_args!("{name} is read-only, and the call writes to it")));
        }
        match self.borrows.first().map(|first| first.name) {
            None => (self.dtype, self.place) = (dtype, place),
            Some(first) if dtype != self.dtype => {
                let (found, expected) = (dtype_name(dtype), dtype_name(self.dtype));
                return Err(
                    self.refuse_type(format_args!("{name} holds {found}, but {first} holds {expected}"))
                );
            }
            Some(first) if place.gpu() != self.place.gpu() => {
                return Err(self.refuse(format_args!("{name} is {place}, but {first} is {}", self.place)));
            }
            Some(_) => {}
        }
        self.borrows.push(Borrowed { name, region, is_written, guard });
        Ok((region, row_shape))
    }

    #[inline]
    pub fn read(&mut self, name: Name, object: &Object<'_>) -> PyResult<Region> {
        Ok(self.borrow(name, object, false)?.0)
    }

    #[inline]
    pub fn write(&mut self, name: Name, object: &Object<'_>) -> PyResult<Region> {
        Ok(self.borrow(name, object, true)?.0)
    }

    /// The buffers of a collective, which is in place with no `out`, or with one that is nested so.
    #[inline]
    pub fn pair(
        &mut self,
        array: &Object<'_>,
        out: Option<&Object<'_>>,
        nesting: Nesting,
    ) -> PyResult<Buffers> {
        let Some(out) = out else { return self.write(ARRAY, array).map(Buffers::InPlace) };
        let (input, output) = (self.read(ARRAY, array)?, self.write(OUT, out)?);
        let whole = match nesting {
            Nesting::Same if input == output => output,
            Nesting::InputWithin(counts) if self.own_block(output, counts) == Some(input) => output,
            Nesting::OutputWithin(counts) if self.own_block(input, counts) == Some(output) => input,
            _ => return Ok(Buffers::Into(input, output)),
        };
        if let [.., first, second] = &mut self.borrows[..] {
            (first.region, second.region) = (Region::EMPTY, whole);
        }
        Ok(Buffers::InPlace(whole))
    }

    /// [`Self::pair`] for a broadcast's root, which in place only reads.
    pub fn broadcast_source(&mut self, array: &Object<'_>, out: Option<&Object<'_>>) -> PyResult<Buffers> {
        let buffers = self.pair(array, out, Nesting::Same)?;
        if let Buffers::InPlace(_) = buffers {
            self.has_unwritten_output = true;
            self.borrows.iter_mut().for_each(|array| array.is_written = false);
        }
        Ok(buffers)
    }

    /// The buffers of a rank that only sends.
    pub fn input_only(&mut self, array: &Object<'_>) -> PyResult<Buffers> {
        Ok(Buffers::Into(self.read(ARRAY, array)?, Region::EMPTY))
    }

    /// The buffers of a rank that only receives.
    pub fn output_only(&mut self, array: Option<&Object<'_>>, out: Option<&Object<'_>>) -> PyResult<Buffers> {
        let target = out.map(|out| (OUT, out)).or(array.map(|array| (ARRAY, array)));
        let (name, object) =
            target.ok_or_else(|| self.refuse("this rank needs `array` or `out` to receive in"))?;
        self.write(name, object).map(Buffers::InPlace)
    }

    fn own_block(&self, whole: Region, counts: Option<&[usize]>) -> Option<Region> {
        let (offset, bytes) = match counts {
            Some(counts) => {
                let bytes = counts.get(self.rank)?.checked_mul(self.dtype.size())?;
                let before =
                    counts[..self.rank].iter().try_fold(0, |sum: usize, &count| sum.checked_add(count))?;
                (before.checked_mul(self.dtype.size())?, bytes)
            }
            None => (whole.bytes / self.size * self.rank, whole.bytes / self.size),
        };
        Some(Region { address: whole.address.checked_add(offset)?, bytes })
    }

    pub fn messages(
        &mut self,
        name: &'static str,
        messages: &[(Object<'_>, usize, u64)],
        are_written: bool,
    ) -> PyResult<Vec<Message<Region>>> {
        let message = |(index, (array, peer, tag)): (usize, &(Object<'_>, usize, u64))| {
            Ok(Message::new(self.borrow(Name(name, Some(index)), array, are_written)?.0, *peer, *tag))
        };
        messages.iter().enumerate().map(message).collect()
    }

    /// A copy of a sparse array's indices, and their type.
    pub fn indices(&self, object: &Object<'_>, table: &'static ClaimTable) -> PyResult<(Vec<u64>, DType)> {
        let view = self.view(Name("indices", None), object)?;
        let Ok(dtype @ (DType::I64 | DType::U64)) = view.dtype else {
            return Err(self.refuse_type("`indices` must hold int64 or uint64"));
        };
        if view.place != Place::Host || !view.row_shape.is_empty() {
            return Err(self.refuse("`indices` must have one axis, and be in host memory"));
        }
        let access = Access { region: view.region, is_written: false };
        let claim = || table.claim([access].into_iter(), None, true).map_err(|_| Name("indices", None));
        let _claims = claim().or_else(|_| self.claim_when_free(object.py(), &claim))?;
        let indices: Vec<u64> =
            allfold::bytemuck::pod_collect_to_vec::<u8, u64>(Host::span(view.region).borrow());
        match indices.iter().map(|&index| index as i64).find(|&index| dtype == DType::I64 && index < 0) {
            Some(index) => {
                Err(self.refuse(format_args!("`indices` holds {index}, and none may be negative")))
            }
            None => Ok((indices, dtype)),
        }
    }

    #[inline]
    pub fn op(&mut self, op: Option<&Object<'_>>) -> PyResult<Op> {
        let Some(op) = op else { return Ok(Op::Builtin(ReduceOp::Sum)) };
        if let Ok(name) = op.cast::<PyString>() {
            return Ok(Op::Builtin(match name.to_str()? {
                "sum" => ReduceOp::Sum,
                "avg" => ReduceOp::Avg,
                "prod" => ReduceOp::Prod,
                "min" => ReduceOp::Min,
                "max" => ReduceOp::Max,
                "band" => ReduceOp::Band,
                "bor" => ReduceOp::Bor,
                "bxor" => ReduceOp::Bxor,
                other => {
                    let known = "sum, avg, prod, min, max, band, bor, bxor and allfold.PremulSum(factor)";
                    return Err(
                        self.refuse(format_args!("unknown operation {other:?}; the operations are {known}"))
                    );
                }
            }));
        }
        match op.cast::<PremulSum>().map(|premul_sum| &premul_sum.get().0) {
            Ok(Factor::Number(factor)) => Ok(Op::Builtin(ReduceOp::PremulSum(*factor))),
            Ok(Factor::Array(factor)) => {
                self.read(Name("factor", None), factor.bind(op.py())).map(Op::PremulSum)
            }
            Err(_) => Err(self.refuse_type(format_args!(
                "`op` must be a name such as \"sum\", or a PremulSum, not {}",
                op.get_type().name()?
            ))),
        }
    }

    /// Fails if anything that is written shares memory with another array of the call.
    #[inline]
    pub fn check_apart(&mut self) -> PyResult<()> {
        if self.borrows.len() < 2 {
            return Ok(());
        }
        self.borrows.sort_unstable_by_key(|array| array.region.address);
        // Of the borrows so far, and of the written ones, those that reach furthest.
        let (mut furthest, mut furthest_written): (Option<&Borrowed>, Option<&Borrowed>) = (None, None);
        for array in self.borrows.iter().filter(|array| array.region.bytes > 0) {
            let rival = if array.is_written { furthest } else { furthest_written };
            if let Some(rival) = rival.filter(|rival| rival.region.end() > array.region.address) {
                return Err(
                    self.refuse(format_args!("{} overlaps {}; pass a copy of one", array.name, rival.name))
                );
            }
            if furthest.is_none_or(|furthest| furthest.region.end() < array.region.end()) {
                furthest = Some(array);
            }
            if array.is_written {
                furthest_written = Some(array);
            }
        }
        Ok(())
    }

    /// Claims the host arrays against other calls. `group` is set for a collective.
    #[inline]
    pub fn claim(
        &self,
        py: Python<'_>,
        table: &'static ClaimTable,
        group: Option<GroupId>,
        blocks: bool,
    ) -> PyResult<Claims> {
        let accesses =
            self.borrows.iter().map(|array| Access { region: array.region, is_written: array.is_written });
        let claim = || table.claim(accesses.clone(), group, blocks).map_err(|index| self.borrows[index].name);
        claim().or_else(|_| self.claim_when_free(py, &claim))
    }

    #[cold]
    fn claim_when_free(&self, py: Python<'_>, claim: &dyn Fn() -> Result<Claims, Name>) -> PyResult<Claims> {
        let start = Instant::now();
        loop {
            py.detach(|| thread::sleep(Duration::from_micros(100)));
            py.check_signals()?;
            match claim() {
                Ok(claims) => return Ok(claims),
                Err(name) if start.elapsed() > CONFLICT_TIMEOUT => {
                    return Err(self.refuse(format_args!(
                        "{name} overlaps an array of another call in flight, and one of them writes to it; \
                         wait for that call, or pass a copy"
                    )));
                }
                Err(_) => {}
            }
        }
    }

    pub fn take_guards(&mut self) -> Vec<Guard> {
        self.borrows.drain(..).map(|array| array.guard).collect()
    }
}
