//! Compares window functions, and aggregates that buffer their input values, with a naive reference model.

use std::collections::BTreeSet;

use crate::model::{NULL, Row};
use crate::properties::generate_trials;

const COLUMNS: &str = "--columns t:string,n:int,d,m,i:int";

fn parse_int(field: &str) -> Option<i64> {
    field.parse().ok()
}

fn format_nullable(value: Option<impl ToString>) -> String {
    value.map_or(NULL.into(), |value| value.to_string())
}

/// Formats a frame bound as SQL. `offset` is relative to the current row, and `None` means unbounded.
fn format_frame_bound(offset: Option<i64>, unbounded_side: &str) -> String {
    match offset {
        None => format!("unbounded {unbounded_side}"),
        Some(0) => "current row".into(),
        Some(offset) => format!("{} {}", offset.abs(), if offset < 0 { "preceding" } else { "following" }),
    }
}

#[test]
fn window_functions_match_the_model() {
    for mut trial in generate_trials().filter(|trial| trial.rows.len() < 1500) {
        let random = &mut trial.random;
        let partition_count = random.i64(1..5).pow(2);
        let is_range = random.bool();
        let sign = random.choice([1, -1]).unwrap();
        let mut offsets = [(); 2].map(|()| random.i64(-4..5) * if is_range { 30 } else { 1 });
        offsets.sort();
        let [start, end] = offsets.map(|offset| (random.u8(..4) > 0).then_some(offset));
        let get_partition_key = |row: &Row| parse_int(&row[4]).unwrap() % partition_count;
        // NULL is the smallest value, so it is last in a descending order.
        let get_order_key = |row: &Row| parse_int(&row[1]).map_or(-sign << 40, |key| key * sign);
        let mut rows = trial.rows.clone();
        rows.sort_by_key(|row| (get_partition_key(row), get_order_key(row)));
        let mut expected = String::new();
        for partition in rows.chunk_by(|a, b| get_partition_key(a) == get_partition_key(b)) {
            for (index, row) in partition.iter().enumerate() {
                // For a row whose key is NULL, a RANGE offset reaches only the other NULL keys, as offset 0 does.
                let [start, end] =
                    [start, end].map(|bound| bound.map(|offset| if is_range && row[1] == NULL { 0 } else { offset }));
                let is_in_frame = |&(other_index, other): &(usize, &Row)| {
                    let offset = if is_range {
                        get_order_key(other) - get_order_key(row)
                    } else {
                        other_index as i64 - index as i64
                    };
                    start.is_none_or(|start| offset >= start) && end.is_none_or(|end| offset <= end)
                };
                let frame: Vec<&Row> = partition.iter().enumerate().filter(is_in_frame).map(|(_, row)| row).collect();
                let preceding_keys = || partition.iter().map(get_order_key).filter(|&other| other < get_order_key(row));
                let fields = [
                    row[4].clone(),
                    (index + 1).to_string(),
                    (preceding_keys().count() + 1).to_string(),
                    (preceding_keys().collect::<BTreeSet<_>>().len() + 1).to_string(),
                    format_nullable(index.checked_sub(2).map(|index| &partition[index][0])),
                    format_nullable(partition.get(index + 1).map(|row| &row[4])),
                    frame.len().to_string(),
                    format_nullable(frame.iter().filter_map(|row| parse_int(&row[1])).reduce(|a, b| a + b)),
                    format_nullable(frame.iter().map(|row| &row[0]).filter(|text| *text != NULL).max()),
                    format_nullable(frame.first().map(|row| &row[4])),
                    format_nullable(frame.iter().rev().find_map(|row| parse_int(&row[1]))),
                ];
                expected += &(fields.join("\t") + "\n");
            }
        }
        let order = format!("partition by i % {partition_count} order by n {}", if sign < 0 { "desc" } else { "asc" });
        let unit = if is_range { "range" } else { "rows" };
        let frame = format!(
            "{order} {unit} between {} and {}",
            format_frame_bound(start, "preceding"),
            format_frame_bound(end, "following")
        );
        let unframed_calls = ["row_number()", "rank()", "dense_rank()", "lag(t, 2)", "lead(i)"];
        let framed_calls = ["count(*)", "sum(n)", "max(t)", "first_value(i)", "last_value(n, true)"];
        let items = [
            unframed_calls.map(|call| format!("{call} over ({order})")),
            framed_calls.map(|call| format!("{call} over ({frame})")),
        ];
        trial.assert_output(&format!("hmap @ {COLUMNS} --select 'i, {}' < in", items.concat().join(", ")), &expected);
    }
}

#[test]
fn buffering_aggregates_match_the_model() {
    for mut trial in generate_trials() {
        let group_count = trial.random.i64(1..8).pow(3);
        let get_group_key = |row: &Row| parse_int(&row[4]).unwrap() % group_count;
        let mut rows = trial.rows.clone();
        rows.sort_by_key(get_group_key);
        let mut expected = String::new();
        for group in rows.chunk_by(|a, b| get_group_key(a) == get_group_key(b)).filter(|group| group.len() > 1) {
            let values: Vec<i64> = group.iter().filter_map(|row| parse_int(&row[1])).collect();
            let mut seen = BTreeSet::new();
            let distinct: Vec<i64> = values.iter().copied().filter(|&value| seen.insert(value)).collect();
            let mut sorted_values = values.clone();
            sorted_values.sort();
            let twice_the_median =
                (!values.is_empty()).then(|| sorted_values[(values.len() - 1) / 2] + sorted_values[values.len() / 2]);
            let fields = [
                get_group_key(&group[0]).to_string(),
                format!("{values:?}").replace(' ', ""),
                format!("{distinct:?}").replace(' ', ""),
                format_nullable(twice_the_median),
                format_nullable(distinct.into_iter().reduce(|a, b| a + b)),
                format_nullable(
                    group.iter().filter(|row| row[1] != NULL).min_by_key(|row| parse_int(&row[1])).map(|row| &row[4]),
                ),
            ];
            expected += &(fields.join("\t") + "\n");
        }
        let aggregates = "collect_list(n), collect_set(n), cast(2 * median(n) as int), sum(distinct n), min_by(i, n)";
        let command = format!("hagg @ {COLUMNS} -k 'i % {group_count}' -a '{aggregates}' --having 'count(*) > 1' < in");
        trial.assert_output(&command, &expected);
    }
}
