"""Fixtures: a MinIO server on loopback, and a shell environment that points the tools at it."""

import itertools
import os
import socket
import subprocess
import time
import urllib.request

import pytest
from shell import PROJECT, run_script

KEY, SECRET = "hpipe-test-key", "hpipe-test-secret"
BUCKET_NUMBERS = itertools.count()
# Prevents the AWS libraries from requesting credentials or a region from the instance metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Store:
    def __init__(self, port, data_directory):
        import pyarrow.fs

        self.port = port
        self.data_directory = data_directory
        endpoint = f"http://127.0.0.1:{port}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        self.environment = inherited | {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "PATH": f"{PROJECT}/tests/helpers:{os.environ['PATH']}",
        }
        self.files = pyarrow.fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            endpoint_override=endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )

    def new_bucket(self):
        name = f"bucket-{next(BUCKET_NUMBERS)}"
        self.files.create_dir(name)
        return name

    def contents(self, prefix):
        import pyarrow.fs

        file_infos = self.files.get_file_info(pyarrow.fs.FileSelector(prefix, recursive=True, allow_not_found=True))
        paths = [file.path for file in file_infos if file.is_file]
        return {path[len(prefix) + 1 :]: self.files.open_input_file(path).read() for path in paths}

    def unfinished_uploads(self):
        return list(self.data_directory.glob(".minio.sys/multipart/*/*"))

    def run(self, script, cwd, **variables):
        return run_script(script, cwd, self.environment | variables)

    def text(self, script, cwd, **variables):
        status, stdout, stderr = self.run(script, cwd, **variables)
        assert (status, stderr) == (0, ""), script
        return stdout


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("minio")
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", data_directory]
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for _ in range(300):
                try:
                    proxyless_opener.open(f"http://127.0.0.1:{port}/minio/health/cluster")
                    break
                except OSError:
                    time.sleep(0.1)
            yield Store(port, data_directory)
        finally:
            server.kill()
