// The one pass behind every reduction: fold the sources from the left, and write the result to each
// destination. A thread reads all of its bytes before it writes any, so a source may be a destination.
//
// There are no headers, so that NVRTC needs no toolkit and a C++ compiler can build it for tests.

namespace allfold {

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 BLOCK_THREADS = 256;
constexpr u32 INLINE_ADDRESSES = 64;
constexpr u32 PACK_BYTES = 16;

enum Operation : u32 { SUM, PRODUCT, MIN, MAX, AND, OR, XOR };
enum Finish : u32 { KEEP, DIVIDE, MULTIPLY, MULTIPLY_BY_ELEMENT };

// The only parameter of every kernel. `Pass` in crates/device/src/cuda/parameters.rs has the same layout.
struct Pass {
    u64 bytes;
    // The first pack is short by this many bytes, so that all the others are aligned.
    u64 skew;
    // The bits of the divisor or the factor as a double, or the address of the factor.
    u64 argument;
    // Where the addresses are if there are too many for `addresses`, or 0.
    u64 table;
    u32 sources;
    u32 destinations;
    Operation operation;
    Finish finish;
    // The sources, then the destinations.
    u64 addresses[INLINE_ADDRESSES];

    __device__ u64 address(u32 index) const { return table ? ((const u64*)table)[index] : addresses[index]; }
};

// What one thread works on: the bytes of a 128-bit access.
struct alignas(PACK_BYTES) Pack {
    u32 words[4];
};

#ifdef __CUDA_ARCH__
__device__ inline Pack load_whole(u64 address) {
    Pack pack;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
                 : "l"(address));
    return pack;
}

__device__ inline void store_whole(u64 address, Pack pack) {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};"
                 :
                 : "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]), "l"(address));
}

__device__ inline float f16_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline u16 float_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
inline Pack load_whole(u64 address) { return *(const Pack*)address; }
inline void store_whole(u64 address, Pack pack) { *(Pack*)address = pack; }
#endif

// The ends of a buffer, and views that are aligned unlike the destination. Not inlined, since every
// kernel would carry several copies.
__device__ __noinline__ Pack load_unaligned(u64 address, u32 bytes) {
    if (bytes == PACK_BYTES && address % 4 == 0) {
        const u32* words = (const u32*)address;
        return {{words[0], words[1], words[2], words[3]}};
    }
    Pack pack = {};
#pragma unroll
    for (u32 byte = 0; byte < PACK_BYTES; byte++) {
        if (byte < bytes) pack.words[byte / 4] |= u32(((const u8*)address)[byte]) << byte % 4 * 8;
    }
    return pack;
}

__device__ __noinline__ void store_unaligned(u64 address, u32 bytes, Pack pack) {
    if (bytes == PACK_BYTES && address % 4 == 0) {
#pragma unroll
        for (u32 word = 0; word < 4; word++) ((u32*)address)[word] = pack.words[word];
        return;
    }
#pragma unroll
    for (u32 byte = 0; byte < PACK_BYTES; byte++) {
        if (byte < bytes) ((u8*)address)[byte] = u8(pack.words[byte / 4] >> byte % 4 * 8);
    }
}

__device__ inline bool is_whole(u64 address, u32 bytes) { return bytes == PACK_BYTES && address % PACK_BYTES == 0; }

__device__ inline Pack load(u64 address, u32 bytes) {
    return is_whole(address, bytes) ? load_whole(address) : load_unaligned(address, bytes);
}

__device__ inline void store(u64 address, u32 bytes, Pack pack) {
    if (is_whole(address, bytes)) {
        store_whole(address, pack);
    } else {
        store_unaligned(address, bytes, pack);
    }
}

// A format is how a type is stored (`Bits`), and what it is folded as (`Value`).
template <class Number, class Unsigned> struct Integer {
    typedef Unsigned Bits;
    typedef Number Value;
    __device__ static Value widen(Bits bits) { return Value(bits); }
    __device__ static Bits narrow(Value value) { return Bits(value); }
};

typedef Integer<i8, u8> I8;
typedef Integer<i16, u16> I16;
typedef Integer<i32, u32> I32;
typedef Integer<i64, u64> I64;
typedef Integer<u8, u8> U8;
typedef Integer<u16, u16> U16;
typedef Integer<u32, u32> U32;
typedef Integer<u64, u64> U64;
// Any byte but zero is read as true.
typedef Integer<bool, u8> Bool;

// Floats round to nearest even, and store every NaN as the same one.
struct F16 {
    typedef u16 Bits;
    typedef float Value;
    __device__ static Value widen(Bits bits) { return f16_to_float(bits); }
    __device__ static Bits narrow(Value value) { return value != value ? 0x7e00 : float_to_f16(value); }
};

struct Bf16 {
    typedef u16 Bits;
    typedef float Value;
    __device__ static Value widen(Bits bits) { return __uint_as_float(u32(bits) << 16); }
    __device__ static Bits narrow(Value value) {
        u32 bits = __float_as_uint(value);
        return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

struct F32 {
    typedef u32 Bits;
    typedef float Value;
    __device__ static Value widen(Bits bits) { return __uint_as_float(bits); }
    __device__ static Bits narrow(Value value) { return value != value ? 0x7fc00000 : __float_as_uint(value); }
};

struct F64 {
    typedef u64 Bits;
    typedef double Value;
    __device__ static Value widen(Bits bits) { return __longlong_as_double(bits); }
    __device__ static Bits narrow(Value value) {
        return value != value ? 0x7ff8000000000000 : __double_as_longlong(value);
    }
};

// The values of one pack.
template <class Format> struct Lanes {
    typedef typename Format::Bits Bits;
    static constexpr u32 COUNT = PACK_BYTES / sizeof(Bits);
    typename Format::Value values[COUNT];

    __device__ explicit Lanes(Pack pack) {
#pragma unroll
        for (u32 lane = 0; lane < COUNT; lane++) {
            u32 byte = lane * sizeof(Bits);
            u64 bits = pack.words[byte / 4] >> byte % 4 * 8;
            if constexpr (sizeof(Bits) == 8) bits |= u64(pack.words[byte / 4 + 1]) << 32;
            values[lane] = Format::widen(Bits(bits));
        }
    }

    __device__ Pack pack() const {
        Pack pack = {};
#pragma unroll
        for (u32 lane = 0; lane < COUNT; lane++) {
            u32 byte = lane * sizeof(Bits);
            u64 bits = Format::narrow(values[lane]);
            pack.words[byte / 4] |= u32(bits) << byte % 4 * 8;
            if constexpr (sizeof(Bits) == 8) pack.words[byte / 4 + 1] = u32(bits >> 32);
        }
        return pack;
    }

    // value = function(value, the same lane of `other`)
    template <class Function> __device__ void update(const Lanes& other, Function function) {
#pragma unroll
        for (u32 lane = 0; lane < COUNT; lane++) values[lane] = function(values[lane], other.values[lane]);
    }
};

__device__ inline u64 thread_index() { return u64(blockIdx.x) * BLOCK_THREADS + threadIdx.x; }

// Runs this thread's pack of `pass`. `Rule` has `combine(pass, so_far, next)` and `finish(pass, result)`.
template <class Format, class Rule> __device__ inline void fold(const Pass& pass) {
    u64 start = thread_index() * PACK_BYTES, end = start + PACK_BYTES - pass.skew;
    start = start ? start - pass.skew : 0;
    if (start >= pass.bytes) return;
    u32 bytes = u32((end < pass.bytes ? end : pass.bytes) - start);

    // Each load is issued before the one ahead of it is used, so that two are in flight.
    Pack first = load(pass.address(0) + start, bytes), next = {};
    if (pass.sources > 1) next = load(pass.address(1) + start, bytes);
    Lanes<Format> result(first);
#pragma unroll 1
    for (u32 source = 1; source < pass.sources; source++) {
        Pack current = next;
        if (source + 1 < pass.sources) next = load(pass.address(source + 1) + start, bytes);
        Rule::combine(pass, result, Lanes<Format>(current));
    }
    Rule::finish(pass, result);

    Pack pack = result.pack();
#pragma unroll 1
    for (u32 destination = 0; destination < pass.destinations; destination++) {
        store(pass.address(pass.sources + destination) + start, bytes, pack);
    }
}

}  // namespace allfold

#define ALLFOLD_KERNEL(name) \
    extern "C" __global__ void __launch_bounds__(allfold::BLOCK_THREADS) name(const __grid_constant__ allfold::Pass pass)
