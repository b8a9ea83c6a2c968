//! Gives each value of a draft a buffer, as a compiler gives variables registers.
//!
//! Results go straight to the output. Working backwards from them, an earlier value of a result
//! block takes the output too whenever that is free, so a ping-pong ends on the right side. All
//! else goes to scratch slots, which are reused as soon as they are free.

use crate::{
    Chunk, Place, Schedule, Source, Step,
    builder::{Action, Draft, DraftStep, Operand, Value},
};

/// When a value occupies its buffer. Rounds count from 1 here; the caller's data is born in round 0.
#[derive(Clone, Copy, Default)]
struct Life {
    born: usize,
    /// The step of round `born` that writes it.
    writer: usize,
    /// The last round that touches it.
    ends: usize,
    /// The step of round `ends` that reads it, if only one does.
    only_reader: Option<usize>,
}

impl Life {
    /// Whether `later`, a value of the same block, may overwrite this one.
    fn yields_to(self, later: Life) -> bool {
        self.ends < later.born || (self.ends == later.born && self.only_reader == Some(later.writer))
    }
}

/// Turns `draft`, which is on `block_count` blocks, into a schedule.
pub(crate) fn place(mut draft: Draft, block_count: usize, in_place: bool) -> Schedule {
    let mut lives = lives_of(&draft);
    // In place, the caller's data occupies the output until its last read.
    let mut occupant = vec![None; block_count];
    for (life, &block) in lives.iter().zip(&draft.block_of).filter(|(life, _)| in_place && life.born == 0) {
        occupant[block] = Some(*life);
    }
    if copy_stranded_results(&mut draft, &lives, &occupant) {
        lives = lives_of(&draft);
    }

    let origin = if in_place { Place::Output } else { Place::Input };
    let mut places: Vec<_> = lives.iter().map(|life| (life.born == 0).then_some(origin)).collect();
    assign_output(&draft, &lives, &occupant, &mut places);
    assign_scratch(&draft, &lives, &mut places);

    let chunk = |value: Value| Chunk {
        place: places[value].expect("every value has a place by now"),
        block: draft.block_of[value],
    };
    let rounds = draft.rounds.iter().map(|round| round.iter().map(|step| bind(step, chunk)).collect());
    Schedule { rounds: rounds.collect() }
}

fn local_reads(step: &DraftStep) -> impl Iterator<Item = &[Value]> {
    step.reads.iter().filter_map(|operand| match operand {
        Operand::Local(values) => Some(values.as_slice()),
        Operand::Peer(_) => None,
    })
}

fn lives_of(draft: &Draft) -> Vec<Life> {
    let mut lives = vec![Life::default(); draft.block_of.len()];
    for (round, steps) in (1..).zip(&draft.rounds) {
        for (index, step) in steps.iter().enumerate() {
            for &value in local_reads(step).flatten() {
                let life = &mut lives[value];
                life.only_reader = (life.ends < round).then_some(index);
                life.ends = round;
            }
            for &value in &step.writes {
                lives[value] = Life { born: round, writer: index, ends: round, only_reader: None };
            }
        }
    }
    lives
}

/// Adds a copy, as early as it can run, for each result that cannot be born in the output: it is
/// part of the input, or its place is still being read. Tells whether there was one.
fn copy_stranded_results(draft: &mut Draft, lives: &[Life], occupant: &[Option<Life>]) -> bool {
    // Each result's index, after the number of rounds that must pass before its copy.
    let mut stranded = Vec::new();
    for (index, &value) in draft.results.iter().enumerate() {
        let life = lives[value];
        match occupant[draft.block_of[value]] {
            None if life.born == 0 => stranded.push((0, index)),
            Some(old) if life.born > 0 && !old.yields_to(life) => stranded.push((old.ends, index)),
            _ => {}
        }
    }
    stranded.sort_unstable();
    for together in stranded.chunk_by(|a, b| a.0 == b.0) {
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for &(_, index) in together {
            let (value, copy) = (draft.results[index], draft.block_of.len());
            draft.block_of.push(draft.block_of[value]);
            draft.results[index] = copy;
            reads.push(value);
            writes.push(copy);
        }
        let step = DraftStep { action: Action::Copy, reads: vec![Operand::Local(reads)], writes };
        match draft.rounds.get_mut(together[0].0) {
            Some(round) => round.push(step),
            None => draft.rounds.push(vec![step]),
        }
    }
    !stranded.is_empty()
}

fn assign_output(draft: &Draft, lives: &[Life], occupant: &[Option<Life>], places: &mut [Option<Place>]) {
    // By block: the earliest value that was given the output. Blocks that are no result have none.
    let mut successor = vec![None; occupant.len()];
    for &value in &draft.results {
        places[value] = Some(Place::Output);
        successor[draft.block_of[value]] = Some(lives[value]);
    }
    for &value in draft.rounds.iter().rev().flatten().flat_map(|step| &step.writes) {
        let (block, life) = (draft.block_of[value], lives[value]);
        if successor[block].is_some_and(|later| life.yields_to(later))
            && occupant[block].is_none_or(|old| old.yields_to(life))
        {
            places[value] = Some(Place::Output);
            successor[block] = Some(life);
        }
    }
}

fn assign_scratch(draft: &Draft, lives: &[Life], places: &mut [Option<Place>]) {
    // By slot: the value in it.
    let mut tenant: Vec<Value> = Vec::new();
    let mut free = Vec::new();
    // By round: the slots, with their values, that it reads for the last time.
    let mut vacated = vec![Vec::new(); draft.rounds.len() + 1];
    for (round, steps) in (1..).zip(&draft.rounds) {
        for step in steps {
            for (chunk, &value) in step.writes.iter().enumerate() {
                if places[value].is_some() {
                    continue;
                }
                let mut operands = local_reads(step).map(|values| values[chunk]);
                let overwritten = operands.find_map(|operand| match places[operand] {
                    Some(Place::Scratch(slot)) if lives[operand].yields_to(lives[value]) => Some(slot),
                    _ => None,
                });
                let slot = overwritten.or_else(|| free.pop()).unwrap_or_else(|| {
                    tenant.push(value);
                    tenant.len() - 1
                });
                tenant[slot] = value;
                places[value] = Some(Place::Scratch(slot));
                vacated[lives[value].ends].push((slot, value));
            }
        }
        free.extend(vacated[round].iter().filter(|&&(slot, value)| tenant[slot] == value).map(|pair| pair.0));
    }
}

fn bind(step: &DraftStep, chunk: impl Fn(Value) -> Chunk) -> Step {
    let chunks = |values: &[Value]| values.iter().map(|&value| chunk(value)).collect::<Vec<_>>();
    let source = |operand: &Operand| match operand {
        Operand::Local(values) => Source::Local(chunks(values)),
        Operand::Peer(peer) => Source::Peer(*peer),
    };
    let local = || chunks(local_reads(step).next().unwrap_or_default());
    let to = chunks(&step.writes);
    match step.action {
        Action::Send { peer } => Step::Send { peer, from: local() },
        Action::Copy => Step::Copy { to, from: source(&step.reads[0]) },
        Action::Reduce { completes } => {
            Step::Reduce { to, operands: step.reads.iter().map(source).collect(), completes }
        }
        Action::Scale => Step::Scale { to, from: local() },
    }
}
