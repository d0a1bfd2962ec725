//! The options of every tool that runs scripts.

use std::time::Duration;

use clap::Args;
use hpipe_core::error::Result;
use hpipe_core::runtime::resources::parse_size;
use hpipe_core::usage;
use hpipe_execution::script::{DeclaredSchema, ScriptSpec};

use crate::SharedArgs;

#[derive(Args, Clone)]
#[command(next_help_heading = "Scripts")]
pub struct ScriptArgs {
    /// Let a script stop reading before the end of its input
    #[arg(long, hide_short_help = true)]
    pub allow_partial: bool,

    /// Fail a script process that runs longer than this
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, hide_short_help = true)]
    pub timeout: Option<Duration>,

    /// Run a failed split or reducer again, up to N times
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true, hide_short_help = true)]
    pub retries: u32,

    /// Save the input of a script that fails in DIR, with a command that replays it
    #[arg(long, value_name = "DIR", value_parser = crate::local_path_parser(), hide_short_help = true)]
    pub keep_failed: Option<std::path::PathBuf>,
}

#[derive(Args, Clone)]
pub struct SplitSize {
    /// About how much input each script process gets [default: 16M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Scripts", hide_short_help = true)]
    pub split_size: Option<usize>,
}

impl SplitSize {
    pub fn to_bytes(&self) -> usize {
        self.split_size.unwrap_or(16 << 20)
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|seconds| !seconds.is_zero()).ok_or("expected a number of seconds above 0")
}

impl ScriptArgs {
    pub fn build_spec(&self, command: &str) -> ScriptSpec {
        ScriptSpec {
            command: command.into(),
            allow_partial: self.allow_partial,
            timeout: self.timeout,
            retries: self.retries,
            failed_input_directory: self.keep_failed.clone(),
            ..ScriptSpec::default()
        }
    }

    /// Builds the spec of the script `command`, if any. `columns` declares its output, and is the value of the option
    /// `option_name`.
    pub fn build_spec_with_columns(
        &self,
        command: Option<&str>,
        option_name: &str,
        columns: Option<&str>,
        shared: &SharedArgs,
    ) -> Result<Option<ScriptSpec>> {
        let Some(command) = command else { return Ok(None) };
        if columns.is_none() && shared.has_output_header() {
            return Err(usage!(
                "with a header, {option_name} must name the script's columns ({option_name} '*' keeps the input's)"
            ));
        }
        let declared_schema =
            columns.map(DeclaredSchema::parse).transpose().map_err(|error| error.context(option_name))?;
        Ok(Some(ScriptSpec { declared_schema, ..self.build_spec(command) }))
    }
}
