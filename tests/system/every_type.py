"""A row with every type, and a query that prints it in the same way in each engine."""

COLUMNS = """n INT, m DECIMAL(10,2), d DATE, t TIMESTAMP, b BINARY, a ARRAY<INT>, r STRUCT<x:STRING>, p MAP<STRING,INT>,
    o BOOLEAN, i1 TINYINT, i2 SMALLINT, i8 BIGINT, f4 FLOAT, f8 DOUBLE, s STRING, v VARCHAR(5), c CHAR(2)"""
ROW = """7, cast(-1.5 AS DECIMAL(10,2)), date '1500-06-01', timestamp '1999-12-31 23:59:59.5', cast('ab' AS BINARY),
    array(1, 2), named_struct('x', 'y'), map('k', 1), true, 1Y, 2S, 8L, cast(0.5 AS FLOAT), cast(2.5 AS DOUBLE), 'é',
    cast('v' AS VARCHAR(5)), cast('ch' AS CHAR(2))"""
FIELDS = "n, m, d, t, hex(b), a[1], r.x, p['k'], o, i1, i2, i8, f4, f8, s, v, c"
EXPECTED_ROW = "7\t-1.50\t1500-06-01\t1999-12-31 23:59:59.5\t6162\t2\ty\t1\ttrue\t1\t2\t8\t0.5\t2.5\té\tv\tch\n"
