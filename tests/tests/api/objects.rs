//! Broadcasts and gathers of serde values.

use std::collections::BTreeMap;

use allfold::{ErrorKind, Host};
use allfold_tests::Links;
use serde::{Deserialize, Serialize};

/// It uses what only a format that describes itself can carry.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Settings {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(flatten)]
    rest: BTreeMap<String, Setting>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Setting {
    Number(f64),
    Words(Vec<String>),
}

fn settings(rank: usize) -> Settings {
    let words = Setting::Words(vec!["word".to_owned(); 3_000 * rank]);
    let rest = [("rate".to_owned(), Setting::Number(0.1 * rank as f64)), ("words".to_owned(), words)];
    Settings { name: (rank == 1).then(|| "one".to_owned()), rest: rest.into() }
}

#[test]
fn values_of_any_size_arrive_whole() {
    for size in [1, 3] {
        Links::Memory.run(size, |world| {
            let (on, own, root) = (world.on(&Host), settings(world.rank()), size - 1);
            let all = Vec::from_iter((0..size).map(settings));
            let given = (world.rank() > 0 || size == 1).then_some(&own);
            assert_eq!(on.broadcast_object(given, root).unwrap(), all[root]);
            assert_eq!(on.all_gather_object(&own).unwrap(), all);
            assert_eq!(
                on.gather_object(&own, root).unwrap(),
                if world.rank() == root { &all[..] } else { &[] }
            );
        });
    }
}

#[test]
fn a_value_of_another_type_is_an_error_that_names_its_rank() {
    Links::Memory.run(2, |world| {
        let on = world.on(&Host);
        let refusal = on.broadcast_object::<u8>(None, world.rank()).unwrap_err();
        assert_eq!(refusal.to_string(), "broadcast_object: the root needs a value");
        if world.rank() == 0 {
            on.broadcast_object(Some(&"text".to_owned()), 0).unwrap();
        } else {
            let error = on.broadcast_object::<u32>(None, 0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().starts_with("the value of rank 0 is no u32: invalid type"), "{error}");
        }
        world.barrier().unwrap();
    });
}
