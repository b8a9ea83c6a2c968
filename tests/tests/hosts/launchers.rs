//! Real launchers, on one host with no settings and on two with the least that it takes.
//!
//! Each is looked for under Debian's name, unless a variable gives its path.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use allfold::Communicator;
use allfold_tests::processes::{Job, Notes, as_rank, checked_sum};

use crate::network::{Network, SECRET};

/// Joins twice, and reports where it is.
fn report(_: &Notes) {
    for _ in 0..2 {
        let world = Communicator::from_env().unwrap();
        checked_sum(&world, 100_000).unwrap();
        let sockets =
            Command::new("ss").args(["--udp", "--all", "--numeric", "--no-header"]).output().unwrap();
        let sockets = String::from_utf8(sockets.stdout).unwrap();
        let reach =
            if sockets.lines().all(|socket| socket.contains(" 127.0.0.1:")) { "loopback" } else { "all" };
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let place = format!("{}/{} of {} on {reach}", host.trim(), world.local_rank(), world.world_size());
        fs::write(env::home_dir().unwrap().join(format!("rank {}", world.rank())), place).unwrap();
        world.barrier().unwrap();
    }
}

const ON_ONE_HOST: [&str; 3] =
    ["host0/0 of 3 on loopback", "host0/1 of 3 on loopback", "host0/2 of 3 on loopback"];
const ON_TWO_HOSTS: [&str; 4] =
    ["host0/0 of 4 on all", "host0/1 of 4 on all", "host1/0 of 4 on all", "host1/1 of 4 on all"];

/// Runs the command `lines[n]` on host `n`, with this test as its program, and compares the reports.
fn launch(network: &Network, lines: &[String], expected: &[&str]) {
    let (mut job, home) = (Job::default(), tempfile::tempdir().unwrap());
    for (host, line) in network.hosts.iter().zip(lines) {
        let words: Vec<&str> = host.entrance().into_iter().chain(line.split_whitespace()).collect();
        let mut command = job.command("rank", &words);
        job.start(command.env("ALLFOLD_TIMEOUT", "60s").env("HOME", home.path()).env("TMPDIR", home.path()));
    }
    job.finish().unwrap();
    let report = |rank| fs::read_to_string(home.path().join(format!("rank {rank}"))).unwrap();
    let mut reports: Vec<_> = (0..expected.len()).map(report).collect();
    // Open MPI's local ranks need not be in the order of its ranks.
    reports.sort();
    assert_eq!(reports, expected);
}

fn two_named_hosts() -> Network {
    let network = Network::ipv4(2);
    network.give_names(None);
    network
}

fn program(variable: &str, default: &str) -> String {
    env::var(variable).unwrap_or(default.to_owned())
}

/// The start of a command that gives the settings that a job across hosts needs.
fn settings() -> String {
    format!("env MASTER_ADDR=host0 MASTER_PORT=29500 ALLFOLD_SECRET={SECRET}")
}

/// Writes a stand-in for `ssh` that enters host 1, and gives its path.
fn remote_shell(network: &Network, folder: &Path) -> String {
    // Hosts do not see each other's processes, so commands travel through a pipe.
    let (path, pipe) = (folder.join("remote"), folder.join("pipe").display().to_string());
    let script = format!(
        r#"#!/bin/sh
           while [ "$1" != host1 ]; do shift; done; shift
           {{ export -p | grep -E ' (ALLFOLD_TEST_.*|HOME)='; echo "$*"; }} > {pipe}
           cat {pipe}.done"#
    );
    fs::write(&path, script).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
    network.hosts[1].run(&format!(
        "mkfifo {pipe} {pipe}.done; setsid --fork sh -c 'sh -c \"$(cat {pipe})\" 3> {pipe}.done' > /dev/null 2>&1"
    ));
    path.display().to_string()
}

#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi() {
    as_rank(report);
    let (network, folder) = (two_named_hosts(), tempfile::tempdir().unwrap());
    let mpirun = program("ALLFOLD_TEST_OPEN_MPI", "mpirun.openmpi") + " --allow-run-as-root --oversubscribe";
    launch(&network, &[format!("{mpirun} -n 3")], &ON_ONE_HOST);

    let (settings, shell) = (settings(), remote_shell(&network, folder.path()));
    let placement = "-H host0:2,host1:2 -n 4 --map-by ppr:2:node --bind-to none";
    let exports = "-x MASTER_ADDR -x MASTER_PORT -x ALLFOLD_SECRET";
    let line = format!("{settings} {mpirun} --mca plm_rsh_agent {shell} {placement} {exports}");
    launch(&network, &[line], &ON_TWO_HOSTS);
}

#[test]
#[ignore = "needs root and MPICH"]
fn mpich() {
    as_rank(report);
    let (network, folder) = (two_named_hosts(), tempfile::tempdir().unwrap());
    let mpirun = program("ALLFOLD_TEST_MPICH", "mpirun.mpich");
    launch(&network, &[format!("{mpirun} -n 3")], &ON_ONE_HOST);
    launch(&network, &[format!("{mpirun} -pmi-port -n 3")], &ON_ONE_HOST);

    let (settings, shell) = (settings(), remote_shell(&network, folder.path()));
    let line =
        format!("{settings} {mpirun} -launcher rsh -launcher-exec {shell} -hosts host0:2,host1:2 -n 4");
    launch(&network, &[line], &ON_TWO_HOSTS);
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun() {
    as_rank(report);
    let (network, torchrun) =
        (two_named_hosts(), program("ALLFOLD_TEST_TORCHRUN", "torchrun") + " --no-python");
    launch(&network, &[format!("{torchrun} --nproc-per-node 3")], &ON_ONE_HOST);
    launch(&network, &[format!("{torchrun} --nproc-per-node 3 --standalone")], &ON_ONE_HOST);

    let place = "--nnodes 2 --nproc-per-node 2 --master-addr host0 --master-port 29500";
    let lines =
        [0, 1].map(|node| format!("env ALLFOLD_SECRET={SECRET} {torchrun} {place} --node-rank {node}"));
    launch(&network, &lines, &ON_TWO_HOSTS);
}

const SLURM_SETTINGS: &str = "
ClusterName=test
SlurmctldHost=host0
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=host[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
";

#[test]
#[ignore = "needs root and Slurm"]
fn srun() {
    as_rank(report);
    let (network, folder) = (two_named_hosts(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("slurm.conf"), SLURM_SETTINGS).unwrap();
    fs::write(folder.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1").unwrap();
    let slurm = format!("env SLURM_CONF={}/slurm.conf", folder.path().display());
    for (host, daemons) in network.hosts.iter().zip([&["slurmctld", "slurmd"][..], &["slurmd"]]) {
        // The daemons get no sight of this machine's control groups, and leave it no files.
        host.run("mount -t tmpfs none /sys/fs/cgroup; mount -t tmpfs none /run; mkdir /run/state /run/spool");
        daemons.iter().for_each(|daemon| drop(host.run(&format!("{slurm} {daemon} > /dev/null 2>&1"))));
    }
    launch(&network, &[format!("{slurm} srun --nodelist host0 -N 1 -n 3")], &ON_ONE_HOST);
    launch(&network, &[format!("{slurm} {} srun -N 2 --ntasks-per-node 2", settings())], &ON_TWO_HOSTS);

    // `script` gives srun a terminal, and types the program into the shell, or else has srun start it.
    let on_a_terminal = |name: &str, command: &str| {
        let path = folder.path().join(name);
        fs::write(&path, format!("{command} /dev/null")).unwrap();
        [format!("{slurm} sh {}", path.display())]
    };
    let srun = "srun --nodelist host0 -N 1 -n 3 --pty";
    let direct = format!("sleep 5 | script --quiet --return --command \"{srun} $*\"");
    launch(&network, &on_a_terminal("direct", &direct), &ON_ONE_HOST);
    let typed =
        format!("(echo \"$*; exit\"; sleep 5) | script --quiet --return --command '{srun} bash --norc'");
    launch(&network, &on_a_terminal("typed", &typed), &["host0/0 of 1 on loopback"]);
}
