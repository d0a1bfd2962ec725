//! The crate's error type, with the file and line that an error refers to.

use std::sync::Arc;
use std::{fmt, io};

use bstr::ByteSlice;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The command line is invalid.
    Usage,
    /// The data, a script or the system failed.
    Failed,
    /// The reader of standard output closed the pipe. This is not reported as a failure.
    OutputClosed,
    /// A downstream operator needs no more rows. That operator's result determines the exit status.
    Cancelled,
}

/// The syntax in which messages name options and suggest remedies.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum MessageStyle {
    #[default]
    CommandLine,
    Sql,
}

/// The file and line of a row. It is formatted lazily, because a block's first line number is known only after all
/// earlier blocks have been read.
pub type ErrorLocation = Arc<dyn fmt::Display + Send + Sync>;

#[derive(Clone)]
pub struct Error(Box<ErrorDetail>);

#[derive(Clone)]
struct ErrorDetail {
    kind: Kind,
    location: Option<ErrorLocation>,
    /// Prefixes of the message, such as a path or an option, innermost first.
    contexts: Vec<MessagePart>,
    message: String,
    hints: Vec<MessagePart>,
    /// Whether contexts and hints use the option names of a join's right side.
    is_right_side: bool,
    /// For an error in a statement: the byte offset in the statement's text.
    statement_offset: Option<usize>,
    /// Whether `--rejects` may drop the row that caused the error, and continue.
    is_rejectable: bool,
}

/// A command-line option that a hint can name. `Columns` and `Delimiter` have different names for a join's right side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    Columns,
    Delimiter,
    Lenient,
}

/// A context or hint: `prefix`, optionally followed by an option name and a suffix.
#[derive(Clone)]
pub struct MessagePart {
    prefix: String,
    flag: Option<(Flag, String)>,
}

impl MessagePart {
    pub fn with_flag(prefix: impl Into<String>, flag: Flag, suffix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), flag: Some((flag, suffix.into())) }
    }

    fn to_text(&self, is_right_side: bool) -> String {
        let Some((flag, suffix)) = &self.flag else { return self.prefix.clone() };
        let option_name = match (flag, is_right_side) {
            (Flag::Columns, false) => "--columns",
            (Flag::Columns, true) => "--right-columns",
            (Flag::Delimiter, false) => "-d",
            (Flag::Delimiter, true) => "--right-delimiter",
            (Flag::Lenient, _) => "--lenient",
        };
        format!("{}{option_name}{suffix}", self.prefix)
    }
}

impl<T: fmt::Display> From<T> for MessagePart {
    fn from(text: T) -> Self {
        Self { prefix: text.to_string(), flag: None }
    }
}

impl From<Flag> for MessagePart {
    fn from(flag: Flag) -> Self {
        Self::with_flag("", flag, "")
    }
}

impl Error {
    #[cold]
    pub fn new(kind: Kind, message: String) -> Self {
        Self(Box::new(ErrorDetail {
            kind,
            location: None,
            contexts: Vec::new(),
            message,
            hints: Vec::new(),
            is_right_side: false,
            statement_offset: None,
            is_rejectable: true,
        }))
    }

    pub fn cancelled() -> Self {
        Self::new(Kind::Cancelled, "the task was cancelled".into())
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    #[must_use]
    pub fn with_location(mut self, location: ErrorLocation) -> Self {
        self.0.location.get_or_insert(location);
        self
    }

    #[must_use]
    pub fn with_statement_offset(mut self, offset: Option<usize>) -> Self {
        self.0.statement_offset = self.0.statement_offset.or(offset);
        self
    }

    pub fn statement_offset(&self) -> Option<usize> {
        self.0.statement_offset
    }

    /// Adds a hint with up to three `candidates` that are most similar to `name`, if any is similar enough.
    #[must_use]
    pub fn with_suggestions<'a>(self, name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        let name = name.to_lowercase();
        let compute_similarity = |candidate: &str| strsim::jaro_winkler(&name, &candidate.to_lowercase());
        let mut scored_candidates: Vec<(f64, &str)> = candidates
            .into_iter()
            .map(|candidate| (compute_similarity(candidate), candidate))
            .filter(|(score, _)| *score > 0.8)
            .collect();
        scored_candidates.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        scored_candidates.dedup();
        let suggestions: Vec<&str> = scored_candidates.iter().take(3).map(|(_, candidate)| *candidate).collect();
        if suggestions.is_empty() {
            self
        } else {
            self.hint(format_args!("did you mean {}?", suggestions.join(" or ")))
        }
    }

    /// Prefixes the message with `context`, such as a path or an option.
    #[must_use]
    pub fn context(mut self, context: impl Into<MessagePart>) -> Self {
        self.0.contexts.push(context.into());
        self
    }

    /// Adds a likely cause or a remedy.
    #[must_use]
    pub fn hint(mut self, hint: impl Into<MessagePart>) -> Self {
        self.0.hints.push(hint.into());
        self
    }

    /// Replaces the hints that name any of `options` with `replacement`, where the user cannot pass those options.
    #[must_use]
    pub fn replace_option_hints(mut self, options: &[&str], replacement: &str) -> Self {
        let hint_count = self.0.hints.len();
        self.0.hints.retain(|hint| !options.iter().any(|option| hint.to_text(false).contains(option)));
        if self.0.hints.len() < hint_count { self.hint(replacement) } else { self }
    }

    pub fn has_hint_for(&self, expected_flag: Flag) -> bool {
        self.0.hints.iter().any(|hint| hint.flag.as_ref().is_some_and(|(flag, _)| *flag == expected_flag))
    }

    /// Makes contexts and hints use the option names of a join's right side.
    #[must_use]
    pub fn for_right_side(mut self) -> Self {
        self.0.is_right_side = true;
        self
    }

    /// Makes the error stop the run even under `--rejects`.
    #[must_use]
    pub fn into_fatal(mut self) -> Self {
        self.0.is_rejectable = false;
        self
    }

    pub fn is_rejectable(&self) -> bool {
        self.0.is_rejectable
    }

    pub fn format_without_location(&self) -> String {
        Self(Box::new(ErrorDetail { location: None, ..(*self.0).clone() })).to_string()
    }

    /// Reclassifies the error as `Kind::Usage`, for a failure caused only by the command line.
    #[must_use]
    pub fn into_usage(mut self) -> Self {
        self.0.kind = Kind::Usage;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = &self.0.location {
            write!(f, "{location}: ")?;
        }
        let ErrorDetail { contexts, message, hints, is_right_side, .. } = &*self.0;
        for context in contexts.iter().rev() {
            write!(f, "{}: ", context.to_text(*is_right_side))?;
        }
        f.write_str(message)?;
        for hint in hints {
            write!(f, "; {}", hint.to_text(*is_right_side))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

#[macro_export]
macro_rules! usage {
    ($($text:tt)*) => { $crate::error::Error::new($crate::error::Kind::Usage, format!($($text)*)) };
}

#[macro_export]
macro_rules! failure {
    ($($text:tt)*) => { $crate::error::Error::new($crate::error::Kind::Failed, format!($($text)*)) };
}

/// Converts an I/O error into an `Error`, prefixed with `context`, such as a file or directory path.
pub trait ResultExt<T> {
    fn context(self, context: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> ResultExt<T> for Result<T, E> {
    fn context(self, context: impl fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let text = match error.into().downcast::<Error>() {
                Ok(error) => return error.context(context),
                Err(error) => error.to_string(),
            };
            let cause = text.split_once(" (os error").map_or(&*text, |(cause, _)| cause);
            failure!("{context}: {cause}")
        })
    }
}

/// Formats `value` for a message: quoted, truncated to 60 characters, and with control characters escaped.
pub fn quote_value(value: &[u8]) -> String {
    quote_truncated(60, value)
}

/// Formats `value` like `quote_value`, but truncated to `max_chars` characters.
pub fn quote_truncated(max_chars: usize, value: &[u8]) -> String {
    let mut text = String::from('"');
    for (start, end, character) in value.char_indices().take(max_chars) {
        if character.is_control() || character == char::REPLACEMENT_CHARACTER {
            text += &value[start..end].escape_ascii().to_string();
        } else {
            text.push(character);
        }
    }
    text + if value.chars().nth(max_chars).is_some() { "...\"" } else { "\"" }
}

/// Formats `count` with the singular or plural of `noun`: `1 row`, `2 rows`.
pub fn pluralize(count: impl fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    let suffix = if count == "1" { "" } else { "s" };
    format!("{count} {noun}{suffix}")
}
