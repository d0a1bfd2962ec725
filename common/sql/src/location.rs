//! Parses the paths and URLs of statements and of a metastore.

use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::usage;
use hpipe_storage::store::{self, hadoop_config};

/// Parses `text`, which is a local path unless it has a scheme.
pub fn parse_url(text: &str) -> Result<PathBuf> {
    let path = match text.strip_prefix("file://").map(|rest| rest.strip_prefix("localhost").unwrap_or(rest)) {
        Some(path) if !path.starts_with('/') => {
            return Err(usage!("{text} names a host; a local path starts with file:///"));
        }
        Some(path) => path,
        None => text.strip_prefix("file:").unwrap_or(text),
    };
    if path.is_empty() { Err(usage!("the path is empty")) } else { store::parse_location(path.into()) }
}

/// Like `parse_url`, but a path with no scheme is in `file_system`, where a relative one is in the user's home.
pub fn parse_hadoop_path(text: &str, file_system: Option<&str>) -> Result<PathBuf> {
    let has_scheme = text.split_once(":/").is_some_and(|(scheme, _)| !scheme.contains('/'));
    match file_system.filter(|file_system| !has_scheme && !text.is_empty() && !file_system.starts_with("file:")) {
        Some(file_system) => {
            let path = Path::new("/user").join(hadoop_config::get_hadoop_user()).join(text);
            parse_url(&format!("{}{}", file_system.trim_end_matches('/'), path.display()))
        }
        None => parse_url(text),
    }
}
