"""The chart of `compare`."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#d95f02", "#555555", "#999999", "#cccccc", "#7570b3")


def draw(media: dict[str, dict[str, dict[str, list[float]]]], systems: list[str], path: Path) -> None:
    """A panel for each medium, in which each row is scaled to its fastest system."""
    figure, height = Figure(figsize=(2 + 5.5 * len(media), 11), layout="constrained"), 0.8 / len(systems)
    panels = figure.subplots(1, len(media), squeeze=False, sharey=True)[0]
    for panel, (medium, samples) in zip(panels, media.items(), strict=True):
        rows = {row: figures for row, figures in samples.items() if all(name in figures for name in systems)}
        for place, figures in enumerate(rows.values()):
            scale = max(median(figures[name]) for name in systems)
            for number, name in enumerate(systems):
                low, middle, high = (pick(figures[name]) / scale for pick in (min, median, max))
                at = place + (number + 0.5) * height - 0.4
                panel.barh(at, middle, height, color=COLOURS[number], label=None if place else name)
                panel.hlines(at, low, high, colors="black", linewidth=0.6)
                panel.text(high + 0.02, at, f"{middle * scale:,.0f}", va="center", fontsize=7)
        panel.set_yticks(range(len(rows)), list(rows))
        panel.set(title=f"On {medium}", xticks=[], xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(systems))
    figure.supxlabel(
        "MiB/s; a second for 4 KiB reads and small files; runs a minute for trees. Lines span the rounds.",
        fontsize=9,
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sheen"}):
        figure.savefig(path, metadata={"Date": None})
