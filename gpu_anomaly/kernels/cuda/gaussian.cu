// Gaussian scores, and the scaling that precedes a cuBLAS product. gaussian.py launches them.

#include "common.cuh"

constexpr int TILE_COLUMNS = 32;  // staged in shared memory at a time

// Scaled rows for a matrix product, fewer than 2^31 values. One thread processes LOADS rows of a
// column.
template <typename T>
__global__ void __launch_bounds__(THREADS)
    scale_rows(const T* __restrict__ rows, unsigned n, int* non_finite,
               const T* __restrict__ scaling, unsigned d, T* __restrict__ out) {
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x, c = thread % d;
  const unsigned top = thread / d * LOADS;
  const T shift = scaling[c], factor = scaling[d + c], correction = scaling[2 * d + c];
  T x[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) x[i] = rows[(top + i < n ? top + i : n - 1) * d + c];
  bool finite = true;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    finite &= is_finite(x[i]);
    if (top + i < n) out[(top + i) * d + c] = fma(x[i] - shift, factor, correction);
  }
  if (!finite) atomicOr(non_finite, 1);
}

// offset + |matrix @ scaled row|^2 / 2, or its label. One thread processes one row.
template <typename T, int D, bool FULL, typename Out>
__global__ void __launch_bounds__(THREADS)
    score_gaussian(const T* __restrict__ rows, index_t n, int* non_finite,
                   const T* __restrict__ scaling, const T* __restrict__ matrix, T offset,
                   T threshold, Out* __restrict__ out) {
  constexpr int W = D < TILE_COLUMNS ? D : TILE_COLUMNS;
  static_assert(!FULL || D <= TILE_COLUMNS, "a whole row must fit in registers");
  __shared__ T tile[THREADS * (W | 1)];
  alignas(16) __shared__ T weights[FULL ? D * D : 1];
  if constexpr (FULL) copy_to_shared<D * D>(matrix, weights);
  const index_t stride = get_thread_count();
  for (index_t first = index_t(blockIdx.x) * THREADS; first < n; first += stride) {
    T total = 0;
#pragma unroll 1
    for (int column = 0; column < D; column += W) {
      stage_rows<T, D, W>(rows, n, first, column, scaling, tile, non_finite);
      __syncthreads();  // the tile is written
      T x[W];
#pragma unroll
      for (int j = 0; j < W; ++j) x[j] = tile[threadIdx.x * (W | 1) + j];
#pragma unroll
      for (int i = 0; i < W; ++i) {
        T whitened = x[i];
        if constexpr (FULL) {
          whitened = 0;
#pragma unroll
          for (int j = i; j < W; ++j) whitened = fma(weights[i * D + j], x[j], whitened);
        }
        total = fma(whitened, whitened, total);
      }
      __syncthreads();  // the tile is read
    }
    const T score = fmin(fma(total, T(0.5), offset), infinity<T>());  // overflow may make NaN
    if (first + threadIdx.x < n) out[first + threadIdx.x] = make_output<T, Out>(score, threshold);
  }
}
