"""Time and memory of jobs through the command, Python and the studio: `python -m benchmarks.interfaces`."""
