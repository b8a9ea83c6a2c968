//! The planner's closed forms against the schedules that are really built.

mod common;

use allfold_algorithms::{
    Algorithm, Call, Collective, Counts, Method, Place, Plan, Scaling, Step, build, checker::check,
};
use allfold_planner::{Candidate, Overrides, Planner};
use common::{call, planner};

/// What a method's plans really take, on elements of one byte.
#[derive(Debug)]
struct Measured {
    rounds: u64,
    bytes: u64,
    scratch_slots: usize,
    longest_chunk: usize,
}

fn scratch_slots(plan: &Plan) -> usize {
    let written = plan.schedule.rounds.iter().flatten().flat_map(|step| match step {
        Step::Send { .. } => &[][..],
        Step::Copy { to, .. } | Step::Reduce { to, .. } | Step::Scale { to, .. } => to,
    });
    written.map(|chunk| if let Place::Scratch(slot) = chunk.place { slot + 1 } else { 0 }).max().unwrap_or(0)
}

fn measure(call: &Call, method: Method, hosts: &[usize]) -> Measured {
    let plans: Vec<_> =
        (0..hosts.len()).map(|position| build(call, method, position, hosts).unwrap()).collect();
    let report = check(&vec![call.clone(); hosts.len()], &plans).unwrap();
    let (mut sent, mut received) = (vec![0; hosts.len()], vec![0; hosts.len()]);
    for message in &report.messages {
        sent[message.from] += message.elements as u64;
        received[message.to] += message.elements as u64;
    }
    Measured {
        rounds: report.rounds() as u64,
        bytes: sent.into_iter().chain(received).max().unwrap(),
        scratch_slots: plans.iter().map(scratch_slots).max().unwrap(),
        longest_chunk: plans[0].layout.input.iter().map(|range| range.len()).max().unwrap_or(0),
    }
}

fn for_each_candidate(
    planner: &Planner,
    call: &Call,
    channels: usize,
    test: impl Fn(Candidate, Measured, String),
) {
    let overrides = Overrides { channels: Some(channels), ..Overrides::default() };
    for candidate in planner.candidates_with(call, 1, overrides).unwrap() {
        let measured = measure(call, candidate.choice.method, planner.hosts());
        let case = format!("{call:?}\non {:?}\n{candidate:?}\n{measured:?}", planner.hosts());
        test(candidate, measured, case);
    }
}

#[test]
fn rounds_bytes_and_scratch_are_never_more_than_predicted() {
    let mut clusters: Vec<Vec<usize>> = (1..=13).flat_map(|size| [vec![size], vec![1; size]]).collect();
    clusters.extend([vec![3, 2], vec![1, 6], vec![4, 3, 3], vec![2, 5, 1, 3, 2], vec![4; 6]]);
    for (number, sizes) in clusters.iter().enumerate() {
        let (planner, size) = (planner(sizes), sizes.iter().sum::<usize>());
        for (&collective, variant) in
            Collective::ALL.iter().flat_map(|c| (0..6).map(move |variant| (c, variant)))
        {
            let mut call = call(collective, 5 * size + 2);
            call.in_place = variant % 2 == 0;
            call.scaling = [Scaling::Never, Scaling::Always, Scaling::IfPartial][variant % 3];
            call.reproducible = variant >= 4;
            if matches!(
                collective,
                Collective::Reduce | Collective::Broadcast | Collective::Gather | Collective::Scatter
            ) {
                call.root = (number + variant) % size;
            }
            if matches!(
                collective,
                Collective::ReduceScatter | Collective::AllGatherV | Collective::Gather | Collective::Scatter
            ) && variant % 4 != 0
            {
                call.counts = Counts::PerRank((0..size).map(|rank| (rank * 7 + variant) % 5 * 3).collect());
            }
            for_each_candidate(&planner, &call, 1 + variant % 3, |predicted, measured, case| {
                assert!(measured.rounds <= predicted.rounds, "{case}");
                assert!(measured.bytes <= predicted.bytes, "{case}");
                assert!(measured.scratch_slots <= predicted.scratch_slots, "{case}");
                assert_eq!(measured.longest_chunk.max(1), predicted.choice.segment, "{case}");
            });
        }
    }
}

/// Whether the formulas leave no slack for equal blocks on equal hosts.
fn is_exact(collective: Collective, method: Method, size: usize, hosts: usize) -> bool {
    match method.algorithm {
        // Ranks that are done with one broadcast, or one partner, start on the next.
        Algorithm::Broadcast => false,
        Algorithm::Pairwise if collective == Collective::AllToAll => size % 2 == 1,
        Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving => size.is_power_of_two(),
        Algorithm::Bruck if collective == Collective::AllToAll => size.is_power_of_two(),
        // The busiest rank of a binary tree has a parent and two children.
        Algorithm::Tree if method.bulk => size != 4,
        Algorithm::Hierarchical if collective == Collective::Broadcast && method.bulk => hosts == 1,
        Algorithm::Hierarchical if collective == Collective::AllReduce && !method.bulk => {
            hosts.is_power_of_two()
        }
        _ => true,
    }
}

#[test]
fn rounds_and_bytes_are_exact_on_regular_groups() {
    for (hosts, each) in (1..=17).map(|each| (1, each)).chain([(2, 4), (4, 2), (3, 3), (5, 1), (8, 4)]) {
        let (planner, size) = (planner(&vec![each; hosts]), hosts * each);
        for &collective in Collective::ALL {
            for_each_candidate(&planner, &call(collective, 6 * size), 2, |predicted, measured, case| {
                if is_exact(collective, predicted.choice.method, size, hosts) {
                    assert_eq!(
                        (measured.rounds, measured.bytes),
                        (predicted.rounds, predicted.bytes),
                        "{case}"
                    );
                }
            });
        }
    }
}
