"""Partitioned datasets in memory, on Dask and from streams; batches and threads."""
