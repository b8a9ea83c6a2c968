//! Elastic jobs, in which ranks join, die and are cut off at any point, admission and state transfer too.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use allfold::{Elastic, Error, ErrorKind, Host, ReduceOp, Result, State, Visitor};
use allfold_tests::{Random, watchdog};

use crate::{
    Census,
    admission::Address,
    control::{Control, Cut, Signs},
    many_seeds,
    network::Port,
    story::{connect, run_processes},
};

const STEPS: usize = 8;
const STEP_TIME: Duration = Duration::from_millis(40);

#[derive(Clone, Debug, PartialEq)]
struct Model {
    /// How often each step has been applied.
    counts: [u64; STEPS],
    /// The process whose start this is, then those that made each step, as bits.
    makers: [u64; STEPS + 1],
}

impl State for Model {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        visitor.array("counts", &mut self.counts)?;
        visitor.array("makers", &mut self.makers)
    }
}

#[derive(Debug)]
struct Story {
    seed: u64,
    size: usize,
    min_ranks: usize,
    /// When each newcomer starts.
    starts: Vec<Duration>,
    cuts: Vec<Cut>,
}

#[derive(Debug)]
enum Ending {
    Finished,
    Failed(Error),
    Died { while_filled: bool, before_a_step: bool },
    NotAdmitted,
}

/// Every different model from which a living process has completed each step, or with which it has finished.
///
/// A step that completes shows that all of its group had begun it, so that no later group can lack its model.
type Models = Mutex<BTreeMap<u64, Vec<Model>>>;

/// A model that notes whether its process has died while it was being filled.
struct Watched<'a>(Model, &'a dyn Fn() -> bool, bool);

impl State for Watched<'_> {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        let (was_dead, outcome) = (self.1(), self.0.visit(visitor));
        self.2 |= !was_dead && self.1();
        outcome
    }
}

impl Story {
    fn new(seed: u64) -> Self {
        let random = &mut Random::new(&[seed, 2]);
        let (size, spares) = (2 + random.below(5), random.below(7));
        let mut starts = Vec::from_iter((0..spares).map(|_| Duration::from_millis(random.below(900) as u64)));
        starts.sort();
        let (count, mut cuts) = (size + spares, Vec::new());
        let mut cut = |random: &mut Random, rank, side: &[usize], signs| {
            let others = (0..count).filter(|other| !side.contains(other));
            let pairs = others.flat_map(|other| side.iter().map(move |&rank| (rank, other))).collect();
            // Notices go out in a change of group.
            let counts_notices = random.below(3) == 0;
            let steps = if counts_notices { 6 * size } else { random.pick(&[12, 40, 120]) };
            cuts.push(Cut { rank, step: random.below(steps), counts_notices, pairs, signs });
        };
        for _ in 0..random.pick(&[0, 1, 1, 2, 3, 4]) {
            let (rank, is_silent) = (random.below(count), random.below(4) == 0);
            cut(random, rank, &[rank], Signs::Death { is_silent });
        }
        for _ in 0..random.pick(&[0, 0, 1, 1, 2]) {
            let (rank, side) =
                (random.below(count), Vec::from_iter((0..count).filter(|_| random.below(2) == 0)));
            cut(random, rank, &side, Signs::Silence);
        }
        Self { seed, size, min_ranks: random.pick(&[1, size / 2 + 1, size / 2 + 1, size]), starts, cuts }
    }

    fn live(&self, mut port: Port, address: &Arc<Address>, models: &Models) -> Ending {
        let (control, rank) = (port.control.clone(), port.rank);
        port.member = match rank.checked_sub(self.size) {
            None => Some(address.first_member(&control, rank, self.size)),
            Some(spare) => {
                control.scheduler.stall(rank, self.starts[spare]);
                address.join(&control, rank, &mut Random::new(&[self.seed, rank as u64]))
            }
        };
        if port.member.is_none() {
            return Ending::NotAdmitted;
        }
        let mut job = Elastic::over(connect(port), Some(self.min_ranks)).unwrap();
        let is_dead = || control.has_died(rank);
        let mut model =
            Watched(Model { counts: [0; STEPS], makers: [1 << rank; STEPS + 1] }, &is_dead, false);
        let outcome = self.train(&mut job, &mut model, &control, models);
        // It may yet die in its goodbye.
        drop(job);
        match outcome {
            _ if is_dead() => Ending::Died {
                while_filled: model.2,
                before_a_step: rank >= self.size && model.0.counts[0] == 0,
            },
            Ok(()) => Ending::Finished,
            Err(error) => Ending::Failed(error),
        }
    }

    fn train(
        &self,
        job: &mut Elastic,
        model: &mut Watched,
        control: &Control,
        models: &Models,
    ) -> Result<()> {
        loop {
            let step = job.next_step(model, STEPS as u64)?;
            let (world, Watched(model, is_dead, _)) = (job.world(), &mut *model);
            if is_dead() {
                return Ok(());
            }
            let record = |step: u64, model: &Model| {
                let mut seen = models.lock().unwrap();
                let seen = seen.entry(step).or_default();
                seen.extend(Some(model.clone()).filter(|model| !seen.contains(model)));
            };
            let Some(step) = step else {
                record(STEPS as u64, model);
                return Ok(());
            };
            assert!(world.world_size() >= self.min_ranks, "a step with too few ranks");
            let rank = world.global_ranks()[world.rank()];
            control.scheduler.stall(rank, control.scheduler.delay(1, STEP_TIME));
            let mut makers = [1u64 << rank; 20];
            let outcome = world.on(&Host).all_reduce(&mut makers, ReduceOp::Sum).map(|_| {
                assert_eq!(makers, [world.global_ranks().iter().map(|rank| 1 << rank).sum(); 20]);
                if !is_dead() {
                    record(step, model);
                }
                model.counts[step as usize] += 1;
                model.makers[step as usize + 1] = makers[0];
            });
            job.end_step(outcome)?;
        }
    }

    fn judge(&self, endings: &[Ending], models: &BTreeMap<u64, Vec<Model>>) -> Result<(), &'static str> {
        let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        let is_split = self.cuts.iter().any(|cut| cut.signs == Signs::Silence);
        for (&step, models) in models {
            require(models.len() == 1 || (is_split && self.min_ranks == 1), "two groups went on")?;
            let counts = std::array::from_fn(|earlier| u64::from((earlier as u64) < step));
            require(models.iter().all(|model| model.counts == counts), "a step was lost or applied twice")?;
        }
        let deaths = endings.iter().filter(|ending| matches!(ending, Ending::Died { .. })).count();
        let has_silent_death = self.cuts.iter().any(|cut| cut.signs == Signs::Death { is_silent: true });
        let has_finished = endings.iter().any(|ending| matches!(ending, Ending::Finished));
        let is_bearable = !is_split && (deaths == 0 || (deaths == 1 && self.size > self.min_ranks.max(2)));
        endings.iter().enumerate().try_for_each(|(rank, ending)| {
            let Ending::Failed(error) = ending else { return Ok(()) };
            // A newcomer may come just as all the others finish.
            // Or a silence may come then, and leave this rank without its majority.
            let is_left_alone = has_silent_death && has_finished && error.to_string().contains("no majority");
            require(!is_bearable || rank >= self.size || is_left_alone, "a survivor could not go on")?;
            let is_too_few = error.to_string().contains("ranks needed");
            require(matches!(error.kind(), ErrorKind::Lost | ErrorKind::Setup) || is_too_few, "a wrong error")
        })
    }
}

fn simulate(seeds: Range<u64>) -> Census {
    let mut census = Census::new();
    for seed in seeds {
        let (story, _watchdog, address, models) =
            (Story::new(seed), watchdog(), Arc::default(), Models::default());
        let live = |port| story.live(port, &address, &models);
        let endings = run_processes(seed, (story.size, story.starts.len()), &story.cuts, live);
        let (endings, models) =
            (endings.unwrap_or_else(|_| panic!("in {story:?}")), models.into_inner().unwrap());
        story
            .judge(&endings, &models)
            .unwrap_or_else(|fault| panic!("{fault}\n{story:?}\n{endings:#?}\n{models:?}"));
        for (rank, ending) in endings.iter().enumerate() {
            let name = match ending {
                Ending::Finished if rank < story.size => "finished",
                Ending::Finished => "joined and finished",
                Ending::Died { while_filled: true, .. } => "died in a transfer",
                Ending::Died { before_a_step: true, .. } => "died while joining",
                Ending::Died { .. } => "died",
                Ending::NotAdmitted => "not admitted",
                Ending::Failed(error) => {
                    let causes = ["no majority", "gone on without", "ranks needed", "state is lost"];
                    causes
                        .into_iter()
                        .find(|cause| error.to_string().contains(cause))
                        .unwrap_or("another error")
                }
            };
            *census.entry(name.into()).or_default() += 1;
        }
    }
    census
}

#[test]
fn every_step_is_applied_once_by_one_group() {
    let census = simulate(0..300);
    for ending in [
        "finished",
        "joined and finished",
        "died in a transfer",
        "died while joining",
        "no majority",
        "ranks needed",
    ] {
        assert!(census.contains_key(ending), "no process ended as {ending:?}: {census:#?}");
    }
}

#[test]
#[ignore = "slow: 10,000 runs"]
fn and_in_ten_thousand_runs() {
    println!("{:#?}", simulate(many_seeds()));
}
