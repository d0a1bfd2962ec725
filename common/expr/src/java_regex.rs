//! Translates Java's regular expressions to the syntax of the `regex` and `fancy_regex` crates. Constructs with no
//! equivalent are rejected.

use std::iter::Peekable;
use std::str::Chars;

/// Java's line terminators, as the body of a character class.
const LINE_TERMINATORS: &str = r"\n\r\x{85}\x{2028}\x{2029}";

/// The POSIX classes, which Java restricts to ASCII, as (name, body of a character class).
const POSIX_CLASSES: [(&str, &str); 13] = [
    ("Lower", "a-z"),
    ("Upper", "A-Z"),
    ("ASCII", r"\x00-\x7F"),
    ("Alpha", "a-zA-Z"),
    ("Digit", "0-9"),
    ("Alnum", "a-zA-Z0-9"),
    ("Punct", "[:punct:]"),
    ("Graph", "[:graph:]"),
    ("Print", "[:print:]"),
    ("Blank", r"\x20\t"),
    ("Cntrl", "[:cntrl:]"),
    ("XDigit", "0-9a-fA-F"),
    ("Space", r"\x20\t\n\x0B\x0C\r"),
];

#[derive(Default)]
pub struct Translation {
    pub pattern: String,
    /// Element `i` is the index in `pattern` of Java's capture group `i + 1`.
    pub group_indices: Vec<usize>,
    /// Java's `$` also matches before a final line terminator. The translation consumes that terminator in an extra
    /// capture group; these are the indices of those groups.
    pub terminator_groups: Vec<usize>,
    /// Whether `pattern` has a construct that no finite automaton can match, such as a back-reference.
    pub needs_backtracking: bool,
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    has_unicode_case: bool,
    has_unicode_classes: bool,
    dot_matches_all: bool,
    is_multiline: bool,
    has_unix_lines: bool,
    has_comments: bool,
}

struct Translator<'a> {
    rest: Peekable<Chars<'a>>,
    translation: Translation,
    flags: Flags,
    /// A stack of the flags to restore when each open group closes.
    outer_flags: Vec<Flags>,
    /// The number of capture groups emitted so far, including those in `terminator_groups`.
    group_count: usize,
    /// The name and the translated index of each named group.
    named_groups: Vec<(String, usize)>,
}

/// A parsed escape sequence, or an element of a character class.
enum PatternElement {
    Literal(char),
    /// A fragment in the syntax of the `regex` crate.
    Translated(String),
}

type TranslationResult<T> = Result<T, String>;

pub fn translate(java_pattern: &str) -> TranslationResult<Translation> {
    let unquoted = expand_quotes(java_pattern);
    let mut translator = Translator {
        rest: unquoted.chars().peekable(),
        translation: Translation::default(),
        named_groups: Vec::new(),
        flags: Flags::default(),
        outer_flags: Vec::new(),
        group_count: 0,
    };
    while let Some(character) = translator.next_char() {
        let fragment = translator.translate_token(character)?;
        translator.translation.pattern += &fragment;
    }
    Ok(translator.translation)
}

/// Replaces each character between `\Q` and `\E` with its hexadecimal escape.
fn expand_quotes(java_pattern: &str) -> String {
    let mut expanded = String::new();
    let mut rest = java_pattern;
    while let Some((before, after)) = rest.split_once('\\') {
        expanded += before;
        if let Some(quoted) = after.strip_prefix('Q') {
            let literal;
            (literal, rest) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            expanded.extend(literal.chars().map(to_hex_escape));
        } else {
            let escaped;
            (escaped, rest) = after.split_at(after.chars().next().map_or(0, char::len_utf8));
            expanded = expanded + "\\" + escaped;
        }
    }
    expanded + rest
}

fn to_hex_escape(character: char) -> String {
    format!(r"\x{{{:X}}}", u32::from(character))
}

fn reject_unsupported<T>(construct: &str) -> TranslationResult<T> {
    Err(format!("{construct} is not supported"))
}

impl Translator<'_> {
    /// Returns the next character, skipping whitespace and comments under `(?x)`.
    fn next_char(&mut self) -> Option<char> {
        loop {
            match self.rest.next()? {
                '#' if self.flags.has_comments => _ = self.rest.find(|&character| character == '\n'),
                whitespace if self.flags.has_comments && whitespace.is_ascii_whitespace() => {}
                character => return Some(character),
            }
        }
    }

    fn consume(&mut self, expected: char) -> bool {
        self.rest.next_if_eq(&expected).is_some()
    }

    fn consume_until(&mut self, end: char) -> String {
        self.rest.by_ref().take_while(|&character| character != end).collect()
    }

    fn translate_token(&mut self, character: char) -> TranslationResult<String> {
        let terminators = if self.flags.has_unix_lines { r"\n" } else { LINE_TERMINATORS };
        let multiline_flags = if self.flags.has_unix_lines { "m" } else { "mR" };
        Ok(match character {
            '\\' if self.consume('Z') => self.translate_end_anchor(),
            '\\' => match self.parse_escape()? {
                PatternElement::Literal(literal) => self.translate_literal(literal),
                PatternElement::Translated(fragment) => fragment,
            },
            '[' if self.is_unicode_case_insensitive() => format!("(?i:{})", self.translate_class()?),
            '[' => self.translate_class()?,
            '(' => self.open_group()?,
            ')' => {
                self.flags = self.outer_flags.pop().unwrap_or(self.flags);
                ")".into()
            }
            '.' if self.flags.dot_matches_all => "(?s:.)".into(),
            '.' => format!("[^{terminators}]"),
            '^' | '$' if self.flags.is_multiline => format!("(?{multiline_flags}:{character})"),
            '$' => self.translate_end_anchor(),
            '*' | '+' | '?' | '{' => {
                let repetition = if character == '{' { self.consume_until('}') + "}" } else { String::new() };
                if self.consume('+') {
                    self.translation.needs_backtracking = true;
                    return Ok(format!("{character}{repetition}+"));
                }
                format!("{character}{repetition}{}", if self.consume('?') { "?" } else { "" })
            }
            '^' | '|' => character.into(),
            _ => self.translate_literal(character),
        })
    }

    fn translate_end_anchor(&mut self) -> String {
        self.group_count += 1;
        self.translation.terminator_groups.push(self.group_count);
        if self.flags.has_unix_lines { r"(?:(\n)?\z)".into() } else { format!(r"(?:(\r\n|[{LINE_TERMINATORS}])?\z)") }
    }

    fn is_unicode_case_insensitive(&self) -> bool {
        self.flags.ignores_case && self.flags.has_unicode_case
    }

    fn translate_literal(&self, character: char) -> String {
        match character {
            _ if self.is_unicode_case_insensitive() => format!("(?i:{})", to_hex_escape(character)),
            'a'..='z' | 'A'..='Z' if self.flags.ignores_case => {
                format!("[{}{}]", character.to_ascii_lowercase(), character.to_ascii_uppercase())
            }
            _ => to_hex_escape(character),
        }
    }

    /// Translates the start of a group, or an inline flag setting. The `(` has been consumed.
    fn open_group(&mut self) -> TranslationResult<String> {
        self.outer_flags.push(self.flags);
        let has_question_mark = self.consume('?');
        let is_named = has_question_mark && self.consume('<');
        if has_question_mark && let Some(operator) = self.rest.next_if(|next| "=!>".contains(*next)) {
            self.translation.needs_backtracking = true;
            return Ok(format!("(?{}{operator}", if is_named { "<" } else { "" }));
        }
        if is_named {
            let name = self.consume_until('>');
            self.named_groups.push((name, self.group_count + 1));
        }
        if is_named || !has_question_mark {
            self.group_count += 1;
            self.translation.group_indices.push(self.group_count);
            return Ok("(".into());
        }
        let mut is_enabled = true;
        loop {
            let Flags { ignores_case, has_unicode_case, has_unicode_classes, .. } = &mut self.flags;
            match self.rest.next() {
                Some(':') => return Ok("(?:".into()),
                Some(')') => {
                    self.outer_flags.pop();
                    return Ok(String::new());
                }
                Some('-') => is_enabled = false,
                Some('i') => *ignores_case = is_enabled,
                Some('u') => *has_unicode_case = is_enabled,
                Some('U') => (*has_unicode_classes, *has_unicode_case) = (is_enabled, is_enabled),
                Some('s') => self.flags.dot_matches_all = is_enabled,
                Some('m') => self.flags.is_multiline = is_enabled,
                Some('d') => self.flags.has_unix_lines = is_enabled,
                Some('x') => self.flags.has_comments = is_enabled,

                _ => return Err("unknown flag after (?".into()),
            }
        }
    }

    /// Translates a character class. The `[` has been consumed.
    fn translate_class(&mut self) -> TranslationResult<String> {
        let mut class = String::from(if self.consume('^') { "[^" } else { "[" });
        let prefix_len = class.len();
        loop {
            let first = match self.next_char().ok_or("unclosed character class")? {
                ']' if class.len() > prefix_len => return Ok(class + "]"),
                '[' => PatternElement::Translated(self.translate_class()?),
                '&' if self.consume('&') => PatternElement::Translated("&&".into()),
                '\\' => self.parse_escape()?,
                literal => PatternElement::Literal(literal),
            };
            match first {
                PatternElement::Translated(fragment) => class += &fragment,
                PatternElement::Literal(first) => {
                    let last = self.parse_range_end()?.unwrap_or(first);
                    class += &self.translate_range(first, last);
                }
            }
        }
    }

    /// Parses the `-z` of a range such as `a-z` in a character class. Returns `None` if no range follows.
    fn parse_range_end(&mut self) -> TranslationResult<Option<char>> {
        let mut lookahead = self.rest.clone();
        if lookahead.next() != Some('-') || matches!(lookahead.next(), Some(']' | '[') | None) {
            return Ok(None);
        }
        match self.rest.nth(1) {
            Some('\\') if let PatternElement::Literal(last) = self.parse_escape()? => Ok(Some(last)),
            Some('\\') => Err("a range must end in a character".into()),
            last => Ok(last),
        }
    }

    /// Returns the class body for `first..=last`. Under `(?i)` it includes the other case of each ASCII letter.
    fn translate_range(&self, first: char, last: char) -> String {
        let swap_case = |letter: char| to_hex_escape(char::from(letter as u8 ^ b' '));
        let letters = (first..=last.min('z')).filter(|letter| self.flags.ignores_case && letter.is_ascii_alphabetic());
        format!("{}-{}", to_hex_escape(first), to_hex_escape(last)) + &letters.map(swap_case).collect::<String>()
    }

    /// Parses an escape sequence. The backslash has been consumed.
    fn parse_escape(&mut self) -> TranslationResult<PatternElement> {
        let letter = self.rest.next().ok_or("the pattern ends in a backslash")?;
        let build_class = |body: &str| {
            Ok(PatternElement::Translated(format!("[{}{body}]", if letter.is_ascii_uppercase() { "^" } else { "" })))
        };
        let code_point = match letter {
            'd' | 'D' | 'w' | 'W' | 's' | 'S' if self.flags.has_unicode_classes => {
                return Ok(PatternElement::Translated(format!(r"\{letter}")));
            }
            'd' | 'D' => return build_class("0-9"),
            'w' | 'W' => return build_class("a-zA-Z0-9_"),
            's' | 'S' => return build_class(r"\x20\t\n\x0B\x0C\r"),
            'h' | 'H' => return build_class(r"\x20\t\xA0\x{1680}\x{180E}\x{2000}-\x{200A}\x{202F}\x{205F}\x{3000}"),
            'v' | 'V' => return build_class(&format!(r"\x0B\x0C{LINE_TERMINATORS}")),
            'p' | 'P' => return build_class(&self.translate_property()?),
            'R' => return Ok(PatternElement::Translated(format!(r"(?:\r\n|[\x0B\x0C{LINE_TERMINATORS}])"))),
            // Up to Java 18, word boundaries are defined by Unicode letters, so `\b` and `\B` need no translation.
            'b' | 'B' | 'A' | 'z' => return Ok(PatternElement::Translated(format!(r"\{letter}"))),
            '1'..='9' | 'k' => return self.translate_back_reference(letter).map(PatternElement::Translated),
            '0' => self.parse_octal(),
            'x' if self.consume('{') => u32::from_str_radix(&self.consume_until('}'), 16).ok(),
            'x' => self.parse_hex(2),
            'u' => self.parse_hex(4),
            'c' => self.rest.next().map(|control| u32::from(control) ^ 64),
            't' | 'n' | 'r' | 'f' | 'a' | 'e' => "tnrfae".find(letter).map(|index| [9, 10, 13, 12, 7, 27][index]),
            _ if letter.is_ascii_alphabetic() => return reject_unsupported(&format!(r"\{letter}")),
            _ => Some(letter.into()),
        };
        code_point
            .and_then(char::from_u32)
            .map(PatternElement::Literal)
            .ok_or_else(|| format!(r"\{letter} is not a valid character escape"))
    }

    /// `first_character` follows the backslash. As in Java, further digits belong to the number only if such a group exists.
    fn translate_back_reference(&mut self, first_character: char) -> TranslationResult<String> {
        let index = match first_character.to_digit(10) {
            Some(digit) => {
                let groups = &self.translation.group_indices;
                let mut number = digit as usize;
                while let Some(longer_number) = self.rest.next_if_map(|next| {
                    let longer_number = next.to_digit(10).map(|digit| number * 10 + digit as usize);
                    longer_number.filter(|&longer_number| longer_number <= groups.len()).ok_or(next)
                }) {
                    number = longer_number;
                }
                groups.get(number - 1).copied()
            }
            None => {
                let name = self.consume_until('>');
                self.named_groups
                    .iter()
                    .find(|(group_name, _)| name.strip_prefix('<') == Some(group_name))
                    .map(|&(_, index)| index)
            }
        };
        let index = index.ok_or("a back-reference names no earlier group")?;
        self.translation.needs_backtracking = true;
        Ok(format!(r"(?{}:\{index})", if self.flags.ignores_case { "i" } else { "" }))
    }

    fn parse_hex(&mut self, digit_count: usize) -> Option<u32> {
        (0..digit_count).try_fold(0, |code, _| Some(code * 16 + self.rest.next()?.to_digit(16)?))
    }

    fn parse_octal(&mut self) -> Option<u32> {
        let mut code = self.rest.next()?.to_digit(8)?;
        for _ in 0..2 {
            let Some(digit) = self.rest.next_if(|digit| digit.is_digit(8) && code < 0o40) else { break };
            code = code * 8 + digit.to_digit(8)?;
        }
        Some(code)
    }

    /// Translates the property name after `\p` or `\P` to the body of a character class.
    fn translate_property(&mut self) -> TranslationResult<String> {
        let name = if self.consume('{') { self.consume_until('}') } else { self.rest.next().into_iter().collect() };
        let is_category = |name: &str| name.len() <= 2 && name.starts_with(['C', 'L', 'M', 'N', 'P', 'S', 'Z']);
        let has_case = ["Lower", "Upper", "Ll", "Lu", "Lt"].contains(&name.trim_start_matches("Is"));
        match POSIX_CLASSES.iter().find(|(posix_name, _)| *posix_name == name) {
            _ if has_case && self.flags.ignores_case => reject_unsupported(&format!(r"\p{{{name}}} under (?i)")),
            Some(_) if self.flags.has_unicode_classes => reject_unsupported(&format!(r"\p{{{name}}} under (?U)")),
            Some((_, body)) => Ok((*body).into()),
            None if is_category(name.trim_start_matches("Is")) => {
                Ok(format!(r"\p{{{}}}", name.trim_start_matches("Is")))
            }
            None if name.starts_with("Is") => Ok(format!(r"\p{{sc={}}}", &name[2..])),
            None if ["script=", "sc=", "gc=", "general_category="].iter().any(|key| name.starts_with(key)) => {
                Ok(format!(r"\p{{{name}}}"))
            }
            None => reject_unsupported(&format!(r"\p{{{name}}}")),
        }
    }
}
