//! The accumulators of the aggregate functions count, sum and avg.

use std::ops::Range;
use std::rc::Rc;

use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::runtime::buffer::{Buffer, read_varint};
use hpipe_core::value::{Array, Decimal64, MAX_PRECISION, Type, Value, Vector, VectorData};

use super::accumulator::{
    Accumulator, SerializedState, Signature, evaluate_each, for_each_non_null, for_each_serialized_state,
};
use super::exact_sum::{Base, Sum};
use super::subtotals::{compute_integer_subtotals, compute_subtotals};

pub struct CountAccumulator(Vec<u64>);

impl CountAccumulator {
    pub fn new_boxed(_: Signature) -> Box<dyn Accumulator> {
        Box::new(Self(Vec::new()))
    }
}

impl Accumulator for CountAccumulator {
    fn resize(&mut self, group_count: usize) {
        self.0.resize(group_count, 0);
    }

    fn memory_size(&self) -> usize {
        size_of_val(&self.0[..])
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], _: u64) {
        self.0[group] += u64::from(!arguments.iter().any(Value::is_null));
    }

    fn reads_ordinals(&self) -> bool {
        false
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], _: &[u64]) {
        for_each_non_null(
            &mut self.0,
            groups,
            groups,
            &Vector::union_null_masks(arguments.iter().map(Rc::as_ref)),
            |count, _| *count += 1,
        );
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        out.write_varint(self.0[group]);
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| self.0[group] += read_varint(serialized));
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        Ok(Value::Int(self.0[group] as i64))
    }

    fn evaluate_batch(&self, groups: Range<usize>, _: Type) -> (Array, Option<Error>) {
        (Vector::new(self.0[groups].iter().map(|&count| count as i64).collect(), Vec::new()).into(), None)
    }
}

pub fn infer_sum_type(signature: &Signature) -> Type {
    match signature.input_type {
        Type::Decimal(_) => Type::UNBOUNDED_DECIMAL,
        input_type if input_type.is_int() => Type::BigInt,
        _ => Type::Double,
    }
}

/// As in Hive, the average of a decimal has a scale that is larger by 4.
pub fn infer_average_type(signature: &Signature) -> Type {
    match signature.input_type {
        Type::Decimal(Some((precision, scale))) => {
            Type::Decimal(Some((MAX_PRECISION, (scale + 4).min(MAX_PRECISION - (precision - scale)))))
        }
        _ => Type::Double,
    }
}

pub struct SumAccumulator {
    sums: Vec<Sum>,
    base: Base,
    is_average: bool,
    result_type: Type,
    wraps_on_overflow: bool,
    source_text: String,
}

impl SumAccumulator {
    pub fn new_boxed(signature: Signature, is_average: bool) -> Box<dyn Accumulator> {
        let base = if signature.input_type.is_floating_point() { Base::Two } else { Base::Ten };
        let result_type = signature.result_type.expect("a sum and an average have a type");
        Box::new(Self {
            sums: Vec::new(),
            base,
            is_average,
            result_type,
            wraps_on_overflow: signature.wraps_on_overflow,
            source_text: signature.source_text,
        })
    }
}

impl Accumulator for SumAccumulator {
    fn resize(&mut self, group_count: usize) {
        self.sums.resize_with(group_count, || Sum::new(self.base));
    }

    fn memory_size(&self) -> usize {
        size_of_val(&self.sums[..])
    }

    #[inline]
    fn add_row(&mut self, group: usize, arguments: &[Value], _: u64) {
        let sum = &mut self.sums[group];
        match self.base {
            Base::Two => {
                if let Some(number) = arguments[0].as_double() {
                    sum.add_double(number);
                }
            }
            Base::Ten => {
                if let Some(number) = arguments[0].as_decimal() {
                    sum.add_decimal(number.unscaled(), number.scale());
                }
            }
        }
    }

    fn reads_ordinals(&self) -> bool {
        false
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], _: &[u64]) {
        let values = &arguments[0];
        let sums = &mut self.sums[..];
        let nulls = &values.nulls[..];
        match &values.data {
            VectorData::Double(numbers)
                if self.base == Base::Two
                    && nulls.is_empty()
                    && numbers.len() > 4 * sums.len()
                    && let Some(subtotals) = compute_subtotals(numbers, groups, sums.len()) =>
            {
                sums.iter_mut()
                    .zip(subtotals)
                    .for_each(|(sum, (parts, value_count))| sum.add_subtotal(parts, value_count))
            }
            _ if self.base == Base::Two => {
                for_each_non_null(sums, groups, &values.elements(), nulls, |sum, &number| sum.add_double(number))
            }
            VectorData::Decimal64(numbers)
                if nulls.is_empty()
                    && numbers.len() > 16 * sums.len()
                    && let Some((scale, value_bits)) = values.measure_exact_numbers()
                    && let unscaled_values = numbers.iter().map(|number| number.unscaled)
                    && let Some(subtotals) =
                        compute_integer_subtotals(unscaled_values, value_bits, groups, sums.len()) =>
            {
                sums.iter_mut()
                    .zip(subtotals)
                    .for_each(|(sum, (digits, count))| sum.add_decimal_subtotal(digits, scale, count))
            }
            VectorData::Int(numbers) => {
                for_each_non_null(sums, groups, numbers, nulls, |sum, &number| sum.add_decimal(number.into(), 0))
            }
            VectorData::Decimal64(numbers) => for_each_non_null(sums, groups, numbers, nulls, |sum, number| {
                sum.add_decimal(number.unscaled.into(), number.scale)
            }),
            _ => for_each_non_null(sums, groups, &values.elements::<Value>(), nulls, |sum, value| {
                if let Some(number) = value.as_decimal() {
                    sum.add_decimal(number.unscaled(), number.scale());
                }
            }),
        }
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        self.sums[group].serialize(self.base, out);
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| self.sums[group].merge(self.base, serialized));
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        let sum = &self.sums[group];
        let create_overflow_error = |limit: &str, wider_type: &str| {
            failure!("{} does not fit in {limit}; cast the values to {wider_type}", self.source_text)
        };
        let to_decimal = || sum.to_decimal().ok_or_else(|| create_overflow_error("38 digits", "double"));
        let divisor = if self.is_average { sum.count() as f64 } else { 1.0 };
        Ok(match self.result_type {
            _ if sum.count() == 0 => Value::Null,
            Type::Double if self.base == Base::Two => Value::Double(sum.binary_sum_to_double() / divisor),
            Type::Double => Value::Double(sum.decimal_sum_to_double() / divisor),
            Type::BigInt if self.wraps_on_overflow => Value::Int(to_decimal()?.unscaled() as i64),
            Type::BigInt => Value::Int(
                to_decimal()?.unscaled().try_into().map_err(|_| create_overflow_error("a bigint", "decimal(38,0)"))?,
            ),
            Type::Decimal(Some((_, scale))) if self.is_average => Value::Decimal(
                to_decimal()?
                    .checked_div((sum.count() as i64).into(), scale)
                    .ok_or_else(|| create_overflow_error("38 digits", "double"))?,
            ),
            _ => Value::Decimal(to_decimal()?),
        })
    }

    fn evaluate_batch(&self, groups: Range<usize>, ty: Type) -> (Array, Option<Error>) {
        let sums = &self.sums[groups.clone()];
        let to_decimal =
            |sum: &Sum| sum.to_i64(Base::Ten).map(|(unscaled, scale)| Decimal64 { unscaled, scale: scale as u8 });
        let is_exact_sum =
            self.base == Base::Ten && !self.is_average && matches!(ty, Type::BigInt | Type::Decimal(Some(_)));
        let Some(totals) = is_exact_sum.then(|| sums.iter().map(to_decimal).collect::<Option<Vec<_>>>()).flatten()
        else {
            return evaluate_each(self, groups, ty);
        };
        let has_null = sums.iter().any(|sum| sum.count() == 0);
        let nulls = if has_null { sums.iter().map(|sum| sum.count() == 0).collect() } else { Vec::new() };
        let values = match ty {
            Type::BigInt => Vector::new(totals.iter().map(|total| total.unscaled).collect(), nulls),
            _ => Vector::new(totals, nulls),
        };
        (values.into(), None)
    }
}
