"""Print fastnorm's configuration."""

import argparse
import sys

from fastnorm._config import show_config


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fastnorm", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="also check and time each norm, on the CPU and any GPU; exit with 1 if one is wrong",
    )
    checks = parser.parse_args().check
    try:
        show_config()
    except RuntimeError as error:
        sys.exit(f"fastnorm: {error}")
    if checks:
        from fastnorm._self_check import check

        sys.exit(not check())


if __name__ == "__main__":
    main()
