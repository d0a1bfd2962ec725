//! Writes rows as JSON lines.

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::{Batch, Field, Projection, Relation, Representation, Row, Stream};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::json::{Json, write_string};
use hpipe_core::value::nested::{MapKeyStyle, write_canonical, write_element, write_field_name, write_list};
use hpipe_core::value::{Type, Value, print_without_exponent};

/// Formats each row as a JSON object on one line. All rows must have the same columns.
pub fn to_json_lines(Relation { format, rows }: Relation, has_plain_floats: bool) -> Stream {
    let mut projection = Projection::new(&format);
    let create_member = |column: usize| {
        let mut key_text = Buffer::default();
        write_field_name(&format.schema.name(column), &mut key_text);
        (key_text, projection.add_column(column))
    };
    let members: Vec<(Buffer, Field)> = (0..format.schema.columns.len()).map(create_member).collect();
    rows.map(move |batch| {
        let Batch { block, spans, scratch_rows: out, .. } = &mut *batch;
        out.clear();
        projection.for_each_row(block, spans, |row| {
            write_list(*b"{}", &members, &mut out.data, |(key_text, field), out| {
                out.extend_padded(key_text.padded(), key_text.len());
                write_field(row, *field, has_plain_floats, out)
            })
            .inspect_err(|_| out.truncate(row.index))?;
            out.push(b"\n");
            Ok(())
        });
        if let Err(utf8_error) = std::str::from_utf8(&out.data) {
            let invalid_row = out.bounds.partition_point(|&end| end as usize <= utf8_error.valid_up_to()) - 1;
            block.fail_at(
                invalid_row,
                failure!(
                    "this row has bytes that are not UTF-8, which JSON cannot represent"
                ).hint("if the input is text, add --encoding, such as --encoding windows-1252; encode binary data with base64()"),
            );
            out.truncate(invalid_row);
        }
        batch.swap_in_scratch_rows();
    })
}

fn write_field(row: Row, field: Field, has_plain_floats: bool, out: &mut Buffer) -> Result<()> {
    let column = &row.format().schema.columns[field.column];
    let ty = column.ty.unwrap_or(Type::String);
    if let (Representation::Json(_), Some((padded, len))) = (column.representation, row.padded_field(field)) {
        let text = row.format().dialect.decode_text(&padded[..len]);
        if padded[0] != b'"' && Json::is_valid(&text) {
            out.extend(&text)
        } else {
            write_string(&text, out)
        }
        return Ok(());
    }
    match row.parse_value(field, ty.to_physical())? {
        Value::Text(text) if ty.is_nested() => Json::parse(&text)
            .and_then(|value| write_canonical(value, ty, MapKeyStyle::Quoted, out))
            .map_err(|error| error.context(row.format().schema.format_label(field.column)))?,
        // JSON has no literal for NaN or infinity. Spark and DuckDB read them as quoted strings.
        value if ty.is_floating_point() && value.as_double().is_some_and(|number| !number.is_finite()) => {
            write_string(&value.into_text().unwrap_or_default(), out);
        }
        // A float is parsed as a double, so that it keeps its digits.
        _ if has_plain_floats
            && ty.is_floating_point()
            && let Value::Double(number) = row.parse_value(field, Type::Double)? =>
        {
            print_without_exponent(number, out)
        }
        value => write_element(&value, ty, out),
    }
    Ok(())
}
