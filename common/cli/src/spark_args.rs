//! The options that select and configure an execution engine.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_engine::{Spark, SparkOptions, TaskLimits};

use crate::{ResourceArgs, location_parser};

#[derive(Args)]
pub struct EngineArgs {
    /// Where the job runs: local or spark
    #[arg(long, default_value = "local", hide_possible_values = true, hide_default_value = true)]
    engine: Engine,
    /// Spark's master, such as spark://host:7077 or yarn
    #[arg(long, value_name = "URL", help_heading = "Spark", hide_short_help = true)]
    master: Option<String>,
    /// A Spark setting, as for spark-submit
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Spark", hide_short_help = true)]
    conf: Vec<String>,
    /// One more argument for spark-submit, such as --executor-cores=4
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = "Spark", hide_short_help = true)]
    spark_arg: Vec<String>,
    /// A directory that all nodes share, or an s3:// or hdfs:// URL, for shuffle files [default: next to the table]
    #[arg(long, value_name = "DIR", value_parser = location_parser(), help_heading = "Spark", hide_short_help = true)]
    scratch: Option<PathBuf>,
    /// Run this task attempt; used by Spark's executors
    #[arg(long, hide = true, exclusive = true)]
    pub task: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Engine {
    Local,
    Spark,
}

impl EngineArgs {
    /// Creates the Spark engine, or returns `None` for `--engine local`.
    pub fn create_spark_engine(
        &self,
        resources: &ResourceArgs,
        default_scratch_directory: Option<&Path>,
    ) -> Result<Option<Spark>> {
        let settings = self.conf.iter().flat_map(|setting| ["--conf", setting]);
        let master = self.master.iter().flat_map(|master| ["--master", master]);
        let arguments: Vec<String> = master.chain(settings).map(String::from).chain(self.spark_arg.clone()).collect();
        let ResourceArgs { threads, memory, spill_directory, .. } = resources.clone();
        let limits = TaskLimits { thread_count: threads, memory_budget_bytes: memory, spill_directory };
        let scratch_directory = self.scratch.clone();
        let default_scratch_directory = default_scratch_directory.map(Into::into);
        match self.engine {
            Engine::Spark if resources.rejects.is_some() => Err(usage!("--rejects needs the local engine")),
            Engine::Spark => {
                Ok(Some(Spark::new(SparkOptions { arguments, scratch_directory, default_scratch_directory, limits })))
            }
            Engine::Local if arguments.is_empty() && scratch_directory.is_none() => Ok(None),
            Engine::Local => Err(usage!("--master, --conf, --spark-arg and --scratch need --engine spark")),
        }
    }
}
