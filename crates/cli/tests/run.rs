//! `allfold run`, with shell scripts as ranks.
#![cfg(target_os = "linux")]

mod support;

use std::{collections::BTreeSet, fs, io::Write, process::Stdio};

use rustix::{
    io::ioctl_fionread,
    process::{Pid, Signal, kill_process},
};
use support::{
    Running, allfold, assert_fails, launched_by, output_of, script, sorted_lines, state, success, wait_until,
};
use tempfile::TempDir;

/// Starts a grandchild, leaves both process numbers in the file `$RANK`, and waits.
const LINGER: &str = "sleep 100 & echo $$ $! > new$RANK; mv new$RANK $RANK; wait";

/// A job of two ranks that have each run `prelude` and reached the end of [`LINGER`].
struct Lingering {
    launcher: Running,
    /// Rank 0, its child, rank 1, its child.
    processes: Vec<i32>,
    _folder: TempDir,
}

impl Lingering {
    fn start(prelude: &str) -> Self {
        Self::start_under("", prelude)
    }

    /// The same, with each rank's shell started by the command `wrapper`.
    fn start_under(wrapper: &str, prelude: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut command = allfold(&format!("run --ranks 2 -- {wrapper} sh -c"));
        let launcher = Running::start(command.arg(format!("{prelude}\n{LINGER}")).current_dir(&folder));
        let files = ["0", "1"].map(|rank| folder.path().join(rank));
        wait_until("the ranks start", || files.iter().all(|file| file.exists()));
        let numbers = files.map(|file| fs::read_to_string(file).unwrap()).concat();
        let processes = numbers.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
        Self { launcher, processes, _folder: folder }
    }

    fn signal_launcher(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.launcher.0), signal).unwrap();
    }

    /// The launcher's output, once it and every process of the job have gone.
    fn finish(self) -> std::process::Output {
        let output = self.launcher.finish();
        wait_until("the job has gone", || {
            self.processes.iter().all(|pid| matches!(state(*pid), None | Some('Z')))
        });
        output
    }
}

#[test]
fn gloo_is_replaced_only_with_the_flag() {
    for (flag, value) in [("", "unset"), ("--replace-gloo", "1")] {
        let mut command = allfold(&format!("run --ranks 2 {flag} -- sh -c"));
        let printed = success(output_of(command.arg("echo ${ALLFOLD_REPLACE_GLOO-unset}")));
        assert_eq!(printed.lines().collect::<Vec<_>>(), [value; 2]);
    }
}

#[test]
fn ranks_get_their_numbers_and_one_rendezvous() {
    let ranks =
        success(output_of(&mut script("--ranks 3", "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR")));
    assert_eq!(sorted_lines(&ranks), ["0 0 3 127.0.0.1", "1 1 3 127.0.0.1", "2 2 3 127.0.0.1"]);

    let shared = success(output_of(&mut script("--ranks 2", "echo $MASTER_PORT $ALLFOLD_SECRET")));
    let lines = sorted_lines(&shared);
    assert_eq!(lines[0], lines[1]);
    assert!(lines[0].split_once(' ').unwrap().1.len() >= 16);
}

#[test]
fn a_secret_that_is_set_wins() {
    let mut command = script("--ranks 1", "echo $ALLFOLD_SECRET");
    assert_eq!(
        success(output_of(command.env("ALLFOLD_SECRET", "my own long secret"))),
        "my own long secret\n"
    );
}

#[test]
fn jobs_that_run_at_once_have_their_own_ports_and_secrets() {
    let folder = TempDir::new().unwrap();
    let mut command = script("--ranks 1", "echo $MASTER_PORT $ALLFOLD_SECRET; touch $$; cat");
    command.current_dir(&folder).stdin(Stdio::piped());
    let mut jobs: Vec<_> = (0..20).map(|_| Running::start(&mut command)).collect();
    wait_until("all jobs run", || fs::read_dir(&folder).unwrap().count() == 20);
    jobs.iter_mut().for_each(|job| job.0.stdin = None);
    let printed: String = jobs.into_iter().map(|job| success(job.finish())).collect();
    assert_eq!(printed.split_whitespace().collect::<BTreeSet<_>>().len(), 40);
}

#[test]
fn bound_ranks_get_one_allowed_core_each() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let printed =
        success(output_of(&mut script("--ranks 3 --bind", "grep Cpus_allowed_list /proc/self/status")));
    let core = |line: &str| line.split_whitespace().last().unwrap().parse().expect("one core, not a list");
    let cores: BTreeSet<usize> = printed.lines().map(core).collect();
    assert_eq!(cores.len(), allowed.count().min(3) as usize);
    assert!(cores.iter().all(|core| allowed.is_set(*core)));
}

#[test]
fn only_rank_0_reads_the_input() {
    let mut job = Running::start(script("--ranks 2", "echo $RANK:$(cat)").stdin(Stdio::piped()));
    job.0.stdin.take().unwrap().write_all(b"hello").unwrap();
    assert_eq!(sorted_lines(&success(job.finish())), ["0:hello", "1:"]);
}

#[test]
fn lines_stay_whole_however_they_are_written() {
    let pieces = "for i in 1 2 3; do head -c 100000 /dev/zero | tr '\\0' $RANK; sleep 0.01; done; echo";
    let printed = success(output_of(&mut script("--ranks 3", pieces)));
    assert!(sorted_lines(&printed) == ["0", "1", "2"].map(|rank| rank.repeat(300_000)));
}

#[test]
fn any_bytes_and_an_unfinished_line_are_passed_on() {
    let output = output_of(&mut script("--ranks 2", r"printf 'a\377b'; printf oops >&2"));
    assert_eq!(output.stdout, b"a\xffb\na\xffb\n");
    assert_eq!(output.stderr, b"oops\noops\n");
}

#[test]
fn a_closed_output_pipe_reaches_the_ranks() {
    let mut job = Running::start(&mut allfold("run --ranks 2 -- yes"));
    job.0.stdout = None;
    assert_fails(&job.finish(), 141, "SIGPIPE");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let full = fs::File::create("/dev/full").unwrap();
    assert_fails(&output_of(allfold("run --ranks 1 -- echo hello").stdout(full)), 1, "cannot pass on");
}

#[test]
fn the_first_failure_sets_the_status_and_the_others_may_still_speak() {
    let ranks = "[ $RANK = 1 ] && exit 7; sleep 0.3; echo lost my peer >&2; exit 1";
    let output = output_of(&mut script("--ranks 2", ranks));
    assert_fails(&output, 7, "lost my peer\nallfold: rank 1 (pid ");
    assert_fails(&output, 7, "exited with status 7");
}

#[test]
fn a_culprit_that_exits_after_its_victims_sets_the_status() {
    let output = output_of(&mut script("--ranks 3", "[ $RANK = 1 ] || exit 1; sleep 0.1; exit 3"));
    assert_fails(&output, 3, "allfold: rank 1 (pid ");
    assert_fails(&output, 3, "exited with status 3");
    assert_fails(&output_of(&mut script("--ranks 3", "exit 1")), 1, "failed too\n");
}

#[test]
fn a_killed_rank_ends_the_others_even_if_they_ignore_sigterm() {
    let job = Lingering::start("trap '' TERM");
    kill_process(Pid::from_raw(job.processes[2]).unwrap(), Signal::KILL).unwrap();
    let words = format!("rank 1 (pid {}) was killed by signal 9 (SIGKILL)", job.processes[2]);
    assert_fails(&job.finish(), 137, &words);
}

#[test]
fn ctrl_c_and_sigterm_reach_every_rank() {
    for (signal, name, status) in [(Signal::INT, "INT", 130), (Signal::TERM, "TERM", 143)] {
        let job = Lingering::start(&format!("trap 'echo $RANK saved; exit' {name}"));
        job.signal_launcher(signal);
        let output = job.finish();
        assert_eq!(output.status.code(), Some(status));
        assert_eq!(sorted_lines(str::from_utf8(&output.stdout).unwrap()), ["0 saved", "1 saved"]);
    }
}

#[test]
fn ctrl_z_stops_the_ranks_until_the_launcher_continues() {
    let job = Lingering::start("");
    let launcher = job.launcher.0.id() as i32;
    for (signal, expected) in [(Signal::TSTP, 'T'), (Signal::CONT, 'S')] {
        job.signal_launcher(signal);
        wait_until("all follow", || {
            job.processes.iter().chain([&launcher]).all(|pid| state(*pid) == Some(expected))
        });
    }
}

#[test]
fn killing_the_launcher_leaves_no_orphans() {
    let job = Lingering::start("trap '' HUP INT TERM");
    job.signal_launcher(Signal::KILL);
    assert_eq!(job.finish().status.code(), None);
}

#[test]
fn ranks_that_lead_their_own_process_groups_end_with_the_job() {
    for (signal, status) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let job = Lingering::start_under("timeout 100", "");
        job.signal_launcher(signal);
        assert_eq!(job.finish().status.code(), status);
    }
}

#[test]
fn a_process_that_leaves_the_job_with_its_pipes_cannot_hang_it() {
    // `cat` ends when the test drops the launcher's input, which is after the launcher has ended.
    let escape = "exec 3<&0; setsid cat <&3 & echo done";
    let job = Running::start(script("--ranks 1", escape).stdin(Stdio::piped()));
    assert_eq!(success(job.finish()), "done\n");
}

#[test]
fn ranks_may_outnumber_the_soft_limit_on_open_files_and_still_inherit_it() {
    for (soft, ranks) in [(1024, 512), (32, 100)] {
        let run = format!("run -n {ranks} sh -c 'echo $RANK; ulimit -Sn >&2'");
        let output = output_of(&mut launched_by(&format!("ulimit -Sn {soft} && exec"), &run));
        assert_eq!(String::from_utf8_lossy(&output.stderr), format!("{soft}\n").repeat(ranks));
        let printed: BTreeSet<usize> = success(output).lines().map(|rank| rank.parse().unwrap()).collect();
        assert!(printed.into_iter().eq(0..ranks));
    }
}

#[test]
fn too_low_a_hard_limit_is_named_before_any_rank_starts() {
    let output = output_of(&mut launched_by("ulimit -n 100 && exec", "run -n 41 echo started"));
    assert_fails(&output, 1, "41 ranks need 102 open files in the launcher, but the hard limit");
    assert_eq!(output.stdout, b"");
}

#[test]
fn the_launcher_has_the_same_threads_for_any_number_of_ranks() {
    let threads = |ranks| {
        let job = Running::start(&mut script(&format!("--ranks {ranks}"), "echo; echo >&2; exec sleep 100"));
        let (stdout, stderr) = (job.0.stdout.as_ref().unwrap(), job.0.stderr.as_ref().unwrap());
        wait_until("all have written", || [ioctl_fionread(stdout), ioctl_fionread(stderr)] == [Ok(ranks); 2]);
        fs::read_dir(format!("/proc/{}/task", job.0.id())).unwrap().count()
    };
    assert_eq!(threads(64), threads(1));
}

#[test]
fn ranks_are_watched_whatever_the_parent_did_with_sigchld() {
    for parent in ["env --block-signal=CHLD", "env --ignore-signal=CHLD"] {
        let output = output_of(&mut launched_by(&format!("exec {parent}"), "run -n 2 sh -c 'exit $RANK'"));
        assert_fails(&output, 1, "exited with status 1");
    }
}

#[test]
fn wrong_command_lines_are_explained() {
    assert_fails(&output_of(&mut allfold("run --ranks 2 -- ./absent")), 127, r#"cannot start "./absent""#);
    assert_fails(&output_of(&mut allfold("run --ranks 2 -- /dev/null")), 126, "Permission denied");
    assert_fails(&output_of(&mut allfold("run --ranks 0 -- true")), 2, "from 1 to");
    assert_fails(&output_of(&mut allfold("run --ranks 2")), 2, "PROGRAM");
}

#[test]
fn with_min_ranks_the_others_outlive_a_failure() {
    // Longer than a failed job's ranks are given.
    let ranks = "[ $RANK = 0 ] && kill -KILL $$; sleep 1.5; echo $RANK";
    let output = output_of(&mut script("--ranks 3 --min-ranks 2", ranks));
    assert_fails(&output, 0, "was killed by signal 9 (SIGKILL); the job goes on");
    assert_eq!(sorted_lines(&success(output)), ["1", "2"]);
}

#[test]
fn one_failure_too_many_ends_the_job() {
    let ranks = "[ $RANK = 2 ] && exec sleep 100; exit 7";
    assert_fails(&output_of(&mut script("--ranks 3 --min-ranks 2", ranks)), 7, "exited with status 7\n");
    assert_fails(&output_of(&mut script("--ranks 2 --min-ranks 3", "")), 1, "there are only 2 ranks");
}

#[test]
fn the_log_shows_each_call_only_when_asked() {
    let log = |filter| {
        output_of(allfold("bench all-reduce --ranks 2 --sizes 8 --iters 1").env("ALLFOLD_LOG", filter))
    };
    assert_fails(&log("allfold=DEBUG"), 0, "call=all_reduce(f32, 2, sum)}");
    assert_fails(&log("debug"), 0, "call{rank=1 group=\"world\" number=0 ");
    assert!(!String::from_utf8_lossy(&log("warn").stderr).contains("call{"));
    assert_fails(&log("allfold=loud"), 1, "ALLFOLD_LOG is \"allfold=loud\"");
}
