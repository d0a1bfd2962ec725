//! Parses the JSON text of arrays, maps and structs into vectors.

use bumpalo::Bump;

use super::json::Json;
use super::nested::{build_type_mismatch_error, read_element, split_union};
use super::{ItemRange, Type, Vector, find_parent_row};
use crate::error::{Error, Result};

/// Receives the index of an invalid value and its error. If it returns `Ok`, the value becomes NULL.
pub type ErrorHandler<'h, E> = &'h mut dyn FnMut(usize, Error) -> Result<(), E>;

/// Parses each of `texts`, in which `null` is NULL, as a value of type `ty`. The text of a scalar must be valid JSON.
pub fn parse_json_values<'a, E>(
    texts: &[&'a [u8]],
    ty: Type,
    arena: &'a Bump,
    handle_error: ErrorHandler<E>,
) -> Result<Vector<'a>, E> {
    if !ty.is_nested() {
        let mut values = Vector::with_len(ty, texts.len());
        for (index, &text) in texts.iter().enumerate() {
            match read_element(Json(text), ty) {
                Ok(value) => values.set(index, value, arena),
                Err(error) => handle_error(index, error).map(|()| values.set_null(index))?,
            }
        }
        return Ok(values);
    }
    let mut splitter =
        ItemSplitter { ty, child_texts: ty.iter_child_types().map(|_| Vec::new()).collect(), item_count: 0 };
    let (mut ranges, mut nulls) = (Vec::<ItemRange>::new(), Vec::<bool>::new());
    for (row, &text) in texts.iter().enumerate() {
        // The rows of a constant share their text, and so their items.
        if row > 0 && std::ptr::eq(text, texts[row - 1]) && !nulls[row - 1] {
            ranges.push(ranges[row - 1]);
            nulls.push(false);
            continue;
        }
        let start = splitter.item_count;
        let has_value = splitter.append_items(text).or_else(|error| {
            splitter.truncate(start);
            handle_error(row, error).map(|()| false)
        })?;
        ranges.push(ItemRange::new(start..splitter.item_count));
        nulls.push(!has_value);
    }
    let mut handle_item_error = |item, error| handle_error(find_parent_row(&ranges, item), error);
    let parse_child = |(texts, ty): (&Vec<_>, _)| parse_json_values(texts, ty, arena, &mut handle_item_error);
    let children = splitter.child_texts.iter().zip(ty.iter_child_types()).map(parse_child).collect::<Result<_, E>>()?;
    Ok(Vector::new_nested(ty, ranges, children, if nulls.contains(&true) { nulls } else { Vec::new() }))
}

/// Collects the text of the items of values of type `ty`, for each child.
struct ItemSplitter<'a> {
    ty: Type,
    child_texts: Vec<Vec<&'a [u8]>>,
    item_count: usize,
}

impl<'a> ItemSplitter<'a> {
    fn truncate(&mut self, item_count: usize) {
        self.child_texts.iter_mut().for_each(|texts| texts.truncate(item_count));
        self.item_count = item_count;
    }

    /// Validates `text`, and appends its items. Returns false if it is NULL.
    fn append_items(&mut self, text: &'a [u8]) -> Result<bool> {
        let (start, children) = (self.item_count, &mut self.child_texts);
        let opening_bracket = if matches!(self.ty, Type::Array(_)) { b'[' } else { b'{' };
        let value = match self.ty {
            Type::Struct(fields) => {
                // The first member with a field's name is its value, and a field with no member is NULL.
                children.iter_mut().for_each(|texts| texts.push(&[]));
                let mut next_index = 0;
                let value = Json::parse_with_items(text, opening_bracket, |key, member| {
                    let is_next = fields.get(next_index).is_some_and(|(name, _)| key.has_text(name.as_bytes()));
                    let has_name = |(name, _): &(&str, _)| key.decode_text().eq_ignore_ascii_case(name.as_bytes());
                    let index = if is_next { Some(next_index) } else { fields.iter().position(has_name) };
                    if let Some(index) = index.filter(|&index| children[index][start].is_empty()) {
                        (children[index][start], next_index) = (member.0, index + 1);
                    }
                })?;
                children
                    .iter_mut()
                    .filter(|texts| texts[start].is_empty())
                    .for_each(|texts| texts[start] = Json::NULL.0);
                value
            }
            Type::Union(members) => {
                let value = Json::parse_with_items(text, opening_bracket, |tag, _| children[0].push(tag.0))?;
                if !value.is_null() {
                    let (tag, member) = split_union(value, members)?;
                    for (index, texts) in children[1..].iter_mut().enumerate() {
                        texts.push(if index == tag { member.0 } else { Json::NULL.0 });
                    }
                }
                value
            }
            Type::Map(_) => Json::parse_with_items(text, opening_bracket, |key, value| {
                children[0].push(key.0);
                children[1].push(value.0);
            })?,
            _ => Json::parse_with_items(text, opening_bracket, |_, element| children[0].push(element.0))?,
        };
        self.item_count = children.first().map_or(start, Vec::len);
        match value.0[0] {
            _ if value.is_null() => {
                self.truncate(start);
                Ok(false)
            }
            bracket if bracket == opening_bracket => Ok(true),
            _ => Err(build_type_mismatch_error(value.0, self.ty)),
        }
    }
}
