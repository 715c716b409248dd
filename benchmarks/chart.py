"""Draws docs/speed.svg from the first table of docs/benchmarks.md. It needs matplotlib."""

import itertools

import matplotlib.pyplot as plt

from peers import HERE

DOCS = HERE.parent / "docs"
COLOURS = {
    "`torch.compile`": "#c6c6c6",
    "Accelerate": "#a9bdd6",
    "Lightning": "#c5b0d5",
    "Best of the grid": "#5f6b7a",
    "autotrainer": "#e8590c",
}


def first_table() -> list[dict[str, str]]:
    lines = (DOCS / "benchmarks.md").read_text().splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: line[:1] != "|", lines))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows, width = first_table(), 0.17
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 2.6), layout="constrained")
    for number, (column, colour) in enumerate(COLOURS.items()):
        places = [place + (number - 2) * width for place in range(len(rows))]
        heights = [float(row[column].split()[0]) for row in rows]
        bars = axes.bar(places, heights, width, color=colour, label=column.strip("`"))
    axes.bar_label(bars, fmt="%.2f", fontweight="bold")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(rows)), [row["Workload"].split(",")[0] for row in rows])
    axes.set_ylabel("times the stock script")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(COLOURS), frameon=False, loc="outside upper center")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
