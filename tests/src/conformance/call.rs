//! Makes the call that a case describes.

use std::borrow::{Borrow, BorrowMut};

use allfold::{
    Collective::*, CollectiveStats, Communicator, DeviceCollective, Gathered, ReduceOp, Reduction, Result,
};

use super::{Case, Counts, Form, numbers, reference::Expectation};
use crate::{Buffer, Owned, TestDevice};

/// One rank's buffers after a call.
pub struct Outcome {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    pub offsets: Option<Vec<usize>>,
    pub stats: CollectiveStats,
}

pub fn call<D: TestDevice>(
    world: &Communicator,
    device: &D,
    case: &Case,
    before: &Expectation,
) -> Result<Outcome> {
    let (on, rank, root) = (with_options(world.on(device.device()), case), world.rank(), case.root);
    let (mut input, mut output) = (device.upload(&before.input), device.upload(&before.output_before));
    let op = reduction(device, case, rank);
    let mut offsets = None;

    macro_rules! in_place {
        ($name:ident($($argument:expr),*)) => {
            if case.non_blocking {
                let stats;
                (output, stats) = on.non_blocking().$name(output, $($argument),*).wait()?;
                stats
            } else {
                on.$name(output.borrow_mut(), $($argument),*)?
            }
        };
    }
    macro_rules! into {
        ($name:ident($($argument:expr),*)) => {
            if case.non_blocking {
                let stats;
                ((input, output), stats) = on.non_blocking().$name(input, output, $($argument),*).wait()?;
                stats
            } else {
                on.$name(input.borrow(), output.borrow_mut(), $($argument),*)?
            }
        };
    }
    macro_rules! new {
        ($name:ident($($argument:expr),*) $(, $unpack:ident)?) => {{
            let (returned, stats);
            if case.non_blocking {
                (input, returned) = on.non_blocking().$name(input, $($argument),*).wait()?;
            } else {
                returned = on.$name(input.borrow(), $($argument),*)?;
            }
            $(let returned = $unpack(returned);)?
            (output, stats) = returned;
            stats
        }};
    }
    let mut keep_offsets = |gathered: Gathered<Owned<D>>| {
        offsets = Some(gathered.offsets);
        (gathered.buffer, gathered.stats)
    };

    use {Counts::*, Form::*};
    let stats = match (case.collective, &case.counts, case.form) {
        (AllReduce, _, InPlace) => in_place!(all_reduce(op)),
        (AllReduce, _, Into) => into!(all_reduce_into(op)),
        (AllReduce, _, Coalesced) => return coalesced(on, device, case, op, &before.output_before),
        (Reduce, _, InPlace) => in_place!(reduce(op, root)),
        (Reduce, _, Into) => into!(reduce_into(op, root)),
        (Reduce, _, New) => new!(reduce_new(op, root)),
        (ReduceScatter, Equal(_), InPlace) => in_place!(reduce_scatter(op)),
        (ReduceScatter, Equal(_), Into) => into!(reduce_scatter_into(op)),
        (ReduceScatter, Equal(_), New) => new!(reduce_scatter_new(op)),
        (ReduceScatter, PerRank(counts), InPlace) => in_place!(reduce_scatter_v(op, counts)),
        (ReduceScatter, PerRank(counts), Into) => into!(reduce_scatter_v_into(op, counts)),
        (ReduceScatter, PerRank(counts), New) => new!(reduce_scatter_v_new(op, counts)),
        (Broadcast, _, InPlace) => in_place!(broadcast(root)),
        (Broadcast, _, Into) => into!(broadcast_into(root)),
        (Broadcast, _, New) => new!(broadcast_new(root)),
        (Scan, _, InPlace) => in_place!(scan(op)),
        (Scan, _, Into) => into!(scan_into(op)),
        (ExclusiveScan, _, InPlace) => in_place!(exclusive_scan(op)),
        (ExclusiveScan, _, Into) => into!(exclusive_scan_into(op)),
        (AllGather, _, InPlace) => in_place!(all_gather()),
        (AllGather, _, Into) => into!(all_gather_into()),
        (AllGatherV, PerRank(counts), InPlace) => in_place!(all_gather_v(counts)),
        (AllGatherV, PerRank(counts), Into) => into!(all_gather_v_into(counts)),
        (AllGatherV, _, New) => new!(all_gather_v_new(), keep_offsets),
        (Gather, PerRank(counts), InPlace) => in_place!(gather_v(root, counts)),
        (Gather, PerRank(counts), Into) => into!(gather_v_into(root, counts)),
        (Gather, _, New) => new!(gather_v_new(root), keep_offsets),
        (Scatter, PerRank(counts), InPlace) => in_place!(scatter_v(root, counts)),
        (Scatter, PerRank(counts), Into) => into!(scatter_v_into(root, counts)),
        (Gather, _, InPlace) => in_place!(gather(root)),
        (Gather, _, Into) => into!(gather_into(root)),
        (Scatter, _, InPlace) => in_place!(scatter(root)),
        (Scatter, _, Into) => into!(scatter_into(root)),
        (AllToAll, Equal(_), InPlace) => in_place!(all_to_all()),
        (AllToAll, Equal(_), Into) => into!(all_to_all_into()),
        (AllToAll, PerPair(counts), Into) => {
            let receive_counts: Vec<usize> = counts.iter().map(|sent| sent[rank]).collect();
            into!(all_to_all_v_into(&counts[rank], &receive_counts))
        }
        (AllToAll, PerPair(counts), New) => new!(all_to_all_v_new(&counts[rank]), keep_offsets),
        (Barrier, ..) if case.non_blocking => on.non_blocking().barrier().wait()?.1,
        (Barrier, ..) => on.barrier()?,
        _ => panic!("the API has no call for {case:?}"),
    };
    let (input, output) = (device.download(input.borrow()), device.download(output.borrow()));
    Ok(Outcome { input, output, offsets, stats })
}

fn with_options<'a, D: allfold::RankDevice<u8>>(
    on: DeviceCollective<'a, u8, D>,
    case: &Case,
) -> DeviceCollective<'a, u8, D> {
    let on = on.as_type(case.dtype).reproducible(case.reproducible);
    let on = case.algorithm.map_or(on, |algorithm| on.algorithm(algorithm));
    let on = case.channels.map_or(on, |channels| on.channels(channels));
    case.segment_bytes.map_or(on, |bytes| on.segment_bytes(bytes))
}

fn reduction<D: TestDevice>(device: &D, case: &Case, rank: usize) -> Reduction<'static, u8, D::Device> {
    let factor = numbers::factor(rank);
    match case.op {
        ReduceOp::PremulSum(_) if case.factor_in_buffer => {
            let bytes = numbers::to_bytes(case.dtype, [numbers::from_float(case.dtype, factor)]);
            Reduction::premul_sum(device.upload(&bytes))
        }
        ReduceOp::PremulSum(_) => ReduceOp::PremulSum(factor).into(),
        op => op.into(),
    }
}

/// An all-reduce of `whole` in uneven pieces, of which the first and another are empty.
fn coalesced<D: TestDevice>(
    on: DeviceCollective<'_, u8, D::Device>,
    device: &D,
    case: &Case,
    op: Reduction<'static, u8, D::Device>,
    whole: &[u8],
) -> Result<Outcome> {
    let count = whole.len() / case.dtype.size();
    let cuts = [0, 0, count / 7, count / 2, count / 2, count.saturating_sub(1).max(count / 2), count];
    let mut pieces: Vec<_> =
        cuts.windows(2).map(|cut| device.upload(&whole[case.bytes(cut[0]..cut[1])])).collect();
    let stats;
    if case.non_blocking {
        (pieces, stats) = on.non_blocking().all_reduce_coalesced(pieces, op).wait()?;
    } else {
        let mut lent: Vec<&mut Buffer<D>> = pieces.iter_mut().map(BorrowMut::borrow_mut).collect();
        stats = on.all_reduce_coalesced(&mut lent, op)?;
    }
    let output = pieces.iter().flat_map(|piece| device.download(piece.borrow())).collect();
    Ok(Outcome { input: Vec::new(), output, offsets: None, stats })
}
