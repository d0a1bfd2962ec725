#!/usr/bin/env python3
"""Benchmark reading and writing ORC, Avro, SequenceFile and lzop files, beside the peers that have each format.

A write converts TPC-H's lineitem from text, and a read converts the result back, which must give the same checksum.
Spark's start-up is not timed.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmark import add_runner_options
from pyspark.sql import SparkSession
from query_benchmark import ENGINES_SCRIPT, compute_checksum, ensure_tables, time_command, verify_checksum
from query_jobs import JOBS
from query_tables import SOURCES

SOURCE = SOURCES["lineitem"]
Timer = Callable[[], float]


def time_spark(spark: SparkSession, statement: str) -> float:
    start = time.perf_counter()
    spark.sql(statement).collect()
    return time.perf_counter() - start


def start_spark(directory: Path) -> SparkSession:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.ui.enabled": "false",
        "spark.sql.warehouse.dir": str(directory / "spark"),
        "spark.driver.extraJavaOptions": f"-Dderby.system.home={directory}",
    }
    return SparkSession.builder.master("local[*]").config(map={**settings}).enableHiveSupport().getOrCreate()


def list_jobs(path: Path, directory: Path, spark: SparkSession) -> dict[str, dict[str, Timer]]:
    """Return each job's timers by engine. A read job follows the write job that creates its input."""

    def run_shell(command: str) -> Timer:
        return partial(time_command, ["bash", "-c", command], directory)

    def run_engine(engine: str, query: str) -> Timer:
        return partial(time_command, [sys.executable, str(ENGINES_SCRIPT), engine, query], directory)

    columns = ", ".join(f"{name} {column_type}" for name, column_type in SOURCE.parse_columns())
    sequence_table = f"CREATE EXTERNAL TABLE s ({columns}) STORED AS SEQUENCEFILE LOCATION '{directory}/%s'"
    statements = [SOURCE.build_hive_ddl("t", path).rstrip(";"), sequence_table]
    run_shell(f'hql -e "{";".join(statements).replace("`", "") % "hpipe"}"')()
    spark.sql(statements[0])
    spark.sql(sequence_table % "peer")
    text_output = "sink_csv('out', separator='\\t', include_header=False)"
    return {
        # zstd is ClickHouse's default codec for ORC.
        "write ORC": {
            "hpipe": run_shell("hql -e 'SELECT * FROM t' --compress zstd -o rows.orc"),
            "ClickHouse": run_engine(
                "clickhouse",
                f"INSERT INTO FUNCTION file('out', ORC) SELECT * FROM {SOURCE.build_clickhouse_scan(path)}",
            ),
        },
        "read ORC": {
            "hpipe": run_shell("hmap rows.orc --to tsv > out"),
            "ClickHouse": run_engine(
                "clickhouse", "INSERT INTO FUNCTION file('out', TSVRaw) SELECT * FROM file('rows.orc')"
            ),
        },
        "write Avro": {
            "hpipe": run_shell("hql -e 'SELECT * FROM t' --compress snappy -o rows.avro"),
            "ClickHouse": run_engine(
                "clickhouse",
                f"INSERT INTO FUNCTION file('out', Avro) SELECT * FROM {SOURCE.build_clickhouse_scan(path)}",
            ),
            "Polars": run_engine(
                "polars", f"{SOURCE.build_polars_scan(path)}.collect().write_avro('out', 'snappy', 'row')"
            ),
        },
        "read Avro": {
            "hpipe": run_shell("hmap rows.avro --to tsv > out"),
            "ClickHouse": run_engine(
                "clickhouse", "INSERT INTO FUNCTION file('out', TSVRaw) SELECT * FROM file('rows.avro')"
            ),
            "Polars": run_engine("polars", f"pl.read_avro('rows.avro').lazy().{text_output}"),
        },
        "write SequenceFile": {
            "hpipe": run_shell("hql -e 'INSERT OVERWRITE TABLE s SELECT * FROM t'"),
            "Spark": partial(time_spark, spark, "INSERT OVERWRITE TABLE s SELECT * FROM t"),
        },
        "read SequenceFile": {
            "hpipe": run_shell("hql -e 'SELECT * FROM s' > out"),
            "Spark": partial(
                time_spark, spark, f"INSERT OVERWRITE DIRECTORY '{directory}/text' USING csv SELECT * FROM s"
            ),
        },
        "write lzop": {"hpipe": run_shell(f"hmap {path} -o rows.lzo"), "lzop": run_shell(f"lzop < {path} > out")},
        "read lzop": {"hpipe": run_shell("hmap rows.lzo > out"), "lzop": run_shell("lzop -d < rows.lzo > out")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    args = parser.parse_args()
    os.environ["PATH"] = f"{args.bin.resolve()}:{os.environ['PATH']}"
    if not shutil.which("lzop"):
        parser.error("lzop is not on PATH")
    path = ensure_tables(JOBS["pricing"], args)["lineitem"]
    expected = compute_checksum(path, "tsv", 0)
    with tempfile.TemporaryDirectory(dir=args.data) as scratch:
        directory = Path(scratch).resolve()
        for name, timers in list_jobs(path, directory, start_spark(directory)).items():
            seconds = {}
            for engine, run_job in timers.items():
                seconds[engine] = min(run_job(), run_job())
                if engine == "hpipe" and name.startswith("read"):
                    verify_checksum(compute_checksum(directory / "out", "tsv", 0), expected)
            details = ", ".join(f"{engine} {value:.2f} s" for engine, value in seconds.items())
            hpipe_seconds = seconds.pop("hpipe")
            print(f"{name}: {min(seconds.values()) / hpipe_seconds:.2f}x ({details})", flush=True)


if __name__ == "__main__":
    main()
