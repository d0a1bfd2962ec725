//! GROUP BY: `hagg -k date -a 'sum(cost) as total, count(*)' clicks.tsv`

use clap::Parser;
use hpipe_cli::{Example, OutputTarget, ResourceArgs, SharedArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::runtime::resources::Resources;
use hpipe_execution::select::Query;
use hpipe_planner::{Grouping, UnaryPlan};
use hpipe_storage::output::StagedOutput;

/// Group rows, and compute aggregates for each group
///
/// Prints the keys and then the aggregates of each group, in key order, with Hive's rules for
/// NULL. Untyped columns are summed as exact numbers. Nothing overflows or is rounded silently.
#[derive(Parser)]
pub struct Hagg {
    /// Group by these keys [default: all rows are one group]
    #[arg(short, long = "key", value_name = "KEYS")]
    keys: Vec<String>,

    /// Aggregates such as count(*), sum(x) or median(x), and expressions over them
    #[arg(short, long = "aggregate", value_name = "EXPRS", required_unless_present_any = ["keys", "man", "completions"])]
    aggregates: Vec<String>,

    /// Only aggregate rows for which this is true
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    conditions: Vec<String>,

    /// Only print groups for which this is true
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    having: Vec<String>,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hagg {
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Cost and clicks for each day",
            command: "hagg -H -k date -a 'sum(cost) as total, count(*)' clicks.tsv",
        },
        Example {
            description: "Without names, columns are c1, c2 and so on",
            command: "hagg -k 2,7:int -a 'count(distinct c1), avg(c5 / 1000)' log.tsv",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let filter = Query::parse(&self.conditions, &[])?;
        let grouping = Grouping::parse(&self.keys, &self.aggregates, &self.having)?;
        let plan = self.shared.build_scan_plan()?.then(UnaryPlan::Select(filter)).then(UnaryPlan::Aggregate(grouping));
        hpipe_cli::execute_statement(self.shared.build_statement(plan), &self.shared, resources)
    }
}
