//! Resolves a plan's columns and types, so that name and type errors are reported before any row is read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeySpec, bind_keys};
use hpipe_core::row::{Dialect, Format};
use hpipe_core::usage;
use hpipe_execution::buffered::SharedResult;
use hpipe_execution::script::{DeclaredSchema, ScriptSpec, Task, Transform};
use hpipe_execution::shuffle::{Routing, Shuffle, ShuffleContext, ShuffleSpec};
use hpipe_execution::sort::{resolve_merge_keys, with_rank_column};
use hpipe_storage::input::{Input, Location};
use hpipe_storage::output::{OutputFormat, WriteOptions};

use crate::bind_join::bind_join;
use crate::computed_keys::KeyPosition;
use crate::metadata::{ScanMetadata, TargetTable};
use crate::physical::{BoundStatement, PhysicalOperator, PhysicalPlan, PhysicalScan, bind_scan_query};
use crate::tree::{Plan, Scan, SplitStrategy, Statement, StatementKind, UnaryPlan};

#[derive(Clone)]
struct BindContext<'a> {
    /// The statement's write options and target table. Set only for the root operator, which can produce its rows
    /// directly in the output's format.
    output: Option<(&'a WriteOptions, &'a TargetTable)>,
    /// Whether the output is `--to typed`. If true, the output uses the rows' internal dialect, which can represent all
    /// their values.
    is_typed_output: bool,
    previous_attempts: u32,
    shared_results: &'a RefCell<BTreeMap<usize, Arc<SharedResult>>>,
}

impl Statement {
    /// Calls `bind_for_task` with no previous attempts.
    pub fn bind(self) -> Result<BoundStatement> {
        self.bind_for_task(0)
    }

    /// Binds a statement whose metadata `Statement::open` has loaded. `previous_attempts`, the number of earlier attempts
    /// of this task, is passed to scripts.
    pub fn bind_for_task(self, previous_attempts: u32) -> Result<BoundStatement> {
        let Self { plan, kind, write_options, target_table, .. } = self;
        let is_typed_output = write_options.format == Some(OutputFormat::Typed);
        let mut plan = plan.bind(&BindContext {
            output: Some((&write_options, &target_table)),
            is_typed_output,
            previous_attempts,
            shared_results: &RefCell::default(),
        })?;
        plan.prune_columns(None);
        let is_table_write = matches!(plan.operator, PhysicalOperator::Shuffle(..)) && write_options.path.is_some();
        plan.choose_block_types(kind == StatementKind::Write && (is_table_write || write_options.is_binary()));
        if plan.format.is_reformattable {
            // The output dialect of a HiveQL query must not depend on which table it reads first.
            plan.output_dialect = Dialect::default();
        }
        Ok(BoundStatement { plan, kind, write_options, read_set: target_table.read_set })
    }
}

impl BindContext<'_> {
    fn for_input(&self) -> Self {
        Self { output: None, ..self.clone() }
    }

    /// Returns the dialect for an operator that formats new rows from those of `input`.
    fn get_result_dialect(&self, input: &PhysicalPlan) -> Result<Dialect> {
        match self.output {
            Some((write_options, _)) => write_options.resolve_operator_dialect(&input.output_dialect),
            None => Ok(input.format.dialect_for_computed_rows()),
        }
    }
}

impl PhysicalPlan {
    fn bind_keys(&self, key_specs: &[KeySpec]) -> Result<Vec<Key>> {
        bind_keys(key_specs, &self.format.schema)
    }

    /// Binds keys that determine the row order, and rejects those whose type is not orderable.
    pub(super) fn bind_sort_keys(&self, key_specs: &[KeySpec]) -> Result<Vec<Key>> {
        let keys = self.bind_keys(key_specs)?;
        for key_type in keys.iter().filter_map(|key| self.format.schema.column(key.column_index).ty) {
            key_type.validate_orderable()?;
        }
        Ok(keys)
    }

    fn as_scan(&self) -> Option<&PhysicalScan> {
        if let PhysicalOperator::Scan(scan) = &self.operator { Some(scan) } else { None }
    }
}

impl Plan {
    /// Returns the plan's output columns. Only the first rows of an input file are read.
    pub fn resolve_columns(self) -> Result<Vec<hpipe_core::row::Column>> {
        Ok(Statement::new(self, WriteOptions::default()).open(None)?.bind()?.plan.format.schema.columns)
    }

    fn bind(self, context: &BindContext) -> Result<PhysicalPlan> {
        match self {
            Self::Scan(scan) => scan.bind(context),
            Self::OneRow(format) => Ok(PhysicalPlan::new(PhysicalOperator::OneRow, format)),
            Self::Union(branches) => {
                let branches =
                    branches.into_iter().map(|branch| branch.bind(&context.for_input())).collect::<Result<Vec<_>>>()?;
                let format = branches[0].format.clone();
                Ok(PhysicalPlan::from_inputs(PhysicalOperator::Union(branches), format))
            }
            Self::Unary(operator, input) => operator.bind(input.bind(&context.for_input())?, context),
            Self::Join(inputs, spec) => {
                let [left, right] = *inputs;
                let inputs = [left.bind(&context.for_input())?, right.bind(&context.for_input())?];
                let dialect = context.get_result_dialect(&inputs[0])?;
                bind_join(inputs, spec, &dialect)
            }
        }
    }
}

impl Scan {
    fn bind(self, context: &BindContext) -> Result<PhysicalPlan> {
        let ScanMetadata { layout, size_bytes, splits, input, manifest } =
            self.metadata.expect("a statement is opened before it is bound");
        let assigned_splits = 0..splits.len();
        let list_sources = || splits.iter().map(|split| split.source.clone()).collect();
        let mut input = input.unwrap_or_else(|| Input::from_sources(layout.clone(), list_sources(), manifest));
        let select = bind_scan_query(&self.query, &input)?;
        let condition = self.query.combine_conditions()?;
        // If the query uses row ordinals, the reader gets no condition, because filtering there would change them.
        Arc::make_mut(&mut input.layout).condition = if self.query.needs_row_ordinals() { None } else { condition };
        let format = select.format.clone();
        let scan =
            PhysicalScan { input, select, delegated_conditions: Vec::new(), merge_keys: None, splits, assigned_splits };
        Ok(PhysicalPlan {
            output_dialect: if context.is_typed_output { &layout.format.dialect } else { &layout.output_dialect }
                .clone(),
            input_size_bytes: size_bytes,
            runs_commands: self.locations.iter().any(|location| matches!(location, Location::Command(_))),
            ..PhysicalPlan::new(PhysicalOperator::Scan(Box::new(scan)), format)
        })
    }
}

impl UnaryPlan {
    fn bind(self, input: PhysicalPlan, context: &BindContext) -> Result<PhysicalPlan> {
        Ok(match self {
            Self::Select(query) => input.bind_select(query)?,
            Self::Transform { mapper, combiner, split_strategy } => {
                bind_transform(input, mapper, combiner, split_strategy, context)?
            }
            Self::Sort { mut keys, row_limit, check_untyped_keys } => {
                let (input, hidden_columns) = input.with_computed_keys(&mut [&mut keys], KeyPosition::EndOrStart)?;
                let mut keys = input.bind_sort_keys(&keys)?;
                if !check_untyped_keys {
                    for key in &mut keys {
                        key.declared_type = Some(key.ty());
                    }
                }
                input
                    .add_parent(|input| PhysicalOperator::Sort { input, keys, row_limit })
                    .drop_computed_keys(hidden_columns)
            }
            Self::Merge { mut keys, row_limit } => {
                let (input, hidden_columns) = input.with_computed_keys(&mut [&mut keys], KeyPosition::EndOrStart)?;
                let keys = input.bind_sort_keys(&keys)?;
                let PhysicalOperator::Scan(scan) = input.operator else {
                    return Err(usage!("only files and tables can be merged"));
                };
                let keys =
                    if hidden_columns.range.is_empty() { resolve_merge_keys(keys, &scan.input.catalog) } else { keys };
                PhysicalPlan { operator: PhysicalOperator::Merge { scan, keys, row_limit }, ..input }
                    .drop_computed_keys(hidden_columns)
            }
            Self::TopPerGroup { mut group_keys, mut keys, row_limit, rank } => {
                let (input, hidden_columns) =
                    input.with_computed_keys(&mut [&mut keys, &mut group_keys], KeyPosition::EndOrStart)?;
                let keys = input.bind_sort_keys(&keys)?;
                let group_keys = input.bind_keys(&group_keys)?;
                let format =
                    Format { schema: with_rank_column(input.format.schema.clone(), rank), ..input.format.clone() };
                PhysicalPlan {
                    format,
                    ..input.add_parent(|input| PhysicalOperator::TopPerGroup {
                        input,
                        group_keys,
                        keys,
                        row_limit,
                        rank,
                    })
                }
                .drop_computed_keys(hidden_columns)
            }
            Self::Limit(row_count) => input.add_parent(|input| PhysicalOperator::Limit(input, row_count)),
            Self::Skip(row_count) => input.add_parent(|input| PhysicalOperator::Skip(input, row_count)),
            Self::Shared(subplan_id) => {
                let mut results = context.shared_results.borrow_mut();
                let result =
                    results.entry(subplan_id).or_insert_with(|| Arc::new(SharedResult::new(subplan_id))).clone();
                input.add_parent(|input| PhysicalOperator::Shared(input, result))
            }
            Self::Aggregate(grouping) => {
                let dialect = context.get_result_dialect(&input)?;
                input.bind_aggregate(grouping, dialect)?
            }
            Self::Shuffle(spec) => bind_shuffle(input, *spec, context)?,
        })
    }
}

fn bind_transform(
    input: PhysicalPlan,
    mapper: Option<ScriptSpec>,
    combiner: Option<ScriptSpec>,
    split_strategy: SplitStrategy<Vec<KeySpec>>,
    context: &BindContext,
) -> Result<PhysicalPlan> {
    let mapper = mapper.map(|mapper| mapper.bind_input(&input.format));
    let mapper_output = mapper.as_ref().map_or(&input.format, |mapper| &mapper.output_format);
    let declared_schema = mapper_output.schema.is_exact.then_some(DeclaredSchema::SameAsInput);
    let combiner =
        combiner.map(|combiner| (ScriptSpec { declared_schema, ..combiner }.bind_input(mapper_output), Vec::new()));
    let transform = Transform { mapper, combiner };
    let Some(format) = transform.output_format().cloned() else { return Ok(input) };
    let (split_strategy, map_count) = match (split_strategy, input.as_scan()) {
        (SplitStrategy::Single, _) => (SplitStrategy::Single, Some(1)),
        (SplitStrategy::BySize { size, keys }, _) => {
            (SplitStrategy::BySize { size, keys: input.bind_keys(&keys)? }, None)
        }
        (SplitStrategy::ByFile, Some(scan)) => (SplitStrategy::ByFile, Some(scan.input.catalog.sources.len())),
        (SplitStrategy::ByByteRange { size }, Some(PhysicalScan { splits, .. })) => (
            SplitStrategy::ByByteRange { size },
            splits.iter().all(|split| !split.is_split_on_read).then_some(splits.len()),
        ),
        (_, None) => return Err(usage!("only files and tables can be split by file or by byte range")),
    };
    let task_template = Task {
        map_count: map_count.map(|count| count as u64),
        previous_attempts: context.previous_attempts,
        ..Task::default()
    };
    let plan =
        input.add_parent(|input| PhysicalOperator::Transform { input, transform, split_strategy, task_template });
    Ok(PhysicalPlan { output_dialect: format.dialect.clone(), format, runs_commands: true, ..plan })
}

fn bind_shuffle(mut input: PhysicalPlan, mut spec: ShuffleSpec, context: &BindContext) -> Result<PhysicalPlan> {
    for partition_spec in &mut spec.partition_by {
        input = input.with_computed_partition(partition_spec)?;
    }
    let (mut input, hidden_columns) =
        input.with_computed_keys(&mut [&mut spec.hash_keys, &mut spec.sort_keys], KeyPosition::End)?;
    // Called only to reject sort keys whose type is not orderable; `Shuffle::plan` binds the keys again.
    input.bind_sort_keys(&spec.sort_keys)?;
    let default_output = (&WriteOptions::default(), &TargetTable::default());
    let (write_options, target_table) = context.output.unwrap_or(default_output);
    let shuffle_context = ShuffleContext {
        existing_manifest: target_table.existing_manifest.as_ref(),
        definition: target_table.definition.as_ref(),
        partition_columns: &target_table.partition_columns,
        table_sample: target_table.table_sample.as_ref(),
        input_size: input.input_size_bytes,
        default_dialect: if context.output.is_some() { &input.output_dialect } else { &input.format.dialect },
        write_options,
        hidden_column_count: hidden_columns.range.len() + spec.hidden_key_count,
    };
    let mut shuffle = Shuffle::plan(&spec, &input.format, &shuffle_context)?;
    let map_count = input.collect_primary_path().into_iter().rev().find_map(|plan| match &plan.operator {
        PhysicalOperator::Transform { task_template, .. } => Some(task_template.map_count),
        PhysicalOperator::Scan(scan) => {
            Some(scan.splits.iter().all(|split| !split.is_split_on_read).then_some(scan.splits.len() as u64))
        }
        _ => None,
    });
    shuffle.task_template = Task {
        map_count: map_count.flatten(),
        reducer_count: shuffle.reducer_count,
        previous_attempts: context.previous_attempts,
        ..Task::default()
    };
    if let PhysicalOperator::Transform { transform, task_template, .. } = &mut input.operator {
        task_template.reducer_count = shuffle.reducer_count;
        if let Some((_, keys)) = &mut transform.combiner {
            *keys = match &shuffle.routing {
                Routing::Hash(buckets) if shuffle.sort_keys.is_empty() => buckets.keys.clone(),
                _ => shuffle.get_input_sort_keys(),
            };
        }
    }
    let format =
        shuffle.script.as_ref().map_or_else(|| shuffle.build_reducer_format(), |script| script.output_format.clone());
    let uses_table_dialect = context.output.is_some() || shuffle.script.is_some();
    let output_dialect = if uses_table_dialect { &shuffle.manifest.dialect } else { &input.output_dialect }.clone();
    let runs_commands = input.runs_commands || shuffle.script.is_some();
    Ok(PhysicalPlan {
        format,
        output_dialect,
        runs_commands,
        ..input.add_parent(|input| PhysicalOperator::Shuffle(input, Arc::new(shuffle)))
    })
}
