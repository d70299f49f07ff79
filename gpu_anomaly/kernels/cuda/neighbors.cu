// Exact nearest neighbors. neighbors.py launches them.

#include "distances.cuh"

constexpr int LANES = 8;  // threads that compute the distance to one candidate

// The K smallest values so far, ascending. Every subscript is a constant, so it lives in registers.
template <typename T, int K>
struct TopK {
  T values[K];
  int indices[K];

  __device__ __forceinline__ TopK() {
#pragma unroll
    for (int i = 0; i < K; ++i) values[i] = infinity<T>(), indices[i] = 0;
  }

  __device__ __forceinline__ void insert(T value, int index) {
    if (!(value < values[K - 1])) return;
#pragma unroll
    for (int i = K - 1; i >= 0; --i) {
      const int before = i > 0 ? i - 1 : 0;
      if (i > 0 && value < values[before]) {
        values[i] = values[before], indices[i] = indices[before];
      } else if (value < values[i]) {
        values[i] = value, indices[i] = index;
      }
    }
  }
};

// Each block measures THREADS rows against one of `splits` partitions of the sites, and writes its
// squared distances for merge_neighbors. A panel holds PANEL_SIZE sites, column by column. Padding
// lies at infinity.
template <typename T, int D, int K>
__global__ void __launch_bounds__(THREADS)
    scan_neighbors(const T* __restrict__ rows, index_t n, int* non_finite,
                   const T* __restrict__ scaling, const T* __restrict__ panels, int groups,
                   int splits, T* __restrict__ squared, int* __restrict__ indices) {
  __shared__ T tile[THREADS * (D | 1)];
  alignas(16) __shared__ T panel[D * PANEL_SIZE];
  const int split = blockIdx.x % splits;
  const index_t first = index_t(blockIdx.x / splits) * THREADS;
  const int begin = index_t(groups) * split / splits, end = index_t(groups) * (split + 1) / splits;
  stage_rows<T, D, D>(rows, n, first, 0, scaling, tile, non_finite);
  TopK<T, K> best;
  for (int group = begin; group < end; ++group) {
    copy_to_shared<D * PANEL_SIZE>(panels + index_t(group) * (D * PANEL_SIZE), panel);
    __syncthreads();  // the panel is written
    T totals[PANEL_SIZE] = {};
#pragma unroll 4
    for (int c = 0; c < D; ++c) {
      add_squares(tile[threadIdx.x * (D | 1) + c], panel + c * PANEL_SIZE, totals);
    }
    __syncthreads();  // the panel is read
#pragma unroll
    for (int s = 0; s < PANEL_SIZE; ++s) best.insert(totals[s], group * PANEL_SIZE + s);
  }
  const index_t row = first + threadIdx.x;
  if (row >= n) return;
#pragma unroll
  for (int i = 0; i < K; ++i) {
    squared[(split * K + i) * n + row] = best.values[i];
    indices[(split * K + i) * n + row] = best.indices[i];
  }
}

template <typename T, int K>
__global__ void __launch_bounds__(THREADS)
    merge_neighbors(index_t n, int splits, const T* __restrict__ squared,
                    const int* __restrict__ found, T* __restrict__ distances,
                    index_t* __restrict__ indices) {
  const index_t row = get_thread_index();
  if (row >= n) return;
  TopK<T, K> best;
#pragma unroll 1  // unrolling spills registers
  for (int i = 0; i < splits * K; ++i) best.insert(squared[i * n + row], found[i * n + row]);
#pragma unroll
  for (int i = 0; i < K; ++i) {
    distances[row * K + i] = sqrt(best.values[i]);
    indices[row * K + i] = best.indices[i];
  }
}

// Call visit(j, a[j], b[j]) for j = first, first + step, ... below `end`.
template <typename T, typename Visit>
__device__ __forceinline__ void for_each_pair(const T* __restrict__ a, const T* __restrict__ b,
                                              unsigned first, unsigned end, unsigned step,
                                              Visit visit) {
#pragma unroll 1
  for (; first < end; first += LOADS * step) {
    T x[LOADS], y[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const unsigned j = first + i * step < end ? first + i * step : first;
      x[i] = a[j], y[i] = b[j];
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (first + i * step < end) visit(first + i * step, x[i], y[i]);
    }
  }
}

// How many of `count` entries come before entry i: by value, and among equals by site.
template <typename T>
__device__ __forceinline__ int compute_rank(int i, const T* values, const int* sites, int count) {
  const T value = values[i];
  const int site = sites[i];
  int rank = 0;
  for (int j = 0; j < count; ++j) rank += values[j] == value ? sites[j] < site : values[j] < value;
  return rank;
}

// The exact k nearest sites, from a matrix product that may have no correct digit. One block
// processes one point, and 2 k <= CAPACITY. A launch takes `site_count` sites from `first_site` on,
// and updates the results of the launches before it.
//
// Half the squared distance is |point|^2 / 2 + |site|^2 / 2 - product, to within `error` times the
// first two terms. Any k sites therefore bound the k-th distance from above. Every site that might
// lie within that bound is measured by direct differences, however many there are.
template <typename T, int CAPACITY>
__global__ void __launch_bounds__(THREADS)
    refine_neighbors(const T* __restrict__ points, const T* __restrict__ point_half_norms, int d,
                     const T* __restrict__ sites, const T* __restrict__ site_half_norms,
                     int first_site, int site_count, const T* __restrict__ products, T error, int k,
                     T* distances, index_t* indices) {
  __shared__ T values[CAPACITY + CAPACITY / 2], bound;
  __shared__ int listed[CAPACITY + CAPACITY / 2], count;
  const index_t row = blockIdx.x;
  site_half_norms += first_site;
  points += row * d, products += row * site_count, distances += row * k, indices += row * k;

  // The minima of CAPACITY interleaved groups belong to CAPACITY different sites.
  for (int group = threadIdx.x; group < CAPACITY; group += THREADS) {
    T minimum = infinity<T>();
    for_each_pair(site_half_norms, products, group, site_count, CAPACITY,
                  [&](unsigned, T half, T product) {
                    minimum = fmin(minimum, fma(half, 1 + error, -product));
                  });
    values[group] = minimum, listed[group] = group;
  }
  __syncthreads();  // the groups are written
  for (int group = threadIdx.x; group < CAPACITY; group += THREADS) {
    if (compute_rank(group, values, listed, CAPACITY) == k - 1) {
      bound = fma(point_half_norms[row], 2 * error, values[group]);
    }
  }

  int kept_count = first_site < k ? first_site : k;  // the nearest so far come first in the list
  for (int begin = 0, span = site_count; begin < site_count;) {
    if (threadIdx.x == 0) count = 0;
    __syncthreads();  // the list is free
    for (int i = threadIdx.x; i < kept_count; i += THREADS) {
      values[i] = distances[i], listed[i] = int(indices[i]);
    }
    const int end = span < site_count - begin ? begin + span : site_count;
    for_each_pair(site_half_norms, products, begin + threadIdx.x, end, THREADS,
                  [&](unsigned site, T half, T product) {
                    if (fma(half, 1 - error, -product) > bound) return;  // overflow's NaN is listed
                    const int slot = atomicAdd(&count, 1);
                    if (slot < CAPACITY) listed[kept_count + slot] = first_site + site;
                  });
    __syncthreads();  // the list is written
    const int total = kept_count + count;
    __syncthreads();  // the count is read
    if (total > kept_count + CAPACITY) {
      span = (span + 1) / 2;
      continue;
    }
    for (int first = kept_count; first < total; first += THREADS / LANES) {
      const int slot = first + threadIdx.x / LANES, lane = threadIdx.x % LANES;
      T squared = 0;
      if (slot < total) {
        for_each_pair(points, sites + index_t(listed[slot]) * d, lane, d, LANES,
                      [&](unsigned, T x, T y) { squared = fma(x - y, x - y, squared); });
      }
#pragma unroll
      for (int step = LANES / 2; step; step /= 2) squared += __shfl_down_sync(~0u, squared, step);
      if (slot < total && lane == 0) values[slot] = fmin(sqrt(squared), infinity<T>());
    }
    __syncthreads();  // the list is measured
    for (int i = threadIdx.x; i < total; i += THREADS) {
      const int rank = compute_rank(i, values, listed, total);
      if (rank < k) distances[rank] = values[i], indices[rank] = listed[i];
    }
    kept_count = total < k ? total : k, begin = end;
  }
}
