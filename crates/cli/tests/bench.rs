//! `allfold bench`, between real processes.
#![cfg(target_os = "linux")]

mod support;

use std::fs::File;

use allfold::{DType, ReduceOp};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};
use support::{ALLFOLD, Running, allfold, assert_fails, collect, output_of, success};

fn parse(printed: &str) -> Vec<Value> {
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The rows of a run that must succeed with no wrong value.
#[track_caller]
fn rows(arguments: &str) -> Vec<Value> {
    let rows = parse(&success(output_of(&mut allfold(&format!("bench {arguments} --iters 1 --json")))));
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{arguments}: {rows:?}");
    rows
}

fn column(rows: &[Value], key: &str) -> Value {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn every_collective_is_right_and_has_its_bus_bandwidth() {
    let two_thirds = 2.0 / 3.0;
    for (collective, count, bus_factor) in [
        ("all-reduce", 30000, 2.0 * two_thirds),
        ("reduce", 30000, 1.0),
        ("reduce-scatter", 10000, two_thirds),
        ("broadcast", 30000, 1.0),
        ("all-gather", 10000, two_thirds),
        ("all-gather-v", 30000, two_thirds),
        ("gather", 10000, two_thirds),
        ("scatter", 10000, two_thirds),
        ("all-to-all", 10000, two_thirds),
        ("send-recv", 30000, 1.0),
    ] {
        let rows = rows(&format!("{collective} --ranks 3 -r 2 --sizes 0,8,120000"));
        let row = &rows[2];
        assert_eq!(
            [&row["collective"], &row["bytes"], &row["count"]],
            [&json!(collective), &json!(120000), &json!(count)]
        );
        let [time_us, algbw, busbw] = ["time_us", "algbw", "busbw"].map(|key| row[key].as_f64().unwrap());
        assert!((algbw * time_us / 120.0 - 1.0).abs() < 1e-9, "{row}");
        assert!((busbw / algbw - bus_factor).abs() < 1e-9, "{row}");
    }
    assert_eq!(column(&rows("barrier --ranks 3"), "bytes"), json!([0]));
}

#[test]
fn every_type_and_operation_is_right() {
    for dtype in DType::ALL {
        for op in ReduceOp::ALL.iter().filter(|op| op.check(*dtype).is_ok()) {
            let row = &rows(&format!("all-reduce --ranks 3 --sizes 40K -d {dtype} -o {op}"))[0];
            assert_eq!([&row["dtype"], &row["op"]], [&dtype.to_string(), &op.to_string()]);
        }
    }
}

#[test]
fn shared_buffers_are_checked_and_show_their_route() {
    let rows = rows("all-reduce --ranks 2 --sizes 1K,1M --shared --rewrite");
    let shared = if cfg!(target_os = "linux") { "shared" } else { "link" };
    assert_eq!([&rows[0]["route"], &rows[1]["route"]], ["link", shared]);
}

#[test]
fn json_has_exactly_its_keys_and_shows_the_options() {
    let row = &rows("AllReduce --ranks 2 --bind --sizes 1K -d half --transport quic --algorithm ring")[0];
    let mut keys: Vec<&str> = row.as_object().unwrap().keys().map(String::as_str).collect();
    keys.sort_unstable();
    assert_eq!(
        keys.join(" "),
        "algbw algorithm busbw bytes collective count dtype op ranks time_us transport wrong"
    );
    assert_eq!([&row["dtype"], &row["transport"], &row["algorithm"]], ["f16", "quic", "ring"]);
    assert_eq!(row["ranks"], 2);
}

#[test]
fn reproducible_mode_reaches_the_call() {
    rows("all-reduce --ranks 3 --sizes 1K --reproducible");
    let ring =
        output_of(&mut allfold("bench all-reduce --ranks 3 --sizes 1K --reproducible --algorithm ring"));
    assert_fails(&ring, 1, "reproducible");
}

#[test]
fn a_sweep_multiplies_and_sizes_round_down_to_whole_blocks() {
    assert_eq!(column(&rows("all-reduce -b 8 -e 1K -f 4"), "bytes"), json!([8, 32, 128, 512]));
    assert_eq!(column(&rows("all-reduce -b 0 -e 16"), "bytes"), json!([0, 4, 8, 16]));
    assert_eq!(column(&rows("all-gather --ranks 3 --sizes 8,100"), "bytes"), json!([0, 96]));
}

#[test]
fn a_size_that_holds_no_element_gets_one_warning() {
    for (arguments, warning) in [
        ("all-reduce --sizes 0,3,4,7", "size 3 is less than one f32,"),
        ("all-gather --sizes 15,16 -d f64", "size 15 is less than one f64 for each rank,"),
    ] {
        let output = output_of(&mut allfold(&format!("bench {arguments} --ranks 2 --iters 1")));
        let expected = format!("allfold: warning: {warning} so an empty call was timed\n");
        assert_eq!(String::from_utf8_lossy(&output.stderr), expected);
        success(output);
    }
}

#[test]
fn n_is_short_for_ranks_in_every_subcommand() {
    assert_eq!(column(&rows("all-reduce -n 2 --bind --sizes 8"), "ranks"), json!([2]));
    assert!(success(output_of(&mut allfold("plan barrier -n 5"))).starts_with("barrier, 5 ranks"));
    let tune = "tune -n 2 --max-size 1K --rounds 1 --collectives barrier -o -";
    assert!(success(output_of(&mut allfold(tune))).contains("\nhosts = 2\n"));
}

#[test]
fn it_joins_the_job_that_launched_it() {
    let mut command = allfold("run --ranks 2 --");
    command.arg(ALLFOLD).args("bench all-reduce --sizes 8 --iters 1 --json".split(' '));
    let rows = parse(&success(output_of(&mut command)));
    assert_eq!([column(&rows, "ranks"), column(&rows, "transport")], [json!([2]), json!(["shm"])]);
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let output = output_of(&mut allfold("bench reduce --ranks 2 --sizes 1K --iters 1 -o max -r 1"));
    assert_eq!(output.stderr, b"");
    let printed = success(output);
    let lines: Vec<Vec<&str>> = printed.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines[2].join(" "), "# size count type redop root time algbw busbw #wrong algorithm");
    assert_eq!(lines[4][..5], ["1024", "256", "f32", "max", "1"]);
    assert_eq!(lines[5].join(" "), "# Out of bounds values : 0 OK");
}

#[test]
fn a_progress_bar_is_drawn_on_a_terminal() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = openpt(flags).unwrap();
    unlockpt(&controller).unwrap();
    let terminal = ioctl_tiocgptpeer(&controller, flags).unwrap();
    // More rows than a pipe holds, so the sweep cannot end before the test reads them.
    let arguments = format!("bench all-reduce --ranks 2 --iters 1 --json --sizes {}", ["8"; 1000].join(","));
    let job = Running::start(allfold(&arguments).env("TERM", "xterm").stderr(terminal));
    let drawn = collect(Some(File::from(controller)));
    wait_for_rows(&job);
    std::thread::sleep(std::time::Duration::from_millis(600));
    assert_eq!(parse(&success(job.finish())).len(), 1000);
    assert!(String::from_utf8_lossy(&drawn()).contains("% "));
}

fn wait_for_rows(job: &Running) {
    let rows = job.0.stdout.as_ref().unwrap();
    support::wait_until("the sweep starts", || rustix::io::ioctl_fionread(rows).unwrap() > 0);
}

#[test]
fn a_closed_output_pipe_is_no_failure() {
    let mut job = Running::start(&mut allfold("bench all-reduce -e 1K --iters 1"));
    job.0.stdout = None;
    assert_eq!(success(job.finish()), "");
}

#[test]
fn wrong_command_lines_are_explained() {
    for (arguments, status, words) in [
        ("all-sum", 2, "the collectives are all-reduce, reduce,"),
        ("all-reduce --sizes 1Q", 2, "not a size"),
        ("all-reduce --sizes 8 -b 8", 2, "cannot be used with"),
        ("all-reduce --iters 0", 2, "--iters"),
        ("all-reduce -b 1M -e 1K", 1, "above the largest"),
        ("all-reduce -f 1", 1, "2 or more"),
        ("all-reduce --ranks 2 -d i32 -o avg", 1, "avg needs a float type"),
        ("broadcast --ranks 2 -r 2", 1, "root 2 is not in a world of 2"),
        ("all-reduce --ranks 2 --algorithm bruck", 1, "bruck"),
        ("all-reduce --sizes 1000000T", 1, "cannot allocate"),
    ] {
        assert_fails(&output_of(&mut allfold(&format!("bench {arguments}"))), status, words);
    }
}

/// The variable hides the GPUs of a machine that has a driver.
#[test]
#[cfg(feature = "cuda")]
fn cuda_with_no_driver_is_an_error() {
    let mut bench = allfold("bench all-reduce --device cuda");
    assert_fails(&output_of(bench.env("CUDA_VISIBLE_DEVICES", "")), 1, "CUDA driver");
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_device_that_is_not_built_in_is_an_error() {
    assert_fails(
        &output_of(&mut allfold("bench all-reduce --device cuda")),
        1,
        "cuda back end is not in this build",
    );
}

#[test]
#[cfg(feature = "wgpu")]
fn wgpu_buffers_are_checked_with_the_adapters_full_features() {
    // A device with the default features cannot reduce f64.
    let doubles = rows("all-reduce --ranks 2 --device wgpu -d f64 --sizes 8,300K");
    assert_eq!(column(&doubles, "count"), json!([1, 38400]));
    rows("all-gather-v --ranks 3 --device wgpu -d u8 --sizes 7");
    let no_adapter = output_of(allfold("bench barrier --device wgpu").env("WGPU_BACKEND", "noop"));
    assert_fails(&no_adapter, 1, "wgpu found no adapter");
}

#[test]
fn compressed_calls_are_checked_against_their_bound() {
    for (flags, codec) in [
        ("all-reduce --compress int8", "int8"),
        ("all-reduce --compress BF16 -o avg -d f16", "bf16"),
        ("reduce-scatter --compress int8 -d bf16", "int8"),
    ] {
        let rows = rows(&format!("{flags} --ranks 3 --transport tcp --sizes 12,120000"));
        assert_eq!(column(&rows, "compress"), json!([codec, codec]));
    }
    let refused = |flags: &str| output_of(&mut allfold(&format!("bench all-reduce -n 2 --sizes 8 {flags}")));
    assert_fails(&refused("--compress int8 -o max"), 1, "not max");
    assert_fails(&refused("--compress int4"), 2, "bf16 and int8");
}
