//! Reads a columnar file as a stream of typed blocks.

use hpipe_core::error::pluralize;
use hpipe_core::row::skip_load;
use hpipe_core::runtime::metrics::record_code_path;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::{Column, LineCounts, SourceLocation, Stream, defer_load};
use hpipe_core::runtime::resources::Resources;

use super::orc_read::OrcFile;
use super::parquet_read::ParquetFile;
use super::row_group_reader::{RowGroupReader, create_read_error, run_decoder};
use super::row_groups::{ChunkSource, RowGroups};
use super::scan::Scan;
use super::typed_batch::read_batch;
use crate::format::{BinaryFile, ReadRequest, StorageFormat};
use crate::store::ByteSource;

const MAX_DECODERS: usize = 32;

pub struct ColumnarFile {
    row_groups: Box<dyn RowGroups>,
    storage: StorageFormat,
    name: String,
}

impl ColumnarFile {
    pub fn open(storage: StorageFormat, source: Arc<dyn ByteSource>, name: &str) -> Result<Self> {
        let row_groups =
            run_decoder(&create_read_error(name, storage, "the footer"), || -> Result<Box<dyn RowGroups>> {
                Ok(if storage == StorageFormat::Orc {
                    Box::new(OrcFile::open(ChunkSource(source))?)
                } else {
                    Box::new(ParquetFile::open(ChunkSource(source))?)
                })
            })?;
        if row_groups.columns().is_empty() && row_groups.get_row_counts().iter().any(|&row_count| row_count > 0) {
            return Err(failure!("{name}: this {storage} file has rows, but no columns"));
        }
        Ok(Self { row_groups, storage, name: name.into() })
    }
}

impl BinaryFile for ColumnarFile {
    fn columns(&self) -> &[Column] {
        self.row_groups.columns()
    }

    fn estimate_row_count(&self) -> usize {
        self.row_groups.get_row_counts().into_iter().fold(0, usize::saturating_add)
    }

    fn read(self: Box<Self>, request: ReadRequest, resources: &Resources) -> Stream {
        let projected_columns = request.list_stored_columns();
        let ReadRequest { columns: sources, filter, split, needs_only_extremes } = request;
        let row_counts = self.row_groups.get_row_counts();
        let sizes = (0..row_counts.len()).map(|group| self.row_groups.estimate_sizes(group, &projected_columns));
        let (decoder_bytes, is_held_to_end) =
            sizes.map(|size| (size.decoder_bytes, size.is_held_to_end)).max().unwrap_or_default();
        let held_group_count = if is_held_to_end && resources.thread_count > 1 { row_counts.len().min(2) } else { 1 };
        // Decoded batches and the allocator's overhead add about a third.
        let peak_bytes = decoder_bytes * held_group_count + decoder_bytes / 3;
        let consumer = format_args!("{}: decoding {}", self.name, pluralize(projected_columns.len(), "column"));
        if let Err(error) = resources.validate_fixed_need(peak_bytes, consumer) {
            return Stream::new(move |_, _| Err(error.clone().hint("raise -S, or select fewer columns")));
        }
        let group_count = row_counts.len() as u64;
        let is_in_split = move |group: usize| {
            split
                .as_ref()
                .is_none_or(|(byte_range, file_size)| byte_range.contains(&(file_size / group_count * group as u64)))
        };
        let line_counts = Arc::new(LineCounts { file_name: self.name.clone(), ..LineCounts::default() });
        let max_batch_bytes = resources.max_batch_bytes();
        let max_decoders = if resources.thread_count == 1 { 1 } else { MAX_DECODERS };
        let Self { row_groups, storage, name } = *self;
        let scan = Arc::new(Scan::new(row_groups, (storage, name), sources, projected_columns));
        if needs_only_extremes && let Some(blocks) = read_extremes(&scan, &row_counts, &is_in_split) {
            return blocks;
        }
        let prefetch_group_count =
            (resources.read_ahead_bytes() / decoder_bytes.max(1)).min(resources.thread_count - 1);
        // Yields the row count of each row group, and its reader unless the group is skipped.
        let mut remaining_groups = row_counts.into_iter().enumerate().map(move |(group_index, row_count)| {
            let is_selected = is_in_split(group_index)
                && filter
                    .as_ref()
                    .is_none_or(|filter| filter.may_match(&|column, ty| scan.get_value_range(group_index, column, ty)));
            (
                row_count,
                is_selected.then(|| {
                    Arc::new(RowGroupReader::new(&scan, group_index, row_count, max_batch_bytes, max_decoders))
                }),
            )
        });
        let mut queued_groups = VecDeque::new();
        // The row group that is being read, and the index of its next batch.
        let mut current_group: Option<(Arc<RowGroupReader>, usize)> = None;
        let mut block_indices = 0..;
        let mut later_groups = Arc::<[Weak<RowGroupReader>]>::default();
        let rows = Stream::new(move |batch, _| {
            loop {
                let block = block_indices.next().unwrap_or_default();
                if let Some((group, next_batch_index)) = &mut current_group
                    && !group.get_batch_rows(*next_batch_index).is_empty()
                {
                    let batch_index = *next_batch_index;
                    *next_batch_index += 1;
                    let group = group.clone();
                    let later_groups = later_groups.clone();
                    let row_count = group.get_batch_rows(batch_index).len();
                    line_counts.record_line_count(block, row_count);
                    batch.block.source_location = Some(SourceLocation::new(line_counts.clone(), block));
                    return defer_load(move |batch, _| {
                        batch.block.set_columns(read_batch(group, batch_index, later_groups)?, row_count);
                        Ok(())
                    });
                }
                queued_groups.extend(remaining_groups.by_ref().take(prefetch_group_count + 1 - queued_groups.len()));
                let Some((row_count, group)) = queued_groups.pop_front() else { return Ok(None) };
                line_counts.record_line_count(block, if group.is_some() { 0 } else { row_count });
                later_groups =
                    queued_groups.iter().filter_map(|(_, group)| group.as_ref().map(Arc::downgrade)).collect();
                current_group = group.map(|group| (group, 0));
            }
        });
        rows.with_reservation(resources.pool.reserve(peak_bytes.max(decoder_bytes * (1 + prefetch_group_count))))
    }
}

/// Returns a block of minimums and maximums for each row group that `is_selected`, unless one lacks such statistics.
fn read_extremes(scan: &Scan, row_counts: &[usize], is_selected: impl Fn(usize) -> bool) -> Option<Stream> {
    let groups = (0..row_counts.len()).filter(|&group| row_counts[group] > 0 && is_selected(group));
    let mut blocks = groups.map(|group| scan.read_extremes(group)).collect::<Option<Vec<_>>>()?.into_iter();
    record_code_path("minimums and maximums from statistics");
    Some(Stream::new(move |batch, _| {
        let Some(columns) = blocks.next() else { return Ok(None) };
        batch.block.set_columns(Arc::new(columns), 2);
        skip_load()
    }))
}
