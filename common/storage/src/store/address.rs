//! Distinguishes S3 and HDFS URLs from local paths, and parses them.

use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, quote_value};
use hpipe_core::{failure, usage};

/// Hadoop has three URL schemes for S3.
const SCHEMES: [&str; 3] = ["s3", "s3a", "s3n"];
const MAX_KEY_BYTES: usize = 1024;

const HDFS_SCHEMES: [&str; 1] = ["hdfs"];

/// Returns the part of a URL after one of `schemes`. The scheme is matched as a path component, because normalizing a
/// `Path` reduces `s3://` to `s3:/`.
fn strip_scheme<'a>(path: &'a Path, schemes: &[&str]) -> Option<&'a Path> {
    let mut components = path.iter();
    let scheme = components.next()?.to_str()?.strip_suffix(':')?;
    Some(components.as_path()).filter(|rest| schemes.contains(&scheme) && rest.file_name().is_some())
}

pub fn is_remote(path: &Path) -> bool {
    strip_scheme(path, &SCHEMES).is_some() || has_rename(path)
}

/// Whether `path` is in HDFS, which unlike an object store has real directories and an atomic rename.
pub fn has_rename(path: &Path) -> bool {
    strip_scheme(path, &HDFS_SCHEMES).is_some()
}

/// Whether both paths are in one bucket or on one HDFS cluster.
pub fn is_same_file_system(left: &Path, right: &Path) -> bool {
    is_remote(left)
        && is_remote(right)
        && has_rename(left) == has_rename(right)
        && left.iter().nth(1) == right.iter().nth(1)
}

fn parse_scheme(path: &Path) -> Option<String> {
    let is_scheme = |text: &str| {
        text.starts_with(|first: char| first.is_ascii_alphabetic())
            && text.chars().all(|character| character.is_ascii_alphanumeric() || "+.-".contains(character))
    };
    path.to_string_lossy().split_once(":/").filter(|(scheme, _)| is_scheme(scheme)).map(|(scheme, _)| scheme.into())
}

/// Rejects a `path` that has any URL scheme.
pub fn require_local_path(path: PathBuf) -> Result<PathBuf> {
    match parse_scheme(&path) {
        Some(scheme) => Err(usage!("{scheme}: only a local path is accepted here")),
        None => Ok(path),
    }
}

/// Accepts a local path or a valid S3 or HDFS URL, and rejects other URL schemes.
pub fn parse_location(path: PathBuf) -> Result<PathBuf> {
    match parse_scheme(&path) {
        Some(scheme) if scheme == "hdfs" => {
            let url = add_default_authority(path)?;
            parse_authority_and_path(&url)?;
            Ok(url)
        }
        Some(_) if is_remote(&path) => {
            parse_bucket_and_key(&path)?;
            Ok(path)
        }
        Some(scheme) => {
            Err(usage!("{scheme}: unsupported URL scheme; use a local path, s3://BUCKET/PATH or hdfs://HOST/PATH"))
        }
        None => Ok(path),
    }
}

/// Completes `hdfs:///PATH` and `hdfs:/PATH` with the NameNode of `fs.defaultFS`.
fn add_default_authority(url: PathBuf) -> Result<PathBuf> {
    let rest = url.to_str().and_then(|url| url.strip_prefix("hdfs:")).unwrap_or("//");
    if rest.starts_with("//") && !rest.starts_with("///") {
        return Ok(url);
    }
    match super::hadoop_config::find_default_file_system()?.filter(|default| default.starts_with("hdfs://")) {
        Some(default) => Ok(Path::new(&default).join(rest.trim_start_matches('/'))),
        None => {
            Err(usage!("{}: the URL has no NameNode, and no core-site.xml in HADOOP_CONF_DIR names one", url.display()))
        }
    }
}

/// Returns the NameNode or name service of an HDFS URL, and its absolute path.
pub(super) fn parse_authority_and_path(url: &Path) -> Result<(String, String)> {
    let create_error = |reason: &str| failure!("{}: {reason}", quote_value(url.as_os_str().as_encoded_bytes()));
    let rest =
        strip_scheme(url, &HDFS_SCHEMES).ok_or_else(|| create_error("the URL has no NameNode, or ends in .."))?;
    let names = rest.iter().map(|name| name.to_str()).collect::<Option<Vec<_>>>();
    let names = names.ok_or_else(|| create_error("an HDFS path must be UTF-8"))?;
    if names[0].contains(['@', '?', '#']) || names[1..].iter().any(|name| *name == ".." || name.contains(':')) {
        return Err(create_error("an HDFS URL cannot have a user name, nor .. or a colon in its path"));
    }
    Ok((names[0].into(), format!("/{}", names[1..].join("/"))))
}

pub(super) fn parse_bucket_and_key(path: &Path) -> Result<(String, &str)> {
    let create_error = |reason: &str| failure!("{}: {reason}", quote_value(path.as_os_str().as_encoded_bytes()));
    let rest =
        strip_scheme(path, &SCHEMES).and_then(Path::to_str).ok_or_else(|| create_error("an S3 key must be UTF-8"))?;
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    if !bucket.chars().all(|character| character.is_ascii_alphanumeric() || "-._".contains(character)) {
        return Err(create_error("a bucket name may contain only letters, digits, dots and hyphens"));
    }
    if key.len() > MAX_KEY_BYTES {
        return Err(create_error("an S3 key may have at most 1,024 bytes"));
    }
    let is_valid_segment = |segment: &str| {
        !matches!(segment, "" | "." | "..") && !segment.contains(|character: char| character.is_ascii_control())
    };
    if !key.is_empty() && !key.split('/').all(is_valid_segment) {
        return Err(create_error("an S3 key cannot have control characters, // or .."));
    }
    Ok((bucket.into(), key))
}
