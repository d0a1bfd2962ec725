//! Linux-specific system calls, with fallbacks for other platforms.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;

use memmap2::MmapRaw;

pub use platform::*;

/// Makes all threads share one malloc arena, for small memory budgets. By default glibc creates an arena per thread,
/// and memory freed in one cannot be reused by the others.
#[allow(unsafe_code)]
pub fn use_single_malloc_arena() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only sets a parameter of the allocator, under its own lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Makes glibc return the copies of a long row to the kernel. By default it keeps allocations as large as any freed one in
/// its heap, where they fragment.
#[allow(unsafe_code)]
pub fn limit_malloc_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only sets parameters of the allocator, under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// After `raise_malloc_thresholds`, an allocation of this size or more is a mapping of its own.
pub const MMAP_THRESHOLD_BYTES: usize = 4 << 20;

/// Makes glibc retain large freed allocations. By default it returns each to the kernel, so the next allocation
/// page-faults again.
#[allow(unsafe_code)]
pub fn raise_malloc_thresholds() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only sets parameters of the allocator, under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        // A heap otherwise grows by one `mprotect` call for each few pages, which interrupts all other threads.
        libc::mallopt(libc::M_TOP_PAD, 32 << 20);
    }
}

/// Asks for huge pages in the mapped parts of `_addresses`. It is only advice, so a failure is ignored.
#[allow(unsafe_code)]
pub fn request_huge_pages(_addresses: Range<usize>) {
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes neither the contents nor the protection of any memory.
    unsafe {
        let start = _addresses.start - _addresses.start % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::madvise(std::ptr::without_provenance_mut(start), _addresses.end - start, libc::MADV_HUGEPAGE);
    }
}

/// Returns freed heap memory to the kernel. Call it before a large allocation that bypasses the heap.
#[allow(unsafe_code)]
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this touches no memory that is in use, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Sets the disposition of `signals` to `SIG_IGN`, so that a process that has published its output exits with status 0.
#[allow(unsafe_code)]
pub fn ignore_signals(signals: &[i32]) {
    for &signal in signals {
        // SAFETY: `SIG_IGN` installs no handler code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// The access ACL and, for a directory, the default ACL, as raw extended attribute values.
pub type Acls = [Option<Vec<u8>>; 2];

/// Sets the name that `ps` shows. The name is informational, so a failure is ignored.
pub fn set_process_name(name: &str) {
    if let Ok(_name) = std::ffi::CString::new(name) {
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::set_name(&_name);
    }
}

#[cfg(target_os = "linux")]
mod platform {
    use std::fs;
    use std::os::fd::AsRawFd;
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::Relaxed;

    use memmap2::Advice;
    use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags};

    use super::{Acls, AsFd, File, MmapRaw, Path, Range, io};

    /// Bit `n` is set if descriptor `n` (standard input or output) was closed when the process started.
    static CLOSED_AT_START: AtomicU8 = AtomicU8::new(0);

    /// Before `main`, the Rust runtime opens /dev/null in place of a closed standard stream, which would discard rows
    /// silently. This initializer runs before that.
    #[allow(unsafe_code)]
    #[used]
    // SAFETY: the function takes no arguments, and needs nothing that is set up later.
    #[unsafe(link_section = ".init_array")]
    static DETECT_CLOSED_STREAMS: extern "C" fn() = {
        extern "C" fn detect_closed_streams() {
            // SAFETY: querying a descriptor's flags is harmless whether or not it is open.
            let is_closed = |descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == -1;
            CLOSED_AT_START.store(u8::from(is_closed(0)) | u8::from(is_closed(1)) << 1, Relaxed);
        }
        detect_closed_streams
    };

    pub fn was_closed_at_start(descriptor: u8) -> bool {
        CLOSED_AT_START.load(Relaxed) >> descriptor & 1 == 1
    }

    pub fn is_anonymous_pipe(file: &File) -> bool {
        const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;
        rustix::fs::fstatfs(file).is_ok_and(|file_system| file_system.f_type == PIPEFS_MAGIC)
    }

    const ACL_NAMES: [&str; 2] = ["system.posix_acl_access", "system.posix_acl_default"];

    pub fn get_acls(path: &Path) -> Acls {
        /// Linux's XATTR_SIZE_MAX.
        const MAX_XATTR_BYTES: usize = 64 << 10;
        ACL_NAMES.map(|name| {
            let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
            rustix::fs::getxattr(path, name, rustix::buffer::spare_capacity(&mut value)).ok().map(|_| value)
        })
    }

    pub fn set_acls(file: &File, acls: &Acls) -> io::Result<()> {
        for (name, acl) in ACL_NAMES.into_iter().zip(acls) {
            match acl {
                Some(acl) => rustix::fs::fsetxattr(file, name, acl, rustix::fs::XattrFlags::empty())?,
                // Removal fails if the attribute is absent or unsupported, which is harmless.
                None => _ = rustix::fs::fremovexattr(file, name),
            }
        }
        Ok(())
    }

    /// Returns the physical memory in bytes, or the lowest limit of an enclosing cgroup (v1 or v2) if that is lower.
    pub fn get_system_memory() -> u64 {
        let system_info = rustix::system::sysinfo();
        let mut min_limit = (system_info.totalram as u64).saturating_mul(system_info.mem_unit.into());
        for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
            let (cgroup_root, limit_file_name, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
                [_, controllers, group] if controllers.split(',').any(|controller| controller == "memory") => {
                    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group)
                }
                _ => continue,
            };
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                let limit =
                    fs::read_to_string(Path::new(cgroup_root).join(group).join(limit_file_name)).unwrap_or_default();
                min_limit = min_limit.min(limit.trim().parse().unwrap_or(u64::MAX));
            }
        }
        min_limit
    }

    pub fn set_huge_pages(memory: &MmapRaw, is_enabled: bool) {
        let _ = memory.advise(if is_enabled { Advice::HugePage } else { Advice::NoHugePage });
    }

    /// Prefaults `range` for writing, with one system call.
    pub fn prefault_range(memory: &MmapRaw, range: Range<usize>) {
        let _ = memory.advise_range(Advice::PopulateWrite, range.start, range.len());
    }

    /// Changes the size of anonymous memory without copying it.
    #[allow(unsafe_code)]
    pub fn resize_mapping(memory: &mut MmapRaw, len: usize) -> io::Result<()> {
        // SAFETY: the mapping is anonymous, so it cannot run past the end of a file.
        unsafe { memory.remap(len, memmap2::RemapOptions::new().may_move(true)) }
    }

    /// Tries to raise the capacity of `pipe` to 1 MB, which reduces context switches, and returns the capacity. A
    /// descriptor that is not a pipe is unchanged.
    pub fn grow_pipe(pipe: impl AsFd) -> usize {
        rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20)
            .or_else(|_| rustix::pipe::fcntl_getpipe_size(&pipe))
            .unwrap_or(64 << 10)
    }

    /// Creates an `O_TMPFILE` file in `directory`. It is deleted when closed, unless `link_file` is called.
    pub fn create_anonymous_file(directory: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(directory, flags, Mode::from_raw_mode(0o666))?);
        fs::symlink_metadata(get_descriptor_path(&file))?;
        Ok(file)
    }

    pub fn link_file(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, get_descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn get_descriptor_path(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// Swaps two paths atomically. Not every file system supports this.
    pub fn exchange_paths(first: &Path, second: &Path) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(CWD, first, CWD, second, RenameFlags::EXCHANGE)?)
    }

    /// Frees the disk space of `len` bytes at `offset`, if the file system supports it.
    pub fn punch_hole(file: &File, offset: u64, len: u64) {
        let _ = rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
    }

    /// Whether any process has `file` open for writing, in which case the kernel denies a read lease. Returns `false`
    /// if leases are unavailable for `file`.
    #[allow(unsafe_code)]
    pub fn is_open_for_writing(file: &File) -> bool {
        const F_SETSIG: i32 = 10;
        let descriptor = file.as_raw_fd();
        // SAFETY: these calls take only integers. A lease break raises SIGURG, which is ignored, and not SIGIO.
        unsafe {
            libc::fcntl(descriptor, F_SETSIG, libc::SIGURG);
            if libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_RDLCK) == 0 {
                libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_UNLCK);
                return false;
            }
        }
        // NFS also returns EAGAIN if the client holds no delegation, so there the error does not imply a writer.
        let is_lease_denied = io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
        is_lease_denied
            && rustix::fs::fstatfs(file).is_ok_and(|file_system| file_system.f_type != libc::NFS_SUPER_MAGIC)
    }

    pub fn sync_file_system(file: &File) -> io::Result<()> {
        Ok(rustix::fs::syncfs(file)?)
    }

    pub fn is_signal_ignored(signal: i32) -> bool {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
    }

    pub fn list_child_pids(pid: i32) -> Vec<i32> {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let child_pid_lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
        child_pid_lists.flat_map(|pid_list| pid_list.split(' ').flat_map(str::parse).collect::<Vec<_>>()).collect()
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use super::{Acls, AsFd, File, MmapRaw, Path, Range, io};

    pub fn was_closed_at_start(_: u8) -> bool {
        false
    }

    pub fn is_anonymous_pipe(_: &File) -> bool {
        false
    }

    pub fn get_acls(_: &Path) -> Acls {
        Acls::default()
    }

    pub fn set_acls(_: &File, _: &Acls) -> io::Result<()> {
        Ok(())
    }

    /// A conservative default, which `-S` overrides.
    pub fn get_system_memory() -> u64 {
        4 << 30
    }

    pub fn set_huge_pages(_: &MmapRaw, _: bool) {}

    pub fn prefault_range(_: &MmapRaw, _: Range<usize>) {}

    pub fn resize_mapping(memory: &mut MmapRaw, len: usize) -> io::Result<()> {
        let (mut resized, copy_len) = (memmap2::MmapMut::map_anon(len)?, len.min(memory.len()));
        #[allow(unsafe_code)]
        // SAFETY: the mapping is borrowed mutably, so nothing else writes to it, and it has `copy_len` bytes.
        resized[..copy_len].copy_from_slice(unsafe { std::slice::from_raw_parts(memory.as_ptr(), copy_len) });
        *memory = resized.into();
        Ok(())
    }

    pub fn grow_pipe(_: impl AsFd) -> usize {
        64 << 10
    }

    pub fn create_anonymous_file(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn link_file(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn exchange_paths(_: &Path, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn punch_hole(_: &File, _: u64, _: u64) {}

    pub fn is_open_for_writing(_: &File) -> bool {
        false
    }

    pub fn sync_file_system(_: &File) -> io::Result<()> {
        rustix::fs::sync();
        Ok(())
    }

    pub fn is_signal_ignored(_: i32) -> bool {
        false
    }

    pub fn list_child_pids(_: i32) -> Vec<i32> {
        Vec::new()
    }
}
