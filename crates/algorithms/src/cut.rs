//! How a call's buffers are cut into blocks, and which of those a rank starts and ends with.

use std::ops::Range;

use crate::{Call, Collective, Counts, Layout};

/// The blocks of one call on one rank.
pub(crate) struct Cut {
    pub layout: Layout,
    /// The blocks that this rank holds at the start.
    pub origins: Range<usize>,
    /// The blocks that this rank must have in its output at the end.
    pub results: Range<usize>,
}

impl Cut {
    /// Cuts the data into `parts`, and each part into one block a channel.
    ///
    /// Only an all-reduce, a reduce, a broadcast or a scan can have other than one part a member.
    pub fn new(call: &Call, position: usize, parts: usize, channels: usize) -> Self {
        use Collective::*;
        let (sent, received) = match &call.counts {
            _ if call.collective == Barrier => (Vec::new(), None),
            Counts::Equal(count) if call.collective.counts_whole_buffer() => {
                (split(*count, parts).collect(), None)
            }
            Counts::Equal(count) => (vec![*count; parts], None),
            Counts::PerRank(counts) => (counts.to_vec(), None),
            Counts::PerPair { send, receive } => (send.to_vec(), Some(receive.as_ref())),
        };

        let all = 0..sent.len() * channels;
        let own = position * channels..(position + 1) * channels;
        let at_root = if position == call.root { all.clone() } else { 0..0 };
        let (origins, results) = match call.collective {
            ExclusiveScan if position == 0 => (all.clone(), 0..0),
            AllReduce | AllToAll | Barrier | Scan | ExclusiveScan => (all.clone(), all.clone()),
            Reduce => (all.clone(), at_root),
            Broadcast => (at_root, all.clone()),
            ReduceScatter => (all.clone(), own),
            AllGather | AllGatherV => (own, all.clone()),
            Gather => (own, at_root),
            Scatter => (at_root, own),
        };

        let (mut whole_input, mut whole_output) = (origins == all, results == all);
        if call.in_place || matches!(call.collective, Reduce | Broadcast) {
            whole_input |= whole_output;
            whole_output = whole_input;
        }
        let layout = Layout {
            input: ranges(&sent, channels, whole_input),
            output: ranges(received.unwrap_or(&sent), channels, whole_output),
        };
        Self { layout, origins, results }
    }
}

/// `pieces` lengths that add up to `count` and differ by at most one.
fn split(count: usize, pieces: usize) -> impl Iterator<Item = usize> {
    (0..pieces).map(move |piece| count / pieces + usize::from(piece < count % pieces))
}

/// Where each block lies in a buffer that is `whole`, or else in one that holds only its part.
fn ranges(parts: &[usize], channels: usize, whole: bool) -> Vec<Range<usize>> {
    let mut ranges = Vec::with_capacity(parts.len() * channels);
    let mut start = 0;
    for &part in parts {
        if !whole {
            start = 0;
        }
        for length in split(part, channels) {
            ranges.push(start..start + length);
            start += length;
        }
    }
    ranges
}
