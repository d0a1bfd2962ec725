//! SHOW CREATE TABLE and DESCRIBE FORMATTED, which print a definition in Hive's terms.

use std::collections::BTreeMap;

use hpipe_core::error::Result;
use hpipe_core::key::Key;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::row::Column;
use hpipe_core::value::Type;
use hpipe_storage::store::format_uri;
use hpipe_storage::table::Manifest;

use crate::catalog::{CatalogEntry, ObjectName, Ownership, StoredTable};
use crate::hive_classes::HiveStorage;

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_string(text: &str) -> String {
    let escape = |character: char| match character {
        '\\' | '\'' => format!("\\{character}"),
        _ if character.is_ascii_control() => format!("\\{:03o}", u32::from(character)),
        _ => character.into(),
    };
    format!("'{}'", text.chars().map(escape).collect::<String>())
}

/// Formats `ty` for Hive, in which a decimal without a precision would lose its fraction.
pub fn format_hive_type(ty: Option<Type>) -> String {
    match ty {
        Some(Type::UNBOUNDED_DECIMAL) => "decimal(38,18)".into(),
        Some(ty) => ty.into(),
        None => "string".into(),
    }
}

/// The table's properties, with those that Hive needs in order to find its buckets.
pub fn list_table_properties(manifest: &Manifest) -> BTreeMap<String, String> {
    let mut properties = manifest.properties.clone();
    if manifest.buckets.as_ref().is_some_and(|buckets| buckets.hash == HashScheme::Hive) {
        properties.insert("bucketing_version".into(), "2".into());
    }
    properties
}

pub fn get_key_name<'a>(manifest: &'a Manifest, key: &Key) -> &'a str {
    manifest.columns.get(key.column_index).and_then(|column| column.name.as_deref()).unwrap_or_default()
}

/// Appends `opening`, each of `items` on its own line, and a closing parenthesis. Appends nothing if there are no items.
fn push_list(lines: &mut Vec<String>, opening: &str, items: Vec<String>) {
    let item_count = items.len();
    if item_count > 0 {
        lines.push(format!("{opening} ("));
    }
    lines.extend(
        (1..).zip(items).map(|(number, item)| format!("  {item}{}", if number == item_count { ')' } else { ',' })),
    );
}

/// Returns equivalent SQL with no tab, which a row of one column cannot have.
fn replace_tabs(sql: &str) -> String {
    let mut result = String::new();
    let (mut closing_character, mut is_escaped) = (None, false);
    for (index, character) in sql.char_indices() {
        let is_in_literal = matches!(closing_character, Some('\'' | '"'));
        match character {
            '\t' if is_in_literal => result.push_str(if is_escaped { "t" } else { r"\t" }),
            '\t' => result.push(' '),
            _ => result.push(character),
        }
        closing_character = match closing_character {
            None if sql[index..].starts_with("--") => Some('\n'),
            None => Some(character).filter(|character| "'\"`".contains(*character)),
            open => open.filter(|&closing| is_escaped || closing != character),
        };
        is_escaped = is_in_literal && !is_escaped && character == '\\';
    }
    result
}

fn format_properties(properties: &BTreeMap<String, String>) -> Vec<String> {
    properties.iter().map(|(name, value)| format!("{}={}", quote_string(name), quote_string(value))).collect()
}

fn take_comment_clause(properties: &mut BTreeMap<String, String>) -> Option<String> {
    properties.remove("comment").map(|comment| format!("COMMENT {}", quote_string(&comment)))
}

/// Returns the rows of DESCRIBE FORMATTED for the `properties` of a table or a view.
pub fn list_property_rows(properties: &BTreeMap<String, String>) -> impl Iterator<Item = Vec<String>> {
    let rows =
        properties.iter().map(|(name, value)| vec![String::new(), name.clone(), value.escape_debug().to_string()]);
    std::iter::once(vec!["Table Parameters:".into()]).chain(rows)
}

/// Returns the lines of the statement that creates `entry`.
pub fn format_create_statement(name: &ObjectName, entry: &CatalogEntry) -> Result<Vec<String>> {
    let quoted_name = format!("{}.{}", quote_identifier(&name.database), quote_identifier(&name.name));
    let mut lines = Vec::new();
    let table = match entry {
        CatalogEntry::Table(table) => table,
        CatalogEntry::View(view) => {
            push_list(
                &mut lines,
                &format!("CREATE VIEW {quoted_name}"),
                view.columns.iter().map(|name| quote_identifier(name)).collect(),
            );
            let mut properties = view.properties.clone();
            lines.extend(take_comment_clause(&mut properties));
            push_list(&mut lines, "TBLPROPERTIES", format_properties(&properties));
            lines.extend(format!("AS {}", replace_tabs(&view.text)).lines().map(String::from));
            return Ok(lines);
        }
    };
    let manifest = table.get_manifest();
    let format_column = |column: &Column| {
        let name = column.name.as_deref().unwrap_or_default();
        let comment = manifest.annotations.column_comments.get(name);
        let comment = comment.map_or_default(|comment| format!(" COMMENT {}", quote_string(comment)));
        format!("{} {}{comment}", quote_identifier(name), format_hive_type(column.ty))
    };
    let columns = table.list_columns()?;
    let (columns, partition_columns) = columns.split_at(columns.len() - manifest.partition_columns.len());
    let is_external = table.ownership == Ownership::External;
    let opening = format!("CREATE {}TABLE {quoted_name}", if is_external { "EXTERNAL " } else { "" });
    push_list(
        &mut lines,
        &opening,
        columns.iter().map(format_column).chain(manifest.annotations.constraints.clone()).collect(),
    );
    let mut properties = list_table_properties(manifest);
    properties.remove("EXTERNAL");
    lines.extend(take_comment_clause(&mut properties));
    push_list(&mut lines, "PARTITIONED BY", partition_columns.iter().map(format_column).collect());
    if let Some(buckets) = manifest.buckets.as_ref().filter(|_| manifest.has_column_names()) {
        let format_key =
            |key: &Key| quote_identifier(get_key_name(manifest, key)) + if key.descending { " DESC" } else { "" };
        push_list(&mut lines, "CLUSTERED BY", buckets.keys.iter().map(format_key).collect());
        push_list(&mut lines, "SORTED BY", manifest.sort_keys.iter().map(format_key).collect());
        lines.push(format!("INTO {} BUCKETS", manifest.reducer_count));
    }
    let storage = HiveStorage::from_manifest(manifest);
    lines.push(format!("ROW FORMAT SERDE '{}'", storage.serde_class));
    push_list(&mut lines, "WITH SERDEPROPERTIES", format_properties(&storage.serde_properties));
    lines.push(format!("STORED AS INPUTFORMAT '{}'", storage.input_class));
    lines.push(format!("OUTPUTFORMAT '{}'", storage.output_class));
    if table.is_located || is_external {
        lines.push(format!("LOCATION {}", quote_string(&format_uri(&table.path).to_string_lossy())));
    }
    push_list(&mut lines, "TBLPROPERTIES", format_properties(&properties));
    Ok(lines)
}

/// Returns the rows of DESCRIBE FORMATTED that follow the columns, each with up to three fields. `location` is that of
/// the table or of the described partition.
pub fn list_table_details(table: &StoredTable, location: &std::path::Path) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    let mut add_row = |fields: &[&str]| rows.push(Vec::from_iter(fields.iter().map(|&field| field.to_owned())));
    let escape = |text: &str| text.escape_debug().to_string();
    add_row(&[]);
    add_row(&["# Detailed Table Information"]);
    add_row(&["Database:", &table.name.database]);
    add_row(&["Location:", &format_uri(location).to_string_lossy()]);
    add_row(&["Table Type:", if table.ownership == Ownership::Managed { "MANAGED_TABLE" } else { "EXTERNAL_TABLE" }]);
    let Some(manifest) = &table.manifest else { return rows };
    for row in list_property_rows(&list_table_properties(manifest)) {
        add_row(&Vec::from_iter(row.iter().map(String::as_str)));
    }
    let storage = HiveStorage::from_manifest(manifest);
    let format_keys =
        |keys: &[Key]| format!("[{}]", Vec::from_iter(keys.iter().map(|key| get_key_name(manifest, key))).join(", "));
    add_row(&[]);
    add_row(&["# Storage Information"]);
    add_row(&["SerDe Library:", storage.serde_class]);
    add_row(&["InputFormat:", storage.input_class]);
    add_row(&["OutputFormat:", storage.output_class]);
    add_row(&["Num Buckets:", &manifest.buckets.as_ref().map_or("-1".into(), |_| manifest.reducer_count.to_string())]);
    add_row(&["Bucket Columns:", &format_keys(manifest.buckets.as_ref().map_or(&[], |buckets| &buckets.keys))]);
    add_row(&["Sort Columns:", &format_keys(&manifest.sort_keys)]);
    add_row(&["Storage Desc Params:"]);
    for (name, value) in &storage.serde_properties {
        add_row(&["", name, &escape(value)]);
    }
    for constraint in &manifest.annotations.constraints {
        add_row(&["Constraint:", constraint]);
    }
    rows
}
