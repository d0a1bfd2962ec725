//! Compares hpipe with the results recorded from Hive, Spark and Hadoop in `tests/vectors`.
//!
//! Where hpipe differs intentionally, the test names the case and asserts hpipe's result instead.
//! `docs/hive.md` gives the reasons.

use std::collections::BTreeMap;

use hpipe_core::key::Key;
use hpipe_core::key::hash::{HashScheme, RowHasher};
use hpipe_core::row::{Block, Format, Projection};
use hpipe_execution::shuffle::estimate_reducer_count;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, get_project_path};

pub fn load_vectors<const N: usize>(name: &str) -> Vec<[String; N]> {
    let text = std::fs::read_to_string(get_project_path(&format!("tests/vectors/{name}.tsv"))).unwrap();
    let split_fields = |line: &str| line.split('\t').take(N).map(String::from).collect::<Vec<_>>().try_into().unwrap();
    let records: Vec<_> = text.lines().skip(1).map(split_fields).collect();
    assert!(!records.is_empty());
    records
}

pub fn decode_hex(digits: &str) -> Vec<u8> {
    (0..digits.len()).step_by(2).map(|offset| u8::from_str_radix(&digits[offset..offset + 2], 16).unwrap()).collect()
}

pub fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Encodes `value` as a field of the `--escaped` dialect.
fn escape_value(value: &[u8]) -> Vec<u8> {
    let escape_byte = |&byte: &u8| match byte {
        b'\\' | b'\t' => vec![b'\\', byte],
        b'\n' => b"\\n".to_vec(),
        b'\r' => b"\\r".to_vec(),
        _ => vec![byte],
    };
    value.iter().flat_map(escape_byte).collect()
}

/// Parses tab-separated `output` into a JSON array of rows, with each field hex-encoded or null. Decodes backslash
/// escapes if `is_escaped` is true.
pub fn parse_rows_to_hex(output: &[u8], is_escaped: bool) -> Value {
    let parse_field = |field: &[u8]| {
        let mut bytes = field.iter().copied();
        let mut value = Vec::new();
        while let Some(byte) = bytes.next() {
            let escape_code = if byte == b'\\' && is_escaped { bytes.next() } else { None };
            value.push(match escape_code {
                Some(b't') => b'\t',
                Some(b'n') => b'\n',
                Some(b'r') => b'\r',
                other => other.unwrap_or(byte),
            });
        }
        if field == b"\\N" { Value::Null } else { encode_hex(&value).into() }
    };
    output
        .split_inclusive(|&byte| byte == b'\n')
        .map(|line| line[..line.len() - 1].split(|&byte| byte == b'\t').map(parse_field).collect::<Value>())
        .collect()
}

#[test]
fn hashes_and_buckets_match_hive_spark_and_hadoop() {
    let mut batches: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for [scheme, types, row, hash, buckets @ ..] in load_vectors::<8>("hash") {
        let row = decode_hex(&row);
        let hash = hash.parse::<i32>().unwrap();
        let (scheme, types) = match &*scheme {
            "hive1" => ("hive-v1", types),
            "hive2" => ("hive", types),
            "spark" => ("spark", types),
            "hadoop-text" => ("hadoop", vec!["string"; row.split(|&byte| byte == b'\t').count()].join(":")),
            // hpipe has no hash scheme for Hadoop's KeyFieldBasedPartitioner.
            _ => continue,
        };
        let mut projection = Projection::new(&Format::default());
        let keys: Vec<Key> =
            types.split(':').enumerate().map(|(column, ty)| Key::ascending(column, ty.parse().ok())).collect();
        let hasher =
            RowHasher::new(<HashScheme as clap::ValueEnum>::from_str(scheme, false).unwrap(), &keys, &mut projection);
        let mut block = Block::default();
        let mut actual = None;
        block.rows.push(&[&row[..], b"\n"].concat());
        projection.for_each_row(&mut block, &mut Vec::new(), |row| {
            actual = Some(hasher.hash(row)?);
            Ok(())
        });
        assert_eq!(actual, Some(hash), "{scheme} {types} {}", row.escape_ascii());
        batches.entry((scheme, types)).or_default().push((row, buckets));
    }
    let sandbox = Sandbox::new();
    for ((scheme, types), batch) in batches {
        sandbox.write_file(
            "in",
            batch
                .iter()
                .enumerate()
                .flat_map(|(index, (row, _))| [format!("{index}\t").as_bytes(), row, b"\n"].concat())
                .collect::<Vec<_>>(),
        );
        let keys =
            (2..).zip(types.split(':')).map(|(column, ty)| format!("{column}:{ty}")).collect::<Vec<_>>().join(",");
        for (bucket_count_index, bucket_count) in [2, 7, 32, 1009].into_iter().enumerate() {
            let output_order = sandbox.run_checked(&format!(
                "hshuffle in -n {bucket_count} -k '{keys}' --hash {scheme} --stats stats | cut -f 1"
            ));
            let stats: Value = serde_json::from_str(&sandbox.run_checked("cat stats")).unwrap();
            let row_counts = stats["rows_per_reducer"].as_array().unwrap().iter().enumerate();
            let actual: Vec<_> = row_counts
                .flat_map(|(bucket, rows)| vec![bucket.to_string(); rows.as_u64().unwrap() as usize])
                .collect();
            let expected: Vec<_> = output_order
                .lines()
                .map(|index| batch[index.parse::<usize>().unwrap()].1[bucket_count_index].clone())
                .collect();
            assert_eq!((actual.len(), actual), (batch.len(), expected), "{scheme} {types} with {bucket_count} buckets");
        }
    }
}

#[test]
fn sort_order_matches_hive() {
    let sandbox = Sandbox::new();
    for [types, order_by, file, hive_order] in load_vectors("order") {
        let file = decode_hex(&file);
        let lines: Vec<&[u8]> = file.split_inclusive(|&byte| byte == b'\n').collect();
        let columns =
            (1..).zip(types.split(':')).map(|(column, ty)| format!("c{column}:{ty}")).collect::<Vec<_>>().join(",");
        sandbox.write_file("in", &file);
        let expected: Vec<u8> =
            hive_order.split(',').flat_map(|line| lines[line.parse::<usize>().unwrap()].to_vec()).collect();
        assert_eq!(
            sandbox.run_checked_bytes(&format!("hsort in --columns '{columns}' -k '{order_by}'")),
            expected,
            "{types} {order_by}"
        );
    }
}

#[test]
fn field_parsing_matches_hive() {
    let sandbox = Sandbox::new();
    for [ty, field, hive_result] in load_vectors("parse_field") {
        let field = String::from_utf8(decode_hex(&field)).unwrap();
        let hive_result =
            if hive_result == "\\N" { hive_result } else { String::from_utf8(decode_hex(&hive_result)).unwrap() };
        let expected = match (&*ty, &*field) {
            // An integer's width matters only when it is hashed.
            ("int", "2147483648" | "-2147483649") | ("tinyint", "128" | "-129") | ("smallint", "32768" | "-32769") => {
                &field
            }
            ("double", "0x1p3") => "\\N",
            ("timestamp", "2024-01-05T10:00:00") => "2024-01-05 10:00:00",
            ("decimal(10,2)", " 1" | "1 ") => "1.00",
            ("int" | "bigint" | "boolean" | "date", padded) if padded != padded.trim() => padded.trim(),
            _ => &hive_result,
        };
        sandbox.write_file("in", format!("{field}\tx\n"));
        let output = sandbox.run(&format!("hmap in --lenient --columns 'a:{ty},b' --select 'cast(a as string)'"));
        assert_eq!(
            (output.status, String::from_utf8(output.stdout).unwrap()),
            (0, format!("{expected}\n")),
            "{ty} {field:?}"
        );
    }
}

#[test]
fn file_parsing_matches_hive() {
    let sandbox = Sandbox::new();
    for [case, options, columns, file, hive_result] in load_vectors("parse_file") {
        let expected = match &*case {
            "empty-line" => json!([["61", "62"], ["63", "64"]]),
            "only-newline" => json!([]),
            "lone-cr" => json!([["61", "620d63"]]),
            "cr-cr-lf" => json!([["61", "620d"], ["63", "64"]]),
            "bad-utf8" => {
                // These bytes start with a UTF-16 byte-order mark, but are not valid UTF-16.
                sandbox.write_file("in", decode_hex(&file));
                let expected_error =
                    "hmap: in: cannot decode the input as UTF-16: encountered a malformed byte sequence\n1\n";
                assert_eq!(sandbox.run_checked("hmap in 2>&1 || echo $?"), expected_error);
                continue;
            }
            "escape-letters" => json!([["610962", "610a62", "610d62", "617162"]]),
            "last-takes-rest" => json!([["61", "62"]]),
            _ => serde_json::from_str(&hive_result).unwrap(),
        };
        let options = match options.split_once('=').unwrap_or((&options, "")) {
            ("delim", _) => "-d '\\001'".into(),
            ("null", text) => format!("--null '{text}'"),
            ("escape", _) => "--escaped".into(),
            ("header", _) => "--skip-lines 1".into(),
            _ => String::new(),
        };
        let names = ["a", "b", "c", "d"][..columns.parse().unwrap()].join(",");
        sandbox.write_file("in", decode_hex(&file));
        // Appending to an `--escaped` table converts every input dialect to one unambiguous representation.
        let load_command = format!(
            "rm -rf t; hshuffle --escaped -n 1 -o t && hshuffle in {options} --lenient --columns {names} -k a -o t --append"
        );
        assert_eq!(sandbox.run(&load_command).status, 0, "{case}");
        let table_content = sandbox.run_checked_bytes("cat t/000000_0_copy_1");
        let table_content = String::from_utf8(table_content)
            .unwrap()
            .replace("\\\\", "\\/")
            .replace("\\\t", "\\t")
            .replace("\\/", "\\\\");
        assert_eq!(parse_rows_to_hex(table_content.as_bytes(), true), expected, "{case}");
    }
}

#[test]
fn number_formatting_matches_hive() {
    let sandbox = Sandbox::new();
    for [ty, input, hive_result] in load_vectors("print_number") {
        // Java 17 does not always print the shortest round-trip digits. Later versions do for 1e23 and 2e23.
        let expected = match &*input {
            "1e23" => "1.0E23",
            "2e23" => "2.0E23",
            "4.9e-324" => "5.0E-324",
            _ => &hive_result,
        };
        assert_eq!(
            sandbox.run_checked(&format!("echo {input} | hagg --columns 'a:{ty}' -a 'max(a)'")),
            format!("{expected}\n"),
            "{ty} {input}"
        );
    }
}

#[test]
fn partition_directory_names_match_hive() {
    for [column, value, directory] in load_vectors("partition_escape") {
        let sandbox = Sandbox::new();
        let column = String::from_utf8(decode_hex(&column)).unwrap();
        let field = if value == "\\N" { value.clone().into() } else { escape_value(&decode_hex(&value)) };
        sandbox.write_file("in", [b"1\t", &field[..], b"\n"].concat());
        let actual = sandbox.run_checked_bytes(&format!(
            "hshuffle in --escaped --partition-by '2 as `{column}`' -o t && htable t --partitions"
        ));
        assert_eq!(actual, [decode_hex(&directory), b"\n".to_vec()].concat(), "{value}");
        let is_default = actual.ends_with(b"=__HIVE_DEFAULT_PARTITION__\n");
        assert_eq!(
            parse_rows_to_hex(&sandbox.run_checked_bytes("hmap t"), true),
            json!([["31", (!is_default).then_some(&value)]])
        );
    }
    for [name, hive_result] in load_vectors("partition_unescape") {
        let expected = match &*name {
            "%C3%A9" => json!("c3a9"),
            "%+5x" | "%-0x" => json!(encode_hex(name.as_bytes())),
            "__HIVE_DEFAULT_PARTITION__" => Value::Null,
            _ => json!(hive_result),
        };
        let actual = Sandbox::new()
            .run_checked_bytes(&format!("mkdir -p 't/p={name}'; echo 1 > 't/p={name}/000000_0'; hmap t --select p"));
        assert_eq!(parse_rows_to_hex(&actual, false), json!([[expected]]), "{name}");
    }
}

#[test]
fn reducer_estimates_match_hive() {
    for [input_bytes, reducer_count] in load_vectors("reducer_count") {
        assert_eq!(estimate_reducer_count(input_bytes.parse().unwrap()).to_string(), reducer_count);
    }
    let plan =
        Sandbox::new().run_checked("seq 9999 > in; truncate -s 256000001 in; hjob in -k 1 --explain | grep Shuffle");
    assert_eq!(plan, "  Shuffle to 2 reducers\n");
}

#[test]
fn table_layouts_match_hive() {
    let build_insert = |query: &str, options: &str| {
        let columns = if query.contains("--columns") { "" } else { "--columns id:int,p,q" };
        format!("hjob in {columns} {query} {options}")
    };
    let build_dynamic_insert =
        |query: &str, mode: &str| build_insert(query, &format!("--partition-by '2 as Part' {mode}"));
    let build_insert_by_id = |max_id: u8, max_partitions: u8| {
        build_insert(
            &format!("--select 'id, id as p' --where 'id <= {max_id}'"),
            &format!("--partition-by p --overwrite --max-partitions {max_partitions}"),
        )
    };
    let build_empty_insert = |value: &str| {
        build_insert(
            "--select id --where 'id > 100' --columns id:bigint,p,q",
            &format!("--partition-by part={value} --overwrite"),
        )
    };
    let build_insert_into_b = |id_offset: u8, mode: &str| {
        build_dynamic_insert(
            &format!("--select 'id + {id_offset} as id, p' --where \"p = 'b'\" --columns id:bigint,p,q"),
            mode,
        )
    };
    let three_row_query = "--select id --where 'id in (1, 2, 5)'";
    let commands_per_case = [
        vec![build_dynamic_insert("--select id,p", "--overwrite --strict")],
        vec![build_dynamic_insert("--select id,p --columns id:bigint,p,q", "--overwrite")],
        vec![build_insert_into_b(10, "--overwrite")],
        vec![build_insert_into_b(20, "--append"), build_insert_into_b(30, "--append")],
        vec![build_dynamic_insert("--select id,p --where 'id > 100' --columns id:bigint,p,q", "--overwrite")],
        ["new", "a"].map(build_empty_insert).to_vec(),
        vec![build_insert("--where 'id <= 4'", "--partition-by p,q --overwrite")],
        vec![build_insert(
            "--select '99 as id, 2 as q, id as one' --where 'id = 1' --map 'cut -f 1,2' --map-as id:int,q",
            "--partition-by p=a,q --overwrite",
        )],
        vec![build_insert("--select id,p", "--partition-by p,q=1 --overwrite")],
        // Hive's per-task partition limit is off by one: it allows one partition more than its setting.
        vec![build_insert_by_id(5, 4)],
        vec![build_insert_by_id(4, 4)],
        vec![build_insert_by_id(3, 4)],
        vec![build_insert_by_id(4, 3)],
        vec![build_insert_by_id(3, 3)],
        vec![build_insert(three_row_query, "-n 4 -k id --sort-by id:desc --hash hive-v1 --overwrite")],
        vec![build_insert("--select id --where 'id = 6'", "--append")],
        vec![build_insert("--select id,p --where 'id <= 3'", "--partition-by p -n 3 -k id --hash hive-v1")],
        vec![build_insert(three_row_query, "-n 4 -k id --sort-by id:desc --hash hive-v1")],
        vec![build_insert("--select id,p --where 'id <= 3'", "--partition-by p -n 4 -k id --hash hive-v1")],
        vec![build_insert("--select id", "--order-by id:desc")],
        vec![build_insert("--select id", "-n 4 -k id --sort-by id:desc --limit 2 --hash hive-v1")],
        vec![build_insert(r#"--select "'a\tb', '\\\\N', null, 'c\nd'" --where 'id = 1' --escaped"#, "")],
    ];
    let sandbox = Sandbox::new();
    let records = load_vectors("layout");
    sandbox.run_checked("cp \"$PROJECT/tests/vectors/layout_input.tsv\" in");
    assert_eq!(records.len(), commands_per_case.len());
    for ([table, sql, hive_status, files], commands) in records.into_iter().zip(commands_per_case) {
        let mut expected: BTreeMap<String, String> = serde_json::from_str(&files).unwrap();
        match &*table {
            // Every partition has a file for every reducer, as in a bucketed table.
            "dd" => {
                for index in 0..8 {
                    expected.entry(format!("p={}/00000{}_0", ["a", "b"][index / 4], index % 4)).or_default();
                }
            }
            // Hive does not escape a line feed inside a value, which splits the row.
            "wr" => _ = expected.insert("000000_0".into(), "a\\tb\t\\\\N\t\\N\tc\\nd\n".into()),
            _ => {}
        }
        let output = sandbox
            .run(&commands.iter().map(|command| format!("{command} -o {table}")).collect::<Vec<_>>().join(" && "));
        assert_eq!(output.status == 0, hive_status == "ok", "{sql}: {output:?}");
        let paths =
            sandbox.run_checked(&format!("if [ -e {table} ]; then find {table} -name '0*' -printf '%P\\n'; fi"));
        let read_file =
            |path: &str| (path.to_owned(), std::fs::read_to_string(sandbox.resolve_path(&table).join(path)).unwrap());
        assert_eq!(paths.lines().map(read_file).collect::<BTreeMap<_, _>>(), expected, "{sql}");
    }
}

#[test]
fn aggregates_and_joins_match_hive() {
    const TYPED_COLUMNS: &str = "--columns 'k:string,i:int,d:double,m:decimal(10,2)'";
    let build_join = |join_type: &str, aggregates: &str| {
        format!("hjoin -k 1 --type {join_type} T <(hmap T --select 'c1, c1') | hagg -a '{aggregates}'")
    };
    let empty_input_command = format!("hmap T {TYPED_COLUMNS} --where 'i > 100' | hagg {TYPED_COLUMNS}");
    let build_rank_column = |rank: &str| format!("<(htop T -n 9 -k 2:int --per 1 --rank {rank} | cut -f 5)");
    let hpipe_cases = [
        (
            format!(
                "hagg T {TYPED_COLUMNS} -k k -a 'count(*), count(i), count(distinct i), sum(i), avg(i), min(i), max(i)'"
            ),
            None,
        ),
        (format!("hagg T {TYPED_COLUMNS} -k k -a 'sum(d), avg(d), min(d), max(d), sum(m), avg(m)'"), None),
        (format!("{empty_input_command} -a 'count(*), count(i), sum(i), avg(i), min(k), max(k)'"), None),
        (format!("{empty_input_command} -k k -a 'count(*)'"), None),
        (format!("hagg T {TYPED_COLUMNS} -a 'count(distinct k), count(distinct k, i), min(k), max(k)'"), None),
        (build_join("inner", "count(*)"), None),
        // With `--null none`, \N is an ordinary key that equals itself, which emulates the null-safe `<=>`.
        ("hjoin -k 1 --null none T T | hagg -a 'count(*)'".into(), None),
        (build_join("left", "count(*), count(c5)"), None),
        (build_join("full", "count(*)"), None),
        (
            format!(
                "paste <(hsort T -k 1,2:int | cut -f 1,2) {} {} {}",
                build_rank_column("row-number"),
                build_rank_column("rank"),
                build_rank_column("dense-rank")
            ),
            None,
        ),
        // On bigint overflow Hive wraps around, whereas hpipe fails.
        (
            "rows 9223372036854775807 1 | hagg --columns x:bigint -a 'sum(x)' || echo rejected".into(),
            Some(json!([["rejected"]])),
        ),
        (
            "rows 1 abc 2.5 10 | hagg --lenient --columns x:string -a 'sum(x), avg(x), count(x), min(x), max(x)'"
                .into(),
            None,
        ),
        // Under --lenient, non-numeric text is NULL, so its sum and average are NULL.
        ("rows abc | hagg --lenient -a 'sum(c1), avg(c1)'".into(), Some(json!([[null, null]]))),
        ("rows 1.0 NaN 2.0 | hagg --columns x:double -a 'min(x), max(x), sum(x)'".into(), None),
        ("rows 0.0 -0.0 NaN NaN | hagg --columns x:double -a 'count(distinct x)'".into(), None),
    ];
    let sandbox = Sandbox::new();
    let records = load_vectors("aggregate");
    sandbox.run_checked("cp \"$PROJECT/tests/vectors/aggregate_input.tsv\" T");
    assert_eq!(records.len(), hpipe_cases.len());
    for ([sql, hive_result], (command, expected_override)) in records.into_iter().zip(hpipe_cases) {
        let mut expected = expected_override.unwrap_or_else(|| serde_json::from_str(&hive_result).unwrap());
        // The last column of Hive's window query is a running sum, which the `htop --rank` command does not compute.
        if sql.contains(" over ") {
            for row in expected.as_array_mut().unwrap() {
                row.as_array_mut().unwrap().pop();
            }
        }
        let output = sandbox.run(&command);
        let text = String::from_utf8(output.stdout).unwrap();
        let rows: Value = text
            .lines()
            .map(|line| line.split('\t').map(|field| json!((field != "\\N").then_some(field))).collect::<Value>())
            .collect();
        assert_eq!((output.status, rows), (0, expected), "{sql}");
    }
}
