//! What is written can be read: now, after the ring has wrapped, after damage, and by later releases.

use std::{
    fs,
    path::{Path, PathBuf},
};

use allfold_trace::{End, Header, MAX_BYTES, Start, Subject, Trace, Writer};

fn header() -> Header {
    Header { job: 7, rank: 2, ranks: 3, host: "node".into(), clock: 5, epoch: 0 }
}

fn subject(call: &str, label: &str) -> Subject {
    let (group, element, algorithm) = ("world".into(), "f32".into(), Some("ring".into()));
    Subject { group_id: 9, group, ranks: 3, call: call.into(), element, algorithm, label: label.into() }
}

fn only_file(folder: &Path) -> PathBuf {
    fs::read_dir(folder).unwrap().next().unwrap().unwrap().path()
}

/// A call that succeeds, a receive that learns its peer and fails, and a call that stays in flight.
fn write_sample(folder: &Path) -> PathBuf {
    let writer = Writer::create(folder, header(), 0).unwrap();
    let sum = |number| writer.begin([1; 3], || subject("all_reduce", "naïve \"label\""), start(number, None));
    writer.end(sum(0), End { has_failed: false, sent: 10, received: 20 }, None);
    let receive = writer.begin([2; 3], || subject("receive", ""), start(u64::MAX, None));
    writer.end(receive, End { has_failed: true, ..End::default() }, Some(0));
    sum(1);
    only_file(folder)
}

fn start(number: u64, peer: Option<usize>) -> Start {
    Start { number, bytes: 16, peer }
}

fn assert_is_sample(path: &Path) {
    let Trace { header: read, calls, has_wrapped } = Trace::read(path).unwrap();
    assert!(read.epoch > 0 && !has_wrapped);
    assert_eq!(Header { epoch: 0, ..read }, header());
    let sum = subject("all_reduce", "naïve \"label\"");
    assert_eq!(
        Vec::from_iter(calls.iter().map(|it| ((*it.subject).clone(), it.start.1, it.end.map(|end| end.1)))),
        [
            (sum.clone(), start(0, None), Some(End { has_failed: false, sent: 10, received: 20 })),
            (
                subject("receive", ""),
                start(u64::MAX, Some(0)),
                Some(End { has_failed: true, ..End::default() })
            ),
            (sum, start(1, None), None),
        ]
    );
    assert!(calls[0].end.unwrap().0 <= calls[1].start.0);
}

#[test]
fn calls_are_read_as_they_were_written() {
    assert_is_sample(&write_sample(tempfile::tempdir().unwrap().path()));
}

#[test]
fn a_file_of_version_1_still_opens() {
    assert_is_sample(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/version-1.trace"));
}

#[test]
fn a_full_file_keeps_the_last_calls() {
    const CALLS: u64 = 400_000;
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::create(folder.path(), header(), MAX_BYTES).unwrap();
    let begin = |number| {
        writer.begin([number % 3; 3], || subject("barrier", &(number % 3).to_string()), start(number, None))
    };
    let overtaken = begin(0);
    (1..CALLS).for_each(|number| writer.end(begin(number), End::default(), None));
    writer.end(overtaken, End { has_failed: true, ..End::default() }, None);

    let path = only_file(folder.path());
    assert_eq!(fs::metadata(&path).unwrap().len(), MAX_BYTES as u64);
    let Trace { calls, has_wrapped, .. } = Trace::read(&path).unwrap();
    assert!(has_wrapped && calls.len() > 120_000, "{} calls", calls.len());
    for (call, number) in calls.iter().rev().zip((0..CALLS).rev()).take(120_000) {
        assert_eq!((call.start.1.number, &call.subject.label), (number, &(number % 3).to_string()));
    }
    assert!(calls.iter().all(|call| !call.end.unwrap().1.has_failed));
}

#[test]
fn damage_costs_only_the_calls_that_it_touches() {
    let folder = tempfile::tempdir().unwrap();
    let path = write_sample(folder.path());
    let whole = fs::read(&path).unwrap();
    for at in 4096..4096 + 64 * 10 {
        let mut damaged = whole.clone();
        damaged[at] ^= 0xff;
        fs::write(&path, &damaged).unwrap();
        assert!((1..=3).contains(&Trace::read(&path).unwrap().calls.len()), "at {at}");
        fs::write(&path, &whole[..at]).unwrap();
        assert!(Trace::read(&path).unwrap().calls.len() <= 3);
    }
}

#[test]
fn another_version_or_another_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, fault) in
        [("allfold trace 2\n{}", "version 2"), ("allfold trace 1\n{", "damaged"), ("", "no trace")]
    {
        fs::write(&file, text).unwrap();
        assert!(Trace::read(file.path()).unwrap_err().to_string().contains(fault), "{text}");
    }
}
