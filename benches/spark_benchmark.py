#!/usr/bin/env python3
"""Benchmark hjob on Spark against Spark SQL's TRANSFORM, with the same scripts and the same two executors.

hjob's time includes Spark's start-up, and Spark SQL's does not. Use --scale 10 for 4 GB.
"""

import argparse
import os
import shlex
import time

import pyspark
from benchmark import add_runner_options, open_runner
from pyspark.sql import SparkSession

MASTER = "local-cluster[2,1,4096]"
SETTINGS = {"spark.ui.enabled": "false", "spark.executor.memory": "4g"}
MAPPER = 'BEGIN {FS = OFS = "\\t"} {print $1, $2, $3, $5}'
REDUCER = """BEGIN {FS = OFS = "\\t"}
$1 != user {if (NR > 1) print user, first, n, size; user = $1; first = $2; n = size = 0}
{n++; size += $4}
END {print user, first, n, size}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    os.environ.update(SPARK_HOME=pyspark.__path__[0], SPARK_SCALA_VERSION="2.13", SPARK_LOCAL_IP="127.0.0.1")
    with open_runner(parser.parse_args()) as runner:
        script_directory = runner.directory.parent
        os.environ["SPARK_WORKER_DIR"] = str(script_directory / "spark-worker")
        (script_directory / "map.awk").write_text(MAPPER)
        (script_directory / "reduce.awk").write_text(REDUCER)
        mapper, reducer = (f"mawk -f {script_directory}/{name}.awk" for name in ("map", "reduce"))
        settings = " ".join(f"--conf {name}={value}" for name, value in SETTINGS.items())
        job = f"hjob {{visits}} --map {shlex.quote(mapper)} -n 16 -k 1 --sort-by 1,2 --reduce {shlex.quote(reducer)} -o out"
        local_seconds = runner.time_command(job).seconds
        hpipe_seconds = runner.time_command(f"{job} --engine spark --master '{MASTER}' {settings}").seconds
        hpipe_digest = runner.compute_digest("cat out/0* | sort")

        os.chdir(runner.directory)
        builder = SparkSession.builder.master(MASTER).config(map={**SETTINGS, "spark.sql.shuffle.partitions": "16"})
        spark = builder.getOrCreate()
        columns = ", ".join(f"c{number} STRING" for number in range(1, 7))
        spark.read.csv(runner.paths["visits"], schema=columns, sep="\t", quote="").createTempView("visits")
        row_format = r"ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t'"
        query = f"""SELECT TRANSFORM (u, t, p, s) {row_format} USING '{reducer}' AS u, first, n, size {row_format} FROM (
            SELECT TRANSFORM (*) {row_format} USING '{mapper}' AS u, t, p, s {row_format} FROM visits DISTRIBUTE BY u SORT BY u, t)"""
        start = time.perf_counter()
        spark.sql(query).write.csv(str(runner.directory / "baseline"), sep="\t")
        baseline_seconds = time.perf_counter() - start
        spark.stop()
        if hpipe_digest != runner.compute_digest("cat baseline/part-* | sort"):
            raise SystemExit("hjob's output rows differ from Spark SQL's")
        print(
            f"Spark SQL {baseline_seconds:.1f} s; hjob on Spark {hpipe_seconds:.1f} s ({baseline_seconds / hpipe_seconds:.1f}x); hjob's local engine {local_seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
