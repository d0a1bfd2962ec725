//! The partitioning step of the sample sort: groups one chunk of entries by bucket, in place.

use super::entry::Sortable;

const MAX_CELL_BITS: u32 = 13;

/// Looks up the length in bytes of the row that an entry refers to.
pub trait RowLengths<E>: Sync {
    fn row_len(&self, entry: E) -> usize;
}

#[derive(Clone, Copy, Default)]
pub struct BucketSize {
    pub row_count: usize,
    pub byte_count: usize,
}

/// The bucket boundaries of a sample sort, with a lookup table that narrows the binary search over them. A splitter is
/// the minimum head (`Sortable::get_head`) of a bucket; bucket 0 has none.
pub struct Splitters {
    /// The splitters in ascending order, followed by enough `u64::MAX` sentinels that no search runs out of bounds.
    padded_splitters: Vec<u64>,
    splitter_count: usize,
    /// The range of the splitters is divided into cells of `1 << cell_shift` values. Element `i` is the number of
    /// splitters below cell `i`.
    cells: Vec<u16>,
    cell_shift: u32,
    /// The number of binary search iterations needed by the cell that contains the most splitters.
    search_step_count: u32,
}

impl Splitters {
    /// Chooses splitters that divide `sample` into about `bucket_count` equal buckets, at most 30,000. A head that is
    /// frequent enough to fill half a bucket gets an equality bucket, which contains no other head.
    pub fn new(mut sample: Vec<u64>, bucket_count: usize) -> Self {
        sample.sort_unstable();
        let mut heads = Vec::new();
        for index in (1..bucket_count).map(|bucket| bucket * sample.len() / bucket_count) {
            heads.push(sample[index]);
            if sample[index - (sample.len() / bucket_count).div_ceil(2)] == sample[index] {
                heads.push(sample[index] + 1);
            }
        }
        heads.sort_unstable();
        heads.dedup();
        let head_span = heads[heads.len() - 1] - heads[0];
        let cell_bits = (heads.len().ilog2() + 3).min(MAX_CELL_BITS);
        let cell_shift = (64 - head_span.leading_zeros()).saturating_sub(cell_bits);
        let mut cells = vec![0u16; (head_span >> cell_shift) as usize + 1];
        for head in &heads {
            cells[((head - heads[0]) >> cell_shift) as usize] += 1;
        }
        let search_step_count = cells.iter().max().map_or(0, |max_count| max_count.ilog2() + 1);
        let mut prefix_sum = 0;
        for count in &mut cells {
            prefix_sum += std::mem::replace(count, prefix_sum);
        }
        let splitter_count = heads.len();
        heads.resize(splitter_count + (1 << search_step_count), u64::MAX);
        Self { padded_splitters: heads, splitter_count, cells, cell_shift, search_step_count }
    }

    pub fn bucket_count(&self) -> usize {
        self.splitter_count + 1
    }

    pub fn is_equality_bucket(&self, bucket_index: usize) -> bool {
        bucket_index > 0
            && self.padded_splitters[bucket_index].wrapping_sub(self.padded_splitters[bucket_index - 1]) == 1
    }
}

pub struct PartitionScratch<E> {
    /// The bucket index of each entry of the chunk.
    buckets: Vec<u16>,
    reordered: Vec<E>,
}

impl<E> Default for PartitionScratch<E> {
    fn default() -> Self {
        Self { buckets: Vec::new(), reordered: Vec::new() }
    }
}

impl<E: Sortable> PartitionScratch<E> {
    /// Stably reorders the entries of `chunk` by bucket, and returns the size of each bucket.
    #[inline(never)]
    pub fn partition_chunk(
        &mut self,
        chunk: &mut [&mut [E]],
        splitters: &Splitters,
        row_lengths: &impl RowLengths<E>,
    ) -> Vec<BucketSize> {
        self.buckets.resize(chunk.iter().map(|slice| slice.len()).sum(), 0);
        let mut bucket_sizes = vec![BucketSize::default(); splitters.bucket_count()];
        let mut buckets = &mut self.buckets[..];
        for slice in chunk.iter() {
            let (groups, remainder) = slice.as_chunks::<8>();
            let (group_buckets, remainder_buckets) =
                buckets.split_off_mut(..slice.len()).unwrap_or_default().as_chunks_mut();
            for (group, buckets) in groups.iter().zip(group_buckets) {
                *buckets = classify_entries(group, splitters, &mut bucket_sizes, row_lengths);
            }
            for (&entry, bucket) in remainder.iter().zip(remainder_buckets) {
                [*bucket] = classify_entries(&[entry], splitters, &mut bucket_sizes, row_lengths);
            }
        }
        let mut next_offsets: Vec<usize> = bucket_sizes
            .iter()
            .scan(0, |prefix_sum, size| Some(std::mem::replace(prefix_sum, *prefix_sum + size.row_count)))
            .collect();
        self.reordered.resize(self.buckets.len(), E::zeroed());
        let (reordered, mut buckets) = (&mut self.reordered[..], &self.buckets[..]);
        for slice in chunk.iter() {
            for (&entry, &bucket) in slice.iter().zip(buckets.split_off(..slice.len()).unwrap_or_default()) {
                let offset = &mut next_offsets[usize::from(bucket)];
                reordered[*offset] = entry;
                *offset += 1;
            }
        }
        let mut reordered = &*reordered;
        for slice in chunk {
            slice.copy_from_slice(reordered.split_off(..slice.len()).unwrap_or_default());
        }
        bucket_sizes
    }
}

/// Returns the bucket index of each entry, and adds the entry to `bucket_sizes`. The `N` binary searches are
/// interleaved, so that their load latencies overlap.
#[inline(always)]
fn classify_entries<E: Sortable, const N: usize>(
    entries: &[E; N],
    splitters: &Splitters,
    bucket_sizes: &mut [BucketSize],
    row_lengths: &impl RowLengths<E>,
) -> [u16; N] {
    let (cells, padded_splitters) = (&splitters.cells[..], &splitters.padded_splitters[..]);
    let mut bucket_indexes = [0; N];
    for (bucket_index, entry) in bucket_indexes.iter_mut().zip(entries) {
        let cell = entry.get_head().saturating_sub(padded_splitters[0]) >> splitters.cell_shift;
        *bucket_index = usize::from(cells[cell.min(cells.len() as u64 - 1) as usize]);
    }
    for step in (0..splitters.search_step_count).rev().map(|power| 1 << power) {
        for (bucket_index, entry) in bucket_indexes.iter_mut().zip(entries) {
            let probe_index = *bucket_index + step;
            *bucket_index = std::hint::select_unpredictable(
                padded_splitters[probe_index - 1] <= entry.get_head(),
                probe_index,
                *bucket_index,
            );
        }
    }
    let mut buckets = [0; N];
    for ((bucket, bucket_index), &entry) in buckets.iter_mut().zip(bucket_indexes).zip(entries) {
        let size = &mut bucket_sizes[bucket_index];
        (size.row_count, size.byte_count, *bucket) =
            (size.row_count + 1, size.byte_count + row_lengths.row_len(entry), bucket_index as u16);
    }
    buckets
}
