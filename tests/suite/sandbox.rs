//! A temporary directory in which shell commands run with the tools on PATH.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub const TOOLS: [&str; 11] =
    ["hagg", "hjob", "hjoin", "hmap", "hmerge", "hql", "hshuffle", "hsort", "htable", "htop", "htopn"];

pub fn get_project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Quotes `text` so that the shell parses it as a single word.
pub fn quote_shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub fn get_binary_directory() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_hsort")).parent().unwrap()
}

#[derive(PartialEq, Eq)]
pub struct CommandOutput {
    pub stdout: Vec<u8>,
    pub stderr: String,
    pub status: i32,
}

impl std::fmt::Debug for CommandOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "status {}, stdout \"{}\", stderr {:?}", self.status, self.stdout.escape_ascii(), self.stderr)
    }
}

impl CommandOutput {
    pub fn failure(stderr: &str) -> Self {
        Self { stdout: Vec::new(), stderr: stderr.into(), status: 1 }
    }
}

pub struct Sandbox {
    root: tempfile::TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self { root: tempfile::tempdir().unwrap() };
        for directory in ["work", "bin", "tmp"] {
            fs::create_dir(sandbox.root.path().join(directory)).unwrap();
        }
        sandbox
    }

    /// Wraps every tool so that `options` precede its command-line arguments, which can override them.
    pub fn with_options(options: &str) -> Self {
        let sandbox = Self::new();
        if options.is_empty() {
            return sandbox;
        }
        for tool in TOOLS {
            // A child process writes the wrapper. If this process had it open for writing while another test thread
            // forked, executing it would fail with ETXTBSY.
            let wrapper = sandbox.root.path().join("bin").join(tool);
            // The wrapper needs bash: other shells drop the functions that a test case exported with `export -f`.
            let wrapper_script =
                format!("#!/bin/bash\nexec '{}' {options} \"$@\"\n", get_binary_directory().join(tool).display());
            assert!(
                Command::new("sh")
                    .args(["-c", "printf %s \"$1\" > \"$0\""])
                    .arg(&wrapper)
                    .arg(wrapper_script)
                    .status()
                    .unwrap()
                    .success()
            );
            fs::set_permissions(wrapper, fs::Permissions::from_mode(0o755)).unwrap();
        }
        sandbox
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    pub fn write_file(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.resolve_path(name), bytes).unwrap();
    }

    pub fn build_command(&self, script: &str) -> Command {
        let tool_directories =
            [self.root.path().join("bin"), get_binary_directory().into(), get_project_path("tests/helpers")];
        let path = std::env::join_paths(
            tool_directories.into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
        );
        let mut command = Command::new("bash");
        command.args(["-o", "pipefail", "-c", script]).current_dir(self.resolve_path("")).stdin(Stdio::null());
        // Results must not depend on the caller's variables, such as MAKEFLAGS, TZ or HIVE_*.
        command.env_clear().env("HOME", self.root.path());
        command.env("PATH", path.unwrap()).env("LC_ALL", "C").env("TMPDIR", self.root.path().join("tmp"));
        // Tests must not contact a real object store or request credentials from the instance metadata service.
        command.env("AWS_EC2_METADATA_DISABLED", "true").env("AWS_ENDPOINT_URL", "http://127.0.0.1:1");
        command.env("PROJECT", get_project_path(""));
        command
    }

    pub fn run(&self, script: &str) -> CommandOutput {
        const TIMEOUT: Duration = Duration::from_secs(120);
        let child = self.build_command(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let process_id = child.id();
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
        let output = receiver.recv_timeout(TIMEOUT).unwrap_or_else(|_| {
            send_signal("KILL", process_id);
            panic!("timed out after {TIMEOUT:?}: {script}")
        });
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        CommandOutput { stdout: output.stdout, stderr, status: output.status.code().unwrap_or(-1) }
    }

    /// Returns the stdout of `script`. Panics unless its exit status is 0 and its stderr is empty.
    pub fn run_checked_bytes(&self, script: &str) -> Vec<u8> {
        let CommandOutput { stdout, stderr, status } = self.run(script);
        assert_eq!((status, &*stderr), (0, ""), "{script}");
        stdout
    }

    /// Like [`Self::run_checked_bytes`], but decodes stdout as UTF-8.
    pub fn run_checked(&self, script: &str) -> String {
        String::from_utf8(self.run_checked_bytes(script)).unwrap()
    }

    /// Lists the hidden files under the working directory and all files under `TMPDIR`, one path per line.
    pub fn list_leftover_files(&self) -> String {
        self.run_checked("find . -mindepth 1 -name '.*'; find \"$TMPDIR\" -mindepth 1")
    }
}

/// Polls `condition` until it returns true. Panics with `description` after a timeout of 60 seconds.
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Returns the state code in `/proc/PID/stat`, such as `T` for stopped, or `None` if the process has exited.
pub fn get_process_state(process_id: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{process_id}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

pub fn send_signal(name: &str, process_id: u32) {
    assert!(Command::new("bash").args(["-c", &format!("kill -{name} {process_id}")]).status().unwrap().success());
}
