// Scores and attributions under Gaussian mixtures. mixture.py launches them.

#include "mixture.cuh"

// A thread scores ROWS rows under every component of their mixture, and keeps a running
// log-sum-exp. If `out_columns` is positive, it writes that many component scores per row instead.
// Rows of one thread share a mixture, so ROWS must be 1 if `is_grouped`.
template <typename T, int D, int WIDTH, int ROWS, bool HAS_CATEGORIES>
__global__ void __launch_bounds__(THREADS, 1)
    score_mixture(const T* __restrict__ rows, index_t n, int* non_finite, MIXTURE_PARAMETERS(T),
                  const T* __restrict__ scaling, T min_exponent, int out_columns,
                  T* __restrict__ out) {
  const index_t stride = get_thread_count() * ROWS;
  for (index_t first_row = index_t(blockIdx.x) * THREADS * ROWS + threadIdx.x; first_row < n;
       first_row += stride) {
    const index_t mixture = is_grouped ? mixture_indices[first_row] : 0;
    Point<T, D> points[ROWS];
    Categories categories[ROWS];
    T minima[ROWS], sums[ROWS];
    bool finite = true;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const index_t row = first_row + r * THREADS < n ? first_row + r * THREADS : first_row;
      for_each_index<D, D>(0, [&](int j) {
        finite &= is_finite(rows[row * D + j]);
        points[r].values[j] = scale_value<T, D>(rows[row * D + j], scaling + mixture * 3 * D, j);
      });
      categories[r] = {codes + row * category_count, first_levels, HAS_CATEGORIES * category_count};
      minima[r] = infinity<T>();
      sums[r] = 0;
    }
    if (!finite) atomicOr(non_finite, 1);

    const int first = first_components[mixture], count = first_components[mixture + 1] - first;
#pragma unroll 1
    for (int k = 0; k < count; ++k) {
      T scores[ROWS];
      score_component<WIDTH>(weights, pair_scores, offsets, first + k, level_count, points,
                             categories, scores);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const T ratio = exp(fmax(-fabs(scores[r] - minima[r]), min_exponent));
        sums[r] = scores[r] < minima[r] ? fma(sums[r], ratio, T(1)) : sums[r] + ratio;
        minima[r] = fmin(minima[r], scores[r]);
      }
      if (!out_columns) continue;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const index_t row = first_row + r * THREADS;
        if (row < n) out[row * out_columns + k] = scores[r];
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const index_t row = first_row + r * THREADS;
      if (row >= n) continue;
      if (!out_columns) out[row] = minima[r] - log(sums[r]);
      for (int k = count; k < out_columns; ++k) out[row * out_columns + k] = infinity<T>();
    }
  }
}

// For each of a row's COLUMNS, twice the most that its best component score can decrease if that
// column takes any value. One thread processes one row.
//
// `axes` is a table like `weights`, whose outputs are unit vectors that span each column in turn.
// `is_last_axis` marks each column's last. `originals` are the rows before imputation, in which a
// missing value gets no weight. It computes in double, since a decrease is a difference of scores
// that a gross error makes huge.
template <typename T, int D, int WIDTH, int COLUMNS>
__global__ void __launch_bounds__(THREADS, 1)
    explain_mixture(const T* __restrict__ rows, index_t n, const T* __restrict__ originals,
                    MIXTURE_PARAMETERS(double), const double* __restrict__ scaling,
                    const double* __restrict__ axes, int axis_strips,
                    const int* __restrict__ is_last_axis, const double* __restrict__ penalties,
                    const int* __restrict__ penalty_indices, double max_scaled, double max_weight,
                    T* __restrict__ out) {
  for (index_t row = get_thread_index(); row < n; row += get_thread_count()) {
    const index_t mixture = is_grouped ? mixture_indices[row] : 0;
    const double* shifts = scaling + mixture * 2 * D;
    const Categories categories[1] = {{codes + row * category_count, first_levels, COLUMNS - D}};
    Point<double, D> points[1];
    for_each_index<D, D>(0, [&](int j) {
      const double scaled = (rows[row * D + j] - shifts[j]) * shifts[D + j];
      points[0].values[j] = clamp(scaled, -max_scaled, max_scaled);
    });

    // Decreases are relative to the lowest score so far.
    double decreases[COLUMNS], minimum = infinity<double>();
    for_each_index<D, COLUMNS>(0, [&](int column) { decreases[column] = 0; });
#pragma unroll 1
    for (index_t k = first_components[mixture]; k < first_components[mixture + 1]; ++k) {
      double scores[1];
      score_component<WIDTH>(weights, pair_scores, offsets, k, level_count, points, categories,
                             scores);
      const double excess = fmax(scores[0] - minimum, 0.0), gain = fmax(minimum - scores[0], 0.0);
      minimum = fmin(minimum, scores[0]);

      const auto* table = reinterpret_cast<const Strip<double, WIDTH>*>(axes) +
                          k * (D + level_count + 1) * axis_strips;
      int column = 0;
      double total = 0;
#pragma unroll 1
      for (int strip = 0; strip < axis_strips; ++strip) {
        Strip<double, WIDTH> projections[1];
        project_strip<false>(table + strip, axis_strips, 0, level_count, points, categories,
                             projections);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const int axis = strip * WIDTH + i;
          total = fma(projections[0].values[i], projections[0].values[i], total);
          if (COLUMNS > D ? !is_last_axis[axis] : axis >= D) continue;
          decreases[column] = fmax(decreases[column] - gain, fma(total, 0.5, -excess));
          ++column;
          total = 0;
        }
      }
    }

    for_each_index<D, D>(0, [&](int j) {
      if (is_nan(originals[row * D + j])) decreases[j] = 0;
    });
    for (int c = 0; c < COLUMNS - D; ++c) {
      const index_t table_row = index_t(penalty_indices[mixture]) * level_count;
      const double* pairs = penalties + (table_row + categories[0].get_level(c)) * level_count;
      for (int other = 0; other < COLUMNS - D; ++other) {
        decreases[D + c] += pairs[categories[0].get_level(other)];
      }
    }
    // A row that would overflow T is scaled down as a whole, which keeps its ranking.
    double largest = max_weight;
    for_each_index<D, COLUMNS>(0, [&](int c) { largest = fmax(largest, 2 * decreases[c]); });
    const double factor = 2 * (max_weight / largest);
    for_each_index<D, COLUMNS>(0,
                               [&](int c) { out[row * COLUMNS + c] = T(decreases[c] * factor); });
  }
}
