//! `aicache run`: becomes a command whose Python processes all load the client.
//!
//! The command replaces this process, so its signals, terminal and exit status are its own. The
//! client's files therefore outlive us: each version is unpacked once, into a private directory.

use super::{complain, not_run};
use anyhow::{Context, bail, ensure};
use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::Write,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

macro_rules! client_files {
    ($($module:literal),*) => {
        &[
            $((
                concat!("aicache/", $module, ".py"),
                include_str!(concat!("../../python/aicache/", $module, ".py")),
            ),)*
            ("sitecustomize.py", include_str!("../../python/startup/sitecustomize.py")),
        ]
    };
}

const FILES: &[(&str, &str)] = client_files![
    "__init__",
    "_advice",
    "_control",
    "_datasets",
    "_dry_run",
    "_faults",
    "_feed",
    "_fetchers",
    "_forked",
    "_hook",
    "_learned",
    "_listed",
    "_loaders",
    "_locators",
    "_mounts",
    "_naming",
    "_notice",
    "_recordings",
    "_records",
    "_renaming",
    "_samplers",
    "_seccomp",
    "_shared",
    "_touches"
];

/// Runs a command with its PyTorch loaders reporting their order
#[derive(clap::Args)]
pub struct Args {
    /// The command and its arguments, such as `python train.py`
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (program, arguments) = args.command.split_first().context("no command to run")?;
    let mut command = with_client(program, arguments);
    // Without it, as on a kernel before 5.3, the job only lacks its closing line.
    let _ = super::summary::print_at_exit();
    let error = command.exec();
    Ok(not_run(&command, &error))
}

/// A command whose Python processes load the client, if that can be unpacked.
pub(super) fn with_client(program: &OsStr, arguments: &[OsString]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments);
    match python_path() {
        Ok(path) => _ = command.env("PYTHONPATH", path),
        Err(error) => complain(format_args!("running without the Python client: {error:#}")),
    }
    command
}

/// The job's `PYTHONPATH`, with the client in front.
fn python_path() -> anyhow::Result<OsString> {
    let client = unpack_somewhere()?;
    let mut path = client.into_os_string();
    // An empty entry would put the working directory on the path.
    if let Some(own) = env::var_os("PYTHONPATH").filter(|own| !own.is_empty()) {
        path.push(":");
        path.push(own);
    }
    Ok(path)
}

/// Prefers the user's cache directory, which the other nodes of a cluster often share.
fn unpack_somewhere() -> anyhow::Result<PathBuf> {
    let absolute = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    if let Some(Ok(client)) = cache.map(|cache| unpack(&cache.join("aicache-python"))) {
        return Ok(client);
    }
    let base = env::temp_dir().join(format!("aicache-python-{}", nix::unistd::geteuid()));
    unpack(&std::path::absolute(&base)?).with_context(|| format!("cannot use {}", base.display()))
}

/// Safe to race with itself, as the ranks of a job do: each file appears whole or not at all.
fn unpack(base: &Path) -> anyhow::Result<PathBuf> {
    if base.as_os_str().as_encoded_bytes().contains(&b':') {
        bail!("PYTHONPATH cannot hold a path with a colon");
    }
    let make = |directory: &Path| {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)
    };
    make(base)?;
    let found = fs::symlink_metadata(base)?;
    ensure!(
        found.uid() == nix::unistd::geteuid().as_raw() && found.mode() & 0o022 == 0,
        "another user could change the code in it"
    );
    let client = base.join(version());
    make(&client.join("aicache"))?;
    for (name, text) in FILES {
        let path = client.join(name);
        if !fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
            let mut file = tempfile::NamedTempFile::new_in(&client)?;
            file.write_all(text.as_bytes())?;
            file.persist(path)?;
        }
    }
    Ok(client)
}

fn version() -> String {
    let mut hasher = blake3::Hasher::new();
    for (name, text) in FILES {
        hasher.update(name.as_bytes()).update(text.as_bytes());
    }
    hasher.finalize().to_hex()[..16].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn every_module_of_the_client_is_unpacked_and_damage_is_mended() {
        let base = tempfile::tempdir().unwrap();
        let client = unpack(base.path()).unwrap();
        fs::write(client.join("aicache/_feed.py"), "cut short").unwrap();
        assert_eq!(unpack(base.path()).unwrap(), client);

        let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("python/aicache");
        for entry in fs::read_dir(package).unwrap().map(Result::unwrap) {
            if entry.path().extension().is_some_and(|ext| ext == "py") {
                let unpacked = fs::read(client.join("aicache").join(entry.file_name()));
                assert_eq!(unpacked.ok(), fs::read(entry.path()).ok(), "{entry:?}");
            }
        }
    }

    #[test]
    fn code_is_not_put_where_others_can_write() {
        let base = tempfile::tempdir().unwrap();
        fs::set_permissions(base.path(), fs::Permissions::from_mode(0o777)).unwrap();
        assert!(unpack(base.path()).is_err());
        assert_eq!(fs::read_dir(base.path()).unwrap().count(), 0);
    }
}
