//! Divides text into members that threads encode independently: compressed members, or the blocks of a SequenceFile.

use std::io;

use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::resources::KB;

use crate::codec::Codec;
use crate::format::sequence_file;

const SEQUENCE_FILE_BLOCK_BYTES: usize = 256 * KB;

#[derive(Clone, Copy)]
pub enum Framing {
    Compressed(Codec),
    SequenceFile(Option<Codec>),
}

impl Framing {
    /// The length of the first member of `text`, if it is complete. It depends only on the text, never on block
    /// boundaries.
    fn find_member_len(self, text: &[u8]) -> Option<usize> {
        match self {
            Self::Compressed(codec) => Some(codec.member_size()).filter(|&len| len <= text.len()),
            Self::SequenceFile(_) => memchr::memchr(b'\n', text.get(SEQUENCE_FILE_BLOCK_BYTES..)?)
                .map(|offset| SEQUENCE_FILE_BLOCK_BYTES + offset + 1),
        }
    }

    /// Appends the encoding of `members`, which `MemberSplitter::split` has returned with `position`, to `out`.
    pub fn encode(self, mut members: &[u8], position: Position, out: &mut Buffer) -> io::Result<()> {
        let [header, trailer] = match self {
            _ if !position.is_first && !position.is_last => Default::default(),
            Self::Compressed(codec) => codec.build_header_and_trailer(),
            Self::SequenceFile(codec) => [sequence_file::build_header(codec)?, Vec::new()],
        };
        out.extend(if position.is_first { &header } else { &[] });
        // Empty output still needs one member to be a valid file.
        let mut needs_member = position.is_first;
        while std::mem::take(&mut needs_member) || !members.is_empty() {
            let member;
            (member, members) = members.split_at(self.find_member_len(members).unwrap_or(members.len()));
            match self {
                Self::Compressed(codec) => codec.compress(member, out)?,
                Self::SequenceFile(codec) => sequence_file::write_records(member, codec, out)?,
            }
        }
        out.extend(if position.is_last { &trailer } else { &[] });
        Ok(())
    }
}

/// Where a run of members is in its file.
#[derive(Clone, Copy)]
pub struct Position {
    is_first: bool,
    is_last: bool,
}

#[derive(Default)]
pub struct MemberSplitter {
    pub buffered: Buffer,
    has_emitted: bool,
}

impl MemberSplitter {
    /// Appends `text`, and moves all complete members to `members`. Returns `None` if there is nothing to encode.
    pub fn split(&mut self, text: &[u8], framing: Framing, is_last: bool, members: &mut Buffer) -> Option<Position> {
        self.buffered.extend(text);
        let mut emitted_len = if is_last { self.buffered.len() } else { 0 };
        while let Some(len) = framing.find_member_len(&self.buffered[emitted_len..]) {
            emitted_len += len;
        }
        if emitted_len == 0 && !is_last {
            return None;
        }
        std::mem::swap(&mut self.buffered, members);
        self.buffered.clear();
        self.buffered.extend(&members[emitted_len..]);
        members.truncate(emitted_len);
        Some(Position { is_first: !std::mem::replace(&mut self.has_emitted, true), is_last })
    }
}
