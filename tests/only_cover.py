"""A plugin, for `pytest -p only_cover`: a test of each op runs on the covering ops alone."""


def pytest_collection_modifyitems(items):
    from support import COVER, SPEC  # only now, as conftest.py must be the first to import torch

    left_out = SPEC.ops.keys() - COVER.ops.keys()

    def op_of(item):
        op = item.callspec.params.get("op") if hasattr(item, "callspec") else None
        return getattr(op, "name", None)

    items[:] = [item for item in items if op_of(item) not in left_out]
