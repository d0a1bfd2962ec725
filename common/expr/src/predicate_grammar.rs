//! The grammar of the predicates that follow their subject, such as IS NULL, IN and LIKE ANY.

use hpipe_core::error::Result;
use hpipe_core::syntax::Parser;
use hpipe_core::value::Value;

use crate::grammar::{COMPARE, ExpressionGrammar};
use crate::tree::{Expr, ExprKind};

/// The call for `subject OPERATOR ANY (query)`. Its arguments are the subject, the operator's name and the query.
pub const ANY_SUBQUERY_CALL: &str = "any subquery";

/// Each comparison with its negation.
const COMPARISONS: [(&str, &str); 6] = [("=", "!="), ("!=", "="), ("<", ">="), ("<=", ">"), (">", "<="), (">=", "<")];

#[easy_ext::ext(PredicateGrammar)]
pub(crate) impl Parser<'_> {
    /// Parses `ANY`, `SOME` or `ALL` and a query, if they follow the comparison `operator`.
    fn parse_quantified_query(&mut self, subject: &Expr, operator: &str) -> Result<Option<Expr>> {
        let start = self.checkpoint();
        if let Some(&(_, negation)) = COMPARISONS.iter().find(|(name, _)| *name == operator)
            && let Some(quantifier) = self.consume_any(&["any", "some", "all"])
            && let Some(query) = self.skip_subquery()?
        {
            let is_all = quantifier == "all";
            let is_any_true = match if is_all { negation } else { operator } {
                "=" => Expr::call("in subquery", vec![subject.clone(), query]),
                operator => {
                    let operator = Expr::literal(Value::Text(operator.as_bytes().to_vec().into()));
                    Expr::call(ANY_SUBQUERY_CALL, vec![subject.clone(), operator, query])
                }
            }?;
            return if is_all { Expr::call("not", vec![is_any_true]) } else { Ok(is_any_true) }.map(Some);
        }
        self.rewind(start);
        Ok(None)
    }

    /// Parses the predicate after `subject`: `IS [NOT] ...`, or `[NOT]` IN, BETWEEN, LIKE, RLIKE or REGEXP.
    #[inline(never)]
    fn parse_predicate(&mut self, subject: Expr) -> Result<Expr> {
        let has_is_keyword = self.consume("is");
        let mut is_negated = self.consume("not");
        let predicate = if has_is_keyword && self.consume_sequence(&["distinct", "from"]) {
            is_negated ^= true;
            Expr::call("<=>", vec![subject, self.parse_expression_above(COMPARE)?])
        } else if has_is_keyword {
            match self.consume_any(&["null", "true", "false"]) {
                Some("null") => Expr::call("isnull", vec![subject]),
                Some(word) => Expr::call("<=>", vec![subject, Expr::literal(Value::Boolean(word == "true"))]),
                None => Err(self.build_unexpected_token_error("NULL, TRUE or FALSE")),
            }
        } else if self.consume("in") {
            match self.skip_subquery()? {
                Some(query) => Expr::call("in subquery", vec![subject, query]),
                None => Expr::call(
                    "in",
                    [
                        vec![subject],
                        self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_expression))?,
                    ]
                    .concat(),
                ),
            }
        } else if self.consume("between") {
            let lower_bound = Expr::call(">=", vec![subject.clone(), self.parse_expression_above(COMPARE)?])?;
            self.expect("and")?;
            Expr::call(
                "and",
                vec![lower_bound, Expr::call("<=", vec![subject, self.parse_expression_above(COMPARE)?])?],
            )
        } else {
            let name = self
                .consume_any(&["like", "rlike", "regexp"])
                .ok_or_else(|| self.build_unexpected_token_error("IN, BETWEEN, LIKE or RLIKE"))?;
            match ["any", "all"].into_iter().find(|word| self.is_at_sequence(&[word, "("]) && self.consume(word)) {
                Some(quantifier) => {
                    let patterns =
                        self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_expression))?;
                    let matches = patterns.into_iter().map(|pattern| Expr::call(name, vec![subject.clone(), pattern]));
                    Expr::call(if quantifier == "any" { "or" } else { "and" }, matches.collect::<Result<_>>()?)
                }
                None => Expr::call(name, vec![subject, self.parse_expression_above(COMPARE)?]),
            }
        }?;
        if is_negated { Expr::call("not", vec![predicate]) } else { Ok(predicate) }
    }

    /// Skips a parenthesized query and records its checkpoint, from which the statement grammar parses it later.
    fn skip_subquery(&mut self) -> Result<Option<Expr>> {
        if !self.is_script || !["select", "with", "from"].iter().any(|word| self.is_at_sequence(&["(", word])) {
            return Ok(None);
        }
        let offset = Some(self.offset());
        let start = self.parse_parenthesized(|parser| {
            let (start, mut depth) = (parser.checkpoint(), 0);
            while parser.peek().is_some() && (depth > 0 || !parser.is_at(")")) {
                depth += i32::from(parser.is_at("(")) - i32::from(parser.is_at(")"));
                parser.advance();
            }
            Ok(start)
        })?;
        let mut query = Expr::leaf(ExprKind::Subquery(start));
        query.offset = offset;
        Ok(Some(query))
    }
}
