//! DISTRIBUTE BY, SORT BY and partitions: `hshuffle -n 8 -k user --sort-by user,time -o table`

use clap::{ArgGroup, Parser};
use hpipe_cli::{Example, OutputTarget, ResourceArgs, ScriptArgs, SharedArgs, ShuffleArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::runtime::resources::Resources;
use hpipe_planner::UnaryPlan;
use hpipe_storage::output::StagedOutput;

/// Write rows into reducer files and partition directories, as Hive does
///
/// Writes the directory -o with one file for each reducer, 000000_0 and so on, then _SUCCESS. The
/// directory is a table that later tools read with no further options, and that Hive and Spark can
/// read. With no -o, the reducers' rows go to standard output in reducer order. With no key, rows
/// are distributed round-robin.
#[derive(Parser)]
#[command(group = ArgGroup::new("script_options").multiple(true).requires("using").args(["declared_columns", "allow_partial", "timeout", "retries", "keep_failed"]))]
pub struct Hshuffle {
    #[command(flatten)]
    shuffle: ShuffleArgs,

    /// Pipe each file's rows through a separate process of this command
    #[arg(long, value_name = "CMD")]
    using: Option<String>,

    /// Name, type and check the script's columns; '*' keeps the input's
    #[arg(long = "as", value_name = "COLUMNS")]
    declared_columns: Option<String>,

    #[command(flatten)]
    script: ScriptArgs,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hshuffle {
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Eight buckets by user, each sorted",
            command: "hshuffle -H -n 8 -k user --sort-by user,time log.tsv -o t",
        },
        Example {
            description: "Replace one day, with a partition for each country",
            command: "hshuffle -H --partition-by day=2024-01-05,country log.tsv -o t --overwrite",
        },
        Example {
            description: "A reducer that sees each word's rows together",
            command: "hshuffle -n 4 --cluster-by 1 --using ./count.py words.tsv",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let script = self.script.build_spec_with_columns(
            self.using.as_deref(),
            "--as",
            self.declared_columns.as_deref(),
            &self.shared,
        )?;
        let shuffle = UnaryPlan::Shuffle(Box::new(self.shuffle.build_spec(script, &self.shared)?));
        hpipe_cli::execute_statement(
            self.shared.build_statement(self.shuffle.build_scan_plan(&self.shared)?.then(shuffle)),
            &self.shared,
            resources,
        )
    }
}
