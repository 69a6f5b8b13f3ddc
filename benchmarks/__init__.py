"""Speed and memory, against peers. `python -m benchmarks --help` is the way in."""
