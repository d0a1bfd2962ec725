//! Query plans. Every tool translates its options into a `Statement`, which holds a tree of operators.
//!
//! ```text
//! Statement ── rewrite ── open ── bind ──▶ BoundStatement ──▶ explain, or an engine
//!                 │        │       └ resolves columns and types; does no I/O
//!                 │        └ lists the inputs, reads their first rows, and inspects the target table
//!                 └ pushes filters and column lists into scans, and limits into sorts
//! ```
//!
//! An opened statement is still serializable, so a task on another machine can bind it again.

mod bind;
mod bind_aggregate;
mod bind_join;
mod bind_select;
mod block_types;
mod computed_keys;
mod explain;

pub mod logical;
mod lower;
mod metadata;
mod open;
mod optimizer;
mod ordering;
mod physical;
mod rewrite;
mod runtime_filters;
mod tree;

pub use explain::ExplainNode;
pub use metadata::FileSplit;
pub use optimizer::{Optimizer, factor_disjunction};
pub use physical::{BoundStatement, PhysicalOperator, PhysicalPlan, PhysicalScan};
pub use tree::{Grouping, Plan, Scan, SplitStrategy, Statement, StatementKind, UnaryPlan};
