//! Conditional functions.

use std::cmp::Ordering;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value, Vector};

use super::definition::Parameter::{Any, Condition, Integer, Optional, Text, Variadic};
use super::definition::{Function, bind_kernel, define_custom, define_simple};
use crate::cast;
use crate::eval::BoundExpr;
use crate::typing::{TypeKind, TypedExpr, coerce_for_comparison, unify_branches};

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "if",
        "the second argument if the condition is true, else the third",
        ("if(1 < 2, 'yes', 'no')", "yes"),
        &[Condition, Any, Any],
        bind_case,
    ),
    define_custom(
        "try_cast",
        "a cast that returns NULL instead of failing",
        ("try_cast('N/A' as int)", "\\N"),
        &[Any, Any],
        bind_try_cast,
    ),
    define_custom(
        "typeof",
        "the name of a value's type",
        ("typeof(array('a'))", "array<string>"),
        &[Any],
        |arguments| {
            let name =
                if arguments[0].kind == TypeKind::Null { "void".into() } else { arguments[0].kind.ty().to_string() };
            Ok(TypedExpr::constant(Value::Text(name.into_bytes().into())))
        },
    ),
    define_custom(
        "coalesce",
        "the first argument that is not NULL",
        ("coalesce(null, null, 3)", "3"),
        &[Any, Variadic],
        bind_coalesce,
    ),
    define_custom("nvl", "a value, or a default if it is NULL", ("nvl(null, 0)", "0"), &[Any, Any], bind_coalesce),
    // The parser rewrites a two-argument `nullif` to CASE, so this entry serves only for help and argument errors.
    define_custom(
        "nullif",
        "NULL if the two arguments are equal, else the first",
        ("nullif('NA', 'NA')", "\\N"),
        &[Any, Any],
        |_| Err(usage!("expected 2 arguments")),
    ),
    define_custom("isnull", "equivalent to IS NULL", ("isnull(1)", "false"), &[Any], |mut arguments| {
        TypedExpr::new(BoundExpr::IsNull(Box::new(arguments.remove(0).expr)), Type::Boolean)
    }),
    define_simple("isnotnull", "equivalent to IS NOT NULL", ("isnotnull(1)", "true"), &[Any], Type::Boolean, |call| {
        Ok(Vector::new((0..call.chunk.len()).map(|row| !call.arguments[0].is_null(row)).collect(), Vec::new()))
    }),
    define_simple(
        "not",
        "the logical negation of a condition",
        ("not(1 = 2)", "true"),
        &[Condition],
        Type::Boolean,
        |call| call.map(|condition: bool| !condition),
    ),
    define_custom(
        "greatest",
        "the largest argument",
        ("greatest(3, 10, 7)", "10"),
        &[Any, Any, Variadic],
        |arguments| bind_extremum(arguments, Ordering::Greater),
    ),
    define_custom("least", "the smallest argument", ("least('b', 'a')", "a"), &[Any, Any, Variadic], |arguments| {
        bind_extremum(arguments, Ordering::Less)
    }),
    define_simple(
        "elt",
        "the Nth of the remaining arguments, counted from 1",
        ("elt(2, 'a', 'b')", "b"),
        &[Integer, Text, Variadic],
        Type::String,
        |call| {
            call.compute_vector(Type::String, |row| match call.arguments[0].get(row) {
                Value::Int(position @ 1..) => {
                    Ok(call.arguments.get(position as usize).map_or(Value::Null, |texts| texts.get(row)))
                }
                _ => Ok(Value::Null),
            })
        },
    ),
    define_custom(
        "field",
        "the 1-based index of the first argument among the remaining ones, or 0",
        ("field('b', 'a', 'b')", "2"),
        &[Any, Any, Variadic],
        |arguments| {
            TypedExpr::new(
                BoundExpr::Call(
                    Box::new(|call| {
                        call.compute_vector(Type::Int, |row| {
                            let is_equal = |other: &std::rc::Rc<Vector>| {
                                call.arguments[0].get(row).compare(&other.get(row)) == Some(Ordering::Equal)
                            };
                            Ok(Value::Int(
                                call.arguments[1..].iter().position(is_equal).map_or(0, |index| index as i64 + 1),
                            ))
                        })
                    }),
                    coerce_for_comparison(arguments)?,
                ),
                Type::Int,
            )
        },
    ),
    define_simple(
        "assert_true",
        "NULL if the condition is true, else fails with an optional message",
        ("assert_true(1 < 2)", "\\N"),
        &[Condition, Optional, Text],
        Type::String,
        |call| {
            call.chunk.compute_vector(Type::String, |row| match call.arguments[0].get(row) {
                Value::Boolean(true) => Ok(Value::Null),
                _ if call.arguments.len() > 1 => {
                    Err(hpipe_core::failure!("{}", String::from_utf8_lossy(call.text_argument(1)[row])).into_fatal())
                }
                _ => Err(hpipe_core::failure!("the condition of assert_true is not true").into_fatal()),
            })
        },
    ),
];

/// Binds CASE or `if`. `operands` alternates WHEN conditions and THEN results, followed by the ELSE result.
pub fn bind_case(operands: Vec<TypedExpr>) -> Result<TypedExpr> {
    let (mut conditions, mut results) = (Vec::new(), Vec::new());
    let operand_count = operands.len();
    for (index, operand) in operands.into_iter().enumerate() {
        if index % 2 == 0 && index + 1 < operand_count {
            conditions.push(operand.into_condition()?);
        } else {
            results.push(operand);
        }
    }
    let (mut results, kind) = unify_branches(results)?;
    while let Some(BoundExpr::Constant(condition)) = conditions.first() {
        if matches!(condition, Value::Boolean(true)) {
            conditions.clear();
        } else {
            conditions.remove(0);
            results.remove(0);
        }
    }
    results.truncate(conditions.len() + 1);
    if conditions.is_empty()
        && kind.known_type().is_some()
        && let Some(node) = results.pop()
    {
        return Ok(TypedExpr { expr: node, kind });
    }
    Ok(TypedExpr { expr: BoundExpr::Case { conditions, results, ty: kind.ty() }.fold_constants(), kind })
}

/// Binds `try_cast`. The parser passes the target type as a typed NULL in the second argument.
fn bind_try_cast(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let ty = arguments[1].kind.ty();
    let operand = arguments.remove(0).expr;
    let kernel: crate::call::Kernel = Box::new(move |call| {
        call.compute_vector(ty, |row| Ok(cast(call.arguments[0].get(row), ty, false).unwrap_or_default()))
    });
    TypedExpr::new(BoundExpr::Call(kernel, vec![operand]), ty)
}

fn bind_coalesce(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let (arguments, kind) = unify_branches(arguments)?;
    Ok(TypedExpr { expr: BoundExpr::Coalesce(arguments, kind.ty()).fold_constants(), kind })
}

/// Binds `greatest` or `least`. Untyped columns are read as numbers, unless the typed arguments are strings or temporal
/// values.
fn bind_extremum(arguments: Vec<TypedExpr>, ordering: Ordering) -> Result<TypedExpr> {
    let coercion_type = arguments
        .iter()
        .filter_map(|argument| argument.kind.known_type())
        .max_by_key(|ty| !ty.is_text())
        .unwrap_or(Type::UNBOUNDED_DECIMAL);
    let (nodes, kind) = unify_branches(
        arguments.into_iter().map(|argument| argument.coerce_text_to(coercion_type)).collect::<Result<_>>()?,
    )?;
    let arguments = nodes.into_iter().map(|node| TypedExpr { expr: node, kind: TypeKind::Null }).collect();
    let ty = kind.ty();
    ty.validate_orderable()?;
    bind_kernel(arguments, ty, move |call| {
        call.compute_vector(ty, |row| {
            let mut values = call.arguments.iter().map(|values| values.get(row));
            let mut extremum = values.next().unwrap_or_default();
            for value in values {
                match value.compare(&extremum) {
                    None => return Ok(Value::Null),
                    Some(order) if order == ordering => extremum = value,
                    Some(_) => {}
                }
            }
            Ok(extremum)
        })
    })
}
