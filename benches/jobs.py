"""The benchmark jobs: the hpipe command, the equivalent command for each baseline, and the target speedup.

Commands run in an empty directory and write the file or directory `out`. Placeholders such as {clicks} expand to
table paths. A baseline has several variants where it is unclear which is fastest.
"""

from dataclasses import dataclass

COLUMN_TYPES = {
    "clicks": ["i", "s", "i", "i", "i", "i", "i", "i", "i", "s", "i", "i", "i", "i", "i", "i", "f", "f"],
    "visits": ["s", "s", "s", "i", "i", "s"],
    "users": ["s", "s", "i"],
    "ints": ["i"],
    "ascending": ["s"] * 6,
    "descending": ["s"] * 6,
    "kinds": ["s"] * 6,
    "prefixed": ["s"] * 2,
    "words": ["s"],
    "wide": ["s"] * 2,
    "rising": ["i"],
}

Baselines = dict[str, str | tuple[str, str]]  # name to a shell command, or to (engine, query)


@dataclass(frozen=True)
class Job:
    hpipe_command: str
    expected_command: str  # prints the expected rows, using independent tools
    baselines: Baselines
    target_speedup: float  # the fastest baseline's time divided by hpipe's
    actual_command: str = "cat out"  # prints hpipe's rows in the format of `expected_command`


def list_columns(table: str, typed_columns: tuple[int, ...], type_names: dict[str, str]) -> list[tuple[str, str]]:
    """Return (name, type) pairs. Columns not in `typed_columns` are strings, which the baselines read fastest."""
    return [
        (f"c{number}", type_names[type_code if number in typed_columns else "s"])
        for number, type_code in enumerate(COLUMN_TYPES[table], 1)
    ]


def build_duckdb_scan(table: str, *typed_columns: int) -> str:
    column_list = ", ".join(
        f"{name}: '{column_type}'"
        for name, column_type in list_columns(table, typed_columns, {"s": "VARCHAR", "i": "BIGINT", "f": "DOUBLE"})
    )
    return (
        f"read_csv('{{{table}}}', delim='\t', quote='', escape='', header=false, "
        f"nullstr='\\N', auto_detect=false, columns={{{{{column_list}}}}})"
    )


def build_duckdb_line_scan(table: str) -> str:
    return (
        f"read_csv('{{{table}}}', delim='\x02', quote='', escape='', header=false, "
        "auto_detect=false, columns={{l: 'VARCHAR'}})"
    )


def build_duckdb_query(query: str, options: str = "", setup: str = "", delimiter: str = "\t") -> tuple[str, str]:
    return "duckdb", (
        f"{setup} COPY ({query}) TO 'out' "
        f"(FORMAT csv, DELIMITER '{delimiter}', HEADER false, QUOTE '', NULLSTR '\\N' {options})"
    )


def build_clickhouse_scan(table: str, *typed_columns: int) -> str:
    type_names = {"s": "String", "i": "Nullable(Int64)" if table == "clicks" else "Int64", "f": "Float64"}
    column_list = ", ".join(
        f"{name} {column_type}" for name, column_type in list_columns(table, typed_columns, type_names)
    )
    return f"file('{{{table}}}', TSVRaw, '{column_list}')"


def build_clickhouse_query(query: str, settings: str = "") -> tuple[str, str]:
    return "clickhouse", f"INSERT INTO FUNCTION file('out', TSVRaw) {query} {settings}"


def build_clickhouse_partitioned_query(partition_key: str, query: str) -> tuple[str, str]:
    return (
        "clickhouse",
        f"INSERT INTO FUNCTION file('out/{{{{_partition_id}}}}', TSVRaw) PARTITION BY {partition_key} {query}",
    )


def build_polars_scan(table: str, *typed_columns: int) -> str:
    column_list = ", ".join(
        f"'{name}': pl.{column_type}"
        for name, column_type in list_columns(table, typed_columns, {"s": "String", "i": "Int64", "f": "Float64"})
    )
    return (
        f"pl.scan_csv('{{{table}}}', separator='\\t', has_header=False, quote_char=None, "
        f"null_values=r'\\N', schema={{{{{column_list}}}}})"
    )


def build_polars_query(frame: str, target: str = "'out'") -> tuple[str, str]:
    return "polars", (
        f"{frame}.sink_csv({target}, separator='\\t', include_header=False, "
        "quote_style='never', null_value=r'\\N', mkdir=True)"
    )


def build_unix_sorts(arguments: str, memory: str = "8G") -> Baselines:
    all_arguments = f"-s -t$'\\t' -S {memory} -T . {arguments} -o out"
    return {"GNU sort": f"sort {all_arguments}", "uutils sort": f"uusort {all_arguments}"}


def build_sort_baselines(
    table: str,
    typed_columns: tuple[int, ...],
    sort_options: str,
    order_by: str,
    polars_arguments: str,
    line_order_by: str,
) -> Baselines:
    return {
        **build_unix_sorts(f"{sort_options} {{{table}}}"),
        "DuckDB": build_duckdb_query(f"FROM {build_duckdb_scan(table, *typed_columns)} ORDER BY {order_by}"),
        "DuckDB (lines)": build_duckdb_query(
            f"FROM {build_duckdb_line_scan(table)} ORDER BY {line_order_by}", delimiter="\x02"
        ),
        "ClickHouse": build_clickhouse_query(
            f"SELECT * FROM {build_clickhouse_scan(table, *typed_columns)} ORDER BY {order_by}"
        ),
        "Polars": build_polars_query(f"{build_polars_scan(table, *typed_columns)}.sort({polars_arguments})"),
    }


def build_top_baselines(table: str, column: int, row_count: int, extra_baselines: Baselines) -> Baselines:
    order = f"ORDER BY c{column} DESC LIMIT {row_count}"
    return {
        "DuckDB": build_duckdb_query(f"FROM {build_duckdb_scan(table, column)} {order}"),
        "ClickHouse": build_clickhouse_query(f"SELECT * FROM {build_clickhouse_scan(table, column)} {order}"),
        "Polars": build_polars_query(f"{build_polars_scan(table, column)}.top_k({row_count}, by='c{column}')"),
        **extra_baselines,
    }


SORT_COMMAND = "sort -s -t$'\\t' -S 2G"
# GNU sort has no NULL, so \N is replaced during the sort by -99999, which is below all other values.
REPORT_EXPECTED_COMMAND = (
    f"sed 's/\\\\N/-99999/' {{clicks}} | {SORT_COMMAND} -k2,2r -k7,7n -k8,8n | sed 's/-99999/\\\\N/'"
)
REPORT_KEYS = "2:desc,7:int,8:int"
REPORT_ORDER_BY = "c2 DESC, c7 NULLS FIRST, c8"
REPORT_LINE_ORDER_BY = (
    "split_part(l, '\t', 2) DESC, try_cast(split_part(l, '\t', 7) AS INT) NULLS FIRST, split_part(l, '\t', 8)::INT"
)
DUCKDB_LOW_MEMORY_SETUP = (
    "SET memory_limit = '256MB'; SET temp_directory = 'spill'; SET preserve_insertion_order = false;"
)
MAPPER = """mawk -F'\\t' -v OFS='\\t' '{{print $1, $5}}'"""

JOBS = {
    "sort-keys": Job(
        f"hsort -k {REPORT_KEYS} {{clicks}} -o out",
        REPORT_EXPECTED_COMMAND,
        build_sort_baselines(
            "clicks",
            (7, 8),
            "-k2,2r -k7,7n -k8,8n",
            REPORT_ORDER_BY,
            "['c2', 'c7', 'c8'], descending=[True, False, False]",
            REPORT_LINE_ORDER_BY,
        ),
        target_speedup=15,
    ),
    "sort-urls": Job(
        "hsort -k 3 {visits} -o out",
        f"{SORT_COMMAND} -k3,3 {{visits}}",
        build_sort_baselines("visits", (), "-k3,3", "c3", "'c3'", "split_part(l, '\t', 3)"),
        target_speedup=6,
    ),
    "sort-ints": Job(
        "hsort -k 1:bigint {ints} -o out",
        "sort -n -S 4G {ints}",
        build_sort_baselines("ints", (1,), "-n", "c1", "'c1'", "l::BIGINT"),
        target_speedup=3.5,
    ),
    "sort-spill": Job(
        f"hsort -k {REPORT_KEYS} -S 64M -T . {{clicks}} -o out",
        REPORT_EXPECTED_COMMAND,
        {
            **build_unix_sorts("-k2,2r -k7,7n -k8,8n {clicks}", memory="64M"),
            "DuckDB (256 MB)": build_duckdb_query(
                f"FROM {build_duckdb_line_scan('clicks')} ORDER BY {REPORT_LINE_ORDER_BY}",
                setup=DUCKDB_LOW_MEMORY_SETUP,
                delimiter="\x02",
            ),
            "ClickHouse (256 MB)": build_clickhouse_query(
                f"SELECT * FROM {build_clickhouse_scan('clicks', 7, 8)} ORDER BY {REPORT_ORDER_BY}",
                "SETTINGS max_bytes_before_external_sort = 256000000, max_bytes_ratio_before_external_sort = 0",
            ),
        },
        target_speedup=12,
    ),
    "merge": Job(
        "hmerge -k 1,2 {runs}/* -o out",
        f"{SORT_COMMAND} -m -k1,1 -k2,2 {{runs}}/*",
        {
            **build_unix_sorts("-m --batch-size=64 -k1,1 -k2,2 {runs}/*"),
            "DuckDB (re-sort)": build_duckdb_query(f"FROM {build_duckdb_scan('visits')} ORDER BY c1, c2"),
        },
        target_speedup=8,
    ),
    "top-ints": Job(
        "htop -n 10 -k 1:bigint:desc {ints} -o out",
        "sort -nr -S 4G {ints} | head -n 10",
        build_top_baselines("ints", 1, 10, {"xan": "xan top -n -d '\\t' -l 10 -p 0 {ints} > out"}),
        target_speedup=4,
    ),
    "top-wide": Job(
        "htop -n 100 -k 18:double:desc {clicks} -o out",
        f"{SORT_COMMAND} -k18,18gr {{clicks}} | head -n 100",
        build_top_baselines("clicks", 18, 100, {"xan": "xan top -n -d '\\t' -l 100 -p 17 {clicks} > out"}),
        target_speedup=2.8,
    ),
    "top-per-group": Job(
        "htop -n 3 -k 5:int:desc --per 1 {visits} -o out",
        f"{SORT_COMMAND} -k1,1 -k5,5nr {{visits}} | mawk -F'\\t' '++seen[$1] <= 3'",
        {
            "DuckDB": build_duckdb_query(
                f"FROM {build_duckdb_scan('visits', 5)} QUALIFY row_number() OVER (PARTITION BY c1 ORDER BY c5 DESC) <= 3"
            ),
            "ClickHouse": build_clickhouse_query(
                f"SELECT * FROM {build_clickhouse_scan('visits', 5)} ORDER BY c5 DESC LIMIT 3 BY c1"
            ),
            "Polars": build_polars_query(
                f"{build_polars_scan('visits', 5)}.sort('c5', descending=True).group_by('c1').head(3)"
            ),
        },
        target_speedup=8,
    ),
    "shuffle": Job(
        "hshuffle -n 32 -k 1 {visits} -o out",
        "sort -S 2G {visits}",
        {
            "tsv-split": "mkdir out && tsv-split -n 32 -k 1 --dir out {visits}",
            "DuckDB": build_duckdb_query(
                f"SELECT *, hash(c1) % 32 AS r FROM {build_duckdb_scan('visits')}", ", PARTITION_BY r"
            ),
            "ClickHouse": build_clickhouse_partitioned_query(
                "cityHash64(c1) % 32", f"SELECT * FROM {build_clickhouse_scan('visits')}"
            ),
        },
        target_speedup=5,
        actual_command="cat out/0* | sort -S 2G",
    ),
    "cluster": Job(
        "hshuffle -n 32 -k 1 --sort-by 1,2 {visits} -o out",
        "sort -S 2G {visits}",
        {
            "tsv-split + GNU sort": "mkdir out && tsv-split -n 32 -k 1 --dir out {visits} && "
            "ls out/* | xargs -P $(nproc) -I@ sort -s --parallel=1 -t$'\\t' -k1,1 -k2,2 @ -o @",
            "DuckDB": build_duckdb_query(
                f"SELECT *, hash(c1) % 32 AS r FROM {build_duckdb_scan('visits')} ORDER BY r, c1, c2",
                ", PARTITION_BY r",
            ),
            "ClickHouse": build_clickhouse_partitioned_query(
                "cityHash64(c1) % 32", f"SELECT * FROM {build_clickhouse_scan('visits')} ORDER BY c1, c2"
            ),
        },
        target_speedup=7,
        actual_command=f"for f in out/0*; do {SORT_COMMAND} -c -k1,1 -k2,2 $f && cat $f; done | sort -S 2G",
    ),
    "partition": Job(
        "hshuffle --partition-by '2 as day' {clicks} -o out",
        "cut -f 1,3- {clicks} | sort -S 2G",
        {
            "mawk": """mkdir out && mawk -F'\\t' '{{print > ("out/" $2)}}' {clicks}""",
            "xan": "xan partition -n -d '\\t' -O out 1 {clicks}",
            "DuckDB": build_duckdb_query(f"FROM {build_duckdb_scan('clicks')}", ", PARTITION_BY c2"),
            "ClickHouse": build_clickhouse_partitioned_query("c2", f"SELECT * FROM {build_clickhouse_scan('clicks')}"),
            "Polars": build_polars_query(
                build_polars_scan("clicks"), "pl.PartitionBy('out', key='c2', include_key=False)"
            ),
        },
        target_speedup=6,
        actual_command="cat out/day=*/0* | sort -S 2G",
    ),
    "filter": Job(
        "hmap --where 'c4 = 404' --select c1,c3 {visits} -o out",
        """mawk -F'\\t' -v OFS='\\t' '$4 == 404 {{print $1, $3}}' {visits}""",
        {
            "tsv-utils": "tsv-filter --eq 4:404 {visits} | tsv-select -f 1,3 > out",
            "DuckDB": build_duckdb_query(f"SELECT c1, c3 FROM {build_duckdb_scan('visits', 4)} WHERE c4 = 404"),
            "ClickHouse": build_clickhouse_query(
                f"SELECT c1, c3 FROM {build_clickhouse_scan('visits', 4)} WHERE c4 = 404"
            ),
            "Polars": build_polars_query(
                f"{build_polars_scan('visits', 4)}.filter(pl.col('c4') == 404).select('c1', 'c3')"
            ),
        },
        target_speedup=3.5,
    ),
    "script": Job(
        "cat {visits} | hmap --split --using {mapper} -o out",
        f"{MAPPER} {{visits}}",
        {
            "plain pipe": f"cat {{visits}} | {MAPPER} > out",
            "GNU parallel": "cat {visits} | parallel -k --pipe --block 16M --tmpdir . -q sh -c {mapper} > out",
        },
        target_speedup=1.4,
    ),
    "aggregate": Job(
        "hagg -k 2,7:int,8:int -a 'sum(c12), count(*)' {clicks} -o out",
        """mawk -F'\\t' -v OFS='\\t' '{{k = $2 OFS $7 OFS $8; s[k] += $12; n[k]++}} """
        """END {{for (k in s) print k, s[k], n[k]}}' {clicks} | sort""",
        {
            "tsv-summarize": "tsv-summarize -g 2,7,8 --sum 12 --count {clicks} > out",
            "DuckDB": build_duckdb_query(
                f"SELECT c2, c7, c8, sum(c12), count(*) FROM {build_duckdb_scan('clicks', 7, 8, 12)} GROUP BY ALL"
            ),
            "ClickHouse": build_clickhouse_query(
                f"SELECT c2, c7, c8, sum(c12), count() FROM {build_clickhouse_scan('clicks', 7, 8, 12)} GROUP BY ALL"
            ),
            "Polars": build_polars_query(
                f"{build_polars_scan('clicks', 7, 8, 12)}.group_by('c2', 'c7', 'c8').agg(pl.col('c12').sum(), pl.len())"
            ),
        },
        target_speedup=3.5,
        actual_command="sort out",
    ),
    "join": Job(
        "hjoin -k 1 {visits} {users} -o out",
        """mawk -F'\\t' -v OFS='\\t' 'NR == FNR {{u[$1] = $2 OFS $3; next}} $1 in u {{print $0, u[$1]}}' {users} {visits}""",
        {
            "tsv-join": "tsv-join -f {users} -k 1 -a 2,3 {visits} > out",
            "DuckDB": build_duckdb_query(
                f"FROM {build_duckdb_scan('visits')} v JOIN {build_duckdb_scan('users')} u USING (c1)"
            ),
            "ClickHouse": build_clickhouse_query(
                f"SELECT v.*, u.c2, u.c3 FROM {build_clickhouse_scan('visits')} v JOIN {build_clickhouse_scan('users')} u USING c1"
            ),
            "Polars": build_polars_query(f"{build_polars_scan('visits')}.join({build_polars_scan('users')}, on='c1')"),
        },
        target_speedup=6,
    ),
}
