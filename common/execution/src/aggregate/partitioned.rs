//! Aggregates buffered rows with no hash table, partial records or sorter:
//!
//! ```text
//! segments ── pack keys ──▶ codes ── reorder by range of codes ──▶ partitions ── rank the codes ──▶ groups, in key order
//! ```
//!
//! A partition is small enough for its groups' states to stay in the CPU cache, and each is one task.
//!
//! With DISTINCT, the codes include its argument, so each distinct value is in one partition, but a group may span several.
//! Partitions then yield partial records, in key order.

use std::rc::Rc;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::{Batch, Stream, defer_load, with_best_instruction_set};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{Array, gather_slice};

use super::combine::FinalAggregate;
use super::key_packing::KeyPacking;
use super::plan::Aggregation;
use super::record_writer::{RecordWriter, TableMemory};
use super::row_buffer::{ArgumentRows, RowBuffer};

/// With more partitions, a segment would have too few rows in each.
const MAX_PARTITIONS: usize = 1024;
const MAX_PARTITION_BLOCKS: usize = 4;
const SAMPLES_PER_PARTITION: usize = 16;
/// The assumed size of one aggregate's state.
const STATE_BYTES: usize = 16;
/// Codes are ranked through a bitmap if their range has at most this many values for each row, and otherwise by a sort.
const MAX_BITMAP_BITS_PER_ROW: u64 = 256;

/// All rows of an aggregation's input.
pub struct BufferedInput {
    pub buffers: Vec<RowBuffer>,
    pub packing: KeyPacking,
    /// Covers `buffers`.
    pub memory: Arc<TableMemory>,
}

/// A segment whose rows are ordered by partition.
struct PartitionedSegment {
    codes: Vec<u64>,
    arguments: ArgumentRows,
    /// The index of each partition's first row, followed by the row count.
    partition_starts: Vec<u32>,
}

struct PartitionedInput {
    segments: Vec<PartitionedSegment>,
    packing: KeyPacking,
    aggregation: Arc<Aggregation>,
    /// `None` if partitions yield partial records.
    output: Option<FinalAggregate>,
    memory: Arc<TableMemory>,
}

/// Returns one row for each group of `input`, in key order.
pub fn aggregate_partitions(
    BufferedInput { buffers, packing, memory }: BufferedInput,
    aggregation: Arc<Aggregation>,
    output: FinalAggregate,
    resources: &Resources,
) -> Result<Stream> {
    record_code_path("partitions of buffered rows");
    let buffered_bytes: usize = buffers.iter().map(RowBuffer::memory_size).sum();
    let segments = buffers
        .into_iter()
        .enumerate()
        .flat_map(|(buffer_index, buffer)| buffer.segments.into_iter().map(move |segment| (buffer_index, segment)));
    let segments = parallel::map(resources.thread_count, segments.collect(), |(buffer_index, segment)| {
        Ok((packing.pack_keys(segment.keys, buffer_index), segment.arguments))
    })?;

    let row_count: usize = segments.iter().map(|(codes, _)| codes.len()).sum();
    let total_bytes = buffered_bytes + row_count * aggregation.aggregates.len() * STATE_BYTES;
    let min_partition_count = row_count.div_ceil(MAX_PARTITION_BLOCKS * get_tuning().block_rows);
    let partition_count =
        total_bytes.div_ceil(resources.max_batch_bytes()).max(min_partition_count).min(MAX_PARTITIONS);
    let sample_step = row_count.div_ceil(partition_count * SAMPLES_PER_PARTITION).max(1);
    let mut sample = Vec::from_iter(segments.iter().flat_map(|(codes, _)| codes.iter().step_by(sample_step).copied()));
    sample.sort_unstable();
    let mut splitters =
        Vec::from_iter((1..partition_count).map(|index| sample[index * sample.len() / partition_count]));
    splitters.dedup();

    let segments = parallel::map(resources.thread_count, segments, |(codes, arguments)| {
        Ok(partition_segment(codes, arguments, &splitters))
    })?;
    let (output, record_merger) = if aggregation.has_distinct { (None, Some(output)) } else { (Some(output), None) };
    let input = Arc::new(PartitionedInput { segments, packing, aggregation, output, memory });
    let mut partitions = 0..=splitters.len();
    let rows = Stream::new(move |_, _| {
        let Some(partition) = partitions.next() else { return Ok(None) };
        let input = input.clone();
        defer_load(move |batch, _| input.aggregate_partition(partition, batch))
    });
    let rows = rows.with_size_hint(total_bytes as u64).with_slow_start();
    Ok(match record_merger {
        Some(merger) => rows.apply(merger),
        None => rows,
    })
}

/// Reorders the rows stably by partition. Each of `splitters` is the first code of a partition after the first.
fn partition_segment(codes: Vec<u64>, arguments: ArgumentRows, splitters: &[u64]) -> PartitionedSegment {
    let partitions = find_partitions(&codes, splitters);
    let mut partition_starts = vec![0; splitters.len() + 2];
    partitions.iter().for_each(|&partition| partition_starts[partition as usize + 1] += 1);
    (0..=splitters.len()).for_each(|partition| partition_starts[partition + 1] += partition_starts[partition]);
    if partitions.is_sorted() {
        return PartitionedSegment { codes, arguments, partition_starts };
    }
    let (mut rows, mut next_positions) = (vec![0; codes.len()], partition_starts.clone());
    for (row, partition) in (0..).zip(partitions) {
        rows[next_positions[partition as usize] as usize] = row;
        next_positions[partition as usize] += 1;
    }
    let (vectors, ordinals) = arguments.gather(&rows);
    let to_arrays =
        |vectors: Vec<_>| vectors.into_iter().map(|values| Array::from(Rc::unwrap_or_clone(values))).collect();
    let arguments = ArgumentRows { arrays: vectors.into_iter().map(to_arrays).collect(), ordinals };
    PartitionedSegment { codes: gather_slice(&codes, &rows), arguments, partition_starts }
}

/// Returns for each of `codes` the number of `splitters` that are at most that code.
fn find_partitions(codes: &[u64], splitters: &[u64]) -> Vec<u32> {
    /// The binary searches of this many codes advance together, so that their loads overlap.
    const LANE_COUNT: usize = 8;
    let mut padded_splitters = splitters.to_vec();
    padded_splitters.resize((splitters.len() + 1).next_power_of_two(), u64::MAX);
    let mask = padded_splitters.len() - 1;
    let search = |codes: &[u64; LANE_COUNT]| {
        let mut counts = [0; LANE_COUNT];
        let mut step = padded_splitters.len() / 2;
        while step > 0 {
            for (count, &code) in counts.iter_mut().zip(codes) {
                let is_below = padded_splitters[(*count + step - 1) & mask] <= code;
                *count = std::hint::select_unpredictable(is_below, *count + step, *count);
            }
            step /= 2;
        }
        counts.map(|count| count.min(splitters.len()) as u32)
    };
    let (groups, tail) = codes.as_chunks::<LANE_COUNT>();
    let mut partitions = Vec::with_capacity(codes.len());
    groups.iter().for_each(|group| partitions.extend(search(group)));
    partitions.extend(tail.iter().map(|&code| search(&[code; LANE_COUNT])[0]));
    partitions
}

impl PartitionedInput {
    fn aggregate_partition(&self, partition: usize, batch: &mut Batch) -> Result<()> {
        let get_rows =
            |segment: &PartitionedSegment| segment.partition_starts[partition]..segment.partition_starts[partition + 1];
        let mut codes = Vec::new();
        for segment in &self.segments {
            let rows = get_rows(segment);
            codes.extend_from_slice(&segment.codes[rows.start as usize..rows.end as usize]);
        }
        let (mut groups, mut group_codes) = rank_codes(&codes);
        let aggregation = &*self.aggregation;
        let mut accumulators = aggregation.create_accumulators();
        if aggregation.has_distinct {
            let (key_codes, distinct_values) = self.packing.split_last_key(&group_codes);
            let value_groups;
            (value_groups, group_codes) = rank_sorted_codes(key_codes);
            groups = gather_slice(&value_groups, &groups);
            let arguments = [Rc::new(distinct_values)];
            for index in aggregation.iter_distinct_indices() {
                accumulators[index].resize(group_codes.len());
                accumulators[index].update_batch(&value_groups, &arguments, &[]);
            }
        }
        accumulators.iter_mut().for_each(|accumulator| accumulator.resize(group_codes.len()));
        let mut remaining_groups = &groups[..];
        for segment in self.segments.iter().filter(|segment| !get_rows(segment).is_empty()) {
            let rows = Vec::from_iter(get_rows(segment));
            let segment_groups = remaining_groups.split_off(..rows.len()).expect("every row has a group");
            let (arguments, ordinals) = segment.arguments.gather(&rows);
            for (accumulator, arguments) in
                accumulators.iter_mut().zip(&arguments).filter(|(_, arguments)| !arguments.is_empty())
            {
                accumulator.update_batch(segment_groups, arguments, &ordinals);
            }
        }
        let mut keys = ByteStrings::default();
        self.packing.encode_keys(&group_codes, aggregation.keys.len(), &mut keys);
        match &self.output {
            Some(output) => output.write_all_groups(&keys, &accumulators, batch),
            None => RecordWriter::new(&mut batch.block.rows, None, aggregation, &self.memory).write_group_records(
                (&keys, None),
                0..keys.len(),
                (&accumulators, 0),
            )?,
        }
        Ok(())
    }
}

/// Like `rank_codes`, for ascending `codes`.
fn rank_sorted_codes(mut codes: Vec<u64>) -> (Vec<u32>, Vec<u64>) {
    let mut ranks = Vec::with_capacity(codes.len());
    for (rank, equal_codes) in (0..).zip(codes.chunk_by(|a, b| a == b)) {
        ranks.resize(ranks.len() + equal_codes.len(), rank);
    }
    codes.dedup();
    (ranks, codes)
}

/// Returns the index of each of `codes` among the distinct codes, and those in ascending order.
fn rank_codes(codes: &[u64]) -> (Vec<u32>, Vec<u64>) {
    let (min, max) = with_best_instruction_set(
        #[inline(always)]
        || codes.iter().fold((u64::MAX, 0), |(min, max), &code| (code.min(min), code.max(max))),
    );
    if max.wrapping_sub(min) < codes.len() as u64 * MAX_BITMAP_BITS_PER_ROW && get_tuning().uses_direct_index {
        return with_best_instruction_set(
            #[inline(always)]
            || rank_dense_codes(codes, min, max),
        );
    }
    let mut entries = Vec::from_iter((0u32..).zip(codes).map(|(row, &code)| (code, row)));
    entries.sort_unstable_by_key(|&(code, _)| code);
    let (mut ranks, mut distinct_codes) = (vec![0; codes.len()], Vec::new());
    for equal_entries in entries.chunk_by(|a, b| a.0 == b.0) {
        equal_entries.iter().for_each(|&(_, row)| ranks[row as usize] = distinct_codes.len() as u32);
        distinct_codes.push(equal_entries[0].0);
    }
    (ranks, distinct_codes)
}

#[inline(always)]
fn rank_dense_codes(codes: &[u64], min: u64, max: u64) -> (Vec<u32>, Vec<u64>) {
    let locate_bit = |code: u64| (((code - min) / 64) as usize, (code - min) % 64);
    let mut bitmap = vec![0u64; locate_bit(max).0 + 1];
    for (word_index, bit_index) in codes.iter().map(|&code| locate_bit(code)) {
        bitmap[word_index] |= 1 << bit_index;
    }
    let mut first_ranks = vec![0; bitmap.len()];
    let mut group_count = 0;
    for (first_rank, word) in first_ranks.iter_mut().zip(&bitmap) {
        *first_rank = group_count;
        group_count += word.count_ones();
    }
    let (mut ranks, mut distinct_codes) = (vec![0; codes.len()], vec![0; group_count as usize]);
    for (rank, &code) in ranks.iter_mut().zip(codes) {
        let (word_index, bit_index) = locate_bit(code);
        *rank = first_ranks[word_index] + (bitmap[word_index] & ((1 << bit_index) - 1)).count_ones();
        distinct_codes[*rank as usize] = code;
    }
    (ranks, distinct_codes)
}
