"""Score rows against the conditional distributions of all their keys, in one launch."""

import numpy as np

from gpu_anomaly.kernels.cuda.launch import CudaKernel, format_kernel_name
from gpu_anomaly.kernels.table_specs import KeyLinks
from gpu_anomaly.utils.devices import CudaDevice
from gpu_anomaly.utils.typing import Array, FloatType


class KeyKernel(CudaKernel):
    """Computes `KeyLinks`. Its methods take a batch's numbers, int32 codes and int64 keys."""

    SOURCE_FILE = "keys.cu"

    def __init__(self, spec: KeyLinks, device: CudaDevice, dtype: FloatType) -> None:
        super().__init__(device, dtype)
        self.n_links = len(spec.links)
        self.links = (
            device.put(spec.links.view(np.int64)),
            np.int32(self.n_links),
            device.put(spec.hashes, np.int64),
            device.put(spec.statistics, np.float64),
        )
        self.quantiles = (
            device.put(spec.quantiles, np.float64),
            np.int32(len(spec.quantiles)),
            np.float64(spec.quantile_step),
            np.float64(spec.discount),
        )

    def raise_scores(
        self, scores: Array, numbers: Array, codes: Array, keys: Array, leave_one_out: bool
    ) -> None:
        """Raise each score, in place, to the quantile of its row's largest surprisal."""
        self._launch_on_batch(numbers, codes, keys, leave_one_out, None, scores)

    def compute_surprisals(
        self, numbers: Array, codes: Array, keys: Array, leave_one_out: bool
    ) -> Array:
        """Return float64 of shape (n_links, n_rows)."""
        surprisals = self.device.empty((self.n_links, numbers.shape[0]), np.float64)
        self._launch_on_batch(numbers, codes, keys, leave_one_out, surprisals, None)
        return surprisals

    def _launch_on_batch(
        self,
        numbers: Array,
        codes: Array,
        keys: Array,
        leave_one_out: bool,
        surprisals: Array | None,
        scores: Array | None,
    ) -> None:
        device = self.device
        self.launch_on_rows(
            format_kernel_name("score_keys", self.dtype),
            *(device.cast(numbers, self.dtype), np.int32(numbers.shape[1])),
            *(device.cast(codes, np.int32), np.int32(codes.shape[1])),
            *(device.cast(keys, np.int64), np.int32(keys.shape[1])),
            *(*self.links, np.int32(leave_one_out), np.int32(surprisals is not None)),
            device.empty((0,), np.float64) if surprisals is None else surprisals,
            *self.quantiles,
            device.empty((0,), self.dtype) if scores is None else scores,
        )
