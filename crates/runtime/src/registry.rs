//! Delivers the transport's events to the groups that they concern.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use allfold_transport::{Event, Transport};
use parking_lot::Mutex;

use crate::{
    Error,
    control::{ControlMessage, GroupEvent},
    error::Cause,
    health::Health,
    observe::Monitor,
};

/// How many control messages are kept for groups that this rank has not made yet. Failures go last.
const UNCLAIMED: usize = 1 << 16;

/// How many dropped groups are remembered.
const DROPPED: usize = 1024;

/// A rank's groups, by id.
#[derive(Default)]
pub(crate) struct Registry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// A dropped group stays if a member may yet connect, and ask of it. If not, only its id does.
    groups: BTreeMap<u64, Option<Arc<Health>>>,
    /// Oldest first.
    dropped: VecDeque<u64>,
    unclaimed: VecDeque<(usize, ControlMessage)>,
    lost: Vec<(usize, Cause)>,
    /// The ranks that have closed, and whether each panicked.
    closed: BTreeMap<usize, bool>,
}

impl Registry {
    /// Hears the events of `transport` from now on. Surveys go to `monitor`.
    pub fn listen(self: &Arc<Self>, transport: &Arc<dyn Transport>, monitor: Arc<Monitor>) {
        let (listener, weak_transport) = (self.clone(), Arc::downgrade(transport));
        transport.listen(Arc::new(move |event| {
            if let Some(transport) = weak_transport.upgrade() {
                listener.hear(&*transport, &monitor, event);
                transport.doorbell().ring();
            }
        }));
    }

    /// The ranks that are lost or have left, each with words for that.
    pub fn gone(&self) -> BTreeMap<usize, String> {
        let entries = self.0.lock();
        let left = entries.closed.keys().map(|&rank| (rank, "left".to_owned()));
        entries
            .lost
            .iter()
            .map(|(rank, cause)| (*rank, format!("lost: {}", cause.message)))
            .chain(left)
            .collect()
    }

    /// Adds a group, and gives it the events that came before it.
    pub fn add(&self, transport: &dyn Transport, health: &Arc<Health>) {
        let mut entries = self.0.lock();
        entries.groups.insert(health.id, Some(health.clone()));
        entries.unclaimed.retain(|(sender, message)| {
            if message.group == health.id {
                health.record(*sender, message.event.clone());
            }
            message.group != health.id
        });
        for (&rank, &panicked) in &entries.closed {
            health.record(rank, GroupEvent::Closed { panicked });
        }
        entries.lost.iter().for_each(|(rank, cause)| health.record_loss(*rank, cause));
        drop(entries);
        health.react(transport);
    }

    pub fn remove(&self, health: &Health) {
        let mut entries = self.0.lock();
        if health.has_told_all() {
            entries.groups.insert(health.id, None);
        }
        entries.dropped.push_back(health.id);
        if entries.dropped.len() > DROPPED
            && let Some(oldest) = entries.dropped.pop_front()
        {
            entries.groups.remove(&oldest);
        }
    }

    /// Forgets what concerns only ranks that are out of the job, whose `members` are sorted.
    pub fn retain(&self, members: &[usize]) {
        let (entries, is_member) = (&mut *self.0.lock(), |rank: &usize| members.binary_search(rank).is_ok());
        entries.lost.retain(|(rank, _)| is_member(rank));
        entries.closed.retain(|rank, _| is_member(rank));
        entries.unclaimed.retain(|(sender, _)| is_member(sender));
        // The last group is not dropped yet, and no member asks of an earlier one that has lost a rank.
        for id in &entries.dropped {
            entries
                .groups
                .entry(*id)
                .and_modify(|it| drop(it.take_if(|health| !health.members.iter().all(is_member))));
        }
    }

    // Nothing is sent with the lock held, since a transport may deliver on the sender's thread.
    fn hear(&self, transport: &dyn Transport, monitor: &Monitor, event: Event) {
        let mut entries = self.0.lock();
        let concerned = match event {
            Event::Notice(sender, bytes) => match postcard::from_bytes(&bytes) {
                Ok(ControlMessage { event: GroupEvent::Closed { panicked }, .. }) => {
                    entries.close(sender, panicked)
                }
                Ok(ControlMessage { group, event: GroupEvent::ProgressQuery }) => {
                    let health = entries.groups.get(&group).cloned().flatten();
                    drop(entries);
                    let event = GroupEvent::Progress(health.map_or(0, |health| health.calls()));
                    return ControlMessage { group, event }.send(transport, [sender]);
                }
                Ok(ControlMessage { event: GroupEvent::Survey(message), .. }) => {
                    drop(entries);
                    return monitor.hear(transport, sender, message);
                }
                Ok(message) => Vec::from_iter(entries.deliver(sender, message)),
                Err(_) => return,
            },
            Event::Left(rank) => entries.close(rank, false),
            Event::Lost(rank, error) => {
                let (cause, groups) = (
                    Error::from(error).into_cause(),
                    Vec::from_iter(entries.groups.values().flatten().cloned()),
                );
                groups.iter().for_each(|health| health.record_loss(rank, &cause));
                entries.lost.push((rank, cause));
                groups
            }
            Event::Connected(rank) => {
                let groups = entries.groups_with(rank);
                drop(entries);
                return groups.iter().for_each(|health| health.update(transport, rank));
            }
            _ => return,
        };
        drop(entries);
        concerned.iter().for_each(|health| health.react(transport));
    }
}

impl Entries {
    fn groups_with(&self, rank: usize) -> Vec<Arc<Health>> {
        self.groups.values().flatten().filter(|health| health.has_member(rank)).cloned().collect()
    }

    fn close(&mut self, rank: usize, panicked: bool) -> Vec<Arc<Health>> {
        let (panicked, groups) = (*self.closed.entry(rank).or_insert(panicked), self.groups_with(rank));
        groups.iter().for_each(|health| health.record(rank, GroupEvent::Closed { panicked }));
        groups
    }

    /// Gives `message` to its group, which it returns, or keeps it until that is made.
    fn deliver(&mut self, sender: usize, message: ControlMessage) -> Option<Arc<Health>> {
        if let Some(health) = self.groups.get(&message.group) {
            return health.clone().inspect(|health| health.record(sender, message.event));
        }
        if self.unclaimed.len() == UNCLAIMED {
            let lesser =
                self.unclaimed.iter().position(|(_, kept)| !matches!(kept.event, GroupEvent::Failed(_)));
            self.unclaimed.remove(lesser.unwrap_or(0));
        }
        self.unclaimed.push_back((sender, message));
        None
    }
}
