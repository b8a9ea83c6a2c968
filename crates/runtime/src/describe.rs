//! The codes in a call's signature, and the words that errors use for them.

use std::{mem::discriminant, time::Duration};

use allfold_algorithms::{Algorithm, Collective};
use allfold_device::{Codec, DType, ElementType, ReduceOp};

use crate::{ErrorKind, error::Cause, names::PeerLabel, signature::Signature};

/// What a user called, which may take several collectives.
#[derive(Clone, Copy)]
pub enum CallName {
    /// One collective.
    Single(Collective),
    /// `split`
    Split,
    /// `all_reduce_sparse`
    Sparse,
    /// `all_gather_v_new`
    AllGatherNew,
    /// `all_to_all_v_new`
    AllToAllNew,
    /// `broadcast_new`
    BroadcastNew,
    /// `gather_v_new`
    GatherNew,
    /// `all_reduce_loc` of a minimum
    MinLoc,
    /// `all_reduce_loc` of a maximum
    MaxLoc,
}

/// The calls of several phases as users wrote them, with `T` for the type and `N` for the count.
const COMPOSITES: [&str; 8] = [
    "split()",
    "all_reduce_sparse(T, rows of N)",
    "all_gather_v_new(T)",
    "all_to_all_v_new(T)",
    "broadcast_new(T, root N)",
    "gather_v_new(T, root N)",
    "all_reduce_loc(T, N, min)",
    "all_reduce_loc(T, N, max)",
];
const FIRST_COMPOSITE: u8 = 128;
/// The code of a user's own type.
const PLAIN: u8 = 255;

impl CallName {
    #[inline]
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Single(collective) => collective as u8,
            Self::Split => FIRST_COMPOSITE,
            Self::Sparse => FIRST_COMPOSITE + 1,
            Self::AllGatherNew => FIRST_COMPOSITE + 2,
            Self::AllToAllNew => FIRST_COMPOSITE + 3,
            Self::BroadcastNew => FIRST_COMPOSITE + 4,
            Self::GatherNew => FIRST_COMPOSITE + 5,
            Self::MinLoc => FIRST_COMPOSITE + 6,
            Self::MaxLoc => FIRST_COMPOSITE + 7,
        }
    }
}

#[inline]
pub(crate) fn element_code(element: ElementType) -> u8 {
    match element {
        ElementType::Builtin(dtype) => dtype as u8,
        _ => PLAIN,
    }
}

/// The code of a call's reduction. A pre-multiplied sum's factor is no part of it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reducer(pub(crate) u8);

impl Reducer {
    /// A user's kernel.
    pub const KERNEL: Self = Self(254);
    /// No reduction.
    pub const NONE: Self = Self(255);
    /// The low bits name a built-in operation, and the rest the numbers in an array.
    const OP_BITS: u32 = 4;

    /// A built-in operation.
    #[inline]
    pub fn of(op: ReduceOp) -> Self {
        let index = ReduceOp::ALL.iter().position(|known| discriminant(known) == discriminant(&op));
        Self(index.expect("every operation is listed") as u8)
    }

    /// This built-in operation, on the numbers of elements that are arrays of `scalar`.
    pub fn on_arrays_of(self, scalar: DType) -> Self {
        Self(self.0 | (scalar as u8 + 1) << Self::OP_BITS)
    }

    pub(crate) fn op(self) -> Option<ReduceOp> {
        ReduceOp::ALL.get(usize::from(self.0 % (1 << Self::OP_BITS))).copied()
    }

    pub(crate) fn scalar(self) -> Option<DType> {
        self.op().and(DType::ALL.get(usize::from(self.0 >> Self::OP_BITS).checked_sub(1)?).copied())
    }
}

/// What ranks compare of a call that reduces nothing.
pub(crate) fn signature(name: CallName, element: ElementType, count: usize) -> Signature {
    let mut signature = Signature::default();
    (signature.name, signature.count, signature.op) = (name.code(), count as u64, Reducer::NONE.0);
    (signature.element, signature.element_bytes) = (element_code(element), element.size() as u16);
    signature
}

pub(crate) fn element(code: u8, bytes: u16) -> ElementType {
    DType::ALL.get(usize::from(code)).map_or(ElementType::Plain(bytes.into()), |&dtype| dtype.into())
}

/// Whether `code` is that of a call of one collective.
pub(crate) fn is_single(code: u8) -> bool {
    code < FIRST_COMPOSITE
}

/// The call with this `code`, such as `all_reduce`.
pub(crate) fn name(code: u8) -> String {
    let call = call(&Signature { name: code, ..Signature::default() });
    call.split_once('(').map_or(&*call, |(name, _)| name).to_owned()
}

/// A call as its user wrote it, such as `reduce(f32, 4, sum, root 0)`.
pub(crate) fn call(signature: &Signature) -> String {
    let Signature { name, count, root, .. } = *signature;
    let element = element(signature.element, signature.element_bytes);
    let Some(&collective) = Collective::ALL.get(usize::from(name)) else {
        return match COMPOSITES.get(usize::from(name.wrapping_sub(FIRST_COMPOSITE))) {
            Some(text) => text.replace('N', &count.to_string()).replace('T', &element.to_string()),
            None => "an unknown collective".to_owned(),
        };
    };
    let mut arguments = vec![element.to_string(), count.to_string()];
    let of_scalar =
        Reducer(signature.op).scalar().map_or(String::new(), |scalar| format!(" of each {scalar}"));
    match Reducer(signature.op).op() {
        Some(op) => arguments.push(format!("{op}{of_scalar}")),
        None if signature.op == Reducer::KERNEL.0 => arguments.push("kernel".to_owned()),
        None => {}
    }
    let codec = Codec::ALL.iter().find(|&&codec| signature.flags & Signature::flag_of(codec) != 0);
    arguments.extend(codec.map(|codec| format!("compressed to {codec}")));
    match collective {
        Collective::Barrier => arguments.clear(),
        Collective::Reduce | Collective::Broadcast | Collective::Gather | Collective::Scatter => {
            arguments.push(format!("root {root}"));
        }
        _ => {}
    }
    format!("{}({})", collective.to_string().replace('-', "_"), arguments.join(", "))
}

/// Two ranks' calls side by side, with what differs spelt out where the calls read alike.
pub(crate) fn mismatch(mut calls: [(usize, Signature, PeerLabel); 2]) -> Cause {
    calls.sort_by_key(|(rank, ..)| *rank);
    let [(first_rank, first, first_label), (second_rank, second, second_label)] = calls;
    let detail = |signature: &Signature| {
        if call(&first) != call(&second) || first_label.hash != second_label.hash {
            String::new()
        } else if first.flags != second.flags {
            let is_on = signature.flags & Signature::REPRODUCIBLE != 0;
            format!(" with reproducible mode {}", if is_on { "on" } else { "off" })
        } else if first.algorithm != second.algorithm {
            Algorithm::ALL
                .get(usize::from(signature.algorithm))
                .map_or(String::new(), |by| format!(" by {by}"))
        } else if signature == &second {
            " with other block counts, channels, segment size or hosts".to_owned()
        } else {
            String::new()
        }
    };
    let [first_label, second_label] = labels([&first_label, &second_label]);
    let told = |rank, signature, label| {
        format!("rank {rank} called {}{label}{}", call(signature), detail(signature))
    };
    let message =
        format!("{} but {}", told(first_rank, &first, first_label), told(second_rank, &second, second_label));
    Cause::new(ErrorKind::Mismatch, message, [first_rank, second_rank])
}

/// What follows each of two calls, if either has a label.
pub(crate) fn labels(labels: [&PeerLabel; 2]) -> [String; 2] {
    let without = if labels.iter().all(|label| label.hash == 0) { "" } else { " with no label" };
    labels.map(|label| if label.hash == 0 { without.to_owned() } else { labelled(&label.text) })
}

/// What follows a call that has `label`, which may be empty.
pub(crate) fn labelled(label: &str) -> String {
    if label.is_empty() { String::new() } else { format!(" labelled {label:?}") }
}

/// The message about a `call` whose deadline has passed.
pub(crate) fn timed_out(call: &str, rank: usize, timeout: Duration) -> String {
    format!("{call} timed out on rank {rank} after {}", humantime::format_duration(timeout))
}

/// `rank 3`, or `ranks 1, 2 and 5`, cut short if they are many.
pub(crate) fn ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let mut names: Vec<String> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    if ranks.len() > SHOWN {
        names.push(format!("{} more", ranks.len() - SHOWN));
    }
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("ranks {} and {last}", others.join(", ")),
        _ => format!("rank {}", names.concat()),
    }
}
