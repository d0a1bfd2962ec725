"""Seeded benchmark tables, written as tab-separated text with \\N for NULL."""

import subprocess
import tempfile
from pathlib import Path

import duckdb

# r(i, n) is the n-th independent pseudo-random integer of row i; u(i, n) scales it to [0, 1).
MACROS = """
CREATE MACRO r(i, n) AS (hash(i * 64 + n + {seed} * 1000000000000) >> 2)::BIGINT;
CREATE MACRO u(i, n) AS (r(i, n) % 1000000007) / 1000000007.0;
"""

TABLES = {
    # An advertising fact table of 18 columns: few distinct keys, many ties, some NULLs.
    "clicks": (
        5_000_000,
        """
        SELECT r(i,1) % 4, strftime(DATE '2018-03-30' + (r(i,2) % 96)::INT, '%Y%m%d'), r(i,3) % 24,
               r(i,4) % 500, r(i,5) % 20000, r(i,6) % 90,
               CASE WHEN r(i,7) % 50 > 0 THEN (u(i,8) ^ 3 * 200)::INT - 1 END, (u(i,9) ^ 2 * 130)::INT,
               r(i,10) % 6, 'CN' || (110000 + r(i,11) % 340 * 100), r(i,12) % 50, r(i,13) % 9000,
               r(i,14) % 50, r(i,15) % 9000, r(i,16) % 9000, r(i,17) % 9000,
               round(u(i,18) ^ 4 * 7000, 2), u(i,19) * 1000
        FROM range({rows}) t(i)""",
    ),
    # A web log: skewed users, timestamps, URLs that share long prefixes.
    "visits": (
        4_000_000,
        """
        SELECT 'u' || (u(i,1) ^ 3 * {rows} / 8)::BIGINT,
               TIMESTAMP '2024-01-01' + to_seconds(r(i,2) % 2592000),
               'https://www.example.com/' || ['catalog/electronics', 'catalog/garden', 'search', 'help/articles'][1 + r(i,3) % 4]
                   || '/' || r(i,4) % 3000 || '/item-' || r(i,5) % 100000,
               [200, 200, 200, 304, 404, 500][1 + r(i,6) % 6], r(i,7) % 200000,
               CASE WHEN r(i,8) % 4 > 0 THEN md5(r(i,9)::VARCHAR)[:16] END
        FROM range({rows}) t(i)""",
    ),
    "users": (
        500_000,
        """
        SELECT 'u' || i, ['DE', 'FR', 'CN', 'US', 'BR'][1 + r(i,1) % 5], 18 + r(i,2) % 60
        FROM range({rows}) t(i)""",
    ),
    "ints": (30_000_000, "SELECT r(i,1) % 4000000000 - 2000000000 FROM range({rows}) t(i)"),
    "rising": (30_000_000, "SELECT i * 97 FROM range({rows}) t(i)"),
    # A constant, a mostly NULL text, a non-ASCII text, a date, a boolean and some padding.
    "kinds": (
        4_000_000,
        """
        SELECT 'the same for every row', CASE WHEN r(i,1) % 20 = 0 THEN 'k' || r(i,2) % 100000 END,
               chr(19968 + (r(i,3) % 900)::INT) || chr(1072 + (r(i,4) % 32)::INT) || chr(19968 + (r(i,5) % 3000)::INT)
                   || 'é' || chr(128512 + (r(i,6) % 60)::INT),
               DATE '1990-01-01' + (r(i,7) % 13000)::INT, r(i,8) % 2 = 0, md5(i::VARCHAR)
        FROM range({rows}) t(i)""",
    ),
    "prefixed": (
        1_500_000,
        """
        SELECT repeat('/a/long/shared/path', 7) || '/' || r(i,1) % 3 || repeat('/and/more', 12) || r(i,2) % 10000000, i
        FROM range({rows}) t(i)""",
    ),
    "words": (30_000_000, "SELECT 'w' || to_base(r(i,1) % 46656, 36) FROM range({rows}) t(i)"),
    "wide": (80_000, "SELECT md5(i::VARCHAR), repeat(md5(i::VARCHAR), 30 + r(i,1) % 250) FROM range({rows}) t(i)"),
}

# Variants of the visits table. Each has a file suffix, and a shell command that creates $2 from the visits file $1.
DERIVED_TABLES = {
    "runs": ("runs", "mkdir $2 && split -d -n l/32 --filter \"sort -s -t'\t' -k1,1 -k2,2 > \\$FILE\" $1 $2/"),
    "parts": ("parts", "mkdir $2 && split -d -n l/32 $1 $2/part-"),
    "small_files": ("small-files", "mkdir $2 && split -d -a 4 -n l/5000 $1 $2/"),
    "ascending": ("ascending.tsv", "sort -t'\t' -k3,3 -S 2G $1 > $2"),
    "descending": ("descending.tsv", "sort -t'\t' -k3,3r -S 2G $1 > $2"),
    "gz": ("tsv.gz", "gzip < $1 > $2"),
    "zst": ("tsv.zst", "zstd -q < $1 > $2"),
    "csv": ("csv", """mawk -F'\t' -v OFS=, '{$3 = "\\"" $3 ",x\\""; print}' $1 > $2"""),
    "with_header": ("header.tsv", "(printf 'user\\ttime\\turl\\tstatus\\tsize\\tagent\\n'; cat $1) > $2"),
}


def ensure_derived_table(visits: Path, suffix: str, script: str) -> Path:
    path = visits.with_suffix(f".{suffix}")
    if not path.exists():
        temporary_path = Path(tempfile.mkdtemp(dir=visits.parent), "partial")
        subprocess.run(["bash", "-o", "pipefail", "-c", script, "bash", visits, temporary_path], check=True)
        temporary_path.rename(path)
        temporary_path.parent.rmdir()
    return path


def ensure_table(name: str, data_directory: Path, scale: float, seed: int) -> Path:
    """Return the path of a table, generating it on first use."""
    if name in DERIVED_TABLES:
        return ensure_derived_table(ensure_table("visits", data_directory, scale, seed), *DERIVED_TABLES[name])
    path = data_directory / f"{name}-x{scale:g}-s{seed}.tsv"
    if not path.exists():
        row_count, query = TABLES[name]
        temporary_path = path.with_suffix(".partial")
        db = duckdb.connect()
        db.execute("SET enable_progress_bar = false")
        db.execute(MACROS.format(seed=seed))
        db.execute(
            f"COPY ({query.format(rows=int(row_count * scale))}) TO '{temporary_path}' "
            "(FORMAT csv, DELIMITER '\t', HEADER false, NULLSTR '\\N', QUOTE '')"
        )
        temporary_path.rename(path)
    return path
