//! Compares the input, output and failures of scripts with those recorded from Hive and Spark in `tests/vectors`.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, quote_shell_word};
use crate::vectors::{decode_hex, encode_hex, load_vectors, parse_rows_to_hex};

#[test]
fn script_input_matches_hive() {
    let sandbox = Sandbox::new();
    for [case, is_escaped, values, hive_result] in load_vectors("transform_input") {
        let format_literal = |value: &Value| value.as_str().map_or("null".into(), |text| format!("{text:?}"));
        let items = match (&*case, values.strip_prefix("SQL: ")) {
            ("typed-columns", _) => "cast('007' as int), cast('5' as double), cast('1.5' as decimal(10,2)), cast('TRUE' as boolean), cast(c1 as int)".into(),
            (_, Some(sql)) => sql.into(),
            _ => serde_json::from_str::<Vec<Value>>(&values).unwrap().iter().map(format_literal).collect::<Vec<_>>().join(", "),
        };
        let expected = match (&*case, &*is_escaped) {
            // Without --escaped the script would misparse these values, so hmap must fail.
            ("looks-like-null" | "tab-newline", "0") => None,
            // NULL is written as \N and the string "\N" as \\N, so that the script can distinguish them.
            ("null", "1") => Some(b"\\N\t\\\\N\n".to_vec()),
            ("numbers", _) => Some(b"7\t1.0E7\t5.0\t0.1\t1.50\t\\N\n".to_vec()),
            _ => Some(decode_hex(&hive_result)),
        };
        let escape_option = if is_escaped == "1" { "--escaped" } else { "" };
        let output = sandbox.run(&format!(
            "echo abc | hmap --lenient {escape_option} --select {} --using 'cat > got'",
            quote_shell_word(&items)
        ));
        assert_eq!((output.status == 0).then(|| sandbox.run_checked_bytes("cat got")), expected, "{case}: {output:?}");
    }
}

#[test]
fn script_output_parsing_matches_hive() {
    let sandbox = Sandbox::new();
    for [case, is_escaped, columns, output, hive_result] in load_vectors("transform_output") {
        let output = decode_hex(&output);
        let is_escaped = is_escaped == "1";
        sandbox.write_file("printed", &output);
        let escape_option = if is_escaped { "--escaped" } else { "" };
        let script = format!("echo x | hmap --lenient {escape_option} --using 'cat printed'");
        if columns == "-" {
            // Without AS, Hive splits each line into a key and a value, whereas hpipe passes the line unchanged.
            assert_eq!(sandbox.run_checked_bytes(&script), output, "{case}");
            continue;
        }
        let expected = match &*case {
            "as-int" => {
                json!([["37"], ["35"], ["35"], ["35"], [null], [null], [null], [encode_hex(b"2147483648")], [null]])
            }
            "lone-cr" => json!([["61", "620d63"]]),
            // Each hmap prepends a byte-order mark to a first value that starts with one, and sed does not strip it.
            "bom" => json!([["efbbbfefbbbfefbbbf61"]]),
            "escapes-other" => json!([["610d62", "637164", "5c4e"]]),
            _ => serde_json::from_str(&hive_result).unwrap(),
        };
        // The script's lines pass through unchanged, so a second hmap parses them and prints their typed values.
        let items: Vec<String> =
            (1..=columns.matches(' ').count()).map(|column| format!("cast(c{} as string)", column + 1)).collect();
        let parse_command = format!(
            "sed 's/^/x\\t/' | hmap --lenient {escape_option} --columns 'x,{columns}' --select '{}'",
            items.join(",")
        );
        let actual = sandbox.run(&format!("{script} --as '{columns}' | {parse_command}"));
        assert_eq!((actual.status, parse_rows_to_hex(&actual.stdout, is_escaped)), (0, expected), "{case}");
    }
}

#[test]
fn script_failure_handling_matches_hive() {
    let commands = [
        "echo a | hmap --using 'cat; exit 3'",
        "echo a | hmap --using 'kill -KILL $$'",
        "echo a | hmap --using 'echo note >&2; cat'",
        "hmap many --using 'head -1'",
        "hmap many --using 'head -1' --allow-partial",
        "hmap many --using 'head -1; exit 3' --allow-partial",
        "echo a | hmap --using 'sleep 0.1; echo x' --lenient",
        "hmap --using 'echo x' < /dev/null",
    ];
    let sandbox = Sandbox::new();
    let records = load_vectors("transform_process");
    sandbox.run_checked("seq 200000 > many");
    assert_eq!(records.len(), commands.len());
    for ([case, hive_result], command) in records.into_iter().zip(commands) {
        let output = sandbox.run(&format!("{command} -o out && wc -l < out || echo ERROR"));
        assert_eq!(output.stdout, format!("{hive_result}\n").as_bytes(), "{case}");
    }
}

#[test]
fn script_commands_run_in_a_shell_as_in_spark() {
    for [arguments, _, spark] in load_vectors("transform_command") {
        let command = quote_shell_word(&format!("printf '[%s]' {arguments}"));
        assert_eq!(
            Sandbox::new().run_checked(&format!("echo a | hmap --allow-partial --using {command}")),
            spark + "\n"
        );
    }
}
