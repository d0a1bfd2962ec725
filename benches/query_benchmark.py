#!/usr/bin/env python3
"""Benchmark queries, as pipelines and in hql, against DuckDB, ClickHouse and Polars; verify the rows against DuckDB's.

Exits 1 if a result is wrong or misses its target speedup. docs/speed.md has the set-up.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import duckdb
from benchmark import Result, add_runner_options
from query_jobs import JOBS, WIDE_JOBS, Job
from query_tables import SOURCES
from warehouse_jobs import WAREHOUSE_JOBS

ALL_JOBS = JOBS | WIDE_JOBS | WAREHOUSE_JOBS
ENGINES_SCRIPT = Path(__file__).resolve().with_name("engines.py")
BASELINE_NAMES = {"duckdb": "DuckDB", "clickhouse": "ClickHouse", "polars": "Polars"}


@dataclass(frozen=True)
class TableArgument:
    """Formats a table as command-line arguments of the tools: its path and format options."""

    name: str
    path: Path

    def __format__(self, spec: str) -> str:
        source = SOURCES[self.name]
        columns = f"--columns {shlex.quote(' '.join(source.columns.split()))}"
        options = {
            "csv": f"-H --to tsv {columns}",
            "txt": f"-d ';' --to tsv {columns}",
            "tsv": columns,
            "jsonl": f"--format jsonl --to tsv {columns}",
        }
        return f"{self.path} {options.get(source.extension, '')}"


def build_baseline_command(baseline: str, job: Job, paths: dict[str, Path]) -> list[str]:
    query, is_text = job.dialects.get(baseline, job.sql), job.output_format == "tsv"
    scans = {name: getattr(SOURCES[name], f"build_{baseline}_scan")(path) for name, path in paths.items()}
    if baseline == "duckdb":
        options = "FORMAT csv, DELIMITER '\t', HEADER false, QUOTE '', NULLSTR '\\N'" if is_text else "FORMAT parquet"
        query = f"COPY ({query.format(**scans)}) TO 'out' ({options})"
    elif baseline == "clickhouse":
        settings = " SETTINGS format_csv_delimiter = ';'" if "weather" in paths else ""
        query = (
            f"INSERT INTO FUNCTION file('out', {'TSVRaw' if is_text else 'Parquet'}) {query.format(**scans)}{settings}"
        )
    else:
        frames = ", ".join(f"{name}={scan}" for name, scan in scans.items())
        named_query = query.format(**{name: name for name in paths})
        frame = (
            f"pl.SQLContext({frames}).execute({named_query!r})" if query.startswith("SELECT") else query.format(**scans)
        )
        text = "sink_csv('out', separator='\\t', include_header=False, quote_style='never', null_value=r'\\N')"
        query = f"{frame}.{text}" if is_text else f"{frame}.sink_parquet('out', compression='snappy')"
    return [sys.executable, str(ENGINES_SCRIPT), baseline, query]


def time_command(command: list[str], directory: Path) -> float:
    (directory / "out").unlink(missing_ok=True)
    os.sync()
    start = time.perf_counter()
    process = subprocess.run(command, cwd=directory, check=False, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().rpartition("\n")[2][:120])
    return float(process.stdout) if command[0] == sys.executable else time.perf_counter() - start


def compute_checksum(path: Path, output_format: str, skipped_line_count: int) -> list[float]:
    """Return an order-independent checksum: the row count, and two sums per column.

    One sum is of the column's numeric values, and the other of the hashes of its remaining values.
    """
    text = f"read_csv('{path}', delim='\t', quote='', header=false, all_varchar=true, skip={skipped_line_count})"
    rows = "SELECT COLUMNS(*)::VARCHAR FROM " + (text if output_format == "tsv" else f"read_parquet('{path}')")
    items = "count(*), sum(try_cast(COLUMNS(*) AS DOUBLE)), sum(if(try_cast(COLUMNS(*) AS DOUBLE) IS NULL, hash(COLUMNS(*)) % 1000003, 0))"
    db = duckdb.connect()
    db.execute("SET enable_progress_bar = false")
    return [float(value or 0) for value in db.sql(f"SELECT {items} FROM ({rows})").fetchall()[0]]


def ensure_tables(job: Job, args: argparse.Namespace) -> dict[str, Path]:
    """Return the paths of the tables in `job.sql`, generating any that do not exist."""
    paths = {}
    for table in re.findall(r"\{(\w+)\}", job.sql):
        paths[table] = args.data.resolve() / f"{table}-x{args.scale:g}-s{args.seed}" / SOURCES[table].get_file_name()
        if not paths[table].exists():
            paths[table].parent.mkdir(parents=True, exist_ok=True)
            SOURCES[table].generate_data(paths[table], args.scale, args.seed)
    return paths


def build_hpipe_command(
    front_end: str, job: Job, paths: dict[str, Path], directory: Path, options: str = ""
) -> list[str]:
    """Return the command for `front_end`, "tools" or "hql". For hql, also create the tables in the warehouse."""
    if front_end == "tools":
        pipeline = job.pipeline.format(**{name: TableArgument(name, path) for name, path in paths.items()})
        return ["bash", "-o", "pipefail", "-c", f"{{ {pipeline}; }} > out"]
    tables = " ".join(SOURCES[name].build_hive_ddl(name, path) for name, path in paths.items())
    time_command(["hql", "-e", tables], directory)
    query = job.sql.format(**{name: name for name in paths})
    return ["bash", "-c", f"hql {options} --to {job.output_format} -e {shlex.quote(query)} > out"]


def measure_floor(job: Job, paths: dict[str, Path], directory: Path, rounds: int) -> float:
    """Return the median seconds that hql takes to decode the columns that `job` names, and to do nothing else."""
    words = set(re.findall(r"\w+", job.sql))
    statements = []
    for table in paths:
        columns = [name for name, _ in SOURCES[table].parse_columns() if name in words or "SELECT *" in job.sql]
        counts = ", ".join(f"count(if({column} IS NULL, 1, NULL))" for column in columns)
        statements.append(f"SELECT {counts} FROM {table}")
    return statistics.median(time_command(["hql", "-e", ";".join(statements)], directory) for _ in range(rounds))


def verify_checksum(actual: list[float], expected: list[float]) -> None:
    if len(actual) != len(expected) or any(abs(a - b) > 1e-9 * abs(b) for a, b in zip(actual, expected, strict=True)):
        raise RuntimeError(f"the output rows differ: checksum {actual}, expected {expected}")


def run_benchmark(
    name: str, paths: dict[str, Path], directory: Path, front_ends: list[str], rounds: int
) -> dict[str, Result | None]:
    job, times = ALL_JOBS[name], {}
    expected: list[float] = []
    for baseline in ("duckdb", "clickhouse", "polars"):
        try:
            times[baseline] = time_command(build_baseline_command(baseline, job, paths), directory)
            expected = expected or compute_checksum(directory / "out", job.output_format, 0)
        except RuntimeError as error:
            print(f"  {baseline} did not run: {error}")
    for baseline in [baseline for baseline in times if times[baseline] < 2 * min(times.values())]:
        times[baseline] = min(times[baseline], time_command(build_baseline_command(baseline, job, paths), directory))
    fastest = min(times, key=lambda baseline: times[baseline])
    print(" ", ", ".join(f"{baseline} {elapsed_seconds:.2f} s" for baseline, elapsed_seconds in times.items()))
    results: dict[str, Result | None] = {}
    for front_end in front_ends if job.pipeline else ["hql"]:
        label = f"{name} ({front_end})"
        try:
            hpipe_command = build_hpipe_command(front_end, job, paths, directory)
            pairs = [
                (
                    time_command(build_baseline_command(fastest, job, paths), directory),
                    time_command(hpipe_command, directory),
                )
                for _ in range(rounds)
            ]
            verify_checksum(
                compute_checksum(directory / "out", job.output_format, int(front_end == "tools" and "groups" in paths)),
                expected,
            )
        except RuntimeError as error:
            print(f"{label}: FAILED: {error}", flush=True)
            results[label] = None
            continue
        baseline_seconds, hpipe_seconds = (statistics.median(samples) for samples in zip(*pairs, strict=True))
        print(
            f"{label}: {baseline_seconds / hpipe_seconds:.2f}x {fastest} (target {job.target_speedup:g}x); "
            f"hpipe {hpipe_seconds:.3f} s",
            flush=True,
        )
        results[label] = Result(BASELINE_NAMES[fastest], baseline_seconds, hpipe_seconds, 0, job.target_speedup)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--ways", default="tools,hql", help="comma-separated front ends to benchmark")
    add_runner_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--wide", action="store_true", help=f"run all of {', '.join(WIDE_JOBS)}")
    parser.add_argument("--warehouse", action="store_true", help=f"run all of {', '.join(WAREHOUSE_JOBS)}")
    parser.add_argument("--floor", action="store_true", help="also time hql when it only decodes each job's columns")
    parser.add_argument("--json", type=Path, help="write the results here, for report.py")
    args = parser.parse_args()
    os.environ.update(LC_ALL="C", PATH=f"{args.bin.resolve()}:{os.environ['PATH']}")
    results: dict[str, Result | None] = {}
    for name in args.jobs or (WIDE_JOBS if args.wide else WAREHOUSE_JOBS if args.warehouse else JOBS):
        paths = ensure_tables(ALL_JOBS[name], args)
        with tempfile.TemporaryDirectory(dir=args.data) as directory:
            results |= run_benchmark(name, paths, Path(directory), args.ways.split(","), args.rounds)
            if args.floor and results.get(f"{name} (hql)"):
                print(f"  floor {measure_floor(ALL_JOBS[name], paths, Path(directory), args.rounds):.3f} s")
    if args.json:
        args.json.write_text(json.dumps({name: result and asdict(result) for name, result in results.items()}))
    return (
        0
        if all(
            result and result.baseline_seconds / result.hpipe_seconds >= result.target_speedup
            for result in results.values()
        )
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())
