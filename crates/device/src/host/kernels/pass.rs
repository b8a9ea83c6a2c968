//! The one loop behind every built-in reduction.
#![allow(unsafe_code)]

use super::{
    arithmetic::{Number, Operation},
    format::Format,
};

/// `to = (left ∘ right) / divisor`, with a copy in `slot`. The bytes may be at any alignment.
pub struct Pass<'a> {
    pub to: &'a mut [u8],
    /// `None` is the destination itself, here and in `right`.
    pub left: Option<&'a [u8]>,
    pub right: Option<&'a [u8]>,
    pub divisor: Option<f64>,
    pub slot: Option<&'a mut [u8]>,
}

impl<'a> Pass<'a> {
    #[inline]
    pub fn new(to: &'a mut [u8], left: Option<&'a [u8]>, right: Option<&'a [u8]>) -> Self {
        Self { to, left, right, divisor: None, slot: None }
    }
}

/// The formats and the operation of a pass.
pub trait PassTypes {
    type Value: Number;
    type Left: Format<Value = Self::Value>;
    type Right: Format<Value = Self::Value>;
    type To: Format<Value = Self::Value>;
    type Operation: Operation<Self::Value>;
}

impl<Left, Right, To, Op> PassTypes for (Left, Op, Right, To)
where
    To: Format,
    Left: Format<Value = To::Value>,
    Right: Format<Value = To::Value>,
    Op: Operation<To::Value>,
{
    type Value = To::Value;
    type Left = Left;
    type Right = Right;
    type To = To;
    type Operation = Op;
}

type Stored<F> = <F as Format>::Stored;

/// Runs `pass` in blocks of `LANES`. Panics unless all its slices hold as many elements.
///
/// A block is read whole before it is written, so one loop on pointers serves whichever operand is
/// the destination, and the compiler needs no proof that they are apart to vectorise it.
#[inline(always)]
pub fn run<R: PassTypes, const LANES: usize>(pass: &mut Pass<'_>) {
    let len = pass.to.len();
    let count = len / size_of::<Stored<R::To>>();
    assert!(
        pass.left.map_or(len, <[u8]>::len) == count * size_of::<Stored<R::Left>>()
            && pass.right.map_or(len, <[u8]>::len) == count * size_of::<Stored<R::Right>>()
            && pass.slot.as_deref().map_or(len, <[u8]>::len) == len
    );
    let to = pass.to.as_mut_ptr();
    let left = pass.left.map_or(to.cast_const(), <[u8]>::as_ptr).cast::<Stored<R::Left>>();
    let right = pass.right.map_or(to.cast_const(), <[u8]>::as_ptr).cast::<Stored<R::Right>>();
    let slot = pass.slot.as_deref_mut().map(|slot| slot.as_mut_ptr().cast::<Stored<R::To>>());
    let to = to.cast::<Stored<R::To>>();
    let divisor = if R::Value::DIVISIBLE { pass.divisor } else { None };

    let mut index = 0;
    while count - index >= LANES {
        // SAFETY: every pointer is to `count` elements, of which `LANES` or more follow `index`.
        // They are plain data, and are accessed unaligned.
        unsafe {
            let left = R::Left::widen_block(left.add(index).cast::<[_; LANES]>().read_unaligned());
            let right = R::Right::widen_block(right.add(index).cast::<[_; LANES]>().read_unaligned());
            let result = R::To::narrow_block(combine::<R, LANES>(left, right, divisor));
            to.add(index).cast::<[_; LANES]>().write_unaligned(result);
            if let Some(slot) = slot {
                slot.add(index).cast::<[_; LANES]>().write_unaligned(result);
            }
        }
        index += LANES;
    }
    while index < count {
        // SAFETY: as above, for the one element at `index`.
        unsafe {
            let left = R::Left::widen(left.add(index).read_unaligned());
            let right = R::Right::widen(right.add(index).read_unaligned());
            let result = R::To::narrow(combine::<R, 1>([left], [right], divisor)[0]);
            to.add(index).write_unaligned(result);
            if let Some(slot) = slot {
                slot.add(index).write_unaligned(result);
            }
        }
        index += 1;
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "iterators are slow in lightly optimised builds")]
fn combine<R: PassTypes, const LANES: usize>(
    mut values: [R::Value; LANES],
    right: [R::Value; LANES],
    divisor: Option<f64>,
) -> [R::Value; LANES] {
    for lane in 0..LANES {
        values[lane] = R::Operation::apply(values[lane], right[lane]);
    }
    if let Some(divisor) = divisor {
        for lane in 0..LANES {
            values[lane] = R::To::saturate(values[lane].divided(divisor));
        }
    }
    for lane in 0..LANES {
        values[lane] = values[lane].canonical();
    }
    values
}
