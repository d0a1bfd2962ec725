//! The identity of a script's task, and the Hive and Hadoop environment variables that describe it.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

use hpipe_storage::store;

/// The job ID is a constant rather than a timestamp, so that output is reproducible.
const JOB_ID: &str = "hpipe_0001";

#[derive(Clone, Default)]
pub struct Task {
    /// The task's name in error messages, such as `split 3` or `reducer 0 of day=1`. Empty for the single process of an
    /// `hmap` without splits.
    pub label: String,
    pub is_map: bool,
    /// The split index of a map task, or the reducer index of a reduce task.
    pub index: u64,
    /// The number of map tasks. `None` for a streaming input, where it is unknown until the end.
    pub map_count: Option<u64>,
    pub reducer_count: u32,
    /// The number of attempts that the engine, such as Spark, made before it started this process.
    pub previous_attempts: u32,
    /// The source file of a map task, if all of its rows come from one file.
    pub file: Option<PathBuf>,
    pub byte_range: Option<Range<u64>>,
}

impl Task {
    /// Returns the map task of this job for the split at `index`.
    #[must_use]
    pub fn for_split(&self, index: u64) -> Self {
        Self { label: format!("split {index}"), is_map: true, index, ..self.clone() }
    }

    /// Returns the environment variables for attempt `attempt_index`. A value of `None` means that the variable must be
    /// unset, so that it is not inherited from an enclosing job.
    pub fn build_environment(&self, attempt_index: u32) -> Vec<(String, Option<OsString>)> {
        let task_id = format!("{JOB_ID}_{}_{:06}", if self.is_map { 'm' } else { 'r' }, self.index);
        let to_env_value = |value: &dyn std::fmt::Display| Some(OsString::from(value.to_string()));
        let mut variables = vec![
            ("mapreduce_task_partition".into(), to_env_value(&self.index)),
            ("mapreduce_task_ismap".into(), to_env_value(&self.is_map)),
            ("mapreduce_job_maps".into(), self.map_count.and_then(|map_count| to_env_value(&map_count))),
            ("mapreduce_job_reduces".into(), to_env_value(&self.reducer_count)),
            ("mapreduce_job_id".into(), to_env_value(&format_args!("job_{JOB_ID}"))),
            ("mapreduce_task_id".into(), to_env_value(&format_args!("task_{task_id}"))),
            (
                "mapreduce_task_attempt_id".into(),
                to_env_value(&format_args!("attempt_{task_id}_{}", self.previous_attempts + attempt_index)),
            ),
            ("HIVE_SCRIPT_OPERATOR_ID".into(), to_env_value(&if self.is_map { "SCR_1" } else { "SCR_2" })),
        ];
        let file_uri = self.file.as_deref().map(store::format_uri);
        for prefix in ["map_input", "mapreduce_map_input"] {
            variables.push((format!("{prefix}_file"), file_uri.clone()));
            variables.push((
                format!("{prefix}_start"),
                self.byte_range.as_ref().and_then(|range| to_env_value(&range.start)),
            ));
            variables.push((
                format!("{prefix}_length"),
                self.byte_range.as_ref().and_then(|range| to_env_value(&(range.end - range.start))),
            ));
        }
        variables
    }
}
