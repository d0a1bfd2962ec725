//! The registry of aggregate functions.

use hpipe_core::error::Result;
use hpipe_core::value::{Type, Value};
use hpipe_expr::Description;
use hpipe_expr::Parameter::{self, Any, Condition, Double, Integer, Number, Optional, Variadic};

use super::accumulator::{Accumulator, Signature};
use super::collect::CollectAccumulator;
use super::min_max_first_last::{FirstLastAccumulator, MinMaxByAccumulator, SelectionRule};
use super::min_max_fixed::MinMaxAccumulator;
use super::moments::MomentsAccumulator;
use super::percentile::PercentileAccumulator;
use super::sums::{CountAccumulator, SumAccumulator, infer_average_type, infer_sum_type};

pub struct AggregateFunction {
    pub description: Description,
    pub parameters: &'static [Parameter],
    pub properties: AggregateProperties,
    /// Returns the result type, `None` if the result is untyped, or an error if the constant argument is invalid.
    pub infer_type: fn(&Signature) -> Result<Option<Type>>,
    pub create_accumulator: fn(Signature) -> Box<dyn Accumulator>,
}

#[derive(Clone, Copy)]
pub struct AggregateProperties {
    /// The number of leading arguments that are evaluated per row. Any further arguments must be constants.
    pub row_argument_count: usize,
    /// The index of the argument whose values are compared. If it is an untyped column, each value is parsed as a
    /// number, a time or text.
    pub compared_argument: Option<usize>,
    /// Whether the result is the same with and without DISTINCT.
    pub ignores_duplicates: bool,
    /// Whether the state grows with the number of rows in the group.
    pub buffers_values: bool,
}

const UNARY: AggregateProperties = AggregateProperties {
    row_argument_count: 1,
    compared_argument: None,
    ignores_duplicates: false,
    buffers_values: false,
};
const BINARY: AggregateProperties = AggregateProperties { row_argument_count: 2, ..UNARY };
const DUPLICATE_INSENSITIVE: AggregateProperties = AggregateProperties { ignores_duplicates: true, ..UNARY };
const BUFFERING: AggregateProperties = AggregateProperties { buffers_values: true, ..UNARY };

/// The part of a definition that several aggregate functions can share.
struct SharedDefinition {
    parameters: &'static [Parameter],
    properties: AggregateProperties,
    infer_type: fn(&Signature) -> Result<Option<Type>>,
}

impl SharedDefinition {
    const fn new(
        parameters: &'static [Parameter],
        properties: AggregateProperties,
        infer_type: fn(&Signature) -> Result<Option<Type>>,
    ) -> Self {
        Self { parameters, properties, infer_type }
    }
}

const MIN_MAX: SharedDefinition = SharedDefinition::new(
    &[Any],
    AggregateProperties { compared_argument: Some(0), ..DUPLICATE_INSENSITIVE },
    infer_input_type,
);
const FIRST_LAST: SharedDefinition =
    SharedDefinition::new(&[Any, Optional, Condition], DUPLICATE_INSENSITIVE, infer_input_type);
const MIN_MAX_BY: SharedDefinition = SharedDefinition::new(
    &[Any, Any],
    AggregateProperties { row_argument_count: 2, compared_argument: Some(1), ..DUPLICATE_INSENSITIVE },
    infer_input_type,
);
const UNIVARIATE_STATISTIC: SharedDefinition = SharedDefinition::new(&[Double], UNARY, |_| Ok(Some(Type::Double)));
const BIVARIATE_STATISTIC: SharedDefinition =
    SharedDefinition::new(&[Double, Double], BINARY, |_| Ok(Some(Type::Double)));

fn infer_input_type(signature: &Signature) -> Result<Option<Type>> {
    Ok(signature.is_typed.then_some(signature.input_type))
}

fn infer_array_type(signature: &Signature) -> Result<Option<Type>> {
    Ok(Some(Type::new_array(signature.input_type)))
}

fn skips_nulls(signature: &Signature) -> bool {
    matches!(signature.constant_argument, Value::Boolean(true))
}

const fn define_aggregate(
    names: &'static str,
    help: &'static str,
    example: (&'static str, &'static str),
    definition: SharedDefinition,
    create_accumulator: fn(Signature) -> Box<dyn Accumulator>,
) -> AggregateFunction {
    AggregateFunction {
        description: Description::new(names, help, example),
        parameters: definition.parameters,
        properties: definition.properties,
        infer_type: definition.infer_type,
        create_accumulator,
    }
}

/// Every aggregate function. The examples are evaluated on three rows, in which x is 1, 2 and 6, and y is 9, 3 and 3.
pub static AGGREGATES: [AggregateFunction; 30] = [
    define_aggregate(
        "count",
        "the number of rows, or of rows in which no argument is NULL",
        ("count(distinct y)", "2"),
        SharedDefinition::new(
            &[Any, Variadic],
            AggregateProperties { row_argument_count: usize::MAX, ..UNARY },
            |_| Ok(Some(Type::BigInt)),
        ),
        CountAccumulator::new_boxed,
    ),
    define_aggregate(
        "sum",
        "the exact sum",
        ("sum(x)", "9"),
        SharedDefinition::new(&[Number], UNARY, |signature| Ok(Some(infer_sum_type(signature)))),
        |signature| SumAccumulator::new_boxed(signature, false),
    ),
    define_aggregate(
        "avg",
        "the mean",
        ("avg(x)", "3.0"),
        SharedDefinition::new(&[Number], UNARY, |signature| Ok(Some(infer_average_type(signature)))),
        |signature| SumAccumulator::new_boxed(signature, true),
    ),
    define_aggregate("min", "the smallest value", ("min(x)", "1"), MIN_MAX, |signature| {
        MinMaxAccumulator::new_boxed(&signature, SelectionRule::Min)
    }),
    define_aggregate("max", "the largest value", ("max(x)", "6"), MIN_MAX, |signature| {
        MinMaxAccumulator::new_boxed(&signature, SelectionRule::Max)
    }),
    define_aggregate(
        "first first_value",
        "the first value; if the second argument is true, the first that is not NULL",
        ("first(y)", "9"),
        FIRST_LAST,
        |signature| Box::new(FirstLastAccumulator::new(&signature, SelectionRule::First, skips_nulls(&signature))),
    ),
    define_aggregate(
        "last last_value",
        "the last value; if the second argument is true, the last that is not NULL",
        ("last(x, true)", "6"),
        FIRST_LAST,
        |signature| Box::new(FirstLastAccumulator::new(&signature, SelectionRule::Last, skips_nulls(&signature))),
    ),
    define_aggregate(
        "min_by",
        "the first argument, from the first row in which the second is smallest",
        ("min_by(x, y)", "2"),
        MIN_MAX_BY,
        |signature| MinMaxByAccumulator::new_boxed(&signature, SelectionRule::Min),
    ),
    define_aggregate(
        "max_by",
        "the first argument, from the first row in which the second is largest",
        ("max_by(x, y)", "1"),
        MIN_MAX_BY,
        |signature| MinMaxByAccumulator::new_boxed(&signature, SelectionRule::Max),
    ),
    define_aggregate(
        "collect_list",
        "an array of the values, in input order",
        ("collect_list(y + 0)", "[9,3,3]"),
        SharedDefinition::new(&[Any], BUFFERING, infer_array_type),
        |signature| CollectAccumulator::new_boxed(signature, false),
    ),
    define_aggregate(
        "collect_set",
        "an array of the distinct values, in order of first occurrence",
        ("collect_set(y + 0)", "[9,3]"),
        SharedDefinition::new(&[Any], AggregateProperties { ignores_duplicates: true, ..BUFFERING }, infer_array_type),
        |signature| CollectAccumulator::new_boxed(signature, true),
    ),
    define_aggregate(
        "percentile percentile_approx percentile_cont",
        "the exact percentile at a fraction, or at each fraction in an array",
        ("percentile(x, 0.75)", "4.0"),
        SharedDefinition::new(&[Double, Any, Optional, Integer], BUFFERING, PercentileAccumulator::infer_type),
        PercentileAccumulator::new_boxed,
    ),
    define_aggregate(
        "percentile_disc",
        "the first value whose cumulative distribution reaches a fraction",
        ("percentile_disc(x, 0.5)", "2.0"),
        SharedDefinition::new(&[Double, Any], BUFFERING, PercentileAccumulator::infer_type),
        PercentileAccumulator::new_boxed,
    ),
    define_aggregate(
        "median",
        "the percentile at 0.5",
        ("median(x)", "2.0"),
        SharedDefinition::new(&[Double], BUFFERING, PercentileAccumulator::infer_type),
        PercentileAccumulator::new_boxed,
    ),
    define_aggregate(
        "variance var_pop",
        "the variance of a population",
        ("variance(y)", "8.0"),
        UNIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "var_samp",
        "the variance of a sample",
        ("var_samp(x)", "7.0"),
        UNIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "stddev std stddev_pop",
        "the standard deviation of a population",
        ("stddev(y)", "2.8284271247461903"),
        UNIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "stddev_samp",
        "the standard deviation of a sample",
        ("stddev_samp(x)", "2.6457513110645907"),
        UNIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "covar_pop",
        "the covariance of a population",
        ("covar_pop(x, y)", "-4.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "covar_samp",
        "the covariance of a sample",
        ("covar_samp(x, y)", "-6.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "corr",
        "Pearson's correlation",
        ("corr(x, x)", "1.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_slope",
        "the slope of the least-squares regression of the first argument on the second",
        ("regr_slope(x, y)", "-0.5"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_intercept",
        "the intercept of the regression line",
        ("regr_intercept(x, y)", "5.5"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_r2",
        "the regression's coefficient of determination",
        ("regr_r2(x, x)", "1.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_count",
        "the number of rows in which neither argument is NULL",
        ("regr_count(x, y)", "3"),
        SharedDefinition::new(&[Double, Double], BINARY, |_| Ok(Some(Type::BigInt))),
        CountAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_avgx",
        "the mean of the second argument",
        ("regr_avgx(x, y)", "5.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_avgy",
        "the mean of the first argument",
        ("regr_avgy(x, y)", "3.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_sxx",
        "the sum of squared deviations of the second argument",
        ("regr_sxx(x, y)", "24.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_syy",
        "the sum of squared deviations of the first argument",
        ("regr_syy(x, y)", "14.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
    define_aggregate(
        "regr_sxy",
        "the sum of the products of the two arguments' deviations",
        ("regr_sxy(x, y)", "-12.0"),
        BIVARIATE_STATISTIC,
        MomentsAccumulator::new_boxed,
    ),
];

pub fn find_aggregate(name: &str) -> Option<&'static AggregateFunction> {
    let name = if name == "collect_list distinct" { "collect_set" } else { name.trim_end_matches(" distinct") };
    AGGREGATES.iter().find(|function| function.description.has_name(name))
}

pub fn is_aggregate(name: &str) -> bool {
    find_aggregate(name).is_some()
}
