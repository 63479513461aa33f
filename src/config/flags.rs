//! Settings as text by key, which is the form in which they are merged and passed on.

use super::Settings;
use anyhow::{Result, anyhow, bail};
use clap::{Arg, ArgMatches, Command, CommandFactory, Parser, ValueHint, parser::ValueSource};
use std::{
    collections::BTreeMap,
    error::Error,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

/// The settings that were given, and no default. As clap arguments they are those of [`Settings`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags(BTreeMap<String, OsString>);

impl Flags {
    /// Takes a setting as a person spelled it, with paths relative to `base`.
    pub fn insert(&mut self, key: &str, value: &str, base: &Path) -> Result<()> {
        let letters = |key: &str| key.to_lowercase().replace(['-', '_', ' '], "");
        let command = Settings::command();
        let mut known = command.get_arguments();
        let Some(arg) = known.find(|arg| letters(&key_of(arg)) == letters(key)) else {
            bail!("unknown key `{key}`; the keys are the flags in `aicache mount --help`");
        };
        let value = if is_switch(arg) {
            match value.trim().to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => "true".into(),
                "false" | "no" | "off" | "0" => "false".into(),
                _ => bail!("`{key}` is true or false"),
            }
        } else if value.trim().is_empty() {
            bail!("`{key}` is empty; give it a value or leave it out");
        } else {
            anchored(arg, value.as_ref(), base)
        };
        if !arg.is_positional() {
            let alone = Self(BTreeMap::from([(key_of(arg), value.clone())]));
            alone.settings().map_err(|why| anyhow!("`{key}`: {why}"))?;
        }
        if self.0.insert(key_of(arg), value).is_some() {
            bail!("`{key}` is given twice");
        }
        Ok(())
    }

    /// Replaces a setting. `key` is its flag without the dashes.
    pub fn set(&mut self, key: &str, value: impl Into<OsString>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn get(&self, key: &str) -> Option<&OsStr> {
        self.0.get(key).map(OsString::as_os_str)
    }

    /// These flags, and whatever the TOML file sets that they do not.
    pub fn over_file(self, file: Option<&Path>) -> Result<Self> {
        let mut merged = file.map(super::file::read).transpose()?.unwrap_or_default();
        merged.0.extend(self.0);
        Ok(merged)
    }

    pub fn settings(&self) -> Result<Settings> {
        let arguments = std::iter::once("aicache".into()).chain(self.arguments());
        Settings::try_parse_from(arguments).map_err(|error| match error.source() {
            Some(cause) => anyhow!("{cause}"),
            None => anyhow!("{}", error.kind()),
        })
    }

    /// The command line that says the same.
    pub fn arguments(&self) -> Vec<OsString> {
        let command = Settings::command();
        let spell = |arg: &Arg| {
            let key = key_of(arg);
            let value = self.0.get(&key)?;
            if arg.is_positional() {
                // Without a source, the mount point would take its place.
                self.0.contains_key("source").then(|| value.clone())
            } else if is_switch(arg) {
                (value == "true").then(|| format!("--{key}").into())
            } else {
                let mut flag = OsString::from(format!("--{key}="));
                flag.push(value);
                Some(flag)
            }
        };
        command.get_arguments().filter_map(spell).collect()
    }
}

fn key_of(arg: &Arg) -> String {
    arg.get_long().unwrap_or(arg.get_id().as_str()).into()
}

fn is_switch(arg: &Arg) -> bool {
    !arg.get_action().takes_values()
}

/// Makes a path absolute, since the daemon leaves the directory that it was started in.
fn anchored(arg: &Arg, value: &OsStr, base: &Path) -> OsString {
    let is_directory_source = arg.get_id() == "source" && !value.to_string_lossy().contains(":/");
    if value.is_empty() || !(is_directory_source || arg.get_value_hint() == ValueHint::AnyPath) {
        return value.into();
    }
    match (Path::new(value).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest).into(),
        _ => base.join(value).into(),
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        // A deleted working directory is no obstacle to absolute paths.
        let here = std::env::current_dir().unwrap_or_else(|_| PathBuf::from("/proc/self/cwd"));
        for arg in Settings::command().get_arguments() {
            let id = arg.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::CommandLine)
                && let Some(value) = matches.get_raw(id).and_then(Iterator::last)
            {
                self.0.insert(key_of(arg), anchored(arg, value, &here));
            }
        }
        Ok(())
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        Settings::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Settings::augment_args_for_update(command)
    }
}
