//! Applies `--columns` to the schema of an input.

use hpipe_core::error::{Flag, Result};
use hpipe_core::row::{Column, Schema};

/// Applies `explicit_schema`, the value of `--columns`, ignoring its partition columns. If `schema.is_exact`, the
/// explicit columns override the types of the columns with the same names; otherwise they replace all columns of
/// `schema`.
pub(super) fn apply_explicit_columns(
    mut schema: Schema,
    explicit_schema: Option<&Schema>,
    partition_columns: &[Column],
) -> Result<Schema> {
    let Some(explicit_schema) = explicit_schema else { return Ok(schema) };
    let is_partition = |column: &Column| {
        partition_columns.iter().any(|partition| column.name.as_deref().is_some_and(|name| partition.has_name(name)))
    };
    let data_columns: Vec<&Column> = explicit_schema.columns.iter().filter(|column| !is_partition(column)).collect();
    if !schema.is_exact {
        return Ok(if data_columns.is_empty() {
            schema
        } else {
            Schema { comments: schema.comments, ..Schema::exact(data_columns.into_iter().cloned().collect()) }
        });
    }
    let name_index = schema.build_name_index();
    for column in data_columns {
        let index = schema
            .resolve_column_with_index(&name_index, column.name.as_deref().unwrap_or_default())
            .map_err(|error| error.context(Flag::Columns))?;
        schema.columns[index].ty = column.ty.or(schema.columns[index].ty);
    }
    Ok(schema)
}

/// Overrides the type of each of `columns` that `explicit_schema` declares with a type.
pub(super) fn apply_explicit_types(columns: &mut [Column], explicit_schema: &Schema) {
    for column in columns {
        let name = column.name.clone().unwrap_or_default();
        column.ty = explicit_schema
            .columns
            .iter()
            .find(|explicit_column| explicit_column.has_name(&name))
            .and_then(|explicit_column| explicit_column.ty)
            .or(column.ty);
    }
}
