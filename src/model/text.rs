//! Text from users and peers, made safe for a terminal.

/// Replaces control characters with their escapes, so that a name can neither move the cursor nor fake a line.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_text {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_controls_and_keeps_letters() {
        assert_eq!(super::printable("nœud\x1b[2J\nPASS\u{202e}"), "nœud\\u{1b}[2J\\nPASS\\u{202e}");
    }
}
