//! Vectors of arrays, maps, structs and unions.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use bumpalo::Bump;

use super::json::write_string;
use super::nested::{MapKeyStyle, write_element, write_field_name, write_union_tag};
use super::{Type, Value, Vector, VectorData, compare_text, gather_slice};
use crate::runtime::buffer::Buffer;

/// The indices of one row's items in the children of a `NestedVector`.
#[derive(Clone, Copy, Default)]
pub struct ItemRange {
    pub start: u32,
    pub end: u32,
}

impl ItemRange {
    pub fn new(indices: Range<usize>) -> Self {
        Self { start: indices.start as u32, end: indices.end as u32 }
    }

    pub(super) fn shift(self, offset: u32) -> Self {
        Self { start: self.start + offset, end: self.end + offset }
    }

    #[inline(always)]
    pub fn indices(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// An array has one child, its elements. A map has two, its keys and its values. A struct has one child for each field,
/// and a row of it has one item. A union is like a struct of its tag and its members, of which all but the tagged one are
/// NULL. A child of a nested type is itself a `NestedVector`.
///
/// Ranges may overlap and be in any order, so selecting rows copies no item.
#[derive(Clone)]
pub struct NestedVector<'a> {
    pub ty: Type,
    pub ranges: Vec<ItemRange>,
    pub children: Arc<[Vector<'a>]>,
}

impl NestedVector<'_> {
    pub(super) fn gather(&self, rows: &[u32]) -> Self {
        Self { ty: self.ty, ranges: gather_slice(&self.ranges, rows), children: self.children.clone() }
    }
}

/// Returns the index of the first of `ranges` that ends after `item`. The ranges must be in ascending order.
pub fn find_parent_row(ranges: &[ItemRange], item: usize) -> usize {
    ranges.partition_point(|range| range.end as usize <= item)
}

/// Like `Vector::list_items` for `ranges`, but a long range that repeats is listed once. A join or a generator can
/// repeat one large array in every row.
pub(super) fn list_shared_items(ranges: impl Iterator<Item = ItemRange>) -> (Vec<u32>, Vec<ItemRange>) {
    /// Copying this many items costs less than a lookup.
    const MAX_COPIED_ITEMS: u32 = 8;
    let (mut items, mut new_ranges) = (Vec::new(), foldhash::HashMap::default());
    let map_range = |ItemRange { start, end }| {
        let mut append_items = || {
            let new_start = items.len();
            items.extend(start..end);
            ItemRange::new(new_start..items.len())
        };
        if end - start <= MAX_COPIED_ITEMS {
            append_items()
        } else {
            *new_ranges.entry((start, end)).or_insert_with(append_items)
        }
    };
    let ranges = ranges.map(map_range).collect();
    (items, ranges)
}

impl<'a> Vector<'a> {
    pub fn new_nested(ty: Type, ranges: Vec<ItemRange>, children: Vec<Self>, nulls: Vec<bool>) -> Self {
        Self { data: VectorData::Nested(NestedVector { ty, ranges, children: children.into() }), nulls }
    }

    /// Returns structs of type `ty` with one row for each row of `fields`.
    pub fn from_fields(ty: Type, fields: Vec<Self>, row_count: usize) -> Self {
        Self::new_nested(ty, (0..row_count).map(|row| ItemRange::new(row..row + 1)).collect(), fields, Vec::new())
    }

    /// Panics unless the vector is nested.
    #[inline(always)]
    pub fn as_nested(&self) -> &NestedVector<'a> {
        let VectorData::Nested(nested) = &self.data else { panic!("the vector is not nested") };
        nested
    }

    /// Returns the indices of the items of `row` in the children. They are empty for NULL.
    #[inline(always)]
    pub fn get_items(&self, row: usize) -> Range<usize> {
        if self.is_null(row) { 0..0 } else { self.as_nested().ranges[row].indices() }
    }

    /// Returns the item indices of all rows in order, and the range of each row within them.
    pub fn list_items(&self) -> (Vec<u32>, Vec<ItemRange>) {
        let mut items = Vec::new();
        let append_row = |row| {
            let (start, row_items) = (items.len(), self.get_items(row));
            items.extend(row_items.start as u32..row_items.end as u32);
            ItemRange::new(start..items.len())
        };
        let ranges = (0..self.len()).map(append_row).collect();
        (items, ranges)
    }

    /// The number of values in the children, at any depth. It is 0 unless the vector is nested.
    pub fn count_nested_values(&self) -> usize {
        let VectorData::Nested(nested) = &self.data else { return 0 };
        nested.children.iter().map(|child| child.len() + child.count_nested_values()).sum()
    }

    /// Returns the field with `field_index` of each struct. That of a NULL struct is NULL.
    #[must_use]
    pub fn get_field(&self, field_index: usize) -> Self {
        let items = (0..self.len()).map(|row| self.get_items(row).next());
        self.as_nested().children[field_index].gather_optional(items)
    }

    /// Returns the tag of the union at `row`, or `None` for NULL.
    pub fn get_union_tag(&self, row: usize) -> Option<usize> {
        match self.as_nested().children[0].get(self.get_items(row).next()?) {
            Value::Int(tag) => Some(tag as usize),
            _ => None,
        }
    }

    /// Like `gather`, but `None` gives NULL.
    #[must_use]
    pub fn gather_optional(&self, rows: impl Iterator<Item = Option<usize>>) -> Self {
        let (rows, mut nulls): (Vec<u32>, Vec<bool>) = rows.map(|row| (row.unwrap_or(0) as u32, row.is_none())).unzip();
        if self.is_empty() {
            let data = match &self.data {
                VectorData::Nested(nested) => VectorData::Nested(NestedVector {
                    ranges: vec![ItemRange::default(); rows.len()],
                    ..nested.clone()
                }),
                _ => VectorData::Text(vec![&[]; rows.len()]),
            };
            return Self { data, nulls };
        }
        let values = self.gather(&rows);
        if !nulls.contains(&true) {
            return values;
        }
        nulls.iter_mut().zip(&values.nulls).for_each(|(is_null, is_value_null)| *is_null |= is_value_null);
        Self { nulls, ..values }
    }

    /// Concatenates `vectors` of type `ty`. If that type is nested, each must be a `NestedVector`.
    pub fn concat(ty: Type, vectors: &[&Self], arena: &'a Bump) -> Self {
        let row_count = vectors.iter().map(|values| values.len()).sum();
        if !ty.is_nested() {
            let (mut all_values, mut end) = (Self::with_len(ty, row_count), 0);
            for values in vectors {
                end += values.len() as u32;
                all_values.scatter(values, &Vec::from_iter(end - values.len() as u32..end), arena);
            }
            return all_values;
        }
        let (mut ranges, mut nulls, mut item_count) = (Vec::new(), Vec::new(), 0);
        for values in vectors {
            let nested = values.as_nested();
            ranges.extend(nested.ranges.iter().map(|range| range.shift(item_count)));
            nulls.extend((0..values.len()).map(|row| values.is_null(row)));
            item_count += nested.children.first().map_or(0, Self::len) as u32;
        }
        let concat_children = |(index, child_type)| {
            let children = Vec::from_iter(vectors.iter().map(|values| &values.as_nested().children[index]));
            Self::concat(child_type, &children, arena)
        };
        Self::new_nested(ty, ranges, ty.iter_child_types().enumerate().map(concat_children).collect(), nulls)
    }

    /// Appends the value at `row`, which has the type `ty`, as the JSON that Hive prints.
    pub fn write_json(&self, row: usize, ty: Type, out: &mut Buffer) {
        let nested = match &self.data {
            _ if self.is_null(row) => return out.extend(b"null"),
            VectorData::Nested(nested) => nested,
            VectorData::Text(texts) if !ty.is_nested() => return write_string(texts[row], out),
            _ => return write_element(&self.get(row), ty, out),
        };
        let (items, children) = (nested.ranges[row].indices(), &nested.children);
        if let Type::Union(members) = nested.ty
            && let Some(tag) = self.get_union_tag(row)
        {
            write_union_tag(tag, MapKeyStyle::Unquoted, out);
            children[1 + tag].write_json(items.start, members[tag], out);
            return out.push(b'}');
        }
        let [open, close] = if matches!(nested.ty, Type::Array(_)) { *b"[]" } else { *b"{}" };
        out.push(open);
        let contents_start = out.len();
        for item in items {
            for (child_index, child_type) in nested.ty.iter_child_types().enumerate() {
                if let Type::Struct(fields) = nested.ty {
                    write_field_name(fields[child_index].0, out);
                }
                children[child_index].write_json(item, child_type, out);
                out.push(if child_index == 0 && matches!(nested.ty, Type::Map(_)) { b':' } else { b',' });
            }
        }
        out.truncate(contents_start.max(out.len() - 1));
        out.push(close);
    }

    #[inline(never)]
    pub(super) fn format_json(&self, row: usize) -> Value<'static> {
        let mut text = Buffer::default();
        self.write_json(row, self.as_nested().ty, &mut text);
        Value::Text(text.to_vec().into())
    }

    /// Returns each value of a nested vector as JSON text in `arena`.
    #[must_use]
    pub fn to_json(&self, arena: &'a Bump) -> Self {
        let mut text = Buffer::default();
        let format_row = |row| {
            text.clear();
            self.write_json(row, self.as_nested().ty, &mut text);
            &*arena.alloc_slice_copy(&text)
        };
        Self::new::<&[u8]>((0..self.len()).map(format_row).collect(), self.nulls.clone())
    }

    /// Compares two rows. NULL is the lowest value, and nested values compare item by item, with a prefix first.
    pub fn compare_rows(&self, a: usize, b: usize) -> Ordering {
        match &self.data {
            _ if self.is_null(a) || self.is_null(b) => self.is_null(b).cmp(&self.is_null(a)),
            VectorData::Int(numbers) => numbers[a].cmp(&numbers[b]),
            VectorData::Text(texts) => compare_text(texts[a], texts[b]),
            VectorData::Nested(NestedVector { ranges, children, .. }) => {
                let (a, b) = (ranges[a].indices(), ranges[b].indices());
                let item_pairs = a.clone().zip(b.clone());
                let mut orders =
                    item_pairs.flat_map(|(a, b)| children.iter().map(move |child| child.compare_rows(a, b)));
                orders.find(|order| order.is_ne()).unwrap_or(a.len().cmp(&b.len()))
            }
            _ => self.get(a).compare(&self.get(b)).unwrap_or(Ordering::Equal),
        }
    }

    /// Adds to each of `sizes` the length of its row's text, and `item_bytes` for each value that is nested in the row.
    pub fn add_variable_sizes(&self, item_bytes: usize, sizes: &mut [usize]) {
        let non_null_rows = sizes.iter_mut().enumerate().filter(|(row, _)| !self.is_null(*row));
        match &self.data {
            VectorData::Text(texts) => non_null_rows.for_each(|(row, size)| *size += texts[row].len()),
            VectorData::Nested(NestedVector { ranges, children, .. }) => {
                let mut item_sizes = vec![item_bytes * children.len(); children.first().map_or(0, Self::len)];
                children.iter().for_each(|child| child.add_variable_sizes(item_bytes, &mut item_sizes));
                let mut size_sums = vec![0];
                size_sums.extend(item_sizes.iter().scan(0, |sum, size| {
                    *sum += size;
                    Some(*sum)
                }));
                for (row, size) in non_null_rows {
                    *size += size_sums[ranges[row].end as usize] - size_sums[ranges[row].start as usize];
                }
            }
            _ => {}
        }
    }
}
