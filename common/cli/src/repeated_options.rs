//! A single-valued option may be repeated only with the same value, because otherwise one value would be ignored.

use clap::{Arg, ArgAction, ArgMatches, Command};
use hpipe_core::error::Result;
use hpipe_core::usage;

/// The ids of options that never affect the result. Their last value wins, so a wrapper script can supply defaults.
const OVERRIDABLE_OPTIONS: [&str; 3] = ["threads", "memory", "spill_directory"];

fn rejects_conflicting_values(argument: &Arg) -> bool {
    matches!(argument.get_action(), ArgAction::Set)
        && !argument.is_positional()
        && !OVERRIDABLE_OPTIONS.contains(&argument.get_id().as_str())
}

/// Parses the command line, and retains every occurrence of each single-valued option.
pub fn parse_keeping_repeats(command: Command) -> Result<ArgMatches, clap::Error> {
    command
        .mut_args(
            |argument| {
                if rejects_conflicting_values(&argument) { argument.action(ArgAction::Append) } else { argument }
            },
        )
        .no_binary_name(true)
        .try_get_matches_from(crate::get_tool_arguments().iter().cloned().map(normalize_hive_option))
}

/// Adds a second dash to `-hivevar` and `-hiveconf`. Hive accepts them, but clap would parse them as `-h`.
fn normalize_hive_option(argument: std::ffi::OsString) -> std::ffi::OsString {
    if argument == "-hivevar" || argument == "-hiveconf" { format!("-{}", argument.display()).into() } else { argument }
}

/// Returns the id and long name of each option that `reject_conflicting_repeats` checks.
pub fn list_single_valued_options(command: &Command) -> Vec<(clap::Id, String)> {
    let get_id_and_name =
        |argument: &Arg| (argument.get_id().clone(), argument.get_long().unwrap_or_default().to_owned());
    command.get_arguments().filter(|argument| rejects_conflicting_values(argument)).map(get_id_and_name).collect()
}

pub fn reject_conflicting_repeats(matches: &ArgMatches, options: &[(clap::Id, String)]) -> Result<()> {
    for (id, name) in options {
        let occurrences = matches.get_raw_occurrences(id.as_str()).into_iter().flatten();
        let values: Vec<Vec<_>> = occurrences.map(Iterator::collect).collect();
        if values.iter().any(|value| *value != values[0]) {
            return Err(usage!("--{name} is given twice, with different values; it takes only one"));
        }
    }
    Ok(())
}
