//! A cursor over tokens, with the primitives that all the recursive-descent grammars use.

use std::ops::Range;

use super::token::{LexerMode, Token, is_typographic_quote, tokenize};
use crate::error::{Error, Result, quote_value};
use crate::usage;

pub struct Parser<'a> {
    source: &'a str,
    tokens: Vec<(Range<usize>, Token<'a>)>,
    token_index: usize,
    depth: usize,
    /// Whether the source is a HiveQL script instead of an option's value.
    pub is_script: bool,
}

impl<'a> Parser<'a> {
    pub const MAX_DEPTH: usize = 500;

    pub fn new(source: &'a str) -> Self {
        Self::with_mode(source, LexerMode::OptionValue)
    }

    pub fn with_mode(source: &'a str, mode: LexerMode) -> Self {
        Self {
            source,
            tokens: tokenize(source, mode).collect(),
            token_index: 0,
            depth: 0,
            is_script: mode == LexerMode::Script,
        }
    }

    /// The byte offset in the source at which the next token starts.
    pub fn offset(&self) -> usize {
        self.tokens.get(self.token_index).map_or(self.source.trim_end().len(), |(range, _)| range.start)
    }

    /// Whether the next tokens are the keywords and symbols in `expected`. Consumes nothing.
    pub fn is_at_sequence(&mut self, expected: &[&str]) -> bool {
        let start = self.token_index;
        let is_match = self.consume_sequence(expected);
        self.token_index = start;
        is_match
    }

    /// Consumes and returns the first keyword or symbol in `expected` that matches the next token.
    pub fn consume_any<'w>(&mut self, expected: &[&'w str]) -> Option<&'w str> {
        expected.iter().copied().find(|candidate| self.consume(candidate))
    }

    /// Parses a word, or an identifier in backticks.
    pub fn parse_identifier(&mut self) -> Result<String> {
        let name = match self.peek() {
            Some(Token::Word(name)) => name.to_string(),
            Some(Token::Number(name)) if self.is_script && name.chars().any(char::is_alphabetic) => name.to_string(),
            Some(Token::Quoted('`', name)) => name.clone(),
            _ => return Err(self.build_unexpected_token_error("a name")),
        };
        self.advance();
        Ok(name)
    }

    /// Applies `rule` between parentheses.
    pub fn parse_parenthesized<T>(&mut self, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect("(")?;
        let parsed = rule(self)?;
        self.expect(")")?;
        Ok(parsed)
    }

    pub fn for_column_list(source: &'a str) -> Self {
        Self::with_mode(source, LexerMode::ColumnList)
    }

    pub fn peek(&self) -> Option<&Token<'a>> {
        self.tokens.get(self.token_index).map(|(_, token)| token)
    }

    pub fn advance(&mut self) {
        self.token_index += 1;
    }

    /// The current token index, for `rewind` or `text_since`.
    pub fn checkpoint(&self) -> usize {
        self.token_index
    }

    pub fn rewind(&mut self, checkpoint: usize) {
        self.token_index = checkpoint;
    }

    /// The source text of the tokens consumed since `checkpoint`.
    pub fn text_since(&self, checkpoint: usize) -> &'a str {
        if checkpoint < self.token_index {
            &self.source[self.tokens[checkpoint].0.start..self.tokens[self.token_index - 1].0.end]
        } else {
            ""
        }
    }

    /// Whether the next token is the keyword or symbol `expected`.
    pub fn is_at(&self, expected: &str) -> bool {
        match self.peek() {
            Some(Token::Word(word)) => word.eq_ignore_ascii_case(expected),
            Some(Token::Symbol(symbol)) => *symbol == expected,
            _ => false,
        }
    }

    pub fn is_at_any(&self, expected: &[&str]) -> bool {
        expected.iter().any(|candidate| self.is_at(candidate))
    }

    /// Whether the previous token is one of `symbols`.
    pub fn follows_any(&self, symbols: &[&str]) -> bool {
        matches!(self.tokens.get(self.token_index.wrapping_sub(1)), Some((_, Token::Symbol(symbol))) if symbols.contains(symbol))
    }

    pub fn is_at_line_start(&self) -> bool {
        let adjacent_tokens = self.tokens.get(self.token_index.wrapping_sub(1)).zip(self.tokens.get(self.token_index));
        adjacent_tokens.is_some_and(|((previous, _), (next, _))| self.source[previous.end..next.start].contains('\n'))
    }

    pub fn consume(&mut self, expected: &str) -> bool {
        let is_match = self.is_at(expected);
        self.token_index += usize::from(is_match);
        is_match
    }

    /// Consumes the keywords and symbols in `expected` if all match in order; otherwise consumes nothing.
    pub fn consume_sequence(&mut self, expected: &[&str]) -> bool {
        let start = self.token_index;
        let is_match = expected.iter().all(|candidate| self.consume(candidate));
        self.token_index = if is_match { self.token_index } else { start };
        is_match
    }

    pub fn expect(&mut self, expected: &str) -> Result<()> {
        if self.consume(expected) {
            Ok(())
        } else {
            Err(self.build_unexpected_token_error(&format!("\"{}\"", expected.to_uppercase())))
        }
    }

    pub fn expect_end(&self, expected: &str) -> Result<()> {
        self.peek().map_or(Ok(()), |_| Err(self.build_unexpected_token_error(expected)))
    }

    pub fn build_unexpected_token_error(&self, expected: &str) -> Error {
        let error = match self.tokens.get(self.token_index) {
            None => usage!("expected {expected} at the end"),
            Some((_, Token::Unknown(quote @ ('"' | '\'' | '`')))) => usage!("a {quote} is never closed"),
            Some((_, Token::Unknown(quote))) if is_typographic_quote(*quote) => {
                usage!("{quote} is a typographic quote; use ' or \"")
            }
            Some((range, Token::Unknown(_) | Token::Symbol(":" | ";"))) if !self.is_script => {
                usage!(
                    "unexpected \"{}\"; a name with special characters must be in backticks",
                    &self.source[range.clone()]
                )
            }
            Some((range, _)) if self.is_script => {
                usage!("expected {expected}, not {}", quote_value(self.source[range.clone()].as_bytes()))
            }
            Some((range, _)) => {
                usage!("expected {expected} at {}", quote_value(&self.source.as_bytes()[range.start..]))
            }
        };
        error.with_statement_offset(Some(self.offset()))
    }

    /// Parses one or more comma-separated elements.
    pub fn parse_comma_separated<T>(
        &mut self,
        mut parse_element: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut elements = vec![parse_element(self)?];
        while self.consume(",") {
            elements.push(parse_element(self)?);
        }
        Ok(elements)
    }

    /// Applies a recursive `rule`, and fails if the nesting exceeds `MAX_DEPTH`.
    pub fn with_depth_limit<T>(&mut self, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        let parsed = Self::validate_depth(self.depth).and_then(|()| rule(self));
        self.depth -= 1;
        parsed
    }

    pub fn validate_depth(depth: usize) -> Result<()> {
        if depth > Self::MAX_DEPTH {
            return Err(usage!("the expression is nested more than {} levels deep", Self::MAX_DEPTH));
        }
        Ok(())
    }

    /// Consumes tokens until `is_end` returns true outside brackets, and returns their source text. This parses
    /// unquoted header names such as `size (cm, net)`. The second argument of `is_end` is whether any token has been
    /// consumed.
    pub fn consume_text_until(&mut self, is_end: impl Fn(&mut Self, bool) -> bool) -> &'a str {
        let start = self.token_index;
        let mut closing_brackets = Vec::new();
        while let Some(token) = self.peek().cloned() {
            let current_index = self.token_index;
            let should_stop = closing_brackets.is_empty() && is_end(self, current_index > start);
            self.token_index = current_index;
            if should_stop {
                break;
            }
            let has_closing_bracket =
                |bracket| self.tokens[current_index..].iter().any(|(_, later)| *later == Token::Symbol(bracket));
            match token {
                Token::Symbol("(") if has_closing_bracket(")") => closing_brackets.push(")"),
                Token::Symbol("[") if has_closing_bracket("]") => closing_brackets.push("]"),
                Token::Symbol("<")
                    if closing_brackets.last().is_none_or(|bracket| *bracket == ">") && has_closing_bracket(">") =>
                {
                    closing_brackets.push(">")
                }
                Token::Symbol(symbol) => _ = closing_brackets.pop_if(|bracket| *bracket == symbol),
                _ => {}
            }
            self.token_index += 1;
        }
        self.text_since(start)
    }
}
