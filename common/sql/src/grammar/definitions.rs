//! Parses CREATE and DROP.

use super::command_tree::HIVE_DELIMITER;
use std::collections::BTreeMap;

use hpipe_core::error::Result;
use hpipe_core::syntax::Parser;
use hpipe_core::usage;
use hpipe_expr::{ExpressionGrammar, WindowGrammar};

use super::columns::{ColumnGrammar, ColumnTypes};
use super::queries::QueryGrammar;
use super::{
    Clustering, ColumnList, Command, CreateTableCommand, CreateViewCommand, FileFormat, OnConflict, TableName,
    unsupported_error,
};
use crate::hive_classes::{InputFormat, Serde};

#[easy_ext::ext(DefinitionGrammar)]
pub(super) impl Parser<'_> {
    fn parse_if_not_exists(&mut self) -> OnConflict {
        if self.consume_sequence(&["if", "not", "exists"]) { OnConflict::Ignore } else { OnConflict::Fail }
    }

    fn parse_create(&mut self) -> Result<Command> {
        let has_or_replace = self.consume_sequence(&["or", "replace"]);
        let is_temporary = self.consume("temporary");
        let is_external = self.consume("external");
        match (
            &*self.parse_lowercase_identifier()?,
            if has_or_replace { OnConflict::Replace } else { self.parse_if_not_exists() },
        ) {
            ("view", on_conflict) => {
                let name = self.parse_table_name()?;
                let columns = self.parse_optional_column_names()?;
                let comment = self.parse_comment_clause()?;
                let mut properties = self.parse_properties("tblproperties")?;
                if let Some(comment) = comment {
                    properties.insert("comment".into(), comment);
                }
                if self.is_at("partitioned") {
                    return Err(unsupported_error("a partitioned view"));
                }
                self.parse_view_query(name, columns, properties, on_conflict)
            }
            ("database" | "schema", on_conflict) => {
                let name = self.parse_lowercase_identifier()?;
                let comment = self.parse_comment_clause()?;
                let location = self.consume("location").then(|| self.parse_string_literal()).transpose()?;
                self.consume("with");
                let properties = self.parse_properties("dbproperties")?;
                Ok(Command::CreateDatabase { name, comment, location, properties, on_conflict })
            }
            ("macro", OnConflict::Fail) if is_temporary => {
                let name = self.parse_lowercase_identifier()?;
                let parameters = if self.consume_sequence(&["(", ")"]) {
                    Vec::new()
                } else {
                    self.parse_column_list(ColumnTypes::Required)?.columns
                };
                Ok(Command::CreateMacro { name, parameters, body: self.parse_expression()? })
            }
            ("function", OnConflict::Fail | OnConflict::Replace) => {
                let name = self.parse_qualified_name()?;
                if self.consume("returns") {
                    let return_type = hpipe_core::value::Type::parse(self)?;
                    self.expect("using")?;
                    self.expect("script")?;
                    if !is_temporary {
                        return Err(unsupported_error("a script function that is not TEMPORARY"));
                    }
                    return Ok(Command::CreateScriptFunction {
                        name,
                        return_type,
                        command: self.parse_string_literal()?,
                    });
                }
                self.expect("as")?;
                let class = self.parse_string_literal()?;
                if self.consume("using") {
                    // The resources only hold the class.
                    self.parse_comma_separated(|parser| {
                        parser.parse_identifier().and_then(|_| parser.parse_string_literal())
                    })?;
                }
                Ok(Command::CreateFunction { name, class })
            }
            ("table", on_conflict) if !has_or_replace => {
                self.parse_create_table(on_conflict, is_temporary, is_external)
            }
            (other, _) => Err(unsupported_error(format_args!(
                "CREATE {}{}",
                if has_or_replace { "OR REPLACE " } else { "" },
                other.to_uppercase()
            ))),
        }
    }

    fn parse_view_query(
        &mut self,
        name: TableName,
        columns: Vec<String>,
        properties: BTreeMap<String, String>,
        on_conflict: OnConflict,
    ) -> Result<Command> {
        self.expect("as")?;
        let (start, text_offset) = (self.checkpoint(), self.offset());
        let query = self.parse_query()?;
        Ok(Command::CreateView(Box::new(CreateViewCommand {
            name,
            columns,
            text: self.text_since(start).into(),
            text_offset,
            query,
            properties,
            on_conflict,
        })))
    }

    fn parse_create_table(
        &mut self,
        on_conflict: OnConflict,
        is_temporary: bool,
        is_external: bool,
    ) -> Result<Command> {
        let name = self.parse_table_name()?;
        let like = self.consume("like").then(|| self.parse_table_name()).transpose()?;
        let ColumnList { columns, mut annotations } =
            if self.is_at("(") { self.parse_column_list(ColumnTypes::Required)? } else { ColumnList::default() };
        let comment = self.parse_comment_clause()?;
        let partition_list = if self.consume_sequence(&["partitioned", "by"]) {
            self.parse_column_list(ColumnTypes::Optional)?
        } else {
            ColumnList::default()
        };
        annotations.column_comments.extend(partition_list.annotations.column_comments);
        let clustering = self.consume_sequence(&["clustered", "by"]).then(|| self.parse_clustering()).transpose()?;
        // SKEWED BY is only a hint for Hive's planner, so it is parsed and ignored.
        if self.consume_sequence(&["skewed", "by"]) {
            self.parse_optional_column_names()?;
            self.expect("on")?;
            self.parse_expression()?;
        }
        let format = self.parse_file_format(HIVE_DELIMITER)?;
        let location = self.consume("location").then(|| self.parse_string_literal()).transpose()?;
        let mut properties = self.parse_properties("tblproperties")?;
        if let Some(comment) = comment {
            properties.insert("comment".into(), comment);
        }
        let query = self.consume("as").then(|| self.parse_query()).transpose()?;
        if usize::from(like.is_some()) + usize::from(query.is_some()) + usize::from(!columns.is_empty()) > 1 {
            return Err(
                usage!("CREATE TABLE takes only one of a column list, LIKE and AS").with_statement_offset(name.offset)
            );
        }
        Ok(Command::CreateTable(Box::new(CreateTableCommand {
            name,
            on_conflict,
            is_external,
            is_temporary,
            columns,
            partition_columns: partition_list.columns,
            annotations,
            clustering,
            format,
            location,
            properties,
            like_table: like,
            query,
        })))
    }

    fn parse_clustering(&mut self) -> Result<Clustering> {
        let columns = self.parse_optional_column_names()?;
        let parse_sort_key = |parser: &mut Self| {
            Ok((parser.parse_lowercase_identifier()?, parser.consume_any(&["asc", "desc"]) == Some("desc")))
        };
        let order = if self.consume_sequence(&["sorted", "by"]) {
            self.parse_parenthesized(|parser| parser.parse_comma_separated(parse_sort_key))?
        } else {
            Vec::new()
        };
        self.expect("into")?;
        let requested_count = self.parse_unsigned_integer()?;
        let max_buckets = hpipe_execution::shuffle::MAX_REDUCERS;
        let bucket_count = u32::try_from(requested_count).ok().filter(|count| (1..=max_buckets).contains(count));
        let bucket_count =
            bucket_count.ok_or_else(|| usage!("the bucket count must be 1 to {max_buckets}, not {requested_count}"))?;
        self.expect("buckets")?;
        Ok(Clustering { columns, sort_keys: order, bucket_count })
    }

    fn parse_properties(&mut self, keyword: &str) -> Result<BTreeMap<String, String>> {
        let parse_entry = |parser: &mut Self| {
            let name = parser.parse_string_literal()?;
            parser.expect("=")?;
            Ok((name, parser.parse_string_literal()?))
        };
        let entries = if self.consume(keyword) {
            self.parse_parenthesized(|parser| parser.parse_comma_separated(parse_entry))?
        } else {
            Vec::new()
        };
        Ok(entries.into_iter().collect())
    }

    /// Parses `ROW FORMAT` and `STORED AS`. Returns `None` if neither clause is present.
    fn parse_file_format(&mut self, default_delimiter: u8) -> Result<Option<FileFormat>> {
        const DELIMITED_CLAUSES: [(&[&str], &str); 6] = [
            (&["fields", "terminated", "by"], "field.delim"),
            (&["escaped", "by"], "escape.delim"),
            (&["collection", "items", "terminated", "by"], "collection.delim"),
            (&["map", "keys", "terminated", "by"], "mapkey.delim"),
            (&["lines", "terminated", "by"], "line.delim"),
            (&["null", "defined", "as"], "serialization.null.format"),
        ];
        let start = self.checkpoint();
        let mut format = FileFormat::new(default_delimiter);
        if self.consume_sequence(&["row", "format", "delimited"]) {
            while let Some((_, property)) = DELIMITED_CLAUSES.iter().find(|(words, _)| self.consume_sequence(words)) {
                format.properties.insert((*property).into(), self.parse_string_literal()?);
            }
        } else if self.consume_sequence(&["row", "format", "serde"]) {
            self.parse_serde(&mut format)?;
        }
        if self.is_at_sequence(&["stored", "by"]) {
            return Err(unsupported_error("a storage handler"));
        }
        if self.consume_sequence(&["stored", "as"]) {
            self.parse_stored_format(&mut format)?;
        }
        Ok((self.checkpoint() > start).then_some(format))
    }

    /// Parses a SerDe's class and properties into `format`.
    fn parse_serde(&mut self, format: &mut FileFormat) -> Result<()> {
        format.set_serde(Serde::from_class(&self.parse_string_literal()?)?);
        self.consume("with");
        format.properties = self.parse_properties("serdeproperties")?;
        Ok(())
    }

    /// Parses the keyword or the classes that follow STORED AS into `format`.
    fn parse_stored_format(&mut self, format: &mut FileFormat) -> Result<()> {
        let mut name = self.parse_lowercase_identifier()?;
        if name == "inputformat" {
            name = self.parse_string_literal()?;
            self.expect("outputformat")?;
            self.parse_string_literal()?;
        } else if name == "jsonfile" {
            format.serde = Some(Serde::Json);
        }
        format.input_format = Some(InputFormat::from_name(&name)?);
        Ok(())
    }

    fn parse_drop(&mut self) -> Result<Command> {
        let is_temporary = self.consume("temporary");
        let object_type = self.parse_lowercase_identifier()?;
        let has_if_exists = self.consume_sequence(&["if", "exists"]);
        let command = match &*object_type {
            "macro" | "function" => Command::DropFunction {
                name: self.parse_qualified_name()?,
                is_macro: object_type == "macro",
                has_if_exists,
            },
            _ if is_temporary => {
                return Err(unsupported_error(format_args!("DROP TEMPORARY {}", object_type.to_uppercase())));
            }
            "table" | "view" => {
                Command::Drop { name: self.parse_table_name()?, is_view: object_type == "view", has_if_exists }
            }
            "database" | "schema" => {
                let name = self.parse_lowercase_identifier()?;
                Command::DropDatabase {
                    name,
                    has_if_exists,
                    cascades: self.consume_any(&["cascade", "restrict"]) == Some("cascade"),
                }
            }
            _ => return Err(unsupported_error(format_args!("DROP {}", object_type.to_uppercase()))),
        };
        self.consume("purge");
        Ok(command)
    }
}
