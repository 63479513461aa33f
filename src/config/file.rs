//! The TOML file of a mount: one flat table whose keys are the flags.

use super::Flags;
use anyhow::{Context, Result, anyhow, ensure};
use std::{fs::File, io::Read, path::Path};
use toml::de::{DeTable, DeValue};

const MAX_BYTES: u64 = 1 << 20;

/// Relative paths in the file start at its directory.
pub fn read(path: &Path) -> Result<Flags> {
    let text = text_of(path).with_context(|| format!("cannot read {}", path.display()))?;
    let path = std::path::absolute(path)?;
    parse(&text, path.parent().unwrap_or(&path)).with_context(|| path.display().to_string())
}

fn text_of(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1MiB");
    String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8, as TOML must be"))
}

fn parse(text: &str, base: &Path) -> Result<Flags> {
    let line = |offset: usize| {
        let breaks = text.bytes().take(offset).filter(|&byte| byte == b'\n');
        format!("line {}", breaks.count() + 1)
    };
    let table = DeTable::parse(text).map_err(|error| {
        let line = line(error.span().map_or(0, |span| span.start));
        anyhow!(
            "{line}: {}; a setting looks like ram-size = \"4GiB\"",
            error.message()
        )
    })?;
    let mut flags = Flags::default();
    for (key, value) in table.get_ref() {
        let name = key.get_ref();
        let inserted = match value.get_ref() {
            DeValue::String(value) => flags.insert(name, value, base),
            DeValue::Table(_) | DeValue::Array(_) => Err(anyhow!(
                "`{name}` is a section or a list; the file has neither, only keys with one value"
            )),
            // As it was written, so that the mode 0o644 does not turn into 420.
            _ => flags.insert(name, &text[value.span()], base),
        };
        inserted.with_context(|| line(key.span().start))?;
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use clap::CommandFactory;

    fn flags(text: &str) -> Result<Flags> {
        parse(text, Path::new("/etc/aicache"))
    }

    #[test]
    fn a_file_saved_on_windows_and_spelled_otherwise_says_the_same() {
        let clean = flags("ram-size = '1GiB'\nallow-other = true\nmountpoint = '/m'\n");
        let other = "\u{feff}RAM_Size = '1GiB'\r\n\r\nallow_other = 'Yes'\r\nmount-point = '/m'";
        assert_eq!(flags(other).unwrap(), clean.unwrap());
    }

    #[test]
    fn modes_are_octal_and_paths_start_at_the_file() {
        let text = "source = 'data'\ncache-dir = 'cache'\nfile-mode = 0o640\ndir-mode = 750";
        let settings = flags(text).unwrap().settings().unwrap();
        assert_eq!(settings.source.unwrap(), "/etc/aicache/data");
        assert_eq!(settings.cache_dir.unwrap(), Path::new("/etc/aicache/cache"));
        assert_eq!(settings.file_mode, Some(0o640));
        assert_eq!(settings.dir_mode, Some(0o750));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, message) in [
            ("\nram-sise = '1GB'", "line 2: unknown key `ram-sise`"),
            ("cache-size = 100", "line 1: `cache-size`: a size needs a"),
            ("\n\nram-size = 4GiB", "line 3: "),
            ("[mount]\nuid = 0", "line 1: `mount` is a section"),
            ("uid = 0\nUID = 1", "is given twice"),
            ("region = ''", "`region` is empty"),
        ] {
            let error = format!("{:#}", flags(text).unwrap_err());
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn the_example_shows_a_valid_value_of_every_setting() {
        let example = include_str!("../../config/example.toml");
        let lines = example.lines().filter(|line| !line.starts_with("# "));
        let uncommented: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
        let text = uncommented.join("\n");
        flags(&text).unwrap();
        let keys = DeTable::parse(&text).unwrap().get_ref().len();
        assert_eq!(keys, Settings::command().get_arguments().count());
    }
}
