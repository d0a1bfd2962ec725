//! Resolves the calls of macros and of the other functions that a script defines.

use hpipe_core::error::{Result, pluralize};
use hpipe_core::row::{Column, Dialect, Schema};
use hpipe_core::usage;
use hpipe_core::value::nested::Separators;
use hpipe_core::value::{Type, Value};
use hpipe_execution::script::{DeclaredSchema, ScriptSpec};
use hpipe_expr::{Expr, SCRIPT_CALL};
use hpipe_planner::logical::ScriptCallExtractor;

use super::grouping::to_int_literal;
use super::scope::Scope;
use super::select::{decode_script_field, quote_command};
use super::{Relation, Resolver};
use crate::user_functions::{UserFunction, strip_database};

impl Resolver<'_> {
    fn build_script_call(&self, script_index: usize, return_type: Type, arguments: &[Expr]) -> Result<Expr> {
        let mut operands = vec![to_int_literal(script_index)];
        for argument in arguments {
            operands.push(self.encode_script_argument(argument)?);
        }
        // A script without arguments receives empty lines.
        if arguments.is_empty() {
            operands.push(Expr::literal(Value::Text(Vec::new().into())));
        }
        let line = Expr::call(SCRIPT_CALL, operands)?;
        if return_type.is_nested() || return_type == Type::Binary {
            return decode_script_field(line, return_type, &Separators::default(), &Dialect::default());
        }
        line.cast(return_type)
    }

    pub(super) fn extract_script_calls(&mut self, relation: &mut Relation) -> Result<()> {
        let build_spec = |command: &String| ScriptSpec {
            command: quote_command(command),
            declared_schema: Some(DeclaredSchema::Columns(Schema::exact(vec![Column::named(
                "result",
                Some(Type::String),
            )]))),
            dialects: Some(Default::default()),
            ..ScriptSpec::default()
        };
        let scripts = Vec::from_iter(self.functions.script_commands.iter().map(build_spec));
        if scripts.is_empty() {
            return Ok(());
        }
        let outputs = relation.outputs.iter_mut().map(|(_, expr)| expr).collect();
        ScriptCallExtractor { columns: &mut self.columns, scripts: &scripts }
            .extract_from_plan(&mut relation.node, outputs)
    }

    /// `arguments` are already resolved.
    pub(super) fn resolve_user_call(&self, name: &str, function: &UserFunction, arguments: Vec<Expr>) -> Result<Expr> {
        let name = name.split(" #").next().unwrap_or(name);
        let (parameters, body) = match function {
            UserFunction::Macro { parameters, body, .. } => (parameters, body),
            &UserFunction::Script { index, return_type } => {
                return self.build_script_call(index, return_type, &arguments);
            }
            UserFunction::Alias(built_in) => return self.build_call(built_in, arguments),
            UserFunction::Java(class) => {
                return Err(usage!("{name} is the Java class {class}, which hql cannot run").hint(format_args!(
                    "define a stub first, as in hql -i FILE with CREATE TEMPORARY MACRO {}(x STRING) upper(x)",
                    strip_database(name)
                )));
            }
        };
        if arguments.len() != parameters.len() {
            return Err(usage!("{name} takes {}, not {}", pluralize(parameters.len(), "argument"), arguments.len()));
        }
        let mut values = Vec::new();
        for (parameter, argument) in parameters.iter().zip(arguments) {
            let parameter_name = parameter.name.clone().unwrap_or_default();
            // The argument is copied to each use, and each copy of `rand` would draw its own numbers.
            if argument.walk().any(|subexpr| subexpr.call_name() == Some("rand"))
                && body.column_names().filter(|used| used.eq_ignore_ascii_case(&parameter_name)).count() > 1
            {
                return Err(usage!("{name} uses {parameter_name} more than once, so compute its rand() in a subquery"));
            }
            values.push((parameter_name, self.columns.convert_for_storage(argument, parameter.ty)?));
        }
        self.resolve_expr_with_aliases(body, &Scope::default(), &values)
    }
}
