//! Mounting and unmounting: by system call as root, and through `fusermount3` otherwise.

use super::link;
use crate::mount_table::FSTYPE;
use crate::sys::process;
use anyhow::{Context, Result, anyhow, bail};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    unistd::{getegid, geteuid},
};
use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};
use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub const NEEDS_CAPABILITY: &str =
    "mounting is not permitted; a container needs --cap-add SYS_ADMIN";
pub const NEEDS_ALLOW_OTHER: &str = "--allow-other needs user_allow_other in /etc/fuse.conf";

#[derive(Debug, thiserror::Error)]
#[error("it is busy: a process has a file or its working directory there (`fuser -vm` lists them)")]
pub struct Busy;

pub fn open_device() -> Result<File> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    device.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!(
            "FUSE is not permitted: /dev/fuse should have mode 666, and a container needs \
             --device /dev/fuse"
        ),
        _ => anyhow!(
            "FUSE is not available (/dev/fuse: {error}); run `modprobe fuse`, or give the \
             container --device /dev/fuse"
        ),
    })
}

/// The setuid program that mounts for ordinary users.
pub fn helper() -> Result<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    ["fusermount3", "fusermount"]
        .iter()
        .flat_map(|name| std::env::split_paths(&search).map(move |dir| dir.join(name)))
        .find(|program| program.is_file())
        .context("only root can mount without fusermount3; install the fuse3 package")
}

/// Mounts, and returns the device on which the kernel's requests arrive.
pub fn attach(source: &str, point: &Path, allow_other: bool, writable: bool) -> Result<File> {
    let device = open_device()?;
    let mut options = String::from("default_permissions");
    if allow_other {
        options.push_str(",allow_other");
    }
    if !geteuid().is_root() {
        let access = if writable { "rw" } else { "ro" };
        return attach_with_helper(source, point, &format!("{access},{options}"));
    }
    let (fd, gid) = (device.as_raw_fd(), getegid());
    let options = format!("fd={fd},rootmode=40000,user_id=0,group_id={gid},{options}");
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    flags.set(MsFlags::MS_RDONLY, !writable);
    match mount(Some(source), point, Some(FSTYPE), flags, Some(&*options)) {
        Ok(()) => Ok(device),
        Err(Errno::EPERM | Errno::EACCES) => {
            bail!(NEEDS_CAPABILITY)
        }
        Err(errno) => bail!(errno.desc()),
    }
}

fn attach_with_helper(source: &str, point: &Path, options: &str) -> Result<File> {
    let name = source.replace('\\', r"\\").replace(',', r"\,");
    let options = format!("nosuid,nodev,subtype=aicache,fsname={name},{options}");
    let (ours, theirs) = link::socket_pair()?;
    run_helper(&["-o", &options], point, theirs.into())?;
    let (_, mut descriptors) = process::receive(ours.as_fd(), &mut [0])?;
    let device = descriptors.pop().context("fusermount3 sent no device")?;
    Ok(device.into())
}

/// Unmounts. A `lazy` unmount cannot be [`Busy`]: whoever is inside stays there.
pub fn detach(point: &Path, lazy: bool) -> Result<()> {
    if !geteuid().is_root() {
        return run_helper(&[if lazy { "-uz" } else { "-u" }], point, Stdio::null());
    }
    let mut flags = MntFlags::UMOUNT_NOFOLLOW;
    flags.set(MntFlags::MNT_DETACH, lazy);
    umount2(point, flags).map_err(|errno| match errno {
        Errno::EBUSY => Busy.into(),
        _ => anyhow!(errno.desc()),
    })
}

/// Fails every request of the connection with this `major:minor`, now and from now on, whoever
/// still has its device open. It does nothing where the kernel's control files cannot be reached.
///
/// The number of a connection that has ended is given out again, so `is_alive` must confirm, once
/// the control file is open, that the connection that is meant still has it.
pub fn abort(device_number: &str, is_alive: impl FnOnce() -> bool) {
    if let Ok(mut control) = open_abort_file(device_number)
        && is_alive()
    {
        let _ = control.write_all(b"1");
    }
}

/// Opens the control file that aborts a connection when it is written to.
pub fn open_abort_file(device_number: &str) -> io::Result<File> {
    let minor = device_number
        .strip_prefix("0:")
        .ok_or(ErrorKind::NotFound)?;
    let name = format!("{minor}/abort");
    let path = Path::new("/sys/fs/fuse/connections").join(&name);
    let control = File::options().write(true).open(path);
    control.or_else(|_| open_in_own_fusectl(&name))
}

/// A container seldom has the control filesystem mounted. Root can make an instance that is
/// attached nowhere, on Linux 5.2 and later.
fn open_in_own_fusectl(name: &str) -> io::Result<File> {
    let context = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let root = fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::empty(),
    )?;
    Ok(openat(root, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn run_helper(arguments: &[&str], point: &Path, socket: Stdio) -> Result<()> {
    let mut command = Command::new(helper()?);
    command.args(arguments).arg("--").arg(point);
    command.env("_FUSE_COMMFD", "0").stdin(socket);
    let output = command.output().context("cannot run fusermount3")?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(()),
        text if text.ends_with("busy") => Err(Busy.into()),
        text if text.contains("user_allow_other") => bail!(NEEDS_ALLOW_OTHER),
        text => bail!("{text}"),
    }
}
