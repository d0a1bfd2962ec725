//! Compares scalar, aggregate and window functions with results recorded from Hive.

use crate::sandbox::{Sandbox, get_project_path, quote_shell_word};
use crate::vectors::load_vectors;

/// Expressions for which hpipe intentionally differs from Hive, each with hpipe's result. `docs/hive.md` gives the reasons.
const INTENTIONAL_DIFFERENCES: &[(&str, &str)] = &[
    ("not(null)", "NULL"),
    ("character_length(null)", "NULL"),
    ("rpad('a', null, 'x')", "NULL"),
    ("abs(null)", "NULL"),
    ("date_sub('2024-03-01', null)", "NULL"),
    ("locate('a', 'banana', null)", "NULL"),
    ("struct(null, 1.5, true)", r#"{"col1":null,"col2":1.5,"col3":true}"#),
    ("length(123)", "3"),
    ("concat_ws(',', array('a', null, 'b'))", "a,b"),
    ("substring_index('aaaa', 'aa', -1)", ""),
    ("concat(1, 2.50, true)", "12.50true"),
    ("abs(-2.50)", "2.50"),
    ("round(1.5, 3)", "1.500"),
    ("round('2.5')", "3"),
    (r#"get_json_object('{"a":1.50}', '$.a')"#, "1.50"),
    ("exp(1)", "2.7182818284590455"),
    ("hour(date '2024-01-31')", "0"),
    ("unix_timestamp('2024-01-31')", "1706659200"),
    ("from_utc_timestamp('2024-01-01 00:00:00', 'Nowhere')", "ERROR"),
    ("sha2('a', 1)", "NULL"),
    ("cast(' 12 ' as int)", "12"),
    ("cast('abc' as char(5))", "abc"),
    ("'a' 'b'", "ERROR"),
    ("collect_list(x)", "a [1,2,6,6,-4]; b [5]; c []"),
    ("collect_set(y)", "a [9,3,4,1]; b [5]; c []"),
    ("covar_pop(x, y)", "a 3.4375; b 0.0; c NULL"),
    ("covar_samp(x, y)", "a 4.583333333333333; b NULL; c NULL"),
    ("corr(x, y)", "a 0.32742155777055115; b NULL; c NULL"),
    ("regr_slope(x, y)", "a 0.39568345323741005; b NULL; c NULL"),
    ("regr_intercept(x, y)", "a -0.4316546762589928; b NULL; c NULL"),
    ("regr_r2(x, y)", "a 0.10720487649289435; b NULL; c NULL"),
    ("regr_sxy(x, y)", "a 13.75; b 0.0; c NULL"),
];

/// The expressions of `INTENTIONAL_DIFFERENCES` for which hql, with Hive's typing, has Hive's result.
const HQL_AGREEMENTS: &[&str] = &[
    "concat(1, 2.50, true)",
    r#"get_json_object('{"a":1.50}', '$.a')"#,
    "round('2.5')",
    "abs(-2.50)",
    "cast('abc' as char(5))",
    "'a' 'b'",
];

/// Expressions for which hql pads a decimal to its type's scale, which the recorded Hive does not. Each has hql's result.
const HQL_DIFFERENCES: &[(&str, &str)] = &[
    ("if(true, 1, 2.5)", "1.0"),
    ("coalesce(null, 1, 2.5)", "1.0"),
    ("array(1, 2.5)", "[1.0,2.5]"),
    ("sort_array(array(2.5, -1))", "[-1.0,2.5]"),
];

/// Runs every vector with the command that `build_command` returns for its kind and expression.
fn assert_vectors_match(differences: &[(&str, &str)], build_command: impl Fn(&str, &str) -> String) {
    let sandbox = Sandbox::new();
    let mut mismatches = Vec::new();
    sandbox.write_file("in", std::fs::read(get_project_path("tests/vectors/function_input.tsv")).unwrap());
    for [kind, expression, hive_result] in load_vectors("function") {
        let output = sandbox.run(&build_command(&kind, &expression));
        let rows = String::from_utf8(output.stdout).unwrap().lines().collect::<Vec<_>>().join("; ").replace('\t', " ");
        let actual = if output.status == 0 { &rows } else { "ERROR" };
        let expected_override = differences
            .iter()
            .find(|(listed_expression, _)| *listed_expression == expression)
            .map(|&(_, result)| result);
        if actual != expected_override.unwrap_or(&hive_result) || expected_override == Some(&hive_result) {
            mismatches.push(format!(
                "{expression}: hpipe returned {actual:?}, Hive returned {hive_result:?} {}",
                output.stderr
            ));
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

const OPTIONS: &str = "--lenient --null-out NULL --columns k:string,i:int,x:int,y:int";

#[test]
fn function_results_match_hive() {
    assert_vectors_match(INTENTIONAL_DIFFERENCES, |kind, expression| match kind {
        "value" => format!("hmap in {OPTIONS} --where 'i = 1' --select {}", quote_shell_word(expression)),
        "aggregate" => format!("hagg in {OPTIONS} -k k -a {}", quote_shell_word(expression)),
        _ => format!("hmap in {OPTIONS} --select i --select {} | sort", quote_shell_word(expression)),
    });
}

#[test]
fn function_results_in_hql_match_hive() {
    let differences = INTENTIONAL_DIFFERENCES.iter().filter(|(expression, _)| !HQL_AGREEMENTS.contains(expression));
    assert_vectors_match(&Vec::from_iter(HQL_DIFFERENCES.iter().chain(differences).copied()), |kind, expression| {
        let query = match kind {
            "value" => format!("SELECT {expression} FROM t WHERE i = 1"),
            "aggregate" => format!("SELECT k, {expression} FROM t GROUP BY k"),
            _ => format!("SELECT i, {expression} FROM t ORDER BY i"),
        };
        format!("hql --table t=in {OPTIONS} -e {}", quote_shell_word(&query))
    });
}
