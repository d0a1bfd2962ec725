//! Functions that search and edit strings without patterns.

use bstr::ByteSlice;
use hpipe_core::failure;
use hpipe_core::value::{Type, Vector};
use memchr::memmem;

use super::definition::Parameter::{Integer, Optional, Text};
use super::definition::{Function, define_simple};
use crate::call::{Call, validate_result_len};
use crate::cast::iter_character_offsets;
use crate::chunk::EvalResult;

pub const FUNCTIONS: &[Function] = &[
    define_simple(
        "instr",
        "the 1-based position of a substring in a string, or 0",
        ("instr('hpipe', 'pe')", "4"),
        &[Text, Text],
        Type::Int,
        |call| call.try_map2(|text: &[u8], needle: &[u8]| Ok(Some(find_position(text, needle, 1)))),
    ),
    define_simple(
        "locate position",
        "like instr, with the substring first and an optional start position",
        ("locate('p', 'hpipe', 3)", "4"),
        &[Text, Text, Optional, Integer],
        Type::Int,
        |call| {
            let (needles, texts, starts) = (call.text_argument(0), call.text_argument(1), call.argument_or(2, 1));
            call.map_rows(|row| find_position(texts[row], needles[row], starts[row]))
        },
    ),
    define_simple(
        "quote",
        "a string in single quotes, with a backslash before each one in it",
        ("length(quote(\"it's\"))", "7"),
        &[Text],
        Type::String,
        |call| call.map(|text: &[u8]| call.alloc_text([b"'", &text.replace("'", "\\'")[..], b"'"].concat())),
    ),
    define_simple(
        "find_in_set",
        "the 1-based index of a string in a comma-separated list, or 0",
        ("find_in_set('b', 'a,b')", "2"),
        &[Text, Text],
        Type::Int,
        |call| {
            call.try_map2(|needle: &[u8], list: &[u8]| {
                Ok(Some(list.split_str(",").position(|item| item == needle).map_or(0, |index| index as i64 + 1)))
            })
        },
    ),
    define_simple(
        "substring_index",
        "the substring before the Nth delimiter, or after the Nth from the end if N is negative",
        ("substring_index('a.b.c', '.', -2)", "b.c"),
        &[Text, Text, Integer],
        Type::String,
        |call| {
            let (texts, delimiters, counts) = (call.text_argument(0), call.text_argument(1), call.argument::<i64>(2));
            call.map_rows(|row| match (texts[row], delimiters[row], counts[row]) {
                (_, [], _) | (_, _, 0) => &[][..],
                (text, delimiter, count @ 1..) => {
                    &text[..text.find_iter(delimiter).nth(count as usize - 1).unwrap_or(text.len())]
                }
                (text, delimiter, count) => {
                    let delimiter_offset = text.rfind_iter(delimiter).nth(count.unsigned_abs() as usize - 1);
                    &text[delimiter_offset.map_or(0, |offset| offset + delimiter.len())..]
                }
            })
        },
    ),
    define_simple(
        "replace",
        "replaces every occurrence of a substring",
        ("replace('a-b-c', '-', '+')", "a+b+c"),
        &[Text, Text, Text],
        Type::String,
        |call| {
            let texts = call.text_argument(0);
            let needles = call.text_argument(1);
            let replacements = call.text_argument(2);
            let mut finder = memmem::Finder::new(b"");
            call.build_text(|row, out| {
                let text = texts[row];
                let needle = needles[row];
                let mut copied_len = 0;
                if finder.needle() != needle {
                    finder = memmem::Finder::new(needle);
                }
                for start in finder.find_iter(text).take_while(|_| !needle.is_empty()) {
                    out.extend(&text[copied_len..start]);
                    out.extend(replacements[row]);
                    validate_result_len(out.len())?;
                    copied_len = start + needle.len();
                }
                out.extend(&text[copied_len..]);
                Ok(true)
            })
        },
    ),
    define_simple(
        "translate",
        "maps each character of the second argument to the corresponding one of the third, or deletes it",
        ("translate('a-b:c', '-:', '+')", "a+bc"),
        &[Text, Text, Text],
        Type::String,
        |call| {
            let (texts, from_sets, to_sets) = (call.text_argument(0), call.text_argument(1), call.text_argument(2));
            call.build_text(|row, out| {
                for character in split_characters(texts[row]) {
                    let index = if from_sets[row].contains(&character[0]) {
                        split_characters(from_sets[row]).position(|candidate| candidate == character)
                    } else {
                        None
                    };
                    let replacement = match index {
                        Some(index) => split_characters(to_sets[row]).nth(index),
                        None => Some(character),
                    };
                    for &byte in replacement.unwrap_or_default() {
                        out.push(byte);
                    }
                }
                Ok(true)
            })
        },
    ),
    define_simple(
        "reverse",
        "reverses the characters of a string",
        ("reverse('größe')", "eßörg"),
        &[Text],
        Type::String,
        |call| {
            call.map(|text: &[u8]| {
                let reversed = call.chunk.arena.alloc_slice_copy(text);
                if !text.is_ascii() {
                    reversed.chunk_by_mut(|_, next| next & 0xC0 == 0x80).for_each(<[u8]>::reverse);
                }
                reversed.reverse();
                &*reversed
            })
        },
    ),
    define_simple(
        "repeat",
        "repeats a string N times",
        ("repeat('ab', 3)", "ababab"),
        &[Text, Integer],
        Type::String,
        |call| {
            call.try_map2(|text: &[u8], count: i64| {
                validate_result_len(text.len().saturating_mul(count.max(0) as usize))
                    .map(|_| Some(call.alloc_text(text.repeat(count.max(0) as usize))))
            })
        },
    ),
    define_simple(
        "space",
        "a string of N spaces",
        ("concat('a', space(2), 'b')", "a  b"),
        &[Integer],
        Type::String,
        |call| {
            call.try_map(|count: i64| {
                validate_result_len(count.max(0) as usize)
                    .map(|len| Some(&*call.chunk.arena.alloc_slice_fill_copy(len, b' ')))
            })
        },
    ),
    define_simple(
        "lpad",
        "left-pads or truncates a string to a length",
        ("lpad('7', 3, '0')", "007"),
        &[Text, Integer, Text],
        Type::String,
        |call| pad_string(call, true),
    ),
    define_simple(
        "rpad",
        "right-pads or truncates a string to a length",
        ("rpad('ab', 5, '.-')", "ab.-."),
        &[Text, Integer, Text],
        Type::String,
        |call| pad_string(call, false),
    ),
    define_simple(
        "initcap",
        "converts each word's first letter to upper case, and the rest to lower case",
        ("initcap('the HIVE')", "The Hive"),
        &[Text],
        Type::String,
        |call| {
            let texts = call.text_argument(0);
            call.build_text(|row, out| {
                let mut starts_word = true;
                for bytes in split_characters(texts[row]) {
                    match bytes.to_str().ok().and_then(|text| text.chars().next()) {
                        _ if let [byte @ ..0x80] = bytes => {
                            out.push(if starts_word { byte.to_ascii_uppercase() } else { byte.to_ascii_lowercase() })
                        }
                        Some(letter) if starts_word && letter.to_uppercase().len() == 1 => {
                            out.extend(letter.to_uppercase().to_string().as_bytes())
                        }
                        Some(letter) => out.extend(letter.to_lowercase().to_string().as_bytes()),
                        None => out.extend(bytes),
                    }
                    starts_word = bytes[0].is_ascii_whitespace();
                }
                Ok(true)
            })
        },
    ),
    define_simple(
        "ascii",
        "the first byte as a signed number, or 0",
        ("ascii('A')", "65"),
        &[Text],
        Type::Int,
        |call| call.map(|text: &[u8]| text.first().map_or(0, |&byte| i64::from(byte as i8))),
    ),
    define_simple(
        "chr",
        "the character with this code, modulo 256",
        ("chr(65)", "A"),
        &[Integer],
        Type::String,
        |call| {
            call.map(|code: i64| call.alloc_text(if code < 0 { String::new() } else { char::from(code as u8).into() }))
        },
    ),
    define_simple(
        "levenshtein",
        "the Levenshtein edit distance between two strings",
        ("levenshtein('kitten', 'sitting')", "3"),
        &[Text, Text],
        Type::Int,
        |call| {
            call.try_map2(|left: &[u8], right: &[u8]| {
                Ok(Some(strsim::levenshtein(&left.to_str_lossy(), &right.to_str_lossy()) as i64))
            })
        },
    ),
    define_simple(
        "soundex",
        "the Soundex code of an English name",
        ("soundex('Miller')", "M460"),
        &[Text],
        Type::String,
        |call| call.try_map(|text: &[u8]| compute_soundex(text).map(|code| Some(call.alloc_text(code)))),
    ),
];

#[inline]
fn split_characters(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|_, next| next & 0xC0 == 0x80)
}

/// Returns the 1-based character position of the first `needle` at or after `start_position`, or 0 if there is none.
fn find_position(text: &[u8], needle: &[u8], start_position: i64) -> i64 {
    let start_offset = usize::try_from(start_position - 1)
        .ok()
        .and_then(|character_index| iter_character_offsets(text).chain([text.len()]).nth(character_index));
    start_offset
        .and_then(|start_offset| Some(start_offset + text[start_offset..].find(needle)?))
        .map_or(0, |offset| iter_character_offsets(&text[..offset]).count() as i64 + 1)
}

fn pad_string<'a>(call: &Call<'a, '_>, pads_left: bool) -> EvalResult<Vector<'a>> {
    let (texts, lengths, paddings) = (call.text_argument(0), call.argument::<i64>(1), call.text_argument(2));
    call.build_text(|row, out| {
        let Ok(len) = usize::try_from(lengths[row]) else { return Ok(false) };
        let text = &texts[row]
            [..iter_character_offsets(texts[row]).nth(validate_result_len(len)?).unwrap_or(texts[row].len())];
        let padding_len = len - iter_character_offsets(text).count();
        out.extend(if pads_left { b"" } else { text });
        std::iter::repeat_n(paddings[row], if paddings[row].is_empty() { 0 } else { padding_len })
            .flat_map(split_characters)
            .take(padding_len)
            .for_each(|character| out.extend(character));
        out.extend(if pads_left { text } else { b"" });
        Ok(padding_len == 0 || !paddings[row].is_empty())
    })
}

fn compute_soundex(text: &[u8]) -> hpipe_core::error::Result<Vec<u8>> {
    const DIGIT_BY_LETTER: &[u8; 26] = b"01230120022455012623010202";
    if text.chars().any(|character| character.is_alphabetic() && !character.is_ascii()) {
        return Err(failure!("soundex has no code for the letters of {}", hpipe_core::error::quote_value(text)));
    }
    let mut letters = text.iter().filter(|byte| byte.is_ascii_alphabetic()).map(u8::to_ascii_uppercase);
    let Some(first_letter) = letters.next() else { return Ok(Vec::new()) };
    let mut code = vec![first_letter];
    let mut previous_digit = DIGIT_BY_LETTER[usize::from(first_letter - b'A')];
    for digit in
        letters.filter(|letter| !b"HW".contains(letter)).map(|letter| DIGIT_BY_LETTER[usize::from(letter - b'A')])
    {
        if digit != b'0' && digit != previous_digit {
            code.push(digit);
        }
        previous_digit = digit;
    }
    code.resize(4, b'0');
    Ok(code)
}
