// The upper half of an f32, folded as that f32's bits.

fn widen(bits: Bits) -> Value {
    return bits[0] << 16u;
}

fn narrow(value: Value) -> Bits {
    let rounded = (value + 0x7fffu + ((value >> 16u) & 1u)) >> 16u;
    return Bits(select(rounded, 0x7fc0u, (value & 0x7fffffffu) > 0x7f800000u));
}
