//! The name and type of every column in a statement. Types are inferred by the analyzer and the engine's binder, so
//! they match those at execution.

use super::analyzer::apply_hive_typing;
use super::expressions::is_row_deterministic;
use hpipe_core::error::MessageStyle;
use hpipe_expr::TypeKind;
use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_core::row::{Column, Dialect, Format, Representation, Schema};
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use hpipe_execution::aggregate::is_aggregate;
use hpipe_execution::select::Query;
use hpipe_expr::{Expr, ExprKind, SelectItem};

use super::tree::{ColumnId, ComputedColumn, LogicalPlan, UnaryOperator};
use crate::tree::{Grouping, Plan, UnaryPlan};

/// Nested views can expand a statement exponentially.
const MAX_COLUMNS: usize = 200_000;

pub struct ColumnRegistry {
    entries: Vec<Column>,
    lenient: bool,
}

impl ColumnRegistry {
    pub fn new(lenient: bool) -> Self {
        Self { entries: Vec::new(), lenient }
    }

    pub fn is_lenient(&self) -> bool {
        self.lenient
    }

    pub fn add(&mut self, column: Column) -> Result<ColumnId> {
        if self.entries.len() == MAX_COLUMNS {
            return Err(usage!("the statement has more than {MAX_COLUMNS} columns after view expansion"));
        }
        self.entries.push(column);
        Ok(self.entries.len() - 1)
    }

    pub fn get_column(&self, id: ColumnId) -> &Column {
        &self.entries[id]
    }

    pub fn get_name(&self, id: ColumnId) -> &str {
        self.entries[id].name.as_deref().unwrap_or_default()
    }

    /// The columns of `layout`, plus one more, since a row cannot have zero columns.
    fn list_row_columns(&self, layout: &[ColumnId]) -> Vec<Column> {
        layout.iter().map(|&id| self.entries[id].clone()).chain([Column::default()]).collect()
    }

    /// A plan for one row of NULLs with the columns of `layout`.
    pub(crate) fn plan_one_row(&self, layout: &[ColumnId]) -> Plan {
        Plan::OneRow(Format {
            schema: Schema::exact(self.list_row_columns(layout)),
            dialect: Dialect::lossless(),
            lenient: self.lenient,
            is_reformattable: true,
            message_style: MessageStyle::Sql,
        })
    }

    /// Applies Hive's typing to `expr`. Returns the columns that it references, and the result of `apply_hive_typing`, in
    /// which a column is an index into that layout.
    fn analyze(&self, expr: &Expr) -> Result<(Vec<ColumnId>, Expr, Option<TypeKind>)> {
        let layout = Vec::from_iter(BTreeSet::from_iter(expr.column_indices()));
        let indexed = replace_column_indices(expr, |id| Ok(layout.partition_point(|&other| other < id)))?;
        let (analyzed, kind) = apply_hive_typing(&indexed, self.list_row_columns(&layout), self.lenient)?;
        Ok((layout, analyzed, kind))
    }

    /// Converts `expr` to a select item over rows with `layout`: its typing is explicit, and each column id is replaced
    /// with its index in `layout`.
    pub(crate) fn build_item(&self, expr: &Expr, layout: &[ColumnId]) -> Result<SelectItem> {
        let find_index = |id: ColumnId| {
            layout.iter().position(|&candidate| candidate == id).ok_or_else(|| {
                usage!(
                    "{} cannot be used here; a subquery can reference only its parent query, and only in WHERE",
                    self.get_name(id)
                )
            })
        };
        let indexed = if let ExprKind::ColumnIndex(_) = expr.kind {
            replace_column_indices(expr, find_index)?
        } else {
            let (ids, analyzed, _) = self.analyze(expr)?;
            replace_column_indices(&analyzed, |index| find_index(ids[index]))?
        };
        Ok(SelectItem::new(indexed, None, self.format_expr(expr)))
    }

    /// The output columns of `expr`. Only a table-generating function has more than one.
    pub fn infer_columns(&self, expr: &Expr) -> Result<Vec<Column>> {
        if let ExprKind::ColumnIndex(id) = expr.kind {
            return Ok(vec![self.entries[id].clone()]);
        }
        let (layout, analyzed, kind) = self.analyze(expr).map_err(|error| error.with_statement_offset(expr.offset))?;
        // Binding a window also validates its keys and its frame.
        if let Some(kind) = kind.filter(|_| is_row_deterministic(expr)) {
            return Ok(vec![Column { ty: kind.known_type(), ..Column::default() }]);
        }
        let items = vec![SelectItem::new(analyzed, None, self.format_expr(expr))];
        let step = if expr.call_name().is_some_and(is_aggregate) {
            UnaryPlan::Aggregate(Grouping { items, ..Grouping::default() })
        } else {
            UnaryPlan::Select(Query::from_items(items))
        };
        self.plan_one_row(&layout)
            .then(step)
            .resolve_columns()
            .map_err(|error| error.with_statement_offset(expr.offset))
    }

    /// Type-checks `condition` during resolution, when an error can still refer to its source text.
    pub fn validate_condition(&self, condition: &Expr) -> Result<()> {
        self.infer_columns(&Expr::call("and", vec![condition.clone()])?).map(drop)
    }

    /// An expression whose sort order is the SQL order of `key`. Arrays, structs and intervals need a conversion.
    pub fn build_sort_key(&self, key: &Expr) -> Result<Expr> {
        match self.infer_type(key)? {
            Some(Type::Array(_) | Type::Struct(_) | Type::Union(_)) => Expr::call("sort_key", vec![key.clone()]),
            Some(ty) if ty.is_interval() => Expr::call("interval amount", vec![key.clone()]),
            _ => Ok(key.clone()),
        }
    }

    pub fn infer_type(&self, expr: &Expr) -> Result<Option<Type>> {
        Ok(self.infer_columns(expr)?[0].ty)
    }

    /// The type of a new table's column that stores the values of `expr`.
    pub fn infer_stored_type(&self, expr: &Expr) -> Result<Type> {
        let ty = self.infer_columns(expr)?[0].stored_type();
        if ty.is_interval() { Err(usage!("a table cannot have a column of type {ty}")) } else { Ok(ty) }
    }

    /// Casts `expr` to the column type `ty`. If `ty` is an integer type that was inferred from a sample of JSON
    /// numbers, a lossy cast fails at run time.
    pub fn convert_for_storage(&self, expr: Expr, ty: Option<Type>) -> Result<Expr> {
        let converted = self.coerce(expr.clone(), ty)?;
        let source = &self.infer_columns(&expr)?[0];
        let is_sampled_integer =
            matches!(source.representation, Representation::Json(sampled) if sampled.is_int() && Some(sampled) == ty);
        if converted == expr || !is_sampled_integer {
            return Ok(converted);
        }
        let message =
            format!("{} has a fraction, but its first values were integers; cast it", self.format_expr(&expr));
        let is_exact = Expr::call("<=>", vec![expr, converted.clone()])?;
        let assertion =
            Expr::call("assert_true", vec![is_exact, Expr::literal(Value::Text(message.into_bytes().into()))])?;
        Expr::call("if", vec![Expr::call("isnull", vec![assertion])?, converted, Expr::literal(Value::Null)])
    }

    /// The type to which `=` converts a value of type `ty` when the other operand has the type `other`. `None` if
    /// distinct values of `ty` stay distinct.
    pub fn find_equality_conversion(&self, ty: Type, other: Type) -> Option<Type> {
        match other {
            _ if ty == other => None,
            _ if ty.is_text() && other.is_number() => {
                Some(if self.lenient || other.is_floating_point() { Type::Double } else { Type::UNBOUNDED_DECIMAL })
            }
            _ if ty.is_number() && (other.is_floating_point() || (other.is_text() && self.lenient)) => {
                Some(Type::Double)
            }
            Type::Date | Type::Timestamp | Type::Boolean if ty.is_text() => Some(other),
            _ => None,
        }
    }

    /// The id of `expr` if it is a column reference, and otherwise that of a new column for its values.
    pub fn get_or_add_column(&mut self, expr: &Expr) -> Result<ColumnId> {
        match expr.kind {
            ExprKind::ColumnIndex(id) => Ok(id),
            _ => self.add_column_for(expr),
        }
    }

    /// Adds a column for the values of `expr`.
    pub fn add_column_for(&mut self, expr: &Expr) -> Result<ColumnId> {
        self.add(Column::named(self.format_expr(expr), self.infer_type(expr)?))
    }

    /// Pairs `expr` with the id from `get_or_add_column`.
    pub fn build_computed_column(&mut self, expr: Expr) -> Result<ComputedColumn> {
        Ok(ComputedColumn { id: self.get_or_add_column(&expr)?, expr })
    }

    /// Extends `node` with a column for each of `exprs` that is not a column reference. Returns the column id of each
    /// expression.
    pub fn add_projection(&mut self, node: LogicalPlan, exprs: &[Expr]) -> Result<(LogicalPlan, Vec<ColumnId>)> {
        let ids = exprs.iter().map(|expr| self.get_or_add_column(expr)).collect::<Result<Vec<_>>>()?;
        let mut computed = Vec::new();
        for (&id, expr) in ids.iter().zip(exprs) {
            if expr.kind != ExprKind::ColumnIndex(id) {
                computed.push(ComputedColumn { id, expr: expr.clone() });
            }
        }
        Ok((node.then(UnaryOperator::Compute(computed)), ids))
    }

    pub fn coerce(&self, expr: Expr, ty: Option<Type>) -> Result<Expr> {
        match ty {
            Some(ty) if self.infer_type(&expr)? != Some(ty) => expr.cast(ty),
            _ => Ok(expr),
        }
    }

    /// A bare column reference copies the input text. This adds a cast, so that the value is parsed and formatted:
    /// `007` becomes `7`.
    pub fn canonicalize_text(&self, expr: &Expr) -> Result<Expr> {
        match expr.kind {
            ExprKind::ColumnIndex(id)
                if let Some(ty) = self.entries[id].ty.filter(|ty| !ty.is_text() && !ty.is_nested()) =>
            {
                expr.clone().cast(ty)
            }
            _ => Ok(expr.clone()),
        }
    }

    /// Pads a `char(n)` value with spaces to `n` characters, as Hive prints it.
    pub fn pad_char(&self, expr: &Expr) -> Result<Expr> {
        let Some(Type::Char(len)) = self.infer_type(expr)? else { return Ok(expr.clone()) };
        Expr::call(
            "rpad",
            vec![expr.clone(), Expr::literal(Value::Int(len.into())), Expr::literal(Value::Text(b" ".into()))],
        )
    }

    /// Formats `expr` for EXPLAIN output and error messages.
    pub fn format_expr(&self, expr: &Expr) -> String {
        const MAX_CHARS: usize = 200;
        let format_operand = |child: &Expr| match child.call_name() {
            Some(name) if is_infix(name, child) => format!("({})", self.format_expr(child)),
            _ => self.format_expr(child),
        };
        let format_arguments =
            || expr.children.iter().take(MAX_CHARS).map(|child| self.format_expr(child)).collect::<Vec<_>>().join(", ");
        let text = match &expr.kind {
            ExprKind::ColumnIndex(id) => self.get_name(*id).into(),
            ExprKind::Column(name) => name.clone(),
            ExprKind::Literal(Value::Text(text)) => format!("'{}'", text.escape_ascii()),
            ExprKind::Literal(value) => {
                value.clone().into_text().map_or("null".into(), |text| text.escape_ascii().to_string())
            }
            ExprKind::Call(name) if is_infix(name, expr) => {
                expr.children.iter().map(format_operand).collect::<Vec<_>>().join(&format!(" {name} "))
            }
            ExprKind::Call(name) => format!("{name}({})", format_arguments()),
            ExprKind::Cast(ty) => format!("cast({} as {ty})", format_arguments()),
            ExprKind::Field(name) => format!("{}.{name}", format_arguments()),
            ExprKind::Window(_) => self.format_expr(&expr.children[0]),
            ExprKind::Star | ExprKind::Subquery(_) => "*".into(),
        };
        text.chars().take(MAX_CHARS).collect()
    }
}

fn replace_column_indices(expr: &Expr, map_index: impl Fn(usize) -> Result<usize>) -> Result<Expr> {
    expr.rewrite(&mut |subexpr| match subexpr.kind {
        ExprKind::ColumnIndex(index) => Ok(Some(Expr::column_index(map_index(index)?))),
        _ => Ok(None),
    })
}

fn is_infix(name: &str, call: &Expr) -> bool {
    call.children.len() > 1
        && (!name.starts_with(char::is_alphabetic) || ["and", "or", "like", "rlike", "div"].contains(&name))
}
