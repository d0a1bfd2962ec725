//! The aggregates that select one of their input values: min, max, first, last, min_by and max_by.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::mem::discriminant;
use std::rc::Rc;

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::runtime::buffer::{Buffer, read_varint};
use hpipe_core::value::{Type, Value, Vector, suggest_parse_hint};

use super::accumulator::{Accumulator, SerializedState, Signature, for_each_serialized_state};

#[derive(Clone, Copy, PartialEq)]
pub enum SelectionRule {
    Min,
    Max,
    First,
    Last,
}

/// A value, and the ordinal of the input row that it came from.
#[derive(Clone)]
struct Candidate {
    value: Value<'static>,
    row_ordinal: u64,
}

impl SelectionRule {
    #[inline]
    fn is_preferred(self, value: &Value, row_ordinal: u64, current: &Candidate) -> bool {
        let Candidate { value: current_value, row_ordinal: current_ordinal } = current;
        let ordinal_order = row_ordinal.cmp(current_ordinal);
        let order = match self {
            Self::First => ordinal_order,
            Self::Last => ordinal_order.reverse(),
            // Among equal values, such as 1.5 and 1.50, the one with the lowest row ordinal is selected.
            Self::Min => value.compare(current_value).unwrap_or(Ordering::Equal).then(ordinal_order),
            Self::Max => current_value.compare(value).unwrap_or(Ordering::Equal).then(ordinal_order),
        };
        order.is_lt()
    }
}

/// Selects one value per group by a `SelectionRule`. Implements first and last, and also min and max for the types that
/// `MinMaxAccumulator` does not support.
pub struct FirstLastAccumulator {
    /// Each group's selected value so far. Its `row_ordinal` is 0 if there is none yet.
    selected: Vec<Candidate>,
    /// By group, the values that cannot be compared with the selected one. They occur if an untyped column mixes
    /// numbers, times and text.
    incomparable: BTreeMap<usize, Vec<Candidate>>,
    source_text: String,
    text_bytes: usize,
    rule: SelectionRule,
    skips_nulls: bool,
}

impl FirstLastAccumulator {
    pub fn new(signature: &Signature, rule: SelectionRule, skips_nulls: bool) -> Self {
        let source_text = signature.source_text.clone();
        Self { selected: Vec::new(), incomparable: BTreeMap::new(), text_bytes: 0, rule, skips_nulls, source_text }
    }

    fn merge_state(&mut self, group: usize, serialized: &mut &[u8]) {
        for _ in 0..=read_varint(serialized) {
            let row_ordinal = read_varint(serialized);
            self.update_selected(group, &Value::read_binary(serialized), row_ordinal);
        }
    }

    /// Records a `value` that cannot be compared with the selected value of `group`. Of each type, the value that
    /// `rule` prefers is retained, so that the error message does not depend on the merge order.
    #[cold]
    fn record_incomparable(&mut self, group: usize, value: &Value, row_ordinal: u64) {
        let incomparable_values = self.incomparable.entry(group).or_default();
        match incomparable_values.iter_mut().find(|other| other.value.compare(value).is_some()) {
            Some(other) if self.rule.is_preferred(value, row_ordinal, other) => {
                *other = Candidate { value: value.to_static(), row_ordinal }
            }
            Some(_) => {}
            None => incomparable_values.push(Candidate { value: value.to_static(), row_ordinal }),
        }
    }

    #[inline]
    fn update_selected(&mut self, group: usize, value: &Value, row_ordinal: u64) {
        let current @ Candidate { value: current_value, row_ordinal: current_ordinal } = &self.selected[group];
        if row_ordinal == 0 || (self.skips_nulls && value.is_null()) {
            return;
        }
        let compares_values = matches!(self.rule, SelectionRule::Min | SelectionRule::Max);
        if compares_values
            && *current_ordinal > 0
            && discriminant(value) != discriminant(current_value)
            && value.compare(current_value).is_none()
        {
            return self.record_incomparable(group, value, row_ordinal);
        }
        if *current_ordinal == 0 || self.rule.is_preferred(value, row_ordinal, current) {
            self.text_bytes = self.text_bytes + estimate_heap_size(value) - estimate_heap_size(current_value);
            self.selected[group] = Candidate { value: value.to_static(), row_ordinal };
        }
    }
}

impl Accumulator for FirstLastAccumulator {
    fn resize(&mut self, group_count: usize) {
        self.selected.resize(group_count, Candidate { value: Value::Null, row_ordinal: 0 });
        self.incomparable.split_off(&group_count);
        self.text_bytes *= usize::from(group_count > 0);
    }

    fn memory_size(&self) -> usize {
        size_of_val(&self.selected[..]) + self.text_bytes
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], row_ordinal: u64) {
        self.update_selected(group, &arguments[0], row_ordinal);
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], ordinals: &[u64]) {
        let values = &arguments[0];
        groups
            .iter()
            .enumerate()
            .for_each(|(index, &group)| self.update_selected(group as usize, &values.get(index), ordinals[index]));
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        let incomparable_values = self.incomparable.get(&group).map_or(&[][..], Vec::as_slice);
        out.write_varint(incomparable_values.len() as u64);
        for Candidate { value, row_ordinal } in std::iter::once(&self.selected[group]).chain(incomparable_values) {
            out.write_varint(*row_ordinal);
            value.write_binary(out);
        }
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| self.merge_state(group, serialized));
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        let Some(incomparable_values) = self.incomparable.get(&group) else {
            return Ok(self.selected[group].value.as_borrowed());
        };
        let mut candidates: Vec<&Candidate> = incomparable_values.iter().chain([&self.selected[group]]).collect();
        candidates.sort_by_key(|Candidate { value, row_ordinal }| (!matches!(value, Value::Text(_)), *row_ordinal));
        let [first_text, second_text] =
            [0, 1].map(|index| candidates[index].value.as_borrowed().into_text().unwrap_or_default());
        let mut error = failure!(
            "{}: {} cannot be compared with {}",
            self.source_text,
            quote_value(&first_text),
            quote_value(&second_text)
        );
        if let Some(parse_hint) = suggest_parse_hint(Type::Double, &first_text) {
            error = error.hint(parse_hint);
        }
        Err(error.hint("to compare text, write cast(... as string)"))
    }
}

/// Implements min_by and max_by. `ordering` selects one row per group by the second argument, and `values` has the
/// first argument of that row.
pub struct MinMaxByAccumulator {
    ordering: FirstLastAccumulator,
    values: Vec<Value<'static>>,
    text_bytes: usize,
}

impl MinMaxByAccumulator {
    pub fn new_boxed(signature: &Signature, rule: SelectionRule) -> Box<dyn Accumulator> {
        Box::new(Self { ordering: FirstLastAccumulator::new(signature, rule, true), values: Vec::new(), text_bytes: 0 })
    }

    /// Calls `update_ordering`, and stores the result of `get_value` for `group` if that selects a different row.
    fn update_value<'a>(
        &mut self,
        group: usize,
        update_ordering: impl FnOnce(&mut FirstLastAccumulator),
        get_value: impl FnOnce() -> Value<'a>,
    ) {
        let previous_ordinal = self.ordering.selected[group].row_ordinal;
        update_ordering(&mut self.ordering);
        if self.ordering.selected[group].row_ordinal != previous_ordinal {
            let value = &get_value();
            self.text_bytes = self.text_bytes + estimate_heap_size(value) - estimate_heap_size(&self.values[group]);
            self.values[group] = value.to_static();
        }
    }
}

impl Accumulator for MinMaxByAccumulator {
    fn resize(&mut self, group_count: usize) {
        self.ordering.resize(group_count);
        self.values.resize(group_count, Value::Null);
        self.text_bytes *= usize::from(group_count > 0);
    }

    fn memory_size(&self) -> usize {
        self.ordering.memory_size() + size_of_val(&self.values[..]) + self.text_bytes
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], row_ordinal: u64) {
        self.update_value(
            group,
            |ordering| ordering.update_selected(group, &arguments[1], row_ordinal),
            || arguments[0].as_borrowed(),
        );
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], ordinals: &[u64]) {
        for (index, &group) in groups.iter().enumerate() {
            let (group, row_ordinal) = (group as usize, ordinals[index]);
            let update_ordering = |ordering: &mut FirstLastAccumulator| {
                ordering.update_selected(group, &arguments[1].get(index), row_ordinal)
            };
            self.update_value(group, update_ordering, || arguments[0].get(index));
        }
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        self.values[group].write_binary(out);
        self.ordering.serialize(group, out);
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| {
            let value = Value::read_binary(serialized);
            self.update_value(group, |ordering| ordering.merge_state(group, serialized), || value);
        });
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        self.ordering.evaluate(group).map(|_| self.values[group].as_borrowed())
    }
}

fn estimate_heap_size(value: &Value) -> usize {
    const ALLOCATION_OVERHEAD_BYTES: usize = 16;
    if let Value::Text(text) = value { text.len() + ALLOCATION_OVERHEAD_BYTES } else { 0 }
}
