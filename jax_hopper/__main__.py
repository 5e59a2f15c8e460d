"""The command line."""

import argparse
import json
import sys

from jax_hopper.doctor import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_hopper")
    summary = "report the GPU and the toolchain, and prove them with a real launch; exit 0 only if kernels run"
    doctor = parser.add_subparsers(required=True, dest="command").add_parser(
        "doctor", help=summary, description=summary
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json
    found = report.examine()
    print(json.dumps(found, indent=2) if as_json else report.as_text(found))
    return 0 if found["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
