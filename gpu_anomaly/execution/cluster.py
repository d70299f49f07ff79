"""Check and describe the local devices, and connect to a Dask cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpu_anomaly.execution.threads import get_thread_count
from gpu_anomaly.execution.workers import get_current_client
from gpu_anomaly.kernels import dispatch
from gpu_anomaly.utils import devices

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

_CONNECT_TIMEOUT_SECONDS = 15
_WORKER_TIMEOUT_SECONDS = 60  # a container's worker may start well after its scheduler


def require_device(device: str) -> None:
    """Raise if `device` is invalid, or if it is unavailable locally and there is no cluster."""
    devices.check_device(device)
    if get_current_client() is None:
        devices.select_device(device, devices.CPU)


def describe_devices() -> list[str]:
    """Describe the devices of this machine.

    Returns
    -------
    list of str
        One line for the CPU and one for each GPU, or the reason that no GPU is usable.
    """
    lines = [f"CPU: {get_thread_count()} thread(s), {dispatch.get_backend(devices.CPU)} kernels"]
    if reason := devices.diagnose_gpu():
        return [*lines, f"GPU: none usable, because {reason}."]
    runtime = devices.get_gpu().cupy.cuda.runtime
    for index in range(runtime.getDeviceCount()):
        properties = runtime.getDeviceProperties(index)
        memory_gib = properties["totalGlobalMem"] >> 30
        lines.append(f"GPU cuda:{index}: {properties['name'].decode()}, {memory_gib} GiB")
    if find_spec("dask_cuda") is None:
        lines.append("dask-cuda is not installed, so --device all will not work.")
    return lines


@contextmanager
def connect(
    device: str = "auto", scheduler: str | None = None
) -> Iterator[tuple[str, "Client | None"]]:
    """Connect to a Dask cluster, if one is needed, for the duration of a `with` block.

    Parameters
    ----------
    device : str, default="auto"
        "auto", "cpu", "cuda", "cuda:N", or "all". Without `scheduler`, "all" starts a dask-cuda
        cluster on every local GPU.
    scheduler : str, optional
        The address of a running Dask scheduler.

    Yields
    ------
    device : str
        The device to pass to detectors. "all" becomes "cuda".
    client : distributed.Client or None
        None if no cluster is used.
    """
    if device != "all" and scheduler is None:
        require_device(device)
        yield device, None
        return
    import dask
    from distributed import Client

    with ExitStack() as stack:
        # The partitions of a streaming dataset are embedded in the task graph.
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})
        )
        target = scheduler or stack.enter_context(_start_local_gpu_cluster())
        try:
            client = stack.enter_context(Client(target, timeout=_CONNECT_TIMEOUT_SECONDS))
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except OSError as error:
            raise OSError(
                f"Cannot connect to a Dask scheduler with at least one worker at {target}: {error}"
            ) from None
        yield "cuda" if device == "all" else device, client


def _start_local_gpu_cluster() -> "LocalCluster":
    devices.get_gpu()
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise RuntimeError(
            f"--device all needs dask-cuda ({error}). "
            "Install the multi-gpu-cuda12 or multi-gpu-cuda13 extra."
        ) from None
    return LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0")
