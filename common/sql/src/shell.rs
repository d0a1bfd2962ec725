//! The interactive shell, which `hql` starts when its standard input is a terminal.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use hpipe_core::error::{Result, pluralize};
use hpipe_core::failure;
use hpipe_core::runtime::interrupt;
use hpipe_core::runtime::stats::{STATS, print_diagnostic, write_stderr};
use hpipe_core::syntax::{LexerMode, Token, tokenize};
use hpipe_execution::functions::list_function_names;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Context, Editor};

use crate::script::split_statements;
use crate::{Script, Session};

const MAX_HISTORY_ENTRIES: usize = 1000;
const KEYWORDS: &str = "alter analyze between by case cluster columns create database databases describe distinct \
    distribute drop else exists explain external from group having insert into join lateral limit location order \
    overwrite partition partitioned partitions select show sort stored table tables then transform union using view \
    when where with";

struct NameCompleter<'a, 'r> {
    session: &'a RefCell<&'a mut Session<'r>>,
    /// The earlier lines of the statement that is being entered.
    pending_text: String,
}

impl Completer for NameCompleter<'_, '_> {
    type Candidate = String;

    fn complete(&self, line: &str, position: usize, _: &Context) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..position].trim_end_matches(is_name_character).len();
        let prefix = line[start..position].to_lowercase();
        let statement = format!("{}{line}", self.pending_text).to_lowercase();
        let words: Vec<&str> = statement.split(|character| !is_name_character(character)).collect();
        // Completion has no way to report an error, and the statement itself will.
        let mut names = BTreeSet::from_iter(self.session.borrow().list_names(&words).unwrap_or_default());
        names.retain(|name| name.to_lowercase().starts_with(&prefix));
        if !prefix.is_empty() {
            let built_in_names = KEYWORDS.split(' ').chain(list_function_names());
            names.extend(built_in_names.filter(|name| name.starts_with(&prefix)).map(String::from));
        }
        Ok((start, Vec::from_iter(names)))
    }
}

impl rustyline::hint::Hinter for NameCompleter<'_, '_> {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for NameCompleter<'_, '_> {}
impl rustyline::validate::Validator for NameCompleter<'_, '_> {}
impl rustyline::Helper for NameCompleter<'_, '_> {}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Whether `text` ends with a semicolon that is outside quotes and comments.
fn is_statement_complete(text: &str) -> bool {
    match split_statements(text).last() {
        Some(statement) if statement.shell_keyword.is_some() => text.trim_end().ends_with(';'),
        Some(_) => tokenize(text, LexerMode::Script).last().is_some_and(|(_, token)| token == Token::Symbol(";")),
        None => true,
    }
}

fn get_history_path() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".hql_history"))
}

/// Reads and runs statements until `quit`, `exit` or the end of the input.
pub fn run_shell(session: &mut Session) -> Result<()> {
    let to_error = |error: ReadlineError| failure!("the terminal: {error}");
    interrupt::enable();
    let session = RefCell::new(session);
    let config = Config::builder()
        .completion_type(CompletionType::List)
        .behavior(rustyline::config::Behavior::PreferTerm)
        .max_history_size(MAX_HISTORY_ENTRIES)
        .map_err(to_error)?;
    let mut editor = Editor::<NameCompleter, FileHistory>::with_config(config.build()).map_err(to_error)?;
    // The shell works without a history file.
    let _ = get_history_path().map(|path| editor.load_history(&path));
    write_stderr(b"End each statement with a semicolon. Tab completes names; Ctrl-D or quit exits.\n");
    let mut text = String::new();
    loop {
        editor.set_helper(Some(NameCompleter { session: &session, pending_text: text.clone() }));
        match editor.readline(if text.is_empty() { "hql> " } else { "   > " }) {
            Ok(line) => text += &(line + "\n"),
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(to_error(error)),
        }
        if ["quit", "exit"].iter().any(|word| text.trim().eq_ignore_ascii_case(word)) {
            return Ok(());
        }
        if is_statement_complete(&text) {
            if editor.add_history_entry(text.trim()).map_err(to_error)? {
                let _ = get_history_path().map(|path| editor.append_history(&path));
            }
            run_and_report_time(&mut session.borrow_mut(), &std::mem::take(&mut text));
        }
        if session.borrow().has_exited {
            return Ok(());
        }
    }
}

fn run_and_report_time(session: &mut Session, text: &str) {
    if split_statements(text).next().is_none() {
        return;
    }
    interrupt::reset();
    let (start_time, initial_row_count) = (Instant::now(), STATS.rows_out.get());
    match session.run_scripts(&[Script { name: "stdin".into(), text: text.into() }], false) {
        Ok(()) if session.has_exited => {}
        Ok(()) => {
            let rows = pluralize(STATS.rows_out.get() - initial_row_count, "row");
            write_stderr(format!("{rows} in {:.3} s\n", start_time.elapsed().as_secs_f64()).as_bytes());
        }
        Err(error) => print_diagnostic(error),
    }
    interrupt::reset();
}
