//! GROUPING SETS, ROLLUP and CUBE. The input is aggregated once, by all keys. Each partial record is then merged into
//! one group of every set, in which the keys that the set excludes are NULL.

use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::KeySet;
use hpipe_core::key::encoding::{find_encoded_len, push_value};
use hpipe_core::row::{Batch, Operator, OperatorContext};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings, read_length_prefixed, read_varint};
use hpipe_core::value::Value;

use super::accumulator::{Accumulator, SerializedState};
use super::plan::Aggregation;
use super::record_writer::{RecordWriter, TableMemory};

/// The number of keys that are inserted into the hash table in one call.
const KEYS_PER_INSERT: usize = 1024;

pub struct GroupingSetExpansion {
    aggregation: Arc<Aggregation>,
    memory: TableMemory,
    /// For each grouping set, the pieces of its group key.
    set_layouts: Vec<Vec<KeyPiece>>,
}

/// Adjacent keys that a set includes, followed by the encoded NULLs and the set index that come next.
#[derive(Default)]
struct KeyPiece {
    copied_keys: Range<usize>,
    constant: Buffer,
}

#[derive(Default)]
pub struct MergeTable {
    groups: KeySet,
    accumulators: Vec<Box<dyn Accumulator>>,
    /// The keys that have not been inserted yet, and the offset of each one's states in the current block.
    pending_keys: ByteStrings,
    pending_offsets: Vec<u32>,
}

impl GroupingSetExpansion {
    pub fn new(aggregation: Arc<Aggregation>, memory: TableMemory) -> Self {
        let mut set_layouts = Vec::new();
        for (set_index, mask) in aggregation.grouping_sets.iter().enumerate() {
            let mut pieces = vec![KeyPiece::default()];
            for (index, key) in aggregation.keys.iter().enumerate() {
                let piece = pieces.last_mut().expect("there is at least one piece");
                match mask.get(index) {
                    Some(false) => push_value(key, &Value::Null, &mut piece.constant),
                    None if index == mask.len() => push_value(key, &Value::Int(set_index as i64), &mut piece.constant),
                    _ if piece.constant.is_empty() => piece.copied_keys.end = index + 1,
                    _ => pieces.push(KeyPiece { copied_keys: index..index + 1, ..KeyPiece::default() }),
                }
            }
            set_layouts.push(pieces);
        }
        Self { aggregation, memory, set_layouts }
    }

    /// Appends the group key for the set at `set_index`. `key` is padded, and `part_bounds` delimit its parts.
    fn write_set_key(&self, key: &[u8], part_bounds: &[usize], set_index: usize, out: &mut Buffer) {
        for KeyPiece { copied_keys, constant } in &self.set_layouts[set_index] {
            let (start, end) = (part_bounds[copied_keys.start], part_bounds[copied_keys.end]);
            out.extend_padded(&key[start..], end - start);
            out.extend_padded(constant.padded(), constant.len());
        }
    }
}

impl MergeTable {
    /// Merges the states of the pending keys, which are serialized in `data`.
    fn merge_pending(&mut self, data: &[u8], max_bytes: usize, writer: &mut RecordWriter) -> Result<()> {
        let mut groups = Vec::new();
        self.groups.insert_all(&self.pending_keys, &mut groups);
        self.pending_keys.clear();
        let to_state = |(group, offset)| SerializedState { group, offset };
        let mut states: Vec<_> = groups.into_iter().zip(self.pending_offsets.drain(..)).map(to_state).collect();
        let mut used_bytes = self.groups.memory_size();
        for accumulator in &mut self.accumulators {
            accumulator.resize(self.groups.len());
            accumulator.merge_batch(data, &mut states);
            used_bytes += accumulator.memory_size();
        }
        if used_bytes > max_bytes { self.flush(writer) } else { Ok(()) }
    }

    fn flush(&mut self, writer: &mut RecordWriter) -> Result<()> {
        writer.drain_groups((&self.groups.keys, None), 0..self.groups.len(), &mut self.accumulators)?;
        self.groups.clear();
        Ok(())
    }
}

impl Operator for GroupingSetExpansion {
    type Local = MergeTable;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, table: &mut MergeTable, context: &mut OperatorContext<()>) -> Result<()> {
        let aggregation = &*self.aggregation;
        if table.accumulators.len() < aggregation.aggregates.len() {
            table.accumulators = aggregation.create_accumulators();
        }
        let Batch { block, scratch_rows: out, .. } = &mut *batch;
        out.clear();
        let mut writer = RecordWriter::new(out, Some(context), aggregation, &self.memory);
        let mut part_bounds = Vec::new();
        let mut set_key = Buffer::default();
        for (row, (record, record_len)) in block.rows.iter_padded().enumerate() {
            let mut padded_key = record;
            let key_len = read_varint(&mut padded_key) as usize;
            part_bounds.clear();
            part_bounds.push(0);
            for (index, part) in aggregation.keys.iter().enumerate() {
                part_bounds.push(part_bounds[index] + find_encoded_len(part, &padded_key[part_bounds[index]..]));
            }
            let distinct_suffix = &padded_key[part_bounds[aggregation.keys.len()]..key_len];
            let mut states = &record[..record_len];
            read_length_prefixed(&mut states);
            for (set_index, mask) in aggregation.grouping_sets.iter().enumerate() {
                // A set with all keys has nothing to merge, and the sort removes duplicate DISTINCT values.
                if !mask.contains(&false) || distinct_suffix.first().is_some_and(|&tag| tag != 0) {
                    set_key.clear();
                    self.write_set_key(padded_key, &part_bounds, set_index, &mut set_key);
                    set_key.extend(distinct_suffix);
                    writer.write_record(&set_key, states)?;
                } else {
                    self.write_set_key(padded_key, &part_bounds, set_index, &mut table.pending_keys.data);
                    table.pending_keys.finish_item();
                    table.pending_offsets.push(block.rows.bounds[row + 1] - states.len() as u32);
                }
                if table.pending_keys.len() >= KEYS_PER_INSERT
                    || table.pending_keys.data.len() >= self.memory.max_batch_bytes
                {
                    table.merge_pending(&block.rows.data, self.memory.max_table_bytes, &mut writer)?;
                }
            }
        }
        table.merge_pending(&block.rows.data, self.memory.max_table_bytes, &mut writer)?;
        batch.swap_in_scratch_rows();
        Ok(())
    }

    fn finish(&self, last_batch: &mut Batch, tables: Vec<MergeTable>, context: &mut OperatorContext<()>) -> Result<()> {
        let mut writer = RecordWriter::new(&mut last_batch.block.rows, Some(context), &self.aggregation, &self.memory);
        tables.into_iter().try_for_each(|mut table| table.flush(&mut writer))
    }
}
