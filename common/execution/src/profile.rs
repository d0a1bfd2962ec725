//! `htable --profile`: summarizes the values of each column in one pass.

use hpipe_core::error::{Result, pluralize};
use hpipe_core::row::{Column, Dialect, Field, FieldRewriter, Fields, Format, Projection, Relation, Schema, Stream};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::parallel::PerWorker;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::{self, TextClass, TextClassSet, Type, Value};
use hpipe_storage::input::{Input, enforce_field_count};
use serde::Serialize;

use crate::script::quote_shell_word;
use crate::value_counts::{BlockValues, DistinctValue, ValueCounts, truncate_label};

/// The number of distinct values that are counted exactly, over all columns. It does not depend on `-S`, so that the
/// result does not.
const MAX_COUNTED_VALUES: usize = 1 << 17;
const MAX_COUNTED_VALUES_PER_COLUMN: usize = 10_000;
const FREQUENT_VALUE_COUNT: usize = 3;

/// A HyperLogLog sketch. With 2^13 registers its standard error is 1.1%.
#[derive(Clone)]
struct DistinctSketch(Vec<u8>);

impl DistinctSketch {
    const INDEX_BITS: u32 = 13;

    fn insert(&mut self, hash: u64) {
        let register = &mut self.0[(hash >> (u64::BITS - Self::INDEX_BITS)) as usize];
        *register = (*register).max(hash.trailing_zeros() as u8 + 1);
    }

    fn estimate_count(&self) -> u64 {
        let register_count = self.0.len() as f64;
        let inverse_sum: f64 = self.0.iter().map(|&rank| 1.0 / (1u128 << rank) as f64).sum();
        let estimate = 0.7213 * register_count * register_count / inverse_sum;
        // Linear counting is more accurate while many registers are empty.
        let empty_count = self.0.iter().filter(|&&rank| rank == 0).count() as f64;
        let is_sparse = empty_count > 0.0 && estimate < 3.0 * register_count;
        (if is_sparse { register_count * (register_count / empty_count).ln() } else { estimate }).round() as u64
    }
}

impl Default for DistinctSketch {
    fn default() -> Self {
        Self(vec![0; 1 << Self::INDEX_BITS])
    }
}

/// The minimum and maximum of some values, each with its sort key.
#[derive(Clone, Default)]
struct Extremes<K>(Option<[(K, Vec<u8>); 2]>);

impl<K: Copy + PartialOrd> Extremes<K> {
    #[inline]
    fn insert(&mut self, key: K, text: &[u8]) {
        let entry = || (key, text.to_vec());
        match &mut self.0 {
            Some([min, _]) if (key, text) < (min.0, &min.1) => *min = entry(),
            Some([_, max]) if (key, text) > (max.0, &max.1) => *max = entry(),
            Some(_) => {}
            empty => *empty = Some([entry(), entry()]),
        }
    }

    fn merge(&mut self, other: &Self) {
        other.0.iter().flatten().for_each(|(key, text)| self.insert(*key, text));
    }

    fn get_text(&self, index: usize) -> Option<String> {
        self.0.as_ref().map(|extremes| String::from_utf8_lossy(&extremes[index].1).into())
    }
}

/// The statistics of a column that do not depend on the order of its rows.
#[derive(Clone, Default)]
struct ColumnSummary {
    null_count: u64,
    blank_count: u64,
    classes: TextClassSet,
    sketch: DistinctSketch,
    text_extremes: Extremes<()>,
    /// The `i64` breaks ties between integers that round to the same `f64`.
    number_extremes: Extremes<(f64, i64)>,
}

impl ColumnSummary {
    /// Adds `field` of every row, and returns its distinct values.
    fn add_block(&mut self, fields: &Fields, field: Field, block_values: &mut BlockValues) -> Vec<DistinctValue> {
        let is_declared_number = fields.format().schema.columns[field.column].ty.is_some_and(Type::is_number);
        let mut has_unparsable_text = false;
        for row in (0..fields.len()).map(|index| fields.row(index)) {
            let Some(text) = row.decode_text(field) else {
                self.null_count += 1;
                continue;
            };
            self.blank_count += u64::from(text.is_empty());
            let Some(hash) = block_values.insert(&text, row.index) else { continue };
            self.sketch.insert(hash);
            if !text.is_empty() {
                self.text_extremes.insert((), truncate_label(&text));
            }
            if has_unparsable_text {
                continue;
            }
            let number_text = row.normalize_number(field, &text);
            let class = TextClass::classify(&text, number_text.as_deref());
            self.classes.insert(class);
            has_unparsable_text = class == TextClass::Other && !is_declared_number;
            if let Some(number_text) = number_text.filter(|_| class.is_number()) {
                let key = match (row.parse_int_fast(field), value::parse(Type::Double, &number_text)) {
                    (Some(integer), _) => (integer as f64, integer),
                    (_, Some(Value::Double(number))) if !number.is_nan() => (number, number as i64),
                    _ => continue,
                };
                self.number_extremes.insert(key, &text);
            }
        }
        block_values.take()
    }

    fn merge(&mut self, other: &Self) {
        self.null_count += other.null_count;
        self.blank_count += other.blank_count;
        self.classes.merge(other.classes);
        self.sketch.0.iter_mut().zip(&other.sketch.0).for_each(|(rank, &other_rank)| *rank = other_rank.max(*rank));
        self.text_extremes.merge(&other.text_extremes);
        self.number_extremes.merge(&other.number_extremes);
    }

    fn into_profile(self, name: String, declared_type: Option<Type>, counts: &ValueCounts) -> ColumnProfile {
        let ty = declared_type.or(self.classes.infer_type()).unwrap_or(Type::String);
        let get_extreme = |index| {
            if ty.is_number() { self.number_extremes.get_text(index) } else { self.text_extremes.get_text(index) }
        };
        ColumnProfile {
            name,
            ty,
            nulls: self.null_count + if ty.to_physical() == Type::String { 0 } else { self.blank_count },
            distinct: counts.get_distinct_count().map_or_else(|| self.sketch.estimate_count(), |count| count as u64),
            is_exact: counts.get_distinct_count().is_some(),
            min: get_extreme(0),
            max: get_extreme(1),
            most_frequent: counts.list_most_frequent(FREQUENT_VALUE_COUNT),
        }
    }
}

#[derive(Serialize)]
struct ColumnProfile {
    name: String,
    #[serde(rename = "type")]
    ty: Type,
    nulls: u64,
    distinct: u64,
    /// If false, `distinct` is an estimate, and `most_frequent` is chosen among the first distinct values.
    is_exact: bool,
    min: Option<String>,
    max: Option<String>,
    most_frequent: Vec<(String, u64)>,
}

#[derive(Serialize)]
pub struct Profile {
    rows: u64,
    columns: Vec<ColumnProfile>,
    /// The value for `--columns`.
    column_list: String,
}

pub fn profile_input(mut input: Input, resources: &Resources) -> Result<Profile> {
    let format = input.format().clone();
    let Format { schema, dialect, lenient, .. } = &format;
    let column_count = schema.columns.len();
    let capacity = (MAX_COUNTED_VALUES / column_count.max(1)).clamp(1, MAX_COUNTED_VALUES_PER_COLUMN);
    let mut projection = Projection::new(&format);
    let columns: Vec<Field> = (0..column_count).map(|column| projection.add_column(column)).collect();
    // The sketches of all workers must fit in a quarter of the memory budget.
    let max_thread_count = resources.memory_budget_bytes / 4 / (column_count.max(1) << DistinctSketch::INDEX_BITS);
    let resources = resources.with_threads(resources.thread_count.min(max_thread_count.max(1)));
    let create_summaries = || vec![ColumnSummary::default(); column_count];
    let workers = PerWorker::new(resources.thread_count, || (create_summaries(), BlockValues::default()));
    let mut counts = Vec::from_iter(columns.iter().map(|_| ValueCounts::default()));
    let mut row_count = 0;
    let mut rows = input.read(false, &resources);
    if input.layout.storage.is_text() {
        rows = FieldRewriter::for_validation(&format).apply(rows);
    }
    rows.for_each(&resources, (&mut counts, &mut row_count), |batch, context| {
        if !schema.is_exact && column_count > 0 {
            enforce_field_count(batch, dialect, column_count, *lenient, false);
        }
        projection.locate_fields(&mut batch.block, &mut batch.spans);
        let (summaries, block_values) = &mut **workers.lock_for(context.task);
        projection.with_fields(&mut batch.block, &batch.spans, |fields| {
            let add_block = |(summary, &field): (&mut ColumnSummary, _)| summary.add_block(fields, field, block_values);
            let distinct_values: Vec<_> = summaries.iter_mut().zip(&columns).map(add_block).collect();
            context.in_order(|(counts, row_count)| {
                **row_count += fields.len() as u64;
                for ((counts, values), &field) in counts.iter_mut().zip(&distinct_values).zip(&columns) {
                    counts.add_block(values, capacity, |row| fields.row(row).decode_text(field).unwrap_or_default());
                }
                Ok(())
            })
        })
    })?;
    let mut summaries = create_summaries();
    for worker in workers.lock_all() {
        summaries.iter_mut().zip(&worker.0).for_each(|(summary, other)| summary.merge(other));
    }
    let to_profile = |(index, summary): (usize, ColumnSummary)| {
        summary.into_profile(schema.name(index), schema.columns[index].ty, &counts[index])
    };
    let columns: Vec<_> = summaries.into_iter().enumerate().map(to_profile).collect();
    let format_column = |(index, column): (usize, &ColumnProfile)| match schema.columns[index].name {
        Some(_) => format!("{}:{}", schema.format_reference(index), column.ty),
        None => format!("{}:{}", column.name, column.ty),
    };
    let column_list = columns.iter().enumerate().map(format_column).collect::<Vec<_>>().join(",");
    Ok(Profile { rows: row_count, columns, column_list })
}

impl Profile {
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a Profile is serializable as JSON") + "\n"
    }

    /// Returns one row for each column.
    pub fn to_relation(&self) -> Result<Relation> {
        let dialect = Dialect::lossless();
        let mut rows = ByteStrings::default();
        for column in &self.columns {
            let frequent_values = column.most_frequent.iter().map(|(value, count)| format!("{value} ({count})"));
            let cells = [
                &column.name,
                &column.ty.to_string(),
                &column.nulls.to_string(),
                &format!("{}{}", if column.is_exact { "" } else { "~" }, column.distinct),
                column.min.as_deref().unwrap_or_default(),
                column.max.as_deref().unwrap_or_default(),
                &frequent_values.collect::<Vec<_>>().join(", "),
            ];
            for cell in cells {
                dialect.write_text(cell.as_bytes(), &mut rows.data)?;
                rows.data.push(dialect.delimiter);
            }
            rows.data.truncate(rows.data.len() - 1);
            rows.push(b"\n");
        }
        let to_column = |name| {
            Column::named(name, Some(if ["nulls", "distinct"].contains(&name) { Type::BigInt } else { Type::String }))
        };
        let columns = ["column", "type", "nulls", "distinct", "min", "max", "most frequent"].map(to_column);
        let format = Format { schema: Schema::exact(columns.into()), dialect, ..Format::default() };
        Ok(Relation { format, rows: Stream::from_blocks(vec![rows]) })
    }

    pub fn format_footer(&self) -> String {
        format!("\n{}\n--columns {}\n", pluralize(self.rows, "row"), quote_shell_word(&self.column_list))
    }
}
