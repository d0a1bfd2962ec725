//! `--keep-failed`: saves the input of a script that has failed, with a shell script that runs it again.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use hpipe_core::error::{Result, ResultExt};

use super::attempt::Attempt;

const INPUT_FILE: &str = "input.tsv";

impl Attempt<'_> {
    /// Writes `input` and the replay script to a new subdirectory of `directory`, and returns the path of that script.
    pub(super) fn save_for_replay(&self, mut input: &File, directory: &Path) -> Result<PathBuf> {
        // A label can contain partition values, so only its letters and digits are used.
        let words = self.task.label.split(|character: char| !character.is_ascii_alphanumeric());
        let mut name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        name.truncate(100);
        let mut save = || -> io::Result<PathBuf> {
            let directory = create_unique_directory(directory, if name.is_empty() { "script" } else { &name })?;
            input.rewind()?;
            io::copy(&mut input, &mut File::create_new(directory.join(INPUT_FILE))?)?;
            let script_path = directory.join("replay.sh");
            fs::write(&script_path, self.build_replay_script(&std::path::absolute(directory)?)?)?;
            Ok(script_path)
        };
        save().context(directory.display())
    }

    fn build_replay_script(&self, directory: &Path) -> io::Result<Vec<u8>> {
        let spec = &self.script.spec;
        // The directory of `--file` is temporary, so the replay needs its own.
        let files_directory = directory.join("files");
        let mut text = Vec::new();
        if let Some(source) = &spec.files_directory {
            copy_entries(source, &files_directory)?;
            text.extend([b"PATH=", &quote_shell_bytes(files_directory.as_ref())[..], b":$PATH\n"].concat());
        }
        let working_directory = if spec.runs_in_files_directory { files_directory } else { std::env::current_dir()? };
        text.extend([b"cd ", &quote_shell_bytes(working_directory.as_ref())[..], b" || exit\n"].concat());
        for (name, value) in self.task.build_environment(self.index) {
            if let Some(value) = value {
                text.extend([b"export ", name.as_bytes(), b"=", &quote_shell_bytes(&value), b"\n"].concat());
            }
        }
        let [command, input_path] =
            [spec.command.as_ref(), directory.join(INPUT_FILE).as_os_str()].map(quote_shell_bytes);
        text.extend([b"bash -o pipefail -c -- ", &command[..], b" < ", &input_path, b"\n"].concat());
        Ok(text)
    }
}

/// Creates the first of `name`, `name.2`, `name.3` and so on that does not exist in `parent`. It is private, because the
/// rows may come from a file that other users cannot read.
fn create_unique_directory(parent: &Path, name: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(parent)?;
    let (mut path, mut number) = (parent.join(name), 1);
    loop {
        match fs::DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            result => return result.map(|()| path),
        }
        path.set_extension(number.to_string());
    }
}

fn quote_shell_bytes(text: &OsStr) -> Vec<u8> {
    [b"'", &text.as_bytes().replace("'", r"'\''")[..], b"'"].concat()
}

/// Copies the tree at `source` to `target`. Symbolic links stay links.
fn copy_entries(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir(target)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let (file_type, target_path) = (entry.file_type()?, target.join(entry.file_name()));
        if file_type.is_dir() {
            copy_entries(&entry.path(), &target_path)?;
        } else if file_type.is_symlink() {
            std::os::unix::fs::symlink(entry.path().read_link()?, &target_path)?;
        } else {
            fs::copy(entry.path(), &target_path)?;
        }
    }
    Ok(())
}
