// The entry point for the long middle of a step. A unit is an aligned vector of 16 bytes, and an
// element has at most 8.
//
// The host writes `operation`, `ending` and `fold_vector` for each kind of step, so that nothing is
// chosen at run time.

// The 16 bytes that start `shift` bits into `low` and go on in `high`.
fn shifted(low: vec4u, high: vec4u, shift: u32) -> vec4u {
    let by_two = (shift & 64u) != 0u;
    let front = select(low, vec4(low.zw, high.xy), by_two);
    let back = select(high.xy, high.zw, by_two);
    let by_one = (shift & 32u) != 0u;
    let words = select(front, vec4(front.yzw, back.x), by_one);
    let next = vec4(words.yzw, select(back.x, back.y, by_one));
    let bits = shift & 31u;
    // In two goes, since a shift by 32 is one by 0.
    return (words >> vec4(bits)) | ((next << vec4(31u - bits)) << vec4(1u));
}

fn extract(vector: vec4u, index: u32) -> Value {
    let first = index / LANES * WORDS;
    var bits: Bits;
    bits[0] = vector[first];
    bits[WORDS - 1u] = vector[first + WORDS - 1u];
    return element(bits, index % LANES);
}

fn insert(vector: vec4u, index: u32, value: Value) -> vec4u {
    let first = index / LANES * WORDS;
    let bits = narrow(value);
    let word = insertBits(vector[first], bits[0], index % LANES * LANE_BITS, LANE_BITS);
    let positions = vec4(0u, 1u, 2u, 3u);
    let with_last = select(vector, vec4(bits[WORDS - 1u]), positions == vec4(first + WORDS - 1u));
    return select(with_last, vec4(word), positions == vec4(first));
}

fn bound_factor() -> Value {
    let origin = place(job.operands + job.destinations);
    return extract(shifted(job.data[origin.index], vec4(0u), origin.shift), 0u);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn fold(@builtin(global_invocation_id) invocation: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let unit = invocation.y * grid.x * WORKGROUP_SIZE + invocation.x;
    // Spare invocations compute too, and only skip the stores. Outside a branch, lavapipe reads the
    // step once for a group of invocations and not for each, which halves the time.
    fold_vector(min(unit, job.units - 1u), unit < job.units);
}
