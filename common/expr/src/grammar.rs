//! The grammar of expressions.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

use hpipe_core::error::Result;
use hpipe_core::syntax::{Parser, Token};
use hpipe_core::usage;
use hpipe_core::value::{self, Type, Value};

use crate::intervals::parse_interval;
use crate::predicate_grammar::PredicateGrammar;
use crate::tree::{Expr, ExprKind, MAX_NODES, SelectItem};
use crate::window_grammar::WindowGrammar;

pub fn parse_expression(source: &str) -> Result<Expr> {
    let mut parser = Parser::new(source);
    let expr = parser.parse_expression()?;
    parser.expect_end("an operator or the end")?;
    Ok(expr)
}

pub fn parse_select_items(source: &str) -> Result<Vec<SelectItem>> {
    let mut parser = Parser::new(source);
    let items = parser.parse_comma_separated(Parser::parse_select_item)?;
    parser.expect_end("an operator or the end")?;
    Ok(items)
}

fn parse_number_literal(text: &str) -> Result<Expr> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let parse = |ty| value::parse(ty, digits.as_bytes()).map(|number| number.to_static());
    let (value, ty) = match &*text[digits.len()..].to_ascii_uppercase() {
        "" if digits.contains(['e', 'E']) => (parse(Type::Double), None),
        "" if digits.contains('.') => (value::parse_number(digits.as_bytes()), None),
        "" => (parse(Type::BigInt).or_else(|| value::parse_number(digits.as_bytes())), None),
        "L" => (parse(Type::BigInt), Some(Type::BigInt)),
        "S" => (parse(Type::BigInt), Some(Type::SmallInt)),
        "Y" => (parse(Type::BigInt), Some(Type::TinyInt)),
        "D" => (parse(Type::Double), None),
        "BD" => (parse(Type::UNBOUNDED_DECIMAL), None),
        _ => (None, None),
    };
    let value = value
        .ok_or_else(|| usage!("{text} is not a number; use quotes for a string, or backticks for a column name"))?;
    let literal = Expr::literal(value);
    match ty {
        Some(ty) => literal.cast(ty),
        None => Ok(literal),
    }
}

/// The call that represents an item of `* REPLACE`. Its arguments are the column and the new value.
pub const STAR_REPLACE_CALL: &str = "replace column";

/// Operator precedence levels. A higher level binds more tightly.
const OR: u8 = 1;
const AND: u8 = 2;
const NOT: u8 = 3;
pub(crate) const COMPARE: u8 = 4;
const BIT_OR: u8 = 5;
const BIT_AND: u8 = 6;
const ADD: u8 = 7;
const MULTIPLY: u8 = 8;
const BIT_XOR: u8 = 9;
const UNARY: u8 = 10;

/// The binary operators, as (token, name of the call that it parses to, precedence).
const OPERATORS: [(&str, &str, u8); 21] = [
    ("or", "or", OR),
    ("and", "and", AND),
    ("=", "=", COMPARE),
    ("==", "=", COMPARE),
    ("!=", "!=", COMPARE),
    ("<>", "!=", COMPARE),
    ("<=>", "<=>", COMPARE),
    ("<", "<", COMPARE),
    ("<=", "<=", COMPARE),
    (">", ">", COMPARE),
    (">=", ">=", COMPARE),
    ("|", "|", BIT_OR),
    ("&", "&", BIT_AND),
    ("+", "+", ADD),
    ("-", "-", ADD),
    ("||", "concat", ADD),
    ("*", "*", MULTIPLY),
    ("/", "/", MULTIPLY),
    ("%", "%", MULTIPLY),
    ("div", "div", MULTIPLY),
    ("^", "^", BIT_XOR),
];

/// Words that cannot name a column without backticks. Other keywords, such as `date`, `exchange` and `end`, can.
const RESERVED_WORDS: [&str; 6] = ["and", "or", "when", "then", "else", "as"];
/// Words that are also reserved in an hql script.
const SCRIPT_RESERVED_WORDS: [&str; 6] = ["select", "from", "where", "having", "union", "on"];

/// The interval units, as (keyword, base unit, number of base units).
const INTERVAL_UNITS: [(&str, &str, i64); 7] = [
    ("year", "months", 12),
    ("month", "months", 1),
    ("week", "seconds", 604_800),
    ("day", "seconds", 86_400),
    ("hour", "seconds", 3600),
    ("minute", "seconds", 60),
    ("second", "seconds", 1),
];

#[easy_ext::ext(ExpressionGrammar)]
pub impl Parser<'_> {
    fn parse_expression(&mut self) -> Result<Expr> {
        self.parse_expression_above(0)
    }

    fn parse_select_item(&mut self) -> Result<SelectItem> {
        let start = self.checkpoint();
        let expr = self.parse_expression_or_star()?;
        let source_text = self.text_since(start).into();
        let aliases = match self.peek() {
            _ if self.is_at("as") => self.parse_aliases()?,
            // `unit price` is more likely a column name with missing backticks than a column and an alias.
            Some(Token::Word(_)) if matches!(expr.kind, ExprKind::Column(_)) => {
                return Err(self.build_unexpected_token_error("a comma or AS (a name with spaces goes in backticks)"));
            }
            Some(Token::Word(_) | Token::Quoted('`', _)) => vec![self.parse_identifier()?],
            _ => Vec::new(),
        };
        Ok(SelectItem { expr, aliases, source_text })
    }

    /// Parses `AS a` or `AS (a, b)`.
    fn parse_aliases(&mut self) -> Result<Vec<String>> {
        self.expect("as")?;
        if self.is_at("(") {
            self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_identifier))
        } else {
            Ok(vec![self.parse_identifier()?])
        }
    }

    /// Parses an expression, or `*` with optional `EXCEPT (...)` and, outside a script, `REPLACE (...)`.
    fn parse_expression_or_star(&mut self) -> Result<Expr> {
        if !self.consume("*") {
            return self.parse_expression();
        }
        let has_except_list = self.is_at_sequence(&["except", "("])
            && !self.is_at_sequence(&["except", "(", "select"])
            && self.consume("except");
        let mut modifiers = if has_except_list {
            self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_expression))?
        } else {
            Vec::new()
        };
        if !self.is_script && self.is_at_sequence(&["replace", "("]) && self.consume("replace") {
            modifiers.extend(self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_replacement))?);
        }
        Expr::new(ExprKind::Star, modifiers)
    }

    /// Parses `expression AS column`.
    fn parse_replacement(&mut self) -> Result<Expr> {
        let replacement = self.parse_expression()?;
        self.expect("as")?;
        Expr::call(STAR_REPLACE_CALL, vec![Expr::leaf(ExprKind::Column(self.parse_identifier()?)), replacement])
    }

    /// Parses an expression whose operators all have a precedence above `outer_precedence`.
    fn parse_expression_above(&mut self, outer_precedence: u8) -> Result<Expr> {
        let offset = Some(self.offset());
        self.with_depth_limit(|parser| parser.parse_binary_operators(outer_precedence))
            .map_err(|error| error.with_statement_offset(offset))
    }

    fn parse_binary_operators(&mut self, outer_precedence: u8) -> Result<Expr> {
        let offset = Some(self.offset());
        let mut left = self.parse_operand()?;
        left.offset = left.offset.or(offset);
        loop {
            let operator =
                OPERATORS.iter().find(|&&(token, _, precedence)| precedence > outer_precedence && self.consume(token));
            if let Some(&(token, name, precedence)) = operator {
                if let Some(predicate) = self.parse_quantified_query(&left, name)? {
                    left = predicate;
                    continue;
                }
                let mut operands = vec![left, self.parse_expression_above(precedence)?];
                // A chain of ANDs or ORs becomes one call, so that its length does not count towards the depth limit.
                while precedence <= AND && self.consume(token) {
                    operands.push(self.parse_expression_above(precedence)?);
                }
                left = Expr::call(name, operands)?;
            } else if outer_precedence < COMPARE
                && self.is_at_any(&["is", "not", "in", "between", "like", "rlike", "regexp"])
            {
                left = self.parse_predicate(left)?;
            } else {
                return Ok(left);
            }
        }
    }

    fn parse_operand(&mut self) -> Result<Expr> {
        for (token, name, precedence) in [
            ("not", "not", NOT),
            ("!", "not", NOT),
            ("-", "negative", UNARY),
            ("+", "positive", UNARY),
            ("~", "~", UNARY),
        ] {
            if self.consume(token) {
                return Expr::call(name, vec![self.parse_expression_above(precedence)?]);
            }
        }
        let offset = Some(self.offset());
        // As in Hive, `7 days` needs no INTERVAL keyword if the count is a literal or is parenthesized.
        let may_be_interval_count =
            self.is_at("(") || self.is_at_string_literal() || matches!(self.peek(), Some(Token::Number(_)));
        let follows_sign = self.follows_any(&["+", "-"]);
        let mut operand = self.parse_primary()?;
        if may_be_interval_count
            && (self.is_script || follows_sign)
            && !matches!(operand.kind, ExprKind::Subquery(_))
            && self.is_at_interval_unit()
        {
            operand = self.parse_interval_unit(operand)?;
        }
        operand.offset = offset;
        loop {
            if self.consume("[") {
                operand = Expr::call("index", vec![operand, self.parse_expression()?])?;
                self.expect("]")?;
            } else if self.consume(".") {
                operand = Expr::new(
                    ExprKind::Field(if self.consume("*") { "*".into() } else { self.parse_identifier()? }),
                    vec![operand],
                )?;
            } else {
                return Ok(operand);
            }
        }
    }

    fn parse_primary(&mut self) -> Result<Expr> {
        if let Some(query) = self.skip_subquery()? {
            return Ok(query);
        }
        if self.is_at("(") {
            let mut operands =
                self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_expression))?;
            return if operands.len() == 1 { Ok(operands.remove(0)) } else { Expr::call("struct", operands) };
        }
        let (mut primary, ambiguous_name) = match self.peek().cloned() {
            Some(Token::Number(digits)) => (parse_number_literal(digits)?, Some(digits.to_string())),
            Some(Token::Quoted('`', name)) => (Expr::leaf(ExprKind::Column(name)), None),
            Some(Token::Quoted(quote, _)) => {
                let text = self.parse_string_literal()?;
                let mut literal = Expr::literal(Value::Text(text.clone().into_bytes().into()));
                literal.ambiguous_name = (quote == '"' && !self.is_script).then_some(text);
                return Ok(literal);
            }
            Some(Token::Word(word))
                if !(self.is_at_any(&RESERVED_WORDS) || (self.is_script && self.is_at_any(&SCRIPT_RESERVED_WORDS))) =>
            {
                self.advance();
                return self.parse_after_word(word);
            }
            _ => return Err(self.build_unexpected_token_error("a value")),
        };
        self.advance();
        if !self.is_script {
            primary.ambiguous_name = ambiguous_name;
        }
        Ok(primary)
    }

    fn is_at_string_literal(&self) -> bool {
        matches!(self.peek(), Some(Token::Quoted('\'' | '"', _)))
    }

    /// Parses a string literal. In a script, adjacent literals are concatenated.
    fn parse_string_literal(&mut self) -> Result<String> {
        let mut texts = Vec::new();
        while (self.is_script || texts.is_empty())
            && let Some(Token::Quoted('\'' | '"', text)) = self.peek()
        {
            texts.push(text.clone());
            self.advance();
        }
        if texts.is_empty() { Err(self.build_unexpected_token_error("text in quotes")) } else { Ok(texts.concat()) }
    }

    /// Parses the keyword construct, function call or column reference that starts with `word`, which has been
    /// consumed.
    #[inline(never)]
    fn parse_after_word(&mut self, word: &str) -> Result<Expr> {
        let name = word.to_ascii_lowercase();
        match &*name {
            "null" => Ok(Expr::literal(Value::Null)),
            "true" | "false" => Ok(Expr::literal(Value::Boolean(name == "true"))),
            "case" => self.parse_case(),
            "_utf" if self.is_script && self.consume("-") => self.parse_hex_string(),
            "date" | "timestamp" if self.is_at_string_literal() => self.parse_primary()?.cast(name.parse()?),
            "interval"
                if self.is_at_string_literal() || self.is_at("(") || matches!(self.peek(), Some(Token::Number(_))) =>
            {
                let count = self.parse_primary()?;
                self.parse_interval_unit(count)
            }
            "interval" if self.is_script && self.consume("-") => {
                let count = Expr::call("negative", vec![self.parse_primary()?])?;
                self.parse_interval_unit(count)
            }
            "exists" if let Some(query) = self.skip_subquery()? => Expr::call("exists", vec![query]),
            _ if self.is_script
                && let Some(function_name) = self.consume_qualified_function_name() =>
            {
                self.parse_parenthesized(|parser| parser.parse_call_arguments(format!("{name}.{function_name}")))
            }
            _ if !self.is_at("(") => Ok(Expr::leaf(ExprKind::Column(word.into()))),
            "cast" => self.parse_parenthesized(|parser| parser.parse_expression()?.cast(parser.parse_cast_type()?)),
            "try_cast" => self.parse_parenthesized(|parser| {
                let value = parser.parse_expression()?;
                Expr::call("try_cast", vec![value, Expr::literal(Value::Null).cast(parser.parse_cast_type()?)?])
            }),
            "extract" => self.parse_parenthesized(|parser| {
                let field = parser.parse_identifier()?.to_ascii_lowercase();
                parser.expect("from")?;
                Expr::call(if field == "week" { "weekofyear" } else { &field }, vec![parser.parse_expression()?])
            }),
            "trim" => self.parse_parenthesized(Self::parse_trim_arguments),
            _ => self
                .parse_parenthesized(|parser| parser.parse_call_arguments(name))
                .and_then(|call| self.parse_within_group(call))
                .and_then(|call| self.parse_over_clause(call)),
        }
    }

    /// Consumes `.name` after a database's name, if a parenthesis follows it.
    fn consume_qualified_function_name(&mut self) -> Option<String> {
        let checkpoint = self.checkpoint();
        if self.consume(".")
            && let Some(&Token::Word(name)) = self.peek()
        {
            self.advance();
            if self.is_at("(") {
                return Some(name.to_ascii_lowercase());
            }
        }
        self.rewind(checkpoint);
        None
    }

    /// Parses `[LEADING | TRAILING | BOTH] [characters] FROM text`, or ordinary arguments.
    fn parse_trim_arguments(&mut self) -> Result<Expr> {
        let is_column =
            |parser: &mut Self, side: &str| [")", ","].iter().any(|next| parser.is_at_sequence(&[side, next]));
        let side =
            ["leading", "trailing", "both"].into_iter().find(|side| !is_column(self, side) && self.consume(side));
        let mut arguments = if self.is_at_sequence(&["from", ")"]) || !self.is_at("from") {
            self.parse_comma_separated(Self::parse_expression)?
        } else {
            Vec::new()
        };
        if self.consume("from") {
            arguments.insert(0, self.parse_expression()?);
        }
        Expr::call(
            match side {
                Some("leading") => "ltrim",
                Some("trailing") => "rtrim",
                _ => "trim",
            },
            arguments,
        )
    }

    fn parse_call_arguments(&mut self, mut name: String) -> Result<Expr> {
        if self.consume("distinct") {
            name += " distinct";
        } else if self.is_script {
            self.consume("all");
        }
        let mut arguments =
            if self.is_at(")") { Vec::new() } else { self.parse_comma_separated(Self::parse_expression_or_star)? };
        if name.starts_with("substr") {
            for word in ["from", "for"] {
                if self.consume(word) {
                    arguments.push(self.parse_expression()?);
                }
            }
        }
        match (&*name, &arguments[..]) {
            // Expanded to CASE in the parser, so that the duplicated argument counts towards the depth and node limits.
            ("nullif", [value, _]) => {
                Expr::call("case", vec![Expr::call("=", arguments.clone())?, Expr::literal(Value::Null), value.clone()])
            }
            ("rand", []) => Expr::call("rand", vec![Expr::literal(Value::Int(next_random_seed()))]),
            ("uuid", []) => {
                let call_rand = |index| {
                    Expr::call("rand", vec![Expr::literal(Value::Int(RandomState::new().hash_one(index) as i64))])
                };
                Expr::call("uuid", (0..3).map(call_rand).collect::<Result<_>>()?)
            }
            ("mod", [_, _]) => Expr::call("%", arguments),
            ("floor", [_]) if self.consume("to") => {
                Expr::call(&format!("floor_{}", self.parse_identifier()?.to_ascii_lowercase()), arguments)
            }
            (_, [_]) if let Ok(ty) = name.parse::<Type>() => arguments.remove(0).cast(ty),
            _ => {
                let mut call = Expr::call(&name, arguments)?;
                self.parse_null_treatment(&mut call)?;
                Ok(call)
            }
        }
    }

    /// Parses the remainder of a literal such as `_UTF-8 0xC3A9`, after `_UTF-`.
    fn parse_hex_string(&mut self) -> Result<Expr> {
        let is_utf8 = self.parse_unsigned_integer()? == 8;
        let digits = match self.peek() {
            Some(Token::Number(number)) if is_utf8 => number.strip_prefix("0x"),
            _ => None,
        };
        let digits = digits.ok_or_else(|| self.build_unexpected_token_error("UTF-8 in hex digits"))?;
        self.advance();
        Expr::call("unhex", vec![Expr::literal(Value::Text(digits.as_bytes().to_vec().into()))])?.cast(Type::String)
    }

    fn parse_cast_type(&mut self) -> Result<Type> {
        self.expect("as")?;
        let ty = Type::parse(self)?;
        if self.is_at("format") {
            let error = usage!("FORMAT in a cast is not supported").hint("use date_format, to_date or unix_timestamp");
            return Err(error.with_statement_offset(Some(self.offset())));
        }
        // As in Hive, `decimal` without a precision is `decimal(10,0)` in a cast.
        Ok(if ty == Type::UNBOUNDED_DECIMAL { Type::Decimal(Some((10, 0))) } else { ty })
    }

    fn is_at_interval_unit(&self) -> bool {
        INTERVAL_UNITS.iter().any(|(word, ..)| self.is_at(word) || self.is_at(&format!("{word}s")))
    }

    /// Parses the unit after an interval's `count`. The result is a call of `interval months` or `interval seconds`.
    fn parse_interval_unit(&mut self, count: Expr) -> Result<Expr> {
        for (words, name, ty) in [
            (["year", "to", "month"], "interval months", Type::YearMonthInterval),
            (["day", "to", "second"], "interval seconds", Type::DayTimeInterval),
        ] {
            if let ExprKind::Literal(Value::Text(text)) = &count.kind
                && self.consume_sequence(&words)
            {
                let amount = parse_interval(text, ty).map_err(hpipe_core::error::Error::into_usage)?;
                return Expr::call(name, vec![Expr::literal(amount)]);
            }
        }
        let unit =
            INTERVAL_UNITS.into_iter().find(|(word, ..)| self.consume(word) || self.consume(&format!("{word}s")));
        let (_, base_unit, factor) = match unit {
            Some(unit) if !self.is_at("to") => unit,
            _ => return Err(self.build_unexpected_token_error("a unit such as DAY, YEAR TO MONTH or DAY TO SECOND")),
        };
        let count = if base_unit == "months" || factor > 1 {
            count.cast(Type::BigInt)?
        } else {
            count.cast(Type::UNBOUNDED_DECIMAL)?
        };
        Expr::call(
            &format!("interval {base_unit}"),
            vec![Expr::call("*", vec![count, Expr::literal(Value::Int(factor))])?],
        )
    }

    /// Parses a CASE expression, after its keyword, into `case(condition, result, ..., else_result)`.
    fn parse_case(&mut self) -> Result<Expr> {
        let mut subject = None;
        if !self.consume("when") {
            subject = Some(self.parse_expression()?);
            self.expect("when")?;
        }
        let mut operands = Vec::new();
        let mut node_count = 0;
        // `Expr::call` rejects a tree above `MAX_NODES`; this check only avoids building all of it first.
        while node_count <= MAX_NODES && (operands.is_empty() || self.consume("when")) {
            let mut condition = self.parse_expression()?;
            if let Some(subject) = &subject {
                condition = Expr::call("=", vec![subject.clone(), condition])?;
            }
            self.expect("then")?;
            node_count += condition.node_count;
            operands.extend([condition, self.parse_expression()?]);
        }
        operands.push(if self.consume("else") { self.parse_expression()? } else { Expr::literal(Value::Null) });
        let case = Expr::call("case", operands)?;
        self.expect("end")?;
        Ok(case)
    }
}

/// Returns the seed for a `rand()` call that has no argument. The first call in a process gets 0, and each later one a
/// different seed, so that their values are independent but reproducible.
fn next_random_seed() -> i64 {
    static CALL_COUNT: AtomicU64 = AtomicU64::new(0);
    // Java's generator gives similar first values for similar seeds, so the seeds are spread over its 48-bit state.
    (CALL_COUNT.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 16) as i64
}
