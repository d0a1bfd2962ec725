//! Hive's types and values, with parsing from text and formatting as text.

mod alternate_formats;
mod array;
mod binary;
mod decimal;
mod fast_parse;
mod inference;
pub mod json;
pub mod nested;
mod nested_parse;
mod nested_vector;
mod parse;
mod print;
mod scalar;
mod time;
mod time_zone;
mod types;
mod vector;

pub use alternate_formats::{
    MONTH_NAMES, has_ambiguous_decimal_point, is_ambiguous_date, normalize_decimal_comma, parse_alternate_format,
    take_utc_offset,
};
pub use array::{Array, MAX_ARRAY_TEXT_BYTES};
pub use decimal::{Decimal, MAX_PRECISION};
pub use fast_parse::{decimal_to_double_fast, parse_double_fast, parse_int_fast};
pub use inference::{TextClass, TextClassSet};
pub use nested_parse::parse_json_values;
pub use nested_vector::{ItemRange, NestedVector, find_parent_row};
pub use parse::{parse, parse_lenient, parse_number, suggest_parse_hint};
pub use print::{
    MAX_INT_TEXT_BYTES, format_magnitude, format_uuid, print_date, print_without_exponent, to_yyyymmdd,
    write_date_text, write_decimal_fast, write_double_fast, write_int_text, write_timestamp_text,
};
pub use scalar::{Value, compare_text, flip_negative_bits};
pub use time::{
    Timestamp, parse_date, parse_timestamp, parse_timestamp_field, to_civil_date, to_epoch_days, to_year_month_day,
};
pub use time_zone::{SessionZone, ZoneRules};
pub use types::Type;
pub use vector::{
    Decimal64, Element, Vector, VectorData, filter_by_mask, find_true_indices, gather_slice, is_consecutive,
    move_to_arena,
};
