//! min and max for text, with the values of all groups in one buffer.

use std::cmp::Ordering;
use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::buffer::{Buffer, read_varint};
use hpipe_core::value::{Value, Vector, compare_text};

use super::accumulator::{Accumulator, SerializedState, for_each_serialized_state};
use super::min_max_first_last::SelectionRule;

/// The distance in rows at which a group's text is prefetched. Its slot is prefetched at twice this distance.
const PREFETCH_DISTANCE: usize = 12;

/// The part of the buffer that a group owns. `capacity` is 0 until the group has a value.
#[derive(Clone, Copy, Default)]
struct Slot {
    start: usize,
    len: u32,
    capacity: u32,
}

pub struct TextMinMaxAccumulator {
    slots: Vec<Slot>,
    bytes: Vec<u8>,
    /// The order of a value that replaces the selected one.
    preferred_order: Ordering,
}

impl TextMinMaxAccumulator {
    pub fn new(rule: SelectionRule) -> Self {
        let preferred_order = if rule == SelectionRule::Max { Ordering::Greater } else { Ordering::Less };
        Self { slots: Vec::new(), bytes: Vec::new(), preferred_order }
    }

    #[inline(always)]
    fn get_text(&self, group: usize) -> Option<&[u8]> {
        let slot = self.slots[group];
        (slot.capacity > 0).then(|| &self.bytes[slot.start..][..slot.len as usize])
    }

    #[inline(always)]
    fn update_text(&mut self, group: usize, text: &[u8]) {
        if self.get_text(group).is_some_and(|selected| compare_text(text, selected) != self.preferred_order) {
            return;
        }
        let slot = &mut self.slots[group];
        slot.len = text.len() as u32;
        if slot.len.max(1) > slot.capacity {
            // Doubling keeps a group's abandoned parts smaller than its current one.
            slot.capacity = slot.len.max(1).next_multiple_of(8).max(2 * slot.capacity);
            slot.start = self.bytes.len();
            self.bytes.resize(slot.start + slot.capacity as usize, 0);
        }
        self.bytes[slot.start..][..text.len()].copy_from_slice(text);
    }
}

impl Accumulator for TextMinMaxAccumulator {
    fn resize(&mut self, group_count: usize) {
        if group_count < self.slots.len() {
            let ends = self.slots[..group_count].iter().map(|slot| slot.start + slot.capacity as usize);
            self.bytes.truncate(ends.max().unwrap_or(0));
        }
        self.slots.resize(group_count, Slot::default());
    }

    fn memory_size(&self) -> usize {
        size_of_val(&self.slots[..]) + self.bytes.len()
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], _: u64) {
        if let Some(text) = arguments[0].as_borrowed().into_text() {
            self.update_text(group, &text);
        }
    }

    fn reads_ordinals(&self) -> bool {
        false
    }

    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], _: &[u64]) {
        for (index, &group) in groups.iter().enumerate() {
            if let Some(&later_group) = groups.get(index + 2 * PREFETCH_DISTANCE) {
                prefetch(&self.slots, later_group as usize);
                prefetch(&self.bytes, self.slots[groups[index + PREFETCH_DISTANCE] as usize].start);
            }
            if let Some(text) = arguments[0].get_text(index) {
                self.update_text(group as usize, &text);
            }
        }
    }

    /// Writes the length plus 1 and the text, or 0 if there is none.
    fn serialize(&self, group: usize, out: &mut Buffer) {
        let text = self.get_text(group);
        out.write_varint(text.map_or(0, |text| text.len() as u64 + 1));
        out.extend(text.unwrap_or_default());
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| {
            if let Some(len) = read_varint(serialized).checked_sub(1) {
                self.update_text(group, serialized.split_off(..len as usize).expect("the state has its text"));
            }
        });
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        Ok(self.get_text(group).map_or(Value::Null, |text| Value::Text(text.into())))
    }
}
