"""The S3 commit protocol: a writer is frozen or killed at each of its requests, and every request is repeated."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from proxy import forward, serve
from table_scripts import INITIAL_STATE, READ, RIVAL, RIVAL_STATE, SCENARIOS, SETUP


class FreezingProxy:
    """Blocks the request numbered `frozen_index` and all later ones until `resumed` is set."""

    def __init__(self, store, frozen_index, imitates_amazon):
        self.store, self.frozen_index, self.imitates_amazon = store, frozen_index, imitates_amazon
        self.frozen, self.resumed = threading.Event(), threading.Event()
        self.writes, self.seen_paths = [], set()
        self.lock = threading.Lock()

    def handle(self, request, body):
        is_write = request.command not in ("GET", "HEAD")
        with self.lock:
            if is_write:
                self.writes.append((SimpleNamespace(command=request.command, path=request.path, headers=request.headers), body))
            if len(self.writes) > self.frozen_index:
                self.frozen.set()
            is_first_attempt = (request.command, request.path) not in self.seen_paths
            self.seen_paths.add((request.command, request.path))
        if self.frozen.is_set():
            self.resumed.wait()
        response = forward(self.store, request, body)
        is_completion = request.command == "POST" and "uploadId" in request.path
        if self.imitates_amazon and is_first_attempt and "If-None-Match" in request.headers:
            response = (409, b"<Error><Code>ConditionalRequestConflict</Code></Error>")
        elif self.imitates_amazon and is_first_attempt and "x-amz-copy-source" in request.headers:
            response = (200, b"<Error><Code>InternalError</Code></Error>")
        elif is_write and not (self.imitates_amazon and is_completion):
            # The client sees the response to a retry. Amazon repeats that of a completion, where MinIO gives 404.
            response = forward(self.store, request, body)
        try:
            request.reply(*response)
        except ConnectionError:
            request.close_connection = True

    def repeat_writes(self):
        for request, body in self.writes:
            forward(self.store, request, body)


def run_trial(store, directory, scenario, fault, frozen_index):
    """Returns `None` if the writer makes too few requests to be frozen, and otherwise whether it had committed."""
    warehouse = {"W": f"s3://{store.new_bucket()}"}
    store.text(f'hql --warehouse $W -e "{SETUP}"', directory, **warehouse)
    proxy = FreezingProxy(store, frozen_index, imitates_amazon=fault == "freeze on Amazon")
    with serve(proxy.handle) as url:
        environment = store.environment | {"AWS_ENDPOINT_URL": url}
        command = ["hql", "--warehouse", warehouse["W"], "-e", scenario.statement]
        with subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.PIPE, text=True) as writer:
            try:
                while writer.poll() is None and not proxy.frozen.wait(0.05):
                    pass
                if fault == "kill":
                    writer.kill()
                frozen_state = store.text(READ, directory, **warehouse)
                store.text(f'hql --warehouse $W -e "{RIVAL}"', directory, **warehouse)
            finally:
                proxy.resumed.set()
            stderr = writer.communicate()[1]
    context = f"request {frozen_index}, status {writer.returncode}: {stderr}"
    assert frozen_state in (INITIAL_STATE, scenario.committed_state), context
    had_committed = frozen_state == scenario.committed_state
    if had_committed:
        assert fault == "kill" or writer.returncode == 0, context
        expected = scenario.state_if_first
    else:
        expected = scenario.state_if_last if writer.returncode == 0 else RIVAL_STATE
    assert store.text(READ, directory, **warehouse) == expected, context
    proxy.repeat_writes()
    assert store.text(READ, directory, **warehouse) == expected, context
    return had_committed if proxy.frozen.is_set() else None


@pytest.mark.parametrize("fault", ["freeze on MinIO", "freeze on Amazon", "kill"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_fault_at_each_request(store, tmp_path, name, fault):
    batch_size, results = 8, []
    # A trial mostly waits for the takeover delay, so several run concurrently.
    with ThreadPoolExecutor(batch_size) as pool:
        while None not in results:
            indexes = range(len(results), len(results) + batch_size)
            results += pool.map(lambda index: run_trial(store, tmp_path, SCENARIOS[name], fault, index), indexes)
    assert {False, True} <= set(results)


def kill_at_header(store, directory, command, header):
    """Runs `command`, and kills it at its first request that has `header`. That request is not forwarded."""

    def handle(request, body):
        if header in request.headers:
            writer.kill()
            request.close_connection = True
        else:
            request.reply(*forward(store, request, body))

    with serve(handle) as url:
        writer = subprocess.Popen(command.split(), cwd=directory, env=store.environment | {"AWS_ENDPOINT_URL": url})
        assert writer.wait() == -9


def test_recovery_deletes_the_uploads_of_a_killed_writer(store, tmp_path):
    bucket = store.new_bucket()
    store.text(f"seq 2 > in; hshuffle in -n 1 -o s3://{bucket}/t", tmp_path)

    def list_uploads():
        return [path for path in store.contents(bucket) if "/uploads/" in path]

    kill_at_header(store, tmp_path, f"hshuffle in -n 1 -o s3://{bucket}/t --append", "If-None-Match")
    assert list_uploads()
    assert store.text(f"htable --recover s3://{bucket}/t > /dev/null; hmap s3://{bucket}/t", tmp_path) == "1\n2\n"
    assert not list_uploads()


def test_recovery_does_not_take_an_old_file_for_a_missing_upload(store, tmp_path):
    bucket = store.new_bucket()
    store.text(f"echo old > old; echo new > new; hshuffle old -n 1 -o s3://{bucket}/t", tmp_path)
    kill_at_header(store, tmp_path, f"hshuffle new -n 1 -o s3://{bucket}/t --overwrite", "x-amz-copy-source")
    store.files.delete_dir_contents(f"{bucket}/t/_commits/uploads")
    status, stdout, stderr = store.run(f"htable --recover s3://{bucket}/t", tmp_path)
    assert (status, stdout) == (1, "") and "an unfinished commit needs this object, which is missing" in stderr
    assert store.contents(bucket)["t/000000_0"] == b"old\n"
