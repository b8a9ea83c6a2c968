//! What all of one rank's groups share.

use std::{sync::Arc, thread, time::Duration};

use allfold_algorithms::Algorithm;
use allfold_planner::Tuning;
use allfold_trace::Writer;
use allfold_transport::{Site, Transport, mux::Mux};

use crate::{
    control::{ControlMessage, GroupEvent},
    observe::Monitor,
    progress::ProgressThread,
    registry::Registry,
    wait::{Interrupt, SimulatedClock, Waiter},
};

/// The defaults of every call, and the limits of the whole communicator.
pub struct Settings {
    /// The deadline of each call.
    pub timeout: Duration,
    /// How long a rank may be silent.
    pub liveness: Duration,
    /// Whether calls are reproducible.
    pub reproducible: bool,
    /// The algorithm of every call that it applies to.
    pub algorithm: Option<Algorithm>,
    /// What the planner goes by.
    pub tuning: Tuning,
    /// Each rank's host, in place of the transport's answer.
    pub hosts: Option<Vec<usize>>,
    /// Tells whether a blocking call should abort its group.
    pub interrupt: Option<Interrupt>,
    /// How long a call waits before the job is warned, if it ever is.
    pub warn_after: Option<Duration>,
    /// Where calls are recorded.
    pub recorder: Option<Writer>,
    /// What to call this rank's host.
    pub host_name: String,
    /// The simulation's time, in place of the real one.
    pub clock: Option<Arc<dyn SimulatedClock>>,
}

impl Settings {
    /// Where `rank` runs.
    pub fn site(&self, transport: &dyn Transport, rank: usize) -> Site {
        let mut site = transport.site(rank);
        site.host = self.hosts.as_ref().map_or(site.host, |hosts| hosts[rank] as u64);
        site
    }
}

/// One rank's links, clock and threads.
pub(crate) struct Engine {
    pub transport: Arc<dyn Transport>,
    pub settings: Settings,
    pub waiter: Waiter,
    pub progress: ProgressThread,
    pub mux: Arc<Mux>,
    pub registry: Arc<Registry>,
    pub monitor: Arc<Monitor>,
}

impl Engine {
    pub fn new(transport: Arc<dyn Transport>, mut settings: Settings, ranks: &[usize]) -> Self {
        let first = settings.site(&*transport, ranks[0]);
        let is_all_shared = ranks.iter().all(|&rank| {
            let site = settings.site(&*transport, rank);
            site.shares_memory && site.host == first.host
        });
        let waiter =
            Waiter::new(transport.clone(), settings.interrupt.clone(), settings.clock.clone(), is_all_shared);
        let registry = Arc::<Registry>::default();
        let monitor = Monitor::start(&transport, registry.clone(), &mut settings, waiter.epoch);
        registry.listen(&transport, monitor.clone());
        Self {
            waiter,
            mux: Mux::new(transport.clone()),
            registry,
            monitor,
            progress: ProgressThread::default(),
            transport,
            settings,
        }
    }

    /// Where each of `ranks` runs.
    pub fn sites(&self, ranks: &[usize]) -> impl Iterator<Item = Site> {
        ranks.iter().map(|&rank| self.settings.site(&*self.transport, rank))
    }

    /// Ends the threads and says goodbye, which may take `timeout`.
    pub fn close(&self, timeout: Duration) {
        self.progress.stop();
        let (transport, message) = (
            &*self.transport,
            ControlMessage { group: 0, event: GroupEvent::Closed { panicked: thread::panicking() } },
        );
        let peers = (0..transport.world_size()).filter(|&peer| peer != transport.rank());
        // The transport tells the others, if it has not connected them all.
        message.send(transport, peers.filter(|&peer| transport.is_connected(peer)));
        transport.close(timeout);
    }
}
