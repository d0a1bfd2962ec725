//! hpipe's `htop` has the same name as the process viewer. It executes the viewer when it is run interactively with no
//! hpipe option.

use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

/// Replaces this process with the process viewer on PATH, if standard input and output are terminals and no argument is
/// specific to hpipe. Otherwise returns.
pub fn exec_process_viewer_if_intended() {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let is_hpipe_option = |argument: &std::ffi::OsString| {
        let text = argument.to_string_lossy();
        let is_long_option = ["--key", "--per", "--help", "--version", "--man", "--completions"]
            .iter()
            .any(|option| text.starts_with(option));
        is_long_option
            || text.strip_prefix('-').is_some_and(|letters| letters.trim_start_matches('H').starts_with(['k', 'h']))
    };
    if arguments.iter().any(is_hpipe_option) || !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() {
        return;
    }
    let get_executable_id = |program: &Path| {
        program
            .metadata()
            .ok()
            .filter(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0)
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    let current_id = std::env::current_exe().ok().and_then(|program| get_executable_id(&program));
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    // An `htop` with `htopn` in the same directory is another copy of hpipe, which would execute this one in a loop.
    let is_viewer = |program: &PathBuf| {
        get_executable_id(program).is_some_and(|id| Some(id) != current_id)
            && get_executable_id(&program.with_file_name("htopn")).is_none()
    };
    let viewer = std::env::split_paths(&search_path).map(|directory| directory.join("htop")).find(is_viewer);
    if let Some(viewer) = viewer {
        // `exec` returns only on failure, and then hpipe's usage message is the fallback.
        drop(std::process::Command::new(viewer).args(arguments).exec());
    }
}
