//! A filter on top of the engine's, for the things that engines leave open.
//!
//! Keyrings belong to a uid, not to a container, so they would carry data between sandboxes. And a
//! workload that is root needs no capability to leave a setuid file in its workspace on the host.
//! Last, `fallocate` can take a whole disk in one call, so PID 1 is asked first.

use std::{io, os::fd::OwnedFd};

use libc::{c_long, sock_filter};
use napbox_protocol::settings::Settings;

use crate::sys;

#[cfg(target_arch = "x86_64")]
const NATIVE_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE_ARCH: u32 = 0xc000_00b7;
/// x86's x32 calls have the native architecture, and this bit in their number.
const X32_BIT: u32 = 0x4000_0000;
const SYS_FCHMODAT2: c_long = 452;

/// The calls that set a file's mode, each with the position of that argument.
const MODE_SETTERS: &[(c_long, u32)] = &[
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    (SYS_FCHMODAT2, 2),
    (libc::SYS_openat, 3),
    (libc::SYS_mknodat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1),
];
/// These take their mode in memory, which a filter cannot read. Their callers fall back to the
/// calls above.
const OPAQUE: &[c_long] = &[libc::SYS_openat2, libc::SYS_io_uring_setup];
const KEYRINGS: &[c_long] = &[libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key];

/// Offsets in what a filter reads.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

/// Under a disk limit, returns the descriptor on which allocations wait, if the kernel has that.
pub fn install(settings: &Settings) -> io::Result<Option<OwnedFd>> {
    let rules = refusals(settings.user.uid == 0);
    let allow = op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0);
    if settings.disk.is_some() && can_continue_calls() {
        let mut program = [&rules[..], &allocation_gate(), &[allow]].concat();
        if let Ok(listener) = sys::install_seccomp_listener(&mut program) {
            return Ok(Some(listener));
        }
    }
    sys::install_seccomp_filter(&mut [&rules[..], &[allow]].concat())?;
    Ok(None)
}

/// Linux 5.0 to 5.4 can hold a call, and cannot let it go on.
fn can_continue_calls() -> bool {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let version: Vec<u32> = release
        .split('.')
        .take(2)
        .filter_map(|part| part.parse().ok())
        .collect();
    version[..] >= [5, 5][..]
}

fn load(offset: u32) -> sock_filter {
    op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0)
}

fn number(call: c_long) -> u32 {
    u32::try_from(call).unwrap_or(u32::MAX)
}

/// Falls through its end for every call but a `fallocate` that frees nothing. Small ones are held
/// too: in a loop they take tens of gigabytes a second, and no write counter shows them.
fn allocation_gate() -> [sock_filter; 4] {
    const MODE: u32 = ARGUMENTS + 8;
    let frees = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE).unsigned_abs();
    [
        op(
            libc::BPF_JMP | libc::BPF_JEQ,
            number(libc::SYS_fallocate),
            0,
            3,
        ),
        load(MODE),
        op(libc::BPF_JMP | libc::BPF_JSET, frees, 1, 0),
        op(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
    ]
}

/// Falls through its end, with the call's number loaded, for every call that it does not decide.
fn refusals(workload_is_root: bool) -> Vec<sock_filter> {
    let allow = op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0);
    let fail = |errno: i32| {
        op(
            libc::BPF_RET,
            libc::SECCOMP_RET_ERRNO | errno.unsigned_abs(),
            0,
            0,
        )
    };

    let unless_equal = |value, skip| op(libc::BPF_JMP | libc::BPF_JEQ, value, 0, skip);
    let unless_any_bit = |bits| op(libc::BPF_JMP | libc::BPF_JSET, bits, 0, 1);

    // Other architectures number their calls differently, and would walk past every rule.
    let mut program = vec![
        load(ARCH),
        op(libc::BPF_JMP | libc::BPF_JEQ, NATIVE_ARCH, 1, 0),
        fail(libc::ENOSYS),
    ];
    program.extend([load(NUMBER), unless_any_bit(X32_BIT), fail(libc::ENOSYS)]);
    for call in KEYRINGS
        .iter()
        .chain(if workload_is_root { OPAQUE } else { &[] })
    {
        program.extend([unless_equal(number(*call), 1), fail(libc::ENOSYS)]);
    }
    for (call, position) in if workload_is_root { MODE_SETTERS } else { &[] } {
        program.extend([
            unless_equal(number(*call), 4),
            load(ARGUMENTS + 8 * position),
        ]);
        program.extend([
            unless_any_bit(libc::S_ISUID | libc::S_ISGID),
            fail(libc::EPERM),
            allow,
        ]);
    }
    program
}

fn op(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: u16::try_from(code).unwrap_or(u16::MAX),
        jt,
        jf,
        k,
    }
}
