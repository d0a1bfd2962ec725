//! Replaces this process with the `hpipe` in the same directory, under the tool's name. `cargo install` cannot create
//! links, so it installs one launcher for each tool. A release build of a launcher links only the C library, since the
//! standard library would make it twenty times larger.

#![expect(unsafe_code, reason = "without the standard library, every system call is a foreign function")]

use core::ffi::{CStr, c_char, c_int};

const TOOL_NAME: &CStr = match CStr::from_bytes_with_nul(concat!(env!("CARGO_BIN_NAME"), "\0").as_bytes()) {
    Ok(name) => name,
    Err(_) => unreachable!(),
};
const EXECUTABLE_NAME: &[u8] = b"hpipe\0";
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize;

type PathBuffer = [u8; MAX_PATH_BYTES + EXECUTABLE_NAME.len()];

#[cfg(panic = "abort")]
#[panic_handler]
fn abort_on_panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

/// The precompiled `core` library refers to this symbol, although nothing unwinds.
#[cfg(panic = "abort")]
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

// Without the standard library, nothing else links the C library.
#[link(name = "c")]
unsafe extern "C" {
    #[cfg(target_os = "macos")]
    fn _NSGetExecutablePath(path: *mut u8, size: *mut u32) -> c_int;
}

/// Stores the path of this executable in `path`, with links resolved so that a link to a launcher works from any
/// directory. Returns whether it succeeded.
fn find_own_path(path: &mut PathBuffer) -> bool {
    #[cfg(not(target_os = "macos"))]
    let unresolved_path = *b"/proc/self/exe\0";
    #[cfg(target_os = "macos")]
    let unresolved_path = {
        let mut buffer = [0; MAX_PATH_BYTES];
        // SAFETY: the size is that of `buffer`. If it is too small, `buffer` stays an empty path.
        unsafe { _NSGetExecutablePath(buffer.as_mut_ptr(), &mut (MAX_PATH_BYTES as u32)) };
        buffer
    };
    // SAFETY: `unresolved_path` ends in a NUL, and `path` has a capacity of `PATH_MAX` bytes.
    !unsafe { libc::realpath(unresolved_path.as_ptr().cast(), path.as_mut_ptr().cast()) }.is_null()
}

/// Writes the tool's name and `parts` to stderr, and then the description of `errno`.
fn print_error(parts: &[&[u8]]) {
    for part in [TOOL_NAME.to_bytes(), b": "].iter().chain(parts) {
        // SAFETY: the pointer and the length are those of `part`.
        unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
    }
    // SAFETY: `perror` accepts a null prefix.
    unsafe { libc::perror(core::ptr::null()) };
}

// Rust's own entry point would reopen closed standard streams as /dev/null, which would hide them from the tool.
#[unsafe(no_mangle)]
extern "C" fn main(argument_count: c_int, arguments: *mut *const c_char) -> c_int {
    let mut path: PathBuffer = [0; _];
    if argument_count < 1 || !find_own_path(&mut path) {
        print_error(&[b"cannot find the path of this executable: "]);
        return 1;
    }
    let name_start = path.iter().rposition(|&byte| byte == b'/').map_or(0, |index| index + 1);
    path[name_start..][..EXECUTABLE_NAME.len()].copy_from_slice(EXECUTABLE_NAME);
    // SAFETY: `arguments` has at least one element and ends in a null pointer, and `path` ends in a NUL.
    unsafe {
        *arguments = TOOL_NAME.as_ptr();
        libc::execv(path.as_ptr().cast(), arguments);
    }
    let hint = b" (for a tool that works alone, copy hpipe to the tool's name): ";
    print_error(&[b"cannot execute ", &path[..name_start + EXECUTABLE_NAME.len() - 1], hint]);
    1
}
