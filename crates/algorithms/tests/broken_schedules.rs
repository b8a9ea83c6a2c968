//! Plans with one fault put in, which the checker must name.

use allfold_algorithms::{
    Algorithm, Call, Chunk, Collective, Counts, Method, Place, Plan, Scaling, Source, Step, build,
    checker::{FaultKind, Report, check},
};

/// Sound plans for three ranks, to be broken.
struct Case {
    calls: Vec<Call<'static>>,
    plans: Vec<Plan>,
}

impl Case {
    fn new(collective: Collective, algorithm: Algorithm, adjust: impl Fn(&mut Call)) -> Self {
        let counts = Counts::Equal(if collective == Collective::Barrier { 0 } else { 6 });
        let mut call = Call {
            collective,
            counts,
            root: 0,
            in_place: false,
            scaling: Scaling::Never,
            reproducible: false,
        };
        adjust(&mut call);
        let method = Method { algorithm, bulk: false, channels: 1 };
        let plans = (0..3).map(|position| build(&call, method, position, &[0; 3]).unwrap()).collect();
        let case = Self { calls: vec![call; 3], plans };
        case.report();
        case
    }

    fn all_reduce(algorithm: Algorithm) -> Self {
        Self::new(Collective::AllReduce, algorithm, |_| {})
    }

    fn rounds(&mut self, rank: usize) -> &mut Vec<Vec<Step>> {
        &mut self.plans[rank].schedule.rounds
    }

    /// What the step sends, or else writes.
    fn chunks(&mut self, rank: usize, round: usize, step: usize) -> &mut Vec<Chunk> {
        match &mut self.rounds(rank)[round][step] {
            Step::Send { from, .. } => from,
            Step::Copy { to, .. } | Step::Reduce { to, .. } | Step::Scale { to, .. } => to,
        }
    }

    /// The operands and `completes` of the round's reduction.
    fn reduction(&mut self, rank: usize, round: usize) -> (&mut Vec<Source>, &mut bool) {
        match self.rounds(rank)[round].last_mut() {
            Some(Step::Reduce { operands, completes, .. }) => (operands, completes),
            other => panic!("{other:?} is no reduction"),
        }
    }

    fn report(&self) -> Report {
        check(&self.calls, &self.plans).unwrap()
    }

    #[track_caller]
    fn fails_with(&self, kind: FaultKind) -> String {
        let fault = check(&self.calls, &self.plans).expect_err("the checker let it pass");
        assert_eq!(fault.kind(), kind, "{fault}");
        fault.to_string()
    }
}

fn in_place(call: &mut Call) {
    call.in_place = true;
}

#[test]
fn everyone_sends_before_receiving() {
    let mut case = Case::all_reduce(Algorithm::Ring);
    for rank in 0..3 {
        let receive = case.rounds(rank)[0].split_off(1);
        case.rounds(rank).insert(1, receive);
    }
    let message = case.fails_with(FaultKind::Deadlock);
    assert_eq!(message, "stuck for good: rank 0 in round 0, rank 1 in round 0, rank 2 in round 0");
}

#[test]
fn a_reduction_needs_all_its_peers_at_once() {
    // Rank 2 sends its share only after a signal that rank 1 gives once its own share is taken.
    let mut case = Case::new(Collective::Reduce, Algorithm::Direct, |_| {});
    case.rounds(1).push(vec![Step::Send { peer: 2, from: vec![] }]);
    case.rounds(2).insert(0, vec![Step::Copy { to: vec![], from: Source::Peer(1) }]);
    case.fails_with(FaultKind::Deadlock);
}

#[test]
fn messages_on_a_link_match_in_the_order_of_their_steps() {
    let mut case = Case::new(Collective::Reduce, Algorithm::Direct, |_| {});
    case.rounds(1)[0].push(Step::Send { peer: 0, from: vec![] });
    case.rounds(0)[0].push(Step::Copy { to: vec![], from: Source::Peer(1) });
    case.report();
    case.rounds(1)[0].reverse();
    case.fails_with(FaultKind::LengthMismatch);
}

#[test]
fn a_send_or_a_receive_is_missing() {
    for step in 0..2 {
        let mut case = Case::all_reduce(Algorithm::Ring);
        case.rounds(1)[3].remove(step);
        case.fails_with(FaultKind::Unmatched);
    }
}

#[test]
fn chunks_differ_in_length_though_the_message_does_not() {
    let uneven = |call: &mut Call| call.counts = Counts::PerRank(vec![1, 2, 3].into());
    let mut case = Case::new(Collective::ReduceScatter, Algorithm::RecursiveHalving, uneven);
    case.chunks(1, 0, 0).reverse();
    case.fails_with(FaultKind::LengthMismatch);
}

#[test]
fn a_reduction_overwrites_what_is_being_sent() {
    let mut case = Case::new(Collective::AllReduce, Algorithm::Direct, in_place);
    case.chunks(2, 0, 2)[0].place = Place::Output;
    case.rounds(2).pop();
    assert!(case.fails_with(FaultKind::Race).starts_with("rank 2, round 0, step 0: "));
}

#[test]
fn two_steps_write_one_scratch_slot() {
    let mut case = Case::new(Collective::AllToAll, Algorithm::Direct, in_place);
    case.chunks(0, 0, 3)[0].place = case.chunks(0, 0, 2)[0].place;
    case.fails_with(FaultKind::Race);
}

#[test]
fn two_rounds_that_depend_on_each_other_are_merged() {
    let mut case = Case::new(Collective::Broadcast, Algorithm::Ring, |_| {});
    let forward = case.rounds(1).pop().unwrap();
    case.rounds(1)[0].extend(forward);
    case.fails_with(FaultKind::Race);
}

#[test]
fn the_input_is_written() {
    let mut case = Case::all_reduce(Algorithm::Ring);
    case.chunks(0, 0, 1)[0].place = Place::Input;
    case.fails_with(FaultKind::ForbiddenWrite);
}

#[test]
fn a_partial_sum_lands_in_a_block_that_is_no_result() {
    let mut case = Case::new(Collective::ReduceScatter, Algorithm::Ring, in_place);
    case.chunks(0, 0, 1)[0].place = Place::Output;
    case.chunks(0, 1, 0)[0].place = Place::Output;
    case.fails_with(FaultKind::ForbiddenWrite);
}

#[test]
fn unwritten_scratch_or_output_is_sent() {
    for place in [Place::Scratch(0), Place::Output] {
        let mut case = Case::all_reduce(Algorithm::Ring);
        case.chunks(0, 0, 0)[0].place = place;
        case.fails_with(FaultKind::UnwrittenRead);
    }
}

#[test]
fn a_share_is_counted_twice() {
    let mut case = Case::all_reduce(Algorithm::Direct);
    let (operands, _) = case.reduction(1, 0);
    operands.push(operands[1].clone());
    assert!(case.fails_with(FaultKind::DoubledShare).ends_with("the share of rank 1 is counted twice"));
}

#[test]
fn a_share_is_left_out() {
    let mut case = Case::all_reduce(Algorithm::Direct);
    let (operands, completes) = case.reduction(1, 0);
    operands.remove(1);
    *completes = false;
    assert_eq!(case.fails_with(FaultKind::LostShare), "rank 1: output 0..6 lacks the shares of ranks [1]");
}

#[test]
fn a_result_stays_in_scratch_or_in_the_input() {
    let mut case = Case::new(Collective::AllReduce, Algorithm::Direct, in_place);
    case.rounds(0).pop();
    case.fails_with(FaultKind::LostShare);

    let mut case = Case::new(Collective::AllGather, Algorithm::Direct, |_| {});
    case.rounds(2)[0].pop();
    case.fails_with(FaultKind::LostShare);
}

#[test]
fn the_wrong_block_is_sent() {
    for collective in [Collective::ReduceScatter, Collective::AllToAll, Collective::Scatter] {
        let mut case = Case::new(collective, Algorithm::Direct, |_| {});
        case.chunks(0, 0, 0)[0].block = 2;
        case.fails_with(FaultKind::Misplaced);
    }
}

#[test]
fn blocks_from_two_ranks_change_places() {
    let mut case = Case::new(Collective::AllToAll, Algorithm::Direct, |_| {});
    case.plans[0].layout.output.swap(1, 2);
    case.fails_with(FaultKind::Misplaced);
}

#[test]
fn completes_is_set_too_early_or_never() {
    for round in 0..2 {
        let mut case = Case::all_reduce(Algorithm::Ring);
        *case.reduction(0, round).1 ^= true;
        case.fails_with(FaultKind::WrongCompletes);
    }
}

#[test]
fn scaling_is_missing_doubled_unasked_or_bypassed() {
    let scaled = |scaling| Case::new(Collective::AllReduce, Algorithm::Ring, |call| call.scaling = scaling);
    for scaling in [Scaling::Always, Scaling::IfPartial] {
        let mut case = scaled(scaling);
        case.plans[1] = scaled(Scaling::Never).plans.remove(1);
        case.fails_with(FaultKind::WrongScaling);

        let mut case = scaled(scaling);
        let again = case.rounds(1)[0].clone();
        case.rounds(1).insert(0, again);
        case.fails_with(FaultKind::WrongScaling);

        let case = Case { calls: scaled(Scaling::Never).calls, ..scaled(scaling) };
        case.fails_with(FaultKind::WrongScaling);

        let mut case = scaled(scaling);
        case.chunks(1, 1, 0)[0].place = Place::Input;
        case.fails_with(FaultKind::WrongScaling);
    }
}

#[test]
fn a_barrier_lacks_its_last_round() {
    let mut case = Case::new(Collective::Barrier, Algorithm::Dissemination, |_| {});
    (0..3).for_each(|rank| case.rounds(rank).truncate(1));
    assert_eq!(case.fails_with(FaultKind::EarlyExit), "rank 2 can leave before rank 0 has entered");
}

#[test]
fn a_barrier_passes_on_what_it_has_not_heard_yet() {
    // Two laps of a ring make a barrier of three, but only one after the other.
    let mut case = Case::new(Collective::Barrier, Algorithm::Dissemination, |_| {});
    (0..3).for_each(|rank| case.rounds(rank)[1] = case.rounds(rank)[0].clone());
    case.report();
    (0..3).for_each(|rank| *case.rounds(rank) = vec![case.rounds(rank).concat()]);
    case.fails_with(FaultKind::EarlyExit);
}

#[test]
fn ill_formed_plans() {
    let breakages: [fn(&mut Case); 7] = [
        |case| case.rounds(0).push(vec![]),
        |case| case.rounds(0).push(vec![Step::Send { peer: 0, from: vec![] }]),
        |case| case.rounds(0).push(vec![Step::Send { peer: 3, from: vec![] }]),
        |case| case.reduction(0, 0).0.truncate(1),
        |case| case.reduction(0, 0).0.push(Source::Peer(2)),
        |case| case.chunks(0, 0, 0)[0].block = 3,
        |case| case.plans[0].layout.output[1] = 1..3,
    ];
    for breakage in breakages {
        let mut case = Case::all_reduce(Algorithm::Ring);
        breakage(&mut case);
        case.fails_with(FaultKind::Malformed);
    }
}

#[test]
fn another_operand_order_is_reported() {
    let mut case = Case::all_reduce(Algorithm::Direct);
    let report = case.report();
    assert!(report.same_order && report.rank_order_fold && report.redundant);

    case.reduction(0, 0).0.reverse();
    let report = case.report();
    assert!(!report.same_order && !report.rank_order_fold);

    (1..3).for_each(|rank| case.reduction(rank, 0).0.reverse());
    let report = case.report();
    assert!(report.same_order && !report.rank_order_fold);
}
