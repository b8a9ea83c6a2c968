//! Tests of real segments and sockets, between threads.

mod links;
mod meetings;

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{Invitation, Mesh, Offer};
use crate::{Result, link_checks::PATIENCE};

fn invite(size: usize) -> (Vec<Invitation>, Vec<(usize, Offer)>) {
    let invitations: Vec<_> = (0..size).map(|_| Invitation::new(size).unwrap()).collect();
    let offers = invitations.iter().map(Invitation::offer).enumerate().collect();
    (invitations, offers)
}

fn after(patience: Duration) -> impl Fn() -> bool {
    let start = Instant::now();
    move || start.elapsed() > patience
}

/// Runs every rank's meeting, each with the candidates that `offers_for` gives it.
fn meet(
    invitations: Vec<Invitation>,
    max_payload: Option<usize>,
    offers_for: impl Fn(usize) -> Vec<(usize, Offer)>,
) -> Vec<Mesh> {
    let start = |(rank, invitation): (usize, Invitation)| {
        let mut candidates = offers_for(rank);
        candidates.retain(|(peer, _)| *peer != rank);
        thread::spawn(move || invitation.meet(rank, &candidates, max_payload, &after(PATIENCE)))
    };
    let ranks: Vec<_> = invitations.into_iter().enumerate().map(start).collect();
    ranks.into_iter().map(|rank| rank.join().unwrap()).collect::<Result<_>>().unwrap()
}

fn meshes(size: usize, max_payload: Option<usize>) -> Vec<Mesh> {
    let (invitations, offers) = invite(size);
    meet(invitations, max_payload, |_| offers.clone())
}
