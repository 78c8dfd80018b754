"""The benchmark's table as a chart."""

import numpy as np
from matplotlib.figure import Figure

_TITLES = {"loopback": "Loopback", "link": "400 Mbit/s link"}
_BARS = (("ours", "seqweave", "#4c78a8", -0.19), ("theirs", "fastest peer", "#bab0ac", 0.19))


def draw(path, results):
    wires = list(dict.fromkeys(result["wire"] for result in results))
    figure = Figure(figsize=(5.5 * len(wires), 3.8), layout="constrained")
    for wire, axes in zip(wires, figure.subplots(1, len(wires), squeeze=False)[0], strict=True):
        rows = [result for result in results if result["wire"] == wire]
        for key, label, colour, offset in _BARS:
            bars = {place + offset: row[key] for place, row in enumerate(rows) if key in row}
            if bars:
                medians, lows, highs = np.array(list(bars.values()), dtype=float).T
                errors = medians - lows, highs - medians
                drawn = axes.barh(list(bars), medians, 0.38, xerr=errors, color=colour, label=label)
                axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize="small")
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(rows)), [row["row"] for row in rows])
        axes.set(title=_TITLES[wire], xlabel="time, as a multiple of the floor")
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
