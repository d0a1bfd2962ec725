//! Parses a column list: `day,id:int`, a column list from Hive DDL, or `@file`.

use std::collections::HashMap;

use super::names::name_from_bytes;
use super::schema::{Column, Schema, unquote_name};
use crate::error::{Result, ResultExt};
use crate::syntax::{Parser, Token};
use crate::usage;
use crate::value::Type;

impl Schema {
    pub fn parse(spec: &str) -> Result<Self> {
        let file_bytes = spec.strip_prefix('@').map(|path| std::fs::read(path).context(path)).transpose()?;
        let file_text = file_bytes.map(|bytes| name_from_bytes(&bytes));
        let text = file_text.as_deref().unwrap_or(spec).trim_start_matches('\u{FEFF}');
        let text = Parser::for_column_list(text).consume_text_until(|_, _| false).trim_end_matches(';');
        let list_text = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(text);
        let mut parser = Parser::for_column_list(list_text);
        if parser.peek().is_none() {
            return Err(usage!("the list of columns is empty"));
        }
        let mut definitions =
            parser.parse_comma_separated(|parser| Ok(parser.consume_text_until(|parser, _| parser.is_at(","))))?;
        if definitions.len() == 1 {
            // With no commas, each line is a column.
            parser.rewind(0);
            let read_next_line =
                || Some(parser.consume_text_until(|parser, has_started| has_started && parser.is_at_line_start()));
            definitions = std::iter::from_fn(read_next_line).take_while(|line| !line.is_empty()).collect();
        }
        let columns = definitions.into_iter().map(parse_column).collect::<Result<Vec<_>>>()?;
        let mut types_by_name = HashMap::new();
        for Column { name, ty, .. } in &columns {
            let name = name.as_deref().unwrap_or_default();
            if types_by_name.insert(name, ty).is_some_and(|earlier_type| earlier_type != ty) {
                return Err(usage!("column {name} is listed twice, with different types"));
            }
        }
        Ok(Self::exact(columns))
    }
}

/// Parses `id`, `id:int`, or DDL's `id INT COMMENT '...'`.
fn parse_column(definition: &str) -> Result<Column> {
    let parser = &mut Parser::for_column_list(definition);
    let mut name = parser.consume_text_until(|parser, _| parser.is_at(":"));
    let ty = if parser.consume(":") {
        Some(parse_column_type(parser)?)
    } else {
        parser.rewind(0);
        let is_name_end = |parser: &mut Parser| {
            let checkpoint = parser.checkpoint();
            let consumed_text = parser.text_since(0);
            matches!(parser.peek(), Some(Token::Word(_)))
                && checkpoint > 0
                && definition[consumed_text.len()..].starts_with(char::is_whitespace)
        };
        name = parser.consume_text_until(|parser, _| is_name_end(parser));
        let hint = "put a name that has spaces in backticks";
        match parser.peek() {
            Some(_) => Some(parse_column_type(parser).map_err(|error| error.hint(hint))?),
            None => None,
        }
    };
    match unquote_name(name) {
        "" => Err(usage!("a column in the list has no name")),
        name => Ok(Column::named(name, ty)),
    }
}

/// Parses a type, and ignores a following `COMMENT` or `NOT NULL` clause.
fn parse_column_type(parser: &mut Parser) -> Result<Type> {
    parser.consume_text_until(|parser, has_started| has_started && parser.is_at_any(&["comment", "not"])).parse()
}
