"""Benchmarks through HTTP, beside vLLM. Start at `python -m bench.run --help`."""
