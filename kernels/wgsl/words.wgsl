// The entry point that takes any step, for short ones and for the ends of long ones.
//
// WGSL addresses memory in 32-bit words. A unit is one word that holds LANES short elements, or the
// WORDS words of a long one. An operand may start at another byte of its word than the destinations
// do, and is shifted into line.
//
// The host writes `read_word` and `write_word`, for its buffers.

fn operation() -> u32 {
    return job.operation;
}

fn ending() -> u32 {
    return job.ending;
}

fn load(index: u32, unit: u32) -> Bits {
    let origin = place(index);
    let first = origin.index + unit * WORDS;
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
    let first = origin.index + unit * WORDS;
    var bits = result;
    let mask = select(~0u, job.first_mask, unit == 0u) & select(~0u, job.last_mask, unit == job.units - 1u);
    if mask != ~0u {
        bits[0] = (bits[0] & mask) | (read_word(origin.slot, first) & ~mask);
    }
    for (var word = 0u; word < WORDS; word++) {
        write_word(origin.slot, first + word, bits[word]);
    }
}

fn bound_factor() -> Value {
    return element(load(job.operands + job.destinations, 0u), 0u);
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
