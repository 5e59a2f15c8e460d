"""Speed beside every baseline that is installed. Run `python -m benchmarks --help`."""
