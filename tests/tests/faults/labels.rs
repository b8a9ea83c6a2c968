//! Calls that look alike, and differ in their labels.

use std::{sync::Barrier, thread};

use allfold::{
    Algorithm, Communicator, DeviceCollective, ErrorKind::Mismatch, Host, Local, ReduceOp::Sum, Result,
};
use allfold_tests::{Links, processes::assert_cause};

type Call = fn(DeviceCollective<f32, Host>, usize) -> Result<()>;

const CALLS: [Call; 9] = [
    |on, _| on.all_reduce(&mut [1.0; 4], Sum).map(drop),
    |on, _| on.algorithm(Algorithm::Tree).all_reduce(&mut vec![1.0; 5000], Sum).map(drop),
    |on, _| Ok(on.non_blocking().all_reduce(vec![1.0; 4], Sum).wait().map(drop)?),
    |on, _| on.broadcast(&mut [1.0; 4], 1).map(drop),
    |on, size| on.all_to_all(&mut vec![1.0; size]).map(drop),
    |on, _| on.barrier().map(drop),
    |on, _| on.all_gather_v_new(&[1.0]).map(drop),
    |on, size| Ok(on.non_blocking().all_to_all_v_new(vec![1.0; size], &vec![1; size]).wait().map(drop)?),
    |on, _| on.all_reduce_sparse(&[3], &[1.0], 1).map(drop),
];

fn fresh(world: &Communicator) -> Communicator {
    world.group("trial", world.global_ranks()).unwrap()
}

#[test]
fn every_collective_compares_labels_and_shows_them() {
    for links in [Links::Memory, Links::Shm] {
        links.run(4, |world| {
            for call in CALLS {
                let group = fresh(world);
                call(group.on(&Host).label("same"), 4).unwrap();
                let label = if world.rank() < 2 { "layer 1" } else { "layer 2" };
                let error = call(group.on(&Host).label(label), 4).and_then(|()| group.barrier()).unwrap_err();
                let text = error.to_string();
                assert!(error.kind() == Mismatch && text.starts_with("call 1 in group"), "{error:?}");
                assert!(text.contains(r#") labelled "layer 1" but"#), "{text}");
                assert!(text.ends_with(r#") labelled "layer 2""#), "{text}");
            }
        });
    }
}

#[test]
fn a_label_changes_neither_the_result_nor_the_rounds() {
    Links::Memory.run(5, |world| {
        let (on, mut values) = (world.on(&Host), [world.rank() as u32; 3]);
        let plain = on.all_reduce(&mut [0; 3], Sum).unwrap();
        assert_eq!(on.label("ranks").all_reduce(&mut values, Sum).unwrap(), plain);
        assert_eq!(values, [10; 3]);
    });
}

#[test]
fn a_missing_label_and_the_end_of_a_long_one_count() {
    Links::Memory.run_narrow(2, |world| {
        let (group, mut values) = (fresh(world), [1u8]);
        let label = ["", "bias"][world.rank()];
        let error = Local::new([(&Host, &mut values)]).label(label).all_reduce_across(&group, Sum).unwrap_err();
        let text = r#"all_reduce(u8, 1, sum) with no label but rank 1 called all_reduce(u8, 1, sum) labelled "bias""#;
        assert_cause(&error, Mismatch, &[0, 1], text);

        let long = "é".repeat(5000);
        world.on(&Host).label(&long).all_reduce(&mut values, Sum).unwrap();
        let error = world.on(&Host).label(&format!("{long}{}", world.rank())).all_reduce(&mut values, Sum).unwrap_err();
        assert_cause(&error, Mismatch, &[0, 1], "\"");
    });
}

#[test]
fn a_receive_compares_its_label_with_its_send() {
    Links::Memory.run(2, |world| {
        for count in [1, 100_000] {
            let group = fresh(world);
            let on = |label| group.on::<u32, _>(&Host).label(label);
            let outcome = if world.rank() == 0 {
                let sends = [("a", 1), ("", 2), ("b", 3), ("c", 4)];
                let works = sends.map(|(label, tag)| on(label).non_blocking().send(vec![7; count], 1, tag));
                works.into_iter().try_for_each(|work| Ok(work.wait().map(drop)?))
            } else {
                for (label, tag) in [("b", 3), ("", 2), ("a", 1)] {
                    on(label).receive(&mut vec![0; count], 0, tag).unwrap();
                }
                on("d").receive(&mut vec![0; count], 0, 4).map(drop)
            };
            let text = format!(r#"tag 4) labelled "c" but rank 1 called receive(u32, {count}, from rank 0, tag 4) labelled "d""#);
            assert_cause(&outcome.and_then(|()| group.barrier()).unwrap_err(), Mismatch, &[0, 1], &text);
        }
    });
}

#[test]
fn racing_threads_with_labels_get_the_right_sum_or_an_error() {
    Links::Memory.run(2, |world| {
        let start = Barrier::new(4);
        let sum_layers = |first: u32| {
            start.wait();
            (first..64).step_by(4).try_for_each(|layer| {
                let mut values = [layer; 100];
                world.on(&Host).label(&format!("layer {layer}")).all_reduce(&mut values, Sum)?;
                assert_eq!(values, [2 * layer; 100]);
                Result::<()>::Ok(())
            })
        };
        thread::scope(|scope| {
            for first in 0..4 {
                scope.spawn(move || {
                    assert!(sum_layers(first).err().is_none_or(|error| error.kind() == Mismatch))
                });
            }
        });
    });
}
