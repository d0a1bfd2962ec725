"""Random queries over text, Parquet and ORC give DuckDB's rows, and the same bytes in every configuration."""

import random
from pathlib import Path

import duckdb
import pytest
from random_queries import SCHEMA, TABLES, generate_query, generate_rows
from shell import format_rows, run_tool

CONFIGURATIONS = ["-j 1", "-j 8", "-j 2 -S 200K"]


# The larger tables exceed the thresholds at which operators start threads and bypass partial aggregation.
@pytest.mark.parametrize(("row_count", "query_count"), [(400, 400), (50_000, 30)])
def test_random_queries_match_duckdb(tmp_path, monkeypatch, row_count, query_count):
    monkeypatch.chdir(tmp_path)
    database = duckdb.connect()
    for seed, table in enumerate(TABLES):
        Path("rows.tsv").write_text(format_rows(generate_rows(random.Random(seed), row_count)), encoding="utf-8")
        storage = table.removeprefix("in_").replace("text", "textfile")
        create = f"CREATE TABLE {table} ({SCHEMA}) STORED AS {storage}; INSERT INTO {table} SELECT * FROM source"
        run_tool(f"hql --table source=rows.tsv -e '{create}'")
        database.execute(rf"CREATE TABLE {table} ({SCHEMA}); COPY {table} FROM 'rows.tsv' (DELIM '\t', NULL '\N', HEADER 0)")

    non_empty_count = 0
    for seed in range(query_count):
        query = generate_query(seed + row_count)
        Path("query.sql").write_text(query, encoding="utf-8")
        expected = sorted(format_rows(database.sql(query).fetchall()).splitlines())
        outputs = {run_tool(f"hql {options} -f query.sql") for options in CONFIGURATIONS}
        assert len(outputs) == 1, query
        assert sorted(outputs.pop().splitlines()) == expected, query
        non_empty_count += bool(expected)
    assert non_empty_count > 0.8 * query_count
