//! The syntax tree of HiveQL statements, and their parser.

mod alterations;
mod columns;
mod command_tree;
mod commands;
mod definitions;
mod group_by;
mod queries;
mod query_tree;

pub use command_tree::*;
use commands::CommandGrammar;
use queries::QueryGrammar;
pub use query_tree::*;

use hpipe_core::error::{Error, Result};
use hpipe_core::syntax::{LexerMode, Parser};
use hpipe_core::usage;

pub fn parse_command(text: &str) -> Result<Command> {
    let mut parser = Parser::with_mode(text, LexerMode::Script);
    let command = parser.parse_command().map_err(|error| error.with_statement_offset(Some(parser.offset())))?;
    parser.expect_end("the statement's end")?;
    Ok(command)
}

pub fn parse_query(text: &str) -> Result<Query> {
    Parser::with_mode(text, LexerMode::Script).parse_query()
}

pub fn unsupported_error(feature: impl std::fmt::Display) -> Error {
    usage!("{feature} is not supported")
}
