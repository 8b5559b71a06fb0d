"""Tests an op from its YAML alone: random calls, valid and broken, judged by the interpreter."""
