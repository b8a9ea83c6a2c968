//! Collecting every rank's snapshot, over the connections that there are.
//!
//! A query is flooded. Each rank sends its snapshot to the peer from which it first heard the query, and
//! passes on those that come to it. A stopped rank passes on no query, so no answer goes by way of it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use allfold_trace::Writer;
use allfold_transport::{Transport, log, status::Reply};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::Level;

use super::{
    GroupState, Links, Part, Roll, Snapshot,
    stall::{Election, Stall},
};
use crate::{
    Member,
    control::{ControlMessage, GroupEvent},
    engine::Settings,
    health::{Health, neighbours_among},
    registry::Registry,
};

/// How many surveys a rank remembers.
const REMEMBERED: usize = 256;

/// A rank with more connections than this floods only a few of them.
const MAX_FLOODED: usize = 32;

/// Few enough that they fit one part, with the longest reasons for their going.
const RANKS_PER_ROLL: usize = 128;
const MAX_REASON_BYTES: usize = 300;

/// The rank that began a survey, and how many it had begun before.
pub(crate) type SurveyId = (usize, u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum SurveyMessage {
    Query(SurveyId, Option<Stall>),
    /// An encoded [`Part`].
    Answer(SurveyId, Vec<u8>),
}

/// Where the answers to a survey go.
#[derive(Clone)]
enum Route {
    Peer(usize),
    Here(Reply),
}

/// What a rank keeps in order to be observed.
pub(crate) struct Monitor {
    transport: Weak<dyn Transport>,
    registry: Arc<Registry>,
    host: String,
    /// Time 0 of the rank's clock.
    epoch: Instant,
    pub recorder: Option<Writer>,
    /// The group whose call ended last.
    pub last_group: AtomicU64,
    pub(super) election: Mutex<Election>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    groups: BTreeMap<u64, Arc<Health>>,
    /// What the groups that were dropped have sent and received.
    bytes: [u64; 2],
    surveys_begun: u64,
    /// Newest first.
    routes: VecDeque<(SurveyId, Route)>,
}

impl Monitor {
    /// Logs the rank's links, and answers `allfold status` from now on.
    pub fn start(
        transport: &Arc<dyn Transport>,
        registry: Arc<Registry>,
        settings: &mut Settings,
        epoch: Instant,
    ) -> Arc<Self> {
        let (last_group, election, state) = Default::default();
        let (host, recorder) = (settings.host_name.clone(), settings.recorder.take());
        let weak = Arc::downgrade(transport);
        let monitor =
            Arc::new(Self { transport: weak, registry, host, epoch, recorder, last_group, election, state });
        if let Some(inspection) = transport.inspection() {
            let monitor = Arc::downgrade(&monitor);
            inspection.serve(Arc::new(move |reply| {
                monitor.upgrade().into_iter().for_each(|it| it.answer_client(&reply))
            }));
        }
        monitor.log_links(&**transport);
        monitor
    }

    pub fn add(&self, health: &Arc<Health>) {
        self.state.lock().groups.insert(health.id, health.clone());
    }

    pub fn remove(&self, health: &Health) {
        let mut state = self.state.lock();
        state.groups.remove(&health.id);
        state.bytes = sum(state.bytes, health.activity.bytes());
    }

    /// The time on the rank's clock, unless that is simulated.
    pub(super) fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Starts a survey, whose answers go to `reply`, this rank's own first.
    pub(super) fn begin(&self, transport: &dyn Transport, stall: Option<Stall>, reply: Reply) {
        let mut state = self.state.lock();
        state.surveys_begun += 1;
        let id = (transport.rank(), state.surveys_begun);
        drop(state);
        self.join(transport, id, stall, Route::Here(reply));
    }

    pub fn hear(&self, transport: &dyn Transport, sender: usize, message: SurveyMessage) {
        match message {
            SurveyMessage::Query(id, stall) => self.join(transport, id, stall, Route::Peer(sender)),
            SurveyMessage::Answer(id, part) => {
                let route = self.state.lock().route(id);
                route.inspect(|route| route.send(transport, id, part));
            }
        }
    }

    /// The ranks of the job that are not known to be gone.
    pub(super) fn present(&self, transport: &dyn Transport) -> Vec<usize> {
        let gone = self.registry.gone();
        Member::roster_of(transport).members.into_iter().filter(|rank| !gone.contains_key(rank)).collect()
    }

    // Nothing is sent with a lock held, since a transport may deliver on the sender's thread.
    fn join(&self, transport: &dyn Transport, id: SurveyId, stall: Option<Stall>, route: Route) {
        let mut state = self.state.lock();
        if state.route(id).is_some()
            || stall.is_some_and(|it| !self.election.lock().hear(id.0, it, self.now()))
        {
            return;
        }
        state.routes.truncate(REMEMBERED - 1);
        state.routes.push_front((id, route.clone()));
        drop(state);

        let (own, mut peers) = (transport.rank(), self.present(transport));
        peers.retain(|&rank| rank == own || transport.is_connected(rank));
        route.send(transport, id, self.snapshot(transport, &peers).encode());
        if peers.len() > MAX_FLOODED {
            peers = neighbours_among(&peers, own);
        }
        peers.retain(|&rank| rank != own && !matches!(route, Route::Peer(sender) if sender == rank));
        send(transport, SurveyMessage::Query(id, stall), peers);
    }

    fn snapshot(&self, transport: &dyn Transport, peers: &[usize]) -> Snapshot {
        let state = self.state.lock();
        let (mut groups, bytes) = (Vec::from_iter(state.groups.values().cloned()), state.bytes);
        drop(state);
        let last_group = self.last_group.load(Relaxed);
        groups.sort_by_key(|health| health.id != last_group);
        Snapshot {
            rank: transport.rank(),
            host: self.host.clone(),
            pid: std::process::id(),
            links: Links::to(transport, peers.iter().copied()),
            bytes: groups.iter().map(|health| health.activity.bytes()).fold(bytes, sum),
            groups: groups.iter().map(|health| GroupState::of(health, self.now())).collect(),
            is_cut: false,
        }
    }

    fn answer_client(&self, reply: &Reply) {
        let Some(transport) = self.transport.upgrade() else { return };
        let (members, gone) = (Member::roster_of(&*transport).members, self.registry.gone());
        let entry = |&rank: &usize| {
            let reason = gone.get(&rank).map(|it| it[..it.floor_char_boundary(MAX_REASON_BYTES)].to_owned());
            (rank, transport.inspection().map(|it| it.locate(rank)).unwrap_or_default(), reason)
        };
        for ranks in members.chunks(RANKS_PER_ROLL) {
            reply(
                &Part::Roll(Roll { total: members.len(), ranks: ranks.iter().map(entry).collect() }).encode(),
            );
        }
        self.begin(&*transport, None, reply.clone());
    }

    fn log_links(&self, transport: &dyn Transport) {
        if !log::is_enabled(Level::INFO) && !tracing::enabled!(target: "allfold", Level::INFO) {
            return;
        }
        let members = Member::roster_of(transport).members;
        let show = |Links { kind, reason, peers }| {
            format!("{kind} to {}{}", peers.named(), reason.map(|it| format!(" ({it})")).unwrap_or_default())
        };
        let links = Vec::from_iter(Links::to(transport, members.iter().copied()).into_iter().map(show));
        let links = if links.is_empty() { "no links".into() } else { links.join("; ") };
        let (host, pid, size) = (&self.host, std::process::id(), members.len());
        log!(INFO, transport.rank(), "joined a world of {size} on {host}, pid {pid}: {links}");
    }
}

impl State {
    fn route(&self, id: SurveyId) -> Option<Route> {
        self.routes.iter().find(|(known, _)| *known == id).map(|(_, route)| route.clone())
    }
}

impl Route {
    fn send(&self, transport: &dyn Transport, id: SurveyId, part: Vec<u8>) {
        match self {
            Self::Peer(peer) => send(transport, SurveyMessage::Answer(id, part), [*peer]),
            Self::Here(reply) => reply(&part),
        }
    }
}

fn send(transport: &dyn Transport, message: SurveyMessage, peers: impl IntoIterator<Item = usize>) {
    ControlMessage { group: 0, event: GroupEvent::Survey(message) }.send(transport, peers);
}

fn sum(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0] + b[0], a[1] + b[1]]
}
