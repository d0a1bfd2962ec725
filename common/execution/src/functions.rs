//! The catalog of scalar, table-generating, aggregate and window functions, and validation of where each may be called.

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_expr::{Description, Expr, ExprKind, FUNCTION_FAMILIES, Function, GENERATORS, Generator};

use crate::aggregate::{AGGREGATES, is_aggregate};
use crate::window::WINDOW_FUNCTIONS;

pub fn list_function_families() -> Vec<(&'static str, Vec<Description>)> {
    let scalar_families = FUNCTION_FAMILIES.iter().map(|(title, function_lists)| {
        (*title, function_lists.iter().copied().flatten().map(|function| function.description).collect())
    });
    let other_families = [
        ("Table-generating functions", GENERATORS.iter().map(|(description, ..)| *description).collect()),
        ("Aggregates", AGGREGATES.iter().map(|function| function.description).collect()),
        ("Windows", WINDOW_FUNCTIONS.iter().map(|(description, ..)| *description).collect()),
    ];
    scalar_families.chain(other_families).collect()
}

/// Returns the output of `--functions`: one tab-separated line per function.
pub fn format_function_list() -> String {
    let format_line = |title: &str, description: Description| {
        format!(
            "{}\t{}\t{}\t{}\t{title}\n",
            description.names().collect::<Vec<_>>().join(", "),
            description.help,
            description.example.0,
            description.example.1
        )
    };
    list_function_families()
        .into_iter()
        .flat_map(|(title, descriptions)| {
            descriptions.into_iter().map(move |description| format_line(title, description))
        })
        .collect()
}

pub fn list_function_names() -> Vec<&'static str> {
    list_function_families().iter().flat_map(|(_, descriptions)| descriptions).flat_map(Description::names).collect()
}

/// Rejects calls in `expr` that are not to scalar functions. Operators and other built-in syntax are validated by the
/// binder.
pub fn validate_scalar_calls(expr: &Expr) -> Result<()> {
    const OPERATOR_NAMES: [&str; 8] = ["and", "or", "in", "case", "div", "mod", "negative", "positive"];
    if let Some(window) = expr.walk().find(|subexpr| matches!(subexpr.kind, ExprKind::Window(_))) {
        let error = usage!("a window function is allowed only in a select list");
        return Err(error
            .hint("give it an alias, and filter on that alias in an outer query or a later command, or use QUALIFY in hql")
            .with_statement_offset(window.offset));
    }
    for (name, offset) in expr.walk().filter_map(|subexpr| Some((subexpr.call_name()?, subexpr.offset))) {
        let base_name = name.trim_end_matches(" distinct");
        let error = if is_aggregate(name) {
            usage!("{base_name} is an aggregate function, which requires grouping (as in hagg) or OVER")
        } else if WINDOW_FUNCTIONS.iter().any(|(description, ..)| description.has_name(name)) {
            usage!("{name} needs OVER")
        } else if Generator::is_generator_name(name) {
            usage!("{name} is a table-generating function, allowed only as a top-level item of the select list")
        } else if base_name != name {
            usage!("DISTINCT requires an aggregate function; found {base_name}")
        } else if name.contains(' ') || !name.starts_with(char::is_alphabetic) || OPERATOR_NAMES.contains(&name) {
            continue;
        } else {
            match Function::from_name(name) {
                Ok(_) => continue,
                Err(error) => error.with_suggestions(name, list_function_names()).hint("hmap --functions lists them"),
            }
        };
        return Err(error.with_statement_offset(offset));
    }
    Ok(())
}
