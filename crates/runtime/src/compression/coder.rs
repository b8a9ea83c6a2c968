//! The arithmetic of a compressed call: encoding shares, folding them, and decoding results.

use allfold_device::{Area, Encoding, Result};

use super::{
    EXACT_SHARES, ErrorFeedback, RESULTS,
    buffers::Buffers,
    layout::{Layout, Piece},
};

/// Every pass is made on this many blocks before the next, so that they stay in the first-level cache.
const TILE_BLOCKS: usize = 16;

type Tile = [f32; TILE_BLOCKS * Encoding::BLOCK];

/// The host's sums and the encoded results, of the blocks that a rank keeps.
#[derive(Default)]
pub(super) struct Kept {
    sums: Vec<f32>,
    results: Vec<u8>,
}

/// Its methods expect the piece's values to have been fetched, if [`Coder::reads_buffers`].
pub(super) struct Coder<'a> {
    pub layout: &'a Layout,
    pub buffers: Buffers<'a>,
    pub feedback: Option<&'a ErrorFeedback>,
    pub kept: &'a mut Kept,
    /// Whether a result was a NaN or an infinity. Only a call with feedback looks.
    pub has_overflowed: bool,
}

impl Coder<'_> {
    pub fn encoding(&self, area: Area) -> Encoding {
        if area == EXACT_SHARES { Encoding::F32 } else { self.layout.sent }
    }

    /// Whether this rank's share of `area` is the caller's values, and not its host's sums.
    pub fn reads_buffers(&self, area: Area) -> bool {
        area == EXACT_SHARES || !self.layout.shares_host
    }

    /// Fills `frame` with `piece` of `area`.
    pub fn send(&mut self, area: Area, piece: &Piece, frame: &mut [u8]) -> Result<()> {
        let encoding = self.encoding(area);
        if area == RESULTS {
            frame.copy_from_slice(kept(&mut self.kept.results, piece, encoding.block_bytes()));
            return Ok(());
        }
        let [share, rounded]: &mut [Tile; 2] = &mut [[0.0; _]; _];
        for (tile, bytes) in
            piece.tiles(TILE_BLOCKS).zip(frame.chunks_mut(TILE_BLOCKS * encoding.block_bytes()))
        {
            let (share, rounded) = (&mut share[..tile.len()], &mut rounded[..tile.len()]);
            self.read_share(area, &tile, share)?;
            encoding.encode(share, bytes, true);
            if let Some(feedback) = self.feedback.filter(|_| area != EXACT_SHARES) {
                encoding.decode(bytes, rounded);
                feedback.record(tile.values, share, rounded, 1.0);
            }
        }
        Ok(())
    }

    /// Sets `piece` of `area` to this rank's share plus those of `peers`, divided by `divisor`.
    pub fn fold(&mut self, area: Area, piece: &Piece, peers: &[&[u8]], divisor: Option<f32>) -> Result<()> {
        let (encoding, mut offset) = (self.encoding(area), 0);
        let [sum, rounded]: &mut [Tile; 2] = &mut [[0.0; _]; _];
        for tile in piece.tiles(TILE_BLOCKS) {
            let (sum, rounded) = (&mut sum[..tile.len()], &mut rounded[..tile.len()]);
            let len = tile.blocks * encoding.block_bytes();
            self.read_share(area, &tile, sum)?;
            peers.iter().for_each(|share| encoding.add(&share[offset..][..len], sum));
            offset += len;
            if let Some(divisor) = divisor {
                sum.iter_mut().for_each(|sum| *sum /= divisor);
            }
            if area == EXACT_SHARES {
                kept(&mut self.kept.sums, &tile, Encoding::BLOCK).copy_from_slice(sum);
            } else if self.layout.sends_results {
                let encoded = kept(&mut self.kept.results, &tile, encoding.block_bytes());
                encoding.encode(sum, encoded, true);
                encoding.decode(encoded, rounded);
                self.write_result(&tile, rounded)?;
                if let Some(feedback) = self.feedback {
                    feedback.record(tile.values, sum, rounded, divisor.unwrap_or(1.0));
                }
            } else {
                self.write_result(&tile, sum)?;
            }
        }
        self.buffers.flush()
    }

    /// Takes `piece` of the results from a peer.
    pub fn receive(&mut self, piece: &Piece, frame: &[u8]) -> Result<()> {
        let (encoding, values): (_, &mut Tile) = (self.layout.sent, &mut [0.0; _]);
        if piece.kept.is_some() {
            kept(&mut self.kept.results, piece, encoding.block_bytes()).copy_from_slice(frame);
        }
        for (tile, bytes) in piece.tiles(TILE_BLOCKS).zip(frame.chunks(TILE_BLOCKS * encoding.block_bytes()))
        {
            encoding.decode(bytes, &mut values[..tile.len()]);
            self.write_result(&tile, values)?;
        }
        self.buffers.flush()
    }

    fn read_share(&mut self, area: Area, tile: &Piece, share: &mut [f32]) -> Result<()> {
        if !self.reads_buffers(area) {
            share.copy_from_slice(kept(&mut self.kept.sums, tile, Encoding::BLOCK));
            return Ok(());
        }
        let (values, padding) = share.split_at_mut(tile.values.len());
        self.buffers.read(tile.values.start, values)?;
        padding.fill(0.0);
        if let Some(feedback) = self.feedback {
            feedback.repay(tile.values.clone(), values);
        }
        Ok(())
    }

    fn write_result(&mut self, tile: &Piece, result: &[f32]) -> Result<()> {
        let result = &result[..tile.values.len()];
        // With no early exit, it becomes vector instructions.
        let overflows = || result.iter().fold(false, |any, value| any | !value.is_finite());
        self.has_overflowed |= self.feedback.is_some() && overflows();
        self.buffers.write(tile.values.start - self.layout.output_start, result)
    }
}

/// The blocks of `piece` in `store`, which grows to hold them.
fn kept<'s, T: Clone + Default>(store: &'s mut Vec<T>, piece: &Piece, block_len: usize) -> &'s mut [T] {
    let start = piece.kept.expect("a rank sends on only the parts that it folds") * block_len;
    let end = start + piece.blocks * block_len;
    store.resize(store.len().max(end), T::default());
    &mut store[start..end]
}
