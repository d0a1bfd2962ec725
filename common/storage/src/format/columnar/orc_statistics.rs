//! The statistics of an ORC column, for one stripe or for the file.

use hpipe_core::value::{Type, Value};
use orc_rust::proto;

/// String statistics are omitted if the minimum or maximum is longer than this many bytes. The Java writer truncates
/// them instead.
const MAX_STRING_BOUND_LEN: usize = 1024;

#[derive(Clone, Default)]
pub struct Statistics {
    pub value_count: u64,
    pub has_null: bool,
    /// `min` and `max` are NULL until a value is added, and for a type that has no sort order.
    pub min: Value<'static>,
    pub max: Value<'static>,
    pub true_count: u64,
    /// The total length of the strings or binary values.
    pub byte_count: u64,
}

impl Statistics {
    pub fn update_min_max(&mut self, min: &Value, max: &Value) {
        if self.min.is_null() || min.compare(&self.min).is_some_and(|order| order.is_lt()) {
            self.min = min.to_static();
        }
        if self.max.is_null() || max.compare(&self.max).is_some_and(|order| order.is_gt()) {
            self.max = max.to_static();
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.value_count += other.value_count;
        self.has_null |= other.has_null;
        self.true_count += other.true_count;
        self.byte_count += other.byte_count;
        self.update_min_max(&other.min, &other.max);
    }

    pub fn to_proto(&self, ty: Type) -> proto::ColumnStatistics {
        let mut statistics = proto::ColumnStatistics {
            number_of_values: Some(self.value_count),
            has_null: Some(self.has_null),
            ..Default::default()
        };
        let format_bound =
            |value: &Value| value.as_borrowed().into_text().map(|text| String::from_utf8_lossy(&text).into());
        let sum = Some(self.byte_count as i64);
        match (&self.min, &self.max) {
            _ if ty == Type::Boolean => {
                statistics.bucket_statistics = Some(proto::BucketStatistics { count: vec![self.true_count] })
            }
            _ if ty == Type::Binary => statistics.binary_statistics = Some(proto::BinaryStatistics { sum }),
            (&Value::Int(min), &Value::Int(max)) => {
                statistics.int_statistics =
                    Some(proto::IntegerStatistics { minimum: Some(min), maximum: Some(max), sum: None });
            }
            (&Value::Date(min), &Value::Date(max)) => {
                statistics.date_statistics = Some(proto::DateStatistics { minimum: Some(min), maximum: Some(max) });
            }
            // Omit the bounds if the column contains NaN, because readers that prune by them would skip those rows.
            (&Value::Double(min), &Value::Double(max)) if !max.is_nan() => {
                statistics.double_statistics =
                    Some(proto::DoubleStatistics { minimum: Some(min), maximum: Some(max), sum: None });
            }
            (min @ Value::Decimal(_), max) => {
                let (minimum, maximum) = (format_bound(min), format_bound(max));
                statistics.decimal_statistics = Some(proto::DecimalStatistics { minimum, maximum, sum: None });
            }
            (Value::Text(min), Value::Text(max)) if min.len().max(max.len()) <= MAX_STRING_BOUND_LEN => {
                let (minimum, maximum) = (format_bound(&self.min), format_bound(&self.max));
                statistics.string_statistics =
                    Some(proto::StringStatistics { minimum, maximum, sum, ..Default::default() });
            }
            (Value::Timestamp(min), Value::Timestamp(max)) => {
                let [minimum_utc, maximum_utc] =
                    [min, max].map(|time| Some(time.to_nanos().div_euclid(1_000_000) as i64));
                statistics.timestamp_statistics =
                    Some(proto::TimestampStatistics { minimum_utc, maximum_utc, ..Default::default() });
            }
            _ => {}
        }
        statistics
    }
}
