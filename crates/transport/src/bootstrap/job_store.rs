//! Where ranks meet when mpirun or srun starts them on one host and gives no address.

use std::{fs, io, path::PathBuf};

use crate::{
    FolderStore, Store,
    control::host::{self, user},
};

/// A private temporary folder, named after the launcher's job. Its writer removes it afterwards.
pub(super) struct JobStore {
    folder: PathBuf,
    is_writer: bool,
}

impl JobStore {
    pub fn new(job: &str, is_writer: bool) -> Self {
        let name = format!("allfold-{:x}", host::hash(&format!("{job} {:?}", user())));
        Self { folder: std::env::temp_dir().join(name), is_writer }
    }

    /// The folder as a store, once it exists. Anyone can guess its name and make it first.
    fn open(&self) -> io::Result<FolderStore> {
        if is_private(&fs::symlink_metadata(&self.folder)?) {
            return Ok(FolderStore::new(&self.folder));
        }
        Err(io::Error::other(format!("{} is not a private folder of this user", self.folder.display())))
    }
}

impl Store for JobStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        self.open()?.set(key, value)
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        match self.open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            store => store?.get(key),
        }
    }

    fn is_local(&self) -> bool {
        true
    }
}

impl Drop for JobStore {
    fn drop(&mut self) {
        if self.is_writer && self.open().is_ok() {
            // What stays behind is stale, and harmless.
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

#[cfg(target_os = "linux")]
fn is_private(folder: &fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    folder.is_dir() && folder.uid() == user() && folder.mode() & 0o077 == 0
}

/// macOS and Windows give each user a temporary folder of their own.
#[cfg(not(target_os = "linux"))]
fn is_private(folder: &fs::Metadata) -> bool {
    folder.is_dir()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_folder_must_be_private_and_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("job");
        let store = JobStore { folder: folder.clone(), is_writer: true };
        assert_eq!(store.get("key").unwrap(), None);
        store.set("key", b"value").unwrap();
        assert_eq!(store.get("key").unwrap().unwrap(), b"value");

        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(store.get("key").is_err() && store.set("key", b"secret").is_err());

        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
        drop(store);
        assert!(!folder.exists());
    }
}
