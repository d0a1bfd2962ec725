//! Unbound WHERE conditions and SELECT lists.

use hpipe_core::error::Result;
use hpipe_core::row::Schema;
use hpipe_core::usage;
use hpipe_core::value::Value;
use hpipe_expr::{Binder, Expr, ExprKind, STAR_REPLACE_CALL, SelectItem, parse_expression, parse_select_items};
use hpipe_storage::input::BucketSample;
use serde::{Deserialize, Serialize};

/// An unbound filter and projection. The conditions are combined with AND, and the columns of the select lists are
/// concatenated.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Query {
    pub conditions: Vec<SelectItem>,
    pub select_lists: Vec<SelectList>,
    pub sample: Option<BucketSample>,
    /// Whether the field count of the first row is enforced on every row, if the input schema is inexact.
    pub has_fixed_column_count: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SelectList {
    /// The list's source text, or `None` if the planner generated the list.
    pub source_text: Option<String>,
    pub items: Vec<SelectItem>,
}

pub fn parse_conditions(conditions: &[String], option: &str) -> Result<Vec<SelectItem>> {
    let parse = |text: &String| parse_expression(text).map(|expr| SelectItem::new(expr, None, text));
    conditions.iter().map(parse).collect::<Result<_>>().map_err(|error| error.context(option))
}

impl Query {
    pub fn parse(conditions: &[String], lists: &[String]) -> Result<Self> {
        let parse_list =
            |text: &String| Ok(SelectList { items: parse_list_items(text)?, source_text: Some(text.clone()) });
        let conditions = parse_conditions(conditions, "--where")?;
        let lists = lists.iter().map(parse_list).collect::<Result<_>>().map_err(|error| error.context("--select"))?;
        Ok(Self { conditions, select_lists: lists, ..Self::default() })
    }

    pub fn from_items(items: Vec<SelectItem>) -> Self {
        Self { select_lists: vec![SelectList { source_text: None, items }], ..Self::default() }
    }

    pub fn from_conditions(conditions: Vec<SelectItem>) -> Self {
        Self { conditions, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty() && self.select_lists.is_empty() && self.sample.is_none()
    }

    pub fn combine_conditions(&self) -> Result<Option<Expr>> {
        Expr::conjunction(self.conditions.iter().map(|condition| condition.expr.clone()).collect())
            .map_err(|error| error.context("--where"))
    }

    pub fn items(&self) -> impl Iterator<Item = &SelectItem> {
        self.select_lists.iter().flat_map(|list| &list.items)
    }

    pub fn has_windows(&self) -> bool {
        self.items().flat_map(|item| item.expr.walk()).any(|subexpr| matches!(subexpr.kind, ExprKind::Window(_)))
    }

    /// Whether any expression depends on row ordinals, which an earlier filter would change.
    pub fn needs_row_ordinals(&self) -> bool {
        self.items()
            .chain(&self.conditions)
            .flat_map(|item| item.expr.walk())
            .any(|subexpr| subexpr.call_name() == Some("rand"))
    }

    /// Whether `downstream` can be merged into this query. This query must have no select list, so that column names
    /// resolve to the same columns in both.
    pub fn can_merge(&self, downstream: &Self) -> bool {
        self.select_lists.is_empty()
            && !downstream.has_windows()
            && (self.is_empty() || (downstream.sample.is_none() && !downstream.needs_row_ordinals()))
    }

    pub fn merge(&mut self, downstream: Self) {
        self.conditions.extend(downstream.conditions);
        self.select_lists = downstream.select_lists;
        self.sample = self.sample.or(downstream.sample);
        self.has_fixed_column_count = downstream.has_fixed_column_count;
    }

    /// Excludes the column `name` from every `*`. If `applies_without_list` is set, it is also excluded from the output
    /// of a query that has no select list.
    pub fn exclude_column(&mut self, name: &str, applies_without_list: bool) {
        if self.select_lists.is_empty() && applies_without_list {
            self.select_lists =
                Self::from_items(vec![SelectItem::new(Expr::leaf(ExprKind::Star), None, "*")]).select_lists;
        }
        let items = self.select_lists.iter_mut().flat_map(|list| &mut list.items);
        for item in items.filter(|item| item.expr.kind == ExprKind::Star) {
            item.expr.children.push(Expr::leaf(ExprKind::Column(name.into())));
        }
    }

    /// Returns the select items with column numbers resolved and `* except` and `* replace` expanded. A bare `*` is also expanded if
    /// `expands_bare_star`. Also returns whether any `*` was expanded, in which case rows must have exactly the
    /// schema's columns.
    pub fn expand_items(&self, binder: &Binder, expands_bare_star: bool) -> Result<(Vec<SelectItem>, bool)> {
        let input_schema = &binder.projection.format.schema;
        let mut items = Vec::new();
        let mut has_expanded_star = false;
        for list in &self.select_lists {
            has_expanded_star |=
                list.source_text.is_some() && list.items.iter().any(|item| item.source_text.ends_with('-'));
            for item in if list.source_text.is_some() {
                resolve_column_numbers(&list.items, binder)?
            } else {
                list.items.clone()
            } {
                if item.expr.kind != ExprKind::Star
                    || (item.expr.children.is_empty() && !expands_bare_star)
                    || input_schema.has_no_rows
                {
                    items.push(item);
                    continue;
                }
                items.extend(expand_star(&item.expr, binder)?);
                has_expanded_star = true;
            }
        }
        if items.is_empty() { Err(usage!("no column is left to select")) } else { Ok((items, has_expanded_star)) }
    }
}

fn expand_star(star: &Expr, binder: &Binder) -> Result<Vec<SelectItem>> {
    let schema = &binder.projection.format.schema;
    let to_item = |column| Some(SelectItem::new(Expr::column_index(column), None, schema.name(column)));
    let mut items: Vec<_> = (0..schema.columns.len()).map(to_item).collect();
    for modifier in &star.children {
        let (target, replacement) = match &modifier.children[..] {
            [target, replacement] if modifier.call_name() == Some(STAR_REPLACE_CALL) => (target, Some(replacement)),
            _ => (modifier, None),
        };
        let column = match target.ambiguous_name.as_deref() {
            Some(number) if Schema::is_column_number(number) => {
                Some(schema.resolve_column_with_index(&binder.name_index, number)?)
            }
            _ => binder.resolve_column(target)?,
        };
        let column = column.filter(|&column| column < items.len());
        let column = column.ok_or_else(|| usage!("each EXCEPT or REPLACE item must be a column of the input"))?;
        let name = schema.name(column);
        if replacement.is_some() && items[column].as_ref().is_none_or(|item| item.alias().is_some()) {
            return Err(usage!("REPLACE names {name}, which is already excluded or replaced"));
        }
        items[column] = replacement.map(|expr| SelectItem::new(expr.clone(), Some(name.clone()), name));
    }
    Ok(items.into_iter().flatten().collect())
}

/// Parses a select list. An open range such as `3-` is not an expression, so a list that has one is split as text.
fn parse_list_items(text: &str) -> Result<Vec<SelectItem>> {
    let to_item = |range: &str| SelectItem::new(Expr::literal(Value::Null), None, range.trim());
    let items: Vec<_> = text.split(',').map(to_item).collect();
    let has_open_range = items.iter().any(|item| item.source_text.ends_with('-'));
    if has_open_range && items.iter().all(|item| parse_column_range(item, 0).is_some()) {
        Ok(items)
    } else {
        parse_select_items(text)
    }
}

/// Parses `3-5` as the column numbers 3, 4 and 5, `3-` as those from 3 to `column_count`, and `3` as the single column
/// number 3.
fn parse_column_range(item: &SelectItem, column_count: usize) -> Option<Vec<usize>> {
    let (first, last) = item.source_text.split_once('-').unwrap_or((&item.source_text, &item.source_text));
    let parse_number = |text: &str| text.trim().parse::<usize>().ok().map(|number| number.min(1 << 20));
    let first = parse_number(first)?;
    let last = if last.is_empty() { column_count.max(first) } else { parse_number(last)? };
    Some(if first <= last { (first..=last).collect() } else { (last..=first).rev().collect() })
}

/// If `list` has only numbers and ranges, such as `1,3-5`, resolves them as column numbers, like `cut -f`. In any
/// other list, such as `word, 1`, a number is a literal.
fn resolve_column_numbers(list: &[SelectItem], binder: &Binder) -> Result<Vec<SelectItem>> {
    let parse_column_range = |item| parse_column_range(item, binder.projection.format.schema.columns.len());
    let Some(ranges) = list.iter().map(parse_column_range).collect::<Option<Vec<_>>>() else {
        let is_range = |item| parse_column_range(item).is_some_and(|range| range.len() > 1);
        return match list.iter().find(|item| !item.source_text.contains(' ') && is_range(*item)) {
            Some(item) => Err(usage!(
                "{} is a column range only in a list of numbers; put it in a separate --select, or put spaces around the - to subtract",
                item.source_text
            )),
            None => Ok(list.to_vec()),
        };
    };
    let mut columns = Vec::new();
    for (item, range) in list.iter().zip(ranges) {
        for number_text in range.iter().map(usize::to_string) {
            let column = binder.projection.format.schema.resolve_column_with_index(&binder.name_index, &number_text)?;
            columns.push(SelectItem::new(Expr::column_index(column), item.alias(), number_text));
        }
    }
    Ok(columns)
}
