//! Reads the AWS config and credentials files as people write them for the AWS command line.
//!
//! The SDK's parser is stricter than that tool's, and ignores a whole file for one line that it
//! dislikes. So each line is rewritten to the SDK's form, and what it still refuses is an error.

use crate::source::{
    Error, Result,
    store::{credentials::variable, http::describe, refusal::is_word},
};
use aws_runtime::env_config::file::{EnvConfigFileKind as Kind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};
use encoding_rs_io::DecodeReaderBytesBuilder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::{
    fs::File,
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
};

/// What the SDK does not allow in a profile's name.
const IN_NAME: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'/')
    .remove(b'@')
    .remove(b':')
    .remove(b'+');

pub struct Profile {
    pub files: EnvConfigFiles,
    /// As the files now spell it.
    pub name: String,
}

impl Profile {
    /// The profile that is `asked` for, or else the one that the environment names.
    pub async fn load(asked: Option<&str>) -> Result<Self> {
        let name = asked
            .map(String::from)
            .or_else(|| variable("AWS_PROFILE"))
            .or_else(|| variable("AWS_DEFAULT_PROFILE"));
        let name = identifier(name.as_deref().unwrap_or("default"));
        let (mut files, mut names) = (EnvConfigFiles::builder(), Vec::new());
        for (kind, variable, default) in [
            (Kind::Config, "AWS_CONFIG_FILE", "~/.aws/config"),
            (
                Kind::Credentials,
                "AWS_SHARED_CREDENTIALS_FILE",
                "~/.aws/credentials",
            ),
        ] {
            let path = path(variable, default);
            let text = tidy(&read(&path), kind).map_err(|line| {
                Error::Failed(format!(
                    "error parsing {} on line {line}: a setting's name is not one word",
                    path.display()
                ))
            })?;
            names.extend(profiles_in(&path, kind, &text).await?);
            files = files.with_contents(kind, text);
        }
        names.retain(|it| it.eq_ignore_ascii_case(&name));
        names.sort();
        names.dedup();
        if names.len() > 1 {
            tracing::warn!("the AWS profiles {names:?} differ only in case; {name:?} is used");
        }
        Ok(Self {
            name: <[String; 1]>::try_from(names).map_or(name, |[only]| only),
            files: files.build(),
        })
    }
}

fn path(name: &str, default: &str) -> PathBuf {
    let path = PathBuf::from(variable(name).as_deref().unwrap_or(default));
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// A file that cannot be read counts as empty, since the environment may hold all that is needed.
fn read(path: &Path) -> String {
    let mut bytes = Vec::new();
    let decode = |file| {
        DecodeReaderBytesBuilder::new()
            .build(file)
            .read_to_end(&mut bytes)
    };
    match File::open(path).and_then(decode) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            tracing::warn!("cannot read {}: {error}", path.display());
        }
        _ => {}
    }
    String::from_utf8_lossy(&bytes).into()
}

/// Has the SDK parse `text` under the file's name, so that an error gives the file and the line.
async fn profiles_in(path: &Path, kind: Kind, text: &str) -> Result<Vec<String>> {
    let path = path.to_string_lossy();
    let (fs, env) = (Fs::from_slice(&[(&path, text)]), Env::from_slice(&[]));
    let files = EnvConfigFiles::builder().with_file(kind, &*path).build();
    match aws_config::profile::load(&fs, &env, &files, None).await {
        Ok(sections) => Ok(sections.profiles().map(Into::into).collect()),
        Err(error) => Err(Error::Failed(describe(&error))),
    }
}

fn identifier(name: &str) -> String {
    utf8_percent_encode(name.trim().trim_matches(['"', '\'']), IN_NAME).to_string()
}

/// Gives one line for each line, or the number of one that sets something with no proper name.
fn tidy(text: &str, kind: Kind) -> std::result::Result<String, usize> {
    // The indentation of a setting with no value, under which others may be nested.
    let mut parent = None;
    let mut lines = Vec::new();
    for (index, raw) in text.lines().enumerate() {
        let (line, indent) = (raw.trim(), raw.len() - raw.trim_start().len());
        lines.push(if line.is_empty() || line.starts_with(['#', ';']) {
            String::new()
        } else if let Some((title, _)) = line.strip_prefix('[').and_then(|it| it.split_once(']')) {
            parent = None;
            format!("[{}]", section(title.trim(), kind))
        } else if let Some((key, value)) = without_comment(line).split_once(['=', ':']) {
            let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
            if key.contains(char::is_whitespace) {
                match indent {
                    0 => return Err(index + 1),
                    // It continues a value, such as a long command.
                    _ => raw.into(),
                }
            } else if parent.is_some_and(|parent| indent > parent) {
                format!("  {key} = {value}")
            } else {
                parent = value.is_empty().then_some(indent);
                match &*key {
                    "source_profile" => format!("{key} = {}", identifier(value)),
                    _ if indent > 0 && !is_word(&key) => raw.into(),
                    _ => format!("{key} = {value}"),
                }
            }
        } else {
            raw.into()
        });
    }
    Ok(lines.join("\n"))
}

fn section(title: &str, kind: Kind) -> String {
    match (kind, title.split_once(char::is_whitespace)) {
        (Kind::Credentials, _) => identifier(title),
        (_, Some((word, name))) if word.eq_ignore_ascii_case("profile") => {
            format!("profile {}", identifier(name))
        }
        (_, Some((word, name))) => format!("{} {name}", word.to_ascii_lowercase()),
        (_, None) if title != "default" && title.eq_ignore_ascii_case("default") => {
            format!("profile {title}")
        }
        (_, None) => title.into(),
    }
}

fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices(['#', ';']).map(|(at, _)| &line[..at]);
    marks
        .find(|before| before.ends_with([' ', '\t']))
        .unwrap_or(line)
}
