//! Functions that format numbers and other values as Java does.

use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{Type, Value};
use hpipe_core::{failure, usage};

use super::definition::Parameter::{Any, Integer, Number, Optional, Text, Variadic};
use super::definition::{Function, bind_kernel, define_custom, define_simple};
use crate::call::validate_result_len;
use crate::cast::iter_character_offsets;
use crate::typing::TypedExpr;

pub const FUNCTIONS: &[Function] = &[
    define_custom(
        "format_number",
        "formats a number with thousands separators and N decimal digits, or with a pattern of # 0 , and .",
        ("format_number(12345.678, 2)", "12,345.68"),
        &[Number, Any],
        bind_format_number,
    ),
    define_simple(
        "printf",
        "formats values with %s, %d, %f, %e, %x, %o, %c and %b",
        ("printf('%s=%05.1f', 'x', 2.25)", "x=002.3"),
        &[Text, Optional, Any, Variadic],
        Type::String,
        |call| {
            let scratch = std::cell::RefCell::new((Vec::new(), Buffer::default()));
            call.compute_vector(Type::String, |row| {
                let Some(format) = call.arguments[0].get(row).into_text() else { return Ok(Value::Null) };
                let (values, out) = &mut *scratch.borrow_mut();
                values.splice(.., call.arguments[1..].iter().map(|values| values.get(row)));
                out.clear();
                write_formatted(&format, values, out)?;
                Ok(Value::Text(call.alloc_text(&**out).into()))
            })
        },
    ),
    define_simple("bin", "an integer in base 2", ("bin(13)", "1101"), &[Integer], Type::String, |call| {
        call.map(|number: i64| call.alloc_text(format!("{number:b}")))
    }),
    define_simple(
        "conv",
        "converts a number between bases; a negative target base gives a signed result",
        ("conv('ff', 16, 10)", "255"),
        &[Text, Integer, Integer],
        Type::String,
        |call| {
            let (texts, from_base, to_base) = (call.text_argument(0), call.argument::<i64>(1), call.argument::<i64>(2));
            call.try_map_rows(|row| {
                convert_base(texts[row], from_base[row], to_base[row]).map(|digits| Some(call.alloc_text(digits)))
            })
        },
    ),
];

fn convert_base(text: &[u8], from_base: i64, to_base: i64) -> Result<Vec<u8>> {
    if !(2..=36).contains(&from_base) || !(2..=36).contains(&to_base.unsigned_abs()) {
        return Err(failure!("the bases of conv must be from 2 to 36; found {from_base} and {to_base}"));
    }
    let (is_negative, digits) = text.strip_prefix(b"-").map_or((false, text), |digits| (true, digits));
    let mut digits = digits.iter().map_while(|&digit| char::from(digit).to_digit(from_base as u32));
    let magnitude = digits
        .try_fold(0u64, |sum, digit| sum.checked_mul(from_base as u64)?.checked_add(digit.into()))
        .unwrap_or(u64::MAX);
    let (mut remaining, has_sign) = match (is_negative, to_base < 0) {
        (true, false) if (magnitude as i64) < 0 => (u64::MAX, false),
        (true, false) => (magnitude.wrapping_neg(), false),
        (_, true) if (magnitude as i64) < 0 => (magnitude.wrapping_neg(), true),
        _ => (magnitude, is_negative),
    };
    let mut output_digits = Vec::new();
    while remaining > 0 || output_digits.is_empty() {
        output_digits.push(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[(remaining % to_base.unsigned_abs()) as usize]);
        remaining /= to_base.unsigned_abs();
    }
    if has_sign {
        output_digits.push(b'-');
    }
    output_digits.reverse();
    Ok(output_digits)
}

/// The unsigned digits of a finite number, before and after the decimal point.
struct Digits {
    integer: Vec<u8>,
    fraction: Vec<u8>,
}

impl Digits {
    fn parse(text: &str) -> Self {
        let (integer, fraction) =
            text.trim_start_matches('-').split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
        Self { integer: integer.into(), fraction: fraction.into() }
    }

    /// Returns the digits of `number`, rounded to `scale` fraction digits. As in Java, half-up rounding applies to the
    /// shortest round-trip representation of a double, and half-even rounding to its exact value.
    fn from_rounded(number: &Value, scale: usize, half_even: bool) -> Self {
        let mut digits = match number.as_decimal() {
            Some(_) => Self::parse(&number.as_borrowed().into_text().unwrap_or_default().to_str_lossy()),
            None if half_even => {
                Self::parse(&format!("{:.*}", scale.min(1100), number.as_double().unwrap_or_default()))
            }
            None => Self::parse(&number.as_double().unwrap_or_default().to_string()),
        };
        digits.round(scale, half_even);
        digits
    }

    fn round(&mut self, scale: usize, half_even: bool) {
        let (retained, discarded) = self.fraction.split_at(scale.min(self.fraction.len()));
        let is_even = retained.last().or(self.integer.last()).is_none_or(|digit| digit % 2 == 0);
        let is_tie = || discarded.trim_end_with(|digit| digit == '0') == b"5";
        let rounds_down = discarded.first().is_none_or(|&next| next < b'5') || (half_even && is_even && is_tie());
        self.fraction.resize(scale, b'0');
        if rounds_down {
            return;
        }
        for digit in self.integer.iter_mut().chain(&mut self.fraction).rev() {
            *digit = if *digit == b'9' { b'0' } else { *digit + 1 };
            if *digit != b'0' {
                return;
            }
        }
        self.integer.insert(0, b'1');
    }

    /// Formats the digits with a comma between groups of `group_size` integer digits. A `group_size` of 0 disables
    /// grouping.
    fn to_text(&self, group_size: usize) -> Vec<u8> {
        let mut text = Vec::with_capacity(2 * self.integer.len() + self.fraction.len() + 2);
        for digits in self.integer.rchunks(if group_size == 0 { usize::MAX } else { group_size }).rev() {
            if !text.is_empty() {
                text.push(b',');
            }
            text.extend_from_slice(digits);
        }
        if !self.fraction.is_empty() {
            text.push(b'.');
        }
        text.extend_from_slice(&self.fraction);
        text
    }
}

fn is_negative(number: &Value) -> bool {
    number.as_double().is_some_and(f64::is_sign_negative)
}

/// A pattern of Java's `DecimalFormat`, restricted to digit placeholders, commas and a decimal point.
#[derive(Clone, Copy)]
struct NumberPattern {
    min_integer_digits: usize,
    group_size: usize,
    min_fraction_digits: usize,
    max_fraction_digits: usize,
}

impl NumberPattern {
    fn from_value(pattern: &Value) -> Result<Self> {
        let Value::Text(text) = pattern else {
            let scale = pattern
                .as_decimal()
                .and_then(|scale| usize::try_from(scale.integer_part()).ok())
                .ok_or_else(|| failure!("the scale of format_number must be 0 or greater"))?;
            return Ok(Self {
                min_integer_digits: 1,
                group_size: 3,
                min_fraction_digits: validate_result_len(scale)?,
                max_fraction_digits: scale,
            });
        };
        let (integer, fraction) = text.split_once_str(".").unwrap_or((text, b""));
        if integer.iter().any(|byte| !b"#0,".contains(byte)) || fraction.iter().any(|byte| !b"#0".contains(byte)) {
            return Err(usage!("the pattern {} has characters other than # 0 , and .", quote_value(text)));
        }
        let count_zeros = |part: &[u8]| part.iter().filter(|&&byte| byte == b'0').count();
        let group_size = integer.rfind_byte(b',').map_or(0, |comma| integer.len() - comma - 1);
        Ok(Self {
            min_integer_digits: count_zeros(integer).max(usize::from(count_zeros(fraction) == 0)),
            group_size,
            min_fraction_digits: count_zeros(fraction),
            max_fraction_digits: fraction.len(),
        })
    }

    fn format_number(self, number: &Value) -> Vec<u8> {
        let sign = if is_negative(number) { "-" } else { "" };
        match number.as_double() {
            Some(number) if number.is_nan() => return b"NaN".into(),
            Some(number) if number.is_infinite() => return format!("{sign}∞").into(),
            _ => {}
        }
        let Digits { integer, mut fraction } = Digits::from_rounded(number, self.max_fraction_digits, true);
        fraction.truncate(fraction.trim_end_with(|digit| digit == '0').len().max(self.min_fraction_digits));
        let integer = integer.trim_start_with(|digit| digit == '0');
        let integer = [&b"0".repeat(self.min_integer_digits.saturating_sub(integer.len())), integer].concat();
        [sign.as_bytes(), &Digits { integer, fraction }.to_text(self.group_size)].concat()
    }
}

fn bind_format_number(arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    if let Some(pattern) = arguments[1].as_constant()
        && !pattern.is_null()
    {
        NumberPattern::from_value(pattern).map_err(hpipe_core::error::Error::into_usage)?;
    }
    bind_kernel(arguments, Type::String, |call| {
        call.try_map2(|number: Value, pattern: Value| {
            Ok(Some(call.alloc_text(NumberPattern::from_value(&pattern)?.format_number(&number))))
        })
    })
}

fn consume_integer(format: &mut &[u8]) -> Option<usize> {
    format.split_off(..format.iter().take_while(|byte| byte.is_ascii_digit()).count())?.to_str().ok()?.parse().ok()
}

fn write_formatted(format_string: &[u8], values: &[Value], out: &mut Buffer) -> Result<()> {
    let mut remaining_format = format_string;
    let mut sequential_indices = 0..;
    while let Some((literal, mut rest)) = remaining_format.split_once_str("%") {
        out.extend(literal);
        let mut after_number = rest;
        let argument_position = match consume_integer(&mut after_number) {
            Some(argument_position) if after_number.starts_with(b"$") => {
                rest = &after_number[1..];
                Some(argument_position)
            }
            _ => None,
        };
        let flags =
            rest.split_off(..rest.iter().take_while(|flag| b"-+ 0,".contains(flag)).count()).unwrap_or_default();
        let width = validate_result_len(consume_integer(&mut rest).unwrap_or(0))?;
        let precision = rest.strip_prefix(b".").and_then(|after| {
            rest = after;
            consume_integer(&mut rest)
        });
        let conversion = rest.split_off_first().copied().filter(|letter| b"sSdfeExXocb%n".contains(letter));
        let conversion = conversion.ok_or_else(|| {
            usage!("printf: {} has a conversion other than s, d, f, e, x, o, c and b", quote_value(format_string))
        })?;
        let text = match conversion {
            b'%' => b"%".into(),
            b'n' => b"\n".into(),
            _ => {
                let value = argument_position
                    .map_or_else(|| sequential_indices.next(), |position| position.checked_sub(1))
                    .and_then(|index| values.get(index));
                format_argument(
                    value.ok_or_else(|| {
                        usage!("printf: {} has more conversions than arguments", quote_value(format_string))
                    })?,
                    conversion,
                    flags,
                    precision.map(validate_result_len).transpose()?,
                )?
            }
        };
        let padding_len = width - iter_character_offsets(&text).take(width).count();
        let sign_len = text.iter().take(1).filter(|first| b"+- ".contains(first)).count();
        let (padding_offset, fill_byte) = if flags.contains(&b'-') {
            (text.len(), b" ")
        } else if flags.contains(&b'0') {
            (sign_len, b"0")
        } else {
            (0, b" ")
        };
        out.extend(&text[..padding_offset]);
        out.extend(&fill_byte.repeat(padding_len));
        out.extend(&text[padding_offset..]);
        validate_result_len(out.len())?;
        remaining_format = rest;
    }
    out.extend(remaining_format);
    Ok(())
}

fn format_argument(value: &Value, conversion: u8, flags: &[u8], precision: Option<usize>) -> Result<Vec<u8>> {
    let to_text = || value.as_borrowed().into_text().unwrap_or(b"null".into());
    let number = if let Value::Text(text) = value {
        hpipe_core::value::parse_number(text).unwrap_or_default()
    } else {
        value.to_static()
    };
    let integer = match number {
        Value::Int(integer) => Some(integer),
        _ => number
            .as_decimal()
            .filter(|number| number.strip_trailing_zeros().scale() == 0)
            .and_then(|number| i64::try_from(number.integer_part()).ok()),
    };
    let add_sign = |mut digits: Vec<u8>| {
        let sign = if is_negative(&number) { Some(&b'-') } else { b"+ ".iter().find(|flag| flags.contains(flag)) };
        if let Some(&sign) = sign {
            digits.insert(0, sign);
        }
        digits
    };
    let group_size = if flags.contains(&b',') { 3 } else { 0 };
    // Java prints the two's complement at the width of the type: 32 bits, or 64 if the value does not fit in an int.
    let to_unsigned = |integer: i64| i32::try_from(integer).map_or(integer as u64, |narrowed| (narrowed as u32).into());
    let formatted: Vec<u8> = match (conversion.to_ascii_lowercase(), integer, number.as_double()) {
        (b'b', ..) => (!matches!(value, Value::Null | Value::Boolean(false))).to_string().into(),
        (conversion, ..) if conversion == b's' || value.is_null() => {
            let text = to_text();
            text[..precision.and_then(|len| iter_character_offsets(&text).nth(len)).unwrap_or(text.len())].into()
        }
        (b'd', Some(integer), _) if group_size == 0 => add_sign(integer.unsigned_abs().to_string().into()),
        (b'd', Some(_), _) => add_sign(Digits::from_rounded(&number, 0, false).to_text(group_size)),
        (b'x', Some(integer), _) => format!("{:x}", to_unsigned(integer)).into(),
        (b'o', Some(integer), _) => format!("{:o}", to_unsigned(integer)).into(),
        (b'c', Some(integer), _) if let Some(character) = integer.try_into().ok().and_then(char::from_u32) => {
            character.to_string().into()
        }
        (b'f' | b'e', _, Some(number)) if !number.is_finite() => to_text().into(),
        (b'f', _, Some(_)) => {
            add_sign(Digits::from_rounded(&number, precision.unwrap_or(6), false).to_text(group_size))
        }
        (b'e', _, Some(number)) => {
            let shortest = format!("{number:e}");
            let (digits, exponent) = shortest.split_once('e').unwrap_or_default();
            let mut digits = Digits::parse(digits);
            let mut exponent = exponent.parse::<i32>().unwrap_or(0);
            digits.round(precision.unwrap_or(6), false);
            exponent += i32::from(digits.integer.len() > 1);
            digits.integer.truncate(1);
            add_sign([digits.to_text(0), format!("e{exponent:+03}").into()].concat())
        }
        _ => return Err(failure!("printf cannot format {} as %{}", quote_value(&to_text()), char::from(conversion))),
    };
    Ok(if conversion.is_ascii_uppercase() { formatted.to_ascii_uppercase() } else { formatted })
}
