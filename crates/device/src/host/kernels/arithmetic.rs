//! The operations on single values, written so that they compile without branches.

use bytemuck::Pod;

/// A value that operations work on.
pub trait Number: Pod {
    /// Whether a reduction of these may be divided.
    const DIVISIBLE: bool = false;

    /// `self / divisor`, in this type's precision.
    #[inline(always)]
    fn divided(self, _divisor: f64) -> Self {
        self
    }

    /// `self`, with every NaN replaced by the same one.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

/// `left ∘ right`.
pub trait Operation<N> {
    fn apply(left: N, right: N) -> N;
}

pub struct Sum;
pub struct Product;
pub struct Min;
pub struct Max;
pub struct And;
pub struct Or;
pub struct Xor;

macro_rules! operations {
    ($number:ty, |$left:ident, $right:ident| { $($operation:ident => $result:expr,)* }) => {$(
        impl Operation<$number> for $operation {
            #[inline(always)]
            fn apply($left: $number, $right: $number) -> $number {
                $result
            }
        }
    )*};
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Number for $integer {}

        operations!($integer, |left, right| {
            Sum => left.wrapping_add(right),
            Product => left.wrapping_mul(right),
            Min => left.min(right),
            Max => left.max(right),
        });
    )*};
}

macro_rules! floats {
    ($($float:ident)*) => {$(
        impl Number for $float {
            const DIVISIBLE: bool = true;

            #[inline(always)]
            fn divided(self, divisor: f64) -> Self {
                self / divisor as $float
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                // Chosen as integers: the compiler may swap one float NaN for another.
                Self::from_bits(if self.is_nan() { Self::NAN.to_bits() } else { self.to_bits() })
            }
        }

        operations!($float, |left, right| {
            Sum => left + right,
            Product => left * right,
            Min => {
                // The two picks differ only for zeros of both signs and for a NaN. Their bits
                // together are then -0, or a NaN.
                let one = if left < right { left } else { right };
                let other = if right < left { right } else { left };
                $float::from_bits(one.to_bits() | other.to_bits())
            },
            Max => -Min::apply(-left, -right),
        });
    )*};
}

integers!(i8 i16 i32 i64 u8 u16 u32 u64);
floats!(f32 f64);
operations!(u8, |left, right| {
    And => left & right,
    Or => left | right,
    Xor => left ^ right,
});
