"""Compute kernels: their specifications, three backends, and the dispatch among them."""
