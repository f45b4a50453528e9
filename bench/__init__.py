"""Benchmarks through HTTP, beside a PyTorch baseline. Start at `python -m bench.run --help`."""
