//! One job's traces, read from a folder. Times are nanoseconds.

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    ops::{Index, IndexMut},
    path::{Path, PathBuf},
    sync::Arc,
};

use allfold_runtime::observe::RankSet;
use allfold_trace::{Call, EXTENSION, End, Header, Start, Subject, Trace};
use allfold_transport::MAX_WORLD_SIZE;
use anyhow::{Context, Result, bail};

pub struct Job {
    /// In the order of their numbers.
    pub ranks: Vec<Rank>,
    /// What a reader should know of the traces.
    pub notes: Vec<String>,
    /// From the first call's start, which is time 0, to the last one's end.
    pub duration: i64,
}

pub struct Rank {
    pub header: Header,
    /// In the order of their starts.
    pub spans: Vec<Span>,
    pub has_wrapped: bool,
    /// What was added to its clock, about.
    pub offset: i64,
}

/// One call of one rank.
pub struct Span {
    pub subject: Arc<Subject>,
    pub call: Start,
    /// `None` if it never ended.
    pub outcome: Option<End>,
    /// When its turn came, after its group's earlier collectives.
    pub start: i64,
    /// When it had no more ranks to wait for.
    pub ready: i64,
    pub end: i64,
}

/// A span, by its rank's place in the job and its own in that rank.
pub type Place = (usize, usize);

impl Span {
    pub fn is_message(&self) -> bool {
        ["send", "receive"].contains(&&*self.subject.call)
    }

    pub fn has_succeeded(&self) -> bool {
        self.outcome.is_some_and(|end| !end.has_failed)
    }

    /// Its name, with its label if it has one.
    pub fn title(&self) -> String {
        let Subject { call, label, .. } = &*self.subject;
        if label.is_empty() { call.clone() } else { format!("{call} {label:?}") }
    }

    /// With its number or tag, and its group.
    pub fn name(&self) -> String {
        let (group, number, title) = (&self.subject.group, self.call.number, self.title());
        match self.is_message() {
            true => format!("{title} with tag {number} in group {group:?}"),
            false => format!("call {number} in group {group:?}, {title}"),
        }
    }

    pub fn shift(&mut self, by: i64) {
        (self.start, self.ready, self.end) = (self.start + by, self.ready + by, self.end + by);
    }
}

impl Index<Place> for Job {
    type Output = Span;

    fn index(&self, (rank, span): Place) -> &Span {
        &self.ranks[rank].spans[span]
    }
}

impl IndexMut<Place> for Job {
    fn index_mut(&mut self, (rank, span): Place) -> &mut Span {
        &mut self.ranks[rank].spans[span]
    }
}

impl Job {
    /// The job `id` of `folder`, or else its last.
    pub fn load(folder: &Path, id: Option<u64>) -> Result<Self> {
        let mut notes = Vec::new();
        let mut jobs = list(folder, &mut notes)?;
        let last = jobs.iter().max_by_key(|(_, files)| files.iter().map(|(header, _)| header.epoch).min());
        let Some(id) = id.or(last.map(|(&id, _)| id)) else {
            let why = notes.first().cloned().unwrap_or("run the job with ALLFOLD_TRACE set to it".into());
            bail!("{} holds no trace: {why}", folder.display());
        };
        let files =
            jobs.remove(&id).with_context(|| format!("{} holds no job {id:016x}", folder.display()))?;
        if !jobs.is_empty() {
            notes.push(format!(
                "This is job {id:016x}. The folder holds {} more, which --job selects.",
                jobs.len()
            ));
        }
        let read = |(_, path): &(_, PathBuf)| {
            Trace::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        Ok(Self::new(files.iter().map(read).collect::<Result<_>>()?, notes))
    }

    pub fn new(mut traces: Vec<Trace>, mut notes: Vec<String>) -> Self {
        traces.sort_by_key(|trace| trace.header.rank);
        traces.dedup_by_key(|trace| trace.header.rank);
        let has_trace = |rank: &usize| traces.binary_search_by_key(rank, |trace| trace.header.rank).is_ok();
        let size = traces.first().map_or(0, |trace| trace.header.ranks.min(MAX_WORLD_SIZE));
        let missing = RankSet::from_iter((0..size).filter(|rank| !has_trace(rank)));
        if !missing.is_empty() {
            notes.push(format!(
                "There is no trace of {}: copy every host's files into the folder.",
                missing.named()
            ));
        }
        let epoch = traces.iter().map(|trace| trace.header.epoch).min().unwrap_or(0);
        Self { ranks: traces.into_iter().map(|trace| Rank::new(trace, epoch)).collect(), notes, duration: 0 }
    }

    pub fn spans(&self) -> impl Iterator<Item = (Place, &Span)> {
        let of_rank = |(at, rank)| Rank::places(rank, at);
        self.ranks.iter().enumerate().flat_map(of_rank)
    }

    /// Each collective, as the spans of its ranks.
    pub fn collectives(&self) -> Vec<Vec<Place>> {
        let spans = self.spans().filter(|(_, span)| !span.is_message());
        let mut keyed =
            Vec::from_iter(spans.map(|(place, span)| ((span.subject.group_id, span.call.number), place)));
        keyed.sort_unstable();
        keyed.chunk_by(|a, b| a.0 == b.0).map(|call| call.iter().map(|&(_, place)| place).collect()).collect()
    }

    /// Keeps the time that all traces cover, and counts from its start. The clocks are aligned by now.
    pub fn trim(&mut self) {
        let wrapped = self.ranks.iter().filter(|rank| rank.has_wrapped);
        if let Some(from) = wrapped.filter_map(|rank| Some(rank.spans.first()?.end)).max() {
            self.ranks
                .iter_mut()
                .for_each(|rank| rank.spans.retain(|span| span.end >= from || span.outcome.is_none()));
            self.notes.push("The traces were full, so this covers only the job's last calls.".into());
        }
        let first = self.spans().map(|(_, span)| span.start).min().unwrap_or(0);
        self.ranks.iter_mut().flat_map(|rank| &mut rank.spans).for_each(|span| span.shift(-first));
        self.duration = self.spans().map(|(_, span)| span.end).max().unwrap_or(0);
    }
}

impl Rank {
    /// Its times count from `epoch`.
    fn new(Trace { header, calls, has_wrapped }: Trace, epoch: u64) -> Self {
        let (base, mut turns) = ((header.epoch - epoch).min(1 << 61) as i64, BTreeMap::new());
        let span = |Call { subject, start: (start, call), end }| {
            let (start, outcome) = (base + start as i64, end.map(|(_, outcome)| outcome));
            let end = end.map_or(start, |(time, _)| base + time as i64);
            let mut span = Span { subject, call, outcome, start, ready: start, end };
            if !span.is_message() {
                let turn = turns.insert(span.subject.group_id, end).unwrap_or(start).clamp(start, end);
                (span.start, span.ready) = (turn, turn);
            }
            span
        };
        let mut spans = Vec::from_iter(calls.into_iter().map(span));
        spans.sort_by_key(|span| span.start);
        Self { header, spans, has_wrapped, offset: 0 }
    }

    fn places(&self, rank: usize) -> impl Iterator<Item = (Place, &Span)> {
        self.spans.iter().enumerate().map(move |(at, span)| ((rank, at), span))
    }
}

/// The files of each job. Those that cannot be read get a note.
fn list(folder: &Path, notes: &mut Vec<String>) -> Result<BTreeMap<u64, Vec<(Header, PathBuf)>>> {
    let (mut jobs, context) =
        (BTreeMap::<_, Vec<_>>::new(), || format!("cannot read the folder {}", folder.display()));
    for entry in fs::read_dir(folder).with_context(context)? {
        let path = entry.with_context(context)?.path();
        if path.extension() != Some(EXTENSION.as_ref()) || !path.is_file() {
            continue;
        }
        match Header::read(&path) {
            Ok(header) => jobs.entry(header.job).or_default().push((header, path)),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                bail!("cannot read {}: {error}", path.display())
            }
            Err(error) => notes.push(format!("{} is left out: {error}.", path.display())),
        }
    }
    Ok(jobs)
}
