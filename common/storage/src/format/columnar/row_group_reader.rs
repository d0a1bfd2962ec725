//! Reads the batches of one row group, on any number of workers.
//!
//! A flat Parquet column or struct field is read page by page, and only once a batch's rows are needed from it. The other
//! columns are divided among decoders, which produce every batch as Arrow arrays. Each paged column and each decoder has a mutex,
//! so several cores share one row group while only about one page of each column is in memory. A worker that finds a
//! mutex locked works on another column instead, or starts a later row group.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use arrow_array::{ArrayRef, RecordBatch};
use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::runtime::cleanup::report_panic_as;
use hpipe_core::runtime::lock;
use hpipe_core::runtime::tuning::get_tuning;

use super::paged_column::{PageRun, PagedColumn};
use super::row_groups::Decoder;
use super::scan::Scan;
use crate::format::StorageFormat;

/// The estimated size of one decoded value, excluding variable-length data.
const ESTIMATED_VALUE_BYTES: usize = 8;

pub fn create_read_error(name: &str, storage: StorageFormat, section: &str) -> Error {
    failure!("{name}: cannot read {section} of this {storage} file")
}

/// Runs `decode`, which calls a library on the file's bytes. An error or a panic in it is reported as `read_error`.
pub fn run_decoder<T>(read_error: &Error, decode: impl FnOnce() -> Result<T>) -> Result<T> {
    /// The libraries report a missing feature only in the text of an error.
    const UNSUPPORTED_MARKERS: [&str; 6] = ["nyi", "unsupported", "not supported", "not yet", "disabled", "encrypt"];
    let corruption_error = read_error.clone().hint("it may be corrupt or truncated");
    report_panic_as(&corruption_error, decode).map_err(|error| {
        let text = error.to_string().to_lowercase();
        match UNSUPPORTED_MARKERS.iter().any(|marker| text.contains(marker)) {
            true => read_error.clone().hint("it uses a feature that hpipe does not support").hint(error),
            false => corruption_error.hint(error),
        }
    })
}

pub type LaterGroups = Arc<[Weak<RowGroupReader>]>;

/// One row group that is being read.
pub struct RowGroupReader {
    pub scan: Arc<Scan>,
    group_index: usize,
    row_count: usize,
    rows_per_batch: usize,
    /// For each of `Scan::leaves`, its reader if it can be read page by page.
    pub paged_leaves: Vec<Option<Mutex<PagedColumn>>>,
    /// One reader for each projected column.
    pub column_readers: Vec<ColumnReader>,
    subset_decoders: Vec<Mutex<SubsetDecoder>>,
    finished_batches: Mutex<FinishedBatches>,
    pub read_error: Error,
}

pub enum ColumnReader {
    /// The index of the column in `paged_leaves`.
    Paged(usize),
    /// The index of the column among those of all `subset_decoders`.
    Decoded(usize),
    /// A struct with paged fields. It is decoded whole only if a batch needs more than those.
    OnDemand(Mutex<SubsetDecoder>),
}

/// The batches that have been dropped.
#[derive(Default)]
struct FinishedBatches {
    /// Every batch before this index is finished.
    first_unfinished: usize,
    later_indices: BTreeSet<usize>,
}

/// The decoder of a subset of the projected columns.
#[derive(Default)]
pub struct SubsetDecoder {
    columns: Vec<usize>,
    decoder: Option<Decoder>,
    decoded_batch_count: usize,
    /// Decoded batches that no worker has taken yet, by batch index. Decoding is sequential, so a request for one batch
    /// also decodes all earlier batches.
    buffered_batches: BTreeMap<usize, Result<RecordBatch>>,
    /// The first decoding error, which is also returned for every later batch.
    error: Option<Error>,
}

impl RowGroupReader {
    pub fn new(
        scan: &Arc<Scan>,
        group_index: usize,
        row_count: usize,
        max_batch_bytes: usize,
        max_decoders: usize,
    ) -> Self {
        let Scan { row_groups, projected_columns, .. } = &**scan;
        let row_bytes = row_groups.estimate_sizes(group_index, projected_columns).decoded_bytes / row_count.max(1)
            + ESTIMATED_VALUE_BYTES * projected_columns.len();
        let create_decoder =
            |columns: &[usize]| Mutex::new(SubsetDecoder { columns: columns.to_vec(), ..SubsetDecoder::default() });
        let paged_leaves = Vec::from_iter(scan.leaves.iter().map(|leaf| {
            row_groups.create_paged_column(group_index, leaf.column, leaf.offset, leaf.ty).map(Mutex::new)
        }));
        let mut decoded_columns = Vec::new();
        let mut column_readers = Vec::new();
        for &column in projected_columns {
            column_readers.push(match scan.find_leaves(column).find(|&index| paged_leaves[index].is_some()) {
                Some(index) if scan.leaves[index].path.is_empty() => ColumnReader::Paged(index),
                Some(_) => ColumnReader::OnDemand(create_decoder(&[column])),
                None => {
                    decoded_columns.push(column);
                    ColumnReader::Decoded(decoded_columns.len() - 1)
                }
            });
        }
        Self {
            scan: scan.clone(),
            group_index,
            row_count,
            rows_per_batch: (max_batch_bytes / row_bytes.max(1)).clamp(1, get_tuning().block_rows),
            paged_leaves,
            column_readers,
            subset_decoders: decoded_columns
                .chunks(decoded_columns.len().div_ceil(max_decoders).max(1))
                .map(create_decoder)
                .collect(),
            finished_batches: Mutex::default(),
            read_error: create_read_error(&scan.name, scan.storage, &format!("row group {}", group_index + 1)),
        }
    }

    pub fn get_batch_rows(&self, batch_index: usize) -> Range<usize> {
        batch_index * self.rows_per_batch..self.row_count.min((batch_index + 1) * self.rows_per_batch)
    }

    /// Opens the paged columns that are likely to be read. Opening a remote one starts to fetch it, so that the requests
    /// overlap.
    pub fn open_paged_columns(&self) {
        let is_any_used = self.scan.leaves.iter().any(|leaf| leaf.is_used.load(Relaxed));
        for mut column in self.iter_paged_columns(!is_any_used).filter_map(|column| column.try_lock().ok()) {
            report_panic_as(&self.read_error, || column.open());
        }
    }

    /// Iterates over the paged columns that a batch has read, and also the other top-level ones if `includes_unused`.
    fn iter_paged_columns(&self, includes_unused: bool) -> impl Iterator<Item = &Mutex<PagedColumn>> {
        let leaves = self.paged_leaves.iter().zip(&self.scan.leaves);
        leaves
            .filter(move |(_, leaf)| (includes_unused && leaf.path.is_empty()) || leaf.is_used.load(Relaxed))
            .filter_map(|(column, _)| column.as_ref())
    }

    /// Releases the pages and arrays of the batch, once all earlier batches are finished too.
    pub fn finish_batch(&self, batch_index: usize) {
        let FinishedBatches { first_unfinished, later_indices } = &mut *lock(&self.finished_batches);
        later_indices.insert(batch_index);
        while later_indices.remove(first_unfinished) {
            *first_unfinished += 1;
        }
    }

    /// Returns the pages of `column` for the rows of the batch.
    pub fn read_pages(
        &self,
        column: &Mutex<PagedColumn>,
        batch_index: usize,
        later_groups: &[Weak<Self>],
    ) -> Result<PageRun> {
        loop {
            if let Ok(mut column) = column.try_lock() {
                return self.load_pages(&mut column, batch_index);
            }
            let has_worked = self.try_load_other_column(batch_index)
                || later_groups.iter().filter_map(Weak::upgrade).any(|group| group.try_load_other_column(0));
            if !has_worked {
                return self.load_pages(&mut lock(column), batch_index);
            }
        }
    }

    fn load_pages(&self, column: &mut PagedColumn, batch_index: usize) -> Result<PageRun> {
        let first_needed_row = lock(&self.finished_batches).first_unfinished * self.rows_per_batch;
        run_decoder(&self.read_error, || column.load_pages(self.get_batch_rows(batch_index), first_needed_row))
    }

    /// Loads the batch's pages of one unlocked column that lacks them. Returns whether there was such a column.
    fn try_load_other_column(&self, batch_index: usize) -> bool {
        let end_row = self.get_batch_rows(batch_index).end;
        let mut unlocked_columns = self.iter_paged_columns(false).filter_map(|column| column.try_lock().ok());
        // The column retains the pages, or the error.
        let column = unlocked_columns.find(|column| column.needs_read(end_row));
        column.map(|mut column| self.load_pages(&mut column, batch_index)).is_some()
    }

    /// Returns one array for each column that is not paged.
    pub fn decode_arrays(&self, batch_index: usize, later_groups: &[Weak<Self>]) -> Result<Vec<ArrayRef>> {
        let mut arrays = vec![Vec::new(); self.subset_decoders.len()];
        let mut pending_decoders = Vec::from_iter(0..self.subset_decoders.len());
        while let Some(&first_index) = pending_decoders.first() {
            let free_decoder =
                pending_decoders.iter().find_map(|&index| Some((index, self.subset_decoders[index].try_lock().ok()?)));
            if free_decoder.is_none()
                && later_groups.iter().filter_map(Weak::upgrade).any(|group| group.try_start_decoder())
            {
                continue;
            }
            let (index, mut subset) =
                free_decoder.unwrap_or_else(|| (first_index, lock(&self.subset_decoders[first_index])));
            arrays[index] = self.take_arrays(&mut subset, batch_index)?;
            pending_decoders.retain(|&other| other != index);
        }
        Ok(arrays.concat())
    }

    /// Decodes the first batch of one unlocked decoder that has not started. Returns whether such a decoder was found.
    fn try_start_decoder(&self) -> bool {
        let unstarted = self
            .subset_decoders
            .iter()
            .find_map(|subset| subset.try_lock().ok().filter(|subset| subset.decoded_batch_count == 0));
        match unstarted {
            Some(mut subset) if self.row_count > 0 => {
                report_panic_as(&self.read_error, || self.buffer_next_batch(&mut subset));
                true
            }
            _ => false,
        }
    }

    /// Returns the batch's array of each column of `subset`. Each batch may be taken once.
    pub fn take_arrays(&self, subset: &mut SubsetDecoder, batch_index: usize) -> Result<Vec<ArrayRef>> {
        let first_unfinished = lock(&self.finished_batches).first_unfinished;
        run_decoder(&self.read_error, || {
            while subset.decoded_batch_count <= batch_index {
                self.buffer_next_batch(subset);
                subset.buffered_batches = subset.buffered_batches.split_off(&first_unfinished);
            }
            let batch = subset.buffered_batches.remove(&batch_index).expect("each batch is taken once")?;
            let (expected_count, row_count) = (self.get_batch_rows(batch_index).len(), batch.num_rows());
            if row_count != expected_count {
                return Err(failure!(
                    "a column has the wrong number of values: expected {expected_count}, found {row_count}"
                ));
            }
            Ok(batch.columns().to_vec())
        })
    }

    fn buffer_next_batch(&self, subset: &mut SubsetDecoder) {
        let batch_result = match &subset.error {
            Some(error) => Err(error.clone()),
            None => self.decode_next_batch(subset),
        };
        subset.error = batch_result.as_ref().err().cloned();
        subset.buffered_batches.insert(subset.decoded_batch_count, batch_result);
        subset.decoded_batch_count += 1;
    }

    fn decode_next_batch(&self, subset: &mut SubsetDecoder) -> Result<RecordBatch> {
        let decoder = match &mut subset.decoder {
            Some(decoder) => decoder,
            none => {
                let row_groups = &self.scan.row_groups;
                none.insert(row_groups.create_decoder(self.group_index, &subset.columns, self.rows_per_batch)?)
            }
        };
        decoder.next().unwrap_or_else(|| Err(failure!("a column has too few values")))
    }
}
