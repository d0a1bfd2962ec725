//! Converts typed blocks to records for the sorter, and sorted records back to typed blocks.

use std::rc::Rc;
use std::sync::Arc;

use bumpalo::Bump;
use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder};
use hpipe_core::row::{ArrayColumns, Batch, Field, Format, Operator, OperatorContext, Projection, Stream};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::{Decimal, Decimal64, Type, Value, Vector};
use hpipe_expr::{EvalResult, Evaluator, ParseMode};

use super::records::{decode_records, encode_records, push_record_value};
use crate::key_vectors::encode_key_vectors;

/// Whether `convert_to_records` supports `keys`. The others are checked or canonicalized as text.
pub fn can_sort_records(format: &Format, keys: &[Key]) -> bool {
    let is_supported = |key: &Key| {
        key.declared_type.is_some_and(|ty| !ty.is_nested()) && key.column_index < format.schema.columns.len()
    };
    keys.iter().all(is_supported) && !format.has_nonstandard_numbers()
}

/// Returns the scale of a decimal key whose unscaled values fit in an `i64`. Those are faster to encode than digits.
fn find_integer_scale(key: &Key) -> Option<u8> {
    if let Type::Decimal(Some((..=18, scale))) = key.ty() { Some(scale) } else { None }
}

/// Converts `rows` to records that are keyed by `group_keys` and then `sort_keys`, and returns them with their order.
pub fn convert_to_records(
    rows: Stream,
    format: &Format,
    (group_keys, sort_keys): (&[Key], &[Key]),
    resources: &Resources,
) -> (Stream, Arc<KeyEncoder>) {
    record_code_path("binary records");
    let keys = [group_keys, sort_keys].concat();
    let to_encoded_key = |key: &Key| match find_integer_scale(key) {
        Some(_) => Key { declared_type: Some(Type::BigInt), ..*key },
        None => *key,
    };
    let encoded_keys = Vec::from_iter(keys.iter().map(to_encoded_key));
    let (encoded_group_keys, encoded_sort_keys) = encoded_keys.split_at(group_keys.len());
    let order = Arc::new(KeyEncoder::new(format, encoded_group_keys, encoded_sort_keys).with_stored_keys());
    let mut projection = Projection::new(format);
    projection.reads_rows_once = true;
    let fields = (0..format.schema.columns.len()).map(|column| projection.add_column(column)).collect();
    let (group_key_count, max_batch_bytes) = (group_keys.len(), resources.max_batch_bytes());
    let encoder = RecordEncoder { projection, fields, keys, encoded_keys, group_key_count, max_batch_bytes };
    (rows.apply(encoder).mark_expanding(resources), order)
}

/// Converts `records` of `column_count` values to typed blocks.
pub fn convert_from_records(records: Stream, column_count: usize) -> Stream {
    let is_needed = vec![true; column_count];
    records.map(move |Batch { block, .. }| {
        block.set_columns(Arc::new(ArrayColumns(decode_records(&block.rows, &is_needed))), block.len());
    })
}

struct RecordEncoder {
    projection: Projection,
    fields: Vec<Field>,
    keys: Vec<Key>,
    /// `keys`, with the types in which they are encoded.
    encoded_keys: Vec<Key>,
    group_key_count: usize,
    max_batch_bytes: usize,
}

impl Operator for RecordEncoder {
    type Local = Evaluator;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, evaluator: &mut Evaluator, context: &mut OperatorContext<()>) -> Result<()> {
        let Batch { block, spans, keys, scratch_rows: records, .. } = &mut *batch;
        records.clear();
        self.projection.locate_fields(block, spans);
        evaluator.for_each_chunk(&self.projection, block, spans, self.max_batch_bytes / 3, |chunk| {
            let read_key = |key: &Key| {
                let values = chunk.read_column(self.fields[key.column_index], ParseMode::As(key.ty()))?;
                Ok(find_integer_scale(key).map_or(values.clone(), |scale| Rc::new(to_unscaled_values(&values, scale))))
            };
            let key_vectors = self.keys.iter().map(read_key).collect::<EvalResult<Vec<_>>>()?;
            encode_key_vectors(&key_vectors, (&self.encoded_keys, self.group_key_count), chunk, keys)?;
            let columns = self.fields.iter().map(|&field| chunk.read_for_copy(field)).collect::<EvalResult<_>>()?;
            if records.data.len() >= self.max_batch_bytes {
                context.emit(records, None)?;
            }
            let start = records.data.len();
            encode_records(keys, columns, chunk.arena, records);
            Ok(records.data.len() - start)
        })?;
        batch.swap_in_scratch_rows();
        batch.block.source_location = None;
        Ok(())
    }
}

fn to_unscaled_values<'a>(decimals: &Vector, scale: u8) -> Vector<'a> {
    let to_unscaled = |&number: &Decimal64| match number.scale == scale {
        true => number.unscaled,
        false => Decimal::from(number).with_scale(scale).map_or(0, |number| number.unscaled() as i64),
    };
    Vector::new(decimals.elements().iter().map(to_unscaled).collect(), decimals.nulls.clone())
}

/// Builds rows that are a sorted row with further columns, whether it is text or a record.
pub struct ColumnAppender<'a> {
    order: &'a KeyEncoder,
    arena: Bump,
}

impl<'a> ColumnAppender<'a> {
    pub fn new(order: &'a KeyEncoder) -> Self {
        Self { order, arena: Bump::new() }
    }

    /// Copies the padded `row` without its terminator.
    #[inline(always)]
    pub fn start_row(&mut self, (row, len): (&[u8], usize), out: &mut Buffer) {
        out.extend_padded(row, len - usize::from(!self.order.has_stored_keys));
        self.arena.reset();
    }

    #[inline(always)]
    pub fn push_value(&self, value: Value, out: &mut Buffer) -> Result<()> {
        if self.order.has_stored_keys {
            push_record_value(value, &self.arena, out);
            return Ok(());
        }
        let dialect = &self.order.projection.format.dialect;
        out.push(dialect.delimiter);
        dialect.write_value(&value, out)
    }

    #[inline(always)]
    pub fn finish_row(&self, out: &mut ByteStrings) {
        if !self.order.has_stored_keys {
            out.data.push(b'\n');
        }
        out.finish_item();
    }
}
