// What the kernel source needs of CUDA, so that a C++ compiler builds it. The driver runs one thread at a time.

#include <math.h>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __noinline__

struct ThreadIndex {
    struct {
        unsigned x;
    } block, thread;
};

extern "C" {
ThreadIndex running_thread;
}
#define blockIdx running_thread.block
#define threadIdx running_thread.thread

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline float f16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
