//! An aggregation of buffered rows gives the bytes of one that uses hash tables.

use std::fmt::Write;

use fastrand::Rng;

use crate::sandbox::Sandbox;

const COLUMNS: &str = "id:int,wide:bigint,day:date,name:string,amount:double,n:int";
const AGGREGATES: &str =
    "count(*), sum(amount), avg(n), max(name), first(n), last(amount), collect_list(n), min_by(n, name)";
const PATH: &str = "| used partitions of buffered rows";

fn generate_rows(random: &mut Rng, row_count: usize) -> String {
    let mut rows = String::new();
    for _ in 0..row_count {
        let fields = [
            random.i32(-2000..2000).to_string(),
            random.choice([i64::MIN, -1, 0, i64::MAX, random.clone().i64(..)]).unwrap().to_string(),
            format!("{}-02-{:02}", random.u32(1965..1975), random.u32(1..29)),
            format!("n{}", random.u32(..40)),
            (f64::from(random.i32(-99..99)) / 8.0).to_string(),
            random.u8(..).to_string(),
        ];
        writeln!(rows, "{}", fields.map(|field| if random.u8(..20) == 0 { r"\N".into() } else { field }).join("\t"))
            .unwrap();
    }
    rows
}

fn assert_same_as_hash_table(sandbox: &Sandbox, command: &str, is_partitioned: bool) {
    let expected = sandbox.run_checked(&format!("HPIPE_TUNING=partitioned_aggregation=0 {command}"));
    assert_eq!(
        sandbox.run_checked(&format!("{command} --explain-analyze")).contains(PATH),
        is_partitioned,
        "{command}"
    );
    for (tuning, options) in
        [("", "-j 1"), ("block_rows=40", "-j 8 -S 24M"), ("block_rows=40,direct_index=0", "-j 3"), ("", "-j 2 -S 300K")]
    {
        let actual = sandbox.run_checked(&format!("HPIPE_TUNING={tuning} {command} {options}"));
        assert!(actual == expected, "{command} with {tuning} {options}");
    }
}

#[test]
fn every_kind_of_key_gives_the_rows_of_a_hash_table() {
    let sandbox = Sandbox::new();
    sandbox.write_file("in", generate_rows(&mut Rng::with_seed(1), 6000));
    // With NULL, `wide` needs 65 bits.
    for (keys, is_partitioned) in [
        ("id", true),
        ("id:desc", true),
        ("day:desc,id", true),
        ("name:desc,id,amount", true),
        ("'coalesce(wide, 1)'", true),
        ("wide", false),
        ("'n % 2'", false),
    ] {
        let command = format!("hagg in --columns {COLUMNS} -k {keys} -a '{AGGREGATES}'");
        assert_same_as_hash_table(&sandbox, &command, is_partitioned);
    }
}

#[test]
fn rows_that_exceed_the_memory_limit_move_to_a_hash_table() {
    let sandbox = Sandbox::new();
    let command = "seq 200000 | hagg --columns n:int -k 'n % 70000' -a 'first(n), sum(n)'";
    for (memory, is_partitioned) in [("1G", true), ("4M", false)] {
        assert_eq!(
            sandbox.run_checked(&format!("{command} -S {memory} --explain-analyze")).contains(PATH),
            is_partitioned
        );
        let rows = sandbox.run_checked(&format!("{command} -S {memory}"));
        assert_eq!((rows.lines().count(), rows.lines().nth(1)), (70_000, Some("1\t1\t210003")));
    }
}

#[test]
fn distinct_aggregates_of_one_integer_are_partitioned() {
    let sandbox = Sandbox::new();
    sandbox.write_file("in", generate_rows(&mut Rng::with_seed(2), 6000));
    for (keys, aggregates, is_partitioned) in [
        ("-k name", "count(distinct id), sum(distinct id), first(amount), count(*)", true),
        ("-k day:desc", "sum(n), avg(distinct id)", true),
        ("", "count(distinct id)", true),
        ("", "count(distinct n % 3), max(id)", false),
        ("-k day", "count(distinct id), count(distinct n)", false),
    ] {
        let command = format!("hagg in --columns {COLUMNS} {keys} -a '{aggregates}'");
        assert_same_as_hash_table(&sandbox, &command, is_partitioned);
    }
}
