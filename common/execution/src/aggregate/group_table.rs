//! One worker's groups and their states, during partial aggregation.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::encoding::push_value;
use hpipe_core::row::{Stream, defer_load};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{Type, Vector};
use hpipe_expr::{Chunk, EvalResult};

use super::accumulator::Accumulator;
use super::direct_index::{DirectIndex, SlotsError};
use super::distinct::encode_distinct_value;
use super::group_cache::GroupCache;
use super::interner::KeyInterner;
use super::keys::{KeyColumn, encode_keys};
use super::plan::Aggregation;
use super::record_writer::{RecordWriter, TableMemory};
use super::skip_probe::SkipAggregationProbe;

pub struct GroupTable {
    group_probe: SkipAggregationProbe,
    /// Set to `None` permanently once the cache is ineffective, or once rows bypass the hash table. Cache misses would
    /// insert keys into the hash table, which must stay empty while it is bypassed.
    cache: Option<GroupCache>,
    /// Present while the keys may be dense integers.
    direct_index: Option<DirectIndex>,
    /// Whether `cache` and `direct_index` may be used, and not only the hash table.
    may_skip_hashing: bool,
    /// If present, the hash tables have its compact keys.
    interner: Option<KeyInterner>,
    /// False only while the hash tables are empty.
    has_chosen_interner: bool,
    accumulators: Vec<Box<dyn Accumulator>>,
    /// For each DISTINCT aggregate, by aggregate index: the full record key of each (group, value) pair.
    distinct_probes: Vec<SkipAggregationProbe>,
    /// The group index of each row of the current chunk.
    group_indices: Vec<u32>,
    /// Scratch space for the DISTINCT record keys of the current chunk.
    distinct_keys: ByteStrings,
}

/// Which of a chunk's rows have had their keys encoded.
pub enum EncodedRows<'a> {
    /// All rows. The range gives the indices of their keys in the key buffer.
    All(Range<usize>),
    /// Only the cache misses, at these positions in the chunk. The cache has supplied the groups of the other rows.
    CacheMisses(Vec<u32>),
    /// None. These are the values of the keys, and `group_indices` has the rows' slots in the direct index.
    Direct(Vec<Rc<Vector<'a>>>),
}

impl GroupTable {
    pub fn new(aggregation: &Aggregation, preserves_order: bool, memory: &TableMemory) -> Self {
        let mut table = Self {
            group_probe: SkipAggregationProbe::default(),
            cache: None,
            direct_index: None,
            // DISTINCT needs every row's encoded key, and `preserves_order` clears the groups after every batch.
            may_skip_hashing: !aggregation.has_distinct && !preserves_order,
            interner: None,
            has_chosen_interner: preserves_order,
            accumulators: aggregation.create_accumulators(),
            distinct_probes: aggregation.aggregates.iter().map(|_| SkipAggregationProbe::default()).collect(),
            group_indices: Vec::new(),
            distinct_keys: ByteStrings::default(),
        };
        table.reset_indexes(aggregation, memory);
        table
    }

    /// Creates an empty cache and direct index for the current keys, as far as they apply.
    fn reset_indexes(&mut self, aggregation: &Aggregation, memory: &TableMemory) {
        let keys = self.interner.as_ref().map_or(&aggregation.keys, |interner| &interner.compact_keys);
        let cache_fits = GroupCache::max_memory_size(keys.len()) <= memory.max_table_bytes;
        let are_integers = keys.iter().all(|key| key.ty().is_int() || key.ty() == Type::Date);
        self.cache = (self.may_skip_hashing && cache_fits).then(|| GroupCache::new(keys.len()));
        self.direct_index = (self.may_skip_hashing && are_integers && get_tuning().uses_direct_index)
            .then(|| DirectIndex::new(keys.len(), memory.max_direct_table_bytes / 2));
    }

    /// Whether every row's key is encoded, as the aggregation defines it.
    pub fn encodes_every_key(&self) -> bool {
        let is_bypassing = self.group_probe.rows_to_skip > 0;
        self.cache.is_none() && self.interner.is_none() && (self.direct_index.is_none() || is_bypassing)
    }

    pub fn memory_size(&self) -> usize {
        self.groups_memory_size() + self.distinct_probes.iter().map(|probe| probe.keys.memory_size()).sum::<usize>()
    }

    fn groups_memory_size(&self) -> usize {
        self.group_probe.keys.memory_size()
            + self.accumulators.iter().map(|accumulator| accumulator.memory_size()).sum::<usize>()
    }

    pub fn choose_interner(&mut self, aggregation: &Aggregation, chunk: &Chunk, memory: &TableMemory) {
        if std::mem::replace(&mut self.has_chosen_interner, true) {
            return;
        }
        self.interner = KeyInterner::try_new(aggregation, chunk, memory.max_interner_bytes);
        self.group_probe.expects_repeats = self.interner.is_some();
        if self.interner.is_some() {
            record_code_path("interned keys");
            self.reset_indexes(aggregation, memory);
        }
    }

    /// Makes the table use no interner, so that it can have keys that were not interned.
    pub fn forgo_interner(&mut self) {
        self.has_chosen_interner = true;
    }

    /// Finds the slots of the `row_count` rows of `keys`, if the direct index can hold them.
    pub fn try_compute_slots<'a>(&mut self, keys: &[Rc<Vector<'a>>], row_count: usize) -> Option<EncodedRows<'a>> {
        let direct_index = self.direct_index.as_mut().filter(|_| self.group_probe.rows_to_skip == 0)?;
        match direct_index.compute_slots(keys, (row_count, self.group_probe.keys.len()), &mut self.group_indices) {
            Ok(()) => return Some(EncodedRows::Direct(keys.to_vec())),
            Err(SlotsError::TooSparse) => self.direct_index = None,
            Err(SlotsError::Skipped) => {}
        }
        None
    }

    pub fn encode_keys<'a>(
        &mut self,
        aggregation: &Aggregation,
        chunk: &Chunk<'a, '_>,
        keys: &mut ByteStrings,
    ) -> EvalResult<EncodedRows<'a>> {
        let columns = match &mut self.interner {
            Some(interner) => interner.evaluate_columns(aggregation, chunk)?,
            None => {
                aggregation.key_exprs.iter().map(|expr| KeyColumn::evaluate(expr, chunk)).collect::<EvalResult<_>>()?
            }
        };
        if self.direct_index.is_some() && self.group_probe.rows_to_skip == 0 {
            let vectors = columns.iter().map(|column| column.read_values(chunk)).collect::<EvalResult<Vec<_>>>()?;
            if let Some(encoded_rows) = self.try_compute_slots(&vectors, chunk.len()) {
                return Ok(encoded_rows);
            }
        }
        let key_parts = self.interner.as_ref().map_or(&aggregation.keys, |interner| &interner.compact_keys);
        let Some(cache) = &mut self.cache else {
            let all_positions = Vec::from_iter(0..chunk.len() as u32);
            encode_keys((&columns, key_parts), (chunk, &all_positions), keys)?;
            return Ok(EncodedRows::All(0..chunk.len()));
        };
        let miss_positions = cache.look_up(&columns, chunk, &mut self.group_indices);
        encode_keys((&columns, key_parts), (chunk, &miss_positions), keys)?;
        Ok(EncodedRows::CacheMisses(miss_positions))
    }

    /// Fills `group_indices`. Returns true if the rows bypass the hash table, in which case each row is a separate
    /// group.
    fn find_groups(&mut self, aggregation: &Aggregation, keys: &ByteStrings, encoded_rows: &EncodedRows) -> bool {
        match encoded_rows {
            EncodedRows::Direct(vectors) => {
                record_code_path("a direct group index");
                let key_parts = self.interner.as_ref().map_or(&aggregation.keys, |interner| &interner.compact_keys);
                let direct_index = self.direct_index.as_mut().expect("the direct index has computed the slots");
                direct_index.find_groups(&mut self.group_indices, |position| {
                    self.group_probe.keys.push_unindexed(|out| {
                        key_parts
                            .iter()
                            .zip(vectors)
                            .for_each(|(key, values)| push_value(key, &values.get(position), out))
                    })
                });
            }
            EncodedRows::All(rows) if self.group_probe.try_skip_rows(rows.len()) => {
                assert!(
                    self.group_probe.keys.is_empty(),
                    "the hash table must be empty while rows bypass it, because they reuse its accumulators"
                );
                self.group_indices.clear();
                self.group_indices.extend(0..rows.len() as u32);
                return true;
            }
            EncodedRows::All(rows) => self.group_probe.keys.insert_range(keys, rows.clone(), &mut self.group_indices),
            EncodedRows::CacheMisses(positions) => {
                let mut groups = Vec::new();
                self.group_probe.keys.insert_all(keys, &mut groups);
                for (&index, group) in positions.iter().zip(groups) {
                    self.group_indices[index as usize] = group;
                    if let Some(cache) = &mut self.cache {
                        cache.insert(index as usize, group);
                    }
                }
                self.cache.take_if(|cache| !cache.is_effective());
            }
        }
        false
    }

    pub fn add_rows(
        &mut self,
        keys: &ByteStrings,
        encoded_rows: EncodedRows,
        arguments: &[Vec<Rc<Vector>>],
        ordinals: &[u64],
        writer: &mut RecordWriter,
    ) -> Result<()> {
        let aggregates = &writer.aggregation.aggregates;
        let distinct_aggregate_count = aggregates.iter().filter(|aggregate| aggregate.is_distinct).count();
        let max_bytes = match encoded_rows {
            EncodedRows::Direct(_) => {
                writer.memory.max_direct_table_bytes - self.direct_index.as_ref().map_or(0, DirectIndex::memory_size)
            }
            _ => writer.memory.max_table_bytes / (1 + distinct_aggregate_count),
        };
        let is_skipping = self.find_groups(writer.aggregation, keys, &encoded_rows);
        let rows = if let EncodedRows::All(rows) = encoded_rows { rows } else { 0..self.group_indices.len() };
        for (aggregate_index, (aggregate, arguments)) in aggregates.iter().zip(arguments).enumerate() {
            self.accumulators[aggregate_index].resize(if is_skipping {
                rows.len()
            } else {
                self.group_probe.keys.len()
            });
            if !aggregate.is_distinct {
                self.accumulators[aggregate_index].update_batch(&self.group_indices, arguments, ordinals);
                continue;
            }
            let probe = &mut self.distinct_probes[aggregate_index];
            let chunk_keys = &mut self.distinct_keys;
            encode_distinct_keys(keys, rows.clone(), aggregate_index, arguments, chunk_keys);
            if probe.try_skip_rows(chunk_keys.len()) {
                writer.write_distinct_records((chunk_keys, self.interner.as_ref()), 0..chunk_keys.len())?;
                continue;
            }
            probe.keys.insert_all(chunk_keys, &mut Vec::new());
            if probe.should_flush(probe.keys.memory_size(), max_bytes, chunk_keys.len()) {
                writer.write_distinct_records((&probe.keys.keys, self.interner.as_ref()), 0..probe.keys.len())?;
                probe.clear();
            }
        }
        if is_skipping {
            return writer.drain_groups((keys, self.interner.as_ref()), rows, &mut self.accumulators);
        }
        if self.group_probe.should_flush(self.groups_memory_size(), max_bytes, rows.len()) {
            self.flush_groups(writer)?;
        }
        // Interning is wasted on rows that bypass the hash table. A full interner is replaced by a new one.
        let is_bypassing = self.group_probe.rows_to_skip > 0;
        if self
            .interner
            .as_ref()
            .is_some_and(|interner| is_bypassing || interner.memory_size() > writer.memory.max_interner_bytes)
        {
            self.flush_all(writer)?;
            (self.interner, self.has_chosen_interner) = (None, is_bypassing);
            (self.cache, self.direct_index) = (None, None);
            self.group_probe.expects_repeats = false;
        }
        Ok(())
    }

    fn flush_groups(&mut self, writer: &mut RecordWriter) -> Result<()> {
        writer.drain_groups(
            (&self.group_probe.keys.keys, self.interner.as_ref()),
            0..self.group_probe.keys.len(),
            &mut self.accumulators,
        )?;
        self.group_probe.clear();
        if self.group_probe.rows_to_skip > 0 {
            self.cache = None;
        }
        if let Some(cache) = &mut self.cache {
            cache.clear();
        }
        if let Some(direct_index) = &mut self.direct_index {
            direct_index.clear();
        }
        Ok(())
    }

    pub fn flush_all(&mut self, writer: &mut RecordWriter) -> Result<()> {
        self.flush_groups(writer)?;
        for probe in &mut self.distinct_probes {
            writer.write_distinct_records((&probe.keys.keys, self.interner.as_ref()), 0..probe.keys.len())?;
            probe.clear();
        }
        Ok(())
    }
}

/// Returns the records of `tables`, which all threads write in parallel.
pub fn stream_records(tables: Vec<GroupTable>, aggregation: Arc<Aggregation>, memory: Arc<TableMemory>) -> Stream {
    // Each task is a table, the index of a DISTINCT aggregate or `None` for the groups, and a range of those keys.
    let mut tasks = Vec::new();
    for table in tables.into_iter().map(Arc::new) {
        let expansion_bytes = table.interner.as_ref().map_or(0, KeyInterner::max_key_len);
        let distinct_sets = table.distinct_probes.iter().enumerate().map(|(index, probe)| (Some(index), &probe.keys));
        for (aggregate_index, keys) in distinct_sets.chain([(None, &table.group_probe.keys)]) {
            let byte_count = if aggregate_index.is_some() { keys.memory_size() } else { table.groups_memory_size() };
            let byte_count = byte_count + keys.len() * expansion_bytes;
            let keys_per_task = (keys.len() * memory.max_batch_bytes / byte_count).clamp(1, get_tuning().block_rows);
            for start in (0..keys.len()).step_by(keys_per_task) {
                tasks.push((table.clone(), aggregate_index, start..keys.len().min(start + keys_per_task)));
            }
        }
    }
    // Threads start on different tables, because the first read of a table's states may sort them.
    tasks.sort_by_key(|(.., range)| range.start);
    let mut tasks = VecDeque::from(tasks);
    Stream::new(move |_, _| {
        let Some((table, aggregate_index, range)) = tasks.pop_front() else { return Ok(None) };
        let (aggregation, memory) = (aggregation.clone(), memory.clone());
        defer_load(move |batch, _| {
            let mut writer = RecordWriter::new(&mut batch.block.rows, None, &aggregation, &memory);
            let interner = table.interner.as_ref();
            match aggregate_index {
                Some(index) => {
                    writer.write_distinct_records((&table.distinct_probes[index].keys.keys, interner), range)
                }
                None => {
                    let states = (&table.accumulators[..], range.start);
                    writer.write_group_records((&table.group_probe.keys.keys, interner), range, states)
                }
            }
        })
    })
}

/// Replaces `out` with the DISTINCT record key of each of `rows` whose `arguments` are all non-NULL.
fn encode_distinct_keys(
    group_keys: &ByteStrings,
    rows: Range<usize>,
    aggregate_index: usize,
    arguments: &[Rc<Vector>],
    out: &mut ByteStrings,
) {
    out.clear();
    for (index, row) in rows.enumerate().filter(|(index, _)| arguments.iter().all(|values| !values.is_null(*index))) {
        let (group_key, len) = group_keys.padded(row);
        out.data.extend_padded(group_key, len);
        out.data.write_varint(aggregate_index as u64 + 1);
        arguments.iter().for_each(|values| encode_distinct_value(values.get(index), &mut out.data));
        out.finish_item();
    }
}
