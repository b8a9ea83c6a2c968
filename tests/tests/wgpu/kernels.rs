//! Users' own reductions, in WGSL.

use allfold::{
    Collective, Element, ErrorKind, Host, HostKernel, Local, PlainData, Reduction, WgpuKernel, bf16,
};
use allfold_tests::{Links, TypedDevice, algorithms_for};
use bytemuck::{Pod, Zeroable};

use crate::{GPU, assert_refused, least_limits, own_device};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Split {
    gain: f32,
    features: [u32; 2],
}

impl PlainData for Split {}

/// Its names are ones that allfold's own shader has too.
const BEST_SPLIT: &str = "
    struct Step { gain: f32, features: array<u32, 2> }
    fn load(step: Step) -> f32 { return step.gain; }
    fn combine(a: Step, b: Step) -> Step { if load(b) > load(a) { return b; } return a; }";

#[test]
fn a_struct_is_reduced_by_every_algorithm_among_host_ranks() {
    let split = |rank: u32, leaf: u32| Split { gain: ((rank + leaf) % 3) as f32, features: [rank, leaf] };
    let best: Vec<Split> = (0..41).map(|leaf| split(2 - leaf % 3, leaf)).collect();
    let kernel = WgpuKernel::new(&GPU, BEST_SPLIT).unwrap();
    Links::Mixed.run(3, |world| {
        let on_host = Reduction::kernel(HostKernel::new(|best: &mut [Split], next: &[Split]| {
            best.iter_mut().zip(next).filter(|(a, b)| b.gain > a.gain).for_each(|(a, b)| *a = *b);
        }));
        for &algorithm in algorithms_for(Collective::AllReduce) {
            let mut splits: Vec<Split> = (0..41).map(|leaf| split(world.rank() as u32, leaf)).collect();
            if world.rank() == 1 {
                world.on(&Host).algorithm(algorithm).all_reduce(&mut splits, &on_host).unwrap();
            } else {
                let (on, mut buffer) = (world.on(&*GPU).algorithm(algorithm), GPU.put(&splits));
                on.all_reduce(&mut buffer, Reduction::kernel(&kernel)).unwrap();
                splits = GPU.get(&buffer);
            }
            assert_eq!(splits, best, "{algorithm}");
        }
    });
}

#[test]
fn structs_that_divide_no_chunk_cross_between_devices() {
    let splits = |owner: u32| {
        (0..100_003).map(move |at| Split { gain: ((at + owner) % 2) as f32, features: [owner, at] })
    };
    let small = own_device(least_limits());
    let [mut a, mut b] =
        [(&small, 0), (&*GPU, 1)].map(|(gpu, owner)| gpu.put(&splits(owner).collect::<Vec<_>>()));
    let kernel = Reduction::kernel(WgpuKernel::new(&small, BEST_SPLIT).unwrap());
    Local::new([(&small, &mut a), (&*GPU, &mut b)]).all_reduce(kernel).unwrap();
    let best: Vec<_> = (0..100_003).map(|at| Split { gain: 1.0, features: [1 - at % 2, at] }).collect();
    assert!(small.get(&a) == best && GPU.get(&b) == best);
}

#[test]
fn in_reproducible_mode_a_kernel_is_applied_in_rank_order() {
    let kernel = WgpuKernel::new(&GPU, "fn combine(a: u32, b: u32) -> u32 { return a * 10 + b; }").unwrap();
    Links::Memory.run(5, |world| {
        let mut digits = GPU.put(&[world.rank() as u16 + 1; 1001]);
        world.on(&*GPU).reproducible(true).all_reduce(&mut digits, Reduction::kernel(&kernel)).unwrap();
        assert_eq!(GPU.get(&digits), [12345; 1001]);
    });
}

#[track_caller]
fn assert_combines<T: Element + PartialEq>(source: &str, [a, b, result]: [&[T]; 3]) {
    let kernel = Reduction::kernel(WgpuKernel::new(&GPU, source).unwrap());
    // Long buffers have a shader of their own.
    for times in [1, 6001] {
        let (mut a, mut b) = (GPU.put(&a.repeat(times)), GPU.put(&b.repeat(times)));
        Local::new([(&*GPU, &mut a), (&*GPU, &mut b)]).all_reduce(&kernel).unwrap();
        assert!([GPU.get(&a), GPU.get(&b)].iter().all(|ours| *ours == result.repeat(times)), "{source}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Bin {
    gradient: f64,
    rows: u64,
}

impl PlainData for Bin {}

#[test]
fn a_kernel_sees_each_type_as_a_wgsl_number() {
    let difference = |name| format!("fn combine(a: {name}, b: {name}) -> {name} {{ return a - b; }}");
    assert_combines::<i8>(&difference("i32"), [&[-100, 5, 0], &[100, -7, 1], &[56, 12, -1]]);
    assert_combines::<i64>(&difference("i64"), [&[1 << 40], &[1 << 41], &[-1 << 40]]);
    assert_combines::<f64>(&difference("f64"), [&[1e300], &[-1e300], &[2e300]]);
    let halves = [[256.0], [0.25], [256.0]].map(|row| row.map(bf16::from_f32));
    assert_combines(&difference("f32"), halves.each_ref().map(|row| &row[..]));
    let only_first = "fn combine(a: bool, b: bool) -> bool { return a && !b; }";
    assert_combines(only_first, [&[true, true, false], &[true, false, true], &[false, true, false]]);

    let merge = "enable wgpu_f64;
        struct Bin { gradient: f64, rows: u64 }
        fn combine(a: Bin, b: Bin) -> Bin { return Bin(a.gradient + b.gradient, a.rows + b.rows); }";
    let bin = |times: u64| [Bin { gradient: times as f64 * 0.5, rows: times << 33 | times }];
    assert_combines(merge, [&bin(1), &bin(2), &bin(3)]);
}

#[test]
fn a_bad_kernel_is_refused_with_the_compilers_text() {
    let refused = |source, words| {
        assert_refused(WgpuKernel::<f32>::new(&GPU, source), ErrorKind::InvalidArgument, words);
    };
    let misspelt = "fn combine(a: f32, b: f32) -> f32 {\n    return a + bb;\n}";
    refused(misspelt, "`bb`");
    refused(misspelt, "wgsl:2:16");
    refused("fn combine(a: f32, b: f32) -> f32 {\n    return a < b;\n}", "return a < b");
    // These parse, and only a later stage finds the fault.
    refused("fn combine(a: f32, b: f32) -> f32 {\n    if a < b { return b; }\n}", "fn combine(a: f32");
    refused("fn combine(a: f32, b: f32) -> f32 { return a; }\nfn allfold_fold() {}", "redefinition");
    refused("fn merge(a: f32, b: f32) -> f32 { return a; }", "must define `fn combine");
    refused("fn combine(a: u32, b: u32) -> u32 { return a; }", "fn combine(a: f32, b: f32)");
    let shorter = WgpuKernel::<Bin>::new(&GPU, BEST_SPLIT);
    assert_refused(shorter, ErrorKind::InvalidArgument, "has 12 bytes, but the Rust struct has 16");
}

#[test]
fn a_kernel_needs_its_own_device_and_its_features() {
    let plain = own_device(Default::default());
    let doubles = WgpuKernel::<f64>::new(&plain, "fn combine(a: f64, b: f64) -> f64 { return a; }");
    assert_refused(doubles, ErrorKind::Unsupported, "SHADER_F64");

    let kernel = WgpuKernel::new(&plain, "fn combine(a: u32, b: u32) -> u32 { return a; }").unwrap();
    Links::Memory.run(1, |world| {
        let outcome = world.on(&*GPU).all_reduce(&mut GPU.put(&[1u32]), Reduction::kernel(&kernel));
        assert_refused(outcome, ErrorKind::InvalidArgument, "another wgpu device");
    });
}
