//! The codes in a call's signature, and the words that errors use for them.

use allfold_algorithms::{Algorithm, Collective, executor::Signature};
use allfold_device::{DType, ElementType, ReduceOp};

use crate::{ErrorKind, error::Cause};

/// What a user called, which may take several collectives.
#[derive(Clone, Copy)]
pub(crate) enum CallName {
    Single(Collective),
    Split,
    Sparse,
    AllGatherNew,
    AllToAllNew,
}

const COMPOSITES: [&str; 4] = ["split", "all_reduce_sparse", "all_gather_v_new", "all_to_all_v_new"];
const FIRST_COMPOSITE: u8 = 128;
/// The code of a user's own type or kernel, and of no reduction.
const CUSTOM: u8 = 254;
const NONE: u8 = 255;

impl CallName {
    #[inline]
    pub fn code(self) -> u8 {
        match self {
            Self::Single(collective) => collective as u8,
            Self::Split => FIRST_COMPOSITE,
            Self::Sparse => FIRST_COMPOSITE + 1,
            Self::AllGatherNew => FIRST_COMPOSITE + 2,
            Self::AllToAllNew => FIRST_COMPOSITE + 3,
        }
    }
}

#[inline]
pub(crate) fn element_code(element: ElementType) -> u8 {
    match element {
        ElementType::Builtin(dtype) => dtype as u8,
        _ => CUSTOM,
    }
}

/// The code of no reduction, of a user's kernel, or of a built-in operation.
#[inline]
pub(crate) fn op_code(reduction: Option<Option<ReduceOp>>) -> u8 {
    let Some(op) = reduction else { return NONE };
    let is_op =
        |known: &ReduceOp| op.is_some_and(|op| std::mem::discriminant(known) == std::mem::discriminant(&op));
    ReduceOp::ALL.iter().position(is_op).map_or(CUSTOM, |index| index as u8)
}

pub(super) fn element(code: u8, bytes: u16) -> ElementType {
    DType::ALL.get(usize::from(code)).map_or(ElementType::Plain(bytes.into()), |&dtype| dtype.into())
}

/// A call as its user wrote it, such as `reduce(f32, 4, sum, root 0)`.
pub(super) fn call(signature: &Signature) -> String {
    let Signature { name, count, root, .. } = *signature;
    let element = element(signature.element, signature.element_bytes);
    let Some(&collective) = Collective::ALL.get(usize::from(name)) else {
        return match COMPOSITES.get(usize::from(name.wrapping_sub(FIRST_COMPOSITE))) {
            Some(text) if name == CallName::Split.code() => format!("{text}()"),
            Some(text) if name == CallName::Sparse.code() => format!("{text}({element}, rows of {count})"),
            Some(text) => format!("{text}({element})"),
            None => "an unknown collective".to_owned(),
        };
    };
    let mut arguments = vec![element.to_string(), count.to_string()];
    match ReduceOp::ALL.get(usize::from(signature.op)) {
        Some(op) => arguments.push(op.to_string()),
        None if signature.op == CUSTOM => arguments.push("kernel".to_owned()),
        None => {}
    }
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
pub(super) fn mismatch(mut calls: [(usize, Signature); 2]) -> Cause {
    calls.sort_by_key(|(rank, _)| *rank);
    let [(first_rank, first), (second_rank, second)] = calls;
    let detail = |signature: &Signature| {
        if call(&first) != call(&second) {
            String::new()
        } else if first.reproducible != second.reproducible {
            format!(" with reproducible mode {}", if signature.reproducible == 0 { "off" } else { "on" })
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
    let told = |rank, signature| format!("rank {rank} called {}{}", call(signature), detail(signature));
    let message = format!("{} but {}", told(first_rank, &first), told(second_rank, &second));
    Cause::new(ErrorKind::Mismatch, message, [first_rank, second_rank])
}

/// `rank 3`, or `ranks 1, 2 and 5`, cut short if they are many.
pub(super) fn ranks(ranks: &[usize]) -> String {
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
