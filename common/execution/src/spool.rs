//! Buffers rows in memory up to a reservation, and spills the rest to disk.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use hpipe_core::error::Result;
use hpipe_core::row::frames::{read_frames, write_frames};
use hpipe_core::row::{Batch, Block, SourceLocation, Stream, defer_load, scan};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::memory::Reservation;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::spill::SpillFile;
use hpipe_core::runtime::stats::STATS;

/// Returns a new stream of the same rows on each call, for example for each attempt of a script.
pub type InputFactory = Box<dyn FnMut() -> Result<Stream> + Send>;

pub struct Spool {
    spill_directory: Arc<Path>,
    /// Accounts for the memory of every buffer until it is freed, including the buffers in `free_buffers`.
    reservation: Reservation,
    free_buffers: Mutex<Vec<ByteStrings>>,
    spill_file: Mutex<Option<Arc<SpillFile>>>,
}

/// A block of rows in a `Spool`. Dropping it releases its memory or disk space.
pub struct SpooledRows {
    spool: Arc<Spool>,
    storage: SpoolStorage,
    pub source_location: Option<SourceLocation>,
}

enum SpoolStorage {
    /// Rows in memory. Only `data` may be filled, in which case the row bounds are computed when the rows are read.
    Memory(ByteStrings),
    Disk(Arc<SpillFile>, Range<u64>),
}

impl Spool {
    pub fn new(resources: &Resources) -> Arc<Self> {
        let spill_directory = resources.spill_directory.clone();
        let reservation = resources.pool.reserve_spillable();
        Arc::new(Self { spill_directory, reservation, free_buffers: Mutex::default(), spill_file: Mutex::default() })
    }

    /// Stores a copy of `rows`, which must consist of complete text rows.
    pub fn store_copy(self: &Arc<Self>, rows: &[u8], location: Option<SourceLocation>) -> Result<SpooledRows> {
        let mut copy = self.allocate_buffer(rows.len())?;
        copy.data.extend(rows);
        self.store_buffer(copy, location)
    }

    /// Stores a copy of the `range` of `rows`, which need not be text.
    pub fn store_range(self: &Arc<Self>, rows: &ByteStrings, range: Range<usize>) -> Result<SpooledRows> {
        let mut copy = self.allocate_buffer((rows.bounds[range.end] - rows.bounds[range.start]) as usize)?;
        copy.extend_from(rows, range);
        self.store_buffer(copy, None)
    }

    fn allocate_buffer(&self, byte_count: usize) -> Result<ByteStrings> {
        let mut buffer = self.acquire_buffer();
        buffer
            .data
            .try_spare_capacity(byte_count)
            .ok_or_else(|| hpipe_core::failure!("cannot allocate {byte_count} bytes to spool rows"))?;
        Ok(buffer)
    }

    fn store_buffer(self: &Arc<Self>, mut rows: ByteStrings, location: Option<SourceLocation>) -> Result<SpooledRows> {
        let storage = if self.reservation.try_grow(rows.memory_size()) {
            SpoolStorage::Memory(rows)
        } else {
            if rows.is_empty() {
                scan::split_rows(&mut rows);
            }
            self.spill_rows(&rows)?
        };
        // The raw rows are outside the memory budget.
        let source_location = location.map(|location| SourceLocation { raw_rows: None, ..location });
        Ok(SpooledRows { spool: self.clone(), storage, source_location })
    }

    /// Stores the rows of `block`, by swapping buffers where possible. Afterwards the contents of `block.rows` are
    /// unspecified.
    pub fn store_block(self: &Arc<Self>, block: &mut Block) -> Result<SpooledRows> {
        block.disable_rejects();
        if block.rows.data.len() * 2 < block.rows.data.capacity() {
            return self.store_copy(&block.rows.data, block.source_location.clone());
        }
        let replacement = self.acquire_buffer();
        let storage = if self.reservation.try_grow(block.rows.memory_size()) {
            SpoolStorage::Memory(std::mem::replace(&mut block.rows, replacement))
        } else {
            self.spill_rows(&block.rows)?
        };
        Ok(SpooledRows { spool: self.clone(), storage, source_location: block.source_location.clone() })
    }

    fn acquire_buffer(&self) -> ByteStrings {
        let free_buffer = lock(&self.free_buffers).pop();
        let mut buffer =
            free_buffer.inspect(|buffer| self.reservation.adjust_size(buffer.memory_size(), 0)).unwrap_or_default();
        buffer.clear();
        buffer
    }

    fn spill_rows(&self, rows: &ByteStrings) -> Result<SpoolStorage> {
        let file = match &mut *lock(&self.spill_file) {
            Some(file) => file.clone(),
            empty_slot => {
                STATS.spills.add(1);
                empty_slot.insert(Arc::new(SpillFile::create(&self.spill_directory)?)).clone()
            }
        };
        let mut frames = Buffer::default();
        write_frames(rows, usize::MAX, &mut frames);
        file.append(&frames).map(|range| SpoolStorage::Disk(file, range))
    }
}

impl SpooledRows {
    /// Replaces the rows of `block` with a copy of the spooled rows. `frames` is scratch space.
    pub fn copy_to_block(&self, block: &mut Block, frames: &mut Buffer) -> Result<()> {
        block.reset();
        match &self.storage {
            SpoolStorage::Memory(rows) if !rows.is_empty() => block.rows.extend_from(rows, 0..rows.len()),
            SpoolStorage::Memory(rows) => {
                block.rows.data.extend(&rows.data);
                scan::split_rows(&mut block.rows);
            }
            SpoolStorage::Disk(file, range) => {
                frames.clear();
                file.read_at(frames, range.start, (range.end - range.start) as usize)?;
                read_frames(frames, usize::MAX, &mut block.rows);
            }
        }
        block.source_location = self.source_location.clone();
        Ok(())
    }

    /// Moves the spooled rows into the batch's block, without copying if they are in memory.
    pub fn move_to_batch(mut self, Batch { block, scratch_rows, .. }: &mut Batch) -> Result<()> {
        let SpoolStorage::Memory(rows) = &mut self.storage else {
            return self.copy_to_block(block, &mut scratch_rows.data);
        };
        block.reset();
        self.spool.reservation.adjust_size(rows.memory_size(), block.rows.memory_size());
        std::mem::swap(rows, &mut block.rows);
        if block.is_empty() {
            scan::split_rows(&mut block.rows);
        }
        block.source_location = self.source_location.take();
        Ok(())
    }
}

impl Drop for SpooledRows {
    fn drop(&mut self) {
        match &mut self.storage {
            SpoolStorage::Memory(rows) => lock(&self.spool.free_buffers).push(std::mem::take(rows)),
            SpoolStorage::Disk(file, range) => file.release(range.clone()),
        }
    }
}

/// Returns a stream that consumes `spooled`.
pub fn stream_spooled_rows(spooled: Vec<SpooledRows>) -> Stream {
    let mut spooled = spooled.into_iter();
    Stream::new(move |_, _| match spooled.next() {
        Some(rows) => defer_load(move |batch, _| rows.move_to_batch(batch)),
        None => Ok(None),
    })
}

/// Returns a factory of streams over `spooled`. It can be called repeatedly if `may_retry`, and otherwise only once.
pub fn create_input_factory(mut spooled: Vec<SpooledRows>, may_retry: bool) -> InputFactory {
    if !may_retry {
        return Box::new(move || Ok(stream_spooled_rows(std::mem::take(&mut spooled))));
    }
    let spooled = Arc::new(spooled);
    Box::new(move || {
        let spooled = spooled.clone();
        let mut indices = 0..spooled.len();
        Ok(Stream::new(move |_, _| {
            let Some(index) = indices.next() else { return Ok(None) };
            let spooled = spooled.clone();
            defer_load(move |batch, _| spooled[index].copy_to_block(&mut batch.block, &mut batch.scratch_rows.data))
        }))
    })
}
