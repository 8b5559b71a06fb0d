"""Reads YAML into the graph: names, types, shapes, and a guard for all that can go wrong."""
