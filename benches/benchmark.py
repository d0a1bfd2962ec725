#!/usr/bin/env python3
"""Benchmark the hpipe tools against baseline tools on equivalent jobs, and verify hpipe's output rows.

Each baseline runs once and the fastest three run again. Then hpipe and the fastest baseline run alternately, and their
median times are compared.
Exits 1 if a result is wrong or a job misses its target speedup. docs/speed.md has the set-up.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from jobs import JOBS, MAPPER, Job
from tables import ensure_table
from wide import WIDE_JOBS


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: int


@dataclass(frozen=True)
class Result:
    baseline: str
    baseline_seconds: float
    hpipe_seconds: float
    peak_megabytes: int
    target_speedup: float


class TablePaths(dict[str, str]):
    """Maps the placeholders in commands to their values. A table is generated on first use."""

    def __init__(self, directory: Path, scale: float, seed: int) -> None:
        super().__init__(mapper=shlex.quote(MAPPER.format()))
        self.table_parameters = (directory, scale, seed)

    def __missing__(self, name: str) -> str:
        return str(ensure_table(name, *self.table_parameters))


class Runner:
    """Runs and times commands in a scratch directory, with table placeholders expanded."""

    def __init__(self, directory: Path, paths: TablePaths) -> None:
        self.directory, self.paths = directory, paths

    def run_shell(self, command: str) -> str:
        arguments = ["bash", "-c", command.format_map(self.paths)]
        return subprocess.run(arguments, cwd=self.directory, check=True, capture_output=True, text=True).stdout

    def compute_digest(self, command: str) -> str:
        return self.run_shell(f"({command}) | md5sum")

    def time_command(self, command: str | tuple[str, str]) -> Measurement:
        shutil.rmtree(self.directory)
        self.directory.mkdir()
        os.sync()
        if isinstance(command, str):
            arguments = ["bash", "-o", "pipefail", "-c", command.format_map(self.paths)]
        else:
            arguments = [
                sys.executable,
                str(Path(__file__).with_name("engines.py")),
                command[0],
                command[1].format_map(self.paths),
            ]
        start = time.perf_counter()
        process = subprocess.run(
            ["time", "-f", "%M", *arguments], cwd=self.directory, check=False, capture_output=True, text=True
        )
        elapsed_seconds = time.perf_counter() - start
        messages = process.stderr.strip().splitlines()
        if process.returncode:
            raise RuntimeError(" ".join(messages[:-2])[-160:])
        return Measurement(
            elapsed_seconds if isinstance(command, str) else float(process.stdout), int(messages[-1]) // 1024
        )


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bin", type=Path, default=Path("target/release"), help="directory of the hpipe binaries")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()) / "hpipe-benchmark-data")
    parser.add_argument("--scale", type=float, default=1, help="scale factor; 1 is about 400 MB per table")
    parser.add_argument("--seed", type=int, default=1)


@contextmanager
def open_runner(args: argparse.Namespace) -> Iterator[Runner]:
    os.environ.update(LC_ALL="C", PATH=f"{args.bin.resolve()}:{os.environ['PATH']}")
    data_directory = args.data.resolve()
    data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory) as directory:
        yield Runner(Path(directory), TablePaths(data_directory, args.scale, args.seed))


def run_benchmark(name: str, job: Job, runner: Runner, rounds: int) -> Result | None:
    measurements: dict[str, Measurement] = {}
    for baseline, command in job.baselines.items():
        try:
            measurements[baseline] = runner.time_command(command)
            print(
                f"  {baseline:22} {measurements[baseline].seconds:7.2f} s {measurements[baseline].peak_megabytes:6} MB"
            )
        except RuntimeError as error:
            print(f"  {baseline:22} did not run: {error}")
    fastest_baselines = sorted(measurements, key=lambda baseline: measurements[baseline].seconds)[:3]
    fastest = min(
        fastest_baselines,
        key=lambda baseline: min(measurements[baseline].seconds, runner.time_command(job.baselines[baseline]).seconds),
    )
    try:
        pairs = [
            (runner.time_command(job.baselines[fastest]), runner.time_command(job.hpipe_command)) for _ in range(rounds)
        ]
    except RuntimeError as error:
        print(f"{name}: FAILED: {error}")
        return None
    if runner.compute_digest(job.actual_command) != runner.compute_digest(job.expected_command):
        print(f"{name}: FAILED: the output rows differ from the expected rows")
        return None
    baseline_seconds, hpipe_seconds = (
        statistics.median(measurement.seconds for measurement in samples) for samples in zip(*pairs, strict=True)
    )
    peak_megabytes = max(measurement.peak_megabytes for _, measurement in pairs)
    print(
        f"{name}: {baseline_seconds / hpipe_seconds:.2f}x {fastest} (target {job.target_speedup:g}x); "
        f"hpipe {hpipe_seconds:.2f} s, {peak_megabytes} MB"
    )
    return Result(fastest, baseline_seconds, hpipe_seconds, peak_megabytes, job.target_speedup)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    add_runner_options(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--wide", action="store_true", help=f"run all of {', '.join(WIDE_JOBS)}")
    parser.add_argument("--json", type=Path, help="write the results here, for report.py")
    args = parser.parse_args()

    all_jobs = JOBS | WIDE_JOBS
    results = {}
    with open_runner(args) as runner:
        for name in args.jobs or (WIDE_JOBS if args.wide else JOBS):
            results[name] = run_benchmark(name, all_jobs[name], runner, args.rounds)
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
