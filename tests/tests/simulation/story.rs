//! One run: the faults that a seed picks, and what each rank goes through.

use std::{sync::Arc, thread, time::Duration};

use allfold::{Communicator, Error, Result, transport::MemoryTransport};
use allfold_tests::Random;

use crate::{
    calls::Call,
    control::{Control, Cut, Signs},
    network::Port,
    scheduler::{Clock, Scheduler},
};

pub const TIMEOUT: Duration = Duration::from_secs(2);
pub const LIVENESS: Duration = Duration::from_millis(200);
const CALLS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slip {
    Mismatch,
    Abort,
    /// The rank computes past the deadline.
    Stall(Duration),
}

#[derive(Debug)]
pub struct Story {
    seed: u64,
    pub size: usize,
    pub min_ranks: usize,
    /// What goes wrong in the first group, on which rank, and before which call.
    pub slip: Option<(Slip, usize, usize)>,
    /// The ranks that may die. They run on, cut off from all others, so their results count too.
    pub victims: Vec<usize>,
    /// Whether links between living ranks may be cut.
    pub splits: bool,
    cuts: Vec<Cut>,
}

/// One rank's time in one group.
#[derive(Debug)]
pub struct Chapter {
    /// The members of each group so far, this one last.
    pub lineage: Vec<Vec<usize>>,
    /// How the calls ended.
    pub calls: Result<()>,
    /// How the shrink after a failure ended, and how long it took.
    pub shrink: Option<(Result<Vec<usize>, Error>, Duration)>,
}

impl Story {
    pub fn new(seed: u64) -> Self {
        let random = &mut Random::new(&[seed]);
        // Above seven, and at six, not all ranks are neighbours.
        let sizes = random.pick(&[5, 5, 11]);
        let size = 2 + random.below(sizes);
        let stall = Slip::Stall(TIMEOUT + Duration::from_millis(random.below(800) as u64));
        let slip = random.pick(&[
            None,
            None,
            None,
            Some(Slip::Mismatch),
            Some(Slip::Mismatch),
            Some(Slip::Abort),
            Some(stall),
        ]);
        let slip = slip.map(|slip| (slip, random.below(size), random.below(CALLS)));
        let victims: Vec<_> = (0..random.pick(&[0, 0, 1, 1, 2, 3])).map(|_| random.below(size)).collect();
        let between = |side: &[usize]| {
            let others = (0..size).filter(|rank| !side.contains(rank));
            others.flat_map(|other| side.iter().map(move |&rank| (rank, other))).collect::<Vec<_>>()
        };
        let mut losses: Vec<_> = victims.iter().map(|&victim| (victim, between(&[victim]))).collect();
        let (split, rank) = (random.below(8), random.below(size));
        match split {
            0 => {
                losses.push((rank, between(&(0..size).filter(|_| random.below(2) == 0).collect::<Vec<_>>())))
            }
            1 => losses.push((rank, vec![(rank, (rank + 1 + random.below(size - 1)) % size)])),
            _ => {}
        }
        let cuts = losses.into_iter().enumerate().map(|(index, (rank, pairs))| {
            let counts_notices = (index > 0 || slip.is_some()) && random.below(3) > 0;
            let steps = if counts_notices { 4 * size } else { random.pick(&[10, 60]) };
            Cut { rank, step: random.below(steps), counts_notices, pairs, signs: Signs::Mixed }
        });
        let cuts = cuts.collect();
        Self {
            seed,
            size,
            min_ranks: random.pick(&[1, size / 2 + 1]),
            slip,
            victims,
            splits: split < 2,
            cuts,
        }
    }

    /// Runs the story, and gives each rank's chapters.
    pub fn run(&self) -> Vec<Vec<Chapter>> {
        run_job(self.seed, self.size, &self.cuts, |world, control| self.live(world, &control.scheduler))
            .unwrap_or_else(|_| panic!("in {self:?}"))
    }

    /// Makes all the calls, starting again in a smaller group after each failure.
    fn live(&self, mut group: Communicator, scheduler: &Scheduler) -> Vec<Chapter> {
        let (mut chapters, mut lineage) = (Vec::new(), Vec::new());
        loop {
            lineage.push(group.global_ranks().to_vec());
            assert!(lineage.len() <= 2 * self.size + 2, "it never recovers: {chapters:#?}");
            let (calls, start) = (self.make_calls(&group, &lineage, scheduler), scheduler.now());
            let next = calls.is_err().then(|| group.shrink(self.min_ranks));
            let members = |next: &Result<Communicator>| {
                next.as_ref().map(|next| next.global_ranks().to_vec()).map_err(Error::clone)
            };
            let shrink = next.as_ref().map(|next| (members(next), scheduler.now() - start));
            chapters.push(Chapter { lineage: lineage.clone(), calls, shrink });
            let Some(Ok(next)) = next else { return chapters };
            group = next;
        }
    }

    fn make_calls(&self, group: &Communicator, lineage: &[Vec<usize>], scheduler: &Scheduler) -> Result<()> {
        let words = lineage.iter().map(|members| members.iter().map(|rank| 1 << rank).sum());
        let mut random = Random::new(&words.chain([self.seed]).collect::<Vec<u64>>());
        for number in 0..CALLS {
            let mut call = Call::random(&mut random, group.world_size());
            match self.slip.filter(|&(_, rank, at)| (lineage.len(), rank, at) == (1, group.rank(), number)) {
                Some((Slip::Mismatch, ..)) => call = call.twisted(&mut random.clone(), self.size),
                Some((Slip::Abort, ..)) => group.abort("the story says so"),
                Some((Slip::Stall(span), rank, _)) => scheduler.stall(rank, span),
                None => {}
            }
            call.make(group)?;
        }
        group.barrier()
    }
}

/// Runs `body` as each of `size` ranks, on the network and the clock that `seed` fixes.
pub fn run_job<R: Send>(
    seed: u64,
    size: usize,
    cuts: &[Cut],
    body: impl Fn(Communicator, &Arc<Control>) -> R + Sync,
) -> thread::Result<Vec<R>> {
    run_processes(seed, (size, 0), cuts, |port| {
        let control = port.control.clone();
        body(connect(port), &control)
    })
}

pub fn connect(port: Port) -> Communicator {
    let clock = Arc::new(Clock(port.control.scheduler.clone(), port.rank));
    Communicator::builder()
        .timeout(TIMEOUT)
        .liveness(LIVENESS)
        .simulated_clock(clock)
        .connect_over(port)
        .unwrap()
}

/// Runs `body` as each of `size` ranks, and of the `spares` that come after them.
pub fn run_processes<R: Send>(
    seed: u64,
    (size, spares): (usize, usize),
    cuts: &[Cut],
    body: impl Fn(Port) -> R + Sync,
) -> thread::Result<Vec<R>> {
    let (mut random, count) = (Random::new(&[seed, 1]), size + spares);
    let memory =
        MemoryTransport::world_with_capacity(count, random.pick(&[64, 200, 4096]), 1 + random.below(3));
    let (scheduler, body) = (&Scheduler::new(count, random), &body);
    let (control, memory) =
        (&Control::new(scheduler.clone(), (size, spares), LIVENESS, cuts), Arc::new(memory));
    thread::scope(|scope| {
        let start = |rank| {
            let port = Port { control: control.clone(), memory: memory.clone(), rank, member: None };
            let thread = thread::Builder::new().name(format!("seed {seed}, rank {rank}"));
            thread.spawn_scoped(scope, move || scheduler.run(rank, || body(port))).unwrap()
        };
        let threads: Vec<_> = (0..count).map(start).collect();
        scheduler.hand_on();
        threads.into_iter().map(|thread| thread.join()).collect()
    })
}
