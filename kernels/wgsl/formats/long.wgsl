// A 64-bit integer, or the bits of an f64. `Value` is u64 or i64.

fn from_words(low: u32, high: u32) -> Value {
    return Value(u64(low) | (u64(high) << 32u));
}

// Vulkan counts only the bits of 32-bit integers.
fn leading_zeros(value: Value) -> u32 {
    let words = narrow(value);
    return select(countLeadingZeros(words[1]), 32u + countLeadingZeros(words[0]), words[1] == 0u);
}

fn widen(bits: Bits) -> Value {
    return from_words(bits[0], bits[1]);
}

fn narrow(value: Value) -> Bits {
    return Bits(u32(u64(value) & 0xfffffffflu), u32(u64(value) >> 32u));
}
