//! Reads Hadoop's and Hive's XML configuration files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;

/// Returns the properties of the file at `path`, or none if it does not exist.
pub fn read_site_file(path: &Path) -> Result<BTreeMap<String, String>> {
    let Some(bytes) = super::read(path)? else { return Ok(BTreeMap::new()) };
    let text = std::io::read_to_string(&bytes[..]).context(path.display())?;
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let document = roxmltree::Document::parse_with_options(&text, options)
        .map_err(|error| failure!("{}: {error}", path.display()))?;
    let read_property = |property: roxmltree::Node| {
        let find_child = |tag: &str| property.children().find(|child| child.has_tag_name(tag));
        Some((find_child("name")?.text()?.trim().into(), find_child("value")?.text().unwrap_or_default().trim().into()))
    };
    Ok(document
        .root_element()
        .children()
        .filter(|node| node.has_tag_name("property"))
        .filter_map(read_property)
        .collect())
}

/// Returns the directory that `directory_variable` names, or else `subdirectory` of the one that `home_variable` names.
pub fn find_config_directory(directory_variable: &str, home_variable: &str, subdirectory: &str) -> Option<PathBuf> {
    let get_path = |variable: &str| std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    get_path(directory_variable).or_else(|| Some(get_path(home_variable)?.join(subdirectory)))
}

/// Returns `fs.defaultFS` from core-site.xml.
pub fn find_default_file_system() -> Result<Option<String>> {
    let Some(directory) = find_config_directory("HADOOP_CONF_DIR", "HADOOP_HOME", "etc/hadoop") else {
        return Ok(None);
    };
    let mut properties = read_site_file(&directory.join("core-site.xml"))?;
    Ok(properties.remove("fs.defaultFS").or_else(|| properties.remove("fs.default.name")))
}

/// The user as whom Hadoop's services are called.
pub fn get_hadoop_user() -> String {
    let from_environment =
        ["HADOOP_USER_NAME", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    from_environment.unwrap_or_else(|| if rustix::process::geteuid().is_root() { "root" } else { "nobody" }.into())
}
