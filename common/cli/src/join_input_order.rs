//! Detects the command-line order of hjoin's inputs when one is a path and the other is a `--from` command.

use clap::{ArgMatches, Args, Command, FromArgMatches};

/// Reads argument indices, and defines no option. It must be flattened before `SharedArgs`, whose parsing
/// removes `from` and `inputs` from the `ArgMatches`.
pub struct JoinInputOrder {
    pub is_command_first: bool,
}

impl FromArgMatches for JoinInputOrder {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let indices = matches.index_of("from").zip(matches.index_of("inputs"));
        Ok(Self { is_command_first: indices.is_some_and(|(command_index, path_index)| command_index < path_index) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for JoinInputOrder {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
