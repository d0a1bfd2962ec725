//! The local engine, which runs a statement in this process.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::{KeyEncoder, check_untyped_keys};
use hpipe_core::row::{Relation, rejects};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::usage;
use hpipe_execution::sort::{TiePolicy, sort_each_file, validate_order};
use hpipe_planner::{BoundStatement, ExplainNode, PhysicalOperator, PhysicalPlan, Statement, StatementKind};
use hpipe_storage::input::Location;
use hpipe_storage::output::{Output, StagedOutput};

use crate::operators::{execute_for_buffering_parent, execute_plan};
use crate::script_files;

/// Opens `statement`, and creates its scripts' working directory, which lasts as long as the returned guard.
fn open_statement(statement: Statement, resources: &Resources) -> Result<(Statement, Option<impl Sized + use<>>)> {
    let mut statement = statement.open(None)?;
    let script_paths = statement.script_files.clone();
    let runs_in_files_directory = !script_files::are_in_current_directory(&script_paths)?;
    let create_directory = || {
        script_files::create_files_directory(
            &mut statement,
            &resources.spill_directory,
            &script_paths,
            runs_in_files_directory,
        )
    };
    let directory_guard = (!script_paths.is_empty()).then(create_directory).transpose()?;
    Ok((statement, directory_guard))
}

/// Runs the plan of `statement`, discards its rows, and returns its operators with their metrics.
pub fn analyze_locally(statement: Statement, resources: &Resources) -> Result<ExplainNode> {
    let (statement, _directory_guard) = open_statement(statement, resources)?;
    let mut statement = statement.bind()?;
    statement.plan.enable_metrics();
    let description = statement.explain();
    execute_plan(statement.plan, resources)?.rows.drain(resources)?;
    Ok(description)
}

pub fn run_locally(statement: Statement, resources: &Resources) -> Result<StagedOutput> {
    rejects::validate_rejected_count(run_statement(statement, resources))
}

fn run_statement(statement: Statement, resources: &Resources) -> Result<StagedOutput> {
    let (mut statement, _directory_guard) = open_statement(statement, resources)?;
    let locations = statement.plan.collect_scans().into_iter().flat_map(|scan| scan.locations.clone());
    let input_paths: Vec<PathBuf> =
        locations.filter_map(|location| if let Location::Path(path) = location { Some(path) } else { None }).collect();
    let BoundStatement { mut plan, kind, write_options, read_set } = statement.bind()?;
    if kind == StatementKind::CheckOrder
        && let PhysicalOperator::DropColumns(sort, _) = plan.operator
    {
        plan = *sort;
    }
    match (kind, plan.operator, write_options.path.as_deref()) {
        (StatementKind::Write, PhysicalOperator::Shuffle(input, shuffle), Some(table_path)) => {
            let staging = shuffle.begin_write(table_path)?;
            let is_typed = input.is_typed;
            let rows = shuffle.validate_untyped_keys(execute_for_buffering_parent(*input, resources)?.rows);
            lock(&STATS.rows_per_reducer).clear();
            let root = staging.get_staged_root();
            let written_files = match is_typed {
                true => shuffle.write_columns(rows, (&root, &staging.name), resources)?,
                false => shuffle.write_files(rows, &root, &staging.name, resources)?,
            };
            shuffle.finish_write(staging, written_files, read_set, resources)
        }
        (StatementKind::Write, operator, _) => {
            let inputs = input_paths.iter().map(PathBuf::as_path).chain([Path::new("/dev/stdin")]);
            let output = Output::open(&write_options, (&plan.format, &plan.output_dialect), inputs, resources)?;
            output.write(execute_plan(PhysicalPlan { operator, ..plan }, resources)?, resources)
        }
        (StatementKind::CheckOrder, PhysicalOperator::Sort { input, keys, row_limit }, _) => {
            let Relation { format, rows } = execute_plan(*input, resources)?;
            let encoder = Arc::new(KeyEncoder::for_sort(&format, &keys));
            let is_strict = row_limit.is_some_and(|limit| limit.ties == TiePolicy::Distinct);
            validate_order(check_untyped_keys(rows, &format, &keys, false), encoder, is_strict).drain(resources)?;
            Ok(StagedOutput::Empty)
        }
        (StatementKind::SortEachFile, PhysicalOperator::Sort { input, keys, row_limit }, output_path)
            if matches!(input.operator, PhysicalOperator::Scan(_)) =>
        {
            let PhysicalOperator::Scan(scan) = input.operator else { unreachable!() };
            sort_each_file(scan.input, &keys, row_limit, output_path, resources)
        }
        _ => Err(usage!("--each records the sort order in the table, so its keys must be columns, not expressions")),
    }
}
