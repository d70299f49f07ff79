"""Import every module of the package, and the GPU benchmark, in the running interpreter."""

from importlib import import_module
from pkgutil import walk_packages

import gpu_anomaly

names = [module.name for module in walk_packages(gpu_anomaly.__path__, "gpu_anomaly.")]
for name in (*names, "bench.gpu"):
    import_module(name)
print(f"Imported {len(names)} modules.")
