//! Attributes as typed JSON. One operation and `all` give the same shape.

use serde_json::{Map, Value, json};

use super::Answer;
use crate::{
    fabric::congestion::query::Dump,
    mad::{
        congestion::{Attribute, Field, Kind},
        field::{gid_at, hex},
    },
    model::{Lid, congestion::ReadStatus},
};

pub fn document(lid: Lid, answers: &[Answer]) -> Value {
    let entry = |(asked, answer): &Answer| {
        let value = match answer {
            Ok(dump) => attribute(dump),
            Err(error) => json!({ "status": error.outcome(), "error": error.to_string() }),
        };
        (asked.name().to_owned(), value)
    };
    json!({ "schema_version": 1, "lid": lid, "attributes": answers.iter().map(entry).collect::<Map<_, _>>() })
}

fn attribute(dump: &Dump) -> Value {
    let mut value = object(dump.fields, &dump.data);
    value["status"] = json!(ReadStatus::Read);
    let (list, label) = match dump.attribute {
        Attribute::SwitchPortCongestionSetting => ("ports", "port"),
        Attribute::CaCongestionSetting => ("service_levels", "sl"),
        Attribute::CongestionControlTable => ("entries", "index"),
        Attribute::CongestionLog => {
            value["raw"] = hex(&dump.data).into();
            ("entries", "index")
        }
        _ => return value,
    };
    let numbered = |(number, data): &(usize, Vec<u8>)| {
        let mut entry = object(dump.entry_fields, data);
        entry[label] = json!(number);
        entry
    };
    value[list] = dump.entries.iter().map(numbered).collect();
    value
}

fn object(fields: &[Field], data: &[u8]) -> Value {
    let member = |field: &Field| match field.kind {
        Kind::Decimal | Kind::Hex => (field.key.into(), json!(field.number(data))),
        Kind::Flag => (field.key.into(), json!(field.number(data) != 0)),
        Kind::PortMask | Kind::SlMask => (field.key.into(), json!(field.members(data))),
        Kind::Gid => (field.key.into(), json!(gid_at(field.bytes(data), 0))),
        Kind::Key => (format!("{}_nonzero", field.key), json!(field.number(data) != 0)),
    };
    Value::Object(fields.iter().map(member).collect())
}
