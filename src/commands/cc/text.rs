//! Attributes as `ibccquery` prints them.

use super::Answer;
use crate::{
    fabric::congestion::query::Dump,
    mad::{
        congestion::{Attribute, Field, Kind},
        field::hex,
    },
    model::Lid,
};

/// One attribute, byte for byte. That includes the CC_Key, for whoever asks for CongestionKeyInfo by name.
pub fn as_ibccquery(dump: &Dump, only_port: Option<u8>) -> String {
    attribute(dump, only_port, true)
}

/// Every attribute or why it is missing, with the key hidden, since such a listing ends up in tickets.
pub fn all(lid: Lid, answers: &[Answer], only_port: Option<u8>) -> String {
    let section = |(asked, answer): &Answer| match answer {
        Ok(dump) => attribute(dump, only_port, false).trim_end().to_owned() + "\n",
        Err(error) => format!("# {}: Lid {lid}: {}: {error}\n", asked.name(), error.outcome()),
    };
    answers.iter().map(section).collect::<Vec<_>>().join("\n")
}

fn attribute(dump: &Dump, only_port: Option<u8>, show_key: bool) -> String {
    let lines = |fields: &[Field], data: &[u8]| -> String {
        fields.iter().map(|field| line(field.name, &value(field, data, show_key))).collect()
    };
    let mut text = format!("# {}: Lid {}\n{}", dump.attribute.name(), dump.lid, lines(dump.fields, &dump.data));
    let (gap, label, end) = match dump.attribute {
        Attribute::SwitchPortCongestionSetting if only_port.is_some() => ("", None, ""),
        Attribute::SwitchPortCongestionSetting => ("", Some("Port"), "\n"),
        Attribute::CongestionLog => ("\n", None, "\n"),
        Attribute::CaCongestionSetting => ("\n", Some("SL"), "\n"),
        // ibccquery takes a limit of 0 for an empty table.
        Attribute::CongestionControlTable if dump.entries.len() == 1 => return text + "\n",
        Attribute::CongestionControlTable => ("\n", Some("Entry"), "\n"),
        _ => return text,
    };
    text += gap;
    for (number, entry) in &dump.entries {
        text.extend(label.map(|label| line(label, &number.to_string())));
        text += &(lines(dump.entry_fields, entry) + end);
    }
    text
}

fn line(name: &str, value: &str) -> String {
    format!("{:.<33}{value}\n", format!("{name}:"))
}

fn value(field: &Field, data: &[u8], show_key: bool) -> String {
    match field.kind {
        Kind::Decimal | Kind::Flag => field.number(data).to_string(),
        Kind::Key if !show_key => "<not displayed>".into(),
        Kind::Hex | Kind::SlMask | Kind::Key => format!("0x{:01$x}", field.number(data), field.width.div_ceil(8) * 2),
        Kind::PortMask | Kind::Gid => hex(field.bytes(data)),
    }
}
