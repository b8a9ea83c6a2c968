// A step is one dispatch: destinations = finish(((a ∘ b) ∘ c) ∘ …). With one operand it is a copy.
//
// The rest of a shader is an entry point (`fold`, `operation`, `ending`, `bound_factor`), a format
// (`Value`, `widen`, `narrow`) and an arithmetic (`operate`, `finish`). The host adds LANES, the
// short elements in a 32-bit word, and WORDS, the words of a long one.

alias Bits = array<u32, WORDS>;

const LANE_BITS = 32u / LANES;

// Values of `ending()`.
const KEEP = 0u;
const DIVIDE = 1u;
const MULTIPLY = 2u;
// By the element at the place after the destinations.
const MULTIPLY_BY_ELEMENT = 3u;

// Values of `operation()`.
const SUM = 0u;
const PRODUCT = 1u;
const MINIMUM = 2u;
const MAXIMUM = 3u;
const AND = 4u;
const OR = 5u;
const XOR = 6u;

struct Step {
    // A *unit* is the part of each destination that one invocation writes.
    units: u32,
    // The bits of the first and the last word that belong to the destinations.
    first_mask: u32,
    last_mask: u32,
    operation: u32,
    ending: u32,
    // The bits of the divisor or the factor, as an f32 or an f64.
    number_low: u32,
    number_high: u32,
    operands: u32,
    destinations: u32,
    // Slot 0: a `Place` for each operand and then each destination, then the operands that are staged.
    data: array<vec4u>,
}

@group(0) @binding(0) var<storage, read> job: Step;

// Where unit 0 starts: a binding, a word or a vector of it, and a bit of that.
struct Place {
    slot: u32,
    index: u32,
    shift: u32,
}

fn place(index: u32) -> Place {
    let fields = job.data[index];
    return Place(fields.x, fields.y, fields.z);
}

fn element(unit: Bits, lane: u32) -> Value {
    var bits = unit;
    bits[0] = extractBits(bits[0], lane * LANE_BITS, LANE_BITS);
    return widen(bits);
}
