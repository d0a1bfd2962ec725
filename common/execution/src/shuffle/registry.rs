//! Assigns IDs to the partitions that occur in the rows, and creates their directories.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::runtime::lock;

use super::plan::Shuffle;

/// The partitions that have occurred in the rows so far. Their IDs are consecutive from 0, in an unspecified order.
pub struct PartitionRegistry {
    shuffle: Arc<Shuffle>,
    /// The directory under which partition directories are created, and the table name for error messages. If `None`,
    /// no directories are created.
    root: Option<(PathBuf, String)>,
    state: Mutex<RegistryState>,
}

#[derive(Default)]
struct RegistryState {
    /// The relative directory of each partition, indexed by partition ID.
    paths: Vec<PathBuf>,
    /// The partition ID of every directory created; `None` for an intermediate directory.
    partition_ids: HashMap<PathBuf, Option<u32>>,
}

impl PartitionRegistry {
    pub fn new(shuffle: &Arc<Shuffle>, root: Option<(&Path, &str)>) -> Result<Arc<Self>> {
        let root = root.map(|(root, table_name)| (root.into(), table_name.into()));
        let registry = Self { shuffle: shuffle.clone(), root, state: Mutex::default() };
        if shuffle.partitioning.dynamic_column_indexes.is_empty() {
            registry.get_or_register(shuffle.partitioning.static_prefix.clone())?;
        }
        Ok(Arc::new(registry))
    }

    pub fn get_or_register(&self, path: PathBuf) -> Result<u32> {
        let mut state = lock(&self.state);
        if let Some(&Some(partition_id)) = state.partition_ids.get(&path) {
            return Ok(partition_id);
        }
        let partition_id = state.paths.len() as u32;
        self.shuffle.validate_partition_count(state.paths.len() + 1)?;
        let new_directories: Vec<&Path> = path
            .ancestors()
            .take_while(|directory| directory.file_name().is_some() && !state.partition_ids.contains_key(*directory))
            .collect();
        for directory in new_directories.into_iter().rev() {
            self.create_directory(directory)?;
            state.partition_ids.insert(directory.into(), None);
        }
        state.partition_ids.insert(path.clone(), Some(partition_id));
        state.paths.push(path);
        Ok(partition_id)
    }

    fn create_directory(&self, path: &Path) -> Result<()> {
        let Some((root, table_name)) = &self.root else { return Ok(()) };
        match std::fs::create_dir(root.join(path)) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Err(failure!(
                "{table_name}/{}: collides with a partition whose name differs only in case, on a \
                 case-insensitive file system",
                path.display()
            )),
            result => result.context(format_args!("{table_name}/{}", path.display())),
        }
    }

    pub fn get_path(&self, partition_id: u32) -> PathBuf {
        lock(&self.state).paths[partition_id as usize].clone()
    }

    pub fn list_paths(&self) -> Vec<PathBuf> {
        lock(&self.state).paths.clone()
    }
}
