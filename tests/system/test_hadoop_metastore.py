"""hql and Spark SQL share the metastores of Hive 4 and Hive 2.3. Run with with-hadoop.sh."""

import itertools
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager

import pyspark
import pytest
from cluster import Cluster, run_for_each_step
from conftest import free_port
from shell import PROJECT, copy_example_warehouse, run_tool

SPARK_SCRIPT = """
import json, sys
from pyspark.sql import SparkSession
builder = SparkSession.builder.master("local[1]").enableHiveSupport()
spark = builder.config(map={f"spark.{name}": value for name, value in json.loads(sys.argv[1]).items()}).getOrCreate()
for statement in sys.stdin:
    for row in spark.sql(statement).collect():
        print(*row, sep="\\t")
    print(flush=True)
"""


class Database(Cluster):
    def __init__(self, directory, metastore_url):
        super().__init__(directory)
        self.metastore_url = metastore_url
        self.options = ["--metastore", metastore_url, "--database", self.name]
        self.get_output(f"hql --metastore {metastore_url} -e 'CREATE DATABASE {self.name}'")

    def run_hql(self, statements):
        return self.get_output(f'hql {" ".join(self.options)} -e "$SQL"', SQL=statements)


@pytest.fixture(scope="module", params=["METASTORE_URL", "METASTORE_2_URL"])
def metastore_url(request):
    return os.environ[request.param]


@pytest.fixture
def database(tmp_path, metastore_url):
    return Database(tmp_path, metastore_url)


@pytest.fixture(scope="module")
def run_spark(metastore_url, tmp_path_factory):
    """A JVM can have only one metastore, so each has its own process."""
    directory = tmp_path_factory.mktemp("spark")
    settings = {
        "ui.enabled": "false",
        "sql.shuffle.partitions": "1",
        "sql.warehouse.dir": f"{os.environ['HDFS_URL']}/spark",
        "hadoop.hive.metastore.uris": metastore_url,
        "hadoop.hive.exec.dynamic.partition.mode": "nonstrict",
    }
    if metastore_url == os.environ["METASTORE_URL"]:
        # Spark's own client calls get_table, which Hive 4 has removed.
        jars = run_tool(f"{PROJECT}/tests/system/fetch-jars.sh hive4").strip()
        client = {"version": "4.1.0", "jars": "path", "jars.path": f"file://{jars}/*"}
        settings |= {f"sql.hive.metastore.{name}": value for name, value in client.items()}
    command = [sys.executable, "-c", SPARK_SCRIPT, json.dumps(settings)]
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "LC_ALL": "C.UTF-8"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=directory, env=environment, **pipes) as spark:

        def run_statements(statements):
            lines = []
            for statement in statements.split(";"):
                print(" ".join(statement.split()), file=spark.stdin, flush=True)
                lines += itertools.takewhile("\n".__ne__, spark.stdout)
            return "".join(lines)

        yield run_statements


@pytest.mark.parametrize("storage", ["STORED AS TEXTFILE", "STORED AS ORC", "USING parquet"])
def test_hql_extends_a_table_of_spark(database, run_spark, storage):
    partitioning = ", p STRING) USING parquet PARTITIONED BY (p)" if "USING" in storage else f") PARTITIONED BY (p STRING) {storage}"
    run_spark(f"""USE {database.name}; CREATE TABLE t (n INT, a ARRAY<STRING>{partitioning};
        INSERT INTO t VALUES (1, array('x'), 'a'), (2, array('y'), 'b/c');
        CREATE VIEW v AS SELECT p, sum(n) total FROM t GROUP BY p; ANALYZE TABLE t COMPUTE STATISTICS""")
    assert database.run_hql("SELECT * FROM t ORDER BY n; SELECT total FROM v WHERE p = 'b/c'") == '1\t["x"]\ta\n2\t["y"]\tb/c\n2\n'
    database.run_hql("""INSERT INTO t PARTITION (p) VALUES (3, array('z'), 'é =%');
        INSERT INTO t PARTITION (p = 'a') SELECT 10, array('z'); INSERT OVERWRITE TABLE t PARTITION (p = 'b/c') SELECT 20, array('z')""")
    assert run_spark("REFRESH TABLE t; SELECT * FROM v ORDER BY p") == "a\t11\nb/c\t20\né =%\t3\n"
    properties = database.run_hql("SHOW TBLPROPERTIES t")
    assert "numRows" not in properties and "totalSize" not in properties


@pytest.mark.parametrize("storage", ["TEXTFILE", "PARQUET", "AVRO"])
def test_spark_extends_a_table_of_hql(database, run_spark, storage):
    database.run_hql(f"""CREATE TABLE t (n INT, m DECIMAL(5,2)) PARTITIONED BY (day DATE) STORED AS {storage};
        INSERT INTO t PARTITION (day) VALUES (1, 1.5, '2024-01-01'), (2, 2.5, '2024-01-02');
        CREATE VIEW v (day, total) AS SELECT day, sum(m) FROM t GROUP BY day""")
    statements = f"""USE {database.name}; INSERT INTO t PARTITION (day = '2024-01-03') VALUES (3, 3.5);
        USE default; SELECT * FROM {database.name}.v ORDER BY day"""
    expected = "2024-01-01\t1.50\n2024-01-02\t2.50\n2024-01-03\t3.50\n"
    assert run_spark(statements) == expected
    assert database.run_hql("SELECT * FROM v ORDER BY day") == expected


def test_statements_behave_as_in_a_warehouse_directory(database):
    statements = f"""CREATE TABLE t (n INT COMMENT 'number') PARTITIONED BY (p INT) TBLPROPERTIES ('a' = 'b');
        INSERT INTO t PARTITION (p) VALUES (1, 1), (2, 2), (3, 3), (4, NULL); ALTER TABLE t ADD PARTITION (p = 9);
        LOAD DATA LOCAL INPATH 'seven' INTO TABLE t PARTITION (p = 1); ALTER TABLE t DROP PARTITION (p = 2);
        ALTER TABLE t PARTITION (p = 3) RENAME TO PARTITION (p = 4); ALTER TABLE t ADD COLUMNS (m INT);
        ALTER TABLE t RENAME TO u; CREATE VIEW v AS SELECT * FROM u; CREATE TABLE w STORED AS ORC AS SELECT * FROM v;
        SHOW PARTITIONS u; DESCRIBE u; SHOW TBLPROPERTIES u ('a'); TRUNCATE TABLE u; SHOW TABLES; SHOW VIEWS;
        SELECT * FROM w ORDER BY n; SELECT count(*) FROM u; DROP VIEW v; DROP TABLE u; CREATE TABLE u LIKE w; SELECT * FROM u;
        CREATE EXTERNAL TABLE e (n INT) PARTITIONED BY (p INT) LOCATION '$ROOT/e'; INSERT INTO e PARTITION (p = 1) VALUES (5);
        ALTER TABLE e ADD PARTITION (p = 2) LOCATION '$ROOT/other'; INSERT INTO e PARTITION (p = 2) VALUES (6);
        ALTER TABLE e DROP PARTITION (p = 1); SELECT * FROM e; MSCK REPAIR TABLE e; SELECT sum(n) FROM e;
        CREATE TABLE c (x INT, y INT, PRIMARY KEY (x) DISABLE NOVALIDATE) LOCATION '$ROOT/c'; INSERT INTO c VALUES (1, 2);
        ALTER TABLE c REPLACE COLUMNS (x INT); ALTER TABLE c ADD CONSTRAINT k UNIQUE (x) DISABLE; ALTER TABLE c DROP CONSTRAINT k;
        ALTER TABLE c SET TBLPROPERTIES ('EXTERNAL' = 'TRUE'); SELECT * FROM c; DROP TABLE c;
        CREATE EXTERNAL TABLE c (x INT, y INT) LOCATION '$ROOT/c'; SELECT * FROM c;
        CREATE TABLE b (n INT) CLUSTERED BY (n) SORTED BY (n) INTO 2 BUCKETS; INSERT INTO b SELECT n FROM w;
        SELECT * FROM b TABLESAMPLE (BUCKET 1 OUT OF 2);
        USE default; DROP DATABASE {database.name} CASCADE; SHOW DATABASES LIKE '{database.name}'"""
    prefix = f"CREATE DATABASE {database.name}; USE {database.name};"
    expected = database.get_output('seq 7 8 > seven; hql -e "$SQL"', SQL=prefix + statements.replace("$ROOT", "."))
    assert database.run_hql(statements.replace("$ROOT", database.url)) == expected


def test_a_write_keeps_the_files_of_a_renamed_partition(database):
    database.run_hql(f"""CREATE EXTERNAL TABLE e (n INT) PARTITIONED BY (p INT) LOCATION '{database.url}/e';
        INSERT INTO e PARTITION (p = 1) VALUES (5); ALTER TABLE e PARTITION (p = 1) RENAME TO PARTITION (p = 2)""")
    status, _, stderr = database.run(f"hql {' '.join(database.options)} -e 'INSERT OVERWRITE TABLE e PARTITION (p = 1) VALUES (6)'")
    assert (status, "is the location of the partition p=2" in stderr) == (2, True), stderr
    assert database.run_hql("SELECT * FROM e") == "5\t2\n"


@contextmanager
def count_response_bytes(metastore_url):
    """Yields the URL of a proxy, and a list of the sizes that it has received from the metastore."""
    sizes = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(metastore_url.split(":")[-1]))) as server:
                while data := (source := select.select([server, self.request], [], [])[0][0]).recv(1 << 16):
                    sizes.append(len(data) if source is server else 0)
                    (self.request if source is server else server).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"thrift://127.0.0.1:{proxy.server_address[1]}", sizes
        finally:
            proxy.shutdown()


def test_partitions_are_pruned_by_the_server(database):
    # Derby takes minutes to add 10,000 partitions.
    partition_count = int(os.environ.get("HPIPE_PARTITION_COUNT", "1000"))
    specs = " ".join(f"PARTITION (a = '{a}', b = {b})" for a in range(partition_count // 100) for b in range(100))
    (database.directory / "add.hql").write_text(f"ALTER TABLE t ADD {specs}")
    database.run_hql("""CREATE TABLE t (n INT) PARTITIONED BY (a STRING, b INT); SOURCE add.hql;
        INSERT INTO t PARTITION (a, b) VALUES (1, '7', 8), (2, '7', 9), (4, '8', 8)""")
    assert database.run_hql("SHOW PARTITIONS t").count("\n") == partition_count
    # A partition's definition has over 400 bytes, and its name about 13.
    for condition, expected, max_bytes in [("a = '7' AND b < 9", 1, 20_000), ("b = 8 AND a > '6'", 5, 20 * partition_count + 10_000)]:
        with count_response_bytes(database.metastore_url) as (url, sizes):
            script = f'hql --metastore {url} -e "SELECT sum(n) FROM {database.name}.t WHERE {condition}"'
            assert database.get_output(script) == f"{expected}\n"
        assert 0 < sum(sizes) < max_bytes


@pytest.mark.parametrize("mode", ["INTO", "OVERWRITE TABLE"])
@pytest.mark.parametrize("rows", ["(1, 'new')", "(1, 'new'), (2, 'old')"])
def test_a_killed_insert_can_be_run_again(tmp_path, mode, rows):
    insert, query = f"INSERT {mode} t PARTITION (p) VALUES {rows}", "SELECT n FROM t ORDER BY n"
    expected = "1\n" + ("2\n" if "old" in rows else "") + ("9\n" if mode == "INTO" or "old" not in rows else "")

    def run_trial(step):
        database = Database(tmp_path, os.environ["METASTORE_URL"])
        database.run_hql("CREATE TABLE t (n INT) PARTITIONED BY (p STRING); INSERT INTO t PARTITION (p = 'old') VALUES (9)")
        with database.halt_hql(step, [*database.options, "-e", insert]) as writer:
            if writer.returncode is not None:
                return None
        is_complete = database.run_hql(query) == expected
        if not is_complete:
            database.run_hql(insert)
        assert database.run_hql(query) == expected, f"step {step}"
        return is_complete

    assert False in run_for_each_step(run_trial)


def run_example(database, hql):
    copy_example_warehouse(database.directory)
    status, _, stderr = database.run('make -s check HQL="$HQL"', HQL=" ".join([hql, *database.options]))
    assert status == 0, stderr


def test_the_example_warehouse(database):
    run_example(database, "hql")


def test_the_example_warehouse_on_two_executors(tmp_path):
    database = Database(tmp_path, os.environ["METASTORE_URL"])
    database.environment |= {"SPARK_HOME": pyspark.__path__[0], "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_WORKER_DIR": str(tmp_path / "worker")}
    run_example(database, f"hql --engine spark --master 'local-cluster[2,1,1024]' --conf spark.ui.enabled=false --scratch {database.url}")


def test_a_server_that_is_down_gives_an_error(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    error = Cluster(tmp_path).get_error(f"timeout 100 hql --metastore thrift://{address} -e 'SHOW TABLES'")
    assert f"the metastore at {address} cannot be reached" in error
