//! Opening a rank's trace.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use allfold_runtime::Member;
use allfold_trace::{Header, MAX_BYTES, Writer};
use allfold_transport::Transport;

use crate::{Error, ErrorKind, Result};

/// `ALLFOLD_TRACE`, without the spaces or the line end that a file of settings may leave.
pub(crate) fn folder_from_env() -> Option<PathBuf> {
    let folder = env::var_os("ALLFOLD_TRACE")?;
    Some(folder.to_str().map_or_else(|| PathBuf::from(&folder), |text| text.trim().into()))
}

pub(crate) fn make_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| refused(folder, &error))
}

/// The job is `default_id` unless the transport knows better.
pub(crate) fn create(
    folder: &Path,
    transport: &dyn Transport,
    default_id: u64,
    host: &str,
) -> Result<Writer> {
    make_folder(folder)?;
    let (rank, job) = (transport.rank(), transport.inspection().map_or(default_id, |it| it.job_id()));
    let (ranks, clock) = (Member::roster_of(transport).members.len(), transport.site(rank).host);
    let header = Header { job, rank, ranks, host: host.into(), clock, epoch: 0 };
    Writer::create(folder, header, MAX_BYTES).map_err(|error| refused(folder, &error))
}

/// What people call this host: its `label`, or else its name.
pub(crate) fn host_name(label: Option<&str>) -> String {
    const MAX_CHARACTERS: usize = 64;
    let name =
        label.map_or_else(|| hostname::get().unwrap_or_default().to_string_lossy().into(), str::to_owned);
    name.chars().filter(|character| !character.is_control()).take(MAX_CHARACTERS).collect()
}

fn refused(folder: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::Config, format!("cannot write a trace in {folder:?} (ALLFOLD_TRACE): {error}"))
}
