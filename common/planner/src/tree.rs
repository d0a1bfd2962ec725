//! The unbound plan, in which columns are not yet resolved.

use std::path::PathBuf;

use hpipe_core::error::Result;
use hpipe_core::key::{KeySpec, parse_keys};
use hpipe_execution::join::JoinSpec;
use hpipe_execution::script::ScriptSpec;
use hpipe_execution::select::{Query, parse_conditions};
use hpipe_execution::shuffle::ShuffleSpec;
use hpipe_execution::sort::{Rank, RowLimit};
use hpipe_expr::{SelectItem, parse_select_items};
use hpipe_storage::input::{Location, ReadOptions};
use hpipe_storage::output::WriteOptions;
use serde::{Deserialize, Serialize};

use crate::metadata::{ScanMetadata, TargetTable};

/// A plan and the destination of its rows.
#[derive(Serialize, Deserialize)]
pub struct Statement {
    pub plan: Plan,
    pub kind: StatementKind,
    pub write_options: WriteOptions,
    /// Files to make available in the scripts' working directory.
    pub script_files: Vec<PathBuf>,
    /// The target table's definition, if a HiveQL script declared one.
    pub table_definition: Option<hpipe_storage::table::Manifest>,
    /// Whether `table_definition` overrides any `_table.json` of the target directory.
    pub ignores_stored_manifest: bool,
    /// The value of `current_timestamp`, in nanoseconds since 1970.
    pub start_nanos: i64,
    /// The name of the `SessionZone`, for tasks.
    pub time_zone: Option<String>,
    /// The state of the table to be written. Set by `Statement::open`.
    pub(super) target_table: TargetTable,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum StatementKind {
    /// Writes the rows to a file or standard output. If the root operator is a shuffle, the output path is a table.
    Write,
    /// Verifies that the input of the root operator, which must be a sort, is already in that sort's order.
    CheckOrder,
    /// Sorts each file of a table independently. The plan must be a sort of a table scan.
    SortEachFile,
}

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a plan has few nodes, and patterns cannot match through a box")]
pub enum Plan {
    Scan(Box<Scan>),
    Unary(UnaryPlan, Box<Plan>),
    Join(Box<[Plan; 2]>, JoinSpec),
    /// UNION ALL: concatenates the branches in order. They must have the same dialect and column types.
    Union(Vec<Plan>),
    /// A row of NULLs, for a query with no table.
    OneRow(hpipe_core::row::Format),
}

#[derive(Serialize, Deserialize)]
pub struct Scan {
    pub locations: Vec<Location>,
    pub options: ReadOptions,
    /// Whether `options` were specified for this input alone, in which case an inapplicable option is an error.
    pub has_explicit_options: bool,
    /// The filters and select lists pushed down into the scan. The filters also prune partitions and buckets.
    pub query: Query,
    /// The input's layout, size and splits. Set by `Statement::open`.
    pub(super) metadata: Option<ScanMetadata>,
}

/// An operator with one input.
#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a plan has few nodes")]
pub enum UnaryPlan {
    Select(Query),
    /// Pipes rows through a mapper script, a combiner script, or both. The combiner's input is sorted by the keys of
    /// the shuffle that follows.
    Transform {
        mapper: Option<ScriptSpec>,
        combiner: Option<ScriptSpec>,
        split_strategy: SplitStrategy<Vec<KeySpec>>,
    },
    /// Sorts by `keys`, or by the whole line if `keys` is empty. If `check_untyped_keys` is false, untyped keys are
    /// compared as bytes, with no diagnostic for numeric values.
    Sort {
        keys: Vec<KeySpec>,
        row_limit: Option<RowLimit>,
        check_untyped_keys: bool,
    },
    /// Merges the sources of a scan, each of which must be sorted by `keys`.
    Merge {
        keys: Vec<KeySpec>,
        row_limit: Option<RowLimit>,
    },
    TopPerGroup {
        group_keys: Vec<KeySpec>,
        keys: Vec<KeySpec>,
        row_limit: RowLimit,
        rank: Option<Rank>,
    },
    Limit(u64),
    Skip(u64),
    /// Marks an input that has equal copies, with the same ID, elsewhere in the statement. Only one has to run.
    Shared(usize),
    Aggregate(Grouping),
    Shuffle(Box<ShuffleSpec>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Grouping {
    pub keys: Vec<KeySpec>,
    /// Grouping expressions, which are the output columns that follow `keys`.
    pub computed_keys: Vec<SelectItem>,
    /// See `Aggregation::grouping_sets`.
    pub grouping_sets: Vec<Vec<bool>>,
    /// The remaining output columns. Like `having`, they may refer only to keys and aggregates.
    pub items: Vec<SelectItem>,
    pub having: Vec<SelectItem>,
}

impl Grouping {
    pub fn parse(keys: &[String], aggregate_lists: &[String], having_conditions: &[String]) -> Result<Self> {
        let items = aggregate_lists
            .iter()
            .map(|list| parse_select_items(list))
            .collect::<Result<Vec<_>>>()
            .map_err(|error| error.context("-a"))?
            .concat();
        Ok(Self {
            keys: parse_keys(keys)?,
            items,
            having: parse_conditions(having_conditions, "--having")?,
            ..Self::default()
        })
    }
}

/// How input rows are split among a script's processes.
#[derive(Clone, Serialize, Deserialize)]
pub enum SplitStrategy<Keys> {
    /// One process receives all rows.
    Single,
    /// Splits of about `size` bytes of rows. Adjacent rows with equal `keys` stay in the same split.
    BySize { size: usize, keys: Keys },
    /// One split for each source of a scan.
    ByFile,
    /// Byte ranges of about `size` bytes of a scan's files, so that any machine can read any split.
    ByByteRange { size: usize },
}

impl Statement {
    pub fn new(plan: Plan, write_options: WriteOptions) -> Self {
        Self {
            plan,
            kind: StatementKind::Write,
            write_options,
            script_files: Vec::new(),
            table_definition: None,
            ignores_stored_manifest: false,
            start_nanos: hpipe_expr::get_query_start_time().to_nanos() as i64,
            time_zone: hpipe_core::value::SessionZone::get().map(|zone| zone.name.clone()),
            target_table: TargetTable::default(),
        }
    }

    #[must_use]
    pub fn with_kind(self, kind: StatementKind) -> Self {
        Self { kind, ..self }
    }
}

impl Scan {
    pub fn new(locations: Vec<Location>, options: ReadOptions) -> Self {
        Self { locations, options, has_explicit_options: false, query: Query::default(), metadata: None }
    }
}

impl From<Scan> for Plan {
    fn from(scan: Scan) -> Self {
        Self::Scan(Box::new(scan))
    }
}

impl Plan {
    #[must_use]
    pub fn then(self, operator: UnaryPlan) -> Self {
        Self::Unary(operator, Box::new(self))
    }

    #[must_use]
    pub fn with_limit(self, limit: Option<u64>) -> Self {
        match limit {
            Some(row_count) => self.then(UnaryPlan::Limit(row_count)),
            None => self,
        }
    }

    /// Returns the child plans, from left to right.
    pub fn inputs_mut(&mut self) -> &mut [Self] {
        match self {
            Self::Scan(_) | Self::OneRow(_) => &mut [],
            Self::Union(branches) => branches,
            Self::Unary(_, input) => std::slice::from_mut(input),
            Self::Join(inputs, _) => &mut inputs[..],
        }
    }

    pub fn collect_scans(&mut self) -> Vec<&mut Scan> {
        match self {
            Self::Scan(scan) => vec![scan],
            _ => self.inputs_mut().iter_mut().flat_map(Self::collect_scans).collect(),
        }
    }

    pub fn collect_scripts(&mut self) -> Vec<&mut ScriptSpec> {
        match self {
            Self::Unary(UnaryPlan::Transform { mapper, combiner, .. }, input) => {
                mapper.iter_mut().chain(combiner).chain(input.collect_scripts()).collect()
            }
            Self::Unary(UnaryPlan::Shuffle(spec), input) => {
                spec.script.iter_mut().chain(input.collect_scripts()).collect()
            }
            _ => self.inputs_mut().iter_mut().flat_map(Self::collect_scripts).collect(),
        }
    }
}
