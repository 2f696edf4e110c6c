//! The system calls that rustix lacks: by nix where it has them, and else raw.
//! This is the only module with `unsafe`.
#![allow(unsafe_code)]

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

use nix::{
    sys::{
        resource::{UsageWho, getrusage},
        signal::SigSet,
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{self, ForkResult},
};
use rustix::process::Pid;

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// The child's pid in the parent, `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: this program has one thread, so the child inherits no held lock and may run any code.
    match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Ok(Pid::from_raw(child.as_raw())),
        ForkResult::Child => Ok(None),
    }
}

/// Exits at once: nothing here is buffered, and exit handlers would only fault pages in.
pub fn exit(status: i32) -> ! {
    // SAFETY: takes no pointer and does not return.
    unsafe { libc::_exit(status) }
}

/// Undoes [`Signals::trap`], for a child about to execute a program.
pub fn unblock_signals() {
    let _ = SigSet::empty().thread_set_mask();
}

/// Clears any "ignore" inherited from the engine, which children would inherit in turn. SIGPIPE
/// stays ignored; the standard library restores it when it executes a program.
pub fn default_signal_dispositions() {
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
        let default = [0usize; 4];
        let set_size = size_of::<u64>();
        // SAFETY: all-zero is the kernel's `sigaction` for SIG_DFL, and outlives the call. The call
        // is raw because libc will not touch the signals that it reserves, which posix_spawn leaves
        // ignored.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                &raw const default,
                0usize,
                set_size,
            )
        };
    }
}

/// Every signal, blocked and readable from a descriptor.
pub struct Signals(SignalFd);

impl Signals {
    pub fn trap() -> io::Result<Self> {
        let all = SigSet::all();
        all.thread_set_mask()?;
        Ok(Self(SignalFd::with_flags(
            &all,
            SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
        )?))
    }

    pub fn next(&self) -> Option<i32> {
        self.0.read_signal().ok()??.ssi_signo.try_into().ok()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sends any signal, also a real-time one, which nix cannot name.
/// A `target` of -1 is every other process in the container.
pub fn kill(target: i32, signal: i32) {
    // SAFETY: takes no pointer. A target that has gone is not an error worth reporting.
    unsafe { libc::kill(target, signal) };
}

/// Changes whose permissions apply to files, and who owns new ones, but not who may signal this
/// process. Returns whether the kernel can.
pub fn set_filesystem_ids(uid: u32, gid: u32) -> bool {
    unistd::setfsgid(gid.into());
    unistd::setfsuid(uid.into()).as_raw() != u32::MAX
}

/// What the reaped children have written to disk, deleted files included.
pub fn bytes_written_by_children() -> u64 {
    getrusage(UsageWho::RUSAGE_CHILDREN)
        .map_or(0, |usage| usage.block_writes().unsigned_abs() * 512)
}

/// Makes `fd` survive exec under the number `target`. Only for a child about to execute a program.
pub fn inherit_as(fd: impl AsFd, target: i32) -> io::Result<()> {
    // SAFETY: whatever had that number is replaced, but a keeper's child has far fewer descriptors
    // than that.
    check(unsafe { libc::dup2(fd.as_fd().as_raw_fd(), target) }).map(drop)
}

/// Asks for one SIGIO when a file in `folder` is next read. Unlike inotify, this has no per-user
/// quota.
pub fn notify_on_read(folder: impl AsFd) {
    const DN_ACCESS: libc::c_int = 1;
    // SAFETY: F_NOTIFY takes an integer, and the descriptor is open.
    unsafe { libc::fcntl(folder.as_fd().as_raw_fd(), libc::F_NOTIFY, DN_ACCESS) };
}

pub fn install_seccomp_filter(program: &mut [libc::sock_filter]) -> io::Result<()> {
    let len = u16::try_from(program.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog {
        len,
        filter: program.as_mut_ptr(),
    };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies the program, which is valid for `len` instructions, during the
    // call.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

/// As [`install_seccomp_filter`], and returns the descriptor on which the calls that it holds
/// arrive.
pub fn install_seccomp_listener(program: &mut [libc::sock_filter]) -> io::Result<OwnedFd> {
    let len = u16::try_from(program.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog {
        len,
        filter: program.as_mut_ptr(),
    };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: the kernel copies the program, which is valid for `len` instructions, during the
    // call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    };
    let fd = check(i32::try_from(result).unwrap_or(-1))?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The call that made `listener` readable. There is none if a signal has interrupted it since.
pub fn receive_call(listener: impl AsFd) -> Option<libc::seccomp_notif> {
    let mut call = MaybeUninit::<libc::seccomp_notif>::zeroed();
    // SAFETY: the request's number carries the size of the struct, which bounds what the kernel
    // writes there. All-zero is a valid one.
    unsafe {
        check(libc::ioctl(
            listener.as_fd().as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            call.as_mut_ptr(),
        ))
        .ok()?;
        Some(call.assume_init())
    }
}

/// Fails a held call with `errno`, or with none lets it go on.
pub fn answer_call(listener: impl AsFd, id: u64, errno: Option<i32>) {
    const CONTINUE: u32 = 1;
    let flags = if errno.is_none() { CONTINUE } else { 0 };
    let answer = libc::seccomp_notif_resp {
        id,
        val: 0,
        error: -errno.unwrap_or(0),
        flags,
    };
    // SAFETY: the answer outlives the call. A caller that has gone needs none.
    unsafe {
        libc::ioctl(
            listener.as_fd().as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &raw const answer,
        )
    };
}

/// The kinds of System V IPC object.
#[derive(Clone, Copy)]
pub enum Ipc {
    Memory,
    Queue,
    Semaphores,
}

pub fn remove_ipc(kind: Ipc, id: i32) -> io::Result<()> {
    // SAFETY: IPC_RMID ignores the buffer, so null is allowed.
    let result = unsafe {
        match kind {
            Ipc::Memory => libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()),
            Ipc::Queue => libc::msgctl(id, libc::IPC_RMID, ptr::null_mut()),
            Ipc::Semaphores => libc::semctl(id, 0, libc::IPC_RMID),
        }
    };
    check(result).map(drop)
}
