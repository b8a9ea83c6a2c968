//! Solves Poisson's equation on the unit square by conjugate gradients. Each rank has a strip of rows.
//!
//! ```sh
//! cargo build --release --example conjugate_gradient
//! allfold run --ranks 4 -- target/release/examples/conjugate_gradient 256
//! ```
//!
//! The argument is the number of inner points along each side.

use allfold::{Communicator, Host, ReduceOp, Result};

const TOLERANCE: f64 = 1e-10;
/// The tags of rows that travel to the rank above, and to the one below.
const UP: u64 = 0;
const DOWN: u64 = 1;

fn main() -> anyhow::Result<()> {
    let world = Communicator::from_env()?;
    let width = std::env::args().nth(1).map_or(Ok(128), |text| text.parse())?;
    anyhow::ensure!(width >= world.world_size(), "each of the {} ranks needs a row", world.world_size());
    let Solution { iterations, error, worst_point, grid } = solve(&world, width)?;
    if world.rank() == 0 {
        let (row, column) = (worst_point / width, worst_point % width);
        println!("{iterations} iterations; the centre is {:.6}", grid[width / 2 * (width + 1)]);
        println!("the largest error is {error:.1e}, in row {row} and column {column}");
    }
    Ok(())
}

struct Solution {
    iterations: usize,
    /// The largest distance from the exact solution, and its index in the grid.
    error: f64,
    worst_point: usize,
    /// All rows, on rank 0 alone.
    grid: Vec<f64>,
}

/// The solution, which is zero on the boundary, and minus its Laplacian times the spacing squared.
fn problem(point: usize, width: usize) -> (f64, f64) {
    let spacing = 1.0 / (width + 1) as f64;
    let [x, y] = [point % width, point / width].map(|index| (index + 1) as f64 * spacing);
    let (across, down) = (x * (1.0 - x), y * (1.0 - y));
    (across * down, 2.0 * (across + down) * spacing * spacing)
}

fn solve(world: &Communicator, width: usize) -> Result<Solution> {
    let len = (width + world.rank()) / world.world_size() * width;
    let first = world.on(&Host).exclusive_scan_value(len, ReduceOp::Sum)?.unwrap_or(0);
    let (exact, mut residual): (Vec<f64>, Vec<f64>) =
        (first..first + len).map(|at| problem(at, width)).unzip();
    let dot = |a: &[f64], b: &[f64]| {
        world.on(&Host).all_reduce_value(a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>(), ReduceOp::Sum)
    };

    let (mut solution, mut direction, mut product) = (vec![0.0; len], residual.clone(), vec![0.0; len]);
    let (mut squares, mut iterations) = (dot(&residual, &residual)?, 0);
    let goal = squares * TOLERANCE * TOLERANCE;
    // Every rank gets the same bits from a sum, so all leave the loop together.
    while squares > goal {
        laplacian(world, width, &direction, &mut product)?;
        let step = squares / dot(&direction, &product)?;
        for at in 0..len {
            solution[at] += step * direction[at];
            residual[at] -= step * product[at];
        }
        let earlier = std::mem::replace(&mut squares, dot(&residual, &residual)?);
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + squares / earlier * *d);
        iterations += 1;
    }

    let errors = solution.iter().zip(exact).map(|(found, exact)| (found - exact).abs()).zip(first as u64..);
    let (error, point) = errors.reduce(|worst, next| if next.0 > worst.0 { next } else { worst }).unwrap();
    let (mut error, mut point) = ([error], [point]);
    world.on(&Host).all_reduce_loc(&mut error, &mut point, ReduceOp::Max)?;
    let grid = world.on(&Host).gather_v_new(&solution, 0)?.buffer;
    Ok(Solution { iterations, error: error[0], worst_point: point[0] as usize, grid })
}

/// Applies the five-point stencil to this rank's `strip`, while its edges travel to the neighbours.
fn laplacian(world: &Communicator, width: usize, strip: &[f64], result: &mut [f64]) -> Result<()> {
    let (rank, last_row) = (world.rank(), strip.len() - width);
    let (mut above, mut below) = (vec![0.0; width], vec![0.0; width]);
    allfold::scope(|scope| {
        let (calls, mut sends, mut receives) = (world.on(&Host).scoped(scope), Vec::new(), Vec::new());
        if rank > 0 {
            receives.push(calls.receive(&mut above[..], rank - 1, DOWN));
            sends.push(calls.send(&strip[..width], rank - 1, UP));
        }
        if rank + 1 < world.world_size() {
            receives.push(calls.receive(&mut below[..], rank + 1, UP));
            sends.push(calls.send(&strip[last_row..], rank + 1, DOWN));
        }
        for (at, result) in result.iter_mut().enumerate() {
            let left = if at % width > 0 { strip[at - 1] } else { 0.0 };
            let right = if at % width + 1 < width { strip[at + 1] } else { 0.0 };
            let up = if at >= width { strip[at - width] } else { 0.0 };
            let down = if at < last_row { strip[at + width] } else { 0.0 };
            *result = 4.0 * strip[at] - left - right - up - down;
        }
        for work in sends {
            work.wait()?;
        }
        receives.into_iter().try_for_each(|work| work.wait().map(drop).map_err(allfold::Error::from))
    })?;
    for column in 0..width {
        result[column] -= above[column];
        result[last_row + column] -= below[column];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_ranks_finds_the_exact_solution() {
        for (size, width) in [(1, 12), (2, 12), (3, 17), (5, 5)] {
            let solutions = Communicator::run_local(size, |world| solve(world, width).unwrap()).unwrap();
            let Solution { iterations, error, worst_point, ref grid } = solutions[0];
            let errors =
                Vec::from_iter(grid.iter().zip(0..).map(|(found, at)| (found - problem(at, width).0).abs()));
            assert_eq!(errors.len(), width * width);
            assert!(error < 1e-10 && (2..4 * width).contains(&iterations), "{error} after {iterations}");
            assert!(errors.iter().all(|&other| other <= error));
            assert_eq!(errors.iter().position(|&other| other == error), Some(worst_point));
            assert!(
                solutions
                    .iter()
                    .all(|other| (other.iterations, other.worst_point) == (iterations, worst_point))
            );
        }
    }
}
