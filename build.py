#!/usr/bin/env python3
"""Generates, compiles, tries and tests jagforge in a checkout. See `python build.py --help`."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("jagforge needs Python 3.10 or later")

from devtools.commands import main

if __name__ == "__main__":
    sys.exit(main())
