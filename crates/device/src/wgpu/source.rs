//! The WGSL of a shader: fragments, and the code that is written for each variant.

use std::collections::HashSet;

use allfold_kernels::wgsl;
use smallvec::SmallVec;

use crate::DType;

/// The most that every Vulkan device allows. A GPU starts only so many workgroups a second.
pub const WORKGROUP_SIZE: u32 = 128;
/// The bytes of a `vec4u`.
pub const VECTOR_BYTES: u64 = 16;
/// Every name that the fragments declare gets this prefix, so that a user's source may have any other.
const PREFIX: &str = "allfold_";
pub const ENTRY_POINT: &str = "allfold_fold";

/// What one pipeline of a shader can do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    /// Any step that binds up to this many buffers.
    Words { slots: usize },
    /// One kind of step on whole vectors.
    Vectors(VectorFold),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VectorFold {
    /// The shader's `operation()` and `ending()`.
    pub operation: u32,
    pub ending: u32,
    pub operands: SmallVec<[Load; 4]>,
    /// The slot of each destination.
    pub destinations: SmallVec<[usize; 1]>,
}

/// How an operand is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    pub slot: usize,
    /// Whether it starts within a vector.
    pub is_shifted: bool,
}

impl Variant {
    /// The buffers that it binds, besides its step.
    pub fn slots(&self) -> usize {
        match self {
            Self::Words { slots } => *slots,
            Self::Vectors(fold) => {
                let operands = fold.operands.iter().map(|load| load.slot);
                operands.chain(fold.destinations.iter().copied()).max().unwrap_or(0)
            }
        }
    }
}

/// The WGSL of one type and arithmetic.
pub struct ShaderSource {
    pub element_bytes: usize,
    fragments: String,
    /// A user's source, and the code that joins it to the fragments.
    user_source: String,
}

/// The fragment that says how `dtype` is stored.
pub fn format_of(dtype: DType) -> &'static str {
    match dtype {
        DType::I8 | DType::I16 | DType::I32 => wgsl::SIGNED,
        DType::U8 | DType::U16 | DType::U32 | DType::F32 => wgsl::UNSIGNED,
        DType::I64 => wgsl::SIGNED_LONG,
        DType::U64 | DType::F64 => wgsl::UNSIGNED_LONG,
        DType::F16 => wgsl::F16,
        DType::Bf16 => wgsl::BF16,
        DType::Bool => wgsl::BOOL,
    }
}

impl ShaderSource {
    pub fn builtin(dtype: DType) -> Self {
        let arithmetic = match dtype {
            DType::F64 => wgsl::DOUBLE,
            _ if dtype.is_float() => wgsl::SINGLE,
            _ => wgsl::INTEGER,
        };
        Self::new(dtype.size(), &[format_of(dtype), arithmetic], String::new())
    }

    /// `user_source` comes first, so that errors have its line numbers. It uses and declares the
    /// fragments' names with their prefix.
    pub fn new(element_bytes: usize, fragments: &[&str], user_source: String) -> Self {
        Self { element_bytes, fragments: fragments.join("\n"), user_source }
    }

    /// The whole module of `variant`.
    pub fn text(&self, variant: &Variant) -> String {
        let (lanes, words) = (4usize.div_ceil(self.element_bytes), self.element_bytes.div_ceil(4));
        let constants = format!(
            "const LANES = {lanes}u;\nconst WORDS = {words}u;\nconst WORKGROUP_SIZE = {WORKGROUP_SIZE}u;"
        );
        let (entry, item, written) = match variant {
            Variant::Words { slots } => (wgsl::WORDS, "u32", word_access(*slots)),
            Variant::Vectors(fold) => {
                (wgsl::VECTORS, "vec4u", vector_fold(fold, VECTOR_BYTES as usize / self.element_bytes))
            }
        };
        // All are writable, since wgpu refuses one buffer that is bound both ways.
        let buffers = lines(1..=variant.slots(), |n| {
            format!("@group(0) @binding({n}) var<storage, read_write> slot{n}: array<{item}>;")
        });
        let own = [&constants, wgsl::STEP, &buffers, entry, &written, &self.fragments].join("\n");
        format!("{}\n{}", self.user_source, prefixed(&own))
    }
}

fn lines<T>(items: impl IntoIterator<Item = T>, line: impl FnMut(T) -> String) -> String {
    items.into_iter().map(line).collect::<Vec<_>>().join("\n")
}

/// `read_word` and `write_word`, which choose among `slots` buffers.
///
/// An operand that is shifted into line reaches one word outside its binding; those bits are never stored.
fn word_access(slots: usize) -> String {
    let reads = lines(1..=slots, |n| {
        format!("case {n}u: {{ return slot{n}[min(word, arrayLength(&slot{n}) - 1u)]; }}")
    });
    let writes = lines(1..=slots, |n| format!("case {n}u: {{ slot{n}[word] = bits; }}"));
    format!(
        "fn read_word(slot: u32, word: u32) -> u32 {{
    switch slot {{
        {reads}
        default: {{ return job.data[min(word / 4u, arrayLength(&job.data) - 1u)][word % 4u]; }}
    }}
}}
fn write_word(slot: u32, word: u32, bits: u32) {{
    switch slot {{
        {writes}
        default: {{}}
    }}
}}"
    )
}

/// `operation`, `ending` and `fold_vector`, for vectors of this many `elements`.
///
/// Each element has a variable of its own, since the counter that wgpu adds to every loop can keep a
/// driver from unrolling it.
fn vector_fold(fold: &VectorFold, elements: usize) -> String {
    let VectorFold { operation, ending, operands, destinations } = fold;
    let load = |Load { slot, is_shifted }, operand: &str| {
        let array = if slot == 0 { "job.data".to_owned() } else { format!("slot{slot}") };
        let at = format!("place({operand}).index + unit");
        if is_shifted {
            format!("    vector = shifted({array}[{at}], {array}[{at} + 1u], place({operand}).shift);")
        } else {
            format!("    vector = {array}[{at}];")
        }
    };
    let first = load(operands[0], "0u");
    let start = lines(0..elements, |n| format!("    var e{n} = extract(vector, {n}u);"));
    let operate = lines(0..elements, |n| format!("    e{n} = operate(e{n}, extract(vector, {n}u));"));
    // Operands that are read alike share a loop, so that the code does not grow with the ranks.
    let mut end = 1;
    let others = lines(operands[1..].chunk_by(Load::eq), |alike| {
        let start = end;
        end += alike.len();
        match *alike {
            [only] => format!("{}\n{operate}", load(only, &format!("{start}u"))),
            _ => format!(
                "    for (var n = {start}u; n < {end}u; n++) {{\n{}\n{operate} }}",
                load(alike[0], "n")
            ),
        }
    });
    let finish = lines(0..elements, |n| format!("    vector = insert(vector, {n}u, finish(e{n}));"));
    let stores = lines((operands.len()..).zip(destinations), |(n, slot)| {
        format!("    let to{n} = place({n}u).index + unit; if is_stored {{ slot{slot}[to{n}] = vector; }}")
    });
    format!(
        "fn operation() -> u32 {{ return {operation}u; }}
fn ending() -> u32 {{ return {ending}u; }}
fn fold_vector(unit: u32, is_stored: bool) {{
    var vector: vec4u;
{first}\n{start}\n{others}\n{finish}\n{stores}
}}"
    )
}

/// `source`, with [`PREFIX`] on each name that it declares or leaves for others to declare.
fn prefixed(source: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let mut names = HashSet::from(["Value", "widen", "narrow", "operate", "finish"]);
    for line in source.lines().filter(|line| !line.starts_with([' ', '/'])) {
        let mut words = line.split(is_separator).filter(|word| !word.is_empty());
        names.extend(match words.find(|word| ["alias", "const", "fn", "struct", "var"].contains(word)) {
            // Its address space and its access come first.
            Some("var") => words.nth(2),
            _ => words.next(),
        });
    }
    let is_name = |token: &str| names.contains(token.trim_end_matches(is_separator));
    let tokens = source.split_inclusive(is_separator);
    tokens.flat_map(|token| [if is_name(token) { PREFIX } else { "" }, token]).collect()
}
