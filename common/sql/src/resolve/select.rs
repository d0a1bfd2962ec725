//! Resolves one SELECT, clause by clause.

use hpipe_core::error::{Result, pluralize};
use hpipe_core::row::{Column, Dialect, Schema, is_same_name};
use hpipe_core::usage;
use hpipe_core::value::nested::Separators;
use hpipe_core::value::{Type, Value};
use hpipe_execution::script::{DeclaredSchema, ScriptSpec, quote_shell_word};
use hpipe_expr::{Expr, ExprKind, Generator, parse_expression};

use super::scope::Scope;
use super::{Relation, Resolver};
use crate::grammar::{OrderLimit, Select, Transform};
use hpipe_planner::factor_disjunction;
use hpipe_planner::logical::{ColumnId, LogicalPlan, UnaryOperator, is_row_deterministic, references_only};

fn is_generator_call(expr: &Expr) -> bool {
    expr.call_name().is_some_and(Generator::is_generator_name)
}

/// Quotes `command` so that a shell parses it as Hive, which uses no shell, does.
pub fn quote_command(command: &str) -> String {
    Vec::from_iter(crate::script::split_command(command).into_iter().map(quote_shell_word)).join(" ")
}

fn split_key_value(line: ColumnId, delimiter: u8) -> Result<Vec<(String, Expr)>> {
    let position = format!("instr(line, '\\{delimiter:03o}')");
    let build_output = |(name, source_text): (&str, String)| {
        let expr = parse_expression(&format!("nullif({source_text}, '\\\\N')"))?;
        Ok((
            name.into(),
            expr.rewrite(&mut |subexpr| {
                Ok(matches!(subexpr.kind, ExprKind::Column(_)).then(|| Expr::column_index(line)))
            })?,
        ))
    };
    let key = format!("if({position} > 0, substr(line, 1, {position} - 1), line)");
    [("key", key), ("value", format!("if({position} > 0, substr(line, {position} + 1), null)"))]
        .into_iter()
        .map(build_output)
        .collect()
}

/// Decodes a nested or binary value of type `ty` from a `field` of a script's output, as Hive's SerDe does.
pub(super) fn decode_script_field(field: Expr, ty: Type, separators: &Separators, dialect: &Dialect) -> Result<Expr> {
    let encoding = Expr::literal(Value::Text([&separators.0[..], dialect.null_marker()].concat().into()));
    Expr::call("from separators", vec![field, Expr::literal(Value::Null).cast(ty)?, encoding])
}

pub(super) fn split_conjuncts(condition: Option<Expr>) -> Vec<Expr> {
    condition.map_or_default(|condition| condition.into_operands("and"))
}

/// Outside an aggregate only the group keys are visible, so an otherwise ambiguous name refers to the one key with that
/// name.
fn qualify_group_keys(expr: &Expr, group_by: &[Expr], scope: &Scope) -> Result<Expr> {
    expr.rewrite(&mut |subexpr| {
        Ok(match &subexpr.kind {
            ExprKind::Call(name) if hpipe_execution::aggregate::is_aggregate(name) => Some(subexpr.clone()),
            ExprKind::Field(_) => Some(subexpr.clone()),
            ExprKind::Column(name) if scope.find_column(None, name).is_err() => {
                let mut keys = group_by
                    .iter()
                    .filter(|key| matches!(&key.kind, ExprKind::Field(field) if is_same_name(field, name)));
                keys.next().filter(|_| keys.next().is_none()).cloned()
            }
            _ => None,
        })
    })
}

impl Resolver<'_> {
    pub(super) fn resolve_select(
        &mut self,
        select: &Select,
        order_limit: &OrderLimit,
        outer: Option<&Scope>,
    ) -> Result<Relation> {
        // Each subquery adds one join to the depth of the plan.
        self.validate_depth(select.subqueries.len())?;
        let (node, columns) = select
            .from
            .as_ref()
            .map_or(Ok((LogicalPlan::OneRow, Vec::new())), |from| self.resolve_table_reference(from))?;
        let scope = Scope { windows: &select.windows, outer, ..Scope::from_columns(columns) };
        let input_ids = node.output_columns();
        let condition =
            select.where_condition.as_ref().map(|condition| self.resolve_expr(condition, &scope)).transpose()?;
        let mut conjuncts = Vec::new();
        for conjunct in split_conjuncts(condition) {
            // Decorrelation needs the equalities with the outer query as top-level conjuncts.
            conjuncts.extend(if references_only(&conjunct, &input_ids) {
                vec![conjunct]
            } else {
                factor_disjunction(conjunct)?
            });
        }
        let (uncorrelated, correlated_conditions) =
            conjuncts.into_iter().partition(|condition| references_only(condition, &input_ids));
        let node = self.apply_filter(node, uncorrelated, select, &scope)?;

        let mut outputs = Vec::new();
        let mut generated_names: &[String] = &[];
        for item in &select.items {
            if let Some(columns) = self.expand_select_item(&item.expr, &scope)? {
                outputs.extend(columns);
                continue;
            }
            let name = match &item.expr.kind {
                ExprKind::Column(name) | ExprKind::Field(name) => name.to_lowercase(),
                _ => format!("_c{}", outputs.len()),
            };
            if is_generator_call(&item.expr) {
                generated_names = &item.aliases;
            }
            let expr = qualify_group_keys(&item.expr, &select.group_by, &scope)?;
            outputs.push((item.alias().unwrap_or(name), self.resolve_expr(&expr, &scope)?));
        }
        // Sort keys are rewritten over the aggregation together with the outputs. After TRANSFORM or a table-generating
        // function they can reference only the generated rows, so they are resolved later.
        let generates_rows = select.transform.is_some() || outputs.iter().any(|(_, expr)| is_generator_call(expr));
        let keys: Vec<Expr> = if generates_rows {
            Vec::new()
        } else {
            order_limit.keys().map(|key| self.resolve_sort_key(key, &outputs, &scope)).collect::<Result<_>>()?
        };
        let qualify = select
            .qualify
            .as_ref()
            .map(|condition| self.resolve_expr_with_aliases(condition, &scope, &outputs))
            .transpose()?;
        if qualify.is_some() && generates_rows {
            return Err(usage!("QUALIFY cannot be used with TRANSFORM or a table-generating function"));
        }
        let mut relation = Relation { correlated_conditions, ..Relation::new(node, outputs) };
        let mut exprs = [relation.clone_output_exprs(), keys, Vec::from_iter(qualify)].concat();
        relation = self.apply_aggregation(relation, &mut exprs, select, &scope)?;
        if !relation.correlated_conditions.is_empty() && !exprs.iter().all(is_row_deterministic) {
            return Err(usage!("a correlated subquery cannot have a window function"));
        }
        relation.node = self.join_scalar_subqueries(relation.node, &mut exprs, select, &scope)?;

        let mut keys = exprs.split_off(relation.outputs.len());
        if generates_rows {
            relation = match &select.transform {
                Some(transform) => self.apply_transform(relation, &exprs, transform)?,
                None => self.apply_select_generator(relation, exprs, generated_names)?,
            };
            exprs = relation.clone_output_exprs();
            keys = order_limit
                .keys()
                .map(|key| self.resolve_sort_key(key, &relation.outputs, &Scope::default()))
                .collect::<Result<_>>()?;
        }
        for expr in &exprs {
            self.columns.infer_type(expr)?;
        }
        let output_count = exprs.len();
        exprs.extend(keys);
        relation.node = self.materialize_volatile(relation.node, &mut exprs)?;
        if let Some(condition) = exprs.pop_if(|_| select.qualify.is_some()) {
            self.columns.validate_condition(&condition)?;
            relation.node = relation.node.then(UnaryOperator::Filter(split_conjuncts(Some(condition))));
            relation.is_single_row = false;
        }
        if select.is_distinct {
            let keys = exprs[..output_count].to_vec();
            relation = self.apply_distinct(relation, &keys, &mut exprs)?;
        }
        let keys = exprs.split_off(output_count);
        for ((_, output), expr) in relation.outputs.iter_mut().zip(exprs) {
            *output = expr;
        }
        self.apply_order_limit(relation, order_limit, keys)
    }

    /// Applies the table-generating function `call` to `node`, and returns the ids of the generated columns. `names`,
    /// unless empty, renames them.
    pub(super) fn apply_generator(
        &mut self,
        node: LogicalPlan,
        call: Expr,
        names: &[String],
    ) -> Result<(LogicalPlan, Vec<ColumnId>)> {
        let mut columns = self.columns.infer_columns(&call)?;
        if !is_generator_call(&call) {
            return Err(
                usage!("expected a table-generating function, such as explode").with_statement_offset(call.offset)
            );
        }
        if !names.is_empty() && names.len() != columns.len() {
            return Err(usage!(
                "the function returns {}, but AS names {}",
                pluralize(columns.len(), "column"),
                names.len()
            )
            .with_statement_offset(call.offset));
        }
        for (column, name) in columns.iter_mut().zip(names) {
            column.name = Some(name.clone());
        }
        let ids = columns.into_iter().map(|column| self.columns.add(column)).collect::<Result<Vec<_>>>()?;
        Ok((node.then(UnaryOperator::Generate(ids.clone(), call)), ids))
    }

    pub(super) fn to_outputs(&self, ids: &[ColumnId]) -> Vec<(String, Expr)> {
        ids.iter().map(|&id| (self.columns.get_name(id).into(), Expr::column_index(id))).collect()
    }

    fn apply_select_generator(
        &mut self,
        mut relation: Relation,
        exprs: Vec<Expr>,
        names: &[String],
    ) -> Result<Relation> {
        let generator_index = exprs.iter().position(is_generator_call).unwrap_or_default();
        if let Some(second) = exprs[generator_index + 1..].iter().find(|expr| is_generator_call(expr)) {
            return Err(usage!("a select list supports one table-generating function; use LATERAL VIEW for more")
                .with_statement_offset(second.offset));
        }
        let (node, ids) = self.apply_generator(relation.node, exprs[generator_index].clone(), names)?;
        for ((_, output), expr) in relation.outputs.iter_mut().zip(exprs) {
            *output = expr;
        }
        relation.outputs.splice(generator_index..=generator_index, self.to_outputs(&ids));
        Ok(Relation { node, is_single_row: false, ..relation })
    }

    pub(super) fn encode_script_argument(&self, argument: &Expr) -> Result<Expr> {
        match self.columns.infer_type(argument)? {
            Some(Type::Binary) => Expr::call("base64", vec![argument.clone()]),
            _ => self.columns.canonicalize_text(argument),
        }
    }

    fn apply_transform(&mut self, relation: Relation, arguments: &[Expr], transform: &Transform) -> Result<Relation> {
        // Without AS, each output line is read as one field, and then split into `key` and `value` at the first
        // delimiter.
        let line = [Column::named("line", Some(Type::String))];
        let mut dialects = transform.dialects.clone();
        let delimiter = transform.columns.is_empty().then(|| std::mem::take(&mut dialects[1].delimiter));
        // A nested or binary field is read as text, and then decoded as Hive's SerDe does.
        let is_encoded = |column: &Column| column.ty.is_some_and(|ty| ty.is_nested() || ty == Type::Binary);
        let to_field = |column: &Column| {
            if is_encoded(column) { Column { ty: Some(Type::String), ..column.clone() } } else { column.clone() }
        };
        let fields: Vec<Column> = transform.columns.iter().map(to_field).collect();

        let declared_columns = if delimiter.is_some() { &line[..] } else { &fields };
        let columns =
            declared_columns.iter().map(|column| self.columns.add(column.clone())).collect::<Result<Vec<_>>>()?;
        let script = Box::new(ScriptSpec {
            command: quote_command(&transform.command),
            declared_schema: Some(DeclaredSchema::Columns(Schema::exact(declared_columns.to_vec()))),
            dialects: Some(dialects),
            allow_partial: self.settings.value_equals("hive.exec.script.allow.partial.consumption", "true"),
            ..ScriptSpec::default()
        });
        let arguments =
            arguments.iter().map(|argument| self.encode_script_argument(argument)).collect::<Result<_>>()?;
        let mut outputs =
            delimiter.map_or(Ok(self.to_outputs(&columns)), |delimiter| split_key_value(columns[0], delimiter))?;
        for ((_, expr), column) in outputs.iter_mut().zip(&transform.columns).filter(|(_, column)| is_encoded(column)) {
            *expr =
                decode_script_field(expr.clone(), column.stored_type(), &transform.separators, &transform.dialects[1])?;
        }
        Ok(Relation {
            node: relation.node.then(UnaryOperator::Transform {
                columns,
                arguments,
                script,
                split_size: self.settings.get_split_size()?,
            }),
            outputs,
            is_single_row: false,
            ..relation
        })
    }
}
