//! Divides rows into input splits. Split boundaries depend only on the rows, never on block sizes or threads: as in
//! Hadoop, a split contains the rows that start before the next multiple of the split size.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hpipe_core::error::{Error, Result};
use hpipe_core::key::{KeyEncoder, RowOrdering};
use hpipe_core::row::{Batch, Stream};
use hpipe_core::runtime::resources::Resources;

use crate::sort::{KeyBoundary, PreviousKey, compute_whole_key_boundaries};
use crate::spool::{Spool, SpooledRows};

/// The rows of one split.
pub struct SpooledSplit {
    pub rows: Vec<SpooledRows>,
    /// The split's byte range within the whole input.
    pub byte_range: Range<u64>,
}

impl SpooledSplit {
    /// Returns the source file of the rows, if they all come from the same file.
    pub fn find_source_file(&self) -> Option<PathBuf> {
        let mut files = self.rows.iter().map(|rows| rows.source_location.as_ref()?.line_counts.path.as_ref());
        let first_file = files.next()??;
        files.all(|file| file == Some(first_file)).then(|| first_file.clone())
    }
}

pub struct Splitter {
    rows: Stream,
    split_bytes: u64,
    /// If set, adjacent rows with equal keys stay in the same split.
    key_encoder: Option<KeyEncoder>,
    spool: Arc<Spool>,
    resources: Resources,
    state: SplitState,
    /// An input error, which is returned after the splits that were completed before it.
    deferred_error: Option<Error>,
}

#[derive(Default)]
struct SplitState {
    previous_key: PreviousKey,
    current_rows: Vec<SpooledRows>,
    current_byte_range: Range<u64>,
    completed_splits: VecDeque<SpooledSplit>,
}

impl Splitter {
    pub fn new(rows: Stream, split_bytes: usize, key_encoder: Option<KeyEncoder>, resources: &Resources) -> Self {
        Self {
            rows,
            split_bytes: split_bytes as u64,
            key_encoder,
            spool: Spool::new(resources),
            resources: resources.clone(),
            state: SplitState::default(),
            deferred_error: None,
        }
    }

    pub fn next_split(&mut self) -> Result<Option<SpooledSplit>> {
        let Self { rows, split_bytes, key_encoder, spool, resources, state, deferred_error } = self;
        let has_split = AtomicBool::new(!state.completed_splits.is_empty());
        let result = rows.for_each_until(
            resources,
            &mut *state,
            || has_split.load(SeqCst),
            |batch, context| {
                batch.key_boundaries.clear();
                if let Some(key_encoder) = &*key_encoder {
                    key_encoder.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
                    compute_whole_key_boundaries(&batch.keys, &mut batch.key_boundaries);
                }
                if batch.block.deferred_error.is_some() {
                    context.task.cancel_later_tasks();
                }
                context.in_order(|state| {
                    if key_encoder.is_some() {
                        state.previous_key.fix_first_boundary(&batch.keys, &mut batch.key_boundaries, |_| 0);
                    }
                    state.append_batch(batch, *split_bytes, spool)?;
                    has_split.store(!state.completed_splits.is_empty(), SeqCst);
                    Ok(())
                })
            },
        );
        *deferred_error = deferred_error.take().or(result.err());
        match state.completed_splits.pop_front() {
            None => deferred_error.take().map_or(Ok(None), Err),
            split => Ok(split),
        }
    }
}

impl SplitState {
    fn append_batch(&mut self, batch: &mut Batch, split_bytes: u64, spool: &Arc<Spool>) -> Result<()> {
        let row_count = batch.block.len();
        let mut start = 0;
        while start < row_count {
            let rows = &batch.block.rows;
            let remaining_bytes = (self.current_byte_range.start + 1)
                .next_multiple_of(split_bytes)
                .saturating_sub(self.current_byte_range.end);
            let mut end = start
                + rows.bounds[start..rows.len()]
                    .partition_point(|bound| u64::from(bound - rows.bounds[start]) < remaining_bytes);
            while batch.key_boundaries.get(end) == Some(&KeyBoundary::SAME_KEY) {
                end += 1;
            }
            if end > start {
                let data = &rows.data[rows.bounds[start] as usize..rows.bounds[end] as usize];
                self.current_byte_range.end += data.len() as u64;
                let get_location =
                    || batch.block.source_location.as_ref().map(|location| location.slice_rows(start..end));
                self.current_rows.push(if end - start == row_count {
                    spool.store_block(&mut batch.block)
                } else {
                    spool.store_copy(data, get_location())
                }?);
            }
            if end < row_count {
                self.finish_split();
            }
            start = end;
        }
        if batch.is_last && !self.current_byte_range.is_empty() {
            self.finish_split();
        }
        Ok(())
    }

    fn finish_split(&mut self) {
        self.completed_splits.push_back(SpooledSplit {
            rows: std::mem::take(&mut self.current_rows),
            byte_range: self.current_byte_range.clone(),
        });
        self.current_byte_range.start = self.current_byte_range.end;
    }
}
