//! Chooses a tool by the name of the executable, or else by its first argument.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::OnceLock;

use clap::Command;
use hpipe_core::runtime::sys;

use crate::process_viewer::exec_process_viewer_if_intended;
use crate::{Tool, main};

static TOOL_ARGUMENTS: OnceLock<Vec<OsString>> = OnceLock::new();

/// The arguments after the tool's name.
pub(crate) fn get_tool_arguments() -> &'static [OsString] {
    TOOL_ARGUMENTS.get().map_or(&[], Vec::as_slice)
}

pub struct ToolEntry {
    name: &'static str,
    run: fn(&'static str) -> !,
    define_command: fn() -> Command,
}

impl ToolEntry {
    pub fn new<T: Tool>(name: &'static str) -> Self {
        Self { name, run: main::<T>, define_command: T::command }
    }

    /// Returns the tool's name as a subcommand of `hpipe`, such as `sort` for `hsort`.
    fn get_subcommand(&self) -> &'static str {
        if self.name == "hive" { self.name } else { self.name.trim_prefix('h') }
    }

    fn start(&self, arguments: &[OsString]) -> ! {
        TOOL_ARGUMENTS.get_or_init(|| arguments.into());
        // Without this, every tool would have the process name `hpipe` in `ps` and `pkill`.
        sys::set_process_name(self.name);
        (self.run)(self.name)
    }
}

pub fn dispatch(tools: &[ToolEntry]) -> ! {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    let arguments: Vec<OsString> = arguments.collect();
    if let Some(tool) = tools.iter().find(|tool| Path::new(&program).file_name() == Some(OsStr::new(tool.name))) {
        if tool.name == "htop" {
            exec_process_viewer_if_intended();
        }
        tool.start(&arguments);
    }
    if let Some((subcommand, arguments)) = arguments.split_first()
        && let Some(tool) = tools.iter().find(|tool| subcommand == tool.get_subcommand() || subcommand == tool.name)
    {
        tool.start(arguments);
    }
    let mut root_command = define_root_command(tools);
    match root_command.try_get_matches_from_mut(std::env::args_os()) {
        Err(help_or_error) => help_or_error.exit(),
        Ok(_) => {
            root_command.error(clap::error::ErrorKind::InvalidSubcommand, "the tool must be the first argument").exit()
        }
    }
}

/// Defines the top-level clap command, which generates `hpipe --help`, `hpipe --version` and the error for an unknown
/// tool.
fn define_root_command(tools: &[ToolEntry]) -> Command {
    let subcommands = tools.iter().map(|tool| {
        Command::new(tool.get_subcommand()).about((tool.define_command)().get_about().cloned().unwrap_or_default())
    });
    Command::new("hpipe")
        .about("Hive's shuffle for Unix pipelines")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(subcommands)
        .subcommand_value_name("TOOL")
        .subcommand_help_heading("Tools")
        .disable_help_subcommand(true)
        .arg_required_else_help(true)
        .after_help("`hpipe sort` is hsort, and `hpipe sort -h` prints its options.")
}
