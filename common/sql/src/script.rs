//! Splits a script into statements, and adds the source location to a statement's error.

use hpipe_core::error::Error;
use hpipe_core::syntax::{LexerMode, Token, tokenize};

pub struct StatementText<'a> {
    pub text: &'a str,
    /// The 1-based number of the line on which the statement starts.
    pub line: usize,
    /// The keyword, such as `set`, if the statement is a Hive shell command. Such a command is not SQL, so `text` may
    /// have an unclosed quote.
    pub shell_keyword: Option<&'static str>,
}

pub fn split_statements(script: &str) -> impl Iterator<Item = StatementText<'_>> {
    let mut remaining = script.trim_start_matches('\u{FEFF}');
    let mut line = 1;
    std::iter::from_fn(move || {
        let mut tokens = tokenize(remaining, LexerMode::Script).skip_while(|(_, token)| *token == Token::Symbol(";"));
        let (first_range, _) = tokens.next()?;
        let names_resource = remaining[first_range.end..]
            .trim_start()
            .split(|character: char| !character.is_alphabetic())
            .next()
            .is_some_and(|word| ["jar", "jars", "file", "files"].iter().any(|kind| word.eq_ignore_ascii_case(kind)));
        let shell_keyword = ["set", "reset", "add", "source", "exit", "quit", "dfs", "!"]
            .into_iter()
            .chain(names_resource.then_some("delete"))
            .find(|keyword| remaining[first_range.clone()].eq_ignore_ascii_case(keyword));
        let end = match shell_keyword {
            Some(_) => remaining[first_range.start..].find(';').map(|len| first_range.start + len),
            None => tokens.find(|(_, token)| *token == Token::Symbol(";")).map(|(range, _)| range.start),
        };
        let (consumed, unconsumed) = remaining.split_at(end.unwrap_or(remaining.len()));
        let statement = StatementText {
            text: &consumed[first_range.start..],
            line: line + consumed[..first_range.start].matches('\n').count(),
            shell_keyword,
        };
        remaining = unconsumed;
        line += consumed.matches('\n').count();
        Some(statement)
    })
}

/// Splits `command` into words as Hive does: at unquoted spaces, without the quotes that enclose a whole word.
pub fn split_command(command: &str) -> Vec<&str> {
    let mut open_quote = None;
    let words = command.split(|character| {
        if matches!(character, '\'' | '"') && open_quote.is_none_or(|quote| quote == character) {
            open_quote = open_quote.xor(Some(character));
        }
        character == ' ' && open_quote.is_none()
    });
    let words = words.filter(|word| !word.is_empty());
    words.map(|word| ['\'', '"'].iter().find_map(|&quote| word.strip_circumfix(quote, quote)).unwrap_or(word)).collect()
}

/// Prefixes `error` with its file and line, and appends an excerpt with a caret if it has an offset. `text` is the
/// statement that starts at `line`, after variable substitution.
pub fn attach_location(error: Error, file: &str, line: usize, text: &str) -> Error {
    const MAX_CONTEXT_LEN: usize = 70;
    let Some(offset) = error.statement_offset().map(|offset| text.floor_char_boundary(offset)) else {
        return error.context(format_args!("{file}:{line}"));
    };
    let (before, after) = text.split_at(offset);
    let prefix = before.rsplit('\n').next().unwrap_or_default();
    let prefix = &prefix[prefix.ceil_char_boundary(prefix.len().saturating_sub(MAX_CONTEXT_LEN))..];
    let suffix: String = after.lines().next().unwrap_or_default().chars().take(MAX_CONTEXT_LEN).collect();
    let line = line + before.matches('\n').count();
    let indent = " ".repeat(prefix.chars().count());
    let excerpt = format!("{prefix}{suffix}").replace('\t', " ");
    Error::new(error.kind(), format!("{file}:{line}: {error}\n  {excerpt}\n  {indent}^"))
}
