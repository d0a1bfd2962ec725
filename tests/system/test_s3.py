"""The tools against MinIO."""

import itertools
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow.dataset
import pytest
from conftest import SECRET, free_port
from proxy import forward, serve
from table_scripts import SCRIPTS


def normalize_files(files):
    """Omits what only a bucket has: commit records, tombstones, partition markers and generations in names."""
    normalized = {}
    for path, contents in files.items():
        is_tombstone = path.endswith(".json") and (not contents or b'"is_dropped": true' in contents)
        if "_commits/" not in path and "/_partition_" not in path and not is_tombstone:
            normalized[re.sub(r"(\d{6})_\d+", r"\1_0", path)] = contents
    return normalized


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_bucket_behaves_like_a_directory(store, tmp_path, name):
    bucket, local = store.new_bucket(), tmp_path / "directory"
    (local / "landing").mkdir(parents=True)
    status, stdout, stderr = store.run(SCRIPTS[name], tmp_path, W=str(local))
    assert status == 0 and stdout
    assert store.run(SCRIPTS[name], tmp_path, W=f"s3://{bucket}") == (
        0,
        stdout,
        stderr.replace(str(local), f"s3://{bucket}"),
    )
    local_files = {str(file.relative_to(local)): file.read_bytes() for file in local.rglob("*") if file.is_file()}
    assert normalize_files(store.contents(bucket)) == normalize_files(local_files)


def test_pyarrow_reads_our_table(store, tmp_path):
    bucket = store.new_bucket()
    store.text(
        f"rows 'n day' '1 mon' '2 a/b' | hshuffle -H --partition-by day --to parquet -o s3://{bucket}/t", tmp_path
    )
    table = pyarrow.dataset.dataset(f"{bucket}/t", filesystem=store.files, partitioning="hive").to_table()
    assert table.to_pylist() == [{"n": "2", "day": "a/b"}, {"n": "1", "day": "mon"}]


def test_the_local_staging_directory_is_private(store, tmp_path):
    write = f"hjob one -n 1 --reduce 'cat > /dev/null; stat -c %a .t.hpipe-*' -T . -o s3://{store.new_bucket()}/t"
    assert store.text(f"seq 1 > one; {write} && hmap {write.split()[-1]}", tmp_path) == "700\n"


def test_concurrent_writers(store, tmp_path):
    table = f"s3://{store.new_bucket()}/t"
    appends = f"for n in $(seq 12); do echo $n | hshuffle -n 1 -o {table} --append & done; wait"
    assert store.text(f"{appends}; hagg {table} -a 'sum(c1), count(*)'", tmp_path) == "78\t12\n"
    rewrite = f"hjob {table} --reduce 'echo 13 | hshuffle -n 1 -o {table} --append; cat' -n 1 -o {table} --overwrite"
    error = f"hjob: {table}: another writer changed it meanwhile, so nothing was published; run the command again\n"
    assert store.run(rewrite, tmp_path) == (1, "", error)
    # Every state of the table has six equal rows.
    overwrites = f"for n in $(seq 15); do hjob six --select $n+0 -n 3 -o {table} --overwrite; done"
    store.text("seq 6 > six; " + overwrites.replace("seq 15", "seq 1"), tmp_path)
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(store.text, overwrites, tmp_path) for _ in range(2)]
        while not all(writer.done() for writer in writers):
            status, stdout, stderr = store.run(f"hagg {table} -a 'count(*), count(distinct c1)'", tmp_path)
            assert stdout == "6\t1\n" or (status == 1 and "overwritten while it was being read" in stderr)
        assert [writer.result() for writer in writers] == ["", ""]


def test_a_flaky_proxy(store, tmp_path):
    generator, faults = random.Random(1), set()

    def handle(request, body):
        fault = generator.choice(["503", "request lost", "response lost", "response truncated"] + [None] * 12)
        faults.add(fault)
        request.close_connection = fault is not None
        if fault == "503":
            request.reply(503)
        elif fault != "request lost":
            status, content, headers = forward(store, request, body)
            if fault != "response lost":
                request.reply(status, content[: len(content) // 2] if fault else content, headers)

    buckets, script = [store.new_bucket(), store.new_bucket()], SCRIPTS["partitions"] + SCRIPTS["formats"]
    with serve(handle) as proxy:
        status, stdout, _ = store.run(script, tmp_path, W=f"s3://{buckets[0]}", AWS_ENDPOINT_URL=proxy)
    assert (status, stdout) == store.run(script, tmp_path, W=f"s3://{buckets[1]}")[:2]
    assert normalize_files(store.contents(buckets[0])) == normalize_files(store.contents(buckets[1]))
    assert len(faults) == 5


def test_only_what_is_needed_is_fetched(store, tmp_path):
    bucket, requests = store.new_bucket(), []
    rows = "seq 400000 | hmap --select 'int(c1) as n, md5(c1) as s, c1 % 2 as a, int(c1 / 2) % 2 as b' --to typed"
    store.text(f"{rows} | hshuffle --partition-by a,b --to parquet -o s3://{bucket}/t", tmp_path)

    def handle(request, body):
        status, content, headers = forward(store, request, body)
        requests.append((request.path, len(content)))
        request.reply(status, content, headers)

    with serve(handle) as proxy:
        query = f"hagg s3://{bucket}/t --where 'a = 1 and b = 0' -a 'max(n)'"
        assert store.text(query, tmp_path, AWS_ENDPOINT_URL=proxy) == "399997\n"
        fetched = sum(size for _, size in requests)
        join = "SELECT max(x.n) FROM t x JOIN t y ON x.n = y.n WHERE x.a = 1 AND x.b = 0 AND y.a = 1 AND y.b = 0"
        assert store.text(f"hql --warehouse s3://{bucket} -e '{join}'", tmp_path, AWS_ENDPOINT_URL=proxy) == "399997\n"
    assert not [path for path, _ in requests if "a%3D0" in path or "b%3D1" in path]
    assert fetched < len(store.contents(bucket)["t/a=1/b=0/000000_0.parquet"]) / 4


def test_failures_are_clear_and_keep_secrets(store, tmp_path):
    bucket, metadata_paths = store.new_bucket(), []

    def echo(request, _):
        request.reply(
            400, f"<Error><Code>Bad</Code><Message>{request.headers['x-amz-security-token']}</Message></Error>".encode()
        )

    def redirect(request, _):
        request.reply(301, headers={"x-amz-bucket-region": "eu-west-1", "Content-Length": "0"})

    def no_role(request, _):
        metadata_paths.append(request.path)
        request.reply(404)

    with (
        serve(echo) as echoing,
        serve(no_role) as metadata,
        serve(redirect) as redirecting,
        serve(lambda request, _: request.reply(503)) as busy,
    ):
        no_keys = {
            "AWS_ACCESS_KEY_ID": None,
            "AWS_SECRET_ACCESS_KEY": None,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata,
        }
        cases = [
            ("no-such-bucket", {}, "The specified bucket does not exist (NoSuchBucket)"),
            (bucket, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "(SignatureDoesNotMatch)"),
            (
                bucket,
                {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"},
                "the store cannot be reached: Connection refused",
            ),
            (bucket, {"AWS_ENDPOINT_URL": busy}, "503 Service Unavailable"),
            (bucket, {"AWS_ENDPOINT_URL": echoing, "AWS_SESSION_TOKEN": "secret-token"}, "*** (Bad)"),
            (bucket, {"AWS_ENDPOINT_URL": redirecting}, "set AWS_REGION=eu-west-1"),
            (bucket, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": metadata} | no_keys, "is set without"),
            (bucket, no_keys, "there are no credentials"),
            (bucket, no_keys | {"AWS_EC2_METADATA_DISABLED": None}, "there are no credentials"),
        ]
        commands = [
            "hsort $T",
            "seq 3 | hsort -o $T",
            "seq 3 | hshuffle -n 1 -o $T",
            "hql --warehouse $T -e 'DROP TABLE t'",
        ]
        with ThreadPoolExecutor(32) as pool:
            runs = [
                (
                    pool.submit(
                        store.run, f'timeout 60 bash -c "{command}"', tmp_path, T=f"s3://{name}/t", **variables
                    ),
                    cause,
                )
                for (name, variables, cause), command in itertools.product(cases, commands)
            ]
    for run, cause in runs:
        status, stdout, stderr = run.result()
        assert (status, stdout) == (1, "") and cause in stderr, stderr
        assert not any(secret in stderr for secret in (SECRET, "wrong-secret", "secret-token"))
    assert metadata_paths and store.contents(bucket) == {}


def test_an_empty_truncated_page_does_not_end_a_listing(store, tmp_path):
    table, page_indexes = f"s3://{store.new_bucket()}/t", itertools.count()
    store.text(f"rows 'a 1' 'b 2' | hshuffle --partition-by '2 as p' -o {table}", tmp_path)
    first_pages = {}

    def handle(request, body):
        token = re.search(r"continuation-token=empty(\d+)", request.path)
        if token:
            request.reply(*first_pages[int(token[1])])
        elif "list-type=2" in request.path and "continuation-token" not in request.path:
            index = next(page_indexes)
            first_pages[index] = forward(store, request, body)
            page = f"<IsTruncated>true</IsTruncated><NextContinuationToken>empty{index}</NextContinuationToken>"
            request.reply(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())
        else:
            request.reply(*forward(store, request, body))

    script = f"rows 'c 2' > new; hshuffle new --partition-by '2 as p' -o {table} --overwrite; hsort {table}"
    with serve(handle) as proxy:
        assert store.text(script, tmp_path, AWS_ENDPOINT_URL=proxy) == "a\t1\nc\t2\n"
    assert first_pages


def test_directory_markers_of_other_programs_are_removed_with_their_partition(store, tmp_path):
    bucket = store.new_bucket()
    hql = f"hql --warehouse s3://{bucket} -e"
    create = "CREATE TABLE t (n INT) PARTITIONED BY (p INT); INSERT INTO t PARTITION (p) VALUES (1, 1), (2, 2)"
    store.text(f"{hql} '{create}'", tmp_path)
    store.files.create_dir(f"{bucket}/t/p=1")
    store.files.open_output_stream(f"{bucket}/t/p=1_$folder$").close()
    drop = "ALTER TABLE t DROP PARTITION (p = 1); SHOW PARTITIONS t"
    assert store.text(f"{hql} '{drop}'", tmp_path) == "p=2\n"
    assert not [path for path in store.contents(bucket) if "p=1" in path]


def test_a_request_timeout_is_retried(store, tmp_path):
    table, timed_out_paths = f"s3://{store.new_bucket()}/t", set()

    def handle(request, body):
        if "partNumber" in request.path and request.path not in timed_out_paths:
            timed_out_paths.add(request.path)
            request.reply(400, b"<Error><Code>RequestTimeout</Code><Message>Idle connection</Message></Error>")
        else:
            request.reply(*forward(store, request, body))

    with serve(handle) as proxy:
        assert store.text(f"seq 3 | hshuffle -n 1 -o {table}; hmap {table}", tmp_path, AWS_ENDPOINT_URL=proxy) == "1\n2\n3\n"
    assert timed_out_paths


def test_an_upload_may_take_longer_than_the_read_timeout(store, tmp_path):
    file, delayed_paths = f"s3://{store.new_bucket()}/f", []

    def handle(request, body):
        if len(body) > 500_000:
            delayed_paths.append(request.path)
            time.sleep(63)
        request.reply(*forward(store, request, body))

    with serve(handle) as proxy:
        store.text(f"seq 100000 | hmap -o {file}", tmp_path, AWS_ENDPOINT_URL=proxy)
    assert store.text(f"hagg {file} -a 'count(*)'", tmp_path) == "100000\n"
    assert len(delayed_paths) == 1
