//! A bound expression with its type, and the rules of implicit type coercion.

use hpipe_core::error::{Result, quote_value};
use hpipe_core::usage;
use hpipe_core::value::json::Json;
use hpipe_core::value::nested::{MapKeyStyle, write_converted};
use hpipe_core::value::{self, Timestamp, Type, Value, Vector};

use crate::cast::can_cast;
use crate::column_parser::ParseMode;
use crate::eval::BoundExpr;
use crate::functions::bind_nested_kernel;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TypeKind {
    /// The literal NULL, which coerces to any type.
    Null,
    /// Text from a column with no declared type. It is parsed as the type of the other operand.
    Untyped,
    Known(Type),
}

impl TypeKind {
    /// Returns the common supertype of `kinds`, for a result that may come from any of them.
    pub fn find_supertype(kinds: impl Iterator<Item = Self>) -> Result<Self> {
        kinds.into_iter().try_fold(Self::Null, |common, kind| {
            Ok(match (common, kind) {
                (Self::Null, other) | (other, Self::Null) => other,
                (Self::Known(a), Self::Known(b))
                    if let Some(ty) = a.find_supertype(b).or(a.find_comparison_type(b)) =>
                {
                    Self::Known(ty)
                }
                _ if [common, kind].iter().any(|kind| kind.known_type().is_some_and(Type::is_text)) => {
                    Self::Known(Type::String)
                }
                (Self::Known(a), Self::Known(b)) => {
                    return Err(usage!(
                        "{} and {} cannot be compared",
                        a.format_with_article(),
                        b.format_with_article()
                    ));
                }
                // `coalesce(x, 0)` returns the text of an untyped `x` unchanged, so the result is untyped too.
                _ => Self::Untyped,
            })
        })
    }

    pub fn known_type(self) -> Option<Type> {
        if let Self::Known(ty) = self { Some(ty) } else { None }
    }

    /// Returns the type, or `None` for text and NULL, which coerce to any other type.
    pub(super) fn non_text_type(self) -> Option<Type> {
        self.known_type().filter(|ty| !ty.is_text())
    }

    pub fn is_text(self) -> bool {
        self == Self::Untyped || self.known_type().is_some_and(Type::is_text)
    }

    /// The type of the values at run time: string, if untyped or NULL.
    pub fn ty(self) -> Type {
        self.known_type().unwrap_or(Type::String)
    }
}

pub struct TypedExpr {
    pub expr: BoundExpr,
    pub kind: TypeKind,
}

impl TypedExpr {
    pub(super) fn new(node: BoundExpr, ty: Type) -> Result<Self> {
        Ok(Self { expr: node.fold_constants(), kind: TypeKind::Known(ty) })
    }

    pub(super) fn constant(value: Value<'static>) -> Self {
        Self { kind: value.ty().map_or(TypeKind::Null, TypeKind::Known), expr: BoundExpr::Constant(value) }
    }

    /// Coerces a text expression so that it can be combined with a value of type `ty`: to an exact number if `ty` is an
    /// integer or decimal type, to a date or a timestamp if `ty` is either, and otherwise to `ty`. Any other expression
    /// is returned unchanged.
    pub fn coerce_text_to(self, ty: Type) -> Result<Self> {
        if self.kind == TypeKind::Null || self.kind.non_text_type().is_some() || ty.to_physical() == Type::String {
            return Ok(self);
        }
        let is_exact_number = ty.is_number() && !ty.is_floating_point();
        match self.expr {
            BoundExpr::Column(field, _) if is_exact_number => {
                Self::new(BoundExpr::Column(field, ParseMode::Number), Type::UNBOUNDED_DECIMAL)
            }
            BoundExpr::Column(field, _) if !ty.is_temporal() => {
                Self::new(BoundExpr::Column(field, ParseMode::As(ty)), ty)
            }
            BoundExpr::Constant(Value::Text(text)) => {
                let parse = |ty| {
                    value::parse(ty, &text)
                        .map(|value| value.to_static())
                        .or_else(|| value::parse_alternate_format(ty, &text))
                };
                let value = match ty {
                    _ if is_exact_number => value::parse_number(&text),
                    _ if ty.is_temporal() => parse(Type::Date).or_else(|| parse(Type::Timestamp)),
                    _ => parse(ty),
                };
                let expected = if is_exact_number { "a number".into() } else { ty.format_with_article() };
                let error = || usage!("expected {expected}, found {}", quote_value(&text));
                Ok(value.filter(|value| !value.is_null()).map_or_else(
                    || Self { expr: BoundExpr::Invalid(error()), kind: TypeKind::Known(ty) },
                    Self::constant,
                ))
            }
            node if is_exact_number => {
                Self::new(BoundExpr::Cast(Box::new(node), Type::UNBOUNDED_DECIMAL), Type::UNBOUNDED_DECIMAL)
            }
            node if ty.is_temporal() => Self::new(BoundExpr::Cast(Box::new(node), Type::Timestamp), Type::Timestamp),
            node => Self::new(BoundExpr::Cast(Box::new(node), ty), ty),
        }
    }

    /// Coerces text to an exact number, and rejects any other type that is not a number. `function_name` is for the
    /// error message.
    pub fn into_number(self, function_name: &str) -> Result<Self> {
        let number = self.coerce_text_to(Type::UNBOUNDED_DECIMAL)?;
        match number.kind {
            TypeKind::Known(ty) if !ty.is_number() => {
                Err(usage!("{function_name} needs a number, not {}", ty.format_with_article()))
            }
            _ => Ok(number),
        }
    }

    pub fn into_condition(self) -> Result<BoundExpr> {
        let condition = self.coerce_text_to(Type::Boolean)?;
        match condition.kind {
            TypeKind::Known(ty) if ty != Type::Boolean => {
                Err(usage!("expected a condition, not {}", ty.format_with_article()))
            }
            _ => Ok(condition.expr),
        }
    }

    pub fn cast_to(self, ty: Type) -> Result<Self> {
        match (self.kind, self.expr) {
            (TypeKind::Null, _) => Self::new(BoundExpr::Constant(Value::Null), ty),
            (TypeKind::Known(from), _) if !can_cast(from, ty) => {
                Err(usage!("cannot cast {} to {ty}", from.format_with_article()))
            }
            (TypeKind::Known(from), node) if from.is_nested() && ty.is_text() => {
                Self::new(BoundExpr::Cast(Box::new(node), ty), ty)
            }
            (kind, node) if kind.ty().to_physical() == Type::String && matches!(ty, Type::String | Type::Binary) => {
                Self::new(node, ty)
            }
            (TypeKind::Known(from), node) if from.is_int() && ty == Type::BigInt => Self::new(node, ty),
            // Only for float and double does parsing the column directly give the same result as the cast.
            (kind, BoundExpr::Column(field, _)) if kind.is_text() && ty.is_floating_point() => {
                Self::new(BoundExpr::Column(field, ParseMode::As(ty)), ty)
            }
            (TypeKind::Known(from), node) if from == ty && (ty.is_temporal() || ty.is_floating_point()) => {
                Self::new(node, ty)
            }
            (kind @ TypeKind::Known(from), expr) if from.is_nested() && from == ty => {
                bind_nested_kernel(vec![Self { expr, kind }], ty, |_, values| Ok(Vector::clone(&values[0])))
            }
            (TypeKind::Known(from), node) if from.is_nested() && ty.is_nested() => {
                convert_nested(node, from, ty, MapKeyStyle::Unquoted)
            }
            (_, node) => Self::new(BoundExpr::Cast(Box::new(node), ty), ty),
        }
    }

    /// Converts a nested value to a representation in which equal values have equal text. Any other expression is
    /// returned unchanged.
    pub fn normalize_nested(self) -> Result<Self> {
        match self.kind {
            TypeKind::Known(ty) if ty.is_nested() => convert_nested(self.expr, ty, ty, MapKeyStyle::Sorted),
            _ => Ok(self),
        }
    }

    /// Makes a column of a nested type evaluate to a `NestedVector`, which all calls on it share, and not to JSON text.
    #[must_use]
    pub fn with_parsed_items(mut self) -> Self {
        if let (BoundExpr::Column(_, mode), true) = (&mut self.expr, self.kind.ty().is_nested()) {
            *mode = ParseMode::As(self.kind.ty());
        }
        self
    }

    pub fn as_constant(&self) -> Option<&Value<'static>> {
        if let BoundExpr::Constant(value) = &self.expr { Some(value) } else { None }
    }
}

fn convert_nested(operand: BoundExpr, source: Type, target: Type, key_style: MapKeyStyle) -> Result<TypedExpr> {
    let kernel: crate::call::Kernel = Box::new(move |call| {
        // The JSON of a parsed value is canonical, except for the order of a map's entries.
        if source == target && call.arguments[0].has_type(source) && !source.contains(|ty| matches!(ty, Type::Map(_))) {
            return Ok(call.arguments[0].to_json(call.chunk.arena));
        }
        let texts = call.text_argument(0);
        call.build_text(|row, out| {
            write_converted(Json::parse(texts[row])?, source, target, key_style, out)?;
            Ok(true)
        })
    });
    TypedExpr::new(BoundExpr::Call(kernel, vec![operand]), target)
}

/// Returns the type in which `operands` can be compared, ignoring text and NULL operands. Returns `None` if there are
/// no other operands.
pub fn find_common_type(operands: &[TypedExpr]) -> Result<Option<Type>> {
    let mut types = operands.iter().filter_map(|operand| operand.kind.non_text_type());
    let Some(mut common) = types.next() else { return Ok(None) };
    for ty in types {
        common = common.find_comparison_type(ty).ok_or_else(|| {
            usage!("{} and {} cannot be compared", common.format_with_article(), ty.format_with_article())
        })?;
    }
    Ok(Some(common))
}

pub fn coerce_for_comparison(operands: Vec<TypedExpr>) -> Result<Vec<BoundExpr>> {
    let common_type = find_common_type(&operands)?.unwrap_or(Type::String);
    let has_float = operands.iter().any(|operand| operand.kind == TypeKind::Known(Type::Float));
    let has_date = operands.iter().any(|operand| operand.kind == TypeKind::Known(Type::Date));
    let coerce = |operand: TypedExpr| match operand.expr {
        BoundExpr::Constant(Value::Timestamp(time))
            if has_date && time == Timestamp::at_midnight(time.epoch_days()) =>
        {
            Ok(TypedExpr::constant(Value::Date(time.epoch_days())))
        }
        // Compared with a float column, 0.1 means the float nearest to 0.1.
        BoundExpr::Constant(Value::Decimal(_)) if common_type.is_floating_point() => {
            operand.cast_to(if has_float { Type::Float } else { common_type })
        }
        // Nested values are compared by their canonical text, which depends on the type, so all are cast to one type.
        _ if common_type.is_nested() && operand.kind == TypeKind::Known(common_type) => operand.normalize_nested(),
        _ if common_type.is_nested() => operand.cast_to(common_type)?.normalize_nested(),
        _ => operand.coerce_text_to(common_type),
    };
    operands.into_iter().map(|operand| Ok(coerce(operand)?.expr)).collect()
}

/// Coerces the branches of CASE or coalesce to their common type.
pub fn unify_branches(branches: Vec<TypedExpr>) -> Result<(Vec<BoundExpr>, TypeKind)> {
    let kind = TypeKind::find_supertype(branches.iter().map(|branch| branch.kind))?;
    let target_type = kind.ty();
    let coerce = |branch: TypedExpr| match branch.kind.non_text_type() {
        Some(ty)
            if ty != target_type
                && !target_type.is_int()
                && !(ty.is_number() && target_type == Type::UNBOUNDED_DECIMAL && !ty.is_int()) =>
        {
            branch.cast_to(target_type)
        }
        _ => Ok(branch),
    };
    Ok((branches.into_iter().map(|branch| Ok(coerce(branch)?.expr)).collect::<Result<_>>()?, kind))
}
