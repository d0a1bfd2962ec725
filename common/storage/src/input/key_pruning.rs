//! Skips the partitions and row groups that a join's runtime filter excludes.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::value::{self, Type, Value};
use hpipe_expr::{Expr, IntSet};

use super::Input;

impl Input {
    /// Lets the reader skip rows whose integer `column` is not in `keys`. Call it before the input is read.
    pub fn prune_by_keys(&mut self, column: usize, keys: &IntSet) {
        match column.checked_sub(self.layout.data_column_count) {
            Some(partition_index) => self.retain_sources(|source| match &source.partition[partition_index] {
                Some(text) if let Some(Value::Int(number)) = value::parse(Type::BigInt, text) => {
                    keys.test_membership(&[number])[0]
                }
                text => text.is_some(),
            }),
            // Pruning is optional, so a condition that would exceed the size limit of an expression stays as it is.
            None => {
                if let Ok(condition) = add_range_condition(self.layout.condition.clone(), column, keys) {
                    Arc::make_mut(&mut self.layout).condition = condition;
                }
            }
        }
    }
}

fn add_range_condition(condition: Option<Expr>, column: usize, keys: &IntSet) -> Result<Option<Expr>> {
    let mut conjuncts = condition.map_or_default(|condition| condition.into_operands("and"));
    for (operator, bound) in [(">=", keys.min), ("<=", keys.max)] {
        conjuncts.push(Expr::call(operator, vec![Expr::column_index(column), Expr::literal(Value::Int(bound))])?);
    }
    Expr::conjunction(conjuncts)
}
