//! The configurations of the SQL tests really reach each adaptive path, as `EXPLAIN ANALYZE` reports.

use crate::sandbox::Sandbox;
use crate::sql::{AGGREGATED_WINDOWS, SMALL_THRESHOLDS, UNOPTIMIZED};

const TABLES: &str = "CREATE TABLE sales STORED AS PARQUET AS
    SELECT c1 id, c1 % 10 item, if(c1 % 2 = 0, 'web', 'shop') channel, named_struct('n', c1) detail FROM numbers;
    CREATE TABLE items STORED AS PARQUET AS SELECT c1 item, concat('item ', c1) name FROM numbers WHERE c1 < 9";
const QUERY: &str = "EXPLAIN ANALYZE SELECT name, id, sum(detail.n) FROM sales JOIN items ON sales.item = items.item
    WHERE channel = 'web' AND items.item > 1 GROUP BY name, id";

fn analyze_query(options: &str, tuning: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.run_checked(&format!("seq 99 > numbers; hql --columns c1:int --table numbers=numbers -e \"{TABLES}\""));
    sandbox.run_checked(&format!("HPIPE_TUNING={tuning} hql {options} -e \"{QUERY}\""))
}

fn list_paths(plan: &str) -> Vec<&str> {
    let mut paths = Vec::from_iter(plan.lines().filter_map(|line| line.trim().strip_prefix("| used ")));
    paths.sort_unstable();
    paths.dedup();
    paths
}

#[test]
fn a_hash_aggregation_over_a_join_uses_dictionaries_and_runtime_filters() {
    let plan = analyze_query("-j 1", "partitioned_aggregation=0");
    let expected = [
        "a direct group index",
        "a direct index",
        "a runtime filter",
        "a struct field by itself",
        "conditions on a dictionary",
        "interned keys",
    ];
    assert_eq!(list_paths(&plan), expected);
    let get_row_count = |title: &str| {
        let line = plan.lines().find(|line| line.trim().starts_with(title)).unwrap();
        line.split_once("[rows=").unwrap().1.split(' ').next().unwrap().to_owned()
    };
    assert_eq!(["Aggregate", "Scan warehouse/sales", "Scan warehouse/items"].map(get_row_count), ["40", "40", "7"]);
}

#[test]
fn small_thresholds_start_threads() {
    let plan = analyze_query("-j 8", SMALL_THRESHOLDS);
    for path in ["a partitioned hash table", "several threads"] {
        assert!(list_paths(&plan).contains(&path), "{plan}");
    }
}

#[test]
fn distinct_keys_bypass_the_hash_table() {
    let plan = Sandbox::new().run_checked("seq 100000 > in; hagg in -k 1 -j 1 -S 1M --explain-analyze");
    assert!(list_paths(&plan).contains(&"a bypass of the hash table"), "{plan}");
}

#[test]
fn a_small_budget_spills_the_build_side() {
    let plan = analyze_query("-j 8 -S 200", "");
    let join_line = plan.lines().find(|line| line.contains("Inner join")).unwrap();
    assert!(list_paths(&plan).contains(&"a spill file") && !join_line.contains("spilled=0KB"), "{plan}");
}

#[test]
fn the_unoptimized_configuration_disables_the_optional_paths() {
    assert_eq!(list_paths(&analyze_query("-j 1", UNOPTIMIZED)), ["a direct index", "a struct field by itself"]);
}

#[test]
fn unordered_windows_of_many_rows_are_aggregated() {
    let sandbox = Sandbox::new();
    sandbox.run_checked("seq 9 > in");
    let query = "EXPLAIN SELECT sum(c1) OVER (PARTITION BY c1 % 2) FROM t";
    let explain = |tuning: &str| {
        sandbox.run_checked(&format!("HPIPE_TUNING={tuning} hql --columns c1:int --table t=in -e '{query}'"))
    };
    let [sorted, aggregated] = ["", AGGREGATED_WINDOWS].map(explain);
    assert!(sorted.contains("Window") && !sorted.contains("Aggregate"), "{sorted}");
    assert!(aggregated.contains("Aggregate") && !aggregated.contains("Window"), "{aggregated}");
}

#[test]
fn a_top_n_of_parquet_filters_its_columns() {
    let plan = Sandbox::new()
        .run_checked("seq 99 | hmap --columns n:int -o in.parquet; htop -n 3 -k n:desc in.parquet --explain-analyze");
    assert!(list_paths(&plan).contains(&"a top-N filter on columns"), "{plan}");
}

#[test]
fn a_window_sorts_binary_records_and_a_sort_by_group_keys_is_skipped() {
    let sandbox = Sandbox::new();
    sandbox.run_checked("seq 99 | hmap --columns n:int --select 'n, n % 7 as k' -o in.parquet");
    for (query, expected_path) in [
        ("SELECT sum(n) OVER (PARTITION BY k ORDER BY n) FROM t", "binary records"),
        ("SELECT k, sum(n) FROM t GROUP BY k ORDER BY k", "its input's order"),
    ] {
        let plan = sandbox.run_checked(&format!("hql --table t=in.parquet -e 'EXPLAIN ANALYZE {query}'"));
        assert!(list_paths(&plan).contains(&expected_path), "{plan}");
    }
}

#[test]
fn a_semi_join_groups_a_build_side_whose_keys_come_from_a_small_table() {
    let sandbox = Sandbox::new();
    sandbox.run_checked(&format!("seq 99 > numbers; hql --columns c1:int --table numbers=numbers -e \"{TABLES}\""));
    let query = "SELECT count(*) FROM sales
        WHERE concat('item ', id) IN (SELECT name FROM sales s JOIN items ON s.item = items.item)";
    let output = sandbox.run_checked(&format!("hql -e \"{query}; EXPLAIN {query}\""));
    assert!(output.starts_with("8\n") && output.contains("Aggregate by name"), "{output}");
}

#[test]
fn interned_keys_that_repeat_late_do_not_bypass_the_hash_table() {
    let sandbox = Sandbox::new();
    sandbox.run_checked("seq 0 199999 | hmap --columns n:int --select 'n % 50000 as k' -o facts.parquet");
    sandbox.run_checked("seq 0 49999 | hmap --columns k:int --select \"k, concat('n', k) as name\" -o names.parquet");
    let plan = sandbox.run_checked(
        "hql -j 1 --table f=facts.parquet --table d=names.parquet \
         -e 'EXPLAIN ANALYZE SELECT name, count(*) FROM f JOIN d ON f.k = d.k GROUP BY name'",
    );
    let paths = list_paths(&plan);
    assert!(paths.contains(&"interned keys") && !paths.contains(&"a bypass of the hash table"), "{plan}");
}

#[test]
fn aggregated_windows_scan_a_columnar_file_again() {
    let sandbox = Sandbox::new();
    sandbox.run_checked("seq 4 | hmap --columns n:int -o in.parquet");
    let query = "SELECT n, sum(n) OVER (PARTITION BY n % 2) FROM t ORDER BY n";
    let output = sandbox.run_checked(&format!(
        "HPIPE_TUNING={AGGREGATED_WINDOWS} hql --table t=in.parquet -e '{query}; EXPLAIN ANALYZE {query}'"
    ));
    assert!(output.starts_with("1\t4\n2\t6\n3\t4\n4\t6\n"), "{output}");
    assert!(list_paths(&output).contains(&"a repeated scan"), "{output}");
}

#[test]
fn min_and_max_come_from_statistics_unless_rows_are_filtered_or_converted() {
    let sandbox = Sandbox::new();
    let select_list = "n, if(n = 2, date '2024-01-02', null) as day, cast(null as int) as missing";
    for file in ["in.parquet", "in.orc"] {
        sandbox.run_checked(&format!("seq 2 10 | hmap --columns n:int --select \"{select_list}\" -o {file}"));
        for (options, expected, uses_statistics) in [
            ("-a 'min(n), max(n), max(day)'", "2\t10\t2024-01-02\n", true),
            ("-a 'min(missing), max(missing)'", "\\N\t\\N\n", false),
            ("-a 'max(n), count(*)'", "10\t9\n", false),
            ("-a 'max(n)' --where 'n < 7'", "6\n", false),
            ("-a 'max(n)' --columns n:string", "9\n", false),
        ] {
            let command = format!("hagg {file} --no-header-out {options}");
            assert_eq!(sandbox.run_checked(&command), expected, "{command}");
            let plan = sandbox.run_checked(&format!("{command} --explain-analyze"));
            assert_eq!(plan.contains("from statistics"), uses_statistics, "{command}");
        }
    }
}
