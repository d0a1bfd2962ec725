//! The entry point that all tools share: options, help, progress, diagnostics and the exit status.

mod args;
mod dispatch;
mod gnu_args;
mod join_input_order;
mod manual;
mod pipeline;
mod process_viewer;
mod progress;
mod repeated_options;
mod reports;
mod script_args;
mod shuffle_args;
mod spark_args;

use std::fs::File;
use std::os::unix::fs::FileTypeExt;

pub use args::{
    Delimiter, OutputArgs, OutputTarget, ReadArgs, ResourceArgs, SharedArgs, local_path_parser, location_parser,
    parse_delimiter,
};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use dispatch::get_tool_arguments;
pub use dispatch::{ToolEntry, dispatch};
pub use gnu_args::GnuArgs;
pub use join_input_order::JoinInputOrder;
pub use manual::Example;
pub use pipeline::format_pipeline;
pub use progress::stop as stop_progress;
pub use script_args::{ScriptArgs, SplitSize};
pub use shuffle_args::ShuffleArgs;
pub use spark_args::EngineArgs;

use hpipe_core::error::{Kind, Result, ResultExt};
use hpipe_core::row::rejects;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::{TOOL_NAME, print_diagnostic};
use hpipe_core::runtime::{cleanup, pipe_status, streams};
use hpipe_core::value::SessionZone;
use hpipe_engine::{analyze_locally, run_locally};
use hpipe_planner::Statement;
use hpipe_storage::output::{Sink, StagedOutput};

pub trait Tool: Parser {
    /// Sample invocations. `-h` shows the first, and `--help` shows all.
    const EXAMPLES: &[Example];

    fn get_resource_args(&self) -> &ResourceArgs;

    /// Whether the tool resembles GNU sort, in which `-V` and `-h` select a sort order instead of the version and help.
    const IS_LIKE_GNU_SORT: bool = false;

    fn get_output_target(&self) -> OutputTarget<'_>;

    fn run(&self, resources: &Resources) -> Result<StagedOutput>;

    /// In a process that Spark has started, returns the task attempt's directory. `run_task` then replaces `run`.
    fn get_attempt_directory(&self) -> Option<&std::path::Path> {
        None
    }
}

/// Runs a statement in this process, or explains it.
pub fn execute_statement(statement: Statement, shared: &SharedArgs, resources: &Resources) -> Result<StagedOutput> {
    let description = match (shared.explain, shared.explain_analyze) {
        (true, _) => statement.open(None)?.bind()?.explain(),
        (_, true) => analyze_locally(statement, resources)?,
        _ => return run_locally(statement, resources),
    };
    write_stdout(description.to_string().as_bytes())?;
    Ok(StagedOutput::Empty)
}

/// Runs a tool and exits with status 0 on success, 1 on failure, or 2 on a usage error.
fn main<T: Tool>(name: &'static str) -> ! {
    TOOL_NAME.get_or_init(|| name.into());
    // Register as the pipe's writer before parsing, so that the downstream tool also detects a usage error.
    let mut status_writer = streams::open_stdout().ok().and_then(pipe_status::WriterRegistration::register);
    let result = parse_command_line::<T>(name).and_then(|tool| {
        let Some(tool) = tool else { return Ok(()) };
        redirect_status_writer(&mut status_writer, &tool.get_output_target());
        hpipe_core::runtime::tuning::load_tuning()?;
        run_tool(&tool)
    });
    let status = match result {
        Ok(()) => 0,
        Err(error) if error.kind() == Kind::OutputClosed => 0,
        Err(error) => {
            print_diagnostic(&error);
            cleanup::print_commit_report();
            if error.kind() == Kind::Usage { 2 } else { 1 }
        }
    };
    progress::stop();
    if let Some(writer) = status_writer {
        if status == 0 { writer.report_success() } else { writer.report_failure() }
    }
    cleanup::clean_up_and_exit(|| status)
}

/// Reports the exit status only to the pipe that receives the rows: if `target` is not standard output,
/// unregisters `status_writer` from standard output, and registers with `target` if that is a FIFO.
fn redirect_status_writer(status_writer: &mut Option<pipe_status::WriterRegistration>, target: &OutputTarget) {
    let target_writer = match *target {
        OutputTarget::Stdout => return,
        OutputTarget::Path(path) if path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) => {
            File::options().append(true).open(path).ok().and_then(pipe_status::WriterRegistration::register)
        }
        _ => None,
    };
    if let Some(stdout_writer) = std::mem::replace(status_writer, target_writer) {
        stdout_writer.unregister();
    }
}

/// Parses the command line. Returns `None` after printing the help, version, man page or completions.
fn parse_command_line<T: Tool>(name: &'static str) -> Result<Option<T>> {
    let build_command =
        || manual::add_standard_options(<T as CommandFactory>::command(), name, T::EXAMPLES, T::IS_LIKE_GNU_SORT);
    let definition = build_command();
    let single_valued_options = repeated_options::list_single_valued_options(&definition);
    let has_argument = |option: &str| get_tool_arguments().iter().any(|argument| argument == option);
    let matches = match repeated_options::parse_keeping_repeats(definition) {
        Ok(matches) => matches,
        Err(error)
            if T::IS_LIKE_GNU_SORT
                && error.kind() == ErrorKind::DisplayHelp
                && !has_argument("--help")
                && has_arguments_besides_help() =>
        {
            return Err(hpipe_core::usage!(
                "GNU sort's -h (human-numeric order) is not supported; -h by itself prints help"
            ));
        }
        Err(error) if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) => {
            write_stdout(error.to_string().as_bytes())?;
            return Ok(None);
        }
        Err(error) => {
            let text = error.to_string();
            let (problem, advice) = text.split_once("\n\n").unwrap_or((&text, ""));
            let tips =
                advice.lines().filter_map(|line| line.trim().strip_prefix("tip: ")).filter(|tip| !tip.contains("'-- "));
            let message = tips
                .chain([&*format!("see {name} -h")])
                .fold(problem.split_whitespace().collect::<Vec<_>>().join(" "), |message, tip| message + "; " + tip);
            return Err(hpipe_core::usage!("{}", message.trim_start_matches("error: ")));
        }
    };
    repeated_options::reject_conflicting_repeats(&matches, &single_valued_options)?;
    match manual::render_requested_document(&matches, build_command, T::EXAMPLES) {
        Some(text) => {
            write_stdout(&text.context("cannot render the man page")?)?;
            Ok(None)
        }
        None => T::from_arg_matches(&matches).map(Some).map_err(|error| hpipe_core::usage!("{error}")),
    }
}

/// Whether the command line is anything other than just `-h`.
fn has_arguments_besides_help() -> bool {
    get_tool_arguments() != ["-h"]
}

pub fn write_stdout(text: &[u8]) -> Result<()> {
    Sink::open(None, std::iter::empty())?.as_destination(None).write(text)
}

fn run_tool<T: Tool>(tool: &T) -> Result<()> {
    if let Some(attempt_directory) = tool.get_attempt_directory() {
        return hpipe_engine::run_task(attempt_directory);
    }
    let args = tool.get_resource_args();
    if let Some(name) = &args.time_zone {
        SessionZone::set(SessionZone::resolve_name(name).map_err(|error| error.context("--time-zone").into_usage())?)?;
    }
    let resources = Resources::new(args.threads, args.memory, args.spill_directory.clone());
    hpipe_storage::store::configure_transfers(&resources);
    let reports = reports::Reports::open(args)?;
    progress::start()?;
    let result = match rejects::validate_rejected_count(tool.run(&resources)) {
        Err(error) if error.kind() == Kind::OutputClosed => Ok(StagedOutput::Empty),
        result => result,
    };
    progress::stop();
    reports.publish_with(result)
}
