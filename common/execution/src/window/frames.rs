//! Computes each row's window frame. Within a partition, the frame's start and end never decrease.

use std::cmp::Ordering;
use std::ops::Range;

use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::value::{Decimal, Value};
use hpipe_expr::WindowFrame;

use super::pages::PagedRows;

/// A row's index, with the index ranges of its peer group and its partition.
pub struct RowPosition {
    pub row: usize,
    /// The rows whose ORDER BY keys equal this row's.
    pub peers: Range<usize>,
    /// The number of earlier peer groups in the partition.
    pub peer_group_index: usize,
    pub partition: Range<usize>,
}

/// Returns the row range of `frame` for the row at `position`. `previous_frame` is the range for the previous row of
/// the partition. An empty range may have `end < start`.
#[inline]
pub fn compute_frame(
    frame: &WindowFrame,
    position: &RowPosition,
    previous_frame: &Range<usize>,
    order_key: Option<&Key>,
    rows: &mut PagedRows,
) -> Result<Range<usize>> {
    let RowPosition { row, peers, partition, .. } = position;
    let mut compute_bound = |offset: Option<i64>, is_end: bool| {
        let get_endpoint = |range: &Range<usize>| if is_end { range.end } else { range.start };
        match (offset, order_key) {
            (None, _) => Ok(get_endpoint(partition)),
            (Some(offset), _) if !frame.is_range => Ok((*row as i64 + offset + i64::from(is_end))
                .clamp(partition.start as i64, partition.end as i64)
                as usize),
            (Some(offset), Some(key)) if offset != 0 => {
                Ok(find_range_bound(get_endpoint(previous_frame)..partition.end, *row, offset, is_end, key, rows)?
                    .unwrap_or(get_endpoint(peers)))
            }
            _ => Ok(get_endpoint(peers)),
        }
    };
    Ok(compute_bound(frame.start, false)?..compute_bound(frame.end, true)?)
}

/// Converts a date to days and a timestamp to seconds, the units of RANGE offsets. Other values are unchanged.
fn to_range_units(value: Value<'static>) -> Value<'static> {
    match value {
        Value::Date(days) => Value::Int(days.into()),
        Value::Timestamp(time) => Decimal::new(time.to_nanos(), 9).map_or(Value::Null, Value::Decimal),
        other => other,
    }
}

/// Returns the first of `candidates` whose key, in sort order, is at or after the key of `row` plus `offset`, or
/// strictly after it if `is_end`. Returns `None` if the key of `row` is NULL.
#[inline(never)]
fn find_range_bound(
    mut candidates: Range<usize>,
    row: usize,
    offset: i64,
    is_end: bool,
    key: &Key,
    rows: &mut PagedRows,
) -> Result<Option<usize>> {
    let current_key = to_range_units(rows.get_range_key(row)?);
    let offset = if key.descending { -offset } else { offset };
    let exact_bound =
        current_key.as_decimal().and_then(|current_key| current_key.checked_add(offset.into())).map(Value::Decimal);
    let Some(bound_key) =
        exact_bound.or_else(|| current_key.as_double().map(|current_key| Value::Double(current_key + offset as f64)))
    else {
        return Ok(None);
    };
    while !candidates.is_empty() {
        let order = match to_range_units(rows.get_range_key(candidates.start)?).compare(&bound_key) {
            Some(order) => {
                if key.descending {
                    order.reverse()
                } else {
                    order
                }
            }
            None => {
                if key.nulls_first {
                    Ordering::Less
                } else {
                    Ordering::Greater
                }
            }
        };
        if order.is_gt() || (order.is_eq() && !is_end) {
            break;
        }
        candidates.start += 1;
    }
    Ok(Some(candidates.start))
}
