// The CUDA names that the kernels use, for 1-D launches. A scheduler (emu_fibres.h or
// emu_threads.h) supplies threadIdx, blockIdx, emu::sync_block and emu::launch. Only C headers are
// included: C++ ones make every build several times slower.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 { unsigned x; };
inline dim3 blockDim, gridDim;

#define OVERLOADS(name, parameters, ...) \
  template <class T> T name parameters { \
    if constexpr (sizeof(T) == 4) return __builtin_##name##f(__VA_ARGS__); \
    else return __builtin_##name(__VA_ARGS__); \
  }
OVERLOADS(fabs, (T a), a)
OVERLOADS(sqrt, (T a), a)
OVERLOADS(exp, (T a), a)
OVERLOADS(log, (T a), a)
OVERLOADS(log1p, (T a), a)
OVERLOADS(sinh, (T a), a)
OVERLOADS(asinh, (T a), a)
OVERLOADS(tanh, (T a), a)
OVERLOADS(atan2, (T a, T b), a, b)
OVERLOADS(fmin, (T a, T b), a, b)
OVERLOADS(fmax, (T a, T b), a, b)
OVERLOADS(fma, (T a, T b, T c), a, b, c)

inline float cospif(float x) { return __builtin_cos(x * 3.141592653589793); }
inline float sinpif(float x) { return __builtin_sin(x * 3.141592653589793); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int atomicOr(int* address, int value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}
inline int atomicAdd(int* address, int value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

namespace emu {
constexpr unsigned MAX_THREADS = 1024;
inline int barrier_lines[MAX_THREADS];  // each thread's barrier, or 0 once it has returned
inline void (*kernel_body)();

inline void check_barrier_divergence() {
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (barrier_lines[t] == barrier_lines[0]) continue;
    fprintf(stderr, "divergent barrier: lines %d and %d\n", barrier_lines[0], barrier_lines[t]);
    _Exit(3);
  }
}
}  // namespace emu
