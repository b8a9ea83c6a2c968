//! A method's rounds as text for people.

mod all_ranks;
mod one_rank;

use std::fmt;

use allfold_algorithms::{Call, Counts, Method, NotApplicable, build, checker::check};

/// The largest group that [`draw`] shows whole.
pub const MAX_RANKS_DRAWN: usize = 16;

/// Draws how `method` carries out `call`, on elements of `element_bytes`, among members on `hosts`.
///
/// Up to [`MAX_RANKS_DRAWN`] members get a diagram of all their messages. For more, and with counts
/// for each pair, this is [`draw_rank`] of the root, which is rank 0 where the call has none.
///
/// # Errors
///
/// If `method` does not apply to `call`.
pub fn draw(
    call: &Call,
    element_bytes: usize,
    method: Method,
    hosts: &[usize],
) -> Result<String, NotApplicable> {
    if !(2..=MAX_RANKS_DRAWN).contains(&hosts.len()) || matches!(call.counts, Counts::PerPair { .. }) {
        return draw_rank(call, element_bytes, method, hosts, call.root);
    }
    let plans = (0..hosts.len()).map(|position| build(call, method, position, hosts));
    let plans = plans.collect::<Result<Vec<_>, _>>()?;
    // A rank counts only its own rounds. The checker's run puts them all on one clock.
    let report = check(&vec![call.clone(); hosts.len()], &plans).expect("built plans are sound");
    let cut = plans[0].layout.input.len() > 1;
    Ok(all_ranks::diagram(&report.messages, hosts, Payload { element_bytes, cut }))
}

/// Lists the steps of the member at `position`, leaving out the middle of anything long.
///
/// # Errors
///
/// If `method` does not apply to `call`.
///
/// # Panics
///
/// If there is no member at `position`.
pub fn draw_rank(
    call: &Call,
    element_bytes: usize,
    method: Method,
    hosts: &[usize],
    position: usize,
) -> Result<String, NotApplicable> {
    let plan = build(call, method, position, hosts)?;
    Ok(one_rank::listing(&plan, position, Payload { element_bytes, cut: plan.layout.input.len() > 1 }))
}

/// A number of bytes that shows with a binary unit, as in `1.5 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let amount = format!("{:.1}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        f.pad(&format!("{} {}", amount.trim_end_matches(".0"), UNITS[power as usize]))
    }
}

/// `1 rank`, or `2 ranks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Describes the data of a step.
#[derive(Clone, Copy)]
struct Payload {
    element_bytes: usize,
    /// Whether the buffer is more than one block.
    cut: bool,
}

impl Payload {
    fn describe(self, blocks: &[usize], elements: usize) -> String {
        let size = ByteSize((elements as u64).saturating_mul(self.element_bytes as u64));
        match blocks {
            [] => "a signal".into(),
            _ if self.cut => format!("{} ({size})", numbered("block", blocks)),
            _ => format!("the buffer ({size})"),
        }
    }
}

/// `block 3`, `blocks 0-3, 8`, or for a long list `512 blocks 1, 3, 5 ... 1023`.
fn numbered(noun: &str, numbers: &[usize]) -> String {
    const MAX_RUNS: usize = 5;
    let mut numbers = numbers.to_vec();
    numbers.sort_unstable();
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    match &runs[..] {
        [only] if numbers.len() == 1 => format!("{noun} {only}"),
        [.., last] if runs.len() > MAX_RUNS => {
            format!("{} {noun}s {} ... {last}", numbers.len(), runs[..3].join(", "))
        }
        _ => format!("{noun}s {}", runs.join(", ")),
    }
}

/// The lines of `items`. Of more than `most`, it shows half that many at each end.
fn abridged<T>(
    items: &[T],
    most: usize,
    noun: &str,
    lines: impl Fn(usize, &T) -> Vec<String>,
) -> Vec<String> {
    let of =
        |indices: std::ops::Range<usize>| indices.flat_map(|index| lines(index, &items[index])).collect();
    // Leaving out a single item would save nothing.
    if items.len() <= most + 1 {
        return of(0..items.len());
    }
    let gap = format!("... {} more {noun} ...", items.len() - most / 2 * 2);
    [of(0..most / 2), vec![gap], of(items.len() - most / 2..items.len())].concat()
}

/// The width of the column that numbers the rounds.
const MARGIN: usize = 13;

/// Puts the round's number, from 1, before the first of its lines.
fn under_round(index: usize, lines: Vec<String>) -> Vec<String> {
    let labels = std::iter::once(format!("round {}", index + 1)).chain(std::iter::repeat(String::new()));
    labels.zip(lines).map(|(label, line)| format!("{label:MARGIN$}{line}")).collect()
}
