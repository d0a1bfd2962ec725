//! Opens a statement's inputs and its target table, and records the metadata that binding needs.

use hpipe_core::error::{Error, Result};
use hpipe_core::key::KeySpec;
use hpipe_core::row::{Style, is_same_name};

use hpipe_core::usage;
use hpipe_execution::aggregate::is_aggregate;
use hpipe_execution::join::JoinSpec;
use hpipe_execution::script::DeclaredSchema;
use hpipe_execution::select::Query;
use hpipe_execution::shuffle::{PartitionSpec, ShuffleSpec};
use hpipe_expr::{Expr, SelectItem};
use hpipe_storage::input::{
    Catalog, ColumnUse, ExistingTableSample, FILE_NAME_COLUMN, Input, PruningSpec, SourceReader,
};
use hpipe_storage::output::WriteOptions;
use hpipe_storage::table::{Manifest, Mode, ReadSet, Snapshot, Table};

use crate::computed_keys::collect_key_columns;
use crate::metadata::{FileSplit, ScanMetadata, TargetTable};
use crate::tree::{Grouping, Plan, Scan, SplitStrategy, Statement, StatementKind, UnaryPlan};

/// What the operators above a scan require of it.
#[derive(Clone, Default)]
struct ScanRequirements {
    /// Whether any operator reads a column. If false, the scan emits every line, including blank lines.
    uses_columns: bool,
    /// The column names that the plan refers to, which help to identify a file's header line.
    column_names: Vec<String>,
    /// Whether title lines above a header must not be skipped, because the files will be replaced.
    retains_title_lines: bool,
    requires_sorted_input: bool,
    /// The target size in bytes of a split. If `None`, the scan lists no splits.
    split_size: Option<usize>,
    /// Whether a script reads the splits. If true, each split must be close to `split_size`, so columnar files are not
    /// split by row groups, whose sizes vary.
    is_script_input: bool,
    is_right_join_input: bool,
}

impl Statement {
    /// Rewrites the plan, and opens its inputs and target table. If `split_size` is set, every scan lists its splits.
    pub fn open(mut self, split_size: Option<usize>) -> Result<Self> {
        self.plan = self.plan.apply_rewrites();
        let table_write = match (&self.plan, &self.write_options.path) {
            (Plan::Unary(UnaryPlan::Shuffle(spec), _), Some(path)) => Some(((**spec).clone(), path)),
            _ => None,
        };
        let existing_manifest = match &table_write {
            Some((_, path)) => {
                hpipe_storage::table::recover(path)?;
                if self.ignores_stored_manifest { self.table_definition.clone() } else { Manifest::read(path)? }
            }
            None => None,
        };
        // An existing table's bucket and sort keys count as used columns, because the shuffle may inherit them.
        let uses_columns = existing_manifest
            .as_ref()
            .is_some_and(|table| table.buckets.is_some() || !table.sort_keys.is_empty() || table.has_column_names());
        let uses_columns = uses_columns
            || self.write_options.requires_columns()
            || existing_manifest.as_ref().is_some_and(|table| !table.format.is_text());
        self.plan.open(ScanRequirements {
            uses_columns,
            split_size,
            retains_title_lines: self.kind == StatementKind::SortEachFile,
            ..ScanRequirements::default()
        })?;
        let scans = self.plan.collect_scans();
        let table_write = table_write.map(|(spec, path)| (spec, path.clone()));
        if table_write.is_none()
            && let Some(first_scan) = scans.first()
            && !first_scan.options.is_reformattable
            && let Some(metadata) = &first_scan.metadata
            && metadata.layout.typed_line.as_ref().is_some_and(|typed_line| !typed_line.is_implicit)
        {
            self.write_options.propagate_types();
        }
        let inputs: Vec<&Input> = scans.iter().filter_map(|scan| scan.metadata.as_ref()?.input.as_ref()).collect();
        validate_options(&inputs, &self.write_options)?;
        for (input, _) in inputs.iter().zip(&scans).filter(|(_, scan)| scan.has_explicit_options) {
            Input::validate_text_options(&[input])?;
        }
        if let Some((spec, path)) = table_write {
            let mut read_set = ReadSet::default();
            for input in &inputs {
                read_set = input.catalog.add_to_read_set(read_set)?;
            }
            let definition = self.table_definition.clone();
            self.target_table = TargetTable {
                read_set,
                definition: definition.clone(),
                ..TargetTable::load(&spec, &path, existing_manifest.or(definition))?
            };
        }
        Ok(self)
    }
}

/// Rejects the options that would have no effect on `inputs`.
fn validate_options(inputs: &[&Input], write_options: &WriteOptions) -> Result<()> {
    let is_csv_to_csv = |input: &&Input| {
        let output_dialect = write_options.resolve_text_dialect(&input.layout.output_dialect);
        input.format().dialect.style == Style::Csv
            && !input.has_escaped_quotes()
            && output_dialect.is_ok_and(|dialect| dialect.style == Style::Csv)
    };
    if write_options.is_escaped && !inputs.is_empty() && inputs.iter().all(is_csv_to_csv) {
        return Err(usage!(
            "--escaped has no effect on CSV; add --quote to read \\\" inside quotes, --no-quote to read escapes, or --to tsv to write them"
        ));
    }
    Input::validate_text_options(inputs)
}

impl TargetTable {
    fn load(spec: &ShuffleSpec, path: &std::path::Path, existing_manifest: Option<Manifest>) -> Result<Self> {
        let unmanaged_table =
            if existing_manifest.is_none() && !spec.redefines_table() && hpipe_storage::table::has_contents(path)? {
                hpipe_storage::table::reject_unsupported_table_format(
                    path,
                    &hpipe_storage::store::canonicalize_path(path)?,
                )?;
                // If `path` cannot be listed as a table, report the error of `validate_writable`, if any, which is more
                // specific.
                let list_table = || Table::open(path)?.list_files(|_| true);
                Some(
                    list_table().map_err(|error| {
                        hpipe_storage::table::validate_writable(path, spec.mode).err().unwrap_or(error)
                    })?,
                )
            } else {
                None
            };
        // An existing unpartitioned table is not sampled under `Mode::Create`, because the commit rejects that write.
        let is_writable = |table: &&Snapshot| spec.mode != Mode::Create || !table.partition_columns.is_empty();
        let table_sample =
            unmanaged_table.as_ref().filter(is_writable).map(ExistingTableSample::sample_table).transpose()?.flatten();
        let partition_columns = match (&existing_manifest, unmanaged_table) {
            (Some(table), _) => table.partition_columns.clone(),
            (None, Some(table)) => table.partition_columns,
            (None, None) => Vec::new(),
        };
        Ok(Self { existing_manifest, definition: None, partition_columns, table_sample, read_set: ReadSet::default() })
    }
}

impl Plan {
    fn open(&mut self, requirements: ScanRequirements) -> Result<()> {
        match self {
            Self::Scan(scan) => scan.open(requirements),
            Self::OneRow(_) => Ok(()),
            Self::Union(branches) => branches.iter_mut().try_for_each(|branch| branch.open(requirements.clone())),
            Self::Unary(operator, input) => input.open(operator.derive_input_requirements(requirements)),
            Self::Join(inputs, JoinSpec { keys, .. }) => {
                inputs[0].open(ScanRequirements {
                    uses_columns: true,
                    column_names: collect_key_columns(&keys[0]),
                    ..requirements.clone()
                })?;
                inputs[1].open(ScanRequirements {
                    uses_columns: true,
                    column_names: collect_key_columns(&keys[1]),
                    is_right_join_input: true,
                    ..requirements
                })
            }
        }
    }
}

fn collect_column_names<'a>(items: impl IntoIterator<Item = &'a SelectItem>) -> Vec<String> {
    let column_names = items.into_iter().flat_map(|item| item.expr.column_names());
    column_names.filter(|name| !name.to_ascii_lowercase().starts_with("current_")).map(String::from).collect()
}

/// Returns the input column names that `query` refers to. `downstream_names`, which the operators above it refer
/// to, are included if it has no select list.
fn collect_query_input_names(query: &Query, downstream_names: Vec<String>) -> Vec<String> {
    let referenced_names = collect_column_names(query.conditions.iter().chain(query.items()));
    if query.select_lists.is_empty() { [referenced_names, downstream_names].concat() } else { referenced_names }
}

impl UnaryPlan {
    /// Returns the input column names that the operator refers to, and those `downstream_names` that pass through it.
    fn collect_input_names(&self, downstream_names: Vec<String>) -> Vec<String> {
        let referenced_names = match self {
            Self::Select(query) => return collect_query_input_names(query, downstream_names),
            Self::Aggregate(Grouping { keys, items, .. }) => {
                let aggregate_calls = items
                    .iter()
                    .flat_map(|item| item.expr.walk())
                    .filter(|subexpr| subexpr.call_name().is_some_and(is_aggregate));
                return collect_key_columns(keys)
                    .into_iter()
                    .chain(aggregate_calls.flat_map(Expr::column_names).map(String::from))
                    .collect();
            }
            Self::Transform { split_strategy: SplitStrategy::BySize { keys, .. }, .. } => {
                return collect_key_columns(keys);
            }
            Self::Transform { .. } => return Vec::new(),
            Self::Limit(_) | Self::Skip(_) | Self::Shared(_) => Vec::new(),
            Self::Sort { keys, .. } | Self::Merge { keys, .. } => collect_key_columns(keys),
            Self::TopPerGroup { group_keys, keys, .. } => {
                [collect_key_columns(group_keys), collect_key_columns(keys)].concat()
            }
            Self::Shuffle(spec) => {
                let get_column_names = |spec: &PartitionSpec| match spec.parse_as_call() {
                    Some(keys) => collect_key_columns(&keys),
                    None => Vec::from_iter(spec.dynamic_column().map(String::from)),
                };
                let partition_names = spec.partition_by.iter().flat_map(get_column_names);
                [collect_key_columns(&spec.hash_keys), collect_key_columns(&spec.sort_keys), partition_names.collect()]
                    .concat()
            }
        };
        [referenced_names, downstream_names].concat()
    }

    /// Derives the requirements on the operator's input from `requirements`, which apply to its output.
    fn derive_input_requirements(&self, mut requirements: ScanRequirements) -> ScanRequirements {
        requirements.column_names = self.collect_input_names(requirements.column_names);
        requirements.requires_sorted_input = matches!(self, Self::Merge { .. });
        requirements.uses_columns = match self {
            Self::Select(_) | Self::Aggregate { .. } | Self::TopPerGroup { .. } => true,
            Self::Limit(_) | Self::Skip(_) | Self::Shared(_) => requirements.uses_columns,
            Self::Sort { keys, .. } | Self::Merge { keys, .. } => {
                requirements.uses_columns || !keys.iter().all(KeySpec::is_whole_line)
            }
            Self::Shuffle(spec) => {
                requirements.uses_columns
                    || !(spec.hash_keys.is_empty() && spec.sort_keys.is_empty() && spec.partition_by.is_empty())
            }
            Self::Transform { mapper, split_strategy, .. } => {
                if let SplitStrategy::ByByteRange { size } = split_strategy {
                    requirements.split_size = Some(*size);
                    requirements.is_script_input = true;
                }
                let preserves_columns = mapper.as_ref().map_or(requirements.uses_columns, |mapper| {
                    matches!(mapper.declared_schema, Some(DeclaredSchema::SameAsInput))
                });
                preserves_columns || matches!(split_strategy, SplitStrategy::BySize { keys, .. } if !keys.is_empty())
            }
        };
        requirements
    }
}

impl Scan {
    fn open(&mut self, requirements: ScanRequirements) -> Result<()> {
        let condition = self.query.combine_conditions()?;
        let is_file_name_read_downstream =
            requirements.column_names.iter().any(|name| is_same_name(name, FILE_NAME_COLUMN));
        let column_names = collect_query_input_names(&self.query, requirements.column_names);
        let pruning_spec = PruningSpec { condition: condition.as_ref(), sample: self.query.sample };
        let add_side_context =
            |error: Error| if requirements.is_right_join_input { error.for_right_side() } else { error };
        let catalog = Catalog::list(&self.locations, &self.options, pruning_spec).map_err(add_side_context)?;
        let uses_sort_keys =
            requirements.requires_sorted_input && catalog.manifests().any(|table| !table.sort_keys.is_empty());
        let is_any_used = requirements.uses_columns || uses_sort_keys || !self.query.is_empty();
        let names = if requirements.retains_title_lines { Vec::new() } else { column_names };
        let input = Input::open(catalog, ColumnUse { references_any_column: is_any_used, column_names: names })
            .map_err(add_side_context)?;
        input.record_expected_bytes();
        if input.layout.has_file_name_column && !self.options.reads_file_name {
            self.query.exclude_column(FILE_NAME_COLUMN, !is_file_name_read_downstream);
        }
        let splits = match requirements.split_size {
            Some(size) => list_splits(&input, size, !requirements.is_script_input)?,
            None => Vec::new(),
        };
        self.metadata = Some(ScanMetadata {
            layout: input.layout.clone(),
            size_bytes: input.catalog.total_size(),
            manifest: input.catalog.manifest().cloned(),
            splits,
            input: Some(input),
        });
        Ok(())
    }

    /// Returns the splits that `open` has listed.
    pub fn splits_mut(&mut self) -> &mut [FileSplit] {
        self.metadata.as_mut().map_or(&mut [], |metadata| &mut metadata.splits)
    }
}

fn list_splits(input: &Input, split_size: usize, by_row_groups: bool) -> Result<Vec<FileSplit>> {
    let split_bytes = split_size as u64;
    let mut splits = Vec::new();
    for (source_index, source) in input.catalog.sources.iter().enumerate() {
        let create_split = |range, version, is_split_on_read| FileSplit {
            source: source.with_range(range, version),
            source_index,
            is_split_on_read,
        };
        let rereadable_size = if source.is_rereadable() { source.size } else { None };
        match rereadable_size {
            Some(0) => {}
            Some(size) if size <= split_bytes => splits.push(create_split(None, None, false)),
            Some(_)
                if let Some(version) = SourceReader::new(input.layout.clone(), source.clone())
                    .get_splittable_version(by_row_groups)? =>
            {
                let ranges =
                    (0..version.size()).step_by(split_size).map(|start| start..version.size().min(start + split_bytes));
                splits.extend(ranges.map(|range| create_split(Some(range), Some(version), false)));
            }
            _ => splits.push(create_split(None, None, true)),
        }
    }
    Ok(splits)
}
