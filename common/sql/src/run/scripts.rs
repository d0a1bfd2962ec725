//! Runs the statements of a script, and the commands that Hive's shell handles itself.

use hpipe_core::runtime::resources::Resources;
use hpipe_core::syntax::{LexerMode, tokenize};
use std::path::Path;

use hpipe_core::error::{Kind, Result, ResultExt};
use hpipe_core::runtime::interrupt;
use hpipe_core::runtime::pipe_status::with_isolated_listing_time;
use hpipe_core::{failure, usage};
use hpipe_storage::input::FILE_NAME_COLUMN;
use hpipe_storage::output::Sink;
use hpipe_storage::store;

use super::Session;
use crate::grammar::{parse_command, unsupported_error};
use crate::location::parse_url;
use crate::script::{attach_location, split_command, split_statements};
use crate::settings::Settings;

/// The maximum nesting depth of SOURCE. It also stops a script that sources itself.
const MAX_SOURCE_DEPTH: usize = 20;
const MAX_STATEMENT_BYTES: usize = 16 << 20;
/// The peak size of the syntax tree and the plans of a long VALUES list, for each token.
const BYTES_PER_TOKEN: usize = 700;
/// The settings that choose the catalog, which is opened before the first statement.
const CATALOG_SETTINGS: [&str; 2] = ["hive.metastore.uris", "hive.metastore.warehouse.dir"];

pub struct Script {
    /// Identifies the script in error messages.
    pub name: String,
    pub text: String,
}

impl Script {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::io::read_to_string(store::open(path)?).context(path.display())?;
        Ok(Self { name: path.display().to_string(), text })
    }

    /// Parses every statement, applying SET to `settings`. Returns `false` if it has stopped at EXIT, or at a SOURCE whose
    /// file may change before it is read. `has_run_command` is whether an earlier statement can change files.
    fn validate_syntax(
        &self,
        (settings, resources): (&mut Settings, &Resources),
        has_run_command: &mut bool,
        depth: usize,
    ) -> Result<bool> {
        for statement in split_statements(&self.text) {
            let text = settings.substitute_variables(statement.text, MAX_STATEMENT_BYTES);
            let arguments = statement.shell_keyword.map_or("", |keyword| text[keyword.len()..].trim());
            let result = match statement.shell_keyword {
                _ if let Err(error) = validate_text(&text, settings, resources) => Err(error),
                None => parse_command(&text).map(|_| true),
                Some("set") if let Some(assignment) = parse_assignment(arguments) => {
                    settings.assign(&assignment).map(|()| true)
                }
                Some("reset") => {
                    settings.reset();
                    Ok(true)
                }
                Some("source")
                    if !*has_run_command
                        && depth < MAX_SOURCE_DEPTH
                        && std::fs::metadata(arguments).is_ok_and(|file| file.is_file()) =>
                {
                    Self::read(arguments.as_ref())
                        .and_then(|script| script.validate_syntax((settings, resources), has_run_command, depth + 1))
                }
                Some(keyword) => {
                    *has_run_command |= matches!(keyword, "!" | "dfs");
                    Ok(!matches!(keyword, "source" | "exit" | "quit"))
                }
            };
            if !result.map_err(|error| attach_location(error, &self.name, statement.line, &text))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Returns the `arguments` of SET as `name=value`, or `None` if they only name a setting to print.
fn parse_assignment(arguments: &str) -> Option<String> {
    match arguments.split_whitespace().collect::<Vec<_>>()[..] {
        [first, second, ref zone @ ..] if first.eq_ignore_ascii_case("time") && second.eq_ignore_ascii_case("zone") => {
            Some(format!("hive.local.time.zone={}", zone.join(" ").trim_matches(['\'', '"'])))
        }
        _ => arguments.contains('=').then(|| arguments.into()),
    }
}

/// `text` is a statement whose variables have been substituted.
fn validate_text(text: &str, settings: &Settings, resources: &Resources) -> Result<()> {
    if text.len() > MAX_STATEMENT_BYTES {
        return Err(usage!("the statement exceeds the limit of {} MB", MAX_STATEMENT_BYTES >> 20));
    }
    let token_count = tokenize(text, LexerMode::Script).count();
    resources
        .validate_fixed_need(
            token_count * BYTES_PER_TOKEN,
            format_args!("planning a statement of {token_count} tokens"),
        )
        .map_err(|error| error.hint("raise -S, or put long VALUES in a file"))?;
    settings.reject_unset_variables(text)
}

impl Session<'_> {
    /// Parses all of `scripts`, and then runs them. `is_last` is set if no statement of the run follows them.
    pub fn run_scripts(&mut self, scripts: &[Script], is_last: bool) -> Result<()> {
        let (mut settings, mut has_run_command) = (self.settings.clone(), false);
        for script in scripts {
            if !script.validate_syntax((&mut settings, self.resources), &mut has_run_command, 0)? {
                break;
            }
        }
        (1..).zip(scripts).try_for_each(|(number, script)| self.run_script(script, is_last && number == scripts.len()))
    }

    fn run_script(&mut self, script: &Script, is_last: bool) -> Result<()> {
        let mut remaining = split_statements(&script.text).peekable();
        while !self.has_exited
            && let Some(statement) = remaining.next()
        {
            let is_last_statement = is_last && remaining.peek().is_none();
            self.committer.start_statement(format!("{}:{}", script.name, statement.line), is_last_statement);
            self.settings.statement_start_time = hpipe_core::value::Timestamp::now();
            let text = self.settings.substitute_variables(statement.text, MAX_STATEMENT_BYTES);
            self.settings.statement_reads_file_name = text.to_ascii_uppercase().contains(FILE_NAME_COLUMN);
            let result = match statement.shell_keyword {
                _ if let Err(error) = interrupt::check_since_reset() => Err(error),
                _ if let Err(error) = validate_text(&text, &self.settings, self.resources) => Err(error),
                _ if let Err(error) = self.echo_statement(&text) => Err(error),
                Some(keyword) => self.run_shell_command(keyword, text[keyword.len()..].trim(), is_last_statement),
                None => {
                    parse_command(&text).and_then(|command| with_isolated_listing_time(|| self.run_command(command)))
                }
            };
            match result {
                // Continue after a closed output pipe, since later statements may write tables.
                Err(error) if error.kind() == Kind::OutputClosed => {}
                result => result.map_err(|error| attach_location(error, &script.name, statement.line, &text))?,
            }
        }
        Ok(())
    }

    fn echo_statement(&self, text: &str) -> Result<()> {
        if !self.echoes_statements {
            return Ok(());
        }
        match Sink::open(None, std::iter::empty())?.as_destination(None).write(format!("{}\n", text.trim()).as_bytes())
        {
            Err(error) if error.kind() == Kind::OutputClosed => Ok(()),
            result => result,
        }
    }

    fn run_shell_command(&mut self, keyword: &str, arguments: &str, is_last: bool) -> Result<()> {
        match keyword {
            "set" if let Some(assignment) = parse_assignment(arguments) => self.assign_setting(&assignment),
            "set" => {
                let value = self.settings.get(arguments);
                let line = value.map_or(format!("{arguments} is undefined"), |value| format!("{arguments}={value}"));
                self.show_rows(&["set"], vec![vec![line]])
            }
            "exit" | "quit" if !arguments.is_empty() => {
                Err(usage!("expected a semicolon after {}", keyword.to_uppercase()))
            }
            "exit" | "quit" => {
                self.has_exited = true;
                Ok(())
            }
            "reset" => {
                self.settings.reset();
                Ok(())
            }
            "source" if self.source_depth == MAX_SOURCE_DEPTH => {
                Err(usage!("SOURCE is nested more than {MAX_SOURCE_DEPTH} deep"))
            }
            "source" => {
                self.source_depth += 1;
                let result = Script::read(arguments.as_ref()).and_then(|script| self.run_script(&script, is_last));
                self.source_depth -= 1;
                result
            }
            "!" => self.run_program(&split_command(arguments)),
            "dfs" => self.run_program(&[&["hdfs", "dfs"][..], &split_command(arguments)].concat()),
            _ => self.update_resources(keyword, arguments),
        }
    }

    fn assign_setting(&mut self, assignment: &str) -> Result<()> {
        let old_values = CATALOG_SETTINGS.map(|name| self.settings.get(name).unwrap_or_default());
        let mut settings = self.settings.clone();
        settings.assign(assignment)?;
        for (name, old_value) in CATALOG_SETTINGS.into_iter().zip(old_values) {
            if settings.get(name).unwrap_or_default() != old_value {
                return Err(usage!("a script cannot change {name}; pass it with --hiveconf"));
            }
        }
        self.settings = settings;
        Ok(())
    }

    /// Runs `words` with no shell, as Hive does.
    fn run_program(&self, words: &[&str]) -> Result<()> {
        let (program, arguments) = words.split_first().ok_or_else(|| usage!("expected a command after !"))?;
        if self.is_dry_run {
            return Ok(());
        }
        let status = std::process::Command::new(program).args(arguments).stdin(std::process::Stdio::null()).status();
        match status.context(format_args!("cannot run {program}"))? {
            status if status.success() => Ok(()),
            status => Err(failure!("{program} failed with {status}")),
        }
    }

    /// `keyword` is `add` or `delete`.
    fn update_resources(&mut self, keyword: &str, arguments: &str) -> Result<()> {
        let mut words = arguments.split_whitespace();
        match &*words.next().unwrap_or_default().to_uppercase() {
            // A JAR only holds Java classes, and each use of one is an error unless the script has a stub.
            "JAR" | "JARS" => return Ok(()),
            "FILE" | "FILES" => {}
            kind => return Err(unsupported_error(format_args!("{} {kind}", keyword.to_uppercase()))),
        }
        if keyword == "delete" {
            // Without a name, DELETE applies to every file.
            let names = Vec::from_iter(words.map(|word| Path::new(word).file_name()));
            self.added_files.retain(|added| !names.is_empty() && !names.contains(&added.file_name()));
            return Ok(());
        }
        for path in words.map(parse_url) {
            let mut path = path?;
            if store::is_remote(&path) {
                path = self.download_file(&path)?;
            }
            path.metadata().context(path.display())?;
            hpipe_expr::find_or_insert(&mut self.added_files, path);
        }
        Ok(())
    }

    /// Returns an executable local copy of the file at `url`, with the same name.
    fn download_file(&mut self, url: &Path) -> Result<std::path::PathBuf> {
        use std::os::unix::fs::OpenOptionsExt;
        let (directory, guard) = store::create_temporary_directory(&self.resources.spill_directory, true)?;
        self.download_guards.push(guard);
        let path = directory.join(url.file_name().unwrap_or_default());
        self.added_files.retain(|added| added.file_name() != path.file_name());
        let mut reader = store::open(url)?;
        let file = std::fs::File::options().write(true).create_new(true).mode(0o700).open(&path);
        file.and_then(|mut file| std::io::copy(&mut reader, &mut file)).context(url.display())?;
        Ok(path)
    }
}
