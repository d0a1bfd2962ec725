//! Parses JSON lines into rows.

use foldhash::HashMap;
use hpipe_core::error::{Error, Flag, MessagePart, Result, quote_value};
use hpipe_core::failure;
use hpipe_core::key::encoding::common_prefix_len;
use hpipe_core::row::{
    Batch, Column, Dialect, INTERNAL_ESCAPE_BYTE, Operator, OperatorContext, Representation, Schema, name_from_bytes,
    name_to_bytes,
};
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::runtime::stats::STATS;
use hpipe_core::value::json::{Cursor, Json};
use hpipe_core::value::nested::{MapKeyStyle, write_canonical};
use hpipe_core::value::{self, Type};

/// Infers columns from the first lines of a file, in the order in which their keys first appear.
#[derive(Default)]
pub struct KeySample {
    column_indices: HashMap<Vec<u8>, usize>,
    keys: Vec<SampledKey>,
    line_count: usize,
    byte_count: usize,
}

struct SampledKey {
    name: String,
    /// The common type of the non-null values so far.
    inferred_type: Option<Type>,
    /// Whether all non-null values so far parse as decimals.
    are_all_decimals: bool,
}

impl KeySample {
    const MAX_LINES: usize = 10_000;
    const MAX_BYTES: usize = 2 << 20;

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn needs_more_lines(&self) -> bool {
        self.line_count < Self::MAX_LINES && self.byte_count < Self::MAX_BYTES
    }

    /// Fails if `line` is neither blank nor a JSON object.
    pub fn add_line(&mut self, line: &[u8]) -> Result<()> {
        self.line_count += 1;
        self.byte_count += line.len();
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        expect_object_start(&mut Cursor::new(line))?;
        for (key, value) in Json::parse(line.trim_ascii_end())?.members().into_iter().flatten() {
            let index = *self.column_indices.entry(key.decode_text().into()).or_insert_with(|| {
                let name = name_from_bytes(&key.decode_text());
                self.keys.push(SampledKey { name, inferred_type: None, are_all_decimals: true });
                self.keys.len() - 1
            });
            let parses_as = |ty| value::parse(ty, value.0).is_some();
            let ty = match value.0[0] {
                b'n' => continue,
                b't' | b'f' => Type::Boolean,
                b'"' | b'[' | b'{' => Type::String,
                _ if parses_as(Type::BigInt) && !value.0.contains(&b'.') => Type::BigInt,
                _ => Type::Double,
            };
            let SampledKey { inferred_type, are_all_decimals, .. } = &mut self.keys[index];
            *inferred_type =
                Some(inferred_type.map_or(ty, |previous| previous.find_comparison_type(ty).unwrap_or(Type::String)));
            *are_all_decimals &= parses_as(Type::UNBOUNDED_DECIMAL);
        }
        Ok(())
    }

    /// Returns one column for each sampled key. Integer columns are typed as decimals, so that a fractional value in a
    /// line after the sample is not an error.
    pub fn into_columns(self) -> Vec<Column> {
        let to_column = |SampledKey { name, inferred_type, are_all_decimals }| {
            let ty = inferred_type
                .filter(|&ty| ty != Type::String)
                .map(|ty| if are_all_decimals { Type::UNBOUNDED_DECIMAL } else { ty });
            Column {
                representation: Representation::Json(inferred_type.unwrap_or(Type::String)),
                ..Column::named(name, ty)
            }
        };
        self.keys.into_iter().map(to_column).collect()
    }
}

#[inline(always)]
fn expect_object_start(cursor: &mut Cursor) -> Result<()> {
    cursor.expect(b'{', "an object").map_err(|error| match cursor.peek() {
        Some(b'[') => {
            error.hint("for a file that is one array, --from \"jq -c '.[]' FILE\" gives an object for each line")
        }
        _ => error,
    })
}

/// Converts JSON lines to rows in `Dialect::lossless`.
pub struct JsonReader {
    schema: Schema,
    dialect: Dialect,
    /// One flag for each column. The field of a column that is not projected is left empty.
    is_projected: Vec<bool>,
    /// Maps each column name, and its lowercase form, to the column index.
    column_indices: HashMap<Vec<u8>, usize>,
    rejects_unknown_keys: bool,
    is_lenient: bool,
    max_batch_bytes: usize,
}

/// The key at one member position of the previous line. Most lines repeat the keys in the same order, so a byte
/// comparison usually replaces the parsing and the hash lookup.
#[derive(Default)]
pub struct CachedKey {
    /// The source text from the start of the key to the start of its value.
    text: Buffer,
    /// The index of the key's column, or `None` if the key is ignored.
    column: Option<usize>,
}

impl JsonReader {
    pub fn new(
        columns: &[Column],
        is_projected: Vec<bool>,
        rejects_unknown_keys: bool,
        is_lenient: bool,
        max_batch_bytes: usize,
    ) -> Self {
        let schema = Schema::exact(columns.to_vec());
        let column_names = (0..columns.len()).map(|column| (name_to_bytes(&schema.name(column)), column));
        let column_indices = column_names
            .clone()
            .map(|(name, column)| (name.to_ascii_lowercase(), column))
            .chain(column_names)
            .collect();
        Self {
            schema,
            dialect: Dialect::lossless(),
            is_projected,
            column_indices,
            rejects_unknown_keys,
            is_lenient,
            max_batch_bytes,
        }
    }

    /// Stores each member of a line in `values`, at its column index. `len` includes the line feed, and `padded` is the
    /// line followed by padding bytes.
    #[inline(always)]
    fn parse_line<'a>(
        &self,
        (padded, len): (&'a [u8], usize),
        key_cache: &mut Vec<CachedKey>,
        values: &mut [Json<'a>],
    ) -> Result<()> {
        let line = &padded[..len - 1];
        let mut cursor = Cursor::new(line);
        expect_object_start(&mut cursor)?;
        if cursor.consume(b'}') {
            return cursor.expect_end();
        }
        for member_index in 0.. {
            let column = match key_cache.get(member_index) {
                Some(CachedKey { text: key, column })
                    if common_prefix_len(key.padded(), &padded[cursor.offset..], key.len()) == key.len() =>
                {
                    cursor.offset += key.len();
                    *column
                }
                _ => self.parse_and_cache_key(line, &mut cursor, member_index, key_cache)?,
            };
            let value = cursor.parse_value()?;
            if let Some(column) = column {
                values[column] = value;
            }
            if !cursor.consume(b',') {
                break;
            }
        }
        cursor.expect(b'}', "a comma or a closing bracket")?;
        cursor.expect_end()
    }

    #[inline(never)]
    fn parse_and_cache_key(
        &self,
        line: &[u8],
        cursor: &mut Cursor,
        member_index: usize,
        key_cache: &mut Vec<CachedKey>,
    ) -> Result<Option<usize>> {
        let start = cursor.offset;
        if cursor.peek() != Some(b'"') {
            return Err(cursor.build_syntax_error("a key in quotes"));
        }
        let name = cursor.parse_key()?.decode_text();
        let column =
            self.column_indices.get(&*name).or_else(|| self.column_indices.get(&name.to_ascii_lowercase())).copied();
        if column.is_none() && self.rejects_unknown_keys {
            let error = failure!("the first lines have no key {}, so there is no column for it", quote_value(&name));
            return Err(error.hint(MessagePart::with_flag("", Flag::Columns, " names the keys to read")));
        }
        key_cache.resize_with(key_cache.len().max(member_index + 1), Default::default);
        let cached = &mut key_cache[member_index];
        cached.text.clear();
        cached.text.extend(&line[start..cursor.offset]);
        cached.column = column;
        Ok(column)
    }

    #[inline(always)]
    fn write_field(&self, value: Json, column: &Column, out: &mut Buffer) -> Result<()> {
        let is_json_column = matches!(column.representation, Representation::Json(_));
        match (value.0[0], column.ty) {
            (b'n', _) => out.extend(self.dialect.null_marker()),
            (_, Some(ty)) if ty.is_nested() => {
                let mut text = Buffer::default();
                write_canonical(value, ty, MapKeyStyle::Unquoted, &mut text)?;
                self.dialect.write_text(&text, out)?;
            }
            (b'"', _) if !is_json_column && self.dialect.write_if_unescaped(&value.0[1..value.0.len() - 1], out) => {}
            (b'"', _) => match value.decode_text() {
                text if is_json_column && Json::is_valid(&text) => self.dialect.write_quoted(&text, out),
                text => self.dialect.write_text(&text, out)?,
            },
            (b'[' | b'{', _) => {
                let mut text = Buffer::default();
                value.write_compact(&mut text);
                if text.contains(&INTERNAL_ESCAPE_BYTE) {
                    self.dialect.write_quoted(&text, out)
                } else {
                    out.extend(&text)
                }
            }
            _ => out.extend(value.0),
        }
        Ok(())
    }

    fn write_row(&self, values: &[Json], out: &mut ByteStrings) -> Result<()> {
        for (index, (value, column)) in values.iter().zip(&self.schema.columns).enumerate() {
            if self.is_projected[index]
                && let Err(error) = self.write_field(*value, column, &mut out.data)
            {
                self.fail_unless_lenient(error.context(self.schema.format_label(index)))?;
                out.data.extend(self.dialect.null_marker());
            }
            out.data.push(self.dialect.delimiter);
        }
        out.data.truncate(out.data.len() - usize::from(!values.is_empty()));
        out.push(b"\n");
        Ok(())
    }

    #[cold]
    fn fail_unless_lenient(&self, error: Error) -> Result<()> {
        STATS.lenient_values.add(self.is_lenient.into());
        if self.is_lenient { Ok(()) } else { Err(error) }
    }
}

impl Operator for JsonReader {
    type Local = Vec<CachedKey>;
    type Ordered = ();

    fn process(
        &self,
        batch: &mut Batch,
        key_cache: &mut Vec<CachedKey>,
        context: &mut OperatorContext<()>,
    ) -> Result<()> {
        let Batch { block, scratch_rows: out, selection, .. } = &mut *batch;
        let mut values = vec![Json::NULL; self.is_projected.len()];
        selection.clear();
        let mut first_error = None;
        out.clear();
        for (row, line) in block.rows.iter_padded().enumerate() {
            // With sparse keys, a row can be much longer than its JSON line, so the output is split at
            // `max_batch_bytes`.
            if out.data.len() >= self.max_batch_bytes {
                context.emit(out, block.source_location.as_ref().map(|location| location.select_rows(selection)))?;
                selection.clear();
            }
            values.fill(Json::NULL);
            let mut result = self.parse_line(line, key_cache, &mut values);
            if let Err(error) = result {
                result = self.fail_unless_lenient(error);
                values.fill(Json::NULL);
            }
            let Err(error) = result.and_then(|()| self.write_row(&values, out)) else {
                selection.push(row as u32);
                continue;
            };
            out.truncate(selection.len());
            if !block.try_reject_row(row, &error) {
                first_error = Some((row, error));
                break;
            }
        }
        if let Some((row, error)) = first_error {
            block.fail_at(row, error);
        }
        block.source_location = block.source_location.as_ref().map(|location| location.select_rows(selection));
        batch.swap_in_scratch_rows();
        Ok(())
    }
}
