//! Formats an hjob plan as the equivalent shell pipeline, for `hjob --explain`.

use hpipe_core::key::describe_keys;
use hpipe_core::row::{Dialect, Format, Schema, Style};
use hpipe_execution::script::{Script, ScriptSpec, Transform, quote_shell_word};
use hpipe_execution::shuffle::Shuffle;
use hpipe_planner::{PhysicalOperator, PhysicalPlan, SplitStrategy};

use crate::args::{Delimiter, ReadArgs, SharedArgs};
use crate::shuffle_args::ShuffleArgs;

/// Builds a shell command line. Every argument is quoted, so the shell does not interpret it.
#[derive(Clone)]
struct ShellCommand(String);

impl ShellCommand {
    fn add_argument(mut self, argument: impl ToString) -> Self {
        self.0 += &format!(" {}", quote_shell_word(&argument.to_string()));
        self
    }

    fn add_flag(self, name: &str, is_set: bool) -> Self {
        if is_set { self.add_argument(name) } else { self }
    }

    fn add_option(mut self, name: &str, values: impl IntoIterator<Item: ToString>) -> Self {
        for value in values {
            let value = value.to_string();
            self = if value.starts_with('-') {
                self.add_argument(format!("{name}={value}"))
            } else {
                self.add_argument(name).add_argument(value)
            };
        }
        self
    }

    fn add_read_options(self, read_args: &ReadArgs) -> Self {
        let delimiter = read_args.delimiter.map(|delimiter| match delimiter {
            Delimiter::Blanks => "blanks".into(),
            Delimiter::Byte(byte) if byte.is_ascii_graphic() => char::from(byte).to_string(),
            Delimiter::Byte(byte) => format!("\\{byte:03o}"),
        });
        self.add_flag("-H", read_args.header)
            .add_option("--columns", &read_args.columns)
            .add_option("-d", delimiter)
            .add_option("--null", &read_args.null)
            .add_flag("--escaped", read_args.escaped)
            .add_flag("--quote", read_args.quote)
            .add_flag("--no-quote", read_args.no_quote)
            .add_option("--skip-lines", Some(read_args.skip_lines).filter(|&lines| lines > 0))
            .add_option("--comment", &read_args.comment)
            .add_option("--encoding", &read_args.encoding)
            .add_flag("--decimal-comma", read_args.decimal_comma)
            .add_flag("--decimal-point", read_args.decimal_point)
            .add_flag("--union", read_args.union)
            .add_option("--format", read_args.format.map(format_enum_value))
            .add_flag("--lenient", read_args.lenient)
    }

    /// Adds the options that describe rows read from a pipe, which carries neither column types nor a dialect.
    fn add_pipe_options(self, format: &Format, dialect: &Dialect, read_args: &ReadArgs) -> Self {
        let has_header = read_args.header;
        let is_tab = dialect.delimiter == b'\t';
        let needs_declaration =
            |column: &hpipe_core::row::Column| column.ty.is_some() || (column.name.is_some() && !has_header);
        self.add_read_options(&ReadArgs {
            header: has_header,
            columns: format.schema.columns.iter().any(needs_declaration).then(|| format_column_list(&format.schema)),
            delimiter: (!is_tab).then_some(Delimiter::Byte(dialect.delimiter)),
            comment: None,
            encoding: None,
            decimal_comma: read_args.decimal_comma,
            decimal_point: read_args.decimal_point,
            union: false,
            format: None,
            null: read_args.null.clone(),
            escaped: dialect.style == Style::Escaped,
            quote: dialect.style == Style::Csv,
            no_quote: dialect.style != Style::Csv && !is_tab,
            skip_lines: 0,
            lenient: format.lenient,
            strict: false,
        })
    }

    fn add_script_options(self, command: &str, script: &Script) -> Self {
        let ScriptSpec { allow_partial, timeout, retries, .. } = script.spec;
        self.add_option("--using", [command])
            .add_option(
                "--as",
                script.output_format.schema.is_exact.then(|| format_column_list(&script.output_format.schema)),
            )
            .add_flag("--allow-partial", allow_partial)
            .add_option("--timeout", timeout.map(|timeout| timeout.as_secs_f64()))
            .add_option("--retries", Some(retries).filter(|&retries| retries > 0))
    }

    fn add_shuffle_options(self, shuffle: &Shuffle, shuffle_args: &ShuffleArgs) -> Self {
        self.add_option("-n", [shuffle.reducer_count])
            .add_option("-k", &shuffle_args.keys)
            .add_option("--sort-by", &shuffle_args.sort_by)
            .add_option("--cluster-by", &shuffle_args.cluster_by)
            .add_option("--order-by", &shuffle_args.order_by)
            .add_option("--hash", shuffle_args.hash)
            .add_option("--limit", shuffle_args.limit)
    }
}

/// Adds `--where` and `--select` for `query`. Select lists that the planner generated for computed keys are omitted,
/// because the next tool recomputes those keys.
fn add_query_options(command: ShellCommand, query: &hpipe_execution::select::Query) -> ShellCommand {
    let select_lists = query.select_lists.iter().filter_map(|list| list.source_text.as_ref());
    command
        .add_option("--where", query.conditions.iter().map(|condition| &condition.source_text))
        .add_option("--select", select_lists)
}

fn format_enum_value(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map_or_default(|value| value.get_name().into())
}

fn format_column_list(schema: &Schema) -> String {
    let format_column = |index: usize| {
        let name = schema.name(index).trim().to_owned();
        let name = if name.chars().all(|character| character.is_alphanumeric() || character == '_') {
            name
        } else {
            format!("`{name}`")
        };
        name + &schema.column(index).ty.map(|ty| format!(":{ty}")).unwrap_or_default()
    };
    (0..schema.columns.len()).map(format_column).collect::<Vec<_>>().join(",")
}

/// Returns the shell pipeline that is equivalent to `plan`, which hjob must have built.
pub fn format_pipeline(plan: &PhysicalPlan, shared: &SharedArgs, shuffle_args: &ShuffleArgs) -> String {
    let mut map_operators = Vec::new();
    let mut map_output = plan;
    let mut shuffles = Vec::new();
    for node in plan.collect_primary_path() {
        match &node.operator {
            PhysicalOperator::Shuffle(_, shuffle) => shuffles.push(shuffle),
            _ if shuffles.is_empty() => {
                map_operators.push(&node.operator);
                map_output = node;
            }
            _ => {}
        }
    }
    let write_options = shared.to_write_options();
    let mut commands = Vec::new();
    let start_command = |name: &str, is_first: bool| {
        let command = ShellCommand(name.into()).add_option("--time-zone", &shared.resources.time_zone);
        if !is_first {
            return command.add_pipe_options(&map_output.format, &map_output.output_dialect, &shared.read);
        }
        let format_path = |path: &std::path::PathBuf| {
            if path.to_string_lossy().starts_with('-') && path.as_os_str() != "-" {
                format!("./{}", path.display())
            } else {
                path.display().to_string()
            }
        };
        shared
            .inputs
            .iter()
            .map(format_path)
            .fold(command, ShellCommand::add_argument)
            .add_option("--from", &shared.from)
            .add_read_options(&shared.read)
            .add_flag("--trust-pipe", shared.trust_pipe)
    };
    let mut map_command = start_command("hmap", true);
    for operator in map_operators {
        map_command =
            match operator {
                PhysicalOperator::Scan(scan) => add_query_options(map_command, &scan.select.query),
                PhysicalOperator::Select(_, select) => add_query_options(map_command, &select.query),
                PhysicalOperator::Transform {
                    transform, split_strategy: SplitStrategy::ByByteRange { size }, ..
                } if let Some(last_script) = transform.scripts().last() => map_command
                    .add_argument("--split")
                    .add_option("--split-size", [size])
                    .add_script_options(&format_map_command(transform), last_script),
                _ => map_command,
            };
    }
    if map_command.0 != start_command("hmap", true).0 {
        commands.push(map_command.0);
    }
    let mut last_command = match shuffles[..] {
        [partial_shuffle, _] => {
            let keys = describe_keys(&partial_shuffle.sort_keys, &Schema::default());
            commands.push(
                start_command("hshuffle", commands.is_empty()).add_shuffle_options(partial_shuffle, shuffle_args).0,
            );
            commands.push(
                start_command("hsort", false).add_option("-k", [&keys]).add_option("--limit", partial_shuffle.limit).0,
            );
            start_command("hshuffle", false).add_option("-n", [1]).add_option("--sort-by", [keys])
        }
        _ => start_command("hshuffle", commands.is_empty()).add_shuffle_options(shuffles[0], shuffle_args),
    };
    if let Some(script) = &shuffles[shuffles.len() - 1].script {
        last_command = last_command.add_script_options(&script.spec.command, script);
    }
    let last_command = last_command
        .add_option("--partition-by", &shuffle_args.partition_by)
        .add_option("--max-partitions", shuffle_args.max_partitions)
        .add_option("--max-files", shuffle_args.max_files)
        .add_option("--to", write_options.format.map(format_enum_value))
        .add_option("--compress", write_options.compression.map(format_enum_value))
        .add_option("--null-out", &write_options.null_marker)
        .add_flag("--header-out", shared.output.header_out)
        .add_option("--output", write_options.path.as_ref().map(|table| table.display()))
        .add_flag("--add-columns", shuffle_args.add_columns)
        .add_flag("--append", shuffle_args.append)
        .add_flag(
            if shuffle_args.overwrite == Some(None) { "--overwrite" } else { "--overwrite=all" },
            shuffle_args.overwrite.is_some(),
        );
    commands.push(last_command.0);
    format!("as a pipeline:\n  {}\n", commands.join(" |\n  "))
}

/// Returns the shell command that runs the mapper, the sort and the combiner on one split.
fn format_map_command(transform: &Transform) -> String {
    let mapper = transform.mapper.as_ref().map(|mapper| mapper.spec.command.clone());
    let Some((combiner, keys)) = &transform.combiner else { return mapper.unwrap_or_default() };
    let sort = ShellCommand("hsort".into())
        .add_option("-k", (!keys.is_empty()).then(|| describe_keys(keys, &Schema::default())))
        .add_flag("--escaped", combiner.output_format.dialect.style == Style::Escaped)
        .add_flag("--lenient", combiner.output_format.lenient);
    let is_simple = |command: &str| !command.contains([';', '&', '#', '\n']) && !command.contains("||");
    let wrap_if_compound = |command: String| {
        if is_simple(&command) { command } else { ShellCommand("bash -o pipefail -c".into()).add_argument(command).0 }
    };
    let sort_and_combine = format!("{} | {}", sort.0, wrap_if_compound(combiner.spec.command.clone()));
    match mapper {
        Some(mapper) => format!("{} | {sort_and_combine}", wrap_if_compound(mapper)),
        None => sort_and_combine,
    }
}
