//! Parses GROUP BY, with ROLLUP, CUBE and GROUPING SETS.

use hpipe_core::error::Result;
use hpipe_core::syntax::Parser;
use hpipe_core::usage;
use hpipe_expr::{Expr, ExpressionGrammar};

use super::Select;

/// A CUBE of `n` keys has `2^n` grouping sets.
const MAX_CUBE_KEYS: usize = 12;
const MAX_GROUPING_SETS: usize = 1 << MAX_CUBE_KEYS;

type GroupingSets = Vec<Vec<Expr>>;

/// `keyword` is ROLLUP or CUBE. Each of `units` is included in a set entirely or not at all.
fn expand_sets(keyword: &str, units: &[Vec<Expr>]) -> Result<GroupingSets> {
    if keyword == "rollup" {
        return Ok((0..=units.len()).rev().map(|len| units[..len].concat()).collect());
    }
    if units.len() > MAX_CUBE_KEYS {
        return Err(usage!("CUBE supports at most {MAX_CUBE_KEYS} keys"));
    }
    let build_set = |excluded_mask: usize| {
        let included = (0..units.len()).filter(|index| excluded_mask >> index & 1 == 0);
        included.flat_map(|index| units[index].clone()).collect()
    };
    Ok((0..1 << units.len()).map(build_set).collect())
}

#[easy_ext::ext(GroupByGrammar)]
pub(super) impl Parser<'_> {
    fn parse_group_by(&mut self, select: &mut Select) -> Result<()> {
        // The grouping sets of a list of elements are the product of theirs.
        let (mut sets, mut has_sets) = (vec![Vec::new()], false);
        let elements = self.parse_comma_separated(|parser| match parser.parse_sets()? {
            Some(sets) => Ok((sets, true)),
            None => Ok((vec![parser.parse_key_unit()?], false)),
        })?;
        for (element_sets, is_explicit) in elements {
            has_sets |= is_explicit || element_sets[0].is_empty();
            select.group_by.extend(element_sets.concat());
            if sets.len() > 1 && sets.len() * element_sets.len() > MAX_GROUPING_SETS {
                return Err(usage!("GROUP BY supports at most {MAX_GROUPING_SETS} grouping sets"));
            }
            match &element_sets[..] {
                [keys] => sets.iter_mut().for_each(|set| set.extend(keys.clone())),
                _ => {
                    sets = sets
                        .iter()
                        .flat_map(|set| element_sets.iter().map(move |keys| [&set[..], keys].concat()))
                        .collect()
                }
            }
        }
        let suffix =
            ["rollup", "cube"].into_iter().find(|keyword| !has_sets && self.consume_sequence(&["with", keyword]));
        select.grouping_sets = match suffix {
            Some(keyword) => {
                Some(expand_sets(keyword, &Vec::from_iter(select.group_by.iter().map(|key| vec![key.clone()])))?)
            }
            None if !has_sets && self.is_at("grouping") => self.parse_sets()?,
            None => has_sets.then_some(sets),
        };
        Ok(())
    }

    /// Parses ROLLUP, CUBE or GROUPING SETS with its list, if one follows.
    fn parse_sets(&mut self) -> Result<Option<GroupingSets>> {
        if self.consume_sequence(&["grouping", "sets"]) {
            let parse_element = |parser: &mut Self| match parser.with_depth_limit(Self::parse_sets)? {
                Some(sets) => Ok(sets),
                None => Ok(vec![parser.parse_key_unit()?]),
            };
            return Ok(Some(self.parse_parenthesized(|parser| parser.parse_comma_separated(parse_element))?.concat()));
        }
        let keyword = ["rollup", "cube"]
            .into_iter()
            .find(|keyword| self.is_at_sequence(&[keyword, "("]) && self.consume(keyword));
        let parse_list = |keyword| {
            expand_sets(
                keyword,
                &self.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_key_unit))?,
            )
        };
        keyword.map(parse_list).transpose()
    }

    /// Parses one key, or a parenthesized list of any number of keys.
    fn parse_key_unit(&mut self) -> Result<Vec<Expr>> {
        if self.consume_sequence(&["(", ")"]) {
            return Ok(Vec::new());
        }
        let is_parenthesized = self.is_at("(");
        let key = self.parse_expression()?;
        Ok(if is_parenthesized { key.into_operands("struct") } else { vec![key] })
    }
}
