//! Evaluates a condition on text once for each entry of a dictionary, such as a Parquet dictionary or a join's build
//! side, instead of once for each row.

use foldhash::HashMap;
use hpipe_core::row::Dictionary;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::value::{Vector, find_true_indices};

use crate::chunk::{Chunk, EvalResult};

/// The states of a dictionary entry.
const UNKNOWN: u8 = 0;
const PENDING: u8 = 1;
const NULL: u8 = 2;
const FALSE: u8 = 3;
const TRUE: u8 = 4;

/// One worker's results, by the address of the condition.
#[derive(Default)]
pub struct ConditionMemos {
    memos: HashMap<usize, (Dictionary, Vec<u8>)>,
    used_bytes: usize,
    pub max_bytes: usize,
}

impl ConditionMemos {
    /// Removes the memo of the condition `address`. Returns it if it is for `dictionary`, and otherwise a new one if that
    /// fits.
    fn take_memo(&mut self, address: usize, dictionary: Dictionary) -> Option<Vec<u8>> {
        let previous = self.memos.remove(&address);
        self.used_bytes -= previous.as_ref().map_or(0, |(_, states)| states.len());
        match previous {
            Some((previous_dictionary, states)) if previous_dictionary == dictionary => Some(states),
            _ => (self.used_bytes + dictionary.len <= self.max_bytes).then(|| vec![UNKNOWN; dictionary.len]),
        }
    }
}

/// Evaluates a condition that depends only on `column`. `address` identifies it, and `evaluate` computes it for a chunk.
pub fn evaluate_memoized<'a>(
    (address, column): (usize, usize),
    chunk: &Chunk<'a, '_>,
    evaluate: impl Fn(&Chunk<'a, '_>) -> EvalResult<Vector<'a>>,
) -> EvalResult<Vector<'a>> {
    let Some((dictionary, indices)) = chunk.read_dictionary_indices(column) else { return evaluate(chunk) };
    let Some(mut memo) = chunk.memos.borrow_mut().take_memo(address, dictionary) else { return evaluate(chunk) };
    let look_up = |memo: &[u8]| Vec::from_iter(indices.iter().map(|&index| memo[index as usize]));
    let mut states = look_up(&memo);
    if states.contains(&UNKNOWN) {
        record_code_path("conditions on a dictionary");
        let is_first_occurrence = |&index: &u32| {
            let is_unknown = memo[index as usize] == UNKNOWN;
            memo[index as usize] |= u8::from(is_unknown) * PENDING;
            is_unknown
        };
        let positions = find_true_indices(&Vec::from_iter(indices.iter().map(is_first_occurrence)));
        let results = chunk.with_selection(&positions, &evaluate)?;
        for (result_index, (&position, is_true)) in positions.iter().zip(results.to_mask(true)).enumerate() {
            memo[indices[position as usize] as usize] =
                if results.is_null(result_index) { NULL } else { FALSE + u8::from(is_true) };
        }
        states = look_up(&memo);
    }
    let mut memos = chunk.memos.borrow_mut();
    memos.used_bytes += memo.len();
    memos.memos.insert(address, (dictionary, memo));
    let to_mask = |expected: u8| Vec::from_iter(states.iter().map(|&state| state == expected));
    Ok(Vector::new(to_mask(TRUE), if states.contains(&NULL) { to_mask(NULL) } else { Vec::new() }))
}
