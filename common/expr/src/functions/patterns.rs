//! LIKE and regular expression functions.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{Element, ItemRange, Type, Vector};

use super::collections::deduplicate_keys;
use super::definition::Parameter::{Integer, Optional, Text};
use super::definition::{Function, bind_kernel, define_custom};
use super::prepared::Prepared;
use crate::call::{Call, validate_result_len};
use crate::chunk::EvalResult;
use crate::pattern::{Matcher, Pattern, Syntax};
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "like",
        "whether the entire string matches a pattern, where % is any sequence and _ any character",
        ("'hpipe' like 'h_i%'", "true"),
        &[Text, Text],
        |arguments| {
            let pattern = Prepared::new(&arguments, 1, "", |text| Pattern::new(text, Syntax::Like))?;
            bind_kernel(arguments, Type::Boolean, move |call| {
                match_each_row(call, &pattern, |matcher, text, _| Ok(Some(matcher.is_match(text)?)))
            })
        },
    ),
    define_custom(
        "rlike regexp",
        "whether a regular expression matches anywhere",
        ("'item-12' rlike '\\\\d+$'", "true"),
        &[Text, Text],
        |arguments| bind_regex_match(arguments, true),
    ),
    define_custom(
        "regexp_extract",
        "a capture group of the first match: by default 1, and 0 is the entire match",
        ("regexp_extract('item-12', '-([0-9]+)')", "12"),
        &[Text, Text, Optional, Integer],
        |arguments| {
            let pattern = prepare_java_pattern(&arguments, 1, "")?;
            bind_kernel(arguments, Type::String, move |call| {
                let group_indices = call.argument_or(2, 1i64);
                match_each_row(call, &pattern, |matcher, text, row| matcher.extract(text, group_indices[row]))
            })
        },
    ),
    define_custom(
        "regexp_replace",
        "replaces every match; $1 is the first capture group",
        ("regexp_replace('a1b22', '([0-9]+)', '<$1>')", "a<1>b<22>"),
        &[Text, Text, Text],
        |arguments| {
            let pattern = prepare_java_pattern(&arguments, 1, "")?;
            bind_kernel(arguments, Type::String, move |call| {
                let replacements = call.text_argument(2);
                let mut out = Buffer::default();
                match_each_row(call, &pattern, |matcher, text, row| {
                    let mut copied_len = 0;
                    let needs_groups = replacements[row].contains(&b'$');
                    out.clear();
                    matcher.for_each_match(text, needs_groups, |regex_match| {
                        out.extend(&text[copied_len..regex_match.range.start]);
                        copied_len = regex_match.range.end;
                        expand_replacement(
                            replacements[row],
                            |group| {
                                regex_match.get_group(group).map(|range| range.map_or(&[][..], |range| &text[range]))
                            },
                            &mut out,
                        )
                    })?;
                    out.extend(&text[copied_len..]);
                    Ok(Some(call.alloc_text(&*out)))
                })
            })
        },
    ),
    define_custom(
        "split",
        "splits a string at the matches of a regular expression",
        ("split('a,b,,c', ',')", "[\"a\",\"b\",\"\",\"c\"]"),
        &[Text, Text],
        bind_split,
    ),
    define_custom(
        "str_to_map",
        "parses key-value pairs into a map; the pair and key-value delimiter patterns default to , and :",
        ("str_to_map('a:1,b:2')", "{\"a\":\"1\",\"b\":\"2\"}"),
        &[Text, Optional, Text, Text],
        bind_str_to_map,
    ),
];

fn bind_split(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    const RESULT_TYPE: Type = Type::Array(&Type::String);
    let pattern = prepare_java_pattern(&arguments, 1, "")?;
    bind_kernel(arguments, RESULT_TYPE, move |call| {
        let (mut parts, mut ranges) = (Vec::new(), vec![ItemRange::default(); call.chunk.len()]);
        let Vector { nulls, .. } = match_each_row(call, &pattern, |matcher, text, row| {
            let start = parts.len();
            matcher.split(text, &mut parts)?;
            ranges[row] = ItemRange::new(start..parts.len());
            Ok(Some(true))
        })?;
        Ok(Vector::new_nested(RESULT_TYPE, ranges, vec![Vector::new(parts, Vec::new())], nulls))
    })
}

fn bind_str_to_map(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    const RESULT_TYPE: Type = Type::Map(&[Type::String; 2]);
    let pair_delimiter = prepare_java_pattern(&arguments, 1, ",")?;
    let key_delimiter = prepare_java_pattern(&arguments, 2, ":")?;
    bind_kernel(arguments, RESULT_TYPE, move |call| {
        let mut constant_key_matcher = key_delimiter.constant().map(Pattern::matcher);
        let mut key_delimiters = key_delimiter.for_call(call);
        let (mut pairs, mut keys, mut values, mut items) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut ranges = vec![ItemRange::default(); call.chunk.len()];
        let Vector { nulls, .. } = match_each_row(call, &pair_delimiter, |matcher, text, row| {
            pairs.clear();
            matcher.split(text, &mut pairs)?;
            while !text.is_empty() && pairs.pop_if(|pair| pair.is_empty()).is_some() {}
            let (first_key, start) = (keys.len(), items.len());
            for pair in &pairs {
                let (key, value) = match &mut constant_key_matcher {
                    Some(key_matcher) => key_matcher.split_once(pair)?,
                    None => key_delimiters.get(row)?.matcher().split_once(pair)?,
                };
                keys.push(key);
                values.push(value);
            }
            deduplicate_keys(&keys, first_key..keys.len(), &mut items);
            ranges[row] = ItemRange::new(start..items.len());
            Ok(Some(true))
        })?;
        let children = vec![Vector::new(keys, Vec::new()).gather(&items), Vector::from_options(values).gather(&items)];
        Ok(Vector::new_nested(RESULT_TYPE, ranges, children, nulls))
    })
}

pub fn prepare_java_pattern(
    arguments: &[TypedExpr],
    argument_index: usize,
    default: &str,
) -> Result<Prepared<Pattern>> {
    Prepared::new(arguments, argument_index, default, |text| Pattern::new(text, Syntax::Java))
}

/// Calls `compute_row` with each row's matcher, first argument and row index.
#[inline(always)]
pub fn match_each_row<'a, T: Element<'a>>(
    call: &Call<'a, '_>,
    pattern: &Prepared<Pattern>,
    mut compute_row: impl FnMut(&mut Matcher, &'a [u8], usize) -> Result<Option<T>>,
) -> EvalResult<Vector<'a>> {
    let texts = call.text_argument(0);
    let mut patterns = pattern.for_call(call);
    match pattern.constant().map(Pattern::matcher) {
        Some(mut matcher) => call.try_map_rows(|row| compute_row(&mut matcher, texts[row], row)),
        None => call.try_map_rows(|row| compute_row(&mut patterns.get(row)?.matcher(), texts[row], row)),
    }
}

/// In Hive, the empty regular expression matches nothing.
pub fn bind_regex_match(arguments: Vec<TypedExpr>, empty_pattern_matches: bool) -> Result<TypedExpr> {
    let pattern = prepare_java_pattern(&arguments, 1, "")?;
    bind_kernel(arguments, Type::Boolean, move |call| {
        let patterns = call.text_argument(1);
        match_each_row(call, &pattern, |matcher, text, row| {
            Ok(Some((empty_pattern_matches || !patterns[row].is_empty()) && matcher.is_match(text)?))
        })
    })
}

/// Expands `replacement` with Java's syntax: `$N` is capture group N, and a backslash escapes the next character.
/// `get_group` returns `None` for a group that the pattern does not have.
fn expand_replacement<'t>(
    replacement: &[u8],
    get_group: impl Fn(usize) -> Option<&'t [u8]>,
    out: &mut Buffer,
) -> Result<()> {
    let mut rest = replacement;
    let syntax_error = || {
        failure!(
            "the replacement {} has an unescaped \\ or $, or refers to a group that the pattern does not have",
            quote_value(replacement)
        )
    };
    let peek_digit = |rest: &[u8]| char::from(*rest.first()?).to_digit(10).map(|digit| digit as usize);
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'\\' => out.push(*rest.split_off_first().ok_or_else(syntax_error)?),
            b'$' => {
                let mut group_index = peek_digit(rest).ok_or_else(syntax_error)?;
                rest = &rest[1..];
                while let Some(extended_index) = peek_digit(rest)
                    .map(|digit| group_index * 10 + digit)
                    .filter(|&extended_index| get_group(extended_index).is_some())
                {
                    (group_index, rest) = (extended_index, &rest[1..]);
                }
                out.extend(get_group(group_index).ok_or_else(syntax_error)?);
            }
            _ => out.push(byte),
        }
    }
    validate_result_len(out.len()).map(drop)
}
