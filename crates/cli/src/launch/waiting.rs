//! The files by which processes tell the launcher that they wait to be admitted to a job.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

pub const VARIABLE: &str = "ALLFOLD_WAITING_FILE";

/// A private folder, which is removed when this is dropped.
pub struct WaitingFolder {
    folder: TempDir,
    names: u64,
}

impl WaitingFolder {
    pub fn new() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        // Windows gives each user a temporary folder of their own.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        Ok(Self { folder: builder.prefix("allfold-").tempdir()?, names: 0 })
    }

    pub fn new_file(&mut self) -> WaitingFile {
        self.names += 1;
        WaitingFile(self.folder.path().join(self.names.to_string()))
    }
}

/// One process's path. The process makes the file, and dropping this removes it.
pub struct WaitingFile(PathBuf);

impl WaitingFile {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for WaitingFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
