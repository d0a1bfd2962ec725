//! The registry of scalar functions. Each is a `Function` in the `FUNCTIONS` list of its family's module.

mod array_sets;
mod array_sort;
mod collections;
mod conditional;
mod date_pattern;
mod dates;
mod definition;
mod digests;
mod formats;
mod generators;
mod hive_variants;
mod json;
mod masks;
mod mathematics;
mod patterns;
mod prepared;
mod rounding;
mod sort_keys;
mod string_edit;
mod text;
mod time_zone;
mod unions;
mod url;
mod xpath;

pub(super) use collections::bind_field;
pub use collections::build_maps;
pub(super) use conditional::bind_case;
pub use date_pattern::DatePattern;
pub(super) use date_pattern::parse_time_lenient;
pub use dates::{get_query_start_time, set_query_start_time};
pub use definition::{Description, Function, Parameter, coerce_arguments, get_parameter};
pub(super) use definition::{bind_kernel, bind_nested_kernel};
pub use generators::{GENERATORS, Generator};
pub use hive_variants::{HIVE_VARIANT_SUFFIX, REJECT_EXPONENT_CALL};
pub(super) use mathematics::bind_random;

use crate::eval::BoundExpr;
use crate::typing::TypedExpr;

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_core::value::Type;

pub static FUNCTION_FAMILIES: [(&str, &[&[Function]]); 7] = [
    ("Conditions", &[conditional::FUNCTIONS]),
    ("Text", &[text::FUNCTIONS, string_edit::FUNCTIONS, formats::FUNCTIONS, sort_keys::FUNCTIONS]),
    ("Patterns, JSON, XML and URLs", &[patterns::FUNCTIONS, json::FUNCTIONS, xpath::FUNCTIONS, url::FUNCTIONS]),
    ("Mathematics", &[rounding::FUNCTIONS, mathematics::FUNCTIONS]),
    ("Dates and times", &[dates::FUNCTIONS, time_zone::FUNCTIONS]),
    ("Hashes and encodings", &[digests::FUNCTIONS, masks::FUNCTIONS]),
    ("Arrays, maps, structs and unions", &[collections::FUNCTIONS, array_sets::FUNCTIONS, unions::FUNCTIONS]),
];

/// A call of a script function, which the planner replaces with an operator. Until then it has only a type.
pub const SCRIPT_CALL: &str = "script call";

static SCRIPT_PLACEHOLDER: (&str, Function) = (
    SCRIPT_CALL,
    definition::define_custom("", "", ("", ""), &[Parameter::Any, Parameter::Variadic], |arguments| {
        let kernel: definition::KernelFn =
            |call| call.compute_vector(Type::String, |_| Err(usage!("a script function cannot be called here")));
        // The row ordinal keeps a call of constants from being folded.
        let operands = arguments.into_iter().map(|argument| argument.expr).chain([BoundExpr::RowOrdinal]);
        TypedExpr::new(BoundExpr::Call(Box::new(kernel), operands.collect()), Type::String)
    }),
);

impl Function {
    pub fn iter_all() -> impl Iterator<Item = &'static Self> {
        FUNCTION_FAMILIES.iter().flat_map(|(_, function_lists)| function_lists.iter().copied().flatten())
    }

    pub fn from_name(name: &str) -> Result<&'static Self> {
        let mut internal_functions = dates::INTERVAL_FUNCTIONS
            .iter()
            .chain(&collections::INTERNAL_FUNCTIONS)
            .chain(&hive_variants::FUNCTIONS)
            .chain([&SCRIPT_PLACEHOLDER]);
        let function =
            internal_functions.find(|(internal_name, _)| *internal_name == name).map(|(_, function)| function);
        function
            .or_else(|| Self::iter_all().find(|function| function.description.has_name(name)))
            .ok_or_else(|| usage!("unknown function {name}"))
    }
}
