"""Benchmarks of `--method sgp`: `accuracy` runs the paper's protocols, and `speed` times the stages and kernels."""
