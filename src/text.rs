//! Text from users and sources, made safe for a terminal or a log.

use std::fmt::Display;

/// Escapes control characters, so that a file name can neither add a line nor steer a terminal.
pub fn one_line(text: impl Display) -> String {
    let mut line = String::new();
    for character in text.to_string().chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_add_a_line_or_steer_a_terminal() {
        assert_eq!(super::one_line("é\n\x1b[2J"), r"é\n\u{1b}[2J");
    }
}
