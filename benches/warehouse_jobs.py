"""The jobs of `query_benchmark.py --warehouse`: twenty queries in common warehouse shapes, from text and from Parquet."""

import re

from query_jobs import Job

TEXT_TARGET_SPEEDUP, PARQUET_TARGET_SPEEDUP = 2, 1
STAR_JOIN = "{sales} s JOIN {products} p ON s.product_id = p.product_id JOIN {stores} t ON s.store_id = t.store_id"


def build_job(sql: str, output_format: str = "tsv", **dialects: str) -> Job:
    return Job(sql, "", TEXT_TARGET_SPEEDUP, dialects, output_format)


def build_array_job(key: str, hive: str, duckdb: str, clickhouse: str, polars: str) -> Job:
    """Group the sales by `key`. The other arguments are the remaining select items in each dialect."""
    query = f"SELECT {key}, %s FROM {{sales}} GROUP BY {key}"
    return build_job(
        query % hive,
        duckdb=query % duckdb,
        clickhouse=query % clickhouse,
        polars=f"{{sales}}.group_by('{key}').agg({polars})",
    )


def build_json_job(query: str, polars: str) -> Job:
    """In `query`, `json(a.b)` stands for the text at that path of the column `payload`."""

    def expand_calls(call: str) -> str:
        return re.sub(r"json\(([\w.]+)\)", call, query)

    return build_job(
        expand_calls(r"get_json_object(payload, '$.\1')"),
        duckdb=expand_calls(r"json_extract_string(payload, '$.\1')"),
        clickhouse=re.sub(
            r"json\(([\w.]+)\)", lambda call: f"JSONExtractString(payload, {repr(call[1].split('.'))[1:-1]})", query
        ),
        polars=re.sub(r"json\(([\w.]+)\)", r"pl.col('payload').str.json_path_match('$.\1')", polars),
    )


TEXT_JOBS = {
    "star-filtered": build_job(
        f"""SELECT brand, region, sum(price * quantity) AS revenue FROM {STAR_JOIN}
        WHERE category = 'category-7' AND region <> 'region-1' GROUP BY brand, region"""
    ),
    "star-all": build_job(
        f"SELECT category, region, sum(price) AS a, count(*) AS n FROM {STAR_JOIN} GROUP BY category, region"
    ),
    "star-rows": build_job(
        f"SELECT sale_id, brand, city, price FROM {STAR_JOIN} WHERE list_price > 450 AND channel = 'web'"
    ),
    "star-distinct": build_job(
        f"SELECT region, count(DISTINCT customer_id) AS n FROM {STAR_JOIN} WHERE list_price < 250 GROUP BY region"
    ),
    "list-sorted": build_array_job(
        "customer_id",
        "size(collect_list(product_id)) AS n, sort_array(collect_list(product_id))[0] AS low",
        "len(list(product_id)), list_sort(list(product_id))[1]",
        "length(groupArray(product_id)), arraySort(groupArray(product_id))[1]",
        "n=pl.col('product_id').implode().list.len(), low=pl.col('product_id').implode().list.sort().list.first()",
    ),
    "list-joined": build_array_job(
        "customer_id",
        "concat_ws('|', sort_array(collect_list(channel))) AS path",
        "array_to_string(list_sort(list(channel)), '|')",
        "arrayStringConcat(arraySort(groupArray(channel)), '|')",
        "pl.col('channel').sort().str.join('|')",
    ),
    "set-contains": build_array_job(
        "product_id",
        "size(collect_set(store_id)) AS n, if(array_contains(collect_set(store_id), 17), 1, 0) AS found",
        "len(list(DISTINCT store_id)), list_contains(list(DISTINCT store_id), 17)::INT",
        "length(groupUniqArray(store_id)), has(groupUniqArray(store_id), 17)",
        "n=pl.col('store_id').n_unique(), found=(pl.col('store_id') == 17).any().cast(pl.Int8)",
    ),
    "two-windows": build_job(
        """SELECT sale_id, sum(quantity) OVER (PARTITION BY customer_id) AS a, max(price) OVER (PARTITION BY store_id) AS b
        FROM {sales}"""
    ),
    "above-average": build_job(
        """SELECT channel, count(*) AS n FROM (SELECT channel, quantity, avg(quantity) OVER (PARTITION BY product_id) AS mean,
        count(*) OVER (PARTITION BY customer_id) AS sale_count FROM {sales}) t WHERE quantity > mean AND sale_count > 10 GROUP BY channel"""
    ),
    "share-of-total": build_job(
        "SELECT sale_id, price / sum(price) OVER (PARTITION BY day, channel) AS share FROM {sales} WHERE quantity > 5"
    ),
    "latest-row": build_job(
        """SELECT customer_id, sale_id, price FROM (SELECT customer_id, sale_id, price,
        row_number() OVER (PARTITION BY customer_id ORDER BY day DESC, sale_id) AS n FROM {sales}) t WHERE n = 1"""
    ),
    "full-join-totals": build_job(
        """SELECT coalesce(a.customer_id, b.customer_id) AS id, web, store FROM
        (SELECT customer_id, sum(quantity) AS web FROM {sales} WHERE channel = 'web' GROUP BY customer_id) a FULL JOIN
        (SELECT customer_id, sum(quantity) AS store FROM {sales} WHERE channel = 'store' GROUP BY customer_id) b
        ON a.customer_id = b.customer_id"""
    ),
    "full-join-rows": build_job(
        "SELECT coalesce(s.sale_id, r.sale_id) AS id, price, reason FROM {sales} s FULL JOIN {refunds} r ON s.sale_id = r.sale_id"
    ),
    "full-join-counts": build_job(
        """SELECT reason, count(*) AS n, count(s.sale_id) AS matched FROM {sales} s FULL JOIN {refunds} r ON s.sale_id = r.sale_id
        GROUP BY reason"""
    ),
    "json-fields": build_json_job(
        "SELECT event_id, json(kind) AS a, json(device.os) AS b, json(page) AS c FROM {payloads}",
        "{payloads}.select('event_id', a=json(kind), b=json(device.os), c=json(page))",
    ),
    "json-grouped": build_json_job(
        "SELECT json(kind) AS a, json(device.os) AS b, count(*) AS n FROM {payloads} WHERE json(country) <> 'c3' GROUP BY 1, 2",
        "{payloads}.filter(json(country) != 'c3').group_by(a=json(kind), b=json(device.os)).len()",
    ),
    "copy-to-parquet": build_job("SELECT * FROM {sales}", "parquet"),
    "clean-to-parquet": build_job(
        "SELECT sale_id, day, upper(channel) AS medium, price * quantity AS total FROM {sales} WHERE quantity > 2",
        "parquet",
    ),
    "join-to-parquet": build_job(f"SELECT sale_id, day, brand, city, price FROM {STAR_JOIN}", "parquet"),
    "distinct-rows": build_job("SELECT DISTINCT customer_id, channel FROM {sales}"),
}


def convert_to_parquet(job: Job) -> Job:
    def rename_tables(query: str) -> str:
        return re.sub(r"\{(\w+)\}", r"{\1_parquet}", query)

    dialects = {baseline: rename_tables(query) for baseline, query in job.dialects.items()}
    return Job(rename_tables(job.sql), "", PARQUET_TARGET_SPEEDUP, dialects, job.output_format)


WAREHOUSE_JOBS = TEXT_JOBS | {f"parquet-{name}": convert_to_parquet(job) for name, job in TEXT_JOBS.items()}
