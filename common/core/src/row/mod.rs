//! Blocks of complete rows, the streams that carry them, and the schemas and dialects that describe their fields.

mod batch;
mod block;
mod column_list;
mod concat;
pub mod convert;
mod dialect;
mod field_rewriter;
mod fields;
pub mod frames;
mod hints;
mod limit;
mod metering;
mod names;
mod nulls;
mod operator;
mod ordinals;
mod producer;
pub mod quotes;
mod quoting;
pub mod rejects;
pub mod scan;
mod schema;
mod simd;
mod stream;
mod style;
mod typed;

pub use batch::Batch;
pub use block::{Block, LineCounts, SourceLocation};
pub use dialect::{Dialect, INTERNAL_ESCAPE_BYTE};
pub use field_rewriter::FieldRewriter;
pub use fields::{Field, Fields, Projection, Row};
pub use hints::{TITLE_HINT, build_field_count_error, suggest_delimiter};
pub use names::{name_from_bytes, name_to_bytes};
pub use nulls::{HIVE_NULL, NullMarkers};
pub use operator::{Operator, OperatorContext};
pub use ordinals::RowOrdinals;
pub use producer::BlockSender;
pub use schema::{Column, NameIndex, Representation, Schema, is_same_name, unquote_name};
pub use simd::with_best_instruction_set;
pub use stream::{LoadTask, Stream, defer_load, skip_load};
pub use style::Style;
pub use typed::{
    ArrayColumns, BadValue, ColumnError, ColumnOrigins, ColumnResult, CombinedColumns, Dictionary, DictionaryColumns,
    NullColumns, SelectedRows, TypedColumns,
};

pub const MAX_ROW_BYTES: usize = 256 << 20;

/// The settings that are needed to parse a row's values.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Format {
    pub schema: Schema,
    pub dialect: Dialect,
    pub lenient: bool,
    /// Whether operators may replace a field with another text of the same value, such as `007` with `7`, or with its text
    /// in another dialect.
    pub is_reformattable: bool,
    pub message_style: crate::error::MessageStyle,
}

impl Format {
    /// Returns the dialect of computed rows: if possible, one that can represent any value.
    pub fn dialect_for_computed_rows(&self) -> Dialect {
        if self.is_reformattable { Dialect::lossless() } else { self.dialect.clone() }
    }

    /// Whether a field in the standard number format may denote a different number (with a decimal comma), or NULL.
    pub fn has_nonstandard_numbers(&self) -> bool {
        self.dialect.nulls.may_parse_as_value()
            || self.schema.columns.iter().any(|column| {
                matches!(column.representation, Representation::DecimalComma | Representation::AmbiguousPoint)
            })
    }
}

/// Rows together with their format.
pub struct Relation {
    pub format: Format,
    pub rows: Stream,
}
