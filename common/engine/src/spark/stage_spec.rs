//! The specification that a stage's tasks receive, and the result that each reports. A `node_index` is an operator's
//! index in the flattened plan.

use std::ops::Range;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::stats::Stats;
use hpipe_storage::store;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ranges::Samples;
use super::shuffle_files::ShuffleFile;

/// The file that holds the statement with its inputs resolved. Each task binds it independently.
pub const STATEMENT_FILE: &str = "statement.json";
pub const TASK_RESULT_FILE: &str = "outcome.json";

/// A subplan whose output is partitioned among `task_count` tasks.
#[derive(Serialize, Deserialize)]
pub struct PartitionedPlan {
    pub task_count: usize,
    pub task_plan: TaskPlan,
}

/// How each task computes its partition of a subplan's output.
#[derive(Serialize, Deserialize)]
pub enum TaskPlan {
    /// Task `i` scans the splits in `split_ranges[i]`.
    Splits {
        node_index: usize,
        split_ranges: Vec<Range<usize>>,
    },
    /// Task `i` reads all partitions of the files at index `i`.
    Files(Vec<Vec<ShuffleFile>>),
    /// Every task reads all of the files.
    Broadcast(Vec<ShuffleFile>),
    /// Each task reads the next `partitions_per_task` shuffle partitions of every file.
    ShufflePartition {
        files: Vec<ShuffleFile>,
        partitions_per_task: u32,
        is_round_robin: bool,
    },
    Operator {
        node_index: usize,
        inputs: Vec<TaskPlan>,
    },
    /// Each branch runs on a consecutive range of task indices, in branch order.
    Union(Vec<PartitionedPlan>),
    /// The first phase of an aggregation, which produces the partial records that `FinalAggregate` merges.
    PartialAggregate {
        node_index: usize,
        input: Box<TaskPlan>,
    },
    FinalAggregate {
        node_index: usize,
        input: Box<TaskPlan>,
    },
    /// The first phase of a shuffle join, before `JoinMatches` and `RestoreLeftOrder`. The row ordinals of task `i` are
    /// tagged with the task index `first_task_index + i`.
    JoinRecords {
        node_index: usize,
        is_left: bool,
        first_task_index: usize,
        input: Box<TaskPlan>,
    },
    /// Sorts the join records of one shuffle partition by key, and joins them.
    JoinMatches {
        node_index: usize,
        input: Box<TaskPlan>,
    },
    /// Sorts the joined rows back into the order of the join's left input.
    RestoreLeftOrder(Box<TaskPlan>),
    /// Validates the keys of a shuffle's input, while an invalid row can still be reported with its file and line.
    ValidateKeys {
        node_index: usize,
        input: Box<TaskPlan>,
    },
    /// Task `i` runs reducer `i` of the shuffle.
    Reducer {
        node_index: usize,
        input: Box<TaskPlan>,
    },
}

/// How a task writes its output rows. `key_node_index` identifies the node whose keys define the row order.
#[derive(Serialize, Deserialize)]
pub enum StageOutput {
    /// Writes all rows to a single shuffle partition.
    Materialize,
    /// Writes the rows as `Materialize` does, and reports a sample of their keys.
    Sample {
        key_node_index: usize,
        sample_count: usize,
    },
    ByRange {
        key_node_index: usize,
        bounds: Vec<Vec<u8>>,
    },
    ByJoinKey {
        partition_count: u32,
    },
    /// Routes each joined row to the partition of the task that produced its input row.
    BySourceTask {
        partition_count: u32,
    },
    ByReducer {
        node_index: usize,
        partition_count: u32,
    },
    /// Writes table files through the shuffle at `node_index`, instead of shuffle files.
    Table {
        node_index: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub struct StageSpec {
    pub plan: PartitionedPlan,
    pub output: StageOutput,
    /// The names under which Spark has distributed the statement's `--file` files.
    pub distributed_files: Vec<PathBuf>,
    pub limits: TaskLimits,
}

/// Per-task limits from the command line. `None` selects the default.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskLimits {
    pub thread_count: Option<usize>,
    pub memory_budget_bytes: Option<usize>,
    pub spill_directory: Option<PathBuf>,
}

/// The result that a successful attempt writes to `TASK_RESULT_FILE` in its directory.
#[derive(Default, Serialize, Deserialize)]
pub struct TaskResult {
    pub stats: Stats,
    pub files: Vec<ShuffleFile>,
    pub samples: Samples,
    pub table_files: Vec<TableFile>,
    pub has_rows: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TableFile {
    #[serde(with = "hpipe_storage::table::any_bytes")]
    pub partition_path: PathBuf,
    /// The file name. It is empty in the entry that only records that `partition` was written.
    pub name: String,
    pub size_bytes: u64,
    /// The file's staging path until the commit.
    #[serde(with = "hpipe_storage::table::any_bytes")]
    pub path: PathBuf,
}

pub fn parse_json<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    let mut reader = serde_json::Deserializer::from_slice(text);
    // Expressions and queries have their own depth limits, which exceed serde_json's.
    reader.disable_recursion_limit();
    T::deserialize(&mut reader)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = store::read(path)?.ok_or_else(|| failure!("{}: the file does not exist", path.display()));
    let hint = "the scratch directory and the input must be at the same paths on every node, or in S3";
    parse_json(&text.map_err(|error| error.hint(hint))?).context(path.display())
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    store::write_new_file(path, |mut file| std::io::Write::write_all(&mut file, &serde_json::to_vec(value)?))
}
