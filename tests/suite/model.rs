//! Random test tables, and a naive reference model of row ordering.

use std::cmp::Ordering;

use fastrand::Rng;

/// Columns: text, int, double, decimal, and the row's index at generation.
pub type Row = [String; 5];

pub const NULL: &str = "\\N";
const TYPES: [&str; 4] = ["string", "int", "double", "decimal"];

pub fn generate_table(random: &mut Rng) -> Vec<Row> {
    let row_count = random.usize(0..8).pow(4) + random.usize(0..3);
    let cardinality = 1 << random.u32(0..14);
    let null_percentage = random.u8(0..3) * 20;
    let prefix = "shared/".repeat(random.usize(0..3).pow(5));
    let generate_row = |row_index: usize| {
        let text = format!("{}{}", if random.u8(..9) == 0 { "" } else { &prefix }, random.u32(0..cardinality));
        let padding = if random.u8(..200) == 0 {
            "x".repeat(2500)
        } else {
            ["", "", "é", "\u{1}", "/longer/than/a/window"][random.usize(0..5)].into()
        };
        let int = random.i64(0..cardinality.into()) - i64::from(cardinality / 2);
        let mut row = [
            text + &padding,
            (int * 37).to_string(),
            format!("{}e-1", random.i64(-9..9) * int),
            format!("{}.{:02}", int.abs(), random.u8(..4) * 25),
            row_index.to_string(),
        ];
        for field in &mut row[..4] {
            if random.u8(..100) < null_percentage {
                *field = NULL.into();
            }
        }
        row
    };
    let mut table: Vec<Row> = (0..row_count).map(generate_row).collect();
    if random.u8(..4) == 0 {
        let keys = generate_keys(random);
        table.sort_by(|left, right| compare_rows(left, right, &keys));
    }
    table
}

pub fn format_rows<'a>(rows: impl IntoIterator<Item = &'a Row>) -> String {
    rows.into_iter().map(|row| row.join("\t") + "\n").collect()
}

#[derive(Clone, Copy)]
pub struct Key {
    pub column: usize,
    descending: bool,
    nulls_first: bool,
}

pub fn generate_keys(random: &mut Rng) -> Vec<Key> {
    let mut columns = [0, 1, 2, 3];
    random.shuffle(&mut columns);
    let key_count = random.usize(1..=3);
    columns[..key_count]
        .iter()
        .map(|&column| Key { column, descending: random.bool(), nulls_first: random.bool() })
        .collect()
}

pub fn format_keys(keys: &[Key]) -> String {
    let format_key = |key: &Key| {
        let direction = if key.descending { "desc" } else { "asc" };
        let null_order = if key.nulls_first { "first" } else { "last" };
        format!("{}:{}:{direction}:nulls-{null_order}", key.column + 1, TYPES[key.column])
    };
    keys.iter().map(format_key).collect::<Vec<_>>().join(",")
}

pub fn parse_number(field: &str) -> Option<f64> {
    field.parse().ok()
}

pub fn compare_rows(left: &Row, right: &Row, keys: &[Key]) -> Ordering {
    let compare_key = |key: &Key| {
        let (left, right) = (&left[key.column], &right[key.column]);
        let order = if key.column == 0 {
            left.cmp(right)
        } else {
            parse_number(left).partial_cmp(&parse_number(right)).unwrap()
        };
        match (left == NULL, right == NULL) {
            (false, false) if key.descending => order.reverse(),
            (false, false) => order,
            (left, right) if key.nulls_first => right.cmp(&left),
            (left, right) => left.cmp(&right),
        }
    };
    keys.iter().map(compare_key).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

pub fn sort_rows(rows: &[Row], keys: &[Key]) -> Vec<Row> {
    let mut rows = rows.to_vec();
    rows.sort_by(|left, right| compare_rows(left, right, keys));
    rows
}

pub fn group_rows<'a>(sorted_rows: &'a [Row], keys: &'a [Key]) -> impl Iterator<Item = &'a [Row]> {
    sorted_rows.chunk_by(|left, right| compare_rows(left, right, keys).is_eq())
}
