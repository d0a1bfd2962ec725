//! Compares each tool with a reference model on seeded random tables, with a random thread count and memory budget.
//!
//! `HPIPE_SEEDS=5000 cargo test properties` runs 5,000 seeds instead of the default 40.

use fastrand::Rng;

use crate::model::{self, NULL, Row, compare_rows, format_keys, format_rows, group_rows, parse_number, sort_rows};
use crate::sandbox::Sandbox;

pub struct Trial {
    seed: u64,
    pub random: Rng,
    sandbox: Sandbox,
    pub rows: Vec<Row>,
}

pub fn generate_trials() -> impl Iterator<Item = Trial> {
    let seed_count = std::env::var("HPIPE_SEEDS").map_or(40, |count| count.parse().unwrap());
    (0..seed_count).map(|seed| {
        let mut random = Rng::with_seed(seed);
        let sandbox = Sandbox::new();
        let rows = model::generate_table(&mut random);
        sandbox.write_file("in", format_rows(&rows));
        Trial { seed, random, sandbox, rows }
    })
}

impl Trial {
    /// Runs `command` with `@` replaced by random `-j` and `-S` options. In half of the runs, `< in` becomes a pipe.
    fn run(&mut self, command: &str) -> String {
        let memory = ["700", "6K", "50K", "400K", "1G"][self.random.usize(0..5)];
        let command = command.replace('@', &format!("-j {} -S {memory}", [1, 2, 8][self.random.usize(0..3)]));
        let command = if self.random.bool() { command.replace("< in", "< <(cat in)") } else { command };
        println!("seed {}: {command}", self.seed);
        self.sandbox.run_checked(&command)
    }

    pub fn assert_output(&mut self, command: &str, expected: &str) {
        let actual = self.run(command);
        let matching_line_count = actual.lines().zip(expected.lines()).take_while(|(a, b)| a == b).count();
        assert!(
            actual == expected,
            "line {}: actual {:?}, expected {:?}",
            matching_line_count + 1,
            actual.lines().nth(matching_line_count),
            expected.lines().nth(matching_line_count)
        );
    }

    fn generate_limit(&mut self) -> usize {
        self.random.usize(0..12).pow(self.random.u32(1..4))
    }
}

#[test]
fn hsort_matches_the_model() {
    for mut trial in generate_trials() {
        let keys = model::generate_keys(&mut trial.random);
        let limit = trial.generate_limit();
        let rows = sort_rows(&trial.rows, &keys);
        let key_list = format_keys(&keys);
        let unique_rows = || group_rows(&rows, &keys).map(|group| &group[0]);
        trial.assert_output(&format!("hsort @ -k {key_list} < in"), &format_rows(&rows));
        trial.assert_output(&format!("hsort @ -k {key_list} -u < in"), &format_rows(unique_rows()));
        trial.assert_output(
            &format!("hsort @ -k {key_list} --limit {limit} < in"),
            &format_rows(rows.iter().take(limit)),
        );
        trial.assert_output(
            &format!("hsort @ -k {key_list} -u --limit {limit} < in"),
            &format_rows(unique_rows().take(limit)),
        );
        let mut lines = trial.rows.clone();
        lines.sort_by_key(|row| row.join("\t"));
        trial.assert_output("hsort @ < in", &format_rows(&lines));
    }
}

/// The sorter stores single-column integers and short strings as 64-bit words. It falls back to text rows at the first
/// row with a non-canonical representation or a second field.
#[test]
fn hsort_of_one_short_column_matches_the_model() {
    let edge_case_ints = ["007", "-0", "+7", " 7", "7.0", "", "7\tmore", "9223372036854775807", "-9223372036854775808"];
    let edge_case_texts = ["123456789", "7\0", "7\0\u{1}", "é", "", "7\tmore", NULL];
    for mut trial in generate_trials() {
        let random = &mut trial.random;
        let row_count = random.usize(0..12).pow(4);
        let shift = random.u32(0..64);
        let is_int = random.bool();
        let generate_value = |random: &mut Rng| match random.i64(..) >> shift {
            _ if is_int && random.u8(..30) == 0 => NULL.into(),
            value if is_int => value.to_string(),
            value => (value % 10_000_000).to_string(),
        };
        let mut lines: Vec<String> = (0..row_count).map(|_| generate_value(random)).collect();
        for _ in 0..random.usize(0..3) {
            let edge_case = random.choice(if is_int { &edge_case_ints[..] } else { &edge_case_texts }).unwrap();
            lines.insert(random.usize(lines.len().min(1)..=lines.len()), (*edge_case).into());
        }
        lines.insert(0, "7".into());
        let is_descending = random.bool();
        let nulls_first = random.bool();
        let join_lines = |lines: &[String]| lines.iter().map(|line| format!("{line}\n")).collect::<String>();
        trial.sandbox.write_file("in", join_lines(&lines));
        let parse_key = |line: &String| {
            let field = line.split('\t').next().filter(|&field| field != NULL)?;
            if is_int {
                Some((field.trim().trim_end_matches(".0").parse::<i64>().ok()?, None))
            } else {
                Some((0, Some(field.to_string())))
            }
        };
        lines.sort_by(|a, b| match (parse_key(a), parse_key(b)) {
            (Some(a), Some(b)) if is_descending => b.cmp(&a),
            (Some(a), Some(b)) => a.cmp(&b),
            (a, b) if nulls_first => a.is_some().cmp(&b.is_some()),
            (a, b) => b.is_some().cmp(&a.is_some()),
        });
        let ty = if is_int { "bigint" } else { "string" };
        let direction = if is_descending { "desc" } else { "asc" };
        let null_order = if nulls_first { "first" } else { "last" };
        trial.assert_output(&format!("hsort @ -k 1:{ty}:{direction}:nulls-{null_order} < in"), &join_lines(&lines));
        lines.sort();
        trial.assert_output("hsort @ < in", &join_lines(&lines));
    }
}

#[test]
fn hmerge_matches_the_model() {
    for mut trial in generate_trials() {
        let keys = model::generate_keys(&mut trial.random);
        let file_count = trial.random.usize(1..7).pow(2);
        for (file_index, rows) in
            trial.rows.chunks(trial.rows.len().div_ceil(file_count).max(1)).chain([&[][..]]).enumerate()
        {
            trial.sandbox.write_file(&format!("part{file_index:03}"), format_rows(&sort_rows(rows, &keys)));
        }
        let rows = sort_rows(&trial.rows, &keys);
        trial.assert_output(&format!("hmerge @ -k {} part*", format_keys(&keys)), &format_rows(&rows));
        trial.assert_output(
            &format!("hmerge @ -u -k {} part*", format_keys(&keys)),
            &format_rows(group_rows(&rows, &keys).map(|group| &group[0])),
        );
    }
}

#[test]
fn htop_matches_the_model() {
    for mut trial in generate_trials() {
        let keys = model::generate_keys(&mut trial.random);
        let limit = trial.generate_limit();
        let with_ties = trial.random.bool();
        let group_keys = if trial.random.bool() { model::generate_keys(&mut trial.random) } else { Vec::new() };
        let rank_index = trial.random.usize(0..3);
        let mut expected = String::new();
        for group in group_rows(&sort_rows(&sort_rows(&trial.rows, &keys), &group_keys), &group_keys) {
            let mut preceding_row_count = 0;
            for (tie_index, rows) in group_rows(group, &keys).enumerate() {
                for (row_index, row) in (preceding_row_count..)
                    .zip(rows)
                    .filter(|&(row_index, _)| if with_ties { preceding_row_count < limit } else { row_index < limit })
                {
                    expected += &format!(
                        "{}\t{}\n",
                        row.join("\t"),
                        [row_index, preceding_row_count, tie_index][rank_index] + 1
                    );
                }
                preceding_row_count += rows.len();
            }
        }
        let per_option =
            if group_keys.is_empty() { String::new() } else { format!("--per {}", format_keys(&group_keys)) };
        let ties_option = if with_ties { "--with-ties" } else { "" };
        let rank = ["row-number", "rank", "dense-rank"][rank_index];
        trial.assert_output(
            &format!("htop @ -n {limit} -k {} {per_option} {ties_option} --rank {rank} < in", format_keys(&keys)),
            &expected,
        );
    }
}

#[test]
fn hshuffle_matches_the_model() {
    for mut trial in generate_trials() {
        let keys = model::generate_keys(&mut trial.random);
        let reducer_count = trial.random.usize(1..13);
        let limit = trial.generate_limit();
        let rows = trial.rows.clone();
        // Under `--hash hive-v1`, an int hashes to itself.
        let hash_row = |_, row: &Row| (parse_number(&row[1]).unwrap_or(0.0) as i32 & i32::MAX) as usize;
        for (routing, route_row) in
            [("-k 2:int --hash hive-v1", &hash_row as &dyn Fn(usize, &Row) -> usize), ("", &|index, _| index)]
        {
            let select_reducer_rows = |reducer| {
                rows.iter()
                    .enumerate()
                    .filter(|&(index, row)| route_row(index, row) % reducer_count == reducer)
                    .map(|(_, row)| row.clone())
                    .collect()
            };
            let files: Vec<Vec<Row>> = (0..reducer_count).map(select_reducer_rows).collect();
            let concat_files =
                |format_file: &dyn Fn(&[Row]) -> String| files.iter().map(|rows| format_file(rows)).collect::<String>();
            let shuffle = format!("rm -rf t; hshuffle @ -n {reducer_count} {routing} < in");
            let sort_by = format!("--sort-by {}", format_keys(&keys));
            let listing = "-o t; for file in t/0*; do cat $file; echo; done";
            trial.assert_output(&format!("{shuffle} {listing}"), &concat_files(&|rows| format_rows(rows) + "\n"));
            trial.assert_output(
                &format!("{shuffle} {sort_by} {listing}"),
                &concat_files(&|rows| format_rows(&sort_rows(rows, &keys)) + "\n"),
            );
            trial.assert_output(
                &format!("{shuffle} {sort_by} --limit {limit}"),
                &concat_files(&|rows| format_rows(sort_rows(rows, &keys).iter().take(limit))),
            );
            trial.assert_output(
                &format!("{shuffle} --limit {limit} --using tac"),
                &concat_files(&|rows| format_rows(rows.iter().take(limit).rev())),
            );
        }
        let order_by =
            format!("rm -rf t; hshuffle @ -n {reducer_count} --order-by {} -o t < in; cat t/0*", format_keys(&keys));
        trial.assert_output(&order_by, &format_rows(&sort_rows(&rows, &keys)));
        let distinct_count = group_rows(&sort_rows(&rows, &keys), &keys).count();
        trial.assert_output(
            &format!("for file in t/0*; do hsort -u -k {} $file; done | wc -l", format_keys(&keys)),
            &format!("{distinct_count}\n"),
        );
    }
}

#[test]
fn partitioned_tables_round_trip() {
    for mut trial in generate_trials().filter(|trial| trial.rows.len() < 700) {
        let options = ["", "-n 3 -k 1 --sort-by 5:int:desc", "--compress zstd", "--to csv -n 2 --order-by 3:double"]
            [trial.random.usize(0..4)];
        let mut rows = trial.rows.clone();
        rows.sort_by_key(|row| row[4].parse::<usize>().unwrap());
        let write = format!(
            "hshuffle @ --columns a,b,c,d,e --partition-by p=1,d {options} -o t < in && htable @ --verify t > /dev/null"
        );
        trial.assert_output(&format!("{write} && hmap @ t --select a,b,c,d,e | hsort -k 5:int"), &format_rows(&rows));
    }
}

#[test]
fn hmap_filters_and_splits_match_the_model() {
    for mut trial in generate_trials() {
        let threshold = trial.random.i32(-50..50);
        let split_size = trial.sandbox.resolve_path("in").metadata().unwrap().len() as usize / 5 + 1;
        let rows = trial.rows.clone();
        let matches_filter = |row: &&Row| {
            parse_number(&row[1]).is_some_and(|int| int > threshold.into())
                || (row[0] != NULL && row[0].ends_with('é') && row[2] == NULL)
        };
        let command =
            format!("hmap @ --where \"c2 > {threshold} or (c1 like '%é' and c3 is null)\" --select c5,c1 < in");
        trial.assert_output(
            &command,
            &rows.iter().filter(matches_filter).map(|row| format!("{}\t{}\n", row[4], row[0])).collect::<String>(),
        );
        let mut expected = String::new();
        let mut split_start = 0;
        let mut offset = 0;
        for (index, row) in rows.iter().enumerate() {
            if offset / split_size > split_start / split_size && row[1] != rows[index - 1][1] {
                expected += "end\n";
                split_start = offset;
            }
            let line = format_rows([row]);
            expected += &line;
            offset += line.len();
        }
        expected += if rows.is_empty() { "" } else { "end\n" };
        trial.assert_output(
            &format!("hmap @ --split-by 2 --split-size {split_size} --using 'cat; echo end' < in"),
            &expected,
        );
    }
}

#[test]
fn hagg_matches_the_model() {
    for mut trial in generate_trials() {
        let mut keys = model::generate_keys(&mut trial.random);
        keys.retain(|key| key.column < 2);
        let rows = sort_rows(&trial.rows, &keys);
        let mut expected = String::new();
        let row_groups: Vec<&[Row]> = if keys.is_empty() { vec![&rows] } else { group_rows(&rows, &keys).collect() };
        for group in row_groups {
            let non_null_fields =
                |column: usize| group.iter().map(move |row| &*row[column]).filter(|field| *field != NULL);
            let format_nullable = |value: Option<String>| value.unwrap_or(NULL.into());
            let mut fields: Vec<String> = keys.iter().map(|key| group[0][key.column].clone()).collect();
            fields.extend([
                group.len().to_string(),
                non_null_fields(2).count().to_string(),
                non_null_fields(0).collect::<std::collections::BTreeSet<_>>().len().to_string(),
                format_nullable(
                    non_null_fields(3).filter_map(parse_number).reduce(|a, b| a + b).map(|sum| format!("{sum:.2}")),
                ),
                format_nullable(
                    non_null_fields(1).filter_map(parse_number).reduce(f64::min).map(|minimum| minimum.to_string()),
                ),
                format_nullable(non_null_fields(0).max().map(String::from)),
                format_nullable(group.first().map(|row| row[2].clone())),
                format_nullable(group.last().map(|row| row[4].clone())),
            ]);
            expected += &(fields.join("\t") + "\n");
        }
        let key_option = if keys.is_empty() { String::new() } else { format!("-k {}", format_keys(&keys)) };
        let aggregates =
            "count(*), count(c3), count(distinct c1), sum(c4), min(c2), max(cast(c1 as string)), first(c3), last(c5)";
        trial.assert_output(&format!("hagg @ {key_option} -a '{aggregates}' < in"), &expected);
        let double_arguments = format!("{key_option} -a 'sum(cast(c3 as double) / 7), avg(cast(c3 as double))'");
        let single_thread_output = trial.run(&format!("hagg -j 1 {double_arguments} < in"));
        trial.assert_output(&format!("tac in | hagg @ {double_arguments}"), &single_thread_output);
    }
}

#[test]
fn hjoin_matches_the_model() {
    for mut trial in generate_trials() {
        let keys = model::generate_keys(&mut trial.random);
        let mut right = model::generate_table(&mut trial.random);
        right.extend(trial.rows.iter().step_by(7).cloned());
        right.truncate(60_000 / trial.rows.len().max(1));
        trial.sandbox.write_file("right", format_rows(&right));
        let is_key = |column: &usize| keys.iter().any(|key| key.column == *column);
        let is_match =
            |a: &Row, b: &Row| compare_rows(a, b, &keys).is_eq() && keys.iter().all(|key| a[key.column] != NULL);
        let format_joined_row = |a: &Row, b: &Row| {
            (0..5).filter(|column| !is_key(column)).fold(a.join("\t"), |line, column| line + "\t" + &b[column]) + "\n"
        };
        let null_row: Row = std::array::from_fn(|_| NULL.into());
        let join_type = ["inner", "left", "right", "full", "semi", "anti"][trial.random.usize(0..6)];
        let mut expected = String::new();
        for left in &trial.rows {
            let matching_rows: Vec<&Row> = right.iter().filter(|row| is_match(left, row)).collect();
            match (join_type, matching_rows.is_empty()) {
                ("semi", false) | ("anti", true) => expected += &format_rows([left]),
                ("semi" | "anti", _) => {}
                ("left" | "full", true) => expected += &format_joined_row(left, &null_row),
                _ => expected.extend(matching_rows.iter().map(|row| format_joined_row(left, row))),
            }
        }
        for row in right
            .iter()
            .filter(|row| matches!(join_type, "right" | "full") && !trial.rows.iter().any(|left| is_match(left, row)))
        {
            expected += &format_joined_row(
                &std::array::from_fn(|column| if is_key(&column) { row[column].clone() } else { NULL.into() }),
                row,
            );
        }
        let columns = "--columns a,b,c,d,e --right-columns a,b,c,d,e";
        trial.assert_output(
            &format!("hjoin @ {columns} -k {} --type {join_type} - right < in", format_keys(&keys)),
            &expected,
        );
    }
}

#[test]
fn csv_and_escaped_values_round_trip() {
    for mut trial in generate_trials() {
        let random = &mut trial.random;
        let fragments: [&[u8]; 10] = [b"a", b"b", b",", b"\"", b"\n", b"\r\n", b"\t", b"\\", b"\xff", b"N"];
        let values: Vec<Vec<u8>> = (0..random.usize(1..300))
            .map(|_| (0..random.usize(0..6)).flat_map(|_| fragments[random.usize(0..10)].to_vec()).collect())
            .collect();
        let format_csv = |values: &[Vec<u8>], line_terminator: &[u8]| {
            let format_row = |value: &Vec<u8>| {
                [
                    b"1,\"",
                    &*value.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]),
                    b",\"",
                    line_terminator,
                ]
                .concat()
            };
            values.iter().flat_map(format_row).collect::<Vec<u8>>()
        };
        let mut sorted_values = values.clone();
        sorted_values.sort_by_key(|value| [value, &b","[..]].concat());
        trial.sandbox.write_file("in", format_csv(&values, if trial.seed % 2 == 0 { b"\n" } else { b"\r\n" }));
        trial.sandbox.write_file("sorted", format_csv(&sorted_values, b"\n"));
        trial.assert_output("hsort @ -d , -k 2 < in | cmp - sorted", "");
        trial.assert_output("hmap @ -d , --to tsv --escaped < in | hsort @ --escaped -k 2 --to csv | cmp - sorted", "");
        trial.assert_output("hshuffle @ -d , -n 3 --sort-by 2 -o t < in; hmerge @ t --to csv | cmp - sorted", "");
    }
}
