//! An elastic job whose state shows whether every step was applied exactly once.

use std::{env, thread, time::Duration};

use allfold::{Elastic, Host, ReduceOp, Result, State, Visitor};

use super::{Notes, notes::NUMBER};

/// The state of [`train`].
pub struct Model {
    /// Element `i` is `i` times the number of steps so far, plus the first member's number.
    pub weights: Vec<u64>,
    /// One byte for each step.
    log: Vec<u8>,
    /// The step at which to end.
    end: [u64; 1],
}

impl State for Model {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        visitor.array("weights", &mut self.weights)?;
        visitor.bytes("log", &mut self.log)?;
        visitor.array("end", &mut self.end)
    }
}

impl Model {
    /// This process's own start.
    pub fn new(length: usize) -> Self {
        Self { weights: vec![own_number(); length], log: Vec::new(), end: [u64::MAX] }
    }
}

fn own_number() -> u64 {
    env::var(NUMBER).unwrap().parse().unwrap()
}

/// Takes steps until the note `finish`, and checks that all members end alike. Each group posts its
/// processes' numbers after its first step, as in `group [0, 2, 3]`, once `on_group` has returned.
pub fn train(
    job: &mut Elastic,
    model: &mut Model,
    notes: &Notes,
    mut on_group: impl FnMut(&[u64]),
) -> Result<()> {
    let mut last_group = Vec::new();
    while let [end] = model.end
        && let Some(step) = job.next_step(model, end)?
    {
        let start = model.weights[0];
        assert!(model.weights.iter().zip(0..).all(|(&weight, at)| weight == start + at * step));
        assert!(model.log.iter().copied().eq((0..step).map(|step| step as u8)));
        thread::sleep(Duration::from_millis(2));
        let world = job.world();
        let mut group = vec![0; world.world_size() + 1];
        (group[world.rank()], group[world.world_size()]) = (own_number(), notes.has("finish").into());
        let outcome = world.on(&Host).all_reduce(&mut group, ReduceOp::Sum).map(|_| {
            model.weights.iter_mut().zip(0..).for_each(|(weight, at)| *weight += at);
            model.log.push(step as u8);
            if group.pop() != Some(0) {
                model.end[0] = model.end[0].min(step + 3);
            }
            group.sort();
            if group != last_group {
                on_group(&group);
                notes.post(&format!("group {group:?}"));
                last_group = group;
            }
        });
        job.end_step(outcome)?;
    }
    let mut ends = [model.weights[0], model.end[0]].repeat(job.world().world_size());
    job.world().on(&Host).all_gather(&mut ends)?;
    assert!(ends.chunks(2).all(|end| end == [model.weights[0], model.log.len() as u64]));
    Ok(())
}
