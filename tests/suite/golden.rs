//! Replays `tests/golden`, and the examples in the docs.

use std::fs;
use std::path::PathBuf;

use crate::sandbox::get_project_path;
use crate::transcript::{assert_file_content, bless_or_assert, is_blessing, replay_cases, replay_page};

fn list_files(directory: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(get_project_path(directory)).unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|actual| actual == extension)).collect();
    assert!(!paths.is_empty());
    paths
}

fn replay_with_options(options: &str) {
    if is_blessing() {
        return;
    }
    for path in &list_files("tests/golden", "txt") {
        assert_file_content(path, &replay_cases(&fs::read_to_string(path).unwrap(), options));
    }
}

fn replay_with_defaults(directory: &str) {
    for path in list_files(directory, "txt") {
        bless_or_assert(&path, &replay_cases(&fs::read_to_string(&path).unwrap(), ""));
    }
}

#[test]
fn transcripts_match_in_memory() {
    replay_with_defaults("tests/golden");
}

#[test]
fn single_configuration_transcripts_match() {
    replay_with_defaults("tests/golden/single_configuration");
}

#[test]
#[ignore = "slow tier"]
fn slow_transcripts_match() {
    replay_with_defaults("tests/golden/slow");
}

#[test]
#[ignore = "slow tier"]
fn transcripts_match_on_eight_threads() {
    replay_with_options("-j 8 -S 64K");
}

#[test]
#[ignore = "slow tier"]
fn transcripts_match_when_spilling_on_one_thread() {
    replay_with_options("-j 1 -S 64");
}

#[test]
fn transcripts_match_when_spilling_on_eight_threads() {
    replay_with_options("-j 8 -S 200");
}

#[test]
fn documentation_examples_match_tool_output() {
    for path in [list_files("docs", "md"), vec![get_project_path("README.md")]].concat() {
        bless_or_assert(&path, &replay_page(&fs::read_to_string(&path).unwrap()));
    }
}
