//! String functions. Positions and lengths count characters, and invalid UTF-8 bytes are preserved.

use std::borrow::Cow;

use bstr::ByteSlice;
use hpipe_core::error::Result;
use hpipe_core::runtime::buffer::{Buffer, copy_unpadded};
use hpipe_core::value::{NestedVector, Type, Value, Vector, VectorData};

use super::definition::Parameter::{Any, Integer, Optional, Text, Variadic};
use super::definition::{Function, bind_nested_kernel, define_custom, define_simple};
use crate::call::{Call, validate_result_len};
use crate::cast::iter_character_offsets;
use crate::chunk::EvalResult;
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_simple(
        "concat",
        "concatenates strings, as || does",
        ("concat('a', 1, 'b')", "a1b"),
        &[Text, Variadic],
        Type::String,
        concat_strings,
    ),
    define_custom(
        "concat_ws",
        "concatenates strings and array elements with a separator, and skips NULLs",
        ("concat_ws('-', 'a', null, array('b', 'c'))", "a-b-c"),
        &[Text, Any, Variadic],
        bind_concat_ws,
    ),
    define_simple(
        "length char_length character_length",
        "the number of characters",
        ("length('größe')", "5"),
        &[Text],
        Type::Int,
        |call| call.map(|text: &[u8]| iter_character_offsets(text).count() as i64),
    ),
    define_simple("octet_length", "the number of bytes", ("octet_length('größe')", "7"), &[Text], Type::Int, |call| {
        call.map(|text: &[u8]| text.len() as i64)
    }),
    define_simple(
        "substr substring mid",
        "the substring at a 1-based position, with an optional length; a negative position counts from the end",
        ("substr('hpipe', -4, 3)", "pip"),
        &[Text, Integer, Optional, Integer],
        Type::String,
        |call| {
            let (texts, positions, lengths) =
                (call.text_argument(0), call.argument::<i64>(1), call.argument_or(2, i64::MAX));
            call.map_rows(|row| get_substring(texts[row], positions[row], lengths[row]))
        },
    ),
    define_simple("lower lcase", "converts to lower case", ("lower('ÄB')", "äb"), &[Text], Type::String, |call| {
        change_case(call, u8::to_ascii_lowercase, str::to_lowercase)
    }),
    define_simple("upper ucase", "converts to upper case", ("upper('äb')", "ÄB"), &[Text], Type::String, |call| {
        change_case(call, u8::to_ascii_uppercase, str::to_uppercase)
    }),
    define_simple(
        "trim",
        "removes leading and trailing spaces, or the characters of a second argument",
        ("trim(' a b ')", "a b"),
        &[Text, Optional, Text],
        Type::String,
        |call| trim_spaces(call, true, true),
    ),
    define_simple(
        "ltrim",
        "removes leading spaces or given characters",
        ("ltrim('  a')", "a"),
        &[Text, Optional, Text],
        Type::String,
        |call| trim_spaces(call, true, false),
    ),
    define_simple(
        "rtrim",
        "removes trailing spaces or given characters",
        ("rtrim('a  ')", "a"),
        &[Text, Optional, Text],
        Type::String,
        |call| trim_spaces(call, false, true),
    ),
];

fn concat_strings<'a>(call: &Call<'a, '_>) -> EvalResult<Vector<'a>> {
    let parts: Vec<Cow<[&[u8]]>> = (0..call.arguments.len()).map(|index| call.argument(index)).collect();
    call.map_rows(|row| {
        let joined = call.chunk.arena.alloc_slice_fill_copy(parts.iter().map(|part| part[row].len()).sum(), 0);
        let mut start = 0;
        for part in &parts {
            start += copy_unpadded(&mut joined[start..], part[row]);
        }
        &*joined
    })
}

fn bind_concat_ws(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    bind_nested_kernel(arguments, Type::String, |call, arguments| {
        let mut joined = Buffer::default();
        call.compute_vector(Type::String, |row| {
            let Some(separator) = call.arguments[0].get_text(row) else { return Ok(Value::Null) };
            let mut pending_separator: &[u8] = b"";
            joined.clear();
            let mut push_part = |part: &[u8]| {
                joined.extend_short(pending_separator);
                joined.extend_short(part);
                pending_separator = &separator;
                validate_result_len(joined.len()).map(drop)
            };
            for values in &arguments[1..] {
                let (values, rows) = match &values.data {
                    VectorData::Nested(NestedVector { ty: Type::Array(_), children, .. }) => {
                        (&children[0], values.get_items(row))
                    }
                    _ => (&**values, row..row + 1),
                };
                rows.filter_map(|row| values.get_text(row)).try_for_each(|text| push_part(&text))?;
            }
            Ok(Value::Text(call.alloc_text(&*joined).into()))
        })
    })
}

fn get_substring(text: &[u8], position: i64, len: i64) -> &[u8] {
    let start_index =
        if position < 0 { iter_character_offsets(text).count() as i64 + position } else { (position - 1).max(0) };
    if start_index < 0 || len <= 0 {
        return &[];
    }
    let end = text.len().min(start_index.saturating_add(len) as usize);
    // The byte at `end` is checked too, because it may be a continuation byte of the last character.
    if text[..text.len().min(end + 1)].is_ascii() {
        return &text[end.min(start_index as usize)..end];
    }
    let mut offsets = iter_character_offsets(text);
    let start = offsets.nth(start_index as usize).unwrap_or(text.len());
    &text[start..offsets.nth(len as usize - 1).unwrap_or(text.len())]
}

#[inline(always)]
fn change_case<'a>(
    call: &Call<'a, '_>,
    convert_ascii: impl Fn(&u8) -> u8,
    convert_unicode: fn(&str) -> String,
) -> EvalResult<Vector<'a>> {
    let texts = call.argument::<&[u8]>(0);
    let arena = call.chunk.arena;
    // The strings are concatenated, so that a single loop checks and converts all of them.
    let mut concatenated = arena.alloc_slice_fill_copy(texts.iter().map(|text| text.len()).sum(), 0);
    let mut start = 0;
    for text in &*texts {
        start += copy_unpadded(&mut concatenated[start..], text);
    }
    let is_ascii = concatenated.is_ascii();
    concatenated.iter_mut().for_each(|byte| *byte = convert_ascii(byte));
    let converted: Vec<&[u8]> =
        texts.iter().map(|text| &*concatenated.split_off_mut(..text.len()).unwrap_or_default()).collect();
    call.map_rows(|row| {
        if is_ascii || texts[row].is_ascii() {
            return converted[row];
        }
        let chunks =
            texts[row].utf8_chunks().map(|chunk| [convert_unicode(chunk.valid()).as_bytes(), chunk.invalid()].concat());
        arena.alloc_slice_copy(&chunks.collect::<Vec<_>>().concat())
    })
}

fn trim_spaces<'a>(call: &Call<'a, '_>, trims_start: bool, trims_end: bool) -> EvalResult<Vector<'a>> {
    if call.arguments.len() > 1 {
        return call.try_map2(|mut text: &'a [u8], characters: &[u8]| {
            let is_removed = |character: char| characters.chars().any(|other| other == character);
            text = if trims_start { text.trim_start_with(is_removed) } else { text };
            Ok(Some(if trims_end { text.trim_end_with(is_removed) } else { text }))
        });
    }
    let texts = call.argument::<&[u8]>(0);
    call.map_rows(|row| {
        let text = &texts[row][texts[row].iter().take_while(|&&byte| trims_start && byte == b' ').count()..];
        &text[..text.len() - text.iter().rev().take_while(|&&byte| trims_end && byte == b' ').count()]
    })
}
