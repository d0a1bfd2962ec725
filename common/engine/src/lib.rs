//! Execution engines, which run a statement in this process or as tasks on Spark.

mod local;
mod operators;
mod script_files;
mod sorts;
mod spark;
mod splits;

pub use local::{analyze_locally, run_locally};
pub use operators::execute_plan;
pub use spark::{Spark, SparkOptions, TaskLimits, run_task};
