//! Reading a file, which may be cut short, damaged, or still being written.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use crate::{
    End, FAILED, HEADER_BYTES, Header, IN_FLIGHT, MAGIC, MAX_BYTES, MORE_SUBJECT, SLOT_BYTES, SLOT_WORDS,
    SUBJECT, SUCCEEDED, Start, Subject, VERSION,
};

/// About 30 years: no time in a file comes near it, and sums of many still fit.
const MAX_NANOS: u64 = 1 << 60;

/// All that one file holds.
#[derive(Debug)]
pub struct Trace {
    /// Whose it is.
    pub header: Header,
    /// In the order of their starts.
    pub calls: Vec<Call>,
    /// Whether later calls have replaced the first ones.
    pub has_wrapped: bool,
}

/// One call of one rank. Times are nanoseconds from the header's `epoch`.
#[derive(Clone, Debug)]
pub struct Call {
    /// What it has in common with others.
    pub subject: Arc<Subject>,
    /// When it started, and with what.
    pub start: (u64, Start),
    /// When it ended, and how, unless it was still in flight.
    pub end: Option<(u64, End)>,
}

impl Header {
    /// Reads just the start of the file at `path`.
    pub fn read(path: &Path) -> io::Result<Self> {
        Self::parse(&read_start(path, HEADER_BYTES)?)
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
        match parts
            .next()
            .and_then(|line| str::from_utf8(line).ok()?.strip_prefix(MAGIC)?.parse::<u32>().ok())
        {
            Some(VERSION) => postcard::from_bytes(parts.next().unwrap_or_default())
                .map_err(|error| io::Error::other(format!("its header is damaged: {error}"))),
            Some(version) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("it has format version {version}, and this allfold reads version {VERSION}"),
            )),
            None => Err(io::Error::other("it is no trace of allfold's")),
        }
    }
}

impl Trace {
    /// Reads the file at `path`. It leaves out the slots that make no sense.
    pub fn read(path: &Path) -> io::Result<Self> {
        let bytes = read_start(path, MAX_BYTES)?;
        let (header, body) = bytes.split_at(HEADER_BYTES.min(bytes.len()));
        let header = Header::parse(header)?;
        let mut slots = Vec::from_iter(body.as_chunks().0.iter().filter(|slot| words(slot)[0] != 0));
        slots.sort_by_key(|slot| words(slot)[0]);

        let (mut subjects, mut calls) = (HashMap::new(), Vec::new());
        for run in slots.chunk_by(|_, next| next[0] == MORE_SUBJECT) {
            let [tag, origin, number, bytes, start, end, sent, received] = words(run[0]);
            let (sequence, kind) = (tag >> 8, tag as u8);
            if kind == SUBJECT {
                let bytes = Vec::from_iter(run.iter().flat_map(|slot| &slot[8..]).copied());
                let subject = postcard::from_bytes::<Subject>(&bytes);
                subjects.extend(subject.map(|subject| (sequence, Arc::new(subject))));
            } else if let Some(subject) = subjects.get(&sequence.wrapping_sub((origin as u32).into()))
                && [IN_FLIGHT, SUCCEEDED, FAILED].contains(&kind)
                && start < MAX_NANOS
            {
                let peer = ((origin >> 32) as usize).checked_sub(1);
                let has_ended = kind != IN_FLIGHT && (start..MAX_NANOS).contains(&end);
                calls.push(Call {
                    subject: subject.clone(),
                    start: (start, Start { number, bytes, peer }),
                    end: has_ended.then_some((end, End { has_failed: kind == FAILED, sent, received })),
                });
            }
        }
        // Threads read the clock before they take their slots.
        calls.sort_by_key(|call| call.start.0);
        Ok(Self { header, calls, has_wrapped: slots.first().is_some_and(|slot| words(slot)[0] >> 8 > 1) })
    }
}

fn read_start(path: &Path, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(len as u64).read_to_end(&mut bytes).map(|_| bytes)
}

fn words(slot: &[u8; SLOT_BYTES]) -> [u64; SLOT_WORDS] {
    std::array::from_fn(|word| u64::from_le_bytes(slot.as_chunks().0[word]))
}
