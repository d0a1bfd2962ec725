"""A file with random damage gives rows or an error that names it: never a crash, a hang or a huge allocation.

HPIPE_MUTATION_COUNT raises the number of trials for each file, to fuzz the readers.
"""

import os
import random
import subprocess
from pathlib import Path

import pytest
from shell import run_tool

ROWS = "SELECT int(c1) n, md5(c1) s, array(c1, NULL) a, map(c1, 1.5) m FROM numbers"
COMPRESSION = "SET hive.exec.compress.output=true; SET mapred.output.compression.codec={}Codec;"
TABLES = {
    "SequenceFile": ("", "SEQUENCEFILE"),
    "SequenceFile with Snappy": (COMPRESSION.format("Snappy"), "SEQUENCEFILE"),
    "lzop": (COMPRESSION.format("Lzop"), "TEXTFILE"),
    "Avro": ("SET hive.exec.compress.output=false;", "AVRO"),
    "ORC": ("", "ORC TBLPROPERTIES ('orc.compress' = 'NONE')"),
}


def mutate_bytes(contents, generator):
    for _ in range(generator.randint(1, 3)):
        # The structure is mostly at the two ends of a file.
        offset = int(generator.betavariate(0.3, 0.5) * len(contents))
        replacement = generator.choice([generator.randbytes(1), b"\xff" * 4, b"\x7f\xff\xff\xff", bytes(4), b""])
        end = generator.choice([offset, len(contents)] + [offset + len(replacement)] * 8)
        contents = contents[:offset] + replacement + contents[end:]
    return contents


@pytest.mark.parametrize("name", TABLES)
def test_damage_is_reported(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    settings, storage = TABLES[name]
    run_tool(f'seq 40 > numbers; hql --table numbers=numbers -e "{settings} CREATE TABLE t STORED AS {storage} AS {ROWS}"')
    (path,) = Path("warehouse/t").glob("0*")
    contents, generator, statuses = path.read_bytes(), random.Random(name), set()
    for trial in range(int(os.environ.get("HPIPE_MUTATION_COUNT", "200"))):
        path.write_bytes(mutate_bytes(contents, generator))
        result = subprocess.run(["hql", "--to", "jsonl", "-e", "SELECT * FROM t"], check=False, capture_output=True, timeout=60)
        is_reported = result.returncode == 1 and bytes(path) in result.stderr and b"panic" not in result.stderr
        assert result.returncode == 0 or is_reported, (trial, result.returncode, result.stderr)
        statuses.add(result.returncode)
    assert 1 in statuses
