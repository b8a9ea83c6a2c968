//! `allfold run --restart`, with shell scripts as ranks.
#![cfg(target_os = "linux")]

mod support;

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::{Command, Output, Stdio},
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use support::{
    Running, allfold, assert_fails, launched_by, output_of, script, sorted_lines, state, success, wait_until,
};
use tempfile::TempDir;

/// Sets `$try` to the number of this process among its rank's, from 1. `await` waits for a file,
/// and `publish` writes one in one step.
const PRELUDE: &str = r#"echo >> tries$RANK; try=$(wc -l < tries$RANK)
await() { until [ -e $1 ]; do sleep 0.01; done; }
publish() { file=$1; shift; echo "$@" > new$$; mv new$$ $file; }
"#;

/// The working and temporary folder of a job.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn job(&self, options: &str, ranks: &str) -> Command {
        let mut command = script(&format!("--restart {options}"), &format!("{PRELUDE}{ranks}"));
        command.current_dir(&self.0).env("TMPDIR", self.0.path());
        command
    }

    /// Waits for a file.
    fn read(&self, name: &str) -> String {
        let path = self.0.path().join(name);
        wait_until(&format!("{name} exists"), || path.exists());
        fs::read_to_string(path).unwrap().trim().to_owned()
    }

    fn create(&self, name: &str) {
        fs::write(self.0.path().join(name), "").unwrap();
    }

    /// Waits until the processes that a file lists have ended.
    fn assert_ended(&self, name: &str) {
        for pid in self.read(name).split_whitespace() {
            wait_until("a process ends", || matches!(state(pid.parse().unwrap()), None | Some('Z')));
        }
    }
}

fn errors(output: &Output) -> &str {
    str::from_utf8(&output.stderr).unwrap()
}

#[test]
fn replacements_get_the_same_place_even_if_all_ranks_are_down() {
    let ranks = "echo $RANK $(env | grep -v WAITING_FILE | sort) $(grep Cpus_allowed_list /proc/self/status)
        printf try$try >&2; [ $try = 3 ] || exit 7";
    let options = "--ranks 2 --bind --nodes 2 --node-rank 1 --master localhost:1";
    let output = output_of(&mut Folder::new().job(options, ranks));
    let count = |end: &str| errors(&output).lines().filter(|line| line.ends_with(end)).count();
    assert_eq!(count("exited with status 7; restart 1 of 10 in 100ms"), 2);
    assert_eq!(count("exited with status 7; restart 2 of 10 in 200ms"), 2);
    assert_eq!(["try1", "try2", "try3", ""].map(count), [2, 2, 2, 10]);
    let printed = success(output);
    let lines = sorted_lines(&printed);
    assert_eq!(lines, [[lines[0]; 3], [lines[3]; 3]].concat());
    assert!(lines[0].starts_with("2 ") && lines[3].starts_with("3 "));
}

#[test]
fn a_rank_is_restarted_after_the_others_have_finished() {
    let folder = Folder::new();
    let ranks =
        "[ $RANK = 0 ] && { publish 0 $$; exit; }; await go; [ $try = 2 ] || kill -KILL $$; echo done";
    let job = Running::start(&mut folder.job("--ranks 2", ranks));
    folder.assert_ended("0");
    folder.create("go");
    let output = job.finish();
    assert_fails(&output, 0, "was killed by signal 9 (SIGKILL); restart 1 of 10");
    assert_eq!(success(output), "done\n");
}

#[test]
fn a_rank_past_its_limit_has_failed() {
    let ranks = "[ $RANK = 0 ] && exec sleep 100; echo $try; exit 7";
    let output = output_of(&mut Folder::new().job("--ranks 2 --max-restarts 2", ranks));
    assert_fails(&output, 7, "exited with status 7; it has no restarts left\n");
    assert_eq!(output.stdout, b"1\n2\n3\n");

    let output = output_of(&mut Folder::new().job("--ranks 2 --min-ranks 1 --max-restarts 1", "exit $RANK"));
    assert_fails(&output, 0, "it has no restarts left; the job goes on\n");
}

#[test]
fn a_replacement_that_cannot_start_is_one_more_failure() {
    let folder = TempDir::new().unwrap();
    symlink("/bin/sh", folder.path().join("sh")).unwrap();
    let mut command = allfold("run --restart --max-restarts 2 --ranks 1 -- ./sh -c");
    let output = output_of(command.arg("rm sh; exit 1").current_dir(&folder));
    assert_fails(&output, 127, "(os error 2); restart 2 of 2");
}

#[test]
fn rank_0_reads_on_where_it_stopped() {
    let folder = Folder::new();
    let mut job = Running::start(
        folder.job("--ranks 1", "read line; echo $try$line; [ $try = 2 ]").stdin(Stdio::piped()),
    );
    job.0.stdin.take().unwrap().write_all(b"a\nb\n").unwrap();
    assert_eq!(success(job.finish()), "1a\n2b\n");
}

#[test]
fn no_rank_is_restarted_for_output_that_nobody_reads() {
    let mut job = Running::start(&mut allfold("run --restart --ranks 1 -- yes"));
    job.0.stdout = None;
    let output = job.finish();
    assert_fails(&output, 141, "SIGPIPE");
    assert!(!errors(&output).contains("restart"));
}

#[test]
fn a_signal_cancels_pending_restarts() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let folder = Folder::new();
        let mut job = Running::start(&mut folder.job("--ranks 2 --max-restarts 1000", "exit 1"));
        let stderr = BufReader::new(job.0.stderr.take().unwrap());
        let reader = thread::spawn(|| {
            let mut lines = stderr.lines();
            (lines.next().unwrap().unwrap(), lines)
        });
        wait_until("a restart is planned", || reader.is_finished());
        let (line, _still_open) = reader.join().unwrap();
        assert!(line.contains("restart 1 of 1000"), "{line}");
        kill_process(Pid::from_child(&job.0), signal).unwrap();
        assert_eq!(job.finish().status.code(), Some(status));
    }
}

#[test]
fn nothing_outlives_its_rank_or_the_launcher() {
    for (signal, status) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let folder = Folder::new();
        let ranks = "sleep 100 & publish $try $$ $!; [ $try = 2 ] && wait";
        let job = Running::start(&mut folder.job("--ranks 1", ranks));
        folder.read("2");
        folder.assert_ended("1");
        kill_process(Pid::from_child(&job.0), signal).unwrap();
        assert_eq!(job.finish().status.code(), status);
        folder.assert_ended("2");
    }
}

#[test]
fn descriptors_threads_and_children_stay_flat() {
    // Each process leaves one behind that is out of reach and holds its pipes, until the input ends.
    let ranks = "exec 3<&0; setsid sh -c \"touch left$try; exec cat\" <&3 & await left$try; await go$try
        [ $try = 5 ]";
    let folder = Folder::new();
    let job = Running::start(folder.job("--ranks 1", ranks).stdin(Stdio::piped()));
    let pid = job.0.id();
    let entries = |name| fs::read_dir(format!("/proc/{pid}/{name}")).unwrap().count();
    let is_child =
        |stat: &String| stat.rsplit(") ").next().unwrap().split(' ').nth(1) == Some(&pid.to_string());
    let children = || {
        let stats = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path().join("stat"));
        stats.flat_map(fs::read_to_string).filter(is_child).count()
    };
    folder.read("left1");
    let (descriptors, threads) = (entries("fd"), entries("task"));
    (1..5).for_each(|attempt| folder.create(&format!("go{attempt}")));
    folder.read("left5");
    wait_until("old pipes are closed", || entries("fd") <= descriptors);
    // The children are the rank and its guard.
    assert_eq!((entries("task"), children()), (threads, 2));
    folder.create("go5");
    success(job.finish());
}

#[test]
fn replacements_may_outnumber_the_soft_limit_on_open_files_and_still_inherit_it() {
    let folder = TempDir::new().unwrap();
    // All stay until the last has started, so that there are more pipes to poll than the limit.
    let run = "run --restart -n 60 sh -c 'ulimit -Sn; [ -e $RANK ] || { : > $RANK; exit 1; }
        : > again$RANK; until set -- again*; [ $# = 60 ]; do sleep 0.2; done'";
    let output = output_of(launched_by("ulimit -Sn 32 && exec", run).current_dir(&folder));
    assert_eq!(success(output), "32\n".repeat(120));
}

#[test]
fn each_process_has_its_own_waiting_file_in_a_private_folder() {
    let folder = Folder::new();
    let ranks = "echo $ALLFOLD_WAITING_FILE; publish path $ALLFOLD_WAITING_FILE; await go; [ $try = 2 ]";
    let job = Running::start(&mut folder.job("--ranks 2", ranks));
    let private = Path::new(&folder.read("path")).parent().unwrap().to_owned();
    assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    folder.create("go");
    assert_eq!(success(job.finish()).lines().collect::<BTreeSet<_>>().len(), 4);
    assert!(!private.exists());
    assert_eq!(success(output_of(&mut script("--ranks 1", "echo $ALLFOLD_WAITING_FILE"))), "\n");
}

#[test]
fn a_replacement_that_waits_for_a_finished_job_is_ended() {
    // Rank 2 works on after rank 0 has succeeded, and rank 1 starts to wait before or after that.
    for (before, after) in [("", "await waits"), ("await done; sleep 0.2", "")] {
        let ranks = format!(
            "case $RANK$try in
            11) exit 1;;
            12) {before}
                touch $ALLFOLD_WAITING_FILE; publish waits $$; exec sleep 100;;
            21) {after}
                sleep 0.3; echo worked; touch done;;
            esac"
        );
        let folder = Folder::new();
        let output = output_of(&mut folder.job("--ranks 3", &ranks));
        assert_fails(&output, 0, "allfold: the job is over; ending rank 1, still waiting to join it\n");
        assert_eq!(errors(&output).lines().count(), 2);
        assert_eq!(success(output), "worked\n");
    }
}

#[test]
fn a_failed_wait_counts_only_until_a_rank_has_succeeded() {
    let ranks = "touch $ALLFOLD_WAITING_FILE; sleep 0.2; exit 7";
    assert_fails(
        &output_of(&mut Folder::new().job("--ranks 1 --max-restarts 1", ranks)),
        7,
        "restart 1 of 1",
    );

    // Rank 2 keeps the job going, so that the launcher does not end rank 1 first.
    let ranks = "case $RANK$try in
        01) publish 0 $$;;
        11) exit 1;;
        12) await go1; touch $ALLFOLD_WAITING_FILE; publish 1 $$; exit 7;;
        21) await go2;;
        esac";
    let folder = Folder::new();
    let job = Running::start(&mut folder.job("--ranks 3", ranks));
    for (ended, next) in [("0", "go1"), ("1", "go2")] {
        folder.assert_ended(ended);
        folder.create(next);
    }
    let output = job.finish();
    assert_fails(&output, 0, "exited with status 7 while waiting to join a job that is over\n");
    assert_eq!(errors(&output).lines().count(), 2);
}

#[test]
fn wrong_settings_are_explained() {
    assert_fails(&output_of(&mut allfold("run --max-restarts 3 --ranks 1 -- true")), 2, "--restart");
    assert_fails(&output_of(&mut allfold("run --restart --max-restarts x -n 1 true")), 2, "--max-restarts");
    assert_fails(&output_of(allfold("run --restart -n 1 true").env("TMPDIR", "/absent")), 1, "TMPDIR");
}
