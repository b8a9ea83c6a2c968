//! Key-value stores through which ranks find each other.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use parking_lot::Mutex;

/// A key-value store that every rank can reach.
///
/// Rank 0 leaves its addresses there, and the job's secret unless one was given: whoever can read
/// the store can then join. What an earlier attempt left does no harm, but two worlds that form at
/// the same time need a store each.
pub trait Store: Send + Sync {
    /// Sets `key`, replacing its value. A reader sees all of the old value or all of the new.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value of `key` now, without waiting for it to be set.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Whether only this host can reach the store, so that ranks need listen only on loopback.
    fn is_local(&self) -> bool {
        false
    }
}

/// A store for ranks that are threads of one process. Clones share their entries.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }

    fn is_local(&self) -> bool {
        true
    }
}

/// A store in a folder that every rank sees: one file a key, which only its owner can read.
#[derive(Clone, Debug)]
pub struct FolderStore {
    folder: PathBuf,
}

impl FolderStore {
    /// A store in `folder`, which is created when it is first written.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    fn file(&self, key: &str) -> PathBuf {
        let escape = |byte: u8| match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).to_string(),
            _ => format!("%{byte:02x}"),
        };
        self.folder.join(key.bytes().map(escape).collect::<String>() + ".entry")
    }

    fn replace(&self, key: &str, value: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(value)?;
        draft.persist(self.file(key))?;
        Ok(())
    }

    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", self.folder.display()))
    }
}

impl Store for FolderStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.replace(key, value).map_err(|error| self.explain(error))
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
        match fs::read(self.file(key)) {
            Ok(value) => Ok(Some(value)),
            // Over NFS, a file that is being replaced is stale for a moment.
            Err(error) if matches!(error.kind(), NotFound | StaleNetworkFileHandle) => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_keeps_any_key_inside_it() {
        let parent = tempfile::tempdir().unwrap();
        let store = FolderStore::new(parent.path().join("store"));
        let keys = ["", "..", "../a", "A", "a"];
        for key in keys {
            assert_eq!(store.get(key).unwrap(), None);
            store.set(key, b"old").unwrap();
            store.set(key, key.as_bytes()).unwrap();
        }
        for key in keys {
            assert_eq!(store.get(key).unwrap().unwrap(), key.as_bytes());
        }
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
        assert_eq!(fs::read_dir(&store.folder).unwrap().count(), keys.len());
    }
}
