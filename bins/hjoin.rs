//! JOIN: `hjoin -k user --type left visits.tsv users.tsv`

use clap::Parser;
use hpipe_cli::{
    Delimiter, Example, JoinInputOrder, OutputTarget, ReadArgs, ResourceArgs, SharedArgs, Tool, parse_delimiter,
};
use hpipe_core::error::{Error, Result};
use hpipe_core::key::parse_keys;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_execution::join::{JoinSpec, JoinType};
use hpipe_execution::select::parse_conditions;
use hpipe_planner::Plan;
use hpipe_storage::input::{Location, PipeTrust};
use hpipe_storage::output::StagedOutput;

/// Join two inputs on equal keys
///
/// Prints each left row followed by the other columns of each right row that matches it, in the
/// left's order. Unmatched right rows come last. NULL keys never match. Neither side needs to be
/// sorted; it is fastest with the smaller one on the right.
#[derive(Parser)]
#[command(override_usage = "hjoin [OPTIONS] -k KEYS LEFT RIGHT")]
pub struct Hjoin {
    /// The left side's keys
    #[arg(short, long = "key", value_name = "KEYS", required_unless_present_any = ["on", "man", "completions"])]
    keys: Vec<String>,

    /// The right side's keys [default: the same as -k]
    #[arg(long, value_name = "KEYS")]
    right_key: Vec<String>,

    /// inner (the default), left, right, full, semi or anti
    #[arg(
        long = "type",
        value_name = "TYPE",
        default_value = "inner",
        hide_possible_values = true,
        hide_default_value = true
    )]
    kind: JoinType,

    /// An additional join condition, as in 'l.day < r.until'
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    on: Vec<String>,

    /// Let NULL keys match each other, as <=> does
    #[arg(long)]
    null_safe: bool,

    /// The right side's columns; --columns is the left's, except that auto applies to both
    #[arg(long, value_name = "SPEC")]
    right_columns: Option<String>,

    /// The right side's delimiter [default: the same as -d]
    #[arg(long, value_name = "BYTE", value_parser = parse_delimiter)]
    right_delimiter: Option<Delimiter>,

    #[command(flatten)]
    join_input_order: JoinInputOrder,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hjoin {
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Add each user's columns to their visits",
            command: "hjoin -H -k user --type left visits.tsv users.tsv",
        },
        Example {
            description: "Orders whose customer is unknown",
            command: "hjoin -H -k customer:int --right-key id --type anti orders.csv customers.csv",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let left_keys = parse_keys(&self.keys)?;
        let right_keys = if self.right_key.is_empty() { left_keys.clone() } else { parse_keys(&self.right_key)? };
        let null_safe = vec![self.null_safe; left_keys.len()];
        let conditions = parse_conditions(&self.on, "--on")?;
        let plan = Plan::Join(
            Box::new(self.build_input_scans()?),
            JoinSpec { null_safe, conditions, ..JoinSpec::new([left_keys, right_keys], self.kind) },
        );
        hpipe_cli::execute_statement(self.shared.build_statement(plan), &self.shared, resources)
    }
}

impl Hjoin {
    /// Builds the scans of the left and right inputs, which are taken in command-line order.
    fn build_input_scans(&self) -> Result<[Plan; 2]> {
        let mut locations = self.shared.list_locations();
        let read = &self.shared.read;
        if self.join_input_order.is_command_first {
            locations.reverse();
        }
        let Ok([left, right]) = <[_; 2]>::try_from(locations) else {
            return Err(usage!("give two inputs, LEFT and RIGHT; each is a file, a table, - or --from COMMAND"));
        };
        if left == right && left == Location::Stdin {
            return Err(usage!("standard input can be read only once"));
        }
        let delimiter = self.right_delimiter.or(read.delimiter);
        let columns = self.right_columns.clone().or(read.columns.clone().filter(|columns| columns == "auto"));
        let right_read = ReadArgs { columns, delimiter, ..read.clone() };
        let left = self.shared.build_scan(vec![left], read, PipeTrust::Checked)?;
        let mut right =
            self.shared.build_scan(vec![right], &right_read, PipeTrust::Checked).map_err(Error::for_right_side)?;
        right.has_explicit_options = self.right_delimiter.is_some();
        Ok([left.into(), right.into()])
    }
}
