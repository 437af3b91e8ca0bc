"""Results as a Markdown table, and as the README's chart."""

from collections.abc import Sequence

from .timing import Row

BARS = {"transformers": "#b4b8bf", "compiled": "#7b838f", "libmoe": "#1a6fd4"}
LABELS = {"transformers": "transformers (grouped_mm)", "compiled": "torch.compile"}


def cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def markdown(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_chart(rows: Sequence[Row], device: str, path: str) -> None:
    """Each way's training speed, as a share of the bound's."""
    import matplotlib

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "libmoe", "font.size": 9})
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    ways = [way for way in BARS if way in rows[0]]
    width = 0.8 / len(ways)
    for i, way in enumerate(ways):
        bars = axes.bar(
            [at + (i + 0.5) * width - 0.4 for at in range(len(rows))],
            [100 * float(row["bound"]) / float(row[way]) for row in rows],
            width,
            color=BARS[way],
            label=LABELS.get(way, way),
        )
        axes.bar_label(bars, [cell(row[way]) for row in rows], fontsize=7, padding=1)
    axes.set_xticks(range(len(rows)), [str(row["model"]) for row in rows])
    axes.set_ylim(0, 120)
    axes.set_yticks(range(0, 101, 25))
    axes.set_ylabel("speed, % of bare cuBLAS GEMMs")
    axes.set_title(f"Experts, forward and backward, bf16, {device} (labels: ms)", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left")
    figure.savefig(path, metadata={"Date": None})
