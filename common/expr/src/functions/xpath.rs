//! Functions that evaluate XPath 1.0 on a string of XML.

use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::json::write_string;
use hpipe_core::value::nested::write_list;
use hpipe_core::value::{Element, Type, Vector};
use sxd_xpath::nodeset::Node;
use sxd_xpath::{Context, Factory, Value, XPath};

use super::definition::Parameter::Text;
use super::definition::{Function, define_simple};
use crate::call::Call;
use crate::chunk::EvalResult;

/// The library traverses documents and expressions recursively.
const MAX_DEPTH: usize = 200;

pub const FUNCTIONS: &[Function] = &[
    define_simple(
        "xpath",
        "the text nodes or attributes that an XPath expression selects in XML",
        ("xpath('<a><b>1</b><b>2</b></a>', 'a/b/text()')", "[\"1\",\"2\"]"),
        &[Text, Text],
        Type::Array(&Type::String),
        |call| {
            evaluate_rows(call, |value| {
                let Value::Nodeset(nodes) = value else {
                    return Err(failure!("the result of the XPath expression is not a node set; use xpath_string"));
                };
                let nodes =
                    nodes.document_order().into_iter().filter(|node| !matches!(node, Node::Root(_) | Node::Element(_)));
                let mut out = Buffer::default();
                write_list(*b"[]", nodes, &mut out, |node, out| {
                    write_string(node.string_value().as_bytes(), out);
                    Ok(())
                })?;
                Ok(call.alloc_text(&*out))
            })
        },
    ),
    define_simple(
        "xpath_string",
        "an XPath expression as a string",
        ("xpath_string('<a>x</a>', 'a')", "x"),
        &[Text, Text],
        Type::String,
        |call| evaluate_rows(call, |value| Ok(call.alloc_text(value.string()))),
    ),
    define_simple(
        "xpath_boolean",
        "an XPath expression as a boolean",
        ("xpath_boolean('<a/>', 'a/b')", "false"),
        &[Text, Text],
        Type::Boolean,
        |call| evaluate_rows(call, |value| Ok(value.boolean())),
    ),
    define_simple(
        "xpath_short",
        "an XPath expression as a smallint",
        ("xpath_short('<a>2</a>', 'a')", "2"),
        &[Text, Text],
        Type::SmallInt,
        |call| evaluate_rows(call, |value| Ok(i64::from(value.number() as i32 as i16))),
    ),
    define_simple(
        "xpath_int",
        "an XPath expression as an int, or 0",
        ("xpath_int('<a>2</a>', 'a * 2')", "4"),
        &[Text, Text],
        Type::Int,
        |call| evaluate_rows(call, |value| Ok(i64::from(value.number() as i32))),
    ),
    define_simple(
        "xpath_long",
        "an XPath expression as a bigint, or 0",
        ("xpath_long('<a/>', 'count(a)')", "1"),
        &[Text, Text],
        Type::BigInt,
        |call| evaluate_rows(call, |value| Ok(value.number() as i64)),
    ),
    define_simple(
        "xpath_float",
        "an XPath expression as a float",
        ("xpath_float('<a>1.5</a>', 'a')", "1.5"),
        &[Text, Text],
        Type::Float,
        |call| evaluate_rows(call, |value| Ok(f64::from(value.number() as f32))),
    ),
    define_simple(
        "xpath_double xpath_number",
        "an XPath expression as a double",
        ("xpath_double('<a>1.5</a>', 'a')", "1.5"),
        &[Text, Text],
        Type::Double,
        |call| evaluate_rows(call, |value| Ok(value.number())),
    ),
];

fn compile_path(path: &[u8]) -> Result<XPath> {
    let text = path.to_str_lossy().replace("::", "");
    if text.split(['\'', '"']).step_by(2).any(|unquoted| unquoted.contains(':')) {
        return Err(failure!("a namespace prefix in the XPath expression {} is not supported", quote_value(path)));
    }
    let compiled =
        (text.matches(['(', '[', '-']).count() <= MAX_DEPTH).then(|| Factory::new().build(&path.to_str_lossy()).ok());
    compiled.flatten().flatten().ok_or_else(|| failure!("{} is not a valid XPath expression", quote_value(path)))
}

/// The parser starts a text node at each entity and CDATA section, and XPath has one for all adjacent text.
fn merge_text_nodes(element: sxd_document::dom::Element) {
    let mut previous: Option<sxd_document::dom::Text> = None;
    let mut merged_text = String::new();
    for child in element.children().into_iter().map(Some).chain([None]) {
        match (previous, child.and_then(|child| child.text())) {
            (Some(_), Some(text)) => {
                merged_text.push_str(text.text());
                text.remove_from_parent();
            }
            (first, next) => {
                if let Some(first) = first {
                    first.set_text(&merged_text);
                }
                (previous, merged_text) = (next, next.map_or_default(|text| text.text().into()));
            }
        }
    }
}

/// Merges text nodes, and rejects namespaces: Hive ignores them, and the library cannot.
fn normalize_document(root: Node, xml: &[u8]) -> Result<()> {
    let mut pending = vec![(root, 0)];
    while let Some((node, depth)) = pending.pop() {
        if depth > MAX_DEPTH {
            return Err(failure!("{} is nested more than {MAX_DEPTH} deep", quote_value(xml)));
        }
        if node.element().is_some_and(|element| element.name().namespace_uri().is_some()) {
            return Err(failure!("{} has an XML namespace, which is not supported", quote_value(xml)));
        }
        if let Some(element) = node.element() {
            merge_text_nodes(element);
        }
        pending.extend(node.children().into_iter().map(|child| (child, depth + 1)));
    }
    Ok(())
}

/// The result is NULL if the XML or the expression is empty.
fn evaluate_rows<'a, T: Element<'a>>(
    call: &Call<'a, '_>,
    convert: impl Fn(Value) -> Result<T>,
) -> EvalResult<Vector<'a>> {
    let (documents, paths) = (call.text_argument(0), call.text_argument(1));
    let mut last_path: Option<(&[u8], XPath)> = None;
    call.try_map_rows(|row| {
        let (xml, path) = (documents[row], paths[row]);
        if xml.is_empty() || path.is_empty() {
            return Ok(None);
        }
        let (_, compiled_path) = match last_path.take().filter(|(text, _)| *text == path) {
            Some(cached) => last_path.insert(cached),
            None => last_path.insert((path, compile_path(path)?)),
        };
        let package = sxd_document::parser::parse(&xml.to_str_lossy())
            .map_err(|_| failure!("{} is not valid XML", quote_value(xml)))?;
        let root = package.as_document().root();
        normalize_document(root.into(), xml)?;
        let value = compiled_path
            .evaluate(&Context::new(), root)
            .map_err(|error| failure!("{}: {error}", quote_value(path)))?;
        convert(value).map(Some)
    })
}
