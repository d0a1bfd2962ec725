//! The operators that assign each row its file ID, `partition_id * reducer_count + reducer`, in `Batch::destinations`.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::key::hash::RowHasher;
use hpipe_core::key::{KeyEncoder, KeySet, RowOrdering};
use hpipe_core::row::convert::convert_batch;
use hpipe_core::row::{
    Batch, Field, FieldRewriter, Format, Operator, OperatorContext, Projection, Row, Stream, rejects,
};
use hpipe_core::runtime::buffer::{Buffer, copy_padded, load_prefix};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_storage::input::enforce_field_count;

use super::frequent_keys::count_frequent_keys;
use super::partition::NO_DATA_COLUMN_MESSAGE;
use super::registry::PartitionRegistry;
use super::{Routing, Shuffle};
use crate::sort::{KeyBoundary, PreviousKey, compute_key_boundaries, sort_rows};

/// The length of the tag, a big-endian file ID that is prepended to a row.
pub const TAG_LEN: usize = 4;

/// A per-worker cache from the raw values of the dynamic partition columns to partition IDs.
#[derive(Default)]
struct PartitionCache {
    values: KeySet,
    /// The partition ID for each key of `values`.
    partition_ids: Vec<u32>,
    /// Scratch space: for each row of the block, the index of its key in `values`.
    key_indexes: Vec<u32>,
}

struct Router {
    shuffle: Arc<Shuffle>,
    partitions: Arc<PartitionRegistry>,
    projection: Projection,
    dynamic_fields: Vec<Field>,
    hasher: Option<RowHasher>,
}

impl Operator for Router {
    type Local = PartitionCache;
    /// For round-robin routing: the reducer of the next row.
    type Ordered = u32;

    fn process(&self, batch: &mut Batch, cache: &mut PartitionCache, context: &mut OperatorContext<u32>) -> Result<()> {
        let Self { shuffle, partitions, projection, dynamic_fields, hasher } = self;
        let Batch { block, spans, destinations: file_ids, keys: values, .. } = batch;
        let reducer_count = shuffle.reducer_count;
        let fixed_reducer = if let Routing::Fixed(reducer) = shuffle.routing { reducer } else { 0 };
        file_ids.clear();
        values.clear();
        projection.for_each_row(block, spans, |row| {
            file_ids
                .push(hasher.as_ref().map_or(Ok(fixed_reducer), |hasher| hasher.compute_bucket(row, reducer_count))?);
            if !dynamic_fields.is_empty() {
                push_partition_values(row, dynamic_fields, &mut values.data);
                values.finish_item();
            }
            Ok(())
        });
        block.disable_rejects();
        if shuffle.routing == Routing::RoundRobin && reducer_count > 1 {
            let first_reducer = context.in_order(|next_reducer| {
                Ok(std::mem::replace(next_reducer, (*next_reducer + file_ids.len() as u32) % reducer_count))
            })?;
            let round_robin = (first_reducer..reducer_count).chain((0..reducer_count).cycle());
            for (file_id, reducer) in file_ids.iter_mut().zip(round_robin) {
                *file_id = reducer;
            }
        }
        cache.values.insert_all(values, &mut cache.key_indexes);
        for (row, &key_index) in cache.key_indexes.iter().enumerate() {
            if key_index as usize == cache.partition_ids.len() {
                let fields = values.get(row).split(|&byte| byte == b'\n').take(dynamic_fields.len());
                let decoded_values: Vec<_> =
                    fields.map(|field| shuffle.input_format.dialect.decode_text(field)).collect();
                let path = shuffle.partitioning.build_path(&decoded_values, shuffle.input_format.lenient);
                cache
                    .partition_ids
                    .push(partitions.get_or_register(path.map_err(|error| block.attach_location(row, error))?)?);
            }
            file_ids[row] += cache.partition_ids[key_index as usize] * reducer_count;
        }
        Ok(())
    }
}

/// Maps file IDs to the shuffle partitions that carry rows between machines.
struct ShufflePartitioner {
    partitions: Arc<PartitionRegistry>,
    reducer_count: u32,
    shuffle_partition_count: u32,
}

impl Operator for ShufflePartitioner {
    /// The shuffle partition of each table partition.
    type Local = Vec<u32>;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, shuffle_partitions: &mut Vec<u32>, _: &mut OperatorContext<()>) -> Result<()> {
        for file_id in &mut batch.destinations {
            while self.reducer_count == 1 && shuffle_partitions.len() <= *file_id as usize {
                let hash = foldhash::quality::FixedState::default()
                    .hash_one(self.partitions.get_path(shuffle_partitions.len() as u32));
                shuffle_partitions.push((hash % u64::from(self.shuffle_partition_count)) as u32);
            }
            *file_id = if self.reducer_count == 1 {
                shuffle_partitions[*file_id as usize]
            } else {
                *file_id % self.reducer_count
            };
        }
        Ok(())
    }
}

impl Shuffle {
    /// Stores each row's file ID in `Batch::destinations`, without modifying the rows.
    pub(super) fn route_rows(self: &Arc<Self>, rows: Stream, partitions: &Arc<PartitionRegistry>) -> Stream {
        let mut projection = Projection::new(&self.input_format);
        let dynamic_fields =
            self.partitioning.dynamic_column_indexes.iter().map(|&column| projection.add_column(column)).collect();
        let hasher = match &self.routing {
            Routing::Hash(buckets) => Some(RowHasher::new(buckets.hash, &buckets.keys, &mut projection)),
            _ => None,
        };
        let rows = if rejects::is_enabled() { self.reject_invalid_rows(rows) } else { rows };
        let rows = rows.apply(Router {
            shuffle: self.clone(),
            partitions: partitions.clone(),
            projection,
            dynamic_fields,
            hasher,
        });
        match &self.routing {
            Routing::Hash(buckets) if STATS.has_details() => {
                count_frequent_keys(rows, &self.input_format, &buckets.keys)
            }
            _ => rows,
        }
    }

    /// Rejects the rows that the sort or the table's schema would fail at. They must not be routed, because a routed
    /// row makes the write replace its partition.
    fn reject_invalid_rows(&self, mut rows: Stream) -> Stream {
        let mut format = self.input_format.clone();
        let table_columns = if self.script.is_none() { &self.table_schema.columns[..] } else { &[] };
        if self.script.is_none() && self.table_schema.is_exact && !format.schema.is_exact {
            let column_count = table_columns.len() + self.partitioning.dynamic_column_indexes.len();
            let dialect = format.dialect.clone();
            rows = rows.map(move |batch| enforce_field_count(batch, &dialect, column_count, false, true));
        }
        let key_types = self.sort_keys.iter().map(|key| (key.column_index, key.declared_type));
        for (stored_index, ty) in key_types.chain(table_columns.iter().map(|column| column.ty).enumerate()) {
            let index = self.partitioning.to_input_index(stored_index);
            let columns = &mut format.schema.columns;
            columns.resize_with(columns.len().max(index + 1), Default::default);
            columns[index].ty = ty.or(columns[index].ty);
        }
        let mut key_projection = Projection::new(&format);
        for key in &self.sort_keys {
            key_projection.add_column(self.partitioning.to_input_index(key.column_index));
        }
        let rows = rows.map(move |batch| key_projection.locate_fields(&mut batch.block, &mut batch.spans));
        FieldRewriter::for_validation(&format).apply(rows)
    }

    /// Removes the dynamic partition columns, and converts the rows to the storage dialect.
    pub(super) fn convert_to_storage_format(self: &Arc<Self>, routed: Stream) -> Stream {
        let shuffle = self.clone();
        let mut projection = Projection::new(&self.input_format);
        let removed_fields: Vec<Field> = self
            .partitioning
            .get_sorted_dynamic_columns()
            .into_iter()
            .map(|column| projection.add_column(column))
            .collect();
        let data_rows = routed.map(move |batch| {
            if !removed_fields.is_empty() {
                let output = &mut batch.scratch_rows;
                output.clear();
                projection.for_each_row(&mut batch.block, &mut batch.spans, |row| {
                    let has_data_column = row.write_without_fields(&removed_fields, &mut output.data);
                    if !has_data_column {
                        return Err(failure!("{NO_DATA_COLUMN_MESSAGE}"));
                    }
                    output.finish_item();
                    Ok(())
                });
                output.truncate(batch.block.len());
                batch.swap_in_scratch_rows();
                batch.block.reject_trailing_carriage_return();
            }
        });
        let data_rows =
            if self.script.is_none() { self.enforce_table_schema(data_rows, &self.input_format) } else { data_rows };
        data_rows.map(move |batch| {
            convert_batch(
                batch,
                &shuffle.input_format.dialect,
                &shuffle.stored_format.dialect,
                shuffle.stored_format.schema.columns.len(),
            );
            batch.destinations.truncate(batch.block.len());
        })
    }

    /// Fails at the first row that readers would reject under the table's declared schema. `row_format` is the format
    /// of `rows`.
    pub(super) fn enforce_table_schema(&self, rows: Stream, row_format: &Format) -> Stream {
        let mut format = Format { schema: self.table_schema.clone(), ..row_format.clone() };
        for (column_index, column) in format.schema.columns.iter_mut().enumerate() {
            column.representation = row_format
                .schema
                .column(if self.script.is_none() {
                    self.partitioning.to_input_index(column_index)
                } else {
                    column_index
                })
                .representation;
        }
        let column_count = format.schema.columns.len();
        let dialect = format.dialect.clone();
        let lenient = format.lenient;
        let needs_field_count_check = format.schema.is_exact && !row_format.schema.is_exact;
        let rows = if needs_field_count_check {
            rows.map(move |batch| enforce_field_count(batch, &dialect, column_count, lenient, true))
        } else {
            rows
        };
        if lenient && !format.has_nonstandard_numbers() { rows } else { FieldRewriter::for_hive(&format).apply(rows) }
    }

    /// For a distributed engine: stores each row's shuffle partition in `Batch::destinations`, without modifying the
    /// rows. With several reducers, each reducer is one shuffle partition. With a single reducer, table partitions are
    /// hashed across all `shuffle_partition_count` shuffle partitions.
    pub fn assign_shuffle_partitions(self: &Arc<Self>, rows: Stream, shuffle_partition_count: u32) -> Result<Stream> {
        let partitions = PartitionRegistry::new(self, None)?;
        Ok(self.route_rows(rows, &partitions).apply(ShufflePartitioner {
            partitions,
            reducer_count: self.reducer_count,
            shuffle_partition_count,
        }))
    }
}

/// Appends the raw bytes of `fields` to `output`, each followed by a line feed. NULL maps to the same partition as the
/// empty string.
#[inline(always)]
fn push_partition_values(row: Row, fields: &[Field], output: &mut Buffer) {
    for &field in fields {
        if let Some((padded, len)) = row.padded_field(field) {
            output.extend_padded(padded, len);
        }
        output.push(b'\n');
    }
}

pub fn prepend_file_tags(rows: Stream) -> Stream {
    rows.map(|batch| {
        batch.scratch_rows.clear();
        let max_bytes = batch.block.rows.data.len() + batch.block.len() * TAG_LEN;
        batch.scratch_rows.fill(
            max_bytes,
            batch.block.rows.iter_padded().zip(&batch.destinations),
            |((row, len), file_id), buffer| {
                buffer[..TAG_LEN].copy_from_slice(&file_id.to_be_bytes());
                Some(TAG_LEN + copy_padded(&mut buffer[TAG_LEN..], row, len))
            },
        );
        batch.swap_in_scratch_rows();
    })
}

pub fn strip_file_tags(rows: Stream) -> Stream {
    rows.map(|batch| {
        strip_batch_tags(batch);
    })
}

fn strip_batch_tags(batch: &mut Batch) {
    batch.scratch_rows.clear();
    batch.destinations.clear();
    let rows = &batch.block.rows;
    batch.destinations.extend(rows.iter_padded().map(|(row, _)| u32::from_be_bytes(load_prefix(row))));
    batch.scratch_rows.fill(rows.data.len(), rows.iter_padded(), |(row, len), buffer| {
        Some(copy_padded(buffer, &row[TAG_LEN..], len - TAG_LEN))
    });
    batch.swap_in_scratch_rows();
}

/// Adds the number of rows with each file ID to that reducer's statistics.
pub fn count_reducer_rows(rows: Stream) -> Stream {
    rows.map(|batch| {
        for file_run in batch.destinations.chunk_by(u32::eq) {
            STATS.add_reducer_rows(file_run[0] as usize, file_run.len() as u64);
        }
    })
}

/// Sorts each partition, and range-partitions it into `reducer_count` files of about equal size. Rows with equal keys
/// stay in the same file.
pub fn sort_into_ranges(
    rows: Stream,
    encoder: Arc<KeyEncoder>,
    reducer_count: u32,
    resources: &Resources,
) -> Result<Stream> {
    let partition_sizes = Arc::new(Mutex::new(Vec::<u64>::new()));
    let shared_sizes = partition_sizes.clone();
    let measured = rows.map(move |batch| {
        let mut shared_sizes = lock(&shared_sizes);
        let bounds = &batch.block.rows.bounds;
        let mut row = 0;
        for file_run in batch.destinations.chunk_by(u32::eq) {
            let partition_id = (file_run[0] / reducer_count) as usize;
            let partition_count = shared_sizes.len().max(partition_id + 1);
            shared_sizes.resize(partition_count, 0);
            shared_sizes[partition_id] += u64::from(bounds[row + file_run.len()] - bounds[row]);
            row += file_run.len();
        }
    });
    let sorted = sort_rows(prepend_file_tags(measured), encoder.clone(), resources)?;
    let partition_sizes = std::mem::take(&mut *lock(&partition_sizes));
    Ok(sorted.map_in_order(move |batch, context: &mut OperatorContext<(PreviousKey, u64, u32)>| {
        encoder.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
        compute_key_boundaries(&batch.keys, &mut batch.key_boundaries, |_| TAG_LEN);
        strip_batch_tags(batch);
        context.in_order(|(previous_key, assigned_bytes, reducer)| {
            previous_key.fix_first_boundary(&batch.keys, &mut batch.key_boundaries, |_| TAG_LEN);
            let mut partition_size = 0;
            for (row, (file_id, &boundary)) in batch.destinations.iter_mut().zip(&batch.key_boundaries).enumerate() {
                if boundary == KeyBoundary::NEW_GROUP {
                    (*assigned_bytes, *reducer) = (0u64, 0u32);
                }
                if boundary == KeyBoundary::NEW_GROUP || row == 0 {
                    partition_size = u128::from(partition_sizes[(*file_id / reducer_count) as usize]);
                }
                let is_file_full = u128::from(*assigned_bytes) * u128::from(reducer_count)
                    >= u128::from(*reducer + 1) * partition_size;
                *reducer += u32::from(boundary != KeyBoundary::SAME_KEY && is_file_full);
                *file_id += *reducer;
                *assigned_bytes += batch.block.rows.get(row).len() as u64;
            }
            Ok(())
        })
    }))
}
