//! The grammar of the OVER clause, and of the ORDER BY keys that it shares with queries.

use hpipe_core::error::Result;
use hpipe_core::syntax::{Parser, Token};
use hpipe_core::usage;
use hpipe_core::value::Value;

use crate::grammar::ExpressionGrammar;
use crate::tree::{Expr, ExprKind, SortDirection, Window, WindowFrame};

#[easy_ext::ext(WindowGrammar)]
pub impl Parser<'_> {
    /// Parses the optional `WITHIN GROUP (ORDER BY key)` after `call`, and makes the key its first argument.
    fn parse_within_group(&mut self, call: Expr) -> Result<Expr> {
        if !self.consume_sequence(&["within", "group"]) {
            return Ok(call);
        }
        let (key, direction) = self.parse_parenthesized(|parser| {
            parser.expect("order")?;
            parser.expect("by")?;
            parser.parse_order_key()
        })?;
        match (call.call_name(), &call.children[..]) {
            (Some(name @ ("percentile_cont" | "percentile_disc")), [fraction]) => {
                // The descending order of the values is the ascending order of their negations.
                let apply_direction = |value: Expr| {
                    if direction.descending {
                        Expr::call("-", vec![Expr::literal(Value::Double(0.0)), value])
                    } else {
                        Ok(value)
                    }
                };
                apply_direction(
                    self.parse_over_clause(Expr::call(name, vec![apply_direction(key)?, fraction.clone()])?)?,
                )
            }
            _ => Err(usage!("WITHIN GROUP is supported only for percentile_cont and percentile_disc of one argument")),
        }
    }

    /// Parses the optional IGNORE NULLS or RESPECT NULLS, and applies it to `call`.
    fn parse_null_treatment(&mut self, call: &mut Expr) -> Result<()> {
        if self.consume_sequence(&["ignore", "nulls"]) {
            let name = call.call_name().unwrap_or_default();
            if !matches!(name, "first" | "last" | "first_value" | "last_value") || call.children.len() != 1 {
                return Err(usage!("IGNORE NULLS is supported only for first_value and last_value of one argument"));
            }
            call.children.push(Expr::literal(Value::Boolean(true)));
        } else {
            self.consume_sequence(&["respect", "nulls"]);
        }
        Ok(())
    }

    /// Parses the optional null treatment and the optional OVER clause after `call`.
    fn parse_over_clause(&mut self, mut call: Expr) -> Result<Expr> {
        self.parse_null_treatment(&mut call)?;
        if !self.consume("over") {
            return Ok(call);
        }
        let (window, window_keys) = self.parse_window()?;
        Expr::new(ExprKind::Window(window), [vec![call], window_keys].concat())
    }

    /// Parses a window name or specification. The returned expressions are the PARTITION BY keys, then the ORDER BY
    /// keys.
    fn parse_window(&mut self) -> Result<(Window, Vec<Expr>)> {
        if !self.is_at("(") {
            return Ok((Window { base: Some(self.parse_identifier()?), ..Window::default() }, Vec::new()));
        }
        self.parse_parenthesized(|parser| {
            let has_no_base =
                parser.is_at_any(&[")", "partition", "distribute", "cluster", "order", "sort", "rows", "range"]);
            let base = (!has_no_base).then(|| parser.parse_identifier()).transpose()?;
            let partition_keyword =
                ["partition", "distribute", "cluster"].into_iter().find(|word| parser.consume_sequence(&[word, "by"]));
            let partition_keys = if partition_keyword.is_some() {
                parser.parse_comma_separated(Self::parse_expression)?
            } else {
                Vec::new()
            };
            let order = match partition_keyword {
                Some("cluster") => partition_keys.iter().map(|key| (key.clone(), SortDirection::default())).collect(),
                _ if parser.consume_sequence(&["order", "by"]) || parser.consume_sequence(&["sort", "by"]) => {
                    parser.parse_comma_separated(Self::parse_order_key)?
                }
                _ => Vec::new(),
            };
            let (order_keys, order): (Vec<_>, Vec<_>) = order.into_iter().unzip();
            let frame =
                parser.consume_any(&["rows", "range"]).map(|unit| parser.parse_frame(unit == "range")).transpose()?;
            Ok((Window { base, order, frame }, [partition_keys, order_keys].concat()))
        })
    }

    fn parse_order_key(&mut self) -> Result<(Expr, SortDirection)> {
        let expr = self.parse_expression()?;
        let descending = self.consume_any(&["asc", "desc"]) == Some("desc");
        let nulls_first = ["first", "last"]
            .into_iter()
            .find(|keyword| self.consume_sequence(&["nulls", keyword]))
            .map(|keyword| keyword == "first");
        Ok((expr, SortDirection { descending, nulls_first }))
    }

    fn parse_frame(&mut self, is_range: bool) -> Result<WindowFrame> {
        let has_end = self.consume("between");
        let start = self.parse_frame_bound("preceding")?;
        let end = if has_end {
            self.expect("and")?;
            self.parse_frame_bound("following")?
        } else {
            Some(0)
        };
        if start.zip(end).is_some_and(|(start, end)| start > end) {
            return Err(usage!("the frame ends before it starts").with_statement_offset(Some(self.offset())));
        }
        Ok(WindowFrame { is_range, start, end })
    }

    /// Parses one bound of a frame into its offset from the current row, or `None` for UNBOUNDED. `unbounded_keyword`
    /// is the only keyword that may follow UNBOUNDED in this bound.
    fn parse_frame_bound(&mut self, unbounded_keyword: &str) -> Result<Option<i64>> {
        if self.consume("unbounded") {
            self.expect(unbounded_keyword)?;
            return Ok(None);
        }
        if self.consume_sequence(&["current", "row"]) {
            return Ok(Some(0));
        }
        if self.is_at("interval") {
            let error = usage!("an INTERVAL as a frame bound is not supported");
            let error = error.hint("order by unix_timestamp(x) or datediff(x, '1970-01-01'), and give a number");
            return Err(error.with_statement_offset(Some(self.offset())));
        }
        let distance = self.parse_unsigned_integer()?.min(i64::MAX as u64 / 2) as i64;
        let direction = self
            .consume_any(&["preceding", "following"])
            .ok_or_else(|| self.build_unexpected_token_error("PRECEDING or FOLLOWING"))?;
        Ok(Some(if direction == "preceding" { -distance } else { distance }))
    }

    fn parse_unsigned_integer(&mut self) -> Result<u64> {
        let integer = if let Some(Token::Number(digits)) = self.peek() { digits.parse().ok() } else { None };
        integer.ok_or_else(|| self.build_unexpected_token_error("a non-negative integer")).inspect(|_| self.advance())
    }
}
