#!/usr/bin/env python3
"""Measure how the hpipe tools scale with threads, size and partitions, and how fast they start.

Prints Markdown tables. It needs hyperfine, perf, and about 25 GB of disk for the section `size`.
"""

import argparse
import json
import re
import resource
import shlex
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from benchmark import Measurement, Runner, TablePaths, add_runner_options, open_runner
from jobs import JOBS, REPORT_KEYS
from query_benchmark import build_hpipe_command, ensure_tables
from query_jobs import JOBS as QUERIES

TableRows = Iterator[list[str]]

TOOL_NAME = re.compile(r"\bh(agg|join|map|merge|ql|shuffle|sort|top)\b")
PYTHON_TRANSFORM = r"""import sys
for line in sys.stdin:
    fields = line.rstrip("\n").split("\t")
    print(fields[0], fields[1].lower().partition("?")[0], len(line), sep="\t")
"""



def measure_median(runner: Runner, command: str, rounds: int = 5) -> Measurement:
    measurements = [runner.time_command(command) for _ in range(rounds)]
    return Measurement(
        statistics.median(measurement.seconds for measurement in measurements),
        max(measurement.peak_megabytes for measurement in measurements),
    )


def measure_interleaved(runner: Runner, *commands: str) -> list[float]:
    """Return each command's median seconds. Runs are interleaved, so that load changes affect all commands."""
    rounds = [[runner.time_command(command).seconds for command in commands] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_serial_fraction(runner: Runner, command: str) -> float:
    """Return the fraction of 0.5 ms intervals in a perf trace of `command` in which at most one thread did work."""
    traced = f"perf record -q -F 10000 -o trace bash -c {shlex.quote(command.format_map(runner.paths))}"
    runner.time_command(traced.replace("{", "{{").replace("}", "}}"))
    working: dict[int, set[str]] = defaultdict(set)
    waiting: dict[int, set[str]] = defaultdict(set)
    for line in runner.run_shell("perf script -i trace -F tid,time,ip,sym").splitlines():
        thread, seconds, *symbol_fields = line.split()
        # A thread that waits to enter an ordered section spins on sched_yield, which does not count as work.
        (waiting if "yield" in " ".join(symbol_fields) else working)[int(float(seconds[:-1]) * 2000)].add(thread)
    intervals = range(min(working), max(working) + 1)
    return sum(len(working[interval] - waiting[interval]) < 2 for interval in intervals) / len(intervals)


def build_commands(runner: Runner) -> dict[str, str]:
    """Return hpipe's command for each job of the two benchmarks. Queries are run in hql."""
    commands = {name: job.hpipe_command for name, job in JOBS.items()}
    args = argparse.Namespace(**dict(zip(("data", "scale", "seed"), runner.paths.table_parameters, strict=True)))
    for name, query in QUERIES.items():
        arguments = build_hpipe_command(
            "hql", query, ensure_tables(query, args), runner.directory, f"--warehouse {runner.directory.parent}/{name}"
        )
        commands[name] = arguments[-1].replace("{", "{{").replace("}", "}}")
        shutil.rmtree(runner.directory.parent / name, ignore_errors=True)
        (runner.directory / "warehouse").rename(runner.directory.parent / name)
    return commands


def measure_threads(runner: Runner) -> TableRows:
    yield ["job", "on one thread"]
    for name, command in build_commands(runner).items():
        yield [name, f"{statistics.median(measure_serial_fraction(runner, command) for _ in range(3)):.0%}"]


def measure_cpu_seconds(runner: Runner, command: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    runner.time_command(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_many_threads(runner: Runner) -> TableRows:
    """Compare CPU time at 2 and 32 threads. It grows with work that each thread repeats, and with spinning."""
    yield ["job", "CPU seconds, -j 2", "CPU seconds, -j 32", "ratio"]
    for name, command in build_commands(runner).items():
        variants = [TOOL_NAME.sub(rf"\g<0> -j {thread_count}", command, count=1) for thread_count in (2, 32)]
        rounds = [[measure_cpu_seconds(runner, variant) for variant in variants] for _ in range(3)]
        few, many = (statistics.median(seconds) for seconds in zip(*rounds, strict=True))
        yield [name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}"]


def measure_transform(runner: Runner) -> TableRows:
    """Compare a scan, a Python mapper and a shuffle with the mapper alone, on input that is already split by core."""
    yield ["mapper alone, s", "in hjob, s", "overhead"]
    # -E ignores PYTHONUNBUFFERED, with which the mapper would make a system call for each field.
    mapper = f"python3 -E -c {shlex.quote(PYTHON_TRANSFORM)}"
    with tempfile.TemporaryDirectory(dir=runner.directory.parent) as parts:
        runner.run_shell(f"split -n l/$(nproc) {{visits}} {parts}/")
        mapper_seconds, job_seconds = measure_interleaved(
            runner,
            f"for part in {parts}/*; do {mapper} < $part > $(basename $part) & done; wait",
            f"hjob {{visits}} --map {shlex.quote(mapper)} -n 8 --cluster-by 1 -o out",
        )
    yield [f"{mapper_seconds:.2f}", f"{job_seconds:.2f}", f"{job_seconds / mapper_seconds - 1:.1%}"]



def measure_input_size(runner: Runner) -> TableRows:
    yield ["memory", "input, MB", "seconds", "seconds for each GB", "peak MB", "spilled, MB"]
    directory, scale, seed = runner.paths.table_parameters
    sort = f"hsort -k {REPORT_KEYS} -T . {{clicks}} -o out --stats stats"
    commands = {
        "default": sort,
        "-S 256M": f"{sort} -S 256M",
        "-S 64M": f"{sort} -S 64M",
        # Control: how a copy through memory scales with the input size, without any sorting.
        "dd, all in memory": "dd if={clicks} of=out bs=$(stat -c %s {clicks}) iflag=fullblock status=none",
    }
    for name, command in commands.items():
        for factor in (1, 10):
            scaled_runner = Runner(runner.directory, TablePaths(directory, scale * factor, seed))
            input_megabytes = int(scaled_runner.run_shell("stat -c %s {clicks}")) / 1e6
            measurement, stats = measure_median(scaled_runner, command), runner.directory / "stats"
            spilled = json.loads(stats.read_text())["spilled_bytes"] / 1e6 if stats.exists() else 0
            times = [f"{measurement.seconds:.2f}", f"{measurement.seconds / input_megabytes * 1000:.2f}"]
            yield [name, f"{input_megabytes:.0f}", *times, str(measurement.peak_megabytes), f"{spilled:.0f}"]


def measure_bounded_memory(runner: Runner) -> TableRows:
    yield ["with -S 64M", "seconds", "peak MB"]
    partition_command = (
        "hshuffle --partition-by 7 -o out --from \"mawk 'NR <= %d {{print \\$0 FS NR %% 10000}}' FS='\\t' {visits}\""
    )
    commands = {
        name: JOBS[name].hpipe_command
        for name in ("sort-keys", "merge", "top-per-group", "cluster", "aggregate", "join")
    }
    commands["join, sides swapped"] = "hjoin -k 1 {users} {visits} -o out"
    commands |= {f"10,000 partitions, {rows} million rows": partition_command % (rows * 10**6) for rows in (1, 2, 4)}
    for name, command in commands.items():
        measurement = measure_median(runner, f"ulimit -n 64; {command} -S 64M -T .", rounds=3)
        yield [name, f"{measurement.seconds:.2f}", str(measurement.peak_megabytes)]


def measure_pipes(runner: Runner) -> TableRows:
    yield ["job", "baseline", "its seconds", "hpipe", "ratio"]
    cpu_bound_script = "import sys\nfor line in sys.stdin: sys.stdout.write('%d\\n' % sum(line.encode()))"
    mapper = f"python3 -c {shlex.quote(cpu_bound_script)}"
    split_command = f"cat {{visits}} | hmap --split --using {shlex.quote(mapper)} -o out"
    for name, baseline_name, baseline_command, hpipe_command in [
        ("a CPU-bound Python mapper", "a pipe", f"cat {{visits}} | {mapper} > out", split_command),
        ("sorting a .gz", "zcat and sort", "zcat {gz} | sort -s -t$'\\t' -S 8G -k2,2 -o out", "hsort -k 2 {gz} -o out"),
    ]:
        baseline_seconds, hpipe_seconds = measure_interleaved(runner, baseline_command, hpipe_command)
        yield [
            name,
            baseline_name,
            f"{baseline_seconds:.2f}",
            f"{hpipe_seconds:.2f}",
            f"{baseline_seconds / hpipe_seconds:.2f}x",
        ]


def measure_start_up(runner: Runner) -> TableRows:
    yield ["50 rows", "ms", "times GNU sort's"]
    commands = [
        "sort -k2,2 in",
        "hsort -k 2 in",
        "hmerge -k 2 in",
        "htop -k 2 in",
        "hmap --where c4=200 in",
        "hshuffle -n 2 -k 1 in",
        "hjob -n 2 -k 1 in",
        "hagg -k 1 -a count(*) in",
        "hjoin -k 1 in in",
        "htable t",
    ]
    runner.run_shell("head -n 50 {visits} | hsort -k 2 -o in; hshuffle in -o t --overwrite")
    runner.run_shell(f"hyperfine -N -w 50 -r 1000 --export-json times {shlex.join(commands)}")
    times = [result["median"] for result in json.loads((runner.directory / "times").read_text())["results"]]
    for command, seconds in zip(commands, times, strict=True):
        yield [command.split()[0], f"{seconds * 1000:.2f}", f"{seconds / times[0]:.2f}"]


def main() -> None:
    sections = {
        "threads": measure_threads,
                "many-threads": measure_many_threads,
        "transform": measure_transform,
        "size": measure_input_size,
        "bounded": measure_bounded_memory,
        "pipes": measure_pipes,
        "start": measure_start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(sections)}")
    add_runner_options(parser)
    args = parser.parse_args()
    with open_runner(args) as runner:
        for name in args.sections or sections:
            for row_index, row in enumerate(sections[name](runner)):
                print("| " + " | ".join(row) + " |", flush=True)
                if row_index == 0:
                    print("|---" + "|--:" * (len(row) - 1) + "|")
            print()


if __name__ == "__main__":
    main()
