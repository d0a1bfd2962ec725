//! Functions that extract values from JSON strings.

use bstr::ByteSlice;
use bumpalo::Bump;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::usage;
use hpipe_core::value::json::{Json, Member};
use hpipe_core::value::nested::write_list;
use hpipe_core::value::{Type, Value, move_to_arena};

use super::definition::Parameter::Text;
use super::definition::{Function, bind_kernel, define_custom};
use super::prepared::Prepared;
use crate::call::{Call, validate_result_len};
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "json_read",
        "parses JSON as an array, a map or a struct of the type in the second argument",
        ("json_read('{\"a\": [1]}', 'struct<a:array<int>>').a[0]", "1"),
        &[Text, Text],
        bind_json_read,
    ),
    define_custom(
        "get_json_object",
        "extracts the value at a JSON path of $, .name, [N] and [*]",
        ("get_json_object('{\"a\":[1,{\"b\":\"x\"}]}', '$.a[1].b')", "x"),
        &[Text, Text],
        |arguments| bind_json_path(arguments, NumberStyle::Original),
    ),
];

pub fn bind_json_path(arguments: Vec<TypedExpr>, number_style: NumberStyle) -> Result<TypedExpr> {
    let path = Prepared::new(&arguments, 1, "", parse_path)?;
    bind_kernel(arguments, Type::String, move |call| {
        let texts = call.text_argument(0);
        let mut path = path.for_call(call);
        let mut matches = Vec::new();
        let mut documents = call.chunk.documents.borrow_mut();
        let mut printer = JsonPrinter::new(call, number_style);
        call.try_map_rows(|row| {
            let Some((document, members)) = documents.parse(call.chunk.rows[row], texts[row])? else {
                return Ok(None);
            };
            matches.clear();
            match &path.get(row)?[..] {
                [PathStep::Member(name), rest @ ..] if !members.is_empty() => match find_member(members, name) {
                    Some(child) if rest.is_empty() => return Ok(printer.format_unquoted(child)),
                    Some(child) => evaluate_path(child, rest, &mut matches),
                    None => {}
                },
                steps => evaluate_path(document, steps, &mut matches),
            }
            match matches[..] {
                [] => Ok(None),
                [single_match] => Ok(printer.format_unquoted(single_match)),
                _ => printer.format_list(&matches).map(Some),
            }
        })
    })
}

fn bind_json_read(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let ty: Type = match arguments.remove(1).as_constant() {
        Some(Value::Text(name)) => name.to_str_lossy().parse()?,
        _ => return Err(usage!("the type must be a string literal")),
    };
    if !ty.is_nested() {
        return Err(usage!("the type must be an array, a map or a struct, not {ty}"));
    }
    let text = bind_kernel(arguments, Type::String, |call| {
        call.try_map(|text: &[u8]| Ok(Some(text).filter(|text| !matches!(text.trim_ascii(), b"" | b"null"))))
    })?;
    text.cast_to(ty)
}

/// How the numbers in an extracted value are printed.
#[derive(Clone, Copy)]
pub enum NumberStyle {
    /// With the digits of the document.
    Original,
    /// As Hive prints them after parsing.
    Java,
}

impl NumberStyle {
    fn write_compact(self, value: Json, out: &mut Buffer) {
        match self {
            Self::Original => value.write_compact(out),
            Self::Java => value.write_as_hive(out),
        }
    }
}

/// Formats the results of JSON functions.
pub struct JsonPrinter<'a> {
    arena: &'a Bump,
    number_style: NumberStyle,
    text: Buffer,
}

impl<'a> JsonPrinter<'a> {
    pub fn new(call: &Call<'a, '_>, number_style: NumberStyle) -> Self {
        Self { arena: call.chunk.arena, number_style, text: Buffer::default() }
    }

    /// Returns `value` as compact JSON, unquoted if it is a string. Returns `None` for JSON's null.
    #[inline(always)]
    pub fn format_unquoted(&mut self, value: Json<'a>) -> Option<&'a [u8]> {
        match value.0[0] {
            b'"' => Some(move_to_arena(value.decode_text(), self.arena)),
            _ if value.is_null() => None,
            _ if value.0.iter().all(u8::is_ascii_digit) => Some(value.0),
            _ => {
                self.text.clear();
                self.number_style.write_compact(value, &mut self.text);
                Some(self.arena.alloc_slice_copy(&self.text))
            }
        }
    }

    fn format_list(&mut self, values: &[Json]) -> Result<&'a [u8]> {
        self.text.clear();
        write_list(*b"[]", values, &mut self.text, |&value, out| {
            self.number_style.write_compact(value, out);
            Ok(())
        })?;
        validate_result_len(self.text.len())?;
        Ok(self.arena.alloc_slice_copy(&self.text))
    }
}

/// Returns the value of the member `name`. As in Hive, the last duplicate takes precedence.
#[inline]
pub fn find_member<'a>(members: &[Member<'a>], name: &[u8]) -> Option<Json<'a>> {
    members.iter().rfind(|(key, _)| key.has_text(name)).map(|&(_, value)| value)
}

/// Like `find_member`, for an `object` whose members have not been listed.
fn get_member<'a>(object: Json<'a>, name: &[u8]) -> Option<Json<'a>> {
    let mut last_match = None;
    object.for_each_member(|key, value| last_match = if key.has_text(name) { Some(value) } else { last_match });
    last_match
}

enum PathStep {
    Member(Vec<u8>),
    Element(usize),
    AllElements,
}

fn parse_path(path_text: &[u8]) -> Result<Vec<PathStep>> {
    let parse = || {
        let mut rest = path_text.strip_prefix(b"$")?;
        let mut steps = Vec::new();
        while let Some(&delimiter) = rest.split_off_first() {
            let token =
                rest.split_off(..rest.find_byteset(".[").unwrap_or(rest.len())).filter(|token| !token.is_empty())?;
            steps.push(match (delimiter, token.strip_suffix(b"]")) {
                (b'.', _) => PathStep::Member(token.into()),
                (b'[', Some(b"*")) => PathStep::AllElements,
                (b'[', Some(digits)) => PathStep::Element(digits.to_str().ok()?.parse().ok()?),
                _ => return None,
            });
        }
        Some(steps)
    };
    parse()
        .ok_or_else(|| usage!("invalid JSON path {}; expected a path such as $.items[0].name", quote_value(path_text)))
}

/// Appends the values at `path` to `matches`. As in Hive, a member step on an array applies to each of its objects, and
/// resulting arrays are flattened.
fn evaluate_path<'a>(value: Json<'a>, path: &[PathStep], matches: &mut Vec<Json<'a>>) {
    match (path.split_first(), value.elements()) {
        (None, _) => {
            if !value.is_null() {
                matches.push(value);
            }
        }
        (Some((PathStep::Member(name), rest)), None) => {
            if let Some(child) = get_member(value, name) {
                evaluate_path(child, rest, matches);
            }
        }
        (Some((PathStep::Member(name), rest)), Some(objects)) => {
            let mut children = Vec::new();
            for child in objects.filter_map(|object| get_member(object, name)) {
                children.extend(child.elements().map_or_else(|| vec![child], Vec::from_iter));
            }
            match rest.split_first() {
                Some((PathStep::Element(index), rest)) => {
                    if let Some(&child) = children.get(*index) {
                        evaluate_path(child, rest, matches);
                    }
                }
                Some((PathStep::AllElements, rest)) => {
                    children.into_iter().for_each(|child| evaluate_path(child, rest, matches))
                }
                _ => children.into_iter().for_each(|child| evaluate_path(child, rest, matches)),
            }
        }
        (Some((PathStep::Element(index), rest)), Some(mut elements)) => {
            if let Some(child) = elements.nth(*index) {
                evaluate_path(child, rest, matches);
            }
        }
        (Some((PathStep::AllElements, rest)), Some(elements)) => {
            elements.for_each(|child| evaluate_path(child, rest, matches))
        }
        (Some(_), None) => {}
    }
}
