"""The tools on HDFS. Run with with-hadoop.sh."""

import hashlib
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from cluster import Cluster, control_hdfs, read_files, run_for_each_step
from conftest import free_port
from table_scripts import INITIAL_STATE, READ, RIVAL, RIVAL_STATE, SCENARIOS, SCRIPTS, SETUP


@pytest.fixture
def hdfs(tmp_path):
    return Cluster(tmp_path)


def list_data_files(files):
    """Omits the commit protocol's files, and the generations in names."""
    is_data = re.compile(r"(^|/)[^_./][^/]*(?<!\.json)$").search
    return {re.sub(r"(\d{6})_\d+", r"\1_0", path): files[path] for path in files if is_data(path) and "_commits/" not in path}


@pytest.mark.parametrize("name", SCRIPTS)
def test_hdfs_behaves_like_a_local_directory(hdfs, tmp_path, name):
    local = tmp_path / "directory"
    (local / "landing").mkdir(parents=True)
    status, stdout, stderr = hdfs.run(SCRIPTS[name], W=str(local))
    assert status == 0 and stdout
    assert hdfs.run(SCRIPTS[name]) == (0, stdout, stderr.replace(str(local), hdfs.url))
    assert list_data_files(hdfs.download()) == list_data_files(read_files(local))


def run_trial(directory, scenario, fault, step):
    """Returns the state while the writer is halted, or `None` if its commit has fewer steps."""
    hdfs = Cluster(directory)
    hdfs.get_output(f'hql --warehouse $W -e "{SETUP}"')
    with hdfs.halt_hql(step, ["--warehouse", hdfs.url, "-e", scenario.statement]) as writer:
        if writer.returncode is not None:
            return None
        if fault == "kill":
            writer.kill()
        halted_state = hdfs.get_output(READ)
        hdfs.get_output(f'hql --warehouse $W -e "{RIVAL}"')
        writer.send_signal(signal.SIGCONT)
        context = f"step {step}: {writer.communicate()[1]}"
    if halted_state == scenario.committed_state:
        assert fault == "kill" or writer.returncode == 0, context
        expected = scenario.state_if_first
    else:
        expected = scenario.state_if_last if writer.returncode == 0 else RIVAL_STATE
    assert hdfs.get_output(READ) == expected, context
    return halted_state


@pytest.mark.parametrize("fault", ["kill", "stop"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_writer_is_interrupted_at_each_step(tmp_path, name, fault):
    states = run_for_each_step(partial(run_trial, tmp_path, SCENARIOS[name], fault))
    assert set(states) == {INITIAL_STATE, SCENARIOS[name].committed_state}


def test_concurrent_writers(hdfs):
    appends = "for n in $(seq 12); do echo $n | hshuffle -n 1 -o $W/t --append & done; wait"
    assert hdfs.get_output(f"{appends}; hagg $W/t -a 'sum(c1), count(*)'") == "78\t12\n"
    # Every state of the table has six equal rows.
    overwrite = "hjob six --select $n+0 -n 3 -o $W/t --overwrite"
    hdfs.get_output(f"seq 6 > six; n=0; {overwrite}")
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(hdfs.get_output, f"for n in $(seq 8); do {overwrite}; done") for _ in range(2)]
        while not all(writer.done() for writer in writers):
            status, stdout, stderr = hdfs.run("hagg $W/t -a 'count(*), count(distinct c1)'")
            assert stdout == "6\t1\n" or (status == 1 and "overwritten while it was being read" in stderr), stderr
        assert [writer.result() for writer in writers] == ["", ""]


def test_a_datanode_stops_during_a_read(hdfs):
    # The blocks have 1 MB, and two of the three DataNodes have each.
    expected = hdfs.get_output("seq 12000000 > in; hmap in -o $W/f; md5sum < in").split()[0]
    command = ["hmap", "-S", "16M", f"{hdfs.url}/f"]
    with subprocess.Popen(command, env=hdfs.environment, stdout=subprocess.PIPE) as reader:
        first_bytes = reader.stdout.read(1 << 20)
        control_hdfs("stop-datanode")
        try:
            digest = hashlib.md5(first_bytes + reader.stdout.read()).hexdigest()
            assert hdfs.get_output("hmap $W/f | md5sum").split()[0] == expected
        finally:
            control_hdfs("start-datanode")
    assert (reader.returncode, digest) == (0, expected)


def test_failures_are_clear_and_publish_nothing(hdfs):
    hdfs.get_output("seq 3 | hshuffle -n 1 -o $W/t; seq 3000000 > large")
    files = hdfs.download()
    error = hdfs.get_error("hshuffle large -n 1 -o $W/t --overwrite", HADOOP_USER_NAME="guest")
    assert "Permission denied: user=guest" in error and error.count("\n") == 1
    control_hdfs(f"set-space-quota /{hdfs.name} {20 << 20}")
    error = hdfs.get_error("hshuffle large -n 1 -o $W/t --overwrite")
    assert "quota" in error and error.count("\n") == 1
    assert list_data_files(hdfs.download()) == list_data_files(files)
    assert hdfs.get_output("hmap $W/t") == "1\n2\n3\n"
    assert "cannot be reached" in hdfs.get_error(f"timeout 100 hmap hdfs://127.0.0.1:{free_port()}/t")


def test_a_name_service_fails_over(hdfs, tmp_path):
    settings = {
        "fs.defaultFS": "hdfs://cluster",
        "dfs.ha.namenodes.cluster": "down,up",
        "dfs.namenode.rpc-address.cluster.down": f"127.0.0.1:{free_port()}",
        "dfs.namenode.rpc-address.cluster.up": hdfs.url.split("/")[2],
    }
    properties = [f"<property><name>{name}</name><value>{value}</value></property>" for name, value in settings.items()]
    (tmp_path / "core-site.xml").write_text(f"<configuration>{''.join(properties)}</configuration>")
    script = f"seq 2 | hshuffle -n 1 -o hdfs://cluster/{hdfs.name}/t; hmap hdfs:///{hdfs.name}/t"
    assert hdfs.get_output(script, HADOOP_CONF_DIR=str(tmp_path)) == "1\n2\n"
