//! Every method of every collective, through the checker.

use allfold_algorithms::{
    Algorithm, Call, Collective, Counts, Method, Place, Plan, Scaling, Source, Step, build,
    build_for_compression,
    checker::{Report, check},
};

/// One way to make a call. Each field picks from a short list, round and round.
#[derive(Clone, Copy, Debug)]
struct Variant {
    counts: usize,
    placement: usize,
    hosts: usize,
    root: usize,
    channels: usize,
    scaling: Scaling,
    reproducible: bool,
}

impl Variant {
    const PLAIN: Self = Self {
        counts: 0,
        placement: 0,
        hosts: 0,
        root: 0,
        channels: 1,
        scaling: Scaling::Never,
        reproducible: false,
    };

    /// The lists' lengths share no factor, so consecutive numbers meet every pair of choices.
    fn numbered(number: usize) -> Self {
        Self {
            counts: number,
            placement: number,
            hosts: number,
            root: number / 2,
            channels: [1, 2, 1, 3, 1, 1, 4, 1, 1, 2, 5][number % 11],
            scaling: [Scaling::Never, Scaling::IfPartial, Scaling::Always][number / 3 % 3],
            reproducible: false,
        }
    }

    fn hosts(self, size: usize) -> Vec<usize> {
        let host = |position: usize| match self.hosts % 7 {
            0 => 0,
            1 => position,
            2 => position / 2,
            3 => usize::from(position * 5 >= size * 3),
            4 => position % 3,
            5 => (position + 1).ilog2() as usize,
            _ => ((size - 1 - position) % 5).min(2),
        };
        (0..size).map(host).collect()
    }

    fn counts(self, collective: Collective, position: usize, size: usize) -> Counts<'static> {
        use Collective::*;
        let uneven = |a: usize, b: usize| (a * 7 + b * 3 + 2) % 5 * 3;
        let each = |count: &dyn Fn(usize) -> usize| (0..size).map(count).collect::<Vec<_>>().into();
        match (collective, self.counts % 4) {
            (Barrier, _) => Counts::Equal(0),
            (AllReduce | Reduce | Broadcast | Scan | ExclusiveScan, kind) => {
                Counts::Equal([6 * size, 5 * size + 3, size.div_ceil(2), 0][kind])
            }
            (ReduceScatter | AllGatherV | Gather | Scatter, 1) => {
                Counts::PerRank(each(&|rank| uneven(rank, 0)))
            }
            (ReduceScatter | AllGatherV | Gather | Scatter, 2) => {
                Counts::PerRank(each(&|rank| 2 * usize::from(rank == size / 2)))
            }
            (AllToAll, 1) => Counts::PerPair {
                send: each(&|to| uneven(position, to)),
                receive: each(&|from| uneven(from, position)),
            },
            (_, kind) => Counts::Equal([6, 7, 1, 0][kind]),
        }
    }

    fn calls(self, collective: Collective, size: usize) -> Vec<Call<'static>> {
        use Collective::*;
        let rooted = matches!(collective, Reduce | Broadcast | Gather | Scatter);
        let call = |position: usize| {
            let counts = self.counts(collective, position, size);
            let in_place = [false, true, position.is_multiple_of(2)][self.placement % 3];
            Call {
                collective,
                in_place: in_place && !matches!(counts, Counts::PerPair { .. }),
                counts,
                root: if rooted { [0, size - 1, size / 2, 1 % size, size / 3][self.root % 5] } else { 0 },
                scaling: self.scaling,
                reproducible: self.reproducible,
            }
        };
        (0..size).map(call).collect()
    }
}

fn checked(calls: &[Call], method: Method, hosts: &[usize]) -> (Vec<Plan>, Report) {
    let plan = |(position, call)| build(call, method, position, hosts).unwrap();
    let plans: Vec<_> = calls.iter().enumerate().map(plan).collect();
    match check(calls, &plans) {
        Ok(report) => (plans, report),
        Err(fault) => panic!("{fault}\n{method:?} on hosts {hosts:?}\n{:?}", calls[0]),
    }
}

fn check_every_method(collective: Collective, size: usize, variant: Variant) {
    let (calls, hosts) = (variant.calls(collective, size), variant.hosts(size));
    for method in Method::all_for(&calls[0], &hosts, variant.channels).unwrap() {
        let (plans, report) = checked(&calls, method, &hosts);
        let case = || format!("{method:?} {collective} of {size}, {variant:?}");
        assert!(report.same_order, "{}", case());
        assert!(report.rank_order_fold || !variant.reproducible, "{}", case());
        if calls[0].counts != Counts::Equal(0) {
            assert!(plans.iter().all(|plan| plan.redundant == report.redundant), "{}", case());
        }
        if matches!(calls[0].counts, Counts::PerPair { .. }) {
            assert_eq!(report.messages.len(), size * (size - 1), "{}", case());
        }
    }
}

fn sweep(sizes: impl IntoIterator<Item = usize>, variants: usize) {
    for size in sizes {
        for &collective in Collective::ALL {
            for number in size * variants..(size + 1) * variants {
                check_every_method(collective, size, Variant::numbered(number));
            }
        }
    }
}

#[test]
fn small_worlds_with_every_count_placement_and_host_shape() {
    sweep(1..=9, 4 * 3 * 7);
}

#[test]
fn worlds_of_10_to_25() {
    sweep(10..=25, 7);
}

#[test]
fn worlds_of_26_to_33() {
    sweep(26..=33, 7);
}

#[test]
fn larger_worlds() {
    for (size, number) in [(47, 5), (64, 16), (65, 13), (100, 4), (129, 24)] {
        for &collective in Collective::ALL {
            check_every_method(collective, size, Variant::numbered(number));
        }
    }
}

#[test]
fn schedules_for_compression_cross_between_hosts_in_two_rounds_at_most() {
    for (size, number) in (2..=17).flat_map(|size| (0..4 * 3 * 7).map(move |number| (size, number))) {
        for (collective, crossings) in [(Collective::ReduceScatter, 1), (Collective::AllReduce, 2)] {
            let variant = Variant { scaling: Scaling::Never, ..Variant::numbered(number) };
            let (calls, hosts) = (variant.calls(collective, size), variant.hosts(size));
            let plan = |(position, call)| build_for_compression(call, position, &hosts);
            let plans: Vec<_> = calls.iter().enumerate().map(plan).collect();
            let report = check(&calls, &plans).unwrap_or_else(|fault| panic!("{fault}: {size}, {variant:?}"));
            assert!(!report.redundant);
            for (position, plan) in plans.iter().enumerate() {
                let leaves =
                    |step: &Step| matches!(step, Step::Send { peer, .. } if hosts[*peer] != hosts[position]);
                let rounds = plan.schedule.rounds.iter().filter(|round| round.iter().any(leaves));
                assert!(rounds.count() <= crossings, "{collective} of {size}, {variant:?}");
            }
        }
    }
}

const REDUCTIONS: [Collective; 3] = [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter];

#[test]
fn reproducible_mode_admits_exactly_the_rank_order_folds() {
    for (size, collective) in (1..=12).flat_map(|size| REDUCTIONS.map(|collective| (size, collective))) {
        for number in 0..21 {
            let free = Variant { counts: 0, ..Variant::numbered(number) };
            let strict = Variant { reproducible: true, ..free };
            check_every_method(collective, size, strict);

            let (calls, hosts) = (free.calls(collective, size), free.hosts(size));
            let admitted = Method::all_for(&strict.calls(collective, size)[0], &hosts, 1).unwrap();
            let all = Method::all_for(&calls[0], &hosts, 1).unwrap();
            for method in all.into_iter().filter(|method| !admitted.contains(method)) {
                assert!(
                    !checked(&calls, method, &hosts).1.rank_order_fold,
                    "{method:?} {collective} of {size}"
                );
            }
        }
    }
}

#[test]
fn reproducible_scans_fold_in_rank_order() {
    for (size, number) in (1..=12).flat_map(|size| (0..9).map(move |number| (size, number))) {
        for collective in [Collective::Scan, Collective::ExclusiveScan] {
            check_every_method(collective, size, Variant { reproducible: true, ..Variant::numbered(number) });
        }
    }
}

#[test]
fn one_scan_does_not_pass_for_another_or_for_an_all_reduce() {
    let (hosts, kinds) = ([0; 4], [Collective::Scan, Collective::ExclusiveScan, Collective::AllReduce]);
    for built in kinds {
        let (plans, _) = checked(&Variant::PLAIN.calls(built, 4), method(Algorithm::Direct, false), &hosts);
        for asked in kinds {
            assert_eq!(
                check(&Variant::PLAIN.calls(asked, 4), &plans).is_ok(),
                asked == built,
                "{built} as {asked}"
            );
        }
    }
}

#[test]
fn reproducible_mode_leaves_calls_that_reduce_nothing_alone() {
    for &collective in Collective::ALL.iter().filter(|collective| !collective.reduces()) {
        let methods = |reproducible| {
            Method::all_for(&Variant { reproducible, ..Variant::PLAIN }.calls(collective, 5)[0], &[0; 5], 1)
        };
        assert_eq!(methods(true), methods(false));
    }
}

fn method(algorithm: Algorithm, bulk: bool) -> Method {
    Method { algorithm, bulk, channels: 1 }
}

fn all_reduce_in_place(method: Method, hosts: &[usize]) -> (Vec<Plan>, Report) {
    checked(
        &Variant { placement: 1, ..Variant::PLAIN }.calls(Collective::AllReduce, hosts.len()),
        method,
        hosts,
    )
}

/// One letter a step: send, receive (get), copy, fold, or multiply; in capitals if it writes scratch.
fn outline(plan: &Plan) -> String {
    let letter = |step: &Step| {
        let (letter, to) = match step {
            Step::Send { .. } => return 's',
            Step::Copy { to, from: Source::Peer(_) } => ('g', to),
            Step::Copy { to, .. } => ('c', to),
            Step::Reduce { to, .. } => ('f', to),
            Step::Scale { to, .. } => ('m', to),
        };
        if to.iter().all(|chunk| chunk.place == Place::Output) { letter } else { letter.to_ascii_uppercase() }
    };
    let rounds: Vec<String> =
        plan.schedule.rounds.iter().map(|round| round.iter().map(letter).collect()).collect();
    rounds.join(" ")
}

#[test]
fn all_reduces_in_place_make_no_needless_copy() {
    let outline =
        |algorithm, bulk, size| outline(&all_reduce_in_place(method(algorithm, bulk), &vec![0; size]).0[0]);
    assert_eq!(outline(Algorithm::Direct, false, 1), "");
    assert_eq!(outline(Algorithm::Direct, false, 3), "ssF c");
    assert_eq!(outline(Algorithm::Direct, true, 3), "ssf ssgg");
    assert_eq!(outline(Algorithm::Ring, false, 3), "sf sf sg sg");
    assert_eq!(outline(Algorithm::RecursiveDoubling, false, 4), "sF sf");
    assert_eq!(outline(Algorithm::RecursiveDoubling, false, 8), "sF sF sf");
    assert_eq!(outline(Algorithm::RecursiveDoubling, false, 3), "F sf s");
}

#[test]
fn hierarchy_sends_less_between_hosts_than_a_ring_and_shares_it_out() {
    for hosts in [[0, 0, 0, 1, 1], [0, 1, 0, 1, 0]] {
        let crossing = |method| {
            let mut sent = [0; 5];
            for message in all_reduce_in_place(method, &hosts).1.messages {
                sent[message.from] +=
                    if hosts[message.from] == hosts[message.to] { 0 } else { message.elements };
            }
            sent
        };
        // The buffer has 30 elements.
        assert_eq!(crossing(method(Algorithm::Ring, false)).iter().sum::<usize>(), 96);
        assert_eq!(crossing(method(Algorithm::Hierarchical, false)).iter().sum::<usize>(), 60);
        let by_rails = crossing(method(Algorithm::Hierarchical, true));
        assert_eq!(by_rails.iter().sum::<usize>(), 60);
        assert!(by_rails.iter().all(|sent| (6..=18).contains(sent)), "{by_rails:?}");
    }
}

#[test]
fn channels_take_different_ring_orders_in_the_same_rounds() {
    let (plans, report) =
        all_reduce_in_place(Method { channels: 4, ..method(Algorithm::Ring, false) }, &[0; 8]);
    let receiver = |step: &Step| if let Step::Send { peer, .. } = step { Some(*peer) } else { None };
    assert_eq!(Vec::from_iter(plans[0].schedule.rounds[0].iter().filter_map(receiver)), [1, 7, 3, 5]);
    assert_eq!(report.rounds(), 14);
}

#[test]
fn one_rank_of_16384_builds_alone() {
    let hosts: Vec<usize> = (0..16_384).map(|position| position / 8).collect();
    for &collective in Collective::ALL {
        let counts = Counts::Equal(1 << 20);
        let call = Call {
            collective,
            counts,
            root: 0,
            in_place: true,
            scaling: Scaling::Never,
            reproducible: false,
        };
        for method in Method::all_for(&call, &hosts, 2).unwrap() {
            assert!(!build(&call, method, 9_000, &hosts).unwrap().schedule.rounds.is_empty());
        }
    }
}
