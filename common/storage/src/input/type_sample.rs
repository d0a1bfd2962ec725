//! `--columns auto`: infers column types from the first rows of an input.

use hpipe_core::error::Result;
use hpipe_core::row::Schema;
use hpipe_core::runtime::resources::MB;
use hpipe_core::value::{TextClass, TextClassSet, Type, normalize_decimal_comma};

use super::header_reader::{HeaderReader, Preamble};
use super::open::OpenedSource;
use super::{Catalog, Lines};

/// The sample has a fixed size, so that the types do not depend on threads, memory or timing.
const MAX_SAMPLE_ROWS: usize = 10_000;
const MAX_SAMPLE_BYTES: usize = 4 * MB;

/// Returns the classes of each column's values in the first rows of `lines`, without consuming them.
pub(super) fn sample_classes(
    lines: &mut Lines,
    preamble: &Preamble,
    has_decimal_comma: bool,
) -> Result<Vec<TextClassSet>> {
    let normalizer = &preamble.normalizer;
    let dialect = &normalizer.dialect;
    let mut columns: Vec<TextClassSet> = Vec::new();
    let mut offset = 0;
    for _ in 0..MAX_SAMPLE_ROWS {
        let Some(raw_row) = lines.peek_bounded_row_at(offset)?.filter(|_| offset < MAX_SAMPLE_BYTES) else { break };
        offset += raw_row.len();
        // Invalid rows are ignored here; the scan reports them in input order.
        let Ok(row) = normalizer.normalize_line(&raw_row) else { continue };
        let fields: Vec<&[u8]> = row.split(|&byte| byte == dialect.delimiter).collect();
        if row.is_empty() || normalizer.cleanup.is_comment(&raw_row) || Some(fields.len()) != preamble.column_count() {
            continue;
        }
        columns.resize(fields.len(), TextClassSet::default());
        for (classes, field) in columns.iter_mut().zip(fields).filter(|(_, field)| !dialect.is_null(field)) {
            let text = dialect.decode_text(field);
            let number_text = if has_decimal_comma { normalize_decimal_comma(&text) } else { Some(text.clone()) };
            classes.insert(TextClass::classify(&text, number_text.as_deref()));
        }
    }
    Ok(columns)
}

/// Gives each untyped column of `schema` the type of its values in the first source that has rows. `opened` holds the
/// sources that are already open, and receives those that cannot be reopened.
pub(super) fn infer_column_types(
    schema: &mut Schema,
    catalog: &Catalog,
    header_reader: &HeaderReader,
    opened: &mut Vec<Option<OpenedSource>>,
) -> Result<()> {
    for (index, source) in catalog.sources.iter().chain(&catalog.schema_source).enumerate() {
        opened.resize_with(opened.len().max(index + 1), || None);
        let file = opened[index].take().map_or_else(|| OpenedSource::new(source, header_reader), Ok)?;
        let has_sample = apply_sample(schema, &file.preamble);
        let is_text = file.storage.is_text();
        opened[index] = (!source.is_rereadable()).then_some(file);
        if has_sample || !is_text {
            break;
        }
    }
    Ok(())
}

/// Returns whether `preamble` has a sample.
fn apply_sample(schema: &mut Schema, preamble: &Preamble) -> bool {
    let name_index = schema.build_name_index();
    let is_positional = preamble.columns.as_ref().is_none_or(|file_columns| {
        file_columns.iter().map(|column| &column.name).eq(schema.columns.iter().map(|column| &column.name))
    });
    for (file_index, classes) in preamble.sampled_classes.iter().enumerate() {
        let find_by_name = || {
            let name = preamble.columns.as_ref()?.get(file_index)?.name.as_deref()?;
            name_index.get_indices(name).first().copied()
        };
        let index = if is_positional { Some(file_index) } else { find_by_name() };
        if let Some(column) = index.and_then(|index| schema.columns.get_mut(index))
            && column.ty.is_none()
        {
            column.ty = classes.infer_type();
            column.is_inferred_number = column.ty.is_some_and(Type::is_number);
        }
    }
    !preamble.sampled_classes.is_empty()
}
