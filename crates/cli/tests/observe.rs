//! The log, the stall warning, `allfold status` and `allfold report`, on jobs of real processes.

mod support;

use std::{
    env, fs,
    net::UdpSocket,
    path::{Path, PathBuf},
    process::{self, Command, Output},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    thread,
    time::Duration,
};

use allfold::{Communicator, FolderStore, Host, ReduceOp::Sum};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use support::{Running, allfold, assert_fails, output_of, state, success, wait_until};
use tempfile::TempDir;

const SECRET: &str = "the secret of this job, long enough to be taken for random";

/// Runs the current test as a job's ranks. In those, the first thing that the test does is [`as_rank`].
struct Job {
    launcher: Option<Running>,
    folder: TempDir,
    /// A loopback address of its own, and a port.
    address: (String, String),
}

/// In a rank, runs `body` with the job's folder, and exits.
fn as_rank(body: impl FnOnce(&Path)) {
    if let Some(folder) = env::var_os("ALLFOLD_TEST_FOLDER") {
        body(Path::new(&folder));
        process::exit(0);
    }
}

/// Three sums. Before a fourth, rank 2 computes until the test lets it go.
fn rank_2_falls_behind(world: Communicator, folder: &Path) {
    let sum = |label| world.on(&Host).label(label).all_reduce(&mut [1u32; 100], Sum).unwrap();
    (0..3).for_each(|_| _ = sum(""));
    if world.rank() == 2 {
        wait_until("the test lets it go", || folder.join("go").exists());
    }
    sum("<b>grads</b>");
}

fn join() -> Communicator {
    Communicator::from_env().unwrap()
}

impl Job {
    fn start(ranks: usize, variables: &[(&str, &str)]) -> Self {
        static JOBS: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = process::id().to_be_bytes();
        let host = format!("127.{}.{high}.{low}", 128 + JOBS.fetch_add(1, Relaxed));
        let port = UdpSocket::bind((&*host, 0)).unwrap().local_addr().unwrap().port().to_string();
        let folder = tempfile::tempdir().unwrap();
        let mut command = allfold(&format!("run --ranks {ranks} --master {host}:{port} --"));
        command.arg(env::current_exe().unwrap()).args([
            thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
        ]);
        command.env("ALLFOLD_TEST_FOLDER", folder.path()).env("ALLFOLD_LIVENESS", "60s");
        command.env("ALLFOLD_TRACE", folder.path().join("trace")).envs(variables.iter().copied());
        command.stderr(fs::File::create(folder.path().join("stderr")).unwrap());
        Self { launcher: Some(Running::start(&mut command)), folder, address: (host, port) }
    }

    /// `allfold status` as its user would run it on this host.
    fn status(&self, flags: &str) -> Command {
        allfold(&format!("status --pid {} {flags}", self.launcher.as_ref().unwrap().0.id()))
    }

    /// The same by address. In another spelling it is not found on this host, and is asked over the network.
    fn status_at(&self, is_remote: bool, secret: &str, flags: &str) -> Command {
        let (mut command, (host, port)) = (allfold(&format!("status {flags}")), &self.address);
        command.env("MASTER_ADDR", if is_remote { format!("::ffff:{host}") } else { host.clone() });
        command.env("MASTER_PORT", port).env("ALLFOLD_SECRET", secret);
        command
    }

    /// Waits until the ranks have these `states`.
    fn status_once(&self, states: &[&str], command: impl Fn() -> Command) -> Value {
        let mut status = Value::Null;
        wait_until("the status is as expected", || {
            status = serde_json::from_slice(&output_of(&mut command()).stdout).unwrap_or_default();
            let ranks = status["ranks"].as_array().into_iter().flatten();
            // A rank may still be in the call before.
            let is_settled = ranks.clone().all(|rank| rank["state"] != "in_call" || rank["number"] == 3);
            is_settled
                && ranks.map(|rank| &rank["state"]).eq(states)
                && status["holdups"][0].to_string().contains("grads")
        });
        status
    }

    fn wait_for_rank_2(&self) -> Value {
        self.status_once(&["in_call", "in_call", "between_calls", "in_call"], || self.status("--json"))
    }

    fn stderr(&self) -> String {
        fs::read_to_string(self.folder.path().join("stderr")).unwrap()
    }

    fn trace(&self) -> PathBuf {
        self.folder.path().join("trace")
    }

    fn end(&mut self) -> Output {
        fs::write(self.folder.path().join("go"), "").unwrap();
        self.launcher.take().unwrap().finish()
    }

    /// Lets it end well, and gives its standard error.
    fn finish(&mut self) -> String {
        assert!(self.end().status.success(), "{}", self.stderr());
        self.stderr()
    }
}

fn signal(rank: &Value, signal: Signal) {
    let pid = rank["pid"].as_i64().unwrap() as i32;
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    if signal == Signal::STOP {
        wait_until("it has stopped", || state(pid) == Some('T'));
    }
}

fn report(folder: &Path) -> Value {
    let text = success(output_of(allfold("report --json").arg(folder)));
    assert_eq!(text.lines().count(), 1);
    serde_json::from_str(&text).unwrap()
}

#[test]
fn status_shows_who_is_behind_over_every_link() {
    as_rank(|folder| rank_2_falls_behind(join(), folder));
    for link in ["shm", "tls", "quic", "tcp"] {
        let mut job = Job::start(4, &[("ALLFOLD_TRANSPORT", link), ("ALLFOLD_HOST", "node7")]);
        let status = job.wait_for_rank_2();
        assert_eq!(status["behind"], json!([2]));
        let [waiting, late] = [0, 2].map(|rank| &status["ranks"][rank]);
        assert_eq!(
            (&waiting["number"], &late["number"], &late["host"]),
            (&json!(3), &json!(2), &json!("node7"))
        );
        assert_eq!(
            (&late["links"][0]["kind"], &late["links"][0]["peers"]),
            (&json!(link), &json!([0, 1, 3]))
        );
        assert!(waiting["age_s"].as_f64() > Some(0.0) && late["bytes_sent"].as_u64() >= Some(1200));

        let text = success(output_of(&mut job.status("--timeout 60s")));
        assert!(text.contains("Behind: rank 2\n") && text.contains("\n0-1, 3  node7"), "{text}");
        assert_eq!(job.finish(), "");
    }
}

#[test]
fn only_a_holder_of_the_secret_is_answered() {
    as_rank(|folder| {
        let is_growable = env::var("GROWABLE").unwrap() == "yes";
        rank_2_falls_behind(Communicator::builder().growable(is_growable).connect().unwrap(), folder);
    });
    for growable in ["no", "yes"] {
        let mut job = Job::start(4, &[("ALLFOLD_SECRET", SECRET), ("GROWABLE", growable)]);
        job.wait_for_rank_2();
        for is_remote in [false, true] {
            let status = success(output_of(&mut job.status_at(is_remote, SECRET, "--json --timeout 60s")));
            let status: Value = serde_json::from_str(&status).unwrap();
            assert_eq!((&status["behind"], status["command"].is_null()), (&json!([2]), is_remote));
            for secret in ["", "the secret of some other job, as long"] {
                let output = output_of(&mut job.status_at(is_remote, secret, "--timeout 60s"));
                assert_fails(&output, 1, "wrong secret");
                assert!(output.stdout.is_empty());
            }
        }
        assert_eq!(job.finish(), "");
    }
}

#[test]
fn a_job_that_met_in_a_store_answers_while_rank_0_is_stopped() {
    as_rank(|folder| {
        let builder = Communicator::builder().store(FolderStore::new(folder.join("store")));
        rank_2_falls_behind(builder.connect().unwrap(), folder);
    });
    let mut job = Job::start(4, &[]);
    let before = job.wait_for_rank_2();
    signal(&before["ranks"][0], Signal::STOP);
    let status =
        job.status_once(&["no_answer", "in_call", "between_calls", "in_call"], || job.status("--json"));
    signal(&before["ranks"][0], Signal::CONT);
    assert_eq!(status["behind"], json!([0, 2]));
    assert!(status["ranks"][0]["location"].to_string().contains(&before["ranks"][0]["pid"].to_string()));
    assert_eq!(job.finish(), "");
}

#[test]
fn status_says_why_it_has_no_job() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port().to_string();
    let at = |pairs: &[(&str, &str)]| output_of(allfold("status --timeout 0.2").envs(pairs.iter().copied()));
    assert_fails(
        &at(&[("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)]),
        1,
        "no job answered at 127.0.0.1",
    );
    assert_fails(&at(&[("MASTER_ADDR", "127.0.0.1")]), 1, "MASTER_PORT is not");
    assert_fails(&at(&[("MASTER_PORT", "http")]), 1, "MASTER_PORT is \"http\"");
    assert_fails(&output_of(&mut allfold("status --pid 0")), 1, "no job of process 0");
}

#[test]
fn a_stall_is_one_line_for_the_job() {
    as_rank(|folder| {
        let world = join();
        // A slow start is not to be the stall.
        fs::write(folder.join(world.rank().to_string()), "").unwrap();
        wait_until("all have come", || (0..8).all(|rank| folder.join(rank.to_string()).exists()));
        rank_2_falls_behind(world, folder);
    });
    let mut job = Job::start(8, &[("ALLFOLD_WARN_AFTER", " 2S\n")]);
    wait_until("the warning comes", || job.stderr().contains("grads"));
    thread::sleep(Duration::from_secs(3));
    let stderr = job.finish();
    let [line] = Vec::from_iter(stderr.lines().filter(|line| line.contains("grads")))[..] else {
        panic!("{stderr}")
    };
    assert!(
        line.starts_with("allfold: warning: call 3 in group \"world\", all_reduce(u32, 100, sum)"),
        "{line}"
    );
    assert!(
        line.contains("rank 2 (last made call 2 in group \"world\", all_reduce(u32, 100, sum))"),
        "{line}"
    );
}

#[test]
fn a_warning_follows_the_waits_through_messages_and_groups() {
    as_rank(|folder| {
        let world = join();
        let pair = (world.rank() < 2).then(|| world.group("pair", &[0, 1]).unwrap());
        match world.rank() {
            1 => world.on(&Host).non_blocking().receive(vec![0u8], 2, 7).wait().map(drop).unwrap(),
            2 => {
                wait_until("the test lets it go", || folder.join("go").exists());
                world.on(&Host).send(&[1u8], 1, 7).unwrap();
            }
            _ => {}
        }
        pair.inspect(|pair| pair.barrier().unwrap());
    });
    let mut job = Job::start(3, &[("ALLFOLD_WARN_AFTER", "1")]);
    let says =
        |words: &[&str]| job.stderr().lines().any(|line| words.iter().all(|words| line.contains(words)));
    wait_until("the cause is named", || {
        says(&["receive(u8, 1, from rank 2, tag 7)", "for rank 2 (no collective yet)"])
    });
    wait_until("its effect is named", || {
        says(&["call 0 in group \"pair\"", "for rank 1 (itself waiting in receive("])
    });
    job.finish();
}

#[test]
fn a_trace_survives_sigkill_with_the_call_that_hung() {
    as_rank(|folder| rank_2_falls_behind(join(), folder));
    let mut job = Job::start(4, &[]);
    let status = job.wait_for_rank_2();
    for kind in [Signal::STOP, Signal::KILL] {
        (0..4).for_each(|rank| signal(&status["ranks"][rank], kind));
    }
    assert!(!job.end().status.success());

    let report = report(&job.trace());
    assert_eq!(Vec::from_iter((0..4).map(|rank| &report["ranks"][rank]["calls"])), [4, 4, 3, 4]);
    assert!(
        report["unfinished"][0].to_string().contains("On ranks 0-1, 3, this never ended: call 3"),
        "{report}"
    );
    assert_eq!((&report["calls"][0]["bytes"], &report["calls"][0]["count"]), (&json!(400), &json!(3)));
    let page = fs::read_to_string(job.trace().join("report.html")).unwrap();
    assert!(page.contains("&lt;b&gt;grads") && !page.contains("<b>"));
    let timeline: Value =
        serde_json::from_slice(&fs::read(job.trace().join("timeline.json")).unwrap()).unwrap();
    assert_eq!(
        timeline["traceEvents"].as_array().unwrap().iter().filter(|it| it["args"]["number"] == 3).count(),
        3
    );
}

#[test]
fn the_report_names_the_straggler_of_the_last_job() {
    as_rank(|_| {
        let (world, slow) = (join(), env::var("SLOW").unwrap());
        for _ in 0..20 {
            thread::sleep(Duration::from_millis(if world.rank().to_string() == slow { 100 } else { 0 }));
            world.on(&Host).all_reduce(&mut [1.0f32; 1000], Sum).unwrap();
        }
        let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
        world.on(&Host).send(&[1u8; 5], next, 0).unwrap();
        world.on(&Host).receive(&mut [0u8; 5], previous, 0).unwrap();
    });
    let folder = tempfile::tempdir().unwrap();
    for slow in [1, 2] {
        Job::start(3, &[("SLOW", &slow.to_string()), ("ALLFOLD_TRACE", folder.path().to_str().unwrap())])
            .finish();
        let report = report(folder.path());
        assert_eq!(report["straggler"], slow, "{report}");
        assert!(report["ranks"][0]["waiting_s"].as_f64() > report["ranks"][slow]["waiting_s"].as_f64());
        assert_eq!(
            (&report["calls"][1]["call"], &report["calls"][1]["count"]),
            (&json!("receive"), &json!(3))
        );
    }
    let text = success(output_of(allfold("report").arg(folder.path())));
    assert!(text.contains("Straggler: rank 2 ") && text.contains("The folder holds 1 more"), "{text}");
}

#[test]
fn bad_settings_and_folders_are_named() {
    let (folder, bench) = (tempfile::tempdir().unwrap(), || allfold("bench barrier --ranks 2 --iters 1"));
    let file = folder.path().join("a.trace");
    assert_fails(&output_of(allfold("report").arg(folder.path())), 1, "holds no trace");
    assert_fails(&output_of(allfold("report").arg(&file)), 1, "cannot read the folder");
    fs::write(&file, "allfold trace 99\n").unwrap();
    assert_fails(&output_of(allfold("report").arg(folder.path())), 1, "format version 99");
    assert_fails(&output_of(bench().env("ALLFOLD_TRACE", &file)), 1, "(ALLFOLD_TRACE)");
    assert_fails(&output_of(bench().env("ALLFOLD_WARN_AFTER", "soon")), 1, "ALLFOLD_WARN_AFTER is \"soon\"");
    assert_fails(&output_of(bench().env("ALLFOLD_LOG", "verbose")), 0, "ALLFOLD_LOG is \"verbose\"");
}

#[test]
fn the_log_gives_the_links_and_leaves_the_subscriber_to_the_program() {
    as_rank(|_| {
        let rank: usize = env::var("RANK").unwrap().parse().unwrap();
        let subscribe =
            || tracing_subscriber::fmt().without_time().with_ansi(false).with_writer(std::io::stderr).init();
        (rank == 0).then(subscribe);
        let world = Communicator::builder().host(format!("node{}", rank / 2)).connect().unwrap();
        (rank != 0).then(subscribe);
        world.barrier().unwrap();
    });
    let stderr = Job::start(3, &[("ALLFOLD_LOG", "Info ")]).finish();
    let count =
        |words: &[&str]| stderr.lines().filter(|line| words.iter().all(|it| line.contains(it))).count();
    let links = "shm to rank 1; tls to rank 2 (no shm: on another host)";
    assert_eq!(count(&["INFO allfold: rank 0: joined a world of 3 on node0", links]), 1, "{stderr}");
    assert_eq!(count(&["INFO allfold: joined", links, "rank=0"]), 1, "{stderr}");
    assert_eq!(count(&["rank 2: joined", "to ranks 0-1 (no shm: on another host"]), 1, "{stderr}");
}
