// IEEE 754 arithmetic on the bits of an f32 or an f64, rounding to the nearest, ties to even.
//
// WGSL's own floats may flush subnormals, divide with an error of 2.5 units in the last place, and do
// anything with a NaN or an infinity. Integers give the host's bits on every adapter.
//
// The format gives `Value` as an unsigned integer, `leading_zeros` and `from_words`. The layout
// gives EXPONENT_BITS and the masks.

const WIDTH = 32u * WORDS;
const FRACTION_BITS = WIDTH - 1u - EXPONENT_BITS;
const BIAS = i32((1u << (EXPONENT_BITS - 1u)) - 1u);
// The bits below the last place of a significand whose leading one is the second highest bit.
const GUARD_BITS = EXPONENT_BITS - 1u;

const ZERO = Value(0);
const ONE = Value(1);

fn bit(index: u32) -> Value {
    return ONE << index;
}

// A finite magnitude: significand × 2^(exponent - BIAS - FRACTION_BITS).
struct Parts {
    exponent: i32,
    significand: Value,
}

fn parts(magnitude: Value) -> Parts {
    let exponent = max(i32(magnitude >> FRACTION_BITS), 1);
    return Parts(exponent, magnitude - (Value(exponent - 1) << FRACTION_BITS));
}

// The parts of a magnitude above zero, with a subnormal's leading one moved up to the usual place.
fn normal_parts(magnitude: Value) -> Parts {
    let raw = parts(magnitude);
    let shift = leading_zeros(raw.significand) - EXPONENT_BITS;
    return Parts(raw.exponent - i32(shift), raw.significand << shift);
}

// Shifts a value below SIGN right, and sets its lowest bit if any ones were lost.
fn shift_sticky(value: Value, distance: i32) -> Value {
    let shift = min(u32(distance), WIDTH - 1u);
    let kept = value >> shift;
    return kept | select(ZERO, ONE, (kept << shift) != value);
}

// The magnitude nearest to significand × 2^(exponent - BIAS - (WIDTH - 2)), for 0 < significand < SIGN.
fn nearest(exponent: i32, significand: Value) -> Value {
    let shift = leading_zeros(significand) - 1u;
    let normal = exponent - i32(shift);
    let guarded = shift_sticky(significand << shift, max(1 - normal, 0));
    let odd = (guarded >> GUARD_BITS) & ONE;
    let rounded = (guarded + bit(GUARD_BITS - 1u) - ONE + odd) >> GUARD_BITS;
    // The leading one adds 1 to the exponent, and so does a carry out of the rounding.
    let magnitude = (Value(max(normal, 1) - 1) << FRACTION_BITS) + rounded;
    return select(magnitude, INFINITY, normal > 2 * BIAS);
}

fn add(left: Value, right: Value) -> Value {
    let swap = (right & MAGNITUDE) > (left & MAGNITUDE);
    let large = select(left, right, swap);
    let small = select(right, left, swap);
    if (large & MAGNITUDE) >= INFINITY {
        return select(large, NAN, (large & MAGNITUDE) > INFINITY || small == (large ^ SIGN));
    }
    let a = parts(large & MAGNITUDE);
    let b = parts(small & MAGNITUDE);
    // One bit is left free for a carry.
    let base = a.significand << (GUARD_BITS - 1u);
    let aligned = shift_sticky(b.significand << (GUARD_BITS - 1u), a.exponent - b.exponent);
    let total = select(base + aligned, base - aligned, (left ^ right) >= SIGN);
    if total == ZERO {
        return left & right & SIGN;
    }
    return (large & SIGN) | nearest(a.exponent + 1, total);
}

// The upper half of the full product.
fn multiply_high(a: Value, b: Value) -> Value {
    let half_width = WIDTH / 2u;
    let low = bit(half_width) - ONE;
    let first = (a >> half_width) * (b & low) + (((a & low) * (b & low)) >> half_width);
    let second = (a & low) * (b >> half_width) + (first & low);
    return (a >> half_width) * (b >> half_width) + (first >> half_width) + (second >> half_width);
}

fn multiply(left: Value, right: Value) -> Value {
    let negative = (left ^ right) & SIGN;
    let x = left & MAGNITUDE;
    let y = right & MAGNITUDE;
    let has_zero = x == ZERO || y == ZERO;
    if x >= INFINITY || y >= INFINITY {
        return select(negative | INFINITY, NAN, x > INFINITY || y > INFINITY || has_zero);
    }
    if has_zero {
        return negative;
    }
    let a = normal_parts(x);
    let b = normal_parts(y);
    let p = a.significand << EXPONENT_BITS;
    let q = b.significand << GUARD_BITS;
    let significand = multiply_high(p, q) | select(ZERO, ONE, p * q != ZERO);
    return negative | nearest(a.exponent + b.exponent - BIAS + 1, significand);
}

fn divide(left: Value, right: Value) -> Value {
    let negative = (left ^ right) & SIGN;
    let x = left & MAGNITUDE;
    let y = right & MAGNITUDE;
    if x > INFINITY || y > INFINITY || (x == y && (x == ZERO || x == INFINITY)) {
        return NAN;
    }
    if x == INFINITY || y == ZERO {
        return negative | INFINITY;
    }
    if x == ZERO || y == INFINITY {
        return negative;
    }
    let a = normal_parts(x);
    let b = normal_parts(y);
    // Long division, by as many bits at a time as the remainder has free.
    var quotient = ZERO;
    var remainder = a.significand;
    for (var done = 0u; done < WIDTH - 2u; done += EXPONENT_BITS) {
        let shift = min(EXPONENT_BITS, WIDTH - 2u - done);
        let digit = (remainder << shift) / b.significand;
        remainder = (remainder << shift) - digit * b.significand;
        quotient = (quotient << shift) + digit;
    }
    return negative | nearest(a.exponent - b.exponent + BIAS, quotient | select(ZERO, ONE, remainder != ZERO));
}

// A key that orders numbers as unsigned integers, with -0 below +0.
fn order(value: Value) -> Value {
    return select(value | SIGN, ~value, value >= SIGN);
}

fn operate(left: Value, right: Value) -> Value {
    switch operation() {
        case PRODUCT: { return multiply(left, right); }
        case MINIMUM, MAXIMUM: {
            let chosen = select(left, right, (order(right) < order(left)) == (operation() == MINIMUM));
            return select(chosen, NAN, (left & MAGNITUDE) > INFINITY || (right & MAGNITUDE) > INFINITY);
        }
        default: { return add(left, right); }
    }
}

fn finish(value: Value) -> Value {
    var number = from_words(job.number_low, job.number_high);
    switch ending() {
        case KEEP: { return value; }
        case DIVIDE: { return divide(value, number); }
        default: {
            if ending() == MULTIPLY_BY_ELEMENT {
                number = bound_factor();
            }
            return multiply(value, number);
        }
    }
}
