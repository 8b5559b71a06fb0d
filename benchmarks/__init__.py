"""Times the ops beside FBGEMM, plain PyTorch and a copy. Run it with `python build.py bench`."""
