//! `allfold status`

mod job;
mod text;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use allfold_transport::{
    Config,
    status::{Client, LocalJob, local_jobs},
};
use anyhow::{Result, ensure};

use self::job::Job;
use crate::print_message;

/// Show what each rank of a running job is doing, and who is behind. It changes nothing in the job.
///
/// It asks the job that MASTER_ADDR, MASTER_PORT and ALLFOLD_SECRET name. With no address, it asks each of
/// your jobs that has ranks on this host.
#[derive(clap::Args)]
pub struct Args {
    /// Only the job of this process: one of its ranks, or their launcher
    #[arg(long)]
    pid: Option<u32>,

    /// How long to wait for a rank's answer
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_timeout)]
    timeout: Duration,

    /// One line of JSON for each job, with every rank
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let config = Config::address_from_env()?;
    let has_address = args.pid.is_none() && (config.master_addr.is_some() || config.master_port.is_some());
    let mut jobs = local_jobs();
    jobs.retain(|job| match args.pid {
        Some(pid) => job.belongs_to(pid),
        None => !has_address || job.is_at(&config),
    });
    jobs.retain(LocalJob::is_own);
    if has_address && jobs.is_empty() {
        return args.show(Client::remote(&config, args.timeout)?, None).map(|()| ExitCode::SUCCESS);
    }
    let whose = args.pid.map_or("no job of yours".into(), |pid| format!("no job of process {pid}"));
    ensure!(
        !jobs.is_empty(),
        "{whose} is running on this host, or it is still being set up. For one elsewhere, set MASTER_ADDR, \
         MASTER_PORT and ALLFOLD_SECRET"
    );
    let mut status = ExitCode::SUCCESS;
    for job in jobs {
        // Whoever names an address names the secret too.
        let secret = config.secret.clone().or_else(|| job.secret().filter(|_| !has_address));
        match Client::local(&job, secret, args.timeout) {
            Ok(client) => args.show(client, job.command())?,
            Err(error) => {
                print_message(format_args!("{}: {error}", job.command().unwrap_or("a job".into())));
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}

impl Args {
    fn show(&self, client: Client, command: Option<String>) -> Result<()> {
        let job = Job::collect(client, command, self.timeout)?;
        let text = if self.json { serde_json::to_string(&job)? } else { text::describe(&job) };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = allfold_transport::parse_duration(&text.trim().to_lowercase())?;
    (Duration::from_millis(1)..=Duration::from_secs(3600))
        .contains(&timeout)
        .then_some(timeout)
        .ok_or("expected 1ms to 1h")
}
