#!/usr/bin/env python3
"""Benchmark the inserts of a nightly ETL script into partitioned Parquet and ORC tables, against DuckDB and ClickHouse.

DuckDB cannot write ORC. Each table is read back and verified against DuckDB's result of the query.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmark import add_runner_options
from query_benchmark import (
    ENGINES_SCRIPT,
    build_baseline_command,
    compute_checksum,
    ensure_tables,
    time_command,
    verify_checksum,
)
from query_tables import SOURCES
from warehouse_jobs import STAR_JOIN, build_job

PARQUET_STAR_JOIN = STAR_JOIN.replace("}", "_parquet}")


@dataclass(frozen=True)
class Insert:
    storage: str
    columns: str
    partition_column: str
    # The last column is the partition column, which is called `part`.
    query: str


INSERTS = {
    "load-by-channel": Insert(
        "Parquet",
        "sale_id BIGINT, day DATE, customer_id BIGINT, total DOUBLE",
        "part STRING",
        "SELECT sale_id, day, customer_id, price * quantity AS total, upper(channel) AS part FROM {sales} WHERE quantity > 1",
    ),
    "enrich-by-day": Insert(
        "Parquet",
        "sale_id BIGINT, brand STRING, city STRING, price DOUBLE",
        "part DATE",
        f"SELECT sale_id, brand, city, price, day AS part FROM {PARQUET_STAR_JOIN}",
    ),
    "archive-by-month": Insert(
        "ORC",
        "sale_id BIGINT, customer_id BIGINT, channel STRING, quantity BIGINT, price DOUBLE",
        "part INT",
        "SELECT sale_id, customer_id, channel, quantity, price, month(day) AS part FROM {sales_parquet}",
    ),
    "totals-by-region": Insert(
        "ORC",
        "brand STRING, day DATE, sale_count BIGINT, unit_count BIGINT",
        "part STRING",
        f"""SELECT brand, day, count(*) AS sale_count, sum(quantity) AS unit_count, region AS part
        FROM {PARQUET_STAR_JOIN} GROUP BY brand, day, region""",
    ),
}


def build_commands(insert: Insert, paths: dict[str, Path]) -> dict[str, list[str]]:
    """Return the command of each engine that can run `insert`. Each writes into the directory `table`."""

    def expand_tables(engine: str) -> str:
        return insert.query.format(
            **{name: getattr(SOURCES[name], f"build_{engine}_scan")(path) for name, path in paths.items()}
        )

    statements = {
        "clickhouse": f"INSERT INTO FUNCTION file('table/{{_partition_id}}', {insert.storage}) PARTITION BY part "
        + expand_tables("clickhouse")
    }
    if insert.storage == "Parquet":
        statements["duckdb"] = f"COPY ({expand_tables('duckdb')}) TO 'table' (FORMAT parquet, PARTITION_BY (part))"
    commands = {name: [sys.executable, str(ENGINES_SCRIPT), name, statement] for name, statement in statements.items()}
    query = insert.query.format(**{name: name for name in paths})
    return commands | {"hql": ["hql", "-e", f"INSERT OVERWRITE TABLE result PARTITION (part) {query}"]}


def run_benchmark(name: str, args: argparse.Namespace, directory: Path) -> float:
    """Return the ratio of the fastest baseline's time to hql's."""
    insert = INSERTS[name]
    job = build_job(insert.query)
    paths = ensure_tables(job, args)
    definitions = " ".join(SOURCES[table].build_hive_ddl(table, path) for table, path in paths.items())
    definitions += f"""CREATE EXTERNAL TABLE result ({insert.columns}) PARTITIONED BY ({insert.partition_column})
        STORED AS {insert.storage} LOCATION '{directory}/table'"""
    time_command(["hql", "-e", definitions], directory)
    commands = build_commands(insert, paths)
    samples: dict[str, list[float]] = {engine: [] for engine in commands}
    for _ in range(args.rounds):
        for engine, command in commands.items():
            shutil.rmtree(directory / "table", ignore_errors=True)
            (directory / "table").mkdir()
            samples[engine].append(time_command(command, directory))
    time_command(build_baseline_command("duckdb", job, paths), directory)
    expected = compute_checksum(directory / "out", "tsv", 0)
    time_command(["hql", "-e", "SELECT * FROM result", "-o", "out"], directory)
    verify_checksum(compute_checksum(directory / "out", "tsv", 0), expected)
    seconds = {engine: statistics.median(times) for engine, times in samples.items()}
    ratio = min(time for engine, time in seconds.items() if engine != "hql") / seconds["hql"]
    print(f"{name}: {ratio:.2f}x;", ", ".join(f"{engine} {time:.2f} s" for engine, time in seconds.items()), flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(INSERTS), help=f"default: all of {', '.join(INSERTS)}")
    add_runner_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(LC_ALL="C", PATH=f"{args.bin.resolve()}:{os.environ['PATH']}")
    ratios = []
    for name in args.jobs:
        with tempfile.TemporaryDirectory(dir=args.data) as directory:
            ratios.append(run_benchmark(name, args, Path(directory)))
    return int(min(ratios) < 1)


if __name__ == "__main__":
    sys.exit(main())
