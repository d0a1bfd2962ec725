#!/usr/bin/env python3
"""Benchmark one day of examples/warehouse on HDFS and a metastore, in hql and in Spark SQL on all local cores.

Run it with HDFS_BLOCK_SIZE=128m tests/system/with-hadoop.sh. Spark's start-up and the creation of the tables are not timed.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import duckdb
from benchmark import add_runner_options
from pyspark.sql import SparkSession
from query_tables import MACROS

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/warehouse"
DAY = "2024-01-30"
SUMMARY_QUERY = f"SELECT sessions, longest FROM summary WHERE day = '{DAY}'"
EVENTS_QUERY = f"""SELECT 'User' || r(i, 0) % 200000 AS "user", (TIMESTAMP '{DAY}' + to_seconds(r(i, 1) % 86400))::VARCHAR AS "at",
    'https://example.org/page/' || r(i, 2) % 5000 AS url FROM range({{row_count}}) t(i)"""


def run_hql(*arguments: str) -> str:
    command = ["hql", "--metastore", os.environ["METASTORE_2_URL"], *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def create_database(prefix: str) -> str:
    name = f"{prefix}_{time.time_ns()}"
    run_hql("-e", f"CREATE DATABASE {name}")
    run_hql("--database", name, "-f", "tables.hql")
    return name


def time_hql() -> tuple[float, str]:
    """Return the seconds and the day's summary."""
    database = create_database("hql")
    start = time.perf_counter()
    run_hql("--database", database, "-f", "day.hql", "--hivevar", f"day={DAY}")
    return time.perf_counter() - start, run_hql("--database", database, "-e", SUMMARY_QUERY)


def time_spark(spark: SparkSession) -> tuple[float, str]:
    spark.sql(f"USE {create_database('spark')}")
    statements = Path("day.hql").read_text().replace("${day}", DAY).split(";")[:-1]
    start = time.perf_counter()
    for statement in statements:
        spark.sql(statement).collect()
    return time.perf_counter() - start, "{}\t{}\n".format(*spark.sql(SUMMARY_QUERY).collect()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    args = parser.parse_args()
    os.environ.update(PATH=f"{args.bin.resolve()}:{os.environ['PATH']}", SPARK_LOCAL_IP="127.0.0.1")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(shutil.copytree(EXAMPLE, directory, dirs_exist_ok=True))
        events_query = EVENTS_QUERY.format(row_count=int(args.scale * 4_600_000))
        duckdb.sql(f"{MACROS.format(seed=args.seed)}; COPY ({events_query}) TO 'events/{DAY}.json'")
        settings = {
            "spark.ui.enabled": "false",
            "spark.driver.memory": "4g",
            "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
            "spark.hadoop.hive.metastore.uris": os.environ["METASTORE_2_URL"],
        }
        spark = SparkSession.builder.master("local[*]").config(map={**settings}).enableHiveSupport().getOrCreate()
        for _ in range(2):
            (hql_seconds, summary), (spark_seconds, expected) = time_hql(), time_spark(spark)
            if summary != expected:
                raise RuntimeError(f"hql's summary is {summary!r}, and Spark's is {expected!r}")
            print(
                f"{spark_seconds / hql_seconds:.2f}x (hql {hql_seconds:.2f} s, Spark SQL {spark_seconds:.2f} s)",
                flush=True,
            )


if __name__ == "__main__":
    main()
