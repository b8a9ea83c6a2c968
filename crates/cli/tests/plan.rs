//! `allfold plan`, as a user runs it.

mod support;

use std::process::Output;

use allfold::Collective;
use support::{allfold, output_of};

fn run(arguments: &str) -> Output {
    output_of(&mut allfold(&format!("plan {arguments}")))
}

fn plan(arguments: &str) -> String {
    let output = run(arguments);
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The rows of the table, each with the mark in its first column.
fn rows(text: &str) -> Vec<&str> {
    text.split("\n\n").nth(1).unwrap().lines().skip(1).collect()
}

#[test]
fn shows_the_candidates_and_draws_the_fastest() {
    let text = plan("all-reduce --size 1M --ranks 8 --hosts 2");
    assert!(text.starts_with("all-reduce of 1 MiB of f32, 8 ranks on 2 hosts\n"), "{text}");
    assert_eq!(rows(&text).len(), 11, "{text}");
    assert!(rows(&text)[0].starts_with("> hierarchical (bulk)"), "{text}");
    assert!(text.contains("host         0   0   0   0   1   1   1   1\n"), "{text}");
    assert!(text.contains("round 4 ") && !text.contains("round 5 "), "{text}");
}

#[test]
fn hosts_can_differ_in_size() {
    let listed = plan("all-reduce --hosts 3,2");
    assert!(listed.contains("host         0   0   0   1   1\n"), "{listed}");
    assert_eq!(listed, plan("all-reduce --ranks 5 --hosts 2"));
}

#[test]
fn every_collective_has_a_short_answer_for_1_to_16384_ranks() {
    for collective in Collective::ALL {
        for cluster in ["--ranks 1", "--ranks 6 --root 4", "--ranks 16384 --hosts 2048"] {
            let text = plan(&format!("{collective} --size 1G {cluster}"));
            assert!(rows(&text)[0].starts_with('>') && text.lines().count() < 120, "{text}");
        }
    }
}

#[test]
fn a_forced_algorithm_is_marked_and_drawn() {
    let text = plan("all-reduce --ranks 4 --algorithm ring --channels 2 --rank 3");
    assert!(rows(&text).iter().any(|row| row.starts_with("> ring (2 channels)")), "{text}");
    assert!(text.contains("the steps of rank 3\nround 1      send block 4 (128 KiB) to rank 0\n"), "{text}");
}

#[test]
fn the_network_can_be_described() {
    let best = |network: &str| {
        rows(&plan(&format!("all-reduce --size 64K --ranks 64 --hosts 64 {network}")))[0].to_owned()
    };
    assert!(
        best("--latency 1us --bandwidth 0.1").ends_with(" 126 KiB"),
        "a slow link takes the fewest bytes"
    );
    assert!(
        best("--latency 50ms --bandwidth 100").starts_with("> direct  "),
        "a long one, the fewest rounds"
    );
}

#[test]
fn bad_requests_name_their_cause() {
    for (arguments, cause) in [
        ("all-reduce --ranks 0", "1 to 1048576 ranks, not 0"),
        ("all-reduce --ranks 99999999999", "1 to 1048576 ranks"),
        ("all-reduce --hosts 3,0", "--hosts takes numbers from 1"),
        ("all-reduce --ranks 2 --hosts 3", "--ranks 2 cannot fill 3 hosts"),
        ("all-reduce --ranks 4 --hosts 3,2", "--hosts lists 5 ranks, but --ranks is 4"),
        ("broadcast --ranks 4 --root 4", "--root 4 is not one of the 4 ranks"),
        ("broadcast --ranks 4 --rank 9", "--rank 9 is not one of the 4 ranks"),
        ("all-reduce --bandwidth 0", "--bandwidth is at least"),
        ("all-reduce --channels 0", "1 to 64 channels"),
        ("all-reduce --ranks 4 --reproducible --algorithm ring", "those that do are direct, pairwise"),
        ("all-sum", "the collectives are all-reduce, reduce"),
    ] {
        let output = run(arguments);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(cause), "{arguments}: {error}");
    }
}
