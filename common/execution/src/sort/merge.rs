//! Merges sorted files and runs, in several passes if their number exceeds the maximum fan-in.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder, RowOrdering};
use hpipe_core::row::Stream;
use hpipe_core::runtime::memory::MemoryPool;
use hpipe_core::runtime::resources::{KB, MB, Resources, get_open_file_budget};
use hpipe_storage::input::{Catalog, Input};

use super::cursors::Cursors;
use super::rounds::merge_single_pass;
use super::runs::{InputOpener, SpilledRuns};
use crate::select::Select;

/// With a smaller buffer per input, the overhead of a merge round would dominate.
const MIN_QUOTA_BYTES: usize = 48 * KB;
const MAX_FAN_IN: usize = 1024;

/// Returns `explicit_keys` or, if that is empty, the sort keys of the first sorted table in `catalog`. An untyped
/// explicit key takes the type that the table is sorted by.
pub fn resolve_merge_keys(mut explicit_keys: Vec<Key>, catalog: &Catalog) -> Vec<Key> {
    let table_keys =
        catalog.manifests().map(|manifest| &manifest.sort_keys[..]).find(|keys| !keys.is_empty()).unwrap_or_default();
    for key in &mut explicit_keys {
        key.inherit_type(table_keys);
    }
    if explicit_keys.is_empty() { table_keys.to_vec() } else { explicit_keys }
}

/// Merges the sources of `input`. Each must be sorted by `keys` after `select`, if any, is applied.
pub fn merge_input(
    input: &mut Input,
    select: Option<&Arc<Select>>,
    keys: &[Key],
    resources: &Resources,
) -> Result<Stream> {
    let order = Arc::new(KeyEncoder::for_sort(select.map_or(input.format(), |select| &select.format), keys));
    let openers = input.create_source_readers().into_iter().map(|reader| -> InputOpener {
        let select = select.cloned();
        Box::new(|resources| {
            let rows = reader.read(resources)?;
            Ok(match select {
                Some(select) => select.apply(rows, resources),
                None => rows,
            })
        })
    });
    merge_multi_pass(openers.collect(), SpilledRuns::new(resources), get_open_file_budget(), order, resources)
}

pub(super) fn merge_runs(mut runs: SpilledRuns, order: Arc<dyn RowOrdering>, resources: &Resources) -> Result<Stream> {
    merge_multi_pass(runs.take_openers(), runs, usize::MAX, order, resources)
}

/// Merges `inputs` stably: on equal keys, the earlier input's rows come first. If there are more inputs than the fan-in
/// or `max_open_inputs` allows, groups of adjacent inputs are first merged into `runs`.
fn merge_multi_pass(
    mut inputs: Vec<InputOpener>,
    mut runs: SpilledRuns,
    mut max_open_inputs: usize,
    order: Arc<dyn RowOrdering>,
    resources: &Resources,
) -> Result<Stream> {
    let reservation = resources.pool.reserve_spillable().into_fixed_at_capacity();
    // Row buffers get 1/4 of the reservation: one round's rows are in use while the next round's are read, and each
    // input can exceed its quota by one block.
    let row_budget_bytes = reservation.reserved_bytes() / 4;
    let decoder_budget_bytes = (reservation.reserved_bytes() / 2).max(4 * MB);
    loop {
        let fan_in = (row_budget_bytes / MIN_QUOTA_BYTES)
            .clamp(2, MAX_FAN_IN)
            .max(resources.memory_budget_bytes.min(16 * KB) / KB);
        let group_count = inputs.len().div_ceil(fan_in.min(max_open_inputs)).max(1);
        let group_size = inputs.len().div_ceil(group_count);
        let quota_bytes = Cursors::compute_quota(group_size, row_budget_bytes, resources);
        let mut remaining_inputs = inputs.into_iter();
        loop {
            // Decoders and long rows reserve from a separate pool for each group. That pool's usage predicts whether
            // one more input fits in `decoder_budget_bytes`.
            let reader_resources = resources.for_reader(quota_bytes, MemoryPool::new(decoder_budget_bytes));
            let mut group = Vec::new();
            while group.len() < group_size
                && (group.len() < 2
                    || reader_resources.pool.fixed_bytes() / group.len() * (group.len() + 1) <= decoder_budget_bytes)
                && let Some(open_input) = remaining_inputs.next()
            {
                group.push(open_input(&reader_resources)?);
            }
            let merged = merge_single_pass(group, &order, quota_bytes, resources);
            if remaining_inputs.len() == 0 && runs.is_empty() {
                return Ok(merged.with_reservation(reservation));
            }
            runs.write_run(merged)?;
            if remaining_inputs.len() == 0 {
                break;
            }
        }
        inputs = runs.take_openers();
        max_open_inputs = usize::MAX;
    }
}
