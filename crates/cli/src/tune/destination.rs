//! Where a profile goes. A file is replaced whole or not at all.

use std::{
    fs,
    io::{self, Write},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub enum Destination {
    StandardOutput,
    File(PathBuf),
}

impl Destination {
    /// Finds out now, and not after measuring, whether `path` can be written.
    pub fn new(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self::StandardOutput);
        }
        let probe = || {
            // A link stays one, and its target is replaced.
            let target = path.canonicalize().or_else(|_| path::absolute(path))?;
            let is_other =
                target.as_os_str().as_encoded_bytes().ends_with(b"/") || target.exists() && !target.is_file();
            ensure!(!is_other, "it is not a regular file");
            ensure!(target.parent().is_some_and(Path::is_dir), "its folder does not exist");
            draft_beside(&target)?;
            Ok(Self::File(target))
        };
        probe().with_context(|| format!("cannot write {path:?}"))
    }

    pub fn write(&self, text: &str) -> Result<()> {
        let Self::File(path) = self else {
            return io::stdout().write_all(text.as_bytes()).context("cannot print the profile");
        };
        let replace = || -> io::Result<()> {
            let mut draft = draft_beside(path)?;
            if let Ok(old) = fs::metadata(path) {
                draft.as_file().set_permissions(old.permissions())?;
            }
            draft.write_all(text.as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(path)?;
            Ok(())
        };
        replace().with_context(|| format!("cannot write {path:?}"))
    }

    pub fn advice(&self) -> String {
        match self {
            Self::StandardOutput => {
                "Save the profile, and set ALLFOLD_PROFILE to its path on every rank.".to_owned()
            }
            Self::File(path) => {
                format!("Wrote the profile. To use it, set ALLFOLD_PROFILE={} on every rank.", path.display())
            }
        }
    }
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // As for any new file, the umask takes away from these.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder
        .prefix(".allfold-")
        .tempfile_in(path.parent().unwrap_or(path))
        .map_err(|error| error.kind().into())
}
