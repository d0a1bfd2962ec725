//! Runs one statement on Spark: creates the scratch directory, runs the stages, and commits the result.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::Relation;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_execution::shuffle::WriteSummary;
use hpipe_planner::{BoundStatement, PhysicalOperator, Statement};
use hpipe_storage::input::Location;
use hpipe_storage::output::{Output, StagedOutput};
use hpipe_storage::store;
use hpipe_storage::table::Staging;
use hpipe_storage::table::names::ReducerFile;

use super::application::Application;
use super::nodes::flatten_plan;
use super::shuffle_files;
use super::stage_spec::{STATEMENT_FILE, StageOutput, TableFile, TaskLimits, TaskResult, parse_json, write_json};
use super::stages::StagePlanner;
use crate::run_locally;

pub struct SparkOptions {
    /// Arguments for `spark-submit`.
    pub arguments: Vec<String>,
    /// `--scratch`: a directory that all nodes share, for intermediate files.
    pub scratch_directory: Option<PathBuf>,
    /// The shared directory to use if `scratch_directory` is `None` and the statement writes no table.
    pub default_scratch_directory: Option<PathBuf>,
    pub limits: TaskLimits,
}

pub struct Spark {
    pub options: SparkOptions,
    /// Started by the first statement that needs it.
    application: RefCell<Option<Application>>,
}

impl Spark {
    pub fn new(options: SparkOptions) -> Self {
        Self { options, application: RefCell::default() }
    }

    /// Runs `statement`. `split_size` is the size in bytes of input splits, and also of the splits of intermediate
    /// data.
    pub fn run(&self, mut statement: Statement, split_size: usize, resources: &Resources) -> Result<StagedOutput> {
        if statement.plan.collect_scans().is_empty() {
            return run_locally(statement, resources);
        }
        let mut statement = statement.open(Some(split_size))?;
        let input_paths = make_paths_absolute(&mut statement)?;
        let statement_json = serde_json::to_vec(&statement).context("the plan")?;
        let script_files = statement.script_files.clone();
        // Stages are planned from a deserialized copy, so that the plan binds exactly as it does in the tasks, which
        // do not have this process's open inputs.
        let task_statement: Statement = parse_json(&statement_json).context("the plan")?;
        let BoundStatement { plan, write_options, read_set, .. } = statement.bind()?;

        let table_write = match (&plan.operator, &write_options.path) {
            (PhysicalOperator::Shuffle(_, shuffle), Some(path)) => Some((shuffle, shuffle.begin_write(path)?)),
            _ => None,
        };
        let formats = (&plan.format, &plan.output_dialect);
        let output = match table_write {
            Some(_) => None,
            None => Some(Output::open(&write_options, formats, input_paths.iter().map(PathBuf::as_path), resources)?),
        };
        let (scratch_directory, scratch_guard) =
            self.create_scratch_directory(table_write.as_ref().map(|(_, staging)| staging))?;
        write_json(&scratch_directory.join(STATEMENT_FILE), &task_statement)?;

        let mut application = self.application.borrow_mut();
        let application = match &mut *application {
            Some(running) => running,
            none => none.insert(Application::start(&self.options.arguments)?),
        };
        let distributed_files =
            script_files.iter().map(|file| application.distribute_file(file)).collect::<Result<_>>()?;
        let spill_directory =
            self.options.limits.spill_directory.as_deref().map(store::to_absolute_path).transpose()?;
        let limits = TaskLimits { spill_directory, ..self.options.limits };
        let mut nodes = Vec::new();
        let root_index = flatten_plan(task_statement.bind()?.plan, &mut nodes);
        let mut planner = StagePlanner {
            application,
            scratch_directory: &scratch_directory,
            nodes,
            distributed_files,
            limits,
            split_size: split_size as u64,
            stage_count: 0,
        };

        match (table_write, output) {
            (Some((shuffle, mut staging)), _) => {
                let reducer_plan = planner.plan_reducer_input(root_index, true)?;
                let written_files = stage_files(
                    planner.run_stage(reducer_plan, StageOutput::Table { node_index: root_index })?,
                    &staging,
                )?;
                staging.attach_scratch_guard(scratch_guard);
                shuffle.finish_write(staging, written_files, read_set, resources)
            }
            (None, output) => {
                let root_plan = planner.plan_node(root_index)?;
                let rows = shuffle_files::read_all_partitions(planner.materialize(root_plan)?, resources);
                output
                    .expect("rows that go to no table have an output")
                    .write(Relation { format: plan.format.clone(), rows }, resources)
            }
        }
    }

    fn create_scratch_directory(
        &self,
        staging: Option<&Staging>,
    ) -> Result<(PathBuf, hpipe_core::runtime::cleanup::Guard)> {
        let (parent, is_private) =
            match (&self.options.scratch_directory, staging, &self.options.default_scratch_directory) {
                (Some(explicit), ..) => (&**explicit, false),
                (None, Some(staging), _) => (staging.get_shared_directory(), false),
                (None, None, Some(default)) => (&**default, true),
                (None, None, None) => return Err(usage!("--engine spark needs -o DIR, or --scratch")),
            };
        store::create_temporary_directory(&store::to_absolute_path(parent)?, is_private)
    }
}

/// Makes the path of every split absolute, and returns those paths. Fails if a source is a stream.
fn make_paths_absolute(statement: &mut Statement) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for split in statement.plan.collect_scans().into_iter().flat_map(|scan| scan.splits_mut()) {
        let (Some(path), true) = (split.source.path(), split.source.is_rereadable()) else {
            return Err(usage!(
                "{}: --engine spark reads files and tables that every node can access, not streams",
                split.source.name()
            ));
        };
        paths.push(store::to_absolute_path(path)?);
        split.source.location = Location::Path(paths[paths.len() - 1].clone());
    }
    Ok(paths)
}

/// Moves the tasks' output files into `staging`. If several tasks wrote the same file name in a partition, the later
/// files get increasing copy numbers.
fn stage_files(task_results: Vec<TaskResult>, staging: &Staging) -> Result<WriteSummary> {
    let mut written_files = WriteSummary::default();
    let mut copy_numbers = BTreeMap::new();
    for task_result in task_results {
        written_files.has_rows |= task_result.has_rows;
        for TableFile { partition_path: partition, name, size_bytes: size, path } in task_result.table_files {
            if let Some(file) = ReducerFile::parse(name.as_ref()) {
                let copy_number = *copy_numbers
                    .entry((partition.clone(), name))
                    .and_modify(|copy_number| *copy_number += 1)
                    .or_insert(0);
                staging.stage_file(
                    &path,
                    size,
                    &Path::new(&partition).join(ReducerFile { copy_number, ..file }.format_name()),
                )?;
            }
            written_files.partitions.push(partition);
        }
    }
    written_files.partitions.sort();
    written_files.partitions.dedup();
    for partition in &written_files.partitions {
        std::fs::create_dir_all(staging.get_staged_root().join(partition)).context(&staging.name)?;
    }
    Ok(written_files)
}
