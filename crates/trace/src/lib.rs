//! The file in which a rank records its calls, for `ALLFOLD_TRACE` and `allfold report`.
//!
//! It starts with 4,096 bytes, padded with zeros: the line `allfold trace 1`, then a [`Header`] in
//! postcard's encoding. A ring of *slots* follows, each of 8 little-endian 64-bit words. Word 0 is the slot's
//! sequence number, from 1, times 256, plus its kind. It is 0 while the slot is being written.
//!
//! | Kind | Words 1 to 7 |
//! |---|---|
//! | 1, 2, 3: a call that is in flight, has succeeded, has failed | How many slots back its [`Subject`] starts, with its peer plus 1 in the high half; its number or tag; its size; its start; its end; bytes sent; bytes received |
//! | 4, 5: the first part of a subject, a further part | postcard's encoding, padded with zeros |
//!
//! The file is mapped into memory. So a call costs no system call, and a process that is killed loses nothing.

mod read;
mod ring;
mod write;

use serde::{Deserialize, Serialize};

pub use self::{
    read::{Call, Trace},
    write::{Handle, Writer},
};

/// Raise it when an older reader would misread a file, and keep reading the older ones.
pub const VERSION: u32 = 1;

/// What the name of every file ends in, after a dot.
pub const EXTENSION: &str = "trace";

/// The most that a file grows to. Then new calls replace the oldest.
pub const MAX_BYTES: usize = 8 << 20;

const MAGIC: &str = "allfold trace ";
const HEADER_BYTES: usize = 4096;
const SLOT_WORDS: usize = 8;
const SLOT_BYTES: usize = 8 * SLOT_WORDS;

const IN_FLIGHT: u8 = 1;
const SUCCEEDED: u8 = 2;
const FAILED: u8 = 3;
const SUBJECT: u8 = 4;
const MORE_SUBJECT: u8 = 5;

/// Whose file it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The same in all files of one job.
    pub job: u64,
    /// The rank's number in the world.
    pub rank: usize,
    /// How many ranks the job had when this one joined.
    pub ranks: usize,
    /// The name of its host.
    pub host: String,
    /// Equal for ranks that read one clock.
    pub clock: u64,
    /// That clock's nanoseconds since 1970, at the file's time 0.
    pub epoch: u64,
}

/// What many calls have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    /// The same on every member of the group.
    pub group_id: u64,
    /// The group's name.
    pub group: String,
    /// How many members the group has.
    pub ranks: usize,
    /// Such as `all_reduce`, `send` or `receive`.
    pub call: String,
    /// The type of the elements.
    pub element: String,
    /// The algorithm, if the call has just one.
    pub algorithm: Option<String>,
    /// The caller's label, which may be empty.
    pub label: String,
}

/// What is known of a call when it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Start {
    /// A collective's number in its group, or a message's tag.
    pub number: u64,
    /// The bytes of its largest buffer.
    pub bytes: u64,
    /// A message's other end, as a rank of the world.
    pub peer: Option<usize>,
}

/// What is known of a call when it ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct End {
    /// Whether it returned an error.
    pub has_failed: bool,
    /// Payload bytes sent.
    pub sent: u64,
    /// Payload bytes received.
    pub received: u64,
}
