//! Merges sorted inputs: `hmerge -k id:int a.tsv b.tsv`

use clap::Parser;
use hpipe_cli::{Example, GnuArgs, OutputTarget, ResourceArgs, SharedArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::runtime::resources::Resources;
use hpipe_execution::sort::RowLimit;
use hpipe_planner::UnaryPlan;
use hpipe_storage::output::StagedOutput;

/// Merge sorted files, or the files of a sorted table
///
/// Merges any number of inputs that are each sorted, as it reads them. Ties go to the earlier
/// input. An input that is out of order is an error with its file and line.
#[derive(Parser)]
pub struct Hmerge {
    /// The inputs' order [default: a table's sort keys, else the whole line]
    #[arg(short, long = "key", value_name = "KEYS")]
    keys: Vec<String>,

    /// Keep only the first row of each key
    #[arg(short, long)]
    unique: bool,

    /// Stop after N rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,

    /// Keys are exact numbers
    #[arg(short, long, help_heading = "As in GNU sort", hide_short_help = true)]
    numeric_sort: bool,

    #[command(flatten)]
    gnu: GnuArgs,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hmerge {
    const IS_LIKE_GNU_SORT: bool = true;
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Merge two files that are sorted by a number",
            command: "hmerge -k 1:int monday.tsv tuesday.tsv",
        },
        Example {
            description: "The overall first 10 of a table that hshuffle --sort-by wrote",
            command: "hmerge table --limit 10",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let merge = UnaryPlan::Merge {
            keys: self.gnu.parse_keys(&self.keys, self.numeric_sort, false)?,
            row_limit: RowLimit::from_flags(self.unique, None),
        };
        let shared = self.gnu.apply_field_separator(&self.shared);
        hpipe_cli::execute_statement(
            shared.build_statement(shared.build_scan_plan()?.then(merge).with_limit(self.limit)),
            &shared,
            resources,
        )
    }
}
