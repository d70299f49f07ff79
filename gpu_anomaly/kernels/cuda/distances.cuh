// Squared distances from one point per thread to a panel of points in shared memory.

#include "common.cuh"

constexpr int PANEL_SIZE = 32;

// Add one column's squared offsets from PANEL_SIZE sites.
template <typename T>
__device__ __forceinline__ void add_squares(T x, const T* coordinates, T (&totals)[PANEL_SIZE]) {
#pragma unroll
  for (int s = 0; s < PANEL_SIZE; ++s) {
    const T offset = x - coordinates[s];
    totals[s] = fma(offset, offset, totals[s]);
  }
}
