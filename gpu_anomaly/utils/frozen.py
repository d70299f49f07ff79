"""Base classes of the immutable fitted state that a model file holds."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from gpu_anomaly.utils.devices import Device, DeviceCache, get_device
from gpu_anomaly.utils.typing import Array

ArraySpecs = Mapping[str, tuple[str, tuple[str, ...]]]
"""The dtype and axis names of each array attribute. Axes with the same name have equal length."""

TRANSIENT = {"transient": True}
"""Metadata of a dataclass field that is omitted from the model file."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FrozenState:
    """Immutable state, which threads and lazy results can share.

    Each field is an array listed in `ARRAYS`, a JSON value, another `FrozenState`, or a tuple of
    JSON values or instances. A concrete subclass needs an entry in the format registry to be saved.
    """

    ARRAYS: ClassVar[ArraySpecs] = {}
    FINITE: ClassVar[bool] = True
    """Whether loading rejects NaN and infinity in the arrays."""

    def __post_init__(self) -> None:
        for name, (dtype, axes) in self.ARRAYS.items():
            array = np.asarray(getattr(self, name), dtype, order="C").view()
            array.flags.writeable = False
            vars(self)[name] = array if axes else array.item()

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def n_stored_rows(self) -> int:
        """The number of training rows stored in this object and its descendants."""
        values = [getattr(self, field.name) for field in fields(self)]
        values += [item for value in values if isinstance(value, tuple) for item in value]
        return sum(value.n_stored_rows for value in values if isinstance(value, FrozenState))

    def check_consistency(self) -> None:
        """Raise ValueError if loaded fields are inconsistent. Array shapes are already checked."""

    @cached_property
    def device_cache(self) -> DeviceCache:
        """This object's kernels and arrays on each device. It is never serialized."""
        # `cached_property` has no lock, so `setdefault` gives racing threads the same cache.
        return vars(self).setdefault("device_cache", DeviceCache())

    def get_cached[T](self, key: Hashable, device: Device, build: Callable[[], T]) -> T:
        """Return `build()`, which is called once per `key` and `device`."""
        return self.device_cache.get(key, device, build)


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceCachedState(FrozenState):
    """Frozen state whose working arrays are copied to a device together."""

    def build_working_arrays(self) -> dict[str, np.ndarray]:
        """Return the host arrays that scoring needs, in the shapes that it uses."""
        raise NotImplementedError

    def get_device_arrays(self, like: Array) -> SimpleNamespace:
        """Return the working arrays on the device of `like`, copying them on first use."""
        device = get_device(like)
        return self.get_cached("working_arrays", device, lambda: self._copy_arrays(device))

    def _copy_arrays(self, device: Device) -> SimpleNamespace:
        arrays = self.build_working_arrays()
        return SimpleNamespace(**{name: device.put(array) for name, array in arrays.items()})
