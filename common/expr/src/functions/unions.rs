//! Functions that construct and access unions.

use hpipe_core::error::Result;
use hpipe_core::value::{NestedVector, Type, Value, Vector, VectorData};
use hpipe_core::{failure, usage};

use super::definition::Parameter::{Any, Integer, Optional, Variadic};
use super::definition::{Function, bind_nested_kernel, define_custom};
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "create_union",
        "a union of the types of the later arguments, with the value that the 0-based tag selects",
        ("create_union(1, 7, 'x')", "{1:\"x\"}"),
        &[Integer, Any, Variadic],
        bind_create_union,
    ),
    define_custom(
        "extract_union",
        "a union's value if it has this tag; with no tag, converts each union to a struct of tag_0, tag_1 and so on",
        ("extract_union(create_union(1, 7, 'x'))", "{\"tag_0\":null,\"tag_1\":\"x\"}"),
        &[Any, Optional, Integer],
        bind_extract_union,
    ),
];

fn bind_create_union(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let ty = Type::new_union(arguments[1..].iter().map(|member| member.kind.ty()).collect())?;
    bind_nested_kernel(arguments, ty, move |call, arguments| {
        let (tags, members) = (call.argument::<i64>(0), &arguments[1..]);
        let mut nulls = arguments[0].nulls.clone();
        nulls.resize(tags.len(), false);
        for (row, &tag) in tags.iter().enumerate() {
            if !nulls[row] && !(0..members.len() as i64).contains(&tag) {
                let error = failure!("the tag of create_union must be 0 to {}, not {tag}", members.len() - 1);
                call.null_if_lenient(row, error).map_err(|error| call.chunk.row_error(row, error))?;
                nulls[row] = true;
            }
        }
        let mut children = vec![Vector::new(tags.to_vec(), Vec::new())];
        for (tag, values) in (0..).zip(members) {
            children.push(values.gather_optional((0..tags.len()).map(|row| (tags[row] == tag).then_some(row))));
        }
        Ok(Vector { nulls, ..Vector::from_fields(ty, children, tags.len()) })
    })
}

fn bind_extract_union(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let (ty, tag) = (arguments[0].kind.ty(), arguments.split_off(1).pop());
    match (ty, tag.as_ref().map(TypedExpr::as_constant)) {
        (_, None) if ty.contains(Type::is_union) => {
            let result_type = replace_union_types(ty);
            bind_nested_kernel(arguments, result_type, move |_, arguments| Ok(remove_tags(&arguments[0], result_type)))
        }
        (Type::Union(members), Some(Some(&Value::Int(tag)))) if let Some(&member) = members.get(tag as usize) => {
            bind_nested_kernel(arguments, member, move |_, arguments| Ok(arguments[0].get_field(1 + tag as usize)))
        }
        (Type::Union(members), _) => Err(usage!("the tag must be a constant from 0 to {}", members.len() - 1)),
        _ => Err(usage!("expected a union, found {}", ty.format_with_article())),
    }
}

/// Replaces each union in `ty` with a struct of its members.
fn replace_union_types(ty: Type) -> Type {
    match ty {
        Type::Array(&element) => Type::new_array(replace_union_types(element)),
        Type::Map(&[key, value]) => Type::new_map(key, replace_union_types(value)),
        Type::Struct(fields) => {
            Type::new_struct(fields.iter().map(|&(name, ty)| (name.into(), replace_union_types(ty))))
        }
        Type::Union(members) => Type::new_struct(
            members.iter().enumerate().map(|(tag, &member)| (format!("tag_{tag}"), replace_union_types(member))),
        ),
        _ => ty,
    }
}

/// Converts `values` to `result_type`, which is the result of `replace_union_types` for their type.
fn remove_tags<'a>(values: &Vector<'a>, result_type: Type) -> Vector<'a> {
    let VectorData::Nested(NestedVector { ty, ranges, children }) = &values.data else { return values.clone() };
    let children = children[ty.is_union().into()..].iter().zip(result_type.iter_child_types());
    let children = children.map(|(child, ty)| remove_tags(child, ty)).collect();
    Vector::new_nested(result_type, ranges.clone(), children, values.nulls.clone())
}
