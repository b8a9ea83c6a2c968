//! The hash behind group ids, labels and signatures.

/// A hash that is the same in every build, which the standard library's does not promise.
#[inline]
pub fn digest(seed: u64, words: impl IntoIterator<Item = u64>) -> u64 {
    // Each step is SplitMix64's.
    words.into_iter().fold(seed, |state, word| {
        let mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    })
}
