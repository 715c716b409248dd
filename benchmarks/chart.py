"""Draws docs/speed.svg from the first table of docs/benchmarks.md. It needs matplotlib."""

import itertools

import matplotlib.pyplot as plt

from peers import HERE

DOCS = HERE.parent / "docs"
COLOURS = {"Run of 3 s": "#c6c6c6", "Run of 20 s": "#e8590c", "Settled": "#5f6b7a"}


def first_table() -> list[dict[str, str]]:
    lines = (DOCS / "benchmarks.md").read_text().splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: line[:1] != "|", lines))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows, width = first_table(), 0.27
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 3.2), layout="constrained")
    for number, (column, colour) in enumerate(COLOURS.items()):
        places = [place + (number - 1) * width for place in range(len(rows))]
        heights = [float(row[column].split()[0]) for row in rows]
        axes.bar(places, heights, width, color=colour, label=column)
    axes.axhline(1, color="black", linewidth=0.6)
    names = [row["Job"].split(",")[0] for row in rows]
    axes.set_xticks(range(len(rows)), names, rotation=30, ha="right")
    axes.set_ylabel("times the stock script")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(COLOURS), frameon=False, loc="outside upper center")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
