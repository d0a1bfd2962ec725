//! The binder: resolves an expression's columns and functions, and infers every type before the first row is read.

use crate::constant_set::ConstantSet;

use hpipe_core::error::{Result, quote_value};
use hpipe_core::row::{NameIndex, Projection};
use hpipe_core::usage;
use hpipe_core::value::{Type, Value, is_ambiguous_date, parse_alternate_format, parse_date};

use crate::arithmetic::ArithmeticOperator;
use crate::column_parser::ParseMode;
use crate::compare::Comparison;
use crate::eval::BoundExpr;
use crate::functions::{Function, bind_case, bind_field, bind_random};
use crate::intervals;
use crate::tree::{Expr, ExprKind, TRUE_ON_ERROR_CALL};
use crate::typing::{TypeKind, TypedExpr, coerce_for_comparison, find_common_type};

pub struct Binder<'a> {
    /// Binding adds every referenced column to this projection.
    pub projection: &'a mut Projection,
    pub name_index: NameIndex,
}

impl<'a> Binder<'a> {
    pub fn new(projection: &'a mut Projection) -> Self {
        Self { name_index: projection.format.schema.build_name_index(), projection }
    }

    pub fn resolve_name(&self, name: &str) -> Result<usize> {
        self.projection.format.schema.resolve_name(&self.name_index, name)
    }

    fn is_column_name(&self, name: &str) -> bool {
        !name.trim().is_empty() && !self.name_index.get_indices(name).is_empty()
    }

    /// Returns the column index if `expr` is only a column reference. A header may contain a dotted name such as
    /// `user.id`, which parses as a field access.
    pub fn resolve_column(&self, expr: &Expr) -> Result<Option<usize>> {
        match (&expr.kind, expr.children.first().map(|parent| &parent.kind)) {
            (ExprKind::ColumnIndex(column), _) => Ok(Some(*column)),
            (ExprKind::Column(name), _)
                if name.to_ascii_lowercase().starts_with("current_") && !self.is_column_name(name) =>
            {
                Ok(None)
            }
            (ExprKind::Column(name), _) => self.resolve_name(name).map(Some),
            (ExprKind::Field(field), Some(ExprKind::Column(parent)))
                if !self.is_column_name(parent) || self.is_column_name(&format!("{parent}.{field}")) =>
            {
                self.resolve_name(&format!("{parent}.{field}"))
                    .or_else(|error| {
                        self.resolve_name(parent).map_err(|_| error).and(Err(usage!("{parent} has no fields")))
                    })
                    .map(Some)
            }
            _ => Ok(None),
        }
    }

    pub fn bind(&mut self, expr: &Expr) -> Result<TypedExpr> {
        let mut arguments = Vec::new();
        let column = self.resolve_column(expr).map_err(|error| error.with_statement_offset(expr.offset))?;
        if column.is_none() {
            for child in &expr.children {
                arguments.push(self.bind(child)?);
            }
        }
        self.bind_node(expr, column, arguments).map_err(|error| error.with_statement_offset(expr.offset))
    }

    /// Binds `expr`, which is not a column, from its bound children.
    pub fn bind_operation(&mut self, expr: &Expr, arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
        self.bind_node(expr, None, arguments).map_err(|error| error.with_statement_offset(expr.offset))
    }

    #[inline(never)]
    fn bind_node(&mut self, expr: &Expr, column: Option<usize>, mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
        let bound = match &expr.kind {
            _ if let Some(column) = column => {
                let ty = self.projection.format.schema.column(column).ty;
                let node = BoundExpr::Column(
                    self.projection.add_column(column),
                    ParseMode::As(ty.map_or(Type::String, Type::to_physical)),
                );
                TypedExpr { expr: node, kind: ty.map_or(TypeKind::Untyped, TypeKind::Known) }
            }
            ExprKind::Literal(value)
                if let Some(name) = expr.ambiguous_name.as_deref().filter(|name| self.is_column_name(name)) =>
            {
                let (source_text, constant_hint) = match value {
                    Value::Text(_) => (format!("\"{name}\""), format!("'{}' for the text", name.replace('\'', "''"))),
                    Value::Int(_) => (name.into(), format!("{name}L for the number")),
                    _ => (name.into(), format!("{name}BD for the number")),
                };
                return Err(usage!(
                    "{source_text} is both a constant and a column's name; write `{name}` for the column, or {constant_hint}"
                ));
            }
            ExprKind::Literal(value) if let Some(ty) = expr.result_type => {
                TypedExpr { expr: BoundExpr::Constant(value.clone()), kind: TypeKind::Known(ty) }
            }
            ExprKind::Literal(value) => TypedExpr::constant(value.clone()),
            ExprKind::Call(name) if self.extracts_untyped_text(expr) => {
                TypedExpr { kind: TypeKind::Untyped, ..self.bind_call(name, arguments, None)? }
            }
            ExprKind::Cast(ty) => arguments.remove(0).cast_to(*ty)?,
            ExprKind::Field(name) => bind_field(arguments.remove(0), name)?,
            ExprKind::Call(name) if name == "rand" => {
                self.projection.needs_row_ordinals = true;
                bind_random(arguments)?
            }
            ExprKind::Call(name) | ExprKind::Column(name) => {
                self.bind_call(&name.to_ascii_lowercase(), arguments, expr.result_type)?
            }
            ExprKind::Star => return Err(usage!("* is allowed only as an item of --select, or in count(*)")),
            ExprKind::Window(_) => return Err(usage!("a window function is allowed only in the select list")),
            ExprKind::Subquery(_) | ExprKind::ColumnIndex(_) => return Err(usage!("a subquery is not allowed here")),
        };
        match bound.expr.find_invalid_constant() {
            Some(error) if !self.projection.format.lenient => Err(error.clone().into_usage()),
            _ if bound.kind == TypeKind::Known(Type::Boolean) => {
                Ok(TypedExpr { expr: self.memoize(bound.expr), ..bound })
            }
            _ => Ok(bound),
        }
    }

    /// Marks a `condition` that depends on only one text column, whose values may then come from a dictionary.
    fn memoize(&self, condition: BoundExpr) -> BoundExpr {
        let is_text = |column| self.projection.format.schema.column(column).ty.is_some_and(Type::is_text);
        let is_candidate = matches!(condition, BoundExpr::Compare(..) | BoundExpr::In { .. } | BoundExpr::Call(..));
        match is_candidate.then(|| condition.list_input_columns()).flatten().as_deref() {
            Some(&[column]) if is_text(column) => BoundExpr::Memoized(Box::new(condition), column),
            _ => condition,
        }
    }

    /// Whether `expr` extracts a substring of an untyped column. The result is untyped too, since it may be a number.
    pub fn extracts_untyped_text(&self, expr: &Expr) -> bool {
        const EXTRACTING_FUNCTIONS: [&str; 9] = [
            "get_json_object",
            "regexp_extract",
            "substr",
            "substring",
            "substring_index",
            "parse_url",
            "trim",
            "ltrim",
            "rtrim",
        ];
        let source = match (expr.call_name(), expr.children.first()) {
            (Some("index"), Some(collection)) if matches!(collection.call_name(), Some("split" | "str_to_map")) => {
                collection.children.first()
            }
            (Some(name), source) if EXTRACTING_FUNCTIONS.contains(&name) => source,
            _ => None,
        };
        let format = &self.projection.format;
        source.is_some_and(|source| match self.resolve_column(source) {
            Ok(Some(column)) => format.schema.column(column).ty.is_none(),
            _ => self.extracts_untyped_text(source),
        })
    }

    /// Binds an operator directly, or a named function through the function registry.
    fn bind_call(&self, name: &str, mut arguments: Vec<TypedExpr>, result_type: Option<Type>) -> Result<TypedExpr> {
        let lenient = self.projection.format.lenient;
        let to_conditions =
            |operands: Vec<TypedExpr>| operands.into_iter().map(TypedExpr::into_condition).collect::<Result<Vec<_>>>();
        let interval_type = intervals::find_interval_type(&arguments);
        let coerce_operands = |operands: Vec<TypedExpr>| match interval_type {
            Some(ty) => operands.into_iter().map(|operand| intervals::bind_amount(operand, ty)).collect(),

            None => Ok(operands),
        };
        let condition = match (name, arguments.len()) {
            ("and", _) => BoundExpr::And(to_conditions(arguments)?),
            ("or", _) => BoundExpr::Or(to_conditions(arguments)?),
            (TRUE_ON_ERROR_CALL, 1) => BoundExpr::TrueOnError(Box::new(arguments.remove(0).into_condition()?)),
            ("in", 2..) => bind_in(coerce_operands(arguments)?)?,
            ("normalize nested", 1) => return arguments.remove(0).normalize_nested(),
            ("case", _) => return bind_case(arguments),
            ("interval months", 1) => return intervals::bind_interval(arguments.remove(0), Type::YearMonthInterval),
            ("interval seconds", 1) => return intervals::bind_interval(arguments.remove(0), Type::DayTimeInterval),
            ("+" | "-", 2) if intervals::has_temporal_operand(&arguments) => {
                let operands = [arguments.remove(0), arguments.remove(0)];
                return intervals::bind_temporal_sum(name, operands, &|name, operands| {
                    self.bind_call(name, operands, None)
                });
            }
            ("negative" | "positive" | "interval amount", 1) if let Some(ty) = interval_type => {
                let amount = intervals::bind_amount(arguments.remove(0), ty)?;
                return if name == "interval amount" {
                    Ok(amount)
                } else {
                    intervals::bind_interval(self.bind_call(name, vec![amount], None)?, ty)
                };
            }
            (_, 1) if let Some(divisors) = interval_type.and_then(|ty| intervals::find_field_divisors(name, ty)) => {
                return intervals::bind_interval_field(arguments.remove(0), divisors);
            }
            (_, 2) if let Some(comparison) = Comparison::from_name(name) => {
                bind_comparison(comparison, name, coerce_operands(arguments)?, lenient)?
            }
            (_, 2) if let Some(operator) = ArithmeticOperator::from_name(name) => {
                return bind_arithmetic(operator, name, arguments, result_type);
            }
            ("positive", 1) => return arguments.remove(0).into_number("+"),
            ("negative", 1) => {
                let number = arguments.remove(0).into_number("-")?;
                let kind = number.kind;
                let minus_one =
                    TypedExpr { expr: BoundExpr::Constant(Value::Int(-1)), kind: TypeKind::Known(Type::TinyInt) };
                // The type of a product of decimals may have a smaller scale.
                if let TypeKind::Known(ty @ Type::Decimal(_)) = kind {
                    let operands = Box::new([minus_one.expr, number.expr]);
                    return TypedExpr::new(BoundExpr::Arithmetic(ArithmeticOperator::Multiply, operands, ty), ty);
                }
                return bind_arithmetic(ArithmeticOperator::Multiply, "-", vec![minus_one, number], result_type);
            }
            _ => return Function::from_name(name)?.bind(name, arguments),
        };
        TypedExpr::new(condition, Type::Boolean)
    }
}

fn into_pair(mut nodes: Vec<BoundExpr>) -> [BoundExpr; 2] {
    [nodes.remove(0), nodes.remove(0)]
}

fn bind_comparison(comparison: Comparison, name: &str, operands: Vec<TypedExpr>, lenient: bool) -> Result<BoundExpr> {
    if comparison != Comparison::NULL_SAFE && !lenient && operands.iter().any(|operand| operand.kind == TypeKind::Null)
    {
        let replacement = if name == "=" { "IS NULL" } else { "IS NOT NULL" };
        return Err(usage!("\"{name} NULL\" is never true; write {replacement}"));
    }
    if !comparison.is_equality()
        && operands.iter().any(|operand| operand.kind.known_type().is_some_and(Type::is_nested))
    {
        return Err(usage!("arrays, maps and structs support only equality comparisons, not {name}"));
    }
    let orders_untyped_operands =
        !comparison.is_equality() && operands.iter().all(|operand| operand.kind == TypeKind::Untyped);
    let is_date_constant = |operand: &TypedExpr| match operand.as_constant() {
        Some(Value::Text(text)) => text.get(..10).is_some_and(|prefix| parse_date(prefix, false).is_some()),
        _ => false,
    };
    let orders_by_date_constant = !comparison.is_equality() && !lenient && operands.iter().any(is_date_constant);
    let operands = operands
        .into_iter()
        .map(|operand| {
            if orders_by_date_constant && operand.kind == TypeKind::Untyped {
                reject_non_iso_dates(operand)
            } else {
                operand
            }
        })
        .collect();
    Ok(match into_pair(coerce_for_comparison(operands)?) {
        [BoundExpr::Column(a, _), BoundExpr::Column(b, _)] if orders_untyped_operands => {
            BoundExpr::CompareUntyped(comparison, [a, b])
        }
        operands => BoundExpr::Compare(comparison, Box::new(operands)),
    })
}

/// Wraps `column` in a check that rejects dates in non-ISO formats: as text, `14.02.2026` would sort before
/// `'2026-02-10'`.
fn reject_non_iso_dates(column: TypedExpr) -> TypedExpr {
    let is_non_iso_date = |text: &[u8]| {
        text.get(4) != Some(&b'-')
            && (is_ambiguous_date(text)
                || [Type::Date, Type::Timestamp].iter().any(|&ty| parse_alternate_format(ty, text).is_some()))
    };
    let kernel: super::call::Kernel = Box::new(move |call| {
        call.try_map(|text: &[u8]| match is_non_iso_date(text) {
            true => Err(usage!(
                "{} is a date, but would be compared as text; write DATE before the constant",
                quote_value(text)
            )),
            false => Ok(Some(text)),
        })
    });
    TypedExpr { expr: BoundExpr::Call(kernel, vec![column.expr]), kind: TypeKind::Known(Type::String) }
}

fn bind_in(arguments: Vec<TypedExpr>) -> Result<BoundExpr> {
    let mut nodes = coerce_for_comparison(arguments)?.into_iter();
    let subject = Box::new(nodes.next().expect("IN has a subject"));
    let (mut constants, mut other_items) = (Vec::new(), Vec::new());
    for node in nodes {
        match node {
            BoundExpr::Constant(value) if !value.is_null() => constants.push(value),
            node => other_items.push(node),
        }
    }
    Ok(BoundExpr::In { subject, constants: Box::new(ConstantSet::new(constants)), other_items })
}

fn bind_arithmetic(
    operator: ArithmeticOperator,
    name: &str,
    operands: Vec<TypedExpr>,
    result_type: Option<Type>,
) -> Result<TypedExpr> {
    if let Some(temporal_type) =
        operands.iter().filter_map(|operand| operand.kind.known_type()).find(|ty| ty.is_temporal())
    {
        return Err(usage!("{name} needs a number, not {}", temporal_type.format_with_article()));
    }
    // Hive converts a text operand to a double, so text counts as a double here.
    let has_double =
        operands.iter().any(|operand| operand.kind.is_text() || operand.kind == TypeKind::Known(Type::Double));
    let operands = operands.into_iter().map(|operand| operand.into_number(name)).collect::<Result<Vec<_>>>()?;
    let ty = match (operator, find_common_type(&operands)?) {
        _ if let Some(ty) = result_type => ty,
        (ArithmeticOperator::IntegerDivide, _) => Type::BigInt,
        (ArithmeticOperator::Divide, _) => Type::Double,
        (_, Some(ty)) if ty.is_floating_point() => {
            if has_double {
                Type::Double
            } else {
                Type::Float
            }
        }
        (_, Some(Type::Decimal(_))) => Type::UNBOUNDED_DECIMAL,
        _ => Type::BigInt,
    };
    match BoundExpr::Arithmetic(
        operator,
        Box::new(into_pair(operands.into_iter().map(|operand| operand.expr).collect())),
        ty,
    )
    .fold_constants()
    {
        // A folded constant takes the type of its value, so that `-5` is an int like `5`, not a bigint.
        BoundExpr::Constant(value) if result_type.is_none() && !value.is_null() => Ok(TypedExpr::constant(value)),
        node => Ok(TypedExpr { expr: node, kind: TypeKind::Known(ty) }),
    }
}
