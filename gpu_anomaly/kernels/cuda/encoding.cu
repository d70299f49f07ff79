// Encode a table's numeric columns in one pass (`NumberEncoding`). encoding.py launches it.

#include "common.cuh"

// Bits of `flags`, as in encoding.py.
constexpr int HAS_MISSING = 1, HAS_INFINITY = 2, HAS_UNSEEN = 4;

// A thread stays in one column, so the grid needs at least d threads. `parameters` holds rows of d:
// median, asinh scale, constant, tolerance, whether infinity is unseen, and then the sentinels.
// `missing_counts` starts at zero. `values` and `unseen` are written only on request.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    encode_numbers(const T* __restrict__ rows, index_t n, int d, const T* __restrict__ parameters,
                   int sentinel_count, T max_value, int* missing_counts, int* flags,
                   int writes_values, T* __restrict__ values, int writes_unseen,
                   signed char* __restrict__ unseen) {
  __shared__ int block_flags;
  if (threadIdx.x == 0) block_flags = 0;
  __syncthreads();  // the block's flags are zero
  const index_t row_stride = get_thread_count() / d, first_row = get_thread_index() / d;
  const int column = get_thread_index() % d;
  const T median = parameters[column], asinh_scale = parameters[d + column];
  const T constant = parameters[2 * d + column], tolerance = parameters[3 * d + column];
  const bool is_infinity_unseen = parameters[4 * d + column] != 0;
  int thread_flags = 0;
  for (index_t top = first_row < row_stride ? first_row : n; top < n; top += LOADS * row_stride) {
    T x[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      x[i] = rows[(top + i * row_stride < n ? top + i * row_stride : top) * d + column];
    }
#pragma unroll 1
    for (int s = 0; s < sentinel_count; ++s) {
      const T sentinel = parameters[(5 + s) * d + column];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) x[i] = x[i] == sentinel ? not_a_number<T>() : x[i];
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const index_t row = top + i * row_stride;
      if (row >= n) continue;
      T value = x[i];
      bool is_unseen = fabs(value - constant) > tolerance;
      if (!is_finite(value)) {
        is_unseen = !is_nan(value) && is_infinity_unseen;
        thread_flags |= is_nan(value) ? HAS_MISSING : HAS_INFINITY;
        if (!is_unseen) atomicAdd(missing_counts + row, 1);
        value = not_a_number<T>();
      } else if (asinh_scale > 0) {
        value = asinh(clamp((value - median) / asinh_scale, -max_value, max_value));
      }
      thread_flags |= is_unseen * HAS_UNSEEN;
      if (writes_values) values[row * d + column] = value;
      if (writes_unseen) unseen[row * d + column] = is_unseen;
    }
  }
  if (thread_flags) atomicOr(&block_flags, thread_flags);
  __syncthreads();  // the block's flags are complete
  if (threadIdx.x == 0 && block_flags) atomicOr(flags, block_flags);
}
