//! The physical plan, in which every column and type is resolved.

use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::row::{Dialect, Format, Stream};
use hpipe_core::runtime::metrics::OperatorMetrics;
use hpipe_execution::aggregate::Aggregation;
use hpipe_execution::buffered::SharedResult;
use hpipe_execution::join::Join;
use hpipe_execution::script::{Task, Transform};
use hpipe_execution::select::{Query, Select};
use hpipe_execution::shuffle::Shuffle;
use hpipe_execution::sort::{Rank, RowLimit};
use hpipe_execution::window::Windows;
use hpipe_expr::SelectItem;
use hpipe_storage::input::Input;
use hpipe_storage::output::WriteOptions;
use hpipe_storage::table::ReadSet;

use crate::metadata::FileSplit;
use crate::tree::{SplitStrategy, StatementKind};

pub struct BoundStatement {
    pub plan: PhysicalPlan,
    pub kind: StatementKind,
    pub write_options: WriteOptions,
    /// The table state that the statement has read. The commit checks it for conflicting writes.
    pub read_set: ReadSet,
}

pub struct PhysicalPlan {
    pub operator: PhysicalOperator,
    /// The format of the rows that `operator` produces.
    pub format: Format,
    /// The default dialect in which those rows are written, if they are the statement's output.
    pub output_dialect: Dialect,
    /// The total size in bytes of the scans' inputs, if known.
    pub input_size_bytes: Option<u64>,
    /// Whether the rows depend on an external command, which can still fail after it has written them.
    pub runs_commands: bool,
    /// Whether `operator` may produce typed blocks. If false, every block is text.
    pub is_typed: bool,
    /// Set under `EXPLAIN ANALYZE`.
    pub metrics: Option<Arc<OperatorMetrics>>,
}

pub enum PhysicalOperator {
    Scan(Box<PhysicalScan>),
    Select(Box<PhysicalPlan>, Arc<Select>),
    /// Runs scripts. `task_template` holds the job-wide values that are passed to every script process.
    Transform {
        input: Box<PhysicalPlan>,
        transform: Transform,
        split_strategy: SplitStrategy<Vec<Key>>,
        task_template: Task,
    },
    Sort {
        input: Box<PhysicalPlan>,
        keys: Vec<Key>,
        row_limit: Option<RowLimit>,
    },
    Merge {
        scan: Box<PhysicalScan>,
        keys: Vec<Key>,
        row_limit: Option<RowLimit>,
    },
    TopPerGroup {
        input: Box<PhysicalPlan>,
        group_keys: Vec<Key>,
        keys: Vec<Key>,
        row_limit: RowLimit,
        rank: Option<Rank>,
    },
    Limit(Box<PhysicalPlan>, u64),
    Skip(Box<PhysicalPlan>, u64),
    Union(Vec<PhysicalPlan>),
    OneRow,
    /// Rows that several parts of the plan read. Each has a copy of the input plan, and only the first copy runs.
    Shared(Box<PhysicalPlan>, Arc<SharedResult>),
    /// A stream of rows that the engine supplies, such as the output of an earlier stage.
    ExternalInput(Stream),
    /// Removes a range of columns that were added as computed keys.
    DropColumns(Box<PhysicalPlan>, Range<usize>),
    Window {
        input: Box<PhysicalPlan>,
        windows: Arc<Windows>,
        is_input_sorted: bool,
    },
    Aggregate {
        input: Box<PhysicalPlan>,
        aggregation: Arc<Aggregation>,
        is_input_sorted: bool,
    },
    Join(Box<[PhysicalPlan; 2]>, Arc<Join>),
    Shuffle(Box<PhysicalPlan>, Arc<Shuffle>),
}

/// Expands to the slice of an operator's inputs, either shared or, with `mut`, mutable.
macro_rules! operator_inputs {
    ($operator:expr, $to_slice:path $(, $mutable:tt)?) => {
        match $operator {
            PhysicalOperator::Scan(_)
            | PhysicalOperator::Merge { .. }
            | PhysicalOperator::OneRow
            | PhysicalOperator::ExternalInput(_) => &$($mutable)? [],
            PhysicalOperator::Union(branches) => branches,
            PhysicalOperator::Join(inputs, _) => &$($mutable)? inputs[..],
            PhysicalOperator::Select(input, _)
            | PhysicalOperator::Limit(input, _)
            | PhysicalOperator::Skip(input, _)
            | PhysicalOperator::Shared(input, _)
            | PhysicalOperator::DropColumns(input, _)
            | PhysicalOperator::Window { input, .. }
            | PhysicalOperator::Shuffle(input, _)
            | PhysicalOperator::Transform { input, .. }
            | PhysicalOperator::Sort { input, .. }
            | PhysicalOperator::TopPerGroup { input, .. }
            | PhysicalOperator::Aggregate { input, .. } => $to_slice(input),
        }
    };
}

pub struct PhysicalScan {
    pub input: Input,
    pub select: Arc<Select>,
    /// Filter conditions that the parent operator evaluates instead of the scan.
    pub delegated_conditions: Vec<SelectItem>,
    /// If set, the table's sorted files are merged by these keys instead of concatenated.
    pub merge_keys: Option<Vec<Key>>,
    pub splits: Vec<FileSplit>,
    /// The indices in `splits` that this process reads.
    pub assigned_splits: Range<usize>,
}

impl PhysicalScan {
    /// Restricts the scan to `assigned_splits`, the indices in `splits` that one task reads.
    pub fn assign_splits(&mut self, assigned_splits: Range<usize>) {
        self.input = Input::from_sources(
            self.input.layout.clone(),
            self.splits[assigned_splits.clone()].iter().map(|split| split.source.clone()).collect(),
            None,
        );
        self.assigned_splits = assigned_splits;
    }

    pub(super) fn set_query(&mut self, query: &Query) -> Result<()> {
        self.select = bind_scan_query(query, &self.input)?;
        Ok(())
    }
}

pub(super) fn bind_scan_query(query: &Query, input: &Input) -> Result<Arc<Select>> {
    query.bind(input.format(), input.catalog.manifest()).map(Arc::new)
}

impl PhysicalPlan {
    /// Returns a node that has no input bytes and runs no commands, with the default output dialect.
    pub(super) fn new(operator: PhysicalOperator, format: Format) -> Self {
        Self {
            operator,
            format,
            output_dialect: Dialect::default(),
            input_size_bytes: Some(0),
            runs_commands: false,
            is_typed: false,
            metrics: None,
        }
    }

    /// Returns a node with the properties of the inputs of `operator`.
    pub(super) fn from_inputs(operator: PhysicalOperator, format: Format) -> Self {
        let plan = Self::new(operator, format);
        let inputs = plan.inputs();
        Self {
            output_dialect: inputs[0].output_dialect.clone(),
            input_size_bytes: inputs.iter().map(|input| input.input_size_bytes).sum(),
            runs_commands: inputs.iter().any(|input| input.runs_commands),
            ..plan
        }
    }

    /// Returns a parent node of `self`, with the same format and the operator that `build_operator` returns.
    pub(super) fn add_parent(self, build_operator: impl FnOnce(Box<Self>) -> PhysicalOperator) -> Self {
        let format = self.format.clone();
        Self::from_inputs(build_operator(Box::new(self)), format)
    }

    /// Returns the child plans, from left to right.
    pub fn inputs(&self) -> &[Self] {
        operator_inputs!(&self.operator, std::slice::from_ref)
    }

    pub fn inputs_mut(&mut self) -> &mut [Self] {
        operator_inputs!(&mut self.operator, std::slice::from_mut, mut)
    }

    /// Moves the plan out of `self`, and leaves an empty stream with the same format.
    #[must_use]
    pub fn take(&mut self) -> Self {
        let operator = std::mem::replace(&mut self.operator, PhysicalOperator::ExternalInput(Stream::default()));
        let metrics = self.metrics.take();
        Self { operator, format: self.format.clone(), output_dialect: self.output_dialect.clone(), metrics, ..*self }
    }

    /// Projection pushdown: tells each scan which columns to read, given that only `required_columns` of this
    /// operator's output are used. `None` means all columns.
    pub(super) fn prune_columns(&mut self, required_columns: Option<Vec<usize>>) {
        match &mut self.operator {
            PhysicalOperator::Scan(scan) => {
                Arc::make_mut(&mut scan.input.layout).projected_columns =
                    scan.select.get_required_columns(required_columns)
            }
            PhysicalOperator::Select(input, select) => {
                input.prune_columns(select.get_required_columns(required_columns))
            }
            PhysicalOperator::Limit(input, _) | PhysicalOperator::Skip(input, _) => {
                input.prune_columns(required_columns)
            }
            PhysicalOperator::Aggregate { input, aggregation, .. } => {
                input.prune_columns(Some(aggregation.encoder.projection.columns().collect()))
            }
            _ => self.inputs_mut().iter_mut().for_each(|input| input.prune_columns(None)),
        }
    }

    /// Returns the nodes on the path of first inputs, from the leaf to `self`.
    pub fn collect_primary_path(&self) -> Vec<&Self> {
        let mut path: Vec<&Self> = std::iter::successors(Some(self), |plan| plan.inputs().first()).collect();
        path.reverse();
        path
    }
}
