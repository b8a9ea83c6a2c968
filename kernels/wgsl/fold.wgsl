// The one entry point: destinations = finish(((a ∘ b) ∘ c) ∘ …). With one operand it is a copy.
//
// WGSL addresses memory in 32-bit words. Each invocation owns a *unit* of the destinations: one word
// that holds LANES short elements, or the WORDS words of a long one. An operand may start at another
// byte of its word than they do, and is shifted into line.
//
// The rest of a shader gives LANES and WORDS; `read_word` and `write_word`, for its buffers; a format
// (`Value`, `widen`, `narrow`); and an arithmetic (`operate`, `finish`).

alias Bits = array<u32, WORDS>;

const LANE_BITS = 32u / LANES;

// Values of `Step.ending`.
const KEEP = 0u;
const DIVIDE = 1u;
const MULTIPLY = 2u;
// By the element at the place after the destinations.
const MULTIPLY_BY_ELEMENT = 3u;

// Values of `Step.operation`.
const SUM = 0u;
const PRODUCT = 1u;
const MINIMUM = 2u;
const MAXIMUM = 3u;
const AND = 4u;
const OR = 5u;
const XOR = 6u;

struct Step {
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
    // A `Place` for each operand and then each destination, then the bytes that are in slot 0.
    words: array<u32>,
}

@group(0) @binding(0) var<storage, read> job: Step;

// Where unit 0 starts: a binding, a word of it, and a bit of that word.
struct Place {
    slot: u32,
    word: u32,
    shift: u32,
}

fn place(index: u32) -> Place {
    return Place(job.words[3u * index], job.words[3u * index + 1u], job.words[3u * index + 2u]);
}

fn load(index: u32, unit: u32) -> Bits {
    let origin = place(index);
    let first = origin.word + unit * WORDS;
    var bits: Bits;
    for (var word = 0u; word < WORDS; word++) {
        bits[word] = read_word(origin.slot, first + word);
    }
    if WORDS == 1u && origin.shift != 0u {
        bits[0] = (bits[0] >> origin.shift) | (read_word(origin.slot, first + 1u) << (32u - origin.shift));
    }
    return bits;
}

fn store(index: u32, unit: u32, result: Bits) {
    let origin = place(index);
    let first = origin.word + unit * WORDS;
    var bits = result;
    let mask = select(~0u, job.first_mask, unit == 0u) & select(~0u, job.last_mask, unit == job.units - 1u);
    if mask != ~0u {
        bits[0] = (bits[0] & mask) | (read_word(origin.slot, first) & ~mask);
    }
    for (var word = 0u; word < WORDS; word++) {
        write_word(origin.slot, first + word, bits[word]);
    }
}

fn element(unit: Bits, lane: u32) -> Value {
    var bits = unit;
    bits[0] = extractBits(bits[0], lane * LANE_BITS, LANE_BITS);
    return widen(bits);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn fold(@builtin(global_invocation_id) invocation: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let unit = invocation.y * grid.x * WORKGROUP_SIZE + invocation.x;
    if unit >= job.units {
        return;
    }
    var folded: array<Value, LANES>;
    for (var operand = 0u; operand < job.operands; operand++) {
        let bits = load(operand, unit);
        for (var lane = 0u; lane < LANES; lane++) {
            var value = element(bits, lane);
            if operand > 0u {
                value = operate(folded[lane], value);
            }
            folded[lane] = value;
        }
    }
    var result: Bits;
    for (var lane = 0u; lane < LANES; lane++) {
        let earlier_lanes = result[0];
        result = narrow(finish(folded[lane]));
        result[0] = insertBits(earlier_lanes, result[0], lane * LANE_BITS, LANE_BITS);
    }
    for (var destination = 0u; destination < job.destinations; destination++) {
        store(job.operands + destination, unit, result);
    }
}
