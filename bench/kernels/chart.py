"""Draws the figures that bench.kernels.run saved: python -m bench.kernels.chart JSON SVG"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

PANELS = {
    "softmax/float16 ": "FP16 softmax on 256 MiB, by row length (GB/s)",
    "masked softmax/": "FP16 mask and softmax (GB/s)",
    "decode/28:4x128, ": "Decode attention, batch x context (GB/s)",
    "prompt/": "Causal prompt attention (TFLOP/s)",
}
COLOURS = {
    "gannet": "#d95f02",
    "copy": "#bbbbbb",
    "eager": "#a6cee3",
    "compile": "#1f78b4",
    "cuDNN": "#33a02c",
    "FlashAttention-2": "#b2df8a",
    "FlashInfer": "#7570b3",
}


def rate(row: dict[str, Any], name: str) -> float:
    """In GB/s, or for a case that counts operations in TFLOP/s."""
    return float((row["n_flops"] / 1e6 or row["n_bytes"] / 1e3) / row["us"][name])


def draw(report: dict[str, Any], path: Path) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gannet", "font.size": 9})
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(f"{report['device']}: higher is better")
    for index, (prefix, title) in enumerate(PANELS.items()):
        axes = figure.add_subplot(2, 2, index + 1, title=title)
        rows = {
            name.removeprefix(prefix): row
            for name, row in report["cases"].items()
            if name.startswith(prefix)
        }
        names = [name for name in COLOURS if any(name in row["us"] for row in rows.values())]
        for place, name in enumerate(names):
            width = 0.8 / len(names)
            lefts = [i - 0.4 + place * width for i in range(len(rows))]
            heights = [rate(row, name) if name in row["us"] else 0 for row in rows.values()]
            axes.bar(lefts, heights, width, align="edge", label=name, color=COLOURS[name])
        axes.set_xticks(range(len(rows)), list(rows), rotation=15)
        axes.margins(y=0.18)
        if names:
            axes.legend(ncols=len(names), loc="upper center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
