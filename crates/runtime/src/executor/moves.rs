//! A short program as a plain list: each round's sends, then its writes.

use allfold_device::{Area, Span};

use super::steps::{Action, BoundRound, Extent, Input, MessageRef};

/// Past this, fusing a reduction with its send saves more than the list does.
const SHORT_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Move {
    /// What is sent, or written. It is empty for a signal.
    pub span: Span,
    pub kind: Kind,
    /// The round and the place in it of the step that this stands for.
    pub round: usize,
    pub step: usize,
    /// Whether it is the last move of a round that communicates.
    pub ends_step: bool,
}

#[derive(Debug)]
pub(super) enum Kind {
    Send { partner: usize },
    Write { action: Action, origins: Vec<Origin> },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Origin {
    Local(Span),
    Remote(MessageRef),
}

impl Move {
    /// The list for a program of one segment, if all its steps are short.
    pub(super) fn list(rounds: &[BoundRound]) -> Option<Vec<Self>> {
        let span = |extents: &[Extent]| match *extents {
            [] => Some(Span { area: Area::Scratch, offset: 0, len: 0 }),
            [Extent { area, offset, len }] if len <= SHORT_BYTES => Some(Span { area, offset, len }),
            _ => None,
        };
        let origin = |input: &Input| match input {
            Input::Local(extents) => span(extents).map(Origin::Local),
            Input::Remote(message) => Some(Origin::Remote(*message)),
        };
        let mut moves = Vec::new();
        for (index, round) in rounds.iter().enumerate() {
            let sends = round
                .sends
                .iter()
                .map(|send| Some((span(&send.from)?, Kind::Send { partner: send.message.partner })));
            let writes = round.writes.iter().map(|write| {
                let origins = write.inputs.iter().map(origin).collect::<Option<_>>()?;
                Some((span(&write.to)?, Kind::Write { action: write.action, origins }))
            });
            let steps = round.sends.len() + round.writes.len();
            for (step, described) in sends.chain(writes).enumerate() {
                let (span, kind) = described?;
                let ends_step = round.communicates && step + 1 == steps;
                moves.push(Self { span, kind, round: index, step, ends_step });
            }
        }
        Self::skip_last_copy(&mut moves);
        Some(moves)
    }

    /// A result that goes through scratch only because its place was still being sent can go
    /// straight there, since the list's sends are over by then.
    fn skip_last_copy(moves: &mut Vec<Self>) {
        if let [.., write, copy] = &mut moves[..]
            && let (Kind::Write { .. }, Kind::Write { action: Action::Copy, origins }) =
                (&write.kind, &copy.kind)
            && matches!(origins[..], [Origin::Local(from)] if from == write.span && from.area == Area::Scratch)
            && !copy.ends_step
        {
            write.span = copy.span;
            moves.pop();
        }
    }

    /// Those that it receives from.
    #[inline]
    pub(super) fn partners(&self) -> impl Iterator<Item = usize> {
        let origins = match &self.kind {
            Kind::Write { origins, .. } => &origins[..],
            Kind::Send { .. } => &[],
        };
        origins.iter().filter_map(|origin| match *origin {
            Origin::Remote(message) => Some(message.partner),
            Origin::Local(_) => None,
        })
    }
}
