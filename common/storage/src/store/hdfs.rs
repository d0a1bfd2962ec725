//! Translates each `RemotePath` operation into HDFS calls. A file is written under a hidden name and then renamed, so
//! that it appears atomically, as an object does.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hdfs_native::client::FileStatus;
use hdfs_native::file::{FileReader, FileWriter};
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use hpipe_core::error::{Error, Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::MB;

use super::address::parse_authority_and_path;
use super::objects::Object;
use super::remote::{DirectoryAccess, ListingPage, ListingScope, PendingRead, RemotePath};
use super::runtime::get_runtime;
use super::{Entry, FileIdentity, generate_random_number};

/// The time limit of one call, including the client's own retries and failovers.
const CALL_TIMEOUT: Duration = Duration::from_secs(45);
const FIRST_CLOSE_DELAY: Duration = Duration::from_millis(10);
const MAX_CLOSE_DELAY: Duration = Duration::from_secs(2);
const MAX_WRITE_ATTEMPTS: usize = 8;
const TEMPORARY_PREFIX: &str = ".hpipe-upload-";
const WRITE_BYTES: u64 = MB as u64;
/// HDFS charges a whole block to the space quota while it is written, so a small file gets a small block.
const SMALL_BLOCK_BYTES: u64 = 4 * MB as u64;

type HdfsResult<T> = Result<T, HdfsError>;

#[derive(Clone)]
pub struct HdfsPath {
    client: Arc<Client>,
    /// The absolute path within the file system.
    path: String,
    url: PathBuf,
    /// The file's block locations, which are fetched by the first read.
    reader: Arc<tokio::sync::OnceCell<Option<FileReader>>>,
}

async fn with_timeout<T>(call: impl Future<Output = HdfsResult<T>>) -> HdfsResult<T> {
    let timeout_error = |_| std::io::Error::other(format!("timed out after {} seconds", CALL_TIMEOUT.as_secs()));
    tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(timeout_error)?
}

/// Drops the Java stack trace that follows the first line of a server's message.
fn convert_error(error: &HdfsError) -> Error {
    let message = match error {
        HdfsError::IOError(cause) => format!("HDFS cannot be reached: {cause}"),
        HdfsError::RPCError(_, message)
        | HdfsError::FatalRPCError(_, message)
        | HdfsError::PermissionDenied(message) => message.clone(),
        _ => error.to_string(),
    };
    failure!("{}", message.lines().next().unwrap_or_default())
}

fn not_found_to_none<T>(result: HdfsResult<T>) -> HdfsResult<Option<T>> {
    match result {
        Err(HdfsError::FileNotFound(_)) => Ok(None),
        // The NameNode reports a path below a file as a missing permission.
        Err(HdfsError::PermissionDenied(message)) if message.contains("is not a directory") => Ok(None),
        result => result.map(Some),
    }
}

fn to_object(status: &FileStatus) -> Option<Object> {
    let modified = SystemTime::UNIX_EPOCH + Duration::from_millis(status.modification_time);
    let identity = FileIdentity::from_object(status.length as u64, Some(&status.modification_time.to_string()));
    (!status.isdir).then_some(Object { identity, modified })
}

fn get_parent(path: &str) -> &str {
    &path[..path.rfind('/').unwrap_or_default().max(1)]
}

impl HdfsPath {
    pub fn from_url(url: &Path) -> Result<Self> {
        static CLIENTS: Mutex<BTreeMap<String, Result<Arc<Client>>>> = Mutex::new(BTreeMap::new());
        let connect = |authority: &String| {
            let _runtime_guard = get_runtime().enter();
            let builder = ClientBuilder::new().with_url(format!("hdfs://{authority}"));
            let client = builder.with_io_runtime(get_runtime().handle().clone()).build();
            client.map(Arc::new).map_err(|error| convert_error(&error))
        };
        let (authority, path) = parse_authority_and_path(url)?;
        let client = lock(&CLIENTS).entry(authority).or_insert_with_key(connect).clone();
        let client = client.map_err(|error| error.context(url.display()))?;
        Ok(Self { client, path, url: url.into(), reader: Arc::default() })
    }

    fn call<T>(&self, call: impl Future<Output = HdfsResult<T>>) -> Result<T> {
        get_runtime().block_on(with_timeout(call)).map_err(|error| convert_error(&error).context(self.url.display()))
    }

    async fn find_status(&self, path: &str) -> HdfsResult<Option<FileStatus>> {
        not_found_to_none(self.client.get_file_info(path).await)
    }

    fn get_temporary_path(&self, id: &str) -> String {
        format!("{}/{TEMPORARY_PREFIX}{id}", get_parent(&self.path).trim_end_matches('/'))
    }

    /// Creates the file at `path` from the chunks that `read_chunk` returns for the ranges of `0..size`.
    fn write_file(&self, path: &str, size: u64, read_chunk: impl Fn(Range<u64>) -> Result<Bytes>) -> Result<()> {
        // A NameNode whose block reports are late refuses to add a block. The library cannot repeat that call.
        for _ in 1..MAX_WRITE_ATTEMPTS {
            match self.try_write_file(path, size, &read_chunk) {
                Err(error) if error.to_string().contains("Not replicated yet") => {
                    self.call(self.client.delete(path, false))?
                }
                result => return result,
            };
        }
        self.try_write_file(path, size, &read_chunk)
    }

    fn try_write_file(&self, path: &str, size: u64, read_chunk: &impl Fn(Range<u64>) -> Result<Bytes>) -> Result<()> {
        let mut options = WriteOptions::default().permission(0o666).create_parent(true);
        options.block_size = (size <= SMALL_BLOCK_BYTES).then_some(SMALL_BLOCK_BYTES);
        let mut writer = self.call(self.client.create(path, options))?;
        for start in (0..size).step_by(WRITE_BYTES as usize) {
            self.call(writer.write_bytes(read_chunk(start..size.min(start + WRITE_BYTES))?))?;
        }
        self.call(self.close_file(&mut writer, path, size))
    }

    /// The NameNode refuses to close a file until a DataNode has reported its last block, and the library then sleeps
    /// for 500 ms. Once the NameNode has the file's `size`, that block is committed, so the call can be repeated sooner.
    async fn close_file(&self, writer: &mut FileWriter, path: &str, size: u64) -> HdfsResult<()> {
        let (mut delay, mut is_committed) = (FIRST_CLOSE_DELAY, false);
        loop {
            let wait_until_committed = async {
                loop {
                    tokio::time::sleep(delay).await;
                    delay = (delay * 2).min(MAX_CLOSE_DELAY);
                    if size > 0 && self.client.get_file_info(path).await?.length as u64 == size {
                        return HdfsResult::Ok(());
                    }
                }
            };
            // Both must be polled together. A suspended `close` can hold the lock on the client's connection, which would
            // block every other call.
            tokio::select! {
                biased;
                result = writer.close() => {
                    let is_closed = |error| convert_error(error).to_string().contains("not open for writing");
                    // A call that was abandoned may have closed the file.
                    return if is_committed && result.as_ref().is_err_and(is_closed) { Ok(()) } else { result };
                }
                result = wait_until_committed => result?,
            }
            is_committed = true;
        }
    }

    /// Returns `false` if the file exists and `overwrites` is not set.
    fn write_atomically(&self, bytes: &Bytes, overwrites: bool) -> Result<bool> {
        let temporary_path = self.get_temporary_path(&format!("{:016x}", generate_random_number()));
        let read_chunk = |range: Range<u64>| Ok(bytes.slice(range.start as usize..range.end as usize));
        let result = self.write_file(&temporary_path, bytes.len() as u64, read_chunk).and_then(|()| {
            self.call(async {
                match self.client.rename(&temporary_path, &self.path, overwrites).await {
                    Err(HdfsError::AlreadyExists(_) | HdfsError::FileNotFound(_)) if !overwrites => Ok(false),
                    result => result.map(|()| true),
                }
            })
        });
        if !matches!(result, Ok(true)) {
            // A leftover file is hidden.
            drop(self.call(self.client.delete(&temporary_path, false)));
        }
        result
    }

    /// Renames `source` to this path. Returns whether it has been renamed, by this call or by an earlier one.
    fn move_from(&self, source: &str) -> Result<bool> {
        self.call(async {
            if self.find_status(source).await?.is_some() {
                self.client.mkdirs(get_parent(&self.path), 0o777, true).await?;
                if not_found_to_none(self.client.rename(source, &self.path, true).await)?.is_some() {
                    return Ok(true);
                }
            }
            Ok(self.find_status(&self.path).await?.is_some())
        })
    }

    /// Returns `None` if the file no longer has `identity`.
    async fn read_range(&self, range: Range<u64>, identity: FileIdentity) -> HdfsResult<Option<Bytes>> {
        let open = async || {
            let reader = not_found_to_none(self.client.read(&self.path).await)?;
            let object = self.find_status(&self.path).await?.and_then(|status| to_object(&status));
            HdfsResult::Ok(reader.filter(|_| object.is_some_and(|object| object.identity == identity)))
        };
        let Some(reader) = self.reader.get_or_try_init(open).await? else { return Ok(None) };
        reader.read_range(range.start as usize, (range.end - range.start) as usize).await.map(Some)
    }
}

impl RemotePath for HdfsPath {
    fn is_root(&self) -> bool {
        self.path == "/"
    }

    fn get(&self) -> Result<Option<Bytes>> {
        let read = async || match not_found_to_none(self.client.read(&self.path).await)? {
            Some(reader) if reader.file_length() == 0 => Ok(Some(Bytes::new())),
            Some(reader) => reader.read_range(0, reader.file_length()).await.map(Some),
            None => Ok(None),
        };
        // The blocks of a file that is replaced during the first read are deleted.
        self.call(async { if let Ok(bytes) = read().await { Ok(bytes) } else { read().await } })
    }

    fn find(&self) -> Result<Option<Object>> {
        Ok(self.call(self.find_status(&self.path))?.and_then(|status| to_object(&status)))
    }

    fn start_read(&self, range: Range<u64>, identity: FileIdentity) -> PendingRead {
        let file = self.clone();
        let task = get_runtime().spawn(async move { with_timeout(file.read_range(range, identity)).await });
        Box::new(|| match get_runtime().block_on(task).expect("no read is cancelled") {
            Ok(Some(bytes)) => Ok(vec![bytes]),
            Ok(None) => Err(failure!("it was overwritten while it was being read; run the command again")),
            Err(error) => Err(convert_error(&error)),
        })
    }

    fn put(&self, bytes: Bytes) -> Result<()> {
        self.write_atomically(&bytes, true).map(drop)
    }

    fn try_create(&self, bytes: Bytes) -> Result<bool> {
        self.write_atomically(&bytes, false)
    }

    fn publish_at(&self, destination: &Path) -> Result<bool> {
        Self::from_url(destination)?.move_from(&self.path)
    }

    fn delete(&self) -> Result<()> {
        self.call(self.client.delete(&self.path, false)).map(drop)
    }

    fn delete_directory_marker(&self) -> Result<()> {
        self.call(async {
            match self.client.delete(&self.path, false).await {
                Err(HdfsError::RPCError(class, _)) if class.ends_with("PathIsNotEmptyDirectoryException") => Ok(()),
                result => result.map(drop),
            }
        })
    }

    fn create_directory(&self, access: DirectoryAccess) -> Result<()> {
        self.call(async {
            if self.find_status(&self.path).await?.is_some() {
                return Ok(());
            }
            let parent = get_parent(&self.path);
            self.client.mkdirs(parent, 0o777, true).await?;
            let parent_mode = u32::from(self.client.get_file_info(parent).await?.permission) & 0o777;
            let mode = match access {
                DirectoryAccess::Owner => 0o700,
                DirectoryAccess::ParentWriters => ((parent_mode & 0o222) >> 1) * 0o7,
                DirectoryAccess::SameAsParent => parent_mode,
            };
            self.client.mkdirs(&self.path, mode, false).await?;
            // `mkdirs` applies the umask. If another user has created the directory meanwhile, that user sets its mode.
            match self.client.set_permission(&self.path, mode).await {
                Err(HdfsError::PermissionDenied(_)) => Ok(()),
                result => result,
            }
        })
    }

    fn list(&self, scope: ListingScope, visit: &mut dyn FnMut(ListingPage) -> bool) -> Result<()> {
        if !self.call(self.find_status(&self.path))?.is_some_and(|status| status.isdir) {
            return Ok(());
        }
        let statuses = self.client.list_status_iter(&self.path, false);
        let mut page = ListingPage { entries: Vec::new(), has_marker: true };
        // For `Descendants`, the callers need only the first file of the directory itself.
        let lists_all = matches!(scope, ListingScope::Children);
        while (lists_all || page.entries.is_empty())
            && let Some(status) = self.call(async { not_found_to_none(statuses.next().await.transpose()) })?.flatten()
        {
            let name = status.path.rsplit('/').next().unwrap_or_default();
            if lists_all || !(status.isdir || name.starts_with(TEMPORARY_PREFIX)) {
                page.entries.push(Entry { name: name.into(), is_directory: status.isdir, object: to_object(&status) });
            }
        }
        visit(page);
        Ok(())
    }

    fn begin_upload(&self, token: &str) -> Result<String> {
        Ok(token.into())
    }

    fn upload_part(&self, upload_id: &str, _: usize, file: &File, range: Range<u64>) -> Result<String> {
        let read_chunk = |range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).context(self.url.display())?;
            Ok(bytes.into())
        };
        self.write_file(&self.get_temporary_path(upload_id), range.end, read_chunk).map(|()| String::new())
    }

    fn complete_upload(&self, upload_id: &str, _: &[String], _: &str) -> Result<()> {
        self.call(self.client.rename(&self.get_temporary_path(upload_id), &self.path, true))
    }

    fn abort_upload(&self, upload_id: &str) -> Result<()> {
        self.call(self.client.delete(&self.get_temporary_path(upload_id), false)).map(drop)
    }
}
