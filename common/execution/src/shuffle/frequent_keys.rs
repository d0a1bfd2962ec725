//! Counts a shuffle's most frequent keys for `--stats`.

use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::row::{Batch, Field, Format, OperatorContext, Projection, Stream};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::stats::{FrequentKey, STATS};

use crate::value_counts::{BlockValues, ValueCounts};

/// The number of distinct keys that are counted. A key that causes skew is almost always among the first.
const MAX_COUNTED_KEYS: usize = 1 << 16;
const REPORTED_KEY_COUNT: usize = 10;

pub(super) fn count_frequent_keys(rows: Stream, format: &Format, keys: &[Key]) -> Stream {
    let mut projection = Projection::new(&Format { lenient: true, ..format.clone() });
    let fields: Vec<Field> = keys.iter().map(|key| projection.add_column(key.column_index)).collect();
    rows.map_in_order(move |batch, context: &mut OperatorContext<ValueCounts>| {
        let Batch { block, spans, keys: labels, is_last, .. } = batch;
        let mut block_values = BlockValues::default();
        labels.clear();
        projection.for_each_row(block, spans, |row| {
            for (index, &field) in fields.iter().enumerate() {
                labels.data.extend(&b"\t"[..index.min(1)]);
                labels.data.extend(
                    row.has_field(field).then(|| row.decode_text(field)).flatten().as_deref().unwrap_or(br"\N"),
                );
            }
            labels.finish_item();
            block_values.insert(labels.get(row.index), row.index);
            Ok(())
        });
        context.in_order(|counts| -> Result<()> {
            counts.add_block(&block_values.take(), MAX_COUNTED_KEYS, |row| labels.get(row));
            if *is_last {
                let keys = counts.list_most_frequent(REPORTED_KEY_COUNT).into_iter();
                *lock(&STATS.frequent_keys) = keys.map(|(key, rows)| FrequentKey { key, rows }).collect();
            }
            Ok(())
        })
    })
}
