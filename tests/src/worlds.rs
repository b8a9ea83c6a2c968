//! Worlds whose ranks are threads of this process.

use std::{
    io::Write,
    panic::resume_unwind,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use allfold::{Builder, Communicator, TransportKind};

/// The deadline of set-up and of each call: short for a hang, long for a busy machine.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);

const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(300);

/// What joins the ranks of a world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    /// The in-memory transport.
    Memory,
    /// Shared memory.
    Shm,
    /// QUIC on loopback.
    Quic,
    /// Shared memory within the [`unequal_hosts`], and TLS between them.
    Mixed,
    /// TCP on loopback.
    Tcp,
    /// TLS on loopback.
    Tls,
}

impl Links {
    /// Every kind.
    pub const ALL: [Self; 6] = [Self::Memory, Self::Shm, Self::Quic, Self::Mixed, Self::Tcp, Self::Tls];

    /// The least that [`Builder::link_capacity`] takes.
    pub const MIN_CAPACITY: usize = allfold::transport::Link::MIN_PAYLOAD;

    /// The settings of a world of `size` on these links.
    pub fn builder(self, size: usize) -> Builder {
        let builder = Communicator::builder().timeout(CALL_TIMEOUT).liveness(CALL_TIMEOUT);
        match self {
            Self::Memory => builder,
            Self::Shm => builder.transport(TransportKind::Shm),
            Self::Quic => builder.transport(TransportKind::Quic),
            Self::Tcp => builder.transport(TransportKind::Tcp),
            Self::Tls => builder.transport(TransportKind::Tls),
            Self::Mixed => builder.transport(TransportKind::Auto).hosts(unequal_hosts(size)),
        }
    }

    /// [`run_ranks`] on a new world of `size`.
    pub fn run<R: Send>(self, size: usize, rank: impl Fn(&Communicator) -> R + Sync) -> Vec<R> {
        run_ranks(self.builder(size).connect_local(size).expect("the world forms"), rank)
    }

    /// [`run_ranks`] on a new world of `size` whose links are as narrow as can be.
    pub fn run_narrow<R: Send>(self, size: usize, rank: impl Fn(&Communicator) -> R + Sync) -> Vec<R> {
        let builder = self.builder(size).link_capacity(Self::MIN_CAPACITY);
        run_ranks(builder.connect_local(size).expect("the world forms"), rank)
    }
}

/// A host for each of `size` ranks. Hosts differ in size, and their ranks are not neighbours.
pub fn unequal_hosts(size: usize) -> Vec<usize> {
    [7, 2, 7, 7, 2, 5, 7, 2, 7].into_iter().cycle().take(size).collect()
}

/// Runs `rank` for each communicator on a thread of its own, and returns the results in order.
///
/// A rank that panics drops its communicator, which ends the calls that wait for it.
pub fn run_ranks<R: Send>(worlds: Vec<Communicator>, rank: impl Fn(&Communicator) -> R + Sync) -> Vec<R> {
    let _watchdog = watchdog();
    let rank = &rank;
    thread::scope(|scope| {
        let start = |world: Communicator| {
            let name = format!("rank {} of {}", world.rank(), world.world_size());
            thread::Builder::new().name(name).spawn_scoped(scope, move || rank(&world)).expect("a thread")
        };
        let threads: Vec<_> = worlds.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// Ends the process unless the returned guard is dropped in time, for hangs that outlive deadlines.
#[must_use]
pub fn watchdog() -> impl Sized {
    let (guard, dropped) = mpsc::channel::<()>();
    let test = thread::current().name().unwrap_or("a test").to_owned();
    thread::spawn(move || {
        if dropped.recv_timeout(WATCHDOG_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            // Unlike `eprintln!`, this gets past the test harness's capture.
            let _ = writeln!(std::io::stderr(), "{test} has hung for {WATCHDOG_TIMEOUT:?}");
            std::process::exit(101);
        }
    });
    guard
}
