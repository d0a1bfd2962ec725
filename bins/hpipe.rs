//! The executable that contains every tool: `hpipe sort …`, or a link or copy named `hsort`.

mod hagg;
#[cfg(feature = "hql")]
mod hive;
mod hjob;
mod hjoin;
mod hmap;
mod hmerge;
#[cfg(feature = "hql")]
mod hql;
mod hshuffle;
mod hsort;
mod htable;
mod htop;

use hpipe_cli::{ToolEntry, dispatch};
use hpipe_core::runtime::allocator::HugePageAllocator;

#[global_allocator]
static ALLOCATOR: HugePageAllocator = HugePageAllocator;

fn main() {
    dispatch(&[
        ToolEntry::new::<hagg::Hagg>("hagg"),
        #[cfg(feature = "hql")]
        ToolEntry::new::<hive::Hive>("hive"),
        ToolEntry::new::<hjob::Hjob>("hjob"),
        ToolEntry::new::<hjoin::Hjoin>("hjoin"),
        ToolEntry::new::<hmap::Hmap>("hmap"),
        ToolEntry::new::<hmerge::Hmerge>("hmerge"),
        #[cfg(feature = "hql")]
        ToolEntry::new::<hql::Hql>("hql"),
        ToolEntry::new::<hshuffle::Hshuffle>("hshuffle"),
        ToolEntry::new::<hsort::Hsort>("hsort"),
        ToolEntry::new::<htable::Htable>("htable"),
        ToolEntry::new::<htop::Htop>("htop"),
        ToolEntry::new::<htop::Htop>("htopn"),
    ])
}
