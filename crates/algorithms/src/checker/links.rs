//! Pairs each send with its receive: on a link, the nth of one meets the nth of the other.

use super::{
    Fault, Site, ensure,
    form::{check_lengths, senders, writes},
};
use crate::{Chunk, Plan, Step};

/// The sends of each link, in order.
pub struct Links {
    size: usize,
    sends: Vec<Vec<Site>>,
}

impl Links {
    /// A number for the link from one rank to another, below [`Self::count`].
    pub fn number(&self, from: usize, to: usize) -> usize {
        from * self.size + to
    }

    pub fn count(&self) -> usize {
        self.sends.len()
    }

    pub fn send(&self, link: usize, nth: usize) -> Site {
        self.sends[link][nth]
    }
}

/// The chunks that the send at `site` sends.
pub fn sent(site: Site, plans: &[Plan]) -> &[Chunk] {
    match site.in_plans(plans) {
        Step::Send { from, .. } => from,
        _ => &[],
    }
}

fn steps(plans: &[Plan]) -> impl Iterator<Item = (Site, &Step)> {
    plans.iter().enumerate().flat_map(|(rank, plan)| {
        plan.schedule.rounds.iter().enumerate().flat_map(move |(round, steps)| {
            steps.iter().enumerate().map(move |(step, action)| (Site { rank, round, step }, action))
        })
    })
}

pub fn match_messages(plans: &[Plan]) -> Result<Links, Fault> {
    let size = plans.len();
    let mut links = Links { size, sends: vec![Vec::new(); size * size] };
    let mut receives = vec![Vec::new(); size * size];
    for (site, step) in steps(plans) {
        if let Step::Send { peer, .. } = step {
            let link = links.number(site.rank, *peer);
            links.sends[link].push(site);
        }
        for peer in senders(step) {
            receives[links.number(peer, site.rank)].push(site);
        }
    }
    for (link, (sends, receives)) in links.sends.iter().zip(&receives).enumerate() {
        let (from, to) = (link / size, link % size);
        ensure!(
            sends.len() == receives.len(),
            Unmatched,
            "rank {from} sends {} messages to rank {to}, which receives {}",
            sends.len(),
            receives.len()
        );
        for (&send, &receive) in sends.iter().zip(receives) {
            let destination = writes(receive.in_plans(plans));
            check_lengths((&plans[from].layout, sent(send, plans)), (&plans[to].layout, destination))
                .map_err(|fault| fault.at(receive))?;
        }
    }
    Ok(links)
}
