//! Table-generating functions, which produce any number of rows from each input row.

use super::HIVE_VARIANT_SUFFIX;
use super::json::NumberStyle;
use std::rc::Rc;

use bstr::ByteSlice;
use hpipe_core::error::Result;
use hpipe_core::row::Column;
use hpipe_core::usage;
use hpipe_core::value::{Type, Value, Vector};

use super::collections::{get_element_types, interleave_rows, unify_arguments};
use super::definition::Parameter::{self, Any, Array, Integer, Map, Text, Variadic};
use super::definition::{Description, coerce_arguments};
use super::json::{JsonPrinter, find_member};
use super::url::get_url_component;
use crate::bind::Binder;
use crate::call::Call;
use crate::chunk::{Chunk, EvalResult};
use crate::eval::BoundExpr;
use crate::tree::Expr;
use crate::typing::TypedExpr;

type BindFn = fn(Vec<TypedExpr>) -> Result<Generator>;

pub static GENERATORS: [(Description, &[Parameter], BindFn); 6] = [
    (
        Description::new(
            "explode",
            "a row for each element of an array, or each key and value of a map",
            ("explode(array('a', 'b'))", "a; b"),
        ),
        &[Any],
        bind_explode,
    ),
    (
        Description::new(
            "posexplode",
            "a row for each element of an array, with its 0-based position",
            ("posexplode(array('a', 'b'))", "0 a; 1 b"),
        ),
        &[Array],
        |arguments| {
            let columns = vec![("pos".into(), Type::Int), ("val".into(), get_element_types(&arguments[0])[0])];
            Ok(Generator::new(arguments, columns, |_, arguments| {
                let mut rows = list_item_rows(&arguments[0]);
                let positions = (0..arguments[0].len()).flat_map(|row| 0..arguments[0].get_items(row).len() as i64);
                rows.columns.insert(0, Vector::new(positions.collect(), Vec::new()));
                Ok(rows)
            }))
        },
    ),
    (
        Description::new(
            "inline",
            "a row for each struct of an array, with a column for each field",
            ("inline(array(struct(1, 'a'), struct(2, 'b')))", "1 a; 2 b"),
        ),
        &[Array],
        |arguments| {
            let Type::Struct(fields) = get_element_types(&arguments[0])[0] else {
                return Err(usage!("inline needs an array of structs"));
            };
            Ok(Generator::new(
                arguments,
                fields.iter().map(|&(name, ty)| (name.into(), ty)).collect(),
                |_, arguments| {
                    let rows = list_item_rows(&arguments[0]);
                    let columns = (0..fields.len()).map(|field_index| rows.columns[0].get_field(field_index)).collect();
                    Ok(GeneratedRows { columns, ..rows })
                },
            ))
        },
    ),
    (
        Description::new(
            "stack",
            "distributes the remaining arguments over N rows",
            ("stack(2, 'a', 1, 'b', 2)", "a 1; b 2"),
        ),
        &[Integer, Any, Variadic],
        bind_stack,
    ),
    (
        Description::new(
            "json_tuple",
            "one row with the values of the named keys of a JSON object",
            ("json_tuple('{\"a\":1,\"b\":\"x\"}', 'b', 'a')", "x 1"),
        ),
        &[Text, Text, Variadic],
        |arguments| Ok(build_tuple_generator(arguments, |call| extract_json_members(call, NumberStyle::Original))),
    ),
    (
        Description::new(
            "parse_url_tuple",
            "one row with the named components of a URL",
            ("parse_url_tuple('http://a.org/p?k=1', 'HOST', 'QUERY:k')", "a.org 1"),
        ),
        &[Text, Text, Variadic],
        |arguments| {
            Ok(build_tuple_generator(arguments, |call| {
                generate_tuples(call, |_, url, components, values| {
                    for (value, &component) in values.iter_mut().zip(components) {
                        let (component, key) =
                            component.split_once_str(":").map_or((component, None), |(name, key)| (name, Some(key)));
                        *value = get_url_component(url, component, key)?;
                    }
                    Ok(())
                })
            }))
        },
    ),
];

fn bind_hive_json_tuple(arguments: Vec<TypedExpr>) -> Result<Generator> {
    Ok(build_tuple_generator(arguments, |call| extract_json_members(call, NumberStyle::Java)))
}

fn extract_json_members<'a>(call: &Call<'a, '_>, number_style: NumberStyle) -> EvalResult<GeneratedRows<'a>> {
    let mut printer = JsonPrinter::new(call, number_style);
    let mut documents = call.chunk.documents.borrow_mut();
    generate_tuples(call, |row, text, names, values| {
        let members = documents.parse(call.chunk.rows[row], text)?.map_or_default(|(_, members)| members);
        for (value, name) in values.iter_mut().zip(names) {
            *value = find_member(members, name).and_then(|member| printer.format_unquoted(member));
        }
        Ok(())
    })
}

/// The rows generated from one chunk.
pub struct GeneratedRows<'a> {
    /// For each generated row, the index of its input row in the chunk.
    pub source_indices: Vec<u32>,
    pub columns: Vec<Vector<'a>>,
}

/// Receives the arguments too, with each one of a nested type as a `NestedVector`.
type GenerateFn = Box<dyn for<'a> Fn(&Call<'a, '_>, &[Rc<Vector<'a>>]) -> EvalResult<GeneratedRows<'a>> + Send + Sync>;

pub struct Generator {
    pub columns: Vec<Column>,
    arguments: Vec<BoundExpr>,
    argument_types: Vec<Type>,
    generate: GenerateFn,
    /// Whether an input row that generates no rows produces one row of NULLs instead.
    is_outer: bool,
}

impl Generator {
    /// Looks up `name`, which may have the suffix `_outer`, and then `HIVE_VARIANT_SUFFIX`.
    fn find(name: &str) -> Option<(&'static [Parameter], BindFn)> {
        let base_name = name.trim_suffix(HIVE_VARIANT_SUFFIX).trim_suffix("_outer");
        let &(_, parameters, bind) = GENERATORS.iter().find(|(description, ..)| description.has_name(base_name))?;
        let is_hive_json_tuple = base_name == "json_tuple" && name.ends_with(HIVE_VARIANT_SUFFIX);
        Some((parameters, if is_hive_json_tuple { bind_hive_json_tuple } else { bind }))
    }

    pub fn is_generator_name(name: &str) -> bool {
        Self::find(name).is_some()
    }

    /// Returns `None` if `expr` is not a call of a table-generating function.
    pub fn bind(expr: &Expr, binder: &mut Binder) -> Result<Option<Self>> {
        let Some((name, (parameters, bind))) = expr.call_name().and_then(|name| Some((name, Self::find(name)?))) else {
            return Ok(None);
        };
        let name = name.trim_suffix(HIVE_VARIANT_SUFFIX);
        let arguments = expr.children.iter().map(|argument| binder.bind(argument)).collect::<Result<_>>()?;
        let generator = coerce_arguments(name, parameters, arguments)
            .and_then(bind)
            .map_err(|error| error.with_statement_offset(expr.offset))?;
        Ok(Some(Self { is_outer: name.ends_with("_outer"), ..generator }))
    }

    fn new(
        arguments: Vec<TypedExpr>,
        columns: Vec<(String, Type)>,
        generate: impl for<'a> Fn(&Call<'a, '_>, &[Rc<Vector<'a>>]) -> EvalResult<GeneratedRows<'a>> + Send + Sync + 'static,
    ) -> Self {
        let columns = columns.into_iter().map(|(name, ty)| Column::named(name, Some(ty))).collect();
        Self {
            columns,
            argument_types: arguments.iter().map(|argument| argument.kind.ty()).collect(),
            arguments: arguments.into_iter().map(|argument| argument.with_parsed_items().expr).collect(),
            generate: Box::new(generate),
            is_outer: false,
        }
    }

    pub fn evaluate<'a>(&self, chunk: &Chunk<'a, '_>) -> EvalResult<GeneratedRows<'a>> {
        let arguments: Vec<Rc<Vector>> =
            self.arguments.iter().map(|argument| argument.evaluate(chunk)).collect::<EvalResult<_>>()?;
        let call = Call { chunk, arguments: &arguments };
        let generated = (self.generate)(&call, &call.read_arguments(&self.argument_types)?)?;
        if !self.is_outer {
            return Ok(generated);
        }
        let mut output_rows = Vec::new();
        let mut generated_sources = generated.source_indices.iter().enumerate().peekable();
        for source_index in 0..chunk.len() as u32 {
            let initial_len = output_rows.len();
            while let Some((row, _)) = generated_sources.next_if(|(_, row_source)| **row_source == source_index) {
                output_rows.push((source_index, Some(row)));
            }
            if output_rows.len() == initial_len {
                output_rows.push((source_index, None));
            }
        }
        let pad_column = |values: &Vector<'a>| values.gather_optional(output_rows.iter().map(|&(_, row)| row));
        Ok(GeneratedRows {
            columns: generated.columns.iter().map(pad_column).collect(),
            source_indices: output_rows.iter().map(|(source_index, _)| *source_index).collect(),
        })
    }
}

/// Returns a row for each item of `collections`, with a column for each child.
fn list_item_rows<'a>(collections: &Vector<'a>) -> GeneratedRows<'a> {
    let (items, ranges) = collections.list_items();
    let mut source_indices = Vec::with_capacity(items.len());
    (0..).zip(ranges).for_each(|(row, range)| source_indices.resize(range.end as usize, row));
    let columns = collections.as_nested().children.iter().map(|child| child.gather(&items)).collect();
    GeneratedRows { source_indices, columns }
}

/// Builds a generator with a string column for each argument after the first.
fn build_tuple_generator(
    arguments: Vec<TypedExpr>,
    generate: for<'a> fn(&Call<'a, '_>) -> EvalResult<GeneratedRows<'a>>,
) -> Generator {
    let columns = (0..arguments.len() - 1).map(|index| (format!("c{index}"), Type::String)).collect();
    Generator::new(arguments, columns, move |call, _| generate(call))
}

/// Generates one row for each input row. `extract` receives the row's index, its first argument and its other arguments,
/// and assigns the values. They are all NULL if the first argument is NULL, or is malformed under `--lenient`.
#[inline(always)]
fn generate_tuples<'a>(
    call: &Call<'a, '_>,
    mut extract: impl FnMut(usize, &'a [u8], &[&'a [u8]], &mut [Option<&'a [u8]>]) -> Result<()>,
) -> EvalResult<GeneratedRows<'a>> {
    let (row_count, column_count) = (call.chunk.len(), call.arguments.len() - 1);
    let arguments = Vec::from_iter((0..=column_count).map(|index| call.text_argument(index)));
    let (mut values, mut names) = (vec![None; row_count * column_count], Vec::new());
    for (row, row_values) in
        values.chunks_mut(column_count).enumerate().filter(|(row, _)| !call.arguments[0].is_null(*row))
    {
        names.clear();
        names.extend(arguments[1..].iter().map(|texts| texts[row]));
        if let Err(error) = extract(row, arguments[0][row], &names, row_values) {
            call.null_if_lenient(row, error).map_err(|error| call.chunk.row_error(row, error))?;
        }
    }
    let build_column = |index| Vector::from_options(values.chunks(column_count).map(|row| row[index]).collect());
    Ok(GeneratedRows {
        source_indices: (0..row_count as u32).collect(),
        columns: (0..column_count).map(build_column).collect(),
    })
}

fn bind_explode(arguments: Vec<TypedExpr>) -> Result<Generator> {
    let is_map = matches!(arguments[0].kind.ty(), Type::Map(_));
    let arguments = coerce_arguments("explode", if is_map { &[Map] } else { &[Array] }, arguments)?;
    let [key_type, value_type] = get_element_types(&arguments[0]);
    let columns = if is_map {
        vec![("key".into(), key_type), ("value".into(), value_type)]
    } else {
        vec![("col".into(), value_type)]
    };
    Ok(Generator::new(arguments, columns, |_, arguments| Ok(list_item_rows(&arguments[0]))))
}

fn bind_stack(mut arguments: Vec<TypedExpr>) -> Result<Generator> {
    let Some(&Value::Int(row_count @ 1..=100_000)) = arguments.remove(0).as_constant() else {
        return Err(usage!("stack needs a constant number of rows, from 1 to 100000"));
    };
    let row_count = row_count as usize;
    let column_count = arguments.len().div_ceil(row_count);
    let mut arguments_by_column: Vec<Vec<TypedExpr>> = (0..column_count).map(|_| Vec::new()).collect();
    for (index, argument) in arguments.into_iter().enumerate() {
        arguments_by_column[index % column_count].push(argument);
    }
    let (mut arguments, mut columns) = (Vec::new(), Vec::new());
    for (index, mut column) in arguments_by_column.into_iter().enumerate() {
        column.resize_with(row_count, || TypedExpr::constant(Value::Null));
        let (column, ty) = unify_arguments(column)?;
        arguments.extend(column);
        columns.push((format!("col{index}"), ty));
    }
    let types = Vec::from_iter(columns.iter().map(|&(_, ty)| ty));
    Ok(Generator::new(arguments, columns, move |call, arguments| {
        let columns =
            types.iter().zip(arguments.chunks(row_count)).map(|(&ty, cells)| interleave_rows(call, ty, cells));
        let source_indices = (0..call.chunk.len() as u32).flat_map(|row| std::iter::repeat_n(row, row_count));
        Ok(GeneratedRows { source_indices: source_indices.collect(), columns: columns.collect() })
    }))
}
