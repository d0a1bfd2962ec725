"""The query benchmark's jobs: each is one query in HiveQL, in the baselines' dialects, and as a pipeline of hpipe tools.

{name} is a table of query_tables.py. In a pipeline it expands to the file's path and its format options.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    sql: str
    pipeline: str
    target_speedup: float = 2  # the fastest baseline's time divided by hpipe's
    dialects: dict[str, str] = field(default_factory=dict)  # for baselines with other syntax or a faster query
    output_format: str = "tsv"


def build_group_by_job(table: str, keys: str, aggregates: str, **dialects: str) -> Job:
    typed_keys = ",".join(f"{key}:int" if key in ("id4", "id5", "id6") else key for key in keys.split(", "))
    query = f"SELECT {keys}, %s FROM {{{table}}} GROUP BY {keys}"
    pipeline = f"hagg {{{table}}} -k {typed_keys} -a '{aggregates}'"
    return Job(query % aggregates, pipeline, dialects={baseline: query % items for baseline, items in dialects.items()})


def build_pricing_job(table: str, target_speedup: float) -> Job:
    """Based on TPC-H query 1."""
    items = """sum(l_quantity) AS a, sum(l_extendedprice) AS b, sum(l_extendedprice * (1 - l_discount)) AS c,
        sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS d, avg(l_quantity) AS e, avg(l_discount) AS f, count(*) AS n"""
    condition, keys = "l_shipdate <= DATE '1998-09-02'", "l_returnflag, l_linestatus"
    pipeline = f"""hmap {{{table}}} --where "{condition}" --select '{keys}, l_quantity, l_extendedprice, l_discount, l_tax' |
        hagg --columns '{keys}, l_quantity:double, l_extendedprice:double, l_discount:double, l_tax:double' -k '{keys}' -a '{items}'"""
    return Job(f"SELECT {keys}, {items} FROM {{{table}}} WHERE {condition} GROUP BY {keys}", pipeline, target_speedup)


def build_forecast_job(table: str, target_speedup: float) -> Job:
    """Based on TPC-H query 6."""
    condition = "l_shipdate >= DATE '1994-01-01' AND l_shipdate < DATE '1995-01-01' AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24"
    pipeline = f"""hmap {{{table}}} --where "{condition}" --select 'l_extendedprice * l_discount' | hagg --columns x:double -a 'sum(x)'"""
    return Job(f"SELECT sum(l_extendedprice * l_discount) FROM {{{table}}} WHERE {condition}", pipeline, target_speedup)


CLEANING_SELECT_LIST = """uid, lower(url) AS link, substr(url, 9, 3) AS site, concat(uid, '/', upper(words)) AS tag, bytes * 8 + 40 AS bits,
    CASE WHEN status >= 500 THEN 'error' WHEN url LIKE '%/search/%' THEN 'search' ELSE 'page' END AS kind"""
ITEM_EXPRESSION = "regexp_extract(url, '/item-([0-9]+)', 1)"
WINDOW_SELECT_LIST = "uid, ts, lag(bytes) OVER (PARTITION BY uid ORDER BY ts, bytes) AS before, sum(bytes) OVER (PARTITION BY uid ORDER BY ts, bytes) AS running_total"
HOURLY_QUERY = "SELECT %s AS d, hour(ts) AS h, count(*) AS n FROM {visits} GROUP BY %s, hour(ts)"
WORD_COUNT_QUERY = "SELECT word, count(*) AS n FROM %s GROUP BY word"
ALL_IDS = "id1, id2, id3, id4, id5, id6"

JOBS = {
    "group-few": build_group_by_job("groups", "id1", "sum(v1) AS a"),
    "group-means": build_group_by_job("groups", "id4", "avg(v1) AS a, avg(v2) AS b, avg(v3) AS c"),
    "group-many": build_group_by_job("groups", "id3", "sum(v1) AS a, avg(v3) AS b"),
    "group-unique": build_group_by_job("groups", ALL_IDS, "sum(v3) AS a, count(*) AS b"),
    "group-median": build_group_by_job(
        "groups",
        "id4, id5",
        "percentile(v3, 0.5) AS a, stddev_samp(v3) AS b",
        duckdb="median(v3), stddev_samp(v3)",
        clickhouse="quantileExactInclusive(0.5)(v3), stddevSamp(v3)",
        polars="median(v3) AS a, stddev_samp(v3) AS b",
    ),
    "distinct": build_group_by_job("visits", "status", "count(DISTINCT uid) AS a, count(DISTINCT url) AS b"),
    "weather": build_group_by_job("weather", "station", "min(celsius) AS a, avg(celsius) AS b, max(celsius) AS c"),
    "join-large": Job(
        "SELECT l.id3, lefts_id, lefts_v, rights_id, rights_v FROM {lefts} l JOIN {rights} r ON l.id3 = r.id3",
        "hjoin -H -k id3:bigint --to tsv {lefts.path} {rights.path} | tail -n +2",
    ),
    "pricing": build_pricing_job("lineitem", 2),
    "forecast": build_forecast_job("lineitem", 2),
    # Based on TPC-H query 3.
    "shipping": Job(
        """SELECT l_orderkey, o_orderdate, sum(l_extendedprice * (1 - l_discount)) AS revenue
        FROM {lineitem} l JOIN {orders} o ON l_orderkey = o_orderkey JOIN {customer} c ON o_custkey = c_custkey
        WHERE c_mktsegment = 'BUILDING' AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
        GROUP BY l_orderkey, o_orderdate ORDER BY revenue DESC LIMIT 10""",
        """hmap {lineitem} --where "l_shipdate > DATE '1995-03-15'" --select l_orderkey,l_extendedprice,l_discount |
        hjoin -k 1 - <(hmap {orders} --where "o_orderdate < DATE '1995-03-15'" --select o_orderkey,o_custkey,o_orderdate |
            hjoin -k 2 --right-key 1 --type semi - <(hmap {customer} --where "c_mktsegment = 'BUILDING'" --select c_custkey)) |
        hagg -k 1,5 -a 'sum(c2 * (1 - c3))' | htopn -n 10 -k 3:double:desc""",
    ),
    "clean": Job(
        f"SELECT {CLEANING_SELECT_LIST} FROM {{visits}}", f'hmap {{visits}} --select "{CLEANING_SELECT_LIST}"'
    ),
    "regex": Job(
        f"SELECT uid, {ITEM_EXPRESSION} AS item FROM {{visits}}",
        f'hmap {{visits}} --select "uid, {ITEM_EXPRESSION}"',
        dialects={"polars": "{visits}.select('uid', pl.col('url').str.extract('/item-([0-9]+)'))"},
    ),
    "by-hour": Job(
        HOURLY_QUERY % (("to_date(ts)",) * 2),
        "hagg {visits} -k 'to_date(ts), hour(ts)' -a 'count(*)'",
        dialects={
            **dict.fromkeys(("duckdb", "clickhouse"), HOURLY_QUERY % (("CAST(ts AS date)",) * 2)),
            "polars": "{visits}.group_by(d=pl.col('ts').dt.date(), h=pl.col('ts').dt.hour()).len()",
        },
    ),
    "word-count": Job(
        WORD_COUNT_QUERY % "{visits} LATERAL VIEW explode(split(words, ' ')) w AS word",
        """hmap {visits} --select "explode(split(words, ' '))" | hagg -k 1 -a 'count(*)'""",
        dialects={
            "duckdb": WORD_COUNT_QUERY % "(SELECT unnest(string_split(words, ' ')) AS word FROM {visits})",
            "clickhouse": WORD_COUNT_QUERY % "(SELECT arrayJoin(splitByChar(' ', words)) AS word FROM {visits})",
            "polars": "{visits}.select(pl.col('words').str.split(' ').explode()).group_by('words').len()",
        },
    ),
    "window": Job(
        f"SELECT {WINDOW_SELECT_LIST} FROM {{visits}}", f"hmap {{visits}} --select '{WINDOW_SELECT_LIST}'", 3
    ),
    "json": Job(
        "SELECT uid, ts, bytes FROM {events} WHERE status = 200",
        "hmap {events} --where 'status = 200' --select uid,ts,bytes",
    ),
    "parquet-pricing": build_pricing_job("lineitem_parquet", 1),
    "parquet-forecast": build_forecast_job("lineitem_parquet", 1),
    "parquet-to-text": Job("SELECT * FROM {lineitem_parquet}", "hmap {lineitem_parquet}"),
    "parquet-sort": Job(
        "SELECT * FROM {lineitem_parquet} ORDER BY l_shipdate, l_partkey",
        "hsort {lineitem_parquet} -k l_shipdate,l_partkey",
    ),
    "text-to-parquet": Job("SELECT * FROM {lineitem}", "hmap {lineitem} --to parquet", 1.5, output_format="parquet"),
    "orc-pricing": build_pricing_job("lineitem_orc", 1),
}


def build_extended_job(sql: str, pipeline: str = "", **dialects: str) -> Job:
    """A job of `--wide`. Its target speedup is 1: no slower than the fastest baseline."""
    return Job(sql, pipeline, 1, dialects)


# Based on TPC-H queries 4, 10, 12, 13 and 18.
WAREHOUSE_QUERIES = {
    "late-orders": """SELECT o_orderpriority, count(*) AS n FROM {orders}
        WHERE o_orderdate >= DATE '1996-04-01' AND o_orderdate < DATE '1996-07-01'
        AND o_orderkey IN (SELECT l_orderkey FROM {lineitem} WHERE l_receiptdate > l_commitdate) GROUP BY o_orderpriority""",
    "returns": """SELECT c_custkey, c_name, c_phone, sum(l_extendedprice * (1 - l_discount)) AS lost
        FROM {lineitem} l JOIN {orders} o ON l_orderkey = o_orderkey JOIN {customer} c ON o_custkey = c_custkey
        WHERE l_returnflag = 'R' AND o_orderdate >= DATE '1994-01-01' AND o_orderdate < DATE '1994-04-01'
        GROUP BY c_custkey, c_name, c_phone ORDER BY lost DESC LIMIT 20""",
    "ship-modes": """SELECT l_shipmode, sum(CASE WHEN o_orderpriority < '3' THEN 1 ELSE 0 END) AS urgent, count(*) AS n
        FROM {lineitem} l JOIN {orders} o ON l_orderkey = o_orderkey
        WHERE l_shipmode IN ('RAIL', 'TRUCK') AND l_shipdate < l_commitdate AND l_commitdate < l_receiptdate
        AND l_receiptdate >= DATE '1995-01-01' AND l_receiptdate < DATE '1996-01-01' GROUP BY l_shipmode""",
    "order-counts": """SELECT placed, count(*) AS n FROM (SELECT c_custkey, count(o_orderkey) AS placed FROM {customer} c
        LEFT JOIN (SELECT o_orderkey, o_custkey FROM {orders} WHERE o_comment NOT LIKE '%pending%deposits%') o
        ON c_custkey = o_custkey GROUP BY c_custkey) t GROUP BY placed""",
    "large-orders": """SELECT c_name, o_orderkey, o_totalprice, units FROM {orders} o JOIN {customer} c ON o_custkey = c_custkey
        JOIN (SELECT l_orderkey, sum(l_quantity) AS units FROM {lineitem} GROUP BY l_orderkey) l ON o_orderkey = l_orderkey
        WHERE units > 280""",
}
PARQUET_TABLES = {table: f"{{{table}_parquet}}" for table in ("lineitem", "orders", "customer")}

WIDE_JOBS = {
    "two-keys": build_extended_job("SELECT id1, id2, sum(v1) AS a FROM {groups} GROUP BY id1, id2"),
    "int-keys": build_extended_job("SELECT id6, sum(v1) AS a, sum(v2) AS b, sum(v3) AS c FROM {groups} GROUP BY id6"),
    "spread": build_extended_job("SELECT id3, max(v1) - min(v2) AS a FROM {groups} GROUP BY id3"),
    "top-two": build_extended_job(
        """SELECT id6, v3 FROM (SELECT id6, v3, row_number() OVER (PARTITION BY id6 ORDER BY v3 DESC) AS n FROM {groups}) t
        WHERE n <= 2""",
        polars="{groups}.group_by('id6').agg(pl.col('v3').top_k(2)).explode('v3')",
    ),
    "correlation": build_extended_job("SELECT id2, id4, pow(corr(v1, v2), 2) AS a FROM {groups} GROUP BY id2, id4"),
    "with-nulls": build_extended_job(
        "SELECT nullif(id4, 7) AS k, avg(nullif(v1, 2)) AS a FROM {groups} GROUP BY nullif(id4, 7)"
    ),
    "sorted-keys": build_extended_job("SELECT l_orderkey, sum(l_quantity) AS a FROM {lineitem} GROUP BY l_orderkey"),
    "one-group": build_extended_job("SELECT count(DISTINCT id6) AS a, max(id3) AS b, sum(v3) AS c FROM {groups}"),
    "one-window": build_extended_job("SELECT bytes, rank() OVER (ORDER BY bytes) AS r FROM {visits}"),
    "rollup": build_extended_job("SELECT id1, id4, sum(v1) AS a FROM {groups} GROUP BY ROLLUP (id1, id4)"),
    "left-join": build_extended_job(
        "SELECT l_orderkey, o_clerk FROM {lineitem} l LEFT JOIN {orders} o ON l_orderkey = o_orderkey"
    ),
    "full-join": build_extended_job("SELECT lefts_id, rights_id FROM {lefts} l FULL JOIN {rights} r ON l.id3 = r.id3"),
    "semi-join": build_extended_job(
        "SELECT c_name FROM {customer} WHERE c_custkey IN (SELECT l_partkey FROM {lineitem})"
    ),
    "anti-join": build_extended_job(
        "SELECT c_name FROM {customer} WHERE NOT EXISTS (SELECT 1 FROM {orders} WHERE o_custkey = c_custkey)"
    ),
    "json-group": build_extended_job("SELECT status, count(*) AS a, max(url) AS b FROM {events} GROUP BY status"),
    "quoted-group": build_extended_job(
        "SELECT l_shipmode, sum(l_quantity) AS a FROM {lineitem_quoted} GROUP BY l_shipmode",
        "hagg {lineitem_quoted} -k l_shipmode -a 'sum(l_quantity)' | tail -n +2",
    ),
    "quoted-filter": build_extended_job(
        "SELECT l_orderkey, l_comment FROM {lineitem_quoted} WHERE l_returnflag = 'N'",
        """hmap {lineitem_quoted} --where "l_returnflag = 'N'" --select l_orderkey,l_comment | tail -n +2""",
    ),
    **{
        f"{variant}-group": build_extended_job(
            f"SELECT status, sum(bytes) AS a FROM {{visits_{variant}}} GROUP BY status",
            f"hagg {{visits_{variant}}} -k status -a 'sum(bytes)'",
        )
        for variant in ("gzip", "partitioned")
    },
    "five-tools": build_extended_job(
        """SELECT c_name, spent FROM (SELECT o_custkey, sum(o_totalprice) AS spent FROM {orders} WHERE o_orderstatus = 'F'
        GROUP BY o_custkey) o JOIN {customer} c ON o_custkey = c_custkey ORDER BY spent DESC LIMIT 100""",
        """hmap {orders} --where "o_orderstatus = 'F'" --select o_custkey,o_totalprice | hagg -k 1 -a 'sum(c2)' |
        hjoin -k 1 - <(hmap {customer} --select c_custkey,c_name) | htopn -n 100 -k 2:double:desc | hmap --select 3,2""",
    ),
    **{name: build_extended_job(sql) for name, sql in WAREHOUSE_QUERIES.items()},
    **{f"parquet-{name}": build_extended_job(sql.format(**PARQUET_TABLES)) for name, sql in WAREHOUSE_QUERIES.items()},
}
