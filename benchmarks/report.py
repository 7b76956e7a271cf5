"""Renders the results of the benchmarks into docs/benchmarks.md.

python -m benchmarks.report RESULTS.json...
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.targets import TARGETS

DOCS = Path(__file__).parent.parent / "docs"


def number(value):
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown(rows, headers):
    return "\n".join(f"|{'|'.join(cells)}|" for cells in (headers, ["-"] * len(headers), *rows))


def targets_table(results):
    rows = []
    for target in TARGETS:
        try:
            ratio = target.ratio(results)
        except KeyError:  # that benchmark was not part of the run
            continue
        met = ratio <= target.goal if target.at_most else ratio >= target.goal
        goal = f"{'≤' if target.at_most else '≥'} {target.goal}"
        rows.append((target.what, goal, f"{ratio:.2f}", "met" if met else "**missed**"))
    return markdown(rows, ("Ratio", "Target", "Measured", ""))


def figures_table(title, unit, rows):
    columns = list(dict.fromkeys(column for values in rows.values() for column in values))
    body = [(name, *(number(values.get(column)) for column in columns)) for name, values in rows.items()]
    return f"### {title}{f' ({unit})' if unit else ''}\n\n{markdown(body, ('', *columns))}"


def plot(rows, path):
    routes = ["eager", "jax.jit", "executor", "compile_executor"]
    figure, axes = plt.subplots(figsize=(10, 4), layout="constrained")
    for index, route in enumerate(routes):
        places = [position + (index + 0.5) / (len(routes) + 1) - 0.45 for position in range(len(rows))]
        axes.bar(places, [values[route] for values in rows.values()], 1 / (len(routes) + 1), label=route)
    axes.set(yscale="log", ylabel="median µs a step (lower is better)", xticks=range(len(rows)), xticklabels=list(rows))
    figure.legend(loc="outside upper center", ncols=len(routes), frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def render(runs, docs):
    results, units = defaultdict(dict), {}
    for benchmark in (each for run in runs for each in run["benchmarks"]):
        table, _, row = benchmark["group"].partition("/")
        values, units[table] = benchmark["extra_info"]["values"], benchmark["extra_info"]["unit"]
        results[table].update(values if row == "*" else {row: values})  # "*" stands for several rows
    results, machine = dict(results), runs[0]["machine_info"]
    setting = f"torch {machine['torch']}, Python {machine['python_version']}, {machine['cpu']['brand_raw']}"
    parts = [f"Measured with {setting}, {machine['cpu']['count']} cores.", targets_table(results)]
    plot(results["whole steps"], docs / "benchmarks.png")
    parts += [figures_table(title, units[title], rows) for title, rows in results.items()]
    page, section = docs / "benchmarks.md", re.compile(r"(<!-- figures -->\n).*(<!-- end of figures -->)", re.DOTALL)
    page.write_text(section.sub(lambda found: found[1] + "\n\n".join(parts) + "\n" + found[2], page.read_text()))
    print(parts[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    render([json.loads(each.read_text()) for each in parser.parse_args().results], DOCS)
