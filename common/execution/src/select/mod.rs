//! The filter and projection operator, which implements WHERE and SELECT.

mod bind;
mod operator;
mod query;
mod typed_output;

pub use bind::{Select, add_option_context};
pub use operator::drop_columns;
pub use query::{Query, SelectList, parse_conditions};
