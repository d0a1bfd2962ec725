//! Hive's TRANSFORM: pipes rows through user commands.

mod attempt;
mod function;
mod input;
mod map;
mod ordered_tasks;
mod replay;
mod report;
mod run;
mod spec;
mod splits;
mod task;

pub use map::{Split, Splits, Transform};
pub use ordered_tasks::{TaskFn, get_task_concurrency, run_tasks_ordered};
pub use spec::{DeclaredSchema, Script, ScriptSpec, quote_shell_word};
pub use splits::Splitter;
pub use task::Task;
