//! Appends rows to many files, in input order and with large writes, without keeping any file open.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::{Batch, Dialect, Stream};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::parallel::{self, PerWorker};
use hpipe_core::runtime::resources::{KB, Resources};
use hpipe_core::runtime::stats::STATS;
use hpipe_core::runtime::{lock, unwrap_mutex};

use crate::spool::{Spool, SpooledRows};

pub enum ScatterTarget<'a> {
    Files {
        get_path: &'a (dyn Fn(u32) -> PathBuf + Sync),
        table_name: &'a str,
        /// The dialect of the final output. If `None`, rows are written in their internal escaped form, to be read
        /// back.
        final_dialect: Option<&'a Dialect>,
    },
    Spool(Arc<Spool>, Mutex<Vec<SpooledWrite>>),
}

/// Spooled rows that belong at `offset` in the file `file_id`.
pub struct SpooledWrite {
    file_id: u32,
    offset: u64,
    rows: SpooledRows,
}

impl ScatterTarget<'_> {
    fn write_at(&self, file_id: u32, offset: u64, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Files { get_path, table_name, final_dialect } => {
                STATS.bytes_out.add(final_dialect.map_or(0, |_| bytes.len()));
                let file = File::options().write(true).create(true).truncate(false).open(get_path(file_id));
                file.and_then(|file| file.write_all_at(bytes, offset)).context(table_name)
            }
            Self::Spool(spool, spooled_writes) => {
                let rows = spool.store_copy(bytes, None)?;
                lock(spooled_writes).push(SpooledWrite { file_id, offset, rows });
                Ok(())
            }
        }
    }
}

/// The file ID and the rows of each non-empty file.
pub type SpooledFiles = Vec<(u32, Vec<SpooledRows>)>;

/// Spools the rows of each file for a later step, up to `limit` rows per file. Also returns each file's row count.
pub fn spool_by_file(routed: Stream, limit: Option<u64>, resources: &Resources) -> Result<(SpooledFiles, Vec<u64>)> {
    let target = ScatterTarget::Spool(Spool::new(resources), Mutex::default());
    let row_counts = scatter_rows(routed, &target, limit, false, resources)?;
    let mut spooled_writes =
        if let ScatterTarget::Spool(_, spooled_writes) = target { unwrap_mutex(spooled_writes) } else { Vec::new() };
    spooled_writes.sort_by_key(|write| (write.file_id, write.offset));
    let mut files = SpooledFiles::new();
    for SpooledWrite { file_id, rows, .. } in spooled_writes {
        match files.last_mut() {
            Some((last_file_id, file_rows)) if *last_file_id == file_id => file_rows.push(rows),
            _ => files.push((file_id, vec![rows])),
        }
    }
    Ok((files, row_counts))
}

/// Writes each row to the file whose ID is in `Batch::destinations`, up to `limit` rows per file, and returns each
/// file's row count. Set `is_grouped` if the rows are ordered by file ID, which needs only small buffers.
pub fn scatter_rows(
    routed: Stream,
    target: &ScatterTarget,
    limit: Option<u64>,
    is_grouped: bool,
    resources: &Resources,
) -> Result<Vec<u64>> {
    let reservation = resources.pool.reserve_spillable().into_fixed_at_capacity();
    // Only half the reservation is used, because a growing buffer leaves heap fragmentation of about its own size.
    let max_buffered_bytes =
        if is_grouped { resources.thread_count * resources.block_size() * 2 } else { reservation.reserved_bytes() / 2 };
    let mut file_buffers = FileBuffers {
        buffers: Vec::new(),
        allocated_bytes: 0,
        target_write_bytes: resources.block_size(),
        recycled_buffers: Vec::new(),
    };
    let groupers = PerWorker::new(resources.thread_count, DestinationGrouper::default);
    routed.for_each(resources, &mut file_buffers, |batch, context| {
        let mut grouper = groupers.lock_for(context.task);
        grouper.group_rows(batch);
        let DestinationGrouper { row_ranges, pending_writes, free_buffers, .. } = &mut **grouper;
        let rows = &mut batch.block.rows;
        if let ScatterTarget::Files { final_dialect: Some(dialect), .. } = target {
            dialect.unescape_rows(rows);
        }
        context.in_order(|file_buffers| {
            file_buffers.recycled_buffers.append(free_buffers);
            for (file_id, row_range) in row_ranges.drain(..) {
                if let Some(write) = file_buffers.append_rows(file_id, rows, row_range, limit) {
                    pending_writes.push(write);
                }
            }
            // Flush inside the ordered section, so that no other worker refills the buffers during the flush.
            if file_buffers.allocated_bytes > max_buffered_bytes || batch.is_last {
                // Limit the thread count, because writing a few small files takes less time than starting a thread.
                let thread_count = resources
                    .thread_count
                    .min(1 + file_buffers.allocated_bytes / (64 * KB) + file_buffers.buffers.len() / 8);
                parallel::for_each(thread_count, file_buffers.drain_buffers(), |_, (file_id, offset, bytes)| {
                    target.write_at(file_id, offset, &bytes)
                })?;
            }
            Ok(())
        })?;
        for PendingWrite { file_id, offset, mut buffered, block_range } in pending_writes.drain(..) {
            if buffered.is_empty() {
                target.write_at(file_id, offset, &rows.data[block_range])?;
            } else {
                buffered.extend_from_slice(&rows.data[block_range]);
                target.write_at(file_id, offset, &buffered)?;
                buffered.clear();
                free_buffers.push(buffered);
            }
        }
        Ok(())
    })?;
    Ok(file_buffers.buffers.iter().map(|buffer| buffer.row_count).collect())
}

#[derive(Default)]
struct FileBuffer {
    buffered: Vec<u8>,
    /// The file offset at which `buffered` is to be written.
    offset: u64,
    row_count: u64,
}

impl FileBuffer {
    /// Reserves the next `len` bytes of the file, and returns their offset.
    fn reserve_range(&mut self, len: usize) -> u64 {
        self.offset += len as u64;
        self.offset - len as u64
    }
}

/// A write that a worker performs after it leaves the ordered section: `buffered`, followed by `block_range` of the
/// worker's current block.
struct PendingWrite {
    file_id: u32,
    offset: u64,
    buffered: Vec<u8>,
    block_range: Range<usize>,
}

struct FileBuffers {
    buffers: Vec<FileBuffer>,
    /// The total capacity in bytes of all file buffers.
    allocated_bytes: usize,
    target_write_bytes: usize,
    recycled_buffers: Vec<Vec<u8>>,
}

impl FileBuffers {
    /// Buffers `row_range` of `rows` for the file `file_id`, up to `limit` rows per file. If enough bytes have
    /// accumulated, returns them as a `PendingWrite` instead.
    fn append_rows(
        &mut self,
        file_id: u32,
        rows: &ByteStrings,
        row_range: Range<usize>,
        limit: Option<u64>,
    ) -> Option<PendingWrite> {
        if self.buffers.len() <= file_id as usize {
            self.buffers.resize_with(file_id as usize + 1, FileBuffer::default);
        }
        let buffer = &mut self.buffers[file_id as usize];
        let row_count = limit.map_or(u64::MAX, |limit| limit - buffer.row_count).min(row_range.len() as u64);
        let block_range =
            rows.bounds[row_range.start] as usize..rows.bounds[row_range.start + row_count as usize] as usize;
        buffer.row_count += row_count;
        let len = buffer.buffered.len() + block_range.len();
        if len >= self.target_write_bytes || (buffer.buffered.is_empty() && len >= self.target_write_bytes.div_ceil(2))
        {
            let offset = buffer.reserve_range(len);
            let buffered = if buffer.buffered.is_empty() { Vec::new() } else { std::mem::take(&mut buffer.buffered) };
            self.allocated_bytes -= buffered.capacity();
            return Some(PendingWrite { file_id, offset, buffered, block_range });
        }
        self.allocated_bytes -= buffer.buffered.capacity();
        if buffer.buffered.capacity() == 0 {
            buffer.buffered = self.recycled_buffers.pop().unwrap_or_default();
        }
        buffer.buffered.extend_from_slice(&rows.data[block_range]);
        self.allocated_bytes += buffer.buffered.capacity();
        None
    }

    /// Empties every buffer, and returns the file ID, file offset and bytes of each that was not empty.
    fn drain_buffers(&mut self) -> Vec<(u32, u64, Vec<u8>)> {
        self.allocated_bytes = 0;
        self.recycled_buffers = Vec::new();
        let take_buffer = |(file_id, buffer): (u32, &mut FileBuffer)| {
            let bytes = std::mem::take(&mut buffer.buffered);
            (!bytes.is_empty()).then(|| (file_id, buffer.reserve_range(bytes.len()), bytes))
        };
        (0..).zip(&mut self.buffers).filter_map(take_buffer).collect()
    }
}

#[derive(Default)]
pub struct DestinationGrouper {
    row_counts: Vec<u32>,
    row_order: Vec<u32>,
    /// The file ID and row index range of each file that has rows in the block.
    pub row_ranges: Vec<(u32, Range<usize>)>,
    pending_writes: Vec<PendingWrite>,
    free_buffers: Vec<Vec<u8>>,
}

impl DestinationGrouper {
    /// Stably sorts the block's rows by file ID, so that the ordered section makes only one copy per file.
    pub fn group_rows(&mut self, batch: &mut Batch) {
        let file_ids = &batch.destinations[..batch.block.len()];
        self.row_order.clear();
        self.row_order.extend(0..file_ids.len() as u32);
        let is_grouped = file_ids.is_sorted();
        if !is_grouped {
            self.sort_by_file(file_ids);
            batch.scratch_rows.gather(&batch.block.rows, self.row_order.iter().map(|&row| row as usize));
        }
        let mut start = 0;
        for file_run in self.row_order.chunk_by(|&a, &b| file_ids[a as usize] == file_ids[b as usize]) {
            self.row_ranges.push((file_ids[file_run[0] as usize], start..start + file_run.len()));
            start += file_run.len();
        }
        if !is_grouped {
            batch.swap_in_scratch_rows();
        }
    }

    fn sort_by_file(&mut self, file_ids: &[u32]) {
        let max_file_id = file_ids.iter().copied().max().unwrap_or(0) as usize;
        if max_file_id > file_ids.len() * 16 {
            return self.row_order.sort_by_key(|&row| file_ids[row as usize]);
        }
        self.row_counts.clear();
        self.row_counts.resize(max_file_id + 1, 0);
        for &file_id in file_ids {
            self.row_counts[file_id as usize] += 1;
        }
        let mut prefix_sum = 0;
        for count in &mut self.row_counts {
            prefix_sum += std::mem::replace(count, prefix_sum);
        }
        for (row, &file_id) in file_ids.iter().enumerate() {
            self.row_order[self.row_counts[file_id as usize] as usize] = row as u32;
            self.row_counts[file_id as usize] += 1;
        }
    }
}
