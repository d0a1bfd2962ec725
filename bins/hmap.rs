//! WHERE, SELECT and TRANSFORM: `hmap clicks --where 'cost > 0' --select id,url --using ./parse.py`

use clap::{ArgGroup, Parser};
use hpipe_cli::{Example, OutputTarget, ResourceArgs, ScriptArgs, SharedArgs, SplitSize, Tool};
use hpipe_core::error::Result;
use hpipe_core::key::parse_keys;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_execution::select::Query;
use hpipe_planner::{SplitStrategy, UnaryPlan};
use hpipe_storage::input::BucketSample;
use hpipe_storage::output::StagedOutput;

/// Filter rows, compute columns, and pipe rows through a script
///
/// Applies --where, then --select, then --using, then --limit. Expressions are HiveQL. A script
/// reads and writes tab-separated rows with \N for NULL, and runs under bash -o pipefail. By
/// default one process sees all the rows in order.
#[derive(Parser)]
#[command(group = ArgGroup::new("script_options").multiple(true).requires("using").args([
    "declared_columns", "split", "split_by", "split_size", "each", "allow_partial", "timeout", "retries", "keep_failed",
]))]
pub struct Hmap {
    /// Keep rows for which this is true; skips partitions and buckets
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    conditions: Vec<String>,

    /// The columns to write, as in SELECT
    #[arg(long, value_name = "EXPRS", allow_hyphen_values = true)]
    select: Vec<String>,

    /// Pipe the rows through this shell command
    #[arg(long, value_name = "CMD")]
    using: Option<String>,

    /// Name, type and check the script's columns; '*' keeps the input's
    #[arg(long = "as", value_name = "COLUMNS")]
    declared_columns: Option<String>,

    /// Run one process for each 16 MB, on all cores, keeping the order
    #[arg(long)]
    split: bool,

    /// Like --split, but keep adjacent rows with equal keys together
    #[arg(long, value_name = "KEYS")]
    split_by: Vec<String>,

    /// Run one process for each input file
    #[arg(long, conflicts_with_all = ["split", "split_by", "split_size"])]
    each: bool,

    /// Stop after N rows of output
    #[arg(long, value_name = "N")]
    limit: Option<u64>,

    /// Read bucket X out of Y of a bucketed table
    #[arg(long, value_name = "X/Y")]
    bucket: Option<BucketSample>,

    /// List every function, with an example
    #[arg(long)]
    functions: bool,

    #[command(flatten)]
    split_size: SplitSize,

    #[command(flatten)]
    script: ScriptArgs,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hmap {
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Two columns of the failed requests",
            command: "hmap -H --where 'status >= 500' --select user,url log.tsv",
        },
        Example {
            description: "One partition of a table",
            command: "hmap prices --where \"exchange = 'NYSE' and symbol = 'IBM'\"",
        },
        Example {
            description: "A Python mapper on all cores",
            command: "hmap --split --using ./parse.py --as user,ms:int log.tsv",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        if self.functions {
            hpipe_cli::write_stdout(hpipe_execution::functions::format_function_list().as_bytes())?;
            return Ok(StagedOutput::Empty);
        }
        let query = Query { sample: self.bucket, ..Query::parse(&self.conditions, &self.select)? };
        let script = self.script.build_spec_with_columns(
            self.using.as_deref(),
            "--as",
            self.declared_columns.as_deref(),
            &self.shared,
        )?;
        let split_by = parse_keys(&self.split_by)?;
        let is_split = self.split || !split_by.is_empty() || self.split_size.split_size.is_some();
        if self.script.retries > 0 && !is_split && !self.each {
            return Err(usage!("--retries needs --split, --split-by or --each"));
        }
        let split_strategy = match (is_split, self.each) {
            (true, _) => SplitStrategy::BySize { size: self.split_size.to_bytes(), keys: split_by },
            (_, true) => SplitStrategy::ByFile,
            _ => SplitStrategy::Single,
        };
        let mut plan = self.shared.build_scan_plan()?.then(UnaryPlan::Select(query));
        if script.is_some() {
            plan = plan.then(UnaryPlan::Transform { mapper: script, combiner: None, split_strategy });
        }
        hpipe_cli::execute_statement(self.shared.build_statement(plan.with_limit(self.limit)), &self.shared, resources)
    }
}
