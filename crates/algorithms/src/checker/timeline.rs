//! Runs the ranks with no buffering, and notes the order in which their steps can happen.

use super::{
    Fault, Message, Site, ensure,
    form::senders,
    links::{Links, sent},
};
use crate::{Plan, Step};

/// A step other than a send happens, and with it the sends that feed it.
pub struct Event {
    pub site: Site,
    /// In the order of the step's operands.
    pub sends: Vec<Site>,
    /// The round of the whole run in which its messages move.
    pub time: usize,
}

/// How far one rank has come.
#[derive(Default)]
struct Progress {
    round: usize,
    /// The round's steps other than sends that have not happened.
    waiting: Vec<usize>,
    unsent: usize,
    /// The time at which the round started, and that of its last message so far.
    started: usize,
    latest: usize,
}

impl Progress {
    fn enter(plan: &Plan, round: usize, time: usize) -> Self {
        let steps = plan.schedule.rounds.get(round).map_or(&[][..], Vec::as_slice);
        let waiting: Vec<_> =
            (0..steps.len()).filter(|&step| !matches!(steps[step], Step::Send { .. })).collect();
        Self { round, unsent: steps.len() - waiting.len(), waiting, started: time, latest: time }
    }
}

struct Run<'a> {
    plans: &'a [Plan],
    links: &'a Links,
    ranks: Vec<Progress>,
    /// By link: the messages that have moved.
    moved: Vec<usize>,
    events: Vec<Event>,
}

impl Run<'_> {
    fn has_ended(&self, rank: usize) -> bool {
        self.ranks[rank].round == self.plans[rank].schedule.rounds.len()
    }

    /// Does what `rank` can do in its round, and tells whether that was anything.
    fn advance(&mut self, rank: usize) -> bool {
        let (round, events_before) = (self.ranks[rank].round, self.events.len());
        // Peers whose next message is for an earlier step, which could not happen yet.
        let mut reserved = Vec::new();
        for step in std::mem::take(&mut self.ranks[rank].waiting) {
            let site = Site { rank, round, step };
            let peers = || senders(site.in_plans(self.plans));
            let next_send = |peer| {
                let link = self.links.number(peer, rank);
                let send = self.links.send(link, self.moved[link]);
                (!reserved.contains(&peer) && self.ranks[peer].round == send.round).then_some(send)
            };
            match peers().map(next_send).collect() {
                Some(sends) => self.happen(site, sends),
                None => {
                    reserved.extend(peers());
                    self.ranks[rank].waiting.push(step);
                }
            }
        }
        let progress = &mut self.ranks[rank];
        let round_ends = progress.waiting.is_empty() && progress.unsent == 0;
        if round_ends {
            *progress = Progress::enter(&self.plans[rank], round + 1, progress.latest);
        }
        round_ends || self.events.len() > events_before
    }

    fn happen(&mut self, site: Site, sends: Vec<Site>) {
        let involved = || sends.iter().chain([&site]).map(|site| site.rank);
        let ready = involved().map(|rank| self.ranks[rank].started).max().unwrap_or(0);
        let time = ready + usize::from(!sends.is_empty());
        for rank in involved() {
            self.ranks[rank].latest = self.ranks[rank].latest.max(time);
        }
        for send in &sends {
            self.moved[self.links.number(send.rank, site.rank)] += 1;
            self.ranks[send.rank].unsent -= 1;
        }
        self.events.push(Event { site, sends, time });
    }
}

/// Every event, in an order in which they can happen.
pub fn run(plans: &[Plan], links: &Links) -> Result<Vec<Event>, Fault> {
    let ranks = plans.iter().map(|plan| Progress::enter(plan, 0, 0)).collect();
    let mut run = Run { plans, links, ranks, moved: vec![0; links.count()], events: Vec::new() };
    let mut running: Vec<usize> = (0..plans.len()).collect();
    loop {
        running.retain(|&rank| !run.has_ended(rank));
        if running.is_empty() {
            return Ok(run.events);
        }
        let advanced = running.iter().filter(|&&rank| run.advance(rank)).count();
        let stuck = |&rank: &usize| format!("rank {rank} in round {}", run.ranks[rank].round);
        ensure!(
            advanced > 0,
            Deadlock,
            "stuck for good: {}",
            Vec::from_iter(running.iter().map(stuck)).join(", ")
        );
    }
}

/// Checks that every rank hears from every other before it ends. Real links buffer, so a send that
/// completes tells its sender nothing.
pub fn check_barrier(plans: &[Plan], events: &[Event]) -> Result<(), Fault> {
    for late in 0..plans.len() {
        // By rank: the first round that can start only after `late` has entered.
        let mut knows_from = vec![usize::MAX; plans.len()];
        knows_from[late] = 0;
        for Event { site, sends, .. } in events {
            if sends.iter().any(|send| knows_from[send.rank] <= send.round) {
                knows_from[site.rank] = knows_from[site.rank].min(site.round + 1);
            }
        }
        for (early, round) in knows_from.into_iter().enumerate() {
            ensure!(round < usize::MAX, EarlyExit, "rank {early} can leave before rank {late} has entered");
        }
    }
    Ok(())
}

pub fn messages(plans: &[Plan], events: &[Event]) -> Vec<Message> {
    let message = |event: &Event, send: Site| Message {
        round: event.time,
        from: send.rank,
        to: event.site.rank,
        blocks: sent(send, plans).iter().map(|chunk| chunk.block).collect(),
        elements: sent(send, plans).iter().map(|&chunk| plans[send.rank].layout.range(chunk).len()).sum(),
        reduced: matches!(event.site.in_plans(plans), Step::Reduce { .. }),
    };
    let mut messages: Vec<_> =
        events.iter().flat_map(|event| event.sends.iter().map(move |&send| message(event, send))).collect();
    messages.sort_by_key(|message| (message.round, message.from));
    messages
}
