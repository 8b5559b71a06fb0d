"""Reads the keys of each built-in pattern, and adds the steps that it stands for.

A reader must prove or guard every access, and that each result is written in full.
"""

from . import call, cumulative, map, multi_copy, partition, picks, ragged, runs, scan, scatter, sort

_MODULES = (call, cumulative, map, multi_copy, partition, picks, ragged, runs, scan, scatter, sort)
BUILT_IN = dict(sorted(item for module in _MODULES for item in module.PATTERNS.items()))
