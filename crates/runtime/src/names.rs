//! The text that ranks compare beside a call's signature: its label, and the name of a user's type.
//!
//! It has no room in a header, so it travels as the payload of a frame that goes ahead of the data.

use allfold_transport::warn_once;

use crate::digest::digest;

/// The longest label that errors show. Ranks compare a hash of all of it.
const SHOWN_BYTES: usize = 200;

/// Ends each text. It is never part of UTF-8.
const END: u8 = 0xff;

/// What a call is known by. Each is empty if the call has none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Names<'a> {
    /// The caller's label. Ranks whose labels differ fail.
    pub label: &'a str,
    /// The name of the caller's own struct. Ranks whose names differ warn, since two types may share
    /// a layout on purpose.
    pub element: &'static str,
}

impl Names<'_> {
    /// Whether the call has neither.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.label.len() | self.element.len() == 0
    }

    /// A hash of the label, or 0 for none.
    pub(crate) fn label_hash(&self) -> u64 {
        digest(0, self.label.bytes().map(u64::from))
    }

    /// The label as errors show it.
    pub(crate) fn shown_label(&self) -> &str {
        &self.label[..self.label.floor_char_boundary(SHOWN_BYTES)]
    }

    /// The names as they travel. A narrow link may cut the end off.
    pub(crate) fn encode(&self) -> Vec<u8> {
        if self.is_empty() {
            return Vec::new();
        }
        let (hash, label) = (self.label_hash().to_le_bytes(), self.shown_label().as_bytes());
        [&hash[..], label, &[END], self.element.as_bytes(), &[END]].concat()
    }

    /// Warns if `peer`, which sent `theirs`, uses another struct than this rank.
    #[cold]
    pub(crate) fn compare_types(&self, peer: usize, theirs: &[u8]) {
        let (ours, theirs) = (self.element.as_bytes(), decode(theirs).1);
        let (is_alike, theirs) = match theirs.strip_suffix(&[END]) {
            Some(whole) => (whole == ours, whole),
            None => (ours.starts_with(theirs), theirs),
        };
        if !is_alike && !ours.is_empty() && !theirs.is_empty() {
            warn_once(&format!(
                "rank {peer} passes {} where this rank passes {}. Their sizes agree, so the bytes of one are \
                 read as the other",
                String::from_utf8_lossy(theirs),
                self.element
            ));
        }
    }
}

/// A peer's label, as far as it travelled.
#[derive(Clone, Debug, Default)]
pub(crate) struct PeerLabel {
    /// A hash of all of it, or 0 for none.
    pub hash: u64,
    /// Its start.
    pub text: String,
}

impl From<&Names<'_>> for PeerLabel {
    fn from(names: &Names) -> Self {
        Self { hash: names.label_hash(), text: names.shown_label().to_owned() }
    }
}

/// The label in encoded names, and the bytes after it.
pub(crate) fn decode(bytes: &[u8]) -> (PeerLabel, &[u8]) {
    let Some((hash, texts)) = bytes.split_first_chunk() else { return (PeerLabel::default(), &[]) };
    let mut texts = texts.splitn(2, |&byte| byte == END);
    let text = String::from_utf8_lossy(texts.next().unwrap_or_default()).into_owned();
    (PeerLabel { hash: u64::from_le_bytes(*hash), text }, texts.next().unwrap_or_default())
}
