//! Moves the calls of script functions out of expressions, into operators of their own.

use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use hpipe_execution::script::ScriptSpec;
use hpipe_expr::{Expr, ExprKind, SCRIPT_CALL};

use super::{ColumnRegistry, LogicalPlan, UnaryOperator, references_only};

fn has_script_call(expr: &Expr) -> bool {
    expr.walk().any(|subexpr| subexpr.call_name() == Some(SCRIPT_CALL))
}

fn create_boolean(value: bool) -> Expr {
    Expr::literal(Value::Boolean(value))
}

/// Returns the condition under which the call `name` evaluates the operand that follows `earlier_operands`, or `None`
/// if it always does.
fn build_operand_guard(name: &str, earlier_operands: &[Expr]) -> Result<Option<Expr>> {
    // Each copy of `rand` would draw its own numbers.
    let is_random = earlier_operands.iter().flat_map(Expr::walk).any(|subexpr| subexpr.call_name() == Some("rand"));
    if earlier_operands.is_empty() || is_random {
        return Ok(None);
    }
    let apply_to_each =
        |function| earlier_operands.iter().map(move |operand| Expr::call(function, vec![operand.clone()]));
    let mut own_condition = None;
    let exit_conditions: Vec<Expr> = match name {
        "if" | "case" => {
            let (branches, remainder) = earlier_operands.as_chunks::<2>();
            own_condition = remainder.first().cloned();
            branches.iter().map(|[condition, _]| condition.clone()).collect()
        }
        "or" => earlier_operands.to_vec(),
        "and" => apply_to_each("not").collect::<Result<_>>()?,
        "coalesce" | "nvl" => apply_to_each("isnotnull").collect::<Result<_>>()?,
        _ => return Ok(None),
    };
    let exits = exit_conditions.into_iter().flat_map(|condition| [condition, create_boolean(false)]);
    let last_branches = match own_condition {
        Some(condition) => vec![condition, create_boolean(true), create_boolean(false)],
        None => vec![create_boolean(true)],
    };
    Expr::call("case", exits.chain(last_branches).collect()).map(Some)
}

/// A call that has been moved to an operator. It runs only on the rows for which all of `guards` are true.
struct ExtractedCall {
    call: Expr,
    guards: Vec<Expr>,
    column: usize,
}

/// The first argument of each `SCRIPT_CALL` is an index into `scripts`.
pub struct ScriptCallExtractor<'a> {
    pub columns: &'a mut ColumnRegistry,
    pub scripts: &'a [ScriptSpec],
}

impl ScriptCallExtractor<'_> {
    /// Rewrites `plan`, and the `outputs` that are evaluated on its rows.
    pub fn extract_from_plan(&mut self, plan: &mut LogicalPlan, outputs: Vec<&mut Expr>) -> Result<()> {
        match plan {
            LogicalPlan::OneRow | LogicalPlan::Scan(_) => {}
            LogicalPlan::Union(_, branches) => {
                for (branch, exprs) in branches {
                    self.extract_from_plan(branch, exprs.iter_mut().collect())?;
                }
            }
            LogicalPlan::Join(_, sides, conditions) => {
                for side in sides.iter_mut() {
                    self.extract_from_plan(side, Vec::new())?;
                    self.extract_from_exprs(side, conditions.iter_mut().collect())?;
                }
                if conditions.iter().any(has_script_call) {
                    return Err(usage!(
                        "in ON, the arguments of a script function must come from one side of the join"
                    ));
                }
            }
            LogicalPlan::Unary(input, operator) => {
                self.extract_from_plan(input, Vec::new())?;
                // The script does not receive the rows that another condition rejects.
                if let UnaryOperator::Filter(conditions) = operator
                    && conditions.iter().any(has_script_call)
                {
                    let other_conditions = conditions.extract_if(.., |condition| !has_script_call(condition)).collect();
                    **input = input.take().then(UnaryOperator::Filter(other_conditions));
                }
                self.extract_from_exprs(input, operator.list_expressions_mut())?;
            }
        }
        self.extract_from_exprs(plan, outputs)
    }

    /// Replaces the calls in `exprs` whose arguments `input` has, and adds an operator to `input` for each distinct one.
    fn extract_from_exprs(&mut self, input: &mut LogicalPlan, exprs: Vec<&mut Expr>) -> Result<()> {
        let mut extracted_calls = Vec::new();
        for expr in exprs.into_iter().filter(|expr| has_script_call(expr)) {
            *expr = self.extract_from_expr(input, expr, &[], &mut extracted_calls)?;
        }
        Ok(())
    }

    /// `guards` are the conditions under which `expr` is evaluated, from the outermost to the innermost.
    fn extract_from_expr(
        &mut self,
        input: &mut LogicalPlan,
        expr: &Expr,
        guards: &[Expr],
        extracted_calls: &mut Vec<ExtractedCall>,
    ) -> Result<Expr> {
        let name = expr.call_name().unwrap_or_default();
        let mut operands = Vec::new();
        let expr = expr.map_children(|operand| {
            let mut operand = operand.clone();
            if has_script_call(&operand) {
                let guards = Vec::from_iter(guards.iter().cloned().chain(build_operand_guard(name, &operands)?));
                operand = self.extract_from_expr(input, &operand, &guards, extracted_calls)?;
            }
            operands.push(operand.clone());
            Ok(operand)
        })?;
        let input_columns = input.output_columns();
        if name != SCRIPT_CALL || !references_only(&expr, &input_columns) {
            return Ok(expr);
        }
        // In a join's condition, a guard may depend on the other side.
        let is_available = |guard: &&Expr| references_only(guard, &input_columns) && !has_script_call(guard);
        let guards = Vec::from_iter(guards.iter().take_while(is_available).cloned());
        let covers_call = |other: &&ExtractedCall| other.call == expr && guards.starts_with(&other.guards);
        if let Some(other) = extracted_calls.iter().find(covers_call) {
            return Ok(Expr::column_index(other.column));
        }
        let ExprKind::Literal(Value::Int(script_index)) = expr.children[0].kind else {
            unreachable!("the index is a literal")
        };
        let apply_guards = |value: &Expr| {
            guards.iter().try_rfold(value.clone(), |value, guard| Expr::call("case", vec![guard.clone(), value]))
        };
        let arguments =
            expr.children[1..].iter().chain([&create_boolean(true)]).map(apply_guards).collect::<Result<_>>()?;
        let column = self.columns.add(Column::named("result", Some(Type::String)))?;
        let script = Box::new(self.scripts[script_index as usize].clone());
        *input = input.take().then(UnaryOperator::ScriptCall { column, arguments, script });
        extracted_calls.push(ExtractedCall { call: expr, guards, column });
        Ok(Expr::column_index(column))
    }
}
