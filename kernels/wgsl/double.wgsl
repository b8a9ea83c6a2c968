// The layout of an f64. They are literals because naga cannot compute 64-bit constants.

const EXPONENT_BITS = 11u;
const SIGN = 0x8000000000000000lu;
const MAGNITUDE = 0x7ffffffffffffffflu;
const INFINITY = 0x7ff0000000000000lu;
const NAN = 0x7ff8000000000000lu;
