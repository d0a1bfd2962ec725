//! Parses column definitions and constraints.

use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::syntax::Parser;
use hpipe_core::value::Type;
use hpipe_expr::ExpressionGrammar;

use super::queries::QueryGrammar;
use super::{ColumnList, unsupported_error};
use crate::ddl::quote_identifier;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ColumnTypes {
    Required,
    Optional,
}

#[easy_ext::ext(ColumnGrammar)]
pub(super) impl Parser<'_> {
    /// Parses a parenthesized list of columns and constraints. With `ColumnTypes::Optional`, a column may be only a name.
    fn parse_column_list(&mut self, column_types: ColumnTypes) -> Result<ColumnList> {
        let mut list = ColumnList::default();
        self.parse_parenthesized(|parser| {
            let mut is_first = true;
            while std::mem::take(&mut is_first) || parser.consume(",") {
                let starts = [&["primary", "key"][..], &["foreign", "key"], &["unique", "("], &["check", "("]];
                if parser.is_at("constraint") || starts.iter().any(|words| parser.is_at_sequence(words)) {
                    list.annotations.constraints.extend(parser.parse_constraint(None)?);
                } else {
                    parser.parse_column_definition(column_types, &mut list)?;
                }
            }
            Ok(())
        })?;
        Ok(list)
    }

    fn parse_column_definition(&mut self, column_types: ColumnTypes, list: &mut ColumnList) -> Result<()> {
        let name = self.parse_lowercase_identifier()?;
        let ty = (column_types == ColumnTypes::Required || !self.is_at_any(&[",", ")"]))
            .then(|| Type::parse(self))
            .transpose()?;
        if self.is_at_any(&["constraint", "primary", "unique", "references", "not", "default", "check"]) {
            list.annotations.constraints.extend(self.parse_constraint(Some(&name))?);
        }
        if let Some(comment) = self.parse_comment_clause()? {
            list.annotations.column_comments.insert(name.clone(), comment);
        }
        list.columns.push(Column::named(name, ty));
        Ok(())
    }

    /// Returns the constraint as DDL for a table, or `None` if it can be declared only with its `column`. Fails if it is
    /// enforced.
    fn parse_constraint(&mut self, column: Option<&str>) -> Result<Option<String>> {
        let name = self.consume("constraint").then(|| self.parse_lowercase_identifier()).transpose()?;
        let parse_columns = |parser: &mut Self, column: Option<&str>| {
            let names = column.map_or_else(|| parser.parse_optional_column_names(), |name| Ok(vec![name.into()]))?;
            Result::Ok(format!("({})", Vec::from_iter(names.iter().map(|name| quote_identifier(name))).join(", ")))
        };
        let (kind, definition) = if self.consume_sequence(&["primary", "key"]) {
            ("PRIMARY KEY", Some(parse_columns(self, column)?))
        } else if self.consume("unique") {
            ("UNIQUE", Some(parse_columns(self, column)?))
        } else if self.consume_sequence(&["foreign", "key"]) || self.is_at("references") {
            let columns = parse_columns(self, column)?;
            self.expect("references")?;
            let start = self.checkpoint();
            self.parse_table_name()?;
            let table = self.text_since(start);
            ("FOREIGN KEY", Some(format!("{columns} REFERENCES {table} {}", parse_columns(self, None)?)))
        } else if self.consume("check") {
            let start = self.checkpoint();
            self.parse_expression()?;
            ("CHECK", Some(format!("({})", self.text_since(start).replace(char::is_whitespace, " "))))
        } else if self.consume_sequence(&["not", "null"]) {
            ("NOT NULL", None)
        } else {
            self.expect("default")?;
            self.parse_expression()?;
            ("DEFAULT", None)
        };
        let state = self.consume_any(&["enable", "enforced", "disable"]);
        let is_disabled = state == Some("disable") || (state.is_none() && self.consume_sequence(&["not", "enforced"]));
        // Hive enforces no key.
        if !is_disabled && (state.is_some() || matches!(kind, "CHECK" | "NOT NULL" | "DEFAULT")) {
            return Err(unsupported_error(format_args!("an enforced {kind} constraint")).hint("add DISABLE NOVALIDATE"));
        }
        self.consume("novalidate");
        let reliance = if self.consume_any(&["rely", "norely"]) == Some("rely") { " RELY" } else { "" };
        let prefix = name.map_or_default(|name| format!("CONSTRAINT {} ", quote_identifier(&name)));
        Ok(definition.map(|definition| format!("{prefix}{kind} {definition} DISABLE NOVALIDATE{reliance}")))
    }

    fn parse_comment_clause(&mut self) -> Result<Option<String>> {
        self.consume("comment").then(|| self.parse_string_literal()).transpose()
    }
}
