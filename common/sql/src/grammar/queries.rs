//! Parses queries.

use std::rc::Rc;

use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::syntax::{Parser, Token};
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_execution::join::JoinType;
use hpipe_expr::{Expr, ExprKind, ExpressionGrammar, SelectItem, SortDirection, WindowGrammar};
use hpipe_storage::format::StorageFormat;
use hpipe_storage::table::Manifest;

use super::columns::ColumnGrammar;
use super::definitions::DefinitionGrammar;
use super::group_by::GroupByGrammar;
use super::{
    Alias, CommonTableExpr, FileFormat, OrderLimit, Query, QueryBody, Select, SetOperator, TableName, TableReference,
    TableSample, Transform, unsupported_error,
};
use crate::storage_format::build_file_manifest;

/// Words that start the next clause, and so cannot be an alias.
const CLAUSE_KEYWORDS: [&str; 31] = [
    "from",
    "where",
    "group",
    "having",
    "window",
    "order",
    "sort",
    "distribute",
    "cluster",
    "limit",
    "union",
    "intersect",
    "except",
    "minus",
    "join",
    "inner",
    "cross",
    "left",
    "right",
    "full",
    "on",
    "using",
    "lateral",
    "insert",
    "select",
    "map",
    "reduce",
    "tablesample",
    "row",
    "natural",
    "recordwriter",
];
const MAX_FROM_ITEMS: usize = 200;

#[easy_ext::ext(QueryGrammar)]
pub(super) impl Parser<'_> {
    fn parse_query(&mut self) -> Result<Query> {
        let ctes = self.parse_with_clause()?;
        let first_operand = self.parse_set_operand()?;
        Ok(Query { ctes, ..self.parse_set_operations(first_operand)? })
    }

    fn parse_with_clause(&mut self) -> Result<Vec<CommonTableExpr>> {
        if !self.consume("with") {
            return Ok(Vec::new());
        }
        self.parse_comma_separated(|parser| {
            let alias = Alias {
                name: Some(parser.parse_lowercase_identifier()?),
                columns: parser.parse_optional_column_names()?,
            };
            parser.expect("as")?;
            Ok(CommonTableExpr { alias, query: Rc::new(parser.parse_parenthesized_query()?) })
        })
    }

    fn parse_parenthesized_query(&mut self) -> Result<Query> {
        self.with_depth_limit(|parser| parser.parse_parenthesized(Self::parse_query))
    }

    /// Parses the set operations that follow `first_operand`. ORDER BY and LIMIT after the last operand apply to the
    /// whole result.
    fn parse_set_operations(&mut self, first_operand: Query) -> Result<Query> {
        let mut operations = Vec::new();
        while let Some(keyword) = self.consume_any(&["union", "intersect", "except", "minus"]) {
            let join_type = match keyword {
                "union" => None,
                "intersect" => Some(JoinType::Semi),
                _ => Some(JoinType::Anti),
            };
            let is_all = self.consume_any(&["all", "distinct"]) == Some("all");
            operations.push((SetOperator { join_type, is_all }, self.parse_set_operand()?));
        }
        let Some((_, last_operand)) = operations.last_mut() else { return Ok(first_operand) };
        let order_limit = std::mem::take(&mut last_operand.order_limit);
        Ok(Query { order_limit, ..QueryBody::SetOperations(Box::new(first_operand), operations).into() })
    }

    fn parse_set_operand(&mut self) -> Result<Query> {
        let body = if self.is_at("(") {
            QueryBody::SetOperations(Box::new(self.parse_parenthesized_query()?), Vec::new())
        } else if self.consume("values") {
            QueryBody::Values(self.parse_comma_separated(|parser| {
                parser.parse_parenthesized(|parser| parser.parse_comma_separated(Self::parse_expression))
            })?)
        } else {
            let from = self.consume("from").then(|| self.parse_from_clause()).transpose()?;
            return self.parse_select(from);
        };
        Ok(Query { order_limit: self.parse_order_limit()?, ..body.into() })
    }

    /// `from` is `Some` if the FROM clause preceded SELECT.
    fn parse_select(&mut self, from: Option<TableReference>) -> Result<Query> {
        let mut select = Select { from, ..Select::default() };
        let is_select_transform = self.consume_sequence(&["select", "transform"]);
        if is_select_transform || self.consume_any(&["map", "reduce"]).is_some() {
            let parse_arguments = |parser: &mut Self| {
                parser.parse_comma_separated(|parser| Ok(SelectItem::new(parser.parse_expression_or_star()?, None, "")))
            };
            select.items =
                if is_select_transform { self.parse_parenthesized(parse_arguments) } else { parse_arguments(self) }?;
            select.transform = Some(self.parse_transform()?);
        } else {
            self.expect("select")?;
            select.is_distinct = self.consume_any(&["all", "distinct"]) == Some("distinct");
            select.items = self.parse_comma_separated(Self::parse_projection_item)?;
        }
        select.from = match select.from.take() {
            None => self.consume("from").then(|| self.parse_from_clause()).transpose()?,
            Some(source) => Some(self.parse_lateral_views(source)?),
        };
        select.where_condition = self.consume("where").then(|| self.parse_expression()).transpose()?;
        if self.consume_sequence(&["group", "by"]) {
            self.parse_group_by(&mut select)?;
        }
        select.having = self.consume("having").then(|| self.parse_expression()).transpose()?;
        select.windows = self.parse_window_clause()?;
        select.qualify = self.consume("qualify").then(|| self.parse_expression()).transpose()?;
        select.move_join_subqueries_to_filter()?;
        let order_limit = self.parse_order_limit()?;
        select.windows.extend(self.parse_window_clause()?);
        // The expression parser only records where each subquery starts, so rewind to parse each one.
        let end = self.checkpoint();
        let exprs = select.items.iter().map(|item| &item.expr);
        for subexpr in exprs
            .chain(&select.where_condition)
            .chain(&select.having)
            .chain(&select.qualify)
            .chain(order_limit.keys())
            .flat_map(Expr::walk)
        {
            if let ExprKind::Subquery(checkpoint) = subexpr.kind {
                self.rewind(checkpoint - 1);
                select.subqueries.insert(checkpoint, self.parse_parenthesized_query()?);
            }
        }
        self.rewind(end);
        Ok(Query { order_limit, ..QueryBody::Select(Box::new(select)).into() })
    }

    fn parse_projection_item(&mut self) -> Result<SelectItem> {
        let start = self.checkpoint();
        let expr = self.parse_expression_or_star()?;
        let source_text = self.text_since(start).into();
        let aliases =
            if self.is_at("as") { self.parse_aliases()? } else { Vec::from_iter(self.parse_implicit_alias()?) };
        Ok(SelectItem { expr, aliases: aliases.iter().map(|alias| alias.to_lowercase()).collect(), source_text })
    }

    fn parse_implicit_alias(&mut self) -> Result<Option<String>> {
        let is_name = matches!(self.peek(), Some(Token::Word(_) | Token::Quoted('`', _)));
        let is_join = ["anti", "semi", "outer", "asof"].iter().any(|keyword| self.is_at_sequence(&[keyword, "join"]));
        // QUALIFY is not reserved, so it is an alias if no expression follows it.
        let is_qualify = self.is_at("qualify") && !self.is_before_clause();
        (is_name && !is_join && !is_qualify && !self.is_at_any(&CLAUSE_KEYWORDS))
            .then(|| self.parse_lowercase_identifier())
            .transpose()
    }

    /// Whether the token after the current one ends a select item or a table reference.
    fn is_before_clause(&mut self) -> bool {
        let start = self.checkpoint();
        self.advance();
        let is_before_clause = self.peek().is_none() || self.is_at_any(&[",", ")"]) || self.is_at_any(&CLAUSE_KEYWORDS);
        self.rewind(start);
        is_before_clause
    }

    fn parse_transform(&mut self) -> Result<Transform> {
        let input_format = self.parse_script_format()?;
        self.expect("using")?;
        let command = self.parse_string_literal()?;
        let parse_column = |parser: &mut Self| {
            let name = parser.parse_lowercase_identifier()?;
            let has_type = matches!(parser.peek(), Some(Token::Word(_)))
                && (!parser.is_at_any(&CLAUSE_KEYWORDS) || parser.is_at_sequence(&["map", "<"]));
            Ok(Column::named(name, Some(if has_type { Type::parse(parser)? } else { Type::String })))
        };
        let columns = match self.consume("as") {
            true if self.is_at("(") => self.parse_parenthesized(|parser| parser.parse_comma_separated(parse_column))?,
            true => self.parse_comma_separated(parse_column)?,
            false => Vec::new(),
        };
        let output_format = self.parse_script_format()?;
        Ok(Transform {
            command,
            columns,
            separators: output_format.separators,
            dialects: [input_format.dialect, output_format.dialect],
        })
    }

    fn parse_script_format(&mut self) -> Result<Manifest> {
        let manifest = build_file_manifest(
            &self.parse_file_format(b'\t')?.unwrap_or(FileFormat::new(b'\t')),
            StorageFormat::Text,
        )?;
        if !manifest.format.is_text()
            || manifest.serde != Default::default()
            || self.is_at_any(&["recordreader", "recordwriter"])
        {
            return Err(unsupported_error("a script with rows that are not delimited text"));
        }
        Ok(manifest)
    }

    fn parse_window_clause(&mut self) -> Result<Vec<(String, hpipe_expr::Window, Vec<Expr>)>> {
        if !self.consume("window") {
            return Ok(Vec::new());
        }
        self.parse_comma_separated(|parser| {
            let name = parser.parse_lowercase_identifier()?;
            parser.expect("as")?;
            parser.parse_window().map(|(window, keys)| (name, window, keys))
        })
    }

    fn parse_order_limit(&mut self) -> Result<OrderLimit> {
        let mut order_limit = OrderLimit::default();
        // Hive allows parentheses around the whole key list, which then parses as a struct.
        let flatten_key_list = |key: Expr| key.into_operands("struct");
        while let Some(keyword) = ["order", "cluster", "distribute", "sort"]
            .into_iter()
            .find(|keyword| self.consume_sequence(&[keyword, "by"]))
        {
            if matches!(keyword, "order" | "sort") {
                let order = self.parse_comma_separated(Self::parse_order_key)?.into_iter();
                order_limit.sort_keys = order
                    .flat_map(|(key, direction)| flatten_key_list(key).into_iter().map(move |key| (key, direction)))
                    .collect();
                order_limit.is_total_order = keyword == "order";
                continue;
            }
            // In DISTRIBUTE BY and CLUSTER BY, an integer is a constant. Wrap each literal in `coalesce`, so that it is
            // not resolved as a column's position.
            let to_constant = |key: Expr| {
                if matches!(key.kind, ExprKind::Literal(_)) { Expr::call("coalesce", vec![key]) } else { Ok(key) }
            };
            let keys = self.parse_comma_separated(Self::parse_expression)?.into_iter().flat_map(flatten_key_list);
            order_limit.distribute_keys = keys.map(to_constant).collect::<Result<_>>()?;
            if keyword == "cluster" {
                order_limit.sort_keys =
                    order_limit.distribute_keys.iter().map(|key| (key.clone(), SortDirection::default())).collect();
            }
        }
        if self.consume("limit") {
            let first_argument = self.parse_unsigned_integer()?;
            (order_limit.offset, order_limit.limit) = match self.consume_any(&[",", "offset"]) {
                Some(",") => (first_argument, Some(self.parse_unsigned_integer()?)),
                Some(_) => (self.parse_unsigned_integer()?, Some(first_argument)),
                None => (0, Some(first_argument)),
            };
        }
        Ok(order_limit)
    }

    fn parse_from_clause(&mut self) -> Result<TableReference> {
        let mut left = self.parse_table_reference()?;
        for _ in 0..MAX_FROM_ITEMS {
            let Some(kind) = self.parse_join_type()? else { return Ok(left) };
            let sides = Box::new([left, self.parse_table_reference()?]);
            let on = self.consume("on").then(|| self.parse_expression()).transpose()?;
            let using = if self.consume("using") { self.parse_optional_column_names()? } else { Vec::new() };
            left = self.parse_lateral_views(TableReference::Join { sides, kind, on, using })?;
        }
        Err(usage!("a FROM clause supports at most {MAX_FROM_ITEMS} tables"))
    }

    fn parse_join_type(&mut self) -> Result<Option<JoinType>> {
        let join_type =
            match self.consume_any(&[",", "join", "inner", "cross", "left", "right", "full", "semi", "anti"]) {
                None => return Ok(None),
                Some("," | "join") => return Ok(Some(JoinType::Inner)),
                Some("semi") => JoinType::Semi,
                Some("anti") => JoinType::Anti,
                Some("left") if self.consume("semi") => JoinType::Semi,
                Some("left") if self.consume("anti") => JoinType::Anti,
                Some("left") => JoinType::Left,
                Some("right") => JoinType::Right,
                Some("full") => JoinType::Full,
                Some(_) => JoinType::Inner,
            };
        self.consume("outer");
        self.expect("join")?;
        Ok(Some(join_type))
    }

    fn parse_table_reference(&mut self) -> Result<TableReference> {
        let start = self.checkpoint();
        while self.consume("(") {}
        let is_query = self.is_at_any(&["select", "from", "with", "values", "map", "reduce"]);
        self.rewind(start);
        let source = if !self.is_at("(") {
            let name = self.parse_table_name()?;
            if self.is_at("(") {
                return Err(unsupported_error(format_args!("the table function {}", name.name)));
            }
            TableReference::Table(
                name,
                self.consume("tablesample").then(|| self.parse_parenthesized(Self::parse_table_sample)).transpose()?,
                self.parse_table_alias()?,
            )
        } else if is_query {
            TableReference::Query(Box::new(self.parse_parenthesized_query()?), self.parse_table_alias()?)
        } else {
            self.with_depth_limit(|parser| parser.parse_parenthesized(Self::parse_from_clause))?
        };
        self.parse_lateral_views(source)
    }

    fn parse_table_alias(&mut self) -> Result<Alias> {
        let name =
            if self.consume("as") { Some(self.parse_lowercase_identifier()?) } else { self.parse_implicit_alias()? };
        Ok(Alias { columns: if name.is_some() { self.parse_optional_column_names()? } else { Vec::new() }, name })
    }

    fn parse_table_sample(&mut self) -> Result<TableSample> {
        if !self.consume("bucket") {
            return match self.parse_unsigned_integer() {
                Ok(row_count) if self.consume("rows") => Ok(TableSample::Rows(row_count)),
                _ => Err(unsupported_error("TABLESAMPLE by percentage or byte size")),
            };
        }
        let bucket = self.parse_unsigned_integer()?;
        self.expect("out")?;
        self.expect("of")?;
        let bucket_count = self.parse_unsigned_integer()?;
        let sample = format!("{bucket}/{bucket_count}")
            .parse()
            .map_err(|_| usage!("BUCKET {bucket} OUT OF {bucket_count} is out of range"))?;
        Ok(TableSample::Bucket(
            sample,
            if self.consume("on") { self.parse_comma_separated(Self::parse_expression)? } else { Vec::new() },
        ))
    }

    fn parse_lateral_views(&mut self, mut source: TableReference) -> Result<TableReference> {
        for _ in 0..MAX_FROM_ITEMS {
            if !self.consume_sequence(&["lateral", "view"]) {
                return Ok(source);
            }
            let is_outer = self.consume("outer");
            let mut call = self.parse_expression()?;
            if is_outer && let ExprKind::Call(name) = &mut call.kind {
                name.push_str("_outer");
            }
            let name = (!self.is_at("as")).then(|| self.parse_lowercase_identifier()).transpose()?;
            let columns = if self.consume("as") {
                self.parse_comma_separated(Self::parse_lowercase_identifier)?
            } else {
                Vec::new()
            };
            source = TableReference::LateralView { input: Box::new(source), call, alias: Alias { name, columns } };
        }
        Err(usage!("a table supports at most {MAX_FROM_ITEMS} lateral views"))
    }

    /// Parses `name` or `database.name`.
    fn parse_qualified_name(&mut self) -> Result<String> {
        let name = self.parse_lowercase_identifier()?;
        Ok(if self.consume(".") { format!("{name}.{}", self.parse_lowercase_identifier()?) } else { name })
    }

    fn parse_table_name(&mut self) -> Result<TableName> {
        let offset = Some(self.offset());
        let name = self.parse_qualified_name()?;
        let (database, name) =
            name.split_once('.').map_or((None, &*name), |(database, name)| (Some(database.into()), name));
        Ok(TableName { database, name: name.into(), offset })
    }

    fn parse_lowercase_identifier(&mut self) -> Result<String> {
        self.parse_identifier().map(|name| name.to_lowercase())
    }

    fn parse_optional_column_names(&mut self) -> Result<Vec<String>> {
        let parse_name = |parser: &mut Self| {
            let name = parser.parse_lowercase_identifier()?;
            parser.parse_comment_clause()?;
            Ok(name)
        };
        if self.is_at("(") {
            self.parse_parenthesized(|parser| parser.parse_comma_separated(parse_name))
        } else {
            Ok(Vec::new())
        }
    }
}
