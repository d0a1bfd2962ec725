//! The sort-merge join, for a build side of any size.
//!
//! The first sort orders records by key and then by side, right before left. Each record carries its position: its
//! phase and its row ordinal in its input. The second sort orders the joined rows by that position, which reproduces
//! the output order of the hash join exactly.

use hpipe_core::key::RecordKeyOrder;
use std::hash::BuildHasher;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::RowOrdering;
use hpipe_core::row::{Batch, Block, BlockSender, OperatorContext, RowOrdinals, Stream, skip_load};
use hpipe_core::runtime::buffer::{ByteStrings, read_length_prefixed};
use hpipe_core::runtime::resources::Resources;

use super::plan::{Join, JoinType};
use super::residual::{CandidatePairs, Residual};
use super::table::BuildRecords;
use crate::sort::{SpilledRuns, sort_rows};

const RIGHT_SIDE: u8 = 0;
const LEFT_SIDE: u8 = 1;
/// The size of an encoded position: one byte of `Phase`, and a big-endian `u64` row ordinal within that phase.
const POSITION_LEN: usize = 9;
/// The right rows of one key spill to disk once their size exceeds the memory limit divided by this constant.
const GROUP_MEMORY_DIVISOR: usize = 16;

/// The source of a record. Output rows are ordered by phase first, in the order of these variants.
#[derive(Clone, Copy)]
enum Phase {
    Left,
    SpilledRight,
    RemainingRight,
}

/// `spilled_right` has the first rows of the right side, from `spill_build_rows`, and `right` has the remaining rows.
pub fn sort_merge_join(
    join: Arc<Join>,
    open_left: impl FnOnce() -> Result<Stream>,
    spilled_right: Stream,
    right: Stream,
    resources: &Resources,
) -> Result<Stream> {
    // Both sorters buffer rows at the same time, so each needs a separate reservation.
    let key_sort_reservation = resources.pool.reserve_spillable();
    let position_sort_reservation = resources.pool.reserve_spillable();
    let right = encode_right_records(join.clone(), right, RowOrdinals::PerStream);
    let left = encode_sort_records(join.clone(), open_left()?, true, RowOrdinals::PerStream);
    drop(key_sort_reservation);
    let joined = merge_records(join, spilled_right.chain(right).chain(left), resources)?;
    drop(position_sort_reservation);
    restore_left_order(joined, resources)
}

/// Encodes the `rows` of one side as sort records, in the format of `encode_record_batch`.
pub fn encode_sort_records(join: Arc<Join>, rows: Stream, is_left: bool, ordinals: RowOrdinals) -> Stream {
    if !is_left {
        return encode_right_records(join.clone(), join.prepare_right(rows), ordinals);
    }
    ordinals.prepare_stream(join.prepare_left(rows)).map_in_order(move |batch, context| {
        join.left_encoder.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
        encode_record_batch(batch, context, Phase::Left, ordinals)
    })
}

fn encode_right_records(join: Arc<Join>, prepared_rows: Stream, ordinals: RowOrdinals) -> Stream {
    ordinals.prepare_stream(prepared_rows).map_in_order(move |batch, context| {
        join.encode_build_rows(batch);
        encode_record_batch(batch, context, Phase::RemainingRight, ordinals)
    })
}

/// Returns the shuffle partition of `record`, below `partition_count`. Records with equal join keys get the same
/// partition.
pub fn compute_shuffle_partition(mut record: &[u8], partition_count: u32) -> u32 {
    let key_and_side = read_length_prefixed(&mut record);
    (foldhash::quality::FixedState::default().hash_one(&key_and_side[..key_and_side.len() - 1])
        % u64::from(partition_count)) as u32
}

/// Returns the index of the task that read the source row of `record`, which must come from `merge_records`.
pub fn get_source_task(record: &[u8]) -> u32 {
    RowOrdinals::extract_task_index(u64::from_be_bytes(hpipe_core::runtime::buffer::load_prefix(&record[2..])))
}

/// Sorts `records` by key and joins them. `records` must contain every record of each key that occurs in it. Each
/// output row is preceded by its length-prefixed position.
pub fn merge_records(join: Arc<Join>, records: Stream, resources: &Resources) -> Result<Stream> {
    let group_reservation = resources.pool.reserve(resources.memory_budget_bytes / GROUP_MEMORY_DIVISOR);
    let sorted_records = sort_rows(records, Arc::new(RecordKeyOrder), resources)?;
    let merger_resources = resources.clone();
    let joined = Stream::from_producer(1, move |sender| {
        let mut joiner = MergeJoiner {
            join: &join,
            resources: &merger_resources,
            sender,
            current_key: Vec::new(),
            group: RightGroup::default(),
            out: Block::default(),
            candidates: CandidatePairs::default(),
        };
        sorted_records.for_each_in_order(&merger_resources, |block| {
            block.rows.iter().try_for_each(|record| joiner.process_record(record))
        })?;
        joiner.finish_group()?;
        sender.send(&mut joiner.out)
    })?;
    Ok(joined.with_reservation(group_reservation))
}

/// Sorts the output of `merge_records` by position, and removes the position from each row.
pub fn restore_left_order(joined: Stream, resources: &Resources) -> Result<Stream> {
    Ok(sort_rows(joined, Arc::new(RecordKeyOrder), resources)?.map(|batch| {
        batch.scratch_rows.clear();
        batch.block.rows.iter().for_each(|record| batch.scratch_rows.push(&record[1 + POSITION_LEN..]));
        batch.swap_in_scratch_rows();
        batch.block.reject_trailing_carriage_return();
    }))
}

/// Spills the build rows that were loaded for a hash table, to free memory for the sorters.
pub fn spill_build_rows(records: BuildRecords, resources: &Resources) -> Result<Stream> {
    let mut offset = 0;
    let block_size = resources.block_size();
    let rows = Stream::new(move |batch, _| {
        batch.keys.clear();
        while batch.block.rows.data.len() + batch.keys.data.len() < block_size && offset < records.len {
            let ((key, key_len), (row, row_len), next_offset) = records.get_record(offset);
            batch.keys.push(&key[..key_len]);
            batch.block.rows.push(&row[..row_len]);
            offset = next_offset;
        }
        if batch.block.is_empty() { Ok(None) } else { skip_load() }
    });
    let mut runs = SpilledRuns::new(resources);
    runs.write_run(rows.map_in_order(|batch, context| {
        encode_record_batch(batch, context, Phase::SpilledRight, RowOrdinals::PerStream)
    }))?;
    Ok(runs.read_all())
}

/// Replaces each row of `batch` with a sort record: the length-prefixed key and side, the position, and the row.
fn encode_record_batch(
    batch: &mut Batch,
    context: &mut OperatorContext<()>,
    phase: Phase,
    ordinals: RowOrdinals,
) -> Result<()> {
    let side = if matches!(phase, Phase::Left) { LEFT_SIDE } else { RIGHT_SIDE };
    let first_ordinal = ordinals.compute_first_ordinal(&batch.block, context)?;
    batch.scratch_rows.clear();
    for (row_ordinal, (key, row)) in (first_ordinal..).zip(batch.keys.iter().zip(batch.block.rows.iter())) {
        let out = &mut batch.scratch_rows.data;
        out.write_varint(key.len() as u64 + 2);
        // A right row with a NULL key has an empty key. The flag byte prevents that from being a prefix of other keys.
        out.push(key.is_empty().into());
        out.extend(key);
        out.extend(&[side, phase as u8]);
        out.extend(&row_ordinal.to_be_bytes());
        out.extend(row);
        batch.scratch_rows.finish_item();
    }
    batch.swap_in_scratch_rows();
    Ok(())
}

/// The right rows of one key, each preceded by its position.
#[derive(Default)]
struct RightGroup {
    /// The rows that precede `rows`, if the group exceeded its memory limit.
    spilled: Option<SpilledRuns>,
    rows: ByteStrings,
    /// Without a residual condition: whether any left row has this key.
    is_matched: bool,
    /// With a residual condition: whether each right row has matched any left row. Takes one byte per row.
    matched_rows: Vec<bool>,
}

struct MergeJoiner<'a> {
    join: &'a Join,
    resources: &'a Resources,
    sender: &'a BlockSender,
    /// The join key of `group`.
    current_key: Vec<u8>,
    group: RightGroup,
    out: Block,
    candidates: CandidatePairs,
}

impl MergeJoiner<'_> {
    fn process_record(&mut self, mut record: &[u8]) -> Result<()> {
        let (&side, key) = read_length_prefixed(&mut record).split_last().expect("a record's key ends in its side");
        if key != self.current_key {
            self.finish_group()?;
            self.current_key.clear();
            self.current_key.extend(key);
        }
        if side == RIGHT_SIDE {
            return self.add_to_group(record);
        }
        let join = self.join;
        let (position, left) = record[..record.len() - 1].split_at(POSITION_LEN);

        let write_row = |out: &mut ByteStrings, payload: &[u8]| {
            out.data.write_length_prefixed(position);
            out.data.extend(left);
            out.push(payload);
        };
        if let Some(residual) = &join.residual {
            let is_matched = self.match_with_residual(residual, left, |right, out| {
                if join.kind.outputs_right_columns() {
                    write_row(out, right)
                }
            })?;
            let left_only_payload = if is_matched {
                (join.kind == JoinType::Semi).then_some(&b"\n"[..])
            } else {
                join.unmatched_payload.as_deref()
            };
            if let Some(payload) = left_only_payload {
                write_row(&mut self.out.rows, payload);
            }
            return send_if_full(&mut self.out, self.sender, self.resources);
        }
        self.group.is_matched = !self.group.rows.is_empty();
        match &join.unmatched_payload {
            Some(payload) if !self.group.is_matched => write_row(&mut self.out.rows, payload),
            _ if join.kind == JoinType::Anti => {}
            _ => self.for_each_right_row(|right, out| {
                write_row(out, &right[POSITION_LEN + join.find_payload_start(&right[POSITION_LEN..])..])
            })?,
        }
        send_if_full(&mut self.out, self.sender, self.resources)
    }

    fn add_to_group(&mut self, right: &[u8]) -> Result<()> {
        let RightGroup { spilled, rows, .. } = &mut self.group;
        // Without right columns, a semi or anti join tests only for existence, so one row per key is enough.
        if !self.join.stores_right_columns {
            rows.clear();
        } else if rows.data.len() > self.resources.memory_budget_bytes.min(1 << 30) / GROUP_MEMORY_DIVISOR {
            spilled.get_or_insert_with(|| SpilledRuns::new(self.resources)).write_block(rows)?;
        }
        rows.push(right);
        Ok(())
    }

    fn for_each_right_row(&mut self, mut write_row: impl FnMut(&[u8], &mut ByteStrings) + Send) -> Result<()> {
        let Self { group, out, sender, resources, .. } = self;
        for_each_block(&group.spilled, &group.rows, resources, |rows| {
            rows.iter().try_for_each(|right| {
                write_row(right, &mut out.rows);
                send_if_full(out, sender, resources)
            })
        })
    }

    /// Evaluates `residual` on `left` and each right row of the group, and calls `write_row` with the payload of each
    /// match. Returns whether any row matched.
    fn match_with_residual(
        &mut self,
        residual: &Residual,
        left: &[u8],
        write_row: impl Fn(&[u8], &mut ByteStrings) + Sync,
    ) -> Result<bool> {
        let Self { group: RightGroup { spilled, rows, matched_rows, .. }, out, sender, resources, candidates, .. } =
            self;
        let mut row_index = 0;
        let mut has_match = false;
        let pairs_per_batch = (resources.max_batch_bytes() / left.len().max(1)).max(1);
        for_each_block(spilled, rows, resources, |rows| {
            for batch_start in (0..rows.len()).step_by(pairs_per_batch) {
                let payloads = || {
                    (batch_start..rows.len().min(batch_start + pairs_per_batch))
                        .map(|row| &rows.get(row)[POSITION_LEN..])
                };
                candidates.pairs.reset();
                payloads().for_each(|payload| candidates.push_pair(left, payload));
                for (payload, is_match) in payloads().zip(residual.evaluate(candidates)?) {
                    matched_rows.resize(matched_rows.len().max(row_index + 1), false);
                    matched_rows[row_index] |= is_match;
                    has_match |= is_match;
                    row_index += 1;
                    if is_match {
                        write_row(payload, &mut out.rows);
                        send_if_full(out, sender, resources)?;
                    }
                }
            }
            Ok(())
        })?;
        Ok(has_match)
    }

    fn finish_group(&mut self) -> Result<()> {
        let join = self.join;
        let mut matched_rows = std::mem::take(&mut self.group.matched_rows).into_iter();
        if !self.group.is_matched && join.kind.keeps_unmatched_right() {
            self.for_each_right_row(|right, out| {
                if matched_rows.next() == Some(true) {
                    return;
                }
                out.data.write_length_prefixed(&right[..POSITION_LEN]);
                join.push_unmatched_right(&right[POSITION_LEN..], &mut out.data);
                out.finish_item();
            })?;
        }
        self.group.rows.clear();
        (self.group.spilled, self.group.is_matched) = (None, false);
        Ok(())
    }
}

/// Calls `visit` on each block of a group's rows in order: the `spilled` blocks, then `in_memory`.
fn for_each_block(
    spilled: &Option<SpilledRuns>,
    in_memory: &ByteStrings,
    resources: &Resources,
    mut visit: impl FnMut(&ByteStrings) -> Result<()> + Send,
) -> Result<()> {
    if let Some(spilled) = spilled {
        spilled.read_all().for_each_in_order(&resources.with_threads(1), |block| visit(&block.rows))?;
    }
    visit(in_memory)
}

fn send_if_full(out: &mut Block, sender: &BlockSender, resources: &Resources) -> Result<()> {
    if out.rows.data.len() >= resources.block_size() { sender.send(out) } else { Ok(()) }
}
