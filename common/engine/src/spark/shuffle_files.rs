//! Shuffle files: a task's output rows as frames, grouped by shuffle partition (the downstream task that reads them).
//!
//! A file starts with the start offset of each partition and the end offset of the last, as little-endian `u64`s. A
//! task writes one file, so that each reader needs one range of it. Only rows of a single partition are divided among
//! several files, which saves their spill.

use std::collections::VecDeque;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::frames::{FrameReader, write_frames_for_range};
use hpipe_core::row::{Stream, skip_load};
use hpipe_core::runtime::parallel::{self, PerWorker};
use hpipe_core::runtime::resources::{MB, Resources};
use hpipe_core::runtime::spill::SpillFile;
use hpipe_execution::shuffle::DestinationGrouper;
use hpipe_storage::store::objects::MAX_CONCURRENT_REQUESTS;
use hpipe_storage::store::{self, ByteSource, FileIdentity};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct ShuffleFile {
    #[serde(with = "hpipe_storage::table::any_bytes")]
    path: PathBuf,
    pub identity: FileIdentity,
    partition_count: u32,
    /// In a task's last file, the number of rows in all of that task's files. In its other files, 0.
    task_row_count: u64,
}

#[derive(Default)]
struct WriteState {
    files: Vec<ShuffleFile>,
    /// The frames that have not been written yet, by shuffle partition.
    buffers: Vec<Vec<u8>>,
    buffered_bytes: usize,
    row_count: u64,
    spill_file: Option<SpillFile>,
    /// For each spill, the start offset of each partition in `spill_file` and the end offset of the last.
    spill_offsets: Vec<Vec<u64>>,
}

impl WriteState {
    fn spill(&mut self, spill_directory: &Path) -> Result<()> {
        let spill_file = match &mut self.spill_file {
            Some(file) => file,
            none => none.insert(SpillFile::create(spill_directory)?),
        };
        let mut offsets = vec![self.spill_offsets.last().and_then(|offsets| offsets.last()).copied().unwrap_or(0)];
        for buffer in &mut self.buffers {
            offsets.push(spill_file.append(buffer)?.end);
            buffer.clear();
        }
        self.spill_offsets.push(offsets);
        self.buffered_bytes = 0;
        Ok(())
    }

    fn write_contents(&self, output: &mut impl Write) -> std::io::Result<()> {
        let list_spilled_ranges =
            |partition: usize| self.spill_offsets.iter().map(move |offsets| offsets[partition]..offsets[partition + 1]);
        let mut offset = (self.buffers.len() as u64 + 1) * 8;
        output.write_all(&offset.to_le_bytes())?;
        for (partition, buffer) in self.buffers.iter().enumerate() {
            offset +=
                buffer.len() as u64 + list_spilled_ranges(partition).map(|range| range.end - range.start).sum::<u64>();
            output.write_all(&offset.to_le_bytes())?;
        }
        let mut chunk = vec![0; MB];
        for (partition, buffer) in self.buffers.iter().enumerate() {
            for range in list_spilled_ranges(partition) {
                let spill_file = self.spill_file.as_ref().expect("a spill has created the file");
                for start in range.clone().step_by(MB) {
                    let chunk = &mut chunk[..MB.min((range.end - start) as usize)];
                    spill_file.read_exact_at(chunk, start).map_err(std::io::Error::other)?;
                    output.write_all(chunk)?;
                }
            }
            output.write_all(buffer)?;
        }
        output.flush()
    }

    fn write_file(&mut self, attempt_directory: &Path) -> Result<()> {
        let path = attempt_directory.join(self.files.len().to_string());
        store::write_new_file(&path, |file| self.write_contents(&mut BufWriter::new(file)))?;
        let (identity, partition_count) = (store::get_identity(&path)?, self.buffers.len() as u32);
        self.files.push(ShuffleFile { path, identity, partition_count, task_row_count: 0 });
        self.buffers.iter_mut().for_each(Vec::clear);
        self.buffered_bytes = 0;
        Ok(())
    }
}

/// Writes `rows` to shuffle files in `attempt_directory`. If `partition_count` exceeds 1, `Batch::destinations` must
/// hold each row's partition.
pub fn write_partitions(
    rows: Stream,
    partition_count: u32,
    attempt_directory: &Path,
    resources: &Resources,
) -> Result<Vec<ShuffleFile>> {
    let reservation = resources.pool.reserve_spillable().into_fixed_at_capacity();
    // Use half of the reservation: growing buffers fragment the heap by about their own size.
    let max_buffered_bytes =
        (reservation.reserved_bytes() / 2).min(if partition_count == 1 { 128 * MB } else { 512 * MB });
    let mut state = WriteState { buffers: vec![Vec::new(); partition_count as usize], ..WriteState::default() };
    let groupers = PerWorker::new(resources.thread_count, DestinationGrouper::default);
    rows.for_each(resources, &mut state, |batch, context| {
        if partition_count == 1 {
            batch.destinations.clear();
            batch.destinations.resize(batch.block.len(), 0);
        }
        let mut grouper = groupers.lock_for(context.task);
        grouper.group_rows(batch);
        let frames = &mut batch.scratch_rows.data;
        frames.clear();
        let end_offsets = Vec::from_iter(grouper.row_ranges.drain(..).map(|(partition, rows)| {
            write_frames_for_range(&batch.block.rows, rows, resources.block_size(), frames);
            (partition, frames.len())
        }));
        context.in_order(|state| {
            let mut start = 0;
            for &(partition, end) in &end_offsets {
                state.buffers[partition as usize].extend_from_slice(&frames[start..end]);
                start = end;
            }
            state.buffered_bytes += frames.len();
            state.row_count += batch.block.len() as u64;
            match partition_count {
                _ if state.buffered_bytes <= max_buffered_bytes => Ok(()),
                1 => state.write_file(attempt_directory),
                _ => state.spill(&resources.spill_directory),
            }
        })
    })?;
    if state.buffered_bytes > 0 || state.spill_file.is_some() {
        state.write_file(attempt_directory)?;
    }
    if let Some(last_file) = state.files.last_mut() {
        last_file.task_row_count = state.row_count;
    }
    Ok(state.files)
}

pub fn read_all_partitions(files: Vec<ShuffleFile>, resources: &Resources) -> Stream {
    let to_data_range = |file: ShuffleFile| ((u64::from(file.partition_count) + 1) * 8..file.identity.size, file);
    read_ranges(files.into_iter().map(to_data_range).collect(), resources)
}

/// Reads consecutive shuffle partitions, as one range of each file. With round-robin routing, each upstream task started at partition 0,
/// because it did not know how many rows preceded its own. `is_round_robin` rotates a single partition by that row count.
pub fn read_partitions(
    files: Vec<ShuffleFile>,
    partitions: Range<u32>,
    is_round_robin: bool,
    resources: &Resources,
) -> Result<Stream> {
    let mut preceding_row_count = 0;
    let file_partitions = files.into_iter().map(|file| {
        let partition_count = u64::from(file.partition_count);
        let rotated_partition = u64::from(partitions.start)
            + if is_round_robin { partition_count - preceding_row_count % partition_count } else { 0 };
        preceding_row_count += file.task_row_count;
        (rotated_partition % partition_count, file)
    });
    let ranges = parallel::map(MAX_CONCURRENT_REQUESTS, file_partitions.collect(), |(partition, file)| {
        let read_count = partitions.len().min((u64::from(file.partition_count) - partition) as usize);
        let mut offsets = vec![[0; 8]; read_count + 1];
        store::open_with_identity(&file.path, file.identity)?
            .read_at(offsets.as_flattened_mut(), partition * 8)
            .context(file.path.display())?;
        Ok((u64::from_le_bytes(offsets[0])..u64::from_le_bytes(offsets[read_count]), file))
    })?;
    Ok(read_ranges(ranges, resources))
}

fn read_ranges(ranges: Vec<(Range<u64>, ShuffleFile)>, resources: &Resources) -> Stream {
    const MAX_OPEN_FILES: usize = 4;
    let total_bytes = ranges.iter().map(|(range, _)| range.end - range.start).sum();
    let block_size = resources.block_size();
    let read_ahead_bytes = resources.read_ahead_bytes() / MAX_OPEN_FILES;
    let mut pending_ranges = ranges.into_iter().filter(|(range, _)| !range.is_empty());
    let mut open_files = VecDeque::<(Arc<dyn ByteSource>, FrameReader, PathBuf)>::new();
    let rows = Stream::new(move |batch, _| {
        while batch.block.is_empty() {
            for (range, ShuffleFile { path, identity, .. }) in
                pending_ranges.by_ref().take(MAX_OPEN_FILES - open_files.len())
            {
                let file = store::open_with_identity(&path, identity)?;
                open_files.push_back((
                    file.with_prefetch(range.clone(), read_ahead_bytes).unwrap_or(file),
                    FrameReader::new(range),
                    path,
                ));
            }
            let Some((file, frames, path)) = open_files.front_mut() else { return Ok(None) };
            frames
                .read_block(batch, block_size, |buffer, offset| file.read_at(buffer, offset).context(path.display()))?;
            open_files.pop_front_if(|(_, frames, _)| frames.is_done());
        }
        skip_load()
    });
    rows.with_size_hint(total_bytes)
}

#[cfg(test)]
mod tests {
    use hpipe_core::runtime::buffer::ByteStrings;
    use hpipe_core::runtime::stats::STATS;

    use super::*;

    #[test]
    fn spilled_partitions_form_one_file_and_are_read_as_one_range() {
        let directory = tempfile::tempdir().unwrap();
        let resources = Resources::new(Some(2), Some(8 * MB), Some(directory.path().into()));
        let rows = Vec::from_iter((0..20_000).map(|number| format!("{}{number:0999}\n", number % 5).into_bytes()));
        let to_block = |rows: &[Vec<u8>]| {
            let mut block = ByteStrings::default();
            rows.iter().for_each(|row| block.push(row));
            block
        };
        let routed_rows = Stream::from_blocks(rows.chunks(100).map(to_block).collect()).map(|batch| {
            batch.destinations = batch.block.rows.iter().map(|row| u32::from(row[0] - b'0')).collect();
        });
        let files = write_partitions(routed_rows, 5, directory.path(), &resources).unwrap();
        assert_eq!(files.len(), 1);
        assert!(STATS.spilled_bytes.get() > 8 * MB as u64);

        let mut expected = rows;
        expected.sort();
        let mut actual = Vec::new();
        for partitions in [0..2, 2..4, 4..6] {
            let stream = read_partitions(files.clone(), partitions, false, &resources).unwrap();
            let collect_rows = |block: &mut hpipe_core::row::Block| {
                actual.extend(block.rows.iter().map(<[u8]>::to_vec));
                Ok(())
            };
            stream.for_each_in_order(&resources, collect_rows).unwrap();
        }
        assert!(actual == expected);
    }
}
