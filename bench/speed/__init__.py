"""The CPU speed benchmark. Run it as `python -m bench.speed`."""
