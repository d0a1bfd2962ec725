//! Starts the operators of a physical plan, so that each one's stream feeds the next.

use hpipe_core::runtime::metrics::record_code_path;
use hpipe_execution::buffered::{BufferOptions, StreamFactory};
use hpipe_storage::input::Input;
use hpipe_storage::store::is_remote;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder};
use hpipe_core::row::{Format, Relation, Stream};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::metrics::{get_current_operator, with_operator};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_execution::aggregate::{AggregateOutput, aggregate_rows};
use hpipe_execution::buffered::BufferedRows;
use hpipe_execution::join::{Join, JoinStrategy, LEFT, RIGHT, execute_columnar_join, execute_text_join};
use hpipe_execution::script::{Split, Splitter, Task, Transform};
use hpipe_execution::select::drop_columns;
use hpipe_execution::sort::{limit_sorted_groups, merge_input, select_top_per_group};
use hpipe_expr::convert_to_text;
use hpipe_planner::{PhysicalOperator, PhysicalPlan, SplitStrategy};

use crate::sorts::{execute_top_input, start_sort, start_windows};
use crate::splits;

/// The keys of an unfiltered join input make a runtime filter only if they fill less of their range than this.
const MAX_FILTER_DENSITY: f64 = 0.8;

/// Starts `plan` and returns its output stream. Blocking operators have consumed their input when this returns.
pub fn execute_plan(mut plan: PhysicalPlan, resources: &Resources) -> Result<Relation> {
    let Some(metrics) = plan.metrics.take() else { return start_operator(plan, resources) };
    let Relation { format, rows } = with_operator(Some(metrics.clone()), || start_operator(plan, resources))?;
    Ok(Relation { format, rows: rows.with_metrics(metrics, get_current_operator()) })
}

fn start_operator(plan: PhysicalPlan, resources: &Resources) -> Result<Relation> {
    let PhysicalPlan { operator, format, runs_commands, is_typed, .. } = plan;
    let convert_unless_typed = |rows: Stream, format: &Format| {
        if is_typed { rows } else { convert_to_text(rows, format, resources).mark_expanding(resources) }
    };
    let rows = match operator {
        PhysicalOperator::Scan(mut scan) => {
            let rows = match scan.merge_keys.take() {
                Some(keys) => {
                    let _parent_reservation = resources.pool.reserve_spillable();
                    merge_input(&mut scan.input, None, &keys, resources)?
                }
                None => scan.input.read(scan.select.reads_typed_blocks, resources),
            };
            scan.select.apply(rows, resources)
        }
        PhysicalOperator::Select(input, select) => select.apply(execute_plan(*input, resources)?.rows, resources),
        PhysicalOperator::Transform { input, transform, split_strategy, task_template } => {
            run_transform(*input, transform, split_strategy, task_template, resources)?
        }
        PhysicalOperator::Sort { input, keys, row_limit } => start_sort(*input, &keys, row_limit, resources)?,
        PhysicalOperator::Merge { mut scan, keys, row_limit } => {
            let merged = merge_input(&mut scan.input, Some(&scan.select), &keys, resources)?;
            match row_limit {
                Some(limit) => limit_sorted_groups(merged, Arc::new(KeyEncoder::for_sort(&format, &keys)), limit, None),
                None => merged,
            }
        }
        PhysicalOperator::TopPerGroup { input, group_keys, keys, row_limit, rank } => select_top_per_group(
            execute_top_input(*input, &keys, Some(row_limit), resources)?,
            &group_keys,
            &keys,
            row_limit,
            rank,
            resources,
        )?,
        PhysicalOperator::ExternalInput(rows) => rows,
        PhysicalOperator::OneRow => {
            let mut rows = hpipe_core::runtime::buffer::ByteStrings::default();
            let fields = vec![format.dialect.null_marker(); format.schema.columns.len()];
            rows.push(&[fields.join(&format.dialect.delimiter), b"\n".into()].concat());
            Stream::from_blocks(vec![rows])
        }
        PhysicalOperator::Union(branches) => {
            let streams = branches.into_iter().map(|branch| Ok(execute_plan(branch, resources)?.rows));
            Stream::concat(streams.collect::<Result<_>>()?)
        }
        PhysicalOperator::Skip(input, row_count) => execute_plan(*input, resources)?.rows.skip(row_count),
        PhysicalOperator::Limit(input, row_count) if runs_commands => {
            execute_plan(*input, resources)?.rows.limit_and_await_exit(row_count, resources)?
        }
        PhysicalOperator::Limit(input, row_count) => execute_plan(*input, resources)?.rows.limit(row_count),
        PhysicalOperator::Aggregate { input, aggregation, is_input_sorted } => aggregate_rows(
            execute_for_buffering_parent(*input, resources)?.rows,
            aggregation,
            is_input_sorted,
            AggregateOutput { dialect: format.dialect.clone(), is_typed },
            resources,
        )?,
        PhysicalOperator::DropColumns(input, columns) => {
            let Relation { format, rows } = execute_plan(*input, resources)?;
            drop_columns(rows, &format, columns)
        }
        PhysicalOperator::Window { input, windows, is_input_sorted } => {
            let is_input_typed = input.is_typed;
            let rows = start_windows(*input, windows, is_input_sorted, resources)?;
            if is_input_typed { convert_unless_typed(rows, &format) } else { rows }
        }
        PhysicalOperator::Join(inputs, join) if join.strategy == JoinStrategy::TextRows => {
            let [left, right] = *inputs;
            let open_left = || Ok(execute_plan(left, resources)?.rows);
            execute_text_join(join, open_left, execute_for_buffering_parent(right, resources)?.rows, resources)?
        }
        PhysicalOperator::Join(inputs, join) => convert_unless_typed(join_columns(*inputs, join, resources)?, &format),
        PhysicalOperator::Shared(input, result) => {
            convert_unless_typed(result.read(|| prepare_shared_rows(*input, resources))?, &format)
        }
        PhysicalOperator::Shuffle(input, shuffle) => {
            let is_input_typed = input.is_typed;
            let Relation { format, rows } = execute_for_buffering_parent(*input, resources)?;
            let rows = shuffle.validate_untyped_keys(if is_input_typed {
                convert_to_text(rows, &format, resources)
            } else {
                rows
            });
            // `--stats` reports the row counts of only the last shuffle's reducers.
            lock(&STATS.rows_per_reducer).clear();
            shuffle.into_stream(rows, resources)?
        }
    };
    Ok(Relation { format, rows })
}

/// Executes `plan` as the input of an operator that buffers rows. A memory reservation is held for that operator during
/// the call, so that the operators in `plan` cannot take the whole pool.
pub fn execute_for_buffering_parent(plan: PhysicalPlan, resources: &Resources) -> Result<Relation> {
    let _reservation = resources.pool.reserve_spillable();
    execute_plan(plan, resources)
}

/// Runs `plan` and buffers its rows, unless reading its files again is cheaper. Each reader then decodes only the columns
/// that it uses, from the same list of files.
fn prepare_shared_rows(plan: PhysicalPlan, resources: &Resources) -> Result<StreamFactory> {
    if let PhysicalOperator::Scan(scan) = &plan.operator
        && plan.is_typed
        && scan.select.reads_typed_blocks
        && scan.select.only_copies_columns()
        && !plan.format.lenient
        && scan
            .input
            .catalog
            .sources
            .iter()
            .all(|source| source.is_rereadable() && !source.path().is_some_and(is_remote))
    {
        record_code_path("a repeated scan");
        let (layout, sources) = (scan.input.layout.clone(), scan.input.catalog.sources.clone());
        let (select, resources) = (scan.select.clone(), resources.clone());
        return Ok(Box::new(move || {
            let rows = Input::from_sources(layout.clone(), sources.clone(), None).read(true, &resources);
            select.clone().apply(rows, &resources)
        }));
    }
    let options = BufferOptions { keeps_blocks: true, ..BufferOptions::default() };
    Ok(BufferedRows::collect(execute_for_buffering_parent(plan, resources)?, &options, resources)?
        .into_stream_factory())
}

fn join_columns([mut left, mut right]: [PhysicalPlan; 2], join: Arc<Join>, resources: &Resources) -> Result<Stream> {
    // Buffers the input `side`, and filters `other_input` by its keys.
    let buffer_side = |side: usize, input: PhysicalPlan, other_input: Option<&mut PhysicalPlan>| -> Result<_> {
        let is_filtered = side == LEFT || input.is_filtered();
        let relation = execute_for_buffering_parent(input, resources)?;
        let rows = BufferedRows::collect(relation, &join.get_buffer_options(side), resources)?;
        if let (BufferedRows::Memory(columns), Some(other_input)) = (&rows, other_input)
            && get_tuning().uses_runtime_filters
        {
            for (column, keys) in join.collect_key_sets(side, columns, resources) {
                if is_filtered || keys.compute_density() < MAX_FILTER_DENSITY {
                    other_input.push_down_runtime_filter(column, &Arc::new(keys));
                }
            }
        }
        Ok(rows)
    };
    if join.strategy == JoinStrategy::ColumnsLeftFirst {
        let left_rows = buffer_side(LEFT, left.take(), (!join.kind.keeps_unmatched_right()).then_some(&mut right))?;
        if left_rows.is_empty() && !join.kind.keeps_unmatched_right() && !right.runs_commands {
            return Ok(Stream::from_blocks(Vec::new()));
        }
        left.operator = PhysicalOperator::ExternalInput(left_rows.into_stream_factory()());
    }
    let right_rows = buffer_side(RIGHT, right, join.drops_unmatched_left().then_some(&mut left))?;
    if right_rows.is_empty() && join.drops_unmatched_left() && !left.runs_commands {
        return Ok(Stream::from_blocks(Vec::new()));
    }
    execute_columnar_join(join.clone(), || Ok(execute_plan(left, resources)?.rows), right_rows, resources)
}

fn run_transform(
    input: PhysicalPlan,
    transform: Transform,
    split_strategy: SplitStrategy<Vec<Key>>,
    task_template: Task,
    resources: &Resources,
) -> Result<Stream> {
    let (single_source, is_copy_only) = match &input.operator {
        PhysicalOperator::Scan(scan) if let [source] = &scan.input.catalog.sources[..] => {
            (Some(source.clone()), scan.select.is_identity())
        }
        _ => (None, false),
    };
    let may_retry = transform.may_retry();
    let splits = match (split_strategy, input.operator) {
        (SplitStrategy::ByFile, PhysicalOperator::Scan(scan)) => splits::split_by_file(*scan, may_retry, task_template),
        (SplitStrategy::ByByteRange { size }, PhysicalOperator::Scan(scan)) => {
            splits::split_by_range(*scan, size, may_retry, task_template, resources)
        }
        (SplitStrategy::BySize { size, keys }, operator) => {
            // A scan that only copies rows needs few threads, and more would compete with the scripts for CPU.
            let splitter_resources = resources.with_threads(if is_copy_only {
                resources.thread_count.div_ceil(2)
            } else {
                resources.thread_count
            });
            let Relation { format, rows } =
                execute_for_buffering_parent(PhysicalPlan { operator, ..input }, &splitter_resources)?;
            let splitter = Splitter::new(
                rows,
                size,
                (!keys.is_empty()).then(|| KeyEncoder::new(&format, &keys, &[])),
                &splitter_resources,
            );
            Split::from_splitter(
                splitter,
                single_source.is_some(),
                may_retry,
                (0..).map(move |split_index| task_template.for_split(split_index)),
            )
        }
        (_, operator) => {
            let file = single_source.as_ref().and_then(|source| source.path()).map(Into::into);
            let byte_range = single_source.and_then(|source| source.byte_range());
            let rows = execute_plan(PhysicalPlan { operator, ..input }, resources)?.rows;
            return transform.run_split(
                Split::from_stream(rows, Task { label: String::new(), file, byte_range, ..task_template.for_split(0) }),
                resources,
            );
        }
    };
    transform.run_splits(splits, resources)
}
