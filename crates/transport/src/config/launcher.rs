//! What torchrun, Open MPI, MPICH and Slurm tell the processes that they start.

use super::{
    Config, ancestry,
    env::{Variables, fill as fill_field},
    invalid,
};
use crate::Result;

/// The variables that one launcher sets. Of several names, the first that is set counts.
struct Launcher {
    rank: &'static str,
    world_size: &'static [&'static str],
    local_rank: &'static str,
    /// The number of ranks on this host.
    local_size: &'static [&'static str],
    /// The number of hosts.
    hosts: &'static [&'static str],
    job: fn(&Variables) -> Option<String>,
}

/// Innermost first: torchrun may run under mpirun, and both under Slurm.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        rank: "RANK",
        world_size: &["WORLD_SIZE"],
        local_rank: "LOCAL_RANK",
        local_size: &["LOCAL_WORLD_SIZE"],
        hosts: &[],
        job: |_| None,
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        hosts: &[],
        job: |variables| variables.text("PMIX_NAMESPACE").ok()?,
    },
    Launcher {
        rank: "PMI_RANK",
        world_size: &["PMI_SIZE"],
        local_rank: "MPI_LOCALRANKID",
        local_size: &["MPI_LOCALNRANKS"],
        hosts: &[],
        job: hydra_job,
    },
    // Hydra with `-pmi-port`, which tells only MPI itself how large the world is.
    Launcher {
        rank: "PMI_ID",
        world_size: &["PMI_SIZE", "WORLD_SIZE", "MPI_LOCALNRANKS"],
        local_rank: "MPI_LOCALRANKID",
        local_size: &["MPI_LOCALNRANKS"],
        hosts: &[],
        job: hydra_job,
    },
    Launcher {
        rank: "SLURM_PROCID",
        world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: "SLURM_LOCALID",
        local_size: &[],
        hosts: &["SLURM_STEP_NUM_NODES", "SLURM_NNODES"],
        job: |variables| {
            let step = variables.text("SLURM_STEP_ID").ok()?.unwrap_or_default();
            Some(format!("slurm {}.{step}", variables.text("SLURM_JOB_ID").ok()??))
        },
    },
];

/// Fills in the ranks, and what is known of the job.
pub(super) fn fill(variables: &Variables, config: &mut Config) -> Result<()> {
    let launchers = launchers(variables)?;
    fill_field(&mut config.world_size, || variables.count("WORLD_SIZE"))?;
    fill_field(&mut config.local_rank, || variables.count("LOCAL_RANK"))?;
    for launcher in launchers {
        if config.rank.is_some() {
            break;
        }
        config.rank = variables.count(launcher.rank)?;
        if config.rank.is_some() && config.world_size.is_none() {
            let missing =
                || invalid(format!("{} is set but {} is not", launcher.rank, launcher.world_size[0]));
            let size = first_count(variables, launcher.world_size)?.or(config.growth.is_some().then_some(1));
            config.world_size = Some(size.ok_or_else(missing)?);
        }
    }
    let (Some(rank), Some(world_size)) = (config.rank, config.world_size) else { return Ok(()) };

    // A launcher that counts the ranks differently started something else, such as our launcher.
    for launcher in launchers {
        if variables.count(launcher.rank).ok() != Some(Some(rank))
            || first_count(variables, launcher.world_size).ok() != Some(Some(world_size))
        {
            continue;
        }
        fill_field(&mut config.local_rank, || variables.count(launcher.local_rank))?;
        if first_count(variables, launcher.local_size)? == Some(world_size)
            || first_count(variables, launcher.hosts)? == Some(1)
        {
            config.single_host = true;
            fill_field(&mut config.job, || Ok((launcher.job)(variables)))?;
        }
    }
    Ok(())
}

/// Warnings that the world may not be the one that the user meant.
pub(super) fn doubts(variables: &Variables) -> impl Iterator<Item = String> {
    let is_set = |name| (variables.0)(name).is_some_and(|value| !value.is_empty());
    let tasks = variables.count("SLURM_STEP_NUM_TASKS").ok().flatten().unwrap_or(1);
    let has_no_other = !LAUNCHERS[..4].iter().any(|launcher| is_set(launcher.rank));
    let shell = (tasks > 1 && has_no_other && is_in_slurm_shell(variables)).then(|| {
        format!(
            "this is the shell of `srun --pty`, so the program is a world of one, and not one of {tasks} \
             tasks; start it with srun to use them. If srun did start it, unset SLURM_PTY_PORT"
        )
    });
    let hydra = (is_set("PMI_ID") && !is_set("PMI_SIZE") && !is_set("WORLD_SIZE")).then(|| {
        "mpirun gave no world size, so this host's ranks are the world; across hosts, set WORLD_SIZE".into()
    });
    [disagreement(variables), shell, hydra].into_iter().flatten()
}

/// A warning if an outer launcher started more ranks than the world that the variables describe,
/// as a stale `WORLD_SIZE` makes it. That may be meant: `mpirun` can start several separate jobs.
fn disagreement(variables: &Variables) -> Option<String> {
    let size_of = |launcher: &Launcher| {
        launcher.world_size.iter().find_map(|&name| Some((name, variables.count(name).ok()??)))
    };
    let is_active = |launcher: &&Launcher| matches!(variables.count(launcher.rank), Ok(Some(_)));
    let (plain, others) = launchers(variables).ok()?.split_first()?;
    let mut sizes = size_of(plain).into_iter().chain(others.iter().filter(is_active).filter_map(size_of));
    let (name, size) = sizes.next()?;
    let (outer_name, outer_size) = sizes.find(|&(_, outer_size)| outer_size > size)?;
    Some(format!(
        "launchers disagree: {name} is {size} but {outer_name} is {outer_size}. This process joins a world \
         of {size}; to join all {outer_size}, unset {name} and the rank variable that goes with it"
    ))
}

fn launchers(variables: &Variables) -> Result<&'static [Launcher]> {
    let is_no_task = is_batch_script(variables)? || is_in_slurm_shell(variables);
    Ok(if is_no_task { &LAUNCHERS[..4] } else { &LAUNCHERS[..] })
}

fn first_count(variables: &Variables, names: &[&str]) -> Result<Option<usize>> {
    names.iter().find_map(|name| variables.count(name).transpose()).transpose()
}

/// Slurm gives a batch script a rank and a task count too, though it runs alone until `srun`.
fn is_batch_script(variables: &Variables) -> Result<bool> {
    let is_batch = (variables.0)("ENVIRONMENT").is_some_and(|value| value == "BATCH");
    Ok(is_batch && variables.text("SLURM_STEP_NUM_TASKS")?.is_none())
}

/// `srun --pty` gives only task 0 the terminal. If that is a shell, the other tasks have ended.
fn is_in_slurm_shell(variables: &Variables) -> bool {
    (variables.0)("SLURM_PTY_PORT").is_some()
        && matches!(variables.count("SLURM_PROCID"), Ok(Some(0)))
        && (ancestry::is_shell_job() || ancestry::find("slurmstepd").is_none())
}

/// MPICH names no job, but one proxy process starts all of a host's ranks, perhaps through scripts.
fn hydra_job(_: &Variables) -> Option<String> {
    ancestry::find("hydra_pmi_proxy").or_else(ancestry::parent).map(|pid| format!("hydra {pid}"))
}
