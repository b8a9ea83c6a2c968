//! The suite's sparse all-reduces.

use std::{borrow::Borrow, collections::BTreeMap};

use allfold::{Collective, Communicator, DType, ReduceOp};

use super::{Case, Counts, Failure, Suite, numbers};
use crate::{Random, TestDevice};

impl Suite {
    /// Sums sparse arrays of every type, whose indices repeat within ranks and between them.
    pub(super) fn check_sparse(
        &self,
        world: &Communicator,
        device: &impl TestDevice,
    ) -> Result<usize, Failure> {
        for (number, &dtype) in self.types.iter().enumerate() {
            let (row_len, most_rows) =
                [(3, 3), (1, 3), (17, 2), (2, 0), (0, 3)][(number + world.world_size()) % 5];
            let case = SparseCase { dtype, row_len, most_rows, seed: self.seed + number as u64 };
            case.verify(world, device, number % 2 == 1).map_err(|fault| Failure::new(world, fault, &case))?;
        }
        Ok(self.types.len())
    }
}

#[derive(Debug)]
struct SparseCase {
    dtype: DType,
    row_len: usize,
    most_rows: usize,
    seed: u64,
}

impl SparseCase {
    fn rows_of(&self, rank: usize) -> Vec<(u64, Vec<u64>)> {
        let mut random = Random::new(&[self.seed, rank as u64]);
        let row = |mut random: Random| {
            let sum = Case::new(Collective::AllReduce, Counts::Equal(self.row_len));
            let sum = Case { dtype: self.dtype, seed: random.bits(), ..sum };
            let index = random.pick(&[0, 5, 6, 1 << 40, u64::MAX]);
            (index, (0..self.row_len).map(|position| numbers::input(&sum, rank, position)).collect())
        };
        (0..random.below(self.most_rows + 1)).map(|_| row(Random::new(&[random.bits()]))).collect()
    }

    fn verify(
        &self,
        world: &Communicator,
        device: &impl TestDevice,
        non_blocking: bool,
    ) -> Result<(), String> {
        let mut by_index = BTreeMap::<u64, Vec<Vec<u64>>>::new();
        for (index, row) in (0..world.world_size()).flat_map(|rank| self.rows_of(rank)) {
            by_index.entry(index).or_default().push(row);
        }
        let sums = by_index.values().flat_map(|rows| {
            (0..self.row_len)
                .map(|at| numbers::reduce(self.dtype, ReduceOp::Sum, rows.iter().map(|row| row[at])))
        });
        let expected = (by_index.keys().copied().collect(), numbers::to_bytes(self.dtype, sums));

        let (indices, rows): (Vec<u64>, Vec<Vec<u64>>) = self.rows_of(world.rank()).into_iter().unzip();
        let rows = device.upload(&numbers::to_bytes(self.dtype, rows.concat()));
        let on = world.on(device.device()).as_type(self.dtype);
        let sum = if non_blocking {
            let work = on.non_blocking().all_reduce_sparse(&indices, rows, self.row_len);
            work.wait().map(|(_, sum)| sum).map_err(allfold::Error::from)
        } else {
            on.all_reduce_sparse(&indices, rows.borrow(), self.row_len)
        };
        let sum = sum.map_err(|error| format!("the call failed with {error:?}"))?;
        let ours = (sum.indices, device.download(sum.rows.borrow()));
        if ours == expected { Ok(()) } else { Err(format!("the sum is {ours:?}, not {expected:?}")) }
    }
}
