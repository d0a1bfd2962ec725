//! Retains the members of each row's JSON document, so that several calls on one column parse it once.

use std::ops::Range;

use hpipe_core::error::Result;
use hpipe_core::value::json::{Json, Member};

/// A document, and its members if it is an object.
pub type Document<'a, 'c> = (Json<'a>, &'c [Member<'a>]);

#[derive(Clone)]
struct CachedDocument<'a> {
    text: &'a [u8],
    value: Json<'a>,
    members: Range<usize>,
}

/// Shared by a chunk and all selections from it.
#[derive(Default)]
pub struct DocumentCache<'a> {
    first_row: usize,
    /// The last document of each row, by the row's offset from `first_row`.
    documents: Vec<Option<CachedDocument<'a>>>,
    members: Vec<Member<'a>>,
}

impl<'a> DocumentCache<'a> {
    /// Bounds the cache for documents that have many members. Later rows are then parsed for each call.
    const MAX_MEMBERS: usize = 32 << 10;

    pub fn new(first_row: usize) -> Self {
        Self { first_row, ..Self::default() }
    }

    /// Parses `text`, which is a value of the block's row with index `row`. Returns `None` if it is only whitespace.
    #[inline]
    pub fn parse(&mut self, row: u32, text: &'a [u8]) -> Result<Option<Document<'a, '_>>> {
        let offset = row as usize - self.first_row;
        if self.documents.len() <= offset {
            self.documents.resize(offset + 1, None);
        }
        // `text` is immutable for the chunk's lifetime, so an equal address and length imply equal bytes.
        if let Some(cached) = self.documents[offset].as_ref().filter(|cached| std::ptr::eq(cached.text, text)) {
            return Ok(Some((cached.value, &self.members[cached.members.clone()])));
        }
        if text.trim_ascii_start().is_empty() {
            return Ok(None);
        }
        self.members.truncate(Self::MAX_MEMBERS);
        let start = self.members.len();
        let value = Json::parse_as_hive(text, &mut self.members)?;
        if self.members.len() <= Self::MAX_MEMBERS {
            self.documents[offset] = Some(CachedDocument { text, value, members: start..self.members.len() });
        }
        Ok(Some((value, &self.members[start..])))
    }
}
