//! Control messages, which ranks send each other apart from data, and their delivery to the right group.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use allfold_transport::{Event, Transport};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Error, error::Cause};
use crate::{
    health::{Departure, Failure, Health},
    shrink::Ballot,
};

/// How many control messages are kept for groups that this rank has not made yet. Failures go last.
const UNCLAIMED: usize = 1 << 16;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ControlMessage {
    pub group: u64,
    pub event: GroupEvent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum GroupEvent {
    Failed(Failure),
    Left(Departure),
    /// Asks how many collectives the receiver has entered.
    ProgressQuery,
    Progress(u64),
    Ballot(Ballot),
    /// The sender has dropped its last communicator, and will make no more groups.
    Closed {
        panicked: bool,
    },
}

impl ControlMessage {
    pub fn send(&self, transport: &dyn Transport, peer: usize) {
        transport.notify(peer, &postcard::to_stdvec(self).expect("a message is plain data"));
    }
}

/// A rank's groups, by id.
#[derive(Default)]
pub(crate) struct Registry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    groups: BTreeMap<u64, Arc<Health>>,
    unclaimed: VecDeque<(usize, ControlMessage)>,
    lost: Vec<(usize, Cause)>,
    /// The ranks that have closed, and whether each panicked.
    closed: Vec<(usize, bool)>,
    /// For each group that this rank has dropped, how many members have yet to say that they left.
    dropped: BTreeMap<u64, usize>,
}

impl Entries {
    /// Keeps a message for a group that this rank does not have, unless it has dropped that group.
    fn keep(&mut self, sender: usize, message: ControlMessage) {
        if let Some(staying) = self.dropped.get_mut(&message.group) {
            *staying -= usize::from(matches!(message.event, GroupEvent::Left(_)));
            if *staying == 0 {
                self.dropped.remove(&message.group);
            }
            return;
        }
        if self.unclaimed.len() == UNCLAIMED {
            let lesser =
                self.unclaimed.iter().position(|(_, kept)| !matches!(kept.event, GroupEvent::Failed(_)));
            self.unclaimed.remove(lesser.unwrap_or(0));
        }
        self.unclaimed.push_back((sender, message));
    }
}

impl Registry {
    pub fn listening_to(transport: &Arc<dyn Transport>) -> Arc<Self> {
        let registry = Arc::new(Self::default());
        let (listener, weak_transport) = (registry.clone(), Arc::downgrade(transport));
        transport.listen(Arc::new(move |event| {
            if let Some(transport) = weak_transport.upgrade() {
                listener.hear(&*transport, event);
                transport.doorbell().ring();
            }
        }));
        registry
    }

    /// Adds a group, and gives it the events that came before it.
    pub fn add(&self, transport: &dyn Transport, health: &Arc<Health>) {
        let mut entries = self.0.lock();
        entries.groups.insert(health.id, health.clone());
        entries.unclaimed.retain(|(sender, message)| {
            if message.group == health.id {
                record(health, *sender, message.event.clone());
            }
            message.group != health.id
        });
        entries
            .closed
            .iter()
            .for_each(|&(rank, panicked)| record(health, rank, GroupEvent::Closed { panicked }));
        let lost = entries.lost.iter().find(|(rank, _)| health.misses(*rank)).cloned();
        drop(entries);
        // The other members may still reach that rank, and so have to be told.
        if let Some((_, cause)) = lost {
            health.fail(transport, loss(health, &cause));
        }
    }

    pub fn remove(&self, id: u64) {
        let mut entries = self.0.lock();
        let Some(health) = entries.groups.remove(&id) else { return };
        let staying = health.peers().filter(|&peer| health.departure(peer).is_none()).count();
        if staying > 0 {
            entries.dropped.insert(id, staying);
        }
    }

    pub fn lost(&self) -> BTreeSet<usize> {
        self.0.lock().lost.iter().map(|(rank, _)| *rank).collect()
    }

    // Nothing is sent with the lock held, since a transport may deliver on the sender's thread.
    fn hear(&self, transport: &dyn Transport, event: Event) {
        let mut entries = self.0.lock();
        match event {
            Event::Notice(sender, bytes) => {
                let Ok(message) = postcard::from_bytes::<ControlMessage>(&bytes) else { return };
                match (entries.groups.get(&message.group), message.event) {
                    (health, GroupEvent::ProgressQuery) => {
                        let event = GroupEvent::Progress(health.map_or(0, |health| health.calls()));
                        drop(entries);
                        ControlMessage { group: message.group, event }.send(transport, sender);
                    }
                    (_, GroupEvent::Closed { panicked }) => {
                        entries.closed.push((sender, panicked));
                        entries
                            .groups
                            .values()
                            .for_each(|health| record(health, sender, GroupEvent::Closed { panicked }));
                    }
                    (Some(health), event) => record(health, sender, event),
                    (None, event) => entries.keep(sender, ControlMessage { group: message.group, event }),
                }
            }
            Event::Lost(rank, error) => {
                let cause = Error::from(error).into_cause();
                entries.lost.push((rank, cause.clone()));
                let affected: Vec<_> =
                    entries.groups.values().filter(|health| health.misses(rank)).cloned().collect();
                drop(entries);
                for health in affected {
                    health.fail(transport, loss(&health, &cause));
                }
            }
            _ => {}
        }
    }
}

fn record(health: &Health, sender: usize, event: GroupEvent) {
    match event {
        GroupEvent::Failed(failure) => drop(health.record(failure)),
        GroupEvent::Left(departure) => health.record_departure(sender, departure),
        GroupEvent::Progress(calls) => health.record_answer(sender, calls),
        GroupEvent::Ballot(ballot) => health.record_ballot(sender, ballot),
        // It never made the group. Its link tells the collectives that, once what it sent is read.
        GroupEvent::Closed { panicked } if health.misses(sender) => {
            health.record_departure(sender, Departure { calls: u64::MAX - 1, messages: 0, panicked })
        }
        GroupEvent::ProgressQuery | GroupEvent::Closed { .. } => {}
    }
}

fn loss(health: &Health, cause: &Cause) -> Failure {
    Failure { cause: cause.clone().within(format_args!("group {:?}", health.name)), from_call: 0 }
}
