"""Hive 4 reads the tables that hql writes, hql reads Hive's, and both give the same results."""

import subprocess
from pathlib import Path

from every_type import COLUMNS, EXPECTED_ROW, FIELDS, ROW
from shell import run_tool

FORMATS = ["orc", "parquet", "textfile", "avro", "sequencefile"]
# Parquet has no unions.
UNION_FORMATS = [name for name in FORMATS if name != "parquet"]
UNION_ROW = "create_union(0, 7, 'a'), create_union(1, 7, 'a')"
QUERIES = [
    "SELECT '007' IN (7, 8), CASE '01' WHEN 1 THEN 'y' END, 'a' RLIKE '', '' LIKE ''",
    "SELECT date '2020-01-31' + interval '1' month, timestamp '2020-01-02 00:00:00' - timestamp '2020-01-01 12:00:00'",
    "SELECT get_json_object('{\"a\":19.90}', '$.a'), rand(7)",
    "SELECT count(*) FROM hpipe_orc WHERE n < 0 GROUP BY n WITH ROLLUP",
    "SELECT mask('Ab1-'), mask_show_last_n('abcdef', 2), hex(aes_encrypt('a', '1234567890123456')), mask_hash('a')",
    """SELECT double(percentile_disc(0.5) WITHIN GROUP (ORDER BY n)), double(percentile_disc(0.2) WITHIN GROUP (ORDER BY n DESC))
        FROM (SELECT explode(array(1, 2, 3, 4)) n) t""",
    "SELECT xpath_string('<a><b>x</b></a>', 'a/b'), xpath_int('<a>2</a>', 'a'), 'ab' LIKE ANY ('x%', 'a%')",
    "SELECT array_join(array_distinct(array(2, 1, 2)), '-'), array_max(array(1, 3)), trim(LEADING 'x' FROM 'xax')",
    "SELECT width_bucket(5.35, 0.024, 10.06, 5), typeof(array(1)), quote('a'), murmur_hash('a', 1), cosh(0)",
]


def run_hive(directory, statements):
    script = directory / "script.sql"
    script.write_text("".join(f"{statement};\n" for statement in statements))
    command = [Path(__file__).with_name("hive4.sh"), directory / "hive", script]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_tables_and_results_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TZ", "America/Los_Angeles")

    def run_hql(statements):
        Path("hql.sql").write_text(";\n".join(statements))
        return run_tool("hql --warehouse w --hiveconf hive.local.time.zone=LOCAL -f hql.sql")

    def define_tables(writer):
        tables = [(f"{writer}_{name}", COLUMNS, name) for name in FORMATS]
        tables += [(f"{writer}_{name}_union", "a UNIONTYPE<INT,STRING>, b UNIONTYPE<INT,STRING>", name) for name in UNION_FORMATS]
        return [
            f"CREATE EXTERNAL TABLE {table} ({columns}) STORED AS {name} LOCATION '{tmp_path}/{table}'"
            for table, columns, name in tables
        ]

    def write_tables(writer):
        inserts = [f"INSERT INTO {writer}_{name} SELECT {ROW}" for name in FORMATS]
        inserts += [f"INSERT INTO {writer}_{name}_union SELECT {UNION_ROW}" for name in UNION_FORMATS]
        return define_tables(writer) + inserts

    def read_tables(writer):
        selects = [f"SELECT {FIELDS} FROM {writer}_{name}" for name in FORMATS]
        selects += [f"SELECT a, b FROM {writer}_{name}_union" for name in UNION_FORMATS]
        return define_tables(writer) + selects

    expected_rows = EXPECTED_ROW * len(FORMATS) + '{0:7}\t{1:"a"}\n' * len(UNION_FORMATS)
    query_results = run_hql(write_tables("hpipe") + QUERIES)
    # hpipe rejects a Parquet date before 1582 in Hive's default calendar.
    settings = ["SET hive.parquet.date.proleptic.gregorian=true", "SET hive.avro.proleptic.gregorian=true"]
    hive_output = run_hive(tmp_path, settings + write_tables("hive") + read_tables("hpipe") + QUERIES)
    assert hive_output == expected_rows + query_results
    assert run_hql(read_tables("hive")) == expected_rows
