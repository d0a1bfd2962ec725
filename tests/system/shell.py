"""Runs the tools on PATH through bash."""

import shutil
import subprocess
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


def run_script(script, cwd, environment):
    """Returns the status, stdout and stderr. A variable whose value is `None` is unset."""
    environment = {name: value for name, value in environment.items() if value is not None}
    command = ["bash", "-o", "pipefail", "-c", script]
    process = subprocess.run(
        command, cwd=cwd, env=environment, check=False, stdin=subprocess.DEVNULL, capture_output=True, timeout=900
    )
    return process.returncode, process.stdout.decode(), process.stderr.decode()


def run_tool(command):
    """Returns the stdout of a command that must succeed without a diagnostic."""
    result = subprocess.run(["bash", "-o", "pipefail", "-c", command], check=False, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def run_failing(command):
    """Returns the stderr of a command that must fail with status 1 and no output."""
    result = subprocess.run(["bash", "-c", command], check=False, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def format_rows(rows):
    return "".join("\t".join(r"\N" if value is None else str(value) for value in row) + "\n" for row in rows)


def copy_example_warehouse(directory):
    """Copies the example without the products of any `make` in it."""
    source = PROJECT / "examples/warehouse"
    products = shutil.ignore_patterns(*(source / ".gitignore").read_text().split())
    return shutil.copytree(source, directory, ignore=products, dirs_exist_ok=True)
