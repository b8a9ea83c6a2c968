//! The rows of the table, and what a device gives them.

use std::fmt;

use allfold::{Communicator, DType, RankDevice};
use allfold_tests::{EveryType, TestDevice};

use crate::{checks, speed};

/// The name of each device's first row. Unless it passes, the device's others are skipped.
pub const OPENS: &str = "the device opens";

/// Several times the cache of any GPU.
pub const MEASURED_BYTES: usize = 256 << 20;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A buffer of the benchmarks.
pub type Floats<G> = <G as RankDevice<f32>>::Owned;

/// A kind of GPU, with the plain copies that allfold is measured against.
pub trait Gpu: TestDevice + EveryType + 'static {
    const NAME: &str;

    /// The first GPU, on a stream or a queue for which local collectives do not wait.
    fn open() -> Result<Self>;

    /// Its model and its driver.
    fn describe(&self) -> Result<String>;

    /// The types that it can reduce.
    fn types(&self) -> Vec<DType> {
        DType::ALL.to_vec()
    }

    /// The size of each buffer that is measured.
    fn bytes(&self) -> usize {
        MEASURED_BYTES
    }

    /// Enqueues the driver's own device-to-device copy.
    fn copy(&self, to: &mut Floats<Self>, from: &Floats<Self>) -> Result<()>;

    /// Waits for all that has been enqueued.
    fn finish(&self) -> Result<()>;

    /// The seconds, by [`speed::seconds`], of one copy between all of `buffer` and pinned memory.
    fn time_pinned_copy(&self, buffer: &mut Floats<Self>, direction: Direction) -> Result<f64>;
}

#[derive(Clone, Copy)]
pub enum Direction {
    ToHost,
    FromHost,
}

pub struct Row {
    /// The [`Gpu::NAME`]s that it needs.
    pub devices: Vec<&'static str>,
    pub name: &'static str,
    /// Empty unless the row measures.
    pub goal: &'static str,
    pub processes: usize,
    /// One process's part. The table shows what rank 0 found.
    pub run: fn(&Communicator) -> Result<Finding>,
}

impl Row {
    pub fn check<G: Gpu>(
        name: &'static str,
        processes: usize,
        run: fn(&Communicator) -> Result<Finding>,
    ) -> Self {
        Self { devices: vec![G::NAME], name, goal: "", processes, run }
    }

    fn with_goal(self, goal: &'static str) -> Self {
        Self { goal, ..self }
    }
}

/// The rows that every kind of GPU has.
pub fn rows_of<G: Gpu>() -> [Row; 10] {
    let (row, of_copy, of_pinned) = (Row::check::<G>, "90% of a copy", "80% of a pinned copy");
    [
        row(OPENS, 1, checks::opens::<G>),
        row("conformance, 3 processes", 3, checks::conformance::<G>),
        row("conformance among host ranks", 3, checks::among_hosts::<G>),
        row("local collectives", 1, checks::local::<G>),
        row("compressed calls", 1, checks::compressed::<G>),
        row("reduce kernel", 1, speed::reduce_kernel::<G>).with_goal(of_copy),
        row("fused local all-reduce", 1, speed::local_all_reduce::<G>).with_goal(of_copy),
        row("staged transfer to the host", 1, |_| speed::staged::<G>(Direction::ToHost)).with_goal(of_pinned),
        row("staged transfer from the host", 1, |_| speed::staged::<G>(Direction::FromHost))
            .with_goal(of_pinned),
        row("all-reduce, 2 processes", 2, speed::all_reduce::<G>).with_goal("10 times Gloo"),
    ]
}

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Passed,
    #[strum(serialize = "FAILED")]
    Failed,
    Met,
    Missed,
    Skipped,
}

impl Verdict {
    pub fn of_goal(is_met: bool) -> Self {
        if is_met { Self::Met } else { Self::Missed }
    }
}

/// The outcome of a row, which its processes print as one line.
pub struct Finding {
    pub verdict: Verdict,
    pub text: String,
}

impl Finding {
    pub fn new(verdict: Verdict, text: impl fmt::Display) -> Self {
        Self { verdict, text: text.to_string().split_whitespace().collect::<Vec<_>>().join(" ") }
    }

    pub fn parse(line: &str) -> Option<Self> {
        let (name, text) = line.split_once(": ")?;
        Some(Self::new(name.parse().ok()?, text))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.verdict, self.text)
    }
}
