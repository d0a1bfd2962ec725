//! `Array`: a column that owns its values, so that it can outlive the block that they were read from.

use super::nested_vector::list_shared_items;
use super::vector::with_elements;
use super::{Element, ItemRange, Type, Value, Vector, VectorData};
use crate::runtime::arena::prefetch;
use crate::runtime::buffer::ByteStrings;

/// The limit on `Array::variable_size_bytes`. With one more batch, offsets still fit in 32 bits.
pub const MAX_ARRAY_TEXT_BYTES: usize = 2 << 30;

/// More text than this does not stay in the CPU cache.
const MAX_CACHED_TEXT_BYTES: usize = 1 << 20;

pub enum Array {
    Text {
        texts: ByteStrings,
        nulls: Vec<bool>,
    },
    /// See `NestedVector`.
    Nested {
        ty: Type,
        ranges: Vec<ItemRange>,
        children: Vec<Array>,
        nulls: Vec<bool>,
    },
    /// Any other variant of `VectorData`. `text_bytes` is the size of the text that `VectorData::Any` owns.
    Values {
        values: Vector<'static>,
        text_bytes: usize,
    },
}

impl Default for Array {
    fn default() -> Self {
        Self::Values { values: Vector::new(Vec::<bool>::new(), Vec::new()), text_bytes: 0 }
    }
}

impl From<Vector<'_>> for Array {
    fn from(Vector { data, nulls }: Vector) -> Self {
        let mut text_bytes = 0;
        let data = match data {
            VectorData::Text(elements) => {
                let mut texts = ByteStrings::default();
                texts.extend_slices(&elements);
                return Self::Text { texts, nulls };
            }
            VectorData::Nested(nested) => {
                return Self::copy_nested(&Vector { data: VectorData::Nested(nested), nulls });
            }
            VectorData::Boolean(elements) => VectorData::Boolean(elements),
            VectorData::Int(elements) => VectorData::Int(elements),
            VectorData::Decimal64(elements) => VectorData::Decimal64(elements),
            VectorData::Double(elements) => VectorData::Double(elements),
            VectorData::Date(elements) => VectorData::Date(elements),
            VectorData::Timestamp(elements) => VectorData::Timestamp(elements),
            VectorData::Any(elements) => {
                text_bytes =
                    elements.iter().map(|value| if let Value::Text(text) = value { text.len() } else { 0 }).sum();
                VectorData::Any(elements.iter().map(Value::to_static).collect())
            }
        };
        Self::Values { values: Vector { data, nulls }, text_bytes }
    }
}

impl Array {
    fn copy_nested(values: &Vector) -> Self {
        let nested = values.as_nested();
        let (items, ranges) = list_shared_items((0..values.len()).map(|row| ItemRange::new(values.get_items(row))));
        Self::Nested {
            ty: nested.ty,
            ranges,
            children: nested.children.iter().map(|child| child.gather(&items).into()).collect(),
            nulls: values.nulls.clone(),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Text { texts, .. } => texts.len(),
            Self::Nested { ranges, .. } => ranges.len(),
            Self::Values { values, .. } => values.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The null mask, which may be empty if no row is NULL.
    pub fn nulls(&self) -> &[bool] {
        let (Self::Text { nulls, .. } | Self::Nested { nulls, .. } | Self::Values { values: Vector { nulls, .. }, .. }) =
            self;
        nulls
    }

    /// The size of the text, or of the items of nested values.
    pub fn variable_size_bytes(&self) -> usize {
        match self {
            Self::Nested { children, .. } => children.iter().map(Self::memory_size).sum(),
            Self::Text { texts, .. } => texts.data.len(),
            Self::Values { text_bytes, .. } => *text_bytes,
        }
    }

    pub fn memory_size(&self) -> usize {
        let element_bytes = match self {
            Self::Text { texts, .. } => size_of_val(&texts.bounds[..]),
            Self::Nested { ranges, .. } => size_of_val(&ranges[..]),
            Self::Values { values, .. } => with_elements!(&values.data, elements => size_of_val(&elements[..]), _ => 0),
        };
        element_bytes + self.variable_size_bytes() + self.nulls().len()
    }

    /// Returns the values at the indices `rows`, which may repeat and be in any order.
    pub fn gather(&self, rows: &[u32]) -> Vector<'_> {
        match self {
            Self::Text { texts, nulls } => {
                let elements = Vec::from_iter(rows.iter().map(|&row| texts.get(row as usize)));
                // The readers of text branch on its bytes, so their cache misses would not overlap.
                if texts.data.len() > MAX_CACHED_TEXT_BYTES {
                    elements.iter().for_each(|text| prefetch(text, 0));
                }
                Vector::new(elements, Vector::gather_nulls(nulls, rows))
            }
            Self::Nested { ty, ranges, children, nulls } => {
                let (items, ranges) = list_shared_items(rows.iter().map(|&row| ranges[row as usize]));
                let children = children.iter().map(|child| child.gather(&items)).collect();
                Vector::new_nested(*ty, ranges, children, Vector::gather_nulls(nulls, rows))
            }
            Self::Values { values: Vector { data: VectorData::Any(elements), nulls }, .. } => Vector::new(
                rows.iter().map(|&row| elements[row as usize].as_borrowed()).collect(),
                Vector::gather_nulls(nulls, rows),
            ),
            Self::Values { values, .. } => values.gather(rows),
        }
    }

    /// Appends the values of `other`. If the element types differ, the result has `VectorData::Any`.
    pub fn append(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
        } else {
            self.extend_from(&other);
        }
    }

    pub fn extend_from(&mut self, other: &Self) {
        if self.try_extend_same_type(other) {
            return;
        }
        // The element type of an array of only NULLs is arbitrary, so it must not widen the other array.
        if other.is_all_null() {
            self.extend_nulls(other.len());
        } else if self.is_all_null() {
            let null_count = self.len();
            *self = other.gather(&[]).into();
            self.extend_nulls(null_count);
            self.try_extend_same_type(other);
        } else {
            if !matches!(self, Self::Values { values: Vector { data: VectorData::Any(_), .. }, .. }) {
                *self = self.to_any();
            }
            self.try_extend_same_type(&other.to_any());
        }
    }

    /// Allocates for `additional` more values, but not for their text or their items.
    pub fn reserve(&mut self, additional: usize) {
        match self {
            Self::Text { texts, .. } => texts.bounds.reserve_exact(additional),
            Self::Nested { ranges, .. } => ranges.reserve_exact(additional),
            Self::Values { values, .. } => {
                with_elements!(&mut values.data, elements => elements.reserve_exact(additional), _ => ())
            }
        }
    }

    pub fn extend_nulls(&mut self, null_count: usize) {
        let (old_len, new_len) = (self.len(), self.len() + null_count);
        match self {
            Self::Text { texts, .. } => texts.bounds.resize(new_len + 1, texts.data.len() as u32),
            Self::Nested { ranges, .. } => ranges.resize(new_len, ItemRange::default()),
            Self::Values { values, .. } => {
                with_elements!(&mut values.data, elements => elements.resize(new_len, Default::default()), _ => ())
            }
        }
        if null_count > 0 {
            self.nulls_mut().resize(old_len, false);
            self.nulls_mut().resize(new_len, true);
        }
    }

    fn nulls_mut(&mut self) -> &mut Vec<bool> {
        let (Self::Text { nulls, .. } | Self::Nested { nulls, .. } | Self::Values { values: Vector { nulls, .. }, .. }) =
            self;
        nulls
    }

    fn is_all_null(&self) -> bool {
        self.nulls().len() == self.len() && !self.nulls().contains(&false)
    }

    fn to_any(&self) -> Self {
        let values = self.gather(&Vec::from_iter(0..self.len() as u32));
        Vector::new((0..values.len()).map(|index| values.get(index)).collect(), values.nulls.clone()).into()
    }

    /// Appends `other` and returns true, unless it has a different element type.
    fn try_extend_same_type(&mut self, other: &Self) -> bool {
        let old_len = self.len();
        match (&mut *self, other) {
            (Self::Text { texts, .. }, Self::Text { texts: source, .. }) => texts.extend_from(source, 0..source.len()),
            (
                Self::Nested { ty, ranges, children, .. },
                Self::Nested { ty: source_type, ranges: source_ranges, children: sources, .. },
            ) if ty == source_type => {
                let item_count = children.first().map_or(0, Self::len) as u32;
                ranges.extend(source_ranges.iter().map(|range| range.shift(item_count)));
                children.iter_mut().zip(sources).for_each(|(child, source)| child.extend_from(source));
            }
            (Self::Values { values, text_bytes }, Self::Values { values: source, text_bytes: source_bytes }) => {
                with_elements!(&mut values.data, elements => {
                    let Some(source) = Element::downcast(&source.data) else { return false };
                    elements.extend_from_slice(source);
                }, _ => return false);
                *text_bytes += source_bytes;
            }
            _ => return false,
        }
        if !self.nulls().is_empty() || other.nulls().contains(&true) {
            let nulls = self.nulls_mut();
            nulls.resize(old_len, false);
            nulls.extend_from_slice(other.nulls());
            nulls.resize(old_len + other.len(), false);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use bumpalo::Bump;

    use super::{Array, Value, Vector};
    use crate::value::Type;

    #[test]
    fn appending_any_mix_of_types_preserves_every_value() {
        let mut random = fastrand::Rng::with_seed(1);
        let arena = Bump::new();
        let samples = [Value::Int(7), Value::Text(b"x"[..].into()), Value::Double(0.5), Value::Null];
        for _ in 0..2000 {
            let mut array = Array::default();
            let mut expected = Vec::new();
            for _ in 0..random.usize(1..5) {
                let value = random.choice(&samples).unwrap();
                let values: Vec<_> =
                    (0..random.usize(0..4)).map(|_| if random.bool() { value.clone() } else { Value::Null }).collect();
                let ty = value.ty().unwrap_or(Type::Boolean);
                array.append(Vector::from_values(ty, values.iter().cloned(), &arena).into());
                expected.extend(values.into_iter().map(Value::into_text));
            }
            let actual = array.gather(&Vec::from_iter(0..array.len() as u32));
            assert_eq!(Vec::from_iter((0..actual.len()).map(|index| actual.get(index).into_text())), expected);
        }
    }
}
