//! Top-N, which is both `htop` and `htopn`: `htop -n 10 -k cost:double:desc clicks.tsv`

use clap::Parser;
use hpipe_cli::{Example, GnuArgs, OutputTarget, ResourceArgs, SharedArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::key::parse_keys;
use hpipe_core::runtime::resources::Resources;
use hpipe_execution::sort::{Rank, RowLimit, TiePolicy};
use hpipe_planner::UnaryPlan;
use hpipe_storage::output::StagedOutput;

/// Keep the first N rows by some keys, overall or for each group
///
/// Gives what `hsort -k KEYS | head -n N` would, in one pass, so the largest values need :desc.
/// This tool is both htop and htopn. Started as htop on a terminal with no -k, it executes
/// the process viewer of that name, if there is one on PATH.
#[derive(Parser)]
pub struct Htop {
    /// How many rows to keep
    #[arg(short = 'n', long = "limit", value_name = "N", default_value_t = 10)]
    limit: u64,

    /// The sort keys that rank the rows
    #[arg(short, long = "key", value_name = "KEYS", required_unless_present_any = ["per", "man", "completions"])]
    keys: Vec<String>,

    /// Keep N rows of each group; groups come in key order
    #[arg(long, value_name = "KEYS")]
    per: Vec<String>,

    /// Also keep rows that tie with the last one
    #[arg(long)]
    with_ties: bool,

    /// Add a last column: row-number, rank or dense-rank
    #[arg(long, value_name = "KIND", hide_possible_values = true)]
    rank: Option<Rank>,

    #[command(flatten)]
    gnu: GnuArgs,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Htop {
    const IS_LIKE_GNU_SORT: bool = true;
    const EXAMPLES: &[Example] = &[
        Example {
            description: "The ten most expensive clicks",
            command: "htopn -H -n 10 -k cost:double:desc clicks.tsv",
        },
        Example {
            description: "The latest row of each user",
            command: "htopn -H -n 1 -k time:timestamp:desc --per user events.tsv",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let row_limit = RowLimit {
            count: self.limit,
            ties: if self.with_ties { TiePolicy::WithTies } else { TiePolicy::CountRows },
        };
        let keys = if self.keys.is_empty() { Vec::new() } else { self.gnu.parse_keys(&self.keys, false, true)? };
        let top = UnaryPlan::TopPerGroup { keys, group_keys: parse_keys(&self.per)?, row_limit, rank: self.rank };
        let shared = self.gnu.apply_field_separator(&self.shared);
        hpipe_cli::execute_statement(shared.build_statement(shared.build_scan_plan()?.then(top)), &shared, resources)
    }
}
