//! The bound join that the hash join and the sort-merge join share: key encoders, and the layout of build and output
//! rows.

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder, KeySpec, RowOrdering, bind_keys};
use hpipe_core::row::convert::convert_batch;
use hpipe_core::row::{Batch, Column, Dialect, Field, Format, Schema, Stream};
use hpipe_core::runtime::buffer::{Buffer, read_length_prefixed};
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_expr::SelectItem;
use hpipe_storage::input::enforce_field_count;

use super::residual::Residual;

/// The indices of a join's two inputs.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;

/// How a join holds its rows. The result does not depend on it.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum JoinStrategy {
    /// Concatenates the text of matching rows, and parses only their keys.
    TextRows,
    /// Joins typed columns. Both inputs must have exact schemas and the output's dialect.
    Columns,
    /// Like `Columns`, but buffers the left input first, so that its keys can filter a much larger right input.
    ColumnsLeftFirst,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum JoinType {
    Inner,
    Left,
    Right,
    Full,
    /// Left rows that have a match
    Semi,
    /// Left rows that have none
    Anti,
}

impl JoinType {
    pub fn outputs_right_columns(self) -> bool {
        !matches!(self, Self::Semi | Self::Anti)
    }

    /// Whether a left row with no match is output with NULL for the right columns.
    pub fn keeps_unmatched_left(self) -> bool {
        matches!(self, Self::Left | Self::Full)
    }

    pub fn keeps_unmatched_right(self) -> bool {
        matches!(self, Self::Right | Self::Full)
    }
}

/// An unbound join, as the command line or the query specifies it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct JoinSpec {
    /// The join keys of the left and the right input.
    pub keys: [Vec<KeySpec>; 2],
    pub kind: JoinType,
    /// For each key, whether NULL matches NULL.
    pub null_safe: Vec<bool>,
    /// Residual conditions that a pair of rows with equal keys must also satisfy. They refer to the left columns
    /// followed by all right columns.
    pub conditions: Vec<SelectItem>,
    /// Whether the output has all columns of both sides. If false, the right side's key columns are omitted.
    pub keeps_right_keys: bool,
    pub strategy: JoinStrategy,
}

impl JoinSpec {
    pub fn new(keys: [Vec<KeySpec>; 2], kind: JoinType) -> Self {
        Self {
            null_safe: vec![false; keys[0].len()],
            keys,
            kind,
            conditions: Vec::new(),
            keeps_right_keys: false,
            strategy: JoinStrategy::TextRows,
        }
    }
}

pub struct Join {
    pub kind: JoinType,
    pub strategy: JoinStrategy,
    pub(super) null_safe: Vec<bool>,
    /// The type in which each pair of keys is compared.
    pub(super) key_types: Vec<Type>,
    pub residual: Option<Residual>,
    /// Whether build records store the right row's columns, which the output or the residual condition needs.
    pub stores_right_columns: bool,
    /// The format of the output rows.
    pub format: Format,
    /// The join keys of the left and the right input.
    pub keys: [Vec<Key>; 2],
    pub left_encoder: KeyEncoder,
    right_encoder: KeyEncoder,
    /// The right side's key fields, in key order. Empty if the output keeps the right key columns.
    right_key_fields: Vec<Field>,
    /// `right_key_fields` in column order, without duplicates. Build payloads omit these fields.
    omitted_right_fields: Vec<Field>,
    /// For each left column, the index of the key whose right value fills it in an unmatched right row, if any.
    left_column_key_indices: Vec<Option<usize>>,
    /// The bytes to append to an unmatched left row. `None` if the join type drops such rows.
    pub unmatched_payload: Option<Buffer>,
    inputs: [JoinInput; 2],
}

/// The dialect conversion and width adjustment that one input needs before the join.
#[derive(Clone)]
struct JoinInput {
    /// The dialect of the incoming rows, which are converted to `format`.
    input_dialect: Dialect,
    format: Format,
    /// For an inexact schema, the field count that is enforced on every row, so that joined columns align. It is the
    /// field count of the first row, or more if a key refers to a later column.
    column_count: Option<usize>,
}

impl JoinInput {
    fn new(format: &Format) -> Self {
        Self { input_dialect: format.dialect.clone(), format: format.clone(), column_count: None }
    }

    fn set_fixed_column_count(&mut self, keys: &[Key]) {
        let columns = &mut self.format.schema.columns;
        if !self.format.schema.is_exact {
            let column_count = keys.iter().map(|key| key.column_index + 1).fold(columns.len(), usize::max);
            columns.resize(column_count, Column::default());
            self.column_count = Some(column_count);
        }
    }

    fn prepare_rows(self, rows: Stream) -> Stream {
        rows.map(move |batch| {
            convert_batch(batch, &self.input_dialect, &self.format.dialect, self.format.schema.columns.len());
            if let Some(column_count) = self.column_count {
                enforce_field_count(batch, &self.format.dialect, column_count, self.format.lenient, false);
            }
        })
    }
}

impl Join {
    /// If `spec.conditions` is not empty, `spec.keeps_right_keys` must be true.
    pub fn bind(formats: [&Format; 2], spec: &JoinSpec, dialect: &Dialect) -> Result<Self> {
        let key_specs = spec.keys.each_ref().map(Vec::as_slice);
        let kind = spec.kind;
        let stores_right_columns = kind.outputs_right_columns() || !spec.conditions.is_empty();
        let [mut left, mut right] = formats.map(JoinInput::new);
        left.format.schema.add_referenced_columns(key_specs[0].iter().map(|key| &*key.column));
        let mut left_keys = bind_keys(key_specs[0], &left.format.schema).map_err(|error| error.context("left side"))?;
        let mut right_keys = bind_keys(key_specs[1], &right.format.schema)
            .map_err(|error| error.for_right_side().context("right side"))?;
        let comparison_types =
            unify_key_types(&mut left_keys, &mut right_keys, [&left.format.schema, &right.format.schema])?;
        left.format = left.format.into_dialect(dialect);
        let mut schema = left.format.schema.clone();
        let mut null_payload = Buffer::default();
        let mut residual = None;
        if stores_right_columns {
            right.format = right.format.into_dialect(dialect);
            left.set_fixed_column_count(&left_keys);
            right.set_fixed_column_count(&right_keys);
            let payload_columns = right.format.schema.columns.iter().enumerate().filter(|(column, _)| {
                spec.keeps_right_keys || right_keys.iter().all(|key| key.column_index != *column)
            });
            let mut columns = left.format.schema.columns.clone();
            for (_, column) in payload_columns {
                columns.push(column.clone());
                null_payload.push(dialect.delimiter);
                null_payload.extend(dialect.null_marker());
            }
            let pair_format = Format { schema: Schema::exact(columns).with_distinct_names(), ..left.format.clone() };
            residual = Residual::bind(&spec.conditions, &pair_format)?;
            if kind.outputs_right_columns() { schema = pair_format.schema } else { null_payload.clear() }
        }
        null_payload.push(b'\n');
        let mut right_encoder = KeyEncoder::new(&right.format, &right_keys, &[]).with_widened_types(&comparison_types);
        let right_key_fields: Vec<Field> = if spec.keeps_right_keys {
            Vec::new()
        } else {
            right_keys.iter().map(|key| right_encoder.projection.add_column(key.column_index)).collect()
        };
        let mut omitted_right_fields = right_key_fields.clone();
        omitted_right_fields.sort_by_key(|field| field.column);
        omitted_right_fields.dedup();
        Ok(Self {
            kind,
            null_safe: spec.null_safe.clone(),
            strategy: spec.strategy,
            residual,
            stores_right_columns,

            left_encoder: KeyEncoder::new(&left.format, &left_keys, &[]).with_widened_types(&comparison_types),
            right_encoder,
            right_key_fields,
            omitted_right_fields,
            left_column_key_indices: (0..left.format.schema.columns.len())
                .map(|column| left_keys.iter().position(|key| key.column_index == column && !spec.keeps_right_keys))
                .collect(),
            unmatched_payload: matches!(kind, JoinType::Left | JoinType::Full | JoinType::Anti).then_some(null_payload),
            format: Format { schema, ..left.format.clone() },
            inputs: [left, right],
            keys: [left_keys, right_keys],
            key_types: comparison_types,
        })
    }

    pub fn get_input_format(&self, side: usize) -> &Format {
        &self.inputs[side].format
    }

    pub fn outputs_right_column(&self, column: usize) -> bool {
        self.kind.outputs_right_columns() && self.omitted_right_fields.iter().all(|field| field.column != column)
    }

    /// Whether every output row comes from a left row that has a match, or from a right row.
    pub fn drops_unmatched_left(&self) -> bool {
        self.unmatched_payload.is_none()
    }

    pub(super) fn prepare_left(&self, rows: Stream) -> Stream {
        self.inputs[LEFT].clone().prepare_rows(rows)
    }

    pub(super) fn prepare_right(&self, rows: Stream) -> Stream {
        self.inputs[RIGHT].clone().prepare_rows(rows)
    }

    /// Encodes each right row's key into `batch.keys`. A key with a NULL in a part that is not null-safe matches
    /// nothing, and is encoded as empty. Each row is replaced by its build payload: the bytes to append to a matching
    /// left row. For right and full joins, the row's length-prefixed key fields precede the payload.
    pub fn encode_build_rows(&self, batch: &mut Batch) {
        let Batch { block, spans, keys, scratch_rows: out, .. } = batch;
        let delimiter = self.format.dialect.delimiter;
        let null_marker = self.format.dialect.null_marker();
        self.right_encoder.encode(block, spans, keys);
        if keys.iter().any(|key| self.right_encoder.has_null(key, &self.null_safe)) {
            out.clear();
            keys.iter()
                .for_each(|key| out.push(if self.right_encoder.has_null(key, &self.null_safe) { &[] } else { key }));
            std::mem::swap(keys, out);
        }
        out.clear();
        self.right_encoder.projection.visit_located_rows(block, spans, |row| {
            if self.kind.keeps_unmatched_right() {
                for &field in &self.right_key_fields {
                    out.data.write_length_prefixed(
                        row.padded_field(field).map_or(null_marker, |(padded, len)| &padded[..len]),
                    );
                }
            }
            if self.stores_right_columns {
                out.data.push(delimiter);
                if !row.write_without_fields(&self.omitted_right_fields, &mut out.data) {
                    out.data.truncate(out.data.len() - 1);
                    out.data.push(b'\n');
                }
            } else {
                out.data.push(b'\n');
            }
            out.finish_item();
            Ok(row.index + 1)
        });
        batch.swap_in_scratch_rows();
    }

    /// Returns the offset of the payload in `right`, a row that `encode_build_rows` produced.
    #[inline]
    pub fn find_payload_start(&self, right: &[u8]) -> usize {
        let mut rest = right;
        if self.kind.keeps_unmatched_right() {
            for _ in &self.right_key_fields {
                read_length_prefixed(&mut rest);
            }
        }
        right.len() - rest.len()
    }

    /// Writes the output row for the unmatched build row `right`: its key values in the left key columns, NULL in the
    /// other left columns, and then its payload.
    pub fn push_unmatched_right(&self, mut right: &[u8], out: &mut Buffer) {
        let key_fields: Vec<&[u8]> = self.right_key_fields.iter().map(|_| read_length_prefixed(&mut right)).collect();
        for key_index in &self.left_column_key_indices {
            out.extend(key_index.map_or(self.format.dialect.null_marker(), |key_index| key_fields[key_index]));
            out.push(self.format.dialect.delimiter);
        }
        out.truncate(out.len() - 1);
        out.extend(right);
    }
}

/// Assigns each untyped key the type of the other side's key, and returns the types in which keys are compared.
fn unify_key_types(left: &mut [Key], right: &mut [Key], schemas: [&Schema; 2]) -> Result<Vec<Type>> {
    if left.len() != right.len() {
        return Err(usage!("-k and --right-key must have the same number of keys"));
    }
    let unify_pair = |(left, right): (&mut Key, &mut Key)| {
        // Rounding to the other side's scale would make unequal numbers match.
        let to_inherited_type =
            |ty: Option<Type>| ty.map(|ty| if matches!(ty, Type::Decimal(_)) { Type::UNBOUNDED_DECIMAL } else { ty });
        (*left, *right) = (
            Key::ascending(left.column_index, left.declared_type.or(to_inherited_type(right.declared_type))),
            Key::ascending(right.column_index, right.declared_type.or(to_inherited_type(left.declared_type))),
        );
        left.ty().find_comparison_type(right.ty()).ok_or_else(|| {
            let [left_description, right_description] =
                [(schemas[0], &left), (schemas[1], &right)].map(|(schema, key)| {
                    format!("{} is {}", schema.format_label(key.column_index), key.ty().format_with_article())
                });
            usage!("the keys cannot be compared: on the left {left_description}, and on the right {right_description}")
        })
    };
    left.iter_mut().zip(right).map(unify_pair).collect()
}
