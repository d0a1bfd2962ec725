//! Function definitions: names, help, parameters and implementation.

use std::rc::Rc;

use hpipe_core::error::{Result, pluralize};
use hpipe_core::usage;
use hpipe_core::value::{Type, Vector};

use crate::call::Call;
use crate::chunk::EvalResult;
use crate::eval::BoundExpr;
use crate::typing::{TypeKind, TypedExpr};

/// The entry of a scalar, aggregate, window or table-generating function in `--functions` and the docs.
#[derive(Clone, Copy)]
pub struct Description {
    /// The name and its aliases, separated by spaces.
    names: &'static str,
    pub help: &'static str,
    /// An example call and its expected result, which a test verifies.
    pub example: (&'static str, &'static str),
}

impl Description {
    pub const fn new(names: &'static str, help: &'static str, example: (&'static str, &'static str)) -> Self {
        Self { names, help, example }
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split(' ')
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.names().any(|alias| alias == name)
    }
}

pub struct Function {
    pub description: Description,
    pub parameters: &'static [Parameter],
    implementation: Implementation,
}

/// The type to which the binder coerces an argument, or a marker in a parameter list.
#[derive(Clone, Copy, PartialEq)]
pub enum Parameter {
    Text,
    Integer,
    /// Any numeric type. The argument retains its type.
    Number,
    Double,
    Condition,
    Date,
    Time,
    Array,
    Map,
    Any,
    /// Marker: the following parameters are optional.
    Optional,
    /// Marker: the preceding parameter may repeat any number of times.
    Variadic,
}

pub(super) type KernelFn = for<'a> fn(&Call<'a, '_>) -> EvalResult<Vector<'a>>;

enum Implementation {
    /// The return type and the kernel that computes the result.
    Kernel(Type, KernelFn),
    /// A function that binds the call from its coerced arguments.
    Custom(fn(Vec<TypedExpr>) -> Result<TypedExpr>),
}

/// Defines a function with the fixed return type `ty`.
pub(super) const fn define_simple(
    names: &'static str,
    help: &'static str,
    example: (&'static str, &'static str),
    parameters: &'static [Parameter],
    ty: Type,
    kernel: KernelFn,
) -> Function {
    Function {
        description: Description::new(names, help, example),
        parameters,
        implementation: Implementation::Kernel(ty, kernel),
    }
}

/// Defines a function whose return type depends on its arguments, or that precompiles a constant argument.
pub(super) const fn define_custom(
    names: &'static str,
    help: &'static str,
    example: (&'static str, &'static str),
    parameters: &'static [Parameter],
    bind: fn(Vec<TypedExpr>) -> Result<TypedExpr>,
) -> Function {
    Function {
        description: Description::new(names, help, example),
        parameters,
        implementation: Implementation::Custom(bind),
    }
}

pub(crate) fn bind_kernel(
    arguments: Vec<TypedExpr>,
    ty: Type,
    kernel: impl for<'a> Fn(&Call<'a, '_>) -> EvalResult<Vector<'a>> + Send + Sync + 'static,
) -> Result<TypedExpr> {
    TypedExpr::new(BoundExpr::Call(Box::new(kernel), arguments.into_iter().map(|argument| argument.expr).collect()), ty)
}

/// Like `bind_kernel`. `kernel` also receives the arguments, with each one of a nested type as a `NestedVector`.
pub(crate) fn bind_nested_kernel(
    arguments: Vec<TypedExpr>,
    ty: Type,
    kernel: impl for<'a> Fn(&Call<'a, '_>, &[Rc<Vector<'a>>]) -> EvalResult<Vector<'a>> + Send + Sync + 'static,
) -> Result<TypedExpr> {
    let types = Vec::from_iter(arguments.iter().map(|argument| argument.kind.ty()));
    bind_kernel(arguments.into_iter().map(TypedExpr::with_parsed_items).collect(), ty, move |call| {
        kernel(call, &call.read_arguments(&types)?)
    })
}

impl Function {
    pub(crate) fn bind(&self, name: &str, arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
        let name = name.trim_suffix(super::HIVE_VARIANT_SUFFIX);
        let arguments = coerce_arguments(name, self.parameters, arguments)?;
        match self.implementation {
            Implementation::Kernel(ty, kernel) => bind_kernel(arguments, ty, kernel),
            Implementation::Custom(bind) => bind(arguments).map_err(|error| error.context(name)),
        }
    }
}

impl Parameter {
    fn is_marker(self) -> bool {
        matches!(self, Self::Optional | Self::Variadic)
    }
}

/// Returns the one of `parameters` that takes the argument at `index`, or `None` if there are too few.
pub fn get_parameter(parameters: &[Parameter], index: usize) -> Option<Parameter> {
    let typed_parameters = || parameters.iter().copied().filter(|parameter| !parameter.is_marker());
    let is_variadic = parameters.last() == Some(&Parameter::Variadic);
    typed_parameters().nth(index).or_else(|| typed_parameters().next_back().filter(|_| is_variadic))
}

/// Validates the argument count of a call, and casts each argument to the type of its parameter.
pub fn coerce_arguments(name: &str, parameters: &[Parameter], arguments: Vec<TypedExpr>) -> Result<Vec<TypedExpr>> {
    let required_count = parameters.iter().take_while(|parameter| !parameter.is_marker()).count();
    let has_excess = arguments.len().checked_sub(1).is_some_and(|last| get_parameter(parameters, last).is_none());
    if arguments.len() < required_count || has_excess {
        return Err(usage!("{name} does not take {}", pluralize(arguments.len(), "argument")));
    }
    let coerce_argument = |(index, argument): (usize, TypedExpr)| {
        let parameter = get_parameter(parameters, index).expect("the argument count has been validated");
        let argument_kind = argument.kind;
        let type_error =
            |expected: &str| Err(usage!("{name} needs {expected}, not {}", argument_kind.ty().format_with_article()));
        match (parameter, argument_kind.ty()) {
            (Parameter::Text, _) => argument.cast_to(Type::String),
            (Parameter::Integer, _) => argument.into_number(name)?.cast_to(Type::BigInt),
            (Parameter::Number, _) => argument.into_number(name),
            (Parameter::Double, ty) if argument_kind.is_text() || ty == Type::Timestamp => {
                argument.cast_to(Type::Double)
            }
            (Parameter::Double, _) => argument.into_number(name)?.cast_to(Type::Double),
            (Parameter::Condition, _) => {
                Ok(TypedExpr { expr: argument.into_condition()?, kind: TypeKind::Known(Type::Boolean) })
            }
            (Parameter::Date | Parameter::Time, ty) if !ty.is_text() && !ty.is_temporal() => {
                type_error("a date or a timestamp")
            }
            (Parameter::Date | Parameter::Time, _) => {
                let ty = if parameter == Parameter::Date { Type::Date } else { Type::Timestamp };
                if argument_kind.is_text() {
                    TypedExpr::new(BoundExpr::ParseTime(Box::new(argument.expr), ty), ty)
                } else {
                    argument.cast_to(ty)
                }
            }
            (Parameter::Array, Type::Array(_)) | (Parameter::Map, Type::Map(_)) => Ok(argument),
            (Parameter::Array, _) if argument_kind == TypeKind::Null => argument.cast_to(Type::Array(&Type::String)),
            (Parameter::Map, _) if argument_kind == TypeKind::Null => argument.cast_to(Type::Map(&[Type::String; 2])),
            (Parameter::Array, _) => type_error("an array"),
            (Parameter::Map, _) => type_error("a map"),
            _ => Ok(argument),
        }
    };
    arguments.into_iter().enumerate().map(coerce_argument).collect()
}
