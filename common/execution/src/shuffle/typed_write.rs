//! Writes typed rows to a Parquet or ORC table that has one unsorted file in each partition, with no conversion to text.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::Result;
use hpipe_core::row::{CombinedColumns, NullColumns, Relation, Schema, SelectedRows, Stream, TypedColumns};
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::Resources;
use hpipe_expr::convert_to_text;
use hpipe_storage::format::ROW_GROUP_SIZE;

use super::registry::PartitionRegistry;
use super::{Routing, Shuffle, WriteSummary};
use crate::buffered::{BufferOptions, BufferedColumns, BufferedRows, stream_columns};

/// Returns a view of only `selected_columns` of `columns`.
fn select_columns(columns: &Arc<dyn TypedColumns>, selected_columns: &[usize]) -> Arc<dyn TypedColumns> {
    let column_origins = selected_columns.iter().map(|&column| (0, column)).collect();
    Arc::new(CombinedColumns { sources: [columns.clone(), Arc::new(NullColumns)], column_origins })
}

impl Shuffle {
    /// Whether `write_columns` supports this shuffle.
    pub fn can_write_columns(&self) -> bool {
        let data_column_count = self.list_data_columns().len();
        self.manifest.format.is_binary()
            && self.reducer_count == 1
            && !matches!(self.routing, Routing::Hash(_))
            && self.script.is_none()
            && self.limit.is_none()
            && self.sort_keys.is_empty()
            && self.hidden_columns.is_empty()
            && !self.input_format.has_nonstandard_numbers()
            && data_column_count > 0
            && self.table_schema.columns.len() == data_column_count
    }

    fn list_data_columns(&self) -> Vec<usize> {
        let is_data_column = |column: &usize| !self.partitioning.dynamic_column_indexes.contains(column);
        (0..self.input_format.schema.columns.len()).filter(is_data_column).collect()
    }

    /// Like `write_files`, for `rows` that may be typed.
    pub fn write_columns(
        self: &Arc<Self>,
        rows: Stream,
        (root, table_name): (&Path, &str),
        resources: &Resources,
    ) -> Result<WriteSummary> {
        let format = self.input_format.clone();
        let write_partition = |partitions: &PartitionRegistry, partition_id, rows, resources: &Resources| {
            let path = root.join(partitions.get_path(partition_id)).join(self.get_file_name(0));
            self.write_file(Relation { format: format.clone(), rows }, &path, table_name, resources)
        };
        if self.partitioning.dynamic_column_indexes.is_empty() {
            let partitions = PartitionRegistry::new(self, Some((root, table_name)))?;
            let row_count = Arc::new(AtomicU64::new(0));
            let counter = row_count.clone();
            let rows = rows.map(move |batch| {
                counter.fetch_add(batch.block.len() as u64, Relaxed);
            });
            let _reservation = resources.pool.reserve(ROW_GROUP_SIZE);
            write_partition(&partitions, 0, rows, resources)?;
            return Ok(self.summarize_write(&partitions, &[row_count.load(Relaxed)]));
        }
        let options = BufferOptions { extra_row_bytes: 2 * size_of::<u32>(), ..BufferOptions::default() };
        let writer_reservation = resources.pool.reserve_spillable();
        let buffered = BufferedRows::collect(Relation { format: format.clone(), rows }, &options, resources)?;
        drop(writer_reservation);
        let BufferedColumns { columns, row_count, reservation: _reservation, .. } = match buffered {
            BufferedRows::Memory(buffered) => buffered,
            BufferedRows::Disk(runs) => return self.write_files(runs.read_all(), root, table_name, resources),
        };
        let columns: Arc<dyn TypedColumns> = Arc::new(columns);
        let partitions = PartitionRegistry::new(self, Some((root, table_name)))?;
        let partition_rows = self.group_rows_by_partition(&columns, row_count, &partitions, resources)?;
        let row_counts = Vec::from_iter(partition_rows.iter().map(|rows| rows.len() as u64));
        let data_columns = select_columns(&columns, &self.list_data_columns());
        let divided_resources = resources.divide_among(partition_rows.len());
        parallel::map(
            self.get_write_concurrency(resources),
            (0..).zip(partition_rows).collect(),
            |(partition_id, rows)| {
                let row_count = rows.len();
                let rows = stream_columns(SelectedRows::create(&data_columns, rows), row_count);
                write_partition(&partitions, partition_id, rows, &divided_resources.for_task())
            },
        )?;
        Ok(self.summarize_write(&partitions, &row_counts))
    }

    /// Returns the indices of each partition's rows, by partition ID.
    fn group_rows_by_partition(
        &self,
        columns: &Arc<dyn TypedColumns>,
        row_count: usize,
        partitions: &Arc<PartitionRegistry>,
        resources: &Resources,
    ) -> Result<Vec<Vec<u32>>> {
        // A partition's directory is named by the text of its values, so only those columns are printed and routed.
        let dynamic_columns = &self.partitioning.dynamic_column_indexes;
        let schema =
            Schema::exact(dynamic_columns.iter().map(|&column| self.input_format.schema.column(column)).collect());
        let mut router = self.clone();
        router.input_format.schema = schema;
        // The routed rows have no data columns.
        router.table_schema = Schema::default();
        router.partitioning.dynamic_column_indexes = (0..dynamic_columns.len()).collect();
        let values = stream_columns(select_columns(columns, dynamic_columns), row_count);
        let values = convert_to_text(values, &router.input_format, resources);
        let mut partition_rows: Vec<Vec<u32>> = Vec::new();
        Arc::new(router).route_rows(values, partitions).for_each(
            resources,
            (0, &mut partition_rows),
            |batch, context| {
                context.in_order(|(next_row, partition_rows)| {
                    for &partition_id in &batch.destinations[..batch.block.len()] {
                        partition_rows.resize_with(partition_rows.len().max(partition_id as usize + 1), Vec::new);
                        partition_rows[partition_id as usize].push(*next_row);
                        *next_row += 1;
                    }
                    Ok(())
                })
            },
        )?;
        Ok(partition_rows)
    }
}
