//! HiveQL expressions: parsed to a tree, bound to columns and types, then evaluated a vector at a time.

mod arithmetic;
mod bind;
mod call;
mod cast;
mod chunk;
mod column_parser;
mod compare;
mod constant_set;
mod document_cache;
mod eval;
mod functions;
mod grammar;

mod intervals;
mod java_regex;
mod memo;
mod number_parser;
mod pattern;
mod predicate_grammar;
mod prune;
mod runtime_filter;
mod text_column;
mod tree;
mod typing;
mod window_grammar;

pub use arithmetic::ArithmeticOperator;
pub use bind::Binder;
pub use cast::cast;
pub use chunk::{Chunk, EvalError, EvalResult, Evaluator};
pub use column_parser::{ParseMode, bind_inferred_type};
pub use compare::Comparison;
pub use eval::BoundExpr;
pub use functions::{
    DatePattern, Description, FUNCTION_FAMILIES, Function, GENERATORS, Generator, HIVE_VARIANT_SUFFIX, Parameter,
    REJECT_EXPONENT_CALL, SCRIPT_CALL, build_maps, coerce_arguments, get_parameter, get_query_start_time,
    set_query_start_time,
};
pub use grammar::{ExpressionGrammar, STAR_REPLACE_CALL, parse_expression, parse_select_items};

pub use pattern::{Matcher, Pattern};
pub use predicate_grammar::ANY_SUBQUERY_CALL;
pub use prune::{ColumnStatistics, PartitionFilter, RowGroupFilter, find_candidate_buckets};
pub use runtime_filter::{IntSet, RuntimeFilters};
pub use text_column::{OutputRows, TextColumn, convert_to_text, rewrite_rows};
pub use tree::{Expr, ExprKind, SelectItem, SortDirection, TRUE_ON_ERROR_CALL, Window, WindowFrame, find_or_insert};
pub use typing::{TypeKind, TypedExpr, unify_branches};
pub use window_grammar::WindowGrammar;
