//! `percentile` and `median`, which hold all of a group's values.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::sync::Mutex;

use hpipe_core::error::Result;
use hpipe_core::runtime::buffer::{Buffer, read_length_prefixed};
use hpipe_core::runtime::lock;
use hpipe_core::usage;
use hpipe_core::value::json::Json;
use hpipe_core::value::nested::write_list;
use hpipe_core::value::{Type, Value, Vector, flip_negative_bits, parse_number};

use super::accumulator::{Accumulator, SerializedState, Signature, for_each_non_null, for_each_serialized_state};

pub struct PercentileAccumulator {
    groups: Vec<Vec<f64>>,
    value_count: usize,
    fractions: Vec<f64>,
    is_array: bool,
    /// Whether the result is one of the values, and not interpolated between two.
    is_discrete: bool,
    /// For a window that grows row by row: the last group that was evaluated, and one heap pair for each fraction.
    running_state: Mutex<Option<(usize, Vec<RunningPercentile>)>>,
}

impl PercentileAccumulator {
    /// Returns the requested fractions and whether the argument was an array. Returns `None` if any fraction is not a
    /// number from 0 to 1.
    fn parse_fractions(signature: &Signature) -> Option<(Vec<f64>, bool)> {
        let (fractions, is_array) = match &signature.constant_argument {
            _ if signature.name == "median" => (vec![0.5], false),
            Value::Text(array) => (
                Json::parse(array)
                    .ok()?
                    .elements()?
                    .map(|item| parse_number(item.0)?.as_double())
                    .collect::<Option<_>>()?,
                true,
            ),
            scalar => (vec![scalar.as_double()?], false),
        };
        fractions.iter().all(|fraction| (0.0..=1.0).contains(fraction)).then_some((fractions, is_array))
    }

    pub fn infer_type(signature: &Signature) -> Result<Option<Type>> {
        let (_, is_array) = Self::parse_fractions(signature)
            .ok_or_else(|| usage!("{} needs a fraction from 0 to 1, or an array of them", signature.name))?;
        Ok(Some(if is_array { Type::Array(&Type::Double) } else { Type::Double }))
    }

    /// A group that is evaluated twice in a row is a growing window, so only its new values are examined.
    fn compute_percentiles(&self, group: usize) -> Vec<f64> {
        let values = &self.groups[group];
        if self.is_discrete {
            let mut values: Vec<f64> = values.iter().copied().map(canonicalize_nan).collect();
            let select_value = |fraction: &f64| {
                // This is Hive's index. Standard SQL has ceil(fraction * count) - 1.
                let index = (fraction * (values.len() - 1) as f64).ceil() as usize;
                *values.select_nth_unstable_by(index, f64::total_cmp).1
            };
            return self.fractions.iter().map(select_value).collect();
        }
        let mut running_state = lock(&self.running_state);
        if let Some((_, heaps)) = running_state.as_mut().filter(|(last_group, _)| *last_group == group) {
            heaps.resize_with(self.fractions.len(), RunningPercentile::default);
            return heaps
                .iter_mut()
                .zip(&self.fractions)
                .map(|(percentile, &fraction)| percentile.update(values, fraction))
                .collect();
        }
        *running_state = Some((group, Vec::new()));
        let mut values: Vec<f64> = values.iter().copied().map(canonicalize_nan).collect();
        self.fractions.iter().map(|&fraction| compute_percentile(&mut values, fraction)).collect()
    }

    pub fn new_boxed(signature: Signature) -> Box<dyn Accumulator> {
        let (fractions, is_array) = Self::parse_fractions(&signature).unwrap_or_default();
        Box::new(Self {
            groups: Vec::new(),
            value_count: 0,
            fractions,
            is_array,
            is_discrete: signature.name == "percentile_disc",
            running_state: Mutex::default(),
        })
    }
}

/// NaN sorts after every number, whatever its sign.
fn canonicalize_nan(number: f64) -> f64 {
    if number.is_nan() { f64::NAN } else { number }
}

fn compute_percentile(values: &mut [f64], fraction: f64) -> f64 {
    let position = fraction * (values.len() - 1) as f64;
    let (_, &mut lower, higher_values) = values.select_nth_unstable_by(position as usize, f64::total_cmp);
    interpolate(position, lower, || higher_values.iter().copied().min_by(f64::total_cmp))
}

impl Accumulator for PercentileAccumulator {
    fn resize(&mut self, group_count: usize) {
        lock(&self.running_state).take_if(|(group, _)| *group >= group_count);
        self.groups.resize_with(group_count, Vec::new);
        self.value_count *= usize::from(group_count > 0);
    }

    /// Assumes that a growing `Vec` has a capacity of 1.5 times its length.
    fn memory_size(&self) -> usize {
        size_of_val(&self.groups[..]) + self.value_count * size_of::<f64>() / 2 * 3
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], _: u64) {
        self.groups[group].extend(arguments[0].as_double());
        self.value_count += 1;
    }

    fn reads_ordinals(&self) -> bool {
        false
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], _: &[u64]) {
        for_each_non_null(
            &mut self.groups,
            groups,
            &arguments[0].elements::<f64>(),
            &arguments[0].nulls,
            |values, &number| values.push(number),
        );
        self.value_count += groups.len();
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        out.write_length_prefixed(bytemuck::cast_slice(&self.groups[group]));
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| {
            self.groups[group]
                .extend(read_length_prefixed(serialized).as_chunks().0.iter().map(|&bytes| f64::from_ne_bytes(bytes)))
        });
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        if self.groups[group].is_empty() {
            return Ok(Value::Null);
        }
        let results = self.compute_percentiles(group);
        if !self.is_array {
            return Ok(Value::Double(results[0]));
        }
        let mut array = Buffer::default();
        write_list(*b"[]", results, &mut array, |result, out| {
            Value::Double(result).print(out);
            Ok(())
        })?;
        Ok(Value::Text(array.to_vec().into()))
    }
}

/// Interpolates linearly between the two values nearest to `position`, as in Hive.
fn interpolate(position: f64, lower: f64, find_higher: impl FnOnce() -> Option<f64>) -> f64 {
    match (position.fract() != 0.0).then(find_higher).flatten() {
        Some(higher) if higher != lower => (position.ceil() - position) * lower + position.fract() * higher,
        _ => lower,
    }
}

/// The values of a growing list, split at a percentile.
#[derive(Default)]
struct RunningPercentile {
    lower: BinaryHeap<i64>,
    higher: BinaryHeap<Reverse<i64>>,
}

impl RunningPercentile {
    /// Returns the percentile of `values`, which must start with those of the previous call.
    fn update(&mut self, values: &[f64], fraction: f64) -> f64 {
        for &value in &values[self.lower.len() + self.higher.len()..] {
            self.lower.push(flip_negative_bits(canonicalize_nan(value).to_bits() as i64));
            self.higher.extend(self.lower.pop().map(Reverse));
        }
        let position = fraction * (values.len() - 1) as f64;
        while self.lower.len() <= position as usize
            && let Some(Reverse(key)) = self.higher.pop()
        {
            self.lower.push(key);
        }
        let to_number = |key: i64| f64::from_bits(flip_negative_bits(key) as u64);
        let lower = self.lower.peek().map_or(f64::NAN, |&key| to_number(key));
        interpolate(position, lower, || self.higher.peek().map(|&Reverse(key)| to_number(key)))
    }
}
