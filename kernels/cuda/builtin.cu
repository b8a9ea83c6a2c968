// The built-in reductions, bit for bit as on the host. This follows fold.cu.
//
// There is one kernel for each type. Every thread takes the same branch for the operation, which costs
// nothing beside the memory traffic and keeps the PTX small.

namespace allfold {

template <class Format> struct IntegerRule {
    typedef typename Format::Value Value;

    __device__ static void combine(const Pass& pass, Lanes<Format>& so_far, const Lanes<Format>& next) {
        switch (pass.operation) {
        // Unsigned arithmetic wraps.
        case SUM: return so_far.update(next, [](Value a, Value b) { return Value(u64(a) + u64(b)); });
        case PRODUCT: return so_far.update(next, [](Value a, Value b) { return Value(u64(a) * u64(b)); });
        case MIN: return so_far.update(next, [](Value a, Value b) { return a < b ? a : b; });
        default: return so_far.update(next, [](Value a, Value b) { return a < b ? b : a; });
        }
    }

    __device__ static void finish(const Pass&, Lanes<Format>&) {}
};

template <class Format> struct BitwiseRule {
    typedef typename Format::Value Value;

    __device__ static void combine(const Pass& pass, Lanes<Format>& so_far, const Lanes<Format>& next) {
        switch (pass.operation) {
        case AND: return so_far.update(next, [](Value a, Value b) { return Value(a & b); });
        case OR: return so_far.update(next, [](Value a, Value b) { return Value(a | b); });
        default: return so_far.update(next, [](Value a, Value b) { return Value(a ^ b); });
        }
    }

    __device__ static void finish(const Pass&, Lanes<Format>&) {}
};

__device__ inline bool is_negative(float value) { return i32(__float_as_uint(value)) < 0; }
__device__ inline bool is_negative(double value) { return __double_as_longlong(value) < 0; }

// Keeps a finite average finite when it is narrowed, which only f16 needs.
template <class Format, class Value> __device__ inline Value saturate(Format, Value average) { return average; }

__device__ inline float saturate(F16, float average) {
    constexpr float F16_MAX = 65504.0f, F32_MAX = 3.40282347e38f;
    float magnitude = average < 0 ? -average : average;
    return magnitude > F16_MAX && magnitude <= F32_MAX ? (average < 0 ? -F16_MAX : F16_MAX) : average;
}

template <class Format> struct FloatRule {
    typedef typename Format::Value Value;

    // A NaN on either side wins, and -0 is below +0.
    __device__ static Value min(Value a, Value b) { return a != a || a < b || (a == b && is_negative(a)) ? a : b; }
    __device__ static Value max(Value a, Value b) { return a != a || a > b || (a == b && is_negative(b)) ? a : b; }

    __device__ static void combine(const Pass& pass, Lanes<Format>& so_far, const Lanes<Format>& next) {
        switch (pass.operation) {
        case SUM: return so_far.update(next, [](Value a, Value b) { return a + b; });
        case PRODUCT: return so_far.update(next, [](Value a, Value b) { return a * b; });
        case MIN: return so_far.update(next, [](Value a, Value b) { return min(a, b); });
        default: return so_far.update(next, [](Value a, Value b) { return max(a, b); });
        }
    }

    __device__ static void finish(const Pass& pass, Lanes<Format>& result) {
        if (pass.finish == KEEP) return;
        Value number = pass.finish == MULTIPLY_BY_ELEMENT
                           ? Lanes<Format>(load_unaligned(pass.argument, sizeof(typename Format::Bits))).values[0]
                           : Value(__longlong_as_double(pass.argument));
        if (pass.finish == DIVIDE) {
            result.update(result, [=](Value sum, Value) { return saturate(Format(), sum / number); });
        } else {
            result.update(result, [=](Value value, Value) { return value * number; });
        }
    }
};

}  // namespace allfold

#define ALLFOLD_BUILTINS(each) \
    each(fold_i8, I8, IntegerRule) \
    each(fold_i16, I16, IntegerRule) \
    each(fold_i32, I32, IntegerRule) \
    each(fold_i64, I64, IntegerRule) \
    each(fold_u8, U8, IntegerRule) \
    each(fold_u16, U16, IntegerRule) \
    each(fold_u32, U32, IntegerRule) \
    each(fold_u64, U64, IntegerRule) \
    each(fold_f16, F16, FloatRule) \
    each(fold_bf16, Bf16, FloatRule) \
    each(fold_f32, F32, FloatRule) \
    each(fold_f64, F64, FloatRule) \
    each(fold_bool, Bool, BitwiseRule) \
    each(fold_bits, U32, BitwiseRule)

#define ALLFOLD_DEFINE(name, Format, Rule) \
    ALLFOLD_KERNEL(name) { allfold::fold<allfold::Format, allfold::Rule<allfold::Format>>(pass); }

ALLFOLD_BUILTINS(ALLFOLD_DEFINE)
