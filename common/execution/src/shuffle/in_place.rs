//! SORT BY for many large files: rows are written unsorted to their files, and each file is then sorted in place. Only
//! a few files are in memory at a time, and no merge is needed.

use std::fs::File;
use std::io::Seek;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::key::KeyEncoder;
use hpipe_core::row::{Relation, Stream};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::{MB, Resources, get_open_file_budget};
use hpipe_storage::input::read_internal_rows;
use hpipe_storage::output::{Destination, write_rows};

use super::scatter::{ScatterTarget, scatter_rows};
use super::{Routing, Shuffle};
use crate::sort::{RecycledRun, sort_reusing_memory};

/// The file counts for which files are sorted in place. Fewer files would save little memory, and more would make each
/// write too small.
const FILE_COUNT_RANGE: RangeInclusive<u32> = 8..=256;

/// The number of files to sort in parallel. Each sorter needs several megabytes and file descriptors in addition to its
/// rows.
fn get_sort_concurrency(resources: &Resources) -> usize {
    resources.thread_count.min(resources.memory_budget_bytes / (32 * MB)).min(get_open_file_budget() / 4).max(1)
}

/// `1 / FRAGMENTATION_DIVISOR` of the memory is set aside for allocations that one file's sort has freed and the next
/// cannot reuse.
const FRAGMENTATION_DIVISOR: usize = 4;

impl Shuffle {
    /// Whether writing every row twice is worthwhile: the input must be large, and each file likely to fit in memory.
    pub(super) fn should_sort_in_place(&self, size_hint: u64, resources: &Resources) -> bool {
        let compute_max_file_bytes = || {
            (resources.pool.reserve_spillable().capacity() / FRAGMENTATION_DIVISOR * (FRAGMENTATION_DIVISOR - 1)
                / get_sort_concurrency(resources)) as u64
        };
        !self.sort_keys.is_empty()
            && self.limit.is_none()
            && matches!(self.routing, Routing::Hash(_) | Routing::RoundRobin)
            && self.partitioning.dynamic_column_indexes.is_empty()
            && FILE_COUNT_RANGE.contains(&self.reducer_count)
            && size_hint > resources.memory_budget_bytes.min(128 * MB) as u64
            && (size_hint == Stream::UNKNOWN_SIZE
                || size_hint / u64::from(self.reducer_count) < compute_max_file_bytes())
    }

    /// Writes `routed` to its files and sorts each file. Returns the row count of each file.
    pub(super) fn sort_in_place(
        &self,
        routed: Stream,
        get_path: &(dyn Fn(u32) -> PathBuf + Sync),
        table_name: &str,
        resources: &Resources,
    ) -> Result<Vec<u64>> {
        let encoder = Arc::new(KeyEncoder::new(&self.stored_format, &[], &self.sort_keys));
        let key_validator = encoder.clone();
        let validated = routed.map(move |batch| {
            // Validate the keys now, so that an invalid key is reported while its line number is known.
            key_validator.validate_keys(&mut batch.block, &mut batch.spans, &mut batch.keys);
        });
        let unsorted_target = ScatterTarget::Files { get_path, table_name, final_dialect: None };
        let row_counts = scatter_rows(validated, &unsorted_target, None, false, resources)?;
        let _fragmentation_reserve = resources.pool.reserve(resources.memory_budget_bytes / FRAGMENTATION_DIVISOR / 2);

        let mut files: Vec<(u64, u32)> =
            row_counts.iter().copied().zip(0..).filter(|&(row_count, _)| row_count > 0).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let concurrency = get_sort_concurrency(resources).min(files.len()).max(1);
        // A file with over 5/4 of one worker's rows would be a straggler, so it is sorted alone with all threads.
        let rows_per_worker = row_counts.iter().sum::<u64>() / concurrency as u64;
        let (large_files, regular_files) =
            files.split_at(files.partition_point(|&(row_count, _)| row_count > rows_per_worker / 4 * 5));
        for (files, concurrency) in [(large_files, 1), (regular_files, concurrency.min(regular_files.len()))] {
            let divided_resources = resources.divide_among(concurrency);
            parallel::map_with_scratch(concurrency, files.to_vec(), |recycled_run, (_, file_id)| {
                self.sort_file(&get_path(file_id), table_name, &encoder, recycled_run, &divided_resources.for_task())
            })?;
        }
        Ok(row_counts)
    }

    fn sort_file(
        &self,
        path: &Path,
        table_name: &str,
        encoder: &Arc<KeyEncoder>,
        recycled_run: &mut RecycledRun,
        resources: &Resources,
    ) -> Result<()> {
        let mut file = File::options().read(true).write(true).open(path).context(table_name)?;
        let file_size = file.metadata().context(table_name)?.len();
        let input_file = Arc::new(file.try_clone().context(table_name)?);
        let rows = read_internal_rows(input_file, 0..file_size, table_name, resources.block_size())?;
        // The sort consumes all its input before it returns, so the file can be overwritten.
        let rows = sort_reusing_memory(rows.with_size_hint(file_size), encoder.clone(), recycled_run, resources)?;
        let destination =
            Destination { file: &file, name: table_name, codec: None, allows_broken_pipe: false, has_manifest: true };
        write_rows(Relation { format: self.stored_format.clone(), rows }, Buffer::default(), &destination, resources)?;
        file.stream_position().and_then(|end| file.set_len(end)).context(table_name)
    }
}
