//! `Vector`: the values of one column or expression for a chunk of rows.

use std::borrow::Cow;

use bumpalo::Bump;

use super::{Decimal, NestedVector, Timestamp, Type, Value};

/// Every power of ten that fits in an `i64`.
const POWERS_OF_TEN: [i64; 19] = {
    let mut powers = [1; 19];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// A decimal whose unscaled value fits in an `i64`.
#[derive(Clone, Copy, Default)]
pub struct Decimal64 {
    pub unscaled: i64,
    pub scale: u8,
}

/// A vector's typed storage. Text is borrowed from the block or the chunk's arena. The element of a NULL row is
/// unspecified.
#[derive(Clone)]
pub enum VectorData<'a> {
    Boolean(Vec<bool>),
    Int(Vec<i64>),
    Decimal64(Vec<Decimal64>),
    Double(Vec<f64>),
    Date(Vec<i32>),
    Timestamp(Vec<Timestamp>),
    Text(Vec<&'a [u8]>),
    /// Arrays, maps or structs. They may also be `Text`, with their JSON.
    Nested(NestedVector<'a>),
    /// The fallback for values that fit no other variant. Every operation supports it, one value at a time.
    Any(Vec<Value<'a>>),
}

/// Evaluates `$code` with `$elements` bound to the elements of any flat variant, and `$nested_code` for a nested one.
macro_rules! with_elements {
    ($data:expr, $elements:ident => $code:expr, $nested:pat => $nested_code:expr) => {
        match $data {
            VectorData::Boolean($elements) => $code,
            VectorData::Int($elements) => $code,
            VectorData::Decimal64($elements) => $code,
            VectorData::Double($elements) => $code,
            VectorData::Date($elements) => $code,
            VectorData::Timestamp($elements) => $code,
            VectorData::Text($elements) => $code,
            VectorData::Any($elements) => $code,
            VectorData::Nested($nested) => $nested_code,
        }
    };
}

pub(super) use with_elements;

/// The element type of a `VectorData` variant.
pub trait Element<'a>: Clone + Default {
    fn into_data(elements: Vec<Self>) -> VectorData<'a>;
    fn downcast<'d>(data: &'d VectorData<'a>) -> Option<&'d [Self]>;
    fn to_value(&self) -> Value<'a>;
    /// Converts `value`, with the widening that comparisons and arithmetic allow.
    fn from_value(value: Value<'a>) -> Option<Self>;
}

macro_rules! element {
    ($variant:ident($ty:ty): $element:ident => $to_value:expr, $value:ident => $from_value:expr) => {
        impl<'a> Element<'a> for $ty {
            fn into_data(elements: Vec<Self>) -> VectorData<'a> {
                VectorData::$variant(elements)
            }

            fn downcast<'d>(data: &'d VectorData<'a>) -> Option<&'d [Self]> {
                if let VectorData::$variant(elements) = data { Some(elements) } else { None }
            }

            #[inline(always)]
            fn to_value(&self) -> Value<'a> {
                let $element = self;
                $to_value
            }

            #[inline(always)]
            fn from_value($value: Value<'a>) -> Option<Self> {
                $from_value
            }
        }
    };
}

element!(Boolean(bool): boolean => Value::Boolean(*boolean), value => Some(matches!(value, Value::Boolean(true))));
element!(Int(i64): number => Value::Int(*number), value => if let Value::Int(number) = value { Some(number) } else { None });
element!(Decimal64(Decimal64): number => Value::Decimal((*number).into()), value => Decimal64::try_from_value(&value));
element!(Double(f64): number => Value::Double(*number), value => value.as_double());
element!(Date(i32): days => Value::Date(*days), value => if let Value::Date(days) = value { Some(days) } else { None });
element!(Timestamp(Timestamp): time => Value::Timestamp(*time), value => value.as_timestamp());
element!(Text(&'a [u8]): text => Value::Text(Cow::Borrowed(text)), value => if let Value::Text(Cow::Borrowed(text)) = value { Some(text) } else { None });
element!(Any(Value<'a>): value => value.clone(), value => Some(value));

impl Decimal64 {
    /// Converts the number to `decimal(precision, scale)`. Returns `None` if it would be rounded or does not fit.
    #[inline(always)]
    pub fn rescale(self, precision: u8, scale: u8) -> Option<Self> {
        let factor = *POWERS_OF_TEN.get(usize::from(scale.checked_sub(self.scale)?))?;
        let unscaled = self.unscaled.checked_mul(factor)?;
        let limit = POWERS_OF_TEN.get(usize::from(precision)).map_or(u64::MAX, |&limit| limit as u64);
        (unscaled.unsigned_abs() < limit).then_some(Self { unscaled, scale })
    }

    #[inline]
    fn try_from_value(value: &Value) -> Option<Self> {
        let number = value.as_decimal()?;
        Some(Self { unscaled: number.unscaled().try_into().ok()?, scale: number.scale() })
    }
}

impl From<Decimal64> for Decimal {
    #[inline]
    fn from(Decimal64 { unscaled, scale }: Decimal64) -> Self {
        Self::new(unscaled.into(), scale).expect("an i64 has fewer than 38 digits")
    }
}

#[derive(Clone)]
pub struct Vector<'a> {
    pub data: VectorData<'a>,
    /// The null mask: true for each NULL row. It may be empty if no row is NULL.
    pub nulls: Vec<bool>,
}

impl<'a> Vector<'a> {
    pub fn new<T: Element<'a>>(elements: Vec<T>, nulls: Vec<bool>) -> Self {
        Self { data: T::into_data(elements), nulls }
    }

    pub fn from_options<T: Element<'a>>(options: Vec<Option<T>>) -> Self {
        let has_null = options.iter().any(Option::is_none);
        let nulls = if has_null { options.iter().map(Option::is_none).collect() } else { Vec::new() };
        Self::new(options.into_iter().map(Option::unwrap_or_default).collect(), nulls)
    }

    /// A vector of `len` placeholder values, to be assigned with `set`.
    pub fn with_len(ty: Type, len: usize) -> Self {
        let data = match ty.to_physical() {
            Type::Boolean => VectorData::Boolean(vec![false; len]),
            Type::Double => VectorData::Double(vec![0.0; len]),
            Type::Date => VectorData::Date(vec![0; len]),
            Type::Timestamp => VectorData::Timestamp(vec![Timestamp::default(); len]),
            Type::String => VectorData::Text(vec![&[]; len]),
            Type::Decimal(Some((_, scale))) => VectorData::Decimal64(vec![Decimal64 { unscaled: 0, scale }; len]),
            Type::Float => VectorData::Any(vec![Value::Null; len]),
            _ => VectorData::Int(vec![0; len]),
        };
        Self { data, nulls: Vec::new() }
    }

    pub fn all_null(ty: Type, len: usize) -> Self {
        Self { nulls: vec![true; len], ..Self::with_len(ty, len) }
    }

    pub fn from_values(ty: Type, values: impl ExactSizeIterator<Item = Value<'a>>, arena: &'a Bump) -> Self {
        let mut vector = Self::with_len(ty, values.len());
        values.enumerate().for_each(|(index, value)| vector.set(index, value, arena));
        vector
    }

    pub fn from_constant(value: &Value, len: usize, arena: &'a Bump) -> Self {
        let mut one_row_vector = Self::with_len(value.ty().unwrap_or(Type::Boolean), 1);
        one_row_vector.set(
            0,
            if let Value::Text(text) = value {
                Value::Text(Cow::Borrowed(arena.alloc_slice_copy(text)))
            } else {
                value.to_static()
            },
            arena,
        );
        let nulls = one_row_vector.nulls.repeat(len);
        with_elements!(one_row_vector.data, elements => {
            Self::new(vec![elements.into_iter().next().unwrap_or_default(); len], nulls)
        }, _ => unreachable!("a nested constant is text"))
    }

    pub fn len(&self) -> usize {
        with_elements!(&self.data, elements => elements.len(), nested => nested.ranges.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn is_null(&self, index: usize) -> bool {
        self.nulls.get(index) == Some(&true)
    }

    /// Returns the value at `index`. That of a nested vector is its JSON text.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Value<'a> {
        if self.is_null(index) {
            Value::Null
        } else {
            with_elements!(&self.data, elements => elements[index].to_value(), _ => self.format_json(index))
        }
    }

    /// The text of the value at `index`, or `None` for NULL.
    #[inline(always)]
    pub fn get_text(&self, index: usize) -> Option<Cow<'a, [u8]>> {
        match &self.data {
            VectorData::Text(texts) if !self.is_null(index) => Some(Cow::Borrowed(texts[index])),
            _ => self.get(index).into_text(),
        }
    }

    pub fn set_null(&mut self, index: usize) {
        self.nulls.resize(self.len(), false);
        self.nulls[index] = true;
    }

    /// Assigns the row at `index`, which must not have been assigned before. Widens the storage if `value` requires it.
    #[inline]
    pub fn set(&mut self, index: usize, value: Value<'a>, arena: &'a Bump) {
        match (&mut self.data, value) {
            (_, Value::Null) => self.set_null(index),
            (VectorData::Text(elements), Value::Text(Cow::Borrowed(text))) => elements[index] = text,
            (_, Value::Text(Cow::Owned(text))) => {
                self.set(index, Value::Text(Cow::Borrowed(arena.alloc_slice_copy(&text))), arena)
            }
            (VectorData::Boolean(elements), Value::Boolean(boolean)) => elements[index] = boolean,
            (VectorData::Int(elements), Value::Int(number)) => elements[index] = number,
            (VectorData::Double(elements), Value::Double(number)) => elements[index] = number,
            (VectorData::Date(elements), Value::Date(days)) => elements[index] = days,
            (VectorData::Timestamp(elements), Value::Timestamp(time)) => elements[index] = time,
            (VectorData::Decimal64(elements), value) if let Some(number) = Decimal64::try_from_value(&value) => {
                elements[index] = number
            }
            (VectorData::Any(elements), value) => elements[index] = value,
            (_, value) => {
                self.data = match &self.data {
                    VectorData::Int(elements) if Decimal64::try_from_value(&value).is_some() => VectorData::Decimal64(
                        elements.iter().map(|&unscaled| Decimal64 { unscaled, scale: 0 }).collect(),
                    ),
                    _ => VectorData::Any(self.elements().into_owned()),
                };
                self.set(index, value, arena);
            }
        }
    }

    /// Assigns `values[i]` to row `indices[i]`. Those rows must not have been assigned before.
    pub fn scatter(&mut self, values: &Self, indices: &[u32], arena: &'a Bump) {
        fn scatter_slice<T: Clone>(elements: &mut [T], values: &[T], indices: &[u32]) {
            indices.iter().zip(values).for_each(|(&index, value)| elements[index as usize] = value.clone());
        }
        let is_all_null = values.nulls.len() == indices.len() && !values.nulls.contains(&false);
        let is_copied = is_all_null
            || with_elements!(&mut self.data, elements => {
                Element::downcast(&values.data).map(|source| scatter_slice(elements, source, indices)).is_some()
            }, _ => false);
        if !is_copied {
            return (0..)
                .zip(indices)
                .for_each(|(value_index, &index)| self.set(index as usize, values.get(value_index), arena));
        }
        if !values.nulls.is_empty() {
            self.nulls.resize(self.len(), false);
            scatter_slice(&mut self.nulls, &values.nulls, indices);
        }
    }

    /// The elements as `T`, converted if the storage has another element type.
    pub fn elements<T: Element<'a>>(&self) -> Cow<'_, [T]> {
        T::downcast(&self.data).map(Cow::Borrowed).unwrap_or_else(|| {
            with_elements!(&self.data, elements => {
                elements.iter().map(|element| T::from_value(element.to_value()).unwrap_or_default()).collect()
            }, _ => {
                let convert = |index| T::from_value(self.format_json(index)).expect("nested values convert only to Value");
                (0..self.len()).map(convert).collect()
            })
        })
    }

    #[must_use]
    pub fn gather(&self, indices: &[u32]) -> Self {
        let nulls = Self::gather_nulls(&self.nulls, indices);
        with_elements!(&self.data, elements => Self::new(gather_slice(elements, indices), nulls),
            nested => Self { data: VectorData::Nested(nested.gather(indices)), nulls })
    }

    /// Gathers the null mask `nulls`. The result is empty if it would have no NULL.
    pub fn gather_nulls(nulls: &[bool], indices: &[u32]) -> Vec<bool> {
        let gathered = if nulls.is_empty() { Vec::new() } else { gather_slice(nulls, indices) };
        if gathered.contains(&true) { gathered } else { Vec::new() }
    }

    /// For integers, and for decimals that all have one scale: that scale, and the number of bits of the largest
    /// magnitude. The placeholders of NULLs count as values.
    pub fn measure_exact_numbers(&self) -> Option<(u8, u32)> {
        let get_magnitude = |number: i64| (number ^ number >> 63) as u64;
        let (scale, magnitude_bits) = match &self.data {
            VectorData::Int(numbers) => (0, numbers.iter().fold(0, |bits, &number| bits | get_magnitude(number))),
            VectorData::Decimal64(numbers) => {
                let scale = numbers.first()?.scale;
                let (scale_differences, bits) = numbers.iter().fold((0, 0), |(differences, bits), number| {
                    (differences | (number.scale ^ scale), bits | get_magnitude(number.unscaled))
                });
                (scale_differences == 0).then_some((scale, bits))?
            }
            _ => return None,
        };
        // The magnitude of a negative number is one more than its complement.
        Some((scale, (magnitude_bits + 1).bit_width()))
    }

    /// Whether every value has the representation that parsing its text as `ty` would give.
    pub fn has_type(&self, ty: Type) -> bool {
        match (&self.data, ty.to_physical()) {
            (VectorData::Nested(nested), _) => nested.ty == ty,
            _ if ty.is_nested() => false,
            (VectorData::Int(_), _) if ty.is_int() => true,
            (VectorData::Boolean(_), Type::Boolean)
            | (VectorData::Int(_) | VectorData::Decimal64(_), Type::Decimal(None))
            | (VectorData::Double(_), Type::Double)
            | (VectorData::Date(_), Type::Date)
            | (VectorData::Timestamp(_), Type::Timestamp)
            | (VectorData::Text(_), Type::String) => true,
            (VectorData::Decimal64(numbers), Type::Decimal(Some((precision, scale)))) => {
                let limit = 10u64.saturating_pow(precision.into());
                let is_valid = |number: &Decimal64| (number.scale == scale) & (number.unscaled.unsigned_abs() < limit);
                numbers.iter().fold(true, |are_valid, number| are_valid & is_valid(number))
                    || numbers.iter().enumerate().all(|(index, number)| is_valid(number) || self.is_null(index))
            }
            (VectorData::Any(values), Type::Float) => {
                values.iter().all(|value| matches!(value, Value::Float(_) | Value::Null))
            }
            _ => false,
        }
    }

    /// The union of the null masks of `vectors`.
    pub fn union_null_masks<'v>(vectors: impl IntoIterator<Item = &'v Self>) -> Vec<bool>
    where
        'a: 'v,
    {
        let mut masks = vectors.into_iter().map(|vector| &vector.nulls).filter(|nulls| !nulls.is_empty());
        let mut union = masks.next().cloned().unwrap_or_default();
        masks.for_each(|mask| union.iter_mut().zip(mask).for_each(|(has_null, is_null)| *has_null |= is_null));
        union
    }

    /// For a boolean vector, the mask of rows that are not NULL and equal `expected`.
    pub fn to_mask(&self, expected: bool) -> Vec<bool> {
        let mut mask: Vec<bool> = self.elements::<bool>().iter().map(|&boolean| boolean == expected).collect();
        mask.iter_mut().zip(&self.nulls).for_each(|(is_match, is_null)| *is_match &= !is_null);
        mask
    }
}

/// Returns `text` with the lifetime of `arena`, into which it is copied if it is owned.
#[inline(always)]
pub fn move_to_arena<'a>(text: Cow<'a, [u8]>, arena: &'a Bump) -> &'a [u8] {
    match text {
        Cow::Borrowed(text) => text,
        Cow::Owned(text) => arena.alloc_slice_copy(&text),
    }
}

pub fn gather_slice<T: Clone>(elements: &[T], indices: &[u32]) -> Vec<T> {
    match indices.first() {
        Some(&first) if is_consecutive(indices) => elements[first as usize..][..indices.len()].to_vec(),
        _ => indices.iter().map(|&index| elements[index as usize].clone()).collect(),
    }
}

/// Returns the indices at which `mask` is true.
pub fn find_true_indices(mask: &[bool]) -> Vec<u32> {
    /// For each 8-bit mask, the positions of its set bits.
    static BIT_POSITIONS: [[u8; 8]; 256] = {
        let mut table = [[0; 8]; 256];
        let mut entry = 0;
        while entry < 256 * 8 {
            let (bits, position) = (entry / 8, entry % 8);
            table[bits][(bits & ((1 << position) - 1)).count_ones() as usize] = position as u8;
            entry += 1;
        }
        table
    };
    let (groups, tail) = bytemuck::cast_slice::<bool, u8>(mask).as_chunks::<8>();
    let mut indices = vec![0; mask.len() + 8];
    let mut count = 0;
    for (start, &flags) in (0u32..).step_by(8).zip(groups) {
        let flags = u64::from_le_bytes(flags);
        // The first product collects the low bit of each byte in the top byte, and the second adds the bytes there.
        let positions = &BIT_POSITIONS[(flags.wrapping_mul(0x0102_0408_1020_4080) >> 56) as usize];
        for (index, &position) in indices[count..count + 8].iter_mut().zip(positions) {
            *index = start + u32::from(position);
        }
        count += (flags.wrapping_mul(0x0101_0101_0101_0101) >> 56) as usize;
    }
    indices.truncate(count);
    indices.extend((mask.len() - tail.len()..mask.len()).filter(|&index| mask[index]).map(|index| index as u32));
    indices
}

/// Returns the `items` whose entry in `mask` equals `expected`. The loop is branch-free.
pub fn filter_by_mask(items: impl Iterator<Item = u32>, mask: &[bool], expected: bool) -> Vec<u32> {
    let (mut selected, mut selected_count) = (vec![0; mask.len() + 1], 0);
    for (item, &flag) in items.zip(mask) {
        selected[selected_count] = item;
        selected_count += usize::from(flag == expected);
    }
    selected.truncate(selected_count);
    selected
}

/// Whether each of `rows` is one more than the one before it.
#[inline]
pub fn is_consecutive(rows: &[u32]) -> bool {
    let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { return true };
    last.wrapping_sub(first) as usize == rows.len() - 1
        && rows.iter().zip(&rows[1..]).fold(true, |is_match, (row, next)| is_match & (row.wrapping_add(1) == *next))
}
