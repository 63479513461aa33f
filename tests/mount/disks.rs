//! Small filesystems of their own, for tests that freeze or unmount one, or need coarse times.

use crate::harness::{is_mounted, succeed};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

/// An ext4 image on a loop device. It takes root.
pub struct Disk {
    pub point: PathBuf,
    home: TempDir,
}

impl Disk {
    pub fn new() -> Self {
        Self::formatted(&[])
    }

    /// Its times count whole seconds, as Lustre's do.
    pub fn with_whole_seconds() -> Self {
        Self::formatted(&["-I", "128"])
    }

    fn formatted(options: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let (image, point) = (
            home.path().join("image"),
            home.path().canonicalize().unwrap().join("point"),
        );
        File::create(&image).unwrap().set_len(128 << 20).unwrap();
        succeed(
            Command::new("mkfs.ext4")
                .arg("-qF")
                .args(options)
                .arg(image),
        );
        fs::create_dir(&point).unwrap();
        let disk = Self { point, home };
        disk.mount();
        fs::remove_dir(disk.path("lost+found")).unwrap();
        disk
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.point.join(name)
    }

    pub fn mount(&self) {
        let image = self.home.path().join("image");
        succeed(
            Command::new("mount")
                .args(["-o", "loop"])
                .arg(image)
                .arg(&self.point),
        );
    }

    pub fn detach(&self) {
        succeed(Command::new("umount").arg("-l").arg(&self.point));
    }

    /// Every change to it hangs until the result is dropped.
    pub fn freeze(&self) -> Frozen<'_> {
        succeed(Command::new("fsfreeze").arg("-f").arg(&self.point));
        Frozen(self)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if is_mounted(&self.point) {
            let _ = Command::new("umount").arg("-l").arg(&self.point).status();
        }
    }
}

pub struct Frozen<'a>(&'a Disk);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze")
            .arg("-u")
            .arg(&self.0.point)
            .status();
    }
}
