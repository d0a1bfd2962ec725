//! The interface between the aggregation operators and the state of an aggregate function.

use std::ops::Range;
use std::rc::Rc;

use bumpalo::Bump;
use hpipe_core::error::{Error, Result};
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{Array, Type, Value, Vector};

/// The states of one aggregate call, indexed by group from 0.
///
/// ```text
/// rows ─ update_batch ─▶ states ─ serialize ─▶ records, sorted by key ─ merge_batch ─▶ states ─ evaluate ─▶ values
/// ```
///
/// A result must not depend on how the rows were divided among states, nor on the order of merging.
pub trait Accumulator: Send + Sync {
    /// Sets the number of groups, by truncating or by appending empty states. With `buffers_values`, it truncates only
    /// to 0.
    fn resize(&mut self, group_count: usize);

    fn memory_size(&self) -> usize;

    /// Adds one row's `arguments` to `group`. `row_ordinal` is the row's position in the input, and is greater than 0.
    fn add_row(&mut self, group: usize, arguments: &[Value], row_ordinal: u64);

    /// Adds row `i` of `arguments` to `groups[i]`, with `ordinals[i]`. Most accumulators override this
    /// with a vectorized loop.
    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], ordinals: &[u64]) {
        let mut row = Vec::new();
        for (index, &group) in groups.iter().enumerate() {
            row.clear();
            row.extend(arguments.iter().map(|values| values.get(index)));
            self.add_row(group as usize, &row, ordinals[index]);
        }
    }

    /// If false, the `ordinals` of `update_batch` may be empty.
    fn reads_ordinals(&self) -> bool {
        true
    }

    fn serialize(&self, group: usize, out: &mut Buffer);

    /// Merges each of `states`, which are serialized in `data`, into its group. Advances each `offset` past the bytes
    /// read, to the next aggregate's state.
    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]);

    fn evaluate(&self, group: usize) -> Result<Value<'_>>;

    /// Returns the results of `groups`, which have the type `ty`. They end before the first that is an error.
    fn evaluate_batch(&self, groups: Range<usize>, ty: Type) -> (Array, Option<Error>) {
        evaluate_each(self, groups, ty)
    }
}

/// The general implementation of `Accumulator::evaluate_batch`.
pub fn evaluate_each(
    accumulator: &(impl Accumulator + ?Sized),
    groups: Range<usize>,
    ty: Type,
) -> (Array, Option<Error>) {
    let arena = Bump::new();
    let mut values = Vector::with_len(ty, groups.len());
    for (row, group) in groups.enumerate() {
        match accumulator.evaluate(group) {
            Ok(value) => values.set(row, value, &arena),
            Err(error) => return (values.gather(&Vec::from_iter(0..row as u32)).into(), Some(error)),
        }
    }
    (values.into(), None)
}

/// The properties of an aggregate call that its accumulator depends on.
#[derive(Clone)]
pub struct Signature {
    /// The function name, without the " distinct" suffix.
    pub name: String,
    /// The first argument's type, after coercing an untyped numeric argument to an exact decimal.
    pub input_type: Type,
    /// `None` if the result is untyped.
    pub result_type: Option<Type>,
    /// False if the first argument is untyped.
    pub is_typed: bool,
    /// The constant argument after the per-row arguments, such as `true` in `first(x, true)`. NULL if there is none.
    pub constant_argument: Value<'static>,

    /// Whether an integer that overflows wraps around, as in Hive.
    pub wraps_on_overflow: bool,
    /// The text of the call, for error messages.
    pub source_text: String,
}

/// The offset of a partial record's next unread state, and the group to merge that state into.
pub struct SerializedState {
    pub group: u32,
    pub offset: u32,
}

/// The shared loop of `Accumulator::merge_batch`. `merge` must consume exactly one state from the start of its slice.
#[inline(always)]
pub fn for_each_serialized_state(
    data: &[u8],
    states: &mut [SerializedState],
    mut merge: impl FnMut(usize, &mut &[u8]),
) {
    for SerializedState { group, offset } in states {
        let mut serialized = &data[*offset as usize..];
        merge(*group as usize, &mut serialized);
        *offset = (data.len() - serialized.len()) as u32;
    }
}

/// The shared loop of `Accumulator::update_batch`: calls `add` with each non-NULL value and the state of its group.
#[inline(always)]
pub fn for_each_non_null<S, T>(
    states: &mut [S],
    groups: &[u32],
    values: &[T],
    nulls: &[bool],
    add: impl Fn(&mut S, &T),
) {
    /// States are prefetched if their total size exceeds this, since they no longer fit in the CPU cache.
    const PREFETCH_THRESHOLD_BYTES: usize = 256 << 10;
    const PREFETCH_DISTANCE: usize = 24;
    let rows = groups.iter().zip(values);
    if size_of_val(states) > PREFETCH_THRESHOLD_BYTES {
        let (initial_groups, mut upcoming_groups) = groups.split_at(PREFETCH_DISTANCE.min(groups.len()));
        initial_groups.iter().for_each(|&group| prefetch(states, group as usize));
        for (index, (&group, value)) in rows.enumerate() {
            upcoming_groups.split_off_first().inspect(|&&group| prefetch(states, group as usize));
            if nulls.get(index) != Some(&true) {
                add(&mut states[group as usize], value);
            }
        }
    } else if nulls.is_empty() {
        rows.for_each(|(&group, value)| add(&mut states[group as usize], value));
    } else {
        rows.zip(nulls)
            .filter(|(_, is_null)| !**is_null)
            .for_each(|((&group, value), _)| add(&mut states[group as usize], value));
    }
}
