//! GNU sort's key syntax: `-k2,2nr`, and global options such as `-r` that apply to keys with no modifier letters.

use super::spec::{Collation, Key, KeySpec, parse_keys};
use crate::error::Result;
use crate::usage;
use crate::value::Type;

const MODIFIER_LETTERS: &str = "bdfghiMnRrV";

impl KeySpec {
    fn with_modifiers(mut self, modifiers: &str) -> Result<Self> {
        if let Some(letter) = modifiers.chars().find(|letter| !"fgnrV".contains(*letter)) {
            return Err(usage!(
                "GNU sort's key modifier \"{letter}\" is not supported; use an expression as the key instead"
            ));
        }
        let mut order_letters = "ngVf".chars().filter(|&letter| modifiers.contains(letter));
        (self.ty, self.collation) = match (order_letters.next(), order_letters.next()) {
            (Some(first), Some(second)) if second != 'f' || first == 'V' => {
                return Err(usage!("-{first} and -{second} cannot be combined"));
            }
            (Some('n'), _) => (Some(Type::UNBOUNDED_DECIMAL), None),
            (Some('g'), _) => (Some(Type::Double), None),
            (Some('V'), _) => (Some(Type::String), Some(Collation::Version)),
            (Some(_), _) => (Some(Type::String), Some(Collation::UpperCase)),
            (None, _) => (self.ty, self.collation),
        };
        Ok(Self { descending: self.descending || modifiers.contains('r'), ..self })
    }
}

/// Parses `key_list` as a GNU sort field range, or returns `None` if it has another syntax. A range with no modifier
/// letters is treated as GNU syntax only if `global_modifiers` is `Some`.
fn parse_gnu_keys(key_list: &str, global_modifiers: Option<&str>, has_limit: bool) -> Result<Option<Vec<KeySpec>>> {
    let parse_position = |text: &str| {
        let digits = text.trim_end_matches(|letter| MODIFIER_LETTERS.contains(letter));
        Some((digits.parse::<u16>().ok().filter(|&number| number > 0)?, text[digits.len()..].to_owned()))
    };
    let (start_text, end_text) = key_list.split_once(',').unwrap_or((key_list, key_list));
    let (Some((first, start_modifiers)), Some((last, end_modifiers))) =
        (parse_position(start_text), parse_position(end_text))
    else {
        return Ok(None);
    };
    let key_modifiers = start_modifiers + &end_modifiers;
    let modifiers = if key_modifiers.is_empty() { global_modifiers } else { Some(&*key_modifiers) };
    let Some(modifiers) = modifiers else { return Ok(None) };
    if last < first {
        return Err(usage!(
            "-k {key_list} is an empty field range in GNU sort's syntax; use a separate -k for each field"
        ));
    }
    // GNU sort has no row limit, so with `has_limit` the key stays untyped and is still checked for numbers.
    let create_key = |column_number: u16| {
        KeySpec::from_column_number(column_number, (!has_limit).then_some(Type::String)).with_modifiers(modifiers)
    };
    // A numeric key covers only its first field.
    let is_numeric = modifiers.contains(['n', 'g']);
    let mut keys = (first..=if is_numeric { first } else { last }).map(create_key).collect::<Result<Vec<_>>>()?;
    keys[0].includes_later_columns = !is_numeric && !key_list.contains(',');
    Ok(Some(keys))
}

/// Parses the `-k` values in `key_lists`. `global_modifiers` holds the letters of GNU sort's global options, such as
/// `nr`.
pub fn parse_sort_keys(key_lists: &[String], global_modifiers: Option<&str>, has_limit: bool) -> Result<Vec<KeySpec>> {
    let modifiers = global_modifiers.unwrap_or_default();
    if key_lists.is_empty() && !modifiers.contains(['n', 'g', 'f', 'V']) {
        if modifiers.contains('r') {
            return Ok(vec![KeySpec::from_column_index(Key::WHOLE_LINE, true, None)]);
        }
        return Ok(Vec::new());
    }
    let mut keys = Vec::new();
    let default_lists = ["1".to_owned()];
    for key_list in if key_lists.is_empty() { &default_lists[..] } else { key_lists } {
        match parse_gnu_keys(key_list, global_modifiers, has_limit)? {
            Some(range_keys) => keys.extend(range_keys),
            None => {
                for key in parse_keys(std::slice::from_ref(key_list))? {
                    let has_explicit_order = key.ty.is_some() || key.collation.is_some();
                    keys.push(
                        key.with_modifiers(&modifiers.replace(|letter| has_explicit_order && letter != 'r', ""))?,
                    );
                }
            }
        }
    }
    Ok(keys)
}
