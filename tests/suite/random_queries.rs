//! Seeded random queries give the rows of their unoptimized plans, and the same bytes in every configuration.

use crate::sandbox::Sandbox;
use crate::sql::{AGGREGATED_WINDOWS, SMALL_THRESHOLDS, UNOPTIMIZED};

const QUERY_COUNT: usize = 150;
const SEPARATOR: &str = "end of query";

#[test]
fn random_queries_match_their_unoptimized_plans() {
    let sandbox = Sandbox::new();
    let script =
        sandbox.run_checked(&format!("python3 -B \"$PROJECT/tests/system/random_queries.py\" 60 {QUERY_COUNT}"));
    let (definitions, queries) = script.split_once('\n').unwrap();
    sandbox.write_file("definitions", definitions);
    sandbox.write_file("queries", queries.replace('\n', &format!("; SELECT '{SEPARATOR}';\n")));
    sandbox.run_checked("hql -f definitions");
    let run_queries = |options: &str, tuning: &str| -> Vec<String> {
        let output = sandbox.run_checked(&format!("HPIPE_TUNING={tuning} hql {options} -f queries"));
        output.split_terminator(&format!("{SEPARATOR}\n")).map(String::from).collect()
    };
    let results = run_queries("", "");
    assert_eq!(results.len(), QUERY_COUNT);
    assert!(results.iter().filter(|rows| !rows.is_empty()).count() > QUERY_COUNT * 3 / 4);
    for (options, tuning) in
        [("-j 8", SMALL_THRESHOLDS), ("-j 2 -S 4K", ""), ("-j 2", AGGREGATED_WINDOWS), ("", UNOPTIMIZED)]
    {
        for ((actual, expected), query) in run_queries(options, tuning).iter().zip(&results).zip(queries.lines()) {
            let [mut actual_rows, mut expected_rows] = [actual, expected].map(|rows| Vec::from_iter(rows.lines()));
            if [AGGREGATED_WINDOWS, UNOPTIMIZED].contains(&tuning) {
                actual_rows.sort_unstable();
                expected_rows.sort_unstable();
            }
            assert_eq!(actual_rows, expected_rows, "{options} {tuning}: {query}");
        }
    }
}
