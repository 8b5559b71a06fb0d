"""With this folder on PYTHONPATH, an interpreter has only the packages that BARE_PACKAGES lists.

They stay where they are, so the libraries in the cache, which are built for one torch, still fit.
"""

import json
import os
import site
import sys
from importlib.machinery import PathFinder

SITES = [*site.getsitepackages(), site.getusersitepackages()]
FOLDERS, MODULES, DISTRIBUTIONS = json.loads(os.environ["BARE_PACKAGES"])


class ListedOnly:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, FOLDERS) if name in MODULES else None

    @staticmethod
    def find_distributions(context):
        found = PathFinder.find_distributions(type(context)(name=context.name, path=FOLDERS))
        return (each for each in found if each.name in DISTRIBUTIONS)


sys.path[:] = [folder for folder in sys.path if folder not in SITES + FOLDERS]
sys.meta_path.append(ListedOnly)
