//! Plans how each operator's rows are partitioned among tasks, and runs a stage wherever rows must be exchanged.

use std::ops::Range;
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::runtime::resources::MB;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::runtime::{lock, parallel};
use hpipe_execution::shuffle::Routing;
use hpipe_planner::{FileSplit, PhysicalOperator};
use hpipe_storage::store::objects::MAX_CONCURRENT_REQUESTS;
use hpipe_storage::store::{self};

use super::application::Application;
use super::nodes::{StageNode, find_scan};
use super::ranges::compute_range_bounds;
use super::shuffle_files::ShuffleFile;
use super::stage_spec::{
    PartitionedPlan, StageOutput, StageSpec, TASK_RESULT_FILE, TaskLimits, TaskPlan, TaskResult, read_json, write_json,
};

/// A join's right side is broadcast to every left task if its size is at most this multiple of `split_size`.
const MAX_BROADCAST_SPLITS: u64 = 2;
const MAX_SHUFFLE_PARTITIONS: u64 = 4000;
/// An exchange between two stages of N tasks has N * N ranges. N is limited so that a split has at most this many.
const MAX_RANGES_PER_SPLIT: u64 = 32;
const SAMPLES_PER_RANGE: usize = 100;

pub struct StagePlanner<'a> {
    pub application: &'a mut Application,
    pub scratch_directory: &'a Path,
    pub nodes: Vec<StageNode>,
    pub distributed_files: Vec<PathBuf>,
    pub limits: TaskLimits,
    pub split_size: u64,
    pub stage_count: usize,
}

impl PartitionedPlan {
    fn with_single_task(task_plan: TaskPlan) -> Self {
        Self { task_count: 1, task_plan }
    }

    fn map_plan(self, wrap_plan: impl FnOnce(Box<TaskPlan>) -> TaskPlan) -> Self {
        Self { task_count: self.task_count, task_plan: wrap_plan(Box::new(self.task_plan)) }
    }

    fn with_operator(self, node_index: usize) -> Self {
        self.map_plan(|input| TaskPlan::Operator { node_index, inputs: vec![*input] })
    }

    fn from_shuffle_partitions(task_count: usize, files: Vec<ShuffleFile>) -> Self {
        Self {
            task_count,
            task_plan: TaskPlan::ShufflePartition { files, partitions_per_task: 1, is_round_robin: false },
        }
    }

    /// Returns a plan in which task `i` reads the files that task `i` of the previous stage wrote.
    fn from_task_files(results: Vec<TaskResult>) -> Self {
        Self {
            task_count: results.len(),
            task_plan: TaskPlan::Files(results.into_iter().map(|result| result.files).collect()),
        }
    }
}

fn collect_files(results: Vec<TaskResult>) -> Vec<ShuffleFile> {
    results.into_iter().flat_map(|result| result.files).collect()
}

fn sum_file_sizes(results: &[TaskResult]) -> u64 {
    results.iter().flat_map(|result| &result.files).map(|file| file.identity.size).sum()
}

fn compute_task_count(bytes: u64, split_size: u64) -> usize {
    let split_count = bytes.div_ceil(split_size);
    split_count.min((split_count * MAX_RANGES_PER_SPLIT).isqrt()).clamp(1, MAX_SHUFFLE_PARTITIONS) as usize
}

/// Assigns a consecutive range of `splits` to each task: up to 32 tasks for small inputs, then one per 256 MB, and fewer
/// if `compute_task_count` gives fewer.
fn assign_splits(splits: &[FileSplit], split_size: u64) -> Vec<Range<usize>> {
    let get_split_size = |split: &FileSplit| split.source.byte_range().map_or(0, |bytes| bytes.end - bytes.start);
    let total_bytes = splits.iter().map(get_split_size).sum::<u64>();
    let min_task_bytes = total_bytes / compute_task_count(total_bytes, split_size) as u64;
    let target_task_bytes = (total_bytes / 32).min(min_task_bytes.max(256 * MB as u64));
    let mut split_ranges = Vec::new();
    let mut start = 0;
    let mut accumulated_bytes = 0;
    for (index, split) in splits.iter().enumerate() {
        accumulated_bytes += get_split_size(split);
        if accumulated_bytes >= target_task_bytes && index + 1 < splits.len() {
            split_ranges.push(start..index + 1);
            (start, accumulated_bytes) = (index + 1, 0);
        }
    }
    split_ranges.push(start..splits.len());
    split_ranges
}

impl StagePlanner<'_> {
    /// Runs `plan` as one stage, and returns each task's result.
    pub fn run_stage(&mut self, plan: PartitionedPlan, output: StageOutput) -> Result<Vec<TaskResult>> {
        self.stage_count += 1;
        let stage_directory = self.scratch_directory.join(format!("stage-{}", self.stage_count));
        let task_count = plan.task_count;
        store::create_shared_directory(&stage_directory)?;
        write_json(
            &stage_directory.with_extension("json"),
            &StageSpec { plan, output, distributed_files: self.distributed_files.clone(), limits: self.limits.clone() },
        )?;
        let attempts = self.application.run_stage(&stage_directory, task_count)?;
        let results = parallel::map(MAX_CONCURRENT_REQUESTS, attempts, |attempt| {
            read_json::<TaskResult>(&stage_directory.join(attempt).join(TASK_RESULT_FILE))
        })?;
        // `--stats` reports the row counts of only the last shuffle's reducers.
        if results.iter().any(|result| !lock(&result.stats.rows_per_reducer).is_empty()) {
            lock(&STATS.rows_per_reducer).clear();
        }
        for result in &results {
            STATS.merge(&result.stats);
        }
        Ok(results)
    }

    pub fn materialize(&mut self, plan: PartitionedPlan) -> Result<Vec<ShuffleFile>> {
        self.run_stage(plan, StageOutput::Materialize).map(collect_files)
    }

    fn coalesce_to_one_task(&mut self, plan: PartitionedPlan) -> Result<PartitionedPlan> {
        if plan.task_count == 1 {
            Ok(plan)
        } else {
            Ok(PartitionedPlan::with_single_task(TaskPlan::Broadcast(self.materialize(plan)?)))
        }
    }

    /// Runs `plan` with an `output` of `partition_count` partitions, whose reader does not depend on their boundaries.
    /// Adjacent partitions are merged if the stage has written less than was estimated.
    fn exchange_with_merging(
        &mut self,
        plan: PartitionedPlan,
        output: StageOutput,
        partition_count: usize,
    ) -> Result<PartitionedPlan> {
        let results = self.run_stage(plan, output)?;
        let partitions_per_task =
            (partition_count / compute_task_count(sum_file_sizes(&results), self.split_size)).max(1);
        Ok(PartitionedPlan {
            task_count: partition_count.div_ceil(partitions_per_task),
            task_plan: TaskPlan::ShufflePartition {
                files: collect_files(results),
                partitions_per_task: partitions_per_task as u32,
                is_round_robin: false,
            },
        })
    }

    /// Range-partitions `plan` by the keys of the node at `key_node_index`. If `range_count` is `None`, it is derived
    /// from the data size.
    fn partition_by_range(
        &mut self,
        plan: PartitionedPlan,
        key_node_index: usize,
        range_count: Option<usize>,
    ) -> Result<PartitionedPlan> {
        let sample_count = SAMPLES_PER_RANGE * (range_count.unwrap_or(0) / plan.task_count + 2);
        let mut results = self.run_stage(plan, StageOutput::Sample { key_node_index, sample_count })?;
        let samples = results.iter_mut().flat_map(|result| std::mem::take(&mut result.samples)).collect();
        let bounds = compute_range_bounds(
            samples,
            range_count.unwrap_or(compute_task_count(sum_file_sizes(&results), self.split_size)),
        );
        if bounds.is_empty() {
            return Ok(PartitionedPlan::with_single_task(TaskPlan::Broadcast(collect_files(results))));
        }
        let task_count = bounds.len() + 1;
        Ok(PartitionedPlan::from_shuffle_partitions(
            task_count,
            collect_files(self.run_stage(
                PartitionedPlan::from_task_files(results),
                StageOutput::ByRange { key_node_index, bounds },
            )?),
        ))
    }

    fn plan_scan(&mut self, node_index: usize, is_single_task: bool) -> Option<PartitionedPlan> {
        let plan = &mut self.nodes[node_index].plan;
        let is_single_task = is_single_task || matches!(plan.operator, PhysicalOperator::Merge { .. });
        let scan = find_scan(plan)?;
        let split_ranges = if is_single_task || scan.select.query.needs_row_ordinals() {
            Vec::from([0..scan.splits.len(); 1])
        } else {
            assign_splits(&scan.splits, self.split_size)
        };
        Some(PartitionedPlan {
            task_count: split_ranges.len(),
            task_plan: TaskPlan::Splits { node_index, split_ranges },
        })
    }

    /// Plans the output of the operator at `node_index`, and runs the stages that it depends on.
    pub fn plan_node(&mut self, node_index: usize) -> Result<PartitionedPlan> {
        if let Some(scan) = self.plan_scan(node_index, false) {
            return Ok(scan);
        }
        let inputs = self.nodes[node_index].input_indices.clone();
        let input = match &self.nodes[node_index].plan.operator {
            PhysicalOperator::OneRow => {
                return Ok(PartitionedPlan::with_single_task(TaskPlan::Operator { node_index, inputs: Vec::new() }));
            }
            PhysicalOperator::Union(_) => {
                let branches = inputs.iter().map(|&branch| self.plan_node(branch)).collect::<Result<Vec<_>>>()?;
                return Ok(PartitionedPlan {
                    task_count: branches.iter().map(|branch| branch.task_count).sum(),
                    task_plan: TaskPlan::Union(branches),
                });
            }
            PhysicalOperator::Join(_, join) => return self.plan_join(node_index, join.kind.keeps_unmatched_right()),
            PhysicalOperator::Shuffle(..) => {
                return Ok(self
                    .plan_reducer_input(node_index, false)?
                    .map_plan(|input| TaskPlan::Reducer { node_index, input }));
            }
            // A scan may pass an aggregate columnar blocks without text, which cannot be written to shuffle files.
            PhysicalOperator::Aggregate { aggregation, .. } if aggregation.encoder.projection.needs_row_ordinals => {
                self.plan_scan(inputs[0], true).map_or_else(|| self.plan_node(inputs[0]), Ok)?
            }
            _ => self.plan_node(inputs[0])?,
        };
        let input = match &self.nodes[node_index].plan.operator {
            _ if input.task_count == 1 => input,
            PhysicalOperator::Select(_, select) if !select.query.needs_row_ordinals() => input,
            PhysicalOperator::DropColumns(..) => input,
            PhysicalOperator::Aggregate { aggregation, .. } if !aggregation.encoder.projection.needs_row_ordinals => {
                let records = self.partition_by_range(
                    input.map_plan(|input| TaskPlan::PartialAggregate { node_index, input }),
                    node_index,
                    None,
                )?;
                return Ok(records.map_plan(|input| TaskPlan::FinalAggregate { node_index, input }));
            }
            PhysicalOperator::Sort { row_limit, .. } if !row_limit.is_some_and(|limit| limit.has_limit()) => {
                self.partition_by_range(input, node_index, None)?
            }
            PhysicalOperator::Sort { .. } | PhysicalOperator::Limit(..) => {
                self.coalesce_to_one_task(input.with_operator(node_index))?
            }
            // The preceding window has already partitioned the rows by the same keys.
            PhysicalOperator::Window { windows, is_input_sorted: true, .. } if !windows.partition_keys.is_empty() => {
                input
            }
            PhysicalOperator::Window { windows, .. } if !windows.partition_keys.is_empty() => {
                self.partition_by_range(input, node_index, None)?
            }
            _ => self.coalesce_to_one_task(input)?,
        };
        Ok(input.with_operator(node_index))
    }

    fn plan_join(&mut self, node_index: usize, keeps_unmatched_right: bool) -> Result<PartitionedPlan> {
        let input_indices = self.nodes[node_index].input_indices.clone();
        let left_size = self.nodes[input_indices[0]].plan.input_size_bytes.unwrap_or(0);
        let (right, left) = (self.plan_node(input_indices[1])?, self.plan_node(input_indices[0])?);
        let build_join = |left: PartitionedPlan, right| {
            left.map_plan(|left| TaskPlan::Operator { node_index, inputs: vec![*left, right] })
        };
        if left.task_count == 1 && right.task_count == 1 {
            return Ok(build_join(left, right.task_plan));
        }
        let right_results = self.run_stage(right, StageOutput::Materialize)?;
        // An outer join that keeps unmatched right rows cannot broadcast to several tasks, because no single task could
        // tell that a right row has no match.
        if sum_file_sizes(&right_results) <= MAX_BROADCAST_SPLITS * self.split_size
            && (left.task_count == 1 || !keeps_unmatched_right)
        {
            return Ok(build_join(left, TaskPlan::Broadcast(collect_files(right_results))));
        }
        let partition_count = compute_task_count(sum_file_sizes(&right_results) + left_size, self.split_size);
        let left_task_count = left.task_count;
        let source_task_count = left_task_count + if keeps_unmatched_right { right_results.len() } else { 0 };
        let to_join_records = |side: PartitionedPlan, is_left, first_task_index| {
            side.map_plan(|input| TaskPlan::JoinRecords { node_index, is_left, first_task_index, input })
        };
        let sides = vec![
            to_join_records(PartitionedPlan::from_task_files(right_results), false, left_task_count),
            to_join_records(left, true, 0),
        ];
        let both_sides = PartitionedPlan {
            task_count: sides.iter().map(|side| side.task_count).sum(),
            task_plan: TaskPlan::Union(sides),
        };
        let by_key = StageOutput::ByJoinKey { partition_count: partition_count as u32 };
        let joined_rows = self
            .exchange_with_merging(both_sides, by_key, partition_count)?
            .map_plan(|input| TaskPlan::JoinMatches { node_index, input });
        let by_source_task = StageOutput::BySourceTask { partition_count: source_task_count as u32 };
        Ok(self
            .exchange_with_merging(joined_rows, by_source_task, source_task_count)?
            .map_plan(TaskPlan::RestoreLeftOrder))
    }

    /// Plans the input of the shuffle at `node_index`. With several reducers, each task gets one reducer's rows.
    pub fn plan_reducer_input(&mut self, node_index: usize, writes_table: bool) -> Result<PartitionedPlan> {
        let PhysicalOperator::Shuffle(_, shuffle) = &self.nodes[node_index].plan.operator else {
            unreachable!("node {node_index} must be a shuffle")
        };
        let shuffle = shuffle.clone();
        let plan = self
            .plan_node(self.nodes[node_index].input_indices[0])?
            .map_plan(|input| TaskPlan::ValidateKeys { node_index, input });
        // Hive's INSERT is map-only unless it needs a reducer, and each of its tasks writes a file.
        let is_map_only = shuffle.sort_keys.is_empty() && shuffle.script.is_none() && shuffle.limit.is_none();
        if shuffle.reducer_count == 1
            && (plan.task_count == 1 || (writes_table && is_map_only && shuffle.allows_file_per_task))
        {
            return Ok(plan);
        }
        if shuffle.routing == Routing::Ranges && shuffle.reducer_count > 1 {
            return self.partition_by_range(plan, node_index, Some(shuffle.reducer_count as usize));
        }
        let routes_by_table_partition =
            shuffle.reducer_count == 1 && !shuffle.partitioning.dynamic_column_indexes.is_empty();
        let partition_count = if routes_by_table_partition {
            plan.task_count.min(MAX_SHUFFLE_PARTITIONS as usize) as u32
        } else {
            shuffle.reducer_count
        };
        let files = collect_files(self.run_stage(plan, StageOutput::ByReducer { node_index, partition_count })?);
        let is_round_robin = shuffle.routing == Routing::RoundRobin && !routes_by_table_partition;
        Ok(PartitionedPlan {
            task_count: partition_count as usize,
            task_plan: TaskPlan::ShufflePartition { files, partitions_per_task: 1, is_round_robin },
        })
    }
}
