//! Functions that return sort keys, for values whose order differs from the byte order of their text. `:natural`, `-V`
//! and nested values sort by these keys.

use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::key::encoding::push_value;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value, Vector, VectorData};

use super::definition::Parameter::{Any, Text};
use super::definition::{Function, bind_nested_kernel, define_custom, define_simple};
use super::digests::encode_hex;
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_simple(
        "natural_key",
        "a sort key that compares runs of digits as numbers",
        ("natural_key('chr2') < natural_key('chr10')", "true"),
        &[Text],
        Type::String,
        |call| {
            let texts = call.text_argument(0);
            call.build_text(|row, out| {
                for run in split_digit_runs(texts[row]) {
                    if run[0].is_ascii_digit() {
                        push_number_key(run, out);
                    } else {
                        out.extend(run);
                    }
                }
                Ok(true)
            })
        },
    ),
    define_simple(
        "version_key",
        "a sort key with the order of GNU sort -V",
        ("version_key('1.9~rc') < version_key('1.9')", "true"),
        &[Text],
        Type::String,
        |call| {
            let texts = call.text_argument(0);
            call.build_text(|row, out| {
                let text = texts[row];
                out.push(
                    b'0' + [&b""[..], b".", b".."]
                        .iter()
                        .position(|special_name| *special_name == text)
                        .unwrap_or(4 - usize::from(text.starts_with(b"."))) as u8,
                );
                push_version_key(strip_extensions(text), out);
                push_version_key(text, out);
                Ok(true)
            })
        },
    ),
    define_custom(
        "sort_key",
        "a sort key that compares arrays or structs element by element",
        ("sort_key(array(9)) < sort_key(array(10))", "true"),
        &[Any],
        bind_sort_key,
    ),
];

fn bind_sort_key(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let ty = arguments[0].kind.ty();
    if !matches!(ty, Type::Array(_) | Type::Struct(_) | Type::Union(_)) {
        return Err(usage!("expected an array, a struct or a union, found {}", ty.format_with_article()));
    }
    bind_nested_kernel(arguments, Type::String, |call, arguments| {
        let mut key = Buffer::default();
        call.try_map_rows(|row| {
            key.clear();
            push_nested_key(&arguments[0], row, &mut key);
            Ok((!arguments[0].is_null(row)).then(|| encode_hex(call, &key, b"0123456789abcdef")))
        })
    })
}

/// Appends the key of the value at `row`. Each value in a collection is preceded by `true` and the collection ends with
/// `false`, so a prefix sorts first.
fn push_nested_key(values: &Vector, row: usize, out: &mut Buffer) {
    let push_scalar = |value: Value, out: &mut Buffer| push_value(&Key::ascending(0, None), &value, out);
    match &values.data {
        VectorData::Nested(nested) if !values.is_null(row) => {
            for item in values.get_items(row) {
                for child in nested.children.iter() {
                    push_scalar(Value::Boolean(true), out);
                    push_nested_key(child, item, out);
                }
            }
            push_scalar(Value::Boolean(false), out);
        }
        _ => push_scalar(values.get(row), out),
    }
}

fn split_digit_runs(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
}

/// Appends a key that orders digit runs by numeric value. With leading zeros removed from `digits`, the key is: the
/// number of digits in `digits.len()` minus one, `digits.len()`, and `digits`. It consists only of digits, so it
/// compares with other text as digits do.
fn push_number_key(digits: &[u8], out: &mut Buffer) {
    let digits = &digits[digits.iter().take_while(|&&digit| digit == b'0').count()..];
    out.push(b'0' + digits.len().checked_ilog10().unwrap_or(0) as u8);
    Value::Int(digits.len() as i64).print(out);
    out.extend(digits);
}

/// Appends the version sort key of `text`. Digit runs compare as numbers. Within other runs, the ascending order is:
/// `~`, the end of the run, letters, all other bytes.
fn push_version_key(text: &[u8], out: &mut Buffer) {
    let ends_in_digit = text.last().is_some_and(u8::is_ascii_digit);
    for run in split_digit_runs(text).chain([&b"0"[..]].repeat(2 - usize::from(ends_in_digit))) {
        if run[0].is_ascii_digit() {
            out.push(b'1');
            push_number_key(run, out);
            continue;
        }
        for &byte in run {
            match byte {
                b'~' => out.push(b'0'),
                _ if byte.is_ascii_alphabetic() => out.extend(&[b'2', byte]),
                _ => out.extend(&[b'3', b'a' + (byte >> 4), b'a' + (byte & 15)]),
            }
        }
    }
}

/// Removes file extensions such as `.tar.gz`.
fn strip_extensions(mut text: &[u8]) -> &[u8] {
    let is_extension = |extension: &[u8]| {
        extension.first().is_some_and(|first| !first.is_ascii_digit())
            && extension.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'~')
    };
    while let Some(dot_offset) =
        memchr::memrchr(b'.', text).filter(|&offset| offset > 0 && is_extension(&text[offset + 1..]))
    {
        text = &text[..dot_offset];
    }
    text
}
