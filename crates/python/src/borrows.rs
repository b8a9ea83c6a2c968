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
    call::{Buffers, Call, Op, Options},
    devices::Device,
    errors::invalid,
    memory::{
        Access, ClaimTable, Claims, Copies, Footprint, Guard, Item, LastBegun, Place, Region, Staging,
        Strided, View,
    },
    values::{Factor, PremulSum, dtype_named, dtype_names, op_named},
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
    footprint: Footprint,
    is_written: bool,
    guard: Guard,
    is_copied: bool,
}

impl Borrowed {
    /// Whether two arrays of one call get in each other's way, if one of them is written. A copy is made before
    /// the call writes anything, and brought back after it has read everything.
    fn clashes_with(&self, other: &Self) -> bool {
        ((self.is_written && other.is_written) || !(self.is_copied || other.is_copied))
            && self.footprint.may_overlap(other.footprint)
    }
}

pub struct Borrows {
    call: &'static str,
    pub rank: usize,
    size: usize,
    read_as: Option<DType>,
    stream: usize,
    /// The first array's, which all must share.
    pub item: Item,
    pub place: Place,
    /// Whether the call is given a buffer as an output, but only reads it.
    pub has_unwritten_output: bool,
    /// Whether the call touches its arrays outside its turn, so that it can share them with no other.
    is_exclusive: bool,
    /// What turns the call's result into what its method returns.
    pub finish: Option<Py<PyAny>>,
    pub copies: Copies,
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
            item: Item::Number(DType::U8),
            place: Place::Host,
            has_unwritten_output: false,
            is_exclusive: false,
            finish: None,
            copies: Copies::default(),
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
        View::of(object, &format_args!("{}: {name}", self.call), self.stream)
    }

    /// The type that the call reads an array as.
    #[inline]
    fn item(&self, name: Name, view: &View) -> PyResult<Item> {
        match &view.item {
            Ok(item) => Ok(self.read_as.map_or(*item, Item::Number)),
            Err(found) => {
                Err(self.refuse_type(format_args!("{name} holds {found}; the types are {}", dtype_names())))
            }
        }
    }

    /// Borrows an array, and returns its memory and the lengths of all its axes but the first.
    #[inline]
    pub fn borrow(
        &mut self,
        name: Name,
        object: &Object<'_>,
        is_written: bool,
    ) -> PyResult<(Region, Vec<usize>)> {
        let view = self.view(name, object)?;
        let (item, place) = (self.item(name, &view)?, view.place);
        match self.borrows.first().map(|first| first.name) {
            None => (self.item, self.place) = (item, place),
            Some(first) if item != self.item => {
                return Err(
                    self.refuse_type(format_args!("{name} holds {item}, but {first} holds {}", self.item))
                );
            }
            Some(first) if place.gpu() != self.place.gpu() => {
                return Err(self.refuse(format_args!("{name} is {place}, but {first} is {}", self.place)));
            }
            Some(_) => {}
        }
        self.keep(name, view, is_written)
    }

    #[inline(always)]
    fn keep(&mut self, name: Name, view: View, is_written: bool) -> PyResult<(Region, Vec<usize>)> {
        let View { region, place, is_writable, strided, row_shape, guard, .. } = view;
        if is_written && !is_writable {
            return Err(self.refuse(format_args!("{name} is read-only, and the call writes to it")));
        }
        let is_copied = strided.is_some();
        let (footprint, used) = match strided {
            Some(strided) => (strided.footprint(), self.stage(name, place, strided, is_written)?),
            None => (region.into(), region),
        };
        self.borrows.push(Borrowed { name, footprint, is_written, guard, is_copied });
        Ok((used, row_shape))
    }

    /// The memory of a copy, which is filled once the call has claimed the array.
    #[cold]
    fn stage(&mut self, name: Name, place: Place, array: Box<Strided>, is_written: bool) -> PyResult<Region> {
        if place != Place::Host {
            return Err(self.refuse(format_args!(
                "{name} is {place} and not contiguous in C order; pass a copy that is"
            )));
        }
        if is_written && array.repeats() {
            return Err(
                self.refuse(format_args!("the elements of {name} share memory, and the call writes to it"))
            );
        }
        let (copy, region) = Staging::new(array, is_written)
            .map_err(|error| self.refuse(format_args!("{name} needs a copy: {error}")))?;
        self.copies.own.push(copy);
        Ok(region)
    }

    /// For a call on values, to which the `dtype` option does not apply.
    pub fn ignore_dtype(&mut self) {
        self.read_as = None;
    }

    /// Takes the call's type and device from `like`, the name of a type or an array that is not used.
    pub fn like(&mut self, name: Name, like: &Object<'_>) -> PyResult<()> {
        if let Ok(dtype) = like.cast_exact::<PyString>() {
            self.item = Item::Number(dtype_named(dtype.to_str()?)?);
        } else {
            let view = self.view(name, like)?;
            (self.item, self.place) = (self.item(name, &view)?, view.place);
        }
        Ok(())
    }

    /// The call that finds extremes with their locations.
    pub fn locate(
        &mut self,
        values: &Object<'_>,
        locations: &Object<'_>,
        op: Option<&Object<'_>>,
    ) -> PyResult<Call> {
        let (values, name) = (self.write(ARRAY, values)?, Name("locations", None));
        let view = self.view(name, locations)?;
        if !matches!(view.item, Ok(Item::Number(DType::I64 | DType::U64))) {
            return Err(self.refuse_type("`locations` must hold int64 or uint64"));
        }
        let is_on_host = view.place == Place::Host && self.place == Place::Host;
        let locations = self.keep(name, view, true)?.0;
        if !is_on_host || (locations.bytes > 0 && !locations.address.is_multiple_of(align_of::<u64>())) {
            return Err(self.refuse("the arrays must be in host memory, and `locations` aligned"));
        }
        self.is_exclusive = true;
        let op = match self.op(op)? {
            Op::Builtin(op) => op,
            Op::PremulSum(_) => ReduceOp::PremulSum(1.0),
        };
        Ok(Call::Locate(values, locations, op))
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
            (first.footprint, second.footprint) = (Region::EMPTY.into(), whole.into());
        }
        Ok(Buffers::InPlace(whole))
    }

    /// [`Self::pair`] for a broadcast's root, which in place only reads.
    pub fn broadcast_source(&mut self, array: &Object<'_>, out: Option<&Object<'_>>) -> PyResult<Buffers> {
        let buffers = self.pair(array, out, Nesting::Same)?;
        if let Buffers::InPlace(_) = buffers {
            self.has_unwritten_output = true;
            self.borrows.iter_mut().for_each(|array| array.is_written = false);
            self.copies.own.iter_mut().for_each(|copy| copy.is_written = false);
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
                let bytes = counts.get(self.rank)?.checked_mul(self.item.size())?;
                let before =
                    counts[..self.rank].iter().try_fold(0, |sum: usize, &count| sum.checked_add(count))?;
                (before.checked_mul(self.item.size())?, bytes)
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
        let mut own = Self::new(self.call, self.rank, self.size, &Options::default());
        let (region, row_shape) = Self::borrow(&mut own, Name("indices", None), object, false)?;
        let Item::Number(dtype @ (DType::I64 | DType::U64)) = own.item else {
            return Err(self.refuse_type("`indices` must hold int64 or uint64"));
        };
        if own.place != Place::Host || !row_shape.is_empty() {
            return Err(self.refuse("`indices` must have one axis, and be in host memory"));
        }
        let _claims = own.claim(object.py(), table, None, true)?;
        let indices: Vec<u64> = allfold::bytemuck::pod_collect_to_vec::<u8, u64>(Host::span(region).borrow());
        match indices.iter().map(|&index| index as i64).find(|&index| dtype == DType::I64 && index < 0) {
            Some(index) => {
                Err(self.refuse(format_args!("`indices` holds {index}, and none may be negative")))
            }
            None => Ok((indices, dtype)),
        }
    }

    /// The operation, if the call's arrays have it.
    #[inline]
    pub fn op(&mut self, op: Option<&Object<'_>>) -> PyResult<Op> {
        match (self.read_op(op)?, self.item) {
            (_, item @ Item::Record(_)) => Err(self.refuse_type(format_args!(
                "{item} can be moved but not reduced; the types are {}",
                dtype_names()
            ))),
            (Op::Builtin(op), Item::Complex(_))
                if !matches!(op, ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PremulSum(_)) =>
            {
                Err(self.refuse(format_args!("complex numbers have no {op}")))
            }
            (op, _) => Ok(op),
        }
    }

    #[inline]
    fn read_op(&mut self, op: Option<&Object<'_>>) -> PyResult<Op> {
        let Some(op) = op else { return Ok(Op::Builtin(ReduceOp::Sum)) };
        if let Ok(name) = op.cast::<PyString>() {
            let name = name.to_str()?;
            let known = "sum, avg, prod, min, max, band, bor, bxor and allfold.PremulSum(factor)";
            let unknown =
                || self.refuse(format_args!("unknown operation {name:?}; the operations are {known}"));
            return op_named(name).map(Op::Builtin).ok_or_else(unknown);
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
        self.borrows.sort_unstable_by_key(|array| array.footprint.region.address);
        // The borrows so far, and the written ones, that may reach the next.
        let [mut all, mut written] = <[SmallVec<[&Borrowed; 2]>; 2]>::default();
        for array in &self.borrows {
            let rivals = if array.is_written { &mut all } else { &mut written };
            rivals.retain(|rival| rival.footprint.region.end() > array.footprint.region.address);
            if let Some(rival) = rivals.iter().find(|rival| rival.clashes_with(array)) {
                return Err(
                    self.refuse(format_args!("{} overlaps {}; pass a copy of one", array.name, rival.name))
                );
            }
            all.push(array);
            written.extend(array.is_written.then_some(array));
        }
        Ok(())
    }

    /// Claims the host arrays against other calls, and sees to the copies. `group` is set for a collective.
    #[inline]
    pub fn claim(
        &mut self,
        py: Python<'_>,
        table: &'static ClaimTable,
        group: Option<&LastBegun>,
        blocks: bool,
    ) -> PyResult<Claims> {
        let group = group.filter(|_| !self.is_exclusive);
        let accesses = self
            .borrows
            .iter()
            .map(|array| Access { footprint: array.footprint, is_written: array.is_written });
        let claim = || {
            table
                .claim(accesses.clone(), group.map(LastBegun::id), blocks)
                .map_err(|index| self.borrows[index].name)
        };
        let claims = claim().or_else(|_| self.claim_when_free(py, &claim))?;
        self.copies.fill(group.filter(|_| claims.is_queued));
        Ok(claims)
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
