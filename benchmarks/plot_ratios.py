"""Draw docs/gpu-ratios.svg from the table in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| `([\w-]+)` \| `(\w+)` \| [\d,.]+ \| [\d,.]+ \| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    ratios: dict[str, dict[str, float]] = {}
    for model, workload, ratio in ROW.findall((DOCS / "performance.md").read_text("utf-8")):
        ratios.setdefault(model, {})[workload] = float(ratio)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "windlass"})
    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    width = 0.8 / len(ratios)
    for number, (model, row) in enumerate(ratios.items()):
        places = np.arange(len(row)) + (number - (len(ratios) - 1) / 2) * width
        axes.bar_label(axes.bar(places, list(row.values()), width, label=model), fmt="%.2f")
        axes.set_xticks(range(len(row)), list(row))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(ylabel="Times llama.cpp's best", title="H100 with 8 GiB of VRAM, 8 Xeon threads")
    axes.margins(y=0.12)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(DOCS / "gpu-ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
