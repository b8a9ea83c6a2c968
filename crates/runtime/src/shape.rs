//! Whether a call's lengths, counts and root fit together.

use std::borrow::Cow;

use allfold_algorithms::{Collective, Counts};
use allfold_device::{ElementType, ReduceOp};

use crate::{Error, Result};

/// What a caller says about a collective, apart from its buffers and its reduction.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape<'a> {
    /// The collective.
    pub collective: Collective,
    /// The root; 0 where there is none.
    pub root: usize,
    /// `None` where the buffers' lengths tell the counts.
    pub counts: Option<Counts<'a>>,
}

impl<'a> Shape<'a> {
    /// A collective with root 0 and no counts.
    #[inline]
    pub fn of(collective: Collective) -> Self {
        Self { collective, root: 0, counts: None }
    }

    /// Sets the root.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// Sets each rank's count.
    pub fn counts(self, counts: &'a [usize]) -> Self {
        Self { counts: Some(Counts::PerRank(counts.into())), ..self }
    }

    /// Sets the counts to and from each rank.
    pub fn pair_counts(self, send: &'a [usize], receive: &'a [usize]) -> Self {
        Self { counts: Some(Counts::PerPair { send: send.into(), receive: receive.into() }), ..self }
    }

    /// A copy that allocates nothing.
    #[inline]
    pub(crate) fn borrowed(&self) -> Shape<'_> {
        let shape = Shape::of(self.collective).root(self.root);
        match &self.counts {
            Some(Counts::PerRank(counts)) => shape.counts(counts),
            Some(Counts::PerPair { send, receive }) => shape.pair_counts(send, receive),
            Some(Counts::Equal(_)) | None => shape,
        }
    }

    /// A copy that borrows nothing.
    pub fn to_static(&self) -> Shape<'static> {
        Shape {
            collective: self.collective,
            root: self.root,
            counts: self.counts.as_ref().map(Counts::to_static),
        }
    }

    /// Refuses an operation that is not defined for `element`, or for this collective.
    pub(crate) fn check_op(&self, op: ReduceOp, element: ElementType) -> Result<()> {
        if op == ReduceOp::Avg && self.collective.is_scan() {
            return Err(self.refuse("a scan has no avg; divide its sum".to_owned()));
        }
        Ok(op.check(element)?)
    }

    /// Refuses a root that is not one of `size` ranks.
    pub fn check_root(&self, size: usize) -> Result<()> {
        if self.root >= size {
            return Err(self.refuse(format!("root {} is not in a group of {size}", self.root)));
        }
        Ok(())
    }

    /// The call's counts, for the rank at `position` of `size` whose buffers have these lengths.
    /// An in-place call has no `input`.
    pub(crate) fn resolve(
        &self,
        position: usize,
        size: usize,
        input: Option<usize>,
        output: usize,
    ) -> Result<Counts<'_>> {
        self.check_root(size)?;
        match &self.counts {
            None => self.equal_count(position == self.root, size, input, output).map(Counts::Equal),
            Some(counts) => self.check_counts(counts, position, size, input, output),
        }
    }

    fn equal_count(&self, is_root: bool, size: usize, input: Option<usize>, output: usize) -> Result<usize> {
        use Collective::{
            AllGather, AllGatherV, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
        };
        // How many blocks each buffer holds on this rank, if it is used.
        let (input_blocks, output_blocks) = match self.collective {
            Reduce | Gather if !is_root => (Some(1), None),
            Broadcast | Scatter if !is_root => (None, Some(1)),
            ReduceScatter | Scatter => (Some(size), Some(1)),
            AllGather | AllGatherV | Gather => (Some(1), Some(size)),
            AllToAll => (Some(size), Some(size)),
            _ => (Some(1), Some(1)),
        };
        let (name, len, blocks) = match (input, input_blocks) {
            (None, _) => ("buffer", output, input_blocks.max(output_blocks).unwrap_or(1)),
            (Some(len), Some(blocks)) => ("input", len, blocks),
            (Some(_), None) => ("output", output, 1),
        };
        let count = if blocks == 1 { len } else { len / blocks };
        if count * blocks != len {
            return Err(self
                .refuse(format!("the {name} has {len} elements, which is no multiple of the {size} ranks")));
        }
        if let (Some(_), Some(blocks)) = (input, output_blocks) {
            self.expect("output", output, count.checked_mul(blocks))?;
        }
        Ok(count)
    }

    fn check_counts<'c>(
        &self,
        counts: &'c Counts,
        position: usize,
        size: usize,
        input: Option<usize>,
        output: usize,
    ) -> Result<Counts<'c>> {
        let (input_needed, output_needed, borrowed) = match counts {
            Counts::Equal(count) => return Ok(Counts::Equal(*count)),
            Counts::PerRank(counts) => {
                let (total, own) = (self.total(counts, size)?, counts[position]);
                // A buffer that this rank does not use may have any length.
                let (input, output) = match self.collective {
                    Collective::Gather if position != self.root => (own, input.map_or(0, |_| output)),
                    Collective::Scatter if position != self.root => (input.unwrap_or(0), own),
                    Collective::ReduceScatter | Collective::Scatter => (total, own),
                    _ => (own, total),
                };
                (input, output, Counts::PerRank(Cow::Borrowed(counts)))
            }
            Counts::PerPair { send, receive } => {
                let totals = (self.total(send, size)?, self.total(receive, size)?);
                let (sent, received) = (send[position], receive[position]);
                if sent != received {
                    return Err(
                        self.refuse(format!("this rank sends itself {sent} elements but expects {received}"))
                    );
                }
                (
                    totals.0,
                    totals.1,
                    Counts::PerPair { send: Cow::Borrowed(send), receive: Cow::Borrowed(receive) },
                )
            }
        };
        match input {
            Some(input) => {
                self.expect("input", input, Some(input_needed))?;
                self.expect("output", output, Some(output_needed))?;
            }
            None => self.expect("buffer", output, Some(input_needed.max(output_needed)))?,
        }
        Ok(borrowed)
    }

    /// The sum of `counts`, which has one for each of `size` ranks.
    pub fn total(&self, counts: &[usize], size: usize) -> Result<usize> {
        if counts.len() != size {
            return Err(self.refuse(format!("there are {} counts for {size} ranks", counts.len())));
        }
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        total.ok_or_else(|| self.refuse("the total of the counts overflows".to_owned()))
    }

    /// Refuses a `buffer` of `len` elements unless it has those `needed`, where `None` is an overflow.
    pub fn expect(&self, buffer: &str, len: usize, needed: Option<usize>) -> Result<()> {
        match needed {
            Some(needed) if needed == len => Ok(()),
            Some(needed) => Err(self.refuse(format!("the {buffer} has {len} elements but needs {needed}"))),
            None => Err(self.refuse(format!("the length of the {buffer} overflows"))),
        }
    }

    /// The error that the call is wrong for `reason`.
    #[cold]
    pub fn refuse(&self, reason: String) -> Error {
        Error::invalid(format!("{}: {reason}", self.collective.to_string().replace('-', "_")))
    }
}
