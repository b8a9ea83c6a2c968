//! Control messages, which the members of a group send each other apart from data.

use std::collections::BTreeSet;

use allfold_transport::{Requests, Transport};
use serde::{Deserialize, Serialize};

use crate::{error::Cause, observe::SurveyMessage};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ControlMessage {
    pub group: u64,
    pub event: GroupEvent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::EnumCount))]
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
    /// A round of a shrink: the sender, and all that it has heard this from, propose the group with this id.
    Agreed(u64),
    /// The lowest rank, as far as the sender knows, that means to send every member a query.
    Asker(usize),
    /// It concerns the whole job, and no group.
    Survey(SurveyMessage),
}

/// The first cause of a group's failure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub cause: Cause,
    /// The first collective that cannot complete. A slow rank may still finish earlier ones.
    pub from_call: u64,
}

/// What a member had done when it left.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Departure {
    /// The collectives that it made.
    pub calls: u64,
    /// The messages that it sent to this rank.
    pub messages: u64,
    pub panicked: bool,
}

/// The ranks of the world that a shrink would go on without.
pub(crate) type Suspects = BTreeSet<usize>;

/// How many processes one change admits at most, so that their requests fit a control message.
const MAX_NEWCOMERS: usize = 48;

/// How the next group differs from this one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub suspects: Suspects,
    pub newcomers: Requests,
}

impl Change {
    /// Adds `other`. The order in which changes are merged does not matter.
    pub fn merge(&mut self, other: &Self) {
        self.suspects.extend(&other.suspects);
        self.newcomers = self.newcomers.union(&other.newcomers).take(MAX_NEWCOMERS).cloned().collect();
    }
}

/// A rank's latest word on who goes on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ballot {
    Proposal(Change),
    Decision(Change),
    /// The rank does not go on. If that is for want of ranks, these are the ones that it misses.
    Withdrawal(Suspects),
}

impl Ballot {
    /// Whether a rank cast this after `other`. Two threads may send them, so they can cross.
    pub fn follows(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Proposal(own), Self::Proposal(other)) => {
                let mut merged = other.clone();
                merged.merge(own);
                merged != *other
            }
            (_, other) => matches!(other, Self::Proposal(_)),
        }
    }
}

impl ControlMessage {
    pub fn send(&self, transport: &dyn Transport, peers: impl IntoIterator<Item = usize>) {
        let bytes = postcard::to_stdvec(self).expect("a message is plain data");
        peers.into_iter().for_each(|peer| transport.notify(peer, &bytes));
    }
}

#[cfg(test)]
#[path = "../../../tests/wire/golden.rs"]
mod golden;

#[cfg(test)]
mod tests {
    use strum::{EnumCount, IntoEnumIterator};

    use super::*;
    use crate::{
        ErrorKind,
        observe::{GroupState, Links, Part, Roll, Snapshot, Stall, Wait},
    };

    #[test]
    fn every_message_has_its_pinned_bytes() {
        let failed =
            |kind| GroupEvent::Failed(Failure { cause: Cause::new(kind, "why", [3]), from_call: 300 });
        let change = Change { suspects: [4, 5].into(), newcomers: [vec![6]].into() };
        let ballots =
            [Ballot::Proposal(change.clone()), Ballot::Decision(change), Ballot::Withdrawal([4, 5].into())];
        let mut events = vec![
            GroupEvent::Left(Departure { calls: 1, messages: 2, panicked: true }),
            GroupEvent::ProgressQuery,
            GroupEvent::Progress(7),
            GroupEvent::Closed { panicked: true },
            GroupEvent::Agreed(8),
            GroupEvent::Asker(9),
        ];
        let (age, ranks) = (std::time::Duration::new(1, 2), || [2, 3, 5].into_iter().collect());
        let stall = Stall { round: 3, collective: Some((4, 5)), min_age: age };
        let surveys = [SurveyMessage::Query((1, 2), Some(stall)), SurveyMessage::Answer((1, 2), vec![3])];
        events.extend(surveys.map(GroupEvent::Survey));
        events.extend(ErrorKind::iter().map(failed));
        events.extend(ballots.map(GroupEvent::Ballot));
        let kinds = std::collections::HashSet::<_>::from_iter(events.iter().map(std::mem::discriminant));
        assert_eq!(kinds.len(), GroupEvent::COUNT);
        let line =
            |event| (format!("{event:?}"), postcard::to_stdvec(&ControlMessage { group: 6, event }).unwrap());
        let (text, waits) =
            (|| Some("t".to_owned()), vec![Wait { call: "c".into(), number: Some(1), ranks: ranks(), age }]);
        let (id, name, entered, finished) = (1, "g".into(), 3, 2);
        let groups =
            vec![GroupState { id, name, entered, finished, last_call: text(), waits, failure: text() }];
        let links = vec![Links { kind: "k".into(), reason: text(), peers: ranks() }];
        let snapshot =
            Snapshot { rank: 1, host: "h".into(), pid: 2, links, bytes: [3, 4], groups, is_cut: true };
        let parts = [
            ("status Roll", Part::Roll(Roll { total: 2, ranks: vec![(1, "at".into(), text())] })),
            ("status Snapshot", Part::Snapshot(snapshot)),
        ];
        let lines =
            events.into_iter().map(line).chain(parts.map(|(name, part)| (name.into(), part.encode())));
        let pinned = include_str!("../../../tests/wire/group_control.txt");
        golden::assert_pinned(pinned, allfold_transport::WIRE_VERSION, &Vec::from_iter(lines));
    }
}
