//! Name scopes, and the resolution of the names in an expression.

use std::cell::OnceCell;

use hpipe_core::error::{Error, Result, quote_value};
use hpipe_core::row::{NameIndex, TITLE_HINT, is_same_name, suggest_delimiter};
use hpipe_core::usage;
use hpipe_core::value::{Type, Value, ZoneRules};
use hpipe_expr::{Expr, ExprKind, SortDirection, Window};
use hpipe_storage::table::names::DEFAULT_PARTITION;

use super::Resolver;
use hpipe_planner::logical::ColumnId;

pub const GROUPING_ID: &str = "grouping__id";

#[derive(Clone)]
pub struct ScopeColumn {
    pub table: Option<String>,
    pub name: String,
    pub id: ColumnId,
    /// Whether JOIN USING has replaced it with a merged column, so that only a qualified name refers to it.
    pub is_merged: bool,
    /// Whether it is `INPUT__FILE__NAME`, which `*` omits.
    pub is_virtual: bool,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub columns: Vec<ScopeColumn>,
    pub windows: &'a [(String, Window, Vec<Expr>)],
    pub outer: Option<&'a Scope<'a>>,
    /// An index of `columns`, built by the first lookup.
    pub name_index: OnceCell<NameIndex>,
}

impl ScopeColumn {
    /// Whether a name that is qualified by `table`, or unqualified, can refer to the column.
    fn is_visible_as(&self, table: Option<&str>) -> bool {
        match table {
            Some(table) => self.table.as_deref().is_some_and(|qualifier| is_same_name(qualifier, table)),
            None => !self.is_merged,
        }
    }
}

impl Scope<'_> {
    pub fn from_columns(columns: Vec<ScopeColumn>) -> Self {
        Self { columns, ..Self::default() }
    }

    pub fn iter_table_columns(&self, table: Option<&str>) -> impl Iterator<Item = &ScopeColumn> {
        self.columns.iter().filter(move |column| column.is_visible_as(table))
    }

    pub fn find_column(&self, table: Option<&str>, name: &str) -> Result<Option<ColumnId>> {
        let name_index =
            self.name_index.get_or_init(|| NameIndex::new(self.columns.iter().map(|column| Some(&*column.name))));
        let mut matches = name_index
            .get_indices(name)
            .iter()
            .map(|&index| &self.columns[index])
            .filter(|column| column.is_visible_as(table));
        match matches.next() {
            Some(first) if matches.any(|other| other.id != first.id) => {
                Err(usage!("the column name {name} is ambiguous; qualify it with a table name"))
            }
            Some(column) => Ok(Some(column.id)),
            None => self.outer.map_or(Ok(None), |outer| outer.find_column(table, name)),
        }
    }

    pub fn unknown_column_error(&self, table: Option<&str>, name: &str) -> Error {
        let error = table.map_or(usage!("no column is called {name}"), |table| usage!("{table} has no column {name}"));
        let names = || self.iter_table_columns(table).filter(|column| !column.is_virtual).map(|column| &*column.name);
        // A file that is read with the wrong delimiter or from its title has one column, whose name is not an identifier.
        match names().filter(|name| !name.trim().is_empty()).collect::<Vec<_>>()[..] {
            [only_name] if only_name.contains(|character: char| !character.is_alphanumeric() && character != '_') => {
                error
                    .hint(format_args!("the only column is {}", quote_value(only_name.as_bytes())))
                    .hint(suggest_delimiter(only_name.as_bytes()).unwrap_or(TITLE_HINT.into()))
            }
            _ => error.with_suggestions(name, names()),
        }
    }

    /// Expands `*` or `t.*` to named columns. Returns `None` for any other expression.
    pub fn expand_star(&self, expr: &Expr) -> Result<Option<Vec<(String, Expr)>>> {
        let table = match (&expr.kind, expr.children.first().map(|child| &child.kind)) {
            (ExprKind::Star, _) => None,
            (ExprKind::Field(name), Some(ExprKind::Column(table) | ExprKind::Field(table))) if name == "*" => {
                Some(&**table)
            }
            _ => return Ok(None),
        };
        let excluded_names: Vec<&str> = if table.is_none() { expr.column_names().collect() } else { Vec::new() };
        for name in &excluded_names {
            self.find_column(None, name)?
                .ok_or_else(|| self.unknown_column_error(None, name).with_statement_offset(expr.offset))?;
        }
        let included = self
            .iter_table_columns(table)
            .filter(|column| !column.is_virtual && !excluded_names.iter().any(|name| is_same_name(name, &column.name)));
        let columns: Vec<_> = included.map(|column| (column.name.clone(), Expr::column_index(column.id))).collect();
        if columns.is_empty() {
            return Err(table
                .map_or(usage!("* expands to no columns"), |table| usage!("no table is called {table}"))
                .with_statement_offset(expr.offset));
        }
        Ok(Some(columns))
    }

    /// Merges `window` with the named windows that it inherits from. `keys` are its partition keys followed by its
    /// order keys.
    fn resolve_window(&self, mut window: Window, mut keys: Vec<Expr>) -> Result<(Window, Vec<Expr>)> {
        for _ in 0..=self.windows.len() {
            let Some(name) = window.base.take() else { return Ok((window, keys)) };
            let definition = self.windows.iter().find(|(window_name, ..)| is_same_name(window_name, &name));
            let (_, base, base_keys) = definition.ok_or_else(|| usage!("no window is called {name}"))?;
            let (partition_keys, order) = keys.split_at(keys.len() - window.order.len());
            let (base_partition_keys, base_order) = base_keys.split_at(base_keys.len() - base.order.len());
            keys = [
                if partition_keys.is_empty() { base_partition_keys } else { partition_keys },
                if order.is_empty() { base_order } else { order },
            ]
            .concat();
            let order = if window.order.is_empty() { base.order.clone() } else { window.order };
            window = Window { base: base.base.clone(), order, frame: window.frame.or(base.frame) };
        }
        Err(usage!("a window definition is circular"))
    }
}

/// The output at `position`, which counts from 1.
pub(super) fn find_output(outputs: &[(String, Expr)], position: i64) -> Option<Expr> {
    let index = usize::try_from(position.checked_sub(1)?).ok()?;
    outputs.get(index).map(|(_, expr)| expr.clone())
}

fn to_text_literal(text: &str) -> Expr {
    Expr::literal(Value::Text(text.as_bytes().to_vec().into()))
}

impl Resolver<'_> {
    /// The value of a function that reads the clock. As in Hive, it is fixed for one statement.
    fn evaluate_clock_function(&self, name: &str) -> Result<Option<Expr>> {
        if !["current_timestamp", "current_date", "unix_timestamp"].iter().any(|function| is_same_name(function, name))
        {
            return Ok(None);
        }
        let zone = ZoneRules::parse(self.settings.find_time_zone()?.unwrap_or("UTC".into()).as_bytes())?;
        let instant =
            self.settings.find_fixed_time()?.map_or(self.settings.statement_start_time, |local| zone.to_utc(local));
        Ok(Some(match &*name.to_ascii_lowercase() {
            "current_timestamp" => Expr::literal(Value::Timestamp(zone.to_local(instant))),
            "current_date" => Expr::literal(Value::Date(zone.to_local(instant).epoch_days())),
            _ => Expr::literal(Value::Int(instant.seconds)).cast(Type::BigInt)?,
        }))
    }

    pub(super) fn build_call(&self, name: &str, arguments: Vec<Expr>) -> Result<Expr> {
        if arguments.is_empty()
            && let Some(value) = self.evaluate_clock_function(name)?
        {
            return Ok(value);
        }
        // The default partition's value is NULL, and Hive's scripts select it by its name.
        if let ("=" | "!=", [column, Expr { kind: ExprKind::Literal(Value::Text(text)), .. }]) = (name, &arguments[..])
            && **text == *DEFAULT_PARTITION
            && matches!(column.kind, ExprKind::ColumnIndex(id) if self.partition_column_ids.contains(&id))
        {
            let is_null = Expr::call("isnull", vec![column.clone()])?;
            return if name == "=" { Ok(is_null) } else { Expr::call("not", vec![is_null]) };
        }
        Expr::call(name, arguments)
    }

    /// Applies `hive.default.nulls.last`, with which NULL is the largest value.
    pub(super) fn resolve_direction(&self, direction: SortDirection) -> SortDirection {
        let default = self.settings.value_equals("hive.default.nulls.last", "true").then_some(direction.descending);
        SortDirection { nulls_first: direction.nulls_first.or(default), ..direction }
    }

    pub(super) fn resolve_expr(&self, expr: &Expr, scope: &Scope) -> Result<Expr> {
        self.resolve_expr_with_aliases(expr, scope, &[])
    }

    /// Resolves `expr` in `scope`. A name that matches no column falls back to `aliases`.
    pub(super) fn resolve_expr_with_aliases(
        &self,
        expr: &Expr,
        scope: &Scope,
        aliases: &[(String, Expr)],
    ) -> Result<Expr> {
        let resolve_child = |expr: &Expr| self.resolve_expr_with_aliases(expr, scope, aliases);
        let find_alias =
            |name: &str| aliases.iter().find(|(alias, _)| is_same_name(alias, name)).map(|(_, expr)| expr.clone());
        expr.rewrite(&mut |subexpr| {
            Ok(Some(match (&subexpr.kind, subexpr.children.first().map(|child| &child.kind)) {
                (ExprKind::Column(name), _) => {
                    match scope.find_column(None, name)?.map(Expr::column_index).or_else(|| find_alias(name)) {
                        Some(resolved) => resolved,
                        None if is_same_name(name, GROUPING_ID) => subexpr.clone(),
                        None if name.to_ascii_lowercase().starts_with("current_")
                            && let Some(value) = self.evaluate_clock_function(name)? =>
                        {
                            value
                        }
                        None => return Err(scope.unknown_column_error(None, name)),
                    }
                }
                (ExprKind::Field(name), Some(ExprKind::Column(table) | ExprKind::Field(table))) => {
                    match scope.find_column(Some(table), name)? {
                        Some(id) => Expr::column_index(id),
                        None if resolve_child(&subexpr.children[0]).is_ok() => return Ok(None),
                        None if let Some(resolved) = find_alias(name) => resolved,
                        None if scope.iter_table_columns(Some(table)).next().is_some() => {
                            return Err(scope.unknown_column_error(Some(table), name));
                        }
                        None => return Ok(None),
                    }
                }
                (ExprKind::Call(name), _) if name == "current_database" => to_text_literal(&self.database),
                (ExprKind::Call(name), Some(ExprKind::Star)) if name == "count" => subexpr.clone(),
                (ExprKind::Call(name), _) => {
                    let mut arguments = Vec::new();
                    for argument in &subexpr.children {
                        match scope.expand_star(argument)? {
                            Some(columns) => arguments.extend(columns.into_iter().map(|(_, column)| column)),
                            None => arguments.push(resolve_child(argument)?),
                        }
                    }
                    match self.functions.get(name) {
                        Some(function) => self
                            .resolve_user_call(name, function, arguments)
                            .map_err(|error| error.with_statement_offset(subexpr.offset))?,
                        None => self.build_call(name, arguments)?,
                    }
                }
                (ExprKind::Window(window), _) => {
                    let (mut window, keys) = scope.resolve_window(window.clone(), subexpr.children[1..].to_vec())?;
                    for direction in &mut window.order {
                        *direction = self.resolve_direction(*direction);
                    }
                    if let Some(name) =
                        subexpr.children[0].call_name().filter(|name| self.functions.get(name).is_some())
                    {
                        return Err(usage!("{name} is defined by the script, and cannot be used with OVER"));
                    }
                    Expr::new(
                        ExprKind::Window(window),
                        subexpr.children[..1].iter().chain(&keys).map(resolve_child).collect::<Result<_>>()?,
                    )?
                }
                _ => return Ok(None),
            }))
        })
    }

    /// Resolves a key of ORDER BY, SORT BY, DISTRIBUTE BY or CLUSTER BY: either a position in `outputs`, or an
    /// expression in which output names take precedence over the columns of `scope`.
    pub(super) fn resolve_sort_key(&self, key: &Expr, outputs: &[(String, Expr)], scope: &Scope) -> Result<Expr> {
        if let ExprKind::Literal(Value::Int(position)) = key.kind
            && self.settings.has_position_aliases("hive.orderby.position.alias")
        {
            return Ok(find_output(outputs, position).unwrap_or(key.clone()));
        }
        let substituted_key = key.rewrite(&mut |subexpr| {
            Ok(match &subexpr.kind {
                // An aggregate's arguments refer to input columns, and not to outputs.
                ExprKind::Call(name) if hpipe_execution::aggregate::is_aggregate(name) => Some(subexpr.clone()),
                ExprKind::Field(_) => Some(subexpr.clone()),
                ExprKind::Column(name) => outputs
                    .iter()
                    .find(|(output_name, _)| is_same_name(output_name, name))
                    .map(|(_, expr)| expr.clone()),
                _ => None,
            })
        })?;
        self.resolve_expr_with_aliases(&substituted_key, scope, outputs)
    }
}
