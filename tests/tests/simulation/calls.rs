//! Random calls, each checked against what its arguments mean.

use allfold::{
    Algorithm, Communicator, Host, Message,
    ReduceOp::{self, Max, Sum},
    Result,
};
use allfold_tests::Random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    /// Each rank sends to the next.
    Shift,
    Barrier,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    count: usize,
    root: usize,
    op: ReduceOp,
    algorithm: Algorithm,
    /// Makes the values of this call unlike those of any other.
    salt: u64,
}

impl Call {
    pub fn random(random: &mut Random, size: usize) -> Self {
        use {Algorithm::*, Kind::*};
        Self {
            kind: random.pick(&[
                AllReduce,
                AllReduce,
                Reduce,
                ReduceScatter,
                Kind::Broadcast,
                AllGather,
                AllToAll,
                Shift,
                Barrier,
            ]),
            count: random.pick(&[0, 1, 3, 17, 60]),
            root: random.below(size),
            op: random.pick(&[Sum, Max]),
            algorithm: random.pick(&[
                Direct,
                Ring,
                Pairwise,
                RecursiveDoubling,
                RecursiveHalving,
                Circulant,
                Tree,
            ]),
            salt: random.bits(),
        }
    }

    /// A call that disagrees with this one in one way, and has other values.
    pub fn twisted(mut self, random: &mut Random, size: usize) -> Self {
        match (self.kind, random.below(3)) {
            (Kind::Reduce | Kind::Broadcast, 0) if size > 1 => self.root = (self.root + 1) % size,
            (Kind::AllReduce | Kind::ReduceScatter, 0) => self.op = if self.op == Sum { Max } else { Sum },
            (Kind::Barrier, _) => self.kind = Kind::Broadcast,
            (Kind::Shift, _) | (_, 1) => self.count += 1,
            _ => self.kind = Kind::Barrier,
        }
        Self { salt: !self.salt, ..self }
    }

    /// Makes the call, and panics if it succeeds with a wrong result.
    pub fn make(&self, group: &Communicator) -> Result<()> {
        let Self { kind, count, root, op, algorithm, salt } = *self;
        let (on, rank, size) = (group.on(&Host), group.rank(), group.world_size());
        let value = |rank: usize, at: usize| Random::new(&[salt, rank as u64, at as u64]).bits();
        let block = |rank, index: usize| (index * count..(index + 1) * count).map(move |at| value(rank, at));
        let reduced = |index: usize| {
            let combine = if op == Sum { u64::wrapping_add } else { u64::max };
            let at = |at| (0..size).map(|rank| value(rank, at)).fold(0, combine);
            (index * count..(index + 1) * count).map(at).collect::<Vec<_>>()
        };
        let (one, all): (Vec<_>, Vec<_>) =
            (block(rank, 0).collect(), (0..size).flat_map(|index| block(rank, index)).collect());
        let previous = (rank + size - 1) % size;
        let expected = match kind {
            Kind::AllReduce => reduced(0),
            Kind::Reduce if rank == root => reduced(0),
            Kind::ReduceScatter => reduced(rank),
            Kind::Broadcast => block(root, 0).collect(),
            Kind::AllGather => (0..size).flat_map(|from| block(from, 0)).collect(),
            Kind::AllToAll => (0..size).flat_map(|from| block(from, rank)).collect(),
            Kind::Shift => block(previous, 0).collect(),
            Kind::Reduce | Kind::Barrier => Vec::new(),
        };
        let mut output: Vec<u64> = expected.iter().map(|value| !value).collect();
        match kind {
            Kind::AllReduce => on.algorithm(algorithm).all_reduce_into(&one, &mut output, op),
            Kind::Reduce => on.reduce_into(&one, &mut output, op, root),
            Kind::ReduceScatter => on.reduce_scatter_into(&all, &mut output, op),
            Kind::Broadcast => on.broadcast_into(&one, &mut output, root),
            Kind::AllGather => on.all_gather_into(&one, &mut output),
            Kind::AllToAll => on.all_to_all_into(&all, &mut output),
            Kind::Shift => on.batch(
                &[Message::new(&one[..], (rank + 1) % size, 0)],
                &mut [Message::new(&mut output[..], previous, 0)],
            ),
            Kind::Barrier => on.barrier(),
        }?;
        assert_eq!(output, expected, "{self:?} succeeded on {group:?}");
        Ok(())
    }
}
