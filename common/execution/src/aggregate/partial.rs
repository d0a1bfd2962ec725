//! Partial aggregation: pre-aggregates rows in per-worker hash tables, and emits partial records.

use super::row_buffer::list_buffered_keys;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::Sender;
use hpipe_core::error::Result;
use hpipe_core::row::{Batch, Operator, OperatorContext, RowOrdinals, Stream};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::resources::Resources;
use hpipe_expr::{Chunk, EvalResult, Evaluator};

use super::group_table::{EncodedRows, GroupTable, stream_records};
use super::key_packing::KeyPacking;
use super::partitioned::BufferedInput;
use super::plan::Aggregation;
use super::record_writer::{RecordWriter, TableMemory};
use super::row_buffer::RowBuffer;

pub enum PartialMode {
    Hashing,
    /// The rows are in key order. Tables are flushed after every batch, so that the records are in key order too.
    Sorted,
    /// Rows are buffered for as long as that is effective. If it is to the end, they are sent here, and there is no record.
    Buffering(Sender<BufferedInput>),
}

/// Returns the partial records of `rows`.
pub fn apply_partial_aggregate(
    rows: Stream,
    aggregation: &Arc<Aggregation>,
    mode: PartialMode,
    ordinals: RowOrdinals,
    resources: &Resources,
) -> Stream {
    let (aggregation, memory) = (aggregation.clone(), Arc::new(TableMemory::reserve(aggregation, resources)));
    let (final_tables, receiver) = crossbeam_channel::bounded(1);
    let operator = PartialAggregate {
        aggregation: aggregation.clone(),
        is_buffering: matches!(mode, PartialMode::Buffering(_)).into(),
        mode,
        ordinals,
        memory: memory.clone(),
        final_tables,
    };
    // After an error, the operator is dropped without sending its tables.
    rows.apply(operator).chain_lazily(move || Some(stream_records(receiver.recv().ok()?, aggregation, memory)))
}

struct PartialAggregate {
    aggregation: Arc<Aggregation>,
    mode: PartialMode,
    /// Cleared by the first worker whose buffer is ineffective. The others then drain theirs too.
    is_buffering: AtomicBool,
    ordinals: RowOrdinals,
    memory: Arc<TableMemory>,
    /// Receives the workers' tables at the end of the input.
    final_tables: Sender<Vec<GroupTable>>,
}

#[derive(Default)]
struct WorkerState {
    evaluator: Evaluator,
    groups: WorkerGroups,
}

/// At most one of the fields is present.
#[derive(Default)]
struct WorkerGroups {
    buffer: Option<RowBuffer>,
    table: Option<GroupTable>,
}

impl WorkerGroups {
    fn memory_size(&self) -> usize {
        self.buffer.as_ref().map_or(0, RowBuffer::memory_size) + self.table.as_ref().map_or(0, GroupTable::memory_size)
    }
}

impl PartialAggregate {
    /// Returns the worker's table, after moving any buffered rows into it.
    fn open_table<'a>(&self, groups: &'a mut WorkerGroups, writer: &mut RecordWriter) -> Result<&'a mut GroupTable> {
        let is_sorted = matches!(self.mode, PartialMode::Sorted);
        let table = groups.table.get_or_insert_with(|| GroupTable::new(&self.aggregation, is_sorted, &self.memory));
        if let Some(buffer) = groups.buffer.take() {
            buffer.drain_into(table, writer)?;
        }
        Ok(table)
    }

    /// Adds the rows of `chunk`, whose keys are at `encoded_range` in `keys` if they have been encoded already.
    fn add_chunk(
        &self,
        (chunk, first_ordinal): (&Chunk, u64),
        (keys, encoded_range): (&mut ByteStrings, Option<Range<usize>>),
        groups: &mut WorkerGroups,
        writer: &mut RecordWriter,
    ) -> EvalResult<()> {
        let aggregation = &*self.aggregation;
        let ordinal_count = if aggregation.reads_ordinals { chunk.len() } else { 0 };
        let ordinals = Vec::from_iter(first_ordinal..first_ordinal + ordinal_count as u64);
        if self.is_buffering.load(Relaxed) {
            let buffer = groups.buffer.get_or_insert_with(|| RowBuffer::new(aggregation));
            buffer.add_rows(aggregation, chunk, &ordinals, &self.memory)?;
            if !buffer.is_effective(&self.memory) {
                self.is_buffering.store(false, Relaxed);
            }
            return Ok(());
        }
        let table = self.open_table(groups, writer)?;
        table.choose_interner(aggregation, chunk, &self.memory);
        let encoded_rows = match encoded_range {
            Some(range) => EncodedRows::All(range),
            None => table.encode_keys(aggregation, chunk, keys)?,
        };
        Ok(table.add_rows(keys, encoded_rows, &aggregation.evaluate_arguments(chunk)?, &ordinals, writer)?)
    }
}

impl Operator for PartialAggregate {
    type Local = WorkerState;
    type Ordered = ();

    fn process(
        &self,
        batch: &mut Batch,
        WorkerState { evaluator, groups }: &mut WorkerState,
        context: &mut OperatorContext<()>,
    ) -> Result<()> {
        let Batch { block, spans, keys, scratch_rows: out, .. } = &mut *batch;
        let aggregation = &*self.aggregation;
        let projection = &aggregation.encoder.projection;
        let first_ordinal = self.ordinals.compute_first_ordinal(block, context)?;
        projection.locate_fields(block, spans);
        out.clear();
        let mut writer = RecordWriter::new(out, Some(context), aggregation, &self.memory);
        let are_keys_encoded = !self.is_buffering.load(Relaxed)
            && self.open_table(groups, &mut writer)?.encodes_every_key()
            && aggregation.encodes_keys_from_text
            && block.typed.is_none();
        if are_keys_encoded {
            aggregation.encoder.encode_located(block, spans, keys);
        }
        evaluator.for_each_chunk(projection, block, spans, self.memory.max_batch_bytes / 3, |chunk| {
            let first_row = chunk.rows[0] as usize;
            let bytes_before = groups.memory_size() + writer.bytes_written;
            let selected = match &aggregation.condition {
                Some(condition) => condition.select_rows(chunk)?,
                None => (0..chunk.len() as u32).collect(),
            };
            if !selected.is_empty() {
                let encoded_range = are_keys_encoded.then(|| first_row..first_row + chunk.len());
                chunk.with_selection(&selected, |chunk| {
                    self.add_chunk(
                        (chunk, first_ordinal + first_row as u64),
                        (keys, encoded_range),
                        groups,
                        &mut writer,
                    )
                })?;
            }
            let bytes_per_row = size_of::<i64>() * aggregation.aggregates.len();
            let added_bytes = (groups.memory_size() + writer.bytes_written).saturating_sub(bytes_before);
            Ok(added_bytes.min(self.memory.max_batch_bytes) + bytes_per_row * chunk.len())
        })?;
        if let (PartialMode::Sorted, Some(table)) = (&self.mode, &mut groups.table) {
            table.flush_all(&mut writer)?;
        }
        batch.swap_in_scratch_rows();
        batch.block.source_location = None;
        Ok(())
    }

    fn finish(&self, batch: &mut Batch, workers: Vec<Self::Local>, context: &mut OperatorContext<()>) -> Result<()> {
        let mut workers = Vec::from_iter(workers.into_iter().map(|worker| worker.groups));
        // A receiver is gone only if its stream has been dropped.
        if let PartialMode::Buffering(sender) = &self.mode
            && self.is_buffering.load(Relaxed)
        {
            // A buffer is empty if all its rows were rejected.
            workers.retain(|groups| groups.buffer.as_ref().is_some_and(|buffer| !buffer.segments.is_empty()));
            let buffers = Vec::from_iter(workers.iter().flat_map(|groups| &groups.buffer));
            if !buffers.is_empty()
                && let Some(packing) = KeyPacking::try_new(&list_buffered_keys(&self.aggregation), &buffers)
            {
                let buffers = workers.drain(..).flat_map(|groups| groups.buffer).collect();
                drop(sender.send(BufferedInput { buffers, packing, memory: self.memory.clone() }));
            }
        }
        let mut writer = RecordWriter::new(&mut batch.block.rows, Some(context), &self.aggregation, &self.memory);
        for groups in &mut workers {
            self.open_table(groups, &mut writer)?;
        }
        drop(self.final_tables.send(workers.into_iter().filter_map(|groups| groups.table).collect()));
        Ok(())
    }
}
