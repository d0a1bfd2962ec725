//! The abstract syntax tree of an expression. Operators are represented as calls, so there are few node kinds.

use hpipe_core::error::Result;
use hpipe_core::syntax::Parser;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value};
use serde::{Deserialize, Serialize};

/// The name of an internal function of one condition. It is true for a row on which the condition is true or fails.
pub const TRUE_ON_ERROR_CALL: &str = "true on error";

pub(super) const MAX_NODES: usize = 500_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Expr {
    pub kind: ExprKind,
    pub children: Vec<Expr>,
    /// The column name that a literal's source text could also denote, as for `"a"` or `2024`.
    pub ambiguous_name: Option<String>,
    /// The type of a literal or of a call's result, if the front end has chosen it. Otherwise the binder infers it.
    pub result_type: Option<Type>,
    /// The byte offset of the expression in the source text.
    pub offset: Option<usize>,
    depth: usize,
    pub(super) node_count: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ExprKind {
    Literal(Value<'static>),
    Column(String),
    /// A resolved column, by zero-based index.
    ColumnIndex(usize),
    /// `*`: all columns except those listed as the node's children.
    Star,
    /// A call of a function, by lower-case name, or of an operator. `count(distinct x)` has the name `count distinct`.
    Call(String),
    Cast(Type),
    /// A field of a struct, or a column of a table. `t.*` has the name `*`.
    Field(String),
    /// A window function. The children are the call, the PARTITION BY keys, and then the ORDER BY keys.
    Window(Window),
    /// A parenthesized query, identified by the parser checkpoint at its first token.
    Subquery(usize),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// The name of the window in the query's WINDOW clause that this one extends.
    pub base: Option<String>,
    /// The direction of each ORDER BY key.
    pub order: Vec<SortDirection>,
    pub frame: Option<WindowFrame>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SortDirection {
    pub descending: bool,
    pub nulls_first: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct WindowFrame {
    /// True for RANGE, whose offsets are differences of ORDER BY values. False for ROWS.
    pub is_range: bool,
    /// The offset from the current row: negative is PRECEDING, and `None` is UNBOUNDED.
    pub start: Option<i64>,
    pub end: Option<i64>,
}

/// An entry of a select list, such as that of `--select`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SelectItem {
    pub expr: Expr,
    /// Only a table-generating function can have more than one alias.
    pub aliases: Vec<String>,
    pub source_text: String,
}

impl SelectItem {
    pub fn new(expr: Expr, alias: Option<String>, source_text: impl Into<String>) -> Self {
        Self { expr, aliases: Vec::from_iter(alias), source_text: source_text.into() }
    }

    pub fn alias(&self) -> Option<String> {
        self.aliases.first().cloned()
    }
}

impl PartialEq for Expr {
    fn eq(&self, other: &Self) -> bool {
        let is_same_kind = match (&self.kind, &other.kind) {
            (ExprKind::Column(a), ExprKind::Column(b)) | (ExprKind::Field(a), ExprKind::Field(b)) => {
                a.eq_ignore_ascii_case(b)
            }
            (a, b) => a == b,
        };
        is_same_kind && self.result_type == other.result_type && self.children == other.children
    }
}

impl Eq for Expr {}

impl std::hash::Hash for Expr {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        match &self.kind {
            ExprKind::Literal(value) => value.hash(state),
            ExprKind::Column(name) | ExprKind::Field(name) => name.to_ascii_lowercase().hash(state),
            ExprKind::ColumnIndex(index) => index.hash(state),
            ExprKind::Call(name) => name.hash(state),
            _ => {}
        }
        self.children.hash(state);
    }
}

impl Expr {
    pub fn leaf(kind: ExprKind) -> Self {
        Self {
            kind,
            children: Vec::new(),
            ambiguous_name: None,
            result_type: None,
            offset: None,
            depth: 1,
            node_count: 1,
        }
    }

    pub fn literal(value: Value<'static>) -> Self {
        Self::leaf(ExprKind::Literal(value))
    }

    /// Returns a reference to the column at the zero-based index `column`.
    pub fn column_index(column: usize) -> Self {
        Self::leaf(ExprKind::ColumnIndex(column))
    }

    pub fn new(kind: ExprKind, children: Vec<Self>) -> Result<Self> {
        let (depth, node_count) = children
            .iter()
            .fold((1, 1), |(depth, node_count), child| (depth.max(child.depth + 1), node_count + child.node_count));
        if node_count > MAX_NODES {
            return Err(usage!("the expression has more than {MAX_NODES} nodes"));
        }
        let offset = children.first().and_then(|first| first.offset);
        Parser::validate_depth(depth)?;
        Ok(Self { kind, children, ambiguous_name: None, result_type: None, offset, depth, node_count })
    }

    pub fn call(name: &str, arguments: Vec<Self>) -> Result<Self> {
        Self::new(ExprKind::Call(name.into()), arguments)
    }

    pub fn cast(self, ty: Type) -> Result<Self> {
        Self::new(ExprKind::Cast(ty), vec![self])
    }

    /// Combines `conditions` with AND. Returns `None` if `conditions` is empty.
    pub fn conjunction(mut conditions: Vec<Self>) -> Result<Option<Self>> {
        if conditions.len() > 1 { Self::call("and", conditions).map(Some) } else { Ok(conditions.pop()) }
    }

    pub fn call_name(&self) -> Option<&str> {
        if let ExprKind::Call(name) = &self.kind { Some(name) } else { None }
    }

    /// Flattens nested calls of `operator` (`and` or `or`) into a list of their operands.
    pub fn into_operands(self, operator: &str) -> Vec<Self> {
        if self.call_name() == Some(operator) {
            self.children.into_iter().flat_map(|child| child.into_operands(operator)).collect()
        } else {
            vec![self]
        }
    }

    /// Iterates over this node and its descendants in pre-order.
    pub fn walk(&self) -> impl Iterator<Item = &Self> {
        let mut stack = vec![self];
        std::iter::from_fn(move || stack.pop().inspect(|expr| stack.extend(expr.children.iter().rev())))
    }

    /// Iterates over the names of the unresolved column references.
    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.walk().filter_map(|expr| if let ExprKind::Column(name) = &expr.kind { Some(&**name) } else { None })
    }

    pub fn column_indices(&self) -> impl Iterator<Item = usize> {
        self.walk().filter_map(|expr| if let ExprKind::ColumnIndex(column) = expr.kind { Some(column) } else { None })
    }

    /// Copies the tree top-down, substituting each node for which `replace` returns `Some`. The children of a
    /// substituted node are not visited.
    pub fn rewrite(&self, replace: &mut dyn FnMut(&Self) -> Result<Option<Self>>) -> Result<Self> {
        match replace(self).map_err(|error| error.with_statement_offset(self.offset))? {
            Some(replacement) => Ok(Self { offset: self.offset.or(replacement.offset), ..replacement }),
            None => self.map_children(|child| child.rewrite(replace)),
        }
    }

    pub fn map_children(&self, mut transform: impl FnMut(&Self) -> Result<Self>) -> Result<Self> {
        let mut children = Vec::with_capacity(self.children.len());
        for child in &self.children {
            children.push(transform(child)?);
        }
        self.clone_node().with_children(children)
    }

    /// Copies this node without its children.
    #[must_use]
    pub fn clone_node(&self) -> Self {
        let Self { result_type, offset, .. } = *self;
        Self { ambiguous_name: self.ambiguous_name.clone(), result_type, offset, ..Self::leaf(self.kind.clone()) }
    }

    pub fn with_children(self, children: Vec<Self>) -> Result<Self> {
        let Self { kind, ambiguous_name, result_type, offset, .. } = self;
        let node = Self::new(kind, children)?;
        Ok(Self { ambiguous_name, result_type, offset: offset.or(node.offset), ..node })
    }
}

/// Returns the index of `item` in `items`, appending it first if it is absent.
pub fn find_or_insert<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|other| *other == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
