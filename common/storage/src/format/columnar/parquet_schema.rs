//! Rewrites the leaf types of a Parquet schema, for values that the Arrow layer of the `parquet` crate would otherwise
//! reject or round.

use std::sync::Arc;

use parquet::basic::Type as Physical;
use parquet::errors::Result;
use parquet::schema::types::{PrimitiveTypeBuilder, SchemaDescriptor, Type, TypePtr};

/// Copies `schema`, replacing each leaf for which `replace` returns a type.
pub fn replace_leaves(
    schema: &SchemaDescriptor,
    replace: impl Fn(&Type) -> Option<PrimitiveTypeBuilder>,
) -> Result<SchemaDescriptor> {
    fn visit_node(node: &TypePtr, replace: &dyn Fn(&Type) -> Option<PrimitiveTypeBuilder>) -> Result<TypePtr> {
        Ok(match &**node {
            Type::GroupType { basic_info, fields } => {
                let fields = fields.iter().map(|field| visit_node(field, replace)).collect::<Result<_>>()?;
                Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields })
            }
            leaf => replace(leaf).map(PrimitiveTypeBuilder::build).transpose()?.map_or(node.clone(), Arc::new),
        })
    }
    visit_node(&schema.root_schema_ptr(), &replace).map(SchemaDescriptor::new)
}

/// A builder with the name and repetition of `leaf`, the type `physical`, and no logical type.
pub fn create_leaf_builder(leaf: &Type, physical: Physical) -> PrimitiveTypeBuilder<'_> {
    Type::primitive_type_builder(leaf.name(), physical).with_repetition(leaf.get_basic_info().repetition())
}
