"""Puts the results of bench/compare in docs/performance.md, as a summary, a chart and tables."""
import argparse
import json
import math
import re
from pathlib import Path
from statistics import geometric_mean

DOCS = Path(__file__).resolve().parents[2] / "docs"
TYPES = "f32", "bf16"


def rows_of(**families):
    return [f"{family}/{case}/{t}" for family, cases in families.items() for case in cases.split() for t in TYPES]


OP_ROWS = rows_of(
    rms_norm="small medium large",
    conv1d="whisper dilated short conformer waveform tiny",
    attention="short grouped long encoder window",
    expert_projection="few many fine",
)
MAIN_ROWS = rows_of(linear="ffn large small") + OP_ROWS + rows_of(step="mlp tcn hybrid llama")
PEAK_SHAPES = "linear/ffn", "linear/large"
MEMORY_SHAPES = "step/hybrid", "step/llama"


def shape_of(row):
    return row.rpartition("/")[0]


def type_of(row):
    return row.rpartition("/")[2]


def ratio(result):
    return result["peer"] / result["ours"]


def milliseconds(seconds):
    """To three figures, and never with an exponent."""
    value = 1000 * seconds
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def mean_and_worst(results, rows):
    """The geometric mean of the rows' ratios, and the least with its row."""
    ratios = {row: ratio(results[row]) for row in rows}
    worst = min(ratios, key=ratios.get)
    return f"{geometric_mean(ratios.values()):.2f}", f"{ratios[worst]:.2f}, on {worst}"


def summary(results):
    """The headline figures, as sentences."""
    general = [row for row in results if row not in MAIN_ROWS]
    for title, group in ("rows of the four ops", OP_ROWS), ("general rows", general):
        if rows := [row for row in group if row in results]:
            count = len(group) if rows == group else f"{len(rows)} of the {len(group)}"
            mean, worst = mean_and_worst(results, rows)
            yield f"Over {count} {title}, the geometric mean of the ratios is {mean}, and the worst is {worst}."
    for row, result in results.items():
        if "share_of_peak" in result:
            yield f"{row} runs at {result['share_of_peak']:.0%} of the measured arithmetic peak."
        if "peer_bytes" in result:
            ours, theirs = result["our_bytes"] / 1e6, result["peer_bytes"] / 1e6
            yield f"{row} peaks at {ours:,.0f} MB, which is {ours / theirs:.0%} of PyTorch's {theirs:,.0f}."


def by_shape(results):
    shapes = {}
    for row, result in results.items():
        shapes.setdefault(shape_of(row), {})[type_of(row)] = result
    return shapes


def markdown(header, alignment, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, alignment, *rows])


def main_table(results):
    def cells(result):
        return milliseconds(result["ours"]), milliseconds(result["peer"]), f"{ratio(result):.2f}"

    header = ["Row", "f32, ms", "PyTorch", "Ratio", "bf16, ms", "PyTorch", "Ratio"]
    rows = [[shape, *cells(typed["f32"]), *cells(typed["bf16"])] for shape, typed in by_shape(results).items()]
    return markdown(header, ["---"] + 6 * ["--:"], rows)


def general_table(results):
    """There are too many to list, so a line for each family."""
    families = {}
    for row in results:
        families.setdefault(row.split("/")[0], []).append(row)
    rows = [[family, str(len(rows)), *mean_and_worst(results, rows)] for family, rows in families.items()]
    return markdown(["General family", "Rows", "Geometric mean", "Worst"], ["---", "--:", "--:", "---"], rows)


def draw(results, path):
    """Bars that start at a tie, on a logarithmic axis, so that a loss points left and equal factors look equal."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pullback", "font.size": 9})
    shapes = by_shape(results)
    families = [shape.split("/")[0] for shape in shapes]
    places = [i + 0.5 * len(set(families[: i + 1])) for i in range(len(shapes))]  # a gap between families
    figure = Figure(figsize=(7.5, 1 + 0.3 * places[-1]), layout="constrained")
    axes = figure.subplots()
    for dtype, label, colour, shift in ("f32", "float", "#1f5fa8", -0.2), ("bf16", "bfloat16", "#e8952e", 0.2):
        bars = {at + shift: ratio(typed[dtype]) for at, typed in zip(places, shapes.values())}
        drawn = axes.barh(list(bars), [r - 1 for r in bars.values()], 0.4, left=1, color=colour, label=label)
        axes.bar_label(drawn, [f"{r:.1f}" for r in bars.values()], padding=2, fontsize=7)
    ratios = [1, *map(ratio, results.values())]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(ratios) / 1.15, max(ratios) * 1.2), ylim=(places[-1] + 0.8, places[0] - 0.8), axisbelow=True)
    axes.set_title("Times as fast as PyTorch at its best", loc="left", fontweight="bold")
    axes.set_yticks(places, shapes)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(length=0)
    axes.grid(axis="x", color="0.88")
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(prog="bench/compare publish", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help='JSON: {row: {"peer": seconds, "ours": seconds, ...}}')
    results = {}
    for path in parser.parse_args().results:
        results |= json.loads(path.read_text())
    main_results = {row: results[row] for row in MAIN_ROWS if row in results}
    general = {row: result for row, result in results.items() if row not in MAIN_ROWS}
    if missing := [row for row in MAIN_ROWS if row not in results]:
        parser.error(f"only a whole run can be published, and these rows are missing: {', '.join(missing)}")

    draw(main_results, DOCS / "performance.svg")
    parts = ["![Each row's speed over PyTorch's](performance.svg)", "\n".join(f"- {line}" for line in summary(results))]
    parts += [main_table(main_results)] + ([general_table(general)] if general else [])
    page = DOCS / "performance.md"
    opening, closing = "<!-- bench/compare publish writes from here -->", "<!-- to here -->"
    before, _, after = re.split(f"{opening}|{closing}", page.read_text())
    page.write_text(before + "\n\n".join([opening, *parts, closing]) + after)


if __name__ == "__main__":
    main()
