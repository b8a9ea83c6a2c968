//! Settings from environment variables.

use std::{ffi::OsString, fmt::Display, str::FromStr, time::Duration};

use super::{Config, invalid, launcher};
use crate::{Result, warn_once};

/// Parses the variable `name`, trimmed and in lower case. An empty one counts as unset.
pub fn env_value<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    Variables(&|name| std::env::var_os(name)).value(name)
}

/// Reads the variable `name` as `1`, `true`, `yes` or `on`, or as `0`, `false`, `no` or `off`.
pub fn env_flag(name: &str) -> Result<Option<bool>> {
    Variables(&|name| std::env::var_os(name)).parsed(name, parse_flag)
}

/// Reads the variable `name` as `30s`, `5m` or a number of seconds.
pub fn env_duration(name: &str) -> Result<Option<Duration>> {
    Variables(&|name| std::env::var_os(name)).parsed(name, parse_duration)
}

/// An environment, as the function that looks a variable up.
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    pub fn fill(&self, config: &mut Config) -> Result<()> {
        launcher::fill(self, config)?;
        self.fill_address(config)?;
        fill(&mut config.transport, || self.value("ALLFOLD_TRANSPORT"))?;
        fill(&mut config.timeout, || self.parsed("ALLFOLD_TIMEOUT", parse_duration))?;
        fill(&mut config.liveness, || self.parsed("ALLFOLD_LIVENESS", parse_duration))?;
        fill(&mut config.port, || self.own_port())?;
        fill(&mut config.advertise, || self.text("ALLFOLD_ADVERTISE"))?;
        fill(&mut config.interface, || self.text("ALLFOLD_INTERFACE"))?;
        fill(&mut config.host, || self.text("ALLFOLD_HOST"))?;
        config.waiting_file =
            (self.0)("ALLFOLD_WAITING_FILE").filter(|path| !path.is_empty()).map(Into::into);
        config.validate().map(drop)
    }

    pub fn fill_address(&self, config: &mut Config) -> Result<()> {
        fill(&mut config.master_addr, || self.text("MASTER_ADDR"))?;
        fill(&mut config.master_port, || self.parsed("MASTER_PORT", parse_port))?;
        fill(&mut config.secret, || self.text("ALLFOLD_SECRET"))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(value) = (self.0)(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| invalid(format!("{name} is not valid Unicode")))?.trim();
        Ok((!text.is_empty()).then(|| text.to_owned()))
    }

    pub fn count(&self, name: &str) -> Result<Option<usize>> {
        self.parsed(name, |text| text.parse().map_err(|_| "expected a whole number, 0 or more"))
    }

    fn own_port(&self) -> Result<Option<u16>> {
        let Some(url) = self.text("ALLFOLD_PORT")?.filter(|text| text.contains("://")) else {
            return self.parsed("ALLFOLD_PORT", parse_port);
        };
        warn_once(&format!(
            "ALLFOLD_PORT is {url:?}, as Kubernetes sets it for a Service named allfold, and is ignored"
        ));
        Ok(None)
    }

    fn value<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.parsed(name, str::parse)
    }

    fn parsed<T, E: Display>(&self, name: &str, parse: fn(&str) -> Result<T, E>) -> Result<Option<T>> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        let value = parse(&text.to_ascii_lowercase());
        value.map(Some).map_err(|reason| invalid(format!("{name} is {text:?}: {reason}")))
    }
}

/// Reads a variable only if it is needed, so that a bad one that was overridden does no harm.
pub(super) fn fill<T>(field: &mut Option<T>, read: impl FnOnce() -> Result<Option<T>>) -> Result<()> {
    if field.is_none() {
        *field = read()?;
    }
    Ok(())
}

fn parse_flag(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0"),
    }
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|&port| port != 0).ok_or("expected a port from 1 to 65535")
}

/// Reads `30s`, `5m` or a number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration.ok_or("expected a duration such as 30s or 5m, or a number of seconds")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{TransportErrorKind, TransportKind};

    /// `config`, filled from `NAME=value` pairs with semicolons between them.
    fn filled(mut config: Config, pairs: &str) -> Result<Config> {
        let lookup = |name: &str| {
            pairs.split(';').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(OsString::from)
        };
        Variables(&lookup).fill(&mut config).map(|()| config)
    }

    fn from(pairs: &str) -> Config {
        filled(Config::default(), pairs).unwrap()
    }

    fn ranks(config: &Config) -> [Option<usize>; 3] {
        [config.rank, config.world_size, config.local_rank]
    }

    #[test]
    fn values_are_trimmed_and_names_ignore_case() {
        let config = from(
            "RANK= 1 ;WORLD_SIZE=4;LOCAL_RANK=0;MASTER_ADDR=;ALLFOLD_TRANSPORT=QUIC;ALLFOLD_TIMEOUT=5M;\
             ALLFOLD_LIVENESS=0.5;ALLFOLD_SECRET=Sixteen-Letters!",
        );
        assert_eq!(ranks(&config), [Some(1), Some(4), Some(0)]);
        assert_eq!(config.master_addr, None);
        assert_eq!(config.transport, Some(TransportKind::Quic.into()));
        assert_eq!(config.timeout, Some(Duration::from_secs(300)));
        assert_eq!(config.liveness, Some(Duration::from_millis(500)));
        assert_eq!(config.secret.as_deref(), Some("Sixteen-Letters!"));
        assert!(!format!("{config:?}").contains("Sixteen"));
    }

    #[test]
    fn a_bad_or_missing_variable_is_named() {
        for (pairs, name) in [
            ("RANK=0", "WORLD_SIZE"),
            ("WORLD_SIZE=2", "RANK"),
            ("RANK=-1;WORLD_SIZE=2", "RANK"),
            ("RANK=2;WORLD_SIZE=2", "RANK"),
            ("RANK=0;WORLD_SIZE=0", "WORLD_SIZE"),
            ("RANK=0;WORLD_SIZE=99999999999", "WORLD_SIZE"),
            ("LOCAL_RANK=first", "LOCAL_RANK"),
            ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE"),
            ("MASTER_PORT=65536", "MASTER_PORT"),
            ("MASTER_PORT=0", "MASTER_PORT"),
            ("ALLFOLD_SECRET=short", "ALLFOLD_SECRET"),
            ("ALLFOLD_TRANSPORT=pigeon", "ALLFOLD_TRANSPORT"),
            ("ALLFOLD_TIMEOUT=soon", "ALLFOLD_TIMEOUT"),
            ("ALLFOLD_TIMEOUT=nan", "ALLFOLD_TIMEOUT"),
            ("ALLFOLD_LIVENESS=-3", "ALLFOLD_LIVENESS"),
            ("ALLFOLD_LIVENESS=0", "ALLFOLD_LIVENESS"),
        ] {
            let error = filled(Config::default(), pairs).unwrap_err();
            assert_eq!(error.kind(), TransportErrorKind::Config);
            assert!(error.to_string().contains(name), "{pairs}: {error}");
        }
    }

    #[test]
    fn given_fields_win_even_over_bad_variables() {
        let given = Config { rank: Some(1), master_port: Some(7), ..Config::default() };
        let config = filled(given, "RANK=x;WORLD_SIZE=2;MASTER_PORT=x").unwrap();
        assert_eq!((config.rank, config.world_size, config.master_port), (Some(1), Some(2), Some(7)));
    }

    #[test]
    fn each_launcher_gives_the_ranks_and_its_job() {
        for pairs in [
            "OMPI_COMM_WORLD_RANK=2;OMPI_COMM_WORLD_SIZE=3;OMPI_COMM_WORLD_LOCAL_RANK=2;\
             OMPI_COMM_WORLD_LOCAL_SIZE=3;PMIX_NAMESPACE=job",
            "PMI_RANK=2;PMI_SIZE=3;MPI_LOCALRANKID=2;MPI_LOCALNRANKS=3",
            "PMI_ID=2;MPI_LOCALRANKID=2;MPI_LOCALNRANKS=3",
            "SLURM_PROCID=2;SLURM_NTASKS=8;SLURM_STEP_NUM_TASKS=3;SLURM_LOCALID=2;SLURM_STEP_NUM_NODES=1;\
             SLURM_JOB_ID=5;SLURM_STEP_ID=0;ENVIRONMENT=BATCH",
            "PMI_RANK=2;PMI_SIZE=3;SLURM_PROCID=2;SLURM_NTASKS=3;SLURM_LOCALID=2;SLURM_NNODES=1;SLURM_JOB_ID=5",
        ] {
            let config = from(pairs);
            assert_eq!(ranks(&config), [Some(2), Some(3), Some(2)], "{pairs}");
            assert!(config.single_host && config.job.is_some(), "{pairs}");
        }
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let config = from("RANK=5;WORLD_SIZE=8;SLURM_PROCID=1;SLURM_NTASKS=2;SLURM_LOCALID=0;SLURM_NNODES=1");
        assert_eq!(ranks(&config), [Some(5), Some(8), None]);
        assert!(!config.single_host);
    }

    #[test]
    fn hydra_with_a_port_takes_a_world_size_that_is_given() {
        for size in ["WORLD_SIZE", "PMI_SIZE"] {
            let config = from(&format!("PMI_ID=3;MPI_LOCALRANKID=1;MPI_LOCALNRANKS=2;{size}=4"));
            assert_eq!((config.rank, config.world_size, config.single_host), (Some(3), Some(4), false));
        }
    }

    #[test]
    fn the_port_of_a_kubernetes_service_is_ignored() {
        assert_eq!(from("ALLFOLD_PORT=tcp://10.0.0.1:80").port, None);
        assert_eq!(from("ALLFOLD_PORT=80").port, Some(80));
    }

    #[test]
    fn a_batch_script_without_srun_is_a_world_of_one() {
        assert_eq!(ranks(&from("SLURM_PROCID=0;SLURM_NTASKS=8;ENVIRONMENT=BATCH")), [None; 3]);
    }
}
