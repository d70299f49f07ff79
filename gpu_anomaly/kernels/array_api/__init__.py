"""Reference kernels, written against the array API."""
