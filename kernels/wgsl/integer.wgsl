// The built-in operations on integers, which wrap, and on bools as 0 and 1.

fn operate(left: Value, right: Value) -> Value {
    switch operation() {
        case PRODUCT: { return left * right; }
        case MINIMUM: { return select(left, right, right < left); }
        case MAXIMUM: { return select(left, right, right > left); }
        case AND: { return left & right; }
        case OR: { return left | right; }
        case XOR: { return left ^ right; }
        default: { return left + right; }
    }
}

fn finish(value: Value) -> Value {
    return value;
}
