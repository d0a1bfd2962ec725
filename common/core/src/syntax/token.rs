//! Splits text into tokens. Tokenizing never fails, because column names from a header may contain any character.

use std::ops::Range;

#[derive(Debug, Clone, PartialEq)]
pub enum Token<'a> {
    /// A keyword or an identifier; the grammar decides which.
    Word(&'a str),
    /// A token that starts with a digit, or with a point and a digit, including any suffix.
    Number(&'a str),
    /// The quote character and the unescaped text. Backticks delimit an identifier.
    Quoted(char, String),
    Symbol(&'static str),
    /// Any other character, or a quote that is never closed.
    Unknown(char),
}

const SYMBOLS: [&str; 28] = [
    "<=>", "<=", ">=", "<>", "!=", "==", "||", "<", ">", "=", "!", "+", "-", "*", "/", "%", "(", ")", ",", ":", ";",
    "&", "|", "^", "~", "[", "]", ".",
];

#[derive(Clone, Copy, PartialEq)]
pub enum LexerMode {
    /// The value of an option.
    OptionValue,
    /// A list of columns, in which a comment starts with `--` at the start or after a space.
    ColumnList,
    /// A script, with HiveQL comments and escapes.
    Script,
}

/// Returns the tokens of `source`, each with its byte range.
pub fn tokenize(source: &str, mode: LexerMode) -> impl Iterator<Item = (Range<usize>, Token<'_>)> {
    let mut rest = source.trim_start();
    let mut previous_token_end = None;
    std::iter::from_fn(move || {
        loop {
            let first_character = rest.chars().next()?;
            let start = source.len() - rest.len();
            let is_separated = previous_token_end.is_none_or(|end| end < start);
            if mode == LexerMode::Script
                && let Some((_, remainder)) = rest.strip_prefix("/*").and_then(|comment| comment.split_once("*/"))
            {
                rest = remainder.trim_start();
                continue;
            }
            if rest.starts_with("--") && (mode == LexerMode::Script || (mode == LexerMode::ColumnList && is_separated))
            {
                rest = rest.split_once('\n').map_or("", |(_, remainder)| remainder.trim_start());
                continue;
            }
            let token = match first_character {
                '"' | '\'' | '`'
                    if let Some(text) = take_quoted(&mut rest, first_character, mode == LexerMode::Script) =>
                {
                    Token::Quoted(first_character, text)
                }
                _ if rest.trim_prefix('.').starts_with(|digit: char| digit.is_ascii_digit()) => {
                    Token::Number(take_number(&mut rest))
                }
                _ if is_word_character(first_character) => Token::Word(take_while(&mut rest, is_word_character)),
                _ if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol)) => {
                    rest = &rest[symbol.len()..];
                    Token::Symbol(symbol)
                }
                _ => {
                    rest = &rest[first_character.len_utf8()..];
                    Token::Unknown(first_character)
                }
            };
            let range = start..source.len() - rest.len();
            rest = rest.trim_start();
            previous_token_end = Some(range.end);
            return Some((range, token));
        }
    })
}

pub fn is_typographic_quote(character: char) -> bool {
    matches!(character, '‘' | '’' | '“' | '”')
}

fn is_word_character(character: char) -> bool {
    let is_non_ascii_text = !(character.is_ascii() || character.is_whitespace() || is_typographic_quote(character));
    character.is_alphanumeric() || character == '_' || is_non_ascii_text
}

fn take_while<'a>(rest: &mut &'a str, mut predicate: impl FnMut(char) -> bool) -> &'a str {
    let prefix;
    (prefix, *rest) = rest.split_at(rest.find(|character| !predicate(character)).unwrap_or(rest.len()));
    prefix
}

fn take_number<'a>(rest: &mut &'a str) -> &'a str {
    let mut previous = ' ';
    take_while(rest, |character| {
        let follows_e = matches!(std::mem::replace(&mut previous, character), 'e' | 'E');
        is_word_character(character) || character == '.' || (follows_e && matches!(character, '+' | '-'))
    })
}

fn take_quoted(rest: &mut &str, quote: char, is_script: bool) -> Option<String> {
    let mut text = String::new();
    let mut characters = rest[1..].chars();
    loop {
        match characters.next()? {
            character
                if character == quote && (!characters.as_str().starts_with(quote) || (is_script && quote != '`')) =>
            {
                break;
            }
            character if character == quote => text.extend(characters.next()),
            '\\' if quote != '`' => {
                let (character, len) = decode_escape(characters.as_str(), is_script);
                text.push(character);
                characters = characters.as_str()[len..].chars();
            }
            character => text.push(character),
        }
    }
    *rest = characters.as_str();
    Some(text)
}

/// Decodes the escape sequence whose backslash precedes `remainder`. Returns the character and the number of bytes of
/// `remainder` consumed. Outside a script, an unknown escape keeps its backslash, so that `'\d+'` works as a regular
/// expression.
fn decode_escape(remainder: &str, is_script: bool) -> (char, usize) {
    let parse_code_point = |digits: Option<&str>, radix| char::from_u32(u32::from_str_radix(digits?, radix).ok()?);
    match remainder.chars().next() {
        Some('0' | '1') if let Some(character) = parse_code_point(remainder.get(..3), 8) => (character, 3),
        Some('u') if let Some(character) = parse_code_point(remainder.get(1..5), 16) => (character, 5),
        Some('0') => ('\0', 1),
        Some('n') => ('\n', 1),
        Some('r') => ('\r', 1),
        Some('t') => ('\t', 1),
        Some(character @ ('\\' | '\'' | '"')) => (character, 1),
        Some('b') if is_script => ('\u{8}', 1),
        Some('Z') if is_script => ('\u{1A}', 1),
        Some(character) if is_script && !"%_".contains(character) => (character, character.len_utf8()),
        _ => ('\\', 0),
    }
}
