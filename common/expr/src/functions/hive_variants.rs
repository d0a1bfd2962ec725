//! Internal functions for the cases in which Hive's result differs from that of the documented function. hql calls them.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::value::{Type, parse_number};

use super::definition::Parameter::{self, Any, Text};
use super::definition::{Function, bind_kernel, define_custom};
use super::json::{NumberStyle, bind_json_path};
use super::patterns::bind_regex_match;
use crate::typing::TypedExpr;

/// Appended to a function's name, it selects Hive's variant.
pub const HIVE_VARIANT_SUFFIX: &str = " as in hive";
/// Returns its first argument, unless that is a number with an exponent. The second names the expected type.
pub const REJECT_EXPONENT_CALL: &str = "reject exponent";

const fn define_internal(parameters: &'static [Parameter], bind: fn(Vec<TypedExpr>) -> Result<TypedExpr>) -> Function {
    define_custom("", "", ("", ""), parameters, bind)
}

pub static FUNCTIONS: [(&str, Function); 4] = [
    (
        "get_json_object as in hive",
        define_internal(&[Text, Text], |arguments| bind_json_path(arguments, NumberStyle::Java)),
    ),
    ("rlike as in hive", define_internal(&[Text, Text], |arguments| bind_regex_match(arguments, false))),
    ("regexp as in hive", define_internal(&[Text, Text], |arguments| bind_regex_match(arguments, false))),
    (REJECT_EXPONENT_CALL, define_internal(&[Any, Text], bind_exponent_check)),
];

fn bind_exponent_check(mut arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    let type_name = arguments.pop().and_then(|name| name.as_constant()?.clone().into_text()).unwrap_or_default();
    bind_kernel(arguments, Type::String, move |call| {
        call.try_map(|text: &[u8]| {
            if text.iter().any(|byte| byte.eq_ignore_ascii_case(&b'e')) && parse_number(text).is_some() {
                return Err(failure!(
                    "{} is not {}; cast it to double first",
                    quote_value(text),
                    type_name.escape_ascii()
                ));
            }
            Ok(Some(text))
        })
    })
}
