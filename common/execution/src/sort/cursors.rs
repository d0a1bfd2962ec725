//! The input cursors of a merge. Each buffers rows and their encoded keys, up to a memory quota.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hpipe_core::error::{Error, Result};
use hpipe_core::key::RowOrdering;
use hpipe_core::key::encoding::compare_keys;
use hpipe_core::row::{Batch, OperatorContext, Stream};
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::lock;
use hpipe_core::runtime::parallel::{self, POLL_INTERVAL, PerWorker, TaskContext};
use hpipe_core::runtime::resources::{KB, MB, Resources};

use super::entry::PaddedKey;
use super::validate_order;

/// Recycled pairs of a row buffer and a key buffer.
type BufferPool = Arc<Mutex<Vec<[ByteStrings; 2]>>>;

/// A block of rows with their encoded keys. Dropping it returns both buffers to `buffer_pool`.
pub struct KeyedBlock {
    pub rows: ByteStrings,
    pub keys: ByteStrings,
    buffer_pool: BufferPool,
}

impl KeyedBlock {
    fn last_key(&self) -> PaddedKey<'_> {
        self.keys.padded(self.keys.len() - 1)
    }
}

impl Drop for KeyedBlock {
    fn drop(&mut self) {
        let buffers = [std::mem::take(&mut self.rows), std::mem::take(&mut self.keys)];
        // Buffers that are less than 1/3 used are freed: oversized ones, left by rows of other lengths, would otherwise
        // accumulate in the pool.
        let used_bytes: usize = buffers.iter().map(|buffer| buffer.data.len() + buffer.len() * 4).sum();
        if buffers.iter().map(ByteStrings::memory_size).sum::<usize>() <= used_bytes * 3 {
            lock(&self.buffer_pool).push(buffers);
        }
    }
}

#[derive(Clone)]
pub struct BlockSlice {
    pub block: Arc<KeyedBlock>,
    pub rows: Range<usize>,
}

impl BlockSlice {
    pub fn byte_size(&self) -> usize {
        let get_data_len = |items: &ByteStrings| (items.bounds[self.rows.end] - items.bounds[self.rows.start]) as usize;
        get_data_len(&self.block.rows) + get_data_len(&self.block.keys) + self.rows.len() * 8
    }

    /// The slice's proportional part of its block's allocation. It can be many times `byte_size` if the buffers
    /// previously held shorter rows.
    fn allocated_bytes(&self) -> usize {
        let KeyedBlock { rows, keys, .. } = &*self.block;
        ((rows.memory_size() + keys.memory_size()) * self.rows.len()).div_ceil(rows.len())
    }
}

/// Returns, for each slice, the end index of the rows that sort before `key`. Rows equal to `key` are included in the
/// first `inclusive_slice_count` slices and excluded in the others.
///
/// The binary searches are interleaved, so that their cache misses overlap.
pub fn find_partition_points(slices: &[BlockSlice], key: PaddedKey, inclusive_slice_count: usize) -> Vec<usize> {
    let is_before = |slice_index: usize, row: usize| {
        (compare_keys(slices[slice_index].block.keys.padded(row), key) as i8)
            < i8::from(slice_index < inclusive_slice_count)
    };
    let mut ends = Vec::with_capacity(slices.len());
    let mut active_searches = Vec::new();
    for (slice_index, slice) in slices.iter().enumerate() {
        let Range { start, end } = slice.rows;
        let is_first_before = is_before(slice_index, start);
        let is_last_before = is_first_before && is_before(slice_index, end - 1);
        ends.push(if is_last_before { end } else { start + usize::from(is_first_before) });
        if is_first_before && !is_last_before {
            active_searches.push((slice_index, end - 1));
        }
    }
    loop {
        active_searches.retain(|&(slice_index, search_end)| ends[slice_index] < search_end);
        if active_searches.is_empty() {
            return ends;
        }
        for &(slice_index, search_end) in &active_searches {
            prefetch(slices[slice_index].block.keys.padded(ends[slice_index].midpoint(search_end)).0, 0);
        }
        for (slice_index, search_end) in &mut active_searches {
            let middle = ends[*slice_index].midpoint(*search_end);
            (ends[*slice_index], *search_end) = select_unpredictable(
                is_before(*slice_index, middle),
                (middle + 1, *search_end),
                (ends[*slice_index], middle),
            );
        }
    }
}

struct Cursor {
    /// `None` after the end of the input, or after an error.
    rows: Option<Stream>,
    /// The error that ended the input. It is returned only after all earlier rows have been emitted, so that `--limit`
    /// can end the merge first.
    deferred_error: Option<Error>,
    buffered: Vec<BlockSlice>,
}

impl Cursor {
    fn buffered_bytes(&self) -> usize {
        self.buffered.iter().map(BlockSlice::allocated_bytes).sum()
    }
}

pub struct Cursors {
    cursors: Vec<Mutex<Cursor>>,
    pub size_hint: u64,
    /// The indexes of the inputs to refill before the next round.
    refill_queue: Mutex<Vec<usize>>,
    quota_bytes: usize,
    resources: Resources,
    buffer_pool: BufferPool,
    worker_batches: PerWorker<Vec<Batch>>,
}

impl Cursors {
    /// Returns the number of bytes that each of `input_count` inputs may buffer out of `memory_budget_bytes`. The total
    /// is capped near the CPU cache size, because larger buffers give no speedup.
    pub fn compute_quota(input_count: usize, memory_budget_bytes: usize, resources: &Resources) -> usize {
        let input_count = input_count.max(1);
        (memory_budget_bytes / input_count).min((resources.thread_count * 7 * MB / input_count).max(128 * KB)).max(1)
    }

    pub fn new(inputs: Vec<Stream>, order: &Arc<dyn RowOrdering>, quota_bytes: usize, resources: &Resources) -> Self {
        let size_hint = inputs.iter().fold(0u64, |sum, rows| sum.saturating_add(rows.size_hint));
        let create_cursor = |rows| {
            Mutex::new(Cursor {
                rows: Some(validate_order(rows, order.clone(), false)),
                deferred_error: None,
                buffered: Vec::new(),
            })
        };
        Self {
            cursors: inputs.into_iter().map(create_cursor).collect(),
            size_hint,
            refill_queue: Mutex::default(),
            quota_bytes,
            resources: resources.clone(),
            buffer_pool: BufferPool::default(),
            worker_batches: PerWorker::new(resources.thread_count, Vec::new),
        }
    }

    /// Buffers about `remaining_bytes` for the next round, without blocking on any input.
    pub fn read_ahead(&self, mut remaining_bytes: usize, task_context: &TaskContext) {
        while remaining_bytes > 0 {
            let Some(input_index) = lock(&self.refill_queue).pop() else { return };
            let mut cursor = lock(&self.cursors[input_index]);
            let added_bytes = self.refill_cursor(&mut cursor, remaining_bytes, 1, false, task_context);
            remaining_bytes = remaining_bytes.saturating_sub(added_bytes);
            if added_bytes > 0 && self.needs_refill(&cursor) {
                lock(&self.refill_queue).push(input_index);
            }
        }
    }

    fn needs_refill(&self, cursor: &Cursor) -> bool {
        cursor.rows.is_some() && cursor.buffered_bytes() * 4 < self.quota_bytes * 3
    }

    fn list_inputs_to_refill(&self) -> Vec<usize> {
        (0..self.cursors.len()).filter(|&input_index| self.needs_refill(&lock(&self.cursors[input_index]))).collect()
    }

    /// Reads until `cursor` reaches the quota or `max_bytes` have been added, and returns the bytes added. Blocks on a
    /// streaming input only if `may_block`, and then only for the first block.
    fn refill_cursor(
        &self,
        cursor: &mut Cursor,
        max_bytes: usize,
        thread_count: usize,
        may_block: bool,
        task_context: &TaskContext,
    ) -> usize {
        let requested_bytes = self.quota_bytes.saturating_sub(cursor.buffered_bytes()).min(max_bytes);
        let added_bytes = AtomicUsize::new(0);
        let Some(rows) = &mut cursor.rows else { return 0 };
        let mut worker_batches = std::mem::take(&mut **self.worker_batches.lock_for(task_context));
        rows.swap_worker_batches(&mut worker_batches);
        let buffer_batch = |batch: &mut Batch, context: &mut OperatorContext<&mut Vec<BlockSlice>>| {
            let slice = (!batch.block.is_empty()).then(|| {
                let [rows, keys] = lock(&self.buffer_pool).pop().unwrap_or_default();
                let (rows, keys) =
                    (std::mem::replace(&mut batch.block.rows, rows), std::mem::replace(&mut batch.keys, keys));
                BlockSlice {
                    rows: 0..rows.len(),
                    block: Arc::new(KeyedBlock { rows, keys, buffer_pool: self.buffer_pool.clone() }),
                }
            });
            added_bytes.fetch_add(slice.as_ref().map_or(0, BlockSlice::allocated_bytes), SeqCst);
            context.in_order(|buffered| {
                if let Some(slice) = slice {
                    buffered.push(slice);
                }
                Ok(())
            })
        };
        let readiness = rows.readiness_probe.clone();
        let should_stop = || match added_bytes.load(SeqCst) {
            0 if may_block => false,
            added_bytes => {
                added_bytes >= requested_bytes || readiness.as_ref().is_some_and(|is_ready| !is_ready(Duration::ZERO))
            }
        };
        let resources = self.resources.with_threads(if readiness.is_some() { 1 } else { thread_count });
        cursor.deferred_error = rows.for_each_until(&resources, &mut cursor.buffered, should_stop, buffer_batch).err();
        rows.swap_worker_batches(&mut worker_batches);
        **self.worker_batches.lock_for(task_context) = worker_batches;
        cursor.rows.take_if(|rows| rows.is_done());

        added_bytes.into_inner()
    }

    /// Refills the cursors, then removes and returns the buffered rows that no unread row can sort before, in input
    /// order.
    pub fn take_next_round(&self, consumer_context: &TaskContext) -> Result<Vec<BlockSlice>> {
        lock(&self.refill_queue).clear();
        let refill_queue = self.list_inputs_to_refill();
        let threads_per_input = (self.resources.thread_count / refill_queue.len().max(1)).max(1);
        parallel::for_each(self.resources.thread_count, refill_queue, |task_context, input_index| {
            let mut cursor = lock(&self.cursors[input_index]);
            let is_buffer_empty = cursor.buffered.is_empty();
            if is_buffer_empty
                && let Some(is_ready) = cursor.rows.as_ref().and_then(|rows| rows.readiness_probe.as_ref())
            {
                while !is_ready(POLL_INTERVAL) {
                    consumer_context.check_cancelled()?;
                }
            }
            self.refill_cursor(&mut cursor, usize::MAX, threads_per_input, is_buffer_empty, task_context);
            Ok(())
        })?;
        let slices = take_rows_up_to_bound(&mut self.cursors.iter().map(lock).collect::<Vec<_>>())?;
        let refill_queue = self.list_inputs_to_refill();
        *lock(&self.refill_queue) = refill_queue;
        Ok(slices)
    }
}

fn take_rows_up_to_bound(cursors: &mut [MutexGuard<Cursor>]) -> Result<Vec<BlockSlice>> {
    if let Some(deferred_error) =
        cursors.iter().filter(|cursor| cursor.buffered.is_empty()).find_map(|cursor| cursor.deferred_error.clone())
    {
        return Err(deferred_error);
    }
    // The bound is the minimum last buffered key of the unfinished inputs. On a tie, the lowest input index wins.
    let bound = cursors
        .iter()
        .enumerate()
        .filter(|(_, cursor)| cursor.rows.is_some() || cursor.deferred_error.is_some())
        .filter_map(|(input_index, cursor)| Some((input_index, &cursor.buffered.last()?.block)))
        .min_by(|(_, a), (_, b)| compare_keys(a.last_key(), b.last_key()))
        .map(|(input_index, block)| (input_index, block.clone()));
    let mut slices = Vec::new();
    for (input_index, cursor) in cursors.iter_mut().enumerate() {
        let buffered = std::mem::take(&mut cursor.buffered);
        let Some((bound_input_index, block)) = &bound else {
            slices.extend(buffered);
            continue;
        };
        let ends = find_partition_points(
            &buffered,
            block.last_key(),
            if input_index <= *bound_input_index { buffered.len() } else { 0 },
        );
        for (slice, end) in buffered.into_iter().zip(ends) {
            if slice.rows.start < end {
                slices.push(BlockSlice { rows: slice.rows.start..end, ..slice.clone() });
            }
            if end < slice.rows.end {
                cursor.buffered.push(BlockSlice { rows: end..slice.rows.end, ..slice });
            }
        }
    }
    Ok(slices)
}
