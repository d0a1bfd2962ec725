//! The options that hshuffle and hjob share.

use clap::Args;
use hpipe_core::error::Result;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::key::parse_keys;
use hpipe_core::usage;
use hpipe_execution::script::ScriptSpec;
use hpipe_execution::shuffle::{
    MAX_REDUCERS, PartitionSpec, STRICT_MAX_PARTITIONS, ShuffleSpec, parse_partition_specs,
};
use hpipe_planner::Plan;
use hpipe_storage::input::PipeTrust;
use hpipe_storage::table::Mode;

use crate::SharedArgs;

#[derive(Args, Clone)]
pub struct ShuffleArgs {
    /// The number of reducers [default: the table's, or one per 256 MB]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REDUCERS)))]
    pub reducers: Option<u32>,

    /// DISTRIBUTE BY: equal keys go to one reducer, unsorted
    #[arg(short, long = "key", alias = "distribute-by", value_name = "KEYS")]
    pub keys: Vec<String>,

    /// SORT BY: sort each reducer's rows
    #[arg(long, value_name = "KEYS")]
    pub sort_by: Vec<String>,

    /// CLUSTER BY: distribute and sort by the same keys
    #[arg(long, value_name = "KEYS", conflicts_with_all = ["keys", "sort_by"])]
    pub cluster_by: Vec<String>,

    /// ORDER BY: the files, concatenated, are globally sorted
    #[arg(long, value_name = "KEYS", conflicts_with_all = ["keys", "sort_by", "cluster_by", "hash"])]
    pub order_by: Vec<String>,

    /// Keep each reducer's first N rows
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,

    /// Partition by these columns; day=mon is a static partition
    #[arg(long, value_name = "COLUMNS", requires = "output")]
    pub partition_by: Vec<String>,

    /// Replace partitions that get rows; =all, all under the static prefix
    #[arg(long, value_name = "all", num_args = 0..=1, require_equals = true, value_parser = ["all"], hide_possible_values = true, requires = "output")]
    pub overwrite: Option<Option<String>>,

    /// INSERT INTO: add files and keep the existing ones
    #[arg(long, conflicts_with = "overwrite", requires = "output")]
    pub append: bool,

    /// Allow columns that the table lacks; they are NULL in its existing rows
    #[arg(long, requires = "output", hide_short_help = true)]
    pub add_columns: bool,

    /// The hash function that assigns rows to reducers [default: hive]
    #[arg(long, value_name = "SCHEME", hide_short_help = true)]
    pub hash: Option<HashScheme>,

    /// Fail beyond this many dynamic partitions [default: 10000]
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub max_partitions: Option<usize>,

    /// Fail beyond this many files [default: 100000]
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub max_files: Option<usize>,
}

impl ShuffleArgs {
    pub fn build_spec(&self, script: Option<ScriptSpec>, shared: &SharedArgs) -> Result<ShuffleSpec> {
        let partition_by = parse_partition_specs(&self.partition_by)?;
        if shared.output.header_out && shared.to_write_options().path.is_some() {
            return Err(usage!("--header-out cannot apply, as a table's files have no header"));
        }
        if !self.order_by.is_empty() {
            shared.validate_order_by_limit(self.limit)?;
        }
        if shared.read.strict && !partition_by.is_empty() && !partition_by.iter().any(PartitionSpec::is_static) {
            return Err(usage!(
                "--strict needs at least one static partition column, as in --partition-by pt=20121023,online"
            ));
        }
        let max_partitions = self.max_partitions.unwrap_or(ShuffleSpec::default().max_partitions);
        Ok(ShuffleSpec {
            reducer_count: self.reducers,
            hash_keys: parse_keys(&[&self.keys[..], &self.cluster_by].concat())?,
            scheme: self.hash,
            sort_keys: parse_keys(&[&self.sort_by[..], &self.cluster_by, &self.order_by].concat())?,
            is_range_partitioned: !self.order_by.is_empty(),
            check_untyped_keys: true,
            limit: self.limit,
            partition_by,
            max_partitions: if shared.read.strict { max_partitions.min(STRICT_MAX_PARTITIONS) } else { max_partitions },
            max_files: self.max_files.unwrap_or(ShuffleSpec::default().max_files),
            script,
            adds_columns: self.add_columns,
            mode: match self.overwrite {
                Some(Some(_)) => Mode::OverwriteAll,
                Some(None) => Mode::Overwrite,
                None if self.append => Mode::Append,
                None => Mode::Create,
            },
            ..ShuffleSpec::default()
        })
    }

    /// Builds the input scan. With `--overwrite`, a pipe's writer must be verified to have succeeded, so that existing
    /// data is never replaced by the truncated output of a failed command.
    pub fn build_scan_plan(&self, shared: &SharedArgs) -> Result<Plan> {
        let trust = if self.overwrite.is_some() { PipeTrust::RequireVerified } else { PipeTrust::Checked };
        shared.build_scan(shared.list_locations(), &shared.read, trust).map(Plan::from)
    }
}
