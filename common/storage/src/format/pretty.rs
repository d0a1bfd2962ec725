//! `--to pretty`: human-readable output in aligned columns.

use bstr::ByteSlice;
use hpipe_core::row::{Dialect, Format, OperatorContext, Relation, Stream, name_to_bytes};
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::value::{Type, parse_number};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Column widths are computed from a sample of the first rows. A wider value in a later row shifts the cells after it
/// to the right.
const MAX_SAMPLE_ROWS: usize = 1000;
const MAX_SAMPLE_BYTES: usize = 1 << 20;
/// Caps the width of a column, so that one long value does not make every line wrap.
const MAX_COLUMN_WIDTH: usize = 80;
const COLUMN_SEPARATOR: &str = "  ";

/// A column is not truncated below this width, even if the line then wraps.
const MIN_TRUNCATED_WIDTH: usize = 8;

pub struct PrettyStyle {
    pub null_text: String,
    pub has_header: bool,
    /// If set, text is truncated so that a line fits in this width.
    pub terminal_width: Option<usize>,
}

#[derive(Default)]
struct PrettyPrinter {
    buffered_rows: Vec<Vec<String>>,
    buffered_bytes: usize,
    /// The width and alignment of each column. `None` until all sample rows have been buffered.
    column_layouts: Option<Vec<ColumnLayout>>,
}

#[derive(Clone, Copy, Default)]
struct ColumnLayout {
    width: usize,
    is_right_aligned: bool,
    /// The width at which a value is truncated. A number is never truncated.
    max_width: Option<usize>,
}

/// Formats the rows as lines of aligned text, with a header if any column has a name.
pub fn to_pretty(Relation { format, rows }: Relation, style: PrettyStyle) -> Stream {
    // A terminal shows the rows of a pipe as they arrive. Elsewhere the layout must not depend on timing.
    let flushes_each_block = style.terminal_width.is_some() && rows.size_hint == Stream::UNKNOWN_SIZE;
    rows.map_in_order(move |batch, context: &mut OperatorContext<PrettyPrinter>| {
        let rows: Vec<Vec<String>> =
            batch.block.rows.iter().map(|row| format_cells(row, &format.dialect, &style.null_text)).collect();
        let is_last = batch.is_last || batch.block.deferred_error.is_some();
        let out = &mut batch.scratch_rows;
        out.clear();
        context.in_order(|printer| {
            for row in rows {
                printer.buffered_bytes += row.iter().map(String::len).sum::<usize>();
                printer.buffered_rows.push(row);
                if printer.column_layouts.is_some()
                    || printer.buffered_rows.len() == MAX_SAMPLE_ROWS
                    || printer.buffered_bytes > MAX_SAMPLE_BYTES
                {
                    printer.flush_rows(&format, &style, out);
                }
            }
            if is_last || (flushes_each_block && !printer.buffered_rows.is_empty()) {
                printer.flush_rows(&format, &style, out);
            }
            Ok(())
        })?;
        batch.swap_in_scratch_rows();
        batch.block.source_location = None;
        Ok(())
    })
}

fn format_cells(row: &[u8], dialect: &Dialect, null_text: &str) -> Vec<String> {
    let format_cell = |field| match escape_unprintable(&dialect.decode_text(field)) {
        _ if dialect.is_null(field) => null_text.into(),
        text if text == null_text => format!("\"{text}\""),
        text => text,
    };
    row[..row.len() - 1].split(|&byte| byte == dialect.delimiter).map(format_cell).collect()
}

/// Escapes invalid UTF-8 and control characters, which the terminal would interpret.
fn escape_unprintable(text: &[u8]) -> String {
    let mut escaped = String::new();
    for (start, end, character) in text.char_indices() {
        let bytes = &text[start..end];
        if character.is_control() || bytes.to_str().is_err() {
            escaped.extend(bytes.escape_ascii().map(char::from));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

impl PrettyPrinter {
    fn flush_rows(&mut self, format: &Format, style: &PrettyStyle, out: &mut ByteStrings) {
        let rows = std::mem::take(&mut self.buffered_rows);
        let layouts = self.column_layouts.get_or_insert_with(|| {
            let schema = &format.schema;
            let has_column_names = style.has_header && schema.columns.iter().any(|column| column.name.is_some());
            let name_count = if has_column_names { schema.columns.len() } else { 0 };
            let column_names: Vec<String> =
                (0..name_count).map(|index| escape_unprintable(&name_to_bytes(&schema.name(index)))).collect();
            let compute_layout = |index: usize| {
                let values = || rows.iter().filter_map(|row| row.get(index));
                let name_width = column_names.get(index).map_or(0, |name| name.width());
                let are_all_numbers =
                    || values().all(|value| *value == style.null_text || parse_number(value.as_bytes()).is_some());
                ColumnLayout {
                    width: values().map(|value| value.width().min(MAX_COLUMN_WIDTH)).fold(name_width, usize::max),
                    is_right_aligned: schema.column(index).ty.map_or_else(are_all_numbers, Type::is_number),
                    max_width: None,
                }
            };
            let column_count = rows.iter().map(Vec::len).fold(column_names.len(), usize::max);
            let mut layouts: Vec<_> = (0..column_count).map(compute_layout).collect();
            if let Some(terminal_width) = style.terminal_width {
                fit_to_width(&mut layouts, terminal_width);
            }
            if has_column_names {
                let underlines: Vec<_> = layouts.iter().map(|layout| "-".repeat(layout.width)).collect();
                // These lines are not items of their own, so that they are not counted as rows.
                print_line(&column_names, &layouts, out);
                print_line(&underlines, &layouts, out);
            }
            layouts
        });
        for row in &rows {
            print_line(row, layouts, out);
            out.finish_item();
        }
    }
}

/// Narrows the widest text columns until a line fits in `line_width`.
fn fit_to_width(layouts: &mut [ColumnLayout], line_width: usize) {
    let mut total_width = layouts.iter().map(|layout| layout.width + COLUMN_SEPARATOR.len()).sum::<usize>();
    total_width = total_width.saturating_sub(COLUMN_SEPARATOR.len());
    let can_shrink = |layout: &&mut ColumnLayout| !layout.is_right_aligned && layout.width > MIN_TRUNCATED_WIDTH;
    while total_width > line_width
        && let Some(widest) = layouts.iter_mut().filter(can_shrink).max_by_key(|layout| layout.width)
    {
        widest.width -= 1;
        total_width -= 1;
    }
    let spare_width = line_width.saturating_sub(total_width);
    // The spare width is shared, so that a later value that is wider than the sample is truncated only if it must be.
    let text_column_count = layouts.iter().filter(|layout| !layout.is_right_aligned).count();
    for layout in layouts.iter_mut().filter(|layout| !layout.is_right_aligned) {
        layout.max_width = Some((layout.width + spare_width / text_column_count).max(MIN_TRUNCATED_WIDTH));
    }
}

fn truncate_to_width(cell: &str, max_width: usize) -> String {
    if cell.width() <= max_width {
        return cell.into();
    }
    let mut width = 0;
    let fits_in_width = |character: &char| {
        width += character.width().unwrap_or(0);
        width < max_width
    };
    cell.chars().take_while(fits_in_width).chain(['…']).collect()
}

fn print_line(cells: &[String], layouts: &[ColumnLayout], out: &mut ByteStrings) {
    let pad_cell = |(index, cell): (usize, &String)| {
        let layout = layouts.get(index).copied().unwrap_or_default();
        let cell = truncate_to_width(cell, layout.max_width.unwrap_or(usize::MAX));
        let padding = " ".repeat(layout.width.saturating_sub(cell.width()));
        if layout.is_right_aligned { padding + &cell } else { cell + &padding }
    };
    let line = cells.iter().enumerate().map(pad_cell).collect::<Vec<_>>().join(COLUMN_SEPARATOR);
    out.data.extend(line.trim_end_matches(' ').as_bytes());
    out.data.push(b'\n');
}
