"""Draws the main table."""

from __future__ import annotations

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .cpu import Row

_COLOURS = {"jagforge": "#1f6fb2", "FBGEMM": "#d9822b", "PyTorch": "#9aa0a6"}


def draw(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.4 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for slot, (who, colour) in enumerate(_COLOURS.items()):
        shown = [(at, row) for at, row in enumerate(rows) if who in row.seconds]
        shares = [100 * row.seconds["copy"] / row.seconds[who] for _, row in shown]
        bars = axes.barh(
            [at + 0.28 * (slot - 1) for at, _ in shown], shares, 0.26, color=colour, label=who
        )
        if who == "jagforge":
            labels = [f"{row.speed_over('FBGEMM'):.1f}x FBGEMM" for row in rows]
            axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(100, color="black", linewidth=0.7, linestyle=":")
    axes.set_yticks(range(len(rows)), [row.workload.name for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.18)
    axes.set_xlabel("Speed, in % of a clone() of as many bytes as the call returns")
    axes.set_title(title, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jagforge"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
