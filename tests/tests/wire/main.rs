//! The bytes of the runtime's frames, as `tests/wire` pins them for this wire version.

#[path = "../../wire/golden.rs"]
mod golden;
mod recorder;
mod shared_device;

use allfold::{
    Algorithm, Codec, Collective, Communicator, DType, ElementType, Host, HostKernel, PlainData, ReduceOp,
    Reduction,
};
use allfold_transport::WIRE_VERSION;
use golden::assert_pinned;
use recorder::{Recording, record, record_on};
use shared_device::Shared;

/// The channel and the credit that start a header.
const ENVELOPE_BYTES: usize = 12;

type Lines = Vec<(String, Vec<u8>)>;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Pair(u8, u8);
impl PlainData for Pair {}

/// Every frame of `rank`, from byte `start` on and cut to `len` bytes.
fn lines(name: &str, recordings: &[Recording], rank: usize, start: usize, len: usize) -> Lines {
    let line = |frame: &Vec<u8>| {
        (format!("{name}, from {rank}"), frame.iter().skip(start).take(len).copied().collect())
    };
    recordings[rank].lock().unwrap().iter().map(line).collect()
}

/// Both ranks' frames without their envelopes, whose credit depends on timing.
fn frames(name: &str, rank: impl Fn(&Communicator) + Sync) -> Lines {
    let recordings = record(128 << 10, rank);
    [0, 1].into_iter().flat_map(|rank| lines(name, &recordings, rank, ENVELOPE_BYTES, 72)).collect()
}

/// The signature of rank 0's first frame.
fn signature(name: impl ToString, rank: impl Fn(&Communicator) + Sync) -> (String, Vec<u8>) {
    (name.to_string(), frames("", rank)[0].1[..28].to_vec())
}

#[test]
fn envelopes() {
    // Ten frames are over half a window, so credit comes back by itself.
    let credit = record(64, |world| {
        let on = world.on(&Host);
        for _ in 0..10 {
            if world.rank() == 0 { on.send(&[7u8; 64], 1, 0) } else { on.receive(&mut [0; 64], 0, 0) }
                .unwrap();
        }
        world.barrier().unwrap();
    });
    let channels = record(64, |world| {
        world.barrier().unwrap();
        world.group("pair", &[1, 0]).unwrap().barrier().unwrap();
        world.split("part", Some(3), 0).unwrap().unwrap().barrier().unwrap();
        world.shrink(2).unwrap().barrier().unwrap();
    });
    let all = [
        &lines("message", &credit, 0, 0, ENVELOPE_BYTES)[..1],
        &lines("credit", &credit, 1, 0, 40)[..1],
        &lines("channel of world, group, split, part and shrink", &channels, 0, 0, 8),
    ];
    assert_pinned(include_str!("../../wire/envelope.txt"), WIRE_VERSION, &all.concat());
}

#[test]
fn signatures() {
    fn direct(world: &Communicator) -> allfold::DeviceCollective<'_, u8, Host> {
        world.on(&Host).algorithm(Algorithm::Direct).segment_bytes(4096)
    }
    let mut all = Lines::new();
    for &dtype in DType::ALL {
        all.push(signature(dtype, |world| drop(direct(world).as_type(dtype).broadcast(&mut [0; 8], 1))));
    }
    for &op in ReduceOp::ALL {
        let dtype = if op.check(DType::F32).is_ok() { DType::F32 } else { DType::U32 };
        all.push(signature(op, |world| {
            drop(direct(world).as_type(dtype).reproducible(true).all_reduce(&mut [0; 8], op))
        }));
    }
    all.push(signature("kernel", |world| {
        let on = direct(world).as_type(ElementType::Plain(3));
        drop(on.all_reduce(&mut [0; 6], Reduction::kernel(HostKernel::new(|_: &mut [u8], _: &[u8]| ()))));
    }));
    all.extend(
        Collective::ALL.iter().map(|&collective| (format!("code of {collective}"), vec![collective as u8])),
    );
    all.extend(
        Algorithm::ALL.iter().map(|&algorithm| (format!("code of {algorithm}"), vec![algorithm as u8])),
    );
    all.extend(frames("labelled struct", |world| {
        let on = world.on(&Host).algorithm(Algorithm::Direct).segment_bytes(4096).label("bias");
        on.broadcast(&mut [Pair(1, 2)], 0).unwrap();
    }));
    all.extend(frames("coalesced", |world| {
        direct(world).all_reduce_coalesced(&mut [&mut [1], &mut [2, 3]], ReduceOp::Sum).unwrap();
    }));
    all.extend(frames("split", |world| drop(world.split("part", Some(5), 6))));
    all.extend(frames("all_gather_v_new", |world| {
        drop(direct(world).all_gather_v_new(&[9; 2][world.rank()..]))
    }));
    all.extend(frames("all_to_all_v_new", |world| drop(direct(world).all_to_all_v_new(&[7, 8, 9], &[1, 2]))));
    all.extend(frames("all_reduce_sparse", |world| drop(direct(world).all_reduce_sparse(&[4], &[5, 6], 2))));
    for &codec in Codec::ALL {
        let recordings = record_on([0, 1], 128 << 10, |world| {
            let mut values = [1.0f32, -0.3, if world.rank() == 0 { f32::NAN } else { 2.0 }];
            world.on(&Host).compress(codec).all_reduce(&mut values, ReduceOp::Sum).unwrap();
        });
        all.extend((0..2).flat_map(|rank| lines(&codec.to_string(), &recordings, rank, ENVELOPE_BYTES, 36)));
    }
    assert_pinned(include_str!("../../wire/signatures.txt"), WIRE_VERSION, &all);
}

#[test]
fn point_to_point_headers() {
    let mut all = frames("labelled struct", |world| {
        let on = world.on(&Host).label("bias");
        if world.rank() == 0 { on.send(&[Pair(1, 2)], 1, 7) } else { on.receive(&mut [Pair(0, 0)], 0, 7) }
            .unwrap();
    });
    // Four of the largest eager messages bring a refund, and a larger one waits for its receive.
    all.extend(frames("eager, refund and rendezvous", |world| {
        for len in [4096, 4096, 4096, 4096, 4097] {
            let (on, mut values) = (world.on(&Host), vec![3u32; len]);
            if world.rank() == 0 { on.send(&values, 1, 7) } else { on.receive(&mut values, 0, 7) }.unwrap();
        }
    }));
    assert_pinned(include_str!("../../wire/messages.txt"), WIRE_VERSION, &all);
}

#[test]
fn device_to_device() {
    let mut all = frames("broadcast", |world| {
        world.on(&Shared).algorithm(Algorithm::Direct).broadcast(&mut vec![0; 200_000], 0).unwrap();
    });
    all.extend(frames("message", |world| {
        let (on, mut values) = (world.on(&Shared), vec![0; 200_000]);
        if world.rank() == 0 { on.send(&values, 1, 7) } else { on.receive(&mut values, 0, 7) }.unwrap();
    }));
    assert_pinned(include_str!("../../wire/device_to_device.txt"), WIRE_VERSION, &all);
}
