//! Sorted runs on disk. They share a few spill files, so the number of runs is not limited by the open file limit.
//!
//! Each run is striped across the files: file 0 holds the first part of every run, file 1 the second, and so on. A
//! merge therefore finishes the files in order, which frees their disk space and page cache for the output.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::Result;
use hpipe_core::row::frames::{FrameReader, write_frames};
use hpipe_core::row::{Stream, skip_load};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::reorder::ReorderBuffer;
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::runtime::spill::SpillFile;
use hpipe_core::runtime::stats::STATS;

const MAX_SPILL_FILES: u64 = 8;
/// The number of copies of a run's longest row that a merge reserves memory for: the row and its key, for both the
/// current and the next round.
const ROW_COPIES_IN_MERGE: usize = 4;

/// Opens one sorted input lazily, when the merge is ready to read it.
pub type InputOpener = Box<dyn FnOnce(&Resources) -> Result<Stream> + Send>;

pub struct SpilledRuns {
    resources: Resources,
    files: Vec<Arc<SpillFile>>,
    runs: Vec<Run>,
}

struct Run {
    extents: Vec<Extent>,
    max_row_len: usize,
}

/// A byte range of a spill file that contains complete frames of one run.
#[derive(Clone)]
struct Extent {
    file: Arc<SpillFile>,
    range: Range<u64>,
}

impl SpilledRuns {
    pub fn new(resources: &Resources) -> Self {
        Self { resources: resources.clone(), files: Vec::new(), runs: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn write_run(&mut self, sorted: Stream) -> Result<()> {
        let Self { resources, files, runs } = self;
        let bytes_per_file = match sorted.size_hint / MAX_SPILL_FILES {
            0 => u64::MAX,
            bytes => bytes,
        };
        let mut extents = Vec::<Extent>::new();
        let mut bytes_written = 0;
        let reorder_buffer = ReorderBuffer::new(resources, |frames: &[u8]| {
            let file_index = (bytes_written / bytes_per_file).min(MAX_SPILL_FILES - 1) as usize;
            if files.is_empty() || (files.len() <= file_index && SpillFile::can_open_optional_file()) {
                files.push(Arc::new(SpillFile::create(&resources.spill_directory)?));
            }
            let file = &files[file_index.min(files.len() - 1)];
            let range = file.append(frames)?;
            bytes_written += frames.len() as u64;
            match extents.last_mut().filter(|last_extent| Arc::ptr_eq(&last_extent.file, file)) {
                Some(last_extent) => last_extent.range.end = range.end,
                None => extents.push(Extent { file: file.clone(), range }),
            }
            Ok(())
        });
        // Frames are small because a merge buffers at least one frame of every run.
        let frame_size = resources.block_size().min(16 * KB);
        let max_row_len = AtomicUsize::new(0);
        sorted.for_each(resources, (), |batch, context| {
            let row_lengths = batch.block.rows.bounds.array_windows().map(|[start, end]| end - start);
            max_row_len.fetch_max(row_lengths.max().unwrap_or(0) as usize, Relaxed);
            let frames = &mut batch.scratch_rows.data;
            frames.clear();
            write_frames(&batch.block.rows, frame_size, frames);
            reorder_buffer.submit(context.task, frames)
        })?;
        drop(reorder_buffer);
        runs.push(Run { extents, max_row_len: max_row_len.into_inner() });
        STATS.spills.add(1);
        Ok(())
    }

    /// Spills `rows` as one run, and leaves `rows` empty.
    pub fn write_block(&mut self, rows: &mut ByteStrings) -> Result<()> {
        self.write_run(Stream::from_blocks(vec![std::mem::take(rows)]))
    }

    /// Returns the concatenation of all runs. Can be called repeatedly.
    pub fn read_all(&self) -> Stream {
        read_extents(
            self.runs.iter().flat_map(|run| &run.extents).cloned().collect(),
            false,
            self.resources.block_size(),
        )
    }

    /// Removes the runs written so far, and returns a single-use opener for each. Later runs are appended to the same
    /// files, which reclaims the space of the runs that have been read.
    pub(super) fn take_openers(&mut self) -> Vec<InputOpener> {
        let create_opener = |Run { extents, max_row_len }| -> InputOpener {
            Box::new(move |resources| {
                let long_row_reservation = resources.pool.reserve(max_row_len * ROW_COPIES_IN_MERGE);
                Ok(read_extents(extents.into(), true, resources.block_size()).with_reservation(long_row_reservation))
            })
        };
        self.runs.drain(..).map(create_opener).collect()
    }
}

fn read_extents(mut extents: VecDeque<Extent>, release_after_read: bool, block_size: usize) -> Stream {
    let size_hint = extents.iter().map(|extent| extent.range.end - extent.range.start).sum();
    let mut frame_reader = None;
    let rows = Stream::new(move |batch, _| {
        while batch.block.is_empty() {
            let Some(Extent { file, range }) = extents.front() else { return Ok(None) };
            let reader = frame_reader.get_or_insert_with(|| FrameReader::new(range.clone()));
            reader.read_block(batch, block_size, |buffer, offset| file.read_exact_at(buffer, offset))?;
            if frame_reader.take_if(|reader| reader.is_done()).is_some() {
                if release_after_read {
                    file.release(range.clone());
                }
                extents.pop_front();
            }
        }
        skip_load()
    });
    rows.with_size_hint(size_hint)
}
