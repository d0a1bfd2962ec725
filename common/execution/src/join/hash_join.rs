//! The probe phase of the hash join, for a build side that fits in memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::Result;
use hpipe_core::key::RowOrdering;
use hpipe_core::row::{Batch, Operator, OperatorContext};
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::buffer::{ByteStrings, copy_padded};
use hpipe_core::runtime::memory::Reservation;

use super::plan::{Join, JoinType};
use super::residual::{CandidatePairs, Residual};
use super::table::{JoinTable, Padded};

/// The number of keys per `JoinTable::look_up` call.
const LOOKUP_BATCH_SIZE: usize = 128;
/// A lower bound on the record size in a right or full join. Each record has two length prefixes, a line feed, and
/// either a key field's length or a delimiter.
const MIN_RECORD_BYTES: usize = 4;

pub struct HashJoinProbe {
    join: Arc<Join>,
    table: JoinTable,
    /// For right and full joins, a bitmap of the matched build records, indexed by `offset / MIN_RECORD_BYTES`.
    /// Otherwise empty.
    matched_bitmap: Vec<AtomicU64>,
    max_batch_bytes: usize,
    _reservation: Reservation,
}

impl HashJoinProbe {
    pub fn new(join: Arc<Join>, table: JoinTable, max_batch_bytes: usize, _reservation: Reservation) -> Self {
        let word_count =
            if join.kind.keeps_unmatched_right() { table.records.len.div_ceil(MIN_RECORD_BYTES * 64) } else { 0 };
        Self {
            join,
            table,
            matched_bitmap: (0..word_count).map(|_| AtomicU64::new(0)).collect(),
            max_batch_bytes,
            _reservation,
        }
    }

    fn is_matched(&self, offset: usize) -> bool {
        self.matched_bitmap[offset / MIN_RECORD_BYTES / 64].load(Relaxed) >> (offset / MIN_RECORD_BYTES % 64) & 1 == 1
    }

    #[inline(always)]
    fn finish_row(&self, out: &mut ByteStrings, context: &mut OperatorContext<()>) -> Result<()> {
        out.finish_item();
        if out.data.len() >= self.max_batch_bytes { context.emit(out, None) } else { Ok(()) }
    }

    #[inline(always)]
    fn write_joined_row(
        &self,
        (left, left_len): Padded,
        (payload, payload_len): Padded,
        out: &mut ByteStrings,
        context: &mut OperatorContext<()>,
    ) -> Result<()> {
        let buffer = out.data.spare_capacity(left_len + payload_len);
        copy_padded(buffer, left, left_len);
        copy_padded(&mut buffer[left_len - 1..], payload, payload_len);
        out.data.advance(left_len - 1 + payload_len);
        self.finish_row(out, context)
    }

    /// Writes the output rows for the probe row `left`. `matches` has the offsets of its matching build records, and is
    /// empty for an unmatched row.
    #[inline(always)]
    fn write_matches(
        &self,
        left: Padded,
        matches: &[usize],
        out: &mut ByteStrings,
        context: &mut OperatorContext<()>,
    ) -> Result<()> {
        let output_offsets = match self.join.kind {
            _ if matches.is_empty() => {
                let Some(payload) = &self.join.unmatched_payload else { return Ok(()) };
                return self.write_joined_row(left, (payload.padded(), payload.len()), out, context);
            }
            JoinType::Anti => &[],
            JoinType::Semi => &matches[..1],
            _ => matches,
        };
        for &offset in output_offsets {
            if !self.matched_bitmap.is_empty() && !self.is_matched(offset) {
                self.matched_bitmap[offset / MIN_RECORD_BYTES / 64]
                    .fetch_or(1 << (offset / MIN_RECORD_BYTES % 64), Relaxed);
            }
            let (right, right_len) = self.table.records.get_record(offset).1;
            let payload_start = self.join.find_payload_start(right);
            self.write_joined_row(left, (&right[payload_start..], right_len - payload_start), out, context)?;
        }
        Ok(())
    }
}

impl HashJoinProbe {
    /// Evaluates `residual` on the `pending` pairs, and writes the resulting rows to `out`.
    fn flush_pending_pairs(
        &self,
        residual: &Residual,
        pending: &mut PendingPairs,
        probe_rows: &ByteStrings,
        out: &mut ByteStrings,
        context: &mut OperatorContext<()>,
    ) -> Result<()> {
        let mut match_mask = residual.evaluate(&mut pending.candidates)?.into_iter();
        for (row, offset) in pending.entries.drain(..) {
            let matched_offset = match offset {
                Some(offset) if match_mask.next() == Some(true) => Some(offset),
                Some(_) => continue,
                None => None,
            };
            let had_match = std::mem::replace(&mut pending.has_match, matched_offset.is_some());
            match self.join.kind {
                JoinType::Semi if matched_offset.is_some() && !had_match => {
                    self.write_joined_row(probe_rows.padded(row), (&[b'\n'; 32], 1), out, context)?
                }
                JoinType::Semi | JoinType::Anti if matched_offset.is_some() => {}
                _ if matched_offset.is_some() || !had_match => {
                    self.write_matches(probe_rows.padded(row), matched_offset.as_slice(), out, context)?
                }
                _ => {}
            }
        }
        pending.candidates.pairs.reset();
        Ok(())
    }
}

/// Pairs of rows with equal keys, for which the residual condition has not been evaluated yet.
#[derive(Default)]
pub struct PendingPairs {
    candidates: CandidatePairs,
    /// The probe row index and build record offset of each pair. An entry with no offset marks the end of the pairs
    /// of its probe row.
    entries: Vec<(usize, Option<usize>)>,
    /// Whether the current probe row has matched. A row's pairs can span several calls of `flush_pending_pairs`.
    has_match: bool,
}

/// Per-worker buffers, reused across batches.
#[derive(Default)]
pub struct ProbeState {
    /// The key hash of each probe row in the batch.
    hashes: Vec<u64>,
    /// The result of the last `JoinTable::look_up`.
    slots: Vec<u64>,
    pending: PendingPairs,
}

impl Operator for HashJoinProbe {
    type Local = ProbeState;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, state: &mut ProbeState, context: &mut OperatorContext<()>) -> Result<()> {
        let ProbeState { hashes, slots, pending } = state;
        let Batch { block, spans, keys, scratch_rows: out, .. } = batch;
        self.join.left_encoder.encode(block, spans, keys);
        out.clear();
        hashes.clear();
        hashes.extend(keys.iter_padded().map(|key| self.table.hasher.hash(key)));
        let mut rows = block.rows.iter_padded().zip(keys.iter_padded()).enumerate();
        for hashes in hashes.chunks(LOOKUP_BATCH_SIZE) {
            self.table.look_up(hashes, slots);
            if !self.matched_bitmap.is_empty() {
                slots
                    .iter()
                    .filter_map(|&slot| JoinTable::get_single_offset(slot))
                    .for_each(|offset| prefetch(&self.matched_bitmap, offset / MIN_RECORD_BYTES / 64));
            }
            for ((&hash, &slot), (row, (left, key))) in hashes.iter().zip(&*slots).zip(&mut rows) {
                let mut single_offset = 0;
                let matches = self.table.find_matches(slot, hash, key, &mut single_offset);
                let Some(residual) = &self.join.residual else {
                    self.write_matches(left, matches, out, context)?;
                    continue;
                };
                for &offset in matches {
                    let (right, len) = self.table.records.get_record(offset).1;
                    pending.candidates.push_pair(&left.0[..left.1 - 1], &right[..len]);
                    pending.entries.push((row, Some(offset)));
                    if pending.candidates.pairs.rows.data.len() >= self.max_batch_bytes {
                        self.flush_pending_pairs(residual, pending, &block.rows, out, context)?;
                    }
                }
                pending.entries.push((row, None));
            }
        }
        if let Some(residual) = &self.join.residual {
            self.flush_pending_pairs(residual, pending, &block.rows, out, context)?;
        }
        drop(rows);
        batch.swap_in_scratch_rows();
        batch.block.source_location = None;
        Ok(())
    }

    fn finish(&self, last_batch: &mut Batch, _: Vec<Self::Local>, context: &mut OperatorContext<()>) -> Result<()> {
        let mut offset = 0;
        while self.join.kind.keeps_unmatched_right() && offset < self.table.records.len {
            let (_, (row, len), next_offset) = self.table.records.get_record(offset);
            if !self.is_matched(offset) {
                self.join.push_unmatched_right(&row[..len], &mut last_batch.block.rows.data);
                self.finish_row(&mut last_batch.block.rows, context)?;
            }
            offset = next_offset;
        }
        Ok(())
    }
}
