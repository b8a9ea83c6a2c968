//! Which members share a host.

/// The members of each host, in order of position. Hosts are in the order of their first members.
pub(crate) struct Hosts {
    host_of: Vec<usize>,
    members: Vec<Vec<usize>>,
}

/// The number of hosts, given each member's dense host number.
pub(crate) fn host_count(host_of: &[usize]) -> usize {
    host_of.iter().max().map_or(0, |last| last + 1)
}

impl Hosts {
    pub fn new(numbers: &[usize]) -> Self {
        let mut renumbered = vec![None; host_count(numbers)];
        let (mut host_of, mut members) = (Vec::with_capacity(numbers.len()), Vec::new());
        for (position, &number) in numbers.iter().enumerate() {
            let host = *renumbered[number].get_or_insert_with(|| {
                members.push(Vec::new());
                members.len() - 1
            });
            members[host].push(position);
            host_of.push(host);
        }
        Self { host_of, members }
    }

    /// The members of the host that `position` is on.
    pub fn around(&self, position: usize) -> &[usize] {
        &self.members[self.host_of[position]]
    }

    /// How many members of its host come before `position`.
    pub fn local_index(&self, position: usize) -> usize {
        self.around(position).partition_point(|&member| member < position)
    }

    pub fn iter(&self) -> impl Iterator<Item = &[usize]> {
        self.members.iter().map(Vec::as_slice)
    }

    /// The number of members on the fullest host.
    pub fn largest(&self) -> usize {
        self.iter().map(<[usize]>::len).max().unwrap_or(0)
    }

    /// All members, host by host: a ring in this order leaves each host once.
    pub fn in_order(&self) -> Vec<usize> {
        self.members.concat()
    }
}
