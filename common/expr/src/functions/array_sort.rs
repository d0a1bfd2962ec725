//! The functions that sort an array.

use std::cmp::Ordering;

use hpipe_core::error::Result;
use hpipe_core::value::{ItemRange, Vector, VectorData};

use super::definition::bind_nested_kernel;
use crate::typing::TypedExpr;

/// Sorts each array stably by the struct fields with `field_indices`, or by entire elements if there are none.
pub(super) fn bind_sort(
    arguments: Vec<TypedExpr>,
    field_indices: Vec<usize>,
    is_descending: bool,
) -> Result<TypedExpr> {
    let ty = arguments[0].kind.ty();
    bind_nested_kernel(arguments, ty, move |_, arguments| {
        let (arrays, elements) = (&arguments[0], &arguments[0].as_nested().children[0]);
        let (mut items, ranges) = arrays.list_items();
        let is_ascending_without_nulls = !is_descending && !elements.nulls.contains(&true);
        let sorted_elements = match &elements.data {
            VectorData::Int(numbers) if is_ascending_without_nulls => {
                Vector::new(sort_each_range(items.iter().map(|&item| numbers[item as usize]), &ranges), Vec::new())
            }
            VectorData::Text(texts) if is_ascending_without_nulls => {
                sort_by_text(texts, &mut items, &ranges);
                elements.gather(&items)
            }
            _ => {
                let fields = Vec::from_iter(field_indices.iter().map(|&index| elements.get_field(index)));
                let keys = if fields.is_empty() { std::slice::from_ref(elements) } else { &fields };
                let compare = |&a: &u32, &b: &u32| {
                    let mut orders = keys.iter().map(|key| key.compare_rows(a as usize, b as usize));
                    let order = orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal);
                    if is_descending { order.reverse() } else { order }
                };
                ranges.iter().for_each(|range| items[range.indices()].sort_by(compare));
                elements.gather(&items)
            }
        };
        Ok(Vector::new_nested(ty, ranges, vec![sorted_elements], arrays.nulls.clone()))
    })
}

fn sort_each_range<T: Ord>(values: impl Iterator<Item = T>, ranges: &[ItemRange]) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    ranges.iter().for_each(|range| values[range.indices()].sort_unstable());
    values
}

/// Sorts each of the `ranges` of `items`, which are indices in `texts`.
fn sort_by_text(texts: &[&[u8]], items: &mut [u32], ranges: &[ItemRange]) {
    const PREFIX_BYTES: usize = 11;
    const ITEM_BITS: u32 = u32::BITS;
    // An entry is the text's first bytes, its length up to one more than theirs, and the item.
    let build_entry = |&item: &u32| {
        let text = texts[item as usize];
        let mut bytes = [0; size_of::<u128>()];
        bytes.iter_mut().zip(text.iter().take(PREFIX_BYTES)).for_each(|(byte, &text_byte)| *byte = text_byte);
        bytes[PREFIX_BYTES] = text.len().min(PREFIX_BYTES + 1) as u8;
        u128::from_be_bytes(bytes) | u128::from(item)
    };
    let mut entries = sort_each_range(items.iter().map(build_entry), ranges);
    let get_text = |entry: &u128| texts[*entry as u32 as usize];
    for range in ranges {
        let ties = entries[range.indices()].chunk_by_mut(|a, b| a >> ITEM_BITS == b >> ITEM_BITS);
        ties.filter(|ties| get_text(&ties[0]).len() > PREFIX_BYTES)
            .for_each(|ties| ties.sort_unstable_by_key(get_text));
    }
    items.iter_mut().zip(entries).for_each(|(item, entry)| *item = entry as u32);
}
