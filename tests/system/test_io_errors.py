"""Fails each file system call of a write in turn. Status 0 must leave the new rows, and any other the old ones."""

import re
import shutil
import subprocess
from collections import Counter

import pytest

SETUP = """
    printf '1\\ta\\n2\\tb\\n' > old; printf '3\\tb\\n4\\tc\\n' > new; cp old file; cp new landing
    hql --warehouse w -e "CREATE TABLE t (n INT, s STRING) ROW FORMAT DELIMITED FIELDS TERMINATED BY '\\t';
    CREATE TABLE p (n INT) PARTITIONED BY (s STRING); INSERT INTO t VALUES (1, 'a'), (2, 'b');
    INSERT INTO p PARTITION (s) SELECT * FROM t; CREATE DATABASE d; CREATE TABLE d.u AS SELECT * FROM t"
    hshuffle old --partition-by '2 as s' -o partitioned; hshuffle old -n 2 -k 1 -o flat; hsort flat --each -k 1"""
READ_FILES = "cat file; hsort partitioned; hsort flat; hmerge flat"
READ_WAREHOUSE = """
    for database in $(hql --warehouse w -e 'SHOW DATABASES'); do
        echo "$database"
        for table in $(hql --warehouse w -e "USE $database; SHOW TABLES"); do
            echo "$table"; hql --warehouse w -e "SELECT * FROM $database.$table" | sort
        done
    done; test -e landing && cat landing; test -e export && hmap export; true"""
STATEMENTS = [
    "INSERT INTO t VALUES (3, 'c')",
    "INSERT OVERWRITE TABLE p PARTITION (s) VALUES (3, 'b'), (4, 'c')",
    "FROM d.u INSERT INTO t SELECT * INSERT OVERWRITE TABLE p PARTITION (s = 'a') SELECT n + 5",
    "INSERT OVERWRITE DIRECTORY 'export' SELECT * FROM t",
    "CREATE TABLE c AS SELECT * FROM t",
    "CREATE VIEW v AS SELECT n FROM t",
    "LOAD DATA INPATH 'landing' OVERWRITE INTO TABLE t",
    "ALTER TABLE t RENAME TO renamed",
    "ALTER TABLE t ADD COLUMNS (m INT)",
    "ALTER TABLE p DROP PARTITION (s = 'a')",
    "ALTER TABLE p PARTITION (s = 'a') RENAME TO PARTITION (s = 'z')",
    "TRUNCATE TABLE p",
    "DROP TABLE p",
    "DROP DATABASE d CASCADE",
]
COMMANDS = [
    "hsort file new -o file",
    "hshuffle new --partition-by '2 as s' -o partitioned --overwrite",
    "hshuffle new --partition-by '2 as s' -o partitioned --append",
    "hjob new -n 1 -k 1 --sort-by 1 -o flat --overwrite=all",
    "hsort flat --each -k 1:int:desc",
]
CASES = {command: (command, READ_FILES) for command in COMMANDS} | {
    statement: (f'hql --warehouse w -e "{statement}"', READ_WAREHOUSE) for statement in STATEMENTS
}
# strace skips a call that it fails, so a failed `close` would leak the descriptor.
EXCLUDED_CALLS = {"close", "execve", "mmap", "poll", "ppoll", "pipe2", "eventfd2", "dup", "fcntl", "ioctl"}


def run_script(script, directory):
    command = ["bash", "-c", script]
    return subprocess.run(command, cwd=directory, check=False, input="", capture_output=True, text=True, timeout=60)


def snapshot_directory(directory):
    """Return every path in `directory`, with the bytes and the modification time of each file."""
    paths = sorted(directory.rglob("*"))
    return tuple((path, path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)) for path in paths)


@pytest.mark.parametrize("name", CASES)
def test_an_error_in_each_call(tmp_path, name):
    command, read_script = CASES[name]
    template, directory, trace = tmp_path / "template", tmp_path / "work", tmp_path / "trace"
    template.mkdir()
    assert run_script(f"set -e; {SETUP}", template).stderr == ""

    # Most failures leave the same files, which are then read only once.
    states = {}

    def run_trial(script):
        shutil.rmtree(directory, ignore_errors=True)
        subprocess.run(["cp", "-a", template, directory], check=True)
        result, snapshot = run_script(script, directory), snapshot_directory(directory)
        if snapshot not in states:
            reader = run_script(read_script, directory)
            states[snapshot] = (reader.stdout, reader.stderr)
        return result, states[snapshot]

    _, old_state = run_trial("true")
    result, new_state = run_trial(f"strace -f -qq -o {trace} -e trace=%file,%desc {command}")
    assert (result.returncode, result.stderr) == (0, "") and new_state != old_state

    # strace counts the calls of each thread separately.
    thread_counts = Counter(re.findall(r"^(\d+) +(\w+)\(", trace.read_text(), re.MULTILINE))
    faults = {(call, index + 1) for (_, call), count in thread_counts.items() for index in range(count)}
    violations, statuses = [], set()
    for call, number in sorted(fault for fault in faults if fault[0] not in EXCLUDED_CALLS):
        injection = f"-e trace={call} -e inject={call}:error=EIO:when={number}"
        result, state = run_trial(f"strace -f -qq -y -o {trace} {injection} {command}")
        statuses.add(result.returncode)
        if state != (new_state if result.returncode == 0 else old_state):
            failed_calls = [line for line in trace.read_text().splitlines() if "INJECTED" in line]
            violations.append((failed_calls, result.returncode, result.stderr, state))
    assert violations == []
    assert {0, 1} <= statuses
