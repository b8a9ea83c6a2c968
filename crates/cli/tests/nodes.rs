//! `allfold run --nodes`, with every node on this machine.
#![cfg(target_os = "linux")]

mod support;

use std::{net::Ipv4Addr, process};

use support::{ALLFOLD, Running, allfold, assert_fails, output_of, success};

const SECRET: (&str, &str) = ("ALLFOLD_SECRET", "the secret of this job");

#[test]
fn each_rank_gets_its_place_and_a_port_of_its_own() {
    let script =
        "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT $ALLFOLD_PORT";
    let mut command = allfold("run -n 2 --nodes 3 --node-rank 2 --master node0:29500 -- sh -c");
    let output = success(output_of(command.arg(script).envs([SECRET, ("ALLFOLD_PORT", "5000")])));
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["4 6 0 2 node0 29500 5000", "5 6 1 2 node0 29500 5001"]);
}

#[test]
fn two_nodes_form_one_job() {
    // A loopback address that no other test process uses.
    let master = Ipv4Addr::from_bits(Ipv4Addr::new(127, 64, 0, 0).to_bits() | process::id());
    let [second, first] = [1, 0].map(|node| {
        let mut command =
            allfold(&format!("run -n 2 --nodes 2 --node-rank {node} --master {master}:21000 --"));
        command.arg(ALLFOLD).args("bench all-reduce --sizes 1M --iters 1 --json".split(' '));
        Running::start(command.envs([SECRET]).env("ALLFOLD_HOST", node.to_string()))
    });
    let row = success(first.finish());
    assert!(row.contains("\"ranks\":4") && row.contains("tls"), "{row}");
    assert_eq!(success(second.finish()), "");
}

#[test]
fn a_missing_or_impossible_setting_is_named_before_any_rank_starts() {
    for (options, status, words) in [
        ("--nodes 2 --node-rank 0", 1, "needs --master"),
        ("--nodes 2 --master node0:1", 1, "needs --node-rank, from 0 to 1"),
        ("--nodes 2 --node-rank 2 --master node0:1", 1, "--node-rank is 2"),
        ("--node-rank 1", 1, "--node-rank is 1"),
        ("--nodes 2 --node-rank 0 --master node0:1", 1, "ALLFOLD_SECRET is not set"),
        ("--nodes 4096 --node-rank 0 --master node0:1", 1, "more than 32768 ranks"),
        ("--nodes 2 --node-rank 0 --master node0", 2, "expected HOST:PORT"),
        ("--nodes 0", 2, "--nodes"),
    ] {
        let output = output_of(&mut allfold(&format!("run -n 9 {options} -- echo started")));
        assert_fails(&output, status, words);
        assert!(output.stdout.is_empty());
    }
}
