//! Ranks that have only the variables of a launcher, as each sets them on one host.

use std::{env, fs};

use allfold::Communicator;
use allfold_tests::processes::{Job, as_rank, checked_sum};

/// Runs three ranks with `variables`, in which `#` stands for the rank.
fn launch(variables: &str) {
    as_rank(|_| {
        let rank = env::var("EXPECTED_RANK").unwrap().parse().unwrap();
        // A program may join twice, and the second world must not trip over the first.
        for _ in 0..2 {
            let world = Communicator::from_env().unwrap();
            assert_eq!((world.rank(), world.local_rank(), world.world_size()), (rank, rank, 3));
            assert_eq!(world.link_to((rank + 1) % 3), Some("shm"));
            checked_sum(&world, 1000).unwrap();
        }
    });
    let (mut job, temporary) = (Job::default(), tempfile::tempdir().unwrap());
    let variables = format!("{variables} EXPECTED_RANK=# ALLFOLD_TIMEOUT=60")
        .replace("$ADDR", &job.master_addr.to_string())
        .replace("$PORT", &job.master_port.to_string());
    for rank in ["0", "1", "2"] {
        let own = variables.replace('#', rank);
        let pairs = own.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        job.start(job.command("rank", &[]).envs(pairs).env("TMPDIR", temporary.path()));
    }
    job.finish().unwrap();
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0, "the meeting place is removed");
}

#[test]
fn torchrun() {
    launch("RANK=# LOCAL_RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=$ADDR MASTER_PORT=$PORT");
}

#[test]
fn open_mpi() {
    launch(
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_LOCAL_RANK=# OMPI_COMM_WORLD_SIZE=3 \
         OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=prterun-node-411@1",
    );
}

#[test]
fn mpich() {
    launch("PMI_RANK=# MPI_LOCALRANKID=# PMI_SIZE=3 MPI_LOCALNRANKS=3");
}

#[test]
fn srun_in_a_larger_batch_job() {
    launch(
        "SLURM_PROCID=# SLURM_LOCALID=# SLURM_NTASKS=3 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1 \
         SLURM_NNODES=4 SLURM_JOB_ID=17 SLURM_STEP_ID=0 ENVIRONMENT=BATCH",
    );
}
