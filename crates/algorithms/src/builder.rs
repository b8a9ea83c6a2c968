//! What algorithms append to: steps on blocks, with no word about where those are stored.
//!
//! Each write makes a new *value* of a block, and a read takes the block's latest value. Once the
//! whole schedule is known, [`placement`](crate::placement) gives each value a buffer. So one
//! algorithm serves calls in and out of place, and never names a scratch slot.

/// An index into [`Draft::block_of`].
pub(crate) type Value = usize;

/// What a step reads.
#[derive(Clone)]
pub(crate) enum Operand {
    Local(Vec<Value>),
    Peer(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Send { peer: usize },
    Copy,
    Reduce { completes: bool },
    Scale,
}

/// A [`Step`](crate::Step) on values.
pub(crate) struct DraftStep {
    pub action: Action,
    pub reads: Vec<Operand>,
    pub writes: Vec<Value>,
}

/// A schedule on values.
pub(crate) struct Draft {
    pub rounds: Vec<Vec<DraftStep>>,
    /// By value. The first values are the caller's own data, which no step writes.
    pub block_of: Vec<usize>,
    /// The values that must end up in the output.
    pub results: Vec<Value>,
}

/// Collects one rank's steps. In a round, add the sends first: they then read the old values.
pub(crate) struct Builder {
    position: usize,
    rounds: Vec<Vec<DraftStep>>,
    /// How many rounds lie before the next one. It goes back for work that runs side by side.
    elapsed: usize,
    block_of: Vec<usize>,
    /// By value: the round and the step that wrote it.
    writer: Vec<Option<(usize, usize)>>,
    /// By block.
    latest: Vec<Option<Value>>,
}

impl Builder {
    /// An empty schedule for the member at `position`, which starts out holding `origins`.
    pub fn new(position: usize, block_count: usize, origins: impl Iterator<Item = usize>) -> Self {
        let block_of: Vec<usize> = origins.collect();
        let mut latest = vec![None; block_count];
        for (value, &block) in block_of.iter().enumerate() {
            latest[block] = Some(value);
        }
        Self {
            position,
            rounds: Vec::new(),
            elapsed: 0,
            writer: vec![None; block_of.len()],
            block_of,
            latest,
        }
    }

    /// Starts the next round. One that stays empty is dropped at the end.
    pub fn round(&mut self) -> &mut Self {
        self.elapsed += 1;
        if self.rounds.len() < self.elapsed {
            self.rounds.push(Vec::new());
        }
        self
    }

    /// Appends each strand to the same rounds. Strands must work on different blocks, and all ranks
    /// must list the strands they share in the same order.
    pub fn side_by_side<T>(
        &mut self,
        strands: impl Iterator<Item = T>,
        mut append: impl FnMut(&mut Self, T),
    ) {
        let start = self.elapsed;
        for strand in strands {
            self.elapsed = start;
            append(self, strand);
        }
        self.elapsed = self.rounds.len();
    }

    /// Sends `blocks` as one message. With no blocks there is no message, here or at the receiver.
    pub fn send(&mut self, peer: usize, blocks: impl AsRef<[usize]>) -> &mut Self {
        if !blocks.as_ref().is_empty() {
            self.push(Action::Send { peer }, vec![self.held(blocks.as_ref())], &[]);
        }
        self
    }

    /// Replaces `blocks` by the message from `peer`.
    pub fn receive(&mut self, peer: usize, blocks: impl AsRef<[usize]>) -> &mut Self {
        self.write(Action::Copy, vec![Operand::Peer(peer)], blocks.as_ref())
    }

    /// Reduces the message from `peer` into `blocks`, with the lower position on the left.
    pub fn receive_reduce(&mut self, peer: usize, blocks: impl AsRef<[usize]>) -> &mut Self {
        self.fold([peer.min(self.position), peer.max(self.position)], blocks)
    }

    /// Reduces the `blocks` of `members`, this rank among them, in that order and in one step.
    pub fn fold(
        &mut self,
        members: impl IntoIterator<Item = usize>,
        blocks: impl AsRef<[usize]>,
    ) -> &mut Self {
        let blocks = blocks.as_ref();
        let operand =
            |member| if member == self.position { self.held(blocks) } else { Operand::Peer(member) };
        let operands = members.into_iter().map(operand).collect();
        self.fold_operands(operands, blocks)
    }

    /// Replaces `blocks` by the fold of `operands`. A lone operand is this rank's own: nothing to do.
    pub fn fold_operands(&mut self, operands: Vec<Operand>, blocks: &[usize]) -> &mut Self {
        if operands.len() < 2 {
            return self;
        }
        self.write(Action::Reduce { completes: false }, operands, blocks)
    }

    /// Multiplies `blocks` by the call's factor.
    pub fn scale(&mut self, blocks: &[usize]) -> &mut Self {
        self.write(Action::Scale, vec![self.held(blocks)], blocks)
    }

    /// Sends a message with no chunks.
    pub fn signal(&mut self, peer: usize) -> &mut Self {
        self.push(Action::Send { peer }, vec![Operand::Local(Vec::new())], &[])
    }

    /// Receives a message with no chunks.
    pub fn await_signal(&mut self, peer: usize) -> &mut Self {
        self.push(Action::Copy, vec![Operand::Peer(peer)], &[])
    }

    /// The latest values of `blocks`. They stay readable after the blocks are written again.
    pub fn held(&self, blocks: &[usize]) -> Operand {
        Operand::Local(blocks.iter().map(|&block| self.value_of(block)).collect())
    }

    /// Lets every block's latest value count as block `renumber(block)`, with no copy. Only values
    /// that were received may change their number.
    pub fn renumber(&mut self, renumber: impl Fn(usize) -> usize) {
        let values: Vec<Value> = self.latest.iter_mut().filter_map(Option::take).collect();
        for value in values {
            self.block_of[value] = renumber(self.block_of[value]);
            self.latest[self.block_of[value]] = Some(value);
        }
    }

    /// Declares that `blocks` now hold every rank's share. Results need no declaring.
    pub fn complete(&mut self, blocks: &[usize]) {
        for &block in blocks {
            if let Some((round, step)) = self.writer[self.value_of(block)]
                && let Action::Reduce { completes } = &mut self.rounds[round][step].action
            {
                *completes = true;
            }
        }
    }

    /// Ends the schedule, with the latest values of `results` as this rank's results.
    pub fn finish(mut self, results: &[usize]) -> Draft {
        self.complete(results);
        let results = results.iter().map(|&block| self.value_of(block)).collect();
        self.rounds.retain(|round| !round.is_empty());
        Draft { rounds: self.rounds, block_of: self.block_of, results }
    }

    fn value_of(&self, block: usize) -> Value {
        self.latest[block].expect("an algorithm reads only blocks that its rank holds")
    }

    fn write(&mut self, action: Action, reads: Vec<Operand>, blocks: &[usize]) -> &mut Self {
        if blocks.is_empty() { self } else { self.push(action, reads, blocks) }
    }

    fn push(&mut self, action: Action, reads: Vec<Operand>, written: &[usize]) -> &mut Self {
        let round = self.elapsed - 1;
        let first = self.block_of.len();
        for &block in written {
            self.latest[block] = Some(self.block_of.len());
            self.block_of.push(block);
            self.writer.push(Some((round, self.rounds[round].len())));
        }
        self.rounds[round].push(DraftStep { action, reads, writes: (first..self.block_of.len()).collect() });
        self
    }
}
