//! The steps of a schedule, bound to bytes and to partners.

use allfold_device::Area;

/// A chunk in bytes, over all segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub area: Area,
    pub offset: usize,
    pub len: usize,
}

/// A message's link, and its place among one segment's messages in that direction.
#[derive(Clone, Copy, Debug)]
pub(super) struct MessageRef {
    pub partner: usize,
    pub index: usize,
    /// Its place among the messages that its step receives.
    pub operand: usize,
}

#[derive(Debug)]
pub(super) struct SendStep {
    pub message: MessageRef,
    pub from: Vec<Extent>,
    /// Whether a later step writes there.
    pub is_overwritten: bool,
}

#[derive(Debug)]
pub(super) enum Input {
    Local(Vec<Extent>),
    Remote(MessageRef),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Copy,
    Scale,
    Reduce { completes: bool },
}

#[derive(Debug)]
pub(super) struct WriteStep {
    pub action: Action,
    pub to: Vec<Extent>,
    pub inputs: Vec<Input>,
    /// The send of the next round that forwards exactly this result.
    pub forward: Option<usize>,
}

impl WriteStep {
    #[inline]
    pub(super) fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.inputs.iter().filter_map(|input| match input {
            Input::Remote(message) => Some(*message),
            Input::Local(_) => None,
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct BoundRound {
    pub sends: Vec<SendStep>,
    pub writes: Vec<WriteStep>,
    pub communicates: bool,
    /// Rounds differ in this only in a compressed call.
    pub element_bytes: usize,
}
