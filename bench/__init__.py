"""Benchmarks and experiments. Run each from the repository root as `python -m bench.NAME`."""
