//! Finding out who holds up a collective that has timed out.
//!
//! The rank asks every member how far it has got. In a large group that takes new connections, and
//! all members time out together. So they first find the lowest of them, and leave it to that one.

use std::{task::Poll, time::Duration};

use allfold_transport::Transport;

use crate::{control::GroupEvent, describe, engine::Engine, fault::GRACE, health::Health, wait::Deadline};

/// The time that is added to the wait for each connection that has to be made.
const PER_CONNECTION: Duration = Duration::from_millis(4);

pub(crate) struct Query {
    stage: Stage,
    deadline: Deadline,
    /// How long the members get to answer.
    time: Duration,
}

enum Stage {
    Electing,
    /// Another rank is asking. This one does if the group has not failed in good time.
    Deferring,
    Asking,
}

impl Query {
    pub fn start(health: &Health, transport: &dyn Transport) -> Self {
        let unconnected = health.peers().count() - health.connected(transport).count();
        let time = GRACE + PER_CONNECTION * unconnected as u32;
        let mut query = Self { stage: Stage::Electing, deadline: Deadline::new(GRACE), time };
        if unconnected == 0 {
            query.ask(health, transport);
        } else {
            health.record(health.own_rank(), GroupEvent::Asker(health.own_rank()));
            health.react(transport);
        }
        query
    }

    /// Once it is known, the end of the message about collective `number`, and the ranks that it blames.
    pub fn poll(&mut self, health: &Health, engine: &Engine, number: u64) -> Poll<(String, Vec<usize>)> {
        match self.stage {
            Stage::Asking if health.has_all_answers() || self.deadline.has_ended(&engine.waiter) => {
                return Poll::Ready(findings(health.absentees(number)));
            }
            _ if !self.deadline.has_ended(&engine.waiter) => return Poll::Pending,
            Stage::Electing if health.lowest_asker() != Some(health.own_rank()) => {
                (self.stage, self.deadline) = (Stage::Deferring, Deadline::new(GRACE + 2 * self.time));
            }
            _ => self.ask(health, &*engine.transport),
        }
        self.poll(health, engine, number)
    }

    fn ask(&mut self, health: &Health, transport: &dyn Transport) {
        (self.stage, self.deadline) = (Stage::Asking, Deadline::new(self.time));
        health.forget_answers();
        health.send(transport, GroupEvent::ProgressQuery, health.peers());
    }
}

fn findings((absent, silent): (Vec<usize>, Vec<usize>)) -> (String, Vec<usize>) {
    let lists = [(&absent, "never entered it"), (&silent, "did not answer")].into_iter();
    let lists = lists.filter(|(ranks, _)| !ranks.is_empty());
    let text: String =
        lists.map(|(ranks, finding)| format!("; {} {finding}", describe::ranks(ranks))).collect();
    (if text.is_empty() { "; every rank had entered it".into() } else { text }, [absent, silent].concat())
}
