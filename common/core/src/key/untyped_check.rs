//! Detects untyped sort keys that hold numbers or dates, which would be misordered as text.

use crate::error::MessageStyle;
use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;

use bstr::ByteSlice;

use super::Key;
use crate::error::{Error, Result, quote_value};
use crate::row::{Field, Format, OperatorContext, Projection, Stream};
use crate::runtime::stats::print_diagnostic;
use crate::usage;
use crate::value::{self, Type, Value};

/// The number of rows between validations. It is fixed, so that the error does not depend on batch sizes.
const SAMPLE_ROWS: usize = 10_000;
/// A numeric column may have this many distinct non-numeric values, such as `NA` or a header.
const MAX_NON_NUMERIC_VALUES: usize = 5;
const MAX_NUMBER_BYTES: usize = 400;
/// A double distinguishes all numbers with this many significant digits.
const DOUBLE_PRECISION_DIGITS: usize = 15;

const WORD_BYTES: usize = size_of::<u128>();
const EMPTY_RANGE: [u128; 2] = [u128::MAX, 0];

/// The sampled values of an untyped key that has been numeric so far.
#[derive(Clone)]
struct KeySample {
    key: Key,
    field: Field,
    /// Whether misordering is an error, as opposed to a hint.
    is_fatal: bool,
    /// Maps each sampled number's text to two values: with the comma as the decimal separator, and as the thousands
    /// separator.
    numbers: BTreeMap<Vec<u8>, [Value<'static>; 2]>,
    non_numeric_values: BTreeSet<Vec<u8>>,
    /// The dates that do not start with the year.
    dates: BTreeSet<Vec<u8>>,
    /// Indexed by the number of integer digits: the minimum and maximum unsigned decimal since the last `validate`.
    /// Text order equals numeric order within one index, so only these two can be misordered with any other value.
    extremes: Vec<Option<[Vec<u8>; 2]>>,
    /// Indexed by length: the range of the unsigned integers that `extremes` covers, with one digit in each byte.
    integer_ranges: [[u128; 2]; WORD_BYTES + 1],
    has_new_values: bool,
    is_reported: bool,
}

/// Checks the untyped `keys` as `rows` pass through. A misordered key is an error, except that an ascending key given
/// by column number sorts as text, as in GNU sort, and only prints a hint. With `has_limit` that key is an error too,
/// because the order then decides which rows are dropped.
pub fn check_untyped_keys(rows: Stream, format: &Format, keys: &[Key], has_limit: bool) -> Stream {
    // Lenient, because a missing field is reported by the operator that needs the column.
    let mut projection = Projection::new(&Format { lenient: true, ..format.clone() });
    let samples: Vec<KeySample> = keys
        .iter()
        .filter(|key| key.declared_type.is_none())
        .map(|&key| KeySample {
            key,
            field: projection.add_column(key.column_index),
            is_fatal: has_limit || key.descending || !key.is_positional,
            numbers: BTreeMap::new(),
            non_numeric_values: BTreeSet::new(),
            dates: BTreeSet::new(),
            extremes: Vec::new(),
            integer_ranges: [EMPTY_RANGE; WORD_BYTES + 1],
            has_new_values: false,
            is_reported: false,
        })
        .filter(|sample| sample.is_fatal || std::io::stderr().is_terminal())
        .collect();
    if samples.is_empty() {
        return rows;
    }
    let is_done = std::sync::atomic::AtomicBool::new(false);
    rows.map_in_order(move |batch, context: &mut OperatorContext<Option<(Vec<KeySample>, usize)>>| {
        use std::sync::atomic::Ordering::Relaxed;
        if is_done.load(Relaxed) {
            return Ok(());
        }
        projection.locate_fields(&mut batch.block, &mut batch.spans);
        context.in_order(|state| {
            let (samples, row_count) = state.get_or_insert_with(|| (samples.clone(), 0));
            let source_location = batch.block.source_location.take();
            let mut result = Ok(());
            projection.visit_located_rows(&mut batch.block, &mut batch.spans, |row| {
                *row_count += 1;
                let mut has_resolved_key = false;
                for sample in samples.iter_mut() {
                    if let Some((padded, len)) = row.padded_field(sample.field)
                        && (*row_count <= SAMPLE_ROWS
                            || !(sample.is_within_integer_range(padded, len) || sample.track_extreme(&padded[..len])))
                    {
                        sample.add_value(&row.format().dialect.decode_text(&padded[..len]));
                    }
                    if *row_count % SAMPLE_ROWS == 0 && result.is_ok() {
                        result = sample.validate(&projection.format);
                    }
                    has_resolved_key |= sample.is_resolved();
                }
                if has_resolved_key {
                    samples.retain(|sample| !sample.is_resolved());
                }
                Ok(row.index + 1)
            });
            batch.block.source_location = source_location;
            is_done.store(samples.is_empty(), Relaxed);
            result?;
            if batch.is_last {
                for sample in samples {
                    sample.validate(&projection.format)?;
                }
            }
            Ok(())
        })
    })
}

/// Parses a formatted number such as `1,234.5`, `9,5`, `$12`, `15 %` or `1 000`. Returns its value with the comma as
/// the decimal separator, and as the thousands separator.
fn parse_formatted_number(text: &[u8]) -> Option<[Value<'static>; 2]> {
    if let Some(number) = value::parse_number(text) {
        return Some([number.clone(), number]);
    }
    let is_formatting_character = |character: char| character.is_whitespace() || "$€£¥₹%'_".contains(character);
    let stripped: String = text.chars().filter(|&character| !is_formatting_character(character)).collect();
    let stripped = stripped.replace('−', "-");
    let variants = [stripped.replace('.', "").replace(',', "."), stripped.replace(',', "")];
    let [decimal_comma, grouped] = variants.map(|text| value::parse_number(text.as_bytes()).filter(|n| !n.is_null()));
    let decimal_comma = if stripped.contains(',') { decimal_comma } else { None };
    match (decimal_comma, grouped) {
        (Some(first), Some(second)) => Some([first, second]),
        (first, second) => first.or(second).map(|number| [number.clone(), number]),
    }
}

/// Whether `text` is a date or timestamp that does not start with the year, so its text order is not chronological.
fn starts_with_day_or_month(text: &[u8]) -> bool {
    let parses_as = |&ty: &Type| value::parse_alternate_format(ty, text).is_some();
    !text.iter().take(4).all(u8::is_ascii_digit)
        && text.len() <= MAX_NUMBER_BYTES
        && (value::is_ambiguous_date(text) || [Type::Date, Type::Timestamp].iter().any(parses_as))
}

impl KeySample {
    /// Whether the key is known to be text, or its hint has been printed.
    fn is_resolved(&self) -> bool {
        self.is_reported || self.non_numeric_values.len() > MAX_NON_NUMERIC_VALUES
    }

    /// Whether the first `len` bytes of `padded` are an unsigned integer that cannot change `extremes`. For any other
    /// unsigned integer, extends `integer_ranges`, so the caller must then call `track_extreme`.
    #[inline]
    fn is_within_integer_range(&mut self, padded: &[u8], len: usize) -> bool {
        const ONES: u128 = u128::MAX / 0xFF;
        let (Some(bytes), 1..=WORD_BYTES) = (padded.first_chunk(), len) else { return false };
        let digit_values = (u128::from_be_bytes(*bytes) ^ (ONES * u128::from(b'0'))) >> (8 * (WORD_BYTES - len));
        // A byte above 9 has its top bit set, either already or after 0x76 is added.
        if (digit_values | digit_values.wrapping_add(ONES * 0x76)) & (ONES * 0x80) != 0 {
            return false;
        }
        let [min, max] = &mut self.integer_ranges[len];
        if (*min..=*max).contains(&digit_values) {
            return true;
        }
        *min = digit_values.min(*min);
        *max = digit_values.max(*max);
        false
    }

    /// Updates `extremes` with `text`. Returns `false`, with no update, unless `text` is an unsigned decimal.
    #[inline]
    fn track_extreme(&mut self, text: &[u8]) -> bool {
        let integer_len = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let is_decimal = match &text[integer_len..] {
            [] => true,
            [b'.', fraction @ ..] => fraction.iter().all(u8::is_ascii_digit),
            _ => false,
        };
        if !is_decimal || integer_len > MAX_NUMBER_BYTES {
            return false;
        }
        if self.extremes.len() <= integer_len {
            self.extremes.resize(integer_len + 1, None);
        }
        match &mut self.extremes[integer_len] {
            Some([min, _]) if text < &min[..] => text.clone_into(min),
            Some([_, max]) if text > &max[..] => text.clone_into(max),
            Some(_) => {}
            empty => *empty = Some([text.to_vec(), text.to_vec()]),
        }
        true
    }

    /// Bounds the size of `numbers`, which must be correctly ordered. After `MIN_RETAINED` entries, only the first
    /// and last of each run with the same length and separator offset are retained.
    fn prune_numbers(&mut self) {
        const MIN_RETAINED: usize = 100;
        let find_shape = |text: &[u8]| (text.len(), text.iter().rposition(|byte| !byte.is_ascii_digit()));
        let shapes: Vec<_> = self.numbers.keys().map(|text| find_shape(text)).collect();
        let mut index = 0;
        self.numbers.retain(|_, _| {
            index += 1;
            index <= MIN_RETAINED
                || shapes[index - 2] != shapes[index - 1]
                || shapes.get(index) != Some(&shapes[index - 1])
        });
    }

    fn add_value(&mut self, text: &[u8]) {
        match parse_formatted_number(&text[..text.len().min(MAX_NUMBER_BYTES)]) {
            Some([Value::Null, _]) => {}
            Some(_) if text.len() > MAX_NUMBER_BYTES => {}
            Some(values) => self.has_new_values |= self.numbers.insert(text.to_vec(), values).is_none(),
            None if starts_with_day_or_month(text) => self.has_new_values |= self.dates.insert(text.to_vec()),
            None => _ = self.non_numeric_values.insert(text[..text.len().min(MAX_NUMBER_BYTES)].to_vec()),
        }
    }

    fn validate(&mut self, format: &Format) -> Result<()> {
        self.integer_ranges.fill(EMPTY_RANGE);
        for text in std::mem::take(&mut self.extremes).into_iter().flatten().flatten() {
            self.add_value(&text);
        }
        if !std::mem::take(&mut self.has_new_values) {
            return Ok(());
        }
        let Some(error) = self.find_date_error(format).or_else(|| self.find_number_error(format)) else {
            self.prune_numbers();
            return Ok(());
        };
        if self.is_fatal {
            return Err(error);
        }
        print_diagnostic(format_args!("hint: {error}"));
        self.is_reported = true;
        Ok(())
    }

    /// Returns an error if the sample is mostly dates that do not start with the year. It does not require a misordered
    /// pair, because the sampled dates may all be in one month.
    fn find_date_error(&self, format: &Format) -> Option<Error> {
        if self.dates.len() <= self.non_numeric_values.len().max(self.numbers.len()).max(1) {
            return None;
        }
        let example = self.dates.first()?;
        let label = format.schema.format_label(self.key.column_index);
        let error =
            usage!("{label} holds dates such as {} but has no type, so it would sort as text", quote_value(example));
        let parses_all = |&ty: &Type| self.dates.iter().all(|text| value::parse_alternate_format(ty, text).is_some());
        let date_key = match [Type::Date, Type::Timestamp].into_iter().find(parses_all) {
            Some(ty) => self.format_typed_key(ty, format),
            None => {
                format!(
                    "to_timestamp({}, 'dd/MM/yyyy'), with your own pattern,",
                    format.schema.name(self.key.column_index)
                )
            }
        };
        Some(error.hint(format_args!(
            "write {date_key} for dates, or {} for text",
            self.format_typed_key(Type::String, format)
        )))
    }

    fn find_number_error(&self, format: &Format) -> Option<Error> {
        if self.non_numeric_values.len() > self.numbers.len() {
            return None;
        }
        let mut pairs = self.numbers.iter().zip(self.numbers.iter().skip(1));
        let is_greater = |(a, b): (&Value, &Value)| a.compare(b).is_some_and(std::cmp::Ordering::is_gt);
        let ((first, _), (second, _)) = pairs.find(|((_, a), (_, b))| a.iter().zip(*b).any(is_greater))?;
        let label = format.schema.format_label(self.key.column_index);
        let error = usage!(
            "{label} holds numbers but has no type, so {} sorts before {}",
            quote_value(first),
            quote_value(second)
        );
        Some(self.add_type_hint(error, format))
    }

    /// Formats the key with the type `ty`, in the syntax that the user would write.
    fn format_typed_key(&self, ty: Type, format: &Format) -> String {
        match format.message_style {
            MessageStyle::Sql => format!("cast({} as {ty})", format.schema.name(self.key.column_index)),
            MessageStyle::CommandLine => Key { declared_type: Some(ty), ..self.key }.describe(&format.schema),
        }
    }

    fn add_type_hint(&self, error: Error, format: &Format) -> Error {
        let format_typed_key = |ty| self.format_typed_key(ty, format);
        let text_key = format_typed_key(Type::String);
        if let Some(unparsable) = self.numbers.keys().find(|text| value::parse_number(text).is_none()) {
            let unparsable = quote_value(unparsable);
            return error.hint(format_args!(
                "no type can parse {unparsable}, so rewrite such numbers first, or write {text_key} for text"
            ));
        }
        let parses_all = |ty| self.numbers.keys().all(|text| value::parse(ty, text).is_some());
        let exceeds_double_precision =
            |text: &Vec<u8>| text.iter().filter(|byte| byte.is_ascii_digit()).count() > DOUBLE_PRECISION_DIGITS;
        let ty = if parses_all(Type::Int) {
            Type::Int
        } else if parses_all(Type::UNBOUNDED_DECIMAL) && self.numbers.keys().any(exceeds_double_precision) {
            Type::UNBOUNDED_DECIMAL
        } else {
            Type::Double
        };
        let format_null_option = |text: &Vec<u8>| format!(" --null '{}'", text.escape_ascii());
        let null_options = match self.non_numeric_values.iter().map(format_null_option).collect::<String>() {
            null_options if null_options.is_empty() => null_options,
            null_options => format!(" with{null_options} (or -H, if that is a header)"),
        };
        error.hint(format_args!("write {}{null_options} for numbers, or {text_key} for text", format_typed_key(ty)))
    }
}
