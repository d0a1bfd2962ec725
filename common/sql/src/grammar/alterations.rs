//! Parses ALTER.

use super::command_tree::HIVE_DELIMITER;
use hpipe_core::error::Result;
use hpipe_core::syntax::Parser;
use hpipe_expr::ExpressionGrammar;

use super::columns::{ColumnGrammar, ColumnTypes};
use super::commands::CommandGrammar;
use super::definitions::DefinitionGrammar;
use super::queries::QueryGrammar;
use super::{
    AlterAction, Clustering, ColumnList, ColumnPosition, Command, DefinitionChange, FileFormat, OnConflict,
    unsupported_error,
};

#[easy_ext::ext(AlterationGrammar)]
pub(super) impl Parser<'_> {
    fn parse_alter(&mut self) -> Result<Command> {
        let object_type = self.parse_lowercase_identifier()?;
        if object_type == "database" || object_type == "schema" {
            let name = self.parse_lowercase_identifier()?;
            self.expect("set")?;
            let location = self.consume("location").then(|| self.parse_string_literal()).transpose()?;
            return Ok(Command::AlterDatabase { name, location, properties: self.parse_properties("dbproperties")? });
        }
        if object_type != "table" && object_type != "view" {
            return Err(unsupported_error(format_args!("ALTER {}", object_type.to_uppercase())));
        }
        let name = self.parse_table_name()?;
        let action = if object_type == "view" && self.is_at("as") {
            return self.parse_view_query(name, Vec::new(), Default::default(), OnConflict::ReplaceExisting);
        } else if self.consume_sequence(&["rename", "to"]) {
            AlterAction::Rename(self.parse_table_name()?)
        } else if self.consume_sequence(&["recover", "partitions"]) {
            AlterAction::RepairPartitions { adds_missing: true, drops_stale: false }
        } else if self.consume_sequence(&["set", "location"]) {
            AlterAction::SetLocation(Vec::new(), self.parse_string_literal()?)
        } else if self.consume_any(&["touch", "concatenate"]).is_some() {
            // TOUCH and CONCATENATE change no rows, so they are no-ops.
            self.parse_partition_values()?;
            return Ok(Command::CheckTableExists(name));
        } else if !self.is_at_sequence(&["drop", "constraint"]) && self.consume("drop") {
            self.consume_sequence(&["if", "exists"]);
            let conditions = self.parse_comma_separated(Self::parse_partition_condition)?;
            self.consume("purge");
            AlterAction::DropPartitions(conditions)
        } else if !self.is_at_sequence(&["add", "columns"])
            && !self.is_at_sequence(&["add", "constraint"])
            && self.consume("add")
        {
            let on_conflict = self.parse_if_not_exists();
            let mut partitions = Vec::new();
            while self.is_at("partition") {
                partitions.push((
                    self.parse_partition_values()?,
                    self.consume("location").then(|| self.parse_string_literal()).transpose()?,
                ));
                self.consume(",");
            }
            AlterAction::AddPartitions(partitions, on_conflict)
        } else if self.is_at_sequence(&["partition", "("]) {
            let values = self.parse_partition_values()?;
            if self.consume_sequence(&["rename", "to"]) {
                AlterAction::RenamePartition([values, self.parse_partition_values()?])
            } else if self.consume_sequence(&["set", "location"]) {
                AlterAction::SetLocation(values, self.parse_string_literal()?)
            } else if self.consume("concatenate") {
                return Ok(Command::CheckTableExists(name));
            } else {
                return Err(unsupported_error("changing the columns or the format of one partition"));
            }
        } else {
            let change = self.parse_definition_change()?;
            AlterAction::ChangeDefinition {
                change,
                cascades: self.consume_any(&["cascade", "restrict"]) == Some("cascade"),
            }
        };
        Ok(Command::Alter(name, action))
    }

    fn parse_definition_change(&mut self) -> Result<DefinitionChange> {
        Ok(if self.consume_sequence(&["add", "columns"]) {
            DefinitionChange::AddColumns(self.parse_column_list(ColumnTypes::Required)?)
        } else if self.consume_sequence(&["replace", "columns"]) {
            DefinitionChange::ReplaceColumns(self.parse_column_list(ColumnTypes::Required)?)
        } else if self.consume("change") {
            self.consume("column");
            let name = self.parse_lowercase_identifier()?;
            let mut list = ColumnList::default();
            self.parse_column_definition(ColumnTypes::Required, &mut list)?;
            let (column, comment) = (list.columns.remove(0), list.annotations.column_comments.into_values().next());
            let position = match self.consume_any(&["first", "after"]) {
                Some("first") => ColumnPosition::First,
                Some(_) => ColumnPosition::After(self.parse_lowercase_identifier()?),
                None => ColumnPosition::Unchanged,
            };
            DefinitionChange::ChangeColumn { name, column, comment, position }
        } else if self.consume_sequence(&["partition", "column"]) {
            DefinitionChange::ChangePartitionColumn(
                self.parse_column_list(ColumnTypes::Required)?
                    .columns
                    .pop()
                    .ok_or_else(|| self.build_unexpected_token_error("a column"))?,
            )
        } else if self.consume_sequence(&["clustered", "by"]) {
            DefinitionChange::SetClustering(self.parse_clustering()?)
        } else if self.is_at_sequence(&["add", "constraint"]) && self.consume("add") {
            DefinitionChange::AddConstraint(
                self.parse_constraint(None)?.ok_or_else(|| self.build_unexpected_token_error("a table constraint"))?,
            )
        } else if self.consume_sequence(&["drop", "constraint"]) {
            DefinitionChange::DropConstraint(self.parse_lowercase_identifier()?)
        } else if self.consume_sequence(&["unset", "tblproperties"]) {
            self.consume_sequence(&["if", "exists"]);
            DefinitionChange::UnsetProperties(
                self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_string_literal))?,
            )
        } else if self.consume_sequence(&["set", "fileformat"]) {
            let mut format = FileFormat::new(HIVE_DELIMITER);
            self.parse_stored_format(&mut format)?;
            if self.consume("serde") {
                self.parse_serde(&mut format)?;
            }
            DefinitionChange::SetFormat(format)
        } else if self.consume_sequence(&["set", "serde"]) {
            let mut format = FileFormat::new(HIVE_DELIMITER);
            self.parse_serde(&mut format)?;
            DefinitionChange::SetFormat(format)
        } else if self.consume_sequence(&["not", "clustered"]) {
            DefinitionChange::SetClustering(Clustering { bucket_count: 1, ..Clustering::default() })
        } else if let Some(keyword) =
            ["tblproperties", "serdeproperties"].into_iter().find(|keyword| self.is_at_sequence(&["set", keyword]))
        {
            self.advance();
            let properties = self.parse_properties(keyword)?;
            if keyword == "tblproperties" {
                DefinitionChange::SetTableProperties(properties)
            } else {
                DefinitionChange::SetSerdeProperties(properties)
            }
        } else {
            return Err(unsupported_error("this kind of ALTER"));
        })
    }
}
