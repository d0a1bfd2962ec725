//! The table properties, SerDe properties and settings that change a result in Hive. Each is either honoured or
//! rejected by name. The names come from Hive's `HiveConf`, `serdeConstants` and SerDes. Any other name is a tuning
//! parameter or is user-defined, and changes no result.

use hpipe_core::error::Result;
use hpipe_core::usage;

use self::Scope::{Both, Property, Setting};
use self::Support::{Honoured, Values};

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// In TBLPROPERTIES or SERDEPROPERTIES, which Hive merges.
    Property,
    /// In SET or `--hiveconf`.
    Setting,
    Both,
}

enum Support {
    /// The code that reads the value validates it.
    Honoured,
    /// Only these values are accepted, in any letter case. A single value describes hpipe's fixed behaviour.
    Values(&'static [&'static str]),
}

const BOOLEAN: Support = Values(&["true", "false"]);
const ONLY_TRUE: Support = Values(&["true"]);
const ONLY_FALSE: Support = Values(&["false"]);
const ONLY_EMPTY: Support = Values(&[""]);
const NEWLINE: Support = Values(&["\n", "10"]);
const LAZY_SIMPLE_SERDE: Support = Values(&["org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe"]);
const PARQUET_CODECS: Support = Values(&["snappy", "gzip", "zstd", "lz4", "uncompressed"]);
const ORC_CODECS: Support = Values(&["zlib", "snappy", "zstd", "lz4", "none"]);

/// A name that ends in a dot is a prefix.
const RULES: &[(&str, Scope, Support)] = &[
    // Text files.
    ("field.delim", Property, Honoured),
    ("serialization.format", Property, Honoured),
    ("collection.delim", Property, Honoured),
    ("colelction.delim", Property, Honoured),
    ("mapkey.delim", Property, Honoured),
    ("serialization.null.format", Property, Honoured),
    ("skip.header.line.count", Property, Honoured),
    ("escape.delim", Property, Values(&["\\"])),
    ("line.delim", Property, NEWLINE),
    ("textinputformat.record.delimiter", Both, Values(&["\n"])),
    ("serialization.escape.crlf", Property, ONLY_TRUE),
    ("serialization.encoding", Property, Honoured),
    ("serialization.last.column.takes.rest", Property, ONLY_FALSE),
    ("serialization.use.json.object", Property, ONLY_FALSE),
    ("skip.footer.line.count", Property, Honoured),
    ("timestamp.formats", Property, Honoured),
    ("hive.serialization.decode.binary.as.base64", Property, BOOLEAN),
    ("hive.lazysimple.extended_boolean_literal", Both, ONLY_FALSE),
    // OpenCSVSerde.
    ("separatorChar", Property, Honoured),
    ("quoteChar", Property, Honoured),
    ("escapeChar", Property, Honoured),
    ("applyQuotesToAll", Property, ONLY_TRUE),
    // RegexSerDe.
    ("input.regex", Property, Honoured),
    ("input.regex.case.insensitive", Property, BOOLEAN),
    ("output.format.string", Property, Honoured),
    // Avro.
    ("avro.schema.literal", Property, Honoured),
    ("avro.schema.url", Property, Honoured),
    ("avro.output.codec", Both, Values(&["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])),
    ("hive.avro.timestamp.skip.conversion", Setting, ONLY_FALSE),
    // The JSON SerDes.
    ("mapping.", Property, Honoured),
    ("ignore.malformed.json", Property, ONLY_FALSE),
    ("dots.in.keys", Property, ONLY_FALSE),
    ("case.insensitive", Property, ONLY_TRUE),
    ("explicit.null", Property, ONLY_FALSE),
    ("json.binary.format", Property, Values(&["rawstring"])),
    ("text.null.empty.line", Property, ONLY_FALSE),
    ("text.ignore.extra.fields", Property, ONLY_TRUE),
    // Parquet and ORC.
    ("parquet.compression", Both, PARQUET_CODECS),
    ("orc.compress", Both, ORC_CODECS),
    ("hive.exec.orc.default.compress", Setting, ORC_CODECS),
    ("parquet.column.index.access", Both, BOOLEAN),
    ("orc.force.positional.evolution", Both, BOOLEAN),
    ("orc.schema.evolution.case.sensitive", Both, ONLY_FALSE),
    ("orc.encrypt", Both, ONLY_EMPTY),
    ("orc.mask", Both, ONLY_EMPTY),
    ("orc.skip.corrupt.data", Both, ONLY_FALSE),
    ("parquet.encryption.", Both, ONLY_EMPTY),
    ("hive.exec.orc.skip.corrupt.data", Setting, ONLY_FALSE),
    ("hive.exec.schema.evolution", Setting, ONLY_TRUE),
    ("hive.parquet.timestamp.skip.conversion", Setting, ONLY_TRUE),
    ("hive.parquet.timestamp.legacy.conversion.enabled", Setting, ONLY_TRUE),
    ("hive.parquet.timestamp.write.legacy.conversion.enabled", Setting, ONLY_FALSE),
    ("hive.parquet.date.proleptic.gregorian", Setting, ONLY_TRUE),
    ("hive.parquet.date.proleptic.gregorian.default", Setting, ONLY_FALSE),
    ("hive.parquet.write.int64.timestamp", Setting, ONLY_FALSE),
    // Tables.
    ("EXTERNAL", Property, BOOLEAN),
    ("external.table.purge", Property, BOOLEAN),
    ("immutable", Property, BOOLEAN),
    ("bucketing_version", Property, Values(&["1", "2"])),
    ("discover.partitions", Property, BOOLEAN),
    ("partition.retention.period", Property, ONLY_EMPTY),
    ("transactional", Property, ONLY_FALSE),
    ("transactional_properties", Property, ONLY_EMPTY),
    ("storage_handler", Property, ONLY_EMPTY),
    ("table_type", Property, ONLY_EMPTY),
    ("hive.default.fileformat", Setting, Values(&["textfile", "orc", "parquet"])),
    ("hive.default.fileformat.managed", Setting, Values(&["none", "textfile", "orc", "parquet"])),
    ("hive.default.serde", Setting, LAZY_SIMPLE_SERDE),
    ("hive.default.storage.handler.class", Setting, ONLY_EMPTY),
    ("hive.table.parameters.default", Setting, ONLY_EMPTY),
    ("hive.external.table.purge.default", Setting, ONLY_FALSE),
    ("hive.create.as.acid", Setting, ONLY_FALSE),
    ("hive.create.as.insert.only", Setting, ONLY_FALSE),
    ("hive.strict.managed.tables", Setting, ONLY_FALSE),
    ("hive.insert.into.external.tables", Setting, ONLY_TRUE),
    ("hive.exec.drop.ignorenonexistent", Setting, BOOLEAN),
    ("hive.metastore.uris", Setting, Honoured),
    ("hive.metastore.warehouse.dir", Setting, Honoured),
    ("hive.metastore.sasl.enabled", Setting, ONLY_FALSE),
    ("hive.metastore.use.SSL", Setting, ONLY_FALSE),
    ("hive.metastore.thrift.framed.transport.enabled", Setting, ONLY_FALSE),
    ("hive.metastore.thrift.compact.protocol.enabled", Setting, ONLY_FALSE),
    ("fs.defaultFS", Setting, Honoured),
    ("mapred.input.dir.recursive", Both, BOOLEAN),
    ("mapreduce.input.fileinputformat.input.dir.recursive", Both, BOOLEAN),
    // Writes.
    ("mapreduce.job.reduces", Setting, Honoured),
    ("hive.exec.reducers.bytes.per.reducer", Setting, Honoured),
    ("hive.exec.reducers.max", Setting, Honoured),
    ("hive.exec.max.dynamic.partitions", Setting, Honoured),
    ("hive.exec.max.created.files", Setting, Honoured),
    ("hive.exec.compress.output", Setting, BOOLEAN),
    ("mapreduce.output.fileoutputformat.compress.codec", Setting, Honoured),
    ("mapred.output.compression.codec", Setting, Honoured),
    ("hive.exec.dynamic.partition", Setting, BOOLEAN),
    ("hive.exec.dynamic.partition.mode", Setting, Honoured),
    ("hive.exec.default.partition.name", Setting, Values(&["__HIVE_DEFAULT_PARTITION__"])),
    ("hive.error.on.empty.partition", Setting, ONLY_FALSE),
    ("hive.typecheck.on.insert", Setting, ONLY_TRUE),
    ("hive.output.file.extension", Setting, ONLY_EMPTY),
    ("hive.mapred.partitioner", Setting, Values(&["org.apache.hadoop.hive.ql.io.DefaultHivePartitioner"])),
    // Queries.
    ("hive.local.time.zone", Setting, Honoured),
    ("hive.test.currenttimestamp", Setting, Honoured),
    ("hive.default.nulls.last", Setting, BOOLEAN),
    ("hive.groupby.position.alias", Setting, BOOLEAN),
    ("hive.orderby.position.alias", Setting, BOOLEAN),
    ("hive.groupby.orderby.position.alias", Setting, BOOLEAN),
    ("hive.mapred.mode", Setting, Honoured),
    ("hive.strict.checks.orderby.no.limit", Setting, BOOLEAN),
    ("hive.strict.checks.no.partition.filter", Setting, BOOLEAN),
    ("hive.strict.checks.cartesian.product", Setting, BOOLEAN),
    ("hive.support.quoted.identifiers", Setting, Values(&["column", "none"])),
    ("hive.int.timestamp.conversion.in.seconds", Setting, ONLY_FALSE),
    ("hive.datetime.formatter", Setting, Values(&["simple"])),
    ("hive.use.googleregex.engine", Setting, ONLY_FALSE),
    ("hive.autogen.columnalias.prefix.label", Setting, Values(&["_c"])),
    ("hive.autogen.columnalias.prefix.includefuncname", Setting, ONLY_FALSE),
    // TRANSFORM.
    ("mapreduce.input.fileinputformat.split.maxsize", Setting, Honoured),
    ("mapred.max.split.size", Setting, Honoured),
    ("hive.exec.script.allow.partial.consumption", Setting, BOOLEAN),
    ("hive.exec.script.wrapper", Setting, ONLY_EMPTY),
    ("hive.transform.escape.input", Setting, ONLY_FALSE),
    ("hive.script.serde", Setting, LAZY_SIMPLE_SERDE),
    ("hive.script.recordreader", Setting, Values(&["org.apache.hadoop.hive.ql.exec.TextRecordReader"])),
    ("hive.script.recordwriter", Setting, Values(&["org.apache.hadoop.hive.ql.exec.TextRecordWriter"])),
    // The command line.
    ("hive.variable.substitute", Setting, BOOLEAN),
    ("hive.cli.print.header", Setting, BOOLEAN),
    ("hive.cli.errors.ignore", Setting, ONLY_FALSE),
    ("hive.resultset.use.unique.column.names", Setting, ONLY_FALSE),
    ("hive.fetch.output.serde", Setting, Values(&["org.apache.hadoop.hive.serde2.DelimitedJSONSerDe"])),
    ("hive.ddl.output.format", Setting, Values(&["text"])),
    ("hive.decode.partition.name", Setting, ONLY_FALSE),
    ("hive.exec.pre.hooks", Setting, ONLY_EMPTY),
    ("hive.exec.post.hooks", Setting, ONLY_EMPTY),
    ("hive.semantic.analyzer.hook", Setting, ONLY_EMPTY),
];

/// Rejects `value` if it selects a Hive behaviour that hpipe does not implement. A `name` without a rule is accepted.
pub fn validate_property(name: &str, value: &str, scope: Scope) -> Result<()> {
    let rule = RULES
        .iter()
        .find(|(rule_name, rule_scope, _)| matches_rule(rule_name, name) && [scope, Both].contains(rule_scope));
    match rule {
        Some((_, _, Values(supported))) if !supported.iter().any(|candidate| candidate.eq_ignore_ascii_case(value)) => {
            let error = usage!("{name} = {value:?} is not supported");
            let quoted: Vec<String> = supported.iter().map(|candidate| format!("{candidate:?}")).collect();
            Err(match supported {
                [""] => error,
                _ => error.hint(format_args!("it can be {}", quoted.join(" or "))),
            })
        }
        _ => Ok(()),
    }
}

/// Whether the table property `name` has a rule.
pub fn affects_results(name: &str) -> bool {
    RULES.iter().any(|(rule_name, scope, _)| *scope != Setting && matches_rule(rule_name, name))
}

fn matches_rule(rule_name: &str, name: &str) -> bool {
    rule_name == name || (rule_name.ends_with('.') && name.starts_with(rule_name))
}
