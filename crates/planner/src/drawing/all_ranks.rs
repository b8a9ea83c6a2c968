//! A diagram with one column a rank and one line for each message, or fan of like messages.

use std::cmp::Ordering;

use allfold_algorithms::checker::Message;

use super::{MARGIN, Payload, abridged, under_round};

/// Characters from one rank's column to the next.
const COLUMN_WIDTH: usize = 4;
/// Enough for every algorithm with a logarithmic number of rounds to show whole.
const MAX_ROUNDS: usize = 8;
const MAX_LINES_PER_ROUND: usize = 16;

/// Messages with the same blocks that meet in one reduction, or leave one rank.
struct Fan<'a> {
    first: &'a Message,
    senders: Vec<usize>,
    receivers: Vec<usize>,
}

impl Fan<'_> {
    fn takes(&self, message: &Message) -> bool {
        let same_hub =
            if message.reduced { self.first.to == message.to } else { self.first.from == message.from };
        same_hub && self.first.reduced == message.reduced && self.first.blocks == message.blocks
    }

    fn line(&self, ranks: usize) -> String {
        let mut cells = vec![' '; (ranks - 1) * COLUMN_WIDTH + 1];
        cells.iter_mut().step_by(COLUMN_WIDTH).for_each(|cell| *cell = '.');
        for (&from, &to) in self.senders.iter().zip(&self.receivers) {
            cells[from.min(to) * COLUMN_WIDTH..from.max(to) * COLUMN_WIDTH].fill('-');
        }
        for (&from, &to) in self.senders.iter().zip(&self.receivers) {
            cells[from * COLUMN_WIDTH] = 'o';
            cells[to * COLUMN_WIDTH] = if self.first.reduced { '+' } else { '*' };
            match from.cmp(&to) {
                Ordering::Less => cells[to * COLUMN_WIDTH - 1] = '>',
                _ => cells[to * COLUMN_WIDTH + 1] = '<',
            }
        }
        cells.into_iter().collect()
    }
}

fn fans(round: &[Message]) -> Vec<Fan<'_>> {
    let mut fans: Vec<Fan> = Vec::new();
    for message in round {
        let index = fans.iter().position(|fan| fan.takes(message)).unwrap_or_else(|| {
            fans.push(Fan { first: message, senders: Vec::new(), receivers: Vec::new() });
            fans.len() - 1
        });
        fans[index].senders.push(message.from);
        fans[index].receivers.push(message.to);
    }
    fans.sort_by_key(|fan| if fan.first.reduced { fan.first.to } else { fan.first.from });
    fans
}

pub fn diagram(messages: &[Message], hosts: &[usize], payload: Payload) -> String {
    let heading = |name: &str, numbers: &[usize]| {
        let columns: String = numbers.iter().map(|number| format!("{number:<COLUMN_WIDTH$}")).collect();
        format!("{name:MARGIN$}{}", columns.trim_end())
    };
    let mut lines = Vec::new();
    if hosts.iter().any(|&host| host != hosts[0]) {
        lines.push(heading("host", hosts));
    }
    lines.push(heading("rank", &Vec::from_iter(0..hosts.len())));

    let rounds: Vec<_> = messages.chunk_by(|a, b| a.round == b.round).collect();
    lines.extend(abridged(&rounds, MAX_ROUNDS, "rounds", |index, round| {
        let line = |_, fan: &Fan| {
            vec![format!(
                "{}   {}",
                fan.line(hosts.len()),
                payload.describe(&fan.first.blocks, fan.first.elements)
            )]
        };
        under_round(index, abridged(&fans(round), MAX_LINES_PER_ROUND, "messages", line))
    }));
    lines.push("o sends, + receives and reduces, * receives\n".into());
    lines.join("\n")
}
