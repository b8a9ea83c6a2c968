//! The state of an elastic job, and how its parts travel.

use std::collections::BTreeMap;

use crate::{Communicator, Element, Error, Host, Message, Result};

/// An array is shared out among the senders in parts of at least this many bytes.
const MIN_PART_BYTES: usize = 256 << 10;

/// Users' own messages may be waiting, so this is far from any tag that they would choose.
const TAG: u64 = 0xe1a5_71c0_57a7_e000;

/// What the members of an [`Elastic`](crate::Elastic) job have alike between steps.
///
/// ```
/// struct Model {
///     weights: Vec<f32>,
///     momentum: Vec<f32>,
/// }
///
/// impl allfold::State for Model {
///     fn visit(&mut self, visitor: &mut allfold::Visitor) -> allfold::Result<()> {
///         visitor.array("weights", &mut self.weights)?;
///         visitor.array("momentum", &mut self.momentum)
///     }
/// }
/// ```
pub trait State {
    /// Shows `visitor` every part, in the same order on every rank.
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()>;
}

impl<T: Element> State for Vec<T> {
    fn visit(&mut self, visitor: &mut Visitor) -> Result<()> {
        visitor.array("state", self)
    }
}

/// Describes, sends or fills the parts of a [`State`].
pub struct Visitor<'a>(pub(super) Task<'a>);

pub(super) enum Task<'a> {
    /// What each name stands for, in the order of the visit.
    Describe(&'a mut Description),
    Send(Transfer<'a>),
    Receive(Transfer<'a>),
}

pub(super) type Description = Vec<(String, String)>;

pub(super) struct Transfer<'a> {
    pub world: &'a Communicator,
    pub senders: &'a [usize],
    pub receivers: &'a [usize],
    /// Counts the parts so far, since the senders take turns.
    pub turn: usize,
}

impl Visitor<'_> {
    /// An array that has the same type and length on every rank. It is filled in place.
    pub fn array<T: Element>(&mut self, name: &str, values: &mut [T]) -> Result<()> {
        self.describe(name, || format!("{} × {}", values.len(), T::TYPE));
        self.unnamed(values)
    }

    /// Bytes whose length may change, such as a serialised value.
    pub fn bytes(&mut self, name: &str, bytes: &mut Vec<u8>) -> Result<()> {
        self.describe(name, || "bytes".into());
        let (Task::Send(transfer) | Task::Receive(transfer)) = &self.0 else { return Ok(()) };
        // Equal values need not serialise alike, so one rank sends it all.
        let (mut length, mut one) =
            ([bytes.len() as u64], Transfer { senders: &transfer.senders[..1], ..*transfer });
        one.run(&mut length)?;
        let length = usize::try_from(length[0]).unwrap_or(usize::MAX);
        bytes
            .try_reserve(length.saturating_sub(bytes.len()))
            .map_err(|error| Error::invalid(format!("{name}: {error}")))?;
        bytes.resize(length, 0);
        one.run(bytes)
    }

    /// Whether this visit fills the parts. A state that shows copies must then take them back.
    pub fn is_receiving(&self) -> bool {
        matches!(self.0, Task::Receive(_))
    }

    /// For bindings: whether this visit needs only [`Visitor::describe`].
    #[doc(hidden)]
    pub fn is_describing(&self) -> bool {
        matches!(self.0, Task::Describe(_))
    }

    /// For bindings: what ranks compare of a part.
    #[doc(hidden)]
    pub fn describe(&mut self, name: &str, what: impl FnOnce() -> String) {
        if let Task::Describe(description) = &mut self.0 {
            description.push((name.to_owned(), what()));
        }
    }

    /// For bindings: an array that ranks do not compare.
    #[doc(hidden)]
    pub fn unnamed<T: Element>(&mut self, values: &mut [T]) -> Result<()> {
        match &mut self.0 {
            Task::Describe(_) => Ok(()),
            Task::Send(transfer) | Task::Receive(transfer) => transfer.run(values),
        }
    }
}

impl Transfer<'_> {
    /// Each receiver gets a part from each sender, all at once and straight into `values`.
    fn run<T: Element>(&mut self, values: &mut [T]) -> Result<()> {
        let (rank, senders) = (self.world.rank(), self.senders);
        let part = values.len().div_ceil(senders.len()).max(MIN_PART_BYTES.div_ceil(size_of::<T>().max(1)));
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for part in values.chunks_mut(part) {
            let sender = senders[self.turn % senders.len()];
            self.turn += 1;
            if sender == rank {
                let part = &*part;
                sends.extend(self.receivers.iter().map(|&receiver| Message::new(part, receiver, TAG)));
            } else if self.receivers.contains(&rank) {
                receives.push(Message::new(part, sender, TAG));
            }
        }
        self.world.on::<T, _>(&Host).batch(&sends, &mut receives).map(drop)
    }
}

pub(super) fn describe(state: &mut dyn State) -> Result<Description> {
    let mut description = Description::new();
    state.visit(&mut Visitor(Task::Describe(&mut description)))?;
    Ok(description)
}

/// The first few ways in which this rank's state differs from the job's.
pub(super) fn difference(own: &Description, job: &Description) -> String {
    let [own, job] =
        [own, job].map(|parts| BTreeMap::from_iter(parts.iter().map(|(name, what)| (name, what))));
    let differs = job.iter().filter_map(|(name, theirs)| match own.get(name) {
        None => Some(format!("{name:?} is missing here")),
        Some(ours) => (ours != theirs).then(|| format!("{name:?} is {ours} here but {theirs} in the job")),
    });
    let extra =
        own.keys().filter(|name| !job.contains_key(*name)).map(|name| format!("the job has no {name:?}"));
    let faults = Vec::from_iter(differs.chain(extra).take(8));
    if faults.is_empty() { "its parts are in another order".into() } else { faults.join("; ") }
}
