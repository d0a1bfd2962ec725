//! A bound expression, and its evaluation with SQL's three-valued logic.

use crate::constant_set::ConstantSet;
use std::cmp::Ordering;
use std::rc::Rc;

use hpipe_core::error::{Error, Result, quote_value};
use hpipe_core::row::{Block, Field, Format, Projection};
use hpipe_core::usage;
use hpipe_core::value::{
    Decimal64, Timestamp, Type, Value, Vector, VectorData, filter_by_mask, find_true_indices, gather_slice, parse_date,
    parse_number, parse_timestamp_field,
};

use crate::arithmetic::ArithmeticOperator;
use crate::call::{Call, Kernel};
use crate::cast::{cast, cast_lenient, limit_length};
use crate::chunk::{Chunk, EvalError, EvalResult, Evaluator};
use crate::column_parser::ParseMode;
use crate::compare::Comparison;
use crate::functions::parse_time_lenient;
use crate::memo::evaluate_memoized;
use crate::text_column::TextColumn;

pub enum BoundExpr {
    Constant(Value<'static>),
    /// A constant whose evaluation failed. It is NULL under `--lenient`, and a bind error otherwise.
    Invalid(Error),
    Column(Field, ParseMode),
    /// The field of type `ty` at `path` in a struct column. `extraction` computes it from the whole struct.
    StructField {
        column: usize,
        path: Vec<&'static str>,
        ty: Type,
        extraction: Box<Self>,
    },
    /// The zero-based index of the row in the stream.
    RowOrdinal,
    Compare(Comparison, Box<[Self; 2]>),
    /// Compares two untyped columns as text, as Hive does, but fails if numeric comparison would give a different
    /// result.
    CompareUntyped(Comparison, [Field; 2]),
    And(Vec<Self>),
    Or(Vec<Self>),
    IsNull(Box<Self>),
    /// A condition that depends only on the text column with this index. See `evaluate_memoized`.
    Memoized(Box<Self>, usize),
    /// See `TRUE_ON_ERROR_CALL`.
    TrueOnError(Box<Self>),
    In {
        subject: Box<Self>,
        constants: Box<ConstantSet>,
        other_items: Vec<Self>,
    },
    /// `results` has one more element than `conditions`: the last is the ELSE branch.
    Case {
        conditions: Vec<Self>,
        results: Vec<Self>,
        ty: Type,
    },
    Coalesce(Vec<Self>, Type),
    Arithmetic(ArithmeticOperator, Box<[Self; 2]>, Type),
    Cast(Box<Self>, Type),
    /// Parses a text argument as a date or a timestamp. Hive is more lenient here than in CAST.
    ParseTime(Box<Self>, Type),
    Call(Kernel, Vec<Self>),
}

impl BoundExpr {
    pub fn evaluate<'a>(&self, chunk: &Chunk<'a, '_>) -> EvalResult<Rc<Vector<'a>>> {
        let evaluate_pair = |[a, b]: &[Self; 2]| EvalResult::Ok((a.evaluate(chunk)?, b.evaluate(chunk)?));
        Ok(Rc::new(match self {
            Self::Constant(value) => Vector::from_constant(value, chunk.len(), chunk.arena),
            Self::Invalid(error) => {
                chunk.compute_vector(Type::Boolean, |index| chunk.row(index).null_if_lenient(error.clone()))?
            }
            Self::RowOrdinal => Vector::new(
                chunk.rows.iter().map(|&row| chunk.fields.block.row_offset as i64 + i64::from(row)).collect(),
                Vec::new(),
            ),
            Self::StructField { column, path, ty, extraction } => match chunk.read_struct_field(*column, path, *ty)? {
                Some(values) => values,
                None => return extraction.evaluate(chunk),
            },
            Self::Column(field, mode) => return chunk.read_column(*field, *mode),
            Self::Compare(comparison, operands)
                if let [left, Self::Constant(value)] = &**operands
                    && !value.is_null() =>
            {
                comparison.apply(&*left.evaluate(chunk)?, &Vector::from_constant(value, 1, chunk.arena))
            }
            Self::Compare(comparison, operands) => evaluate_pair(operands).map(|(a, b)| comparison.apply(&a, &b))?,
            Self::CompareUntyped(comparison, fields) => compare_untyped(*comparison, *fields, chunk)?,
            Self::And(operands) => evaluate_and_or(false, operands, chunk)?,
            Self::Or(operands) => evaluate_and_or(true, operands, chunk)?,
            Self::TrueOnError(condition) => Vector::new(evaluate_true_on_error(condition, chunk)?, Vec::new()),
            Self::Memoized(condition, column) => {
                evaluate_memoized((std::ptr::from_ref(self).addr(), *column), chunk, |rows| {
                    condition.evaluate(rows).map(Rc::unwrap_or_clone)
                })?
            }
            Self::IsNull(inner) => {
                let mut nulls = inner.evaluate(chunk)?.nulls.clone();
                nulls.resize(chunk.len(), false);
                Vector::new(nulls, Vec::new())
            }
            Self::In { subject, constants, other_items } => {
                evaluate_in(&*subject.evaluate(chunk)?, constants, other_items, chunk)?
            }
            Self::Case { conditions, results, ty } => evaluate_case(conditions, results, *ty, chunk)?,
            Self::Coalesce(operands, ty) => evaluate_coalesce(operands, *ty, chunk)?,
            Self::Arithmetic(operator, operands, ty) => {
                evaluate_pair(operands).and_then(|(a, b)| operator.apply(&a, &b, *ty, chunk))?
            }
            Self::Cast(inner, ty) => evaluate_cast(inner, *ty, cast_lenient, chunk)?,
            Self::ParseTime(inner, ty) => evaluate_cast(inner, *ty, parse_time_lenient, chunk)?,
            Self::Call(kernel, arguments) => {
                let mut vectors = Vec::with_capacity(arguments.len());
                for argument in arguments {
                    vectors.push(argument.evaluate(chunk)?);
                }
                chunk.record_nested_size(kernel(&Call { chunk, arguments: &vectors })?)
            }
        }))
    }

    /// Returns the indices in `chunk` of the rows for which this condition is TRUE.
    pub fn select_rows(&self, chunk: &Chunk) -> EvalResult<Vec<u32>> {
        let Self::And(operands) = self else {
            return Ok(find_true_indices(&self.evaluate(chunk)?.to_mask(true)));
        };
        let mut selected = list_all_indices(chunk);
        for operand in operands {
            let matches = chunk.with_selection(&selected, |remaining| operand.select_rows(remaining))?;
            selected = if selected.len() == chunk.len() { matches } else { gather_slice(&selected, &matches) };
            if selected.is_empty() {
                break;
            }
        }
        Ok(selected)
    }

    /// Evaluates the expression for `row`, a block that has exactly one row.
    pub fn evaluate_single_row(&self, projection: &Projection, row: &mut Block) -> Result<Value<'static>> {
        let mut spans = Vec::new();
        let mut value = Value::Null;
        projection.locate_fields(row, &mut spans);
        Evaluator::default().for_each_chunk(projection, row, &spans, 0, |chunk| {
            value = self.evaluate(chunk)?.get(0).to_static();
            Ok(0)
        })?;
        row.deferred_error.take().map_or(Ok(value), Err)
    }

    fn children(&self) -> Vec<&Self> {
        match self {
            Self::Constant(_) | Self::Invalid(_) | Self::Column(..) | Self::RowOrdinal | Self::CompareUntyped(..) => {
                Vec::new()
            }
            Self::Compare(_, operands) | Self::Arithmetic(_, operands, _) => operands.iter().collect(),
            Self::And(operands) | Self::Or(operands) | Self::Coalesce(operands, _) | Self::Call(_, operands) => {
                operands.iter().collect()
            }
            Self::IsNull(inner)
            | Self::Memoized(inner, _)
            | Self::TrueOnError(inner)
            | Self::Cast(inner, _)
            | Self::ParseTime(inner, _) => {
                vec![inner]
            }
            Self::In { subject, other_items, .. } => other_items.iter().chain([&**subject]).collect(),
            Self::StructField { extraction, .. } => vec![extraction],
            Self::Case { conditions, results, .. } => conditions.iter().chain(results).collect(),
        }
    }

    /// The columns that the expression reads, or `None` if it also depends on the row's ordinal.
    pub fn list_input_columns(&self) -> Option<Vec<usize>> {
        match self {
            Self::RowOrdinal => None,
            Self::Column(field, _) => Some(vec![field.column]),
            Self::CompareUntyped(_, fields) => Some(fields.iter().map(|field| field.column).collect()),
            Self::Memoized(_, column) => Some(vec![*column]),
            _ => {
                let lists: Option<Vec<_>> = self.children().into_iter().map(Self::list_input_columns).collect();
                lists.map(|lists| lists.concat())
            }
        }
    }

    /// Returns the error of the first `Invalid` among this node's children and itself. The binder has already checked
    /// deeper descendants.
    pub(super) fn find_invalid_constant(&self) -> Option<&Error> {
        self.children()
            .into_iter()
            .chain([self])
            .find_map(|node| if let Self::Invalid(error) = node { Some(error) } else { None })
    }

    /// Evaluates the node at bind time if all its children are constants. If that fails, but `--lenient` gives a
    /// non-NULL value, the node is retained for evaluation at run time.
    #[must_use]
    pub fn fold_constants(self) -> Self {
        let is_leaf = matches!(
            self,
            Self::Constant(_) | Self::Invalid(_) | Self::Column(..) | Self::RowOrdinal | Self::CompareUntyped(..)
        );
        if is_leaf || !self.children().iter().all(|node| matches!(node, Self::Constant(_))) {
            return self;
        }
        let evaluate_constant = |lenient: bool| {
            let mut row = Block::default();
            row.rows.push(b"\n");
            self.evaluate_single_row(&Projection::new(&Format { lenient, ..Format::default() }), &mut row)
        };
        match evaluate_constant(false) {
            Ok(value) => Self::Constant(value),
            Err(error) => match evaluate_constant(true) {
                Ok(Value::Null) => Self::Invalid(error),
                // The second operand is never evaluated. It is there so that `find_invalid_constant` reports the error.
                _ => Self::Coalesce(vec![self, Self::Invalid(error)], Type::String),
            },
        }
    }
}

/// Casts `inner` to `ty`. Under `--lenient`, a value that `cast` rejects becomes the result of `lenient_fallback`, or
/// NULL if that is `None`.
#[inline(never)]
fn evaluate_cast<'a>(
    inner: &BoundExpr,
    ty: Type,
    lenient_fallback: fn(&Value, Type) -> Option<Value<'static>>,
    chunk: &Chunk<'a, '_>,
) -> EvalResult<Vector<'a>> {
    let values = inner.evaluate(chunk)?;
    let lenient = chunk.fields.format().lenient;
    let clone_nulls = || values.nulls.clone();
    let parse_timestamps = |texts: &[&[u8]]| {
        let parse_timestamp = |(index, text)| {
            parse_timestamp_field(text, lenient)
                .or_else(|| parse_date(text, false).map(Timestamp::at_midnight))
                .or(values.is_null(index).then(Timestamp::default))
        };
        texts.iter().copied().enumerate().map(parse_timestamp).collect::<Option<Vec<_>>>()
    };
    let to_dates =
        |times: &[Timestamp]| Vector::new(times.iter().map(|time| time.epoch_days()).collect(), clone_nulls());
    match (&values.data, ty) {
        (VectorData::Int(_) | VectorData::Decimal64(_) | VectorData::Double(_), Type::Double) => {
            return Ok(Vector::new(values.elements::<f64>().into_owned(), clone_nulls()));
        }
        (VectorData::Date(_), Type::Date) | (VectorData::Timestamp(_), Type::Timestamp) => {
            return Ok(Rc::unwrap_or_clone(values));
        }
        (VectorData::Int(numbers), _) if ty.is_int() && numbers.iter().all(|&number| ty.can_represent(number)) => {
            return Ok(Rc::unwrap_or_clone(values));
        }
        (VectorData::Decimal64(numbers), Type::Decimal(Some((precision, scale))))
            if let limit = 10u64.saturating_pow(precision.into())
                && (numbers.iter().enumerate()).all(|(index, decimal)| {
                    (decimal.scale == scale && decimal.unscaled.unsigned_abs() < limit) || values.is_null(index)
                }) =>
        {
            return Ok(Rc::unwrap_or_clone(values));
        }
        (VectorData::Text(_), Type::String) => return Ok(Rc::unwrap_or_clone(values)),
        (_, Type::String) if let Some(texts) = TextColumn::try_cast_to_strings(&values, chunk.arena) => {
            return Ok(texts);
        }
        (VectorData::Text(texts), Type::Char(_) | Type::Varchar(_)) => {
            return Ok(Vector::new(texts.iter().map(|text| limit_length(text, ty)).collect(), clone_nulls()));
        }
        (VectorData::Int(_) | VectorData::Decimal64(_), Type::Decimal(Some((precision, scale))))
            if let numbers = values.elements::<Decimal64>()
                && let Some(rescaled) = numbers.iter().map(|number| number.rescale(precision, scale)).collect() =>
        {
            return Ok(Vector::new::<Decimal64>(rescaled, clone_nulls()));
        }
        (VectorData::Timestamp(times), Type::Date) => return Ok(to_dates(times)),
        (VectorData::Text(texts), Type::Date) if let Some(times) = parse_timestamps(texts) => {
            return Ok(to_dates(&times));
        }
        (VectorData::Text(texts), Type::Timestamp) if let Some(times) = parse_timestamps(texts) => {
            return Ok(Vector::new(times, clone_nulls()));
        }
        _ => {}
    }
    chunk.compute_vector(ty, |index| {
        let row = chunk.row(index);
        let value = match (values.get(index), inner) {
            (Value::Text(text), &BoundExpr::Column(field, _))
                if ty.is_number() && chunk.fields.has_nonstandard_numbers =>
            {
                row.parse_number_text(field, &text)?
            }
            (value, _) => value,
        };
        cast(value.clone(), ty, lenient).or_else(|error| {
            let null = row.null_if_lenient(match inner {
                BoundExpr::Column(field, _) => error.context(row.format().schema.format_label(field.column)),
                _ => error,
            })?;
            Ok(lenient_fallback(&value, ty).unwrap_or(null))
        })
    })
}

#[inline(never)]
fn compare_untyped<'a>(comparison: Comparison, fields: [Field; 2], chunk: &Chunk<'a, '_>) -> EvalResult<Vector<'a>> {
    let texts = [
        chunk.read_column(fields[0], ParseMode::As(Type::String))?,
        chunk.read_column(fields[1], ParseMode::As(Type::String))?,
    ];
    chunk.compute_vector(Type::Boolean, |index| {
        let row = chunk.row(index);
        let [Some(a), Some(b)] = texts.each_ref().map(|texts| texts.get(index).into_text()) else {
            return Ok(Value::Null);
        };
        let text_result = comparison.is_satisfied_by(a.cmp(&b));
        let parse_field = |field, text| parse_number(&row.normalize_number(field, text)?);
        let numeric_order = parse_field(fields[0], &a).and_then(|a| a.compare(&parse_field(fields[1], &b)?));
        if numeric_order.is_some_and(|order| comparison.is_satisfied_by(order) != text_result) {
            let [left, right] = fields.map(|field| row.format().schema.format_label(field.column));
            let values = format!("{} and {}", quote_value(&a), quote_value(&b));
            let problem = "compare differently as text and as numbers; cast one column to double or to string";
            return Err(usage!("{left} and {right} have no type, and {values} {problem}"));
        }
        Ok(Value::Boolean(text_result))
    })
}

/// Returns whether `condition` is true or fails for each row. The rows that fail are found by bisection.
fn evaluate_true_on_error(condition: &BoundExpr, chunk: &Chunk) -> EvalResult<Vec<bool>> {
    match condition.evaluate(chunk) {
        Ok(values) => Ok(values.to_mask(true)),
        Err(EvalError::BadRow(..)) if chunk.len() == 1 => Ok(vec![true]),
        Err(EvalError::BadRow(..)) => {
            let mut mask = Vec::new();
            for half in list_all_indices(chunk).chunks(chunk.len().div_ceil(2)) {
                mask.extend(chunk.with_selection(half, |selected| evaluate_true_on_error(condition, selected))?);
            }
            Ok(mask)
        }
        Err(fatal) => Err(fatal),
    }
}

fn list_all_indices(chunk: &Chunk) -> Vec<u32> {
    (0..chunk.len() as u32).collect()
}

/// Evaluates AND if `short_circuit_value` is false, or OR if it is true. A row's result is `short_circuit_value` as
/// soon as one operand equals it. Any other row is NULL if any operand was NULL.
#[inline(never)]
fn evaluate_and_or<'a>(
    short_circuit_value: bool,
    operands: &[BoundExpr],
    chunk: &Chunk<'a, '_>,
) -> EvalResult<Vector<'a>> {
    let mut undecided_indices = list_all_indices(chunk);
    let mut nulls = Vec::new();
    for operand in operands {
        let mask = chunk.with_selection(&undecided_indices, |selected| operand.evaluate(selected))?;
        for (&index, _) in undecided_indices.iter().zip(&mask.nulls).filter(|(_, is_null)| **is_null) {
            nulls.resize(chunk.len(), false);
            nulls[index as usize] = true;
        }
        undecided_indices = filter_by_mask(undecided_indices.into_iter(), &mask.to_mask(short_circuit_value), false);
        if undecided_indices.is_empty() {
            break;
        }
    }
    let mut mask = vec![short_circuit_value; chunk.len()];
    undecided_indices.iter().for_each(|&index| mask[index as usize] = !short_circuit_value);
    nulls.iter_mut().zip(&mask).for_each(|(is_null, &value)| *is_null &= value != short_circuit_value);
    Ok(Vector::new(mask, nulls))
}

#[inline(never)]
fn evaluate_in<'a>(
    subject: &Vector<'a>,
    constants: &ConstantSet,
    other_items: &[BoundExpr],
    chunk: &Chunk<'a, '_>,
) -> EvalResult<Vector<'a>> {
    let mut match_mask = constants.test_membership(subject, chunk.arena);
    let mut nulls = subject.nulls.clone();
    nulls.resize(if other_items.is_empty() { nulls.len() } else { chunk.len() }, false);
    for item in other_items {
        let pending: Vec<u32> = (0..chunk.len())
            .filter(|&index| !match_mask[index] && !subject.is_null(index))
            .map(|index| index as u32)
            .collect();
        let values = chunk.with_selection(&pending, |selected| item.evaluate(selected))?;
        for (pending_index, index) in pending.into_iter().map(|index| index as usize).enumerate() {
            let order = subject.get(index).compare(&values.get(pending_index));
            match_mask[index] = order == Some(Ordering::Equal);
            nulls[index] = !match_mask[index] && (nulls[index] || order.is_none());
        }
    }
    Ok(Vector::new(match_mask, nulls))
}

#[inline(never)]
fn evaluate_case<'a>(
    conditions: &[BoundExpr],
    results: &[BoundExpr],
    ty: Type,
    chunk: &Chunk<'a, '_>,
) -> EvalResult<Vector<'a>> {
    let mut pending = list_all_indices(chunk);
    // Rows start as NULL, so a branch whose result is the constant NULL needs no work.
    let is_null_constant = |result: &BoundExpr| matches!(result, BoundExpr::Constant(Value::Null));
    let mut output = Vector::all_null(ty, chunk.len());
    for (branch_index, result) in results.iter().enumerate() {
        let branch_rows = match conditions.get(branch_index) {
            _ if pending.is_empty() => break,
            Some(condition) => {
                let mut mask = chunk.with_selection(&pending, |selected| condition.evaluate(selected))?.to_mask(true);
                let branch_rows = gather_slice(&pending, &find_true_indices(&mask));
                mask.iter_mut().for_each(|is_match| *is_match = !*is_match);
                let is_rest_null = results[branch_index + 1..].iter().all(is_null_constant);
                pending = if is_rest_null && branch_index + 1 == conditions.len() {
                    Vec::new()
                } else {
                    gather_slice(&pending, &find_true_indices(&mask))
                };
                branch_rows
            }
            None => std::mem::take(&mut pending),
        };
        if !is_null_constant(result) && !branch_rows.is_empty() {
            let values = chunk.with_selection(&branch_rows, |selected| result.evaluate(selected))?;
            branch_rows.iter().for_each(|&row| output.nulls[row as usize] = false);
            output.scatter(&values, &branch_rows, chunk.arena);
        }
    }
    if !output.nulls.contains(&true) {
        output.nulls.clear();
    }
    Ok(output)
}

#[inline(never)]
fn evaluate_coalesce<'a>(operands: &[BoundExpr], ty: Type, chunk: &Chunk<'a, '_>) -> EvalResult<Vector<'a>> {
    let mut pending = list_all_indices(chunk);
    let mut output = Vector::with_len(ty, chunk.len());
    for operand in operands {
        let values = chunk.with_selection(&pending, |selected| operand.evaluate(selected))?;
        let has_value = Vec::from_iter((0..values.len()).map(|index| !values.is_null(index)));
        let positions = find_true_indices(&has_value);
        output.scatter(&values.gather(&positions), &gather_slice(&pending, &positions), chunk.arena);
        pending = gather_slice(&pending, &find_true_indices(&values.nulls));
    }
    pending.into_iter().for_each(|index| output.set_null(index as usize));
    Ok(output)
}
