//! The hash join over typed columns. The probe finds pairs of row indices, and outputs views of both sides, so that a
//! column is gathered only when a later operator reads it.

mod index;
mod key_codes;
mod probe;

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::Stream;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::{Array, Vector, VectorData};
use hpipe_expr::{IntSet, ParseMode, convert_to_text};

use self::index::MAX_INDEX_BYTES_PER_ROW;
use self::probe::ColumnarProbe;
use super::plan::{Join, LEFT, RIGHT};
use super::sort_merge::sort_merge_join;
use crate::buffered::{BufferOptions, BufferedColumns, BufferedRows};
use crate::columns::convert_to_columns;

/// A runtime filter's bitmap may always take the memory budget divided by this constant.
const FILTER_MEMORY_DIVISOR: usize = 256;

impl Join {
    /// The options for buffering the input `side`, which is `LEFT` or `RIGHT`.
    pub fn get_buffer_options(&self, side: usize) -> BufferOptions {
        BufferOptions {
            validated_columns: self.keys[side].iter().map(|key| (key.column_index, ParseMode::As(key.ty()))).collect(),
            extra_row_bytes: if side == RIGHT { MAX_INDEX_BYTES_PER_ROW } else { 0 },
            keeps_blocks: false,
        }
    }

    /// Iterates over the left and right column of each key for which a row can match only a row with the same integer.
    pub fn iter_int_key_columns(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.key_types.len())
            .filter(|&index| self.key_types[index].is_int() && !self.null_safe[index])
            .map(|index| [LEFT, RIGHT].map(|side| self.keys[side][index].column_index))
    }

    /// Returns the values of each integer key in `rows`, which come from the input `side`. Each set is paired with the
    /// other side's column.
    pub fn collect_key_sets(&self, side: usize, rows: &BufferedColumns, resources: &Resources) -> Vec<(usize, IntSet)> {
        let max_bytes = (rows.row_count * size_of::<i64>()).max(resources.memory_budget_bytes / FILTER_MEMORY_DIVISOR);
        let mut key_sets = Vec::new();
        for columns in self.iter_int_key_columns() {
            if let Array::Values { values: Vector { data: VectorData::Int(numbers), nulls }, .. } =
                &rows.columns.0[columns[side]]
            {
                let non_null = (0..numbers.len()).filter(|&row| nulls.get(row) != Some(&true)).map(|row| numbers[row]);
                key_sets.push((columns[1 - side], IntSet::from_values(non_null, max_bytes)));
            }
        }
        key_sets
    }
}

/// Joins the stream that `open_left` returns with `right`, which was buffered with `Join::get_buffer_options`. The
/// output is typed, unless `right` has spilled.
pub fn execute_columnar_join(
    join: Arc<Join>,
    open_left: impl FnOnce() -> Result<Stream>,
    right: BufferedRows,
    resources: &Resources,
) -> Result<Stream> {
    let left_format = join.get_input_format(LEFT).clone();
    match right {
        BufferedRows::Memory(right) => {
            let probe = ColumnarProbe::new(join, right, resources)?;
            let may_expand = probe.may_expand();
            let rows = probe.apply(convert_to_columns(open_left()?, &left_format, resources));
            Ok(if may_expand { rows.mark_expanding(resources) } else { rows })
        }
        BufferedRows::Disk(runs) => {
            let open_left = || Ok(convert_to_text(open_left()?, &left_format, resources).mark_expanding(resources));
            let right = join.prepare_right(runs.read_all());
            sort_merge_join(join, open_left, Stream::default(), right, resources)
        }
    }
}
