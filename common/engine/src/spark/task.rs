//! The executor's entry point, which runs one attempt of one task.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::{Relation, RowOrdinals, Stream};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::runtime::{cleanup, lock, parallel};
use hpipe_core::usage;
use hpipe_execution::shuffle::Shuffle;
use hpipe_execution::{aggregate, join};
use hpipe_expr::convert_to_text;
use hpipe_planner::{PhysicalOperator, PhysicalPlan, Statement};
use hpipe_storage::store;

use super::nodes::{StageNode, find_scan, flatten_plan};
use super::ranges::{RangeKeys, Sampler};
use super::shuffle_files;
use super::stage_spec::{
    STATEMENT_FILE, StageOutput, StageSpec, TASK_RESULT_FILE, TableFile, TaskLimits, TaskPlan, TaskResult, read_json,
    write_json,
};
use crate::execute_plan;
use crate::script_files::create_files_directory;

/// Runs one attempt, and creates `attempt_directory` for its output. That path has the form
/// `SCRATCH/STAGE/TASK-ATTEMPT-SUFFIX`. The current directory must contain the distributed files.
pub fn run_task(attempt_directory: &Path) -> Result<()> {
    // The executor keeps this process's stdin open, so EOF means that the attempt has been abandoned.
    parallel::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        cleanup::clean_up_and_exit(|| 1)
    })?;
    let attempt_name = attempt_directory.file_name().unwrap_or_default().to_string_lossy();
    let mut numbers = attempt_name.split('-').map_while(|part| part.parse::<u32>().ok());
    let (task_index, attempt_number) = numbers
        .next()
        .zip(numbers.next())
        .ok_or_else(|| usage!("invalid attempt name {attempt_name}; expected TASK-ATTEMPT-SUFFIX"))?;
    let stage_directory = attempt_directory.parent().unwrap_or(attempt_directory);
    let StageSpec { plan, output, distributed_files, limits } = read_json(&stage_directory.with_extension("json"))?;
    let mut statement: Statement = read_json(&stage_directory.with_file_name(STATEMENT_FILE))?;
    let _script_directory = create_files_directory(
        &mut statement,
        &std::env::current_dir().context("the working directory")?,
        &distributed_files,
        true,
    )?;
    store::create_shared_directory(attempt_directory)?;
    hpipe_expr::set_query_start_time(hpipe_core::value::Timestamp::from_nanos(statement.start_nanos.into()));
    hpipe_core::value::SessionZone::set(statement.time_zone.clone())?;

    // Spark runs one task on each core, so a task defaults to one thread and one core's fraction of the memory budget.
    let machine_resources = Resources::new(None, None, None);
    let TaskLimits { thread_count: threads, memory_budget_bytes: memory, spill_directory } = limits;
    let resources = Resources::new(
        threads.or(Some(1)),
        memory.or(Some(machine_resources.memory_budget_bytes / machine_resources.thread_count)),
        spill_directory,
    );
    store::configure_transfers(&resources);
    let bound_statement = statement.bind_for_task(attempt_number)?;
    let mut task = StageTask { nodes: Vec::new(), resources };
    flatten_plan(bound_statement.plan, &mut task.nodes);
    let rows = task.build_stream(plan.task_plan, task_index as usize)?;
    let table_name = bound_statement.write_options.path.unwrap_or_default().display().to_string();
    let result = task.write_output(rows, output, task_index, attempt_directory, &table_name)?;
    result.stats.merge(&STATS);
    write_json(&attempt_directory.join(TASK_RESULT_FILE), &result)
}

struct StageTask {
    nodes: Vec<StageNode>,
    resources: Resources,
}

impl StageTask {
    fn get_shuffle(&self, node_index: usize) -> &Arc<Shuffle> {
        let PhysicalOperator::Shuffle(_, shuffle) = &self.nodes[node_index].plan.operator else {
            unreachable!("node {node_index} must be a shuffle")
        };
        shuffle
    }

    fn get_aggregation(&self, node_index: usize) -> Arc<aggregate::Aggregation> {
        let PhysicalOperator::Aggregate { aggregation, .. } = &self.nodes[node_index].plan.operator else {
            unreachable!("node {node_index} must be an aggregate")
        };
        aggregation.clone()
    }

    fn get_join(&self, node_index: usize) -> Arc<join::Join> {
        let PhysicalOperator::Join(_, join) = &self.nodes[node_index].plan.operator else {
            unreachable!("node {node_index} must be a join")
        };
        join.clone()
    }

    /// Builds the stream of `task_plan` for a consumer that needs text rows or records.
    fn build_stream(&mut self, task_plan: TaskPlan, task_index: usize) -> Result<Stream> {
        self.build_stream_for(task_plan, task_index, false)
    }

    /// Builds the stream of `task_plan` for `task_index`. During this call, a spillable reservation holds memory for
    /// the stream's consumer.
    fn build_stream_for(&mut self, task_plan: TaskPlan, task_index: usize, accepts_columns: bool) -> Result<Stream> {
        let resources = &self.resources.clone();
        let _consumer_reservation = self.resources.pool.reserve_spillable();
        let execute = |plan: PhysicalPlan| -> Result<Stream> {
            let needs_conversion = plan.is_typed && !accepts_columns;
            let Relation { format, rows } = execute_plan(plan, resources)?;
            Ok(if needs_conversion {
                convert_to_text(rows, &format, resources).mark_expanding(resources)
            } else {
                rows
            })
        };
        Ok(match task_plan {
            TaskPlan::Splits { node_index, mut split_ranges } => {
                let mut plan = self.nodes[node_index].take_with_inputs(Vec::new());
                find_scan(&mut plan)
                    .expect("a node with splits must be a scan")
                    .assign_splits(split_ranges.swap_remove(task_index));
                execute(plan)?
            }
            TaskPlan::Files(mut files) => shuffle_files::read_all_partitions(files.swap_remove(task_index), resources),
            TaskPlan::Broadcast(files) => shuffle_files::read_all_partitions(files, resources),
            TaskPlan::ShufflePartition { files, partitions_per_task, is_round_robin } => {
                let start = task_index as u32 * partitions_per_task;
                shuffle_files::read_partitions(files, start..start + partitions_per_task, is_round_robin, resources)?
            }
            TaskPlan::Operator { node_index, inputs } => {
                let mut streams = Vec::new();
                for (input_index, input) in inputs.into_iter().enumerate() {
                    let is_typed = self.nodes[node_index].plan.inputs()[input_index].is_typed;
                    streams.push(self.build_stream_for(input, task_index, is_typed)?);
                }
                execute(self.nodes[node_index].take_with_inputs(streams))?
            }
            TaskPlan::Union(branches) => {
                let mut branch_task_index = task_index;
                for branch in branches {
                    if branch_task_index < branch.task_count {
                        return self.build_stream_for(branch.task_plan, branch_task_index, accepts_columns);
                    }
                    branch_task_index -= branch.task_count;
                }
                unreachable!("task {task_index} must belong to a branch of the union")
            }
            TaskPlan::PartialAggregate { node_index, input } => aggregate::aggregate_partial(
                self.build_stream_for(*input, task_index, true)?,
                &self.get_aggregation(node_index),
                RowOrdinals::PerTask(task_index),
                resources,
            ),
            TaskPlan::FinalAggregate { node_index, input } => {
                let dialect = self.nodes[node_index].plan.format.dialect.clone();
                aggregate::aggregate_final(
                    self.build_stream(*input, task_index)?,
                    self.get_aggregation(node_index),
                    aggregate::AggregateOutput { dialect, is_typed: accepts_columns },
                    resources,
                )?
            }
            TaskPlan::JoinRecords { node_index, is_left, first_task_index, input } => join::encode_sort_records(
                self.get_join(node_index),
                self.build_stream(*input, task_index)?,
                is_left,
                RowOrdinals::PerTask(first_task_index + task_index),
            ),
            TaskPlan::JoinMatches { node_index, input } => {
                join::merge_records(self.get_join(node_index), self.build_stream(*input, task_index)?, resources)?
            }
            TaskPlan::RestoreLeftOrder(input) => {
                join::restore_left_order(self.build_stream(*input, task_index)?, resources)?
            }
            TaskPlan::ValidateKeys { node_index, input } => {
                let rows = self.build_stream(*input, task_index)?;
                let keys = RangeKeys::from_plan(&self.nodes[node_index].plan);
                self.get_shuffle(node_index)
                    .validate_untyped_keys(rows)
                    .map(move |batch| keys.route_batch(batch, |_, _| 0))
            }
            TaskPlan::Reducer { node_index, input } => {
                let rows = self.build_stream(*input, task_index)?;
                lock(&STATS.rows_per_reducer).clear();
                self.get_shuffle(node_index).for_reducer(task_index as u32).into_stream(rows, resources)?
            }
        })
    }

    fn write_output(
        &self,
        rows: Stream,
        output: StageOutput,
        task_index: u32,
        attempt_directory: &Path,
        table_name: &str,
    ) -> Result<TaskResult> {
        let mut result = TaskResult::default();
        let mut shared_sampler = None;
        let (rows, partition_count) = match output {
            StageOutput::Table { node_index } => {
                return self.write_table(rows, self.get_shuffle(node_index), task_index, attempt_directory, table_name);
            }
            StageOutput::Materialize => (rows, 1),
            StageOutput::Sample { key_node_index, sample_count } => {
                let keys = RangeKeys::from_plan(&self.nodes[key_node_index].plan);
                let sampler = shared_sampler.insert(Arc::new(Mutex::new(Sampler::new(sample_count)))).clone();
                let sample_batch = move |batch: &mut _| {
                    let mut sampler = lock(&sampler);
                    keys.route_batch(batch, |key, len| {
                        sampler.add_row(key, len);
                        0
                    });
                };
                (rows.map(sample_batch), 1)
            }
            StageOutput::ByRange { key_node_index, bounds } => {
                let keys = RangeKeys::from_plan(&self.nodes[key_node_index].plan);
                let partition_count = bounds.len() as u32 + 1;
                let find_range = move |key: &[u8], _| bounds.partition_point(|bound| bound[..] <= *key) as u32;
                (rows.map(move |batch| keys.route_batch(batch, &find_range)), partition_count)
            }
            StageOutput::ByJoinKey { partition_count } => (
                route_records(rows, move |record| join::compute_shuffle_partition(record, partition_count)),
                partition_count,
            ),
            StageOutput::BySourceTask { partition_count } => {
                (route_records(rows, join::get_source_task), partition_count)
            }
            StageOutput::ByReducer { node_index, partition_count } => {
                (self.get_shuffle(node_index).assign_shuffle_partitions(rows, partition_count)?, partition_count)
            }
        };
        result.files = shuffle_files::write_partitions(rows, partition_count, attempt_directory, &self.resources)?;
        result.samples = shared_sampler.map(|sampler| lock(&sampler).to_samples()).unwrap_or_default();
        Ok(result)
    }

    fn write_table(
        &self,
        rows: Stream,
        shuffle: &Shuffle,
        task_index: u32,
        attempt_directory: &Path,
        table_name: &str,
    ) -> Result<TaskResult> {
        let local_staging = store::is_remote(attempt_directory)
            .then(|| store::create_temporary_directory(&self.resources.spill_directory, true))
            .transpose()?;
        let staged_root = local_staging.as_ref().map_or(attempt_directory, |(directory, _)| directory).join("table");
        std::fs::create_dir(&staged_root).context(table_name)?;
        lock(&STATS.rows_per_reducer).clear();
        let write_summary =
            shuffle.for_reducer(task_index).write_files(rows, &staged_root, table_name, &self.resources)?;
        let mut files = Vec::new();
        for partition in write_summary.partitions {
            let file_names = store::list_entries(&staged_root.join(&partition))?
                .into_iter()
                .map(|entry| entry.name.to_string_lossy().into_owned());
            // An entry with an empty name reports the partition even if it has no files.
            files.extend(file_names.chain([String::new()]).map(|name| (partition.clone(), name)));
        }
        let table_files =
            parallel::map(4, files.into_iter().enumerate().collect(), |(file_index, (partition, name))| {
                let mut path = staged_root.join(&partition).join(&name);
                let size = path.metadata().context(table_name)?.len();
                if local_staging.is_some() && !name.is_empty() {
                    let file = File::open(std::mem::replace(&mut path, attempt_directory.join(file_index.to_string())))
                        .context(table_name)?;
                    store::upload_file(&file, &path, |complete| complete())?;
                }
                Ok(TableFile { partition_path: partition, name, size_bytes: size, path })
            })?;
        Ok(TaskResult { table_files, has_rows: write_summary.has_rows, ..TaskResult::default() })
    }
}

fn route_records(records: Stream, get_partition: impl Fn(&[u8]) -> u32 + Send + Sync + 'static) -> Stream {
    records.map(move |batch| {
        batch.destinations.clear();
        batch.destinations.extend(batch.block.rows.iter().map(&get_partition));
    })
}
