// What the formats that fold in a u32 share.

alias Value = u32;

fn from_words(low: u32, high: u32) -> Value {
    return low;
}

fn leading_zeros(value: Value) -> u32 {
    return countLeadingZeros(value);
}
