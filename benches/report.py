#!/usr/bin/env python3
"""Print the `--json` results of benchmarks as Markdown tables, and draw them all as one bar chart.

usage: report.py CHART.svg RESULTS.json...
"""

import json
import sys
from pathlib import Path

from benchmark import Result

# Chart dimensions, in pixels.
LABEL_WIDTH = 130
ROW_HEIGHT = 20
WIDTH_PER_SPEEDUP = 34


def compute_speedup(result: Result) -> float:
    return result.baseline_seconds / result.hpipe_seconds


def format_cell(result: Result | None) -> str:
    if not result:
        return ""
    speedup = compute_speedup(result)
    return f"{speedup:.2f}x" if speedup >= result.target_speedup else f"**{speedup:.2f}x**"


def format_table(results: dict[str, Result]) -> str:
    """Put all front ends of a job, such as `pricing (hql)`, in one row. A speedup below its target is bold."""
    jobs: dict[str, dict[str, Result]] = {}
    for name, result in results.items():
        job, _, front_end = name.partition(" ")
        jobs.setdefault(job, {})[front_end.strip("()") or "hpipe"] = result
    front_ends = sorted({front_end for runs in jobs.values() for front_end in runs}, reverse=True)
    lines = [
        "| job | fastest baseline | its seconds | " + " | ".join(front_ends) + " | target |",
        "|---|---|" + "--:|" * (len(front_ends) + 2),
    ]
    for job, runs in jobs.items():
        cells = " | ".join(format_cell(runs.get(front_end)) for front_end in front_ends)
        first = next(iter(runs.values()))
        lines.append(
            f"| {job} | {first.baseline} | {first.baseline_seconds:.2f} | {cells} | {first.target_speedup:g}x |"
        )
    return "\n".join(lines)


def render_chart(results: dict[str, Result]) -> str:
    width = round(LABEL_WIDTH + max(map(compute_speedup, results.values())) * WIDTH_PER_SPEEDUP + 190)
    height = ROW_HEIGHT * len(results) + 50
    shapes = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            ' font-family="sans-serif" font-size="13">'
        ),
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Speedup over the fastest baseline (the line is 1x; green is hql)</text>',
    ]
    for row_index, (job, result) in enumerate(results.items()):
        top = 36 + row_index * ROW_HEIGHT
        speedup = compute_speedup(result)
        label_x = LABEL_WIDTH + max(speedup, 1) * WIDTH_PER_SPEEDUP + 6
        colour = "#3c9a5f" if "(hql)" in job else "#3b7dc4"
        shapes += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 12}" text-anchor="end">{job.split()[0]}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{speedup * WIDTH_PER_SPEEDUP:.0f}" height="15" fill="{colour}"/>',
            f'<text x="{label_x:.0f}" y="{top + 12}">{speedup:.1f}x {result.baseline}</text>',
        ]
    shapes.append(
        f'<path d="M{LABEL_WIDTH + WIDTH_PER_SPEEDUP} 31V{height - 14}" stroke="black" stroke-dasharray="3"/></svg>\n'
    )
    return "\n".join(shapes)


if __name__ == "__main__":
    benchmarks = [
        {job: Result(**result) for job, result in json.loads(Path(path).read_text()).items()} for path in sys.argv[2:]
    ]
    print("\n\n".join(map(format_table, benchmarks)))
    Path(sys.argv[1]).write_text(
        render_chart({job: result for results in benchmarks for job, result in results.items() if "(tools)" not in job})
    )
