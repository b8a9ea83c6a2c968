//! One rank's steps in words.

use allfold_algorithms::{Chunk, Plan, Source, Step};

use super::{Payload, abridged, numbered, under_round};

/// Enough for both halves of a logarithmic algorithm on 16,384 ranks to show whole.
const MAX_ROUNDS: usize = 32;
const MAX_STEPS_PER_ROUND: usize = 6;

pub fn listing(plan: &Plan, position: usize, payload: Payload) -> String {
    if plan.schedule.rounds.is_empty() {
        return format!("rank {position} has nothing to do\n");
    }
    let mut lines = vec![format!("the steps of rank {position}")];
    lines.extend(abridged(&plan.schedule.rounds, MAX_ROUNDS, "rounds", |index, round| {
        // The same chunks going to many ranks take one line.
        let same_send = |a: &Step, b: &Step| {
            matches!((a, b), (Step::Send { from: a, .. }, Step::Send { from: b, .. }) if a == b)
        };
        let steps: Vec<_> = round.chunk_by(same_send).collect();
        under_round(index, abridged(&steps, MAX_STEPS_PER_ROUND, "steps", |_, steps| vec![words(steps, plan, payload)]))
    }));
    lines.join("\n") + "\n"
}

/// One step, or several sends of the same chunks.
fn words(steps: &[Step], plan: &Plan, payload: Payload) -> String {
    let describe = |chunks: &[Chunk]| {
        let elements = chunks.iter().map(|&chunk| plan.layout.range(chunk).len()).sum();
        payload.describe(&Vec::from_iter(chunks.iter().map(|chunk| chunk.block)), elements)
    };
    let receiver = |step: &Step| if let Step::Send { peer, .. } = step { Some(*peer) } else { None };
    let sender = |source: &Source| if let Source::Peer(peer) = source { Some(*peer) } else { None };
    match &steps[0] {
        Step::Send { from, .. } => {
            let receivers: Vec<_> = steps.iter().filter_map(receiver).collect();
            format!("send {} to {}", describe(from), numbered("rank", &receivers))
        }
        Step::Copy { to, from: Source::Peer(peer) } => format!("receive {} from rank {peer}", describe(to)),
        Step::Copy { to, from: Source::Local(_) } => format!("copy {} to the output", describe(to)),
        Step::Reduce { to, operands, .. } => {
            let senders: Vec<_> = operands.iter().filter_map(sender).collect();
            format!("reduce {} with {}", describe(to), numbered("rank", &senders))
        }
        Step::Scale { to, .. } => format!("scale {}", describe(to)),
    }
}
