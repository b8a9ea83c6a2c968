//! A member's part in a job that can grow: it keeps the table, and answers at the bootstrap address
//! on a thread of its own, so that a rank that computes still does.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Admission, Requests, Roster,
    agent::{Agent, Status},
    message::{Entry, Request, Welcome},
    waiting::Admitted,
};
use crate::{
    Config, Doorbell, MAX_WORLD_SIZE, Result,
    bootstrap::{World, cores::Cores, failed},
    control::{ControlPlane, host::Process, peers::PeerTable},
    error::refused,
    sockets::{Endpoint, ProtocolId, decode, encode, system::Acceptor},
    status::{self, HandlerSlot},
};

/// How often a member looks for a server that needs replacing or telling of the job.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// The members after this many look less often, so that a large job does not swamp a server or a store.
const KEEN_MEMBERS: usize = 4;

/// How long the port of a server that is gone may give no answer. A frozen process keeps it, or a forked child.
const TAKE_OVER_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct GrowingJob {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    control: Arc<ControlPlane>,
    status_handler: HandlerSlot,
    /// What the last newcomers are told.
    welcome: Mutex<Arc<Welcome>>,
    next_rank: AtomicUsize,
    requests: Mutex<Vec<(Request, Process)>>,
    /// What the thread sleeps on.
    bell: Mutex<Doorbell>,
    has_news: AtomicBool,
    is_stopped: AtomicBool,
}

/// The last member that was found to serve the bootstrap address.
#[derive(Clone, Copy)]
struct KnownServer {
    id: ProtocolId,
    /// `None` unless it is in this rank's job.
    host: Option<u64>,
    /// The last time that it was present, or that anybody answered.
    answered: Instant,
}

impl GrowingJob {
    pub(super) fn start(
        config: &Config,
        endpoint: Arc<Endpoint>,
        local: Option<Acceptor>,
        mut agent: Agent,
        Admitted { welcome, rank, is_udp_closed }: Admitted,
    ) -> Result<(World, Self)> {
        endpoint
            .set_identity(&agent.server.secret, agent.own.id())
            .map_err(|error| failed(format!("cannot set up TLS: {error}")))?;
        let (Welcome { roster, job, entries }, table) =
            (&welcome, PeerTable::new(rank, welcome.job.key.as_bytes()));
        roster.members.iter().zip(entries).for_each(|(&rank, entry)| table.insert(rank, entry.to_peer()));
        let local = local.map(|local| (local, job.peers_on_host));
        let world = World::start(config, endpoint, table, local, job.max_payload, is_udp_closed)
            .map_err(|error| refused("cannot share memory", &error))?;
        world.control.start_ticking();

        agent.set_status(Status::Member);
        let shared = Arc::new(Shared {
            control: world.control.clone(),
            status_handler: world.status_handler.clone(),
            next_rank: roster.members.last().map_or(0, |last| last + 1).into(),
            welcome: Arc::new(welcome).into(),
            requests: Mutex::default(),
            bell: Mutex::default(),
            has_news: false.into(),
            is_stopped: false.into(),
        });
        let (builder, own) = (thread::Builder::new().name("allfold-admission".into()), shared.clone());
        let thread = builder.spawn(move || own.serve(agent)).map_err(|error| {
            world.control.stop();
            refused("cannot start the thread for newcomers", &error)
        })?;
        Ok((world, Self { shared, thread: Some(thread).into() }))
    }

    /// One more than the highest rank that the job has had.
    pub fn next_rank(&self) -> usize {
        self.shared.next_rank.load(SeqCst)
    }

    /// Gives up the bootstrap address.
    pub fn stop(&self) {
        if self.shared.control.reactor.owner.is_forked() {
            return;
        }
        self.shared.is_stopped.store(true, SeqCst);
        self.shared.wake();
        if let Some(thread) = self.thread.lock().take() {
            // A store's panic has been printed, and must not spread to a drop.
            let _ = thread.join();
        }
    }
}

impl Admission for GrowingJob {
    fn roster(&self) -> Roster {
        self.shared.welcome.lock().roster.clone()
    }

    fn requests(&self) -> Requests {
        let Shared { requests, welcome, control, .. } = &*self.shared;
        let waits = |(request, process): &&(Request, Process)| {
            let own = control.table.get(control.table.rank).info.process;
            welcome.lock().rank_of(request.id()).is_none() && !own.has_seen_exit_of(process)
        };
        requests.lock().iter().filter(waits).map(|(request, _)| encode(request)).collect()
    }

    fn regroup(&self, group: u64, survivors: &[usize], requests: &Requests) {
        let Shared { control, welcome, next_rank, .. } = &*self.shared;
        let last = welcome.lock().clone();
        let kept = last
            .roster
            .members
            .iter()
            .zip(&last.entries)
            .filter(|(rank, _)| survivors.binary_search(rank).is_ok());
        let (mut members, mut entries): (Vec<usize>, Vec<Entry>) =
            kept.map(|(&rank, entry)| (rank, entry.clone())).unzip();
        for request in requests.iter().filter_map(|bytes| decode::<Request>(bytes)) {
            // Several members may offer one process.
            if members.len() < MAX_WORLD_SIZE
                && entries.iter().all(|entry| entry.info.contact.id != request.id())
            {
                let cores = Cores::by_host([(0, &request.join.cores)].into_iter()).remove(&0);
                let (rank, entry) = (next_rank.fetch_add(1, SeqCst), Entry::new(&request, &entries, cores));
                control.table.insert(rank, entry.to_peer());
                members.push(rank);
                entries.push(entry);
            }
        }
        control.regroup(&members);
        let roster = Roster { group, newcomers: members.len() - survivors.len(), members, ..last.roster };
        *welcome.lock() = Arc::new(Welcome { roster, job: last.job.clone(), entries });
        self.shared.wake();
    }

    fn has_ended(&self, rank: usize) -> bool {
        let control = &self.shared.control;
        let (own, peer) = (control.table.get(control.table.rank), control.table.get(rank));
        // Beside this rank no network can be cut. Its last words have been read by the time that it is lost.
        let is_lost_here = peer.error.get().is_some() && peer.domain == own.domain;
        control.membership(|membership| membership.has_ended(rank)) == Some(true)
            || (is_lost_here && own.info.process.has_seen_exit_of(&peer.info.process))
    }

    fn expelled_by(&self) -> Option<usize> {
        self.shared.control.membership(|membership| membership.expelled_by())?
    }
}

impl Shared {
    fn wake(&self) {
        self.has_news.store(true, SeqCst);
        self.bell.lock().ring();
    }

    fn is_present(&self, rank: usize) -> bool {
        self.control.table.get(rank).error.get().is_none()
    }

    /// `allfold status` dials the bootstrap address too.
    fn serve_status(&self, agent: &Agent) {
        status::Server::start(&agent.server.endpoint, self.status_handler.clone(), None);
    }

    /// Runs until this rank leaves the job, or is expelled from it.
    fn serve(&self, mut agent: Agent) {
        let (mut server, mut next_look) = (None::<KnownServer>, Instant::now());
        self.serve_status(&agent);
        while !self.is_stopped.load(SeqCst) {
            let welcome = self.welcome.lock().clone();
            agent.send_welcome(&welcome, |rank| self.is_present(rank));
            agent.refuse_misfits();
            *self.requests.lock() =
                agent.peers.values().filter_map(|peer| peer.request.clone().zip(peer.process())).collect();
            if let Some(id) = agent.answer().and_then(|peer| peer.member) {
                let host =
                    welcome.entries.iter().find(|entry| entry.info.contact.id == id).map(|it| it.info.host);
                if server
                    .replace(KnownServer { id, host, answered: Instant::now() })
                    .is_none_or(|last| last.host != host)
                {
                    next_look = next_look.min(Instant::now() + LOOK_INTERVAL);
                }
                agent.hang_up();
            }
            if Instant::now() >= next_look {
                if self.control.membership(|membership| membership.expelled_by()) != Some(None) {
                    break;
                }
                let pause = self.look(&mut agent, &welcome, &mut server);
                let pause = pause.inspect_err(|error| {
                    crate::log!(WARN, self.control.table.rank, "newcomers may not find the job: {error}");
                });
                next_look = Instant::now() + pause.unwrap_or(TAKE_OVER_AFTER);
            }
            *self.bell.lock() = agent.server.endpoint.reactor.has_run.clone();
            let left = next_look.saturating_duration_since(Instant::now());
            let longest = if agent.peers.is_empty() { left } else { left.min(LOOK_INTERVAL) };
            agent.exchange(longest, || self.has_news.swap(false, SeqCst));
        }
        self.requests.lock().clear();
    }

    /// Sees to it that newcomers find the job, and tells when to look again.
    fn look(
        &self,
        agent: &mut Agent,
        welcome: &Welcome,
        server: &mut Option<KnownServer>,
    ) -> Result<Duration> {
        let (own_rank, own_host) = (self.control.table.rank, agent.own.join.info.host);
        let is_present = |id| welcome.rank_of(id).is_some_and(|rank| self.is_present(rank));
        let earlier =
            welcome.roster.members.iter().zip(&welcome.entries).take_while(|(rank, _)| **rank < own_rank);
        let earlier =
            Vec::from_iter(earlier.filter(|(rank, _)| self.is_present(**rank)).map(|(_, it)| it.info.host));
        let mut pause = LOOK_INTERVAL * (1 + earlier.len() / KEEN_MEMBERS).pow(2).min(150) as u32;
        if agent.server.is_in_store() {
            agent.hang_up();
            if !agent.server.posting()?.is_some_and(|posting| is_present(posting.contact.id)) {
                agent.server.post()?;
            }
            return Ok(pause);
        }
        let (is_served, host) = server.map_or((false, None), |server| (is_present(server.id), server.host));
        if let Some(server) = server.as_mut().filter(|_| agent.dialer.is_none() || agent.answer().is_some()) {
            server.answered = Instant::now();
        }
        let is_unanswered = server.is_some_and(|server| server.answered.elapsed() > TAKE_OVER_AFTER);
        if agent.bind(!is_served && host == Some(own_host) && is_unanswered)? {
            *server = None;
            self.serve_status(agent);
        }
        // From afar, a server's death shows only after the liveness timeout, so the first member there keeps asking.
        let is_first_afar = host != Some(own_host) && earlier.iter().all(|&other| Some(other) == host);
        if is_first_afar {
            pause = LOOK_INTERVAL;
        }
        if agent.dialer.is_none() && (!is_served || is_first_afar) {
            agent.dial(pause);
        }
        Ok(pause)
    }
}
