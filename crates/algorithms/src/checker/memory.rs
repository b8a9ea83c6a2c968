//! The ranks' buffers, holding symbols. Chunks with no elements hold nothing and are passed over.

use std::collections::HashMap;

use super::{
    Fault,
    contract::{Contract, Demand},
    ensure, fault,
    form::writes,
    links::sent,
    symbols::{Symbol, Symbols},
    timeline::Event,
};
use crate::{Chunk, Place, Plan, Source, Step};

/// What one rank has written.
struct Buffers {
    /// By block.
    output: Vec<Option<Symbol>>,
    /// By slot: the block that is in it, and its symbol.
    scratch: HashMap<usize, (usize, Symbol)>,
}

pub struct Memory<'a> {
    plans: &'a [Plan],
    contracts: &'a [Contract],
    ranks: Vec<Buffers>,
}

impl<'a> Memory<'a> {
    pub fn new(plans: &'a [Plan], contracts: &'a [Contract]) -> Self {
        let unwritten =
            |plan: &Plan| Buffers { output: vec![None; plan.layout.output.len()], scratch: HashMap::new() };
        Self { plans, contracts, ranks: plans.iter().map(unwritten).collect() }
    }

    /// Carries out an event. No round has a race, so the order of its chunks does not matter.
    pub fn apply(&mut self, event: &Event, symbols: &mut Symbols) -> Result<(), Fault> {
        let (rank, step) = (event.site.rank, event.site.in_plans(self.plans));
        for (nth, &chunk) in writes(step).iter().enumerate() {
            if self.plans[rank].layout.range(chunk).is_empty() {
                continue;
            }
            let mut sends = event.sends.iter();
            let mut read = |source: &Source| match source {
                Source::Local(chunks) => self.read(rank, chunks[nth], symbols),
                Source::Peer(peer) => {
                    let send = *sends.next().expect("an event has a send for each peer");
                    self.read(*peer, sent(send, self.plans)[nth], symbols)
                }
            };
            let symbol = match step {
                Step::Copy { from, .. } => read(from)?,
                Step::Reduce { operands, completes, .. } => {
                    let operands = operands.iter().map(read).collect::<Result<_, _>>()?;
                    symbols.fold(rank, operands, *completes, self.contracts[rank].shares)?
                }
                Step::Scale { from, .. } => {
                    let share = self.read(rank, from[nth], symbols)?;
                    symbols.scale(rank, share)?
                }
                Step::Send { .. } => unreachable!("a send writes nothing"),
            };
            match chunk.place {
                Place::Scratch(slot) => _ = self.ranks[rank].scratch.insert(slot, (chunk.block, symbol)),
                _ => self.ranks[rank].output[chunk.block] = Some(symbol),
            }
        }
        Ok(())
    }

    fn read(&self, rank: usize, chunk: Chunk, symbols: &mut Symbols) -> Result<Symbol, Fault> {
        let (buffers, contract) = (&self.ranks[rank], &self.contracts[rank]);
        let mut original = || {
            let elements = contract.origin.locate(&self.plans[rank].layout.range(chunk))?;
            Some(symbols.share(rank, elements))
        };
        let symbol = match chunk.place {
            Place::Input => original(),
            Place::Output if contract.in_place => buffers.output[chunk.block].or_else(original),
            Place::Output => buffers.output[chunk.block],
            Place::Scratch(slot) => {
                buffers.scratch.get(&slot).filter(|held| held.0 == chunk.block).map(|held| held.1)
            }
        };
        symbol.ok_or_else(|| fault!(UnwrittenRead, "{chunk:?} of rank {rank} holds nothing yet"))
    }

    /// Checks that the output of `rank` is what its call demands, and gives the symbols written to it.
    pub fn results(&self, rank: usize, scaled: bool, symbols: &Symbols) -> Result<Vec<Symbol>, Fault> {
        let (contract, shares) = (&self.contracts[rank], self.contracts[rank].shares);
        let mut filled = vec![0; contract.demands.len()];
        let mut results = Vec::new();
        for (range, symbol) in self.plans[rank].layout.output.iter().zip(&self.ranks[rank].output) {
            let (Some(symbol), Some(index)) = (*symbol, contract.demand_at(range)) else { continue };
            let (Demand { region, from }, held) = (&contract.demands[index], symbols.meaning(symbol));
            let in_position = region.locate(range).as_ref() == Some(&held.elements);
            ensure!(in_position, Misplaced, "output {range:?} holds elements {:?}", held.elements);
            match *from {
                Some(from) => {
                    ensure!(held.is_share_of(from), Misplaced, "output {range:?} is not from rank {from}")
                }
                None => {
                    let lost = Vec::from_iter((0..shares).filter(|&rank| !held.has_share_of(rank)));
                    ensure!(
                        lost.is_empty(),
                        LostShare,
                        "output {range:?} lacks the shares of ranks {lost:?}"
                    );
                    ensure!(
                        held.share_count() == shares,
                        Misplaced,
                        "output {range:?} has a later rank's share"
                    );
                }
            }
            ensure!(held.scaled == scaled, WrongScaling, "output {range:?} is not scaled as the call asks");
            filled[index] += range.len();
            results.push(symbol);
        }
        for (Demand { region, from }, filled) in contract.demands.iter().zip(filled) {
            let only_own = from.map_or(rank == 0 && shares == 1 && !scaled, |from| from == rank);
            let there =
                contract.origin.locate(&region.range).is_some_and(|origin| origin.start == region.start);
            let met = filled == region.range.len() || (contract.in_place && only_own && there);
            ensure!(met, LostShare, "output {:?} is not all written", region.range);
        }
        Ok(results)
    }
}
