//! GNU sort's options, for the tools that order rows.

use clap::Args;
use hpipe_core::error::Result;
use hpipe_core::key::{KeySpec, parse_sort_keys};

use crate::{Delimiter, SharedArgs, parse_delimiter};

#[derive(Args)]
#[command(next_help_heading = "As in GNU sort")]
pub struct GnuArgs {
    /// Descending order
    #[arg(short, long, hide_short_help = true)]
    reverse: bool,

    /// Keys are doubles
    #[arg(short, long, hide_short_help = true)]
    general_numeric_sort: bool,

    /// Compare text in upper case
    #[arg(short = 'f', long, hide_short_help = true)]
    ignore_case: bool,

    /// Compare text as version numbers
    #[arg(short = 'V', long, hide_short_help = true)]
    version_sort: bool,

    /// Accepted for compatibility; the sort is always stable
    #[arg(short, long, hide_short_help = true)]
    stable: bool,

    /// The delimiter, with quotes as data
    #[arg(short = 't', long, value_name = "BYTE", value_parser = parse_delimiter, conflicts_with_all = ["delimiter", "quote"], hide_short_help = true)]
    field_separator: Option<Delimiter>,
}

impl GnuArgs {
    /// Parses the `-k` values in `key_lists`, and applies the GNU options to them. `is_numeric` is `-n`, which not
    /// every tool has. `has_limit` means that the order decides which rows are dropped.
    pub fn parse_keys(&self, key_lists: &[String], is_numeric: bool, has_limit: bool) -> Result<Vec<KeySpec>> {
        let flags = [
            (self.reverse, 'r'),
            (is_numeric, 'n'),
            (self.general_numeric_sort, 'g'),
            (self.ignore_case, 'f'),
            (self.version_sort, 'V'),
        ];
        let modifiers: String = flags.into_iter().filter_map(|(is_set, letter)| is_set.then_some(letter)).collect();
        let uses_gnu_syntax = !modifiers.is_empty() || self.stable || self.field_separator.is_some();
        if !uses_gnu_syntax {
            for list in key_lists {
                reject_ambiguous_range(list)?;
            }
        }
        parse_sort_keys(key_lists, uses_gnu_syntax.then_some(&modifiers), has_limit)
    }

    /// Returns a copy of `shared` in which `-t`, if present, sets the delimiter and disables quoting.
    pub fn apply_field_separator(&self, shared: &SharedArgs) -> SharedArgs {
        let mut shared = shared.clone();
        if self.field_separator.is_some() {
            shared.read.delimiter = self.field_separator;
            shared.read.no_quote = true;
        }
        shared
    }
}

/// Rejects `-k1,3` with no space: GNU sort reads it as a column range, but hpipe would read a list that omits column 2.
fn reject_ambiguous_range(list: &str) -> Result<()> {
    let Some((Ok(first), Ok(last))) =
        list.split_once(',').map(|(first, last)| (first.parse::<u64>(), last.parse::<u64>()))
    else {
        return Ok(());
    };
    let is_attached = crate::get_tool_arguments().iter().filter_map(|argument| argument.to_str()).any(|argument| {
        let flags = argument.strip_circumfix('-', &format!("k{list}"));
        flags.is_some_and(|flags| flags.chars().all(|flag| flag.is_ascii_alphabetic()))
    });
    if is_attached && last.saturating_sub(first) > 1 {
        return Err(hpipe_core::usage!(
            "-k{list} is ambiguous; write -k {list} for columns {first} and {last}, \
             or -s -k{list} for columns {first} to {last} as in GNU sort"
        ));
    }
    Ok(())
}
