//! Comparisons of two vectors.

use std::cmp::Ordering;

use hpipe_core::value::{Decimal, Decimal64, Element, MAX_PRECISION, Timestamp, Value, Vector, VectorData};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    /// The result if the left operand is less than, equal to and greater than the right one.
    result_by_ordering: [bool; 3],
    is_null_safe: bool,
}

impl Comparison {
    pub const EQUAL: Self = Self { result_by_ordering: [false, true, false], is_null_safe: false };
    pub const NULL_SAFE: Self = Self { is_null_safe: true, ..Self::EQUAL };

    pub fn from_name(name: &str) -> Option<Self> {
        let result_by_ordering = match name {
            "<=>" => return Some(Self::NULL_SAFE),
            "!=" => [true, false, true],
            "=" | "<" | "<=" | ">" | ">=" => ['<', '=', '>'].map(|symbol| name.contains(symbol)),
            _ => return None,
        };
        Some(Self { result_by_ordering, is_null_safe: false })
    }

    #[inline(always)]
    pub fn is_satisfied_by(self, order: Ordering) -> bool {
        self.result_by_ordering[(order as i8 + 1) as usize]
    }

    /// Whether the operator is `=`, `!=` or `<=>`, which need no ordering.
    pub fn is_equality(self) -> bool {
        self.result_by_ordering[0] == self.result_by_ordering[2]
    }

    /// Compares `a` and `b` element-wise. `b` may instead have a single non-NULL element, which is broadcast to all
    /// rows.
    pub fn apply<'a>(self, a: &Vector<'a>, b: &Vector<'a>) -> Vector<'a> {
        let mut mask = match (&a.data, &b.data) {
            (VectorData::Int(left), VectorData::Int(right)) => self.compare_integers(left, right, |number| number),
            (VectorData::Date(left), VectorData::Date(right)) => self.compare_integers(left, right, i64::from),
            (VectorData::Text(_), VectorData::Text(_)) if self.is_equality() => {
                // Most unequal strings differ in length or first byte, and testing those first avoids a `memcmp` call.
                let is_equal =
                    |a: &[u8], b: &[u8]| ((a.len() == b.len()) & (a.first() == b.first())) && (a.len() < 2 || a == b);
                self.compare_elements(a, b, |a: &&[u8], b| true.cmp(&is_equal(a, b)))
            }
            (VectorData::Text(_), VectorData::Text(_)) => self.compare_elements(a, b, <&[u8]>::cmp),
            (VectorData::Date(_) | VectorData::Timestamp(_), VectorData::Date(_) | VectorData::Timestamp(_)) => {
                self.compare_elements(a, b, Timestamp::cmp)
            }
            (VectorData::Decimal64(numbers), VectorData::Int(_) | VectorData::Decimal64(_))
                if let Some(right) = align_scales(numbers, b) =>
            {
                self.compare_integers(numbers, &right, |number| number.unscaled)
            }
            (VectorData::Int(_) | VectorData::Decimal64(_), VectorData::Int(_) | VectorData::Decimal64(_)) => {
                self.compare_elements(a, b, |&a: &Decimal64, &b| Decimal::from(a).compare(b.into()))
            }
            (
                VectorData::Int(_) | VectorData::Decimal64(_) | VectorData::Double(_),
                VectorData::Int(_) | VectorData::Decimal64(_) | VectorData::Double(_),
            ) => {
                // NaN equals itself, and is greater than every other number.
                self.compare_elements(a, b, |a: &f64, b| {
                    (i8::from(a > b) - i8::from(a < b) + i8::from(a.is_nan()) - i8::from(b.is_nan())).cmp(&0)
                })
            }
            _ => self.compare_elements(a, b, |a: &Value, b| a.compare(b).unwrap_or(Ordering::Equal)),
        };
        let nulls = Vector::union_null_masks([a, b]);
        if !self.is_null_safe {
            return Vector::new(mask, nulls);
        }
        for index in (0..nulls.len()).filter(|&index| nulls[index]) {
            mask[index] = a.is_null(index) && b.is_null(index);
        }
        Vector::new(mask, Vec::new())
    }

    /// Compares the integers that `get_integer` extracts, with one test for each row.
    fn compare_integers<T: Copy>(self, left: &[T], right: &[T], get_integer: impl Fn(T) -> i64) -> Vec<bool> {
        let [less, equal, greater] = self.result_by_ordering;
        let get_integer = &get_integer;
        match (less == equal, greater == equal) {
            (false, true) => test_pairs(left, right, move |&a, &b| (get_integer(a) < get_integer(b)) == less),
            (true, false) => test_pairs(left, right, move |&a, &b| (get_integer(a) > get_integer(b)) == greater),
            _ => test_pairs(left, right, move |&a, &b| (get_integer(a) == get_integer(b)) == equal),
        }
    }

    fn compare_elements<'a, T: Element<'a>>(
        self,
        a: &Vector<'a>,
        b: &Vector<'a>,
        compare: impl Fn(&T, &T) -> Ordering,
    ) -> Vec<bool> {
        let [less, equal, greater] = self.result_by_ordering;
        let is_satisfied =
            |order: Ordering| (order.is_lt() & less) | (order.is_eq() & equal) | (order.is_gt() & greater);
        test_pairs(&a.elements::<T>(), &b.elements::<T>(), move |a, b| is_satisfied(compare(a, b)))
    }
}

/// Applies `test` to each element of `left` and that of `right`. A single element of `right` is broadcast.
#[inline(always)]
fn test_pairs<T: Clone>(left: &[T], right: &[T], test: impl Fn(&T, &T) -> bool) -> Vec<bool> {
    let mut mask = vec![false; left.len()];
    let results = &mut mask[..];
    hpipe_core::row::with_best_instruction_set(
        #[inline(always)]
        move || {
            if let [constant] = right {
                // A local copy cannot alias `results`, so it stays in a register.
                let constant = &constant.clone();
                for (result, a) in results.iter_mut().zip(left) {
                    *result = test(a, constant);
                }
            } else {
                for ((result, a), b) in results.iter_mut().zip(left).zip(right) {
                    *result = test(a, b);
                }
            }
        },
    );
    mask
}

/// If all of `left` have one scale, returns the numbers of `right` in that scale.
fn align_scales(left: &[Decimal64], right: &Vector) -> Option<Vec<Decimal64>> {
    let scale = left.first()?.scale;
    let has_one_scale = left.iter().fold(true, |is_same, number| is_same & (number.scale == scale));
    has_one_scale
        .then(|| right.elements::<Decimal64>().iter().map(|number| number.rescale(MAX_PRECISION, scale)).collect())?
}
