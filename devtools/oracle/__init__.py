"""Holds the language's meaning to plain PyTorch. This is `python build.py oracle`.

The interpreter runs the compiler's own graph, so it agrees with any mistake in building that.

plain        runs an op's YAML text with torch and autograd, and imports nothing of jagforge
expressions  each operator and function, and random expressions of them
cases        the ops and calls that try some expressions
compare      runs both sides
"""
