//! The target of `-o`, and the atomic replacement of an existing file.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::Dialect;
use hpipe_core::runtime::access::AccessControl;
use hpipe_core::runtime::cleanup::{self, Guard};
use hpipe_core::runtime::spill::SpillFile;
use hpipe_core::runtime::stats::print_diagnostic;
use hpipe_core::runtime::{lock, pipe_status, streams, sys};
use hpipe_core::{failure, usage};

use super::Destination;
use crate::codec::Codec;
use crate::store::{self, FileIdentity, objects};

const TEMP_FILE_PREFIX: &str = ".hpipe-";

pub struct Sink {
    file: File,
    name: String,
    is_stdout: bool,
    /// `None` when writing directly to a stream or a device.
    replacement: Option<Replacement>,
}

/// The path that `Sink::publish` atomically creates or replaces.
struct Replacement {
    target: PathBuf,
    /// The temporary file and its cleanup guard, if the file system does not support anonymous files.
    temp_file: Option<(PathBuf, Guard)>,
    /// The identity of `target` when it was opened, if it is also an input. Publishing then replaces the only copy of
    /// the data.
    replaced_input: Option<FileIdentity>,
}

/// Fails if this process already stages output for `target`, because the later output would replace the earlier.
fn register_target(target: &Path, name: &str) -> Result<()> {
    static REGISTERED_TARGETS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let canonical_path =
        get_parent_directory(target).canonicalize().context(name)?.join(target.file_name().unwrap_or_default());
    let mut registered_targets = lock(&REGISTERED_TARGETS);
    if registered_targets.contains(&canonical_path) {
        return Err(usage!("{name}: two of -o, --stats and --rejects name this file"));
    }
    registered_targets.push(canonical_path);
    Ok(())
}

impl Sink {
    pub fn open<'a>(path: Option<&Path>, inputs: impl Iterator<Item = &'a Path>) -> Result<Self> {
        let Some(path) = path.filter(|path| *path != Path::new("-")) else {
            let file = streams::open_stdout().context("stdout")?;
            sys::grow_pipe(&file);
            return Ok(Self { file, name: "stdout".into(), is_stdout: true, replacement: None });
        };
        let name = path.display().to_string();

        if store::is_directory(path)? || name.ends_with('/') {
            return Err(failure!("{name}: is a directory; -o needs a file (hshuffle writes directories)"));
        }
        if store::is_remote(path) {
            let mut is_input = false;
            for input in inputs.filter(|input| store::is_remote(input)) {
                is_input |= store::canonicalize_path(input)? == store::canonicalize_path(path)?;
            }
            let existing = objects::find(path)?;
            let replaced_input = if is_input { existing.map(|original| original.identity) } else { None };
            let replacement = Some(Replacement { target: path.into(), temp_file: None, replaced_input });
            return Ok(Self {
                file: SpillFile::create_anonymous(store::get_local_staging_directory())?,
                name,
                is_stdout: false,
                replacement,
            });
        }
        let existing = store::find_metadata(path)?;
        let target = follow_links(path).context(&name)?;
        let is_replaceable = existing.as_ref().is_none_or(fs::Metadata::is_file);
        let (Some(target), true) = (target, is_replaceable) else {
            let file = File::options().append(true).open(path).context(&name)?;
            sys::grow_pipe(&file);
            return Ok(Self { file, is_stdout: name == "/dev/stdout", name, replacement: None });
        };
        register_target(&target, &name)?;
        let (file, temp_file) = match sys::create_anonymous_file(get_parent_directory(&target)) {
            Ok(file) => (file, None),
            Err(_) => {
                create_named_temp_file(&target, &name).map(|((file, path), guard)| (file, Some((path, guard))))?
            }
        };
        let mut replaced_input = None;
        if let Some(original) = existing {
            rustix::fs::access(&target, rustix::fs::Access::WRITE_OK).context(&name)?;
            AccessControl::from_path(&target).and_then(|access| access.apply(&file)).context(&name)?;
            for input in inputs.filter(|input| !store::is_remote(input)) {
                if store::find_metadata(input)?
                    .is_some_and(|input| (input.dev(), input.ino()) == (original.dev(), original.ino()))
                {
                    replaced_input = Some(FileIdentity::from(&original));
                }
            }
        }
        Ok(Self { file, name, is_stdout: false, replacement: Some(Replacement { target, temp_file, replaced_input }) })
    }

    /// Sends `dialect` to an hpipe tool that reads from this pipe.
    pub fn announce_dialect(&self, dialect: &Dialect) {
        pipe_status::announce_dialect(&self.file, dialect.to_code());
    }

    /// Whether an hpipe tool that reads from this pipe has requested a typed header line. Clears the request.
    pub fn take_request_for_types(&self) -> bool {
        pipe_status::take_types_request(&self.file)
    }

    pub fn is_terminal(&self) -> bool {
        io::IsTerminal::is_terminal(&self.file)
    }

    /// The number of columns, if the sink is a terminal.
    pub fn get_terminal_width(&self) -> Option<usize> {
        // A terminal that does not know its size reports 0 columns.
        let size = rustix::termios::tcgetwinsize(&self.file).ok()?;
        Some(if size.ws_col == 0 { usize::MAX } else { size.ws_col.into() })
    }

    pub fn as_destination(&self, codec: Option<Codec>) -> Destination<'_> {
        Destination {
            file: &self.file,
            name: &self.name,
            codec,
            allows_broken_pipe: self.is_stdout,
            has_manifest: false,
        }
    }

    pub fn publish(mut self) -> Result<()> {
        let Some(replacement) = self.replacement.take() else { return Ok(()) };
        let conflict_error =
            || failure!("{}: another writer modified the file after it was opened, so it was not replaced", self.name);
        if store::is_remote(&replacement.target) {
            return store::upload_file(&self.file, &replacement.target, |complete| match replacement.replaced_input {
                Some(input_identity)
                    if objects::find(&replacement.target)?.map(|original| original.identity)
                        != Some(input_identity) =>
                {
                    Err(conflict_error())
                }
                _ => cleanup::publish_result(complete),
            });
        }
        // A network file system may not report a full disk until the file is synced.
        if replacement.replaced_input.is_some() || replacement.temp_file.is_some() {
            self.file.sync_data().context(&self.name)?;
        }
        let original = store::find_metadata(&replacement.target)?;
        if replacement
            .replaced_input
            .is_some_and(|input_identity| original.as_ref().map(FileIdentity::from) != Some(input_identity))
        {
            return Err(conflict_error());
        }
        cleanup::publish_result(|| {
            match original {
                Some(original) if original.nlink() > 1 => self.replace_preserving_links(&replacement),
                None if replacement.temp_file.is_none() && sys::link_file(&self.file, &replacement.target).is_ok() => {
                    Ok(())
                }
                _ => self.replace_target(&replacement),
            }
            .context(&self.name)
        })
    }

    fn replace_target(&self, replacement: &Replacement) -> io::Result<()> {
        match &replacement.temp_file {
            Some((path, _)) => fs::rename(path, &replacement.target),
            None => Ok(create_hidden_sibling(&replacement.target, |path| sys::link_file(&self.file, path))?
                .persist(&replacement.target)?),
        }
    }

    /// A rename would detach the target from its other hard links, so the result is copied into the existing inode.
    /// During the copy, the target path refers to the staged file, so it is complete even after SIGKILL.
    fn replace_preserving_links(&mut self, replacement: &Replacement) -> io::Result<()> {
        let mut original_file = File::options().write(true).open(&replacement.target)?;
        let (old_len, new_len) = (original_file.metadata()?.len(), self.file.metadata()?.len());
        let backup_link = create_hidden_sibling(&replacement.target, |path| fs::hard_link(&replacement.target, path))?;
        self.replace_target(replacement)?;
        // Extending the file first detects a full disk before any existing byte is overwritten.
        let extend_result = copy_range(&mut self.file, &mut original_file, old_len..new_len);
        if extend_result.is_err()
            && original_file.set_len(old_len).is_ok()
            && fs::rename(backup_link.path(), &replacement.target).is_ok()
        {
            return extend_result;
        }
        let relink_result = extend_result
            .and_then(|()| copy_range(&mut self.file, &mut original_file, 0..old_len))
            .and_then(|()| original_file.set_len(new_len))
            .and_then(|()| fs::rename(backup_link.path(), &replacement.target));
        if let Err(error) = relink_result {
            print_diagnostic(format_args!(
                "warning: {} was written, but its other hard links were not updated: {error}",
                self.name
            ));
        }
        Ok(())
    }
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."))
}

/// Resolves symbolic links in `path`. Returns `None` if it refers to an open file descriptor, such as `/dev/stdout`.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        if path.starts_with("/proc") || path.starts_with("/dev/fd") {
            return Ok(None);
        }
        match path.read_link() {
            Ok(target) => path = get_parent_directory(&path).join(target),
            Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::NotFound) => {
                return Ok(Some(path));
            }
            Err(error) => return Err(error),
        }
    }
    Err(rustix::io::Errno::LOOP.into())
}

fn create_hidden_sibling<T>(
    target: &Path,
    create: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<tempfile::NamedTempFile<T>> {
    tempfile::Builder::new().prefix(TEMP_FILE_PREFIX).make_in(get_parent_directory(target), create)
}

fn create_named_temp_file(target: &Path, name: &str) -> Result<((File, PathBuf), Guard)> {
    cleanup::create_with_guard(|| {
        let temp_file =
            create_hidden_sibling(target, |path| File::options().read(true).write(true).create_new(true).open(path));
        let (file, path) = temp_file.and_then(|temp_file| Ok(temp_file.keep()?)).context(name)?;
        let path_to_delete = path.clone();
        Ok(((file, path), move || drop(fs::remove_file(path_to_delete))))
    })
}

fn copy_range(source: &mut File, destination: &mut File, range: std::ops::Range<u64>) -> io::Result<()> {
    source.seek(io::SeekFrom::Start(range.start))?;
    destination.seek(io::SeekFrom::Start(range.start))?;
    io::copy(&mut io::Read::take(source, range.end.saturating_sub(range.start)), destination).map(drop)
}
