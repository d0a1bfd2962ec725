//! Access control of a file or directory: its owner, group, mode and ACLs.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use super::sys;

#[derive(PartialEq)]
pub struct AccessControl {
    owner: u32,
    group: u32,
    mode: u32,
    acls: sys::Acls,
}

impl AccessControl {
    pub fn from_path(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self {
            owner: metadata.uid(),
            group: metadata.gid(),
            mode: metadata.mode() & 0o7777,
            acls: sys::get_acls(path),
        })
    }

    /// Applies the owner, group, mode and ACLs to `file`, and returns whether `fchown` could set both owner and group.
    /// Only root may change the owner, and only a member of a group may assign that group.
    pub fn apply(&self, file: &File) -> io::Result<bool> {
        let is_ownership_set = fchown(file, Some(self.owner), Some(self.group)).is_ok();
        if !is_ownership_set {
            drop(fchown(file, None, Some(self.group)));
        }
        sys::set_acls(file, &self.acls)?;
        file.set_permissions(Permissions::from_mode(self.mode))?;
        Ok(is_ownership_set)
    }

    /// Whether new files inherit the same group and ACLs in the directories described by `self` and `other`.
    pub fn has_same_inheritance(&self, other: &Self) -> bool {
        const SETGID: u32 = 0o2000;
        let get_inherited_group = |directory: &Self| (directory.mode & SETGID != 0).then_some(directory.group);
        get_inherited_group(self) == get_inherited_group(other) && self.acls == other.acls
    }
}
