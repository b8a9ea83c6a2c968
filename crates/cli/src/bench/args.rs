//! The flags of `allfold bench`, which follow nccl-tests.

use std::{iter, num::NonZeroUsize};

use allfold::{Algorithm, Codec, DType, ReduceOp, TransportList};
use anyhow::{Result, ensure};

use super::pattern::Pattern;
use crate::{launch::parse_ranks, size::parse_size};

const DEFAULT_MIN_BYTES: usize = 8;
const DEFAULT_MAX_BYTES: usize = 128 << 20;

/// Time a collective over a range of sizes, and check its results.
///
/// With --ranks it starts its own processes; otherwise it joins the job that launched it. A size is
/// the bytes of the whole array. The status is non-zero if any value is wrong.
#[derive(clap::Args)]
pub struct Args {
    /// all-reduce, reduce, reduce-scatter, broadcast, all-gather, all-gather-v, gather, scatter,
    /// all-to-all, send-recv or barrier
    #[arg(value_name = "COLLECTIVE", value_parser = str::parse::<Pattern>)]
    pub pattern: Pattern,

    /// Start this many ranks on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<usize>,

    /// Bind each of those ranks to one core
    #[arg(long, requires = "ranks")]
    pub bind: bool,

    /// Marks one of the processes that --ranks started
    #[arg(long, hide = true)]
    pub launched: bool,

    /// The sizes to measure, such as 8,64K,1M
    #[arg(long, value_parser = parse_size, value_delimiter = ',')]
    #[arg(conflicts_with_all = ["minbytes", "maxbytes", "stepfactor"])]
    sizes: Vec<usize>,

    /// The first size of a sweep [default: 8]
    #[arg(short = 'b', long, value_name = "MIN", value_parser = parse_size)]
    minbytes: Option<usize>,

    /// The largest size of a sweep [default: 128M]
    #[arg(short = 'e', long, value_name = "MAX", value_parser = parse_size)]
    maxbytes: Option<usize>,

    /// The factor between the sizes of a sweep
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 2)]
    stepfactor: usize,

    /// The calls in each of the 7 timed batches [default: 32M / size, from 1 to 1000]
    // Not nccl-tests' `-n`, which is the ranks, as for `run` and `mpirun`.
    #[arg(long, value_name = "N", value_parser = parse_iters)]
    pub iters: Option<NonZeroUsize>,

    /// i8 to i64, u8 to u64, f16, bf16, f32, f64 or bool, or nccl-tests' name for one
    #[arg(short, long, alias = "datatype", value_name = "TYPE", default_value = "f32")]
    pub dtype: DType,

    /// sum, avg, prod, min, max, band, bor, bxor or premul-sum
    #[arg(short, long, default_value = "sum")]
    pub op: ReduceOp,

    /// The root of reduce, broadcast, gather and scatter
    #[arg(short, long, default_value_t = 0)]
    pub root: usize,

    /// Where the buffers live
    #[arg(long, value_enum, ignore_case = true, default_value = "host")]
    pub device: DeviceKind,

    /// Use host buffers from `allocate`, which the ranks of a host read where they lie
    #[arg(long)]
    pub shared: bool,

    /// Write the values anew before each call, as a program would, and time only the calls
    #[arg(long)]
    pub rewrite: bool,

    /// The links between ranks, such as tls or shm,tcp, in place of ALLFOLD_TRANSPORT
    #[arg(long, value_name = "NAMES")]
    pub transport: Option<TransportList>,

    /// Force an algorithm, in place of the planner's choice
    #[arg(long, value_name = "NAME")]
    pub algorithm: Option<Algorithm>,

    /// Reduce from left to right in rank order
    #[arg(long)]
    pub reproducible: bool,

    /// Round sums and averages to int8 or bf16 between hosts, and check them against the error bound
    #[arg(long, value_name = "CODEC")]
    pub compress: Option<Codec>,

    /// Print one JSON object for each size, in place of the table
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DeviceKind {
    Host,
    Wgpu,
    Cuda,
}

fn parse_iters(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "expected a whole number, 1 or more")
}

impl Args {
    /// The sizes to measure, in order.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        if self.pattern == Pattern::Barrier {
            return Ok(vec![0]);
        }
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let min = self.minbytes.unwrap_or(DEFAULT_MIN_BYTES.min(self.maxbytes.unwrap_or(usize::MAX)));
        let max = self.maxbytes.unwrap_or(DEFAULT_MAX_BYTES.max(min));
        ensure!(min <= max, "the first size (-b {min}) is above the largest (-e {max})");
        ensure!(self.stepfactor > 1 || min == max, "the factor (-f) must be 2 or more");
        let next = |size: &usize| {
            let next = size.checked_mul(self.stepfactor)?.max(self.dtype.size());
            (*size < next && next <= max).then_some(next)
        };
        Ok(iter::successors(Some(min), next).collect())
    }

    /// Refuses flags that do not fit each other or a world of `ranks`.
    pub fn check(&self, ranks: usize) -> Result<()> {
        if self.pattern.reduces() {
            self.op.check(self.dtype)?;
        }
        ensure!(self.root < ranks, "root {} is not in a world of {ranks}", self.root);
        ensure!(
            !self.shared || matches!(self.device, DeviceKind::Host),
            "--shared is only for the host's memory"
        );
        let is_direct = self.algorithm.is_none_or(|algorithm| algorithm == Algorithm::Direct);
        ensure!(self.pattern != Pattern::SendRecv || is_direct, "the only algorithm of send-recv is direct");
        Ok(())
    }
}
