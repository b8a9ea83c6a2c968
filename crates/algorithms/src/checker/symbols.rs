//! What a chunk holds: an expression over the ranks' shares. Equal expressions have equal numbers.

use std::{collections::HashMap, ops::Range};

use super::{Fault, ensure};

/// The number of an expression.
pub type Symbol = usize;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Expression {
    Share { rank: usize, elements: Range<usize> },
    Scaled(Symbol),
    Fold(Vec<Symbol>),
}

/// What follows from an expression.
pub struct Meaning {
    /// The part of the whole array that it is about.
    pub elements: Range<usize>,
    /// One bit for each rank whose share is in it.
    shares: Vec<u64>,
    pub scaled: bool,
    /// A fold's operands.
    operands: Vec<Symbol>,
}

impl Meaning {
    pub fn has_share_of(&self, rank: usize) -> bool {
        self.shares[rank / 64] & (1 << (rank % 64)) != 0
    }

    pub fn share_count(&self) -> usize {
        self.shares.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_share_of(&self, rank: usize) -> bool {
        self.has_share_of(rank) && self.share_count() == 1
    }
}

pub struct Symbols {
    size: usize,
    numbers: HashMap<Expression, Symbol>,
    meanings: Vec<Meaning>,
    /// Each complete fold that a rank has computed, with that rank.
    completions: Vec<(Symbol, usize)>,
}

impl Symbols {
    pub fn new(size: usize) -> Self {
        Self { size, numbers: HashMap::new(), meanings: Vec::new(), completions: Vec::new() }
    }

    pub fn meaning(&self, symbol: Symbol) -> &Meaning {
        &self.meanings[symbol]
    }

    pub fn share(&mut self, rank: usize, elements: Range<usize>) -> Symbol {
        let mut shares = vec![0; self.size.div_ceil(64)];
        shares[rank / 64] = 1 << (rank % 64);
        let meaning = Meaning { elements: elements.clone(), shares, scaled: false, operands: Vec::new() };
        self.intern(Expression::Share { rank, elements }, meaning)
    }

    /// What `rank` gets by scaling `symbol`.
    pub fn scale(&mut self, rank: usize, symbol: Symbol) -> Result<Symbol, Fault> {
        let share = self.meaning(symbol);
        ensure!(share.is_share_of(rank) && !share.scaled, WrongScaling, "only the own share is scaled, once");
        let (elements, shares) = (share.elements.clone(), share.shares.clone());
        Ok(self.intern(
            Expression::Scaled(symbol),
            Meaning { elements, shares, scaled: true, operands: Vec::new() },
        ))
    }

    /// What `rank` gets by folding `operands`, in a step that claims to have all `due` shares or not.
    pub fn fold(
        &mut self,
        rank: usize,
        operands: Vec<Symbol>,
        completes: bool,
        due: usize,
    ) -> Result<Symbol, Fault> {
        let first = self.meaning(operands[0]);
        let (elements, scaled, mut shares) = (first.elements.clone(), first.scaled, first.shares.clone());
        for operand in operands[1..].iter().map(|&operand| self.meaning(operand)) {
            ensure!(
                operand.elements == elements,
                Misplaced,
                "elements {elements:?} meet {:?}",
                operand.elements
            );
            ensure!(operand.scaled == scaled, WrongScaling, "a scaled share meets one that is not");
            for (word, (held, added)) in shares.iter_mut().zip(&operand.shares).enumerate() {
                let twice = *held & added;
                let doubled = || word * 64 + twice.trailing_zeros() as usize;
                ensure!(twice == 0, DoubledShare, "the share of rank {} is counted twice", doubled());
                *held |= added;
            }
        }
        let meaning = Meaning { elements, shares, scaled, operands: operands.clone() };
        let count = meaning.share_count();
        ensure!(
            completes == (count == due),
            WrongCompletes,
            "`completes` is {completes} with {count} of {due} shares"
        );
        let symbol = self.intern(Expression::Fold(operands), meaning);
        self.completions.extend(completes.then_some((symbol, rank)));
        Ok(symbol)
    }

    /// Whether those `results` that have the same value are the same expression.
    pub fn agree(&self, results: &[Symbol]) -> bool {
        let mut first = HashMap::new();
        results.iter().all(|&result| *first.entry(self.value(result)).or_insert(result) == result)
    }

    /// Whether `result`, which is complete, is one fold of them in rank order.
    pub fn is_rank_order_fold(&self, result: Symbol) -> bool {
        let mut operands = self.meaning(result).operands.iter().enumerate();
        operands.all(|(rank, &operand)| self.meaning(operand).is_share_of(rank))
    }

    pub fn any_result_repeated(&self) -> bool {
        let mut first = HashMap::new();
        self.completions
            .iter()
            .any(|&(symbol, rank)| *first.entry(self.value(symbol)).or_insert(rank) != rank)
    }

    /// What `symbol` is, whatever the order of its reductions.
    fn value(&self, symbol: Symbol) -> (&Range<usize>, &[u64]) {
        (&self.meaning(symbol).elements, &self.meaning(symbol).shares)
    }

    fn intern(&mut self, expression: Expression, meaning: Meaning) -> Symbol {
        *self.numbers.entry(expression).or_insert_with(|| {
            self.meanings.push(meaning);
            self.meanings.len() - 1
        })
    }
}
