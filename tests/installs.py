"""Interpreters that see what a user would have installed, and not the checkout's environment."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from devtools import ROOT
from support import assert_ran, environment, run_python

PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")


def installed_from(source, folder):
    """The settings of a shell in which jagforge is installed, and the checkout is out of reach."""
    site = folder / "site"
    assert_ran(run_python(*PIP, "install", "--no-deps", "--target", site, source, PYTHONPATH=None))
    path = os.pathsep.join(
        [str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    return {"PYTHONPATH": str(site), "PATH": path, "PIP_TARGET": str(site), "PIP_NO_DEPS": "1"}


def with_only(names):
    """The settings of an interpreter that has just these packages, and what they require."""
    found, waiting = {}, list(names)
    while waiting:
        for each in metadata.distributions(name=waiting.pop()):
            if found.setdefault(each.name, each) is each:
                needs = map(Requirement, each.requires or ())
                waiting += [
                    n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})
                ]
    folders = {str(each.locate_file("")) for each in found.values()}
    files = (line for each in found.values() for line in (each.read_text("RECORD") or "").split())
    modules = {line.partition("/")[0].partition(".")[0] for line in files}
    return {
        "BARE_PACKAGES": json.dumps([list(folders), list(modules), list(found)]),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/bare"), environment()["PYTHONPATH"]]),
        "PIP_NO_INDEX": "1",
    }
