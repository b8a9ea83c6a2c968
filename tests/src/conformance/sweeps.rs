//! The cases that the suite runs.

use allfold::{Algorithm, Collective, DType, ReduceOp};

use super::{Case, Counts, Effort, Suite, Values, case::REDUCTIONS, numbers};
use crate::Random;

/// The algorithms that must serve `collective`, in a world of any size.
pub fn algorithms_for(collective: Collective) -> &'static [Algorithm] {
    use Algorithm::*;
    match collective {
        Collective::AllReduce => {
            &[Direct, Ring, Pairwise, RecursiveDoubling, RecursiveHalving, Circulant, Tree, Hierarchical]
        }
        Collective::Reduce => &[Direct, Ring, Tree],
        Collective::ReduceScatter => &[Direct, Ring, Pairwise, RecursiveHalving, Circulant, Hierarchical],
        Collective::Broadcast => &[Direct, Ring, Tree, Hierarchical],
        Collective::AllGather | Collective::AllGatherV => {
            &[Direct, Ring, Pairwise, RecursiveDoubling, Circulant, Hierarchical, Bruck, Broadcast]
        }
        Collective::Gather | Collective::Scatter => &[Direct, Tree],
        Collective::AllToAll => &[Direct, Pairwise, Bruck],
        Collective::Barrier => &[Direct, Dissemination],
        Collective::Scan | Collective::ExclusiveScan => &[Direct, Ring, RecursiveDoubling],
        _ => panic!("the suite does not know {collective}"),
    }
}

/// In reproducible mode, only algorithms that send blocks straight to their owners have to apply.
pub fn may_be_refused(case: &Case) -> bool {
    case.reproducible && !matches!(case.algorithm, None | Some(Algorithm::Direct | Algorithm::Pairwise))
}

/// One way to carry out a collective.
#[derive(Clone, Copy)]
struct Method {
    collective: Collective,
    is_uneven: bool,
    algorithm: Option<Algorithm>,
    channels: Option<usize>,
}

impl Method {
    fn takes(self, op: ReduceOp) -> bool {
        op != ReduceOp::Avg || !self.collective.is_scan()
    }
}

/// Every collective, with equal and uneven blocks, by the planner's choice and by every algorithm.
fn methods() -> Vec<Method> {
    use Collective::*;
    let equal = Collective::ALL.iter().filter(|&&collective| collective != AllGatherV);
    let uneven = [ReduceScatter, AllGatherV, Gather, Scatter, AllToAll].map(|collective| (collective, true));
    let mut methods = Vec::new();
    for (collective, is_uneven) in equal.map(|&collective| (collective, false)).chain(uneven) {
        let planned = Method { collective, is_uneven, algorithm: None, channels: None };
        methods.push(planned);
        for &algorithm in algorithms_for(collective) {
            // Bruck forwards blocks, whose lengths only their own pair would know.
            if !(algorithm == Algorithm::Bruck && collective == AllToAll && is_uneven) {
                methods.push(Method { algorithm: Some(algorithm), ..planned });
            }
        }
        if matches!(collective, AllReduce | ReduceScatter | AllGather | AllGatherV) {
            let ring = Method { algorithm: Some(Algorithm::Ring), ..planned };
            methods.extend([2, 3].map(|channels| Method { channels: Some(channels), ..ring }));
        }
    }
    methods
}

/// Draws what a sweep does not enumerate. Each world gets other draws.
struct Draw<'a> {
    suite: &'a Suite,
    size: usize,
    random: Random,
}

impl Draw<'_> {
    /// A case whose whole array has about `count` elements, or whose blocks have if that is small.
    fn case(&mut self, method: Method, count: usize) -> Case {
        let Self { suite, size, ref mut random } = *self;
        let is_whole = method.collective.counts_whole_buffer();
        let count = if is_whole || count <= 3 { count } else { count.div_ceil(size) + 1 };
        let mut uneven = || -> Vec<usize> {
            (0..size).map(|_| if random.below(4) == 0 { 0 } else { random.below(2 * count + 1) }).collect()
        };
        let counts = match method {
            Method { is_uneven: false, .. } => Counts::Equal(count),
            Method { collective: Collective::AllToAll, .. } => {
                Counts::PerPair((0..size).map(|_| uneven()).collect())
            }
            _ => Counts::PerRank(uneven()),
        };
        let plain = Case::new(method.collective, counts);
        let dtype = random.pick(&suite.types);
        let is_defined = |&op: &ReduceOp| numbers::is_defined(op, dtype) && method.takes(op);
        let ops: Vec<_> = ReduceOp::ALL.iter().copied().filter(is_defined).collect();
        Case {
            form: random.pick(plain.forms()),
            root: random.below(size),
            dtype,
            op: random.pick(&ops),
            factor_in_buffer: random.below(2) == 0,
            seed: random.bits(),
            non_blocking: random.below(4) == 0,
            algorithm: method.algorithm,
            channels: method.channels,
            segment_bytes: suite.segment_bytes,
            ..plain
        }
    }

    /// A sum of 32-bit integers where the suite has them: of all reductions it hides the least.
    fn sensitive_case(&mut self, method: Method, count: usize) -> Case {
        let case = self.case(method, count);
        if self.suite.types.contains(&DType::I32) {
            Case { dtype: DType::I32, op: ReduceOp::Sum, ..case }
        } else {
            case
        }
    }
}

impl Suite {
    fn draw(&self, size: usize, sweep: u64) -> Draw<'_> {
        Draw { suite: self, size, random: Random::new(&[self.seed, size as u64, sweep]) }
    }

    /// Every algorithm of every collective, from no elements to [`Suite::long_count`].
    pub fn algorithm_cases(&self, size: usize) -> Vec<Case> {
        let (mut draw, mut cases) = (self.draw(size, 0), Vec::new());
        let short_counts = [0, 1, 3, size - 1, size + 1, 2 * size + 1];
        for method in methods() {
            cases.push(draw.sensitive_case(method, self.long_count));
            if self.effort == Effort::Sample {
                let count = draw.random.pick(&short_counts);
                cases.push(draw.case(method, count));
                continue;
            }
            cases.push(draw.case(method, self.long_count));
            for count in short_counts {
                let case = draw.sensitive_case(method, count);
                cases.extend(
                    case.forms().iter().map(|&form| Case { form, ..draw.sensitive_case(method, count) }),
                );
            }
        }
        cases
    }

    /// Every operation on every type that it is defined for.
    pub fn type_cases(&self, size: usize) -> Vec<Case> {
        let (mut draw, mut cases) = (self.draw(size, 1), Vec::new());
        let mut methods = methods();
        methods.retain(|method| REDUCTIONS.contains(&method.collective));
        for &dtype in &self.types {
            for &op in ReduceOp::ALL.iter().filter(|&&op| numbers::is_defined(op, dtype)) {
                let methods: Vec<_> = methods.iter().copied().filter(|method| method.takes(op)).collect();
                let drawn = [methods[0], draw.random.pick(&methods)];
                for &method in if self.effort == Effort::Full { &methods[..] } else { &drawn } {
                    // Segments of a few elements would never reach the vector kernels.
                    let count = draw.random.pick(&[33, 67, 70 * size + 1]);
                    cases.push(Case { dtype, op, segment_bytes: None, ..draw.case(method, count) });
                }
            }
        }
        cases
    }

    /// Floats whose order shows, by every algorithm, in reproducible mode and out of it.
    pub fn rounding_cases(&self, size: usize) -> Vec<Case> {
        let (mut draw, mut cases) = (self.draw(size, 2), Vec::new());
        let floats: Vec<_> =
            self.types.iter().copied().filter(|&dtype| numbers::epsilon(dtype).is_some()).collect();
        let modes: &[bool] = if self.exact { &[false, true] } else { &[false] };
        for method in methods().into_iter().filter(|method| REDUCTIONS.contains(&method.collective)) {
            let mut ops =
                vec![ReduceOp::Sum, ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Prod, ReduceOp::PremulSum(1.0)];
            ops.retain(|&op| method.takes(op));
            for &reproducible in modes {
                let drawn = floats.iter().copied().cycle().nth(draw.random.below(4));
                for &dtype in if self.effort == Effort::Full { &floats[..] } else { drawn.as_slice() } {
                    let (op, count) = (draw.random.pick(&ops), draw.random.pick(&[19, self.long_count]));
                    let case = draw.case(method, count);
                    cases.push(Case { dtype, op, reproducible, values: Values::Rounding, ..case });
                }
            }
        }
        cases
    }

    /// `count` calls of any kind.
    pub fn random_cases(&self, size: usize, count: usize) -> Vec<Case> {
        let (mut draw, methods) = (self.draw(size, 3), methods());
        let case = |_| {
            let (method, count) = (draw.random.pick(&methods), draw.random.below(self.long_count + 1));
            draw.case(method, count)
        };
        (0..count).map(case).collect()
    }
}
