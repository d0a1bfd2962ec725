#!/usr/bin/env python3
"""Benchmark filtering and sorting from S3 against ClickHouse and Polars. Starts a MinIO server on loopback."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmark import add_runner_options, open_runner, run_benchmark
from jobs import SORT_COMMAND, Job, build_clickhouse_query, build_clickhouse_scan, build_polars_query, build_polars_scan

ADDRESS, KEY = "127.0.0.1:19000", "hpipe-benchmark"
OBJECT_URL = "s3://benchmark/visits.tsv"
CLICKHOUSE_SCAN = build_clickhouse_scan("visits").replace(
    "file('{visits}',", f"s3('http://{ADDRESS}/benchmark/visits.tsv', '{KEY}', '{KEY}',"
)
POLARS_SCAN = build_polars_scan("visits").replace("{visits}", OBJECT_URL)
JOBS = {
    "s3-filter": Job(
        f"hmap {OBJECT_URL} --where \"c4 = '404'\" -o out",
        "mawk -F'\\t' '$4 == 404' {visits}",
        {
            "ClickHouse": build_clickhouse_query(f"SELECT * FROM {CLICKHOUSE_SCAN} WHERE c4 = '404'"),
            "Polars": build_polars_query(f"{POLARS_SCAN}.filter(c4='404')"),
        },
        target_speedup=2,
    ),
    "s3-sort": Job(
        f"hsort {OBJECT_URL} -k 2 -o out",
        f"{SORT_COMMAND} -k2,2 {{visits}}",
        {
            "ClickHouse": build_clickhouse_query(f"SELECT * FROM {CLICKHOUSE_SCAN} ORDER BY c2"),
            "Polars": build_polars_query(f"{POLARS_SCAN}.sort('c2')"),
        },
        target_speedup=2,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_options(parser)
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{ADDRESS}", AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY, AWS_REGION="us-east-1"
    )
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ALLOW_HTTP="true")
    os.environ.update(MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=KEY, MINIO_UPDATE="off", MINIO_BROWSER="off")
    with open_runner(parser.parse_args()) as runner, tempfile.TemporaryDirectory() as directory:
        Path(directory, "benchmark").mkdir()
        with subprocess.Popen(
            ["minio", "server", "--quiet", "--address", ADDRESS, directory], stdout=subprocess.DEVNULL
        ) as server:
            try:
                time.sleep(3)
                runner.run_shell(f"hmap {{visits}} -o {OBJECT_URL}")
                for name, job in JOBS.items():
                    run_benchmark(name, job, runner, 3)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
