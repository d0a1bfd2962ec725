//! Functions that construct and access arrays, maps and structs.

use std::cmp::Ordering;
use std::hash::Hash;
use std::ops::Range;
use std::rc::Rc;

use bumpalo::Bump;
use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_core::value::{ItemRange, NestedVector, Type, Value, Vector, VectorData};

use super::array_sets::list_set_keys;
use super::array_sort::bind_sort;
use super::definition::Parameter::{Any, Array, Integer, Map, Optional, Text, Variadic};
use super::definition::{Function, bind_kernel, bind_nested_kernel, coerce_arguments, define_custom};
use crate::call::Call;
use crate::eval::BoundExpr;
use crate::typing::{TypedExpr, unify_branches};

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "array",
        "an array of its arguments",
        ("array(1, 2)", "[1,2]"),
        &[Optional, Any, Variadic],
        |arguments| {
            let (arguments, element) = unify_arguments(arguments)?;
            let ty = Type::new_array(element);
            bind_nested_kernel(arguments, ty, move |call, arguments| {
                let (row_count, len) = (call.chunk.len(), arguments.len());
                let ranges = (0..row_count).map(|row| ItemRange::new(row * len..(row + 1) * len)).collect();
                call.validate_sizes(Vector::new_nested(
                    ty,
                    ranges,
                    vec![interleave_rows(call, element, arguments)],
                    Vec::new(),
                ))
            })
        },
    ),
    define_custom(
        "map",
        "a map from alternating keys and values",
        ("map('a', 1, 'b', 2)", "{\"a\":1,\"b\":2}"),
        &[Optional, Any, Variadic],
        bind_map,
    ),
    define_custom(
        "struct",
        "a struct with the fields col1, col2 and so on",
        ("struct(1, 'x')", "{\"col1\":1,\"col2\":\"x\"}"),
        &[Any, Variadic],
        |arguments| bind_struct((1..).map(|position| format!("col{position}")).zip(arguments).collect()),
    ),
    define_custom(
        "named_struct",
        "a struct from alternating field names and values; s.name reads a field",
        ("named_struct('a', 1).a", "1"),
        &[Any, Any, Variadic],
        |arguments| {
            let to_field = |(name, value): (TypedExpr, TypedExpr)| match name.as_constant() {
                Some(Value::Text(name)) => Ok((String::from_utf8_lossy(name).to_lowercase(), value)),
                _ => Err(usage!("a field name must be a string literal")),
            };
            bind_struct(split_into_pairs(arguments)?.into_iter().map(to_field).collect::<Result<_>>()?)
        },
    ),
    define_custom(
        "index",
        "a[i] with a 0-based index, or m[key]; NULL if there is no such element",
        ("array('x', 'y')[1]", "y"),
        &[Any, Any],
        bind_index,
    ),
    define_custom("size", "the number of elements, or -1 for NULL", ("size(array(1, 2))", "2"), &[Any], |arguments| {
        let ty = arguments[0].kind.ty();
        let arguments =
            coerce_arguments("the function", if matches!(ty, Type::Map(_)) { &[Map] } else { &[Array] }, arguments)?;
        bind_nested_kernel(arguments, Type::Int, |_, arguments| {
            let collections = &arguments[0];
            let get_size = |row| if collections.is_null(row) { -1 } else { collections.get_items(row).len() as i64 };
            Ok(Vector::new((0..collections.len()).map(get_size).collect(), Vec::new()))
        })
    }),
    define_custom(
        "array_contains",
        "whether an array contains a value",
        ("array_contains(array(1, 2), 2)", "true"),
        &[Array, Any],
        |mut arguments| {
            let element = get_element_types(&arguments[0])[0];
            let search_key = coerce_search_key(arguments.remove(1), element)?;
            arguments.push(search_key);
            bind_nested_kernel(arguments, Type::Boolean, |_, arguments| {
                let items = find_items(&arguments[0], &arguments[1]);
                Ok(Vector::new(items.map(|item| item.is_some()).collect(), Vec::new()))
            })
        },
    ),
    define_custom("map_keys", "a map's keys", ("map_keys(map('a', 1))", "[\"a\"]"), &[Map], |arguments| {
        bind_map_projection(arguments, 0)
    }),
    define_custom("map_values", "a map's values", ("map_values(map('a', 1))", "[1]"), &[Map], |arguments| {
        bind_map_projection(arguments, 1)
    }),
    define_custom(
        "sort_array",
        "sorts an array in ascending order, with NULLs first",
        ("sort_array(array(10, 9))", "[9,10]"),
        &[Array],
        |arguments| bind_sort(arguments, Vec::new(), false),
    ),
    define_custom(
        "sort_array_by",
        "sorts an array of structs by the named fields; the last argument may be 'ASC' or 'DESC'",
        ("sort_array_by(array(struct(1), struct(2)), 'col1', 'DESC')", "[{\"col1\":2},{\"col1\":1}]"),
        &[Array, Text, Variadic],
        |mut arguments| {
            let get_constant_name = |name: TypedExpr| {
                name.as_constant()
                    .and_then(|name| name.as_borrowed().into_text())
                    .map(|name| String::from_utf8_lossy(&name).into_owned())
            };
            let mut field_names: Vec<String> = arguments
                .drain(1..)
                .map(get_constant_name)
                .collect::<Option<_>>()
                .ok_or_else(|| usage!("field names must be constants"))?;
            let direction =
                field_names.pop_if(|name| ["asc", "desc"].iter().any(|keyword| name.eq_ignore_ascii_case(keyword)));
            let fields = field_names
                .iter()
                .map(|name| resolve_field(get_element_types(&arguments[0])[0], name).map(|(index, ..)| index))
                .collect::<Result<_>>()?;
            bind_sort(arguments, fields, direction.is_some_and(|keyword| keyword.eq_ignore_ascii_case("desc")))
        },
    ),
];

/// Returns the key and value types of a map, or the element type of an array twice.
pub fn get_element_types(collection: &TypedExpr) -> [Type; 2] {
    match collection.kind.ty() {
        Type::Array(&element) => [element; 2],
        Type::Map(&types) => types,
        other => [other; 2],
    }
}

/// Casts `arguments` to their common type, and returns them with that type.
pub fn unify_arguments(arguments: Vec<TypedExpr>) -> Result<(Vec<TypedExpr>, Type)> {
    let (exprs, kind) = unify_branches(arguments)?;
    Ok((exprs.into_iter().map(|expr| TypedExpr { expr, kind }).collect(), kind.ty()))
}

fn split_into_pairs(arguments: Vec<TypedExpr>) -> Result<Vec<(TypedExpr, TypedExpr)>> {
    if !arguments.len().is_multiple_of(2) {
        return Err(usage!("expected an even number of arguments, found {}", arguments.len()));
    }
    let mut arguments = arguments.into_iter();
    Ok(std::iter::from_fn(|| arguments.next().zip(arguments.next())).collect())
}

/// Appends to `items` the index of each of `keys` that is the last with its value, at the position of the first.
pub fn deduplicate_keys<K: Eq + Hash>(keys: &[K], indices: Range<usize>, items: &mut Vec<u32>) {
    /// Up to this many keys, a linear search is faster than a hash table.
    const MAX_LINEAR_SEARCH_LEN: usize = 16;
    let (start, is_short) = (items.len(), indices.len() <= MAX_LINEAR_SEARCH_LEN);
    let mut positions = foldhash::HashMap::default();
    for index in indices {
        let position = match is_short {
            true => (start..items.len()).find(|&position| keys[items[position] as usize] == keys[index]),
            false => {
                Some(*positions.entry(&keys[index]).or_insert(items.len())).filter(|&position| position < items.len())
            }
        };
        match position {
            Some(position) => items[position] = index as u32,
            None => items.push(index as u32),
        }
    }
}

/// Returns the first row of each of `vectors` of type `ty`, then the second row of each, and so on.
pub fn interleave_rows<'a>(call: &Call<'a, '_>, ty: Type, vectors: &[Rc<Vector<'a>>]) -> Vector<'a> {
    let row_count = call.chunk.len();
    let indices = (0..row_count).flat_map(|row| (0..vectors.len()).map(move |index| (index * row_count + row) as u32));
    let vectors = Vec::from_iter(vectors.iter().map(Rc::as_ref));
    Vector::concat(ty, &vectors, call.chunk.arena).gather(&Vec::from_iter(indices))
}

fn bind_map(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let (keys, values): (Vec<_>, Vec<_>) = split_into_pairs(arguments)?.into_iter().unzip();
    let (mut arguments, key_type) = unify_arguments(keys)?;
    let (values, value_type) = unify_arguments(values)?;
    if key_type.is_nested() {
        return Err(usage!("a map key cannot be {}", key_type.format_with_article()));
    }
    arguments.extend(values);
    let ty = Type::new_map(key_type, value_type);
    bind_nested_kernel(arguments, ty, move |call, arguments| {
        let len = arguments.len() / 2;
        let (keys, values) =
            (interleave_rows(call, key_type, &arguments[..len]), interleave_rows(call, value_type, &arguments[len..]));
        let ranges = (0..call.chunk.len()).map(|row| row * len..(row + 1) * len);
        call.validate_sizes(build_maps(ty, [&keys, &values], ranges, call.chunk.arena))
    })
}

/// Builds maps of type `ty`. Each has the `keys` and `values` in one of `ranges`, without duplicate keys.
pub fn build_maps<'a>(
    ty: Type,
    [keys, values]: [&Vector<'a>; 2],
    ranges: impl Iterator<Item = Range<usize>>,
    arena: &'a Bump,
) -> Vector<'a> {
    let (set_keys, mut items) = (list_set_keys(keys, arena), Vec::new());
    let build_row = |range| {
        let start = items.len();
        deduplicate_keys(&set_keys, range, &mut items);
        ItemRange::new(start..items.len())
    };
    let ranges = ranges.map(build_row).collect();
    Vector::new_nested(ty, ranges, vec![keys.gather(&items), values.gather(&items)], Vec::new())
}

fn bind_struct(members: Vec<(String, TypedExpr)>) -> Result<TypedExpr> {
    let ty = Type::new_struct(members.iter().map(|(name, value)| (name.clone(), value.kind.ty())));
    bind_nested_kernel(members.into_iter().map(|(_, value)| value).collect(), ty, move |call, fields| {
        let fields = fields.iter().map(|values| Vector::clone(values)).collect();
        call.validate_sizes(Vector::from_fields(ty, fields, call.chunk.len()))
    })
}

pub fn coerce_search_key(value: TypedExpr, ty: Type) -> Result<TypedExpr> {
    match value.kind.known_type().filter(|value_type| !value_type.is_text()) {
        _ if ty.is_text() => value.cast_to(Type::String),
        Some(value_type) if value_type.find_comparison_type(ty).is_none() => {
            Err(usage!("{} and {} cannot be compared", ty.format_with_article(), value_type.format_with_article()))
        }
        _ => value.coerce_text_to(ty),
    }
}

/// Returns each row's first item whose element or key equals the row's value in `search_keys`.
pub fn find_items(collections: &Vector, search_keys: &Vector) -> impl Iterator<Item = Option<usize>> {
    let keys = &collections.as_nested().children[0];
    (0..collections.len()).map(move |row| {
        let mut items = collections.get_items(row).filter(|&item| !keys.is_null(item));
        match (&keys.data, search_keys.get(row)) {
            (VectorData::Int(numbers), Value::Int(number)) => items.find(|&item| numbers[item] == number),
            (VectorData::Text(texts), Value::Text(text)) => items.find(|&item| *texts[item] == *text),
            (_, search_key) => items.find(|&item| keys.get(item).compare(&search_key) == Some(Ordering::Equal)),
        }
    })
}

fn bind_index(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let ty = arguments[0].kind.ty();
    let [key_type, value_type] = get_element_types(&arguments[0]);
    if matches!(ty, Type::Map(_)) {
        let key = coerce_search_key(arguments.remove(1), key_type)?;
        arguments.push(key);
    } else {
        arguments = coerce_arguments("[]", &[Array, Integer], arguments)?;
    }
    bind_nested_kernel(arguments, value_type, move |_, arguments| {
        let (collections, keys) = (&arguments[0], &arguments[1]);
        let children = &collections.as_nested().children;
        if matches!(ty, Type::Map(_)) {
            return Ok(children[1].gather_optional(find_items(collections, keys)));
        }
        let find_element = |row| match keys.get(row) {
            Value::Int(index @ 0..) => collections.get_items(row).nth(index as usize),
            _ => None,
        };
        Ok(children[0].gather_optional((0..collections.len()).map(find_element)))
    })
}

/// Returns the index, the name and the type of the field `name`.
fn resolve_field(ty: Type, name: &str) -> Result<(usize, &'static str, Type)> {
    let Type::Struct(fields) = ty else {
        return Err(usage!("{} has no field {name}; get_json_object reads JSON text", ty.format_with_article()));
    };
    let index = fields.iter().position(|(field_name, _)| field_name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        usage!("{ty} has no field {name}").with_suggestions(name, fields.iter().map(|(field_name, _)| *field_name))
    })?;
    Ok((index, fields[index].0, fields[index].1))
}

/// Binds the field access `s.name`. On an array of structs, it returns an array of that field.
pub fn bind_field(base: TypedExpr, name: &str) -> Result<TypedExpr> {
    let ty = base.kind.ty();
    let struct_type = if let Type::Array(&element) = ty { element } else { ty };
    let (field_index, name, field_type) = resolve_field(struct_type, name)?;

    if ty == struct_type {
        let column_path = match &base.expr {
            BoundExpr::Column(field, _) => Some((field.column, vec![name])),
            BoundExpr::StructField { column, path, .. } => Some((*column, [path, &[name][..]].concat())),
            _ => None,
        };
        let extracted =
            bind_nested_kernel(vec![base], field_type, move |_, arguments| Ok(arguments[0].get_field(field_index)))?;
        let Some((column, path)) = column_path else { return Ok(extracted) };
        let expr = BoundExpr::StructField { column, path, ty: field_type, extraction: Box::new(extracted.expr) };
        return Ok(TypedExpr { expr, ..extracted });
    }

    let array_type = Type::new_array(field_type);
    bind_nested_kernel(vec![base], array_type, move |_, arguments| {
        let NestedVector { ranges, children, .. } = arguments[0].as_nested();
        Ok(Vector::new_nested(
            array_type,
            ranges.clone(),
            vec![children[0].get_field(field_index)],
            arguments[0].nulls.clone(),
        ))
    })
}

/// Binds `map_keys` if `child_index` is 0, and `map_values` if it is 1. As in Hive, a NULL map gives an empty array.
fn bind_map_projection(arguments: Vec<TypedExpr>, child_index: usize) -> Result<TypedExpr> {
    let ty = Type::new_array(get_element_types(&arguments[0])[child_index]);
    bind_nested_kernel(arguments, ty, move |_, arguments| {
        let maps = &arguments[0];
        let ranges = (0..maps.len()).map(|row| ItemRange::new(maps.get_items(row))).collect();
        Ok(Vector::new_nested(ty, ranges, vec![maps.as_nested().children[child_index].clone()], Vec::new()))
    })
}

/// The internal function `from separators` parses a nested value in a script's output, which uses Hive's separators.
/// Its arguments are the field, a NULL of the nested type, and a constant that holds two separator bytes and then the
/// null marker.
pub static INTERNAL_FUNCTIONS: [(&str, Function); 1] = [(
    "from separators",
    define_custom("", "", ("", ""), &[Text, Any, Text], |mut arguments| {
        let separators_and_null_marker = arguments
            .pop()
            .and_then(|separators_and_null_marker| separators_and_null_marker.as_constant()?.clone().into_text())
            .unwrap_or_default();
        let separators =
            hpipe_core::value::nested::Separators([separators_and_null_marker[0], separators_and_null_marker[1]]);
        let ty = arguments.pop().expect("the call has three arguments").kind.ty();
        bind_kernel(arguments, ty, move |call| {
            let lenient = call.chunk.fields.format().lenient;
            let codec = hpipe_core::value::nested::HiveTextCodec::new(
                separators,
                &separators_and_null_marker[2..],
                lenient,
                true,
            );
            let fields = call.text_argument(0);
            call.build_text(|index, out| {
                codec.decode_field(fields[index], ty, out)?;
                Ok(true)
            })
        })
    }),
)];
