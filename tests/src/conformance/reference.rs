//! What each collective means: one rank's buffers before and after a case.

use std::ops::Range;

use allfold::Collective::*;

use super::{Case, Form, numbers};

/// What outputs hold before a call.
pub const PREFILL: u8 = 0xa5;

/// Inputs repeat after this many elements, which keeps long references cheap. It is a prime, so
/// that no block or segment is a multiple of it.
const PERIOD: usize = 257;

/// One rank's buffers in a case.
pub struct Expectation {
    /// The input, which is empty in place.
    pub input: Vec<u8>,
    pub output_before: Vec<u8>,
    pub output_after: Vec<u8>,
    /// Where each rank's block starts in a gathered result, and where the last ends.
    pub offsets: Vec<usize>,
}

impl Expectation {
    pub fn of(case: &Case, rank: usize, size: usize) -> Self {
        let is_root = rank == case.root;
        let input_of = |rank, elements| tile(case, elements, |position| numbers::input(case, rank, position));
        let shares = match case.collective {
            Scan => rank + 1,
            ExclusiveScan => rank,
            _ => size,
        };
        let reduced = |elements| {
            tile(case, elements, |position| {
                numbers::reduce(
                    case.dtype,
                    case.op,
                    (0..shares).map(|rank| numbers::input(case, rank, position)),
                )
            })
        };
        let (single, whole) = (case.block(rank, 0), 0..case.block(rank, size - 1).end);
        let own = case.block(rank, rank);

        let share = match case.collective {
            Barrier => Vec::new(),
            Broadcast | Scatter if !is_root => Vec::new(),
            AllReduce | Reduce | Broadcast | Scan | ExclusiveScan => input_of(rank, single.clone()),
            ReduceScatter | Scatter | AllToAll => input_of(rank, whole),
            _ => input_of(rank, own.clone()),
        };
        let blocks: Option<Vec<Vec<u8>>> = match case.collective {
            Barrier => None,
            Reduce | Gather if !is_root => None,
            ExclusiveScan if rank == 0 => None,
            AllReduce | Reduce | Scan | ExclusiveScan => Some(vec![reduced(single)]),
            ReduceScatter => Some(vec![reduced(own.clone())]),
            Broadcast => Some(vec![input_of(case.root, single)]),
            Scatter => Some(vec![input_of(case.root, own.clone())]),
            AllToAll => Some((0..size).map(|from| input_of(from, case.block(from, rank))).collect()),
            _ => Some((0..size).map(|from| input_of(from, case.block(from, from))).collect()),
        };
        let mut offsets = vec![0];
        for block in blocks.iter().flatten() {
            offsets.push(offsets[offsets.len() - 1] + block.len() / case.dtype.size());
        }
        offsets.resize(size + 1, 0);
        let result = blocks.map(|blocks| blocks.concat());

        if matches!(case.form, Form::InPlace | Form::Coalesced) {
            let (output_before, output_after) = in_place(case, case.bytes(own), share, result);
            return Self { input: Vec::new(), output_before, output_after, offsets };
        }
        // An output that gets no result may be empty or not, and stays as it is.
        let unused = match case.form {
            Form::Into if case.collective == ExclusiveScan => share.len(),
            Form::Into => rank % 2 * case.dtype.size(),
            _ => 0,
        };
        let output_after = result.unwrap_or_else(|| vec![PREFILL; unused]);
        Self { input: share, output_before: vec![PREFILL; output_after.len()], output_after, offsets }
    }
}

/// The one buffer before and after. Of the share and the result, the shorter is its `own` block.
fn in_place(case: &Case, own: Range<usize>, share: Vec<u8>, result: Option<Vec<u8>>) -> (Vec<u8>, Vec<u8>) {
    let Some(result) = result else { return (share.clone(), share) };
    let with_own_block = |mut buffer: Vec<u8>, block: &[u8]| {
        buffer[own].copy_from_slice(block);
        buffer
    };
    match case.collective {
        Broadcast | Scatter if share.is_empty() => (vec![PREFILL; result.len()], result),
        ReduceScatter | Scatter => (share.clone(), with_own_block(share, &result)),
        AllGather | AllGatherV | Gather => (with_own_block(vec![PREFILL; result.len()], &share), result),
        _ => (share, result),
    }
}

/// The bytes of `elements` of the endless array that repeats `element(0..PERIOD)`.
fn tile(case: &Case, elements: Range<usize>, element: impl Fn(usize) -> u64) -> Vec<u8> {
    let first_period = elements.clone().take(PERIOD).map(|position| element(position % PERIOD));
    let mut bytes = numbers::to_bytes(case.dtype, first_period).repeat(elements.len().div_ceil(PERIOD));
    bytes.truncate(case.bytes(elements).len());
    bytes
}
