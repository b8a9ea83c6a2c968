//! The built-in reductions and scaling, as passes of the kernels.

use std::{cell::RefCell, ops::Range};

use super::{
    areas::{Source, Sources},
    kernels::{Kernels, Pass},
};
use crate::{Operands, Result};

/// Small enough to stay in the first-level cache while operands stream past it.
const TILE_BYTES: usize = 8 << 10;

#[repr(align(64))]
struct Tile([u8; TILE_BYTES]);

thread_local! {
    // On the stack it would have to be zeroed for every reduction, however short.
    static TILE: RefCell<Tile> = const { RefCell::new(Tile([0; TILE_BYTES])) };
}

/// Folds three or more operands. Each tile of `to` is written only after all its operands have been
/// read, so any of them may be the destination.
pub fn fold(
    kernels: &Kernels,
    to: &mut [u8],
    sources: &Sources<'_, '_>,
    operands: Operands<'_>,
    divisor: Option<f64>,
    mut slot: Option<&mut [u8]>,
) -> Result<()> {
    TILE.with_borrow_mut(|tile| {
        for range in tiles(to.len(), TILE_BYTES / kernels.widening) {
            let partial = &mut tile.0[..range.len() * kernels.widening];
            let to = &mut to[range.clone()];
            let middle_count = operands.iter().len() - 3;
            let mut operands = operands.iter();
            let mut next = || -> Result<Source<'_>> {
                let source = sources.get(operands.next().expect("the operands were counted"))?;
                Ok(source.map(|bytes| &bytes[range.clone()]))
            };
            kernels.first.run(&mut Pass::new(partial, next()?.or(Some(to)), next()?.or(Some(to))));
            for _ in 0..middle_count {
                kernels.middle.run(&mut Pass::new(partial, None, next()?.or(Some(to))));
            }
            let right = next()?;
            let slot = slot.as_deref_mut().map(|slot| &mut slot[range]);
            kernels.last.run(&mut Pass { to, left: Some(partial), right, divisor, slot });
        }
        Ok(())
    })
}

/// `to = from × factor`: the last pass of a product whose partial result is `factor` throughout.
pub fn scale<W: bytemuck::Pod>(product: &Kernels, to: &mut [u8], from: Source<'_>, factor: W) {
    TILE.with_borrow_mut(|tile| {
        let factors = &mut tile.0[..to.len().saturating_mul(product.widening).min(TILE_BYTES)];
        bytemuck::cast_slice_mut(factors).fill(factor);
        for range in tiles(to.len(), TILE_BYTES / product.widening) {
            let factors = &factors[..range.len() * product.widening];
            let from = from.map(|bytes| &bytes[range.clone()]);
            product.last.run(&mut Pass::new(&mut to[range], Some(factors), from));
        }
    });
}

/// `0..len` in pieces of `tile_len`, of which the last may be shorter.
pub fn tiles(len: usize, tile_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(tile_len).map(move |start| start..len.min(start + tile_len))
}
