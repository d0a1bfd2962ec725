//! The logical plan of a query after name resolution. Each column has a `ColumnId` that is unique within the statement,
//! so a predicate can move without renumbering. In this module's expressions, `ExprKind::ColumnIndex` holds a
//! `ColumnId`.

mod analyzer;
mod columns;
mod estimate;
mod expressions;
mod hive_types;
mod script_calls;
mod table_scan;
mod tree;

pub use analyzer::apply_hive_typing;
pub use columns::ColumnRegistry;

pub use expressions::{
    collect_column_ids, extract_equi_join_operands, is_row_deterministic, references_only, substitute_columns,
    try_inline_columns,
};
pub use script_calls::ScriptCallExtractor;
pub use table_scan::{SizeCache, TableScan};
pub use tree::{ColumnId, ComputedColumn, LogicalPlan, SharedSubquery, SizeEstimate, UnaryOperator};
