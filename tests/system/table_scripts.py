"""Scripts and commit scenarios that run on each remote file system."""

from dataclasses import dataclass

# Each runs with $W as a local and as a remote directory, and must give the same output and the same files.
SCRIPTS = {
    "partitions": """
        rows 'a 1' 'b 1' 'c 2' 'd 3' > in; rows 'v 2' 'y 4' > new
        hshuffle in -n 2 -k 1 --partition-by '2 as day' -o $W/t
        hshuffle new --partition-by '2 as day' -o $W/t --append
        hshuffle new --partition-by '2 as day' -o $W/t --append; hmap $W/t; htable $W/t
        hmap $W/t --where 'day = 4' | hshuffle --partition-by day -o $W/t --overwrite; hmap $W/t/day=4
        hshuffle in -o $W/t; hshuffle in -n 3 -k 1 --partition-by '2 as day' -o $W/t --append
        hsort $W/t --each -k 1; hmerge $W/t
        hshuffle new -n 2 -o $W/u; hshuffle in -n 1 -o $W/u --overwrite=all --compress gzip; hmap $W/u""",
    "special values": r"""
        printf '%s\t%s\n' 1 'a b' 2 'a/b' 3 '50%' 4 'é#?' 5 '\N' 6 '..' 7 'a+b&c=d' 8 '<x>"~' > in
        hshuffle in --partition-by '2 as v' -o $W/t; hsort $W/t; hmap $W/t --where "v = 'a+b&c=d'" """,
    "formats": """
        seq 900000 | hmap --select 'c1 as n, md5(c1) as s' --to typed > in
        for to in tsv tsv.gz parquet orc; do hsort in -k s -o $W/f.$to; hmap $W/f.$to -S 8M | md5sum; done
        hsort $W/f.tsv -k 2:string -o $W/f.tsv --to tsv; hmap $W/f.tsv --split --split-size 5M --using 'wc -l'
        : | hsort -o $W/empty; hmap $W/empty""",
    "many objects": """
        seq 2400 | hmap --select 'c1, c1 % 1200' | hshuffle --partition-by '2 as p' -o $W/t
        seq 5000 | hshuffle -n 1100 -o $W/u; hmap $W/t | md5sum; hmap $W/u | md5sum""",
    "hql": """
        rows 7 8 > seven; hsort seven -o $W/landing/seven
        hql --warehouse $W -e "CREATE DATABASE d; USE d; CREATE TABLE t (n INT) PARTITIONED BY (p INT);
        INSERT INTO t PARTITION (p) VALUES (1, 1), (2, 2), (3, 3); ALTER TABLE t ADD PARTITION (p = 9);
        LOAD DATA INPATH '$W/landing' INTO TABLE t PARTITION (p = 1); ALTER TABLE t DROP PARTITION (p = 2);
        ALTER TABLE t PARTITION (p = 3) RENAME TO PARTITION (p = 4); ALTER TABLE t ADD COLUMNS (m INT);
        ALTER TABLE t RENAME TO u; CREATE VIEW v AS SELECT * FROM u; CREATE TABLE w STORED AS ORC AS SELECT * FROM v;
        SHOW PARTITIONS u; TRUNCATE TABLE u; SHOW TABLES; SHOW DATABASES; SELECT * FROM w; SELECT * FROM u;
        CREATE TABLE default.x AS SELECT * FROM w; USE default; DROP DATABASE d CASCADE; SHOW DATABASES" """,
}

SETUP = "CREATE TABLE t AS SELECT 'old' AS s; CREATE TABLE u AS SELECT 'old' AS s"
# The second writer runs while the first is frozen.
RIVAL = "CREATE TABLE IF NOT EXISTS t (s STRING); INSERT OVERWRITE TABLE t VALUES ('x'); INSERT INTO t VALUES ('y')"
READ = """for table in $(hql --warehouse $W -e 'SHOW TABLES'); do
    echo $table: $(hql --warehouse $W -e "SELECT s FROM $table ORDER BY s" || echo failed); done"""
INITIAL_STATE = "t: old\nu: old\n"
RIVAL_STATE = "t: x y\nu: old\n"


@dataclass
class Scenario:
    statement: str
    committed_state: str
    state_if_first: str
    """The final state if the statement commits before the rival."""
    state_if_last: str


SCENARIOS = {
    "append": Scenario("INSERT INTO t VALUES ('new')", "t: new old\nu: old\n", RIVAL_STATE, "t: new x y\nu: old\n"),
    "overwrite": Scenario("INSERT OVERWRITE TABLE t VALUES ('new')", "t: new\nu: old\n", RIVAL_STATE, "t: new\nu: old\n"),
    "two tables": Scenario(
        "FROM (SELECT 'new' AS s) x INSERT OVERWRITE TABLE t SELECT s INSERT INTO u SELECT s",
        "t: new\nu: new old\n",
        "t: x y\nu: new old\n",
        "t: new\nu: new old\n",
    ),
    "rename": Scenario("ALTER TABLE t RENAME TO v", "u: old\nv: old\n", RIVAL_STATE + "v: old\n", "u: old\nv: x y\n"),
    "drop": Scenario("DROP TABLE t", "u: old\n", RIVAL_STATE, "u: old\n"),
}
