//! `allfold tune`, and jobs that load its profiles.
#![cfg(target_os = "linux")]

mod support;

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Output},
    thread,
};

use allfold::{Algorithm, Communicator, ErrorKind, Host, ReduceOp};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};
use support::{ALLFOLD, Running, allfold, assert_fails, collect, output_of, success};
use tempfile::{TempDir, tempdir};

const QUICK: &str = "--max-size 1K --rounds 1";
const TREE: &str = "version = 1\n[all-reduce]\nfrom 1024 = tree\n[end]\n";

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn within(folder: impl AsRef<Path>, arguments: &str) -> Command {
    let mut command = allfold(arguments);
    command.current_dir(folder);
    command
}

/// Runs `allfold ARGUMENTS` as each rank of a job, with the variables of the shell words `settings`.
fn job(folder: &TempDir, ranks: usize, settings: &str, arguments: &str) -> Output {
    let script = format!("{settings} exec \"$0\" {arguments}");
    output_of(within(folder, &format!("run --ranks {ranks} -- sh -c")).args([&script, ALLFOLD]))
}

fn bench(folder: &TempDir, ranks: usize, settings: &str) -> Output {
    job(folder, ranks, settings, "bench all-reduce --sizes 1K --iters 1 --json")
}

#[test]
fn a_profile_serves_jobs_like_its_own_and_no_others() {
    let folder = folder_with(&[("old", "damaged")]);
    symlink("old", folder.path().join("allfold.profile")).unwrap();
    let terminal =
        File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
    unlockpt(&terminal).unwrap();
    let screen =
        ioctl_tiocgptpeer(&terminal, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    let shown = collect(Some(terminal));
    let tune = format!("tune --ranks 2 {QUICK}");
    let running = Running::start(
        within(&folder, &tune).envs([("ALLFOLD_PROFILE", "old"), ("TERM", "xterm")]).stderr(screen),
    );
    let (status, shown) = (running.finish().status, String::from_utf8(shown()).unwrap());
    assert!(status.success() && shown.contains('░') && shown.contains("ALLFOLD_PROFILE="), "{shown}");
    assert!(fs::read_to_string(folder.path().join("old")).unwrap().contains("\nhosts = 2\n"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);

    let profile = "ALLFOLD_PROFILE=allfold.profile";
    success(bench(&folder, 2, profile));
    success(bench(&folder, 1, profile));
    assert_fails(
        &bench(&folder, 3, profile),
        1,
        "another topology: it has hosts = 2 (2 ranks on 1 host), but this job has hosts = 3 (3 ranks on 1 host)",
    );
    let over_quic = bench(&folder, 2, &format!("{profile} ALLFOLD_TRANSPORT=quic"));
    assert_fails(&over_quic, 1, "this job has within_host = network");
}

#[test]
fn a_profile_that_was_tuned_over_quic_serves_the_default_link() {
    let folder = folder_with(&[("old", "version = 1\n[topology]\nhosts = 1 x 2\nnetwork = quic\n[end]\n")]);
    let settings = "ALLFOLD_PROFILE=old ALLFOLD_HOST=$RANK";
    assert!(success(bench(&folder, 2, settings)).contains("\"tls\""));
    assert_fails(&bench(&folder, 2, &format!("{settings} ALLFOLD_TRANSPORT=tcp")), 1, "has network = tcp");
}

#[test]
fn several_hosts_and_shared_cores_are_found() {
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu());
    sched_setaffinity(None, &one_core).unwrap();
    let folder = folder_with(&[]);
    let tune = format!("tune {QUICK} --collectives barrier -o -");
    let profile = success(job(&folder, 3, "ALLFOLD_HOST=$((RANK / 2))", &tune));
    let topology = "hosts = 2, 1\nwithin_host = shared-memory\nnetwork = tls\nshared_cores = 1\n";
    assert!(profile.contains(topology), "{profile}");

    fs::write(folder.path().join("saved"), profile).unwrap();
    let plan = success(output_of(&mut within(&folder, "plan barrier --profile saved")));
    assert!(plan.starts_with("barrier, 3 ranks on 2 hosts of 1 core\n"), "{plan}");
    let other = success(output_of(&mut within(&folder, "plan barrier --profile saved --ranks 4")));
    assert!(
        other.contains("it has hosts = 2, 1 (3 ranks on 2 hosts), not 4 (4 ranks on 1 host)."),
        "{other}"
    );
}

#[test]
fn a_rule_reaches_the_job_and_the_plan_however_each_copy_is_laid_out() {
    let folder = folder_with(&[("0", TREE), ("1", &TREE.to_uppercase().replace('\n', " # mine\r\n"))]);
    assert!(success(bench(&folder, 2, "ALLFOLD_PROFILE=$RANK")).contains(r#""algorithm":"tree""#));
    assert!(!success(bench(&folder, 2, "ALLFOLD_PROFILE=")).contains("tree"));
    let plan = success(output_of(within(&folder, "plan all-reduce --size 1K").env("ALLFOLD_PROFILE", "0")));
    assert!(plan.contains("A rule of the profile puts tree") && plan.contains("\n> tree"), "{plan}");
}

#[test]
fn the_builder_loads_a_profile() {
    let folder = folder_with(&[("tree", TREE)]);
    let connect = |name| Communicator::builder().profile(folder.path().join(name)).connect_local(3);
    thread::scope(|scope| {
        for world in connect("tree").unwrap() {
            scope.spawn(move || {
                let mut values = [world.rank() as f32; 256];
                let stats = world.on(&Host).all_reduce(&mut values, ReduceOp::Sum).unwrap();
                assert_eq!((stats.algorithm, values), (Algorithm::Tree, [3.0; 256]));
            });
        }
    });
    let error = connect("absent").unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains("absent\": No such file"),
        "{error}"
    );
}

#[test]
fn ranks_with_different_or_damaged_profiles_are_told() {
    let folder = folder_with(&[("0", TREE), ("1", &TREE.replace("tree", "ring")), ("cut", &TREE[..24])]);
    assert_fails(&bench(&folder, 2, "ALLFOLD_PROFILE=$RANK"), 1, "the profiles of ranks 0 and 1 differ");
    let only_one = bench(&folder, 2, "ALLFOLD_PROFILE=${RANK#0}");
    assert_fails(&only_one, 1, "rank 1 has a profile but rank 0 has none");
    assert_fails(
        &bench(&folder, 2, "ALLFOLD_PROFILE=cut"),
        1,
        "cannot use the profile \"cut\": it is cut short",
    );
}

#[test]
fn a_failed_run_leaves_the_old_file() {
    let folder = folder_with(&[("allfold.profile", TREE)]);
    for (arguments, cause) in [
        ("tune", "one rank has nothing to measure"),
        ("tune --ranks 2 --max-size 8", "--max-size must be 1024 or more"),
        ("tune --ranks 2 -o absent/file", "cannot write \"absent/file\""),
        ("tune --ranks 2 -o .", "it is not a regular file"),
    ] {
        assert_fails(&output_of(&mut within(&folder, arguments)), 1, cause);
    }
    // Ranks that measure different sizes fail only once they have begun.
    assert_fails(&job(&folder, 2, "", "tune --rounds 1 --max-size $((RANK + 1))K"), 1, "called all_reduce");
    assert_eq!(fs::read_to_string(folder.path().join("allfold.profile")).unwrap(), TREE);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
