// Any byte is read as 0 or 1, and only those are written.

fn widen(bits: Bits) -> Value {
    return min(bits[0], 1u);
}

fn narrow(value: Value) -> Bits {
    return Bits(min(value, 1u));
}
