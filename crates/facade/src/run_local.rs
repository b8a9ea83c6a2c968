//! A whole world on threads, for tests.

use std::{panic::resume_unwind, sync::OnceLock, thread};

use crate::{Builder, Communicator, Error, ErrorKind, Result};

impl Builder {
    /// [`Communicator::run_local`] on a world from [`Builder::connect_local`], with these settings.
    pub fn run_local<R: Send>(self, size: usize, rank: impl Fn(&Communicator) -> R + Sync) -> Result<Vec<R>> {
        let (worlds, first_panic) = (self.connect_local(size)?, OnceLock::new());
        let run = |world: Communicator| {
            // Dropped before the communicator, whose goodbye makes the others fail too.
            let _guard = PanicGuard(&first_panic, world.rank());
            rank(&world)
        };
        let joined = thread::scope(|scope| {
            let start = |world: Communicator| {
                let name = format!("rank {} of {size}", world.rank());
                let started = thread::Builder::new().name(name).spawn_scoped(scope, || run(world));
                started.map_err(|error| {
                    Error::new(ErrorKind::Io, format!("cannot start a rank's thread: {error}"))
                })
            };
            // A rank that gets no thread is dropped, which ends the calls of the others.
            let threads: Vec<_> = worlds.into_iter().map(start).collect();
            threads.into_iter().map(|thread| Ok(thread?.join())).collect::<Vec<_>>()
        });
        let mut results = joined.into_iter().collect::<Result<Vec<_>>>()?;
        results.rotate_left(first_panic.get().copied().unwrap_or(0));
        Ok(results.into_iter().map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect())
    }
}

/// Notes its rank if that is the first to panic.
struct PanicGuard<'a>(&'a OnceLock<usize>, usize);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.get_or_init(|| self.1);
        }
    }
}
