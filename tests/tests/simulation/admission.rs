//! The bootstrap address of a simulated job that can grow. A process's rank is its number in the run.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use allfold_tests::Random;
use allfold_transport::{Admission, Requests, Roster};

use crate::{
    control::Control,
    story::{LIVENESS, TIMEOUT},
};

/// How long an answer may take to reach a process that waits.
const ANSWER_DELAY: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct Address {
    /// Each member's own.
    rosters: Mutex<BTreeMap<usize, Roster>>,
    /// The member at which each waiting process has left its request.
    requests: Mutex<BTreeMap<usize, usize>>,
}

/// One rank's [`Admission`].
pub struct Member {
    address: Arc<Address>,
    control: Arc<Control>,
    rank: usize,
}

impl Address {
    pub fn first_member(self: &Arc<Self>, control: &Arc<Control>, rank: usize, first_size: usize) -> Member {
        self.enter(
            control,
            rank,
            Roster { members: (0..first_size).collect(), first_size, ..Roster::default() },
        )
    }

    /// Asks any member that can be reached, and another if that one goes. `None` if no job admits it.
    pub fn join(
        self: &Arc<Self>,
        control: &Arc<Control>,
        rank: usize,
        random: &mut Random,
    ) -> Option<Member> {
        let is_reached =
            |member| !control.has_ended(member) && control.path(member, rank, |path| !path.is_cut);
        let (mut asked, start, mut admitted) = (None, control.scheduler.now(), None);
        while admitted.is_none() && control.scheduler.now() < start + 2 * TIMEOUT {
            let rosters = self.rosters.lock().unwrap().clone();
            let members = Vec::from_iter(rosters.keys().copied().filter(|&member| is_reached(member)));
            // One that the job has given up on would need a new number.
            if members.is_empty()
                || members.iter().any(|&it| control.path(rank, it, |path| path.ending.is_some()))
            {
                break;
            }
            let member =
                *asked.insert(asked.filter(|&it| is_reached(it)).unwrap_or_else(|| random.pick(&members)));
            self.requests.lock().unwrap().insert(rank, member);
            admitted = Some(rosters[&member].clone()).filter(|roster| roster.members.contains(&rank));
            control
                .scheduler
                .stall(rank, Duration::from_millis(1) + control.scheduler.delay(1, ANSWER_DELAY));
        }
        self.requests.lock().unwrap().remove(&rank);
        let roster = admitted?;
        control.start(rank, &roster.members, LIVENESS);
        Some(self.enter(control, rank, roster))
    }

    fn enter(self: &Arc<Self>, control: &Arc<Control>, rank: usize, roster: Roster) -> Member {
        self.rosters.lock().unwrap().insert(rank, roster);
        Member { address: self.clone(), control: control.clone(), rank }
    }
}

impl Admission for Member {
    fn roster(&self) -> Roster {
        self.address.rosters.lock().unwrap()[&self.rank].clone()
    }

    fn requests(&self) -> Requests {
        let (last, requests) = (self.roster().members.pop(), self.address.requests.lock().unwrap());
        let waiting = requests.iter().filter(|&(&rank, &member)| member == self.rank && Some(rank) > last);
        waiting.map(|(&rank, _)| vec![rank as u8]).collect()
    }

    fn regroup(&self, group: u64, survivors: &[usize], requests: &Requests) {
        let members = Vec::from_iter(survivors.iter().copied().chain(requests.iter().map(|it| it[0].into())));
        self.control.regroup(self.rank, &members);
        let roster = Roster { group, members, newcomers: requests.len(), ..self.roster() };
        self.address.rosters.lock().unwrap().insert(self.rank, roster);
    }

    fn has_ended(&self, rank: usize) -> bool {
        self.control.membership(self.rank, |membership| membership.has_ended(rank))
    }

    fn expelled_by(&self) -> Option<usize> {
        self.control.membership(self.rank, |membership| membership.expelled_by())
    }
}
