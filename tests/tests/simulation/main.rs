//! Whole jobs in simulated time, with delays, mismatches, deaths and split networks at random steps.
//!
//! A seed fixes a run. `ALLFOLD_TEST_SEEDS=7..8` repeats one, with the ignored test.

mod admission;
mod calls;
mod control;
mod elastic;
mod network;
mod scale;
mod scheduler;
mod story;

use std::{collections::BTreeMap, env, ops::Range, sync::Arc};

use allfold::{Communicator, ErrorKind};
use allfold_tests::watchdog;
use control::{Control, Cut, Signs};
use story::{Chapter, LIVENESS, Slip, Story, TIMEOUT, run_job};

/// How often each kind of ending came about.
type Census = BTreeMap<String, usize>;

/// Checks how the ranks' groups ended. Hangs and wrong results have panicked already.
fn judge(story: &Story, ranks: &[Vec<Chapter>]) -> Result<(), &'static str> {
    let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
    let slip = story.slip.map(|(slip, ..)| slip);
    let stalls = matches!(slip, Some(Slip::Stall(_)));
    // Only then is a rank that seems gone really gone.
    let only_deaths = !story.splits && !stalls;
    let chapters =
        || ranks.iter().enumerate().flat_map(|(rank, own)| own.iter().map(move |chapter| (rank, chapter)));
    for (rank, chapter) in chapters() {
        let alike = || chapters().filter(|(_, other)| other.lineage == chapter.lineage);
        let (Err(error), Some((next, took))) = (&chapter.calls, &chapter.shrink) else {
            let must_fail = chapter.lineage.len() == 1 && matches!(slip, Some(Slip::Mismatch | Slip::Abort));
            require(!must_fail, "a mismatch or an abort went unnoticed")?;
            continue;
        };
        let has_cause = story.splits
            || !story.victims.is_empty()
            || (slip.is_some() && (stalls || chapter.lineage.len() == 1));
        require(has_cause, "a call failed for no reason")?;
        require(
            stalls || (error.kind() != ErrorKind::Timeout && *took < TIMEOUT),
            "a deadline was waited out",
        )?;

        let is_sure = |rank| only_deaths && !story.victims.contains(&rank);
        let may_be_missed = |missed: usize| {
            let has_ended = |(other, theirs): (usize, &Chapter)| {
                other == missed && !matches!(theirs.shrink, Some((Ok(_), _)))
            };
            !is_sure(rank) || story.victims.contains(&missed) || chapters().any(has_ended)
        };
        let members = match next {
            Ok(members) => members,
            Err(error) => {
                require(!is_sure(rank) || story.min_ranks > 1, "a survivor could not go on")?;
                require(error.ranks().iter().copied().all(may_be_missed), "a living rank was missed")?;
                continue;
            }
        };
        require(members.len() >= story.min_ranks && members.contains(&rank), "a wrong group")?;
        let mut missed =
            chapter.lineage.last().unwrap().iter().copied().filter(|rank| !members.contains(rank));
        require(missed.all(may_be_missed), "a living rank was left out")?;
        for (other, theirs) in alike() {
            if let Some((Ok(theirs), _)) = &theirs.shrink
                && ((is_sure(rank) && is_sure(other)) || (members.contains(&other) && theirs.contains(&rank)))
            {
                require(members == theirs, "survivors disagree")?;
            }
        }
    }
    let finished = || {
        chapters()
            .filter(|(_, chapter)| chapter.calls.is_ok())
            .map(|(_, chapter)| chapter.lineage.last().unwrap())
    };
    let overlap = finished().all(|one| finished().all(|other| one.iter().any(|rank| other.contains(rank))));
    require(story.min_ranks == 1 || overlap, "both sides of a split carried on")
}

fn simulate(seeds: Range<u64>) -> Census {
    let mut census = Census::new();
    for seed in seeds {
        let (story, _watchdog) = (Story::new(seed), watchdog());
        let ranks = story.run();
        judge(&story, &ranks).unwrap_or_else(|fault| panic!("{fault}\n{story:?}\n{}", describe(&ranks)));
        for chapter in ranks.iter().flatten() {
            let ending = match (&chapter.calls, &chapter.shrink) {
                (Err(error), Some((Ok(_), _))) => format!("{:?}, then shrank", error.kind()),
                (Err(_), _) => "could not shrink".to_owned(),
                (Ok(()), _) => format!("finished in group {}", chapter.lineage.len()),
            };
            *census.entry(ending).or_default() += 1;
        }
    }
    census
}

fn describe(ranks: &[Vec<Chapter>]) -> String {
    let lines = ranks
        .iter()
        .enumerate()
        .flat_map(|(rank, own)| own.iter().map(move |chapter| format!("rank {rank}: {chapter:?}\n")));
    lines.collect()
}

#[test]
fn no_run_hangs_or_reports_a_wrong_result() {
    let census = simulate(0..400);
    let shrinks = ["Mismatch", "Timeout", "Lost", "Aborted"].map(|kind| format!("{kind}, then shrank"));
    for ending in shrinks.iter().map(String::as_str).chain([
        "could not shrink",
        "finished in group 1",
        "finished in group 3",
    ]) {
        assert!(census.contains_key(ending), "no rank's group ended in {ending:?}: {census:#?}");
    }
}

/// Ranks 0 and 1 lose each other. Rank 2 still reaches both, so it can only learn of that from them.
#[test]
fn a_rank_that_is_cut_off_before_a_group_is_made_fails_it_for_all() {
    let _watchdog = watchdog();
    let cuts = [Cut { rank: 0, step: 0, counts_notices: false, pairs: vec![(0, 1)], signs: Signs::Mixed }];
    for seed in 0..10 {
        let rank = |world: Communicator, control: &Arc<Control>| {
            let scheduler = &control.scheduler;
            // Rank 0's first frame makes the cut, and the second barrier cannot miss it.
            let before = world.barrier().and_then(|()| world.barrier()).unwrap_err();
            assert_eq!(before.kind(), ErrorKind::Lost, "the cut must come before the group: {before}");
            scheduler.stall(world.rank(), LIVENESS);

            let group = world.group("late", &[0, 1, 2]).unwrap();
            if world.rank() == 2 {
                let error = group.barrier().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Lost, "{error}");
                assert!(matches!(error.ranks(), [0] | [1]), "{error}");
            } else {
                // They neither call nor leave, since either might tell rank 2.
                scheduler.stall(world.rank(), 3 * TIMEOUT);
                assert_eq!(group.barrier().unwrap_err().kind(), ErrorKind::Lost);
            }
        };
        run_job(seed, 3, &cuts, rank).unwrap();
    }
}

#[test]
fn a_seed_fixes_its_run() {
    let _watchdog = watchdog();
    for story in (0..20).map(Story::new) {
        assert_eq!(describe(&story.run()), describe(&story.run()));
    }
}

#[test]
#[ignore = "slow: 10,000 runs"]
fn nor_does_any_of_ten_thousand() {
    println!("{:#?}", simulate(many_seeds()));
}

fn many_seeds() -> Range<u64> {
    let seeds = env::var("ALLFOLD_TEST_SEEDS").unwrap_or("0..10000".to_owned());
    let (start, end) = seeds.split_once("..").expect("ALLFOLD_TEST_SEEDS is a range, such as 7..8");
    start.parse().unwrap()..end.parse().unwrap()
}
