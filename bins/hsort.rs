//! ORDER BY: `hsort -k date:desc,id:int clicks.tsv`

use clap::Parser;
use hpipe_cli::{Example, GnuArgs, OutputTarget, ResourceArgs, SharedArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::runtime::resources::Resources;
use hpipe_execution::sort::RowLimit;
use hpipe_planner::{StatementKind, UnaryPlan};
use hpipe_storage::output::StagedOutput;

/// Sort rows by typed keys
///
/// Sorts rows, as ORDER BY does. The sort is stable, uses all cores, and spills to disk what does
/// not fit in memory. With no key, whole lines are compared as bytes.
#[derive(Parser)]
pub struct Hsort {
    /// Sort by these keys [default: the whole line]
    #[arg(short, long = "key", value_name = "KEYS")]
    keys: Vec<String>,

    /// Keep only the first row of each key
    #[arg(short, long)]
    unique: bool,

    /// Keep only the first N rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,

    /// Print nothing, and fail at the first row out of order
    #[arg(short, long, conflicts_with_all = ["limit", "each", "output", "to", "compress", "header_out", "null_out", "no_header_out", "delimiter_out", "float_format"])]
    check: bool,

    /// Sort each file of a table separately, in place or into -o DIR
    #[arg(long, conflicts_with_all = ["from", "to", "compress", "header_out", "null_out", "no_header_out", "delimiter_out", "float_format"])]
    each: bool,

    /// Keys are exact numbers
    #[arg(short, long, help_heading = "As in GNU sort", hide_short_help = true)]
    numeric_sort: bool,

    #[command(flatten)]
    gnu: GnuArgs,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hsort {
    const IS_LIKE_GNU_SORT: bool = true;
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Newest day first, then by id as a number",
            command: "hsort -H -k date:desc,id:int clicks.tsv",
        },
        Example {
            description: "Sort a compressed file in place, within 64 MB",
            command: "hsort -k 3 -S 64M log.tsv.gz -o log.tsv.gz",
        },
        Example {
            description: "Check that every key occurs once, in order",
            command: "hsort --check -u -k 1:bigint ids.tsv",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        if (self.check || self.each) && !(self.shared.explain || self.shared.explain_analyze) {
            OutputTarget::None
        } else {
            self.shared.get_output_target()
        }
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let sort = UnaryPlan::Sort {
            keys: self.gnu.parse_keys(&self.keys, self.numeric_sort, false)?,
            row_limit: RowLimit::from_flags(self.unique, None),
            check_untyped_keys: true,
        };
        let kind = if self.check {
            StatementKind::CheckOrder
        } else if self.each {
            StatementKind::SortEachFile
        } else {
            self.shared.validate_order_by_limit(self.limit)?;
            StatementKind::Write
        };
        let shared = self.gnu.apply_field_separator(&self.shared);
        hpipe_cli::execute_statement(
            shared.build_statement(shared.build_scan_plan()?.then(sort).with_limit(self.limit)).with_kind(kind),
            &shared,
            resources,
        )
    }
}
