"""hql on two real Spark executors must return the same rows, in the same order, as the local engine."""


import pyspark
import pytest
from shell import copy_example_warehouse

SPARK = "--engine spark --master 'local-cluster[2,1,1024]' --conf spark.ui.enabled=false"

# A small split size makes these small tables exercise every strategy for partitioning rows among tasks.
QUERIES = """
SET mapred.max.split.size=60000;
SELECT k, count(*), sum(x), count(DISTINCT s), collect_list(x)[3], first_value FROM
    (SELECT *, 1 first_value FROM a) t GROUP BY k, first_value;
SELECT n, max(s), collect_list(k) FROM a GROUP BY n;
SELECT count(*), percentile(x, 0.5), count(DISTINCT n) FROM a;
SELECT count(*) FROM a WHERE x < 0;
SELECT * FROM a ORDER BY k DESC;
SELECT * FROM a ORDER BY s LIMIT 5, 10;
SELECT * FROM a LIMIT 3;
SELECT a.n, b.s FROM a JOIN (SELECT * FROM a WHERE x < 20) b ON a.n = b.n;
SELECT a.n, b.s FROM a FULL JOIN a b ON a.n = b.x + 9000 AND a.k < b.k;
SELECT n FROM a WHERE n NOT IN (SELECT x * 3 FROM a);
SELECT n, rank() OVER (PARTITION BY k ORDER BY x), sum(x) OVER (PARTITION BY n) FROM a;
SELECT row_number() OVER (ORDER BY s), rand(3) FROM a;
SELECT n FROM a WHERE k = 1 UNION ALL SELECT 5 UNION ALL SELECT count(*) FROM a;
SELECT TRANSFORM (n) USING 'wc -l' AS lines FROM a;
SET mapreduce.job.reduces=3;
FROM (SELECT k, x FROM a DISTRIBUTE BY k SORT BY x) t SELECT TRANSFORM (k, x) USING 'md5sum' AS digest;
SELECT n, s FROM a SORT BY s LIMIT 4;
CREATE TABLE p (n INT, s STRING) PARTITIONED BY (odd INT) STORED AS PARQUET;
CREATE TABLE b (n INT) CLUSTERED BY (n) SORTED BY (n) INTO 4 BUCKETS;
FROM a INSERT INTO p PARTITION (odd) SELECT n, s, k % 2 INSERT INTO b SELECT n;
INSERT INTO p PARTITION (odd = 1) SELECT x, s FROM a;
CREATE TEMPORARY TABLE t AS SELECT * FROM p;
SELECT * FROM t;
SELECT * FROM b TABLESAMPLE (BUCKET 2 OUT OF 8);
SELECT n, count(*) FROM b GROUP BY n;
SELECT count(*), sum(n) FROM groups;
"""

# A wrapper for awk. The first task attempt that runs it kills its own executor.
EXECUTOR_KILLING_AWK = """#!/bin/sh
if [ -n "${SPARK_EXECUTOR_DIRS:-}" ] && mkdir "$KILLED" 2> /dev/null; then
    process=$$
    until grep -qa CoarseGrainedExecutorBackend "/proc/$process/cmdline"; do
        process=$(sed -n 's/^PPid:\\t//p' "/proc/$process/status")
    done
    kill -KILL "$process"
    sleep 300
fi
exec /usr/bin/awk "$@"
"""


@pytest.fixture
def spark(tmp_path):
    directories = {"SPARK_HOME": pyspark.__path__[0], "SPARK_WORKER_DIR": str(tmp_path / "worker")}
    return directories | {"SPARK_SCALA_VERSION": "2.13", "SPARK_LOCAL_IP": "127.0.0.1"}


def test_every_operator_matches_the_local_engine(store, tmp_path, spark):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"n": range(50000)}), tmp_path / "groups.parquet", row_group_size=7000)
    (tmp_path / "queries.hql").write_text(QUERIES)
    columns = "int(c1 * 7919 % 9973) as n, int(c1 % 37) as k, int(c1 * 31 % 5003) as x, substr(md5(c1), 1, 6) as s"
    store.text(f"seq 15000 | hmap --select '{columns}' --to typed > a", tmp_path)
    command = "hql --table a=a --table groups=groups.parquet -f queries.hql"
    expected = store.text(f"{command} --warehouse local", tmp_path).splitlines()
    assert store.text(f"{command} --warehouse 'run#1/a b' {SPARK}", tmp_path, **spark).splitlines() == expected
    assert store.text("diff -r local/b 'run#1/a b/b'; find . -name '*.hpipe-*'", tmp_path) == ""


def test_the_example_warehouse_in_minio_with_a_killed_executor(store, tmp_path, spark):
    bucket, job = store.new_bucket(), copy_example_warehouse(tmp_path / "job")
    (tmp_path / "awk").write_text(EXECUTOR_KILLING_AWK)
    (tmp_path / "awk").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{store.environment['PATH']}", "KILLED": str(tmp_path / "killed")}
    assert store.text(f'make -s HQL="hql --warehouse s3://{bucket}/w {SPARK}"', job, **spark, **variables) == ""
    assert (tmp_path / "killed").exists() and not (job / "warehouse").exists()
    assert not [name for name in store.contents(bucket) if ".hpipe-" in name]


def test_tasks_share_the_statement_time_and_keep_their_host_variables(store, tmp_path, spark):
    (tmp_path / "queries.hql").write_text("""
        SET mapred.max.split.size=20000;
        SELECT count(DISTINCT current_timestamp) FROM a;
        SELECT DISTINCT role FROM (SELECT TRANSFORM (c1) USING 'sh -c "cat > /dev/null; printenv AWS_ROLE_ARN"' AS role FROM a) t""")
    command = f"seq 50000 > a; hql --table a=a -f queries.hql {SPARK} --conf spark.executorEnv.AWS_ROLE_ARN=executor"
    assert store.text(command, tmp_path, AWS_ROLE_ARN="driver", **spark) == "1\nexecutor\n"
