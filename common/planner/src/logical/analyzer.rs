//! Makes Hive's typing explicit in an expression: it inserts casts, sets result types, and selects Hive's variant of a
//! function. The binder and the operators then need only one set of rules.

use hpipe_core::error::Result;
use hpipe_core::row::{Column, Format, Projection, Schema};
use hpipe_core::value::{Type, Value};
use hpipe_execution::aggregate::{find_aggregate, is_aggregate};
use hpipe_execution::functions::validate_scalar_calls;
use hpipe_execution::window::infer_window_type;
use hpipe_expr::{
    ArithmeticOperator, Binder, BoundExpr, Comparison, Expr, ExprKind, Function, Generator, HIVE_VARIANT_SUFFIX,
    Parameter, REJECT_EXPONENT_CALL, TypeKind, TypedExpr, get_parameter,
};

use super::hive_types::{find_comparison_casts, infer_aggregate_type, infer_arithmetic_type, is_converted_to_double};

/// Returns `expr`, which is evaluated over `columns`, with explicit typing. Also returns the type of its result, unless
/// it calls an aggregate or a table-generating function.
pub fn apply_hive_typing(expr: &Expr, columns: Vec<Column>, lenient: bool) -> Result<(Expr, Option<TypeKind>)> {
    let mut projection = Projection::new(&Format { schema: Schema::exact(columns), lenient, ..Format::default() });
    let mut analyzer = Analyzer { binder: Binder::new(&mut projection) };
    match expr.call_name() {
        Some(name) if is_aggregate(name) => Ok((analyzer.analyze_aggregate(expr)?, None)),
        Some(name) if Generator::is_generator_name(name) => Ok((analyzer.analyze_generator(name, expr)?, None)),
        _ => analyzer.analyze_scalar(expr).map(|Operand { expr, bound }| (expr, Some(bound.kind))),
    }
}

struct Analyzer<'a> {
    binder: Binder<'a>,
}

/// An expression with explicit typing, and its bound form, which has its type and any constant value.
struct Operand {
    expr: Expr,
    bound: TypedExpr,
}

fn rename_to_hive_variant(call: &mut Expr) {
    if let ExprKind::Call(name) = &mut call.kind {
        name.push_str(HIVE_VARIANT_SUFFIX);
    }
}

/// Whether these are the arguments of an IN over text whose list mixes text with other types.
fn is_mixed_type_list(arguments: &[Operand]) -> bool {
    let has_item = |predicate: fn(TypeKind) -> bool| arguments[1..].iter().any(|item| predicate(item.bound.kind));
    arguments[0].bound.kind.is_text()
        && has_item(TypeKind::is_text)
        && has_item(|kind| kind != TypeKind::Null && !kind.is_text())
}

impl Analyzer<'_> {
    /// Like `analyze`, but first rejects the calls that are neither scalar nor in a window.
    fn analyze_scalar(&mut self, expr: &Expr) -> Result<Operand> {
        let is_window = |subexpr: &Expr| matches!(subexpr.kind, ExprKind::Window(_));
        if expr.walk().any(is_window) {
            let replace_window = &mut |subexpr: &Expr| Ok(is_window(subexpr).then(|| Expr::literal(Value::Null)));
            validate_scalar_calls(&expr.rewrite(replace_window)?)?;
        } else {
            validate_scalar_calls(expr)?;
        }
        self.analyze(expr)
    }

    fn analyze(&mut self, expr: &Expr) -> Result<Operand> {
        if let ExprKind::Window(_) = expr.kind {
            return self.analyze_window(expr);
        }
        if self.binder.resolve_column(expr).map_err(|error| error.with_statement_offset(expr.offset))?.is_some() {
            return Ok(Operand { expr: expr.clone(), bound: self.binder.bind(expr)? });
        }
        let mut arguments = Vec::new();
        for child in &expr.children {
            arguments.push(self.analyze(child)?);
        }
        self.analyze_operation(expr, arguments)
    }

    /// Not inlined, so that the recursion of `analyze` has small stack frames.
    #[inline(never)]
    fn analyze_operation(&mut self, expr: &Expr, mut arguments: Vec<Operand>) -> Result<Operand> {
        match &expr.kind {
            ExprKind::Literal(Value::Decimal(number)) => {
                // Hive drops a literal's trailing zeros, so `20.00` has the scale 0.
                let number = number.strip_trailing_zeros();
                let mut literal = expr.clone();
                literal.kind = ExprKind::Literal(Value::Decimal(number));
                literal.result_type = Some(Type::Decimal(Some((number.precision(), number.scale()))));
                self.bind_operation(literal, Vec::new())
            }
            &ExprKind::Cast(ty) if ty.is_int() && arguments[0].bound.kind.is_text() => {
                let text = self.reject_exponent(arguments.remove(0), ty)?;
                self.bind_operation(expr.clone_node(), vec![text])
            }
            // Hive 4 compares the text with each item in that item's type.
            ExprKind::Call(name) if name == "in" && is_mixed_type_list(&arguments) => {
                let mut comparisons = Vec::new();
                for (item, operand) in expr.children.iter().zip(&arguments).skip(1) {
                    comparisons.push(match operand.bound.kind {
                        TypeKind::Null => item.clone(),
                        _ => Expr::call("=", vec![expr.children[0].clone(), item.clone()])?,
                    });
                }
                self.analyze(&Expr::call("or", comparisons)?)
            }
            ExprKind::Call(name) => self.analyze_call(name, expr.clone_node(), arguments),
            _ => self.bind_operation(expr.clone_node(), arguments),
        }
    }

    fn analyze_call(&mut self, name: &str, mut call: Expr, mut arguments: Vec<Operand>) -> Result<Operand> {
        let has_type = |predicate: fn(Type) -> bool| {
            arguments.iter().any(|argument| argument.bound.kind.known_type().is_some_and(predicate))
        };
        match (name, arguments.len()) {
            _ if has_type(Type::is_interval) => {}
            (_, 2..) if name == "in" || Comparison::from_name(name).is_some() => {
                let operands = Vec::from_iter(arguments.iter().map(|argument| &argument.bound));
                let casts = find_comparison_casts(&operands, self.binder.projection.format.lenient);
                arguments = self.cast_arguments(arguments, |index, _| casts[index])?;
            }
            (_, 2) if let Some(operator) = ArithmeticOperator::from_name(name) => {
                if !has_type(Type::is_temporal) {
                    arguments = self.convert_numbers(arguments, &[Parameter::Number; 2])?;
                    call.result_type = infer_arithmetic_type(operator, [&arguments[0].bound, &arguments[1].bound]);
                }
            }
            ("positive" | "negative", 1) => {
                arguments = self.convert_numbers(arguments, &[Parameter::Number])?;
                call.result_type = arguments[0].bound.kind.known_type().filter(|ty| ty.is_int());
            }
            _ if let Ok(function) = Function::from_name(name) => {
                arguments = self.convert_numbers(arguments, function.parameters)?;
            }
            _ => {}
        }

        if matches!(name, "get_json_object" | "rlike" | "regexp") {
            rename_to_hive_variant(&mut call);
        }
        let result = self.bind_operation(call, arguments)?;
        if self.binder.extracts_untyped_text(&result.expr) { self.cast(result, Type::String) } else { Ok(result) }
    }

    fn analyze_aggregate(&mut self, call: &Expr) -> Result<Expr> {
        let name = call.call_name().unwrap_or_default();
        let function = find_aggregate(name).expect("the caller has checked is_aggregate");
        if call.children.iter().any(|argument| argument.kind == ExprKind::Star) {
            return Ok(call.clone());
        }
        let arguments = call.children.iter().map(|argument| self.analyze_scalar(argument)).collect::<Result<_>>()?;
        let mut arguments = self.convert_numbers(arguments, function.parameters)?;
        let mut call = call.clone_node();
        if let [Operand { expr, bound }] = &mut arguments[..] {
            let primary_name = function.description.names().next().unwrap_or_default();
            call.result_type = infer_aggregate_type(primary_name, bound.kind.ty());
            // The binder rejects an integer literal with no type, which a tool's user may mean as a column number.
            if let ExprKind::Literal(Value::Int(_)) = expr.kind {
                expr.result_type = bound.kind.known_type();
            }
        }
        call.with_children(arguments.into_iter().map(|argument| argument.expr).collect())
    }

    fn analyze_generator(&mut self, name: &str, call: &Expr) -> Result<Expr> {
        let mut call = call.map_children(|argument| Ok(self.analyze_scalar(argument)?.expr))?;
        if name.starts_with("json_tuple") {
            rename_to_hive_variant(&mut call);
        }
        Ok(call)
    }

    fn analyze_window(&mut self, window: &Expr) -> Result<Operand> {
        let call = &window.children[0];
        let name = call.call_name().unwrap_or_default();
        let mut call = match name {
            _ if is_aggregate(name) => self.analyze_aggregate(call)?,
            // Hive accepts and ignores arguments to the ranking functions.
            "row_number" | "rank" | "dense_rank" | "percent_rank" | "cume_dist" => call.clone_node(),
            _ => call.map_children(|argument| Ok(self.analyze_scalar(argument)?.expr))?,
        };
        if matches!(name, "row_number" | "rank" | "dense_rank" | "ntile") {
            call.result_type = Some(Type::Int);
        }
        let ty = self.infer_window_call_type(&call)?;
        let mut children = vec![call];
        for key in &window.children[1..] {
            children.push(self.analyze_scalar(key)?.expr);
        }
        // The row ordinal stands for a value that is not constant.
        let bound = TypedExpr { expr: BoundExpr::RowOrdinal, kind: ty.map_or(TypeKind::Untyped, TypeKind::Known) };
        Ok(Operand { expr: window.clone_node().with_children(children)?, bound })
    }

    /// An argument that has a window function is replaced by a column of its type, as it is when the window runs.
    fn infer_window_call_type(&mut self, call: &Expr) -> Result<Option<Type>> {
        let mut format = Format::clone(&self.binder.projection.format);
        let call = call.map_children(|argument| {
            if !argument.walk().any(|subexpr| matches!(subexpr.kind, ExprKind::Window(_))) {
                return Ok(argument.clone());
            }
            format
                .schema
                .columns
                .push(Column { ty: self.analyze(argument)?.bound.kind.known_type(), ..Column::default() });
            Ok(Expr::column_index(format.schema.columns.len() - 1))
        })?;
        infer_window_type(&call, &mut Binder::new(&mut Projection::new(&format)))
    }

    /// Hive does not parse a number with an exponent in a cast of `text` to the integer type `ty`.
    fn reject_exponent(&mut self, text: Operand, ty: Type) -> Result<Operand> {
        if matches!(text.bound.as_constant(), Some(Value::Text(digits)) if !digits.to_ascii_lowercase().contains(&b'e'))
        {
            return Ok(text);
        }
        let type_name = Expr::literal(Value::Text(ty.format_with_article().into_bytes().into()));
        let arguments = vec![text, self.bind_operation(type_name, Vec::new())?];
        self.bind_operation(Expr::call(REJECT_EXPONENT_CALL, Vec::new())?, arguments)
    }

    /// Casts the text and timestamps among `arguments` to double, where `parameters` take any number.
    fn convert_numbers(&mut self, arguments: Vec<Operand>, parameters: &[Parameter]) -> Result<Vec<Operand>> {
        self.cast_arguments(arguments, |index, kind| {
            let takes_number = get_parameter(parameters, index) == Some(Parameter::Number);
            (takes_number && is_converted_to_double(kind)).then_some(Type::Double)
        })
    }

    fn cast_arguments(
        &mut self,
        arguments: Vec<Operand>,
        find_cast: impl Fn(usize, TypeKind) -> Option<Type>,
    ) -> Result<Vec<Operand>> {
        let cast_argument = |(index, argument): (usize, Operand)| match find_cast(index, argument.bound.kind) {
            Some(ty) => self.cast(argument, ty),
            None => Ok(argument),
        };
        arguments.into_iter().enumerate().map(cast_argument).collect()
    }

    fn cast(&mut self, operand: Operand, ty: Type) -> Result<Operand> {
        self.bind_operation(Expr::leaf(ExprKind::Cast(ty)), vec![operand])
    }

    /// Gives the childless `node` the `arguments`, and binds it with no further conversion.
    fn bind_operation(&mut self, node: Expr, arguments: Vec<Operand>) -> Result<Operand> {
        let (children, bound_children) = arguments.into_iter().map(|Operand { expr, bound }| (expr, bound)).unzip();
        let expr = node.with_children(children)?;
        Ok(Operand { bound: self.binder.bind_operation(&expr, bound_children)?, expr })
    }
}
