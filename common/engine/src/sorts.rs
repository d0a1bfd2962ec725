//! Starts the operators that sort their input: as records if it is typed, and otherwise as text.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder, check_untyped_keys};
use hpipe_core::row::{Relation, Stream};
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::resources::Resources;
use hpipe_execution::sort::{
    RowLimit, TiePolicy, convert_from_records, convert_to_records, filter_top_columns, order_by, select_top_rows,
    sort_rows,
};
use hpipe_execution::window::Windows;
use hpipe_expr::convert_to_text;
use hpipe_planner::PhysicalPlan;

use crate::operators::{execute_for_buffering_parent, execute_plan};

/// Returns typed blocks only if `input` is typed and there is no `row_limit`.
pub fn start_sort(
    input: PhysicalPlan,
    keys: &[Key],
    row_limit: Option<RowLimit>,
    resources: &Resources,
) -> Result<Stream> {
    match row_limit {
        None if input.is_sorted_by(keys) => {
            record_code_path("its input's order");
            Ok(execute_plan(input, resources)?.rows)
        }
        Some(RowLimit { count, ties: TiePolicy::CountRows }) if input.is_sorted_by(keys) && !input.is_typed => {
            record_code_path("its input's order");
            Ok(execute_plan(input, resources)?.rows.limit(count))
        }
        None if input.is_typed => {
            let Relation { format, rows } = execute_for_buffering_parent(input, resources)?;
            let (records, order) = convert_to_records(rows, &format, (&[], keys), resources);
            Ok(convert_from_records(sort_rows(records, order, resources)?, format.schema.columns.len()))
        }
        _ => Ok(order_by(execute_top_input(input, keys, row_limit, resources)?, keys, row_limit, resources)?.rows),
    }
}

/// Executes `plan` as the input of a top-N, and returns text rows.
pub fn execute_top_input(
    plan: PhysicalPlan,
    keys: &[Key],
    row_limit: Option<RowLimit>,
    resources: &Resources,
) -> Result<Relation> {
    let is_typed = plan.is_typed;
    let Relation { format, mut rows } = execute_for_buffering_parent(plan, resources)?;
    if is_typed && let Some(row_limit) = row_limit {
        rows = filter_top_columns(rows, &format, keys, row_limit, resources);
        rows = convert_to_text(rows, &format, resources).mark_expanding(resources);
    }
    Ok(Relation { format, rows })
}

/// Returns typed blocks if `input` is typed.
pub fn start_windows(
    input: PhysicalPlan,
    windows: Arc<Windows>,
    is_input_sorted: bool,
    resources: &Resources,
) -> Result<Stream> {
    let (group_keys, sort_keys) = (&windows.partition_keys[..], &windows.order_keys[..]);
    let (is_typed, has_key_order) = (input.is_typed, input.is_sorted_by(&[group_keys, sort_keys].concat()));
    if has_key_order {
        record_code_path("its input's order");
    }
    let Relation { format, rows } = execute_for_buffering_parent(input, resources)?;
    let (rows, order) = if is_typed {
        convert_to_records(rows, &format, (group_keys, sort_keys), resources)
    } else {
        (check_untyped_keys(rows, &format, sort_keys, true), Arc::new(KeyEncoder::new(&format, group_keys, sort_keys)))
    };
    let column_count = windows.format.schema.columns.len();
    let rows = match windows.as_single_rank() {
        _ if is_input_sorted || has_key_order => windows.apply(rows, order, resources),
        Some((rank, row_limit)) if row_limit.has_limit() => {
            select_top_rows(rows, order, row_limit, Some(rank), resources)?
        }
        _ => windows.apply(sort_rows(rows, order.clone(), resources)?, order, resources),
    };
    Ok(if is_typed { convert_from_records(rows, column_count) } else { rows })
}
