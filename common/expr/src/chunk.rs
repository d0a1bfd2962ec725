//! The unit of vectorized evaluation: a subset of a block's rows, with a cache of their parsed columns.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bumpalo::Bump;
use foldhash::HashMap;
use hpipe_core::error::{Error, Result};
use hpipe_core::row::scan::Span;
use hpipe_core::row::{BadValue, Block, ColumnError, Dictionary, Field, Fields, Projection, Row};
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::json::Json;
use hpipe_core::value::{Type, Value, Vector, VectorData, find_true_indices, move_to_arena, parse_json_values};

use crate::column_parser::{ParseMode, PartialVector, parse_column_fast, parse_inferred, parse_texts_fast};
use crate::document_cache::DocumentCache;
use crate::memo::ConditionMemos;

/// The maximum row count of a chunk. The vectors of a larger chunk would not fit in the L1 cache.
const MAX_CHUNK_ROWS: usize = 2048;
/// The maximum ratio between the row counts of consecutive chunks. The first chunk has one row, since the output size
/// per row is not yet known.
const CHUNK_GROWTH_FACTOR: usize = 8;

/// The cached results of conditions on dictionary entries may take this multiple of a chunk's target size in bytes,
/// up to `MAX_MEMO_BYTES`.
const MEMO_SIZE_FACTOR: usize = 4;
const MAX_MEMO_BYTES: usize = 1 << 20;

/// An error that ends the evaluation of a chunk.
pub enum EvalError {
    /// A data error, with the index of the row in the block.
    BadRow(usize, Error),
    Fatal(Error),
}

impl From<Error> for EvalError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub type EvalResult<T> = Result<T, EvalError>;

/// Splits blocks into chunks. Each worker thread owns one `Evaluator`.
#[derive(Default)]
pub struct Evaluator {
    arena: Bump,
    rows_per_chunk: usize,
    memos: RefCell<ConditionMemos>,
}

impl Evaluator {
    /// Calls `visit` for each chunk of `block`, whose fields have been located in `spans`. `visit` returns its output
    /// size in bytes, and chunks are sized to keep that near `target_bytes`. If `visit` returns `BadRow` it must have
    /// had no side effects, because it is called again for the rows before the bad one. The block is therefore
    /// truncated at its first bad row, whichever expression detects it. Under `--rejects` that row is in no
    /// chunk, and the later rows are visited too.
    pub fn for_each_chunk(
        &mut self,
        projection: &Projection,
        block: &mut Block,
        spans: &[Span],
        target_bytes: usize,
        mut visit: impl FnMut(&Chunk) -> EvalResult<usize>,
    ) -> Result<()> {
        let mut bad_row = None;
        self.memos.get_mut().max_bytes = target_bytes.saturating_mul(MEMO_SIZE_FACTOR).min(MAX_MEMO_BYTES);
        projection.with_fields(block, spans, |fields| {
            let (mut start, mut end) = (0, fields.len());
            while start < end {
                self.arena.reset();
                let rows = start as u32..end.min(start + self.rows_per_chunk.max(1)) as u32;
                let row_count = rows.len();
                let initial_arena_bytes = self.arena.allocated_bytes() - self.arena.chunk_capacity();
                let nested_bytes = Cell::new(0);
                let chunk = Chunk {
                    fields,
                    nested_bytes: &nested_bytes,
                    arena: &self.arena,
                    memos: &self.memos,
                    documents: Rc::new(RefCell::new(DocumentCache::new(start))),
                    rows: rows.collect(),
                    parent: None,
                    column_cache: RefCell::default(),
                };
                match visit(&chunk) {
                    Ok(output_bytes) => {
                        let arena_bytes =
                            self.arena.allocated_bytes() - self.arena.chunk_capacity() - initial_arena_bytes;
                        let target_rows =
                            target_bytes * row_count / output_bytes.max(arena_bytes + nested_bytes.get()).max(1);
                        self.rows_per_chunk =
                            target_rows.min(self.rows_per_chunk.max(1) * CHUNK_GROWTH_FACTOR).min(MAX_CHUNK_ROWS);
                        start += row_count;
                    }
                    Err(EvalError::BadRow(row, error)) => (end, bad_row) = (row, Some((row, error))),
                    Err(EvalError::Fatal(error)) => return Err(error),
                }
                if start == end
                    && let Some((row, _)) = bad_row.take_if(|(row, error)| fields.block.try_reject_row(*row, error))
                {
                    (start, end) = (row + 1, fields.len());
                }
            }
            Ok(())
        })?;
        if let Some((row, error)) = bad_row {
            block.fail_at(row, error);
        }
        Ok(())
    }
}

/// A subset of a block's rows. Element `i` of each vector belongs to the row `rows[i]`.
pub struct Chunk<'a, 'p> {
    pub fields: &'a Fields<'a>,
    /// Holds computed text. It is reset before the next chunk.
    pub arena: &'a Bump,
    /// The estimated bytes of the child vectors of this chunk's nested vectors, which are allocated outside `arena`.
    nested_bytes: &'a Cell<usize>,
    pub(super) memos: &'a RefCell<ConditionMemos>,
    pub(super) documents: Rc<RefCell<DocumentCache<'a>>>,
    /// Row indices in the block, ascending.
    pub rows: Vec<u32>,
    /// The chunk that these rows were selected from, and their indices in it.
    parent: Option<(&'p Chunk<'a, 'p>, &'p [u32])>,
    column_cache: RefCell<HashMap<(Field, ParseMode), Rc<Vector<'a>>>>,
}

impl<'a> Chunk<'a, '_> {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> Row<'a> {
        self.fields.row(self.rows[index] as usize)
    }

    pub fn row_error(&self, index: usize, error: Error) -> EvalError {
        EvalError::BadRow(self.rows[index] as usize, error)
    }

    /// Runs `evaluate` on a chunk of only the rows at `indices`, so that the other rows cause no errors and cost no
    /// time.
    pub fn with_selection<R>(&self, indices: &[u32], evaluate: impl FnOnce(&Chunk<'a, '_>) -> R) -> R {
        if indices.len() == self.len() {
            return evaluate(self);
        }
        // The rows are ascending and distinct, so they are consecutive if their count equals their range.
        let rows = match self.rows[..] {
            [first, .., last] if (last - first) as usize + 1 == self.len() => {
                indices.iter().map(|index| first + index).collect()
            }
            _ => indices.iter().map(|&index| self.rows[index as usize]).collect(),
        };
        evaluate(&Chunk {
            fields: self.fields,
            arena: self.arena,
            nested_bytes: self.nested_bytes,
            memos: self.memos,
            documents: self.documents.clone(),
            rows,
            parent: Some((self, indices)),
            column_cache: RefCell::default(),
        })
    }

    /// Runs `evaluate` on a chunk of only the rows for which `mask` is true.
    pub fn with_mask<R>(&self, mask: &[bool], evaluate: impl FnOnce(&Chunk<'a, '_>) -> R) -> R {
        self.with_selection(&find_true_indices(mask), evaluate)
    }

    /// Adds the estimated size of the child vectors of `values` to `nested_bytes`, which limits the next chunk's row count.
    pub fn record_nested_size(&self, values: Vector<'a>) -> Vector<'a> {
        self.nested_bytes.update(|byte_count| byte_count + values.count_nested_values() * size_of::<i64>());
        values
    }

    /// Builds a vector of type `ty` by calling `compute_value` for each row index. This is the generic slow path.
    pub fn compute_vector(
        &self,
        ty: Type,
        mut compute_value: impl FnMut(usize) -> Result<Value<'a>>,
    ) -> EvalResult<Vector<'a>> {
        let mut vector = Vector::with_len(ty, self.len());
        for index in 0..self.len() {
            vector.set(index, compute_value(index).map_err(|error| self.row_error(index, error))?, self.arena);
        }
        Ok(vector)
    }

    pub fn read_column(&self, field: Field, mode: ParseMode) -> EvalResult<Rc<Vector<'a>>> {
        let vector =
            self.get_cached_column((field, mode)).map_or_else(|| self.parse_column(field, mode).map(Rc::new), Ok)?;
        self.column_cache.borrow_mut().insert((field, mode), vector.clone());
        Ok(vector)
    }

    fn get_cached_column(&self, cache_key: (Field, ParseMode)) -> Option<Rc<Vector<'a>>> {
        let cached = self.column_cache.borrow().get(&cache_key).cloned();
        cached.or_else(|| {
            self.parent
                .and_then(|(parent, indices)| Some(Rc::new(parent.get_cached_column(cache_key)?.gather(indices))))
        })
    }

    /// Parses a column. Fields in the common format take a vectorized fast path; `Row` parses or rejects the others.
    fn parse_column(&self, field: Field, mode: ParseMode) -> EvalResult<Vector<'a>> {
        if mode.ty().is_nested() {
            let values = match self.fields.block.typed {
                Some(_) => self.read_stored_column(field.column)?,
                None => self.parse_column(field, ParseMode::As(Type::String))?,
            };
            return if values.has_type(mode.ty()) {
                Ok(values)
            } else {
                self.parse_nested(&values, mode.ty(), Some(field.column))
            };
        }
        if self.fields.block.typed.is_some() {
            return self.convert_stored_column(field, mode);
        }
        self.complete_vector(parse_column_fast(self, field, mode), |index| match mode {
            ParseMode::As(ty) => self.row(index).parse_value(field, ty),
            ParseMode::Number => self.row(index).parse_untyped_number(field),
            ParseMode::Inferred => self
                .row(index)
                .decode_text(field)
                .map_or(Ok(Value::Null), |text| parse_inferred(self.row(index), field, text)),
        })
    }

    /// Parses the JSON text of `values` as the nested type `ty`. An error names their `column`, if they have one.
    pub fn parse_nested(&self, values: &Vector<'a>, ty: Type, column: Option<usize>) -> EvalResult<Vector<'a>> {
        let get_json = |index| values.get_text(index).map_or(Json::NULL.0, |text| move_to_arena(text, self.arena));
        let values = parse_json_values(
            &Vec::from_iter((0..values.len()).map(get_json)),
            ty,
            self.arena,
            &mut |index, error| {
                let error = match column {
                    Some(column) => error.context(self.fields.format().schema.format_label(column)),
                    None => error,
                };
                self.row(index).null_if_lenient(error).map(drop).map_err(|error| self.row_error(index, error))
            },
        )?;
        Ok(self.record_nested_size(values))
    }

    /// Sets the values that the fast path left unparsed to the results of `parse_value`.
    fn complete_vector(
        &self,
        PartialVector { mut vector, unparsed_indices }: PartialVector<'a>,
        parse_value: impl Fn(usize) -> Result<Value<'a>>,
    ) -> EvalResult<Vector<'a>> {
        for index in unparsed_indices {
            vector.set(index, parse_value(index).map_err(|error| self.row_error(index, error))?, self.arena);
        }
        Ok(vector)
    }

    /// Reads `field` in order to pass it to a later operator. A text field is parsed as its column's type. An invalid
    /// one stays text, so that it is an error only if its row reaches an expression that uses it. Under `--rejects` it is
    /// an error at once, because a later operator can no longer remove the row.
    pub fn read_for_copy(&self, field: Field) -> EvalResult<Vector<'a>> {
        if self.fields.block.typed.is_some() {
            return self.read_stored_column(field.column);
        }
        // A number with a decimal comma is copied as text, because later operators apply the column's `representation`,
        // which is valid only for the source text.
        let column_type = self.fields.format().schema.column(field.column).ty;
        let ty = column_type.filter(|_| !self.fields.has_nonstandard_numbers).map_or(Type::String, Type::to_physical);
        if let Some(cached) = self.get_cached_column((field, ParseMode::As(ty))) {
            return Ok(Rc::unwrap_or_clone(cached));
        }
        self.complete_vector(parse_column_fast(self, field, ParseMode::As(ty)), |index| {
            let row = self.row(index);
            match row.parse_value(field, ty) {
                Err(_) if !self.fields.block.can_reject_rows() => {
                    Ok(row.decode_text(field).map_or(Value::Null, Value::Text))
                }
                result => result,
            }
        })
    }

    /// Reads `column` of a typed block, with no conversion to the schema's type.
    pub fn read_stored_column(&self, column: usize) -> EvalResult<Vector<'a>> {
        let typed_block = self.fields.block.typed.as_deref().expect("the block is typed");
        typed_block
            .read_values(column, &self.rows, self.arena)
            .map(|values| self.record_nested_size(values))
            .map_err(|error| self.convert_column_error(column, error))
    }

    /// Reads the scalar field of type `ty` at `path` in the struct `column`. Returns `None` unless the file stores it as a
    /// separate leaf column of that type.
    pub fn read_struct_field(&self, column: usize, path: &[&str], ty: Type) -> EvalResult<Option<Vector<'a>>> {
        let values = self
            .fields
            .block
            .typed
            .as_ref()
            .and_then(|typed| typed.read_struct_field(column, path, &self.rows, self.arena));
        let values = values.transpose().map_err(|error| self.convert_column_error(column, error))?;
        Ok(values.filter(|values| values.has_type(ty)))
    }

    fn convert_column_error(&self, column: usize, error: ColumnError) -> EvalError {
        match error {
            ColumnError::BadValue(BadValue(index, error)) => {
                self.row_error(index, error.context(self.fields.format().schema.format_label(column)))
            }
            ColumnError::Fatal(error) => EvalError::Fatal(error),
        }
    }

    /// See `TypedColumns::read_dictionary_indices`. `--lenient` counts each row's invalid values, so it evaluates every
    /// row and uses no dictionary.
    pub fn read_dictionary_indices(&self, column: usize) -> Option<(Dictionary, Vec<u32>)> {
        let typed_block = self
            .fields
            .block
            .typed
            .as_ref()
            .filter(|_| !self.fields.format().lenient && get_tuning().uses_dictionaries)?;
        typed_block.read_dictionary_indices(column, &self.rows)
    }

    pub fn find_dictionary(&self, column: usize) -> Option<Dictionary> {
        let first_row = &[0][..self.len().min(1)];
        self.with_selection(first_row, |selected| selected.read_dictionary_indices(column))
            .map(|(dictionary, _)| dictionary)
    }

    /// Reads a column of a typed block. The result is the same as if its values were printed and parsed with `mode`.
    fn convert_stored_column(&self, field: Field, mode: ParseMode) -> EvalResult<Vector<'a>> {
        let values = self.read_stored_column(field.column)?;
        if matches!(mode, ParseMode::As(ty) if values.has_type(ty)) {
            return Ok(values);
        }
        let convert_value = |index| match (values.get(index), mode) {
            (Value::Null, _) => Ok(Value::Null),
            (value, ParseMode::As(Type::Decimal(Some((precision, scale)))))
                if let Some(number) = value.as_decimal().and_then(|number| number.with_scale(scale))
                    && number.fits_precision(precision) =>
            {
                Ok(Value::Decimal(number))
            }
            (value, _) => {
                let (row, text) = (self.row(index), value.into_text().unwrap_or_default());
                match mode {
                    ParseMode::As(ty) => row.parse_text(field, ty, &text),
                    ParseMode::Number => row.parse_number_text(field, &text),
                    ParseMode::Inferred => parse_inferred(row, field, text),
                }
            }
        };
        match &values.data {
            VectorData::Text(texts) => {
                self.complete_vector(parse_texts_fast(texts, &values.nulls, mode.ty(), self.fields), convert_value)
            }
            _ => self.compute_vector(mode.ty(), convert_value),
        }
    }
}
