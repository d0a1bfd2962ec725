"""Seeded random queries that have the same meaning in HiveQL and in DuckDB."""

import random
import sys

# Every relation has these columns, so any relation can be the input of any operator.
SCHEMA = "k BIGINT, n BIGINT, s STRING, m DECIMAL(18,2)"
TABLES = ["in_text", "in_parquet", "in_orc"]
JOIN_TYPES = ["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]
SET_OPERATORS = ["UNION ALL", "UNION", "EXCEPT", "INTERSECT", "EXCEPT ALL", "INTERSECT ALL"]


def generate_rows(generator, row_count):
    """Keys have few duplicates, which bounds the size of a join."""

    def make_nullable(value):
        return None if generator.random() < 0.08 else value

    return [
        (
            make_nullable(generator.randrange(row_count // 2)),
            make_nullable(generator.randrange(-5, 20)),
            make_nullable(generator.choice(["", "a", "ab", "b", "B", "abc", "é"])),
            make_nullable(f"{generator.randrange(-500, 5000) / 100:.2f}"),
        )
        for _ in range(row_count)
    ]


class QueryGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def choose(self, *alternatives):
        """Each alternative is a string, or a function that builds one."""
        alternative = self.random.choice(alternatives)
        return alternative() if callable(alternative) else alternative

    def build_integer(self, alias):
        return self.choose(
            f"{alias}.n",
            f"{alias}.k % 7",
            f"coalesce({alias}.n, {alias}.k)",
            f"abs({alias}.n - 3)",
            f"length({alias}.s)",
            lambda: f"CASE WHEN {self.build_condition(alias)} THEN {alias}.n ELSE -1 END",
        )

    def build_condition(self, alias):
        return self.choose(
            lambda: f"{self.build_integer(alias)} {self.choose('<', '<=', '<>', '>=')} {self.random.randrange(1, 9)}",
            f"{alias}.s IN ('a', 'b', '')",
            f"{alias}.s NOT LIKE 'a%'",
            f"{alias}.m BETWEEN 0.5 AND 40",
            f"{alias}.n IS NOT NULL",
            lambda: f"NOT ({self.build_condition(alias)} AND {self.build_condition(alias)})",
            lambda: f"({self.build_condition(alias)} OR {self.build_condition(alias)})",
        )

    def build_relation(self, depth):
        return self.choose(*TABLES) if depth == 0 else f"({self.build_query(depth)})"

    def build_query(self, depth):
        operators = [
            self.build_filter,
            self.build_join,
            self.build_aggregate,
            self.build_window,
            self.build_subquery,
            self.build_set_operation,
            self.build_top_n,
            self.build_star_join,
            self.build_shared_subquery,
        ]
        return self.random.choice(operators)(self.build_relation(depth - 1), self.random.randrange(depth))

    def build_filter(self, source, _):
        return f"SELECT k, {self.build_integer('x')} AS n, s, m FROM {source} x WHERE {self.build_condition('x')}"

    def build_join(self, source, right_depth):
        residual = self.choose("", " AND x.n <= y.n", lambda: f" AND {self.build_condition(self.choose('x', 'y'))}")
        where = self.choose("", lambda: f" WHERE {self.build_condition(self.choose('x', 'y'))}")
        return (
            f"SELECT coalesce(x.k, y.k) AS k, y.n, x.s, y.m FROM {source} x {self.choose(*JOIN_TYPES)} "
            f"{self.build_relation(right_depth)} y ON x.k = y.k{residual}{where}"
        )

    def build_aggregate(self, source, _):
        count = self.choose("count(*)", "count(n)", "count(DISTINCT n)", "max(n)", "cast(sum(n) AS BIGINT)")
        keys = self.choose("k, s", "ROLLUP (k, s)", "GROUPING SETS ((k), (k, s))")
        having = self.choose("", " HAVING count(*) < 3")
        return f"SELECT k, {count} AS n, s, {self.choose('min', 'max')}(m) AS m FROM {source} x GROUP BY {keys}{having}"

    def build_window(self, source, _):
        function = self.choose("rank()", "dense_rank()", "count(m)", "min(n)", "cast(sum(n) OVER {} AS BIGINT)")
        order = self.choose(" ORDER BY m ASC NULLS FIRST", " ORDER BY m DESC NULLS LAST", *[""] * 2 * ("rank" not in function))
        window = f"(PARTITION BY {self.choose('s', 'k', 'n')}{order})"
        call = function.format(window) if "{}" in function else f"{function} OVER {window}"
        return f"SELECT k, {call} AS n, s, m FROM {source} x"

    def build_subquery(self, source, inner_depth):
        inner = f"{self.build_relation(inner_depth)} y"
        condition = self.choose(
            f"x.k IN (SELECT y.k FROM {inner})",
            f"x.k NOT IN (SELECT y.k FROM {inner} WHERE y.k IS NOT NULL AND y.n > 9)",
            f"EXISTS (SELECT 1 FROM {inner} WHERE y.k = x.k AND y.n <> x.n)",
            f"NOT EXISTS (SELECT 1 FROM {inner} WHERE y.k = x.k)",
            f"x.n < (SELECT max(y.n) FROM {inner})",
            f"1 >= (SELECT count(*) FROM {inner} WHERE y.k = x.k)",
            f"0 < (SELECT count(*) FROM {inner} WHERE (y.k = x.k AND y.n > 9) OR (y.k = x.k AND y.s = 'a'))",
        )
        return f"SELECT k, n, s, m FROM {source} x WHERE {condition}"

    def build_set_operation(self, source, _):
        right = f"SELECT k, n, s, m FROM {source} y WHERE {self.build_condition('y')}"
        return f"SELECT k, n, s, m FROM {source} x {self.choose(*SET_OPERATORS)} {right}"

    def build_top_n(self, source, _):
        columns = self.random.sample(["k", "n", "s", "m"], 4)
        keys = ", ".join(f"{column} {self.choose('ASC', 'DESC')} NULLS {self.choose('FIRST', 'LAST')}" for column in columns)
        return f"SELECT k, n, s, m FROM {source} x ORDER BY {keys} LIMIT {self.choose('5', '300')}"

    def build_star_join(self, source, _):
        first, second = (self.choose(*TABLES) for _ in range(2))
        second_key = self.choose("z.k = x.n", "z.k = y.n", "z.s = x.s AND z.k = x.k", "z.m = x.m", "z.k = y.k AND z.n = y.n")
        keys = self.choose("y.k, z.s", "z.k, z.s", "x.k, y.s", "y.n, upper(y.s)")
        k, s = keys.split(", ", 1)
        return (
            f"SELECT {k} AS k, count(CASE WHEN y.s = 'a' THEN 1 END) AS n, {s} AS s, max(x.m) AS m FROM {source} x "
            f"JOIN {first} y ON x.k = y.k {self.choose('JOIN', 'LEFT JOIN')} {second} z ON {second_key} "
            f"WHERE {self.build_condition(self.choose('x', 'y', 'z'))} GROUP BY {keys}"
        )

    def build_shared_subquery(self, source, _):
        return (
            f"SELECT k, n, s, m FROM (WITH c AS ({self.build_aggregate(source, 0)}) SELECT x.k, y.n, x.s, y.m "
            f"FROM c x JOIN c y ON x.k = y.k WHERE {self.build_condition('x')} AND {self.build_condition('y')}) w"
        )


def generate_query(seed):
    return QueryGenerator(seed).build_query(depth=1 + seed % 3)


def format_literal(value):
    return "NULL" if value is None else repr(value)


def print_script(row_count, query_count):
    """Prints one line that creates the tables, and then one line for each query."""
    for seed, table in enumerate(TABLES):
        rows = generate_rows(random.Random(seed), row_count)
        values = ", ".join(f"({', '.join(map(format_literal, row))})" for row in rows)
        storage = table.removeprefix("in_").replace("text", "textfile")
        print(f"CREATE TABLE {table} ({SCHEMA}) STORED AS {storage}; INSERT INTO {table} VALUES {values};", end=" ")
    print()
    for seed in range(query_count):
        print(generate_query(seed))


if __name__ == "__main__":
    print_script(*map(int, sys.argv[1:]))
