//! A dialect's NULL markers: the field values that mean NULL.

use serde::{Deserialize, Serialize};

use super::Style;

pub const HIVE_NULL: &str = "\\N";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "SerializedNulls", into = "SerializedNulls")]
pub struct NullMarkers {
    /// All markers are read as NULL. The first is used for output.
    markers: Vec<String>,
    /// Bit `n` is set if a marker has `n` bytes. Bit 63 also covers all longer markers.
    length_mask: u64,
    /// Whether `--null-out` set the marker. If so, an empty marker need not be distinguishable from the empty string.
    pub is_explicit: bool,
}

impl PartialEq for NullMarkers {
    fn eq(&self, other: &Self) -> bool {
        self.markers == other.markers
    }
}

impl NullMarkers {
    /// `markers` must not be empty.
    pub fn new(markers: Vec<String>) -> Self {
        let length_mask = markers.iter().fold(0, |length_mask, marker| length_mask | 1 << marker.len().min(63));
        Self { markers, length_mask, is_explicit: false }
    }

    pub fn from_explicit(marker: &str) -> Self {
        Self { is_explicit: true, ..Self::new(vec![marker.into()]) }
    }

    /// The default markers: `\N`, and in CSV that is not tab-delimited also the unquoted empty field, as in PostgreSQL,
    /// DuckDB and Spark.
    pub fn default_for(delimiter: u8, style: Style) -> Self {
        let is_csv = style == Style::Csv && delimiter != b'\t';
        Self::new(if is_csv { vec![String::new(), HIVE_NULL.into()] } else { vec![HIVE_NULL.into()] })
    }

    /// Drops all but the output marker, because a table's metadata records only one.
    #[must_use]
    pub fn to_output_only(&self) -> Self {
        Self { is_explicit: self.is_explicit, ..Self::new(self.markers[..1].to_vec()) }
    }

    #[inline]
    pub fn output_marker(&self) -> &[u8] {
        self.markers[0].as_bytes()
    }

    pub fn markers(&self) -> impl Iterator<Item = &[u8]> {
        self.markers.iter().map(String::as_bytes)
    }

    #[inline(always)]
    pub fn contains(&self, field: &[u8]) -> bool {
        self.length_mask >> field.len().min(63) & 1 == 1
            && self.markers().any(|marker| marker.len() == field.len() && marker.iter().zip(field).all(|(a, b)| a == b))
    }

    /// Whether a marker may also parse as a number or boolean, as with `--null -1`. If so, a field that parses may
    /// still be NULL.
    pub fn may_parse_as_value(&self) -> bool {
        let contains_keyword =
            |marker: &str| ["NaN", "Inf", "true", "false"].iter().any(|value| marker.contains(value));
        self.markers.iter().any(|marker| marker.bytes().any(|byte| byte.is_ascii_digit()) || contains_keyword(marker))
    }
}

/// The serialized form of the markers. `_table.json` uses `Single`.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum SerializedNulls {
    Single(String),
    Multiple {
        #[serde(rename = "written")]
        output_marker: String,
        #[serde(rename = "others")]
        other_markers: Vec<String>,
    },
}

impl From<SerializedNulls> for NullMarkers {
    fn from(serialized: SerializedNulls) -> Self {
        match serialized {
            SerializedNulls::Single(marker) => Self::new(vec![marker]),
            SerializedNulls::Multiple { output_marker, other_markers } => {
                Self::new([vec![output_marker], other_markers].concat())
            }
        }
    }
}

impl From<NullMarkers> for SerializedNulls {
    fn from(NullMarkers { mut markers, .. }: NullMarkers) -> Self {
        let output_marker = markers.remove(0);
        if markers.is_empty() {
            Self::Single(output_marker)
        } else {
            Self::Multiple { output_marker, other_markers: markers }
        }
    }
}
