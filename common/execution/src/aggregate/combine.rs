//! Final aggregation: merges sorted partial records into result rows.
//!
//! Batches are merged in parallel. A batch's last group may continue in the next batch, so only that group is carried
//! over to the next batch, in the ordered section.

use hpipe_core::key::RecordKeyOrder;
use std::ops::Range;
use std::sync::Arc;

use bumpalo::Bump;
use hpipe_core::error::{Error, Result, quote_value};
use hpipe_core::key::encoding::{decode_column, find_encoded_len};
use hpipe_core::key::{KeyPrinter, RowOrdering};
use hpipe_core::row::{ArrayColumns, Batch, Block, Dialect, Operator, OperatorContext};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings, read_length_prefixed, read_varint};
use hpipe_core::value::{Array, Type, Value};

use super::accumulator::{Accumulator, SerializedState};
use super::distinct::decode_distinct_value;
use super::plan::Aggregation;
use crate::sort::{KeyBoundary, PreviousKey, compute_key_boundaries, compute_whole_key_boundaries};

type Accumulators = Vec<Box<dyn Accumulator>>;

/// The form of an aggregation's result rows.
pub struct AggregateOutput {
    pub dialect: Dialect,
    /// Whether the rows are typed columns, and not text in `dialect`.
    pub is_typed: bool,
}

pub struct FinalAggregate {
    aggregation: Arc<Aggregation>,
    key_printer: KeyPrinter,
    output: AggregateOutput,
}

/// A group whose states are final.
#[derive(Clone, Copy)]
struct CompleteGroup<'a> {
    /// The padded key and its length.
    key: (&'a [u8], usize),
    accumulators: &'a Accumulators,
    group: usize,
}

#[derive(Default)]
pub struct CarryState {
    previous_key: PreviousKey,
    /// The last group of the batches so far, which may continue in the next batch.
    open_group: Option<CarriedGroup>,
}

/// A group that is carried between batches, at index 0 of its accumulators. `key` is followed by padding.
struct CarriedGroup {
    key: Buffer,
    accumulators: Accumulators,
}

/// The groups of one batch.
#[derive(Default)]
pub struct BatchGroups {
    /// For each group, the index of one of its records in the batch.
    record_indices: Vec<u32>,
    serialized_states: Vec<SerializedState>,
    accumulators: Accumulators,
}

impl Operator for FinalAggregate {
    type Local = BatchGroups;
    type Ordered = CarryState;

    fn process(
        &self,
        batch: &mut Batch,
        groups: &mut BatchGroups,
        context: &mut OperatorContext<CarryState>,
    ) -> Result<()> {
        let aggregation = &*self.aggregation;
        if groups.accumulators.len() < aggregation.aggregates.len() {
            groups.accumulators = aggregation.create_accumulators();
        }
        groups.merge_records(aggregation, batch);
        let (closed_group, complete_range) =
            context.in_order(|carry_state| Ok(groups.carry_over(aggregation, carry_state, batch)))?;
        let keys = std::mem::take(&mut batch.keys);
        let complete_groups = complete_range.map(|group| CompleteGroup {
            key: keys.padded(groups.record_indices[group] as usize),
            accumulators: &groups.accumulators,
            group,
        });
        let closed_group = closed_group.iter().map(|CarriedGroup { key, accumulators }| CompleteGroup {
            key: (key.padded(), key.len()),
            accumulators,
            group: 0,
        });
        self.write_groups(closed_group.chain(complete_groups), batch);
        batch.keys = keys;
        Ok(())
    }
}

impl Aggregation {
    /// Returns the length of the group key at the start of a record's `key`.
    #[inline]
    pub fn group_key_len(&self, (key, len): (&[u8], usize)) -> usize {
        if self.has_distinct {
            self.keys.iter().fold(0, |len, part| len + find_encoded_len(part, &key[len..]))
        } else {
            len
        }
    }

    /// Returns the aggregate index and the encoded value of a DISTINCT record, or `None` for a record with states.
    #[inline]
    fn parse_distinct_record<'k>(&self, key: &'k [u8], group_key_len: usize) -> Option<(usize, &'k [u8])> {
        if !self.has_distinct {
            return None;
        }
        let mut rest = &key[group_key_len..];
        Some(((read_varint(&mut rest) as usize).checked_sub(1)?, rest))
    }

    #[inline]
    fn add_distinct_value(
        &self,
        (aggregate_index, value): (usize, &[u8]),
        accumulators: &mut Accumulators,
        group: usize,
    ) {
        let signature = &self.aggregates[aggregate_index].signature;
        // `value` is not decoded for count, which ignores it and may have several arguments encoded in it.
        let value = if signature.name == "count" {
            Value::Boolean(true)
        } else {
            decode_distinct_value(value, signature.input_type)
        };
        accumulators[aggregate_index].add_row(group, &[value], 1);
    }

    fn create_carried_group(&self, key: &[u8]) -> CarriedGroup {
        let mut accumulators = self.create_accumulators();
        accumulators.iter_mut().for_each(|accumulator| accumulator.resize(1));
        CarriedGroup { key: key.into(), accumulators }
    }
}

impl BatchGroups {
    fn merge_records(
        &mut self,
        aggregation: &Aggregation,
        Batch { block, spans, keys, key_boundaries, .. }: &mut Batch,
    ) {
        RecordKeyOrder.encode(block, spans, keys);
        if aggregation.has_distinct {
            compute_key_boundaries(keys, key_boundaries, |key| aggregation.group_key_len(key));
        } else {
            compute_whole_key_boundaries(keys, key_boundaries);
        }
        let group_count = key_boundaries.iter().filter(|&&boundary| boundary == KeyBoundary::NEW_GROUP).count();
        self.record_indices.resize(group_count, 0);
        self.serialized_states.clear();
        for accumulator in &mut self.accumulators {
            accumulator.resize(0);
            accumulator.resize(group_count);
        }
        let mut group = u32::MAX;
        let mut group_key_len = 0;
        for (record_index, &boundary) in key_boundaries.iter().enumerate() {
            group = group.wrapping_add(u32::from(boundary == KeyBoundary::NEW_GROUP));
            self.record_indices[group as usize] = record_index as u32;
            if aggregation.has_distinct && boundary == KeyBoundary::NEW_GROUP {
                group_key_len = aggregation.group_key_len(keys.padded(record_index));
            }
            match aggregation.parse_distinct_record(keys.padded(record_index).0, group_key_len) {
                // Record 0 is deferred to `carry_over`, which knows whether it duplicates the previous batch's last
                // record.
                Some(_) if boundary == KeyBoundary::SAME_KEY || record_index == 0 => {}
                Some(distinct) => aggregation.add_distinct_value(distinct, &mut self.accumulators, group as usize),
                None => {
                    let mut payload = block.rows.get(record_index);
                    read_length_prefixed(&mut payload);
                    self.serialized_states.push(SerializedState {
                        group,
                        offset: block.rows.bounds[record_index + 1] - payload.len() as u32,
                    });
                }
            }
        }
        self.accumulators
            .iter_mut()
            .for_each(|accumulator| accumulator.merge_batch(&block.rows.data, &mut self.serialized_states));
    }

    fn merge_group_into(&self, target: &mut CarriedGroup, group: usize) {
        let mut serialized = Buffer::default();
        let mut cursor = [SerializedState { group: 0, offset: 0 }];
        self.accumulators.iter().for_each(|accumulator| accumulator.serialize(group, &mut serialized));
        target.accumulators.iter_mut().for_each(|accumulator| accumulator.merge_batch(&serialized, &mut cursor));
    }

    /// Runs in the ordered section, and makes this batch's last group the open group. Returns the previous open group
    /// if it has ended, and the index range of the groups that are complete within this batch.
    fn carry_over(
        &mut self,
        aggregation: &Aggregation,
        CarryState { previous_key, open_group }: &mut CarryState,
        batch: &mut Batch,
    ) -> (Option<CarriedGroup>, Range<usize>) {
        let mut complete_range = 0..self.record_indices.len();
        let keys: &ByteStrings = &batch.keys;
        previous_key.fix_first_boundary(keys, &mut batch.key_boundaries, |key| aggregation.group_key_len(key));
        if batch.key_boundaries.first().is_some_and(|&boundary| boundary != KeyBoundary::SAME_KEY)
            && let Some(distinct) =
                aggregation.parse_distinct_record(keys.padded(0).0, aggregation.group_key_len(keys.padded(0)))
        {
            aggregation.add_distinct_value(distinct, &mut self.accumulators, 0);
        }
        match (open_group.as_mut(), batch.key_boundaries.first()) {
            (Some(open_group), Some(&boundary)) if boundary != KeyBoundary::NEW_GROUP => {
                if let Some(first_group) = complete_range.next() {
                    self.merge_group_into(open_group, first_group);
                }
            }
            // An aggregation without group keys returns one row even for an empty input.
            (None, None) if aggregation.keys.is_empty() && batch.is_last => {
                *open_group = Some(aggregation.create_carried_group(&[]))
            }
            _ => {}
        }
        let closed_group = if batch.is_last || !complete_range.is_empty() { open_group.take() } else { None };
        if !batch.is_last
            && let Some(last_group) = complete_range.next_back()
        {
            self.merge_group_into(
                open_group.insert(aggregation.create_carried_group(keys.get(self.record_indices[last_group] as usize))),
                last_group,
            );
        }
        (closed_group, complete_range)
    }
}

impl FinalAggregate {
    pub fn new(aggregation: Arc<Aggregation>, output: AggregateOutput) -> Self {
        Self { key_printer: KeyPrinter::new(&aggregation.keys, &output.dialect), aggregation, output }
    }

    /// Replaces the rows of `batch` with those of the groups that have `keys`, whose states are final.
    pub fn write_all_groups(&self, keys: &ByteStrings, accumulators: &Accumulators, batch: &mut Batch) {
        let groups = keys.iter_padded().enumerate().map(|(group, key)| CompleteGroup { key, accumulators, group });
        self.write_groups(groups, batch);
    }

    fn write_groups<'a>(&self, groups: impl Iterator<Item = CompleteGroup<'a>>, batch: &mut Batch) {
        if self.output.is_typed {
            return self.build_columns(&Vec::from_iter(groups), &mut batch.block);
        }
        batch.scratch_rows.clear();
        for CompleteGroup { key, accumulators, group } in groups {
            if let Err(error) = self.write_row(key, accumulators, group, &mut batch.scratch_rows.data) {
                batch.block.deferred_error = Some(error);
                batch.scratch_rows.truncate(batch.scratch_rows.len());
                break;
            }
            batch.scratch_rows.finish_item();
        }
        batch.swap_in_scratch_rows();
    }

    #[cold]
    fn add_group_context(&self, error: Error, key: (&[u8], usize)) -> Error {
        let mut fields = Buffer::default();
        match self.key_printer.print(key, &mut fields).map(|()| fields.split_last()) {
            Ok(Some((_delimiter, keys))) => error.context(format_args!("group {}", quote_value(keys))),
            _ => error,
        }
    }

    #[inline]
    fn write_row(
        &self,
        key: (&[u8], usize),
        accumulators: &Accumulators,
        group: usize,
        out: &mut Buffer,
    ) -> Result<()> {
        self.key_printer.print(key, out)?;
        for accumulator in accumulators {
            let value = accumulator.evaluate(group).map_err(|error| self.add_group_context(error, key))?;
            self.output.dialect.write_value(&value, out)?;
            out.push(self.output.dialect.delimiter);
        }
        out.truncate(out.len() - 1);
        out.push(b'\n');
        Ok(())
    }

    /// Replaces the rows of `block` with one typed row for each of `groups`, up to the first whose result is an error.
    fn build_columns(&self, mut groups: &[CompleteGroup], block: &mut Block) {
        let Aggregation { keys, aggregates, .. } = &*self.aggregation;
        let arena = Bump::new();
        let mut remaining_keys = Vec::from_iter(groups.iter().map(|group| group.key.0));
        let mut arrays =
            Vec::from_iter(keys.iter().map(|key| Array::from(decode_column(key, &mut remaining_keys, &arena))));
        for (aggregate_index, aggregate) in aggregates.iter().enumerate() {
            let mut results = Array::default();
            // Only the first group may have been carried over, in accumulators of its own.
            for run in groups.chunk_by(|a, b| std::ptr::eq(a.accumulators, b.accumulators)) {
                let CompleteGroup { accumulators, group, .. } = run[0];
                let ty = aggregate.signature.result_type.unwrap_or(Type::String);
                let (values, error) = accumulators[aggregate_index].evaluate_batch(group..group + run.len(), ty);
                results.append(values);
                if let Some(error) = error {
                    block.deferred_error = Some(self.add_group_context(error, groups[results.len()].key));
                    groups = &groups[..results.len()];
                    break;
                }
            }
            arrays.push(results);
        }
        block.set_columns(Arc::new(ArrayColumns(arrays)), groups.len());
    }
}
