//! A whole MapReduce job: `hjob text --map ./words.py --cluster-by 1 --reduce ./count.py -o counts`

use std::path::PathBuf;

use clap::{ArgGroup, Parser};
use hpipe_cli::{Example, OutputTarget, ResourceArgs, ScriptArgs, SharedArgs, ShuffleArgs, SplitSize, Tool};
use hpipe_core::error::Result;
use hpipe_core::key::parse_keys;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_execution::select::Query;
use hpipe_planner::{SplitStrategy, Statement, UnaryPlan};
use hpipe_storage::output::StagedOutput;

/// Run a complete map, shuffle and reduce job, locally or on Spark
///
/// Scans, filters, maps, combines, shuffles, sorts, reduces and commits in one command, so a
/// failure in any stage publishes nothing. Mappers run once for each split, and keys name the
/// mapper's columns.
#[derive(Parser)]
#[command(mut_args(|arg| if ["order_by", "sort_by", "append", "limit"].contains(&arg.get_id().as_str()) {
    arg.hide_short_help(true)
} else {
    arg
}))]
#[command(mut_arg("keys", |arg| arg.help("DISTRIBUTE BY: equal keys go to one reducer, sorted for --reduce")))]
#[command(mut_arg("limit", |arg| arg.help("With a sort, keep the first N rows overall, in one file; otherwise each reducer's")))]
#[command(group = ArgGroup::new("script").multiple(true).args(["map", "combine", "reduce"]))]
#[command(group = ArgGroup::new("script_options").multiple(true).requires("script").args(["allow_partial", "timeout", "retries", "keep_failed", "file"]))]
pub struct Hjob {
    /// Keep rows for which this is true; skips partitions and buckets
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    conditions: Vec<String>,

    /// The columns to project, as in SELECT
    #[arg(long, value_name = "EXPRS", allow_hyphen_values = true)]
    select: Vec<String>,

    /// Pipe each split through this shell command
    #[arg(long, value_name = "CMD")]
    map: Option<String>,

    /// Name, type and check the mapper's columns
    #[arg(long, value_name = "COLUMNS", requires = "map")]
    map_as: Option<String>,

    /// Pipe each split's sorted output through this shell command

    #[arg(long, value_name = "CMD")]
    combine: Option<String>,

    #[command(flatten)]
    shuffle: ShuffleArgs,

    /// Pipe each reducer's rows through this shell command

    #[arg(long, alias = "using", value_name = "CMD")]
    reduce: Option<String>,

    /// Name, type and check the reducer's columns
    #[arg(long = "as", alias = "reduce-as", value_name = "COLUMNS", requires = "reduce")]
    declared_columns: Option<String>,

    /// Put this file in the scripts' working directory, on every node
    #[arg(long, value_name = "PATH", value_parser = hpipe_cli::local_path_parser(), help_heading = "Scripts", hide_short_help = true)]
    file: Vec<PathBuf>,

    #[command(flatten)]
    engine: hpipe_cli::EngineArgs,

    #[command(flatten)]
    split_size: SplitSize,

    #[command(flatten)]
    script: ScriptArgs,

    #[command(flatten)]
    shared: SharedArgs,
}

impl Tool for Hjob {
    const EXAMPLES: &[Example] = &[
        Example {
            description: "Count words",
            command: "hjob in.txt --map ./words --cluster-by 1 --reduce ./sum -o counts",
        },
        Example {
            description: "See the two stages of a top 10",
            command: "hjob -H clicks.tsv -n 8 --sort-by cost:double:desc --limit 10 -o top --explain",
        },
        Example {
            description: "Count words on a Spark cluster",
            command: "hjob /nfs/text --map ./words --file words --cluster-by 1 --reduce ./sum --file sum \\\n    -o /nfs/counts --engine spark --master spark://head:7077",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.shared.resources
    }

    fn get_attempt_directory(&self) -> Option<&std::path::Path> {
        self.engine.task.as_deref()
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.shared.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let statement = self.build_statement()?;
        match self.engine.create_spark_engine(&self.shared.resources, None)? {
            _ if self.shared.explain => {
                let bound_statement = statement.open(Some(self.split_size.to_bytes()))?.bind()?;
                let text = bound_statement.explain().to_string()
                    + &hpipe_cli::format_pipeline(&bound_statement.plan, &self.shared, &self.shuffle);
                hpipe_cli::write_stdout(text.as_bytes())?;
                Ok(StagedOutput::Empty)
            }
            Some(_) if self.shared.explain_analyze => Err(usage!("--explain-analyze needs the local engine")),
            Some(spark) => spark.run(statement, self.split_size.to_bytes(), resources),
            None => hpipe_cli::execute_statement(statement, &self.shared, resources),
        }
    }
}

impl Hjob {
    fn build_statement(&self) -> Result<Statement> {
        let reducer = self.script.build_spec_with_columns(
            self.reduce.as_deref(),
            "--as",
            self.declared_columns.as_deref(),
            &self.shared,
        )?;
        let mapper = self.script.build_spec_with_columns(
            self.map.as_deref(),
            "--map-as",
            self.map_as.as_deref(),
            &self.shared,
        )?;
        let combiner = self.combine.as_deref().map(|command| self.script.build_spec(command));
        let mut shuffle = self.shuffle.build_spec(reducer, &self.shared)?;
        // As in MapReduce, a reducer gets all rows of a key together, and the default key is column 1.
        let needs_grouping_sort = shuffle.script.is_some() && shuffle.sort_keys.is_empty();
        if needs_grouping_sort {
            if shuffle.hash_keys.is_empty() {
                shuffle.hash_keys = parse_keys(&["1".into()])?;
            }
            shuffle.sort_keys.clone_from(&shuffle.hash_keys);
        }
        let query = Query::parse(&self.conditions, &self.select)?;
        let mut plan = self.shuffle.build_scan_plan(&self.shared)?.then(UnaryPlan::Select(query));
        if mapper.is_some() || combiner.is_some() {
            plan = plan.then(UnaryPlan::Transform {
                mapper,
                combiner,
                split_strategy: SplitStrategy::ByByteRange { size: self.split_size.to_bytes() },
            });
        }
        let plan = if needs_grouping_sort {
            plan.then(UnaryPlan::Shuffle(Box::new(shuffle)))
        } else {
            plan.add_shuffle_with_global_limit(shuffle)
        };
        let mut statement = self.shared.build_statement(plan);
        statement.script_files.clone_from(&self.file);
        Ok(statement)
    }
}
