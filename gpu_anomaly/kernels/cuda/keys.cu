// Score rows against the conditional distributions of their keys (`KeyLinks`). keys.py launches it.

#include "common.cuh"

// As `LinkKind` in table_specs.py.
enum LinkKind { NUMBER, TIME_OF_DAY, CATEGORY, WEEKDAY, KEY };

constexpr index_t MISSING_KEY = 0, DAY_SECONDS = 86400;

// A range of `hashes`, in ascending order.
struct HashRange {
  index_t start, count;
};

// Maps a signed deviation to surprisal, by two lines that meet at `knot`.
struct Tail {
  double sign, knot, knot_surprisal, inner_slope, outer_slope;
};

// As `LINK_DTYPE` in table_specs.py. Fields that end in `_start` are offsets into `statistics`.
struct Link {
  index_t kind, key_column, source_column, tail_count;
  HashRange keys, pairs, values;
  index_t counts_start, means_start, scatters_start, pair_counts_start, rarities_start;
  double median, asinh_scale, log_unit, center, spread;
  double prior_weight, pooled_rows, pooled_variance, max_scaled, max_learned, prior_means[2];
  Tail tails[2];
};

// The hash's slot, from 1, or 0 if it is not in the range.
__device__ __forceinline__ index_t find_slot(const index_t* __restrict__ hashes, HashRange range,
                                             index_t hash) {
  hashes += range.start;
  index_t low = 0;
  for (index_t count = range.count; count > 1; count -= count / 2) {
    if (hashes[low + count / 2] <= hash) low += count / 2;
  }
  return hashes[low] == hash ? low + 1 : 0;
}

// SplitMix64 without its last step, as in stats/sampling.py.
__device__ __forceinline__ index_t mix_bits(index_t value) {
  unsigned long long bits = value + 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  return index_t((bits ^ bits >> 27) * 0x94D049BB133111EBull);
}

// The signed negative log density of a Student t around the key's mean, less that at the mean.
// A point has one coordinate for a number, and two on a circle for a time of day.
__device__ __forceinline__ double compute_mean_deviation(const Link& link,
                                                         const double* __restrict__ statistics,
                                                         index_t slot, const double (&point)[2],
                                                         bool leave_one_out) {
  const int axis_count = link.kind == NUMBER ? 1 : 2;
  double count = statistics[link.counts_start + slot];
  double scatter = statistics[link.scatters_start + slot], means[2] = {};
  const double others = fmax(count - 1, 1.0);
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    if (axis >= axis_count) continue;
    means[axis] = statistics[link.means_start + slot * axis_count + axis];
    if (!leave_one_out) continue;
    const double offset = clamp(point[axis], -link.max_learned, link.max_learned) - means[axis];
    means[axis] -= offset / others;
    scatter = fmax(scatter - offset * offset * (count / others), 0.0);
  }
  count = fmax(count - leave_one_out, 0.0);
  if (count == 0) return 0;
  const double shrinkage = link.prior_weight / (count + link.prior_weight);
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    means[axis] += shrinkage * (link.prior_means[axis] - means[axis]);
  }
  double offset = point[0] - means[0];
  if (link.kind == TIME_OF_DAY) {
    const double along = point[0] * means[0] + point[1] * means[1];
    const double across = point[0] * means[1] - point[1] * means[0];
    offset = fabs(atan2(across, along)) * sqrt(sqrt(along * along + across * across));
  }
  const double freedom = fmax(count - 1, 0.0) + link.pooled_rows;
  const double variance = (scatter + link.pooled_rows * link.pooled_variance) / freedom +
                          link.pooled_variance / (count + link.prior_weight);
  const double deviation = (freedom + 1) / 2 * log1p(offset * offset / (variance * freedom));
  return is_nan(deviation) ? 0 : offset < 0 ? -deviation : deviation;
}

// The negative log of the smoothed frequency of `value` among the key's rows.
__device__ __forceinline__ double compute_frequency_deviation(const Link& link,
                                                              const index_t* __restrict__ hashes,
                                                              const double* __restrict__ statistics,
                                                              index_t key, index_t slot,
                                                              index_t value, bool leave_one_out) {
  const double count = statistics[link.counts_start + slot] - leave_one_out;
  const double rarity = statistics[link.rarities_start + find_slot(hashes, link.values, value)];
  if (!(count > 0 && rarity > 0)) return 0;
  const index_t pair = find_slot(hashes, link.pairs, key ^ mix_bits(value));
  const double pair_count = fmax(statistics[link.pair_counts_start + pair] - leave_one_out, 0.0);
  return -log((pair_count + link.prior_weight * rarity) / (count + link.prior_weight));
}

// One thread processes one row. If `writes_surprisals`, it fills `surprisals`, which is links by
// rows. Otherwise it raises the row's score to the quantile that is as rare as its largest
// surprisal.
template <typename T>
__global__ void __launch_bounds__(THREADS, 1)
    score_keys(const T* __restrict__ numbers, index_t n, int number_count,
               const int* __restrict__ codes, int category_count, const index_t* __restrict__ keys,
               int key_count, const index_t* __restrict__ link_words, int link_count,
               const index_t* __restrict__ hashes, const double* __restrict__ statistics,
               int leave_one_out, int writes_surprisals, double* __restrict__ surprisals,
               const double* __restrict__ quantiles, int quantile_count, double quantile_step,
               double discount, T* scores) {
  const Link* links = reinterpret_cast<const Link*>(link_words);
  for (index_t row = get_thread_index(); row < n; row += get_thread_count()) {
    double largest = 0;
    index_t slot = 0;
#pragma unroll 1
    for (int i = 0; i < link_count; ++i) {
      const Link& link = links[i];
      const index_t key = keys[row * key_count + link.key_column];
      if (i == 0 || link.keys.start != links[i - 1].keys.start) {
        slot = find_slot(hashes, link.keys, key);
      }

      double deviation = 0, point[2] = {};
      bool is_observed = false;
      if (link.kind == NUMBER) {
        double value = numbers[row * number_count + link.source_column];
        is_observed = !is_nan(value);
        if (link.asinh_scale != 0) value = link.median + link.asinh_scale * sinh(value);
        if (link.log_unit != 0) value = asinh(value / link.log_unit);
        point[0] = clamp((value - link.center) / link.spread, -link.max_scaled, link.max_scaled);
      } else {
        index_t value = link.kind == CATEGORY ? codes[row * category_count + link.source_column] + 1
                                              : keys[row * key_count + link.source_column];
        if (link.kind == TIME_OF_DAY) {
          is_observed = value != MISSING_KEY;
          const float half_turns = float((value - 1) % DAY_SECONDS) * float(2.0 / DAY_SECONDS);
          point[0] = cospif(half_turns);
          point[1] = sinpif(half_turns);
        } else {
          if (link.kind == WEEKDAY && value != MISSING_KEY)
            value = (value - 1) / DAY_SECONDS % 7 + 1;
          deviation = compute_frequency_deviation(link, hashes, statistics, key, slot, value,
                                                  leave_one_out);
        }
      }
      if (is_observed)
        deviation = compute_mean_deviation(link, statistics, slot, point, leave_one_out);

      double surprisal = 0;
#pragma unroll 1
      for (int t = 0; t < link.tail_count; ++t) {
        const Tail& tail = link.tails[t];
        const double excess = tail.sign * deviation - tail.knot;
        const double slope = excess > 0 ? tail.outer_slope : tail.inner_slope;
        surprisal = fmax(surprisal, fma(excess, slope, tail.knot_surprisal));
      }
      if (writes_surprisals) surprisals[i * n + row] = surprisal;
      largest = fmax(largest, surprisal);
    }

    const double position = (largest - discount) / quantile_step;
    if (writes_surprisals || !(position > 0)) continue;
    const int index = int(fmin(position, double(quantile_count - 2)));
    const double rise = quantiles[index + 1] - quantiles[index];
    const T score = T(fma(rise, position - index, quantiles[index]));
    if (score > scores[row]) scores[row] = score;
  }
}
