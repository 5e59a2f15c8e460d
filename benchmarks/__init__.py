"""Speed beside every peer that is installed. Run `python -m benchmarks --help`."""
