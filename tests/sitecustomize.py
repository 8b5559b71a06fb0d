"""Python runs this as it starts, in each process that has tests/ on its PYTHONPATH.

The tests start a hundred interpreters that import torch. At its usual settings, the garbage
collector would take a third of their time in going over torch's objects, at exit too.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
