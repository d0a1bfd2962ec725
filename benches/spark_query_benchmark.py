#!/usr/bin/env python3
"""Benchmark hql on Spark against Spark SQL, with the same queries, files and two executors.

hql's time includes Spark's start-up. Spark SQL's start-up and query are timed separately.
Use --scale 10 for 4 GB tables.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import pyspark
from benchmark import add_runner_options
from pyspark.sql import SparkSession
from query_benchmark import build_hpipe_command, compute_checksum, ensure_tables, time_command, verify_checksum
from query_jobs import JOBS
from query_tables import DELIMITERS, SOURCES
from spark_benchmark import MASTER, SETTINGS


def time_spark_sql(query: str, paths: dict[str, Path], output_path: Path) -> tuple[float, float]:
    """Run `query` in a new Spark session. Return the seconds of the start-up and of the query."""
    launch_time = time.perf_counter()
    spark = (
        SparkSession.builder.master(MASTER).config(map={**SETTINGS, "spark.sql.shuffle.partitions": "16"}).getOrCreate()
    )
    for name, path in paths.items():
        source = SOURCES[name]
        schema = ", ".join(f"{column} {column_type}" for column, column_type in source.parse_columns())
        spark.read.csv(
            str(path), schema, DELIMITERS[source.extension], header=source.extension == "csv"
        ).createTempView(name)
    spark.range(100, numPartitions=4).count()
    start = time.perf_counter()
    spark.sql(query.format(**{name: name for name in paths})).write.csv(str(output_path), sep="\t")
    query_seconds = time.perf_counter() - start
    spark.stop()
    return start - launch_time, query_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["pricing", "shipping", "group-many"])
    add_runner_options(parser)
    args = parser.parse_args()
    os.environ.update(SPARK_HOME=pyspark.__path__[0], SPARK_SCALA_VERSION="2.13", SPARK_LOCAL_IP="127.0.0.1")
    os.environ.update(
        PATH=f"{args.bin.resolve()}:{os.environ['PATH']}", SPARK_WORKER_DIR=str(args.data.resolve() / "spark-worker")
    )
    engine_options = f"--engine spark --master '{MASTER}' " + " ".join(
        f"--conf {name}={value}" for name, value in SETTINGS.items()
    )
    for name in args.jobs:
        paths = ensure_tables(JOBS[name], args)
        with tempfile.TemporaryDirectory(dir=args.data) as scratch:
            directory = Path(scratch).resolve()
            hpipe_seconds = time_command(
                build_hpipe_command("hql", JOBS[name], paths, directory, engine_options), directory
            )
            start_up_seconds, baseline_seconds = time_spark_sql(JOBS[name].sql, paths, directory / "baseline")
            verify_checksum(
                compute_checksum(directory / "out", "tsv", 0), compute_checksum(directory / "baseline/part-*", "tsv", 0)
            )
            ratios = f"{baseline_seconds / hpipe_seconds:.1f}x, or {(start_up_seconds + baseline_seconds) / hpipe_seconds:.1f}x with both start-ups"
            print(
                f"{name}: Spark SQL {start_up_seconds:.1f} + {baseline_seconds:.1f} s; hql on Spark {hpipe_seconds:.1f} s ({ratios})",
                flush=True,
            )


if __name__ == "__main__":
    main()
