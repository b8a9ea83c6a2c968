//! Who takes part in an algorithm, and which blocks belong to whom.

/// Members in a circular order, seen from one of them.
///
/// An *index* counts along that order. A *position* names a member in the whole call, and is what
/// steps use.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    positions: &'a [usize],
    /// Where index 0 lies in `positions`.
    first: usize,
    index: usize,
}

impl<'a> Group<'a> {
    /// The group of `positions` as seen from `own`, if that is one of them.
    pub fn containing(own: usize, positions: &'a [usize]) -> Option<Self> {
        let index = positions.iter().position(|&position| position == own)?;
        Some(Self { positions, first: 0, index })
    }

    /// The group of `positions` as seen from `own`, which is one of them.
    pub fn new(own: usize, positions: &'a [usize]) -> Self {
        Self::containing(own, positions).expect("a rank builds only groups that it is in")
    }

    /// The same circle, counted from the member that now has `index`.
    pub fn starting_at(self, index: usize) -> Self {
        let size = self.size();
        Self { first: (self.first + index) % size, index: (self.index + size - index) % size, ..self }
    }

    /// The same circle, counted from the member at position `root`.
    pub fn rooted_at(self, root: usize) -> Self {
        self.starting_at(self.members().take_while(|&member| member != root).count())
    }

    pub fn size(self) -> usize {
        self.positions.len()
    }

    /// This rank's index.
    pub fn index(self) -> usize {
        self.index
    }

    /// The position of the member at `index`, round the circle.
    pub fn at(self, index: usize) -> usize {
        self.positions[(self.first + index) % self.size()]
    }

    /// This rank's position.
    pub fn own(self) -> usize {
        self.at(self.index)
    }

    pub fn ahead(self, distance: usize) -> usize {
        self.at(self.index + distance)
    }

    pub fn behind(self, distance: usize) -> usize {
        self.at(self.index + self.size() - distance)
    }

    pub fn next(self) -> usize {
        self.ahead(1)
    }

    pub fn previous(self) -> usize {
        self.behind(1)
    }

    /// Every member, from index 0.
    pub fn members(self) -> impl Iterator<Item = usize> {
        (0..self.size()).map(move |index| self.at(index))
    }

    /// Every other member, from the next one, so that ranks do not all turn to the same one first.
    pub fn others(self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.size()).map(move |distance| self.ahead(distance))
    }

    /// 1, 2, 4 and so on, below the group's size.
    pub fn doubling_distances(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.size().next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
    }
}

/// The blocks that each member ends a reduce-scatter with, or starts an all-gather with.
pub(crate) struct Blocks<'a>(Box<dyn Fn(usize) -> Vec<usize> + 'a>);

impl<'a> Blocks<'a> {
    /// `owned_by` gives the blocks of the member at a position.
    pub fn new(owned_by: impl Fn(usize) -> Vec<usize> + 'a) -> Self {
        Self(Box::new(owned_by))
    }

    /// One block a member, numbered by position.
    pub fn by_position() -> Self {
        Self::new(|position| vec![position])
    }

    pub fn of(&self, position: usize) -> Vec<usize> {
        self.0(position)
    }

    pub fn of_all(&self, positions: impl IntoIterator<Item = usize>) -> Vec<usize> {
        positions.into_iter().flat_map(&self.0).collect()
    }
}
