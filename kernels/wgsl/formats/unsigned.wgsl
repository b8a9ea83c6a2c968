// An unsigned integer of up to 32 bits, or the bits of an f32.

fn widen(bits: Bits) -> Value {
    return bits[0];
}

fn narrow(value: Value) -> Bits {
    return Bits(extractBits(value, 0u, LANE_BITS));
}
