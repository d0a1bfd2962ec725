//! Keys: their syntax, their order-preserving byte encoding, and their Hive and Spark hashes.

mod encoder;
pub mod encoding;
mod gnu;
pub mod hash;
mod printer;
mod set;
mod spec;
mod untyped_check;
mod word_codec;

pub use encoder::{KeyEncoder, RecordKeyOrder, RowOrdering, push_grouping_key};
pub use gnu::parse_sort_keys;
pub use printer::KeyPrinter;
pub use set::{KeyHasher, KeySet, MAX_SHORT_KEY_BYTES, pack_short_key};
pub use spec::{Collation, Key, KeySpec, bind_keys, describe_keys, parse_keys};
pub use untyped_check::check_untyped_keys;
pub use word_codec::WordCodec;
