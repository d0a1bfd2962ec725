//! Arguments that are parsed or compiled before use, such as a pattern or a time zone.

use hpipe_core::error::{Error, Result};
use hpipe_core::value::Value;

use crate::call::Call;
use crate::typing::TypedExpr;

/// An argument that `prepare` parses or compiles to a `T`: once if it is a constant, and otherwise at run time.
pub struct Prepared<T> {
    argument_index: usize,
    constant: Option<T>,
    prepare: fn(&[u8]) -> Result<T>,
}

impl<T> Prepared<T> {
    /// A constant argument is prepared immediately, so an invalid one is rejected before any row is read. If the
    /// argument is omitted, `default` is prepared instead.
    pub fn new(
        arguments: &[TypedExpr],
        argument_index: usize,
        default: &str,
        prepare: fn(&[u8]) -> Result<T>,
    ) -> Result<Self> {
        let constant = match arguments.get(argument_index).map(TypedExpr::as_constant) {
            Some(Some(Value::Text(text))) => Some(prepare(text).map_err(Error::into_usage)?),
            Some(_) => None,
            None => Some(prepare(default.as_bytes())?),
        };
        Ok(Self { argument_index, constant, prepare })
    }

    pub fn constant(&self) -> Option<&T> {
        self.constant.as_ref()
    }

    pub fn for_call<'p, 'a>(&'p self, call: &Call<'a, '_>) -> PreparedCache<'p, 'a, T> {
        PreparedCache {
            prepared: self,
            source_texts: if self.constant.is_some() {
                Vec::new()
            } else {
                call.text_argument(self.argument_index).into_owned()
            },
            cache: Vec::new(),
        }
    }
}

/// The prepared argument for each row of a chunk. A non-constant argument is cached by its source text.
pub struct PreparedCache<'p, 'a, T> {
    prepared: &'p Prepared<T>,
    /// The argument's text in each row. Empty if the argument is a constant.
    source_texts: Vec<&'a [u8]>,
    cache: Vec<(&'a [u8], T)>,
}

impl<T> PreparedCache<'_, '_, T> {
    #[inline(always)]
    pub fn get(&mut self, row: usize) -> Result<&T> {
        /// Bounds the cache, because a compiled pattern can use megabytes.
        const MAX_CACHE_ENTRIES: usize = 16;
        if let Some(constant) = &self.prepared.constant {
            return Ok(constant);
        }
        let cached_index = self.cache.iter().position(|(source, _)| *source == self.source_texts[row]);
        if cached_index.is_none() {
            self.cache.truncate(MAX_CACHE_ENTRIES);
            self.cache.push((
                self.source_texts[row],
                (self.prepared.prepare)(self.source_texts[row]).map_err(|error| hpipe_core::failure!("{error}"))?,
            ));
        }
        Ok(&self.cache[cached_index.unwrap_or(self.cache.len() - 1)].1)
    }
}
