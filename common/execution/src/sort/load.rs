//! Loads blocks into an in-memory run.
//!
//! A large run is range-partitioned by key into segments as it is loaded. During output, random row fetches then stay
//! within one segment, and the memory of finished segments becomes available to the output.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use hpipe_core::error::Result;
use hpipe_core::key::RowOrdering;
use hpipe_core::row::{Batch, OperatorContext};
use hpipe_core::runtime::arena::{Allocation, Arena};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::runtime::parallel::PerWorker;
use hpipe_core::runtime::resources::MB;
use hpipe_core::runtime::{lock, unwrap_mutex};

use super::buckets::{BucketSize, PartitionScratch, RowLengths, Splitters};
use super::entry::{self, Entry, LONG_ROW_LEN, Sortable, find_common_prefix, get_payload, with_payload, with_window};
use super::store::{RowStore, Segment};

const SEGMENT_COUNT: usize = 8;
const PREFIX_SAMPLE_SIZE: usize = 16;

pub struct RunLoader {
    /// The run's common key prefix and segments, derived from the first block that any worker adds. The sorted output
    /// does not depend on which block that is.
    layout: OnceLock<Result<RunLayout>>,
    pub is_segmented: bool,
    /// The previous run, whose memory this run can reuse.
    recycled: Mutex<Option<Segment<RowStore>>>,
    memory_size: AtomicUsize,
    scratch: PerWorker<(Vec<Entry>, PartitionScratch<Entry>)>,
}

struct RunLayout {
    prefix: Buffer,
    splitters: Option<Splitters>,
    segments: Vec<SegmentBuilder>,
}

struct SegmentBuilder {
    /// The common prefix of the segment's sampled keys, if it is longer than the run's. The windows of the segment's
    /// entries are then recomputed against it.
    prefix: Option<Buffer>,
    rows: Arena,
    entries: Arena,
    long_rows: Mutex<Vec<(usize, usize)>>,
}

/// Until a row is copied into a segment, its entry's payload is the row's index in the block.
impl RowLengths<Entry> for ByteStrings {
    #[inline(always)]
    fn row_len(&self, entry: Entry) -> usize {
        (self.bounds[get_payload(entry) + 1] - self.bounds[get_payload(entry)]) as usize
    }
}

impl RunLoader {
    pub fn new(max_run_bytes: usize, size_hint: u64, recycled: Option<Segment<RowStore>>, thread_count: usize) -> Self {
        Self {
            recycled: Mutex::new(recycled),
            layout: OnceLock::new(),
            is_segmented: size_hint > 128 * MB as u64 && max_run_bytes >= SEGMENT_COUNT * 64 * MB,
            memory_size: AtomicUsize::new(0),
            scratch: PerWorker::new(thread_count, Default::default),
        }
    }

    pub fn memory_size(&self) -> usize {
        let unused_bytes = match self.layout.get() {
            // Once either recycled arena has to grow, the unused recycled memory of the other counts towards the memory
            // size.
            Some(Ok(RunLayout { segments, .. })) => {
                match (segments[0].rows.unused_recycled_bytes(), segments[0].entries.unused_recycled_bytes()) {
                    (0, unused_bytes) | (unused_bytes, 0) => unused_bytes,
                    _ => 0,
                }
            }
            _ => 0,
        };
        self.memory_size.load(Relaxed) + unused_bytes
    }

    /// Adds a block whose keys are already encoded; if `is_filtered`, only the rows in `Batch::selection`. Arena space
    /// is allocated in an ordered section, which keeps rows in input order and so makes the sort stable.
    pub fn add_batch(&self, batch: &mut Batch, is_filtered: bool, context: &mut OperatorContext<()>) -> Result<()> {
        let mut rows = &batch.block.rows;
        let keys = &batch.keys;
        let selection = (is_filtered && batch.selection.len() < rows.len()).then_some(&batch.selection);
        if rows.is_empty() || selection.is_some_and(Vec::is_empty) {
            return Ok(());
        }
        let layout = self.get_or_init_layout(rows, keys)?;
        let (entries, scratch) = &mut **self.scratch.lock_for(context.task);
        entries.clear();
        match selection {
            Some(selection) => {
                let prefix = (layout.prefix.padded(), layout.prefix.len());
                entries.extend(selection.iter().map(|&row| with_window(row.into(), keys.padded(row as usize), prefix)));
            }
            None => entries.extend(build_entries(keys, &layout.prefix)),
        }
        let sizes = layout.splitters.as_ref().map(|splitters| scratch.partition_chunk(&mut [entries], splitters, rows));
        let spans_segments = sizes.iter().flatten().filter(|size| size.row_count > 0).count() > 1;
        if selection.is_some() || spans_segments {
            batch.scratch_rows.gather(rows, entries.iter().map(|&entry| get_payload(entry)));
            rows = &batch.scratch_rows;
        }
        let sizes = sizes.unwrap_or_else(|| vec![BucketSize { row_count: rows.len(), byte_count: rows.data.len() }]);
        self.memory_size.fetch_add(entry::estimate_run_size(rows.data.len(), entries.len()), Relaxed);
        let allocations: Vec<_> = context.in_order(|()| {
            Ok(layout.segments.iter().zip(&sizes).map(|(segment, &size)| segment.allocate_space(size)).collect())
        })?;
        let mut start = 0;
        for ((segment, allocations), BucketSize { row_count, .. }) in layout.segments.iter().zip(allocations).zip(sizes)
        {
            let entries = &mut entries[start..][..row_count];
            if let Some(prefix) = segment.prefix.as_ref().map(|prefix| (prefix.padded(), prefix.len())) {
                entries
                    .iter_mut()
                    .for_each(|entry| *entry = with_window(*entry, keys.padded(get_payload(*entry)), prefix));
            }
            segment.write_rows(allocations, entries, &rows.bounds[start..][..=row_count], &rows.data)?;
            start += row_count;
        }
        Ok(())
    }

    /// Initializes the layout from the keys of `batch`, without adding its rows.
    pub fn init_layout(&self, batch: &Batch) -> Result<()> {
        self.get_or_init_layout(&batch.block.rows, &batch.keys).map(drop)
    }

    fn get_or_init_layout(&self, rows: &ByteStrings, keys: &ByteStrings) -> Result<&RunLayout> {
        self.layout.get_or_init(|| self.compute_layout(rows, keys)).as_ref().map_err(Clone::clone)
    }

    fn compute_layout(&self, rows: &ByteStrings, keys: &ByteStrings) -> Result<RunLayout> {
        let prefix = sample_common_prefix(keys, 0..keys.len());
        let recycled = lock(&self.recycled).take();
        if !self.is_segmented || keys.len() < SEGMENT_COUNT * 32 {
            let segment = recycled.map_or_else(|| SegmentBuilder::new(None, 0), SegmentBuilder::from_recycled)?;
            return Ok(RunLayout { prefix, splitters: None, segments: vec![segment] });
        }
        drop(recycled);
        let mut entries: Vec<Entry> = build_entries(keys, &prefix).collect();
        let splitters = Splitters::new(entries.iter().map(|entry| entry.get_head()).collect(), SEGMENT_COUNT);
        let sizes = PartitionScratch::default().partition_chunk(&mut [&mut entries], &splitters, rows);
        // Each of a segment's two arenas can end in a mostly unused huge page.
        self.memory_size.fetch_add(sizes.len() * 4 * MB, Relaxed);
        let mut entries = &entries[..];
        let create_segment = |size: BucketSize| {
            let sample = entries.split_off(..size.row_count).filter(|sample| sample.len() >= PREFIX_SAMPLE_SIZE);
            let segment_prefix =
                sample.map(|sample| sample_common_prefix(keys, sample.iter().map(|&entry| get_payload(entry))));
            SegmentBuilder::new(segment_prefix.filter(|candidate| candidate.len() > prefix.len() + 1), 32 * MB)
        };
        let segments = sizes.into_iter().map(create_segment).collect::<Result<_>>()?;
        Ok(RunLayout { prefix, splitters: Some(splitters), segments })
    }

    pub fn into_segments(self, order: &Arc<dyn RowOrdering>) -> Vec<Segment<RowStore>> {
        let finish_segment = |SegmentBuilder { rows, entries, long_rows, .. }| {
            let row_count = entries.allocated_bytes() / size_of::<Entry>();
            let byte_count = rows.allocated_bytes();
            let mut long_rows = unwrap_mutex(long_rows);
            long_rows.sort_unstable();
            let store = RowStore { rows: rows.into_memory(), long_rows, order: order.clone() };
            Segment { entries: entries.into_memory(), row_count, store, byte_count }
        };
        match self.layout.into_inner() {
            Some(Ok(layout)) => layout.segments.into_iter().map(finish_segment).collect(),
            _ => Vec::new(),
        }
    }
}

fn sample_common_prefix(keys: &ByteStrings, row_indexes: impl ExactSizeIterator<Item = usize>) -> Buffer {
    let stride = row_indexes.len().div_ceil(PREFIX_SAMPLE_SIZE);
    let (prefix, len) = find_common_prefix(row_indexes.step_by(stride).map(|row| keys.padded(row)));
    prefix[..len].into()
}

#[inline(always)]
fn build_entries<'a>(keys: &'a ByteStrings, prefix: &'a Buffer) -> impl Iterator<Item = Entry> + 'a {
    let prefix = (prefix.padded(), prefix.len());
    keys.iter_padded().enumerate().map(move |(row, key)| with_window(row as Entry, key, prefix))
}

impl SegmentBuilder {
    fn new(prefix: Option<Buffer>, growth_bytes: usize) -> Result<Self> {
        Ok(Self {
            prefix,
            rows: Arena::new(growth_bytes)?,
            entries: Arena::new(growth_bytes)?,
            long_rows: Mutex::default(),
        })
    }

    fn from_recycled(Segment { entries, row_count, store, byte_count }: Segment<RowStore>) -> Result<Self> {
        let rows = Arena::from_recycled(store.rows, byte_count)?;
        let entries = Arena::from_recycled(entries, row_count * size_of::<Entry>())?;
        Ok(Self { prefix: None, rows, entries, long_rows: Mutex::default() })
    }

    fn allocate_space(&self, size: BucketSize) -> [Allocation<'_>; 2] {
        [self.rows.allocate(size.byte_count), self.entries.allocate(size.row_count * size_of::<Entry>())]
    }

    /// Copies rows and their entries into the allocated arena space. `bounds` delimits the rows of `entries` in `text`,
    /// which can also contain other rows.
    fn write_rows(
        &self,
        [rows_allocation, entries_allocation]: [Allocation; 2],
        entries: &[Entry],
        bounds: &[u32],
        text: &[u8],
    ) -> Result<()> {
        let arena_offset = rows_allocation.offset();
        let text_offset = bounds[0] as usize;
        let iter_row_locations = || {
            bounds
                .array_windows()
                .map(|&[start, end]| (arena_offset + start as usize - text_offset, (end - start) as usize))
        };
        if bounds.array_windows().fold(0, |max_len, [start, end]| max_len.max(end - start)) as usize >= LONG_ROW_LEN {
            lock(&self.long_rows).extend(iter_row_locations().filter(|&(_, len)| len >= LONG_ROW_LEN));
        }
        rows_allocation.fill(|buffer| buffer.copy_from_slice(&text[text_offset..][..buffer.len()]))?;
        entries_allocation.fill(|buffer| {
            for ((stored_entry, &entry), (offset, len)) in
                bytemuck::cast_slice_mut(buffer).iter_mut().zip(entries).zip(iter_row_locations())
            {
                *stored_entry = with_payload(entry, entry::encode_row_location(offset, len));
            }
        })
    }
}
