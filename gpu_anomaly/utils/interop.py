"""Convert PyTorch tensors and JAX arrays to NumPy or CuPy arrays, and results back to their type.

`unwrap_array` runs where an input is opened, and `wrap_result` where a result is returned, so the
code between them sees NumPy and CuPy only. Neither library is imported here: an instance of its
array type implies that it is already in `sys.modules`.

Stream order on a GPU
---------------------
DLPack makes CuPy's current stream wait for the work that produces the input. That stream is
synchronized before a result is returned, so the caller may then read the result, and overwrite or
free the input, on any stream. The result is copied into memory that the caller's library owns:
CuPy's pool would otherwise reuse it, once freed, while kernels on another stream still read it.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from gpu_anomaly.utils.devices import CudaDevice, diagnose_gpu, get_device, get_gpu
from gpu_anomaly.utils.typing import Array, JaxArray, TorchTensor
from gpu_anomaly.utils.warnings import warn

_DLPACK_CUDA = 2  # kDLCUDA in dlpack.h


def unwrap_array(value: Any) -> Any:
    """Return a tensor or JAX array as a NumPy or CuPy array, and any other `value` unchanged.

    The result is a view, which callers must not write to. It is a copy only for a dtype that NumPy
    lacks, such as bfloat16 (widened to float32), for a sharded array (gathered on its first
    device), and for a device that CuPy cannot address (copied to the host).
    """
    if _is_instance(value, "torch", "Tensor"):
        return _unwrap_tensor(sys.modules["torch"], value)
    if _is_instance(value, "jax", "Array"):
        return _unwrap_jax_array(sys.modules["jax"], value)
    return value


def wrap_result(result: Array, source: object) -> Array:
    """Return `result` with the type and device of `source`, if that is a tensor or a JAX array.

    `result` is a new array on the device of `unwrap_array(source)`. float64 is rounded to float32
    where the target has no float64: JAX without `jax_enable_x64`, and PyTorch's "mps" device.
    """
    if _is_instance(source, "torch", "Tensor"):
        return _wrap_as_tensor(sys.modules["torch"], result, source)
    if _is_instance(source, "jax", "Array"):
        return _wrap_as_jax_array(sys.modules["jax"], result, source)
    return result


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Test `isinstance` without importing `module_name`."""
    array_type = getattr(sys.modules.get(module_name), class_name, None)
    return array_type is not None and isinstance(value, array_type)


def _open_gpu(index: int) -> CudaDevice | None:
    """Return GPU `index`, or warn and return None if CuPy cannot use it."""
    if problem := diagnose_gpu(index):
        warn(f"An array on cuda:{index} is copied to the host, because {problem}.")
        return None
    return get_gpu(index)


def _round_to_float32(result: Array) -> Array:
    """Round a float64 `result` to float32, with overflow to infinity. Other dtypes are kept."""
    device = get_device(result)
    if result.dtype != device.get_dtype(np.float64):
        return result
    with np.errstate(over="ignore"):
        return device.cast(result, np.float32)


def _unwrap_tensor(torch: ModuleType, tensor: TorchTensor) -> Array:
    """Implement `unwrap_array` for PyTorch. The result is detached from autograd."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"Sparse and nested tensors are not supported, got layout {tensor.layout}. "
            "Pass a dense tensor, such as tensor.to_dense()."
        )
    if tensor.is_meta:
        raise ValueError('A tensor on the "meta" device has no values.')
    if tensor.is_complex():
        raise ValueError(f"Complex data not supported: got a tensor of dtype {tensor.dtype}.")
    tensor = tensor.detach().resolve_neg()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    numpy_floats = (torch.float16, torch.float32, torch.float64)
    if tensor.is_floating_point() and tensor.dtype not in numpy_floats:
        tensor = tensor.float()
    is_cuda = tensor.is_cuda and torch.version.hip is None  # ROCm devices are also named "cuda"
    if is_cuda and (device := _open_gpu(tensor.device.index)):
        return _view_cuda_tensor(torch, tensor, device)
    return tensor.cpu().numpy()


def _view_cuda_tensor(torch: ModuleType, tensor: TorchTensor, device: CudaDevice) -> Array:
    """Return a CuPy view of `tensor`, ordered after the work on PyTorch's current stream."""
    if not tensor.numel():  # its data pointer is null
        return device.empty(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    with device.activate(), torch.cuda.device(tensor.device):
        try:
            return device.cupy.from_dlpack(tensor)
        except BufferError:  # PyTorch refuses a consumer on the per-thread default stream
            torch.cuda.current_stream().synchronize()
            return device.cupy.from_dlpack(torch.to_dlpack(tensor))


def _wrap_as_tensor(torch: ModuleType, result: Array, source: TorchTensor) -> TorchTensor:
    """Implement `wrap_result` for PyTorch."""
    device = get_device(result)
    if not isinstance(device, CudaDevice):
        if source.device.type == "mps":
            result = _round_to_float32(result)
        return torch.from_numpy(result).to(source.device)
    dtype = getattr(torch, result.dtype.name)
    tensor = torch.empty(result.shape, dtype=dtype, device=source.device)
    with device.activate():
        _view_cuda_tensor(torch, tensor, device)[...] = result
    device.synchronize()
    return tensor


def _get_first_jax_device(array: JaxArray) -> Any:
    """Return the device of `array`, or the one with the lowest id if it is sharded."""
    return min(array.devices(), key=lambda device: device.id)


def _unwrap_jax_array(jax: ModuleType, array: JaxArray) -> Array:
    """Implement `unwrap_array` for JAX. A view of host memory is read-only."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            "A traced JAX array has no values. Call the detector outside jax.jit, jax.grad and "
            "jax.vmap, or through jax.pure_callback."
        )
    if not array.is_fully_addressable:
        raise ValueError(
            "A JAX array that is sharded across processes is not supported. "
            "Pass the data of each of array.addressable_shards."
        )
    jax_device = _get_first_jax_device(array)
    if len(array.devices()) > 1:
        array = jax.device_put(array, jax_device)
    if array.dtype.type.__module__ != "numpy":  # bfloat16, float8 or int4, from ml_dtypes
        array = array.astype(np.float32)
    if jax_device.platform == "gpu":
        device_type, index = array.__dlpack_device__()
        if device_type == _DLPACK_CUDA and (device := _open_gpu(index)):
            if not array.size:  # its data pointer is null
                return device.empty(array.shape, array.dtype)
            with device.activate():
                return device.cupy.from_dlpack(array)
    return np.asarray(array)


def _wrap_as_jax_array(jax: ModuleType, result: Array, source: JaxArray) -> JaxArray:
    """Implement `wrap_result` for JAX. A result for each row is sharded as the rows are."""
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        result = _round_to_float32(result)
    target = _get_first_jax_device(source)
    sharding = source.sharding
    if isinstance(sharding, jax.sharding.NamedSharding) and result.shape[0] == source.shape[0]:
        row_spec = jax.sharding.PartitionSpec(*tuple(sharding.spec)[:1])
        target = jax.sharding.NamedSharding(sharding.mesh, row_spec)
    device = get_device(result)
    if not (isinstance(device, CudaDevice) and result.size):
        return jax.device_put(device.get(result), target)
    with device.activate():
        result = device.cast(result, result.dtype)  # JAX imports contiguous buffers only
        device.synchronize()
        view = jax.numpy.from_dlpack(result)
        return jax.device_put(view, target, may_alias=False).block_until_ready()
