//! The input of a function kernel, and the loops that handle NULL propagation and `--lenient` for it.

use std::borrow::Cow;
use std::rc::Rc;

use hpipe_core::error::{Kind, Result};
use hpipe_core::failure;
use hpipe_core::row::MAX_ROW_BYTES;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{Element, ItemRange, Type, Value, Vector, VectorData};

use crate::chunk::{Chunk, EvalResult};

/// A vectorized function implementation: maps the argument vectors to a result vector.
pub type Kernel = Box<dyn for<'a> Fn(&Call<'a, '_>) -> EvalResult<Vector<'a>> + Send + Sync>;

/// A function's arguments, for the rows of one chunk. The binder has cast each to its parameter's type.
pub struct Call<'a, 'c> {
    pub chunk: &'c Chunk<'a, 'c>,
    pub arguments: &'c [Rc<Vector<'a>>],
}

/// Rejects a result of `len` bytes if it exceeds `MAX_ROW_BYTES`. Call this before allocating the result.
pub fn validate_result_len(len: usize) -> Result<usize> {
    if len > MAX_ROW_BYTES { Err(failure!("the result would exceed the row size limit of 256 MB")) } else { Ok(len) }
}

impl<'a> Call<'a, '_> {
    pub fn argument<T: Element<'a>>(&self, index: usize) -> Cow<'_, [T]> {
        match &*self.arguments[index] {
            values @ Vector { data: VectorData::Nested(_), .. } => {
                values.to_json(self.chunk.arena).elements().into_owned().into()
            }
            values => values.elements(),
        }
    }

    /// Returns the arguments, which have `types`. Each one of a nested type is a `NestedVector`.
    pub fn read_arguments(&self, types: &[Type]) -> EvalResult<Vec<Rc<Vector<'a>>>> {
        let read_argument = |(values, &ty): (&Rc<Vector<'a>>, &Type)| match ty.is_nested() && !values.has_type(ty) {
            true => self.chunk.parse_nested(values, ty, None).map(Rc::new),
            false => Ok(values.clone()),
        };
        self.arguments.iter().zip(types).map(read_argument).collect()
    }

    /// Builds arrays of type `ty` from `elements`. `select` appends the indices of a row's elements, or returns false
    /// for NULL.
    #[inline(always)]
    pub fn select_elements(
        &self,
        ty: Type,
        elements: &Vector<'a>,
        mut select: impl FnMut(usize, &mut Vec<u32>) -> bool,
    ) -> Vector<'a> {
        let mut indices = Vec::new();
        let build_row = |row| {
            let start = indices.len();
            let has_value = select(row, &mut indices);
            (ItemRange::new(start..indices.len()), !has_value)
        };
        let (ranges, nulls) = (0..self.chunk.len()).map(build_row).unzip();
        Vector::new_nested(ty, ranges, vec![elements.gather(&indices)], nulls)
    }

    /// Rejects the first of `values` whose text would exceed `MAX_ROW_BYTES`.
    pub fn validate_sizes(&self, mut values: Vector<'a>) -> EvalResult<Vector<'a>> {
        let mut sizes = vec![0; values.len()];
        values.add_variable_sizes(1, &mut sizes);
        for (row, size) in sizes.into_iter().enumerate() {
            if let Err(error) = validate_result_len(size) {
                self.null_if_lenient(row, error).map_err(|error| self.chunk.row_error(row, error))?;
                values.set_null(row);
            }
        }
        Ok(values)
    }

    /// Returns the values of argument `index`, or `default` for every row if the call omits that argument.
    pub fn argument_or<T: Element<'a>>(&self, index: usize, default: T) -> Cow<'_, [T]> {
        self.arguments.get(index).map_or_else(|| vec![default; self.chunk.len()].into(), |vector| vector.elements())
    }

    pub fn text_argument(&self, index: usize) -> Cow<'_, [&'a [u8]]> {
        self.argument(index)
    }

    /// Copies `text` into the chunk's arena, where it stays valid for the lifetime of the chunk.
    #[inline]
    pub fn alloc_text(&self, text: impl AsRef<[u8]>) -> &'a [u8] {
        self.chunk.arena.alloc_slice_copy(text.as_ref())
    }

    /// Calls `compute` with each row index. The result is NULL for a row in which any argument is NULL.
    #[inline(always)]
    pub fn map_rows<T: Element<'a>>(&self, mut compute: impl FnMut(usize) -> T) -> EvalResult<Vector<'a>> {
        if self.arguments.iter().all(|values| values.nulls.is_empty()) {
            return Ok(Vector::new((0..self.chunk.len()).map(compute).collect(), Vec::new()));
        }
        self.try_map_rows(|index| Ok(Some(compute(index))))
    }

    /// Like `map_rows`, but `compute` may return `None` for NULL, or fail. Under `--lenient` a failure also gives NULL.
    #[inline(always)]
    pub fn try_map_rows<T: Element<'a>>(
        &self,
        mut compute: impl FnMut(usize) -> Result<Option<T>>,
    ) -> EvalResult<Vector<'a>> {
        let mut nulls = Vector::union_null_masks(self.arguments.iter().map(Rc::as_ref));
        let mut results = vec![T::default(); self.chunk.len()];
        for (index, slot) in results.iter_mut().enumerate() {
            if nulls.get(index) == Some(&true) {
                continue;
            }
            match compute(index)
                .or_else(|error| self.null_if_lenient(index, error).map(|_| None))
                .map_err(|error| self.chunk.row_error(index, error))?
            {
                Some(element) => *slot = element,
                None => {
                    nulls.resize(self.chunk.len(), false);
                    nulls[index] = true;
                }
            }
        }
        Ok(Vector::new(results, nulls))
    }

    /// Converts a data error in row `index` to NULL under `--lenient`. A usage error concerns the call, not the row,
    /// and is always returned.
    #[cold]
    pub fn null_if_lenient(&self, index: usize, error: hpipe_core::error::Error) -> Result<Value<'static>> {
        if error.kind() == Kind::Usage { Err(error) } else { self.chunk.row(index).null_if_lenient(error) }
    }

    /// Like `map_rows`, but `compute` receives the value of the first argument.
    #[inline(always)]
    pub fn map<A: Element<'a>, T: Element<'a>>(&self, compute: impl Fn(A) -> T) -> EvalResult<Vector<'a>> {
        let values = self.argument::<A>(0);
        self.map_rows(|index| compute(values[index].clone()))
    }

    /// Like `try_map_rows`, but `compute` receives the value of the first argument.
    #[inline(always)]
    pub fn try_map<A: Element<'a>, T: Element<'a>>(
        &self,
        compute: impl Fn(A) -> Result<Option<T>>,
    ) -> EvalResult<Vector<'a>> {
        let values = self.argument::<A>(0);
        self.try_map_rows(|index| compute(values[index].clone()))
    }

    /// Like `try_map_rows`, but `compute` receives the values of the first two arguments.
    #[inline(always)]
    pub fn try_map2<A: Element<'a>, B: Element<'a>, T: Element<'a>>(
        &self,
        mut compute: impl FnMut(A, B) -> Result<Option<T>>,
    ) -> EvalResult<Vector<'a>> {
        let (first, second) = (self.argument::<A>(0), self.argument::<B>(1));
        self.try_map_rows(|index| compute(first[index].clone(), second[index].clone()))
    }

    /// Builds a text vector: `write` appends each row's result to a buffer, or returns `false` for NULL.
    #[inline(always)]
    pub fn build_text(&self, mut write: impl FnMut(usize, &mut Buffer) -> Result<bool>) -> EvalResult<Vector<'a>> {
        let mut text = Buffer::default();
        self.try_map_rows(|index| {
            text.clear();
            let is_non_null = write(index, &mut text)?;
            validate_result_len(text.len())?;
            Ok(is_non_null.then(|| self.alloc_text(&*text)))
        })
    }

    /// Calls `compute_value` for every row, without NULL propagation. Use it for functions that handle NULL arguments
    /// or accept any type.
    #[inline(always)]
    pub fn compute_vector(
        &self,
        ty: Type,
        mut compute_value: impl FnMut(usize) -> Result<Value<'a>>,
    ) -> EvalResult<Vector<'a>> {
        self.chunk.compute_vector(ty, |index| compute_value(index).or_else(|error| self.null_if_lenient(index, error)))
    }
}
