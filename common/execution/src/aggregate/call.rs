//! One call of an aggregate function, in a group or over a window.

use std::rc::Rc;

use hpipe_core::error::{Result, quote_value};
use hpipe_core::value::{Type, Value, Vector, VectorData};
use hpipe_core::{failure, usage};
use hpipe_expr::{
    Binder, BoundExpr, Chunk, EvalResult, Expr, ExprKind, Parameter, ParseMode, TypeKind, TypedExpr, coerce_arguments,
};

use super::accumulator::{Accumulator, Signature};
use super::functions::{AggregateFunction, find_aggregate};

pub struct Aggregate {
    pub function: &'static AggregateFunction,
    /// The arguments that are evaluated for each row. For `count(*)`, a single non-NULL constant.
    pub arguments: Vec<BoundExpr>,
    pub is_distinct: bool,
    pub signature: Signature,
}

impl Aggregate {
    /// Binds `call`, whose function name must satisfy `is_aggregate`.
    pub fn bind(call: &Expr, source_text: &str, binder: &mut Binder) -> Result<Self> {
        let call_name = call.call_name().unwrap_or_default();
        let function = find_aggregate(call_name).expect("the caller has checked is_aggregate");
        let name = call_name.trim_end_matches(" distinct");
        let properties = function.properties;

        let is_count_star = call_name == "count"
            && call.children.iter().all(|argument| argument.kind == ExprKind::Star)
            && call.children.len() <= 1;
        let bound_arguments = match &call.children[..] {
            _ if is_count_star => vec![binder.bind(&Expr::literal(Value::Boolean(true)))?],
            [Expr { kind: ExprKind::Literal(Value::Int(number)), result_type: None, .. }]
                if (call_name, *number) != ("count", 1) =>
            {
                return Err(usage!(
                    "the argument {number} is a numeric literal; column {number} is c{number}, and count(*) counts rows"
                ));
            }
            children => children.iter().map(|argument| binder.bind(argument)).collect::<Result<_>>()?,
        };
        if let ("min" | "max", [argument]) = (name, &bound_arguments[..])
            && matches!(argument.kind.ty(), Type::Array(_) | Type::Struct(_) | Type::Union(_))
        {
            let arguments = vec![call.children[0].clone(), Expr::call("sort_key", call.children.clone())?];
            return Self::bind(&Expr::call(&format!("{name}_by"), arguments)?, source_text, binder);
        }
        let mut arguments = coerce_arguments(name, function.parameters, bound_arguments)?;
        let is_distinct = name != call_name && !properties.ignores_duplicates;
        if is_distinct {
            arguments = arguments.into_iter().map(TypedExpr::normalize_nested).collect::<Result<_>>()?;
        }
        let constant_arguments = arguments.split_off(properties.row_argument_count.min(arguments.len()));
        let constants = constant_arguments
            .iter()
            .map(TypedExpr::as_constant)
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| usage!("the arguments of {name} after the first must be constants"))?;
        match properties.compared_argument.map(|index| &mut arguments[index]) {
            Some(TypedExpr { expr: BoundExpr::Column(_, parse_mode), kind: TypeKind::Untyped }) => {
                *parse_mode = ParseMode::Inferred
            }
            Some(TypedExpr { kind: TypeKind::Known(ty), .. }) => ty.validate_orderable()?,
            Some(compared) if compared.kind == TypeKind::Untyped => {
                let text = std::mem::replace(&mut compared.expr, BoundExpr::Constant(Value::Null));
                compared.expr = hpipe_expr::bind_inferred_type(text);
            }
            _ => {}
        }

        if is_distinct && arguments.len() > 1 && name != "count" {
            return Err(usage!("{name} takes one argument with DISTINCT; only count takes several"));
        }
        let input_type = arguments[0].kind.ty();
        let is_typed = arguments[0].kind.known_type().is_some();
        let constant_argument = constants.first().map_or(Value::Null, |&constant| constant.clone());
        let mut signature = Signature {
            name: name.into(),
            input_type,
            result_type: call.result_type,
            is_typed,
            constant_argument,
            wraps_on_overflow: call.result_type.is_some() && binder.projection.format.lenient,
            source_text: source_text.into(),
        };
        signature.result_type = call.result_type.or((function.infer_type)(&signature)?);
        let arguments = arguments.into_iter().map(|argument| argument.expr).collect();
        Ok(Self { function, arguments, is_distinct, signature })
    }

    pub fn create_accumulator(&self) -> Box<dyn Accumulator> {
        (self.function.create_accumulator)(self.signature.clone())
    }

    pub fn evaluate_arguments<'a>(&self, chunk: &Chunk<'a, '_>) -> EvalResult<Vec<Rc<Vector<'a>>>> {
        let arguments =
            self.arguments.iter().map(|argument| argument.evaluate(chunk)).collect::<EvalResult<Vec<_>>>()?;
        if let (Parameter::Number, Type::Decimal(_), VectorData::Any(_) | VectorData::Double(_)) =
            (self.function.parameters[0], self.signature.input_type, &arguments[0].data)
            && let Some(row_index) =
                (0..chunk.len()).find(|&row_index| matches!(arguments[0].get(row_index), Value::Double(_)))
        {
            let source_text = &self.signature.source_text;
            let text = quote_value(&arguments[0].get(row_index).into_text().unwrap_or_default());
            let error =
                failure!("{source_text}: {text} is not a decimal of at most 38 digits; declare the column as double");
            return Err(chunk.row_error(row_index, error));
        }
        Ok(arguments)
    }
}
