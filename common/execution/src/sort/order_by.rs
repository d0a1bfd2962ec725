//! The sort's entry points for other operators.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder, RowOrdering, check_untyped_keys};

use hpipe_core::row::{Column, Relation, Schema, Stream};

use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::Type;

use super::packed_run::PackedRun;
use super::sorter::{RecycledRun, Sorter};
use super::top::{Rank, RowLimit, select_top_rows};

pub fn sort_rows(rows: Stream, order: Arc<dyn RowOrdering>, resources: &Resources) -> Result<Stream> {
    sort_reusing_memory(rows, order, &mut RecycledRun::default(), resources)
}

/// Sorts `rows` in the memory of `recycled_run`, and stores its last run in `recycled_run` for the next sort to reuse.
pub fn sort_reusing_memory(
    mut rows: Stream,
    order: Arc<dyn RowOrdering>,
    recycled_run: &mut RecycledRun,
    resources: &Resources,
) -> Result<Stream> {
    let word_codec = order.word_codec().map(Arc::new);
    let mut sorter = Sorter::new(order, recycled_run, resources);
    let mut carried_rows = None;
    while carried_rows.is_none()
        && let Some(word_codec) = &word_codec
    {
        let PackedRun { sorted, unpacked_bytes: unpacked_size, unpacked_blocks } =
            sorter.sort_packed_run(word_codec, &mut rows)?;
        if unpacked_blocks.is_empty() && rows.is_done() {
            return sorter.finish(sorted);
        }
        if unpacked_blocks.is_empty() {
            sorter.spill_run(sorted)?;
        } else if unpacked_size <= sorter.get_max_run_bytes() / 2 {
            carried_rows = Some(sorted.chain(Stream::from_blocks(unpacked_blocks)));
        } else {
            sorter.spill_run(sorted)?;
            carried_rows = Some(Stream::from_blocks(unpacked_blocks));
        }
    }
    loop {
        let sorted = sorter.sort_run(carried_rows.take(), &mut rows, sorter.get_max_run_bytes(), || false, None)?;
        if rows.is_done() {
            return sorter.finish(sorted);
        }
        sorter.spill_run(sorted)?;
    }
}

/// Sorts `relation` by `keys`, and applies the LIMIT or DISTINCT of `row_limit`. If `keys` is empty, the whole line is
/// the key.
pub fn order_by(
    relation: Relation,
    keys: &[Key],
    row_limit: Option<RowLimit>,
    resources: &Resources,
) -> Result<Relation> {
    order_by_reusing_memory(relation, keys, row_limit, &mut RecycledRun::default(), resources)
}

pub(super) fn order_by_reusing_memory(
    relation: Relation,
    keys: &[Key],
    row_limit: Option<RowLimit>,
    recycled_run: &mut RecycledRun,
    resources: &Resources,
) -> Result<Relation> {
    let Relation { format, rows } = relation;
    let rows = check_untyped_keys(rows, &format, keys, row_limit.is_some_and(RowLimit::has_limit));
    let encoder = Arc::new(KeyEncoder::for_sort(&format, keys));
    Ok(Relation { rows: sort_with_limit(rows, encoder, row_limit, recycled_run, resources)?, format })
}

/// Returns the rows in sorted order: all of them, or only those within `row_limit`.
pub fn sort_with_limit(
    rows: Stream,
    encoder: Arc<KeyEncoder>,
    row_limit: Option<RowLimit>,
    recycled_run: &mut RecycledRun,
    resources: &Resources,
) -> Result<Stream> {
    match row_limit {
        Some(row_limit) => select_top_rows(rows, encoder, row_limit, None, resources),
        None => sort_reusing_memory(rows, encoder, recycled_run, resources),
    }
}

/// Returns the top rows by `keys` of each group, with the groups in sorted order.
pub fn select_top_per_group(
    relation: Relation,
    group_keys: &[Key],
    keys: &[Key],
    row_limit: RowLimit,
    rank: Option<Rank>,
    resources: &Resources,
) -> Result<Stream> {
    let rows = check_untyped_keys(relation.rows, &relation.format, keys, true);
    select_top_rows(rows, Arc::new(KeyEncoder::new(&relation.format, group_keys, keys)), row_limit, rank, resources)
}

/// Returns `schema` with the column for `rank` appended. A schema with no known columns is unchanged.
pub fn with_rank_column(mut schema: Schema, rank: Option<Rank>) -> Schema {
    let Some(rank) = rank else { return schema };
    if schema.columns.is_empty() {
        return schema;
    }
    schema.columns.push(Column::named(["row_number", "rank", "dense_rank"][rank as usize], Some(Type::BigInt)));
    schema.without_source_header().with_distinct_names()
}
