// Sphere margins for negative selection. spheres.py launches them.

#include "distances.cuh"

// The scaled L1 distance from a row to the bounding box.
template <typename T, int D>
__device__ __forceinline__ T compute_box_distance(const T* __restrict__ row,
                                                  const T* __restrict__ scaling, int* non_finite) {
  T box_distance = 0;
  bool finite = true;
#pragma unroll 8
  for (int c = 0; c < D; ++c) {
    const T x = row[c];
    finite &= is_finite(x);
    box_distance = fma(fabs(x - clamp(x, scaling[3 * D + c], scaling[4 * D + c])), scaling[D + c],
                       box_distance);
  }
  if (!finite) atomicOr(non_finite, 1);
  return box_distance;
}

// One scaled coordinate of a row, clipped to the bounding box.
template <typename T, int D>
__device__ __forceinline__ T clip_coordinate(const T* __restrict__ row,
                                             const T* __restrict__ scaling, int c, T low, T high) {
  const T inside = clamp(row[c], scaling[3 * D + c], scaling[4 * D + c]);
  return clamp(scale_value<T, D>(inside, scaling, c), low, high);
}

template <typename T>
__device__ __forceinline__ T compute_margin_score(T best, T box_distance) {
  return box_distance > 0 ? fmax(best, T(0)) + box_distance : best;
}

// `axes` holds the K columns that the spheres span, then the grid's cells along each.
template <typename T, int D, int K, typename Out>
__global__ void __launch_bounds__(THREADS)
    score_sphere_grid(const T* __restrict__ rows, index_t n, int* non_finite,
                      const T* __restrict__ scaling, const int* __restrict__ axes, T low, T high,
                      const T* __restrict__ table, const float* __restrict__ bounds,
                      const int* __restrict__ starts, const int* __restrict__ members, T threshold,
                      Out* __restrict__ out) {
  const index_t stride = get_thread_count();
  const T per_unit = T(1) / (high - low);
  for (index_t row = get_thread_index(); row < n; row += stride) {
    const T* values = rows + row * D;
    T point[K + 1];
    int cell = 0;
#pragma unroll
    for (int axis = 0; axis < K; ++axis) {
      const int count = axes[K + axis];
      point[axis] = clip_coordinate<T, D>(values, scaling, K == D ? axis : axes[axis], low, high);
      cell = cell * count + int(fmin((point[axis] - low) * per_unit * T(count), T(count - 1)));
    }
    const T box_distance = compute_box_distance<T, D>(values, scaling, non_finite);

    // Inside the box, the cell's bounds may already decide the label.
    const bool label_only = sizeof(Out) == 1 && box_distance == 0;
    if (label_only) {
      const bool above = bounds[2 * cell] > threshold;
      if (above == (bounds[2 * cell + 1] > threshold)) {
        out[row] = above;
        continue;
      }
    }
    T best = -infinity<T>();
#pragma unroll 1  // lists are short, and unrolling spills registers
    for (int member = starts[cell], stop = starts[cell + 1]; member < stop; ++member) {
      const T* sphere = table + index_t(members[member]) * (K + 1);
      T total = 0;
#pragma unroll
      for (int axis = 0; axis < K; ++axis) {
        const T offset = point[axis] - sphere[axis];
        total = fma(offset, offset, total);
      }
      best = fmax(best, sphere[K] - sqrt(total));
      if (label_only && best > threshold) break;
    }
    out[row] = make_output<T, Out>(compute_margin_score(best, box_distance), threshold);
  }
}

// Every sphere against every row. A panel holds W of the K axes of PANEL_SIZE spheres, axis by
// axis, and then their radii. Padding has coordinates of 0 and a radius of minus infinity.
template <typename T, int D, int K, int W, typename Out>
__global__ void __launch_bounds__(THREADS)
    score_sphere_scan(const T* __restrict__ rows, index_t n, int* non_finite,
                      const T* __restrict__ scaling, const int* __restrict__ axes, T low, T high,
                      const T* __restrict__ panels, int groups, T threshold,
                      Out* __restrict__ out) {
  constexpr int SIZE = (W + 1) * PANEL_SIZE;
  alignas(16) __shared__ T panel[SIZE];
  const index_t stride = get_thread_count();
  for (index_t first = index_t(blockIdx.x) * THREADS; first < n; first += stride) {
    const index_t row = first + threadIdx.x;
    const T* values = rows + (row < n ? row : n - 1) * D;
    const T* next = panels;
    const T box_distance = compute_box_distance<T, D>(values, scaling, non_finite);
    T best = -infinity<T>(), point[W];
    const auto read_point = [&](int from) {
#pragma unroll
      for (int j = 0; j < W; ++j) {
        const int axis = from + j < K ? from + j : 0;
        const T x = clip_coordinate<T, D>(values, scaling, K == D ? axis : axes[axis], low, high);
        point[j] = from + j < K ? x : 0;
      }
    };
    if (K == W) read_point(0);
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      T totals[PANEL_SIZE] = {};
#pragma unroll 1
      for (int from = 0; from < K; from += W, next += SIZE) {
        if (K > W) read_point(from);
        __syncthreads();  // the spheres are read
        copy_to_shared<SIZE>(next, panel);
        __syncthreads();  // the spheres are written
#pragma unroll
        for (int j = 0; j < W; ++j) add_squares(point[j], panel + j * PANEL_SIZE, totals);
      }
#pragma unroll
      for (int s = 0; s < PANEL_SIZE; ++s) {
        const T radius = panel[W * PANEL_SIZE + s],
                slack = radius - best;  // few need a square root
        if (totals[s] <= slack * fabs(slack)) best = fmax(best, radius - sqrt(totals[s]));
      }
    }
    if (row < n)
      out[row] = make_output<T, Out>(compute_margin_score(best, box_distance), threshold);
  }
}
