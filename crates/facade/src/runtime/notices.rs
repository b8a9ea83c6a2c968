//! News that ranks send each other apart from data, and its delivery to the right group.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use allfold_transport::{Event, Transport};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    health::{Departure, Failure, Health},
    shrink::Ballot,
};
use crate::{Error, error::Cause};

/// How many notices are kept for groups that this rank has not made yet. Failures go last.
const UNCLAIMED: usize = 1 << 16;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Notice {
    pub group: u64,
    pub news: News,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum News {
    Failed(Failure),
    Left(Departure),
    /// Asks how many collectives the receiver has entered.
    Inquiry,
    Answer(u64),
    Ballot(Ballot),
    /// The sender has dropped its last communicator, and will make no more groups.
    Closed {
        panicked: bool,
    },
}

impl Notice {
    pub fn send(&self, transport: &dyn Transport, peer: usize) {
        transport.notify(peer, &postcard::to_stdvec(self).expect("a notice is plain data"));
    }
}

/// A rank's groups, by id.
#[derive(Default)]
pub(super) struct Directory(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    groups: BTreeMap<u64, Arc<Health>>,
    unclaimed: VecDeque<(usize, Notice)>,
    lost: Vec<(usize, Cause)>,
    /// The ranks that have closed, and whether each panicked.
    closed: Vec<(usize, bool)>,
    /// For each group that this rank has dropped, how many members have yet to say that they left.
    dropped: BTreeMap<u64, usize>,
}

impl Entries {
    /// Keeps a notice for a group that this rank does not have, unless it has dropped that group.
    fn keep(&mut self, sender: usize, notice: Notice) {
        if let Some(staying) = self.dropped.get_mut(&notice.group) {
            *staying -= usize::from(matches!(notice.news, News::Left(_)));
            if *staying == 0 {
                self.dropped.remove(&notice.group);
            }
            return;
        }
        if self.unclaimed.len() == UNCLAIMED {
            let lesser = self.unclaimed.iter().position(|(_, kept)| !matches!(kept.news, News::Failed(_)));
            self.unclaimed.remove(lesser.unwrap_or(0));
        }
        self.unclaimed.push_back((sender, notice));
    }
}

impl Directory {
    pub fn listening_to(transport: &Arc<dyn Transport>) -> Arc<Self> {
        let directory = Arc::new(Self::default());
        let (listener, weak_transport) = (directory.clone(), Arc::downgrade(transport));
        transport.listen(Arc::new(move |event| {
            if let Some(transport) = weak_transport.upgrade() {
                listener.hear(&*transport, event);
                transport.doorbell().ring();
            }
        }));
        directory
    }

    /// Adds a group, and gives it the news that came before it.
    pub fn add(&self, transport: &dyn Transport, health: &Arc<Health>) {
        let mut entries = self.0.lock();
        entries.groups.insert(health.id, health.clone());
        entries.unclaimed.retain(|(sender, notice)| {
            if notice.group == health.id {
                record(health, *sender, notice.news.clone());
            }
            notice.group != health.id
        });
        entries.closed.iter().for_each(|&(rank, panicked)| record(health, rank, News::Closed { panicked }));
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
                let Ok(notice) = postcard::from_bytes::<Notice>(&bytes) else { return };
                match (entries.groups.get(&notice.group), notice.news) {
                    (health, News::Inquiry) => {
                        let news = News::Answer(health.map_or(0, |health| health.calls()));
                        drop(entries);
                        Notice { group: notice.group, news }.send(transport, sender);
                    }
                    (_, News::Closed { panicked }) => {
                        entries.closed.push((sender, panicked));
                        entries
                            .groups
                            .values()
                            .for_each(|health| record(health, sender, News::Closed { panicked }));
                    }
                    (Some(health), news) => record(health, sender, news),
                    (None, news) => entries.keep(sender, Notice { group: notice.group, news }),
                }
            }
            Event::Lost(rank, error) => {
                let cause = Error::from(error).into_cause();
                entries.lost.push((rank, cause.clone()));
                let bereaved: Vec<_> =
                    entries.groups.values().filter(|health| health.misses(rank)).cloned().collect();
                drop(entries);
                for health in bereaved {
                    health.fail(transport, loss(&health, &cause));
                }
            }
            _ => {}
        }
    }
}

fn record(health: &Health, sender: usize, news: News) {
    match news {
        News::Failed(failure) => drop(health.record(failure)),
        News::Left(departure) => health.record_departure(sender, departure),
        News::Answer(calls) => health.record_answer(sender, calls),
        News::Ballot(ballot) => health.record_ballot(sender, ballot),
        // It never made the group. Its link tells the collectives that, once what it sent is read.
        News::Closed { panicked } if health.misses(sender) => {
            health.record_departure(sender, Departure { calls: u64::MAX - 1, messages: 0, panicked })
        }
        News::Inquiry | News::Closed { .. } => {}
    }
}

fn loss(health: &Health, cause: &Cause) -> Failure {
    Failure { cause: cause.clone().within(format_args!("group {:?}", health.name)), from_call: 0 }
}
