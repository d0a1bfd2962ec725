"""Runs on Spark the stages that hjob or hql requests. No row passes through Python or the JVM.

usage: spark-submit driver.py SOCKET
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from pyspark import SparkContext, SparkFiles, TaskContext

MAX_STDERR_BYTES = 100_000
# Variables with these prefixes name host-specific files and services, so they are not sent to executors.
HOST_VARIABLE_PREFIXES = ("AWS_WEB_IDENTITY_", "AWS_ROLE_", "AWS_CONTAINER_", "AWS_EC2_METADATA_SERVICE_")


def run_task(
    program: str, stage_directory: str, aws_variables: dict[str, str], task_index: int, _: Iterable[int]
) -> list[tuple[str, str]]:
    """Run one attempt, and return its name and its stderr."""
    context = TaskContext.get()
    attempt = f"{task_index}-{context.attemptNumber() if context else 0}-{uuid.uuid4().hex}"
    command = [SparkFiles.get(program), "--task", f"{stage_directory}/{attempt}"]
    directory = SparkFiles.getRootDirectory()
    environment = os.environ | aws_variables
    with tempfile.TemporaryFile() as stderr:
        with subprocess.Popen(command, cwd=directory, env=environment, stdin=subprocess.PIPE, stderr=stderr) as task:
            status = task.wait()
        stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - MAX_STDERR_BYTES))
        stderr_tail = stderr.read()
    if status != 0:
        message = stderr_tail or f"task {task_index} ended with status {status}".encode()
        # Spark embeds the exception in a longer message. The prefix and hex encoding let run_stage extract it.
        raise RuntimeError(f"hpipe-failure:{message.hex()}")
    return [(attempt, stderr_tail.decode(errors="replace"))]


def run_stage(spark: SparkContext, program: str, stage_directory: str, task_count: int) -> object:
    # AWS variables go in the task closure, because Spark settings are visible in command lines and the web UI.
    aws_variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("AWS_") and not name.startswith(HOST_VARIABLE_PREFIXES)
    }
    task = partial(run_task, program, stage_directory, aws_variables)
    try:
        return {"attempts": spark.parallelize(range(task_count), task_count).mapPartitionsWithIndex(task).collect()}
    except Exception as error:
        if not (match := re.search(r"hpipe-failure:([0-9a-f]+)", str(error))):
            raise
        return {"failure": bytes.fromhex(match[1]).decode(errors="replace").rstrip("\n") + "\n"}


def main(socket_path: str) -> None:
    with SparkContext() as spark, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        added_file_count = 0
        for line in connection.makefile(encoding="utf-8"):
            request = json.loads(line)
            distributed_files = request["shipped"]
            for file in distributed_files[added_file_count:]:
                spark.addFile(Path(file).as_uri())
            added_file_count = len(distributed_files)
            program = Path(distributed_files[0]).name
            reply = run_stage(spark, program, stage_directory=request["orders"], task_count=request["tasks"])
            connection.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
