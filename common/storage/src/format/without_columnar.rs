//! Replaces the binary formats with errors, in a build without the `columnar` feature.

use std::sync::Arc;

use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::{Column, Relation};
use hpipe_core::runtime::resources::Resources;

use super::{BinaryFile, ByteSink, SerdeOptions, StorageFormat};
use crate::codec::Codec;
use crate::store::ByteSource;

fn unsupported_format_error(storage: StorageFormat) -> Error {
    failure!("this build has no {storage}; install hpipe with its default features")
}

pub fn open_binary_file(
    storage: StorageFormat,
    _: &SerdeOptions,
    _: Arc<dyn ByteSource>,
    name: &str,
) -> Result<Box<dyn BinaryFile>> {
    Err(unsupported_format_error(storage).context(name))
}

pub fn write_binary_file(
    _: Relation,
    (storage, _): (StorageFormat, &SerdeOptions),
    _: Option<Codec>,
    _: ByteSink,
    _: &Resources,
) -> Result<()> {
    Err(unsupported_format_error(storage))
}

pub fn parse_avro_columns(_: &str) -> Result<Vec<Column>> {
    Err(unsupported_format_error(StorageFormat::Avro))
}
