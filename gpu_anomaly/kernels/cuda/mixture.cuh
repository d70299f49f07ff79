// Device functions on the tables of a stack of Gaussian mixtures (`MixtureSpec` in specs.py).
//
// A component's table is terms by outputs, with the outputs padded to whole strips. Its terms are
// the D numeric columns, then the levels of all categories, and last the constant 1.

#include "common.cuh"

// The arguments that `MixtureTables` in mixture.py passes to every mixture kernel.
#define MIXTURE_PARAMETERS(T)                                                             \
  const int *__restrict__ codes, const int *__restrict__ mixture_indices, int is_grouped, \
      const int *__restrict__ first_components, const int *__restrict__ first_levels,     \
      int category_count, int level_count, const T *__restrict__ weights,                 \
      const T *__restrict__ pair_scores, const T *__restrict__ offsets

// One row's numeric columns. C++ has no arrays of length 0.
template <typename T, int D>
struct Point {
  T values[D ? D : 1];
};

// One row's categories.
struct Categories {
  const int* __restrict__ codes;
  const int* __restrict__ first_levels;
  int count;

  // The index of a category's level among all levels. A negative code reads as the first level.
  __device__ __forceinline__ int get_level(int category) const {
    return first_levels[category] + (codes[category] < 0 ? 0 : codes[category]);
  }

  // `score`, plus what each pair of the row's levels adds under one component.
  template <typename T>
  __device__ __forceinline__ T add_pair_scores(const T* __restrict__ pair_scores, index_t component,
                                               int level_count, T score) const {
#pragma unroll 1
    for (int later = 0; later < count; ++later) {
      const index_t level = get_level(later);
      const T* pairs = pair_scores + component * (index_t(level_count) * (level_count + 1) / 2) +
                       level * (level + 1) / 2;
#pragma unroll 4
      for (int earlier = 0; earlier <= later; ++earlier) score += pairs[get_level(earlier)];
    }
    return score;
  }
};

// One strip of outputs for ROWS rows. `table` points to that strip of a component's first term.
// Each coefficient that is loaded serves all the rows. If TRIANGULAR, column j adds nothing to the
// outputs after j.
template <bool TRIANGULAR, typename T, int D, int ROWS, int WIDTH>
__device__ __forceinline__ void project_strip(const Strip<T, WIDTH>* __restrict__ table,
                                              int strip_count, int first_output, int level_count,
                                              const Point<T, D> (&points)[ROWS],
                                              const Categories (&categories)[ROWS],
                                              Strip<T, WIDTH> (&outputs)[ROWS]) {
  const Strip<T, WIDTH> bias = table[(D + level_count) * strip_count];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    outputs[r] = bias;
#pragma unroll 1
    for (int c = 0; c < categories[r].count; ++c) {
      const Strip<T, WIDTH> step = table[(D + categories[r].get_level(c)) * strip_count];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) outputs[r].values[i] += step.values[i];
    }
  }
  constexpr bool SKIPS_ZEROS = TRIANGULAR && D <= MAX_UNROLLED_COLUMNS;
  for_each_index<D, D>(TRIANGULAR ? first_output : 0, [&](int j) {
    const Strip<T, WIDTH> slopes = table[j * strip_count];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const T x = points[r].values[j];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (SKIPS_ZEROS && first_output + i > j) continue;
        outputs[r].values[i] = fma(slopes.values[i], x, outputs[r].values[i]);
      }
    }
  });
}

struct IgnoreStrip {
  template <typename Table, typename Whitened>
  __device__ __forceinline__ void operator()(Table, const Whitened&) const {}
};

// The negative log of one component's weighted density, for ROWS rows.
// visit(strip_table, whitened) is called for each strip of the whitened rows.
template <int WIDTH, typename T, int D, int ROWS, typename Visit = IgnoreStrip>
__device__ __forceinline__ void score_component(const T* __restrict__ weights,
                                                const T* __restrict__ pair_scores,
                                                const T* __restrict__ offsets, index_t component,
                                                int level_count, const Point<T, D> (&points)[ROWS],
                                                const Categories (&categories)[ROWS],
                                                T (&scores)[ROWS], Visit visit = {}) {
  constexpr int STRIPS = (D + WIDTH - 1) / WIDTH;
  const auto* table = reinterpret_cast<const Strip<T, WIDTH>*>(weights) +
                      component * (D + level_count + 1) * STRIPS;
  const T offset = offsets[component];
  T totals[ROWS] = {};
  for_each_index<D, STRIPS>(0, [&](int strip) {
    Strip<T, WIDTH> whitened[ROWS];
    project_strip<true>(table + strip, STRIPS, strip * WIDTH, level_count, points, categories,
                        whitened);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        totals[r] = fma(whitened[r].values[i], whitened[r].values[i], totals[r]);
      }
    }
    visit(table + strip, whitened);
  });
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const T constant = categories[r].add_pair_scores(pair_scores, component, level_count, offset);
    scores[r] = fmin(fma(totals[r], T(0.5), constant), infinity<T>());  // overflow may make NaN
  }
}
