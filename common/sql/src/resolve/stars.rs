//! Expands the select items that stand for several columns: `*`, `table.*`, `struct.*` and regular expressions.

use hpipe_core::error::{Error, Result};
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_expr::{Expr, ExprKind, Pattern};

use super::Resolver;
use super::scope::Scope;

impl Resolver<'_> {
    /// Returns `None` if `item` is one expression.
    pub(super) fn expand_select_item(&self, item: &Expr, scope: &Scope) -> Result<Option<Vec<(String, Expr)>>> {
        let (table, name) = match (&item.kind, item.children.first().map(|child| &child.kind)) {
            (ExprKind::Field(name), _) if name == "*" => {
                return scope
                    .expand_star(item)
                    .and_then(|columns| columns.ok_or_else(|| usage!("expected a table or a struct before .*")))
                    .or_else(|error| self.expand_struct(&item.children[0], scope)?.ok_or(error))
                    .map(Some);
            }
            (ExprKind::Column(name), _) => (None, name),
            (ExprKind::Field(name), Some(ExprKind::Column(table))) => (Some(table.as_str()), name),
            _ => return scope.expand_star(item),
        };
        let is_identifier = name.chars().all(|character| character.is_alphanumeric() || character == '_');
        if is_identifier || !self.settings.value_equals("hive.support.quoted.identifiers", "none") {
            return Ok(None);
        }
        let pattern = Pattern::for_entire_text(&format!("(?i){name}")).map_err(Error::into_usage)?;
        let mut columns = Vec::new();
        for column in scope.iter_table_columns(table).filter(|column| !column.is_virtual) {
            if pattern.matcher().is_match(column.name.as_bytes())? {
                columns.push((column.name.clone(), Expr::column_index(column.id)));
            }
        }
        if columns.is_empty() {
            return Err(usage!("no column matches {name}").with_statement_offset(item.offset));
        }
        Ok(Some(columns))
    }

    /// Returns `None` unless `expr` is a struct.
    fn expand_struct(&self, expr: &Expr, scope: &Scope) -> Result<Option<Vec<(String, Expr)>>> {
        let Ok(value) = self.resolve_expr(expr, scope) else { return Ok(None) };
        let Some(Type::Struct(fields)) = self.columns.infer_type(&value)? else { return Ok(None) };
        let select_field = |&(name, _): &(&str, Type)| {
            Ok((name.to_lowercase(), Expr::new(ExprKind::Field(name.into()), vec![value.clone()])?))
        };
        fields.iter().map(select_field).collect::<Result<_>>().map(Some)
    }
}
