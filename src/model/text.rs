//! Text from users, peers and the kernel.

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

/// The kernel's form of a CPU list, such as `0-3,8`, with every number under `limit`.
pub fn parse_list(text: &str, limit: usize) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let number = |text: &str| text.trim().parse::<usize>().ok().filter(|&number| number < limit);
        let (first, last) = number(first).zip(number(last)).filter(|(first, last)| first <= last)?;
        numbers.extend(first..=last);
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_controls_and_keeps_letters() {
        assert_eq!(super::printable("nœud\x1b[2J\nPASS\u{202e}"), "nœud\\u{1b}[2J\\nPASS\\u{202e}");
    }
}
