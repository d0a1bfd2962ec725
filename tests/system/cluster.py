"""The servers of with-hadoop.sh, and the tools as their clients."""

import os
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from shell import PROJECT, run_script


class Cluster:
    """Runs scripts in `directory`, with $W as a new directory on HDFS."""

    def __init__(self, directory):
        self.directory = directory
        self.name = f"test_{uuid.uuid4().hex[:12]}"
        self.url = f"{os.environ['HDFS_URL']}/{self.name}"
        self.environment = os.environ | {"PATH": f"{PROJECT}/tests/helpers:{os.environ['PATH']}", "W": self.url}

    def run(self, script, **variables):
        return run_script(script, self.directory, self.environment | variables)

    def get_output(self, script, **variables):
        status, stdout, stderr = self.run(script, **variables)
        assert (status, stderr) == (0, ""), script
        return stdout

    def get_error(self, script, **variables):
        status, stdout, stderr = self.run(script, **variables)
        assert (status, stdout) == (1, ""), stderr
        return stderr

    @contextmanager
    def halt_hql(self, step, arguments):
        """Yields an hql process that is stopped at `step` of its commits, or has ended. Only a debug build halts."""
        environment = self.environment | {"HPIPE_HALT_AT_STEP": str(step)}
        command = [PROJECT / "target/debug/hql", *arguments]
        with subprocess.Popen(command, cwd=self.directory, env=environment, stderr=subprocess.PIPE, text=True) as hql:
            try:
                if os.waitid(os.P_PID, hql.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT).si_code != os.CLD_STOPPED:
                    status, stderr = hql.wait(), hql.stderr.read()
                    assert (status, stderr) == (0, ""), f"status {status} before step {step}: {stderr}"
                yield hql
            finally:
                hql.kill()

    def download(self):
        """Returns the contents of the files below $W, as Hadoop's own client reads them."""
        copy = self.directory / f"copy_{uuid.uuid4().hex}"
        control_hdfs(f"-get {self.url} {copy}")
        assert copy.is_dir()
        return read_files(copy)


def run_for_each_step(run_trial):
    """Returns the results of `run_trial(step)` up to the first `None`. Trials mostly wait, so eight run at a time."""
    results = []
    with ThreadPoolExecutor(8) as pool:
        while None not in results:
            results += pool.map(run_trial, range(len(results) + 1, len(results) + 9))
    return results[: results.index(None)]


def read_files(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def control_hdfs(command):
    """Has RunHdfs.java run `command`, and waits for it."""
    path = Path(os.environ["HADOOP_CONF_DIR"], "command")
    path.with_suffix(".new").write_text(command)
    path.with_suffix(".new").rename(path)
    deadline = time.monotonic() + 120
    while path.exists():
        assert time.monotonic() < deadline, command
        time.sleep(0.02)
