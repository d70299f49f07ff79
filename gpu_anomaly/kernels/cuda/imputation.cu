// Replace each NaN by its conditional mean under the mixture component that then scores lowest.
// imputation.py launches these kernels.
//
// `scaling` holds four rows of D for each mixture: shift, scale, 1 / scale, and the score that a
// missing value adds.

#include "mixture.cuh"

// A scaled value, with NaN at 0.
__device__ __forceinline__ double scale_observed(double value, const double* scaling, int d, int j,
                                                 double max_scaled) {
  const double scaled = (value - scaling[j]) * scaling[2 * d + j];
  return is_nan(value) ? 0 : clamp(scaled, -max_scaled, max_scaled);
}

// The value in column j that lies `step` below the scaled origin.
template <typename T>
__device__ __forceinline__ T unscale_step(double step, const double* scaling, int d, int j,
                                          double max_value) {
  return T(clamp(fma(-step, scaling[d + j], scaling[j]), -max_value, max_value));
}

// Copy the rows, sum the scores of their missing values, and sort the incomplete rows into three
// classes, whose sizes go to `counts`. Rows with up to `small` missing values are listed from the
// front of `indices`, and those with up to `medium` from the back. The others are only counted.
template <typename T, int D>
__global__ void __launch_bounds__(THREADS)
    list_incomplete_rows(const T* __restrict__ rows, index_t n,
                         const int* __restrict__ mixture_indices, int is_grouped,
                         const double* __restrict__ scaling, int small, int medium,
                         T* __restrict__ copies, T* __restrict__ missing_scores,
                         int* __restrict__ indices, int* counts) {
  __shared__ int block_counts[3], block_starts[3];
  for (index_t first = index_t(blockIdx.x) * THREADS; first < n; first += get_thread_count()) {
    if (threadIdx.x < 3) block_counts[threadIdx.x] = 0;
    for_each_index<D, D>(0, [&](int pass) {
      const index_t cell = first * D + pass * THREADS + threadIdx.x;
      if (cell < n * D) copies[cell] = rows[cell];
    });
    const index_t row = first + threadIdx.x;
    int missing_count = 0;
    if (row < n) {
      const double* costs =
          scaling + ((is_grouped ? mixture_indices[row] : 0) * index_t(4) + 3) * D;
      double total = 0;
      for_each_index<D, D>(0, [&](int j) {
        if (!is_nan(rows[row * D + j])) return;
        ++missing_count;
        total += costs[j];
      });
      missing_scores[row] = T(total);
    }
    const int row_class = (missing_count > small) + (missing_count > medium);
    __syncthreads();  // the block's counts are zero
    const int rank = missing_count ? atomicAdd(block_counts + row_class, 1) : 0;
    __syncthreads();  // the block's counts are complete
    if (threadIdx.x < 3 && block_counts[threadIdx.x]) {
      block_starts[threadIdx.x] = atomicAdd(counts + threadIdx.x, block_counts[threadIdx.x]);
    }
    __syncthreads();  // the block's starts are written
    if (!missing_count || row_class == 2) continue;
    const int slot = block_starts[row_class] + rank;
    indices[row_class ? n - 1 - slot : slot] = int(row);
  }
}

// Impute the rows of one class of `list_incomplete_rows` in place, in precision W. One thread
// processes one row, which has at most MAX_MISSING missing values. The systems of class 0 are
// padded to that size, so that they stay in registers.
template <typename T, typename W, int D, int WIDTH, int ROW_CLASS, int MAX_MISSING,
          bool HAS_CATEGORIES>
__global__ void __launch_bounds__(THREADS, 1)
    impute_rows(T* rows, index_t n, const int* __restrict__ indices, const int* __restrict__ counts,
                MIXTURE_PARAMETERS(W), const W* __restrict__ precisions,
                const double* __restrict__ scaling, double max_scaled, double max_value) {
  constexpr int STRIPS = (D + WIDTH - 1) / WIDTH;
  for (index_t slot = get_thread_index(); slot < counts[ROW_CLASS]; slot += get_thread_count()) {
    const index_t row = indices[ROW_CLASS ? n - 1 - slot : slot];
    const index_t mixture = is_grouped ? mixture_indices[row] : 0;
    const double* row_scaling = scaling + mixture * 4 * D;
    const Categories categories[1] = {
        {codes + row * category_count, first_levels, HAS_CATEGORIES * category_count}};
    Point<W, D> points[1];
    int missing[MAX_MISSING] = {}, missing_count = 0;
    for_each_index<D, D>(0, [&](int j) {
      const T value = rows[row * D + j];
      points[0].values[j] = W(scale_observed(value, row_scaling, D, j, max_scaled));
      if (!is_nan(value)) return;
#pragma unroll
      for (int a = 0; a < (ROW_CLASS ? 1 : MAX_MISSING); ++a) {
        if (ROW_CLASS || a == missing_count) missing[ROW_CLASS ? missing_count : a] = j;
      }
      ++missing_count;
    });

    const int size = ROW_CLASS ? missing_count : MAX_MISSING;
    W minimum = infinity<W>(), steps[MAX_MISSING] = {};
#pragma unroll 1
    for (index_t k = first_components[mixture]; k < first_components[mixture + 1]; ++k) {
      // The lower triangle of the precision among the missing columns, and the score's gradient.
      W matrix[MAX_MISSING * (MAX_MISSING + 1) / 2], gradient[MAX_MISSING], scores[1];
      const auto entry = [&](int a, int b) -> W& { return matrix[a * (a + 1) / 2 + b]; };
      for (int a = 0; a < size; ++a) {
        gradient[a] = 0;
        for (int b = 0; b <= a; ++b) {
          entry(a, b) =
              a < missing_count ? precisions[(k * D + missing[a]) * D + missing[b]] : a == b;
        }
      }
      const auto add_gradient = [&](const Strip<W, WIDTH>* table, const Strip<W, WIDTH>* whitened) {
        for (int a = 0; a < size; ++a) {
          if (a >= missing_count) continue;
          const Strip<W, WIDTH> slopes = table[missing[a] * STRIPS];
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) {
            gradient[a] = fma(slopes.values[i], whitened[0].values[i], gradient[a]);
          }
        }
      };
      score_component<WIDTH>(weights, pair_scores, offsets, k, level_count, points, categories,
                             scores, add_gradient);

      // An LDL' factorization, which leaves the inverse pivots on the diagonal.
      for (int p = 0; p < size; ++p) {
        entry(p, p) = 1 / entry(p, p);
        scores[0] = fma(gradient[p] * W(-0.5), gradient[p] * entry(p, p), scores[0]);
        for (int a = p + 1; a < size; ++a) {
          const W ratio = entry(a, p) * entry(p, p);
          gradient[a] = fma(-ratio, gradient[p], gradient[a]);
          for (int b = p + 1; b <= a; ++b) entry(a, b) = fma(-ratio, entry(b, p), entry(a, b));
        }
      }
      if (!(scores[0] < minimum)) continue;
      minimum = scores[0];
      for (int p = size - 1; p >= 0; --p) {
        for (int a = p + 1; a < size; ++a) gradient[p] = fma(-entry(a, p), steps[a], gradient[p]);
        steps[p] = gradient[p] * entry(p, p);
      }
    }
    for (int a = 0; a < size; ++a) {
      if (a >= missing_count) continue;
      rows[row * D + missing[a]] = unscale_step<T>(steps[a], row_scaling, D, missing[a], max_value);
    }
  }
}

// Impute every row that still has missing values, in place. Each thread scans one row, and then the
// block solves each incomplete row together. For as many components at a time as fit in its
// `capacity` of `scratch`, it eliminates in a square of side m + 1: the precision among the m
// missing columns, bordered by the gradient and by twice the score. That leaves the steps, and
// twice the lowest score.
template <typename T, int D, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    impute_rows_by_block(T* rows, index_t n, MIXTURE_PARAMETERS(double),
                         const double* __restrict__ precisions, const double* __restrict__ scaling,
                         double max_scaled, double max_value, double* scratch, int capacity) {
  constexpr int PITCH = (D + WIDTH - 1) / WIDTH * WIDTH;
  __shared__ int missing_counts[THREADS], missing[D];
  __shared__ double point[D];
  const int thread = threadIdx.x;
  const index_t table_size = (D + level_count + 1) * PITCH;
  scratch += index_t(blockIdx.x) * capacity;
  for (index_t first_row = index_t(blockIdx.x) * THREADS; first_row < n;
       first_row += get_thread_count()) {
    int missing_count = 0;
    if (const index_t row = first_row + thread; row < n) {
      for (int j = 0; j < D; ++j) missing_count += is_nan(rows[row * D + j]);
    }
    __syncthreads();  // the counts are read
    missing_counts[thread] = missing_count;
    __syncthreads();  // the counts are written
    for (int r = 0; r < THREADS; ++r) {
      const int m = missing_counts[r], side = m + 1, size = side * side + D;
      if (m == 0) continue;
      const index_t row = first_row + r, mixture = is_grouped ? mixture_indices[row] : 0;
      const Categories categories{codes + row * category_count, first_levels, category_count};
      const double* row_scaling = scaling + mixture * 4 * D;
      T* values = rows + row * D;
      __syncthreads();  // the previous row is complete
      for (int j = thread; j < D; j += THREADS) {
        point[j] = scale_observed(values[j], row_scaling, D, j, max_scaled);
        if (!is_nan(values[j])) continue;
        int rank = 0;
        for (int i = 0; i < j; ++i) rank += is_nan(values[i]);
        missing[rank] = j;
      }
      double minimum = infinity<double>();
      const index_t end = first_components[mixture + 1];
      for (index_t first = first_components[mixture]; first < end; first += capacity / size) {
        const int count = end - first < capacity / size ? int(end - first) : capacity / size;
        __syncthreads();  // the point is written, and the squares are read
        for (int item = thread; item < count * D; item += THREADS) {
          const int k = item / D, i = item % D;
          const double* table = weights + (first + k) * table_size + i;
          double whitened = table[(D + level_count) * PITCH];
          for (int c = 0; c < category_count; ++c) {
            whitened += table[(D + categories.get_level(c)) * PITCH];
          }
          for (int j = i; j < D; ++j) whitened = fma(table[j * PITCH], point[j], whitened);
          scratch[k * size + side * side + i] = whitened;
        }
        __syncthreads();  // the row is whitened
        for (int item = thread; item < count * side * side; item += THREADS) {
          const int k = item / (side * side), a = item / side % side, b = item % side;
          const index_t component = first + k;
          double entry = 0;
          if (a < m && b < m) {
            entry = precisions[(component * D + missing[a]) * D + missing[b]];
          } else {
            const double *whitened = scratch + k * size + side * side, *other = whitened;
            if (a == b) {
              entry = 2 * categories.add_pair_scores(pair_scores, component, level_count,
                                                     offsets[component]);
            } else {
              other = weights + component * table_size + missing[a < b ? a : b] * PITCH;
            }
            for (int i = 0; i < D; ++i) entry = fma(whitened[i], other[i], entry);
          }
          scratch[k * size + a * side + b] = entry;
        }
        for (int p = 0; p < m; ++p) {
          __syncthreads();  // the pivot's row and column are written
          for (int item = thread, width = m - p; item < count * side * width; item += THREADS) {
            const int a = item / width % side, b = p + 1 + item % width;
            double* square = scratch + item / (side * width) * size;
            if (a == p) continue;
            const double ratio = square[p * side + b] / square[p * side + p];
            square[a * side + b] = fma(-square[a * side + p], ratio, square[a * side + b]);
          }
        }
        __syncthreads();  // the squares are solved
        if (thread >= m) continue;
        const double* best = nullptr;
        for (int k = 0; k < count; ++k) {
          const double twice_score = scratch[k * size + m * side + m];
          if (twice_score < minimum) minimum = twice_score, best = scratch + k * size;
        }
        for (int a = thread; best && a < m; a += THREADS) {
          const double step = best[a * side + m] / best[a * side + a];
          values[missing[a]] = unscale_step<T>(step, row_scaling, D, missing[a], max_value);
        }
      }
    }
  }
}
