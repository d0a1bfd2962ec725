//! The functions that a script defines: macros, script functions, and names for Java classes.

use std::collections::HashMap;
use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::row::{Column, NameIndex};
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_expr::{Expr, ExprKind, Function};

const MAX_MACRO_DEPTH: usize = 100;
const HIVE_FUNCTION_PACKAGE: &str = "org.apache.hadoop.hive.ql.udf.";

pub enum UserFunction {
    Macro {
        parameters: Vec<Column>,
        body: Expr,
        /// The length of the longest chain of macro calls that starts here.
        depth: usize,
    },
    /// `index` is that of the command in `UserFunctions::script_commands`.
    Script { index: usize, return_type: Type },
    /// Another name for the built-in scalar function with this name.
    Alias(String),
    /// A Java class, which cannot be called.
    Java(String),
}

#[derive(Default)]
pub struct UserFunctions {
    /// Holds each function under its name. A function that a macro calls is also held under a name that no script can
    /// write, because the macro keeps the definition that it was created with, as in Hive.
    definitions: HashMap<String, Rc<UserFunction>>,
    bound_call_count: usize,
    pub script_commands: Vec<String>,
}

impl UserFunctions {
    pub fn get(&self, name: &str) -> Option<&UserFunction> {
        self.find_definition(name).map(Rc::as_ref)
    }

    /// A name with a database that has no definition of its own refers to the function with the unqualified name.
    fn find_definition(&self, name: &str) -> Option<&Rc<UserFunction>> {
        self.definitions.get(name).or_else(|| self.definitions.get(strip_database(name)))
    }

    pub fn create_macro(&mut self, name: String, parameters: Vec<Column>, body: &Expr) -> Result<()> {
        let name_index = NameIndex::new(parameters.iter().map(|parameter| parameter.name.as_deref()));
        let mut parameter_names = parameters.iter().filter_map(|parameter| parameter.name.as_deref());
        if let Some(name) = parameter_names.find(|name| name_index.get_indices(name).len() > 1) {
            return Err(usage!("two parameters are called {name}"));
        }
        let mut depth = 1;
        let body = self.bind_calls(body, &mut depth)?;
        if depth > MAX_MACRO_DEPTH {
            return Err(usage!("macros are nested more than {MAX_MACRO_DEPTH} deep"));
        }
        self.definitions.insert(name, Rc::new(UserFunction::Macro { parameters, body, depth }));
        Ok(())
    }

    /// Makes the calls in `expr` independent of later definitions, and raises `depth` above that of each called macro.
    fn bind_calls(&mut self, expr: &Expr, depth: &mut usize) -> Result<Expr> {
        let mut bound = expr.map_children(|child| self.bind_calls(child, depth))?;
        // An offset would refer to the statement that defines the macro, and not to the one that calls it.
        bound.offset = None;
        let ExprKind::Call(name) = &mut bound.kind else { return Ok(bound) };
        let function = match self.find_definition(name) {
            Some(function) => function.clone(),
            None => {
                hpipe_execution::functions::validate_scalar_calls(&Expr::call(name, Vec::new())?)?;
                Rc::new(UserFunction::Alias(name.clone()))
            }
        };
        if let UserFunction::Macro { depth: inner_depth, .. } = *function {
            *depth = (*depth).max(inner_depth + 1);
        }
        self.bound_call_count += 1;
        *name = format!("{name} #{}", self.bound_call_count);
        self.definitions.insert(name.clone(), function);
        Ok(bound)
    }

    pub fn create_script_function(&mut self, name: String, return_type: Type, command: String) {
        let index = hpipe_expr::find_or_insert(&mut self.script_commands, command);
        self.definitions.insert(name, Rc::new(UserFunction::Script { index, return_type }));
    }

    /// `CREATE FUNCTION name AS 'class'`. A macro or script function with that name stays, as the stub for the class.
    pub fn create_java_function(&mut self, name: String, class: String) {
        if !matches!(self.get(&name), Some(UserFunction::Macro { .. } | UserFunction::Script { .. })) {
            let function = Rc::new(find_built_in(&class).map_or(UserFunction::Java(class), UserFunction::Alias));
            self.definitions.insert(strip_database(&name).into(), function.clone());
            self.definitions.insert(name, function);
        }
    }

    /// `DROP MACRO` removes only a macro, and `DROP FUNCTION` anything else. Returns whether `name` was defined.
    pub fn remove(&mut self, name: &str, is_macro: bool) -> bool {
        let Some(function) = self.get(name) else { return false };
        if is_macro == matches!(function, UserFunction::Macro { .. }) {
            self.definitions.remove(name);
            self.definitions.remove(strip_database(name));
        }
        true
    }
}

pub fn strip_database(name: &str) -> &str {
    name.split_once('.').map_or(name, |(_, name)| name)
}

/// Returns the scalar function that one of Hive's own classes, such as `GenericUDFDateAdd`, implements.
fn find_built_in(class: &str) -> Option<String> {
    let simple_name = class.strip_prefix(HIVE_FUNCTION_PACKAGE)?.trim_prefix("generic.Generic").strip_prefix("UDF")?;
    let simple_name = if simple_name == "Json" { "GetJsonObject" } else { simple_name };
    let is_match =
        |name: &&str| name.replace('_', "").eq_ignore_ascii_case(simple_name) && Function::from_name(name).is_ok();
    hpipe_execution::functions::list_function_names().into_iter().find(is_match).map(String::from)
}
