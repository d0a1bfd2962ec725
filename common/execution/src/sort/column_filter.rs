//! A top-N pre-filter for typed blocks. It drops rows by their first key before they are printed for the sorter.

use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::row::{Batch, Field, Format, Operator, OperatorContext, Projection, SelectedRows, Stream, rejects};
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::{Decimal64, Type, Vector, VectorData};
use hpipe_expr::{EvalResult, Evaluator, ParseMode};

use super::top::{RowLimit, TiePolicy};

/// Whether `filter_top_columns` can drop rows. The sorter must see every row if it checks an untyped key, or if it
/// counts or rejects invalid keys.
pub fn can_filter_top_columns(format: &Format, keys: &[Key], row_limit: RowLimit) -> bool {
    (1..u64::MAX).contains(&row_limit.count)
        && row_limit.ties != TiePolicy::Distinct
        && !keys.is_empty()
        && keys.iter().all(|key| key.declared_type.is_some() && key.column_index < format.schema.columns.len())
        && !format.lenient
        && !rejects::is_enabled()
}

/// Reduces each typed block of `rows` to the rows that may be among the top `row_limit`, in their input order. A block's
/// threshold depends only on the blocks up to it, so the values that are read do not depend on timing.
pub fn filter_top_columns(
    rows: Stream,
    format: &Format,
    keys: &[Key],
    row_limit: RowLimit,
    resources: &Resources,
) -> Stream {
    let mut projection = Projection::new(format);
    let keys = keys.iter().map(|&key| (key, projection.add_column(key.column_index))).collect();
    rows.apply(TopColumnFilter {
        projection,
        keys,
        row_count: row_limit.count as usize,
        max_batch_bytes: resources.max_batch_bytes(),
    })
}

struct TopColumnFilter {
    projection: Projection,
    keys: Vec<(Key, Field)>,
    row_count: usize,
    max_batch_bytes: usize,
}

impl Operator for TopColumnFilter {
    type Local = Evaluator;
    /// The least `row_count` scores so far.
    type Ordered = Vec<f64>;

    fn process(
        &self,
        batch: &mut Batch,
        evaluator: &mut Evaluator,
        context: &mut OperatorContext<Vec<f64>>,
    ) -> Result<()> {
        let block = &mut batch.block;
        let Some(columns) = block.typed.clone().filter(|_| block.len() > self.row_count) else { return Ok(()) };
        let mut scores = Vec::with_capacity(block.len());
        evaluator.for_each_chunk(&self.projection, block, &[], self.max_batch_bytes, |chunk| {
            // Every key is read, so that an invalid one is an error in any row.
            let read_key = |&(key, field): &(Key, Field)| chunk.read_column(field, ParseMode::As(key.ty()));
            let vectors = self.keys.iter().map(read_key).collect::<EvalResult<Vec<_>>>()?;
            scores.extend(compute_scores(&vectors[0], &self.keys[0].0).unwrap_or_default());
            Ok(0)
        })?;
        if scores.len() != block.len() || scores.len() <= self.row_count {
            return Ok(());
        }
        record_code_path("a top-N filter on columns");
        let retain_top_scores = |scores: &mut Vec<f64>| {
            let threshold = *scores.select_nth_unstable_by(self.row_count - 1, f64::total_cmp).1;
            scores.truncate(self.row_count);
            threshold
        };
        let mut block_top_scores = scores.clone();
        retain_top_scores(&mut block_top_scores);
        let threshold = context.in_order(|top_scores| {
            top_scores.append(&mut block_top_scores);
            Ok(retain_top_scores(top_scores))
        })?;
        let rows = Vec::from_iter((0..).zip(scores).filter(|(_, score)| *score <= threshold).map(|(row, _)| row));
        block.retain_line_numbers(&rows);
        let row_count = rows.len();
        block.set_columns(SelectedRows::create(&columns, rows), row_count);
        Ok(())
    }
}

/// Maps `values` to numbers, such that a value that sorts before another never has the greater number. Different values
/// may have the same number. Returns `None` for a vector that has no such mapping.
fn compute_scores(values: &Vector, key: &Key) -> Option<Vec<f64>> {
    let mut scores: Vec<f64> = match (&values.data, key.ty()) {
        (VectorData::Int(numbers), ty) if ty.is_int() => numbers.iter().map(|&number| number as f64).collect(),
        // `min` maps NaN, which sorts last, to infinity.
        (VectorData::Double(numbers), _) => numbers.iter().map(|number| number.min(f64::INFINITY)).collect(),
        (VectorData::Decimal64(numbers), Type::Decimal(Some((_, scale)))) => {
            let get_score = |(index, number): (usize, &Decimal64)| {
                (number.scale == scale || values.is_null(index)).then_some(number.unscaled as f64)
            };
            numbers.iter().enumerate().map(get_score).collect::<Option<_>>()?
        }
        (VectorData::Date(days), _) => days.iter().map(|&day| day.into()).collect(),
        (VectorData::Timestamp(times), _) => times.iter().map(|time| time.seconds as f64).collect(),
        (VectorData::Text(texts), Type::String) => texts.iter().map(|text| load_text_prefix(text) as f64).collect(),
        _ => return None,
    };
    if key.descending {
        scores.iter_mut().for_each(|score| *score = -*score);
    }
    let null_score = if key.nulls_first { f64::NEG_INFINITY } else { f64::INFINITY };
    scores.iter_mut().zip(&values.nulls).filter(|(_, is_null)| **is_null).for_each(|(score, _)| *score = null_score);
    Some(scores)
}

fn load_text_prefix(text: &[u8]) -> u64 {
    let mut bytes = [0; size_of::<u64>()];
    bytes.iter_mut().zip(text).for_each(|(byte, &text_byte)| *byte = text_byte);
    u64::from_be_bytes(bytes)
}
