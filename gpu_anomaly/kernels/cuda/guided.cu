// Correct unguided scores by what reviewed rows taught (`GuidedCorrection`). guided.py launches it.

#include "common.cuh"

// As `parameters` in guided.py.
struct GuidanceParameters {
  double score_median, score_step, max_deviation, max_scaled;
  double intercept, inverse_width, min_exponent, deviation_slope, deviation_cap;
  double log_odds_offset, deviation_offset, breakpoint, damping, suppressed_score;
};

// asinh in precision W, of a value that may be too large for W.
template <typename W>
__device__ __forceinline__ W compute_asinh(double x) {
  return sizeof(W) == 4 && fabs(x) < 1e30 ? asinh(W(x)) : W(asinh(x));
}

// A piecewise linear function. Each piece is its upper bound, slope and intercept, and the last
// has no bound.
template <typename W>
__device__ __forceinline__ W interpolate(const W* __restrict__ pieces, int count, W x) {
  for (; count > 1 && x > pieces[0]; --count) pieces += 3;
  return fma(pieces[1], x, pieces[2]);
}

template <typename W, int D>
__device__ __forceinline__ W compute_squared_distance(const W (&point)[D],
                                                      const W* __restrict__ other) {
  W total = 0;
  for_each_index<D, D / 4>(0, [&](int strip) {
    const Strip<W, 4> coordinates = reinterpret_cast<const Strip<W, 4>*>(other)[strip];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const W offset = point[4 * strip + i] - coordinates.values[i];
      total = fma(offset, offset, total);
    }
  });
  return total;
}

// One thread processes one row, in precision W. D is the feature count, padded to a multiple of 4.
//
// `sources` holds two integers per feature: its column among the numbers, the codes and the
// evidence end to end, and for an indicator its level. `scaling` holds three rows of D: shift, 1 /
// scale, and the factor after asinh. `evidence` is columns by rows.
template <typename T, typename W, int D>
__global__ void __launch_bounds__(THREADS, 1)
    apply_guidance(const T* __restrict__ numbers, index_t n, int number_count,
                   const int* __restrict__ codes, int category_count,
                   const double* __restrict__ evidence, int feature_count,
                   const int* __restrict__ sources, const double* __restrict__ scaling,
                   const double* __restrict__ parameter_values, const W* __restrict__ centers,
                   const W* __restrict__ center_weights, int center_count,
                   const W* __restrict__ slopes, const W* __restrict__ pieces,
                   int log_odds_piece_count, int deviation_piece_count,
                   const W* __restrict__ false_alarms, const W* __restrict__ false_alarm_limits,
                   int false_alarm_count, T* scores) {
  const auto& parameters = *reinterpret_cast<const GuidanceParameters*>(parameter_values);
  for (index_t row = get_thread_index(); row < n; row += get_thread_count()) {
    const auto read_feature = [&](int j) -> double {
      int column = sources[2 * j];
      if (column < number_count) return numbers[row * number_count + column];
      column -= number_count;
      if (column >= category_count) return evidence[(column - category_count) * n + row];
      const int code = codes[row * category_count + column];
      return code < 0 ? not_a_number<double>() : code == sources[2 * j + 1];
    };
    W point[D];
    for_each_index<D, D>(0, [&](int j) {
      const double value = j < feature_count ? read_feature(j) : 0;
      const double scaled = clamp((value - scaling[j]) * scaling[D + j], -parameters.max_scaled,
                                  parameters.max_scaled);
      point[j] = is_nan(value) ? 0 : compute_asinh<W>(scaled) * W(scaling[2 * D + j]);
    });

    double score = scores[row];
    const double steps = (score - parameters.score_median) / parameters.score_step;
    const W deviation = fmin(compute_asinh<W>(steps), W(parameters.max_deviation));
    if (center_count) {
      const W cap = W(parameters.deviation_cap), factor = W(-parameters.inverse_width);
      const W min_exponent = W(parameters.min_exponent), breakpoint = W(parameters.breakpoint);
      W log_odds = W(parameters.intercept);
      log_odds = fma(W(parameters.deviation_slope) * cap, tanh(deviation / cap), log_odds);
      for_each_index<D, D>(0, [&](int j) { log_odds = fma(slopes[j], point[j], log_odds); });
#pragma unroll 2
      for (int c = 0; c < center_count; ++c) {
        const W exponent = factor * compute_squared_distance(point, centers + c * D);
        log_odds = fma(center_weights[c], exp(fmax(exponent, min_exponent)), log_odds);
      }
      const W by_similarity =
          interpolate(pieces, log_odds_piece_count, log_odds) + W(parameters.log_odds_offset);
      const W surprisal =
          interpolate(pieces + 3 * log_odds_piece_count, deviation_piece_count, deviation) +
          W(parameters.deviation_offset);
      const W damped = fma(W(parameters.damping), surprisal - breakpoint, breakpoint);
      score = fmax(by_similarity, fmin(surprisal, damped));
    }

    if (false_alarm_count && score > parameters.suppressed_score) {
      W minimum = infinity<W>();
      index_t nearest = 0;
#pragma unroll 1
      for (index_t i = 0; i < false_alarm_count; ++i) {
        const W squared = compute_squared_distance(point, false_alarms + i * D);
        if (squared < minimum) minimum = squared, nearest = i;
      }
      const W* limits = false_alarm_limits + 2 * nearest;  // radius, and largest deviation
      if (sqrt(minimum) < limits[0] && deviation <= limits[1]) score = parameters.suppressed_score;
    }
    scores[row] = T(score);
  }
}
