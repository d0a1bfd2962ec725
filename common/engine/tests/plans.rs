//! Compares the output of random plans, in which any operator can feed any other, with a naive reference model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fastrand::Rng;
use hpipe_core::key::{KeySpec, parse_keys};
use hpipe_core::row::Schema;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_engine::execute_plan;
use hpipe_execution::join::{JoinSpec, JoinType};
use hpipe_execution::script::{DeclaredSchema, ScriptSpec};
use hpipe_execution::select::{Query, parse_conditions};
use hpipe_execution::shuffle::ShuffleSpec;
use hpipe_execution::sort::{RowLimit, TiePolicy};
use hpipe_planner::{Grouping, Plan, Scan, SplitStrategy, Statement, UnaryPlan};
use hpipe_storage::input::{Location, ReadOptions};
use hpipe_storage::output::WriteOptions;
use hpipe_storage::table::Mode;

/// Every plan has these columns, so that any operator can consume the output of any other.
const COLUMNS: &str = "k:string,a:bigint,b:bigint";
const MAX_ROW_COUNT: usize = 3000;

#[derive(Clone, Default)]
struct Row {
    k: Option<String>,
    a: Option<i64>,
    b: Option<i64>,
}

fn format_rows(rows: &[Row]) -> String {
    let format_field = |value: Option<String>| value.unwrap_or("\\N".into());
    let format_number = |value: Option<i64>| format_field(value.map(|number| number.to_string()));
    rows.iter()
        .map(|row| format!("{}\t{}\t{}\n", format_field(row.k.clone()), format_number(row.a), format_number(row.b)))
        .collect()
}

fn parse_key_list(list: &str) -> Vec<KeySpec> {
    parse_keys(&[list.into()]).unwrap()
}

fn build_select(list: &str) -> UnaryPlan {
    UnaryPlan::Select(Query::parse(&[], &[list.into()]).unwrap())
}

fn build_aggregate(keys: &str, list: &str) -> UnaryPlan {
    UnaryPlan::Aggregate(Grouping::parse(&[keys.into()], &[list.into()], &[]).unwrap())
}

fn group_rows<K: Ord>(rows: Vec<Row>, key: impl Fn(&Row) -> K) -> impl Iterator<Item = Vec<Row>> {
    let mut groups = BTreeMap::<K, Vec<Row>>::new();
    for row in rows {
        groups.entry(key(&row)).or_default().push(row);
    }
    groups.into_values()
}

fn generate_scan(random: &mut Rng, directory: &Path) -> (Plan, Vec<Row>) {
    let mut all_rows = Vec::new();
    let mut locations = Vec::new();
    let cardinality = 1 << random.u32(1..11);
    for _ in 0..random.usize(1..4) {
        let generate_row = |random: &mut Rng| {
            let mut generate_value = || (random.u8(..12) > 0).then_some(random.i64(0..cardinality));
            Row { k: generate_value().map(|number| format!("k{number}")), a: generate_value(), b: generate_value() }
        };
        let rows: Vec<Row> = (0..random.usize(0..6).pow(4)).map(|_| generate_row(random)).collect();
        let path = directory.join(random.u64(..).to_string());
        std::fs::write(&path, format_rows(&rows)).unwrap();
        locations.push(Location::Path(path));
        all_rows.extend(rows);
    }
    let options = ReadOptions { columns: Some(Schema::parse(COLUMNS).unwrap()), ..ReadOptions::default() };
    (Scan::new(locations, options).into(), all_rows)
}

fn generate_join(
    random: &mut Rng,
    (left_plan, left): (Plan, Vec<Row>),
    (right_plan, right): (Plan, Vec<Row>),
) -> (Plan, Vec<Row>) {
    use JoinType::{Anti, Full, Inner, Left, Right, Semi};
    let join_type = *random.choice(&[Inner, Left, Right, Full, Semi, Anti]).unwrap();
    let is_null_safe = random.u8(..4) == 0;
    let has_condition = random.bool();
    let is_match = |left: &Row, right: &Row| {
        (left.b.is_some() || is_null_safe)
            && left.b == right.b
            && (!has_condition || left.a.zip(right.a).is_some_and(|(left, right)| left <= right))
    };
    let mut rows = Vec::new();
    for row in &left {
        let matched_values: Vec<Option<i64>> =
            right.iter().filter(|right_row| is_match(row, right_row)).map(|right_row| right_row.a).collect();
        match join_type {
            Semi | Anti => {
                if matched_values.is_empty() == (join_type == Anti) {
                    rows.push(row.clone());
                }
            }
            Left | Full if matched_values.is_empty() => rows.push(Row { a: None, ..row.clone() }),
            _ => rows.extend(matched_values.into_iter().map(|a| Row { a, ..row.clone() })),
        }
    }
    let unmatched = right
        .iter()
        .filter(|right_row| matches!(join_type, Right | Full) && !left.iter().any(|row| is_match(row, right_row)));
    rows.extend(unmatched.map(|right_row| Row { k: None, ..right_row.clone() }));
    let condition_texts = if has_condition { vec!["l.a <= r.a".into()] } else { Vec::new() };
    let conditions = parse_conditions(&condition_texts, "--on").unwrap();
    let spec = JoinSpec {
        null_safe: vec![is_null_safe],
        conditions,
        ..JoinSpec::new([parse_key_list("b"), parse_key_list("b")], join_type)
    };
    let plan = Plan::Join(Box::new([left_plan, right_plan]), spec);
    (if matches!(join_type, Semi | Anti) { plan } else { plan.then(build_select("k, a_2 as a, b")) }, rows)
}

fn build_shuffle() -> UnaryPlan {
    UnaryPlan::Shuffle(Box::new(ShuffleSpec {
        reducer_count: Some(3),
        hash_keys: Vec::new(),
        scheme: None,
        sort_keys: parse_key_list("a"),
        is_range_partitioned: false,
        check_untyped_keys: true,
        limit: None,
        partition_by: Vec::new(),
        max_partitions: 1,
        max_files: 3,
        script: None,
        script_input: Default::default(),
        hidden_key_count: 0,
        mode: Mode::Create,
        adds_columns: false,
        allows_file_per_task: false,
    }))
}

fn build_identity_transform(division: SplitStrategy<Vec<KeySpec>>) -> UnaryPlan {
    let mapper = ScriptSpec {
        dialects: None,
        command: "cat".into(),
        declared_schema: Some(DeclaredSchema::SameAsInput),
        allow_partial: false,
        timeout: None,
        retries: 0,
        ..Default::default()
    };
    UnaryPlan::Transform { mapper: Some(mapper), combiner: None, split_strategy: division }
}

/// Returns a random plan with `depth` operators above its leftmost scan, and the rows that it is expected to produce.
fn generate_plan(random: &mut Rng, depth: usize, directory: &Path) -> (Plan, Vec<Row>) {
    let Some(depth) = depth.checked_sub(1) else { return generate_scan(random, directory) };
    let (input, mut rows) = generate_plan(random, depth, directory);
    let (plan, mut rows) = match random.u8(..13) {
        0 => {
            rows.retain(|row| row.a.is_some_and(|a| a % 3 != 0) || row.k.as_ref().is_some_and(|k| k.contains('1')));
            (input.then(UnaryPlan::Select(Query::parse(&["a % 3 != 0 or k like '%1%'".into()], &[]).unwrap())), rows)
        }
        1 => {
            let suffix = "x".repeat(random.usize(0..3).pow(7));
            let project_row =
                |Row { k, a, b }| Row { k: k.map(|k| k + &suffix), a: a.zip(b).map(|(a, b)| a + b), b: b.or(a) };
            (
                input.then(build_select(&format!("k || '{suffix}' as k, a + b as a, coalesce(b, a) as b"))),
                rows.into_iter().map(project_row).collect(),
            )
        }
        2 => {
            rows.sort_by_key(|row| (std::cmp::Reverse(row.a), row.k.clone()));
            (
                input.then(UnaryPlan::Sort {
                    keys: parse_key_list("a:desc,k"),
                    row_limit: None,
                    check_untyped_keys: true,
                }),
                rows,
            )
        }
        3 => {
            let sort = UnaryPlan::Sort {
                keys: parse_key_list("b"),
                row_limit: RowLimit::from_flags(true, None),
                check_untyped_keys: true,
            };
            (input.then(sort), group_rows(rows, |row| row.b).map(|group| group[0].clone()).collect())
        }
        4 => {
            let count = random.usize(0..=rows.len() + 1);
            rows.truncate(count);
            (input.then(UnaryPlan::Limit(count as u64)), rows)
        }
        5 => {
            rows.sort_by_key(|row| row.a);
            let top = UnaryPlan::TopPerGroup {
                group_keys: parse_key_list("k"),
                keys: parse_key_list("a"),
                row_limit: RowLimit { count: 2, ties: TiePolicy::CountRows },
                rank: None,
            };
            (
                input.then(top),
                group_rows(rows, |row| row.k.clone()).flat_map(|group| group.into_iter().take(2)).collect(),
            )
        }
        6 => {
            let aggregate_group = |group: Vec<Row>| Row {
                a: group.iter().filter_map(|row| row.a).reduce(|sum, a| sum + a),
                b: Some(group.iter().filter_map(|row| row.b).collect::<BTreeSet<_>>().len() as i64),
                ..group[0].clone()
            };
            let step = build_aggregate("k", "sum(a) as a, count(distinct b) as b");
            (input.then(step), group_rows(rows, |row| row.k.clone()).map(aggregate_group).collect())
        }
        7 => {
            let take_first_and_last = |group: Vec<Row>| Row { a: group[group.len() - 1].a, ..group[0].clone() };
            let step = build_aggregate("b", "first(k) as k, last(a) as a");
            (
                input.then(step).then(build_select("k, a, b")),
                group_rows(rows, |row| row.b).map(take_first_and_last).collect(),
            )
        }
        8 => {
            let mut round_robin_rows: Vec<(usize, Row)> =
                rows.into_iter().enumerate().map(|(index, row)| (index % 3, row)).collect();
            round_robin_rows.sort_by_key(|(reducer, row)| (*reducer, row.a));
            (input.then(build_shuffle()), round_robin_rows.into_iter().map(|(_, row)| row).collect())
        }
        9 => (input.then(build_identity_transform(SplitStrategy::Single)), rows),
        10 => (
            input.then(build_identity_transform(SplitStrategy::BySize {
                size: format_rows(&rows).len() / 3 + 1,
                keys: parse_key_list("k"),
            })),
            rows,
        ),
        _ => {
            let right = generate_plan(random, depth / 2, directory);
            generate_join(random, (input, rows), right)
        }
    };
    let limit = (rows.len() > MAX_ROW_COUNT).then_some(MAX_ROW_COUNT as u64);
    rows.truncate(MAX_ROW_COUNT);
    (plan.with_limit(limit), rows)
}

#[test]
fn random_plans_match_the_model_for_every_thread_count_and_memory_budget() {
    for seed in 0..120 {
        for (thread_count, memory_bytes) in [(1, 1 << 30), (8, 1 << 30), (1, 24 << 10), (8, 24 << 10)] {
            let directory = tempfile::tempdir().unwrap();
            let (plan, expected) = generate_plan(&mut Rng::with_seed(seed), 1 + seed as usize % 5, directory.path());
            let resources = Resources::new(Some(thread_count), Some(memory_bytes), Some(directory.path().into()));
            let bound = Statement::new(plan, WriteOptions::default()).open(None).unwrap().bind().unwrap();
            let explanation = bound.explain().to_string();
            let mut actual = Vec::new();
            let result = execute_plan(bound.plan, &resources).unwrap().rows.for_each_in_order(&resources, |block| {
                actual.extend_from_slice(&block.rows.data);
                Ok(())
            });
            result.unwrap();
            assert!(
                actual == format_rows(&expected).as_bytes(),
                "seed {seed}, {thread_count} threads, {memory_bytes} bytes:\n{explanation}"
            );
        }
    }
    assert!(STATS.spills.get() > 500, "{}", STATS.spills.get());
}
