//! Hive 4's `array_*` functions.

use std::cmp::Ordering;

use bumpalo::Bump;
use foldhash::HashSet;
use hpipe_core::error::Result;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value, Vector, VectorData};

use super::collections::{coerce_search_key, find_items, get_element_types, unify_arguments};
use super::definition::Parameter::{Any, Array, Integer, Optional, Text};
use super::definition::{Function, bind_nested_kernel, define_custom};
use crate::call::validate_result_len;
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_custom("array_min", "the smallest element", ("array_min(array(2, 1))", "1"), &[Array], |arguments| {
        bind_extreme(arguments, Ordering::Less)
    }),
    define_custom("array_max", "the largest element", ("array_max(array(2, 1))", "2"), &[Array], |arguments| {
        bind_extreme(arguments, Ordering::Greater)
    }),
    define_custom(
        "array_distinct",
        "the first occurrence of each element",
        ("array_distinct(array(2, 1, 2))", "[2,1]"),
        &[Array],
        |arguments| bind_set_operation(arguments, SetOperation::Union),
    ),
    define_custom(
        "array_compact",
        "the elements that are not NULL",
        ("array_compact(array(1, null))", "[1]"),
        &[Array],
        |arguments| bind_element_filter(arguments, |elements, item, _| !elements.is_null(item)),
    ),
    define_custom(
        "array_union",
        "the distinct elements of either array",
        ("array_union(array(1, 2), array(2, 3))", "[1,2,3]"),
        &[Array, Array],
        |arguments| bind_set_operation(arguments, SetOperation::Union),
    ),
    define_custom(
        "array_intersect",
        "the distinct elements that are in both arrays",
        ("array_intersect(array(1, 2), array(2, 3))", "[2]"),
        &[Array, Array],
        |arguments| bind_set_operation(arguments, SetOperation::Intersection),
    ),
    define_custom(
        "array_except",
        "the distinct elements that are only in the first array",
        ("array_except(array(1, 2), array(2, 3))", "[1]"),
        &[Array, Array],
        |arguments| bind_set_operation(arguments, SetOperation::Difference),
    ),
    define_custom(
        "array_remove",
        "the elements that differ from a value",
        ("array_remove(array(1, 2, 1), 1)", "[2]"),
        &[Array, Any],
        |arguments| {
            bind_element_filter(coerce_second_argument(arguments)?, |elements, item, value| {
                elements.get(item).compare(value) != Some(Ordering::Equal)
            })
        },
    ),
    define_custom(
        "array_append",
        "an array with one more element",
        ("array_append(array(1), 2)", "[1,2]"),
        &[Array, Any],
        |mut arguments| {
            let element = arguments.remove(1);
            let [element_type, _] = get_element_types(&arguments[0]);
            if element.kind.known_type().is_some_and(|ty| ty.find_supertype(element_type) != Some(element_type)) {
                return Err(usage!("the new element must be {}", element_type.format_with_article()));
            }
            arguments.push(element.cast_to(element_type)?);
            let ty = arguments[0].kind.ty();
            bind_nested_kernel(arguments, ty, move |call, arguments| {
                let (arrays, old_elements) = (&arguments[0], &arguments[0].as_nested().children[0]);
                let elements = Vector::concat(element_type, &[old_elements, &arguments[1]], call.chunk.arena);
                call.validate_sizes(call.select_elements(ty, &elements, |row, indices| {
                    indices.extend(arrays.get_items(row).chain([old_elements.len() + row]).map(|item| item as u32));
                    !arrays.is_null(row)
                }))
            })
        },
    ),
    define_custom(
        "array_slice",
        "a number of elements from a 0-based index; NULL if the array is too short",
        ("array_slice(array(1, 2, 3), 1, 2)", "[2,3]"),
        &[Array, Integer, Integer],
        |arguments| {
            let ty = arguments[0].kind.ty();
            bind_nested_kernel(arguments, ty, move |call, arguments| {
                let arrays = &arguments[0];
                Ok(call.select_elements(ty, &arrays.as_nested().children[0], |row, indices| {
                    let (Value::Int(start @ 0..), Value::Int(len @ 0..)) =
                        (arguments[1].get(row), arguments[2].get(row))
                    else {
                        return false;
                    };
                    let (items, start, len) = (arrays.get_items(row), start as usize, len as usize);
                    indices.extend(items.clone().skip(start).take(len).map(|item| item as u32));
                    !arrays.is_null(row) && start + len <= items.len()
                }))
            })
        },
    ),
    define_custom(
        "array_position",
        "the 1-based position of a value, or 0",
        ("array_position(array(5, 6), 6)", "2"),
        &[Array, Any],
        |arguments| {
            bind_nested_kernel(coerce_second_argument(arguments)?, Type::Int, |_, arguments| {
                let (arrays, values) = (&*arguments[0], &*arguments[1]);
                let to_position = |(row, item): (usize, Option<usize>)| {
                    item.map_or(0, |item| (item - arrays.get_items(row).start + 1) as i64)
                };
                let positions = find_items(arrays, values).enumerate().map(to_position).collect();
                Ok(Vector::new(positions, Vector::union_null_masks([arrays, values])))
            })
        },
    ),
    define_custom(
        "array_join",
        "the elements between separators; a third argument replaces each NULL, which is otherwise omitted",
        ("array_join(array(1, null, 3), '-', '?')", "1-?-3"),
        &[Array, Text, Optional, Text],
        |arguments| {
            bind_nested_kernel(arguments, Type::String, |call, arguments| {
                let (arrays, separators) = (&arguments[0], call.text_argument(1));
                let elements = &arrays.as_nested().children[0];
                call.build_text(|row, out| {
                    let get_replacement = || arguments.get(2)?.get_text(row);
                    let texts =
                        arrays.get_items(row).filter_map(|item| elements.get_text(item).or_else(get_replacement));
                    for (index, text) in texts.enumerate() {
                        out.extend(if index == 0 { &[] } else { separators[row] });
                        out.extend(&text);
                        validate_result_len(out.len())?;
                    }
                    Ok(!arrays.get_items(row).is_empty())
                })
            })
        },
    ),
];

fn coerce_second_argument(mut arguments: Vec<TypedExpr>) -> Result<Vec<TypedExpr>> {
    let value = coerce_search_key(arguments.remove(1), get_element_types(&arguments[0])[0])?;
    arguments.push(value);
    Ok(arguments)
}

/// Returns bytes for each of `values` that are equal for equal values, or `None` for NULL.
pub fn list_set_keys<'a>(values: &Vector<'a>, arena: &'a Bump) -> Vec<Option<&'a [u8]>> {
    let mut text = Buffer::default();
    let compute_key = |index| {
        text.clear();
        match (&values.data, values.get(index)) {
            (_, Value::Null) => return None,
            (VectorData::Text(texts), _) => return Some(texts[index]),
            (VectorData::Int(numbers), _) => text.extend(&numbers[index].to_ne_bytes()),
            (_, Value::Decimal(number)) => Value::Decimal(number.strip_trailing_zeros()).print(&mut text),
            (_, value) => value.print(&mut text),
        }
        Some(&*arena.alloc_slice_copy(&text))
    };
    (0..values.len()).map(compute_key).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum SetOperation {
    Union,
    Intersection,
    Difference,
}

/// Binds `operation` on one or two arrays. The result has the first occurrence of each element.
fn bind_set_operation(mut arguments: Vec<TypedExpr>, operation: SetOperation) -> Result<TypedExpr> {
    // A NULL literal has been coerced to an array of strings, which may not unify with the other array.
    if let Some(index) = arguments.iter().position(|array| array.as_constant().is_some_and(Value::is_null)) {
        arguments[index].kind = arguments[arguments.len() - 1 - index].kind;
    }
    let (arguments, ty) = unify_arguments(arguments)?;
    bind_nested_kernel(arguments, ty, move |call, arguments| {
        let (row_count, arena) = (call.chunk.len(), call.chunk.arena);
        let arrays = Vector::concat(ty, &Vec::from_iter(arguments.iter().map(|arrays| &**arrays)), arena);
        let elements = &arrays.as_nested().children[0];
        let keys = list_set_keys(elements, arena);
        let (mut seen_keys, mut other_keys) = (HashSet::default(), HashSet::default());
        call.validate_sizes(call.select_elements(ty, elements, |row, indices| {
            let items = arrays.get_items(row);
            let mut other_items = if arguments.len() > 1 { arrays.get_items(row_count + row) } else { 0..0 };
            // Clearing a set takes time in proportion to its capacity, which one long array must not determine.
            for set in [&mut seen_keys, &mut other_keys] {
                set.clear();
                set.shrink_to(4 * (items.len() + other_items.len()) + 64);
            }
            if operation != SetOperation::Union {
                other_keys.extend(other_items.by_ref().map(|item| keys[item]));
            }
            let is_selected = |&item: &usize| {
                other_keys.contains(&keys[item]) == (operation == SetOperation::Intersection)
                    && seen_keys.insert(keys[item])
            };
            indices.extend(items.chain(other_items).filter(is_selected).map(|item| item as u32));
            !arguments.iter().any(|arrays| arrays.is_null(row))
        }))
    })
}

/// Binds a function that keeps the elements for which `is_selected` holds. That receives the elements, the index of one,
/// and the row's value of the second argument. A NULL argument gives NULL.
fn bind_element_filter(
    arguments: Vec<TypedExpr>,
    is_selected: fn(&Vector, usize, &Value) -> bool,
) -> Result<TypedExpr> {
    let ty = arguments[0].kind.ty();
    bind_nested_kernel(arguments, ty, move |call, arguments| {
        let elements = &arguments[0].as_nested().children[0];
        Ok(call.select_elements(ty, elements, |row, indices| {
            let value = arguments.get(1).map_or_default(|values| values.get(row));
            let items = arguments[0].get_items(row).filter(|&item| is_selected(elements, item, &value));
            indices.extend(items.map(|item| item as u32));
            !arguments.iter().any(|values| values.is_null(row))
        }))
    })
}

fn bind_extreme(arguments: Vec<TypedExpr>, expected_order: Ordering) -> Result<TypedExpr> {
    let [element_type, _] = get_element_types(&arguments[0]);
    if element_type.is_nested() {
        return Err(usage!("the elements cannot be {}", element_type.format_with_article()));
    }
    bind_nested_kernel(arguments, element_type, move |_, arguments| {
        let (arrays, elements) = (&arguments[0], &arguments[0].as_nested().children[0]);
        let find_extreme = |row| {
            let items = arrays.get_items(row).filter(|&item| !elements.is_null(item));
            items.reduce(|best, item| if elements.compare_rows(item, best) == expected_order { item } else { best })
        };
        Ok(elements.gather_optional((0..arrays.len()).map(find_extreme)))
    })
}
