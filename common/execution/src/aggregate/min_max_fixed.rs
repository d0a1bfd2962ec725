//! min and max for the types whose values map to integers: integers, doubles, decimals with a scale, dates and timestamps.

use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::runtime::buffer::{Buffer, read_varint};
use hpipe_core::value::{Decimal, Timestamp, Type, Value, Vector, VectorData, flip_negative_bits};

use super::accumulator::{Accumulator, SerializedState, Signature, for_each_non_null, for_each_serialized_state};
use super::min_max_first_last::{FirstLastAccumulator, SelectionRule};
use super::min_max_text::TextMinMaxAccumulator;

/// The state of a group with no value. No key has this magnitude, since a decimal has at most 38 digits.
const NO_KEY: i128 = i128::MAX;

/// Each value is mapped to a key, such that the value to return has the minimum key.
pub struct MinMaxAccumulator {
    min_keys: Vec<i128>,
    ty: Type,
    /// XORed with each key: all ones for max, which reverses the order, and 0 for min.
    invert_mask: i128,
}

impl MinMaxAccumulator {
    pub fn new_boxed(signature: &Signature, rule: SelectionRule) -> Box<dyn Accumulator> {
        let ty = signature.input_type;
        if signature.is_typed && matches!(ty, Type::String | Type::Varchar(_) | Type::Binary) {
            return Box::new(TextMinMaxAccumulator::new(rule));
        }
        if !ty.is_int() && !matches!(ty, Type::Double | Type::Decimal(Some(_)) | Type::Date | Type::Timestamp) {
            return Box::new(FirstLastAccumulator::new(signature, rule, true));
        }
        Box::new(Self { min_keys: Vec::new(), ty, invert_mask: -i128::from(rule == SelectionRule::Max) })
    }

    #[inline(always)]
    fn update_keys<T>(&mut self, groups: &[u32], elements: &[T], nulls: &[bool], encode: impl Fn(&T) -> i128) {
        let invert_mask = self.invert_mask;
        for_each_non_null(&mut self.min_keys, groups, elements, nulls, |min_key, element| {
            *min_key = (encode(element) ^ invert_mask).min(*min_key);
        });
    }

    fn encode_value(&self, value: &Value) -> Option<i128> {
        match (self.ty, value) {
            (Type::Double, _) => value.as_double().map(encode_double),
            (Type::Timestamp, _) => value.as_timestamp().map(encode_timestamp),
            (Type::Decimal(Some((_, scale))), _) => value
                .as_decimal()
                .map(|number| number.with_scale(scale).expect("a decimal fits the scale of its type").unscaled()),
            (_, &Value::Int(number)) => Some(number.into()),
            (_, &Value::Date(days)) => Some(days.into()),
            _ => None,
        }
    }
}

/// NaN sorts after every number, regardless of its sign.
#[inline(always)]
fn encode_double(number: f64) -> i128 {
    flip_negative_bits(if number.is_nan() { f64::NAN } else { number }.to_bits() as i64).into()
}

#[inline(always)]
fn encode_timestamp(time: Timestamp) -> i128 {
    i128::from(time.seconds) << u32::BITS | i128::from(time.nanos)
}

impl Accumulator for MinMaxAccumulator {
    fn resize(&mut self, group_count: usize) {
        self.min_keys.resize(group_count, NO_KEY);
    }

    fn memory_size(&self) -> usize {
        size_of_val(&self.min_keys[..])
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], _: u64) {
        if let Some(key) = self.encode_value(&arguments[0]) {
            self.min_keys[group] = self.min_keys[group].min(key ^ self.invert_mask);
        }
    }

    fn reads_ordinals(&self) -> bool {
        false
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], _: &[u64]) {
        let values = &arguments[0];
        let nulls = &values.nulls;
        match (&values.data, self.ty) {
            (_, Type::Double) => self.update_keys(groups, &values.elements(), nulls, |&number| encode_double(number)),
            (VectorData::Int(numbers), ty) if ty.is_int() => {
                self.update_keys(groups, numbers, nulls, |&number| number.into())
            }
            (VectorData::Date(days), Type::Date) => self.update_keys(groups, days, nulls, |&day| day.into()),
            (VectorData::Timestamp(times), Type::Timestamp) => {
                self.update_keys(groups, times, nulls, |&time| encode_timestamp(time))
            }
            (VectorData::Decimal64(numbers), Type::Decimal(Some((_, scale))))
                if numbers.iter().enumerate().all(|(index, number)| number.scale == scale || values.is_null(index)) =>
            {
                self.update_keys(groups, numbers, nulls, |number| number.unscaled.into())
            }
            _ => (0..).zip(groups).for_each(|(index, &group)| self.add_row(group as usize, &[values.get(index)], 1)),
        }
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        let key = self.min_keys[group] ^ self.invert_mask;
        // The high word of most keys is -1 or 0, and the offset makes its varint one byte.
        out.write_varints([((key >> u64::BITS) as u64).wrapping_add(1), key as u64]);
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| {
            let high_word = read_varint(serialized).wrapping_sub(1);
            let key = i128::from(high_word) << u64::BITS | i128::from(read_varint(serialized));
            self.min_keys[group] = self.min_keys[group].min(key ^ self.invert_mask);
        });
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        let key = self.min_keys[group] ^ self.invert_mask;
        Ok(match self.ty {
            _ if self.min_keys[group] == NO_KEY => Value::Null,
            Type::Double => Value::Double(f64::from_bits(flip_negative_bits(key as i64) as u64)),
            Type::Decimal(Some((_, scale))) => {
                Value::Decimal(Decimal::new(key, scale).expect("the key is that of a decimal"))
            }
            Type::Date => Value::Date(key as i32),
            Type::Timestamp => Value::Timestamp(Timestamp { seconds: (key >> u32::BITS) as i64, nanos: key as u32 }),
            _ => Value::Int(key as i64),
        })
    }
}
