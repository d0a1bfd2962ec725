//! Time zone lookup by Java's zone IDs, and conversion between UTC and local time.

use std::sync::{Arc, Mutex};

use bstr::ByteSlice;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

use super::Timestamp;
use crate::error::{Result, quote_value};
use crate::failure;
use crate::runtime::lock;

/// The time zone in which the running statement's timestamps correspond to Unix time and to the instants of a file.
pub struct SessionZone {
    pub name: String,
    pub rules: ZoneRules,
}

static SESSION_ZONE: Mutex<Option<Arc<SessionZone>>> = Mutex::new(None);

impl SessionZone {
    /// `None` is UTC. Statements run one at a time, so a process has one zone.
    pub fn set(name: Option<String>) -> Result<()> {
        let parse_zone = |name: String| ZoneRules::parse(name.as_bytes()).map(|rules| Arc::new(Self { name, rules }));
        *lock(&SESSION_ZONE) = name.map(parse_zone).transpose()?;
        Ok(())
    }

    pub fn get() -> Option<Arc<Self>> {
        lock(&SESSION_ZONE).clone()
    }

    pub fn get_rules() -> Option<ZoneRules> {
        Self::get().map(|zone| zone.rules.clone())
    }

    /// Validates a zone's name from a user, and resolves `LOCAL`. Returns the argument for `set`.
    pub fn resolve_name(name: &str) -> Result<Option<String>> {
        let name = if name.eq_ignore_ascii_case("local") { ZoneRules::get_system_name() } else { name.into() };
        ZoneRules::parse(name.as_bytes())?;
        Ok(Some(name).filter(|name| name != "UTC"))
    }
}

const JAVA_SHORT_IDS: [(&str, &str); 25] = [
    ("ACT", "Australia/Darwin"),
    ("AET", "Australia/Sydney"),
    ("AGT", "America/Buenos_Aires"),
    ("ART", "Africa/Cairo"),
    ("AST", "America/Anchorage"),
    ("BET", "America/Sao_Paulo"),
    ("BST", "Asia/Dhaka"),
    ("CAT", "Africa/Harare"),
    ("CNT", "America/St_Johns"),
    ("CST", "America/Chicago"),
    ("CTT", "Asia/Shanghai"),
    ("EAT", "Africa/Addis_Ababa"),
    ("ECT", "Europe/Paris"),
    ("IET", "America/Indianapolis"),
    ("IST", "Asia/Kolkata"),
    ("JST", "Asia/Tokyo"),
    ("MIT", "Pacific/Apia"),
    ("NET", "Asia/Yerevan"),
    ("NST", "Pacific/Auckland"),
    ("PLT", "Asia/Karachi"),
    ("PNT", "America/Phoenix"),
    ("PRT", "America/Puerto_Rico"),
    ("PST", "America/Los_Angeles"),
    ("SST", "Pacific/Guadalcanal"),
    ("VST", "Asia/Ho_Chi_Minh"),
];

#[derive(Clone)]
pub struct ZoneRules(TimeZone);

/// Parses a UTC offset such as `+08:00` or `-0330`.
fn parse_offset(text: &str) -> Option<Offset> {
    let digits = text.strip_prefix(['+', '-'])?;
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() > 2 => digits.split_at_checked(digits.len() - 2)?,
        None => (digits, "0"),
    };
    let minutes = minutes.parse::<u8>().ok().filter(|&minutes| minutes < 60)?;
    let seconds = i32::from(hours.parse::<u8>().ok()?) * 3600 + i32::from(minutes) * 60;
    Offset::from_seconds(if text.starts_with('-') { -seconds } else { seconds }).ok()
}

fn to_instant(time: Timestamp) -> jiff::Timestamp {
    let limit = if time.seconds < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
    jiff::Timestamp::from_second(time.seconds).unwrap_or(limit)
}

impl ZoneRules {
    /// Parses `name`: an IANA time zone name, one of Java's short IDs such as `PST`, or an offset such as `GMT+8`.
    pub fn parse(name: &[u8]) -> Result<Self> {
        let text = name.to_str_lossy();
        let offset_text = text.strip_prefix("GMT").or(text.strip_prefix("UTC")).unwrap_or(&text);
        if let Some(offset) = parse_offset(offset_text) {
            return Ok(Self(TimeZone::fixed(offset)));
        }
        let iana_name = JAVA_SHORT_IDS.iter().find(|(id, _)| *id == text).map_or(&*text, |(_, iana_name)| iana_name);
        let zone = if iana_name == "Z" { Ok(TimeZone::UTC) } else { TimeZone::get(iana_name) };
        zone.map(Self)
            .map_err(|_| failure!("{} is no time zone; they are named like Europe/Paris or GMT+8", quote_value(name)))
    }

    /// As in Java, a zone without an IANA name, such as that of `TZ=JST-9`, is named by its current offset.
    pub fn get_system_name() -> String {
        let zone = TimeZone::system();
        let minutes = zone.to_offset(to_instant(Timestamp::now())).seconds() / 60;
        match zone.iana_name() {
            Some(name) => name.into(),
            None if minutes == 0 => "UTC".into(),
            None => {
                format!("GMT{}{:02}:{:02}", if minutes < 0 { '-' } else { '+' }, minutes.abs() / 60, minutes.abs() % 60)
            }
        }
    }

    /// Converts the instant `utc` to this zone's local time.
    pub fn to_local(&self, utc: Timestamp) -> Timestamp {
        Timestamp { seconds: utc.seconds.saturating_add(self.0.to_offset(to_instant(utc)).seconds().into()), ..utc }
    }

    /// Converts the time `local` to UTC. As in Hive, a time that a transition skips uses the offset before the
    /// transition, and a time that it repeats uses the offset after it.
    pub fn to_utc(&self, local: Timestamp) -> Timestamp {
        let offset = match self.0.to_ambiguous_timestamp(Offset::UTC.to_datetime(to_instant(local))).offset() {
            AmbiguousOffset::Unambiguous { offset }
            | AmbiguousOffset::Gap { before: offset, .. }
            | AmbiguousOffset::Fold { after: offset, .. } => offset,
        };
        Timestamp { seconds: local.seconds - i64::from(offset.seconds()), ..local }
    }

    /// Returns the zone's abbreviation at the instant `utc`, such as `CEST`.
    pub fn get_abbreviation(&self, utc: Timestamp) -> String {
        self.0.to_offset_info(to_instant(utc)).abbreviation().into()
    }
}
