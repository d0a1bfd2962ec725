//! Finds out whether a plan's rows are in a given order already, so that a sort can be skipped.

use hpipe_core::key::Key;

use crate::physical::{PhysicalOperator, PhysicalPlan};

impl PhysicalPlan {
    /// Whether a stable sort by `keys` would leave this plan's rows as they are. It is false if that is unknown.
    pub fn is_sorted_by(&self, keys: &[Key]) -> bool {
        match &self.operator {
            PhysicalOperator::Select(input, select) => {
                let map_key =
                    |key: &Key| Some(Key { column_index: select.find_source_column(key.column_index)?, ..*key });
                keys.iter().map(map_key).collect::<Option<Vec<_>>>().is_some_and(|keys| input.is_sorted_by(&keys))
            }
            PhysicalOperator::Aggregate { aggregation, is_input_sorted: false, .. } => {
                let output_keys =
                    aggregation.keys.iter().enumerate().map(|(column_index, key)| Key { column_index, ..*key });
                is_prefix(keys, &Vec::from_iter(output_keys))
            }
            _ => false,
        }
    }
}

/// Untyped keys are excluded because a sort checks them, and nested ones because their encodings differ.
fn is_prefix(keys: &[Key], order: &[Key]) -> bool {
    let get_order = |key: &Key| (key.column_index, key.declared_type, key.descending, key.nulls_first);
    (1..=order.len()).contains(&keys.len())
        && keys.iter().all(|key| key.declared_type.is_some_and(|ty| !ty.is_nested()))
        && keys.iter().zip(order).all(|(a, b)| get_order(a) == get_order(b))
}
