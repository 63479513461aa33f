//! Sizes, rates, durations, modes and owners as people type them. Each is a clap value parser.
//!
//! A value that could mean two things is refused with a spelling that cannot.

use bytesize::ByteSize;
use nix::unistd::{Group, User};
use std::time::Duration;

type Parsed<T> = Result<T, String>;

/// Sums of a few sizes, and a clock plus a duration, must not overflow.
const MAX_BYTES: u64 = 1 << 60;
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// `64MiB`, `2TB` or `0`. A bare `G` is binary, as it is to Slurm, Docker and systemd.
pub fn size(text: &str) -> Parsed<u64> {
    let text = text.trim();
    let bytes = match text.chars().last().map(|last| last.to_ascii_lowercase()) {
        _ if text == "0" => return Ok(0),
        Some('0'..='9') => return Err("a size needs a unit, as in 64MiB or 2TB".into()),
        Some('k' | 'm' | 'g' | 't' | 'p') => format!("{text}iB").parse::<ByteSize>(),
        _ => text.parse(),
    };
    match bytes {
        Ok(bytes) if bytes.as_u64() <= MAX_BYTES => Ok(bytes.as_u64()),
        Ok(_) => Err("a size is at most 1EiB".into()),
        Err(_) => Err("expected a size, such as 64MiB or 1.5TB".into()),
    }
}

/// Bytes a second, from `200MB/s`, `200MB`, `10Gbit/s` or `10Gbps`.
pub fn rate(text: &str) -> Parsed<u64> {
    let text = text.trim();
    let amount = text.strip_suffix("/s").or(text.strip_suffix("/S"));
    let amount = amount.unwrap_or(text).trim_end();
    let lower = amount.to_ascii_lowercase();
    let bytes = if let Some(bits) = lower.strip_suffix("bit").or(amount.strip_suffix("bps")) {
        size(&format!("{bits}B")).map(|bits| bits / 8)
    } else if amount.ends_with('b') {
        return Err("write B for bytes, as in 200MB/s, or bit for bits, as in 10Gbit/s".into());
    } else {
        size(amount)
    };
    let bytes = bytes.ok().filter(|&bytes| bytes > 0);
    bytes.ok_or("expected a rate above zero with a unit, such as 200MB/s or 10Gbit/s".into())
}

/// `90s`, `10m` or `1h 30m`. Case does not matter, so `M` is minutes and not months.
pub fn duration(text: &str) -> Parsed<Duration> {
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("a duration is at most 10 years".into()),
        Err(_) => Err("expected a duration with a unit, such as 90s, 10m or 2h".into()),
    }
}

/// Permission bits in octal: `644`, `0644` or `0o644`.
pub fn mode(text: &str) -> Parsed<u16> {
    let text = text.trim();
    let mode = u16::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8);
    let mode = mode.ok().filter(|&mode| mode <= 0o777);
    mode.ok_or("expected an octal mode up to 777, such as 644".into())
}

/// A user's number or name.
pub fn user(text: &str) -> Parsed<u32> {
    let named = || Some(User::from_name(text.trim()).ok()??.uid.as_raw());
    id(text).or_else(named).ok_or("no such user".into())
}

/// A group's number or name.
pub fn group(text: &str) -> Parsed<u32> {
    let named = || Some(Group::from_name(text.trim()).ok()??.gid.as_raw());
    id(text).or_else(named).ok_or("no such group".into())
}

/// The kernel reserves the last number to mean nobody at all.
fn id(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_needs_a_unit_unless_it_is_zero() {
        for (text, bytes) in [
            ("0", 0),
            ("64MiB", 64 << 20),
            (" 64 mib ", 64 << 20),
            ("2TB", 2_000_000_000_000),
            ("1.5G", 3 << 29),
            ("4Gi", 4 << 30),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "100", "-1GB", "1,5GB", "GB", "9999999999999999999TB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_rate_never_takes_bits_for_bytes() {
        assert_eq!(rate("200MB/s"), Ok(200_000_000));
        assert_eq!(rate("1MiB"), Ok(1 << 20));
        assert_eq!(rate("10Gbit/s"), Ok(1_250_000_000));
        assert_eq!(rate("10 Gbps"), Ok(1_250_000_000));
        for text in ["10Gb/s", "100", "0", "0MB/s", "5MB/h"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_capital_m_is_minutes() {
        assert_eq!(duration("10M"), Ok(Duration::from_secs(600)));
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        assert!(duration("60").is_err());
        assert!(duration("999999years").is_err());
    }

    #[test]
    fn a_mode_is_octal_however_it_is_written() {
        for text in ["640", "0640", "0o640"] {
            assert_eq!(mode(text), Ok(0o640));
        }
        assert!(mode("4755").is_err());
        assert!(mode("689").is_err());
    }
}
