//! The registry of window functions, and the binding of calls that share their PARTITION BY and ORDER BY keys.

use std::ops::Range;

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder};
use hpipe_core::row::{Column, Format};
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use hpipe_expr::Parameter::{self, Any, Integer, Optional};
use hpipe_expr::{Binder, BoundExpr, Description, Expr, ParseMode, WindowFrame, coerce_arguments, unify_branches};

use crate::aggregate::{Aggregate, is_aggregate};
use crate::sort::{Rank, RowLimit, TiePolicy};

#[derive(Clone, Copy, PartialEq)]
pub enum PositionalFunction {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile,
    Lag,
    Lead,
}

const DEFAULT_FRAME: WindowFrame = WindowFrame { is_range: true, start: None, end: Some(0) };
const LAG_LEAD_PARAMETERS: &[Parameter] = &[Any, Optional, Integer, Any];

/// The window functions that are not aggregates. Their examples use the same three rows as those of `AGGREGATES`.
pub static WINDOW_FUNCTIONS: [(Description, &[Parameter], PositionalFunction); 8] = [
    (
        Description::new(
            "row_number",
            "the row's number in its partition, from 1",
            ("row_number() over (order by y + 0)", "1; 2; 3"),
        ),
        &[],
        PositionalFunction::RowNumber,
    ),
    (
        Description::new(
            "rank",
            "the row number of the first row with equal ORDER BY keys",
            ("rank() over (order by y + 0)", "1; 1; 3"),
        ),
        &[],
        PositionalFunction::Rank,
    ),
    (
        Description::new(
            "dense_rank",
            "the rank, with no gaps after ties",
            ("dense_rank() over (order by y + 0)", "1; 1; 2"),
        ),
        &[],
        PositionalFunction::DenseRank,
    ),
    (
        Description::new(
            "percent_rank",
            "the rank, scaled from 0 to 1",
            ("percent_rank() over (order by x + 0)", "0.0; 0.5; 1.0"),
        ),
        &[],
        PositionalFunction::PercentRank,
    ),
    (
        Description::new(
            "cume_dist",
            "the fraction of the partition's rows that precede or tie with the row",
            ("cume_dist() over (partition by y order by x + 0)", "0.5; 1.0; 1.0"),
        ),
        &[],
        PositionalFunction::CumeDist,
    ),
    (
        Description::new(
            "ntile",
            "the row's bucket number, when the partition is split into n equal buckets",
            ("ntile(2) over (order by x + 0)", "1; 1; 2"),
        ),
        &[Integer],
        PositionalFunction::Ntile,
    ),
    (
        Description::new(
            "lag",
            "the value n rows earlier (1 by default), or the third argument if there is no such row",
            ("lag(x, 1, 0) over ()", "0; 1; 2"),
        ),
        LAG_LEAD_PARAMETERS,
        PositionalFunction::Lag,
    ),
    (
        Description::new(
            "lead",
            "the value n rows later (1 by default), or the third argument if there is no such row",
            ("lead(x) over ()", "2; 6; \\N"),
        ),
        LAG_LEAD_PARAMETERS,
        PositionalFunction::Lead,
    ),
];

pub(super) enum WindowFunction {
    /// The function, its constant (the bucket count of ntile, or the offset of lag and lead), and its other arguments.
    Positional(PositionalFunction, usize, Vec<BoundExpr>),
    Aggregate(Aggregate, WindowFrame),
}

impl WindowFunction {
    fn get_arguments(&self) -> &[BoundExpr] {
        let (Self::Positional(.., arguments) | Self::Aggregate(Aggregate { arguments, .. }, _)) = self;
        arguments
    }
}

pub(super) struct WindowCall {
    pub function: WindowFunction,
    /// The index range of this call's arguments within a row's evaluated values.
    pub argument_range: Range<usize>,
}

pub struct Windows {
    pub partition_keys: Vec<Key>,
    pub order_keys: Vec<Key>,
    /// The output format: the input columns, followed by one column for each call.
    pub format: Format,
    pub source_texts: Vec<String>,
    /// The key encoder. Its projection also locates the columns that the calls' arguments read.
    pub encoder: KeyEncoder,
    /// For each input column up to the last that a call reads, whether a call reads it.
    pub(super) is_argument_column: Vec<bool>,
    pub(super) calls: Vec<WindowCall>,
    /// The single ORDER BY key, if any RANGE frame has a nonzero offset. It is the last of a row's evaluated values.
    pub(super) range_key: Option<BoundExpr>,
    /// If the only call is a ranking function: rows whose rank exceeds this value may be dropped.
    pub max_rank: Option<u64>,
}

impl Windows {
    /// Each of `unbound_calls` is a call, its explicit frame if it has one, and its source text.
    pub fn bind(
        partition_keys: Vec<Key>,
        order_keys: Vec<Key>,
        unbound_calls: &[(Expr, Option<WindowFrame>, String)],
        input_format: &Format,
    ) -> Result<Self> {
        let mut encoder = KeyEncoder::new(input_format, &partition_keys, &order_keys);
        let mut format = input_format.clone();
        let mut binder = Binder::new(&mut encoder.projection);
        let mut calls = Vec::<WindowCall>::new();
        let mut range_key = None;
        for (call, frame, source_text) in unbound_calls {
            let frame = frame.unwrap_or(DEFAULT_FRAME);
            let (function, ty) = bind_call(call, frame, source_text, &mut binder)
                .map_err(|error| error.with_statement_offset(call.offset))?;
            let argument_count = function.get_arguments().len();
            if frame.is_range && [frame.start, frame.end].iter().any(|bound| bound.is_some_and(|offset| offset != 0)) {
                range_key = Some(match order_keys[..] {
                    [key] if key.ty().is_number() || key.ty().is_temporal() => {
                        BoundExpr::Column(binder.projection.add_column(key.column_index), ParseMode::As(key.ty()))
                    }
                    _ => {
                        let error = usage!("a RANGE offset needs one ORDER BY key of a numeric or date/time type");
                        return Err(error.with_statement_offset(call.offset));
                    }
                });
            }
            let first_argument = calls.last().map_or(0, |last| last.argument_range.end);
            calls.push(WindowCall { function, argument_range: first_argument..first_argument + argument_count });
            format.schema.columns.push(Column { ty, ..Column::default() });
        }
        let argument_columns = Vec::from_iter(
            calls
                .iter()
                .flat_map(|call| call.function.get_arguments())
                .chain(&range_key)
                .flat_map(|argument| argument.list_input_columns().unwrap_or_default()),
        );
        let column_count = argument_columns.iter().max().map_or(0, |last| last + 1);
        Ok(Self {
            is_argument_column: (0..column_count).map(|column| argument_columns.contains(&column)).collect(),
            partition_keys,
            order_keys,
            format,
            source_texts: unbound_calls.iter().map(|(.., source_text)| source_text.clone()).collect(),
            encoder,
            calls,
            range_key,
            max_rank: None,
        })
    }

    /// If the only call is row_number, rank or dense_rank, returns it and the limit on the rows to retain. These
    /// functions are computed without buffering a partition.
    pub fn as_single_rank(&self) -> Option<(Rank, RowLimit)> {
        let [WindowCall { function: WindowFunction::Positional(kind, ..), .. }] = self.calls[..] else { return None };
        let (rank, ties, max_rank) = match kind {
            PositionalFunction::RowNumber => (Rank::RowNumber, TiePolicy::CountRows, self.max_rank),
            PositionalFunction::Rank => (Rank::Rank, TiePolicy::WithTies, self.max_rank),
            PositionalFunction::DenseRank => (Rank::DenseRank, TiePolicy::WithTies, None),
            _ => return None,
        };
        Some((rank, RowLimit { count: max_rank.unwrap_or(u64::MAX), ties }))
    }

    /// The number of evaluated values per row: all calls' arguments, and `range_key` if there is one.
    pub(super) fn values_per_row(&self) -> usize {
        self.calls.last().map_or(0, |last| last.argument_range.end) + usize::from(self.range_key.is_some())
    }
}

/// Returns the result type of the window function `call`, or `None` if the result is untyped.
pub fn infer_window_type(call: &Expr, binder: &mut Binder) -> Result<Option<Type>> {
    let (_, ty) =
        bind_call(call, DEFAULT_FRAME, "", binder).map_err(|error| error.with_statement_offset(call.offset))?;
    Ok(ty)
}

fn bind_call(
    call: &Expr,
    frame: WindowFrame,
    source_text: &str,
    binder: &mut Binder,
) -> Result<(WindowFunction, Option<Type>)> {
    let name = call.call_name().unwrap_or_default();
    if is_aggregate(name) {
        let aggregate = Aggregate::bind(call, source_text, binder)?;
        let ty = aggregate.signature.result_type;
        return Ok((WindowFunction::Aggregate(aggregate, frame), ty));
    }
    let definition = WINDOW_FUNCTIONS.iter().find(|(description, ..)| description.has_name(name));
    let function_names = WINDOW_FUNCTIONS.iter().flat_map(|(description, ..)| description.names());
    let &(_, parameters, kind) = definition.ok_or_else(|| {
        usage!("{name} is neither a window function nor an aggregate").with_suggestions(name, function_names)
    })?;
    let bound_arguments = call.children.iter().map(|argument| binder.bind(argument)).collect::<Result<_>>()?;
    let mut arguments = coerce_arguments(name, parameters, bound_arguments)?;
    let constant_index = usize::from(parameters == LAG_LEAD_PARAMETERS);
    let min_constant = i64::from(kind == PositionalFunction::Ntile);
    let constant = if constant_index < arguments.len() {
        match arguments.remove(constant_index).as_constant() {
            Some(&Value::Int(number)) if number >= min_constant => number as usize,
            _ => return Err(usage!("{name} needs a constant integer of at least {min_constant}")),
        }
    } else {
        1
    };
    let (arguments, common_kind) = unify_branches(arguments)?;
    let ty = match kind {
        PositionalFunction::Lag | PositionalFunction::Lead => common_kind.known_type(),
        PositionalFunction::PercentRank | PositionalFunction::CumeDist => Some(Type::Double),
        _ => call.result_type.or(Some(Type::BigInt)),
    };
    Ok((WindowFunction::Positional(kind, constant, arguments), ty))
}
