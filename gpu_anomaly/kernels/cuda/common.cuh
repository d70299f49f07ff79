// Device functions that several kernels share. NVRTC has no standard headers.
//
// A warp stalls at the first use of a loaded value. So loops that read global memory first load
// into registers and only then compute, which keeps all their loads in flight together.

typedef long long index_t;

[[maybe_unused]] constexpr int THREADS = 128;
[[maybe_unused]] constexpr int LOADS = 8;  // in flight per thread, in a loop of variable length

// Consecutive values that load as 16-byte vectors.
template <typename T, int WIDTH>
struct alignas(16) Strip {
  T values[WIDTH];
};

__device__ __forceinline__ index_t get_thread_index() {
  return index_t(blockIdx.x) * THREADS + threadIdx.x;
}

__device__ __forceinline__ index_t get_thread_count() { return index_t(gridDim.x) * THREADS; }

template <typename T>
__device__ __forceinline__ T infinity() {
  return T(__int_as_float(0x7f800000));
}

template <typename T>
__device__ __forceinline__ bool is_finite(T x) {
  return fabs(x) < infinity<T>();
}

template <typename T>
__device__ __forceinline__ T not_a_number() {
  return T(__int_as_float(0x7fc00000));
}

template <typename T>
__device__ __forceinline__ bool is_nan(T x) {
  return x != x;
}

// Up to this many columns, loops over them are unrolled, so that a row stays in registers. A longer
// row lives in local memory, which is coalesced and cached.
[[maybe_unused]] constexpr int MAX_UNROLLED_COLUMNS = 32;

// Call visit(i) for i = first, ..., COUNT - 1, in a loop that is unrolled if a row of D columns
// fits in registers.
template <int D, int COUNT, typename Visit>
__device__ __forceinline__ void for_each_index(int first, Visit visit) {
  if constexpr (COUNT > 0 && D <= MAX_UNROLLED_COLUMNS) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i >= first) visit(i);
    }
  } else {
#pragma unroll 2
    for (int i = first; i < COUNT; ++i) visit(i);
  }
}

// NaN becomes `low`, so that it cannot index out of bounds before the host sees the flag.
template <typename T>
__device__ __forceinline__ T clamp(T x, T low, T high) {
  return fmin(fmax(x, low), high);
}

template <typename T, int D>
__device__ __forceinline__ T scale_value(T x, const T* __restrict__ scaling, int column) {
  return fma(x - scaling[column], scaling[D + column], scaling[2 * D + column]);
}

// A one-byte output is a label; any other is the score.
template <typename T, typename Out>
__device__ __forceinline__ Out make_output(T score, T threshold) {
  return sizeof(Out) == 1 ? Out(score > threshold) : Out(score);
}

// Scale W columns, starting at `column`, of the block's rows into `tile`. Neighbouring threads read
// neighbouring values; the odd pitch then lets each read its own row without bank conflicts.
template <typename T, int D, int W>
__device__ __forceinline__ void stage_rows(const T* __restrict__ rows, index_t n, index_t first,
                                           unsigned column, const T* __restrict__ scaling, T* tile,
                                           int* non_finite) {
  // Each pass takes whole rows, so a thread stays in one column and needs one set of scaling terms.
  constexpr unsigned ROWS = THREADS / W, PASSES = (THREADS + ROWS - 1) / ROWS;
  const unsigned top = threadIdx.x / W, c = threadIdx.x % W;
  if (top >= ROWS) return;
  const bool exists = D % W == 0 || column + c < D;
  const unsigned source = exists ? column + c : 0;
  const unsigned height = !exists ? 0 : n - first < THREADS ? unsigned(n - first) : THREADS;
  const T* first_value = rows + first * D + (top * D + source);
  const T shift = scaling[source], factor = scaling[D + source],
          correction = scaling[2 * D + source];
  T x[PASSES];
#pragma unroll
  for (unsigned i = 0; i < PASSES; ++i)
    x[i] = top + i * ROWS < height ? first_value[i * ROWS * D] : 0;
  bool finite = true;
#pragma unroll
  for (unsigned i = 0; i < PASSES; ++i) {
    finite &= is_finite(x[i]);
    const unsigned r = top + i * ROWS;
    if (r < THREADS) tile[r * (W | 1) + c] = exists ? fma(x[i] - shift, factor, correction) : 0;
  }
  if (!finite) atomicOr(non_finite, 1);
}

// Copy N values to shared memory.
template <unsigned N, typename T>
__device__ __forceinline__ void copy_to_shared(const T* __restrict__ source, T* target) {
  constexpr unsigned PASSES = (N + THREADS - 1) / THREADS;
  T x[PASSES];
#pragma unroll
  for (unsigned i = 0; i < PASSES; ++i) {
    x[i] = i * THREADS + threadIdx.x < N ? source[i * THREADS + threadIdx.x] : 0;
  }
#pragma unroll
  for (unsigned i = 0; i < PASSES; ++i) {
    if (i * THREADS + threadIdx.x < N) target[i * THREADS + threadIdx.x] = x[i];
  }
}
