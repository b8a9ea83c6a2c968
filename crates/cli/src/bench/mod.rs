//! `allfold bench`

mod args;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod pattern;
mod report;
mod trial;
mod values;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::{
    borrow::BorrowMut,
    io::{self, IsTerminal},
    process::ExitCode,
};

use allfold::{Communicator, Host, RankDevice, ReduceOp};
use anyhow::{Context, Result, ensure};

use crate::launch::{Launch, Node};
pub use args::Args;
use args::DeviceKind;
use device::BenchDevice;
use report::Report;
use trial::Trial;

/// Passes through all the pages of a link, so that the first size does not pay for their first use.
const WARM_UP_BYTES: usize = 1 << 20;

pub fn run(args: Args) -> Result<ExitCode> {
    let sizes = args.sizes()?;
    let sweep_on_device: fn(&Args, &Communicator, &[usize]) -> Result<()> = match args.device {
        DeviceKind::Host if args.shared => {
            |args, world, sizes| sweep_with(args, world, &Host, sizes, |len| Ok(world.allocate(len)?))
        }
        DeviceKind::Host => |args, world, sizes| sweep(args, world, &Host, sizes),
        #[cfg(feature = "wgpu")]
        DeviceKind::Wgpu => |args, world, sizes| sweep(args, world, &wgpu::open(world)?, sizes),
        #[cfg(not(feature = "wgpu"))]
        DeviceKind::Wgpu => anyhow::bail!("the wgpu back end is not in this build; add --features wgpu"),
        #[cfg(feature = "cuda")]
        DeviceKind::Cuda => |args, world, sizes| sweep(args, world, &cuda::open(world)?, sizes),
        #[cfg(not(feature = "cuda"))]
        DeviceKind::Cuda => anyhow::bail!("the cuda back end is not in this build; add --features cuda"),
    };
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        args.check(ranks)?;
        return launch(ranks, args.bind);
    }

    let mut builder = Communicator::builder();
    if let Some(transports) = args.transport.clone() {
        builder = builder.transports(transports);
    }
    let world = builder.connect()?;
    args.check(world.world_size())?;
    sweep_on_device(&args, &world, &sizes).with_context(|| format!("rank {}", world.rank()))?;
    Ok(ExitCode::SUCCESS)
}

/// Runs this same command line as each of `ranks` processes.
fn launch(ranks: usize, bind: bool) -> Result<ExitCode> {
    let (program, arguments) = crate::own_command_with("--launched");
    Launch {
        program,
        arguments,
        ranks,
        min_ranks: ranks,
        max_restarts: None,
        node: Node::ALONE,
        bind,
        replace_gloo: false,
        first_rank_draws: io::stderr().is_terminal(),
    }
    .run()
}

fn sweep<D, B>(args: &Args, world: &Communicator, device: &D, sizes: &[usize]) -> Result<()>
where
    D: RankDevice<u8, Owned = B> + BenchDevice<B>,
    B: BorrowMut<D::Buffer>,
{
    sweep_with(args, world, device, sizes, |len| Ok(device.allocate(len)?))
}

fn sweep_with<D: BenchDevice<B>, B: BorrowMut<D::Buffer>>(
    args: &Args,
    world: &Communicator,
    device: &D,
    sizes: &[usize],
    allocate: impl Fn(usize) -> Result<B>,
) -> Result<()> {
    world.on(&Host).all_reduce(&mut vec![0u8; WARM_UP_BYTES], ReduceOp::Max)?;
    let mut report = (world.rank() == 0).then(|| Report::start(args, world, sizes.len())).transpose()?;
    let mut wrong = 0;
    for &bytes in sizes {
        let trial = Trial::new(args, world, device, bytes, &allocate)?;
        let measurement = trial.measure(|| report.iter().for_each(Report::advance))?;
        wrong += measurement.wrong;
        if let Some(report) = &mut report {
            report.add(bytes, &measurement)?;
        }
    }
    if let Some(report) = report {
        report.finish(wrong)?;
    }
    ensure!(wrong == 0, "{wrong} values were wrong");
    Ok(())
}
