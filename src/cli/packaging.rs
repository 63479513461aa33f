//! Hidden commands for the package script and the files that it ships.

use crate::config::Flags;
use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::{Shell, generate_to};
use clap_mangen::Man;
use std::{fs, path::PathBuf, process::ExitCode};

/// Writes the man pages and shell completions, laid out as under /usr/share
#[derive(clap::Args)]
pub struct ManualArgs {
    directory: PathBuf,
}

pub fn manual(args: ManualArgs) -> Result<ExitCode> {
    let make = |relative: &str| {
        let directory = args.directory.join(relative);
        fs::create_dir_all(&directory).map(|()| directory)
    };
    // Completions would offer hidden commands too.
    let all = super::Cli::command();
    let shown = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let mut command = clap::Command::new("aicache")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .subcommands(shown.cloned());
    clap_mangen::generate_to(command.clone(), make("man/man1")?)?;
    for helper in super::helper::Helper::command().get_subcommands() {
        Man::new(helper.clone())
            .section("8")
            .generate_to(make("man/man8")?)?;
    }
    for (shell, place) in [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Fish, "fish/vendor_completions.d"),
        (Shell::Zsh, "zsh/vendor-completions"),
    ] {
        generate_to(shell, &mut command, "aicache", make(place)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints one setting of a mount's TOML file, or fails if the file does not have it
#[derive(clap::Args)]
pub struct SettingArgs {
    file: PathBuf,
    key: String,
}

pub fn setting(args: SettingArgs) -> Result<ExitCode> {
    let flags = Flags::default().over_file(Some(&args.file))?;
    let value = flags.get(&args.key);
    let value = value.with_context(|| format!("{} sets no `{}`", args.file.display(), args.key))?;
    super::print(value.display())?;
    Ok(ExitCode::SUCCESS)
}
