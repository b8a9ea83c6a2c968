// A signed integer of up to 32 bits.

alias Value = i32;

fn widen(bits: Bits) -> Value {
    return extractBits(bitcast<i32>(bits[0]), 0u, LANE_BITS);
}

fn narrow(value: Value) -> Bits {
    return Bits(bitcast<u32>(value));
}
