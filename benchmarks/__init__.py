"""The measurements behind every figure in the docs. Run `python -m benchmarks --help`."""
