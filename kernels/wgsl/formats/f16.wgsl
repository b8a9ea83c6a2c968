// IEEE half precision, folded as the bits of an f32. Converting by integers needs no adapter feature.

// The fraction bits that only an f32 has.
const EXTRA_BITS = 13u;
// The difference between the two exponent biases.
const REBIAS = 127u - 15u;
const HALF_INFINITY = 0x7c00u;
const HALF_NAN = 0x7e00u;
const SINGLE_INFINITY = 0x7f800000u;

fn widen(bits: Bits) -> Value {
    let negative = (bits[0] & 0x8000u) << 16u;
    let magnitude = (bits[0] & 0x7fffu) << EXTRA_BITS;
    if magnitude == 0u {
        return negative;
    }
    if magnitude >= HALF_INFINITY << EXTRA_BITS {
        return negative | SINGLE_INFINITY | magnitude;
    }
    // A subnormal's leading one moves up into the exponent.
    let shift = max(countLeadingZeros(magnitude), 8u) - 8u;
    return negative | ((magnitude << shift) + ((REBIAS - shift) << 23u));
}

fn narrow(value: Value) -> Bits {
    let magnitude = value & 0x7fffffffu;
    if magnitude > SINGLE_INFINITY {
        return Bits(HALF_NAN);
    }
    let exponent = magnitude >> 23u;
    let significand = (magnitude & 0x7fffffu) | 0x800000u;
    let normal = max(exponent, REBIAS + 1u);
    // Past 25, everything rounds to zero.
    let shift = min(EXTRA_BITS + normal - exponent, 25u);
    let rounded = (significand + (1u << (shift - 1u)) - 1u + ((significand >> shift) & 1u)) >> shift;
    // A finite average stays finite.
    let limit = select(HALF_INFINITY, HALF_INFINITY - 1u, ending() == DIVIDE && magnitude < SINGLE_INFINITY);
    return Bits(((value >> 16u) & 0x8000u) | min(((normal - REBIAS - 1u) << 10u) + rounded, limit));
}
