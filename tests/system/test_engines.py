"""hpipe exchanges tables and files with DuckDB, Spark and pyarrow, in both directions.

Needs the tools on PATH.
"""

import datetime as dt
import decimal
import os
import re
import runpy
from contextlib import contextmanager
from pathlib import Path

import duckdb
import every_type
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from pyspark.sql import SparkSession
from shell import format_rows, run_failing, run_tool

PARTS = ["plain", "a/b", "a b", "50%", "é", "x=y", None]
ROWS = [(n, None if n % 5 == 0 else f"name {n} é", PARTS[n % len(PARTS)]) for n in range(200)]
COLUMNS = "id:int,name"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.tsv").write_text(format_rows(ROWS), encoding="utf-8")
    return tmp_path


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", LC_ALL="C.UTF-8")
    home = tmp_path_factory.mktemp("spark")
    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.sql.warehouse.dir", str(home / "warehouse"))
        .config("spark.driver.extraJavaOptions", f"-Dderby.system.home={home}")
        .config("spark.hadoop.javax.jdo.option.ConnectionURL", f"jdbc:derby:{home}/metastore;create=true")
        .enableHiveSupport()
        .getOrCreate()
    )
    yield session
    session.stop()


@contextmanager
def use_time_zone(spark, zone):
    time_zone = spark.sparkContext._jvm.java.util.TimeZone
    default_zone = time_zone.getDefault()
    time_zone.setDefault(time_zone.getTimeZone(zone))
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        yield
    finally:
        time_zone.setDefault(default_zone)
        spark.conf.unset("spark.sql.session.timeZone")


def write_hpipe_table(options=""):
    run_tool(f"hshuffle rows.tsv --columns {COLUMNS},part -n 3 -k id --partition-by part {options} -o hpipe_table")


def read_foreign_table(options=""):
    return run_tool(f"hsort foreign_table --columns {COLUMNS} -k id {options}")


@pytest.mark.parametrize("options", ["", "--compress gzip", "--compress zstd"])
def test_duckdb_reads_hpipe_tables(options):
    write_hpipe_table(options)
    result = duckdb.sql(
        r"""FROM read_csv('hpipe_table/*/0*', delim='\t', quote='', nullstr='\N', header=false, auto_detect=false,
            hive_partitioning=true, columns={id: 'INT', name: 'VARCHAR'}) ORDER BY id"""
    )
    assert result.fetchall() == ROWS


@pytest.mark.parametrize(("options", "read_options"), [("csv, HEADER", "-H"), ("parquet", "")])
def test_hpipe_reads_duckdb(options, read_options):
    db = duckdb.connect()
    db.execute("CREATE TABLE t (id INT, name VARCHAR, part VARCHAR)")
    db.executemany("INSERT INTO t VALUES (?, ?, ?)", ROWS)
    db.execute(f"COPY t TO 'foreign_table' (FORMAT {options}, PARTITION_BY part)")
    assert read_foreign_table(read_options).removeprefix("id\tname\tpart\n") == format_rows(ROWS)


@pytest.mark.parametrize("codec", ["", "gzip", "bzip2", "deflate", "snappy"])
def test_spark_reads_hpipe_tables(spark, directory, codec):
    write_hpipe_table(codec and f"--compress {codec}")
    result = spark.read.csv(str(directory / "hpipe_table"), schema="id INT, name STRING", sep="\t", nullValue=r"\N")
    assert sorted(map(tuple, result.collect())) == ROWS


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "deflate", "snappy"])
def test_hadoop_codecs_agree_on_files_of_many_members(spark, directory, codec):
    run_tool(f"seq 500000 | hshuffle -n 1 --compress {codec} -o hpipe_table")
    numbers = spark.read.csv(str(directory / "hpipe_table"), schema="n BIGINT")
    numbers.coalesce(1).write.csv(str(directory / "foreign_table"), compression=codec)
    assert run_tool("hagg foreign_table -a 'count(*), sum(c1)'") == f"500000\t{500000 * 500001 // 2}\n"


def test_hpipe_reads_spark(spark, directory):
    table = spark.createDataFrame(ROWS, "id INT, name STRING, part STRING").write.partitionBy("part")
    table.csv(str(directory / "foreign_table"), sep="\t", nullValue=r"\N")
    assert read_foreign_table(r"-d '\t'") == format_rows(ROWS)
    table.parquet(str(directory / "foreign_table"), mode="overwrite")
    assert read_foreign_table() == format_rows(ROWS)


def test_hive_tables_both_ways(spark, directory):
    write_hpipe_table()
    ddl = "CREATE EXTERNAL TABLE {0} (id INT, name STRING) PARTITIONED BY (part STRING) {1} LOCATION '{2}/{0}'"
    spark.sql(ddl.format("hpipe_table", r"ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t'", directory))
    spark.sql("MSCK REPAIR TABLE hpipe_table")
    # Hive shows the default partition by its name.
    result = spark.sql("SELECT id, name, nullif(part, '__HIVE_DEFAULT_PARTITION__') FROM hpipe_table")
    assert sorted(map(tuple, result.collect())) == ROWS
    spark.sql("SET hive.exec.dynamic.partition.mode = nonstrict")
    spark.sql(ddl.format("foreign_table", "STORED AS TEXTFILE", directory))
    spark.sql("INSERT INTO foreign_table SELECT * FROM hpipe_table")
    assert read_foreign_table(r"-d '\001'") == format_rows(ROWS)


@pytest.mark.parametrize("storage", ["ORC", "PARQUET", "AVRO", "SEQUENCEFILE"])
def test_every_type_both_ways(spark, directory, storage):
    def define_table(name):
        return f"CREATE EXTERNAL TABLE {name}_{storage} ({every_type.COLUMNS}) STORED AS {storage} LOCATION '{directory}/{name}'"

    # Spark reads and writes these tables with Hive 2.3's jars, which have the legacy calendar.
    row, expected = every_type.ROW.replace("1500", "1900"), every_type.EXPECTED_ROW.replace("1500", "1900")
    fields = every_type.FIELDS.replace(" t,", " string(t),").replace(" o,", " string(o),")
    statements = [define_table("ours"), define_table("theirs"), f"INSERT INTO ours_{storage} SELECT {row}"]
    Path("script.hql").write_text(";".join([*statements, f"SELECT {fields} FROM theirs_{storage}"]))
    with use_time_zone(spark, "America/Los_Angeles"):
        for statement in [*statements[:2], f"INSERT INTO theirs_{storage} SELECT {row}"]:
            spark.sql(statement)
        assert run_tool("hql --hiveconf hive.local.time.zone=America/Los_Angeles -f script.hql") == expected
        assert format_rows(spark.sql(f"SELECT {fields} FROM ours_{storage}").collect()) == expected


def test_the_spark_hash_matches_spark(spark):
    run_tool("hshuffle rows.tsv -n 7 -k 1:int,2 --hash spark -o hpipe_table")
    table = spark.createDataFrame(ROWS, "id INT, name STRING, part STRING")
    expected = table.selectExpr("pmod(hash(id, name), 7) AS bucket", "id").collect()
    assert run_tool("cd hpipe_table; awk '{print FILENAME + 0 \"\\t\" $1}' 0*") == format_rows(sorted(expected))


def test_spark_joins_on_hpipe_buckets(spark, directory):
    run_tool("head -n 100 rows.tsv | hshuffle -n 4 -k 1:int --hash spark -o hpipe_table; tail -n 100 rows.tsv | hshuffle -o hpipe_table --append")
    spark.sql(
        rf"""CREATE TABLE bucketed (id INT, name STRING, part STRING) USING csv OPTIONS (sep '\t')
             CLUSTERED BY (id) INTO 4 BUCKETS LOCATION '{directory}/hpipe_table'"""
    )
    joined = spark.sql("SELECT /*+ MERGE(r) */ b.id FROM bucketed b JOIN (SELECT int(id) id FROM range(200)) r USING (id)")
    assert sorted(row.id for row in joined.collect()) == list(range(200))
    assert spark.sql("SELECT id FROM bucketed WHERE id = 7").count() == 1


def test_the_recipes_in_the_docs_keep_every_value(spark):
    page = (Path(__file__).parents[2] / "docs/tables.md").read_text(encoding="utf-8")
    plain_python, csv_python = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    plain_sql, csv_sql = re.findall(r"-- DuckDB\n(.*?);", page, re.DOTALL)
    plain = ['"quoted"', "", None, " a\\b ", "x,y", "#"]
    for table, values, python, sql in [
        ("t", plain, plain_python, plain_sql),
        ("exported", [*plain, "a\tb", "two\nlines"], csv_python, csv_sql),
    ]:
        expected = [(n, value, "mon") for n, value in enumerate(values)]
        escaped = [(n, value and value.encode("unicode_escape").decode(), day) for n, value, day in expected]
        Path("rows.tsv").write_text(format_rows(expected if table == "t" else escaped), encoding="utf-8")
        options = "" if table == "t" else "--escaped"
        run_tool(f"hshuffle rows.tsv --columns id:int,note,day --partition-by day {options} -o t --overwrite=all")
        if table == "exported":
            run_tool(re.search(r"```sh\n(.*?)```", page, re.DOTALL).group(1))
        Path("example.py").write_text(python.replace(f'"{table}"', repr(os.path.abspath(table))))
        names = runpy.run_path("example.py", {"spark": spark})
        assert sorted(map(tuple, names["rows"].collect())) == expected
        assert sorted(duckdb.sql(sql).fetchall()) == expected


def test_text_is_not_written_among_parquet_files(spark, directory):
    spark.createDataFrame(ROWS, "id INT, name STRING, part STRING").write.parquet(str(directory / "foreign_table"))
    assert "Parquet" in run_failing("hshuffle rows.tsv -o foreign_table --append --to tsv")
    assert read_foreign_table() == format_rows(ROWS)


@pytest.mark.parametrize("mode", ["LEGACY", "CORRECTED"])
def test_old_dates_in_parquet(spark, directory, mode):
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", mode)
    for name, day in [("old", "1000-01-01"), ("new", "1600-01-01")]:
        spark.sql(f"SELECT DATE '{day}' AS d").coalesce(1).write.parquet(str(directory / name))
    assert run_tool("hmap new") == "1600-01-01\n"
    if mode == "LEGACY":
        assert "is in the legacy calendar" in run_failing("hmap old")
    else:
        assert run_tool("hmap old") == "1000-01-01\n"


def test_a_damaged_parquet_page():
    table = pa.table({"n": [0x0102030405060708] * 10})
    pq.write_table(table, "in.parquet", compression="none", use_dictionary=False, write_statistics=False, write_page_checksum=True)
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes().replace(b"\x08\x07\x06", b"\x09\x07\x06", 1))
    assert "checksum" in run_failing("hagg in.parquet -a 'max(n)'")


def test_the_tools_inside_a_spark_transform(spark):
    spark.createDataFrame(ROWS, "id INT, name STRING, part STRING").createOrReplaceTempView("rows")
    result = spark.sql(
        """SELECT TRANSFORM (part, id) USING 'htopn -n 1 -k 2:int:desc --per 1' AS (part STRING, id INT)
           FROM (SELECT * FROM rows DISTRIBUTE BY part)"""
    )
    assert {row.part: row.id for row in result.collect()} == {part: n for n, _, part in ROWS}


def test_hpipe_reads_spark_orc(spark, directory):
    spark.createDataFrame(ROWS, "id INT, name STRING, part STRING").write.partitionBy("part").orc(str(directory / "foreign_table"))
    assert read_foreign_table() == format_rows(ROWS)


@pytest.mark.parametrize("kind", ["parquet", "orc", "jsonl"])
def test_spark_reads_hpipe_formats(spark, directory, kind):
    write_hpipe_table(f"--to {kind}")
    result = spark.read.load(str(directory / "hpipe_table"), format=kind.removesuffix("l")).select("id", "name", "part")
    assert sorted(map(tuple, result.collect())) == ROWS


TYPED = {
    "n:bigint": ("-5", -5),
    "d:double": ("0.1", 0.1),
    "b:boolean": ("true", True),
    "day:date": ("2024-02-29", dt.date(2024, 2, 29)),
    "at:timestamp": ("1999-12-31 23:59:59.5", dt.datetime(1999, 12, 31, 23, 59, 59, 500000)),
    "s:string": ("é", "é"),
    "m:decimal(10,2)": ("-1.50", decimal.Decimal("-1.50")),
    "a:array<int>": ("[1,null]", [1, None]),
    "r:struct<x:string>": ('{"x":"y"}', {"x": "y"}),
}


@pytest.mark.parametrize("kind", ["parquet", "orc"])
def test_pyarrow_and_duckdb_read_each_type(kind):
    columns = TYPED
    written, values = zip(*columns.values(), strict=True)
    Path("rows.tsv").write_text(format_rows([written, [None] * len(columns)]), encoding="utf-8")
    run_tool(f"hmap rows.tsv --columns '{','.join(columns)}' -o out.{kind}")
    expected = [values, (None,) * len(columns)]
    table = (pq if kind == "parquet" else pyarrow.orc).read_table(f"out.{kind}")
    assert duckdb.from_arrow(table).fetchall() == expected
    assert kind == "orc" or duckdb.read_parquet("out.parquet").fetchall() == expected
    assert run_tool(f"hmap out.{kind} | cmp - rows.tsv") == ""


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
@pytest.mark.parametrize("int96", [False, True])
def test_parquet_types(codec, int96):
    timestamp = dt.datetime(1969, 12, 31, 23, 59, 59, 500000)
    columns = {
        "small": (pa.int8(), -128, "-128"),
        "big": (pa.int64(), -(2**63), str(-(2**63))),
        "unsigned": (pa.uint64(), 2**64 - 1, str(2**64 - 1)),
        "single": (pa.float32(), 0.1, "0.1"),
        "double": (pa.float64(), 1e7, "1.0E7"),
        "money": (pa.decimal128(10, 2), decimal.Decimal("-1.50"), "-1.50"),
        "long": (pa.decimal128(38, 10), decimal.Decimal("12345678901234567890.5"), "12345678901234567890.5000000000"),
        "truth": (pa.bool_(), True, "true"),
        "day": (pa.date32(), dt.date(2024, 2, 29), "2024-02-29"),
        "millis": (pa.timestamp("ms"), dt.datetime(9999, 12, 31), "9999-12-31 00:00:00"),
        "nanos": (pa.timestamp("ns"), timestamp, "1969-12-31 23:59:59.5"),
        "text": (pa.string(), 'é "quoted" \\', 'é "quoted" \\'),
    }
    table = pa.table({name: pa.array([value, None] * 3000, kind) for name, (kind, value, _) in columns.items()})
    pq.write_table(table, "in.parquet", compression=codec, use_deprecated_int96_timestamps=int96, row_group_size=2500)
    pair = format_rows([[printed for _, _, printed in columns.values()], [None] * len(columns)])
    assert run_tool("hmap -H in.parquet") == format_rows([columns]) + pair * 3000


@pytest.mark.parametrize("codec", ["snappy", "gzip", "zstd", "lz4", "none"])
def test_parquet_pages_dictionaries_and_statistics(codec):
    """The columns keep a dictionary, abandon it at once or after some pages, or have pages of only NULL."""
    items = {
        "few": "int(n % 7)",
        "runs": "if(n % 1000 < 900, n DIV 5000, NULL)",
        "distinct_numbers": "n * -3",
        "late_overflow": "if(n < 40000, n % 10, n)",
        "late_values": "if(n < 20000, NULL, concat('é', n % 300))",
        "late_nulls": "if(n < 20000, date_add('2024-01-01', int(n % 50)), NULL)",
        "text": "if(n % 9 = 0, NULL, if(n < 30000, '', md5(n)))",
        "fractions": "(n % 20000 - 5) / 8",
        "amounts": "cast((n - 70000) / 100 AS decimal(9,2))",
        "nulls": "cast(NULL AS smallint)",
    }
    select = ", ".join(f"{expression} AS {name}" for name, expression in items.items())
    command = f'seq 130000 | hmap --columns n:bigint --select "{select}"'
    run_tool(f"{command} --compress {codec} -o t.parquet")
    assert run_tool("hmap t.parquet") == run_tool(command)
    table, file = pq.read_table("t.parquet"), pq.ParquetFile("t.parquet")
    pq.write_table(table, "copy.parquet")
    assert run_tool("hmap copy.parquet") == run_tool(command)
    assert duckdb.sql("FROM 't.parquet' EXCEPT ALL FROM 'copy.parquet'").fetchall() == []
    for index, values in enumerate(file.read_row_group(0).columns):
        statistics = file.metadata.row_group(0).column(index).statistics
        expected = (pc.min(values).as_py(), pc.max(values).as_py(), values.null_count)
        assert (statistics.min, statistics.max, statistics.null_count) == expected


def test_parquet_gives_keys_their_types():
    pq.write_table(pa.table({"n": [10, 9, None], "note": ["a\tb", r"\N", None]}), "in.parquet")
    assert run_tool("hsort -k n in.parquet --escaped") == "\\N\t\\N\n9\t\\\\N\n10\ta\\tb\n"
    assert run_tool("hmap in.parquet --select n -o out; hagg in.parquet -a 'sum(n)'") == "19\n"
    assert run_failing("hmap in.parquet -o out").startswith('hmap: in.parquet:1: column 2: the value "a\\tb" contains')


def test_parquet_that_is_nested_piped_or_truncated():
    pq.write_table(pa.table({"list": [[1]]}), "nested.parquet")
    assert run_tool("hmap nested.parquet; cat nested.parquet | hmap --select 'list[0]'") == "[1]\n1\n"
    assert run_failing("head -c 100 nested.parquet > cut.parquet; hmap cut.parquet").startswith("hmap: cut.parquet: ")


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "GMT+08:00"])
def test_orc_timestamps_keep_the_wall_clock_of_their_writer(spark, directory, zone):
    timestamps = ["2020-07-01 12:00:00", "2150-07-01 12:00:00"]
    with use_time_zone(spark, zone):
        rows = ", ".join(f"(TIMESTAMP '{text}', TIMESTAMP_NTZ '{text}')" for text in timestamps)
        spark.sql(f"VALUES {rows}").coalesce(1).write.orc(str(directory / "zoned"))
    assert run_tool("hmap zoned") == format_rows([(text, text) for text in timestamps])


def test_old_dates_in_orc(spark, directory):
    dates = ["0001-01-01", "1500-06-01", "1582-10-15"]
    run_tool(f"printf '%s\\n' {' '.join(dates)} | hmap --columns d:date -o dates.orc")
    table = spark.read.orc(str(directory / "dates.orc"))
    assert [row[0] for row in table.selectExpr("string(d)").collect()] == dates
    table.write.orc(str(directory / "copy"))
    assert run_tool("hmap copy").split() == dates


def test_the_writer_zone_of_a_parquet_file_is_applied():
    table = pa.table({"t": pa.array([dt.datetime(2020, 7, 1, 19)], pa.timestamp("ns"))})
    table = table.replace_schema_metadata({"writer.time.zone": "America/Los_Angeles"})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    assert run_tool("hmap in.parquet") == "2020-07-01 12:00:00\n"


def test_a_parquet_schema_beyond_the_depth_limit():
    nested_type = pa.int32()
    for _ in range(3000):
        nested_type = pa.struct({"a": nested_type})
    pq.write_table(pa.table({"s": pa.nulls(0, nested_type)}), "deep.parquet", store_schema=False)
    assert "200" in run_failing("hmap deep.parquet")


def test_a_zeroed_byte_in_an_orc_footer_never_crashes():
    pyarrow.orc.write_table(pa.table({"s": [{"a": [1]}]}), "in.orc", compression="uncompressed")
    contents = Path("in.orc").read_bytes()
    for offset in range(len(contents)):
        Path(f"{offset}.orc").write_bytes(contents[:offset] + b"\0" + contents[offset + 1 :])
    statuses = run_tool("for file in *.orc; do hmap $file > /dev/null 2>&1; echo $?; done")
    assert set(statuses.split()) == {"0", "1"}
