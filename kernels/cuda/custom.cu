// The kernel around a user's `T combine(T, T)`. This follows fold.cu and the user's snippet, with either
// ALLFOLD_FORMAT defined, for a built-in type, or ALLFOLD_STRUCT_BYTES, for a struct.

namespace allfold {

#ifdef ALLFOLD_FORMAT

struct CustomRule {
    typedef Lanes<ALLFOLD_FORMAT> Values;

    __device__ static void combine(const Pass&, Values& so_far, const Values& next) {
        so_far.update(next, [](::T a, ::T b) -> ::T { return ::combine(a, b); });
    }

    __device__ static void finish(const Pass&, Values&) {}
};

__device__ inline void fold_custom(const Pass& pass) { fold<ALLFOLD_FORMAT, CustomRule>(pass); }

#else

static_assert(sizeof(::T) == ALLFOLD_STRUCT_BYTES, "the snippet's T is not as large as the Rust type");

// The Rust type may be less aligned than the snippet's.
__device__ inline void copy_element(void* to, const void* from) {
    if ((u64(to) | u64(from)) % alignof(::T) == 0) {
        *(::T*)to = *(const ::T*)from;
    } else {
        for (u32 byte = 0; byte < sizeof(::T); byte++) ((u8*)to)[byte] = ((const u8*)from)[byte];
    }
}

// A struct need not divide a pack, so each thread takes one element.
__device__ inline void fold_custom(const Pass& pass) {
    u64 start = thread_index() * sizeof(::T);
    if (start >= pass.bytes) return;
    ::T result, next;
    copy_element(&result, (const void*)(pass.address(0) + start));
    for (u32 source = 1; source < pass.sources; source++) {
        copy_element(&next, (const void*)(pass.address(source) + start));
        result = ::combine(result, next);
    }
    for (u32 destination = 0; destination < pass.destinations; destination++) {
        copy_element((void*)(pass.address(pass.sources + destination) + start), &result);
    }
}

#endif

}  // namespace allfold

ALLFOLD_KERNEL(allfold_custom) { allfold::fold_custom(pass); }
