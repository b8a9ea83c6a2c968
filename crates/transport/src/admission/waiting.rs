//! The wait of a process until a job admits it, which may be a job that it starts.

use std::{
    collections::HashMap,
    fs,
    time::{Duration, Instant},
};

use super::{
    Roster,
    agent::{Agent, Status},
    message::{Entry, JobInfo, Request, Welcome},
};
use crate::{
    Config, Result,
    bootstrap::{cores::Cores, failed, random_secret, sessions::INTERRUPT_INTERVAL},
    sockets::Seconds,
};

/// How long a server waits for a running job to find it, before it starts a new one.
const TIME_TO_BE_FOUND: Duration = Duration::from_millis(500);

/// How long an address in a store may give no answer before it is taken to be of an earlier job.
const STALE_POSTING: Duration = Duration::from_secs(2);

const DIAL_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Admitted {
    pub welcome: Welcome,
    pub rank: usize,
    pub is_udp_closed: bool,
}

pub(super) fn wait(config: &Config, agent: &mut Agent, started: Instant) -> Result<Admitted> {
    // Only a launcher looks at it.
    config.waiting_file.iter().for_each(|file| drop(fs::write(file, "")));
    let (mut next_claim, mut last_answer, mut last_member, mut serving_since) =
        (started, started, None, None);
    let mut has_started_job = false;
    agent.dial(DIAL_PAUSE);
    loop {
        config.check_interrupt()?;
        let now = Instant::now();
        if now >= next_claim {
            next_claim = now + INTERRUPT_INTERVAL;
            agent.bind(false)?;
            if agent.server.follow_posting()? {
                agent.dial(DIAL_PAUSE);
                last_answer = now;
            } else if agent.server.target.is_none() || now - last_answer > STALE_POSTING {
                agent.server.post()?;
                last_answer = now;
            }
        }
        agent.exchange(INTERRUPT_INTERVAL, || false);
        if let Some(admitted) = take_welcome(agent) {
            config.waiting_file.iter().for_each(|file| drop(fs::remove_file(file)));
            return Ok(admitted);
        }
        agent.refusal.take().map_or(Ok(()), Err)?;

        if agent.answer().is_some() {
            last_answer = now;
        }
        if agent.peers.values().any(|peer| peer.member.is_some()) {
            last_member = Some(now);
            agent.set_status(Status::HasMetJob);
        }
        // It has reached itself, so the address is this host's.
        let is_own = |request: &Request| request.id() == agent.own.id();
        let is_server = agent.answer().is_some_and(|peer| peer.request.as_ref().is_some_and(is_own));
        serving_since = is_server.then(|| serving_since.unwrap_or(now));
        let may_start = agent.status == Status::Waiting && !has_started_job;
        if may_start && serving_since.is_some_and(|since| now - since >= TIME_TO_BE_FOUND) {
            has_started_job = start_job(agent)?;
        }
        // Long enough for the members to give up on a server that has frozen.
        let limit = 2 * agent.liveness + STALE_POSTING;
        if last_member.is_some_and(|time| now - time > limit) {
            let limit = Seconds(limit);
            return Err(failed(format!(
                "the job ended before it admitted this process: no member has answered for {limit}"
            )));
        }
        if let Some(within) = config.expired(started) {
            return Err(failed(why_not_admitted(agent, is_server, &within)));
        }
    }
}

fn take_welcome(agent: &mut Agent) -> Option<Admitted> {
    agent.peers.values_mut().find_map(|peer| {
        let welcome = peer.welcome.take_if(|it| it.entries.len() == it.roster.members.len())?;
        Some(Admitted { rank: welcome.rank_of(agent.own.id())?, welcome, is_udp_closed: peer.is_over_tcp() })
    })
}

/// Those who have dialed this process and would start a job, each once, in the order of `RANK`.
fn first_members(agent: &Agent) -> Vec<&Request> {
    let callers = agent.peers.values().filter(|peer| !peer.is_dialed && !peer.has_met_job);
    let mut requests = Vec::from_iter(callers.filter_map(|peer| peer.request.as_ref()));
    requests.sort_by_key(|request| (request.join.rank, request.id().0));
    requests.dedup_by_key(|request| request.id());
    requests
}

/// Welcomes all who wait here, this process too, if they are enough.
fn start_job(agent: &mut Agent) -> Result<bool> {
    agent.refuse_misfits();
    let requests = first_members(agent);
    if requests.len() < agent.own.join.world_size || !requests.iter().any(|it| it.id() == agent.own.id()) {
        return Ok(false);
    }
    let cores = Cores::by_host(requests.iter().map(|request| (request.join.info.host, &request.join.cores)));
    let (mut entries, mut counts) = (Vec::new(), HashMap::new());
    for request in &requests {
        let host = request.join.info.host;
        entries.push(Entry::new(request, &entries, cores.get(&host).copied()));
        *counts.entry(host).or_insert(0) += 1;
    }
    let max_payload = requests.iter().filter_map(|request| request.join.max_payload).min();
    let job = JobInfo {
        key: random_secret()?,
        peers_on_host: counts.into_values().fold(1, usize::max) - 1,
        max_payload,
    };
    let roster =
        Roster { members: (0..entries.len()).collect(), first_size: entries.len(), ..Roster::default() };
    agent.send_welcome(&Welcome { roster, job, entries }, |_| true);
    Ok(true)
}

fn why_not_admitted(agent: &Agent, is_server: bool, within: &str) -> String {
    let (size, count) = (agent.own.join.world_size, first_members(agent).len());
    match (agent.status, agent.answer(), &agent.dialer) {
        (Status::HasMetJob, ..) => format!("the running job did not admit this process {within}"),
        _ if is_server => {
            format!("no job is running, and only {count} of {size} processes came to start one {within}")
        }
        (_, None, Some(dialer)) => format!("no process answered at the job's address {within}: {dialer}"),
        _ => format!("no job is running, and too few processes came to start one {within}"),
    }
}
