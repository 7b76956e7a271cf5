"""Renders the results of the benchmarks into docs/benchmarks.md.

python -m benchmarks.report RESULTS.json...
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.targets import SECTIONS

DOCS = Path(__file__).parent.parent / "docs"


def number(value):
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown(rows, headers):
    return "\n".join(f"|{'|'.join(cells)}|" for cells in (headers, ["-"] * len(headers), *rows))


def targets_table(targets, results):
    rows = []
    for target in targets:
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


def section_of(benchmark):
    file = Path(benchmark["fullname"].partition("::")[0]).name
    named = [name for name, section in SECTIONS.items() if file in section.files]
    return named[0] if named else next(name for name, section in SECTIONS.items() if not section.files)


def render(runs, docs):
    """Sections of the page that the runs have no figures for stay as they are."""
    sections, units, machine = defaultdict(dict), {}, runs[0]["machine_info"]
    for benchmark in (each for run in runs for each in run["benchmarks"]):
        table, _, row = benchmark["group"].partition("/")
        values, units[table] = benchmark["extra_info"]["values"], benchmark["extra_info"]["unit"]
        rows = sections[section_of(benchmark)].setdefault(table, {})
        rows.update(values if row == "*" else {row: values})  # "*" stands for several rows
    setting = f"torch {machine['torch']}, Python {machine['python_version']}, {machine['cpu']['brand_raw']}"
    page = docs / "benchmarks.md"
    for name, results in sections.items():
        targets = targets_table(SECTIONS[name].targets, results)
        parts = [f"Measured with {setting}, {machine['cpu']['count']} cores.", targets]
        parts += [figures_table(title, units[title], rows) for title, rows in results.items()]
        before, start, rest = page.read_text().partition(f"<!-- figures: {name} -->\n")
        page.write_text(before + start + "\n\n".join(parts) + rest[rest.index("\n<!-- end of figures -->") :])
        if "whole steps" in results:
            plot(results["whole steps"], docs / "benchmarks.png")
        print(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    render([json.loads(each.read_text()) for each in parser.parse_args().results], DOCS)
