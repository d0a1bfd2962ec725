//! Range partitioning: computes key ranges of about equal size from samples.

use std::sync::Arc;

use hpipe_core::key::{KeyEncoder, RecordKeyOrder, RowOrdering};
use hpipe_core::row::Batch;
use hpipe_planner::{PhysicalOperator, PhysicalPlan};

/// Sampled keys, each with the number of row bytes that it represents.
pub type Samples = Vec<(Vec<u8>, u64)>;

/// Computes the partitioning keys of an operator's input. Rows with equal keys must go to the same task.
pub struct RangeKeys {
    ordering: Box<dyn RowOrdering>,
    /// For an aggregation, only the group prefix of a record's key is used for partitioning.
    aggregation: Option<Arc<hpipe_execution::aggregate::Aggregation>>,
}

impl RangeKeys {
    pub fn from_plan(plan: &PhysicalPlan) -> Self {
        let encoder = match &plan.operator {
            PhysicalOperator::Aggregate { aggregation, .. } => {
                return Self { ordering: Box::new(RecordKeyOrder), aggregation: Some(aggregation.clone()) };
            }
            PhysicalOperator::Sort { input, keys, .. } => KeyEncoder::for_sort(&input.format, keys),
            PhysicalOperator::Window { input, windows, .. } => {
                KeyEncoder::new(&input.format, &windows.partition_keys, &[])
            }
            PhysicalOperator::Shuffle(_, shuffle) => {
                KeyEncoder::new(&shuffle.input_format, &[], &shuffle.get_input_sort_keys())
            }
            _ => unreachable!("only aggregate, sort, window and shuffle operators are range-partitioned"),
        };
        Self { ordering: Box::new(encoder), aggregation: None }
    }

    /// Calls `get_partition` with each row's key and length, and stores the results in `Batch::destinations`.
    pub fn route_batch(
        &self,
        Batch { block, spans, keys, destinations, .. }: &mut Batch,
        mut get_partition: impl FnMut(&[u8], usize) -> u32,
    ) {
        self.ordering.encode(block, spans, keys);
        destinations.clear();
        destinations.extend(keys.iter_padded().zip(block.rows.iter()).map(|(key, row)| {
            let (padded_key, full_key_len) = key;
            let key_len = self.aggregation.as_ref().map_or(full_key_len, |aggregation| aggregation.group_key_len(key));
            get_partition(&padded_key[..key_len], row.len())
        }));
    }
}

/// Samples one key per `stride_bytes` bytes of rows. At `2 * target_count` keys, it drops every other key and
/// doubles `stride_bytes`.
pub struct Sampler {
    keys: Vec<Vec<u8>>,
    target_count: usize,
    stride_bytes: u64,
    bytes_since_sample: u64,
}

impl Sampler {
    pub fn new(target_count: usize) -> Self {
        Self { keys: Vec::new(), target_count, stride_bytes: 1, bytes_since_sample: 0 }
    }

    pub fn add_row(&mut self, key: &[u8], row_len: usize) {
        self.bytes_since_sample += row_len as u64;
        while self.bytes_since_sample >= self.stride_bytes {
            self.bytes_since_sample -= self.stride_bytes;
            // A 256-byte prefix is sufficient as a range bound.
            self.keys.push(key[..key.len().min(256)].to_vec());
            if self.keys.len() >= 2 * self.target_count {
                self.keys = std::mem::take(&mut self.keys).into_iter().skip(1).step_by(2).collect();
                self.stride_bytes *= 2;
            }
        }
    }

    pub fn to_samples(&self) -> Samples {
        self.keys.iter().map(|key| (key.clone(), self.stride_bytes)).collect()
    }
}

/// Returns the inclusive lower bound of every range except the first. If there are few distinct keys, the result has
/// fewer than `range_count` ranges.
pub fn compute_range_bounds(mut samples: Samples, range_count: usize) -> Vec<Vec<u8>> {
    samples.sort();
    let sum_weights = |samples: &[(Vec<u8>, u64)]| samples.iter().map(|(_, bytes)| u128::from(*bytes)).sum::<u128>();
    let total_weight = sum_weights(&samples);
    let mut bounds = Vec::new();
    let mut cumulative_weight = 0;
    for equal_samples in samples.chunk_by(|a, b| a.0 == b.0) {
        if cumulative_weight * range_count as u128 >= (bounds.len() as u128 + 1) * total_weight {
            bounds.push(equal_samples[0].0.clone());
        }
        cumulative_weight += sum_weights(equal_samples);
    }
    bounds
}
