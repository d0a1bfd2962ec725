//! The Spark engine. Spark schedules and retries tasks; each task runs this executable.
//!
//! A plan is split into stages wherever rows are exchanged between tasks, and each stage is planned once the output
//! sizes of the earlier stages are known. One invariant makes the result equal to the local engine's: for every
//! operator, concatenating the output of its tasks in index order gives the local engine's rows, in the same order.
//!
//! Every attempt writes to a separate directory, and a later stage reads only the attempts that Spark accepted. So a
//! retried or speculative task can neither duplicate nor lose rows.

mod application;
mod job;
mod nodes;
mod ranges;
mod shuffle_files;
mod stage_spec;
mod stages;
mod task;

pub use job::{Spark, SparkOptions};
pub use stage_spec::TaskLimits;
pub use task::run_task;
