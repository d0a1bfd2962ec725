//! Reduces the join key of each row to one 64-bit code. Equal keys have equal codes.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hpipe_core::row::{ArrayColumns, Field, Format, Projection, Schema};
use hpipe_core::value::{Array, Type, Value, Vector, VectorData};
use hpipe_expr::{BoundExpr, Chunk, Comparison, EvalResult, ParseMode};

use crate::join::plan::{Join, LEFT, RIGHT};
use crate::join::residual::Residual;

/// The code of a key that matches no row. Every other code is less than `2^63`.
pub const NO_MATCH_CODE: u64 = u64::MAX;

/// The values that one integer or date key has on the build side.
pub struct KeyRange {
    min: i64,
    /// The number of integers from the least value to the greatest.
    len: u64,
    /// The product of the numbers of codes of the earlier keys.
    stride: u64,
}

pub enum KeyCoder {
    /// The code is a mixed-radix number with one digit for each key, so equal codes imply equal keys.
    Packed { ranges: Vec<KeyRange>, code_count: u64 },
    /// The code is a hash, so the keys of two rows with equal codes must still be compared.
    Hashed(RandomState),
}

/// Reads the keys of one side of a join.
pub struct KeyReader {
    pub projection: Projection,
    fields: Vec<(Field, ParseMode)>,
}

impl KeyReader {
    pub fn new(join: &Join, side: usize) -> Self {
        let mut projection = Projection::new(join.get_input_format(side));
        let fields = join.keys[side]
            .iter()
            .map(|key| (projection.add_column(key.column_index), ParseMode::As(key.ty())))
            .collect();
        Self { projection, fields }
    }
}

impl KeyCoder {
    pub fn new(join: &Join, build_columns: &ArrayColumns) -> Self {
        Self::try_pack(join, build_columns).unwrap_or_else(|| Self::Hashed(RandomState::default()))
    }

    fn try_pack(join: &Join, build_columns: &ArrayColumns) -> Option<Self> {
        let mut ranges = Vec::new();
        let mut code_count = 1u64;
        for (key, &ty) in join.keys[RIGHT].iter().zip(&join.key_types) {
            let (min, max) = match &build_columns.0[key.column_index] {
                Array::Values { values: Vector { data: VectorData::Int(numbers), nulls }, .. } if ty.is_int() => {
                    find_min_max(numbers, nulls)?
                }
                Array::Values { values: Vector { data: VectorData::Date(days), nulls }, .. } if ty == Type::Date => {
                    find_min_max(days, nulls)?
                }
                _ => return None,
            };
            let len = max.abs_diff(min).checked_add(1)?;
            ranges.push(KeyRange { min, len, stride: code_count });
            // The digit `len` stands for NULL.
            code_count = code_count.checked_mul(len.checked_add(1)?).filter(|&count| count < 1 << 63)?;
        }
        Some(Self::Packed { ranges, code_count })
    }

    /// Returns the code of each row of `chunk`.
    pub fn compute_codes(&self, join: &Join, reader: &KeyReader, chunk: &Chunk) -> EvalResult<Vec<u64>> {
        let mut codes = vec![0; chunk.len()];
        for (key_index, &(field, mode)) in reader.fields.iter().enumerate() {
            let values = chunk.read_column(field, mode)?;
            let is_null_safe = join.null_safe[key_index];
            match (self, &values.data) {
                (Self::Packed { ranges, .. }, VectorData::Date(days)) => {
                    ranges[key_index].add_digits(days, &values.nulls, is_null_safe, &mut codes)
                }
                (Self::Packed { ranges, .. }, _) => {
                    ranges[key_index].add_digits(&values.elements::<i64>(), &values.nulls, is_null_safe, &mut codes)
                }
                (Self::Hashed(hasher), _) => {
                    add_hashes(hasher, &values, join.key_types[key_index], is_null_safe, &mut codes)
                }
            }
        }
        Ok(codes)
    }
}

fn find_min_max<T: Copy + Ord + Into<i64>>(numbers: &[T], nulls: &[bool]) -> Option<(i64, i64)> {
    let non_null = || numbers.iter().zip(nulls).filter(|(_, is_null)| !**is_null).map(|(number, _)| *number);
    let (min, max) = match nulls {
        [] => (numbers.iter().copied().min()?, numbers.iter().copied().max()?),
        _ => (non_null().min()?, non_null().max()?),
    };
    Some((min.into(), max.into()))
}

impl KeyRange {
    fn add_digits<T: Copy + Into<i64>>(&self, numbers: &[T], nulls: &[bool], is_null_safe: bool, codes: &mut [u64]) {
        let Self { min, len, stride } = *self;
        let compute_term = |number: T| {
            let digit = number.into().wrapping_sub(min) as u64;
            if digit < len { digit.wrapping_mul(stride) } else { NO_MATCH_CODE }
        };
        let null_term = if is_null_safe { len * stride } else { NO_MATCH_CODE };
        if nulls.is_empty() {
            for (code, &number) in codes.iter_mut().zip(numbers) {
                *code = code.saturating_add(compute_term(number));
            }
        } else {
            for ((code, &number), &is_null) in codes.iter_mut().zip(numbers).zip(nulls) {
                *code = code.saturating_add(if is_null { null_term } else { compute_term(number) });
            }
        }
    }
}

/// Mixes each of `values` into its row's code. Values that are equal as type `ty` have the same effect.
fn add_hashes(hasher: &RandomState, values: &Vector, ty: Type, is_null_safe: bool, codes: &mut [u64]) {
    let hash_value = |code: u64, value: Value| match value {
        Value::Text(text) => hasher.hash_one((code, &*text)),
        Value::Int(number) if ty.is_int() => hasher.hash_one((code, number)),
        Value::Boolean(boolean) => hasher.hash_one((code, boolean)),
        // Adding zero turns -0.0 into 0.0. Every NaN equals every other.
        _ if ty.is_floating_point() => hasher.hash_one((
            code,
            value.as_double().filter(|number| !number.is_nan()).map(|number| (number + 0.0).to_bits()),
        )),
        _ if ty.is_temporal() => hasher.hash_one((code, value.as_timestamp().map(|time| time.to_nanos()))),
        _ => hasher.hash_one((code, value.as_decimal().map(|number| number.strip_trailing_zeros().unscaled()))),
    };
    for (index, code) in codes.iter_mut().enumerate().filter(|(_, code)| **code != NO_MATCH_CODE) {
        *code = match &values.data {
            _ if values.is_null(index) && !is_null_safe => NO_MATCH_CODE,
            _ if values.is_null(index) => hasher.hash_one(*code) >> 1,
            VectorData::Text(texts) => hasher.hash_one((*code, texts[index])) >> 1,
            _ => hash_value(*code, values.get(index)) >> 1,
        };
    }
}

/// Binds the condition that the keys of `join` are equal, over all columns of both sides.
pub fn bind_key_equality(join: &Join) -> Residual {
    let [left, right] = [LEFT, RIGHT].map(|side| join.get_input_format(side));
    let schema = Schema::exact([&left.schema.columns[..], &right.schema.columns].concat());
    let mut projection = Projection::new(&Format { schema, ..left.clone() });
    let mut comparisons = Vec::new();
    for (key_index, &is_null_safe) in join.null_safe.iter().enumerate() {
        let operands = [(LEFT, 0), (RIGHT, left.schema.columns.len())].map(|(side, first_column)| {
            let key = join.keys[side][key_index];
            BoundExpr::Column(projection.add_column(first_column + key.column_index), ParseMode::As(key.ty()))
        });
        let comparison = if is_null_safe { Comparison::NULL_SAFE } else { Comparison::EQUAL };
        comparisons.push(BoundExpr::Compare(comparison, Box::new(operands)));
    }
    Residual::new(projection, BoundExpr::And(comparisons))
}
