//! The non-NULL constants of an IN list.

use std::cmp::Ordering;

use bumpalo::Bump;
use foldhash::HashSet;
use hpipe_core::value::{Value, Vector, VectorData};

use crate::compare::Comparison;

/// Up to this many constants, one vectorized comparison per constant is faster than a lookup per row.
const MAX_LINEAR_SEARCH_LEN: usize = 12;

pub struct ConstantSet {
    pub sorted_values: Vec<Value<'static>>,
    /// The values, if all are integers and they are too many for a linear search.
    integers: Option<HashSet<i64>>,
    /// Likewise for text.
    texts: Option<HashSet<Vec<u8>>>,
}

impl ConstantSet {
    pub fn new(mut values: Vec<Value<'static>>) -> Self {
        values.sort_by(|a, b| a.compare(b).unwrap_or(Ordering::Equal));
        let get_integer = |value: &Value| if let Value::Int(number) = *value { Some(number) } else { None };
        let get_text = |value: &Value| if let Value::Text(text) = value { Some(text.to_vec()) } else { None };
        let is_hashed = values.len() > MAX_LINEAR_SEARCH_LEN;
        Self {
            integers: is_hashed.then(|| values.iter().map(get_integer).collect()).flatten(),
            texts: is_hashed.then(|| values.iter().map(get_text).collect()).flatten(),
            sorted_values: values,
        }
    }

    /// Returns whether the set contains each of `subject`. The result for a NULL is unspecified.
    pub fn test_membership<'a>(&self, subject: &Vector<'a>, arena: &'a Bump) -> Vec<bool> {
        match (&subject.data, &self.integers, &self.texts) {
            _ if self.sorted_values.len() <= MAX_LINEAR_SEARCH_LEN => {
                let mut match_mask = vec![false; subject.len()];
                for member in &self.sorted_values {
                    let mask = Comparison::EQUAL.apply(subject, &Vector::from_constant(member, 1, arena));
                    match_mask
                        .iter_mut()
                        .zip(&*mask.elements::<bool>())
                        .for_each(|(is_match, is_equal)| *is_match |= is_equal);
                }
                match_mask
            }
            (VectorData::Int(numbers), Some(members), _) => {
                numbers.iter().map(|number| members.contains(number)).collect()
            }
            (VectorData::Text(texts), _, Some(members)) => texts.iter().map(|&text| members.contains(text)).collect(),
            _ => {
                let contains = |value: Value| {
                    self.sorted_values
                        .binary_search_by(|member| member.compare(&value).unwrap_or(Ordering::Less))
                        .is_ok()
                };
                (0..subject.len()).map(|index| contains(subject.get(index))).collect()
            }
        }
    }
}
