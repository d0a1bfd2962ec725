"""The jobs of `--wide`: other data distributions, every key type, and every input and output method. Each targets 2x."""

from jobs import (
    SORT_COMMAND,
    Baselines,
    Job,
    build_clickhouse_query,
    build_clickhouse_scan,
    build_duckdb_query,
    build_duckdb_scan,
    build_polars_query,
    build_polars_scan,
    build_top_baselines,
    build_unix_sorts,
)


def build_engine_sorts(table: str, column: int, is_typed: bool = False, source: str = "") -> Baselines:
    """Sort by `column` in DuckDB, ClickHouse and Polars. A non-empty `source` replaces the path of `table`."""
    typed_columns = (column,) if is_typed else ()
    replacement = (f"{{{table}}}", source or f"{{{table}}}")
    return {
        "DuckDB": build_duckdb_query(
            f"FROM {build_duckdb_scan(table, *typed_columns).replace(*replacement)} ORDER BY c{column}"
        ),
        "ClickHouse": build_clickhouse_query(
            f"SELECT * FROM {build_clickhouse_scan(table, *typed_columns).replace(*replacement)} ORDER BY c{column}"
        ),
        "Polars": build_polars_query(
            f"{build_polars_scan(table, *typed_columns).replace(*replacement)}.sort('c{column}')"
        ),
    }


def build_sort_job(
    table: str, column: int, key_type: str = "string", sort_flag: str = "", is_typed: bool = False
) -> Job:
    sort_arguments = f"-k{column},{column}{sort_flag} {{{table}}}"
    baselines = {**build_unix_sorts(sort_arguments), **build_engine_sorts(table, column, is_typed)}
    return Job(
        f"hsort -k '{column}:{key_type}' {{{table}}} -o out",
        f"{SORT_COMMAND} {sort_arguments}",
        baselines,
        target_speedup=2,
    )


def build_io_job(
    hpipe_command: str,
    baselines: Baselines,
    actual_command: str = "cat out",
    expected_command: str = f"{SORT_COMMAND} -k2,2 {{visits}}",
) -> Job:
    """Sort the visits table by time, with a different input or output method."""
    return Job(hpipe_command, expected_command, baselines, target_speedup=2, actual_command=actual_command)


def build_piped_sorts(source: str) -> Baselines:
    return {name: f"{source} | {command}" for name, command in build_unix_sorts("-k2,2").items()}


MANY_KEYS = "c1, c9, c3, c6, c2, c11, c13, c10"
SORT_WITH_HEADER = "{{ head -n 1 {with_header}; tail -n +2 {with_header} | " + SORT_COMMAND + " -k2,2; }}"

WIDE_JOBS = {
    "sorted": build_sort_job("ascending", 3),
    "reversed": build_sort_job("descending", 3),
    "all-equal": build_sort_job("kinds", 1),
    "few-keys": build_sort_job("visits", 4, "int", "n", is_typed=True),
    "long-prefix": build_sort_job("prefixed", 1),
    "short-rows": build_sort_job("words", 1),
    "wide-rows": build_sort_job("wide", 1),
    "mostly-null": build_sort_job("kinds", 2),
    "non-ascii": build_sort_job("kinds", 3),
    "double": build_sort_job("clicks", 18, "double", "g", is_typed=True),
    "float": build_sort_job("clicks", 17, "float", "g", is_typed=True),
    "decimal": build_sort_job("clicks", 17, "decimal", "n", is_typed=True),
    # The baselines sort these three types as text, which gives the same order and is faster for them.
    "date": build_sort_job("kinds", 4, "date"),
    "timestamp": build_sort_job("visits", 2, "timestamp"),
    "boolean": build_sort_job("kinds", 5, "boolean"),
    "whole-line": Job(
        "hsort {visits} -o out",
        "sort -S 2G {visits}",
        {
            **build_unix_sorts("{visits}"),
            "DuckDB": build_duckdb_query(f"FROM {build_duckdb_scan('visits')} ORDER BY ALL"),
            "ClickHouse": build_clickhouse_query("SELECT * FROM file('{visits}', LineAsString) ORDER BY line"),
        },
        target_speedup=2,
    ),
    "unique": Job(
        "hsort -u -k 1 {visits} -o out",
        f"{SORT_COMMAND} -u -k1,1 {{visits}}",
        {
            **build_unix_sorts("-u -k1,1 {visits}"),
            "DuckDB": build_duckdb_query(f"SELECT DISTINCT ON (c1) * FROM {build_duckdb_scan('visits')} ORDER BY c1"),
            "ClickHouse": build_clickhouse_query(
                f"SELECT * FROM (SELECT * FROM {build_clickhouse_scan('visits')} LIMIT 1 BY c1) ORDER BY c1"
            ),
            "Polars": build_polars_query(f"{build_polars_scan('visits')}.unique('c1', keep='first').sort('c1')"),
        },
        target_speedup=2,
    ),
    "many-keys": Job(
        "hsort -k 1:int,9:int,3:int,6:int,2,11:int,13:int,10 {clicks} -o out",
        f"{SORT_COMMAND} -k1,1n -k9,9n -k3,3n -k6,6n -k2,2 -k11,11n -k13,13n -k10,10 {{clicks}}",
        {
            **build_unix_sorts("-k1,1n -k9,9n -k3,3n -k6,6n -k2,2 -k11,11n -k13,13n -k10,10 {clicks}"),
            "DuckDB": build_duckdb_query(
                f"FROM {build_duckdb_scan('clicks', 1, 9, 3, 6, 11, 13)} ORDER BY {MANY_KEYS}"
            ),
            "ClickHouse": build_clickhouse_query(
                f"SELECT * FROM {build_clickhouse_scan('clicks', 1, 9, 3, 6, 11, 13)} ORDER BY {MANY_KEYS}"
            ),
            "Polars": build_polars_query(
                f"{build_polars_scan('clicks', 1, 9, 3, 6, 11, 13)}.sort({MANY_KEYS.split(', ')})"
            ),
        },
        target_speedup=2,
    ),
    "top-large": Job(
        "htop -n 200000 -k 5:int:desc {visits} -o out",
        f"{SORT_COMMAND} -k5,5nr {{visits}} | head -n 200000",
        build_top_baselines("visits", 5, 200_000, {"xan": "xan top -n -d '\\t' -l 200000 -p 4 {visits} > out"}),
        target_speedup=2,
    ),
    "top-worst": Job(
        "htop -n 100 -k 1:bigint:desc {rising} -o out",
        "tail -n 100 {rising} | tac",
        build_top_baselines("rising", 1, 100, {"xan": "xan top -n -d '\\t' -l 100 -p 0 {rising} > out"}),
        target_speedup=2,
    ),
    "pipe": build_io_job(
        "cat {visits} | hsort -k 2 | cat > out",
        {
            "GNU sort": "cat {visits} | sort -s -t$'\\t' -S 8G -k2,2 | cat > out",
            "uutils sort": "cat {visits} | uusort -s -t$'\\t' -S 8G -k2,2 | cat > out",
        },
    ),
    "table": build_io_job(
        "hsort -k 2 {parts} -o out",
        {**build_unix_sorts("-k2,2 {parts}/*"), **build_engine_sorts("visits", 2, source="{parts}/*")},
    ),
    "small-files": build_io_job(
        "hsort -k 2 {small_files}/* -o out",
        {**build_unix_sorts("-k2,2 {small_files}/*"), **build_engine_sorts("visits", 2, source="{small_files}/*")},
    ),
    "gzip-in": build_io_job(
        "hsort -k 2 {gz} -o out", {**build_piped_sorts("zcat {gz}"), **build_engine_sorts("visits", 2, source="{gz}")}
    ),
    "zstd-in": build_io_job(
        "hsort -k 2 {zst} -o out",
        {**build_piped_sorts("zstd -dc {zst}"), **build_engine_sorts("visits", 2, source="{zst}")},
    ),
    "gzip-out": build_io_job(
        "hsort -k 2 {visits} --compress gzip -o out",
        {
            "GNU sort + gzip -4": "sort -s -t$'\\t' -S 8G -k2,2 {visits} | gzip -4 > out",
            "DuckDB": build_duckdb_query(f"FROM {build_duckdb_scan('visits')} ORDER BY c2", ", COMPRESSION gzip"),
            "ClickHouse": (
                "clickhouse",
                f"INSERT INTO FUNCTION file('out.gz', TSVRaw) SELECT * FROM {build_clickhouse_scan('visits')} ORDER BY c2",
            ),
        },
        actual_command="zcat < out",
    ),
    "csv": build_io_job(
        "hsort -k 2 {csv} -o out",
        {
            "xan": "xan sort -n -p -s 1 {csv} > out",
            "DuckDB": (
                "duckdb",
                "COPY (FROM read_csv('{csv}', header=false, all_varchar=true) ORDER BY #2) TO 'out' (HEADER false)",
            ),
            "ClickHouse": (
                "clickhouse",
                (
                    "INSERT INTO FUNCTION file('out', CSV) SELECT * FROM file('{csv}', CSV, "
                    "'c1 String, c2 String, c3 String, c4 String, c5 String, c6 String') ORDER BY c2"
                ),
            ),
            "Polars": (
                "polars",
                (
                    "pl.scan_csv('{csv}', has_header=False, infer_schema=False, new_columns=list('abcdef'))"
                    ".sort('b').sink_csv('out')"
                ),
            ),
        },
        expected_command="sort -s -t, -S 2G -k2,2 {csv}",
    ),
    "header": build_io_job(
        "hsort -H -k time {with_header} -o out",
        {"GNU sort": f"{SORT_WITH_HEADER} > out", **build_engine_sorts("visits", 2, source="{with_header}")},
        expected_command=SORT_WITH_HEADER,
    ),
}
