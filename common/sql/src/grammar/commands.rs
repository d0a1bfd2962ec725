//! Parses a statement by its first keyword, and the INSERT, LOAD, SHOW and DESCRIBE statements.

use super::command_tree::HIVE_DELIMITER;
use hpipe_core::error::Result;
use hpipe_core::syntax::{Parser, Token};
use hpipe_core::usage;
use hpipe_core::value::Value;
use hpipe_expr::{Expr, ExprKind, ExpressionGrammar};

use super::alterations::AlterationGrammar;
use super::definitions::DefinitionGrammar;
use super::queries::QueryGrammar;
use super::{
    AlterAction, Command, Destination, FileFormat, OnConflict, PartitionValue, PartitionValues, Query, ShowCommand,
    TableName, TableTarget, unsupported_error,
};

const UNSUPPORTED_KEYWORDS: [&str; 12] = [
    "update", "delete", "merge", "start", "commit", "rollback", "grant", "revoke", "lock", "unlock", "import", "export",
];

#[easy_ext::ext(CommandGrammar)]
pub(super) impl Parser<'_> {
    fn parse_command(&mut self) -> Result<Command> {
        if let Some(keyword) = UNSUPPORTED_KEYWORDS.into_iter().find(|keyword| self.is_at(keyword)) {
            return Err(unsupported_error(keyword.to_uppercase()));
        }
        let keywords = [
            "explain", "create", "drop", "alter", "truncate", "use", "load", "show", "describe", "desc", "msck",
            "analyze",
        ];
        match self.consume_any(&keywords) {
            Some("explain") => {
                self.consume_any(&["extended", "formatted", "logical"]);
                let is_analyze = self.consume("analyze");
                Ok(Command::Explain { command: Box::new(self.with_depth_limit(Self::parse_command)?), is_analyze })
            }
            Some("create") => self.parse_create(),
            Some("drop") => self.parse_drop(),
            Some("alter") => self.parse_alter(),
            Some("truncate") => {
                self.consume("table");
                Ok(Command::Truncate(self.parse_table_name()?, self.parse_partition_values()?))
            }
            Some("use") => self.parse_lowercase_identifier().map(Command::Use),
            Some("load") => self.parse_load(),
            Some("show") => self.parse_show().map(Command::Show),
            Some("describe" | "desc") => self.parse_describe().map(Command::Show),
            Some("msck") if self.consume_sequence(&["repair", "table"]) => {
                let name = self.parse_table_name()?;
                let mode = self
                    .consume_any(&["add", "drop", "sync"])
                    .map(|mode| self.expect("partitions").map(|()| mode))
                    .transpose()?;
                Ok(Command::Alter(
                    name,
                    AlterAction::RepairPartitions {
                        adds_missing: mode != Some("drop"),
                        drops_stale: matches!(mode, Some("drop" | "sync")),
                    },
                ))
            }
            Some(_) => {
                self.expect("table")?;
                let name = self.parse_table_name()?;
                self.consume_text_until(|_, _| false);
                Ok(Command::CheckTableExists(name))
            }
            None => self.parse_query_or_inserts(),
        }
    }

    fn parse_query_or_inserts(&mut self) -> Result<Command> {
        let ctes = self.parse_with_clause()?;
        let from = self.consume("from").then(|| self.parse_from_clause()).transpose()?;
        let parse_body = |parser: &mut Self| {
            let query = if from.is_some() {
                parser.parse_select(from.clone()).and_then(|first_operand| parser.parse_set_operations(first_operand))
            } else {
                parser.parse_query()
            }?;
            Ok(Query { ctes: [&ctes[..], &query.ctes].concat(), ..query })
        };
        let mut inserts = Vec::new();
        while (from.is_some() || inserts.is_empty()) && self.consume("insert") {
            inserts.push((self.parse_destination()?, parse_body(self)?));
        }
        if inserts.is_empty() { parse_body(self).map(Command::Query) } else { Ok(Command::Insert(inserts)) }
    }

    fn parse_destination(&mut self) -> Result<Destination> {
        let overwrites = self
            .consume_any(&["overwrite", "into"])
            .ok_or_else(|| self.build_unexpected_token_error("INTO or OVERWRITE"))?
            == "overwrite";
        let is_local = overwrites && self.consume_sequence(&["local", "directory"]);
        if is_local || (overwrites && self.consume("directory")) {
            let path = self.parse_string_literal()?;
            return Ok(Destination::Directory {
                path,
                is_local,
                format: self.parse_file_format(HIVE_DELIMITER)?.unwrap_or(FileFormat::new(HIVE_DELIMITER)),
            });
        }
        let mut target = self.parse_table_target(overwrites)?;
        target.has_if_not_exists = self.parse_if_not_exists() == OnConflict::Ignore;
        if !["select", "from", "with", "("].iter().any(|keyword| self.is_at_sequence(&["(", keyword])) {
            target.columns = self.parse_optional_column_names()?;
        }
        Ok(Destination::Table(target))
    }

    fn parse_table_target(&mut self, overwrites: bool) -> Result<TableTarget> {
        self.consume("table");
        let name = self.parse_table_name()?;
        let partition = self.parse_partition_values()?;
        Ok(TableTarget { name, partition, columns: Vec::new(), overwrites, has_if_not_exists: false })
    }

    fn parse_load(&mut self) -> Result<Command> {
        self.expect("data")?;
        let is_local = self.consume("local");
        self.expect("inpath")?;
        let path = self.parse_string_literal()?;
        let overwrites = self.consume("overwrite");
        self.expect("into")?;
        Ok(Command::Load { path, is_local, target: self.parse_table_target(overwrites)? })
    }

    fn parse_partition_values(&mut self) -> Result<PartitionValues> {
        if !self.consume("partition") {
            return Ok(Vec::new());
        }
        let parse_entry = |parser: &mut Self| {
            let column = parser.parse_lowercase_identifier()?;
            let value = parser.consume("=").then(|| parser.parse_partition_literal()).transpose()?;
            Ok(PartitionValue { column, value })
        };
        self.parse_parenthesized(|parser| parser.parse_comma_separated(parse_entry))
    }

    /// Parses a literal, and returns it as the text of a partition value.
    fn parse_partition_literal(&mut self) -> Result<String> {
        self.consume_any(&["date", "timestamp"]);
        if self.is_at_string_literal() {
            return self.parse_string_literal();
        }
        let sign = if self.consume("-") { "-" } else { "" };
        let text = match self.peek() {
            Some(Token::Number(number)) => {
                // As in Hive, a numeric literal is normalized, so `06` becomes `6`.
                let digits = format!("{sign}{}", number.trim_end_matches(char::is_alphabetic));
                let canonical_text = match hpipe_core::value::parse_number(digits.as_bytes()) {
                    Some(Value::Decimal(number)) => Value::Decimal(number.strip_trailing_zeros()).into_text(),
                    number => number.and_then(Value::into_text),
                };
                String::from_utf8_lossy(&canonical_text.ok_or_else(|| self.build_unexpected_token_error("a constant"))?)
                    .into()
            }
            Some(Token::Word(keyword)) if self.is_at_any(&["true", "false"]) => keyword.to_lowercase(),
            _ => return Err(self.build_unexpected_token_error("a constant")),
        };
        self.advance();
        Ok(text)
    }

    /// Parses a clause such as `PARTITION (day < '2024-02-01', hour = 6)` as the conjunction of its comparisons.
    fn parse_partition_condition(&mut self) -> Result<Expr> {
        self.expect("partition")?;
        let comparisons = self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_expression))?;
        match comparisons.iter().find(|comparison| !matches!(comparison.kind, ExprKind::Call(_))) {
            Some(comparison) => Err(usage!("expected a comparison").with_statement_offset(comparison.offset)),
            None => Expr::call("and", comparisons),
        }
    }

    fn parse_describe(&mut self) -> Result<ShowCommand> {
        let start = self.checkpoint();
        if self.consume_any(&["database", "schema"]).is_some() && self.peek().is_some() && !self.is_at(".") {
            self.consume("extended");
            return self.parse_lowercase_identifier().map(ShowCommand::Database);
        }
        self.rewind(start);
        if self.consume("function") && self.peek().is_some() && !self.is_at(".") {
            self.consume("extended");
            return self.parse_lowercase_identifier().map(ShowCommand::Function);
        }
        self.rewind(start);
        let has_details = self.consume_any(&["extended", "formatted"]).is_some();
        let (name, values) = (self.parse_table_name()?, self.parse_partition_values()?);
        Ok(if has_details {
            ShowCommand::Details(name, values)
        } else {
            ShowCommand::Columns { name, has_types: true }
        })
    }

    fn parse_show(&mut self) -> Result<ShowCommand> {
        let parse_pattern = |parser: &mut Self| {
            (parser.consume("like") || parser.is_at_string_literal()).then(|| parser.parse_string_literal()).transpose()
        };
        let parse_database = |parser: &mut Self| {
            parser.consume_any(&["in", "from"]).map(|_| parser.parse_lowercase_identifier()).transpose()
        };
        Ok(match &*self.parse_lowercase_identifier()? {
            "databases" | "schemas" => ShowCommand::Databases(parse_pattern(self)?),
            "tables" => ShowCommand::Tables { database: parse_database(self)?, pattern: parse_pattern(self)? },
            "functions" => ShowCommand::Functions(parse_pattern(self)?),
            "partitions" => ShowCommand::Partitions(self.parse_table_name()?, self.parse_partition_values()?),
            "tblproperties" => ShowCommand::Properties(
                self.parse_table_name()?,
                self.is_at("(").then(|| self.parse_parenthesized(Self::parse_string_literal)).transpose()?,
            ),
            "views" => ShowCommand::Views { database: parse_database(self)?, pattern: parse_pattern(self)? },
            "create" if self.consume("table") => ShowCommand::CreateTable(self.parse_table_name()?),
            "columns" => {
                self.consume_any(&["in", "from"]);
                let name = self.parse_table_name()?;
                ShowCommand::Columns {
                    name: TableName { database: parse_database(self)?.or(name.database), ..name },
                    has_types: false,
                }
            }
            other => return Err(unsupported_error(format_args!("SHOW {}", other.to_uppercase()))),
        })
    }
}
